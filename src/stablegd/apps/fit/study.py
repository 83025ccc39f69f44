"""A study's further questions: more rows, fewer columns, another site, and how steady it all is."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from stablegd.base.arrays import Floats, as_floats
from stablegd.base.errors import DataWarning, InputError, Notice, silenced, warn
from stablegd.estimators.base import fitted_state, inference_model
from stablegd.estimators.encoding.encoder import Encoded
from stablegd.estimators.encoding.frames import as_target
from stablegd.estimators.fitting import refit, with_main_members
from stablegd.estimators.members.user import user_members
from stablegd.estimators.predictor import Stage
from stablegd.heldout.comparison import Comparison, paired
from stablegd.heldout.copies import row_ids
from stablegd.heldout.folds import Folds
from stablegd.heldout.indexing import as_indexable, count_rows, require_aligned, take_rows
from stablegd.heldout.result import HeldOut
from stablegd.report.words import argument, listed
from stablegd.tables.dtypes import kind_of

_FEWEST_UNITS = 24
_MOST_NEIGHBOURS = 10


def learning_curve(estimator: Any, encoded: Encoded) -> tuple[pd.DataFrame, Comparison] | None:
    """Return the error of neighbours that train on a quarter and on half of the rows, and ours.

    Also compare ours with that of half. There is none for folds in time, or for few rows or groups.
    """
    fitted, held = fitted_state(estimator), estimator.held_out_
    folds, target = held.folds, fitted.target[fitted.distinct_of_row]
    if any(map(len, folds.unused)) or not folds.tested.all() or folds.units.max() < _FEWEST_UNITS:
        return None
    members = user_members(estimator.members or (), target.scale is None)
    settings = replace(estimator._hyperparameters(), seed=fitted.seed, members=members)
    settings = with_main_members(settings, fitted.predictor.search)
    how = settings, Stage("Learning curve"), lambda *_: None, None
    results = [
        refit(encoded, target, np.ones(folds.n), folds.smaller(s), *how) for s in (0.25, 0.5)
    ]
    lines = [
        {
            "rows": round(np.mean([len(train) for train, _ in one.folds.split()])),
            "error": one.score.error if held.classes is None else one.score.risk,
        }
        for one in (*results, held)
    ]
    curve, gain = pd.DataFrame(lines), paired(held, results[1])
    curve.attrs["measure"] = gain.measure
    return curve, gain


def without_columns(estimator: Any, frame: pd.DataFrame, y: Any, names: Sequence[str]) -> HeldOut:
    """Fit again on the same folds. The columns are made constant, so a member still finds them."""
    unused = [name for name in frame if name not in estimator.column_kinds_]
    if estimator.members:
        # A member may read a text that ours set aside.
        unused = [name for name in unused if kind_of(frame[name]) != "text"]
    blanked = frame.copy()
    for name in (*names, *unused):
        blanked[name] = frame[name].iloc[[0] * len(frame)].array
    again = type(estimator)(**estimator.get_params(deep=False))
    again.set_params(
        neighbours=estimator.held_out_.folds, random_state=fitted_state(estimator).seed
    )
    with silenced(Notice):
        held: HeldOut = again.fit(blanked, y).held_out_
    return held


def require_droppable(names: Sequence[str], inputs: Sequence[str]) -> None:
    if names and not set(names) < set(inputs):
        others = [name for name in names if name not in inputs]
        fault = f"{listed(others)}, which is no input" if others else "every input"
        raise InputError(
            f"{argument('compare_without')} names {fault}. Name some, but not all, of the inputs: "
            f"{listed(inputs, 20)}."
        )


def with_targets(test: Any) -> tuple[Any, Any]:
    """Check `test`, and skip its rows that have no target."""
    if not isinstance(test, tuple | list) or len(test) != 2:
        raise InputError("test must hold inputs and targets. Pass test=(X_new, y_new).")
    require_aligned(test[0], y=test[1])
    X, y = as_indexable(test[0], "The test X"), np.asarray(test[1])
    if y.shape != (count_rows(X),) or not (missing := pd.isna(y)).any():
        return X, test[1]
    warn([DataWarning(f"Skipped {missing.sum():,} test row(s) with no target.")])
    return take_rows(X, np.flatnonzero(~missing)), y[~missing]


def on_test_rows(estimator: Any, test: tuple[Any, Any], trained: Encoded) -> HeldOut:
    """Return the result of the model of all rows on other rows, given as (X, y)."""
    model, rows = inference_model(estimator), estimator.encode(test[0])
    ids, new = np.split(row_ids(np.vstack([trained.inputs, rows.inputs])), [len(trained.inputs)])
    # Where the training rows seldom repeat one another, new rows would seldom repeat them.
    if (seen := np.isin(new, ids).sum()) > len(new) * (0.1 + np.mean(np.bincount(ids)[ids] > 1)):
        text = (
            f"{seen:,} of the {len(new):,} test rows have the inputs of a training row, which "
            "flatters the test error. Give rows that were not trained on."
        )
        warn([DataWarning(text)])
    given, target, known = as_target(test[1], n := len(rows.inputs)), model.target, dict[str, Any]()
    if target.scale is not None:
        values = target.scale.apply(given := as_floats(given, "The test y"))[:, None]
        known["intervals"] = estimator.predict_interval(rows)
    else:
        if not (hits := given[:, None] == target.classes).any(axis=1).all():
            label = listed(pd.unique(given[~hits.any(axis=1)]).tolist())
            raise InputError(
                f"The test rows have {label}, which the model has never seen as a class."
            )
        values = 1.0 * hits if hits.shape[1] > 2 else np.diff(1.0 * hits)
        known["event"] = model.rarest_class
    folds = Folds((np.arange(n),), np.arange(n), "test rows")
    target = replace(target, values=values, given=given)
    return HeldOut.of(
        folds, target, model.predict(rows), None, description="measured on test rows", **known
    )


def instability(estimator: Any, encoded: Encoded) -> Floats:
    """Return the standard deviation of each row's prediction, or probability, over the neighbours.

    For classes it is that of the one whose probability moves most.
    """
    fitted = fitted_state(estimator)
    target, models = fitted.target, fitted.predictor.by_fold[-_MOST_NEIGHBOURS:]
    found = [model.predict_given(encoded.inputs, encoded.given) for model in models]
    if target.scale is None:
        found = list(map(target.probabilities, found))
    deviations = np.std(found, axis=0, ddof=len(found) > 1).max(axis=1)
    return np.asarray(deviations * (target.scale.spread if target.scale else 1))
