"""`assess`: measure a fitted estimator on its held-out rows, and report in words and in files."""

from __future__ import annotations

import copy
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from stablegd.apps.fit import figures
from stablegd.apps.fit.diagnostics import LEVEL, coverage, reliability, shuffle_columns
from stablegd.apps.report.drawing import render
from stablegd.apps.report.folder import sheet, summary_json, write_files
from stablegd.apps.report.words import argument, number
from stablegd.apps.scores import LEAST_LOG_PROBABILITY, baseline_outputs
from stablegd.base.arrays import Floats, Indices, as_floats
from stablegd.base.errors import InputError, Notice
from stablegd.base.threads import single_threaded_blas
from stablegd.estimators.base import as_progress, fitted_state
from stablegd.estimators.fitted import Fitted
from stablegd.estimators.frames import as_target
from stablegd.estimators.model_file import Estimator, model_bytes
from stablegd.estimators.predictor import StageProgress
from stablegd.estimators.target import Score
from stablegd.tables.task import Prepared

# With momentum the risk ripples, so a run that is still improving need not end on its lowest point.
_LATE = 0.9
_SUSPECTS_SHOWN = 10


@dataclass(frozen=True, eq=False, repr=False)
class Assessment:
    """How well a fitted estimator does. All is measured on held-out rows, unless called estimated.

    Attributes:
        estimator: The estimator, as it was when assessed.
        target_name: The name of y, or "y" if it had none.
        score: The estimator's risk and error, with their estimated standard errors.
        baselines: The scores of a "linear" model and of a "constant", on the same folds.
        importance: One line for each column in use, the most important first. `rise` is how much
            the RMSE or the log-loss rises when the column is shuffled, and `deviation` is the
            standard deviation of that over the repeats.
        shuffled_rows: The number of rows behind `importance`. A large table is sampled.
        repeats: The number of times that each column was shuffled.
        rows: Each training row's `given` target, `held_out_prediction` and `suspicion`, in the
            order given, and with the index of X or y if they had one.
        calibration: One line for each bin of predictions from `low` to `high`, with its `rows`,
            the share of hits that was `claimed`, the measured `share`, and that share's estimated
            95% `share_range`. A hit is a class that came true, or an error within `half_width`.
        half_width: The margin that covers 90% of the held-out errors, or None for classes.
        notices: What was filled in, set aside or doubtful, as `Notice`s, with the warnings first.
        table: The file's lines, IDs and unused columns, if `stablegd fit` read the rows from one.
    """

    estimator: Estimator
    target_name: str
    score: Score
    baselines: dict[str, Score]
    importance: pd.DataFrame
    shuffled_rows: int
    repeats: int
    rows: pd.DataFrame
    calibration: pd.DataFrame
    half_width: float | None
    notices: list[Notice]
    table: Prepared | None

    @property
    def suspects(self) -> pd.DataFrame:
        """`rows` by falling suspicion: the first are those to check again."""
        return self.rows.iloc[_by_suspicion(self)]

    @property
    def confusion(self) -> Indices | None:
        """Rows of each given class (down) by held-out prediction (across). None for numbers."""
        fitted = fitted_state(self.estimator)
        if fitted.target.classes is None:
            return None
        counts = np.zeros((len(fitted.target.classes),) * 2, np.intp)
        given = fitted.target.class_numbers[fitted.sample.distinct_of_row]
        np.add.at(counts, (given, self.estimator.held_out_probabilities_.argmax(axis=1)), 1)
        return counts

    @property
    def still_falling(self) -> bool:
        """Whether training reached the limit on steps with its best step near the end."""
        model = self.estimator
        return bool(model.n_iter_ >= model.max_steps and model.best_step_ >= _LATE * model.n_iter_)

    @property
    def findings(self) -> list[str]:
        """What error to expect and where training stopped, in plain sentences."""
        task = [] if self.table is None else [self.table.task_reason]
        return [*task, _error_to_expect(self), _where_it_stopped(self)]

    def report(self, folder: str | os.PathLike[str], *, with_model: bool = False) -> None:
        """Write report.html, summary.json, curves.csv and rows.csv, all of them or none.

        Args:
            folder: It is made if need be. Files of those names in it are replaced.
            with_model: Whether to write or replace model.stablegd too, for `stablegd predict`.
        """
        files = _files(self)
        if with_model:
            read = () if self.table is None else (self.table.schema, self.table.id_name)
            # It is moved into place last, so a folder that has a new model has its report too.
            files["model.stablegd"] = model_bytes(self.estimator, *read)
        write_files(Path(folder), files)

    def __repr__(self) -> str:
        return "\n\n".join(self.findings)


def assess(
    estimator: Estimator,
    X: Any,
    y: ArrayLike,
    *,
    progress: StageProgress | None = None,
    table: Prepared | None = None,
) -> Assessment:
    """Measure a fitted estimator's error, baselines, calibration, columns and suspect rows.

    No network is trained again: each row is judged by the one that never saw it, and the folds and
    groups are those of the fit.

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
    inputs, sample = estimator.encode(X).inputs, fitted.sample
    given = as_target(y, len(inputs))
    given = as_floats(given, "y") if fitted.target.classes is None else given
    _require_training_data(fitted, inputs, given)
    distinct, folds = sample.distinct_of_row, sample.fold_of_row
    target, outputs = fitted.target[distinct], fitted.outputs[distinct]
    units, blocks = sample.units[distinct], fitted.encoder.blocks

    with single_threaded_blas():
        progress("Fitting a linear model", 0, None)
        # Logistic regression's default penalty suits columns of variance 1.
        columns = inputs[:, :-1] * fitted.encoder.norm
        linear, constant, doubts = baseline_outputs(columns, target, folds)
        progress("Shuffling the columns", 0, None)
        count, intact, shuffled = shuffle_columns(
            fitted.predictor, folds, inputs, outputs, target, [*blocks.values()], fitted.seed
        )

    if target.scale is None:
        linear = np.clip(linear, LEAST_LOG_PROBABILITY, -LEAST_LOG_PROBABILITY)
        unit, rises = 1.0, shuffled - intact
        half_width = None
        bins = reliability(estimator.held_out_probabilities_, target.class_numbers)
    else:
        unit, rises = target.scale.spread, np.sqrt(2 * shuffled) - np.sqrt(2 * intact)
        half_width, bins = coverage(estimator.held_out_predictions_, given)
    importance = pd.DataFrame(
        {"rise": unit * rises.mean(axis=1), "deviation": unit * rises.std(axis=1, ddof=1)},
        pd.Index(list(blocks), name="column"),
    )
    rows = pd.DataFrame(
        {
            "given": given,
            "held_out_prediction": estimator.held_out_predictions_,
            "suspicion": estimator.suspicion_,
        },
        next((data.index for data in (X, y) if isinstance(data, pd.DataFrame | pd.Series)), None),
    )
    name = getattr(y, "name", None) if table is None else table.target_name
    notices = [*map(Notice, [] if table is None else table.notices), *estimator.notices_, *doubts]
    return Assessment(
        estimator=copy.copy(estimator),
        target_name="y" if name is None else str(name),
        score=target.score(outputs, units),
        baselines={
            "linear": target.score(linear, units),
            "constant": target.score(constant, units),
        },
        importance=importance.sort_values("rise", ascending=False, kind="stable"),
        shuffled_rows=count,
        repeats=rises.shape[1],
        rows=rows,
        calibration=pd.DataFrame(bins),
        half_width=half_width,
        # Warnings come first, or the routine notices would bury them.
        notices=sorted(notices, key=lambda notice: type(notice) is Notice),
        table=table,
    )


def _require_training_data(fitted: Fitted, inputs: Floats, given: Any) -> None:
    """Other rows would pass through models that may have seen them, and give wrong numbers."""
    sample, distinct = fitted.sample, fitted.sample.distinct_of_row
    if not np.array_equal(sample.weights, np.bincount(distinct)):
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
    outputs = fitted.predictor.predict_held_out(inputs, sample.fold_of_row)
    if not np.allclose(outputs, fitted.outputs[distinct]):
        raise InputError(f"X is not the table that the estimator learnt from. {remedy}")


def _by_suspicion(assessment: Assessment) -> Indices:
    return np.argsort(-assessment.estimator.suspicion_, kind="stable")


def _folds_phrase(assessment: Assessment) -> str:
    fitted, table = fitted_state(assessment.estimator), assessment.table
    units, folds = fitted.sample.units, fitted.predictor.n_folds
    grouped = units.max() + 1 < len(units) if table is None else table.groups is not None
    if assessment.estimator.neighbours == "loo":
        return "leave-one-group-out" if grouped else "leave-one-out"
    return f"{folds:,} folds of whole groups" if grouped else f"{folds:,} folds"


def _error_to_expect(assessment: Assessment) -> str:
    network, (linear, constant) = assessment.score, assessment.baselines.values()
    classified = assessment.half_width is None
    ours, linears, constants = (
        f"{s.error:.1%} ± {s.error_se:.1%}"
        if classified
        else figures.plus_minus(s.error, s.error_se)
        for s in (network, linear, constant)
    )
    name, how = assessment.target_name, f"measured by {_folds_phrase(assessment)}"
    if classified:
        text = (
            f"Expect about {ours} of new rows to get the wrong {name} ({how}). On the same folds "
            f"a linear model gets {linears} wrong, and always choosing the commonest class gets "
            f"{constants}. The three log-losses, which judge the probabilities, are "
            f"{number(network.risk)}, {number(linear.risk)} and {number(constant.risk)}."
        )
    else:
        text = (
            f"Expect an error of about {ours} in {name} on new rows (root mean square, {how}). "
            f"On the same folds a linear model gets {linears}, and a constant gets {constants}."
        )
    text += " Each ± is an estimated standard error."
    measure = "By log-loss" if classified else "On this table"
    if network.risk >= min(constant.risk, linear.risk):
        rival = "a constant" if network.risk >= constant.risk else "the linear model"
        return f"{text} {measure} the network is no better than {rival}."
    if network.risk + network.risk_se >= min(constant.risk, linear.risk):
        rival = "a constant" if constant.risk < linear.risk else "the linear model"
        return f"{text} {measure} the network leads {rival} by less than one standard error."
    return text


def _where_it_stopped(assessment: Assessment) -> str:
    best, steps = assessment.estimator.best_step_, assessment.estimator.n_iter_
    if assessment.still_falling:
        limit = argument("max_steps")
        return (
            f"The error on held-out rows was still falling at the limit of {steps:,} steps. The "
            f"model is that of step {best:,}, and more steps ({limit}) may give a better one."
        )
    if best == 0:
        return (
            f"In {steps:,} steps, training never lowered the error on held-out rows, so the model "
            "is the untrained one and predicts the same for every row."
        )
    return (
        f"The model is that of step {best:,}, where the error on held-out rows was lowest. "
        f"Training went on to step {steps:,} without improving on it."
    )


def _summary(assessment: Assessment) -> dict[str, Any]:
    """Return the findings, the measurements and the settings. Every key is spelt out."""
    estimator, table, confusion = assessment.estimator, assessment.table, assessment.confusion
    fitted = fitted_state(estimator)
    search, labels = fitted.predictor.search, fitted.target.classes
    classes = [] if labels is None else [str(label) for label in labels]
    error = "error_rate" if classes else "rmse"
    columns = fitted.encoder.descriptions
    if table is not None:
        aside = {name: f"Set aside: {why.rstrip('.')}." for name, why in table.set_aside.items()}
        done = columns | aside
        columns = {name: done[name] for name in table.schema.columns if name in done}

    def held_out(score: Score) -> dict[str, float]:
        return {
            "held_out_risk": score.risk,
            "held_out_risk_se": score.risk_se,
            f"held_out_{error}": score.error,
            f"held_out_{error}_se": score.error_se,
        }

    return {
        "source": "X" if table is None else table.source,
        "rows": len(assessment.rows),
        "features": list(estimator.column_kinds_),
        "target": assessment.target_name,
        "task": "classification" if classes else "regression",
        **({} if confusion is None else {"classes": classes, "confusion": confusion.tolist()}),
        "best_step": estimator.best_step_,
        "steps": estimator.n_iter_,
        "still_falling": assessment.still_falling,
        "train_risk": search.train_risk[estimator.best_step_],
        "held_out_kind": "measured",
        **held_out(assessment.score),
        "baselines": {
            name: {"kind": "measured", **held_out(score)}
            for name, score in assessment.baselines.items()
        },
        "calibration": {
            "kind": "measured",
            **({} if classes else {"level": LEVEL, "half_width": assessment.half_width}),
            "bins": assessment.calibration.to_dict("records"),
        },
        "importance": {
            "kind": "measured",
            "measure": "log_loss" if classes else "rmse",
            "rows": assessment.shuffled_rows,
            "repeats": assessment.repeats,
            "columns": assessment.importance.reset_index().to_dict("records"),
        },
        "columns": columns,
        "findings": assessment.findings,
        "notices": list(dict.fromkeys(map(str, assessment.notices))),
        "settings": {
            "width": search.width,
            "activation": search.best.name,
            "weight_decay": search.best.weight_decay,
            "loss": fitted.target.loss.name,
            "steps": estimator.max_steps,
            "neighbours": _folds_phrase(assessment),
            "seed": fitted.seed,
        },
        "trials": [
            {
                "kind": "measured",
                "activation": result.name,
                "weight_decay": result.weight_decay,
                "held_out_risk": result.held_out_risk,
                "best_step": result.best_step,
            }
            for result in search.candidates
        ],
    }


def _row_names(assessment: Assessment) -> tuple[tuple[str, Any], tuple[str, Any] | None]:
    """Name the rows by their lines and IDs in a file, or else by their positions and index."""
    table, index = assessment.table, assessment.rows.index
    if table is not None:
        return ("line", table.lines), None if table.id_name is None else (table.id_name, table.ids)
    positions = pd.RangeIndex(len(index))
    labels = str(index.name or "index"), [str(label) for label in index]
    return ("row", positions), None if index.equals(positions) else labels


def _files(assessment: Assessment) -> dict[str, str | bytes]:
    predictor, table = fitted_state(assessment.estimator).predictor, assessment.table
    summary, (places, ids), rows = _summary(assessment), _row_names(assessment), assessment.rows
    if assessment.half_width is None:
        rows = rows.astype({"given": str, "held_out_prediction": str})
    train, held_out = predictor.search.train_risk, predictor.search.held_out_risk
    curves = [("train_risk", train), ("held_out_risk", held_out), ("gap", held_out - train)]
    page = render(
        "fit.html",
        assessment=assessment,
        summary=summary,
        predictor=predictor,
        places=places,
        ids=ids,
        given_text=rows["given"].to_numpy() if table is None else table.given,
        suspects=_by_suspicion(assessment)[:_SUSPECTS_SHOWN],
        figures=figures,
    )
    return {
        "summary.json": summary_json(summary),
        "curves.csv": sheet([("step", range(len(train))), *curves]),
        "rows.csv": sheet([places, *((name, rows[name]) for name in rows.columns)], ids, ids_at=1),
        "report.html": page,
    }
