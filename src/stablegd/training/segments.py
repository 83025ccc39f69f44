"""Share a round's segments among the workers, so that they finish together."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from itertools import chain

from stablegd.backends.stepper import Segment, SegmentResult, Split, Stepper
from stablegd.optim.optimizers import RunState
from stablegd.training.workers import Workers

Task = tuple[Segment, Sequence[Split], Sequence[RunState]]
Timed = tuple[list[SegmentResult], float]

# A shorter segment gains less from being cut than a second task costs.
_LEAST_STEPS_TO_CUT = 8


def timed_segment(stepper: Stepper, task: Task) -> Timed:
    """Return a group's results, and the seconds that they took where they ran."""
    began = time.perf_counter()
    return stepper.advance(*task), time.perf_counter() - began


def map_segments(
    work: Callable[[Task], Timed], tasks: Sequence[Task], workers: Workers
) -> Iterator[Timed]:
    """Do as `workers.map`, but halve the segments that do not divide evenly among the threads.

    Their first halves go to the front of the queue, and their second halves to its end. So 11 runs
    on 2 threads take the time of 5½, and on 8 threads that of 1½.
    """
    long = len(tasks[0][0].step_sizes) >= _LEAST_STEPS_TO_CUT
    whole = len(tasks) - (workers.left_over(len(tasks)) if long else 0)

    def finish(begun: tuple[Task, Future[Timed]]) -> Timed:
        (segment, splits, _), head = begun
        firsts, before = head.result()
        lasts, after = work((segment.halves()[1], splits, [first.state for first in firsts]))
        return list(map(SegmentResult.followed_by, firsts, lasts)), before + after

    heads = [(t, workers.submit(work, (t[0].halves()[0], *t[1:]))) for t in tasks[whole:]]
    results = workers.map(work, tasks[:whole])
    return chain(results, map(Future.result, [workers.submit(finish, head) for head in heads]))
