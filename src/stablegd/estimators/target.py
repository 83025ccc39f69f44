"""The target as a model learns it, and the score of predictions against it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from stablegd.base.arrays import Floats, Indices
from stablegd.estimators.encoder import NumericScale
from stablegd.models.losses import Loss, Squared

# A target counts as skewed if its third standardised moment is above this.
_SKEWED = 0.3


@dataclass(frozen=True)
class Score:
    """How good a model's held-out predictions are.

    Attributes:
        risk: The mean loss: half the squared error of the standardised target, or the log-loss.
        risk_se: Its estimated standard error, which counts a group of rows as one observation.
        error: The root mean squared error in the target's units, or the share of wrong classes.
        error_se: Its estimated standard error.
    """

    risk: float
    risk_se: float
    error: float
    error_se: float


@dataclass(frozen=True, eq=False)
class Target:
    """The target as trained on, with its loss and the way back to the user's terms.

    Attributes:
        values: (n, k). A standardised number, ±1 for two classes, or an indicator for each class.
        scale: A number's.
        classes: The labels, in the order of the indicators.
    """

    values: Floats
    loss: Loss
    scale: NumericScale | None = None
    classes: NDArray[Any] | None = None

    def __getitem__(self, rows: NDArray[Any]) -> Self:
        return replace(self, values=self.values[rows])

    @property
    def class_numbers(self) -> Indices:
        """(n,). Each row's place in `classes`, or −1 if its class had no weight."""
        return np.where(self.values.any(axis=1), _likeliest(self.values), -1)

    @property
    def zero(self) -> float:
        """Where a number of 0 lies, once standardised."""
        assert self.scale is not None
        return float(self.scale.apply(np.zeros(1))[0])

    def floor(self, weights: Floats) -> float | None:
        """Return the least output to give, if this is a skewed number, never negative."""
        if self.scale is None or self.values.min() < self.zero:
            return None
        skewed = np.average(self.values[:, 0] ** 3, weights=weights) > _SKEWED
        # The margin keeps rounding from making it negative in the target's units.
        return self.zero + 1e-14 * abs(self.zero) if skewed else None

    def in_units(self, outputs: Floats) -> Floats:
        """Undo the standardising of a number."""
        assert self.scale is not None
        return self.scale.centre + self.scale.spread * outputs

    def score(self, outputs: Floats, units: Indices, weights: Floats | None = None) -> Score:
        """Score outputs (n, k). Rows that share a number in `units` (n,) are not independent."""
        risk = _mean(self.loss.value(outputs, self.values), units, weights)
        if self.scale is None:
            wrong = 1.0 * (_likeliest(outputs) != self.class_numbers)
            return Score(*risk, *_mean(wrong, units, weights))
        half, half_se = _mean(Squared().value(outputs, self.values), units, weights)
        # The delta method: √(2R) has the slope 1/√(2R).
        spread, root = self.scale.spread, math.sqrt(2 * half)
        return Score(*risk, spread * root, spread * (half_se / root) if root else 0.0)


def _likeliest(outputs: Floats) -> Indices:
    return (outputs[:, 0] > 0 if outputs.shape[1] == 1 else outputs.argmax(axis=1)).astype(np.intp)


def _mean(values: Floats, units: Indices, weights: Floats | None) -> tuple[float, float]:
    """Return R = Σ wᵢℓᵢ for weights that sum to 1, and its standard error.

    That is the cluster-robust √(G/(G − 1)·Σ_g (Σ_{i∈g} wᵢ(ℓᵢ − R))²), over the G independent
    units. For n distinct rows of equal weight it is the values' deviation over √n.
    """
    shares = 1 / len(values) if weights is None else weights / weights.sum()
    mean = float(values.mean() if weights is None else shares @ values)
    sums = np.bincount(np.unique(units, return_inverse=True)[1], shares * (values - mean))
    if len(sums) < 2:
        return mean, math.nan
    return mean, math.sqrt(len(sums) / (len(sums) - 1) * float(sums @ sums))
