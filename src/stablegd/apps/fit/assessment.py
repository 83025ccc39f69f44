"""`assess`: measure a fitted estimator on its held-out rows, and report in words and in files."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import call
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from stablegd.apps.baselines import baselines
from stablegd.apps.fit import findings, study
from stablegd.apps.fit.classes import by_class, threshold_table
from stablegd.apps.fit.comparison import metrics_table
from stablegd.apps.fit.effects import main_effects
from stablegd.apps.fit.files import report_files
from stablegd.apps.fit.importance import Importance, measure_importance
from stablegd.apps.fit.measurements import Measurements
from stablegd.base.arrays import as_floats
from stablegd.base.errors import DataWarning, InputError, Notice, warn
from stablegd.base.threads import single_threaded_blas
from stablegd.base.workers import Workers
from stablegd.estimators.base import as_progress, fitted_state, inference_model
from stablegd.estimators.encoding.encoder import Encoded
from stablegd.estimators.encoding.frames import as_target
from stablegd.estimators.fitted import Fitted
from stablegd.estimators.model_file import Estimator, joined, load_model, model_bytes
from stablegd.estimators.predictor import Stage, StageProgress
from stablegd.estimators.several import each_target
from stablegd.heldout.calibration import margin
from stablegd.heldout.indexing import require_aligned
from stablegd.heldout.result import HeldOut, in_quarters
from stablegd.report.folder import MODEL_NAME
from stablegd.report.results import write_report
from stablegd.report.words import listed
from stablegd.tables.task import Prepared


@dataclass(frozen=True, eq=False, repr=False)
class Assessment(Measurements):
    """How well a fitted estimator does. All is measured on held-out rows, unless called estimated.

    Attributes:
        estimator: The estimator, as it was when assessed.
        target_name: The name of y, or "y" if it had none.
        score: The estimator's risk and error, with their estimated standard errors.
        train_risk: Its mean loss on the rows that it learnt from.
        baselines: The scores of a "linear" model, a "constant" and "boosting", on the same folds.
            Boosting is left out if there are very many classes.
        metrics: A line for the "model" and for each baseline, with `r2` and `mae`, or with
            `balanced_accuracy` and `average_precision`, beside `HeldOut.metrics`. `lead` is how
            much lower the model's risk is than that line's, with the standard error `lead_se`.
        comparisons: The model's `Comparison` with each baseline, with itself on "half the rows",
            and with itself "without" some columns.
        learning_curve: The held-out `error`, the RMSE or the log-loss, by the `rows` trained on.
            None for folds in time, under 25 rows or groups, or a model that beats no constant.
        without: The columns of `compare_without`, and the `HeldOut` without them, or None.
        test: The `HeldOut` of the test rows, or None.
        subgroups: `HeldOut.by`, of the held-out rows and of any test rows, or None.
        importance: One line for each column in use, the most important first. `rise` is how much
            the RMSE or the log-loss rises when the column is shuffled, and `deviation` is the
            standard deviation of that over the repeats. Of over 200 columns, all but 40 have NaN.
        joint_importance: The same for each set of strongly correlated `columns`, shuffled together.
            The columns with NaN above are one set, which is marked `screened_out`.
        shuffled_rows: The number of rows behind `importance`. A large table is sampled.
        repeats: The number of times that each column was shuffled.
        effects: For the main sets of `columns`, the model's estimated mean `predictions` at some
            `values` of the first, and their `shape` in words. For classes they are the probability
            of the class `label`.
        rows: Each training row's `given` target, `held_out_prediction`, `suspicion` and for classes
            `probability_LABEL`, in the order given, and with the index of X or y if they had one.
            A row that was never held out has only the first. Last is the `instability`: the
            standard deviation of its prediction or probability over the neighbours.
        suspects: `rows` by falling suspicion: the first are those to check again.
        inputs: The columns of X, or None if X was already encoded. There are then no `effects`.
        confusion: Rows of each given class (down) by held-out prediction (across), or None.
        by_class: Each class's `rows`, how many were `found`, its `recall` and `precision`, and its
            `auc` and `average_precision` against the other classes. None for numbers.
        thresholds: For each of a few values of a `threshold` on the rarest class's probability, the
            rows `found` and `missed`, the `false_alarms`, `recall` and `precision`, or None.
        calibration: One line for each bin of predictions from `low` to `high`, with its `rows`,
            the share of hits that was `claimed`, the measured `share`, and that share's estimated
            95% `share_range`. A hit is a class that came true, or a value within its held-out
            interval. The intervals have the median `width`.
        half_width: The margin that covers 90% of the held-out errors, or None for classes.
        still_falling: Whether the leading network reached the limit on steps with its best step
            near the end.
        notices: What was filled in, set aside or doubtful, as `Notice`s, with the warnings first.
        table: The file's lines, IDs and unused columns, if `stablegd fit` read the rows from one.
        places: With several targets, these rows' places among all.
        command: The words of that command.
    """

    @property
    def cautions(self) -> list[str]:
        """What could mislead, in plain sentences. The warnings among `notices` are included."""
        return findings.cautions(self)

    @property
    def findings(self) -> list[str]:
        """What error to expect and what was trained, in plain sentences."""
        return findings.findings(self)

    def report(
        self, folder: str | os.PathLike[str], *, with_model: bool = False, overwrite: bool = False
    ) -> None:
        """Write report.html, summary.json, curves.csv and rows.csv.

        Args:
            folder: It is made if need be. An earlier fit's files in it are replaced.
            with_model: Whether to write or replace model.stablegd too, for `stablegd predict`.
            overwrite: Whether to replace files that are no fit's, such as an analysis.

        Raises:
            InputError: A file cannot be made or written. The message says where the others are.
        """
        _report({self.target_name: self}, Path(folder), with_model, overwrite)

    def __repr__(self) -> str:
        return "\n\n".join([*(f"Warning: {text}" for text in self.cautions), *self.findings])


class Assessments(dict[str, Assessment]):
    """The `Assessment` of each of several targets, by name, with one `report` for all."""

    def report(
        self, folder: str | os.PathLike[str], *, with_model: bool = False, overwrite: bool = False
    ) -> None:
        _report(self, Path(folder), with_model, overwrite)


def _report(
    each: Mapping[str, Assessment], folder: Path, with_model: bool, overwrite: bool
) -> None:
    files, tables = dict(report_files(each)), [one.table for one in each.values() if one.table]
    estimator = joined({name: one.estimator for name, one in each.items()}, {})
    if with_model:
        # It is moved into place last, so a folder that has a new model has its report too.
        readings = [(table.schema, table.id_name) for table in tables]
        files[MODEL_NAME] = partial(model_bytes, estimator, *readings)
    write_report(folder, files, "stablegd fit", overwrite)
    if not with_model and _holds_another_fit(folder / MODEL_NAME, estimator):
        text = (
            f"{folder / MODEL_NAME} is not the model that this report describes. Pass "
            "with_model=True to replace it."
        )
        warn([DataWarning(text)])


def assess(
    estimator: Estimator,
    X: Any,
    y: ArrayLike,
    *,
    test: tuple[Any, ArrayLike] | None = None,
    by: ArrayLike | None = None,
    compare_without: Sequence[str] = (),
    progress: StageProgress | None = None,
    table: Prepared | None = None,
) -> Any:
    """Measure a fitted estimator's error, baselines, calibration, columns and suspect rows.

    Each row is judged by the copy that never saw it, and the folds and groups are those of the fit.
    It returns an `Assessment`. For several targets it returns a dict of them, with one `report`.

    Args:
        estimator: A `StableRegressor` or `StableClassifier`, fitted without `sample_weight`.
        X: The rows that it was fitted on, in the same order, or what `fit_encode` returned.
        y: The target that it was fitted on.
        test: (X, y) of other rows, such as another site's, to score the model of all rows on.
        by: A column of X, or a label for each row, to give each subgroup's error.
        compare_without: Columns to fit again without, to see whether they earn their cost.
        progress: Called with a stage's name, the work done, and the work in all or None.
        table: For `stablegd fit`: what the reader found in the file that X and y came from.

    Raises:
        InputError: The estimator is unfitted or weighted, or X and y are not its training data.
    """
    if hasattr(estimator, "estimators_"):
        return _of_several(estimator, X, y, test, by, compare_without, progress)
    fitted, progress = fitted_state(estimator), as_progress(progress)
    require_aligned(X, y=y, by=by)
    encoded, held = estimator.encode(X), estimator.held_out_
    inputs, frame = encoded.inputs, _given_columns(fitted, X) if table is None else table.frame
    given = as_target(y, len(inputs))
    given = as_floats(given, "y") if held.classes is None else given
    _require_training_data(fitted, encoded, given)
    dropped = (
        [compare_without] if isinstance(compare_without, str) else [*map(str, compare_without)]
    )
    study.require_droppable(dropped, [] if frame is None else list(estimator.column_kinds_))
    test = None if test is None else study.with_targets(test)
    tested = None if test is None else study.on_test_rows(estimator, test, encoded)
    subgroups = None if by is None else _subgroups(by, held, frame, tested, test and test[0])
    # Logistic regression's default penalty suits columns of variance 1.
    columns, target = inputs[:, :-1] * fitted.encoder.norm, fitted.target[fitted.distinct_of_row]
    rare = None if held.classes is None else inference_model(estimator).rarest_class

    with Workers(estimator.n_jobs, at_most=2) as workers:
        progress(Stage("Fitting the baselines", 0, 0.3), 0, None)
        fitting = partial(baselines, columns, target, held.folds, fitted.seed)
        shuffling = partial(measure_importance, fitted, held, encoded)
        moving = partial(study.instability, estimator, encoded)
        jobs: list[Callable[[], Any]] = [fitting, shuffling, moving]
        parts = workers.map_locally(call, jobs)
        rivals, doubts = next(parts)
        rivals = {kind: replace(rival, weights=held.weights) for kind, rival in rivals.items()}
        progress(Stage("Shuffling the columns", 0.3, 0.6), 0, None)
        importance: Importance = next(parts)
        moves, trained = next(parts), fitted.predictor.predict(inputs, None, encoded.given)

    name = getattr(y, "name", None) if table is None else table.target_name
    notices = [*map(Notice, [] if table is None else table.notices), *estimator.notices_, *doubts]
    comparisons = {kind: held.compare(rival) for kind, rival in rivals.items()}
    assessment = Assessment(
        estimator=copy.copy(estimator),
        target_name="y" if name is None else str(name),
        score=held.score,
        train_risk=float(target.loss.value(trained, target.values).mean()),
        baselines={kind: rival.score for kind, rival in rivals.items()},
        metrics=metrics_table({"model": held, **rivals}),
        comparisons=comparisons,
        test=tested,
        subgroups=subgroups,
        importance=importance.alone,
        joint_importance=importance.joint,
        shuffled_rows=importance.rows,
        repeats=importance.repeats,
        rows=_rows(estimator, given, X, y).assign(instability=moves),
        inputs=frame,
        # Warnings come first, or the routine notices would bury them.
        notices=sorted(notices, key=lambda notice: type(notice) is Notice),
        table=table,
        calibration=held.calibration(),
        half_width=margin(held.predictions, given[held.rows]) if rare is None else None,
        **({} if rare is None else _of_classes(held, rare)),
    )
    if dropped and frame is not None:
        progress(Stage("Fitting without the columns", 0.6, 0.9), 0, None)
        other = study.without_columns(estimator, frame, given, dropped)
        comparisons["without"] = held.compare(other)
        assessment = replace(assessment, without=(dropped, other))
    if not findings.has_skill(assessment):
        return assessment
    progress(Stage("Fitting on fewer rows", 0.9, 1), 0, None)
    with Workers(estimator.n_jobs, at_most=2) as workers:
        jobs = [partial(study.learning_curve, estimator, encoded), list]
        if frame is not None:
            jobs[1] = partial(main_effects, fitted, held, encoded, frame, importance.joint, rare)
        curve, effects = workers.map_locally(call, jobs)
    if curve is not None:
        comparisons["half the rows"] = curve[1]
    return replace(assessment, learning_curve=curve and curve[0], effects=effects)


def _of_several(
    estimator: Any, X: Any, y: Any, test: Any, by: Any, dropped: Any, progress: Any
) -> Assessments:
    tests = {} if test is None else {n: (take(test[0]), y) for n, _, take, y in each_target(*test)}
    found = Assessments()
    for name, present, take, cells in each_target(X, y):
        if name not in estimator.estimators_ or (tests and name not in tests):
            raise InputError(f"Pass the targets that were fitted: {listed(estimator.estimators_)}.")
        options: Any = {"test": tests.get(name), "by": take(by), "compare_without": dropped}
        one = assess(estimator.estimators_[name], take(X), cells, progress=progress, **options)
        found[name] = replace(one, places=np.flatnonzero(present))
    return found


def _subgroups(
    by: Any, held: HeldOut, frame: Any, tested: HeldOut | None, new: Any
) -> pd.DataFrame:
    """The test rows are divided too, if they have that column."""
    name = by if isinstance(by, str) else getattr(by, "name", None) or "subgroup"
    if isinstance(by, str) and by not in getattr(frame, "columns", ()):
        raise InputError(f"by is {by!r}, and X has no such column. Give a label for each row.")
    labels = frame[by] if isinstance(by, str) else by
    tables = {"held out": held.by(labels)}
    if tested is not None and name in getattr(new, "columns", ()):
        # Both are cut at the same places.
        both = in_quarters(pd.concat([pd.Series(labels), new[name]], ignore_index=True))
        tables = {"held out": held.by(both[: len(labels)]), "test": tested.by(both[len(labels) :])}
    elif tested is not None:
        warn([DataWarning(f"The test rows have no column {name!r}, so they are not divided.")])
    return pd.concat(
        {key: one.rename(index=str) for key, one in tables.items()}, names=["source", name]
    )


def _holds_another_fit(path: Path, estimator: Estimator) -> bool:
    try:
        saved = load_model(path)
    except InputError:
        return path.exists()
    return not np.array_equal(saved.held_out_risk_, estimator.held_out_risk_)


def _of_classes(held: HeldOut, rare: int) -> dict[str, Any]:
    chances, given = held.predictions, held.target.class_numbers
    return {
        "by_class": by_class(chances, given).set_axis(
            pd.Index(np.asarray(held.classes), name="class")
        ),
        "thresholds": threshold_table(chances, given, rare),
    }


def _rows(estimator: Estimator, given: Any, X: Any, y: Any) -> pd.DataFrame:
    columns = {
        "given": given,
        "held_out_prediction": estimator.held_out_predictions_,
        "suspicion": estimator.suspicion_,
    }
    for place, label in enumerate(getattr(estimator, "classes_", ())):
        columns[f"probability_{label}"] = estimator.held_out_probabilities_[:, place]
    indexes = (data.index for data in (X, y) if isinstance(data, pd.DataFrame | pd.Series))
    return pd.DataFrame(columns, next(indexes, None))


def _given_columns(fitted: Fitted, X: Any) -> pd.DataFrame | None:
    """Return X under the names that the encoder knows its columns by."""
    if isinstance(X, Encoded):
        return None
    if hasattr(X, "to_pandas"):
        X = X.to_pandas()
    if isinstance(X, pd.DataFrame):
        return X.rename(columns=str)
    frame = pd.DataFrame(X.toarray() if hasattr(X, "toarray") else X)
    return frame.set_axis(list(fitted.encoder.descriptions), axis=1)


def _require_training_data(fitted: Fitted, encoded: Encoded, given: Any) -> None:
    """Other rows would pass through models that may have seen them, and give wrong numbers."""
    distinct, inputs = fitted.distinct_of_row, encoded.inputs
    if not np.array_equal(fitted.weights, np.bincount(distinct)):
        raise InputError(
            "assess counts every row once, and this estimator was fitted with sample_weight. Fit "
            "it without weights, or read its held_out_risk_ and suspicion_, which are weighted."
        )
    remedy = "Pass the X and y that it was fitted on, in the same order. Give new rows as test=."
    if len(inputs) != len(distinct):
        raise InputError(
            f"X has {len(inputs):,} rows, and the estimator learnt from {len(distinct):,}. {remedy}"
        )
    target = fitted.target[distinct]
    if target.scale is not None:
        same = np.allclose(target.scale.apply(given), target.values[:, 0])
    else:
        same = np.array_equal(given, np.asarray(target.classes)[target.class_numbers])
    if not same:
        raise InputError(f"y is not the target that the estimator learnt from. {remedy}")
    with single_threaded_blas():
        first = encoded[np.unique(distinct, return_index=True)[1][distinct]]
        folds = fitted.folds.of_row[distinct]
        outputs = fitted.predictor.predict_held_out(inputs, folds, first.given)
    if not np.allclose(outputs, fitted.outputs[distinct], equal_nan=True):
        raise InputError(f"X is not the table that the estimator learnt from. {remedy}")
