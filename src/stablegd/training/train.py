"""`train`: check the request, and see the engine through it: resume, announce, save and warn."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from stablegd.base.arrays import as_count
from stablegd.base.errors import DivergenceError, InputError, StepSizeWarning
from stablegd.base.rows import is_lazy
from stablegd.base.threads import single_threaded_blas
from stablegd.models.losses import LossLike, as_loss
from stablegd.models.protocol import require_model
from stablegd.models.smoothness import Support
from stablegd.optim.algorithm import Algorithm, StepSize
from stablegd.optim.optimizers import GradientDescent, Momentum
from stablegd.spectrum.hessian import curvature
from stablegd.training.engine import Diverged, Engine, Job, Records, State
from stablegd.training.forecast import announce, require_room
from stablegd.training.neighbours import Neighbours
from stablegd.training.problem import Problem, build_problem
from stablegd.training.run import Interrupted, ModelT, Progress, Run
from stablegd.training.steps import safe_step_size
from stablegd.training.workers import Workers

# A Run keeps the last state of its neighbours, for `resume`, only if it is this small.
_RESUMABLE_BYTES = 64 << 20


def train(
    model: ModelT,
    X: object,
    y: ArrayLike | None = None,
    loss: LossLike = "squared",
    step_size: StepSize | None = None,
    steps: int = 100,
    neighbours: Neighbours | None = None,
    *,
    algorithm: Algorithm | None = None,
    momentum: Momentum = 0.0,
    weight_decay: float = 0.0,
    sample_weight: ArrayLike | None = None,
    patience: int | None = None,
    stop_exponent: float | None = None,
    test: object = None,
    evaluate_every: int = 1,
    checkpoints: Iterable[int] | None = None,
    keep_neighbours: bool = False,
    dtype: DTypeLike = "float64",
    n_jobs: int | None = None,
    progress: Progress | None = None,
    checkpoint_folder: str | os.PathLike[str] | None = None,
) -> Run[ModelT]:
    """Train a model on the data and on its neighbours, which leave out or replace some rows.

    The default is full-batch gradient descent, w ← w − η·∇R(w), where R is the summed loss over a
    run's rows, divided by the full sample's n. All runs share the start, the step sizes, and any
    batches and noise. The data are used as given, without rescaling.

    Args:
        model: The start. It is not changed.
        X: Inputs (n, d), or for a PyTorch module whatever it takes: a tensor, a dict or a tuple
            of them, or a map-style Dataset.
        y: Targets (n,) or (n, k). Leave it out if X holds them: a Dataset of (inputs, target), or a
            dict with "labels".
        loss: "squared", "logistic", "pseudo_huber", "log_cosh" or "softmax", a loss object, or a
            PyTorch function of (outputs, targets) that gives each row's loss.
        step_size: A constant, one value per step, or a function of the step number. The default
            is the safe step of the theorems, which is usually much too small to learn quickly.
            "auto" is 0.8/λmax of the full run, measured as it goes, and it never grows.
        steps: The number of steps, or with a stopping rule the most.
        neighbours: The other runs to train, which give the held-out risk and the stability.
        algorithm: Any optimiser, schedule and batch size, in place of `step_size`, `momentum` and
            `weight_decay`.
        momentum: Nesterov's μ, or "auto" for min(0.99, t/(t + 3)) at step t.
        weight_decay: Adds weight_decay·w to the gradient. The risks do not include its penalty.
        sample_weight: (n,). The training and held-out risks become weighted means.
        patience: Stop once the held-out risk has not improved for this many steps.
        stop_exponent: α. Stop at the last step with ηT ≤ n^α, a rule that is fixed in advance and
            so is covered by the theorems.
        test: (X_test, y_test), or a Dataset or a dict that holds both, to score the full run.
        evaluate_every: Measure the risks every this many steps, and at the last.
        checkpoints: The steps at which to keep the model and measure stability, besides the first
            and the last. The default is 1, 2, 4, 8 and so on times `evaluate_every`.
        keep_neighbours: Keep each neighbour's model at the best step, as `best_neighbours`.
        dtype: The working precision, "float32" or "float64". A PyTorch module uses its own.
        n_jobs: The number of threads. None means all cores, or what `joblib.parallel_config` says.
        progress: Called with the steps taken and the most steps, after each round.
        checkpoint_folder: Where to save the state of all runs as they go. The same call resumes
            from there, to the same result.

    Raises:
        InputError: The data or a setting cannot be used.
        DivergenceError: A run blew up.
        TooLargeError: The job would not fit in memory.
        Interrupted: Ctrl-C was pressed. Its `run` is the Run so far.
    """
    require_model(model)
    steps = as_count(steps, "The number of steps", 0)
    problem = build_problem(model, X, y, as_loss(loss), neighbours, test, dtype, sample_weight)
    if patience is not None:
        patience = as_count(patience, "patience")
        if neighbours is None:
            raise InputError(
                "patience stops on the held-out risk, which needs neighbours. "
                "Pass neighbours=KFold(10), for example."
            )
    if checkpoints is not None:
        if not isinstance(checkpoints, Iterable):
            raise InputError(
                f"checkpoints is {checkpoints!r}. List step numbers, such as [10, 100]."
            )
        checkpoints = frozenset(as_count(step, "A checkpoint", 0) for step in checkpoints)
    built = Algorithm(GradientDescent(momentum, weight_decay), step_size=step_size)
    if algorithm is None:
        algorithm = built
    elif not isinstance(algorithm, Algorithm):
        raise InputError(f"algorithm is {algorithm!r}. Pass a stablegd.Algorithm.")
    elif step_size is not None or built.beyond_plain_descent():
        raise InputError(
            "The algorithm already says how the weights move. Leave out step_size, momentum and "
            "weight_decay."
        )
    if (algorithm.automatic or algorithm.uses_torch) and stop_exponent is not None:
        raise InputError("stop_exponent needs step sizes that are fixed in advance. Give a number.")
    if algorithm.step_size is None and not algorithm.uses_torch:
        if algorithm.batch_size is not None:
            raise InputError("Batches have no default step size. Give Algorithm a step_size.")
        algorithm = replace(algorithm, step_size=_default_step(problem, steps))
    job = Job(
        problem,
        algorithm.detached(),
        steps,
        checkpoints,
        patience,
        stop_exponent,
        bool(keep_neighbours),
        as_count(evaluate_every, "evaluate_every"),
    )
    if algorithm.automatic and not _follows_the_risk(job):
        raise InputError(
            'step_size="auto" follows the curvature of one fixed loss, which batches, clipping, '
            "noise and batch statistics do not have. Give a number, or call module.eval()."
        )
    return _Continuation(job)(steps, n_jobs, progress, checkpoint_folder)


@dataclass(frozen=True)
class _Continuation:
    """A job, and how far it has got. Calling it trains on, to a number of steps in all."""

    job: Job
    reached: tuple[State, Records] | None = None

    def __call__(
        self,
        steps: int,
        n_jobs: int | None,
        progress: Progress | None,
        folder: str | os.PathLike[str] | None,
    ) -> Run[Any]:
        if progress is not None and not callable(progress):
            raise InputError(
                f"progress is {progress!r}. Pass a function of (steps taken, most steps)."
            )
        job = replace(self.job, most_steps=steps)
        workers = Workers(n_jobs, at_most=len(job.problem.splits))
        n_bytes = require_room(job, workers.local)
        engine, saved = Engine(job, self.reached), None

        def after_round() -> None:
            if saved is not None:
                saved.save_if_due()
            if progress is not None:
                progress(engine.state.step, job.steps)

        with single_threaded_blas(), ExitStack() as stack:
            if folder is not None:
                # Importing the file lock is slow, and most runs have no folder.
                from stablegd.training.checkpoint import CheckpointFolder

                saved = stack.enter_context(CheckpointFolder(folder, engine))
            try:
                with workers:
                    if engine.state.step < engine.last_step:
                        announce(engine, workers, n_bytes)
                    engine.run(workers, after_round)
                if saved is not None:
                    saved.save()
                run = _result(engine)
            except Diverged as failure:
                raise DivergenceError(failure.step, _step_to_suggest(job)) from None
            except KeyboardInterrupt:
                step = engine.state.step
                message = f"Interrupted at step {step:,} of at most {job.steps:,}."
                if saved is not None:
                    try:
                        saved.save()
                        message += f" It is saved in {saved.path}."
                    except InputError as error:
                        message += f" That step was not saved. {error}"
                raise Interrupted(message, step, partial(_run_so_far, engine, n_jobs)) from None
        for sentence in _step_size_faults(job, run):
            warnings.warn(sentence, StepSizeWarning, stacklevel=3)
        return run


def _result(engine: Engine) -> Run[Any]:
    state = engine.state
    neighbours_bytes = (len(state.runs) - 1) * sum(part.nbytes for part in state.runs[0].values())
    # A longer run would not have evaluated a last step that falls between the others.
    lasting = state.best is None or state.best.step % engine.job.evaluate_every == 0
    reached = (state, engine.records) if lasting and neighbours_bytes <= _RESUMABLE_BYTES else None
    run, job = engine.result(), engine.job
    if run.stop_reason in ("no improvement", "horizon reached"):
        job = replace(job, patience=None, stop_exponent=None)  # or resuming would do nothing
    return replace(run, _resume=_Continuation(job, reached))


def _run_so_far(engine: Engine, n_jobs: int | None) -> Run[Any]:
    with Workers(n_jobs, at_most=len(engine.groups)) as workers:
        engine.finish(workers)
        return _result(engine)


def _step_size_faults(job: Job, run: Run[Any]) -> Iterator[str]:
    if job.horizon == 0:
        yield (
            "The first step already passes stop_exponent's horizon, so no step is taken. Use a "
            "smaller step size."
        )
    if job.stop_exponent is not None and run.stop_reason == "completed":
        yield (
            f"The run ended at ηT = {run.step_sizes.sum():.3g}, before stop_exponent's "
            f"{job.problem.n**job.stop_exponent:.3g}. Allow more steps."
        )
    # Weight decay may raise the risk by as much as it lowers the penalty.
    penalty = run.weight_decay * float(np.square(run.start.parameters).sum()) / 2
    if run.train_risk[-1] > 1.001 * (run.train_risk[0] + penalty) + np.finfo(run.dtype).eps ** 2:
        rose = f"The training risk rose from {run.train_risk[0]:.3g} to {run.train_risk[-1]:.3g}"
        if _follows_the_risk(job):
            safe = _step_to_suggest(job)
            yield f"{rose}, so the step size is too large. A safe one is {safe:.3g}."
        else:
            yield f"{rose}. Use a smaller learning rate, or more steps."


def _follows_the_risk(job: Job) -> bool:
    """Say whether every step follows the gradient of the risk that is reported."""
    algorithm, problem = job.algorithm, job.problem
    noisy = getattr(problem.start, "training_effects", ()) or is_lazy(problem.inputs)
    return not (noisy or algorithm.uses_torch or algorithm.batch_size or algorithm.clip_norm)


def _safe_step(problem: Problem, steps: int) -> float | None:
    rows = problem.trained_rows
    with single_threaded_blas():
        support = Support.of_sample(problem.start, problem.inputs[rows], problem.targets[rows])
    return safe_step_size(problem.start, problem.loss, support, steps)


def _default_step(problem: Problem, steps: int) -> float:
    if (step_size := _safe_step(problem, steps)) is None:
        raise InputError(
            f"The theory has no constants for a {type(problem.start).__name__}, so there is no "
            "default step. Pass step_size, such as 1 / curvature(model, X, y).largest."
        )
    return step_size


def _step_to_suggest(job: Job) -> float:
    problem = job.problem
    if not _follows_the_risk(job):
        return math.nan
    if (step_size := _safe_step(problem, job.most_steps)) is not None:
        return step_size
    inputs, targets = problem.inputs[: problem.n], problem.targets[: problem.n]
    start = curvature(problem.start, inputs, targets, problem.loss, tolerance=1e-3)
    return 0.5 / (max(start.largest, -start.smallest) or 1.0)
