"""What the regressor and the classifier share: their arguments, and the course of a fit."""

from __future__ import annotations

import numbers
import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, check_random_state

from stablegd.base.arrays import Floats, as_count
from stablegd.base.errors import DataWarning, DuplicateRowsWarning, InputError, Notice
from stablegd.base.threads import single_threaded_blas
from stablegd.estimators.encoder import Encoded, Encoder
from stablegd.estimators.fitted import Fitted, fit_spread
from stablegd.estimators.folds import FEW_GROUPS, NeighboursSetting, Sample, TrainingSet
from stablegd.estimators.frames import as_frame, as_row_weights, as_target, weight_warnings
from stablegd.estimators.networks import Hyperparameters
from stablegd.estimators.predictor import StageProgress
from stablegd.estimators.search import fit_predictor, needs_nesting
from stablegd.estimators.target import Target
from stablegd.training.neighbours import distinct_row_ids

# With this many copies of the average row, the held-out rows no longer resemble new ones.
_MANY_COPIES = 5


class StableEstimator(BaseEstimator):  # type: ignore[misc]
    """Subclasses say how to encode the target, and what to publish about a fit."""

    def __init__(
        self,
        *,
        width: int = 256,
        activation: str = "auto",
        weight_decay: float | Literal["auto"] = "auto",
        max_steps: int = 2000,
        neighbours: NeighboursSetting = 10,
        n_jobs: int | None = None,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.width = width
        self.activation = activation
        self.weight_decay = weight_decay
        self.max_steps = max_steps
        self.neighbours = neighbours
        self.n_jobs = n_jobs
        self.random_state = random_state

    def fit(
        self,
        X: Any,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        *,
        progress: StageProgress | None = None,
        checkpoint_folder: str | os.PathLike[str] | None = None,
    ) -> Self:
        """Train on all rows, beside neighbours whose held-out risk makes every choice.

        Args:
            X: An array or DataFrame (n, columns). It may hold text, dates and missing cells.
            y: The target (n,).
            sample_weight: (n,). A whole weight acts as that many copies of its row.
            groups: (n,). Rows with one label are held out together. A splitter is given them.
            progress: Called now and then with a stage's name, its steps so far and its most steps.
            checkpoint_folder: Where to save the networks as they train. With a whole number for
                `random_state`, the same call resumes from there, to the same result.
        """
        self._fit(X, y, sample_weight, groups, progress, checkpoint_folder)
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
        progress: StageProgress | None = None,
        checkpoint_folder: str | os.PathLike[str] | None = None,
    ) -> Encoded:
        # If this fit fails, the last one must not live on beside the new column names.
        for name in [name for name in vars(self) if name.endswith("_") or name == "_fitted"]:
            delattr(self, name)
        settings, neighbours = self._hyperparameters(), self._neighbours()
        progress = as_progress(progress)
        if not isinstance(checkpoint_folder, str | os.PathLike | None):
            raise InputError(f"checkpoint_folder is {checkpoint_folder!r}. Give a folder's path.")
        frame = as_frame(self, X, reset=True)
        given, weights = as_target(y, len(frame)), as_row_weights(sample_weight, len(frame))
        if np.count_nonzero(weights) < 2:
            raise InputError("There is only 1 sample to learn from. Give at least 2 rows.")
        target = self._encode_target(given, weights)
        encoder = Encoder.fit(frame, weights)
        rows = encoder.transform(frame)
        sample, first = Sample.split(
            rows.inputs, target, weights, groups, neighbours, settings.seed
        )
        inputs, target = rows.inputs[first], target[first]
        encoder.notices.extend(_copies_across_splits(inputs, target, sample))
        _warn([*encoder.notices, *self._sample_warnings(sample, target)])
        folder = None if checkpoint_folder is None else Path(checkpoint_folder)
        used = sample.used
        data = TrainingSet(inputs[used], *encoder.sources, target[used], sample.subset(used))
        nested = needs_nesting(data, neighbours)
        with single_threaded_blas():
            predictor = fit_predictor(data, settings, nested, progress, folder)
            outputs = predictor.predict_held_out(inputs, sample.folds)
        spread, spreads = (
            fit_spread(inputs, target, outputs, sample, settings.seed, settings.n_jobs)
            if target.classes is None
            else (None, np.ones(len(inputs)))
        )
        self._adopt(
            Fitted(
                encoder, sample, target, predictor, outputs, settings.seed, spread, spreads, nested
            )
        )
        return rows

    def _encode_target(self, y: NDArray[Any], weights: Floats) -> Target:
        raise NotImplementedError

    def _sample_warnings(self, sample: Sample, target: Target) -> list[Notice]:
        rows, distinct = sample.used[sample.distinct_of_row].sum(), sample.used.sum()
        text = (
            f"Only {distinct:,} of the {rows:,} rows are distinct. Copies are held out together, "
            "so the held-out error is that of rows never seen, and training may stop too early."
        )
        copies = not sample.grouped and rows >= _MANY_COPIES * distinct
        found: list[Notice] = [DataWarning(text)] if copies else []
        if sample.grouped and (count := sample.n_units) < FEW_GROUPS:
            text = (
                f"The held-out error rests on only {count} group(s), so it is uncertain, and so is "
                "its standard error: a new group may do much better or worse. More groups would "
                "help more than more rows."
            )
            found.append(DataWarning(text))
        return found + weight_warnings(sample.weights[sample.used])

    def _adopt(self, fitted: Fitted) -> None:
        """Set the fitted attributes, after a fit or from a model file."""
        self._fitted = fitted
        search, score, sample = fitted.predictor.search, fitted.score, fitted.sample
        self.best_step_, self.n_iter_ = search.best.best_step, len(search.train_risk) - 1
        self.held_out_risk_, self.held_out_risk_se_ = score.risk, score.risk_se
        self.column_kinds_ = fitted.encoder.kinds
        self.notices_ = [*fitted.encoder.notices, *self._sample_warnings(sample, fitted.target)]
        if repeated := len(sample.distinct_of_row) - len(sample.folds):
            text = f"{repeated:,} row(s) repeat another row, and were held out together with it."
            self.notices_.append(Notice(text))

    def _encoded(self, X: Any, *, by_name: bool = False) -> Encoded:
        """Encode new rows, and warn of what training did not prepare for."""
        check_is_fitted(self)
        encoder = self._fitted.encoder
        if isinstance(X, Encoded):
            if list(X.encoder.columns.items()) != list(encoder.columns.items()):
                raise InputError("X was encoded by another fit. Pass the rows themselves.")
            return X
        if by_name and len(X):
            rows = encoder.transform(X.rename(columns=str))
        else:
            frame = as_frame(self, X, reset=False)
            rows = encoder.transform(frame.set_axis(list(encoder.descriptions), axis=1))
        _warn(rows.notices)
        return rows

    def _hyperparameters(self) -> Hyperparameters:
        decay = self.weight_decay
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

    def _neighbours(self) -> NeighboursSetting:
        given = self.neighbours
        if isinstance(given, numbers.Integral):
            return as_count(given, "neighbours", 2)
        splits = hasattr(given, "split") or isinstance(given, Iterable)
        if given != "loo" if isinstance(given, str) else isinstance(given, type) or not splits:
            raise InputError(
                f"neighbours is {given!r}. Use a number of folds, such as 10, or 'loo', or a "
                "scikit-learn splitter, such as TimeSeriesSplit(5)."
            )
        return given

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_fitted")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.sparse = True
        return tags


def fitted_state(estimator: object) -> Fitted:
    """Return all that a fit left behind, for the model file and the report."""
    if not isinstance(estimator, StableEstimator):
        raise InputError(
            f"estimator is a {type(estimator).__name__}. "
            "Pass a fitted StableRegressor or StableClassifier."
        )
    if not estimator.__sklearn_is_fitted__():
        raise InputError("The estimator is not fitted. Call fit first.")
    return estimator._fitted


def as_progress(progress: StageProgress | None) -> StageProgress:
    """Return a function to report progress to, which by default does nothing."""
    if progress is not None and not callable(progress):
        raise InputError(f"progress is {progress!r}. Pass a function of (stage, done, total).")
    return progress or (lambda stage, done, total: None)


def _copies_across_splits(inputs: Floats, target: Target, sample: Sample) -> list[Notice]:
    """Our own folds keep copies together, and groups say themselves which rows are independent."""
    if not sample.unused or sample.grouped:
        return []
    ids = distinct_row_ids(inputs, target.values)
    leaked = sum(
        int(np.isin(ids[sample.scored & (sample.folds == fold)], ids[sample.trained(fold)]).sum())
        for fold in range(sample.n_folds)
    )
    text = (
        f"{leaked:,} held-out row(s) have a copy among the rows that their split trains on, which "
        "flatters the error unless new rows will repeat old ones too. Drop the copies, or give "
        "neighbours a number of folds, which keeps them together."
    )
    return [DuplicateRowsWarning(text)] if leaked else []


def _warn(notices: Iterable[Notice]) -> None:
    """Warn of all but routine notices, at the line that called the public method two calls up."""
    for notice in notices:
        if isinstance(notice, DataWarning):
            # A copy, since a warning that a filter raises would keep its traceback.
            warnings.warn(type(notice)(*notice.args), stacklevel=4)
