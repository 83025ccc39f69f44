"""Prediction intervals and sets, from the ranks of held-out scores (cross-conformal prediction)."""

from __future__ import annotations

import math
import warnings
from fractions import Fraction

import numpy as np

from stablegd.base.arrays import Floats, Indices, chunks
from stablegd.base.errors import DataWarning
from stablegd.estimators.blend import Blend
from stablegd.estimators.fitted import Fitted
from stablegd.estimators.members.member import Context
from stablegd.estimators.members.trees import Boosting, boost
from stablegd.estimators.predictor import CrossFitted, Function
from stablegd.heldout.conformal import (
    as_level,
    conformal_quantile,
    from_the_top,
    rows_needed,
    spare_weight,
)
from stablegd.heldout.folds import Folds, partition, subset
from stablegd.heldout.result import LEAST_SPREAD

_SPREAD_FOLDS = 10


def fit_spread(
    inputs: Floats,
    residuals: Floats,
    outputs: Floats,
    weights: Floats,
    folds: Folds,
    context: Context,
) -> tuple[Function, Floats]:
    """Model σ(x) = E|y − f(x)| by trees on the inputs and f, from held-out residuals (m, 1).

    Returns:
        The model of ln σ, and each row's σ (m,) by the trees that never saw it. Where the noise is
        even, no tree lowers the held-out loss, and σ is a constant.
    """
    rows, features = folds.tested & (weights > 0), np.hstack([inputs[:, :-1], outputs])
    sizes, spreads = np.maximum(np.abs(residuals)[rows], LEAST_SPREAD), np.full(len(inputs), np.nan)
    if len(sizes) < 2:
        return Blend((), np.empty(0), np.log(sizes[0])), np.full(len(inputs), sizes[0, 0])
    own = partition(subset(folds, rows), None, _SPREAD_FOLDS, context.seed)
    settings = Boosting("spread", depth=2, rate=0.03, penalty=20.0)
    models = boost(features[rows], sizes, weights[rows], own, settings, context)
    # No model saw a row without weight.
    others = ~rows & folds.tested
    spreads[rows] = np.exp(models.predict_held_out(features[rows], own.of_row)[:, 0])
    spreads[others] = np.exp(models.predict(features[others])[:, 0])
    return models.full, spreads


def intervals(fitted: Fitted, inputs: Floats, level: Fraction) -> Floats:
    """Return f(x) ± q·σ(x) as (n, 2), in the target's units, at inputs (n, d).

    σ is the model of the spread, and q the conformal quantile of the held-out |y − f|/σ.
    """
    if fitted.spread is None:
        rows = fitted.scored
        held_out = fitted.folds.of_row[rows], np.abs(fitted.residuals[rows]), fitted.weights[rows]
        return fitted.target.in_units(cv_plus(fitted.predictor, *held_out, inputs, level))
    outputs = fitted.predictor.predict(inputs)
    spreads = np.exp(fitted.spread.predict(np.hstack([inputs[:, :-1], outputs])))
    return _around(fitted, outputs, spreads, level)


def held_out_intervals(fitted: Fitted, confidence: float) -> Floats:
    """Return each distinct row's interval (m, 2), by the models that never saw it."""
    return _around(fitted, fitted.outputs, fitted.spreads[:, None], as_level(confidence))


def _around(fitted: Fitted, outputs: Floats, spreads: Floats, level: Fraction) -> Floats:
    rows = fitted.scored
    scores = np.abs(fitted.residuals[rows]) / fitted.spreads[rows]
    margin = conformal_quantile(scores, fitted.weights[rows], level)
    ends = fitted.target.in_units(outputs + margin * spreads * [-1, 1])
    positive = fitted.target[fitted.used].floor(fitted.weights[fitted.used]) is not None
    return np.maximum(ends, 0) if positive and margin < math.inf else ends


def warn_if_too_few(fitted: Fitted, level: Fraction, consequence: str) -> None:
    """Warn, at the line that called the caller, that no score is high enough."""
    if (count := fitted.scored.sum()) < rows_needed(level):
        warnings.warn(
            f"{consequence}: a confidence of {float(level)} needs at least "
            f"{rows_needed(level):,} distinct training rows, and there were {count:,}. "
            "Lower the confidence or add rows.",
            DataWarning,
            stacklevel=3,
        )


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
    weights, spare = spare_weight(weights, level)
    ends, n_folds = np.empty((len(inputs), 2)), predictor.n_folds
    # Two sizes of chunk: a model is called on many rows, and few are ranked at a time.
    for rows in chunks(len(inputs), n_folds):
        centres = np.hstack([predictor.predict(inputs[rows], fold) for fold in range(n_folds)])
        for part in chunks(len(centres), m):
            by_row = np.take(centres[part], folds, axis=1)
            ends[rows][part, 0] = -from_the_top(residuals - by_row, weights, spare)
            ends[rows][part, 1] = from_the_top(residuals + by_row, weights, spare)
    # Below a level of ½ the ends can cross.
    return np.sort(ends, axis=1)
