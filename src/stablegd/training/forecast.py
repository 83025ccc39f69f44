"""Before training: how much memory it needs, and how long it may take."""

import logging
import math

import numpy as np

from stablegd.base.memory import require_memory
from stablegd.base.workers import Workers
from stablegd.optim.optimizers import Optimizer
from stablegd.training.engine import ROUND_PREDICTIONS, Engine
from stablegd.training.recipe import Recipe

_LONG_SECONDS = 30.0
_TRIAL_SECONDS = 0.1
# Steps × rows × parameters below which even a convolutional network is done in seconds
_PLAINLY_SHORT = 1e8


def require_room(recipe: Recipe, workers: int) -> float:
    """Estimate the bytes that training allocates, and refuse the job if they are not free."""
    problem, steps, checkpoints = recipe.problem, recipe.steps, len(recipe.snapshot_steps)
    size, runs = problem.start.parameters.size, len(problem.splits)
    rule = recipe.algorithm.optimizer
    carried = len(rule.initial_state(np.zeros(1))) if isinstance(rule, Optimizer) else 2  # as Adam
    # A round's state stands beside the last round's until it is whole. Kept neighbours add two more
    # copies for the best step, and a float64 model.
    copies = (1 + carried) * (2 + 2 * recipe.keep_neighbours) + 2 * recipe.keep_neighbours
    copies += workers > 1  # threads measure distances, on a copy, while a round runs
    weights = (copies * runs + checkpoints) * size * problem.dtype.itemsize
    models = 8 * size * (checkpoints + 8)
    # A worker holds a few copies of the weights, and a tile of activations for each neuron.
    scratch = 8 * workers * size * (8 + 200 / problem.start.n_features)
    records = 8 * (12 * steps + 4 * ROUND_PREDICTIONS * (runs > 1))
    n_bytes = weights + models + scratch + records + problem.X.nbytes
    require_memory(
        n_bytes,
        f"Training {runs:,} run(s) of {size:,} parameters for {steps:,} steps",
        "Use fewer neighbours (folds in place of leave-one-out), a smaller width or fewer steps.",
    )
    return float(n_bytes)


def announce(engine: Engine, workers: Workers, n_bytes: float) -> None:
    """Log what a long job will cost."""
    steps, runs = engine.recipe.steps - engine.state.step, len(engine.recipe.problem.splits)
    serial = steps * math.ceil(len(engine.groups) / workers.count)
    what = f"Training {runs:,} run(s) for up to {steps:,} steps"
    announce_work(what, serial, engine, workers, n_bytes)


def announce_work(
    what: str, serial: float, engine: Engine, workers: Workers, n_bytes: float
) -> None:
    """Log the cost of work that is long. Nothing is timed if the logger has been silenced.

    Args:
        what: The start of the sentence.
        serial: Its length, as the steps of `engine` that one worker takes one after another.
        engine: What to time. None of its runs moves.
        workers: Those who share the work.
        n_bytes: The memory that it needs.
    """
    logger = logging.getLogger("stablegd")
    if not logger.isEnabledFor(logging.WARNING):
        return
    problem, steps = engine.recipe.problem, engine.recipe.steps - engine.state.step
    rows = min(problem.n, engine.recipe.algorithm.batch_size or problem.n)
    if serial * rows * problem.start.parameters.size < _PLAINLY_SHORT:
        return
    # The first segment may include compiling, so it can only show that the job is short.
    if engine.time_a_segment(1, workers) * serial < _LONG_SECONDS:
        return
    length = 1
    while True:
        took = engine.time_a_segment(length, workers)
        if (seconds := took / length * serial) < _LONG_SECONDS:
            return
        if took >= _TRIAL_SECONDS or length >= steps:
            break
        length = min(4 * length, steps)
    # Python shows a warning even where logging was never set up, and this is worth showing.
    logger.warning(
        "%s on %s worker(s). Estimated time: up to %s. Estimated memory: %s.",
        what,
        f"{workers.count:,}",
        _duration(seconds),
        f"{n_bytes / 1e9:,.1f} GB" if n_bytes >= 1e9 else f"{math.ceil(n_bytes / 1e6)} MB",
    )


def _duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.0f} seconds"
