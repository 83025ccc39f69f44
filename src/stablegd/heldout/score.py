"""The mean of held-out losses, and how uncertain it is."""

import math
from dataclasses import dataclass

import numpy as np

from stablegd.base.arrays import Floats, Indices
from stablegd.heldout.copies import ranks


@dataclass(frozen=True)
class Score:
    """How good a model's held-out predictions are.

    Attributes:
        risk: The mean loss. For the estimators that is half the squared error of the standardised
            target, or the log-loss.
        risk_se: Its estimated standard error, which counts a group of rows as one observation.
        error: The root mean squared error in the target's units, or the share of wrong classes.
            NaN for a target that is neither, such as counts under a Poisson loss.
        error_se: Its estimated standard error.
    """

    risk: float
    risk_se: float
    error: float
    error_se: float


def clustered_mean(values: Floats, units: Indices, weights: Floats) -> tuple[float, float]:
    """Return R = Σ wᵢℓᵢ for weights scaled to sum to 1, and its standard error.

    That is the cluster-robust √(G/(G − 1)·Σ_g (Σ_{i∈g} wᵢ(ℓᵢ − R))²), over the G independent
    units that have weight, or NaN for one. For n equal rows it is the values' deviation over √n.
    """
    used = weights > 0
    values, shares = values[used], weights[used] / weights.sum()
    mean = float(np.average(values, weights=weights[used]))
    sums = np.bincount(ranks(units[used]), shares * (values - mean))
    if len(sums) < 2:
        return mean, math.nan
    return mean, math.sqrt(len(sums) / (len(sums) - 1) * float(sums @ sums))
