"""`assess`: measure a fitted estimator on its held-out rows, and report in words and in files."""

from __future__ import annotations

import copy
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from operator import call
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from stablegd.apps.baselines import baselines
from stablegd.apps.fit import findings
from stablegd.apps.fit.classes import by_class, threshold_table
from stablegd.apps.fit.comparison import compare
from stablegd.apps.fit.effects import main_effects
from stablegd.apps.fit.files import report_files
from stablegd.apps.fit.importance import Importance, measure_importance
from stablegd.apps.fit.measurements import Measurements
from stablegd.base.arrays import Floats, as_floats
from stablegd.base.errors import InputError, Notice
from stablegd.base.threads import single_threaded_blas
from stablegd.base.workers import Workers
from stablegd.estimators.base import as_progress, fitted_state, inference_model
from stablegd.estimators.encoding.encoder import Encoded
from stablegd.estimators.encoding.frames import as_target
from stablegd.estimators.fitted import Fitted
from stablegd.estimators.model_file import Estimator, load_model, model_bytes
from stablegd.estimators.predictor import Stage, StageProgress
from stablegd.heldout.calibration import margin
from stablegd.heldout.indexing import require_aligned
from stablegd.heldout.result import HeldOut
from stablegd.report.folder import MODEL_NAME
from stablegd.report.results import write_report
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
            `balanced_accuracy`, `auc` and `average_precision`. `lead` is how much lower the
            model's risk is than that line's, and `lead_se` is its estimated standard error.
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
            A row that was never held out has only the first.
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
        folder, files = Path(folder), dict(report_files(self))
        read = () if self.table is None else (self.table.schema, self.table.id_name)
        if with_model:
            # It is moved into place last, so a folder that has a new model has its report too.
            files[MODEL_NAME] = partial(model_bytes, self.estimator, *read)
        write_report(folder, files, "stablegd fit", overwrite)
        if not with_model and _holds_another_fit(folder / MODEL_NAME, self.estimator):
            text = (
                f"{folder / MODEL_NAME} is not the model that this report describes. Pass "
                "with_model=True to replace it."
            )
            warnings.warn(text, Notice, stacklevel=2)

    def __repr__(self) -> str:
        return "\n\n".join([*(f"Warning: {text}" for text in self.cautions), *self.findings])


def assess(
    estimator: Estimator,
    X: Any,
    y: ArrayLike,
    *,
    progress: StageProgress | None = None,
    table: Prepared | None = None,
) -> Assessment:
    """Measure a fitted estimator's error, baselines, calibration, columns and suspect rows.

    The model is not trained again: each row is judged by the copy that never saw it, and the
    folds and groups are those of the fit.

    Args:
        estimator: A `StableRegressor` or `StableClassifier`, fitted without `sample_weight`.
        X: The rows that it was fitted on, in the same order, or what `fit_encode` returned.
        y: The target that it was fitted on.
        progress: Called with a stage's name, the work done, and the work in all or None.
        table: For `stablegd fit`: what the reader found in the file that X and y came from.

    Raises:
        InputError: The estimator is unfitted or weighted, or X and y are not its training data.
    """
    fitted, progress = fitted_state(estimator), as_progress(progress)
    require_aligned(X, y=y)
    inputs, held = estimator.encode(X).inputs, estimator.held_out_
    given = as_target(y, len(inputs))
    given = as_floats(given, "y") if held.classes is None else given
    _require_training_data(fitted, inputs, given)
    # Logistic regression's default penalty suits columns of variance 1.
    columns, target = inputs[:, :-1] * fitted.encoder.norm, fitted.target[fitted.distinct_of_row]
    rare = None if held.classes is None else inference_model(estimator).rarest_class

    with Workers(estimator.n_jobs, at_most=2) as workers:
        progress(Stage("Fitting the baselines", 0, 0.5), 0, None)
        fitting = partial(baselines, columns, target, held.folds, fitted.seed)
        shuffling = partial(measure_importance, fitted, held, inputs)
        jobs: list[Callable[[], Any]] = [fitting, shuffling]
        parts = workers.map_locally(call, jobs)
        rivals, doubts = next(parts)
        rivals = {kind: replace(rival, weights=held.weights) for kind, rival in rivals.items()}
        progress(Stage("Shuffling the columns", 0.5, 1), 0, None)
        importance: Importance = next(parts)

    name = getattr(y, "name", None) if table is None else table.target_name
    notices = [*map(Notice, [] if table is None else table.notices), *estimator.notices_, *doubts]
    frame = _given_columns(fitted, X) if table is None else table.frame
    assessment = Assessment(
        estimator=copy.copy(estimator),
        target_name="y" if name is None else str(name),
        score=held.score,
        train_risk=float(target.loss.value(fitted.predictor.predict(inputs), target.values).mean()),
        baselines={kind: rival.score for kind, rival in rivals.items()},
        metrics=compare({"model": held, **rivals}, rare),
        importance=importance.alone,
        joint_importance=importance.joint,
        shuffled_rows=importance.rows,
        repeats=importance.repeats,
        rows=_rows(estimator, given, X, y),
        inputs=frame,
        # Warnings come first, or the routine notices would bury them.
        notices=sorted(notices, key=lambda notice: type(notice) is Notice),
        table=table,
        calibration=held.calibration(),
        half_width=margin(held.predictions, given[held.rows]) if rare is None else None,
        **({} if rare is None else _of_classes(held, rare)),
    )
    if assessment.inputs is None or not findings.has_skill(assessment):
        return assessment
    with single_threaded_blas():
        effects = main_effects(fitted, held, inputs, assessment.inputs, importance.joint, rare)
    return replace(assessment, effects=effects)


def _holds_another_fit(path: Path, estimator: Estimator) -> bool:
    try:
        saved = load_model(path)
    except InputError:
        return path.exists()
    return saved.held_out_risk_ != estimator.held_out_risk_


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


def _require_training_data(fitted: Fitted, inputs: Floats, given: Any) -> None:
    """Other rows would pass through models that may have seen them, and give wrong numbers."""
    distinct = fitted.distinct_of_row
    if not np.array_equal(fitted.weights, np.bincount(distinct)):
        raise InputError(
            "assess counts every row once, and this estimator was fitted with sample_weight. Fit "
            "it without weights, or read its held_out_risk_ and suspicion_, which are weighted."
        )
    remedy = "Pass the X and y that it was fitted on, in the same order. For new rows, use score."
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
        outputs = fitted.predictor.predict_held_out(inputs, fitted.folds.of_row[distinct])
    if not np.allclose(outputs, fitted.outputs[distinct], equal_nan=True):
        raise InputError(f"X is not the table that the estimator learnt from. {remedy}")
