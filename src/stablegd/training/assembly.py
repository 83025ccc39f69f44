"""Turn the engine's state into a Run."""

import numpy as np

from stablegd.base.arrays import Floats
from stablegd.models.protocol import Model
from stablegd.training.engine import Engine
from stablegd.training.neighbours import Neighbours
from stablegd.training.run import Run, StopReason


def assemble(engine: Engine, neighbours: Neighbours | None, stop_reason: StopReason) -> Run[Model]:
    """Return the Run of an engine whose `finish` has been called."""
    problem, state, records = engine.problem, engine.state, engine.records
    start, best, steps, entries = problem.start, state.best, state.step, slice(state.step + 1)
    kept = {step: start.with_parameters(weights) for step, weights in state.kept.items()}
    prediction_shape = start.predict(problem.inputs[:1]).shape[1:]

    def like_predictions(columns: Floats) -> Floats:
        return columns.reshape(-1, *prediction_shape)

    def by_checkpoint(name: str) -> Floats | None:
        values = np.array([getattr(entry, name) for entry in state.distances])
        return None if np.isnan(values).all() else values

    order = np.argsort(problem.held_rows, kind="stable")
    method = engine.method
    at_best = tuple(map(start.with_parameters, best.replay_runs[:, 0])) if best else ()
    return Run(
        start=start,
        X=problem.inputs[: problem.n],
        y=problem.shaped_targets(prediction_shape),
        loss=problem.loss,
        step_sizes=method.step_sizes[:steps],
        automatic_steps=method.step_times_sharpness is not None,
        momenta=None if method.momenta is None else method.momenta[:steps],
        weight_decay=method.weight_decay,
        sample_weight=None if problem.weights is None else problem.weights[: problem.n],
        neighbours=neighbours,
        dtype=problem.dtype.name,
        model=kept[steps],
        stop_reason=stop_reason,
        best_step=best.step if best else None,
        best_model=at_best[0] if best else None,
        best_neighbours=at_best[1:] or None,
        held_out_rows=problem.held_rows[order] if best else None,
        held_out_predictions=like_predictions(best.predictions[order]) if best else None,
        train_risk=records.train_risk[entries],
        held_out_risk=records.held_out_risk[entries] if best else None,
        gap=records.gap[entries] if best else None,
        test_risk=records.test_risk[entries] if len(problem.test_rows) else None,
        largest_slope=records.largest_slope[entries],
        step_lengths=records.step_lengths[:steps],
        checkpoints=np.array(list(kept)),
        checkpoint_models=tuple(kept.values()),
        mean_squared_distance=by_checkpoint("to_full"),
        mean_squared_spectral_distance=by_checkpoint("spectral_to_full"),
        pairwise_squared_distance=by_checkpoint("between"),
        pairwise_squared_spectral_distance=by_checkpoint("spectral_between"),
    )
