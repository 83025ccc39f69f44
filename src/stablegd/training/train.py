"""`train`: check the request, drive the engine through its rounds, and assemble the Run."""

import os
import warnings
from collections.abc import Iterable
from typing import cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from stablegd.base.arrays import as_count, as_positive
from stablegd.base.blas import single_threaded_blas
from stablegd.base.errors import DivergenceError, InputError, StepSizeWarning
from stablegd.models.losses import LossLike, as_loss
from stablegd.models.protocol import require_model
from stablegd.models.smoothness import Support
from stablegd.spectrum.hessian import curvature
from stablegd.training.engine import Diverged, Engine, Method
from stablegd.training.forecast import require_room
from stablegd.training.job import Job
from stablegd.training.neighbours import Neighbours
from stablegd.training.problem import Problem, pose
from stablegd.training.rounds import Progress
from stablegd.training.run import ModelT, Run
from stablegd.training.sharpness import STEP_TIMES_SHARPNESS
from stablegd.training.steps import (
    Momentum,
    StepSize,
    momentum_schedule,
    safe_step_size,
    schedule,
    steps_within_horizon,
)
from stablegd.training.workers import Workers


def train(
    model: ModelT,
    X: object,
    y: ArrayLike,
    loss: LossLike = "squared",
    step_size: StepSize | None = None,
    steps: int = 100,
    neighbours: Neighbours | None = None,
    *,
    momentum: Momentum = 0.0,
    weight_decay: float = 0.0,
    sample_weight: ArrayLike | None = None,
    patience: int | None = None,
    stop_exponent: float | None = None,
    test: tuple[object, ArrayLike] | None = None,
    checkpoints: Iterable[int] | None = None,
    keep_neighbours: bool = False,
    dtype: DTypeLike = "float64",
    n_jobs: int | None = None,
    progress: Progress | None = None,
    checkpoint_folder: str | os.PathLike[str] | None = None,
) -> Run[ModelT]:
    """Run full-batch gradient descent, w ← w − η·∇R(w), on the data and on its neighbours.

    R is the summed loss over a run's rows, divided by the full sample's n. All runs share the
    start and the step sizes. The data are used as given, without rescaling.

    Args:
        model: The start. It is not changed.
        X: Inputs (n, d), or for a PyTorch module whatever it takes.
        y: Targets (n,) or (n, k).
        loss: "squared", "logistic", "pseudo_huber", "log_cosh" or "softmax", a loss object, or a
            PyTorch function of (outputs, targets) that gives each row's loss.
        step_size: A constant, one value per step, or a function of the step number. The default
            is the safe step of the theorems, which is usually much too small to learn quickly.
            "auto" is 0.8/λmax of the full run, measured as it goes, and it never grows.
        steps: The number of steps, or with a stopping rule the most.
        neighbours: The other runs to train, which give the held-out risk and the stability.
        momentum: Nesterov's μ, or "auto" for min(0.99, t/(t + 3)) at step t.
        weight_decay: Adds weight_decay·w to the gradient. The risks do not include its penalty.
        sample_weight: (n,). The training and held-out risks become weighted means.
        patience: Stop once the held-out risk has not improved for this many steps.
        stop_exponent: α. Stop at the last step with ηT ≤ n^α, a rule that is fixed in advance and
            so is covered by the theorems.
        test: (X_test, y_test), scored by the full run at every step.
        checkpoints: The steps at which to keep the model and measure stability, besides the first
            and the last. The default is 1, 2, 4, 8 and so on.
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
    problem = pose(model, X, y, as_loss(loss), neighbours, test, dtype, sample_weight)
    if patience is not None:
        patience = as_count(patience, "patience")
        if neighbours is None:
            raise InputError(
                "patience stops on the held-out risk, which needs neighbours. "
                "Pass neighbours=KFold(10), for example."
            )
    if progress is not None and not callable(progress):
        raise InputError(f"progress is {progress!r}. Pass a function of (steps taken, most steps).")
    marks = _checkpoint_steps(checkpoints, steps)
    workers = Workers(n_jobs, at_most=len(problem.shares))
    keep_neighbours = bool(keep_neighbours)
    n_bytes = require_room(
        problem, steps, len(marks), workers.local, bool(momentum), keep_neighbours
    )
    decay = 0.0 if weight_decay == 0 else as_positive(weight_decay, "weight_decay")
    automatic = isinstance(step_size, str) and step_size == "auto"
    if automatic and stop_exponent is not None:
        raise InputError("stop_exponent needs step sizes that are fixed in advance. Give a number.")
    if step_size is None:
        step_size = _default_step(problem, steps)
    step_sizes = np.zeros(steps) if automatic else schedule(step_size, steps)
    horizon = None
    if stop_exponent is not None:
        horizon = steps_within_horizon(step_sizes, problem.n, stop_exponent)
    if horizon == 0:
        warnings.warn(
            "The first step already passes stop_exponent's horizon, so no step is taken. Use a "
            "smaller step size.",
            StepSizeWarning,
            stacklevel=2,
        )
    if horizon is not None:
        step_sizes, marks = step_sizes[:horizon], {min(mark, horizon) for mark in marks}

    momenta = momentum_schedule(momentum, steps)
    method = Method(step_sizes, momenta, decay, STEP_TIMES_SHARPNESS if automatic else None)
    engine = Engine(problem, method, keep_neighbours)
    job = Job(engine, neighbours, marks, patience, horizon, n_jobs, n_bytes)
    try:
        run = cast(Run[ModelT], job.complete(workers, progress, checkpoint_folder))
    except Diverged as failure:
        raise DivergenceError(failure.step, _step_to_suggest(problem, steps)) from None

    if stop_exponent is not None and run.stop_reason == "completed":
        warnings.warn(
            f"The run ended at ηT = {run.step_sizes.sum():.3g}, before stop_exponent's "
            f"{problem.n**stop_exponent:.3g}. Allow more steps.",
            StepSizeWarning,
            stacklevel=2,
        )
    # Weight decay may raise the risk by as much as it lowers the penalty.
    ceiling = run.train_risk[0] + decay * float(np.square(model.parameters).sum()) / 2
    if run.train_risk[-1] > 1.001 * ceiling + np.finfo(problem.dtype).eps ** 2:
        warnings.warn(
            f"The training risk rose from {run.train_risk[0]:.3g} to {run.train_risk[-1]:.3g}, so "
            f"the step size is too large. A safe one is {_step_to_suggest(problem, steps):.3g}.",
            StepSizeWarning,
            stacklevel=2,
        )
    return run


def _checkpoint_steps(requested: Iterable[int] | None, steps: int) -> set[int]:
    if requested is None:
        requested = (1 << power for power in range(steps.bit_length()))
    elif not isinstance(requested, Iterable):
        raise InputError(f"checkpoints is {requested!r}. List step numbers, such as [10, 100].")
    marks = {as_count(step, "A checkpoint", 0) for step in requested}
    return {0, steps} | {step for step in marks if step < steps}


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


def _step_to_suggest(problem: Problem, steps: int) -> float:
    if (step_size := _safe_step(problem, steps)) is not None:
        return step_size
    inputs, targets = problem.inputs[: problem.n], problem.targets[: problem.n]
    start = curvature(problem.start, inputs, targets, problem.loss, tolerance=1e-3)
    return 0.5 / (max(start.largest, -start.smallest) or 1.0)
