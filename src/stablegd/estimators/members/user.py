"""A user's own scikit-learn estimator as a member of the blend. It gets X as it was given."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.utils.validation import has_fit_parameter

from stablegd.base.arrays import Floats
from stablegd.base.errors import InputError
from stablegd.base.seeding import with_random_state
from stablegd.estimators.members.member import Context, Fit
from stablegd.estimators.predictor import CrossFitted, Function
from stablegd.estimators.training_set import TrainingSet
from stablegd.heldout.curve import as_logits
from stablegd.heldout.indexing import as_indexable, count_rows, take_rows
from stablegd.heldout.target import NumericScale, Target

# A tree's probability of 0 must not become a logit that swamps the blend.
_LEAST_CHANCE = 1e-3


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise InputError(
            f"The member {name} fails on X ({type(error).__name__}: {error}). It gets X as it was "
            "given, so put any encoding or filling that it needs in a Pipeline."
        ) from error


@dataclass(frozen=True, eq=False)
class UserModel(Function):
    """A fitted estimator, whose predictions are put on the scale of the loss."""

    estimator: Any
    target: Target
    takes_given = True

    def predict(self, inputs: Floats) -> Floats:
        raise TypeError("It needs the rows as they were given.")

    def predict_given(self, inputs: Floats, given: Any) -> Floats:
        classes, scale, model = self.target.classes, self.target.scale, self.estimator
        with _explained(type(model).__name__):
            found = model.predict(given) if classes is None else model.predict_proba(given)
        if classes is not None:
            chances = np.zeros((count_rows(given), len(classes)))
            chances[:, classes.searchsorted(model.classes_)] = found
            return as_logits(chances + _LEAST_CHANCE)
        assert scale is not None
        if not np.isfinite(found := np.asarray(found, float).reshape(-1, 1)).all():
            raise InputError(f"The member {model!r} predicts NaN or infinity. Mend or remove it.")
        return scale.apply(found)


@dataclass(frozen=True)
class UserMember:
    name: str
    estimator: Any

    def fit(self, data: TrainingSet, context: Context) -> Fit:
        models = []
        for fold in [*range(len(data.folds)), *[None] * data.wants_full]:
            with _explained(self.name):
                models.append(self._fit(data, data.folds.trained(fold), context.seed))
            context.progress(len(models), len(data.folds) + 1)
        return Fit(CrossFitted(models[-1], tuple(models[: len(data.folds)])))

    def _fit(self, data: TrainingSet, trained: Any, seed: int) -> UserModel:
        try:
            model = clone(self.estimator)
        except RuntimeError:  # CatBoost's constructor changes its arguments.
            model = copy.deepcopy(self.estimator)
        with_random_state(model, seed)
        rows, weights, options = np.flatnonzero(trained), data.weights[trained], {}
        if np.ptp(weights) and has_fit_parameter(model, "sample_weight"):
            options["sample_weight"] = weights
        elif np.ptp(weights):
            rows = rows.repeat(np.round(weights / np.median(weights)).astype(int).clip(max=100))
        model.fit(take_rows(data.given, rows), data.target[rows].given, **options)
        target = data.target
        if target.scale is not None and np.ptp(target.values):
            # Within a nested fold the target is scaled anew, so the way there is found again.
            spread, centre = np.polyfit(target.values[:, 0], np.asarray(target.given), 1)
            target = replace(target, scale=NumericScale(centre, spread))
        return UserModel(model, target[rows[:0]])


def for_members(X: Any, identifiers: Mapping[str, Any]) -> Any:
    """Return X as it was given, but with numeric identifiers constant, since they can leak y."""
    if not hasattr(X, "shape"):
        X = np.asarray(X, object if np.asarray(X).dtype.kind in "US" else None)
    X = as_indexable(X, "X")
    if not identifiers:
        return X
    X = X.to_pandas() if hasattr(X, "to_pandas") else X.copy()
    for place, name in enumerate(getattr(X, "columns", range(X.shape[1]))):
        if not hasattr(X, "columns"):
            X[:, place] = identifiers.get(f"x{place}", X[:, place])
        elif str(name) in identifiers:
            X[name] = identifiers[str(name)]
    return X


def user_members(estimators: Any, classified: bool) -> list[UserMember]:
    """Check the `members` argument, and name each."""
    if not isinstance(estimators, Sequence) or isinstance(estimators, str):
        raise InputError(f"members is {estimators!r}. Pass a list of scikit-learn estimators.")
    needed, found = ("fit", "get_params", "predict_proba" if classified else "predict"), []
    for place, one in enumerate(estimators):
        wrong = isinstance(one, type) or (hasattr(one, "predict_proba") and not classified)
        if wrong or not all(hasattr(one, method) for method in needed):
            kind = "classifier with predict_proba" if classified else "regressor"
            raise InputError(f"members has {one!r}. Pass an instance of a scikit-learn {kind}.")
        twin = any(type(other) is type(one) for other in estimators[:place])
        found.append(UserMember(type(one).__name__ + f" {place + 1}" * twin, one))
    return found
