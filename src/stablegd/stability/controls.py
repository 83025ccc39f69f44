"""How far the neighbours end from the full run, beside two controls that change no row.

One control starts a rounding unit away, and the other has another seed for its batches and noise.
A difference that rounding makes too says nothing about the rows.
"""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from stablegd.backends.selection import choose_stepper
from stablegd.backends.stepper import Segment, Split, Stepper, no_rows
from stablegd.base.arrays import Floats
from stablegd.base.errors import DuplicateRowsWarning
from stablegd.base.rows import is_lazy
from stablegd.base.threads import single_threaded_blas
from stablegd.models.protocol import Model
from stablegd.training.distances import compared_rows, squared_output_distance
from stablegd.training.engine import model_at
from stablegd.training.problem import build_problem
from stablegd.training.run import Run

MOST_REPLAYED = 10
# Compiled steps cannot be interrupted, so a segment is kept short.
_SEGMENT_STEPS = 256


@dataclass(frozen=True)
class Controls:
    """Mean squared distances from the full run, at each checkpoint. A diverged run's are infinite.

    Attributes:
        rounding: (2, checkpoints), in outputs and in weights, for the nudged start.
        seed: The same for another seed, or None if nothing is random.
        neighbour_outputs: (checkpoints,), over up to `MOST_REPLAYED` neighbours, if `train` did not
            compare their outputs itself.
    """

    rounding: Floats
    seed: Floats | None
    neighbour_outputs: Floats | None


def train_controls(run: Run[Any]) -> Controls:
    """Take the run's own steps again, with the step sizes that it used and as far as it went."""
    algorithm, n = run.algorithm, len(run.X)
    assert algorithm is not None, "callers accept only a run whose algorithm is known"
    replayed = run.neighbours if run.mean_squared_output_distance is None else None
    with warnings.catch_warnings(action="ignore", category=DuplicateRowsWarning):
        problem = build_problem(
            run.start, run.X, run.y, run.loss, replayed, None, run.dtype, run.sample_weight
        )
    start, whole = run.start.parameters.astype(run.dtype), Split(n, scored=False)
    compared = run.X[compared_rows(n)]
    outputs = [model.predict(compared) for model in run.checkpoint_models]

    def distances(stepper: Stepper, split: Split, weights: Floats) -> Floats:
        found = np.full((2, len(run.checkpoints)), np.inf)
        for at, model in enumerate(_checkpoint_models(run, stepper, split, weights)):
            found[0, at] = squared_output_distance(model.predict(compared), outputs[at])
            found[1, at] = np.square(model.parameters - run.checkpoint_models[at].parameters).sum()
        return np.where(np.isnan(found), np.inf, found)

    with single_threaded_blas(), np.errstate(over="ignore", invalid="ignore"):
        stepper = choose_stepper(run.start, problem.rows(), algorithm, run.steps)
        rounding = distances(stepper, whole, nudged(start, run.model.parameters))
        splits = problem.splits[1:]
        chosen = splits[:: -(-len(splits) // MOST_REPLAYED) or 1]
        by_neighbour = [distances(stepper, split, start)[0] for split in chosen]
        seed = None
        if _may_be_random(run):
            reseeded = replace(algorithm, seed=algorithm.seed + 1)
            stepper = choose_stepper(run.start, problem.rows(), reseeded, run.steps)
            seed = distances(stepper, whole, start)
    return Controls(
        rounding,
        seed if seed is not None and seed.any() else None,
        np.mean(by_neighbour, axis=0) if by_neighbour else None,
    )


def nudged(start: Floats, end: Floats) -> Floats:
    """Raise each weight by one rounding unit. For a weight of 0, that is its last value's unit."""
    sizes = np.abs(np.where(start == 0, end, start)).astype(start.dtype)
    return np.where(sizes == 0, start, start + np.spacing(sizes))


def _may_be_random(run: Run[Any]) -> bool:
    batch_size = run.algorithm.batch_size if run.algorithm else None
    batched = batch_size is not None and batch_size < len(run.X)
    return batched or is_lazy(run.X) or bool(getattr(run.start, "training_effects", ()))


def _checkpoint_models(
    run: Run[Any], stepper: Stepper, split: Split, weights: Floats
) -> Iterator[Model]:
    """Yield the model at each of the run's checkpoints, until the weights are not finite."""
    state, split = stepper.initial_state(weights), replace(split, watched=no_rows())
    yield model_at(run.start, state)
    for first, last in pairwise(run.checkpoints.tolist()):
        for begin in range(first, last, _SEGMENT_STEPS):
            sizes = run.step_sizes[begin : min(begin + _SEGMENT_STEPS, last)]
            (result,) = stepper.advance(Segment(begin, sizes, no_rows()), [split], [state])
            state = result.state
            if not np.isfinite(state["weights"]).all():
                return
        yield model_at(run.start, state)
