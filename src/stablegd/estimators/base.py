"""What the regressor and the classifier share: their arguments, and the course of a fit."""

from __future__ import annotations

import numbers
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, check_random_state

from stablegd.base.arrays import Floats, Mask, as_count
from stablegd.base.errors import InputError, MissingRowsError, warn
from stablegd.estimators.encoding.encoder import Encoded
from stablegd.estimators.encoding.frames import as_frame, as_row_weights, as_target
from stablegd.estimators.fitted import Fitted
from stablegd.estimators.fitting import fit_layout, for_inference
from stablegd.estimators.inference import InferenceModel
from stablegd.estimators.members.networks import Hyperparameters
from stablegd.estimators.members.user import for_members, user_members
from stablegd.estimators.predictor import StageProgress
from stablegd.estimators.several import among_all, each_target, has_several, within
from stablegd.estimators.structure.layout import lay_out
from stablegd.heldout.indexing import require_aligned
from stablegd.heldout.result import HeldOut, StoredHeldOut
from stablegd.heldout.splitting import Neighbours, require_neighbours
from stablegd.heldout.target import Target
from stablegd.report.words import listed


class StableEstimator(BaseEstimator):  # type: ignore[misc]
    """Subclasses say how to encode the target, and what to publish about a fit."""

    def __init__(
        self,
        *,
        width: int = 256,
        activation: str = "auto",
        weight_decay: float | Literal["auto"] = "auto",
        max_steps: int = 2000,
        neighbours: Neighbours = 10,
        keep: Collection[str] = (),
        members: Sequence[Any] = (),
        n_jobs: int | None = None,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.width = width
        self.activation = activation
        self.weight_decay = weight_decay
        self.max_steps = max_steps
        self.neighbours = neighbours
        self.keep = keep
        self.members = members
        self.n_jobs = n_jobs
        self.random_state = random_state

    def fit(
        self,
        X: Any,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        *,
        times: ArrayLike | None = None,
        progress: StageProgress | None = None,
        checkpoint_folder: str | os.PathLike[str] | None = None,
    ) -> Self:
        """Train on all rows, beside neighbours whose held-out risk makes every choice.

        Args:
            X: An array or DataFrame (n, columns). It may hold text, dates and missing cells.
            y: The target (n,), or several (n, k), which may have missing cells.
            sample_weight: (n,). A whole weight acts as that many copies of its row.
            groups: (n,), or a column's name. Rows with one label are held out together, and splits
                that part them are refused. None looks for them, and False says there are none.
            times: (n,), or a column's name: dates or numbers. Each row is then predicted from
                earlier rows only. None and False are as for `groups`. Neither is looked for if
                `neighbours` gives the splits.
            progress: Called now and then with a stage's name, its steps so far and its most steps.
            checkpoint_folder: Where to save the networks as they train. With a whole number for
                `random_state`, the same call resumes from there, to the same result.
        """
        if not has_several(y):
            self._fit(X, y, sample_weight, groups, times, progress, checkpoint_folder)
            return self
        self._forget()
        require_aligned(X, y=y, sample_weight=sample_weight, groups=groups, times=times)
        parts, present = {}, {}
        for name, present[name], taken, cells in each_target(X, y):
            part = parts[name] = type(self)(**self.get_params(deep=False))
            part.neighbours = within(self.neighbours, present[name])
            folder = checkpoint_folder and Path(checkpoint_folder) / f"target-{len(parts)}"
            by_row = taken(sample_weight), taken(groups), taken(times)
            try:
                part._fit(taken(X), cells, *by_row, progress, folder)
            except InputError as error:
                error.add_note(f"That was for the target {name!r}.")
                raise
        return self._adopt_several(parts, present)

    def fit_encode(self, X: Any, y: ArrayLike, **options: Any) -> Encoded:
        """Fit, and return the training rows as `encode` would, without encoding them again.

        Args:
            X: As for `fit`.
            y: As for `fit`.
            **options: The other arguments of `fit`.
        """
        return self._fit(X, y, **options)

    def encode(self, X: Any) -> Encoded:
        """Encode rows once, for several predictions or to see which of them are extrapolations.

        Args:
            X: Rows like those given to `fit`. A DataFrame's columns are found by name, and only
                those in `column_kinds_` are needed. An array's columns are named x0, x1 and so on.
        """
        return self._encoded(X, by_name=isinstance(X, pd.DataFrame))

    def _fit(
        self,
        X: Any,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        times: ArrayLike | None = None,
        progress: StageProgress | None = None,
        checkpoint_folder: str | os.PathLike[str] | None = None,
    ) -> Encoded:
        self._forget()
        settings = self._hyperparameters()
        progress = as_progress(progress)
        if not isinstance(checkpoint_folder, str | os.PathLike | None):
            raise InputError(f"checkpoint_folder is {checkpoint_folder!r}. Give a folder's path.")
        require_aligned(X, y=y, sample_weight=sample_weight, groups=groups, times=times)
        frame = as_frame(self, X, reset=True)
        given, weights = as_target(y, len(frame)), as_row_weights(sample_weight, len(frame))
        if np.count_nonzero(weights) < 2:
            raise InputError("There is only 1 sample to learn from. Give at least 2 rows.")
        target = self._encode_target(given, weights)
        settings = replace(settings, members=user_members(self.members or (), target.scale is None))
        layout = lay_out(
            X,
            frame,
            target,
            weights,
            groups=groups,
            times=times,
            neighbours=self.neighbours,
            keep=self.keep,
        )
        if self.members:
            self._identifiers = layout.identifiers
            layout = layout.with_given(for_members(X, self._identifiers))
        folds = layout.folds(self.neighbours, settings.seed, (X, y))
        folder = None if checkpoint_folder is None else Path(checkpoint_folder)
        fitted = fit_layout(layout, weights, folds, settings, progress, folder)
        self._adopt(for_inference(fitted), fitted)
        warn(fitted.structure)
        return layout.rows

    def _encode_target(self, y: NDArray[Any], weights: Floats) -> Target:
        raise NotImplementedError

    def _adopt(self, model: InferenceModel, fitted: Fitted | None) -> None:
        """Set the fitted attributes, after a fit or from a model file."""
        self._model, self._fitted, search, held = model, fitted, model.search, model.held_out
        self.held_out_: Any = held
        self.members_ = list(search.members)
        self.best_step_, self.n_iter_ = search.best.best_step, len(search.train_risk) - 1
        self.held_out_risk_, self.held_out_risk_se_ = held.score.risk, held.score.risk_se
        self.column_kinds_, self.notices_ = model.encoder.kinds, list(model.notices)

    @property
    def suspicion_(self) -> Any:
        return self._by_row("suspicion_", lambda held: held.suspicion[0])

    def _adopt_several(self, parts: Mapping[str, Any], present: Mapping[str, Mask]) -> Self:
        """Take on an estimator for each target. `present` has its rows, if they are known."""
        self.estimators_, self._present = dict(parts), dict(present)
        self.held_out_ = {n: among_all(one.held_out_, present.get(n)) for n, one in parts.items()}
        self.notices_ = [type(t)(f"{n}: {t}") for n, one in parts.items() for t in one.notices_]
        first = next(iter(parts.values()))
        for name, value in vars(first).items():
            if name in ("n_features_in_", "feature_names_in_"):
                setattr(self, name, value)
            elif name.endswith("_") and name not in vars(self):
                values = [getattr(one, name, np.nan) for one in parts.values()]
                setattr(self, name, np.array(values) if np.isscalar(value) else values)
        return self

    def _each(self, method: str, *arguments: Any) -> list[Any]:
        """Call a method of each target's estimator. With one target, there are none."""
        parts = getattr(self, "estimators_", {}).values()
        if len(set(map(type, parts))) > 1 and method != "predict":
            raise InputError("Some targets are numbers and some classes. Use `estimators_[name]`.")
        found = [getattr(one, method)(*arguments) for one in parts]
        # Numbers beside labels would all become text.
        return [np.array(one, object) for one in found] if len(set(map(type, parts))) > 1 else found

    def _mean_score(self, X: Any, y: Any, sample_weight: Any) -> float:
        """Average the targets' scores, each on the rows that have it."""
        parts = self.estimators_
        found = list(
            each_target(X, y if hasattr(y, "columns") else pd.DataFrame(y, columns=[*parts]))
        )
        if {name for name, *_ in found} != set(parts):
            raise InputError(f"Pass the targets that were fitted: {listed(parts)}.")
        scores = [
            parts[n].score(take(X), cells, take(sample_weight)) for n, _, take, cells in found
        ]
        return float(np.mean(scores))

    def _forget(self) -> None:
        """If a fit fails, the last one must not live on beside the new column names."""
        for name in [*vars(self)]:
            if name.endswith("_") or name in ("_fitted", "_model", "_present", "_identifiers"):
                delattr(self, name)

    def _by_row(self, need: str, values: Callable[[HeldOut], Any]) -> Any:
        """Spread the held-out rows' values over all n rows, with NaN for the others."""
        check_is_fitted(self)
        several, columns = isinstance(self.held_out_, dict), []
        for held in self.held_out_.values() if several else [self.held_out_]:
            if isinstance(held, StoredHeldOut):
                raise MissingRowsError(need)
            found = np.asarray(values(held))
            if len(found) < held.folds.n:
                blank = np.nan if found.dtype.kind == "f" else None
                found, own = np.full((held.folds.n, *found.shape[1:]), blank), found
                found[held.rows] = own
            columns.append(found)
        if not several:
            return found
        return np.column_stack(columns) if found.ndim == 1 else columns

    def _encoded(self, X: Any, *, by_name: bool = False) -> Encoded:
        """Encode new rows, and warn of what training did not prepare for."""
        check_is_fitted(self)
        encoder = inference_model(self).encoder
        if isinstance(X, Encoded):
            if list(X.encoder.columns.items()) != list(encoder.columns.items()):
                raise InputError("X was encoded by another fit. Pass the rows themselves.")
            return X
        if by_name and len(X):
            rows = encoder.transform(X.rename(columns=str))
        else:
            frame = as_frame(self, X, reset=False)
            rows = encoder.transform(frame.set_axis(list(encoder.descriptions), axis=1))
        warn(rows.notices)
        if not hasattr(self, "_identifiers"):
            return rows
        return replace(rows, given=for_members(X, self._identifiers))

    def _hyperparameters(self) -> Hyperparameters:
        decay = self.weight_decay
        require_neighbours(self.neighbours, replacing=False)
        if not (isinstance(decay, numbers.Real) and 0 <= decay < np.inf) and str(decay) != "auto":
            raise InputError(f"weight_decay is {decay!r}. Use 'auto' or a number of at least 0.")
        if isinstance(self.random_state, np.random.RandomState | None):
            seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        else:
            seed = as_count(self.random_state, "random_state", 0)
        return Hyperparameters(
            width=as_count(self.width, "width", 2),
            activation=self.activation,
            weight_decay="auto" if isinstance(decay, str) else float(decay),
            max_steps=as_count(self.max_steps, "max_steps"),
            seed=seed,
            n_jobs=self.n_jobs,
        )

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_model") or hasattr(self, "estimators_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.sparse = True
        return tags


def inference_model(estimator: object) -> InferenceModel:
    """Return the part of a fitted estimator that predicts."""
    if not isinstance(estimator, StableEstimator):
        raise InputError(
            f"estimator is a {type(estimator).__name__}. "
            "Pass a fitted StableRegressor or StableClassifier."
        )
    if not estimator.__sklearn_is_fitted__():
        raise InputError("The estimator is not fitted. Call fit first.")
    if hasattr(estimator, "estimators_"):
        raise InputError("This is for one target. Use one of the estimator's `estimators_`.")
    return estimator._model


def fitted_state(estimator: Any, need: str = "assess") -> Fitted:
    """Return all that a fit left behind. `need` says what for, if the rows are missing."""
    inference_model(estimator)
    if not isinstance(fitted := estimator._fitted, Fitted):
        raise MissingRowsError(need)
    return fitted


def as_progress(progress: StageProgress | None) -> StageProgress:
    """Return a function to report progress to, which by default does nothing."""
    if progress is not None and not callable(progress):
        raise InputError(f"progress is {progress!r}. Pass a function of (stage, done, total).")
    return progress or (lambda stage, done, total: None)
