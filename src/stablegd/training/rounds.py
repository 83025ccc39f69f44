"""Drive the engine to the end: choose each round's length, keep checkpoints, and stop."""

import math
from bisect import bisect_right
from collections.abc import Callable

from stablegd.training.engine import Diverged, Engine
from stablegd.training.problem import Problem
from stablegd.training.workers import Workers

Progress = Callable[[int, int], None]

# A round or a leg should last about this long, so that progress shows and Ctrl-C is prompt.
_ROUND_SECONDS = 0.5
# Each leg ends with an extra forward pass, which is under 2% of a leg of this many steps.
_EFFICIENT_STEPS = 32
ROUND_PREDICTIONS = 1 << 21
# An automatic step that diverges between two probes is halved, and training begins again.
_AUTOMATIC_ATTEMPTS = 4


def run_rounds(
    engine: Engine,
    workers: Workers,
    marks: set[int],
    patience: int | None,
    after_round: Callable[[], None],
) -> None:
    """Advance from the engine's present state to the end, with a checkpoint at each mark."""
    upcoming, length = sorted(marks), 1
    while (origin := engine.state.step) < (last := last_step(engine, patience)):
        if origin in marks:
            engine.keep(workers)
        end = min(origin + length, upcoming[bisect_right(upcoming, origin)], last)
        try:
            leg_seconds = engine.advance(end - origin, workers)
        except Diverged:
            attempt = engine.state.attempt + 1
            if engine.method.step_times_sharpness is None or attempt == _AUTOMATIC_ATTEMPTS:
                raise
            engine.begin(attempt)
            continue
        length = _round_length(engine.problem, workers, leg_seconds / (engine.state.step - origin))
        after_round()
    engine.finish(workers)


def last_step(engine: Engine, patience: int | None) -> int:
    """Return the earliest step at which training could end. No round passes it."""
    steps, best = len(engine.method.step_sizes), engine.state.best
    return steps if patience is None else min(steps, patience + (best.step if best else 0))


def _round_length(problem: Problem, workers: Workers, seconds_per_step: float) -> int:
    """The pace is one run's, without any wait for a network, which shorter rounds would worsen."""
    in_a_leg = _ROUND_SECONDS / max(seconds_per_step, 1e-9)
    in_a_round = in_a_leg / math.ceil(len(problem.shares) / workers.count)
    watched = (len(problem.held_rows) + len(problem.shares[0].watched)) * problem.start.n_outputs
    length = max(in_a_round, min(in_a_leg, _EFFICIENT_STEPS))
    return max(1, int(min(length, ROUND_PREDICTIONS / (watched + len(problem.shares)))))
