"""`StableRegressor`."""

import math
import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.base import RegressorMixin

from stablegd.base.arrays import Floats, as_floats
from stablegd.base.errors import InputError
from stablegd.estimators.base import StableEstimator, Target
from stablegd.estimators.fitted import Fitted
from stablegd.estimators.intervals import as_level, cv_plus, rows_needed
from stablegd.estimators.suspects import residual_scores
from stablegd.tables.codes import totals
from stablegd.tables.scaling import NumericScale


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
        best_step_, n_iter_: The step that was kept, and the number taken.
        held_out_risk_, held_out_risk_se_: The measured mean of ½(f − y)² on the standardised
            target, and its estimated standard error.
        held_out_rmse_, held_out_rmse_se_: The root mean squared error, in the target's units.
        held_out_predictions_: (n,). Each row's prediction by the network that never saw it.
        suspicion_: (n,). The held-out residual's size, in robust standard deviations.
    """

    def predict(self, X: Any) -> Floats:
        """Return predictions (n,), in the target's units."""
        inputs = self._inputs(X)
        return self._in_units(self._fitted.learnt.model.layers.predict(inputs)[:, 0])

    def predict_interval(self, X: Any, confidence: float = 0.9) -> Floats:
        """Return CV+ intervals (n, 2) in the target's units, or jackknife+ ones with "loo".

        They aim to cover a share `confidence` of new targets. What is proved is about
        2·confidence − 1, and only for a step that is fixed in advance; see the manual.
        """
        level, inputs = as_level(confidence), self._inputs(X)
        fitted, sample, used = self._fitted, self._fitted.sample, self._fitted.sample.used
        if used.sum() < rows_needed(level):
            warnings.warn(
                f"The intervals are infinite: a confidence of {confidence} needs at least "
                f"{rows_needed(level):,} distinct training rows, and there were {used.sum():,}. "
                "Lower the confidence or add rows.",
                UserWarning,
                stacklevel=2,
            )
        residuals = np.abs(fitted.outputs - sample.targets)[used, 0]
        held_out = sample.folds[used], residuals, sample.weights[used]
        return self._in_units(cv_plus(fitted.learnt.neighbours, *held_out, inputs, level))

    def _encode_target(self, y: NDArray[Any], weights: Floats) -> Target:
        if y.dtype.kind in "mM":
            raise InputError("y holds dates or durations. Convert them to numbers, such as days.")
        values, used = as_floats(y, "y"), weights > 0
        distinct, place = np.unique(values[used], return_inverse=True)
        scale = NumericScale.standard(distinct, totals(place, weights[used]))
        return Target(scale.apply(values)[:, None], "squared", scale=scale)

    def _adopt(self, fitted: Fitted) -> None:
        super()._adopt(fitted)
        assert fitted.target_scale is not None
        sample, spread = fitted.sample, fitted.target_scale.spread
        self.held_out_predictions_ = self._in_units(fitted.outputs[sample.distinct_of_row, 0])
        residuals = (fitted.outputs - sample.targets)[:, 0]
        self.suspicion_ = residual_scores(residuals, sample.weights)[sample.distinct_of_row]
        # The delta method: √(2R) has the slope 1/√(2R).
        root = math.sqrt(2 * self.held_out_risk_)
        self.held_out_rmse_ = spread * root
        self.held_out_rmse_se_ = spread * (self.held_out_risk_se_ / root) if root else 0.0

    def _in_units(self, outputs: Floats) -> Floats:
        scale = self._fitted.target_scale
        assert scale is not None
        return scale.centre + scale.spread * outputs
