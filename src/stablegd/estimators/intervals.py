"""CV+ and jackknife+ (Barber, Candès, Ramdas & Tibshirani 2021), from networks already trained."""

import math
import numbers
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from stablegd.base.arrays import Floats, Indices, chunks
from stablegd.base.errors import InputError
from stablegd.models.two_layer import TwoLayerNet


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


def cv_plus(
    networks: Sequence[TwoLayerNet],
    folds: Indices,
    residuals: Floats,
    weights: Floats,
    inputs: Floats,
    level: Fraction,
) -> Floats:
    """Return intervals (n, 2) at inputs (n, d), from m held-out rows with positive weights.

    Row i, with the absolute residual rᵢ under the network fᵢ of its fold, proposes fᵢ(x) ± rᵢ. The
    upper end is the least proposal that has a share level·(m + 1)/m of the weight at or below it.
    With equal weights that is the ⌈level·(m + 1)⌉-th smallest. The lower end mirrors it.
    """
    m = len(residuals)
    if m < rows_needed(level):
        return np.tile([-np.inf, np.inf], (len(inputs), 1))
    if weights.min() == weights.max():
        weights = np.ones(m)
    spare = float((1 - level * (m + 1) / m) * Fraction(float(weights.sum())))
    layers = [network.layers for network in networks]
    ends = np.empty((len(inputs), 2))
    # Two sizes of chunk: a network is called on many rows, and few are ranked at a time.
    for rows in chunks(len(inputs), len(networks)):
        centres = np.hstack([network.predict(inputs[rows]) for network in layers])
        for part in chunks(len(centres), m):
            by_row = np.take(centres[part], folds, axis=1)
            ends[rows][part, 0] = -_from_the_top(residuals - by_row, weights, spare)
            ends[rows][part, 1] = _from_the_top(residuals + by_row, weights, spare)
    # Below a level of ½ the ends can cross.
    return np.sort(ends, axis=1)


def _from_the_top(values: Floats, weights: Floats, spare: float) -> Floats:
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
