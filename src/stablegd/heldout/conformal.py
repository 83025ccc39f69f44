"""Quantiles of held-out scores, with exact ranks: the arithmetic of conformal prediction."""

import math
import numbers
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from stablegd.base.arrays import Floats
from stablegd.base.errors import InputError
from stablegd.base.weighted import totals


@dataclass(frozen=True, eq=False)
class Scores:
    """Held-out scores of some `rows`, with weights. They are `count` independent observations."""

    values: Floats
    weights: Floats
    rows: int
    count: int

    def binned(self) -> "Scores":
        """Return them rounded up by under 1%, sorted and merged, so that none tells of its row."""
        fractions, exponents = np.frexp(self.values)
        values, places = np.unique(
            np.ldexp(np.ceil(256 * fractions) / 256, exponents), return_inverse=True
        )
        weights = self.weights if len(set(self.weights)) > 1 else np.ones(self.rows)
        return Scores(values, totals(places, weights), self.rows, self.count)

    def quantile(self, level: Fraction) -> float:
        """Return the least score with a share level·(count + 1)/count of the weight at or below it.

        For m equal rows that is the ⌈level·(m + 1)⌉-th smallest. With too few it is infinite.
        Groups that are too few for that rank count as twice the least that would do.
        """
        if self.rows < rows_needed(level):
            return math.inf
        count = min(self.rows, max(self.count, 2 * rows_needed(level)))
        return float(from_the_top(self.values[None], *spare_weight(self.weights, level, count))[0])


def spare_weight(weights: Floats, level: Fraction, count: int) -> tuple[Floats, float]:
    """Return the weights, and how much of them may lie above the quantile."""
    weights = np.ones(len(weights)) if weights.min() == weights.max() else weights
    return weights, float((1 - level * (count + 1) / count) * Fraction(float(weights.sum())))


def as_level(confidence: object) -> Fraction:
    """Return the fraction that was meant. In floats, ⌊(1 − 0.9)·10⌋ is 0."""
    if not isinstance(confidence, numbers.Real) or not 0 < float(confidence) < 1:
        raise InputError(
            f"confidence is {confidence!r}. Use a number between 0 and 1, such as 0.9."
        )
    exact = Fraction(str(confidence))
    simple = exact.limit_denominator(10**9)
    return simple if 0 < simple < 1 else exact


def rows_needed(level: Fraction) -> int:
    """Return the least m with level·(m + 1) ≤ m. Fewer rows give infinite intervals."""
    return math.ceil(level / (1 - level))


def from_the_top(values: Floats, weights: Floats, spare: float) -> Floats:
    """Return the least value in each row (n, m) that has at most `spare` of weight above it."""
    m = len(weights)
    # Even the lightest rows use up the spare weight within this many places of the top.
    depth = min(m, int(np.searchsorted(np.cumsum(np.sort(weights)), spare, "right")) + 1)
    if weights.min() == weights.max():
        return np.partition(values, m - depth, axis=1)[:, m - depth]
    top = np.argpartition(values, m - depth, axis=1)[:, m - depth :]
    order = np.argsort(-np.take_along_axis(values, top, axis=1), axis=1)
    top = np.take_along_axis(top, order, axis=1)
    passed = np.minimum((np.cumsum(weights[top], axis=1) <= spare).sum(axis=1), depth - 1)
    rows = np.arange(len(values))
    return np.asarray(values[rows, top[rows, passed]])
