"""`StableRegressor`."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.base import RegressorMixin

from stablegd.base.arrays import Floats, as_floats
from stablegd.base.errors import InputError
from stablegd.base.weighted import totals
from stablegd.estimators.base import StableEstimator, fitted_state
from stablegd.estimators.fitted import Fitted
from stablegd.estimators.inference import InferenceModel
from stablegd.estimators.intervals import cv_plus, intervals, warn_if_too_few
from stablegd.heldout.conformal import as_level
from stablegd.heldout.target import NumericScale, Target
from stablegd.models.losses import Squared


class StableRegressor(RegressorMixin, StableEstimator):  # type: ignore[misc]
    """A blend of networks, kernels and trees for numeric targets, with its held-out error.

    Args:
        width: The number of hidden neurons, which must be even.
        activation: "auto" for the blend. "tanh", "sigmoid", "erf", "softplus" or "gelu" trains that
            one network.
        weight_decay: The networks', a number of at least 0. "auto" chooses.
        max_steps: The most steps of descent for each network.
        neighbours: The number of folds; "loo" to leave out one row (or group) at a time;
            another result's `folds`; or a scikit-learn splitter, or (train, test) pairs, whose test
            sets do not overlap.
        keep: Columns to use even though they look like identifiers or name the groups.
        members: Your own scikit-learn estimators, to join the blend. Each is learnt again in
            every fold, on X as it was given.
        n_jobs: The number of threads. None means all cores, or what `joblib.parallel_config` says.
        random_state: Decides the starting weights, the batches and the folds.

    Attributes:
        held_out_: The blend's error, suspects, calibration and folds, as a `HeldOut`.
        members_: Each member's `name`, `weight` and own `held_out_risk`, the heaviest first.
        best_step_: The step at which the leading network was kept.
        n_iter_: The number of steps that it took.
        held_out_risk_: The measured mean of ½(f − y)² on the standardised target.
        held_out_risk_se_: Its estimated standard error.
        held_out_rmse_: The measured root mean squared error, in the target's units.
        held_out_rmse_se_: Its estimated standard error.
        held_out_predictions_: (n,). Each row's prediction by the model that never saw it. NaN if a
            splitter never tests the row.
        suspicion_: (n,). The held-out residual's size, in robust standard deviations of the
            residuals near that row.
        column_kinds_: "number", "date" or "text", for each column in use.
        notices_: What was found, filled in, set aside or held out together, as `Notice`s.
        estimators_: Only for several targets: each one's estimator, by name. `held_out_` is then by
            name too, and other attributes and all predictions have an entry for each target.
        n_features_in_: The number of columns given to `fit`.
        feature_names_in_: Their names, if they had any.
    """

    def predict(self, X: Any) -> Floats:
        """Return predictions (n,), in the target's units.

        Args:
            X: Rows with the columns given to `fit`, or what `encode` returned.
        """
        if several := self._each("predict", X):
            return np.column_stack(several)
        rows = self._encoded(X)
        return self._model.target.in_units(self._model.predict(rows)[:, 0])

    def predict_interval(self, X: Any, confidence: float = 0.9) -> Floats:
        """Return intervals (n, 2) in the target's units, which are wider where errors are larger.

        They are wider too for a row on new ground, which `encode(X).new_ground` explains.

        Args:
            X: Rows with the columns given to `fit`, or what `encode` returned.
            confidence: The share of new targets that they are estimated to cover.
        """
        if several := self._each("predict_interval", X, confidence):
            return np.stack(several, axis=1)
        level, rows = as_level(confidence), self._encoded(X)
        warn_if_too_few(self._model, level, "The intervals are infinite")
        if self._model.spread is None:
            return cv_plus(fitted_state(self), rows.inputs, level)
        return intervals(self._model, rows, level)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return R², or for several targets its mean over them.

        Args:
            X: Rows with the columns given to `fit`.
            y: Their targets, of which several may have missing cells.
            sample_weight: (n,).
        """
        score = self._mean_score if hasattr(self, "estimators_") else super().score
        return float(score(X, y, sample_weight))

    def _encode_target(self, y: NDArray[Any], weights: Floats) -> Target:
        if y.dtype.kind in "mM":
            raise InputError("y holds dates or durations. Convert them to numbers, such as days.")
        values, used = as_floats(y, "y"), weights > 0
        distinct, place = np.unique(values[used], return_inverse=True)
        scale = NumericScale.standard(distinct, totals(place, weights[used]))
        return Target(scale.apply(values)[:, None], Squared(), scale, given=values)

    def _adopt(self, model: InferenceModel, fitted: Fitted | None) -> None:
        super()._adopt(model, fitted)
        score = self.held_out_.score
        self.held_out_rmse_, self.held_out_rmse_se_ = score.error, score.error_se

    @property
    def held_out_predictions_(self) -> Any:
        return self._by_row("held_out_predictions_", lambda held: held.predictions)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
