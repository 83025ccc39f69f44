"""The engine: it advances the full run and its neighbours together, a round at a time.

A round is one leg for each run. Every sum over runs has a fixed order, and the step size is set
at fixed steps, so the result depends neither on the rounds' lengths nor on the workers.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from stablegd.backends.leg import Leg, LegResult, Rows, advance
from stablegd.base.arrays import Floats, Indices
from stablegd.models.protocol import Model
from stablegd.training.distances import measure_distances
from stablegd.training.problem import Problem, Share
from stablegd.training.sharpness import next_probe, sharpness
from stablegd.training.state import Best, Records, State
from stablegd.training.workers import Workers

# A risk this many times its start will not come back, even where it cannot overflow.
_BLOW_UP = 1e8


class Diverged(Exception):
    """A run blew up at `step`."""

    def __init__(self, step: int) -> None:
        self.step = step


@dataclass(frozen=True)
class Method:
    """How every run steps. `Leg` defines the update.

    Attributes:
        step_sizes: For each step. Automatic ones are filled in as the run goes.
        step_times_sharpness: η·λmax for automatic step sizes at the first attempt, or None.
    """

    step_sizes: Floats
    momenta: Floats | None = None
    weight_decay: float = 0.0
    step_times_sharpness: float | None = None

    def between(self, begin: int, end: int) -> "Method":
        """Return the part that a leg needs."""
        momenta = None if self.momenta is None else self.momenta[begin:end]
        return Method(self.step_sizes[begin:end], momenta, self.weight_decay)


class Engine:
    """The state of all runs, and what was recorded at each step.

    Each method takes effect in one assignment to `state`, so it can be interrupted anywhere.
    """

    def __init__(self, problem: Problem, method: Method, keep_neighbours: bool) -> None:
        self.problem, self.method, self.keep_neighbours = problem, method, keep_neighbours
        self._rows = problem.rows()
        # One object for the engine's whole life, so that a cluster is sent it once.
        self._work = partial(_advance_share, problem.start, self._rows)
        self.records = Records.blank(len(method.step_sizes))
        self.begin(attempt=0)

    def begin(self, attempt: int) -> None:
        """Put every run at the start. Each further attempt halves the automatic step size."""
        problem, start = self.problem, self.problem.start.parameters
        run = np.zeros((1 if self.method.momenta is None else 2, len(start)), problem.dtype)
        run[0] = start
        self.state = State(np.repeat(run[None], len(problem.shares), axis=0), attempt)

    def advance(self, steps: int, workers: Workers) -> float:
        """Take `steps` steps in every run, or fewer if a probe is due. With 0, record this one.

        Returns:
            The seconds that a leg took, on average.
        """
        if self.method.step_times_sharpness is not None:
            if self.state.step == self.state.probe_step:
                self._set_step_size()
            steps = min(steps, self.state.probe_step - self.state.step)
        state = self.state
        begin, end = state.step, state.step + steps
        runs, held, worst, seconds = np.empty_like(state.runs), [], np.zeros(steps + 1), 0.0
        legs = self._legs(state.runs, self.method.between(begin, end), workers)
        for index, (leg, took) in enumerate(legs):
            _store(leg, runs[index])
            worst, seconds = np.maximum(worst, leg.risks), seconds + took
            worst[1:][~np.isfinite(leg.step_lengths)] = np.inf
            if index == 0:
                full = leg
            else:
                held.append(leg.predictions)

        start_risk = state.start_risk if begin else float(worst[0])
        ceiling = _BLOW_UP * start_risk if start_risk else np.inf
        if (failed := ~np.isfinite(worst) | (worst > ceiling)).any():
            raise Diverged(begin + int(np.argmax(failed)))

        span, best = slice(begin, end + 1), None
        self._record_full_run(span, full)
        if held:
            best = self._record_neighbours(span, full, np.concatenate(held, axis=1))
        self.state = replace(state, runs=runs, step=end, best=best, start_risk=start_risk)
        return seconds / len(runs)

    def keep(self, workers: Workers) -> None:
        """Make the present step a checkpoint: keep the full run's weights, and the distances."""
        state = self.state
        if state.step in state.kept:
            return
        weights, distances = state.runs[:, 0], state.distances
        if len(weights) > 1:
            distances += (measure_distances(self.problem.start, weights, workers),)
        kept = {**state.kept, state.step: weights[0].copy()}
        self.state = replace(state, kept=kept, distances=distances)

    def finish(self, workers: Workers) -> None:
        """End at the present step, and replay the part of a round that led to the best one."""
        if self.state.step == 0:
            self.advance(0, workers)
        self.keep(workers)
        best = self.state.best
        if best is None or best.replay_step == best.step:
            return
        runs = np.empty_like(best.replay_runs)
        part = self.method.between(best.replay_step, best.step)
        for index, (leg, _) in enumerate(self._legs(best.replay_runs, part, workers)):
            _store(leg, runs[index])
        self.state = replace(self.state, best=Best(best.step, best.predictions, best.step, runs))

    def time_a_leg(self, steps: int, workers: Workers) -> float:
        """Return the seconds that a leg takes while every worker is busy. No run moves."""
        momenta = None if self.method.momenta is None else np.zeros(steps)
        legs = self._legs(
            self.state.runs[: workers.count], Method(np.zeros(steps), momenta), workers
        )
        return float(np.mean([took for _, took in legs]))

    def _legs(
        self, runs: Floats, part: Method, workers: Workers
    ) -> Iterator[tuple[LegResult, float]]:
        shares = zip(self.problem.shares, runs, strict=False)
        return workers.map(self._work, [(part, share, run) for share, run in shares])

    def _set_step_size(self) -> None:
        """Watch the full run, since a neighbour has fewer rows and so a flatter loss."""
        method, state, trained = self.method, self.state, self.problem.shares[0].trained()
        assert method.step_times_sharpness is not None
        with np.errstate(over="ignore", invalid="ignore"):
            largest, sharpest = sharpness(
                self.problem.start, self._rows, trained, state.runs[0, 0], state.sharpest
            )
        if not np.isfinite(largest):
            raise Diverged(state.step)
        boldness = method.step_times_sharpness / 2**state.attempt
        size = boldness / (largest + method.weight_decay or 1.0)
        if state.step:
            size = min(size, method.step_sizes[state.step - 1])
        probe_step = next_probe(state.step)
        method.step_sizes[state.step : probe_step] = size
        self.state = replace(state, probe_step=probe_step, sharpest=sharpest)

    def _mean_loss(self, predictions: Floats, rows: Indices) -> Floats:
        problem = self.problem
        with np.errstate(over="ignore", invalid="ignore"):
            losses = np.ascontiguousarray(problem.loss.value(predictions, problem.targets[rows]))
            weights = None if problem.weights is None else problem.weights[rows]
            return np.asarray(np.average(losses, axis=1, weights=weights))

    def _record_full_run(self, span: slice, full: LegResult) -> None:
        records = self.records
        records.train_risk[span], records.largest_slope[span] = full.risks, full.largest_slopes
        records.step_lengths[span.start : span.stop - 1] = full.step_lengths
        if len(tested := self.problem.test_rows):
            records.test_risk[span] = self._mean_loss(full.predictions[:, : len(tested)], tested)

    def _record_neighbours(self, span: slice, full: LegResult, predictions: Floats) -> Best:
        """Record the held-out risk and the gap, and return the best step so far."""
        problem, records, state = self.problem, self.records, self.state
        risks = self._mean_loss(predictions, problem.held_rows)
        if not np.isfinite(risks).all():
            raise Diverged(span.start + int(np.argmin(np.isfinite(risks))))
        trained = full.risks
        if len(problem.compared_rows):
            compared = full.predictions[:, len(problem.test_rows) :]
            trained = self._mean_loss(compared, problem.compared_rows)
        records.held_out_risk[span], records.gap[span] = risks, risks - trained
        lowest = int(np.argmin(risks))
        if state.best is not None and risks[lowest] >= records.held_out_risk[state.best.step]:
            return state.best
        origin = state.runs if self.keep_neighbours else state.runs[:1].copy()
        return Best(span.start + lowest, predictions[lowest].copy(), span.start, origin)


def _store(leg: LegResult, run: Floats) -> None:
    run[0] = leg.parameters
    if leg.velocity is not None:
        run[1] = leg.velocity


def _advance_share(
    model: Model, rows: Rows, task: tuple[Method, Share, Floats]
) -> tuple[LegResult, float]:
    """Return a leg's result, and the seconds that it took where it ran."""
    began = time.perf_counter()
    method, share, (weights, *velocity) = task
    steps = method.step_sizes, method.weight_decay, method.momenta
    leg = Leg(weights, share.trained(), share.watched, *steps, velocity[0] if velocity else None)
    return advance(model, rows, leg), time.perf_counter() - began
