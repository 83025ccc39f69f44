"""`StableRegressor`, and the prediction intervals that its held-out residuals give."""

from __future__ import annotations

import math
import numbers
import warnings
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.base import RegressorMixin

from stablegd.base.arrays import Floats, Indices, as_floats, chunks
from stablegd.base.errors import DataWarning, InputError
from stablegd.estimators.base import Fitted, StableEstimator
from stablegd.estimators.encoder import NumericScale, totals, weighted_median
from stablegd.estimators.predictor import Predictor
from stablegd.estimators.target import Target
from stablegd.models.losses import Squared

# The median of |z| for a standard normal z.
_NORMAL_MEDIAN = 0.6744897501960817
# On the standardised target. Smaller residuals are rounding error.
_LEAST_SPREAD = 1e-6


class StableRegressor(RegressorMixin, StableEstimator):  # type: ignore[misc]
    """A two-layer network for one numeric target, stopped where its held-out risk is lowest.

    Args:
        width: The number of hidden neurons, which must be even.
        activation: "tanh", "sigmoid", "erf", "softplus" or "gelu". "auto" chooses.
        weight_decay: A number of at least 0. "auto" chooses.
        max_steps: The most steps of descent for each setting that is tried.
        neighbours: The number of folds, or "loo" to leave out one row (or group) at a time.
        n_jobs: The number of threads. None means all cores, or what `joblib.parallel_config` says.
        random_state: Decides the starting weights and the folds.

    Attributes:
        best_step_: The step that was kept.
        n_iter_: The number of steps taken.
        held_out_risk_: The measured mean of ½(f − y)² on the standardised target.
        held_out_risk_se_: Its estimated standard error.
        held_out_rmse_: The measured root mean squared error, in the target's units.
        held_out_rmse_se_: Its estimated standard error.
        held_out_predictions_: (n,). Each row's prediction by the network that never saw it.
        suspicion_: (n,). The held-out residual's size, in robust standard deviations.
        column_kinds_: "number", "date" or "text", for each column in use.
        notices_: What was filled in, set aside or held out together, as `Notice`s.
        n_features_in_: The number of columns given to `fit`.
        feature_names_in_: Their names, if they had any.
    """

    def predict(self, X: Any) -> Floats:
        """Return predictions (n,), in the target's units.

        Args:
            X: Rows with the columns given to `fit`, or what `encode` returned.
        """
        inputs = self._encoded(X).inputs
        return self._fitted.target.in_units(self._fitted.predictor.predict(inputs)[:, 0])

    def predict_interval(self, X: Any, confidence: float = 0.9) -> Floats:
        """Return CV+ intervals (n, 2) in the target's units, or jackknife+ ones with "loo".

        Args:
            X: Rows with the columns given to `fit`, or what `encode` returned.
            confidence: The share of new targets that they aim to cover. What is proved is about
                2·confidence − 1, and only for a step that is fixed in advance.
        """
        level, inputs = as_level(confidence), self._encoded(X).inputs
        fitted, sample, used = self._fitted, self._fitted.sample, self._fitted.sample.used
        if used.sum() < rows_needed(level):
            warnings.warn(
                f"The intervals are infinite: a confidence of {confidence} needs at least "
                f"{rows_needed(level):,} distinct training rows, and there were {used.sum():,}. "
                "Lower the confidence or add rows.",
                DataWarning,
                stacklevel=2,
            )
        residuals = np.abs(fitted.outputs - fitted.target.values)[used, 0]
        held_out = sample.folds[used], residuals, sample.weights[used]
        return fitted.target.in_units(cv_plus(fitted.predictor, *held_out, inputs, level))

    def _encode_target(self, y: NDArray[Any], weights: Floats) -> Target:
        if y.dtype.kind in "mM":
            raise InputError("y holds dates or durations. Convert them to numbers, such as days.")
        values, used = as_floats(y, "y"), weights > 0
        distinct, place = np.unique(values[used], return_inverse=True)
        scale = NumericScale.standard(distinct, totals(place, weights[used]))
        return Target(scale.apply(values)[:, None], Squared(), scale=scale)

    def _adopt(self, fitted: Fitted) -> None:
        super()._adopt(fitted)
        sample, rows, score = fitted.sample, fitted.sample.distinct_of_row, fitted.score
        self.held_out_predictions_ = fitted.target.in_units(fitted.outputs[rows, 0])
        self.held_out_rmse_, self.held_out_rmse_se_ = score.error, score.error_se
        # median|r|/0.6745 estimates the deviation of normal residuals.
        sizes = np.abs(fitted.outputs - fitted.target.values)[:, 0]
        spread = weighted_median(sizes[sample.used], sample.weights[sample.used]) / _NORMAL_MEDIAN
        self.suspicion_ = sizes[rows] / max(spread, _LEAST_SPREAD)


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
    predictor: Predictor,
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
    """
    m = len(residuals)
    if m < rows_needed(level):
        return np.tile([-np.inf, np.inf], (len(inputs), 1))
    if weights.min() == weights.max():
        weights = np.ones(m)
    spare = float((1 - level * (m + 1) / m) * Fraction(float(weights.sum())))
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
