"""How far the neighbours end from the full run, beside two controls that change no row.

One control starts a rounding unit away, and the other has another seed for its batches and noise.
A difference that rounding makes too says nothing about the rows.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from stablegd.backends.stepper import Split
from stablegd.base.arrays import Floats
from stablegd.base.rows import is_lazy
from stablegd.base.threads import single_threaded_blas
from stablegd.training.distances import compared_rows, squared_output_distance
from stablegd.training.engine import model_at
from stablegd.training.replay import Replay, require_repeat
from stablegd.training.trajectory import Trajectory

MOST_REPLAYED = 10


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


def train_controls(run: Trajectory[Any]) -> Controls:
    """Take the run's own steps again, with the step sizes that it used and as far as it went."""
    n, whole = len(run.X), Split(len(run.X), scored=False)
    compared, checkpoints = run.X[compared_rows(n)], run.checkpoints.tolist()
    outputs = [model.predict(compared) for model in run.checkpoint_models]

    def distances(split: Split, **changes: Any) -> Floats:
        found, replay = np.full((2, len(checkpoints)), np.inf), Replay(run, [split], **changes)
        for at, _ in enumerate(replay.visit(checkpoints)):
            if not np.isfinite(replay.parameters).all():
                break
            model = model_at(run.start, replay.states[0])
            found[0, at] = squared_output_distance(model.predict(compared), outputs[at])
            found[1, at] = np.square(model.parameters - run.checkpoint_models[at].parameters).sum()
        return np.where(np.isnan(found), np.inf, found)

    with single_threaded_blas(), np.errstate(over="ignore", invalid="ignore"):
        # No control is the run itself, so its first steps show whether it can be repeated.
        require_repeat(run)
        start = run.start.parameters.astype(run.dtype)
        rounding = distances(whole, weights=nudged(start, run.model.parameters))
        splits = run.recipe.problem.splits[1:] if run.mean_squared_output_distance is None else []
        chosen = splits[:: -(-len(splits) // MOST_REPLAYED) or 1]
        by_neighbour = [distances(split)[0] for split in chosen]
        seed = distances(whole, seed=run.algorithm.seed + 1) if _may_be_random(run) else None
    return Controls(
        rounding,
        seed if seed is not None and seed.any() else None,
        np.mean(by_neighbour, axis=0) if by_neighbour else None,
    )


def nudged(start: Floats, end: Floats) -> Floats:
    """Raise each weight by one rounding unit. For a weight of 0, that is its last value's unit."""
    sizes = np.abs(np.where(start == 0, end, start)).astype(start.dtype)
    return np.where(sizes == 0, start, start + np.spacing(sizes))


def _may_be_random(run: Trajectory[Any]) -> bool:
    batched = (run.algorithm.batch_size or len(run.X)) < len(run.X)
    return batched or is_lazy(run.X) or bool(getattr(run.start, "training_effects", ()))
