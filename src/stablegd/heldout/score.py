"""The mean of held-out losses, and how uncertain it is."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from stablegd.base.arrays import Floats, Indices
from stablegd.heldout.copies import ranks

# The standard error ignores that folds share their training rows and their choices, and a sample
# seldom holds its share of the largest errors. These widen Student's range to make up for that.
_BELOW, _ABOVE, _OF_A_SHARE = 1.25, 1.65, 1.3
# A few dozen rows of a skewed target may hold none of its large errors at all.
_FEW, _MOST_FOR_FEW = 18, 0.35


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
        range: (low, high), an estimated 95% range for the true error of the model of all rows.
    """

    risk: float
    risk_se: float
    error: float
    error_se: float
    range: tuple[float, float]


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


def root_range(error: float, se: float, count: int) -> tuple[float, float]:
    """Return a 95% range for a root mean square of `count` independent units, on the log scale.

    Its relative standard error is taken to be at least 1/√(2·count), that of normal errors.
    """
    if count < 2:
        return 0.0, math.inf
    reach = special.stdtrit(count - 1, 0.975) * max(se / error if error else 0, (2 * count) ** -0.5)
    above = _ABOVE * (1 + min(_MOST_FOR_FEW, (_FEW / count) ** 2))
    return error * math.exp(-_BELOW * reach), error * math.exp(above * reach)


def share_range(share: float, se: float, count: int) -> tuple[float, float]:
    """Return Wilson's 95% range for a share, at the sample size that its standard error implies.

    With no mistakes that is the `count` of independent units, and the range still reaches above 0.
    """
    if count < 2:
        return 0.0, 1.0
    n = share * (1 - share) / se**2 if se > 1e-12 else count
    k = (_OF_A_SHARE * special.stdtrit(count - 1, 0.975)) ** 2 / n
    reach = math.sqrt(k * share * (1 - share) + k**2 / 4)
    low, high = ((share + k / 2 + side * reach) / (1 + k) for side in (-1, 1))
    return float(low) if share > 0 else 0.0, min(1.0, float(high))
