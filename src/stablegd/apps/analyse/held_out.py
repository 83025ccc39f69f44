"""The main run's held-out risk: estimated where the audit allows that, and otherwise measured."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Literal

import numpy as np

from stablegd.apps.analyse.settings import FOLDS, PATIENCE, Settings, StageProgress
from stablegd.base.errors import InputError
from stablegd.models.two_layer import TwoLayerNet
from stablegd.stability.estimate import LeaveOneOutEstimate, estimate_leave_one_out
from stablegd.training.neighbours import LeaveOneOut, Neighbours
from stablegd.training.run import Run

Descend = Callable[..., Run[TwoLayerNet]]

# Most tables show within this many steps where to stop, or that the audit fails.
FIRST_LOOK = 512
# On a smaller job, a first look could save less than it would cost when the whole run is needed.
_CHEAP_ROW_STEPS = 2_000_000


@dataclass(frozen=True)
class MainRun:
    """The run that learns.

    Attributes:
        run: If `kind` is "estimated" it has no neighbours, and the estimate fills their fields.
        estimate: It covers all of `run` in that case, and otherwise may be shorter or longer.
    """

    run: Run[TwoLayerNet]
    kind: Literal["measured", "estimated"]
    estimate: LeaveOneOutEstimate
    notices: list[str]


def train_main(
    descend: Descend,
    settings: Settings,
    rows: int,
    repeats: int,
    usual_step: float,
    progress: StageProgress,
) -> MainRun:
    """Train with `descend(name, steps=...)`, on a table with `repeats` repeated rows."""
    descend = partial(descend, dtype="float32", progress=partial(progress, "Training"))
    names = (f"look-{number}" for number in count(1))

    def look(steps: int) -> tuple[Run[TwoLayerNet], LeaveOneOutEstimate]:
        run = descend(next(names), steps=steps)
        _refuse_divergence(run, usual_step)
        told = partial(progress, "Estimating leave-one-out")
        return run, estimate_leave_one_out(
            run, seed=settings.seed, n_jobs=settings.n_jobs, progress=told
        )

    neighbours, notices = _neighbours(settings, repeats)
    wanted = settings.neighbours == "auto" and not repeats
    at_once = wanted and rows * settings.steps <= _CHEAP_ROW_STEPS
    run, estimate = look(settings.steps if at_once else min(FIRST_LOOK, settings.steps))
    if wanted:
        for attempts_left in (2, 1, 0):
            # The audit must reach as far past the best step as measured folds would have gone.
            needed = min(settings.steps, estimate.best_step + PATIENCE)
            trusted = estimate.trusted_through
            if trusted == run.steps >= needed:
                filled = _with_estimate(run, estimate, settings.steps)
                return MainRun(filled, "estimated", estimate, _unsteady(run, usual_step))
            if trusted < min(needed, run.steps) or not attempts_left:
                break
            run, estimate = look(settings.steps if trusted < needed else needed)
        notices.append(
            f"The leave-one-out estimate failed its audit after step {trusted:,}, so the held-out "
            f"risk was measured with {FOLDS} folds."
        )
    run = descend("measured", steps=settings.steps, neighbours=neighbours, patience=PATIENCE)
    _refuse_divergence(run, usual_step)
    return MainRun(run, "measured", estimate, notices + _unsteady(run, usual_step))


def _neighbours(settings: Settings, repeats: int) -> tuple[Neighbours, list[str]]:
    if settings.neighbours == "loo" and not repeats:
        return LeaveOneOut(), []
    notice = f"{repeats:,} row(s) repeat an earlier one, and each shares a fold with its twins."
    if isinstance(settings.neighbours, str):
        notice += f" A twin left in flatters leave-one-out, so {FOLDS} folds were used instead."
    return settings.folds, [notice] if repeats else []


def _with_estimate(
    run: Run[TwoLayerNet], estimate: LeaveOneOutEstimate, most_steps: int
) -> Run[TwoLayerNet]:
    return replace(
        run,
        stop_reason="completed" if run.steps == most_steps else "no improvement",
        best_step=estimate.best_step,
        held_out_risk=estimate.risk,
        held_out_predictions=estimate.predictions[estimate.best_step].astype(np.float64),
        gap=estimate.risk - run.train_risk,
        mean_squared_distance=estimate.mean_squared_distance,
    )


def _smaller_step(run: Run[TwoLayerNet], usual_step: float) -> str:
    return f"--step {min(usual_step, run.step_sizes[0] / 4):.3g}"


def _refuse_divergence(run: Run[TwoLayerNet], usual_step: float) -> None:
    risk = run.train_risk
    if risk[-1] > 1.001 * risk[0]:
        raise InputError(
            f"Descent diverged at step {np.argmax(risk > 1.001 * risk[0])}: with the step size "
            f"{run.step_sizes[0]:.3g} the training risk rose from {risk[0]:.3g} to {risk[-1]:.3g}. "
            f"Use a smaller one, such as {_smaller_step(run, usual_step)}."
        )


def _unsteady(run: Run[TwoLayerNet], usual_step: float) -> list[str]:
    rises = np.flatnonzero(np.diff(run.train_risk) > 1e-4 * run.train_risk[0])
    if not len(rises):
        return []
    return [
        f"The training risk rose at step {rises[0] + 1:,}, so descent was unstable and the "
        f"held-out error may not hold for the full run. Try {_smaller_step(run, usual_step)}."
    ]
