"""What the regressor and the classifier share: their arguments, and the course of a fit."""

from __future__ import annotations

import numbers
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, check_random_state

from stablegd.base.arrays import Floats, as_count
from stablegd.base.errors import InputError, MissingRowsError, warn
from stablegd.estimators.encoding.encoder import Encoded
from stablegd.estimators.encoding.frames import as_frame, as_row_weights, as_target
from stablegd.estimators.fitted import Fitted
from stablegd.estimators.fitting import fit_layout, for_inference
from stablegd.estimators.inference import InferenceModel
from stablegd.estimators.members.networks import Hyperparameters
from stablegd.estimators.predictor import StageProgress
from stablegd.estimators.structure.layout import lay_out
from stablegd.heldout.indexing import require_aligned
from stablegd.heldout.result import HeldOut
from stablegd.heldout.splitting import Neighbours, require_neighbours
from stablegd.heldout.target import Target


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
        n_jobs: int | None = None,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.width = width
        self.activation = activation
        self.weight_decay = weight_decay
        self.max_steps = max_steps
        self.neighbours = neighbours
        self.keep = keep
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
            y: The target (n,).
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
        self._fit(X, y, sample_weight, groups, times, progress, checkpoint_folder)
        return self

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
        # If this fit fails, the last one must not live on beside the new column names.
        for name in [
            name for name in vars(self) if name.endswith("_") or name in ("_fitted", "_model")
        ]:
            delattr(self, name)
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
        self.held_out_, self.members_ = held, list(search.members)
        self.best_step_, self.n_iter_ = search.best.best_step, len(search.train_risk) - 1
        self.held_out_risk_, self.held_out_risk_se_ = held.score.risk, held.score.risk_se
        self.column_kinds_, self.notices_ = model.encoder.kinds, list(model.notices)

    @property
    def suspicion_(self) -> Floats:
        return self._by_row(self._with_rows("suspicion_").suspicion[0])

    def _with_rows(self, need: str) -> HeldOut:
        check_is_fitted(self)
        if self._fitted is None:
            raise MissingRowsError(need)
        return self.held_out_

    def _by_row(self, values: Floats) -> Floats:
        """Spread the held-out rows' values over all n rows, with NaN for the others."""
        found = np.full((self.held_out_.folds.n, *values.shape[1:]), np.nan)
        found[self.held_out_.rows] = values
        return found

    def _encoded(self, X: Any, *, by_name: bool = False) -> Encoded:
        """Encode new rows, and warn of what training did not prepare for."""
        check_is_fitted(self)
        encoder = self._model.encoder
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
        return rows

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
        return hasattr(self, "_model")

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
