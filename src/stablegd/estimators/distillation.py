"""Replace the training rows in a model's kernels by synthetic centres, so that it holds none."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from stablegd.base.arrays import Floats
from stablegd.base.workers import Workers
from stablegd.estimators.blend import Blend
from stablegd.estimators.members.centres import synthetic_rows
from stablegd.estimators.members.kernels import KernelRidge
from stablegd.estimators.predictor import Function, Predictor
from stablegd.estimators.training_set import TrainingSet
from stablegd.heldout.copies import row_ids

# The folds are distilled too if that would raise their risk by more than this share of it.
_NEGLIGIBLE = 0.06
_PROBES = 200
# The share of the blend below which a kernel is worth fewer centres
_MINOR = 0.25
# How closely to fit the training rows. Too close a fit costs accuracy between them.
_PENALTY, _IF_ROWS_RECUR = 0.1, 1e-7
_RECURRING = 0.2


def distil(
    predictor: Predictor, data: TrainingSet, nested: bool, seed: int, n_jobs: int | None
) -> Predictor:
    """Distil the model of all rows, and each fold's if that changes the error they measure.

    With `nested` each fold's is a whole fit, and so is always distilled.
    """
    share = _recurring_share(data)
    convert = partial(_distilled, _IF_ROWS_RECUR if share > _RECURRING else _PENALTY, seed)
    with Workers(n_jobs, at_most=2) as workers:
        exact, full = predictor.full, convert(predictor.full, each=workers.map_locally)

    def excess(inputs: Floats) -> float:
        """The loss that the change adds, to second order. Cross-entropy has a curvature of ≤ ¼."""
        squares = np.square(full.predict(inputs) - exact.predict(inputs)).sum(axis=1)
        return float(squares.mean() / (2 if data.target.classes is None else 8))

    rows = data.inputs[:: max(1, len(data.inputs) // _PROBES)]
    added = share * excess(rows) + (1 - share) * excess(synthetic_rows(rows, rows, _PROBES, seed))
    risk = min(member.held_out_risk for member in predictor.search.members)
    if added <= _NEGLIGIBLE * risk and not nested:
        return replace(predictor, full=full)
    with Workers(n_jobs, at_most=predictor.n_folds) as workers:
        by_fold = tuple(workers.map_locally(convert, predictor.by_fold))
    return replace(predictor, full=full, by_fold=by_fold)


def _distilled(
    penalty: float, seed: int, function: Any, weight: float = 1.0, each: Any = map
) -> Function:
    inside = partial(_distilled, penalty, seed)
    if isinstance(function, KernelRidge):
        return function.on_synthetic_centres(penalty, seed, weight < _MINOR)
    if isinstance(function, Blend):
        shares = weight * function.weights / (function.weights.sum() or 1)
        pairs = list(zip(function.members, shares, strict=True))
        return replace(function, members=tuple(each(lambda pair: inside(*pair), pairs)))
    found: Function = function
    return replace(function, inner=inside(function.inner, weight)) if function.parts else found


def _recurring_share(data: TrainingSet) -> float:
    """The share of held-out rows whose very inputs are in another fold, as new rows' will be."""
    ids = row_ids(data.inputs)
    folds_of_id = np.bincount(np.unique(np.column_stack([ids, data.folds.of_row]), axis=0)[:, 0])
    return float(np.average(folds_of_id[ids] > 1, weights=data.weights))
