"""Take a finished run's steps again, for whatever needs iterates that the run did not keep."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from stablegd.backends.selection import choose_stepper
from stablegd.backends.stepper import Segment, Split, no_rows
from stablegd.base.arrays import Floats, Indices
from stablegd.base.errors import InputError
from stablegd.base.workers import Workers
from stablegd.training.segments import map_segments, timed_segment
from stablegd.training.trajectory import Trajectory, require_run

# Compiled steps cannot be interrupted, so a segment is kept short.
_SEGMENT_STEPS = 256
# Rounding on another machine may part a repeat from its run by this share of the way it has come.
_DRIFT = 0.05


class Replay:
    """Some runs with a finished run's start, batches, noise and step sizes.

    If the first of them has all the rows, it is checked against the run at each checkpoint.

    Attributes:
        problem: The run's, with any changes.
        stepper: What takes the steps.
        step: The steps taken so far.
        states: Each run's state there.
        risks: The first run's training risk at each iterate of the last `advance_to`.
    """

    def __init__(
        self,
        run: Trajectory[Any],
        splits: Sequence[Split] = (),
        *,
        seed: int | None = None,
        weights: Floats | None = None,
        **changes: Any,
    ) -> None:
        """Begin at step 0.

        Args:
            splits: Each run's rows. The default is the full run, which watches them all.
            seed: In place of the algorithm's.
            weights: In place of the start's.
            **changes: To the `Problem`, such as other `test` rows or another `dtype`.
        """
        require_run(run, to_train=True)
        changes.setdefault("test", None)
        self.problem = problem = replace(run.recipe.problem, **changes)
        algorithm = run.algorithm if seed is None else replace(run.algorithm, seed=seed)
        self.stepper = choose_stepper(run.start, problem.rows(), algorithm, run.steps)
        self._run, self._step_sizes = run, run.step_sizes
        self._as_run = seed is None and weights is None and problem.dtype == run.dtype
        if (sizes := self.stepper.step_sizes) is not None:
            _require_same(np.allclose(sizes, run.step_sizes, 1e-6, 0), "has other learning rates")
        self._start = (run.start.parameters if weights is None else weights).astype(problem.dtype)
        self.restart(splits or [Split(problem.n, watch_trained=True)])

    def restart(self, splits: Sequence[Split]) -> None:
        """Go back to step 0, with other runs."""
        self._splits, self.step = splits, 0
        self.states = [self.stepper.initial_state(self._start)] * len(splits)

    @property
    def parameters(self) -> Floats:
        """The first run's weights at the present step."""
        return self.states[0]["weights"]

    def advance_to(self, step: int) -> Floats:
        """Take a single run on to `step`, and return its predictions (steps, rows, k) on the way.

        Both the present step and the last are included.
        """
        segment = Segment(self.step, self._step_sizes[self.step : step])
        (result,) = self.stepper.advance(segment, self._splits, self.states)
        self.step, self.states, self.risks = step, [result.state], result.risks
        self._check()
        return result.predictions

    def visit(self, steps: Sequence[int], n_jobs: int | None = 1) -> Iterator[Floats]:
        """Take all runs to each of some steps, and yield their predictions (runs, rows, k)."""
        groups, wanted = self.stepper.groups(len(self._splits)), set(steps)
        pauses = *range(0, max(steps), _SEGMENT_STEPS), *self._run.checkpoints.tolist()
        work = partial(timed_segment, self.stepper)
        with Workers(n_jobs, at_most=len(groups)) as workers:
            for end in sorted(wanted | {end for end in pauses if 0 < end < max(steps)}):
                evaluated = np.array([end - self.step]) if end in wanted else no_rows()
                segment = Segment(self.step, self._step_sizes[self.step : end], evaluated)
                tasks = [(segment, self._splits[group], self.states[group]) for group in groups]
                results = [r for part, _ in map_segments(work, tasks, workers) for r in part]
                self.step, self.states = end, [result.state for result in results]
                self._check()
                if end in wanted:
                    yield np.concatenate([result.predictions for result in results])

    def _check(self) -> None:
        """At a checkpoint, the full run must be where it was."""
        run, at = self._run, np.flatnonzero(self._run.checkpoints == self.step)
        if self._as_run and len(at) and not len(self._splits[0].left_out):
            then = run.checkpoint_models[at[0]].parameters
            moved, rounding = then - self._start, 100 * np.finfo(run.dtype).eps * then
            slack = _DRIFT * np.linalg.norm(moved) + np.linalg.norm(rounding)
            same = np.linalg.norm(self.parameters - then) <= slack
            _require_same(same, f"has other weights at step {self.step:,}")


def _require_same(same: object, difference: str) -> None:
    if not same:
        raise InputError(
            f"This takes the run's steps again, and the repeat {difference}. So the module, the "
            "optimiser or the data have changed since, or training is not deterministic. Train "
            "again, and change nothing that the Algorithm's functions refer to."
        )


def require_repeat(run: Trajectory[Any]) -> None:
    """Take a run's steps again as far as its first checkpoint, to see that they can be."""
    list(Replay(run, [Split(len(run.y), scored=False)]).visit(run.checkpoints[:2].tolist()))


def watching(run: Trajectory[Any], inputs: Floats, targets: Floats | None = None) -> Replay:
    """Return a replay with test rows, as the model has read them. Without targets, any will do."""
    if targets is None:
        targets = run.recipe.problem.targets[:1].repeat(len(inputs), axis=0)
    return Replay(run, test=(inputs, targets))


def outputs_without(
    replay: Replay, absent: Sequence[Indices], steps: Sequence[int], n_jobs: int | None
) -> Iterator[Floats]:
    """Yield the test rows' outputs at each step: the full run's, then those without some rows."""
    n, watched = replay.problem.n, replay.problem.test_rows
    replay.restart([Split(n, rows, watched=watched, scored=False) for rows in (no_rows(), *absent)])
    return replay.visit(steps, n_jobs)
