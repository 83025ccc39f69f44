"""A run's held-out predictions in the user's terms: their error, and the rows to check again."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import special

from stablegd.base.arrays import Floats
from stablegd.base.errors import InputError
from stablegd.base.weighted import weighted_median
from stablegd.estimators.encoder import NumericScale
from stablegd.estimators.target import Target
from stablegd.models.losses import Squared
from stablegd.training.labels import class_numbers, in_target_units
from stablegd.training.run import Run

# Of the targets' size. Smaller residuals are rounding error.
_LEAST_SPREAD = 1e-6


@dataclass(frozen=True)
class HeldOutRows:
    """Each of `run.held_out_rows`, at the best step.

    Attributes:
        suspicion: Higher is worse.
        meaning: What `suspicion` is, in words.
        error_name: What `error` is, or None if the outputs have no error but their loss.
        error: Its value, and its standard error. That is NaN for one row or one group.
    """

    targets: NDArray[Any]
    predictions: NDArray[Any]
    suspicion: Floats
    meaning: str
    error_name: str | None = None
    error: tuple[float, float] = (np.nan, np.nan)


def suspects(run: Run[Any]) -> pd.DataFrame:
    """Return `Run.suspects`."""
    if run.held_out_rows is None:
        raise InputError(
            "Suspects are found by predicting each row from a run that left it out, and this run "
            "has no neighbours. Train with neighbours=KFold(5), for example."
        )
    held = held_out_rows(run)
    columns = {
        "row": run.held_out_rows,
        "target": _cells(held.targets),
        "prediction": _cells(held.predictions),
        "score": held.suspicion,
    }
    table = pd.DataFrame(columns, index=run.held_out_rows)
    # The loss still tells rows apart whose probability has rounded to 0.
    table = table.iloc[np.lexsort((-loss_readings(run)[1], -held.suspicion))]
    table.attrs.update(kind="measured", score=held.meaning, step=run.best_step)
    return table


def loss_readings(run: Run[Any]) -> tuple[bool, Floats]:
    """Return all that is needed of the loss, so that a saved run can do without it.

    That is whether the outputs are in the targets' units, and each held-out row's loss.
    """
    if run._loaded is not None:
        return run._loaded.in_target_units, run._loaded.held_out_losses
    targets = run.y.reshape(len(run.y), -1)
    losses: Floats = np.zeros(0)
    if (rows := run.held_out_rows) is not None and run.held_out_predictions is not None:
        losses = run.loss.value(run.held_out_predictions.reshape(len(rows), -1), targets[rows])
    return in_target_units(run.loss, targets, run.start.n_outputs), losses


def held_out_rows(run: Run[Any]) -> HeldOutRows:
    """Score the rows as the estimators' `suspicion_` does, or else by their loss."""
    rows, predictions = run.held_out_rows, run.held_out_predictions
    assert rows is not None
    assert predictions is not None
    in_units, losses = loss_readings(run)
    targets, outputs = run.y.reshape(len(run.y), -1), predictions.reshape(len(rows), -1)
    weights = np.ones(len(rows)) if run.sample_weight is None else run.sample_weight[rows]
    groups = getattr(run.neighbours, "groups", None)
    units = np.unique(rows if groups is None else groups[rows], return_inverse=True)[1]

    def error(target: Target, values: Floats) -> tuple[float, float]:
        # One row or one group has an error, but no standard error. `score` expects two.
        score = target.score(values, units if units.any() else units + 1, weights)
        return score.error, score.error_se if units.any() else np.nan

    if (classes := class_numbers(targets, outputs.shape[1], in_units)) is not None:
        given, low = classes[rows], -1 if targets.min() < 0 else 0
        chances = _probabilities(outputs, targets.shape[1], low, in_units)
        labels = np.array([low, 1]) if outputs.shape[1] == 1 else np.arange(outputs.shape[1])
        indicators = 1.0 * (given[:, None] == np.arange(len(labels)))
        return HeldOutRows(
            labels[given],
            labels[chances.argmax(axis=1)],
            1 - chances[np.arange(len(rows)), given].clip(0, 1),
            "1 − the held-out probability of the given class",
            "share of wrong classes",
            error(Target(indicators, Squared()), chances),
        )
    if not in_units:
        return HeldOutRows(run.y[rows], predictions, losses, "the held-out loss")
    # median|r|/0.6745 estimates the deviation of normal residuals.
    sizes, used = np.abs(outputs - targets[rows]), weights > 0
    spreads = np.array([weighted_median(column[used], weights[used]) for column in sizes.T])
    least = _LEAST_SPREAD * np.where(targets.std(axis=0) > 0, targets.std(axis=0), 1.0)
    scaled = sizes / np.maximum(spreads / special.ndtri(0.75), least)
    per_output = NumericScale(0.0, outputs.shape[1] ** -0.5)
    return HeldOutRows(
        run.y[rows],
        predictions,
        np.sqrt(np.square(scaled).mean(axis=1)),
        "the held-out residual's size, in robust standard deviations",
        "root mean squared error",
        error(Target(targets[rows], Squared(), per_output), outputs),
    )


def _probabilities(outputs: Floats, target_columns: int, low: int, in_units: bool) -> Floats:
    """Return (rows, classes). A least-squares fit estimates them directly, and may overshoot."""
    if in_units:
        chances = (outputs - low) / (1 - low)
        return np.hstack([1 - chances, chances]) if target_columns == 1 else chances
    if outputs.shape[1] == 1:
        return np.asarray(special.expit(np.hstack([-outputs, outputs])))
    normalised = (outputs >= 0).all() and np.allclose(outputs.sum(axis=1), 1, atol=1e-5)
    return outputs if normalised else np.asarray(special.softmax(outputs, axis=1))


def _cells(values: NDArray[Any]) -> Any:
    return values.ravel() if values.size == len(values) else list(values)
