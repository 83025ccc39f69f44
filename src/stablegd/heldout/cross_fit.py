"""`cross_fit`: the held-out result of a model that someone else trains."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from sklearn.base import clone, is_classifier
from sklearn.utils import get_tags
from sklearn.utils.parallel import Parallel, delayed
from sklearn.utils.validation import has_fit_parameter

from stablegd.base.arrays import Floats, Indices, as_count, as_floats, without_tensor
from stablegd.base.errors import InputError, warn
from stablegd.heldout.folds import Folds
from stablegd.heldout.indexing import (
    as_indexable,
    comparable,
    count_rows,
    require_aligned,
    take_rows,
)
from stablegd.heldout.result import HeldOut
from stablegd.heldout.schemes import KFold
from stablegd.heldout.splitting import Neighbours, make_folds, require_neighbours
from stablegd.heldout.target import NumericScale, Target
from stablegd.models.losses import Squared

# Where scikit-learn's log_loss clips, so that one row cannot make the risk infinite
_LEAST_PROBABILITY = float(np.finfo(float).eps)
MOST_LOGIT = -float(np.log(_LEAST_PROBABILITY))
_FIVE_FOLDS = KFold(5)


def cross_fit(
    fit: Any,
    X: Any,
    y: ArrayLike,
    neighbours: Neighbours = _FIVE_FOLDS,
    groups: ArrayLike | None = None,
    task: Literal["regression", "classification"] | None = None,
    seed: int = 0,
    n_jobs: int | None = None,
) -> HeldOut:
    """Fit a scikit-learn estimator without each fold, and on all rows, and return a `HeldOut`.

    The risk is ½(f − y)², or the log-loss. For a classifier with no `predict_proba` it is the share
    of wrong classes.

    Args:
        fit: The estimator or pipeline, which is cloned. Its `fit` gets the groups if it takes them.
        X: Anything that it takes and that has rows: an array, a DataFrame or a list of texts.
        y: Numbers (n,) or (n, k), or labels (n,).
        neighbours: The folds, in any form that `train` takes, such as another result's `folds`.
        groups: A label for each row. Rows with one label are held out together.
        task: By default it is what the estimator says of itself.
        seed: For a number of folds, and for each `random_state` that is None.
        n_jobs: The number of folds to fit at once, through joblib. None is one, unless
            `joblib.parallel_config` says otherwise.

    Raises:
        InputError: The data or the folds cannot be used, or a prediction is not finite.
    """
    if isinstance(fit, type) or not all(hasattr(fit, m) for m in ("fit", "predict", "get_params")):
        raise InputError(f"fit is {fit!r}. Pass a scikit-learn estimator, such as Ridge().")
    if task not in (None, "regression", "classification"):
        raise InputError(f"task is {task!r}. Use 'regression', 'classification' or None.")
    require_neighbours(neighbours, replacing=False)
    require_aligned(X, y=y, groups=groups)
    X, y, seed = as_indexable(X, "X"), as_indexable(y, "y"), as_count(seed, "The seed", 0)
    classified = is_classifier(fit) if task is None else task == "classification"
    target = _read_target(y, count_rows(X), classified)
    if classified and not hasattr(fit, "predict_proba"):
        target = replace(target, link="margins")
    folds = make_folds(
        neighbours,
        comparable(X),
        target.values,
        groups=groups,
        given=(X, y),
        classes=target.strata,
        seed=seed,
    )
    warn(folds.notices)
    unseeded = [k for k, v in fit.get_params().items() if k.endswith("random_state") and v is None]
    estimator = clone(fit).set_params(**dict.fromkeys(unseeded, seed))
    labels = None if groups is None else np.asarray(groups)
    job = _Estimator(estimator, X, y, labels if has_fit_parameter(fit, "groups") else None, target)
    found = predict_folds(job.predict, folds, n_jobs)
    if not np.isfinite(found).all():
        row = np.flatnonzero(folds.tested)[np.isfinite(found).all(axis=1).argmin()]
        raise InputError(f"The held-out prediction of row {row} is not finite. Check the model.")
    known: dict[str, Any] = {"model": job.fit(np.arange(folds.n))}
    if classified:
        found, known["chosen"] = found[:, 1:], found[:, 0].astype(np.intp)
    if target.link == "margins":
        known["losses"] = 1.0 * (known["chosen"] != target.class_numbers[folds.tested])
        known["predictions"] = np.eye(len(np.asarray(target.classes)))[known["chosen"]]
    return HeldOut.of(folds, target, found, None, **known)


def predict_folds(
    predict: Callable[[Indices, Indices], Floats], folds: Folds, n_jobs: int | None = 1
) -> Floats:
    """Call predict(train, test) for each fold, and join its (rows, k) in the rows' order."""
    if n_jobs == 1:  # in this process, whatever joblib's backend
        parts = [predict(*split) for split in folds.split()]
    else:
        parts = Parallel(n_jobs)(delayed(predict)(*split) for split in folds.split())
    return np.asarray(np.concatenate(parts)[np.argsort(np.concatenate(folds.tests))])


def as_logits(probabilities: Floats) -> Floats:
    """Turn (n, classes) into outputs for the log-loss: one log-odds for two, or else logarithms."""
    logs = np.log(np.maximum(probabilities, _LEAST_PROBABILITY))
    return np.diff(logs) if logs.shape[1] == 2 else logs


def _read_target(y: Any, n: int, classified: bool) -> Target:
    given: NDArray[Any] = np.asarray(without_tensor(y))
    given = given[:, 0] if given.shape[1:] == (1,) else given
    if given.shape[:1] != (n,) or given.ndim > 2 - classified:
        each = "one label" if classified else "a value"
        raise InputError(
            f"y has shape {given.shape}, and X has {n} rows. Pass {each} for each row."
        )
    if (missing := pd.isna(given).reshape(n, -1).any(axis=1)).any():
        raise InputError(f"y is missing in row {missing.argmax()}. Fill it in, or drop the row.")
    if classified:
        return Target.of_labels(given)
    return Target(as_floats(given, "y").reshape(n, -1), Squared(), NumericScale(0, 1), given=given)


@dataclass(frozen=True)
class _Estimator:
    """An unfitted estimator with its rows, as a worker is sent it."""

    estimator: Any
    X: Any
    y: Any
    groups: NDArray[Any] | None
    target: Target

    def fit(self, train: Indices) -> Any:
        extra = {} if self.groups is None else {"groups": self.groups[train]}
        model = clone(self.estimator)
        model.fit(self._rows(train, train), take_rows(self.y, train), **extra)
        return model

    def predict(self, train: Indices, test: Indices) -> Floats:
        """Return outputs (rows, k), and before them for classes the number of the predicted one."""
        model, rows = self.fit(train), self._rows(test, train)
        if self.target.classes is None:
            return np.asarray(model.predict(rows), np.float64).reshape(len(test), -1)
        place = pd.Index(self.target.classes).get_indexer
        chosen, seen = place(np.ravel(model.predict(rows))), place(model.classes_)
        # A class that the fold never saw has no chance.
        chances = np.zeros((len(test), len(self.target.classes)))
        if hasattr(model, "predict_proba"):
            chances[:, seen] = model.predict_proba(rows)
        elif hasattr(model, "decision_function"):
            margins = model.decision_function(rows).reshape(len(test), -1)
            chances[:, seen] = self.target.probabilities(margins)[:, : len(seen)]
        else:
            chances[np.arange(len(test)), chosen] = 1
        return np.column_stack([chosen, as_logits(chances)])

    def _rows(self, rows: Indices, train: Indices) -> Any:
        """A precomputed kernel has a column for each training row."""
        part = take_rows(self.X, rows)
        pairwise = (
            hasattr(self.estimator, "__sklearn_tags__")
            and get_tags(self.estimator).input_tags.pairwise
        )
        return take_rows(part.T, train).T if pairwise else part
