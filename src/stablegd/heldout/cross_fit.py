"""`cross_fit`: the held-out result of a model that someone else trains."""

from __future__ import annotations

import logging
import pickle
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import joblib
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from scipy import stats
from sklearn import config_context, get_config
from sklearn.base import clone, is_classifier
from sklearn.utils import get_tags
from sklearn.utils.parallel import Parallel, delayed
from sklearn.utils.validation import has_fit_parameter

from stablegd.base.arrays import Floats, Indices, as_count, without_tensor
from stablegd.base.errors import InputError, warn
from stablegd.base.seeding import with_random_state
from stablegd.base.workers import Workers, dask_is_active, off_the_cluster
from stablegd.heldout.copies import row_ids
from stablegd.heldout.curve import (
    Metric,
    as_logits,
    best_point,
    losses_of,
    read_outputs,
    read_target,
    result,
)
from stablegd.heldout.folds import Folds, in_order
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
from stablegd.heldout.target import Target
from stablegd.heldout.user_function import CARRIED, Call, UserFunction, agree, predictions

_FIVE_FOLDS = KFold(5)
_LONG_SECONDS = 10.0


@dataclass(frozen=True)
class CrossFit:
    """What `error_bound` needs to know of how a result came about.

    Attributes:
        classify: Gives a model's class numbers for some rows.
        copies: The number of rows that repeat another.
        earlier: The number of points on the first fold's curve before its last.
    """

    X: Any
    classify: Callable[[Any, Any], Indices]
    copies: int
    earlier: int = 0


def cross_fit(
    fit: Any,
    X: Any,
    y: ArrayLike,
    neighbours: Neighbours = _FIVE_FOLDS,
    groups: ArrayLike | None = None,
    task: Literal["regression", "classification"] | None = None,
    seed: int = 0,
    n_jobs: int | None = None,
    *,
    metric: Metric = "loss",
    progress: Callable[[int, int], None] | None = None,
) -> HeldOut:
    """Run your own training without each fold, and then on all rows, and return a `HeldOut`.

    The risk is ½(f − y)², or the log-loss. For classes without probabilities it is the share wrong.

    Args:
        fit: A function fit(X, y) or fit(X, y, record), which gets only the rows that it may see,
            and returns a function from rows to numbers or class probabilities. Each call of
            record(predict) adds a step to the held-out curve, and True means stop there. Or a
            scikit-learn estimator, which is cloned, and gets the groups if its `fit` takes them.
        X: An array, a tensor, a DataFrame, a list, a dict of those, or a Dataset.
        y: Numbers (n,) or (n, k), or labels (n,).
        neighbours: The folds, in any form that `train` takes, such as another result's `folds`.
        groups: A label for each row. Rows with one label are held out together.
        task: By default an estimator says it, and a function's predictions show it.
        seed: For a number of folds; for Python, NumPy and PyTorch before each call of a function;
            and for each `random_state` that is None.
        n_jobs: The number of folds to fit at once, through joblib. None is one, unless
            `joblib.parallel_config` says otherwise.
        metric: What the best step is best in: "loss", "error", or a function of (y, predictions)
            such as scikit-learn's `roc_auc_score` or `mean_absolute_error`.
        progress: Called with the fits done and the fits in all. By default a long job logs them.

    Raises:
        InputError: The data, the folds or the predictions cannot be used, or the function carries
            a trained model from one call to the next.
    """
    is_estimator = all(hasattr(fit, method) for method in ("fit", "predict", "get_params"))
    is_function = callable(fit) and not hasattr(fit, "named_parameters")
    if isinstance(fit, type) or not (is_estimator or is_function):
        raise InputError(
            f"fit is {fit!r}. Pass a function of (X, y) that trains a new model, or a scikit-learn "
            "estimator, such as Ridge()."
        )
    if task not in (None, "regression", "classification"):
        raise InputError(f"task is {task!r}. Use 'regression', 'classification' or None.")
    if metric not in ("loss", "error") and not callable(metric):
        raise InputError(
            f"metric is {metric!r}. Use 'loss', 'error' or a function of (y, predictions)."
        )
    require_neighbours(neighbours, replacing=False)
    require_aligned(X, y=y, groups=groups)
    X, y, seed = as_indexable(X, "X"), as_indexable(y, "y"), as_count(seed, "The seed", 0)
    if is_estimator and task is None:
        task = "classification" if is_classifier(fit) else "regression"
    given = _one_per_row(y, count_rows(X), task == "classification")
    # For a function this is a first reading, which serves only to make the folds.
    target = read_target(given, np.full(1, np.nan), task)
    classes, inputs = target.strata, comparable(X)
    copies = len(given) - len(set(row_ids(inputs, target.values)))
    folds = make_folds(
        neighbours, inputs, target.values, groups=groups, given=(X, y), classes=classes, seed=seed
    )
    warn(folds.notices)
    tell = _Progress(len(folds) + 1, progress)
    if not is_estimator:
        return _of_function(
            UserFunction(fit, X, y, seed), given, task, folds, metric, n_jobs, tell, copies
        )
    if target.classes is not None and not hasattr(fit, "predict_proba"):
        target = replace(target, link="margins")
    estimator = with_random_state(clone(fit), seed)
    labels = np.asarray(groups) if groups is not None and has_fit_parameter(fit, "groups") else None
    job = _Estimator(estimator, X, y, labels, target)
    models, parts = zip(*map(tell, _each_fold(job.fold, folds, n_jobs)), strict=True)
    full = tell(off_the_cluster(job.fit, np.arange(folds.n)))
    found, known = in_order(parts, folds), {"model": full}
    if target.classes is not None:
        found, known["chosen"] = found[:, 1:], found[:, 0].astype(np.intp)
        known["fold_mistakes"] = _mistakes(known["chosen"][None], target, folds)
    origin = CrossFit(X, job.classify, copies)
    return result(folds, target, found, first_model=models[0], origin=origin, **known)


def _of_function(
    job: UserFunction,
    y: NDArray[Any],
    task: str | None,
    folds: Folds,
    metric: Metric,
    n_jobs: int | None,
    tell: _Progress,
    copies: int,
) -> HeldOut:
    calls: list[Call] = []
    for call in map(tell, _each_fold(job.fold, folds, n_jobs)):
        # A fault in the predictions shows after one fold.
        read_outputs(call.final, read_target(y, call.final, task))
        if calls and call.final.shape[1] != calls[0].final.shape[1]:
            raise InputError("The folds predict different classes. Give a column for every label.")
        calls.append(call)
    # What is returned may be more than what was last recorded, such as an average of weights.
    altered = any(call.points and not agree(call.points[-1], call.final) for call in calls)
    count = max(1, *(len(call.points) + altered for call in calls))
    # A fold that ended sooner stays where it ended.
    curves = (
        call.points[: count - 1] + [call.final] * max(1, count - len(call.points)) for call in calls
    )
    target = read_target(y, found := in_order(map(np.array, curves), folds), task)
    outputs, tested = read_outputs(found, target), target[folds.tested]
    losses, best = losses_of(tested, outputs), best_point(tested, outputs, metric)
    _require_fresh_starts(job, calls[0], target, folds, losses[0])

    rows, stop = np.arange(folds.n), best + 1 if best + 1 < count else None
    # A few rows are predicted at each step as in the folds, in case that changes the module's mode.
    full = off_the_cluster(job.run, rows, rows[:2], stop, altered)
    if full.overran:
        full = off_the_cluster(job.run, rows, rows[:2], stop, True)
    first_model = None if job.is_overwritten(calls[0], folds.tests[0]) else calls[0].model
    known = {"model": tell(full.model), "first_model": first_model, "risk": losses.mean(axis=1)}
    if any(call.points for call in calls):
        known |= {"steps": np.arange(1, count + 1), "best_step": best + 1}
    if target.classes is not None:
        known["fold_mistakes"] = _mistakes(target.chosen(outputs), target, folds)
    origin = CrossFit(job.X, partial(_classify, target), copies, len(calls[0].points))
    return result(folds, target, outputs[best], origin=origin, **known)


def _classify(target: Target, model: Any, X: Any) -> Indices:
    return target.chosen(read_outputs(predictions(model, X), target))


def _require_fresh_starts(
    job: UserFunction, first: Call, target: Target, folds: Folds, losses: Floats
) -> None:
    """Refuse a function that carries its learning on, by a way that its variables do not show.

    It is suspect if later calls changed the first fold's model, or if the later folds start far
    better than the first. The first fold is then begun again, and must not have gained.
    """
    (train, test), own = next(iter(folds.split())), folds.of_row[folds.tested] == 0
    shared = job.is_overwritten(first, test)
    if shared or (
        not own.all()
        and stats.mannwhitneyu(losses[own], losses[~own], alternative="greater").pvalue < 0.001
    ):
        again = off_the_cluster(job.run, train, test, 1, True).first
        before, after = (
            losses_of(target[test], read_outputs(f, target)) for f in (first.first, again)
        )
        gain = before - after
        if not agree(first.first, again) and (shared or gain.mean() > 2 * stats.sem(gain)):
            raise InputError(CARRIED)


def _each_fold(work: Callable[..., Any], folds: Folds, n_jobs: int | None) -> Any:
    jobs = (delayed(work)(number, *split) for number, split in enumerate(folds.split()))
    if not dask_is_active():
        yield from Parallel(n_jobs, return_as="generator")(jobs)
        return
    # joblib's Dask backend fails when a worker takes scattered rows with it, and hangs without any.
    with Workers(n_jobs, at_most=len(folds)) as workers:
        yield from workers.map(partial(_sent_fold, work, folds, get_config()), range(len(folds)))


def _sent_fold(work: Callable[..., Any], folds: Folds, config: dict[str, Any], number: int) -> Any:
    """Each fold gets a copy, since the caller could not see what a function carried on a worker."""
    work = pickle.loads(pickle.dumps(joblib.wrap_non_picklable_objects(work, keep_wrapper=False)))
    with config_context(**config), joblib.parallel_config("threading", n_jobs=1):
        return work(number, np.flatnonzero(folds.trained(number)), folds.tests[number])


def _mistakes(chosen: Indices, target: Target, folds: Folds) -> Floats:
    """Count the wrong classes among (points, rows), as (points, folds)."""
    wrong, of_row = chosen != target.class_numbers[folds.tested], folds.of_row[folds.tested]
    return np.array([np.bincount(of_row, each, len(folds)) for each in wrong], float)


class _Progress:
    """Counts each result that passes through it."""

    def __init__(self, total: int, progress: Callable[[int, int], None] | None) -> None:
        self._done, self._total, self._progress = 0, total, progress
        self._began = self._told = time.monotonic()

    def __call__(self, value: Any) -> Any:
        self._done += 1
        if self._progress is not None:
            self._progress(self._done, self._total)
        elif (now := time.monotonic()) - self._told > _LONG_SECONDS:
            self._told, left = now, (now - self._began) * (self._total / self._done - 1)
            # Python shows a warning even where logging was never set up.
            text = "cross_fit: %d of %d fits are done, and about %.0f seconds are left."
            logging.getLogger("stablegd").warning(text, self._done, self._total, left)
        return value


def _one_per_row(y: Any, n: int, classified: bool) -> NDArray[Any]:
    given: NDArray[Any] = np.asarray(without_tensor(y))
    given = given[:, 0] if given.shape[1:] == (1,) else given
    if given.shape[:1] != (n,) or given.ndim > 2 - classified:
        each = "one label" if classified else "a value"
        raise InputError(
            f"y has shape {given.shape}, and X has {n} rows. Pass {each} for each row."
        )
    if (missing := pd.isna(given).reshape(n, -1).any(axis=1)).any():
        raise InputError(f"y is missing in row {missing.argmax()}. Fill it in, or drop the row.")
    return given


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

    def fold(self, number: int, train: Indices, test: Indices) -> tuple[Any, Floats]:
        """Only the first fold keeps its model."""
        model = self.fit(train)
        return None if number else model, self._predict(model, self._rows(test, train))

    def classify(self, model: Any, X: Any) -> Indices:
        return self._predict(model, X)[:, 0].astype(np.intp)

    def _predict(self, model: Any, rows: Any) -> Floats:
        """Return outputs (rows, k), and before them for classes the number of the predicted one."""
        test = range(count_rows(rows))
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
