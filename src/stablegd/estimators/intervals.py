"""Prediction intervals and sets, from the ranks of held-out scores (cross-conformal prediction)."""

from __future__ import annotations

import math
import numbers
import warnings
from fractions import Fraction

import numpy as np

from stablegd.base.arrays import Floats, Indices, chunks
from stablegd.base.errors import DataWarning, InputError
from stablegd.estimators.fitted import Fitted
from stablegd.estimators.predictor import CrossFitted


def intervals(fitted: Fitted, inputs: Floats, level: Fraction) -> Floats:
    """Return f(x) ± q·σ(x) as (n, 2), in the target's units, at inputs (n, d).

    σ is the model of the spread, and q the conformal quantile of the held-out |y − f|/σ.
    """
    if fitted.spread is None:
        sample, rows = fitted.sample, fitted.sample.scored
        held_out = sample.folds[rows], np.abs(fitted.residuals[rows]), sample.weights[rows]
        return fitted.target.in_units(cv_plus(fitted.predictor, *held_out, inputs, level))
    outputs = fitted.predictor.predict(inputs)
    spreads = np.exp(fitted.spread.predict(np.hstack([inputs[:, :-1], outputs])))
    return _around(fitted, outputs, spreads, level)


def held_out_intervals(fitted: Fitted, confidence: float) -> Floats:
    """Return each distinct row's interval (m, 2), by the models that never saw it."""
    return _around(fitted, fitted.outputs, fitted.spreads[:, None], as_level(confidence))


def _around(fitted: Fitted, outputs: Floats, spreads: Floats, level: Fraction) -> Floats:
    sample, rows = fitted.sample, fitted.sample.scored
    scores = np.abs(fitted.residuals[rows]) / fitted.spreads[rows]
    margin = conformal_quantile(scores, sample.weights[rows], level)
    ends = fitted.target.in_units(outputs + margin * spreads * [-1, 1])
    positive = fitted.target[sample.used].floor(sample.weights[sample.used]) is not None
    return np.maximum(ends, 0) if positive and margin < math.inf else ends


def conformal_quantile(scores: Floats, weights: Floats, level: Fraction) -> float:
    """Return the least of m scores that has a share level·(m + 1)/m of the weight at or below it.

    With equal weights that is the ⌈level·(m + 1)⌉-th smallest. With too few it is infinite.
    """
    if len(scores) < rows_needed(level):
        return math.inf
    return float(_from_the_top(scores[None], *_spare_weight(weights, level))[0])


def warn_if_too_few(fitted: Fitted, level: Fraction, consequence: str) -> None:
    """Warn, at the line that called the caller, that no score is high enough."""
    if (count := fitted.sample.scored.sum()) < rows_needed(level):
        warnings.warn(
            f"{consequence}: a confidence of {float(level)} needs at least "
            f"{rows_needed(level):,} distinct training rows, and there were {count:,}. "
            "Lower the confidence or add rows.",
            DataWarning,
            stacklevel=3,
        )


def _spare_weight(weights: Floats, level: Fraction) -> tuple[Floats, float]:
    """Return the weights, and how much of them may lie above the quantile."""
    m = len(weights)
    weights = np.ones(m) if weights.min() == weights.max() else weights
    return weights, float((1 - level * (m + 1) / m) * Fraction(float(weights.sum())))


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
    predictor: CrossFitted,
    folds: Indices,
    residuals: Floats,
    weights: Floats,
    inputs: Floats,
    level: Fraction,
) -> Floats:
    """Return intervals (n, 2) at inputs (n, d), from m held-out rows with positive weights.

    Row i, with the absolute residual rᵢ under the model fᵢ of its fold, proposes fᵢ(x) ± rᵢ. The
    upper end is the least proposal that has a share level·(m + 1)/m of the weight at or below it.
    With equal weights that is the ⌈level·(m + 1)⌉-th smallest. The lower end mirrors it.
    This is CV+, or with one row in a fold jackknife+ (Barber, Candès, Ramdas & Tibshirani 2021).
    A model from a file of format 1 has no model of the spread, and keeps these intervals.
    """
    m = len(residuals)
    if m < rows_needed(level):
        return np.tile([-np.inf, np.inf], (len(inputs), 1))
    weights, spare = _spare_weight(weights, level)
    ends, n_folds = np.empty((len(inputs), 2)), predictor.n_folds
    # Two sizes of chunk: a model is called on many rows, and few are ranked at a time.
    for rows in chunks(len(inputs), n_folds):
        centres = np.hstack([predictor.predict(inputs[rows], fold) for fold in range(n_folds)])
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
