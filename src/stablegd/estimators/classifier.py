"""`StableClassifier`."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.base import ClassifierMixin

from stablegd.base.arrays import Floats
from stablegd.base.errors import InputError
from stablegd.estimators.base import StableEstimator
from stablegd.estimators.fitted import Fitted
from stablegd.estimators.inference import InferenceModel
from stablegd.estimators.intervals import class_sets, warn_if_too_few
from stablegd.heldout.conformal import as_level
from stablegd.heldout.target import Target


class StableClassifier(ClassifierMixin, StableEstimator):  # type: ignore[misc]
    """A blend of networks, kernels and trees for two or more classes, with its held-out error.

    Args:
        width: The number of hidden neurons, which must be even.
        activation: "auto" for the blend. "tanh", "sigmoid", "erf", "softplus" or "gelu" trains that
            one network.
        weight_decay: The networks', a number of at least 0. "auto" chooses.
        max_steps: The most steps of descent for each network.
        neighbours: The number of stratified folds; "loo" to leave out one row (or group) at a time;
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
        classes_: The labels as given, sorted.
        best_step_: The step at which the leading network was kept.
        n_iter_: The number of steps that it took.
        held_out_risk_: The measured log-loss.
        held_out_risk_se_: Its estimated standard error.
        held_out_predictions_: (n,). Each row's label, by the model that never saw it. None if a
            splitter never tests the row, which then has NaN in the next two.
        held_out_probabilities_: (n, classes). Each row's probabilities, by that model.
        suspicion_: (n,). 1 − the held-out probability of the given class, or 0 if the class is too
            small to have been learnt.
        column_kinds_: "number", "date" or "text", for each column in use.
        notices_: What was found, filled in, set aside or held out together, as `Notice`s.
        estimators_: Only for several targets: each one's estimator, by name. `held_out_` is then by
            name too, and other attributes and all predictions have an entry for each target.
        n_features_in_: The number of columns given to `fit`.
        feature_names_in_: Their names, if they had any.
    """

    def predict(self, X: Any) -> NDArray[Any]:
        """Return the likeliest label of each row.

        Args:
            X: Rows with the columns given to `fit`, or what `encode` returned.
        """
        if several := self._each("predict", X):
            return np.column_stack(several)
        likeliest = self.predict_proba(self._encoded(X)).argmax(axis=1)
        return np.asarray(self.classes_[likeliest])

    def predict_proba(self, X: Any) -> Any:
        """Return probabilities (n, classes), in the order of `classes_`.

        Args:
            X: Rows with the columns given to `fit`, or what `encode` returned.
        """
        if several := self._each("predict_proba", X):
            return several
        rows = self._encoded(X)
        return self._model.target.probabilities(self._model.predict(rows))

    def predict_set(self, X: Any, confidence: float = 0.9) -> Any:
        """Return each row's plausible labels, as booleans (n, classes) in the order of `classes_`.

        A label is in the set if its probability is as high as it was for all but 1 − confidence of
        its own held-out rows, so a rare class is covered as often as a common one. No set is empty.

        Args:
            X: Rows with the columns given to `fit`, or what `encode` returned.
            confidence: The estimated share of each class's new rows whose set holds their label.
        """
        if several := self._each("predict_set", X, confidence):
            return several
        level, rows = as_level(confidence), self._encoded(X)
        warn_if_too_few(self._model, level, "The sets hold every class")
        return class_sets(self._model, rows, level)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the share of right classes, or for several targets its mean over them.

        Args:
            X: Rows with the columns given to `fit`.
            y: Their targets, of which several may have missing cells.
            sample_weight: (n,).
        """
        score = self._mean_score if hasattr(self, "estimators_") else super().score
        return float(score(X, y, sample_weight))

    def _encode_target(self, y: NDArray[Any], weights: Floats) -> Target:
        for row, label in enumerate(y):
            if isinstance(label, float | np.floating) and not float(label).is_integer():
                raise InputError(
                    f"y has {label} in row {row}, so it looks continuous. Use StableRegressor, or "
                    "give the classes as whole numbers or text."
                )
        return Target.of_labels(y, weights)

    def _adopt(self, model: InferenceModel, fitted: Fitted | None) -> None:
        super()._adopt(model, fitted)
        self.classes_ = np.asarray(model.target.classes)

    @property
    def held_out_probabilities_(self) -> Any:
        return self._by_row("held_out_probabilities_", lambda held: held.predictions)

    @property
    def held_out_predictions_(self) -> Any:
        return self._by_row(
            "held_out_predictions_", lambda held: np.asarray(held.classes)[held.predicted_classes]
        )
