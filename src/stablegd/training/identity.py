"""What a checkpoint is a checkpoint of: the data, the model and the settings of a job."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stablegd.backends.stepper import MANY_OUTPUTS
from stablegd.base.arrays import Floats
from stablegd.base.rows import digest_of
from stablegd.models.losses import RobustLoss
from stablegd.optim.optimizers import GradientDescent
from stablegd.training.engine import Engine
from stablegd.training.problem import Problem

_PROBED_ROWS = 64
# What each part is called in a message. A part can depend on those above it, so order matters.
_PARTS = {
    "inputs": "the inputs X differ",
    "loss": "the loss differs",
    "targets": "the targets y differ",
    "row_weights": "sample_weight differs",
    "neighbours": "the neighbours differ",
    "test_rows": "the test rows differ",
    "parameters": "the model's starting parameters differ",
    "predictions": "the model differs, since it predicts otherwise from the same parameters",
    "losses": "the loss differs",
    "dtype": "dtype differs",
    "steps": "the number of steps differs",
    "optimizer": "the optimiser differs",
    "options": "the optimiser's options differ",
    "layers": "the settings of the module's layers differ",
    "settings": "the optimiser's settings or their schedule differ",
    "seed": "the seed differs",
    "batches": "the batches differ",
    "clip_norm": "clip_norm differs",
    "evaluate_every": "evaluate_every differs",
    "training_losses": "the module or the Dataset differs in training mode",
    "automatic": "the step sizes differ",
    "step_sizes": "the step sizes differ",
    "momenta": "momentum differs",
    "weight_decay": "weight_decay differs",
    "patience": "patience differs",
    "checkpoints": "the steps listed in checkpoints differ",
    "keep_neighbours": "keep_neighbours differs",
}
# These are stored only by the jobs that have them.
_OPTIONAL_PARTS = ("optimizer", "seed", "batches", "clip_norm", "evaluate_every")
_LATER_PARTS = ("options", "layers")
_SHOWN = ("loss", "dtype", "steps", "patience", "keep_neighbours")

# Text must agree exactly. Numbers were computed, so another machine may have rounded them apart.
Identity = Mapping[str, NDArray[Any]]


def identify(engine: Engine) -> Identity:
    """Describe a job without its data. How it is shared among workers is no part of that."""
    recipe, problem, algorithm = engine.recipe, engine.recipe.problem, engine.recipe.algorithm
    loss, optimizer, steps, n = problem.loss, algorithm.optimizer, recipe.steps, problem.n
    predictions, losses = _probe(problem)
    name = str(getattr(loss, "name", "custom"))
    parts: dict[str, Any] = {
        "inputs": digest_of(problem.X),
        "loss": f"{name}({loss.scale!r})" if isinstance(loss, RobustLoss) else name,
        "targets": digest_of(problem.targets),
        "row_weights": np.zeros(0) if problem.weights is None else problem.weights,
        "neighbours": neighbours_digest(problem),
        "test_rows": digest_of(*(problem.test or (problem.X[:0], problem.targets[:0]))),
        "parameters": digest_of(np.asarray(problem.start.parameters, np.float64)),
        "predictions": predictions,
        "losses": losses,
        "dtype": problem.dtype.name,
        "steps": str(steps),
        "automatic": str(algorithm.automatic),
        "step_sizes": np.zeros(0) if algorithm.automatic else recipe.step_sizes,
        "patience": str(recipe.patience),
        "checkpoints": digest_of(np.array(recipe.snapshot_steps, np.int64)),
        "keep_neighbours": str(recipe.keep_neighbours),
    }
    if type(optimizer) is GradientDescent:
        parts["momenta"] = optimizer.momenta(np.arange(steps if optimizer.momentum else 0))
        parts["weight_decay"] = optimizer.weight_decay
    elif not algorithm.uses_torch:
        parts["optimizer"] = repr(optimizer)
    if algorithm.batch_size is not None:
        first = algorithm.batch(0, n).astype(np.int64)
        parts["batches"] = f"{algorithm.batch_size} {digest_of(first)}"
    if algorithm.clip_norm is not None:
        parts["clip_norm"] = algorithm.clip_norm
    if recipe.evaluate_every > 1:
        parts["evaluate_every"] = str(recipe.evaluate_every)
    parts |= engine.stepper.identity()
    return {part: np.asarray(value) for part, value in parts.items()}


def neighbours_digest(problem: Problem) -> str:
    """Return a hash of the rows that each run lacks, gains and is scored on."""
    splits = problem.splits
    lists = [rows for split in splits for rows in (split.left_out, split.added)]
    lists += [split.watched for split in splits[1:] if len(split.watched) < len(split.left_out)]
    fresh = problem.replacements or (problem.X[:0], problem.targets[:0])
    return digest_of(*(rows.astype(np.int64) for rows in lists), *fresh)


def first_difference(saved: Identity, present: Identity) -> str | None:
    """Say how the present job differs from the saved one, if it does."""
    for part, difference in _PARTS.items():
        if part in _OPTIONAL_PARTS and (part in saved) != (part in present):
            return difference
        if part not in present or (part in _LATER_PARTS and part not in saved):
            continue
        there, here = saved[part], present[part]
        if part == "optimizer" and "options" not in saved and str(there).startswith(str(here)):
            continue  # Its description once ended with all of its options.
        if there.shape != here.shape or there.dtype.kind != here.dtype.kind:
            return difference
        if here.dtype.kind == "U":
            if there != here:
                return difference + (f" ({there} there, {here} here)" if part in _SHOWN else "")
            continue
        relative, absolute = 1e-12, 0.0
        if part in ("predictions", "losses", "training_losses"):
            relative = _rounding(present["predictions"])
            absolute = relative * float(np.abs(here[np.isfinite(here)]).max(initial=0.0))
        if not np.allclose(there, here, relative, absolute, equal_nan=True):
            return difference
    return None


def _probe(problem: Problem) -> tuple[Floats, Floats]:
    """Return some rows' predictions and losses, which is all that any model and loss can show.

    They are taken a little away from the start, where paired neurons predict 0 whatever they are.
    """
    count = 1 if problem.losses_only else _PROBED_ROWS
    start, rows = problem.start.parameters, slice(0, problem.n, -(-problem.n // count))
    # Not a random generator, whose stream may change with NumPy's version.
    nudges = (np.arange(1, len(start) + 1, dtype=np.int64) * 40503 % 65537) / 65537 - 0.5
    moved = problem.start.with_parameters(start + 0.2 * nudges * np.where(start == 0, 1.0, start))
    inputs = problem.X[rows]
    with np.errstate(all="ignore"):
        predictions = np.asarray(moved.predict(inputs), np.float64).reshape(len(inputs), -1)
        losses = problem.loss.value(predictions, problem.targets[rows])
    kept = predictions[:, :MANY_OUTPUTS] if problem.losses_only else predictions
    return kept, np.asarray(losses, np.float64)


def _rounding(predictions: Floats) -> float:
    """Allow more if the model evidently computes in single precision."""
    with np.errstate(over="ignore"):
        single = np.array_equal(predictions, predictions.astype(np.float32), equal_nan=True)
    return 1e-4 if single else 1e-10
