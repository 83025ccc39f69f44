"""`StableClassifier`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import special
from sklearn.base import ClassifierMixin

from stablegd.base.arrays import Floats
from stablegd.base.errors import InputError
from stablegd.base.memory import require_memory
from stablegd.estimators.base import StableEstimator, Target
from stablegd.estimators.fitted import Fitted
from stablegd.estimators.sample import Sample
from stablegd.estimators.suspects import MIN_CLASS_ROWS, label_scores, unlearnt_classes
from stablegd.tables.encoder import listed


class StableClassifier(ClassifierMixin, StableEstimator):  # type: ignore[misc]
    """A two-layer network for two or more classes, stopped where its held-out risk is lowest.

    Args:
        width: The number of hidden neurons, which must be even.
        activation: "tanh", "sigmoid", "erf", "softplus" or "gelu". "auto" chooses.
        weight_decay: A number of at least 0. "auto" chooses.
        max_steps: The most steps of descent for each setting that is tried.
        neighbours: The number of stratified folds, or "loo" to leave out one row (or group) at a
            time.
        n_jobs: The number of threads. None means all cores, or what `joblib.parallel_config` says.
        random_state: Decides the starting weights and the folds.

    Attributes:
        classes_: The labels as given, sorted.
        best_step_, n_iter_: The step that was kept, and the number taken.
        held_out_risk_, held_out_risk_se_: The measured log-loss, and its estimated standard error.
        held_out_predictions_, held_out_probabilities_: (n,) and (n, classes). Each row's, by the
            network that never saw it.
        suspicion_: (n,). 1 − the held-out probability of the given class, or 0 if the class is too
            small to have been learnt.
    """

    def predict(self, X: Any) -> NDArray[Any]:
        """Return the likeliest label of each row."""
        likeliest = self._probabilities(self._inputs(X)).argmax(axis=1)
        return np.asarray(self.classes_[likeliest])

    def predict_proba(self, X: Any) -> Floats:
        """Return probabilities (n, classes), in the order of `classes_`."""
        return self._probabilities(self._inputs(X))

    def _probabilities(self, inputs: Floats) -> Floats:
        return probabilities(self._fitted.learnt.model.layers.predict(inputs))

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
            return Target(indicators, "softmax", classes=labels[present])
        return Target(np.diff(indicators), "logistic", classes=labels[present])

    def _cautions(self, sample: Sample, target: Target) -> list[str]:
        assert target.classes is not None
        cautions = super()._cautions(sample, target)
        if small := target.classes[unlearnt_classes(sample)].tolist():
            cautions.append(
                f"Too few rows to learn the class(es) {listed(small)}: each needs at least "
                f"{MIN_CLASS_ROWS} distinct rows, in more than one fold. Their rows are not scored "
                "as suspect. Add rows, in several groups if there are groups, or merge classes."
            )
        return cautions

    def _adopt(self, fitted: Fitted) -> None:
        super()._adopt(fitted)
        assert fitted.classes is not None
        chances, rows = probabilities(fitted.outputs), fitted.sample.distinct_of_row
        self.classes_ = fitted.classes
        self.held_out_probabilities_ = chances[rows]
        self.held_out_predictions_ = fitted.classes[chances.argmax(axis=1)[rows]]
        self.suspicion_ = label_scores(chances, fitted.sample)[rows]


def probabilities(outputs: Floats) -> Floats:
    """Turn one logit (n, 1), or one output for each class (n, k), into probabilities."""
    if outputs.shape[1] == 1:
        return np.asarray(special.expit(np.hstack([-outputs, outputs])))
    return np.asarray(special.softmax(outputs, axis=1))
