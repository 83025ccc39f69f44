"""Prediction intervals and sets, from the ranks of held-out scores (cross-conformal prediction)."""

from __future__ import annotations

from fractions import Fraction

import numpy as np

from stablegd.base.arrays import Floats, Mask, chunks
from stablegd.base.errors import DataWarning, warn
from stablegd.estimators.blend import Blend
from stablegd.estimators.encoding.encoder import Encoded
from stablegd.estimators.fitted import Fitted
from stablegd.estimators.inference import InferenceModel
from stablegd.estimators.members.member import Context
from stablegd.estimators.members.trees import Boosting, boost
from stablegd.estimators.new_ground import allowance
from stablegd.estimators.predictor import Function
from stablegd.heldout.conformal import (
    as_level,
    from_the_top,
    rows_needed,
    spare_weight,
)
from stablegd.heldout.folds import Folds, partition, subset
from stablegd.heldout.result import LEAST_SPREAD

_SPREAD_FOLDS = 10


def fit_spread(
    features: Floats, residuals: Floats, weights: Floats, folds: Folds, context: Context
) -> tuple[Function, Floats]:
    """Model σ(x) = E|y − f(x)| by small trees, from held-out residuals (m, 1).

    Args:
        features: (m, d), the inputs with f in place of the constant.

    Returns:
        The model of ln σ, and each row's σ (m,) by the trees that never saw it. Where the noise is
        even, no tree lowers the held-out loss, and σ is a constant.
    """
    rows = folds.tested & (weights > 0)
    sizes, spreads = np.maximum(np.abs(residuals)[rows], LEAST_SPREAD), np.full(len(rows), np.nan)
    if len(sizes) < 2:
        return Blend((), np.empty(0), np.log(sizes[0])), np.full(len(rows), sizes[0, 0])
    own = partition(subset(folds, rows), None, _SPREAD_FOLDS, context.seed)
    settings = Boosting("spread", depth=2, rate=0.03, penalty=20.0)
    models = boost(features[rows], sizes, weights[rows], own, settings, context)
    # No model saw a row without weight.
    others = ~rows & folds.tested
    spreads[rows] = np.exp(models.predict_held_out(features[rows], own.of_row)[:, 0])
    spreads[others] = np.exp(models.predict(features[others])[:, 0])
    return models.full, spreads


def intervals(model: InferenceModel, rows: Encoded, level: Fraction) -> Floats:
    """Return f(x) ± √((q·σ(x))² + (z·e(x))²) as (n, 2), in the target's units.

    σ is the model of the spread, and q the conformal quantile of the held-out |y − f|/σ. e is the
    error that new ground adds, and z its normal quantile.
    """
    assert model.spread is not None
    outputs = model.predict(rows)
    spreads = np.exp(model.spread.predict(np.hstack([rows.inputs[:, :-1], outputs])))
    usual = model.scores[0].quantile(level) * spreads
    return _around(model, outputs, np.hypot(usual, allowance(model, rows, outputs, level)))


def held_out_intervals(fitted: Fitted, confidence: float) -> Floats:
    """Return each distinct row's interval (m, 2), by the models that never saw it."""
    margins = fitted.scores[0].quantile(as_level(confidence)) * fitted.spreads[:, None]
    return _around(fitted, fitted.outputs, margins)


def _around(model: Fitted | InferenceModel, outputs: Floats, margins: Floats) -> Floats:
    ends, (floor, ceiling) = outputs + margins * [-1, 1], model.limits
    if floor is None or np.isinf(margins).any():
        return model.target.in_units(ends)
    return np.where(ends <= floor, 0.0, model.target.in_units(ends.clip(floor, ceiling)))


def class_sets(model: InferenceModel, rows: Encoded, level: Fraction) -> Mask:
    """Return (n, classes): each class that is as likely as for most of its own held-out rows.

    This is Mondrian conformal prediction (Vovk 2012). The likeliest class is always in the set, and
    so is one with too few rows to rank.
    """
    outputs = model.predict(rows)
    surprise = -model.target.log_probabilities(outputs)
    most = np.array([scores.quantile(level) for scores in model.scores])
    members = surprise - allowance(model, rows, outputs, level) <= most
    if model.measured is not None:
        members[np.arange(len(members)), surprise.argmin(axis=1)] = True
    return np.asarray(members)


def warn_if_too_few(model: InferenceModel, level: Fraction, consequence: str) -> None:
    """Warn that no score is high enough."""
    if (count := sum(scores.rows for scores in model.scores)) < rows_needed(level):
        text = (
            f"{consequence}: a confidence of {float(level)} needs at least "
            f"{rows_needed(level):,} distinct training rows, and there were {count:,}. "
            "Lower the confidence or add rows."
        )
        warn([DataWarning(text)])


def cv_plus(fitted: Fitted, inputs: Floats, level: Fraction) -> Floats:
    """Return intervals (n, 2) at inputs (n, d), from the m held-out rows that have weight.

    Row i, with the absolute residual rᵢ under the model fᵢ of its fold, proposes fᵢ(x) ± rᵢ. The
    upper end is the least proposal that has a share level·(m + 1)/m of the weight at or below it.
    With equal weights that is the ⌈level·(m + 1)⌉-th smallest. The lower end mirrors it.
    This is CV+, or with one row in a fold jackknife+ (Barber, Candès, Ramdas & Tibshirani 2021).
    A model from a file of format 1 has no model of the spread, and keeps these intervals.
    """
    own, predictor = fitted.scored, fitted.predictor
    folds, residuals = fitted.folds.of_row[own], np.abs(fitted.residuals[own])
    if (m := len(residuals)) < rows_needed(level):
        return np.tile([-np.inf, np.inf], (len(inputs), 1))
    weights, spare = spare_weight(fitted.weights[own], level, m)
    ends, n_folds = np.empty((len(inputs), 2)), predictor.n_folds
    # Two sizes of chunk: a model is called on many rows, and few are ranked at a time.
    for rows in chunks(len(inputs), n_folds):
        centres = np.hstack([predictor.predict(inputs[rows], fold) for fold in range(n_folds)])
        for part in chunks(len(centres), m):
            by_row = np.take(centres[part], folds, axis=1)
            ends[rows][part, 0] = -from_the_top(residuals - by_row, weights, spare)
            ends[rows][part, 1] = from_the_top(residuals + by_row, weights, spare)
    # Below a level of ½ the ends can cross.
    return fitted.target.in_units(np.sort(ends, axis=1))
