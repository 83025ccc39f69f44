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


def rounded_range(values: Floats, weights: Floats | None = None) -> tuple[Floats, Floats]:
    """Return the least and greatest values along axis 0, each moved out by up to ¼ deviation.

    The ends lie on a grid about the mean, so a model that stores them gives no cell away.
    """
    size = np.maximum(np.abs(values).max(axis=0), np.finfo(float).tiny)  # so that none overflows
    mean = np.average(values / size, axis=0, weights=weights)
    centred = values / size - mean
    step = np.sqrt(np.average(centred**2, axis=0, weights=weights)) / 4
    # The offset keeps a balanced indicator's values, at ±1 deviation, off the grid's lines.
    steps = np.ceil(np.abs([centred.min(0), centred.max(0)]) / np.where(step, step, 1) + 0.1) - 0.1
    with np.errstate(over="ignore"):
        ends = (mean - steps[0] * step) * size, (mean + steps[1] * step) * size
    low, high = np.nan_to_num(ends)
    return np.minimum(low, values.min(axis=0)), np.maximum(high, values.max(axis=0))


def sums_before(values: Floats) -> Floats:
    """Return the sum of the values before each step, and then of all: one entry more than given."""
    return np.concatenate([[0.0], np.cumsum(values)])


def mean_of_steps(values: Floats) -> Floats:
    """Return the mean over steps 1 to t, for each t. With no step taken, it is the start's."""
    return np.concatenate([values[:1], np.cumsum(values[1:]) / np.arange(1, len(values))])
