"""Share a round's segments among the workers, so that they finish together."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from itertools import chain, pairwise

from stablegd.backends.stepper import Segment, SegmentResult, Split, Stepper
from stablegd.base.workers import Workers
from stablegd.optim.optimizers import RunState

Task = tuple[Segment, Sequence[Split], Sequence[RunState]]
Timed = tuple[list[SegmentResult], float]

# A shorter segment gains less from being cut than a second task costs.
_LEAST_STEPS_TO_CUT = 8
# The last calls of a round are up to this many times shorter than the first.
_SHRINKING = 16


def timed_segment(stepper: Stepper, task: Task) -> Timed:
    """Return a group's results, and the seconds that they took where they ran."""
    began = time.perf_counter()
    return stepper.advance(*task), time.perf_counter() - began


def map_segments(
    work: Callable[[Task], Timed], tasks: Sequence[Task], workers: Workers, per_call: int = 1
) -> Iterator[Timed]:
    """Do as `workers.map`, but on threads join short tasks, and halve those left over.

    The first halves go to the front of the queue, and the second halves to its end. So 11 runs
    on 2 threads take the time of 5½, and on 8 threads that of 1½.

    Args:
        per_call: The most tasks to join into one, which then gives one result.
    """
    if not workers.on_threads:
        return workers.map(work, tasks)
    segment, threads = tasks[0][0], workers.threads
    rest = len(tasks) % threads
    if len(segment.step_sizes) < _LEAST_STEPS_TO_CUT or not len(tasks) > threads >= 2 * rest:
        rest = 0
    whole = len(tasks) - rest
    # Calls shrink towards the end, so that a slower thread keeps the others waiting but briefly.
    edges = [0]
    while left := whole - edges[-1]:
        share = math.ceil(left / (2 * threads - 1))
        edges.append(edges[-1] + min(left, per_call, max(share, per_call // _SHRINKING)))
    joined = [
        (segment, [s for t in tasks[a:b] for s in t[1]], [s for t in tasks[a:b] for s in t[2]])
        for a, b in pairwise(edges)
    ]

    def finish(begun: tuple[Task, Future[Timed]]) -> Timed:
        (_, splits, _), head = begun
        firsts, before = head.result()
        lasts, after = work((segment.halves()[1], splits, [first.state for first in firsts]))
        return list(map(SegmentResult.followed_by, firsts, lasts)), before + after

    heads = [(t, workers.submit(work, (segment.halves()[0], *t[1:]))) for t in tasks[whole:]]
    results = workers.map(work, joined)
    return chain(results, map(Future.result, [workers.submit(finish, head) for head in heads]))
