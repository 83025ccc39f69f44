"""The engine's state as named arrays, and back. Every later version must still read format 1."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stablegd.training.distances import Distances
from stablegd.training.engine import Engine
from stablegd.training.state import Best, State

FORMAT_VERSION = 1

Arrays = Mapping[str, NDArray[Any]]


def to_arrays(engine: Engine) -> Arrays:
    """Return all that is needed to go on from the engine's state."""
    state, best = engine.state, engine.state.best
    values: dict[str, Any] = {
        "runs": state.runs,
        "attempt": state.attempt,
        "step": state.step,
        "start_risk": state.start_risk,
        "probe_step": state.probe_step,
        "step_sizes": engine.method.step_sizes[: state.probe_step],
        "kept_steps": np.array(list(state.kept), np.int64),
        "distances": np.reshape(
            [
                (d.to_full, d.between, d.spectral_to_full, d.spectral_between)
                for d in state.distances
            ],
            (-1, 4),
        ),
    }
    values |= {f"kept/{step}": weights for step, weights in state.kept.items()}
    values |= {key: record[: state.step + 1] for key, record in _records(engine).items()}
    if state.sharpest is not None:
        values["sharpest"] = state.sharpest
    if best is not None:
        values |= {
            "best/step": best.step,
            "best/predictions": best.predictions,
            "best/replay_step": best.replay_step,
            "best/replay_runs": best.replay_runs,
        }
    return {name: np.asarray(value) for name, value in values.items()}


def _records(engine: Engine) -> Arrays:
    records = engine.records
    return {
        "records/train_risk": records.train_risk,
        "records/held_out_risk": records.held_out_risk,
        "records/test_risk": records.test_risk,
        "records/gap": records.gap,
        "records/largest_slope": records.largest_slope,
        "records/step_lengths": records.step_lengths,
    }


def restore(engine: Engine, arrays: Arrays) -> None:
    """Put a new engine of the same job into the saved state.

    Raises:
        KeyError, ValueError: An array is missing or does not fit the job.
    """
    problem, step_sizes, like = engine.problem, engine.method.step_sizes, engine.state.runs
    count, _, size = like.shape

    def array(name: str, shape: tuple[int, ...], dtype: Any = np.float64) -> NDArray[Any]:
        if (found := arrays[name]).shape != shape or not np.can_cast(found.dtype, dtype, "equiv"):
            raise ValueError(f"{name} is {found.dtype} {found.shape}")
        return found.astype(dtype, copy=False)

    def whole(name: str, most: float = np.inf) -> int:
        if not 0 <= (number := int(array(name, (), np.int64))) <= most:
            raise ValueError(f"{name} is {number}")
        return number

    step, probe_step, best = whole("step", len(step_sizes)), whole("probe_step"), None
    if engine.method.step_times_sharpness is not None and probe_step < step:
        raise ValueError(f"probe_step is {probe_step}")
    if "best/step" in arrays or (step and count > 1):
        replayed = like if engine.keep_neighbours else like[:1]
        best = Best(
            best_step := whole("best/step", step),
            array("best/predictions", (len(problem.held_rows), problem.start.n_outputs)),
            whole("best/replay_step", best_step),
            array("best/replay_runs", replayed.shape, like.dtype),
        )
    kept = {int(at): array(f"kept/{at}", (size,), like.dtype) for at in arrays["kept_steps"]}
    distances = array("distances", (len(kept) if count > 1 else 0, 4))
    for key, record in _records(engine).items():
        record[: step + 1] = array(key, record[: step + 1].shape)
    step_sizes[:probe_step] = array("step_sizes", step_sizes[:probe_step].shape)
    engine.state = State(
        runs=array("runs", like.shape, like.dtype),
        attempt=whole("attempt"),
        step=step,
        best=best,
        start_risk=float(array("start_risk", ())),
        probe_step=probe_step,
        sharpest=array("sharpest", (size,)) if probe_step else None,
        kept=kept,
        distances=tuple(Distances(*row) for row in distances.tolist()),
    )
