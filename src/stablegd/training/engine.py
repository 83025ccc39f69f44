"""The engine: it advances the full run and its neighbours together, a round at a time.

A round is one segment for each group of runs. Every sum over runs has a fixed order, and the
automatic step size is set at fixed steps, so the result depends neither on the rounds' lengths nor
on the workers.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from stablegd.backends.selection import choose_stepper
from stablegd.backends.stepper import Segment, SegmentResult, Split, no_rows
from stablegd.base.arrays import Floats, Indices
from stablegd.base.workers import Workers
from stablegd.models.protocol import Model
from stablegd.optim.optimizers import BUFFER, RunState
from stablegd.training.distances import (
    Distances,
    compared_rows,
    measure_distances,
    squared_output_distance,
)
from stablegd.training.facts import facts_of
from stablegd.training.recipe import Recipe
from stablegd.training.segments import map_segments, timed_segment
from stablegd.training.steps import STEP_TIMES_SHARPNESS, next_probe, sharpness
from stablegd.training.trajectory import History, StopReason, Trajectory, held_out_of

# A risk this many times its start will not come back, even where it cannot overflow.
_BLOW_UP = 1e8
# A round or a segment should last about this long, so that progress shows and Ctrl-C is prompt.
_ROUND_SECONDS = 0.5
# A cluster idles for up to a tenth of a second between rounds, and Ctrl-C does not wait for it.
_CLUSTER_ROUND_SECONDS = 5.0
# Each segment ends with an extra forward pass, which is under 2% of a segment of this many steps.
_EFFICIENT_STEPS = 32
ROUND_PREDICTIONS = 1 << 21
# An automatic step that diverges between two probes is halved, and training begins again.
_AUTOMATIC_ATTEMPTS = 4


@dataclass(frozen=True)
class Best:
    """The step with the lowest held-out risk so far, and the runs from which to replay to it."""

    step: int
    predictions: Floats
    replay_step: int
    replay_runs: tuple[RunState, ...]


@dataclass(frozen=True)
class State:
    """Never changed, only replaced, so that an interruption cannot leave half a round.

    Attributes:
        runs: The full run's state, then each neighbour's.
        attempt: How often a run with automatic step sizes has begun again.
        start_risk: The highest risk of any run at step 0.
        probe_step: The step at which the automatic step size is next set.
        sharpest: The direction that the last probe found.
        snapshots: The full run's weights and buffers at each snapshot step so far.
        distances: At the same steps, if there are neighbours.
    """

    runs: tuple[RunState, ...]
    attempt: int = 0
    step: int = 0
    best: Best | None = None
    start_risk: float = 0.0
    probe_step: int = 0
    sharpest: Floats | None = None
    snapshots: Mapping[int, RunState] = field(default_factory=dict)
    distances: tuple[Distances, ...] = ()


@dataclass(frozen=True)
class Records:
    """One entry for each step, filled in place. Those past the state's step mean nothing yet.

    `fold_mistakes` has a column for each neighbour if the problem has classes, and else none.
    """

    step_sizes: Floats
    step_lengths: Floats
    fold_mistakes: Floats
    train_risk: Floats
    held_out_risk: Floats
    test_risk: Floats
    gap: Floats
    largest_slope: Floats


class Diverged(Exception):
    """A run blew up at `step`."""

    def __init__(self, step: int) -> None:
        self.step = step


class Engine:
    """The state of all runs, and what was recorded at each step.

    Each method takes effect in one assignment to `state`, so it can be interrupted anywhere.
    """

    state: State

    def __init__(self, recipe: Recipe, reached: tuple[State, Records] | None = None) -> None:
        """Begin at step 0, or from what the same job reached with fewer steps."""
        self.recipe, problem = recipe, recipe.problem
        self._rows = rows = problem.rows()
        self.stepper = choose_stepper(problem.start, rows, recipe.algorithm, recipe.steps)
        self.groups = self.stepper.groups(len(problem.splits))
        # One object for the engine's whole life, so that a cluster is sent it once.
        self._work = partial(timed_segment, self.stepper)
        self._seconds_per_step = 0.0
        sizes = recipe.step_sizes if self.stepper.step_sizes is None else self.stepper.step_sizes
        counted = (len(problem.splits) - 1) * problem.counts_mistakes
        mistakes = np.full((recipe.steps + 1, counted), np.nan)
        curves = (np.zeros(recipe.steps + 1) for _ in range(5))
        self.records = Records(sizes.copy(), np.zeros(recipe.steps), mistakes, *curves)
        self._begin(attempt=0)
        if reached is not None and reached[0].step:
            self._take_over(*reached)

    @property
    def last_step(self) -> int:
        """The earliest step at which training could end. No round passes it."""
        recipe, best = self.recipe, self.state.best
        if recipe.patience is None:
            return recipe.steps
        earliest, every = recipe.patience + (best.step if best else 0), recipe.evaluate_every
        return min(recipe.steps, math.ceil(earliest / every) * every)

    def run(self, workers: Workers, after_round: Callable[[], None]) -> None:
        """Advance from the present state to the end."""
        snapshot_steps, length = self.recipe.snapshot_steps, 1
        while (origin := self.state.step) < self.last_step:
            following = bisect_right(snapshot_steps, origin)
            end = min(origin + length, snapshot_steps[following], self.last_step)
            try:
                seconds = self.advance(end - origin, workers)
            except Diverged:
                attempt = self.state.attempt + 1
                if not self.recipe.algorithm.automatic or attempt == _AUTOMATIC_ATTEMPTS:
                    raise
                self._begin(attempt)
                continue
            self._seconds_per_step = seconds / (self.state.step - origin)
            length = self._round_length(workers)
            after_round()
        self.finish(workers)

    def advance(self, steps: int, workers: Workers) -> float:
        """Take `steps` steps in every run, or fewer if a probe is due. With 0, evaluate this one.

        Returns:
            The seconds that a group's segment took, on average.
        """
        if self.recipe.algorithm.automatic:
            if self.state.step == self.state.probe_step:
                self._set_step_size()
            steps = min(steps, self.state.probe_step - self.state.step)
        begin, end = self.state.step, self.state.step + steps
        # The first iterate was the last of the round before.
        evaluated = self.recipe.evaluated(begin + (begin > 0), end) if steps else np.array([begin])
        segment = self._segment(begin, end, evaluated - begin)
        results = self._segments(segment, self.state.runs, workers)
        snapshot_steps = self.recipe.snapshot_steps
        if snapshot_steps[bisect_right(snapshot_steps, begin) - 1] == begin:
            # The distances fill the time in which a thread would wait for the round's last segment.
            self.snapshot(workers)
        runs: list[RunState] = []
        state, held, worst, seconds = self.state, [], np.zeros(steps + 1), 0.0
        for result, took in results:
            worst, seconds = np.maximum(worst, result.risks), seconds + took
            worst[1:][~np.isfinite(result.step_lengths)] = np.inf
            if runs:
                held.append(result.predictions)
            else:
                full = result
            runs.append(result.state)

        start_risk = state.start_risk if begin else float(worst[0])
        ceiling = _BLOW_UP * start_risk if start_risk else np.inf
        if (failed := ~np.isfinite(worst) | (worst > ceiling)).any():
            raise Diverged(begin + int(np.argmax(failed)))

        best, self.records.step_lengths[begin:end] = state.best, full.step_lengths
        if len(evaluated):
            self._record_full_run(evaluated, full)
            if held:
                best = self._record_neighbours(evaluated, full, np.concatenate(held, axis=1))
        self.state = replace(state, runs=tuple(runs), step=end, best=best, start_risk=start_risk)
        return seconds / len(self.groups)

    def snapshot(self, workers: Workers) -> None:
        """Keep the full run's weights at the present step, and measure the distances."""
        state, distances = self.state, self.state.distances
        if state.step in state.snapshots:
            return
        if len(state.runs) > 1:
            weights = np.array([run["weights"] for run in state.runs])
            found = measure_distances(self.recipe.problem.start, weights, workers)
            if self.stepper.measures_outputs:
                found = replace(found, outputs_to_full=self._output_distance(workers))
            distances += (found,)
        full = state.runs[0]
        model = {k: full[k].copy() for k in full if k == "weights" or k.startswith(BUFFER)}
        snapshots = {**state.snapshots, state.step: model}
        self.state = replace(state, snapshots=snapshots, distances=distances)

    def finish(self, workers: Workers) -> None:
        """End at the present step, and replay the part of a round that led to the best one."""
        if (step := self.state.step) == 0 or not len(self.recipe.evaluated(step, step)):
            self.advance(0, workers)
        self.snapshot(workers)
        best = self.state.best
        if best is not None and best.replay_step < best.step:
            runs = self.state.runs[: len(best.replay_runs)]
            if best.step < step:
                segment = self._segment(best.replay_step, best.step, no_rows())
                runs = tuple(r.state for r, _ in self._segments(segment, best.replay_runs, workers))
            best = replace(best, replay_step=best.step, replay_runs=runs)
            self.state = replace(self.state, best=best)

    def time_a_segment(self, steps: int, workers: Workers) -> float:
        """Return the seconds that a segment takes while every worker is busy. No run moves."""
        busy = self.groups[: workers.count]
        segment = Segment(self.state.step, np.zeros(steps), self.recipe.evaluated(1, steps))
        runs = self.state.runs[: busy[-1].stop]
        return sum(took for _, took in self._segments(segment, runs, workers)) / len(busy)

    def result(self) -> Trajectory[Any]:
        """Return what was measured, once `finish` has been called."""
        recipe, state, records = self.recipe, self.state, self.records
        problem, best, steps = recipe.problem, state.best, state.step
        entries = np.union1d(recipe.evaluated(0, steps), [steps])
        at_best = tuple(model_at(problem.start, run) for run in best.replay_runs) if best else ()

        def by_snapshot(name: str) -> Floats | None:
            values = np.array([getattr(entry, name) for entry in state.distances])
            return None if np.isnan(values).all() else values

        history = History(
            stop_reason=self._stop_reason(),
            step_sizes=records.step_sizes[:steps],
            step_lengths=records.step_lengths[:steps],
            train_risk=records.train_risk[entries],
            test_risk=records.test_risk[entries] if problem.test else None,
            largest_slope=records.largest_slope[entries],
            checkpoints=np.array(list(state.snapshots)),
            checkpoint_models=tuple(model_at(problem.start, s) for s in state.snapshots.values()),
            best_neighbours=at_best[1:] or None,
            mean_squared_distance=by_snapshot("to_full"),
            mean_squared_spectral_distance=by_snapshot("spectral_to_full"),
            mean_squared_output_distance=by_snapshot("outputs_to_full"),
            pairwise_squared_distance=by_snapshot("between"),
            pairwise_squared_spectral_distance=by_snapshot("spectral_between"),
        )
        held_out = None
        if best is not None:
            outputs = best.predictions[np.argsort(problem.held_rows, kind="stable")]
            targets = problem.targets[np.sort(problem.held_rows)]
            held_out = held_out_of(
                recipe,
                history,
                outputs[:, 0] if outputs.shape[1] == 1 and problem.y.shape[1:] != (1,) else outputs,
                losses=problem.losses(outputs, targets),
                tokens=problem.loss.tokens(targets) if hasattr(problem.loss, "tokens") else None,
                model=at_best[0],
                first_model=model_at(problem.start, state.runs[1])
                if problem.counts_mistakes
                else None,
                best_step=best.step,
                risk=records.held_out_risk[entries],
                gap=records.gap[entries],
                fold_mistakes=records.fold_mistakes[entries] if problem.counts_mistakes else None,
            )
        return Trajectory(recipe, history, held_out, facts_of(recipe, history.step_sizes))

    def _stop_reason(self) -> StopReason:
        if (step := self.state.step) == self.recipe.steps:
            return "horizon reached" if step == self.recipe.horizon else "completed"
        return "no improvement" if step == self.last_step else "interrupted"

    def _begin(self, attempt: int) -> None:
        """Put every run at the start. Each further attempt halves the automatic step size."""
        problem = self.recipe.problem
        start = self.stepper.initial_state(problem.start.parameters.astype(problem.dtype))
        self.state = State((start,) * len(problem.splits), attempt)

    def _take_over(self, state: State, records: Records) -> None:
        """Go on from a shorter run, as though it had been this one from the start."""
        for name, record in vars(self.records).items():
            done = state.step + len(record) - self.recipe.steps
            record[:done] = getattr(records, name)[:done]
        if state.probe_step:
            latest = records.step_sizes[: state.probe_step][-1]
            self.records.step_sizes[state.step : state.probe_step] = latest
        # Its last snapshot is due only to its ending there, and is taken again if it is wanted.
        snapshots = dict(list(state.snapshots.items())[:-1])
        self.state = replace(state, snapshots=snapshots, distances=state.distances[:-1])

    def _segment(self, begin: int, end: int, evaluated: Indices) -> Segment:
        return Segment(begin, self.records.step_sizes[begin:end], evaluated, end >= self.last_step)

    def _output_distance(self, workers: Workers) -> float:
        """Return the mean over neighbours and rows of ‖f_i(x) − f(x)‖²."""
        runs, step, n = self.state.runs, self.state.step, self.recipe.problem.n
        splits = [Split(n, watched=compared_rows(n), scored=False)] * len(runs)
        results = self._segments(self._segment(step, step, np.array([0])), runs, workers, splits)
        full = next(results)[0].predictions[0]
        return float(np.mean([squared_output_distance(r.predictions[0], full) for r, _ in results]))

    def _segments(
        self,
        segment: Segment,
        runs: Sequence[RunState],
        workers: Workers,
        splits: Sequence[Split] = (),
    ) -> Iterator[tuple[SegmentResult, float]]:
        """Yield the result of each of the first few runs, with its part of its group's seconds."""
        splits = splits or self.recipe.problem.splits
        tasks = [(segment, splits[g], runs[g]) for g in self.groups if g.start < len(runs)]
        per_call = self.stepper.runs_per_call(steps := len(segment.step_sizes))
        groups = map_segments(self._work, tasks, workers, per_call, steps * self._seconds_per_step)
        return ((result, took / len(results)) for results, took in groups for result in results)

    def _round_length(self, workers: Workers) -> int:
        """The pace is one group's, without the wait for a network, which short rounds worsen."""
        problem = self.recipe.problem
        seconds = _CLUSTER_ROUND_SECONDS if workers.cluster else _ROUND_SECONDS
        in_a_segment = seconds / max(self._seconds_per_step, 1e-9)
        in_a_round = in_a_segment / math.ceil(len(self.groups) / workers.count)
        rows = len(problem.held_rows) + len(problem.splits[0].watched)
        watched = rows * problem.n_kept
        length = max(in_a_round, min(in_a_segment, _EFFICIENT_STEPS))
        return max(1, int(min(length, ROUND_PREDICTIONS / (watched + len(problem.splits)))))

    def _set_step_size(self) -> None:
        """Watch the full run, since a neighbour has fewer rows and so a flatter loss."""
        state, sizes = self.state, self.records.step_sizes
        gradient = partial(self.stepper.gradient, Split(self.recipe.problem.n))
        with np.errstate(over="ignore", invalid="ignore"):
            largest, sharpest = sharpness(gradient, state.runs[0]["weights"], state.sharpest)
        if not np.isfinite(largest):
            raise Diverged(state.step)
        largest += getattr(self.recipe.algorithm.optimizer, "weight_decay", 0.0)
        size = STEP_TIMES_SHARPNESS / 2**state.attempt / (largest or 1.0)
        probe_step = next_probe(state.step)
        sizes[state.step : probe_step] = min(size, sizes[state.step - 1]) if state.step else size
        self.state = replace(state, probe_step=probe_step, sharpest=sharpest)

    def _mean_loss(self, predictions: Floats, rows: Indices) -> Floats:
        problem = self.recipe.problem
        with np.errstate(over="ignore", invalid="ignore"):
            losses = np.ascontiguousarray(problem.losses(predictions, self._rows.targets[rows]))
            weights = None if problem.weights is None else self._rows.weights[rows]
            return np.asarray(np.average(losses, axis=1, weights=weights))

    def _record_full_run(self, steps: Indices, full: SegmentResult) -> None:
        records, offsets = self.records, steps - self.state.step
        records.train_risk[steps] = full.risks[offsets]
        records.largest_slope[steps] = full.largest_slopes[offsets]
        if len(tested := self.recipe.problem.test_rows):
            records.test_risk[steps] = self._mean_loss(full.predictions[:, : len(tested)], tested)

    def _record_neighbours(self, steps: Indices, full: SegmentResult, predictions: Floats) -> Best:
        """Record the held-out risk and the gap, and return the best step so far."""
        problem, records, state = self.recipe.problem, self.records, self.state
        risks = self._mean_loss(predictions, problem.held_rows)
        if not np.isfinite(risks).all():
            raise Diverged(int(steps[np.argmin(np.isfinite(risks))]))
        trained = records.train_risk[steps]
        if len(problem.compared_rows):
            compared = full.predictions[:, len(problem.test_rows) :]
            trained = self._mean_loss(compared, problem.compared_rows)
        records.held_out_risk[steps], records.gap[steps] = risks, risks - trained
        if problem.counts_mistakes and (target := problem.target) is not None:
            wrong = target.chosen(predictions) != target.class_numbers[problem.held_rows]
            starts = np.cumsum([0, *(len(split.watched) for split in problem.splits[1:-1])])
            records.fold_mistakes[steps] = np.add.reduceat(wrong, starts, axis=1, dtype=np.intp)
        lowest = int(np.argmin(risks))
        if state.best is not None and risks[lowest] >= records.held_out_risk[state.best.step]:
            return state.best
        origin = state.runs if self.recipe.keep_neighbours else state.runs[:1]
        return Best(int(steps[lowest]), predictions[lowest].copy(), state.step, origin)


def model_at(start: Model, state: RunState) -> Model:
    """Return the model with a run's weights and buffers."""
    model = start.with_parameters(state["weights"])
    buffers = {key.removeprefix(BUFFER): state[key] for key in state if key.startswith(BUFFER)}
    return model.with_buffers(buffers) if buffers else model  # type: ignore[attr-defined]
