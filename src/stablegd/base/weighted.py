"""Sums and medians of weighted rows, which do not depend on their order, and running sums."""

import numpy as np

from stablegd.base.arrays import Floats, Indices


def totals(numbers: Indices, weights: Floats, at_least: int = 0) -> Floats:
    """Sum the weights of each number, smallest first, so that the rows' order cannot matter."""
    order = np.argsort(weights, kind="stable")
    return np.asarray(np.bincount(numbers[order], weights[order], at_least), np.float64)


def weighted_median(values: Floats, weights: Floats) -> float:
    """Return the median that repeating each value by its weight would give."""
    distinct, place = np.unique(values, return_inverse=True)
    below = np.cumsum(totals(place, weights))
    # The slack finds an even split, however the weights round.
    first, last = np.searchsorted(below / below[-1], [0.5 - 1e-12, 0.5 + 1e-12])
    return float(distinct[first] / 2 + distinct[last] / 2)


def sums_before(values: Floats) -> Floats:
    """Return the sum of the values before each step, and then of all: one entry more than given."""
    return np.concatenate([[0.0], np.cumsum(values)])


def mean_of_steps(values: Floats) -> Floats:
    """Return the mean over steps 1 to t, for each t. With no step taken, it is the start's."""
    return np.concatenate([values[:1], np.cumsum(values[1:]) / np.arange(1, len(values))])
