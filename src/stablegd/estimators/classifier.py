"""`StableClassifier`."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import special
from sklearn.base import ClassifierMixin

from stablegd.base.arrays import Floats
from stablegd.base.errors import DataWarning, InputError, Notice
from stablegd.base.memory import require_memory
from stablegd.estimators.base import StableEstimator
from stablegd.estimators.fitted import Fitted
from stablegd.estimators.folds import Sample
from stablegd.estimators.intervals import as_level, conformal_quantile, warn_if_too_few
from stablegd.estimators.target import Target
from stablegd.models.losses import Logistic, Softmax
from stablegd.tables.spelling import Mask, listed

# A class with fewer distinct rows is not expected to have been learnt.
_MIN_CLASS_ROWS = 5


class StableClassifier(ClassifierMixin, StableEstimator):  # type: ignore[misc]
    """A blend of networks, kernels and trees for two or more classes, with its held-out error.

    Args:
        width: The number of hidden neurons, which must be even.
        activation: "auto" for the blend. "tanh", "sigmoid", "erf", "softplus" or "gelu" trains that
            one network, and keeps no training inputs.
        weight_decay: The networks', a number of at least 0. "auto" chooses.
        max_steps: The most steps of descent for each network.
        neighbours: The number of stratified folds; "loo" to leave out one row (or group) at a time;
            or a scikit-learn splitter, or (train, test) pairs, whose test sets do not overlap.
        n_jobs: The number of threads. None means all cores, or what `joblib.parallel_config` says.
        random_state: Decides the starting weights, the batches and the folds.

    Attributes:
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
        notices_: What was filled in, set aside or held out together, as `Notice`s.
        n_features_in_: The number of columns given to `fit`.
        feature_names_in_: Their names, if they had any.
    """

    def predict(self, X: Any) -> NDArray[Any]:
        """Return the likeliest label of each row.

        Args:
            X: Rows with the columns given to `fit`, or what `encode` returned.
        """
        likeliest = self.predict_proba(self._encoded(X)).argmax(axis=1)
        return np.asarray(self.classes_[likeliest])

    def predict_proba(self, X: Any) -> Floats:
        """Return probabilities (n, classes), in the order of `classes_`.

        Args:
            X: Rows with the columns given to `fit`, or what `encode` returned.
        """
        inputs = self._encoded(X).inputs
        return _probabilities(self._fitted.predictor.predict(inputs))

    def predict_set(self, X: Any, confidence: float = 0.9) -> Mask:
        """Return each row's plausible labels, as booleans (n, classes) in the order of `classes_`.

        A label is in the set if its probability is as high as the true label's was for all but
        1 − confidence of the held-out rows (Sadinle, Lei & Wasserman 2019). Where the model is
        right more often than the confidence asks, the sets of the most doubtful rows are empty.

        Args:
            X: Rows with the columns given to `fit`, or what `encode` returned.
            confidence: The share of new labels that the sets are estimated to contain.
        """
        level, inputs = as_level(confidence), self._encoded(X).inputs
        fitted, rows = self._fitted, self._fitted.sample.scored
        warn_if_too_few(fitted, level, "The sets hold every class")
        labels = fitted.target[rows].class_numbers
        given = _surprise(fitted.outputs[rows])[np.arange(len(labels)), labels]
        most = conformal_quantile(given, fitted.sample.weights[rows], level)
        return np.asarray(_surprise(fitted.predictor.predict(inputs)) <= most)

    def _encode_target(self, y: NDArray[Any], weights: Floats) -> Target:
        for row, label in enumerate(y):
            if isinstance(label, float | np.floating) and not float(label).is_integer():
                raise InputError(
                    f"y has {label} in row {row}, so it looks continuous. Use StableRegressor, or "
                    "give the classes as whole numbers or text."
                )
        try:
            labels, codes = np.unique(y, return_inverse=True)
        except TypeError:
            raise InputError(
                "y mixes types of label. Give all as text, or all as numbers."
            ) from None
        present = np.flatnonzero(np.bincount(codes, weights))
        if len(present) < 2:
            raise InputError(
                f"y has only one class, {listed(labels[present].tolist())}, among the rows that "
                "have weight. Give at least 2 classes."
            )
        require_memory(
            8 * 8 * len(y) * len(present),
            f"Learning {len(present):,} classes from {len(y):,} rows",
            "Merge some classes, or use StableRegressor if y is a quantity.",
        )
        indicators = 1.0 * (codes[:, None] == present)
        if len(present) > 2:
            return Target(indicators, Softmax(), classes=labels[present])
        return Target(np.diff(indicators), Logistic(), classes=labels[present])

    def _sample_warnings(self, sample: Sample, target: Target) -> list[Notice]:
        assert target.classes is not None
        found = super()._sample_warnings(sample, target)
        if small := target.classes[_unlearnt_classes(sample, target)].tolist():
            text = (
                f"Too few rows to learn the class(es) {listed(small)}: each needs at least "
                f"{_MIN_CLASS_ROWS} distinct rows, in more than one fold. Their rows are not "
                "scored as suspect. Add rows, in several groups if there are groups, or merge "
                "classes."
            )
            found.append(DataWarning(text))
        return found

    def _adopt(self, fitted: Fitted) -> None:
        super()._adopt(fitted)
        target, rows = fitted.target, fitted.sample.distinct_of_row
        assert target.classes is not None
        chances, given = _probabilities(fitted.outputs)[rows], target.class_numbers[rows]
        self.classes_ = target.classes
        self.held_out_probabilities_ = chances
        self.held_out_predictions_ = target.classes[chances.argmax(axis=1)]
        if (untested := fitted.sample.fold_of_row < 0).any():
            self.held_out_predictions_ = self.held_out_predictions_.astype(object)
            self.held_out_predictions_[untested] = None
        unlearnt = ~untested & ((given < 0) | _unlearnt_classes(fitted.sample, target)[given])
        self.suspicion_ = np.where(unlearnt, 0.0, 1 - chances[np.arange(len(rows)), given])


def _probabilities(outputs: Floats) -> Floats:
    """Turn one logit (n, 1), or one output for each class (n, k), into probabilities."""
    if outputs.shape[1] == 1:
        return np.asarray(special.expit(np.hstack([-outputs, outputs])))
    return np.asarray(special.softmax(outputs, axis=1))


def _surprise(outputs: Floats) -> Floats:
    """Return −ln of each probability, which keeps apart those that round to 1."""
    if outputs.shape[1] == 1:
        return np.asarray(-special.log_expit(np.hstack([-outputs, outputs])))
    return np.asarray(-special.log_softmax(outputs, axis=1))


def _unlearnt_classes(sample: Sample, target: Target) -> Mask:
    """Mark the classes that have too few distinct rows, or that lie wholly within one fold."""
    codes, folds = target.class_numbers[sample.used], sample.folds[sample.used]
    classes_by_fold = np.unique(np.column_stack([codes, folds]), axis=0)[:, 0]
    return np.asarray((np.bincount(codes) < _MIN_CLASS_ROWS) | (np.bincount(classes_by_fold) < 2))
