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

# A shorter segment gains less from being cut than a second task costs, here and on a cluster.
_LEAST_STEPS_TO_CUT, _LEAST_SECONDS_TO_CUT = 8, 0.1
# The last calls of a round are up to this many times shorter than the first.
_SHRINKING = 16


def timed_segment(stepper: Stepper, task: Task) -> Timed:
    """Return a group's results, and the seconds that they took where they ran."""
    began = time.perf_counter()
    return stepper.advance(*task), time.perf_counter() - began


def map_segments(
    work: Callable[[Task], Timed],
    tasks: Sequence[Task],
    workers: Workers,
    per_call: int = 1,
    seconds: float = 0.0,
) -> Iterator[Timed]:
    """Do as `workers.map`, but join short tasks, and halve those left over.

    The first halves go to the front of the queue, and the second halves to its end. So 11 runs
    on 2 threads take the time of 5½, and on 8 threads that of 1½.

    Args:
        per_call: The most tasks to join into one, which then gives one result.
        seconds: About how long a task takes, by which a cluster joins them.
    """
    segment, threads = tasks[0][0], workers.count
    rest, per_call = len(tasks) % threads, per_call if workers.on_threads else 1
    pays = seconds >= _LEAST_SECONDS_TO_CUT if workers.cluster else workers.on_threads
    pays &= len(segment.step_sizes) >= _LEAST_STEPS_TO_CUT and len(tasks) > threads >= 2 * rest
    whole = len(tasks) - (rest if pays else 0)
    # Calls shrink towards the end, so that a slower thread keeps the others waiting but briefly.
    edges = [0]
    while left := whole - edges[-1]:
        share = math.ceil(left / (2 * threads - 1))
        edges.append(edges[-1] + min(left, per_call, max(share, per_call // _SHRINKING)))
    joined = [
        (segment, [s for t in tasks[a:b] for s in t[1]], [s for t in tasks[a:b] for s in t[2]])
        for a, b in pairwise(edges)
    ]

    def begin(halves: list[Task]) -> Iterator[Timed]:
        if workers.cluster and halves:
            return workers.map(work, halves)
        # `map` would keep a single task for this thread.
        return map(Future.result, [workers.submit(work, half) for half in halves])

    cut = tasks[whole:]
    begun = begin([(segment.halves()[0], *task[1:]) for task in cut])
    results, heads = workers.map(work, joined, seconds), list(begun)
    states = ([first.state for first in firsts] for firsts, _ in heads)
    tails = begin([(segment.halves()[1], t[1], s) for t, s in zip(cut, states, strict=True)])
    return chain(results, map(_rejoined, heads, tails))


def _rejoined(head: Timed, tail: Timed) -> Timed:
    return list(map(SegmentResult.followed_by, head[0], tail[0])), head[1] + tail[1]
