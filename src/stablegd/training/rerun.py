"""Train a finished run's neighbours, or new ones, again, to see what they predict at other rows."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from stablegd.backends.selection import choose_stepper
from stablegd.backends.stepper import Segment, Split, no_rows
from stablegd.base.arrays import Floats, Indices
from stablegd.base.errors import InputError
from stablegd.training.problem import build_problem
from stablegd.training.run import Run, require_run
from stablegd.training.segments import map_segments, timed_segment
from stablegd.training.workers import Workers

# Compiled steps cannot be interrupted, so a segment is kept short.
_SEGMENT_STEPS = 256


class Rerun:
    """A run's own start, rows, batches, noise and step sizes, with test rows to watch.

    Attributes:
        problem: The training rows, then the test rows.
        stepper: What takes the steps.
    """

    def __init__(self, run: Run[Any], inputs: Floats, targets: Floats | None) -> None:
        """The test rows are as the model has read them. Without targets, any will do."""
        require_repeatable(run)
        assert run.algorithm is not None
        test = inputs, run.y[:1].repeat(len(inputs), axis=0) if targets is None else targets
        self.problem = build_problem(
            run.start, run.X, run.y, run.loss, None, test, run.dtype, run.sample_weight
        )
        self.stepper = choose_stepper(run.start, self.problem.rows(), run.algorithm, run.steps)
        self._step_sizes = run.step_sizes

    def outputs(
        self, absent: Sequence[Indices], steps: Sequence[int], n_jobs: int | None
    ) -> Iterator[Floats]:
        """Yield the test rows' outputs (runs, rows, k) at each of these steps, which must rise.

        The first run has every training row, and each of the others lacks some.
        """
        problem, wanted = self.problem, set(steps)
        splits = [
            Split(problem.n, rows, watched=problem.test_rows, scored=False)
            for rows in (no_rows(), *absent)
        ]
        groups, work = self.stepper.groups(len(splits)), partial(timed_segment, self.stepper)
        start = self.stepper.initial_state(problem.start.parameters.astype(problem.dtype))
        states, ends = (
            [start] * len(splits),
            wanted | {*range(_SEGMENT_STEPS, max(steps), _SEGMENT_STEPS)},
        )
        with Workers(n_jobs, at_most=len(groups)) as workers:
            for first, last in pairwise([0, *sorted(ends)]):
                evaluated = np.array([last - first]) if last in wanted else no_rows()
                segment = Segment(first, self._step_sizes[first:last], evaluated)
                tasks = [(segment, splits[group], states[group]) for group in groups]
                results = [r for part, _ in map_segments(work, tasks, workers) for r in part]
                states = [result.state for result in results]
                if last in wanted:
                    yield np.concatenate([result.predictions for result in results])


def require_repeatable(run: Run[Any]) -> None:
    """Refuse a run whose steps cannot be taken again."""
    if not isinstance(run, Run):
        require_run(run)
    # What such a run was loaded without goes unsaid: most could not be repeated even with it.
    if run.algorithm is None or (run._loaded is not None and not run._loaded.repeatable):
        raise InputError(
            "This takes the run's steps again, and a run from a file lacks the code for them. Call "
            "train again with the same arguments."
        )
