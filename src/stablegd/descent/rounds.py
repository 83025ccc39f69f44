"""Drive the engine to the end: choose each round's length, keep checkpoints, and stop."""

import time
from collections.abc import Callable

from stablegd.descent.distances import Distances, measure_distances
from stablegd.descent.engine import Engine
from stablegd.descent.problem import Problem
from stablegd.descent.workers import Workers
from stablegd.models.protocol import Model

Progress = Callable[[int, int], None]

# A round or a leg should last about this long, so that progress shows and Ctrl-C is prompt.
_ROUND_SECONDS = 0.5
# Each leg ends with an extra forward pass, which is under 2% of a leg of this many steps.
_EFFICIENT_STEPS = 32
ROUND_PREDICTIONS = 1 << 21


def run_rounds(
    engine: Engine,
    workers: Workers,
    marks: set[int],
    patience: int | None,
    progress: Progress | None,
) -> tuple[dict[int, Model], list[Distances]]:
    """Advance to the end, and return the full run's model and the distances at each checkpoint."""
    start, steps = engine.problem.start, len(engine.method.step_sizes)
    kept: dict[int, Model] = {}
    distances: list[Distances] = []

    def last_step() -> int:
        # No round passes the earliest step at which patience could run out.
        if patience is None:
            return steps
        return min(steps, patience + (engine.best.step if engine.best else 0))

    def keep() -> None:
        kept[engine.step] = start.with_parameters(engine.weights[0])
        if len(engine.weights) > 1:
            distances.append(measure_distances(start, engine.weights, workers))

    keep()
    if steps == 0:
        engine.advance(0)
    upcoming, length = sorted(marks - {0}, reverse=True), 1
    while engine.step < last_step():
        origin, began = engine.step, time.perf_counter()
        engine.advance(min(length, upcoming[-1] - origin, last_step() - origin))
        pace = (time.perf_counter() - began) / (engine.step - origin)
        length = _round_length(engine.problem, workers, pace)
        if engine.step == upcoming[-1] or engine.step == last_step():
            upcoming.pop()
            keep()
        if progress is not None:
            progress(engine.step, steps)
    return kept, distances


def _round_length(problem: Problem, workers: Workers, seconds_per_step: float) -> int:
    in_a_round = _ROUND_SECONDS / max(seconds_per_step, 1e-9)
    in_a_leg = in_a_round * len(problem.shares) / workers.count
    watched = (len(problem.held_rows) + len(problem.shares[0].watched)) * problem.start.n_outputs
    length = max(in_a_round, min(in_a_leg, _EFFICIENT_STEPS))
    return max(1, int(min(length, ROUND_PREDICTIONS / (watched + len(problem.shares)))))
