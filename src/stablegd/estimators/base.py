"""What the regressor and the classifier share: their arguments, and the course of a fit."""

from __future__ import annotations

import numbers
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, check_random_state

from stablegd.base.arrays import Floats, Indices, Mask, as_count
from stablegd.base.errors import DataWarning, InputError, Notice, warn
from stablegd.base.threads import single_threaded_blas
from stablegd.base.weighted import totals
from stablegd.estimators.encoder import Encoded, Encoder
from stablegd.estimators.fitted import MIN_CLASS_ROWS, Fitted, unlearnt_classes
from stablegd.estimators.frames import as_frame, as_row_weights, as_target, weight_warnings
from stablegd.estimators.intervals import fit_spread, held_out_intervals
from stablegd.estimators.members.member import Context
from stablegd.estimators.members.networks import Hyperparameters
from stablegd.estimators.predictor import StageProgress
from stablegd.estimators.search import fit_predictor, needs_nesting
from stablegd.estimators.training_set import FEW_GROUPS, TrainingSet, merged_rows
from stablegd.heldout.calibration import LEVEL
from stablegd.heldout.folds import Folds, subset, take
from stablegd.heldout.result import HeldOut
from stablegd.heldout.splitting import Neighbours, make_folds, require_neighbours
from stablegd.heldout.target import Target
from stablegd.report.words import listed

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
        neighbours: Neighbours = 10,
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
            groups: (n,). Rows with one label are held out together. A splitter is given them,
                and splits that part them are refused.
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
        settings = self._hyperparameters()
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
        folds = make_folds(
            self.neighbours,
            rows.inputs,
            target.values,
            groups=groups,
            given=(X, y),
            classes=target.strata,
            used=weights > 0,
            seed=settings.seed,
        )
        distinct = merged_rows(rows.inputs, target, folds)
        first, weights = np.unique(distinct, return_index=True)[1], totals(distinct, weights)
        inputs, target, used = rows.inputs[first], target[first], weights > 0
        folds = _in_training_order(take(folds, first), used)
        encoder.notices.extend(folds.notices)
        warn([*encoder.notices, *_sample_warnings(distinct, target, weights, folds)])
        folder = None if checkpoint_folder is None else Path(checkpoint_folder)
        data = TrainingSet(
            inputs[used], *encoder.sources, target[used], weights[used], subset(folds, used)
        )
        nested = needs_nesting(data.folds)
        with single_threaded_blas():
            predictor = fit_predictor(data, settings, nested, progress, folder)
            outputs = predictor.predict_held_out(inputs, folds.of_row)
        spread, spreads = None, np.ones_like(weights)
        if target.classes is None:
            context, residuals = Context(settings.seed, settings.n_jobs), target.values - outputs
            spread, spreads = fit_spread(inputs, residuals, outputs, weights, folds, context)
        sample = distinct, target, weights, folds
        self._adopt(
            Fitted(encoder, *sample, predictor, outputs, settings.seed, spread, spreads, nested)
        )
        return rows

    def _encode_target(self, y: NDArray[Any], weights: Floats) -> Target:
        raise NotImplementedError

    def _adopt(self, fitted: Fitted) -> None:
        """Set the fitted attributes, after a fit or from a model file."""
        self._fitted, search, held = fitted, fitted.predictor.search, _held_out(fitted)
        self.held_out_, self.members_ = held, list(search.members)
        self.best_step_, self.n_iter_ = search.best.best_step, len(search.train_risk) - 1
        self.held_out_risk_, self.held_out_risk_se_ = held.score.risk, held.score.risk_se
        self.suspicion_ = self._by_row(held.suspicion[0])
        self.column_kinds_ = fitted.encoder.kinds
        sample = fitted.distinct_of_row, fitted.target, fitted.weights, fitted.folds
        self.notices_ = [*fitted.encoder.notices, *_sample_warnings(*sample)]
        if repeated := held.folds.n - fitted.folds.n:
            text = f"{repeated:,} row(s) repeat another row, and were held out together with it."
            self.notices_.append(Notice(text))

    def _by_row(self, values: Floats) -> Floats:
        """Spread the held-out rows' values over all n rows, with NaN for the others."""
        found = np.full((self.held_out_.folds.n, *values.shape[1:]), np.nan)
        found[self.held_out_.rows] = values
        return found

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


def _in_training_order(folds: Folds, used: Mask) -> Folds:
    """Order the folds as `subset` will for the rows with weight, which every fold needs."""
    if len(subset(folds, used)) < len(folds):
        raise InputError(
            "A split of neighbours trains or tests only on rows of weight 0. Drop those rows "
            "before splitting."
        )
    tests = sorted(folds.tests, key=lambda test: test[used[test]][0])
    return folds if folds.unused else replace(folds, tests=tuple(tests))


def _held_out(fitted: Fitted) -> HeldOut:
    """Return the result for the rows as given, among which a distinct row's weight is shared."""
    distinct, target = fitted.distinct_of_row, fitted.target
    rows, weights = distinct[fitted.folds.tested[distinct]], fitted.weights / np.bincount(distinct)
    known: dict[str, Any]
    if target.classes is None:
        known = {"spreads": fitted.spreads, "intervals": held_out_intervals(fitted, LEVEL)}
    else:
        small, given = unlearnt_classes(target, fitted.folds, fitted.used), target.class_numbers
        known = {"unlearnt": (given < 0) | small[given]}
    known = {name: values[rows] for name, values in known.items()}
    folds = take(fitted.folds, distinct)
    return HeldOut.of(folds, target[distinct], fitted.outputs[rows], weights[distinct], **known)


def _sample_warnings(
    distinct: Indices, target: Target, weights: Floats, folds: Folds
) -> list[Notice]:
    """Warn of many copies, few groups, uneven weights and small classes among distinct rows."""
    used, texts = weights > 0, []
    if not folds.grouped and (rows := used[distinct].sum()) >= _MANY_COPIES * used.sum():
        texts.append(
            f"Only {used.sum():,} of the {rows:,} rows are distinct. Copies are held out together, "
            "so the held-out error is that of rows never seen, and training may stop too early."
        )
    if folds.grouped and (count := len(np.unique(folds.units[used & folds.tested]))) < FEW_GROUPS:
        texts.append(
            f"The held-out error rests on only {count} group(s), so it is uncertain, and so is "
            "its standard error: a new group may do much better or worse. More groups would "
            "help more than more rows."
        )
    found = [*map(DataWarning, texts), *weight_warnings(weights[used])]
    if target.classes is not None and (small := unlearnt_classes(target, folds, used)).any():
        text = (
            f"Too few rows to learn the class(es) {listed(target.classes[small].tolist())}: each "
            f"needs at least {MIN_CLASS_ROWS} distinct rows, in more than one fold. Their rows are "
            "not scored as suspect. Add rows, in several groups if there are groups, or merge "
            "classes."
        )
        found.append(DataWarning(text))
    return found
