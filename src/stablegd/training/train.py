"""See the engine through a recipe: resume, announce and save. `runs/train.py` is the way in."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from stablegd.base.errors import DivergenceError, InputError, StepSizeWarning
from stablegd.base.rows import is_lazy
from stablegd.base.threads import single_threaded_blas
from stablegd.base.workers import Workers
from stablegd.models.smoothness import Support
from stablegd.spectrum.hessian import curvature
from stablegd.training.engine import Diverged, Engine
from stablegd.training.forecast import announce, require_room
from stablegd.training.problem import Problem
from stablegd.training.recipe import Recipe
from stablegd.training.steps import safe_step_size
from stablegd.training.trajectory import Trajectory

Progress = Callable[[int, int], None]

# A run keeps the last state of its neighbours, for `resume`, only if it is this small.
_RESUMABLE_BYTES = 64 << 20


class Stopped(KeyboardInterrupt):
    """Ctrl-C, at a `step` from which `assemble` makes the run so far."""

    def __init__(self, message: str, step: int, assemble: Callable[[], Trajectory[Any]]) -> None:
        super().__init__(message)
        self.step, self.assemble = step, assemble

    def __reduce__(self) -> tuple[Any, ...]:
        # From a worker process, only the fact of the interruption goes back.
        return KeyboardInterrupt, self.args


def execute(
    recipe: Recipe,
    n_jobs: int | None = None,
    progress: Progress | None = None,
    folder: str | os.PathLike[str] | None = None,
    shorter: Trajectory[Any] | None = None,
) -> Trajectory[Any]:
    """Train the full run and its neighbours, going on from a `shorter` run if it kept its state."""
    if progress is not None and not callable(progress):
        raise InputError(f"progress is {progress!r}. Pass a function of (steps taken, most steps).")
    if folder is not None:
        # Most runs have no folder.
        from stablegd.training.checkpoint import CheckpointFolder, as_saved

        recipe = recipe if shorter else as_saved(recipe, folder)
    workers = Workers(n_jobs, at_most=len(recipe.problem.splits))
    n_bytes = require_room(recipe, workers.local)
    engine, saved = Engine(recipe, shorter.later.get("state") if shorter else None), None

    def after_round() -> None:
        if saved is not None:
            saved.save_if_due()
        if progress is not None:
            progress(engine.state.step, recipe.steps)

    with single_threaded_blas(), ExitStack() as stack:
        if folder is not None:
            saved = stack.enter_context(CheckpointFolder(folder, engine))
        try:
            with workers:
                if engine.state.step < engine.last_step:
                    announce(engine, workers, n_bytes)
                engine.run(workers, after_round)
            if saved is not None:
                saved.try_to_save()
            return _result(engine)
        except Diverged as failure:
            raise DivergenceError(failure.step, _step_to_suggest(recipe)) from None
        except KeyboardInterrupt:
            step = engine.state.step
            message = f"Interrupted at step {step:,} of at most {recipe.steps:,}."
            if saved is not None:
                try:
                    saved.save()
                    message += f" It is saved in {saved.path}."
                except InputError as error:
                    message += f" That step was not saved. {error}"
            raise Stopped(message, step, partial(_run_so_far, engine, n_jobs)) from None


def _result(engine: Engine) -> Trajectory[Any]:
    state, run = engine.state, engine.result()
    neighbours_bytes = (len(state.runs) - 1) * sum(part.nbytes for part in state.runs[0].values())
    # A longer run would not have evaluated a last step that falls between the others.
    lasting = state.best is None or state.best.step % engine.recipe.evaluate_every == 0
    if lasting and neighbours_bytes <= _RESUMABLE_BYTES:
        run.later["state"] = state, engine.records
    return run


def _run_so_far(engine: Engine, n_jobs: int | None) -> Trajectory[Any]:
    with Workers(n_jobs, at_most=len(engine.groups)) as workers:
        engine.finish(workers)
        return _result(engine)


def step_size_warnings(run: Trajectory[Any]) -> Iterator[StepSizeWarning]:
    """Yield a warning for each way in which the step size did not suit the run."""
    recipe, first, last = run.recipe, run.train_risk[0], run.train_risk[-1]
    if recipe.horizon == 0:
        yield StepSizeWarning(
            "The first step already passes stop_exponent's horizon, so no step is taken. Use a "
            "smaller step size."
        )
    if recipe.stop_exponent is not None and run.stop_reason == "completed":
        yield StepSizeWarning(
            f"The run ended at ηT = {run.step_sizes.sum():.3g}, before stop_exponent's "
            f"{recipe.problem.n**recipe.stop_exponent:.3g}. Allow more steps."
        )
    # Weight decay may raise the risk by as much as it lowers the penalty.
    penalty = run.weight_decay * float(np.square(run.start.parameters).sum()) / 2
    if last > 1.001 * (first + penalty) + np.finfo(run.dtype).eps ** 2:
        remedy = ". Use a smaller learning rate, or more steps."
        if follows_the_risk(recipe):
            safe = _step_to_suggest(recipe)
            remedy = f", so the step size is too large. A safe one is {safe:.3g}."
        yield StepSizeWarning(f"The training risk rose from {first:.3g} to {last:.3g}{remedy}")


def follows_the_risk(recipe: Recipe) -> bool:
    """Say whether every step follows the gradient of the risk that is reported."""
    algorithm, problem = recipe.algorithm, recipe.problem
    noisy = getattr(problem.start, "training_effects", ()) or is_lazy(problem.X)
    return not (noisy or algorithm.uses_torch or algorithm.batch_size or algorithm.clip_norm)


def _safe_step(problem: Problem, steps: int) -> float | None:
    with single_threaded_blas():
        support = Support.of_sample(problem.start, *problem.trained)
    return safe_step_size(problem.start, problem.loss, support, steps)


def default_step(problem: Problem, steps: int) -> float:
    """Return the safe step of the theorems."""
    if (step_size := _safe_step(problem, steps)) is None:
        raise InputError(
            f"The theory has no constants for a {type(problem.start).__name__}, so there is no "
            "default step. Pass step_size, such as 1 / curvature(model, X, y).largest."
        )
    return step_size


def _step_to_suggest(recipe: Recipe) -> float:
    problem = recipe.problem
    if not follows_the_risk(recipe):
        return math.nan
    if (step_size := _safe_step(problem, recipe.most_steps)) is not None:
        return step_size
    start = curvature(problem.start, problem.X, problem.targets, problem.loss, tolerance=1e-3)
    return 0.5 / (max(start.largest, -start.smallest) or 1.0)
