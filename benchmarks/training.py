"""Time many training runs in stablegd, JAX and PyTorch on the same cores, and compare answers."""

import argparse
import multiprocessing
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache

import numpy as np
from contenders import CONTENDERS, CORES, Answer, Job

AGREEMENT = 1e-4


@cache
def _solver(name: str, job: Job) -> Callable[[], Answer]:
    return CONTENDERS[name](job)


def timed_call(name: str, job: Job) -> tuple[float, Answer]:
    """Time one call. A process's first one also compiles."""
    solve, began = _solver(name, job), time.perf_counter()
    answer = solve()
    return time.perf_counter() - began, answer


def compare(job: Job, names: list[str], repeats: int) -> bool:
    """Print a table for one job, and return whether all the answers agree."""
    with ExitStack() as stack:
        # A process each, so that no library's settings reach another. They take turns, so that all
        # meet the same noise.
        spawn = multiprocessing.get_context("spawn")
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in names}
        first, *rounds = (
            {name: pool.submit(timed_call, name, job).result() for name, pool in pools.items()}
            for _ in range(1 + repeats)
        )
    seconds = {name: np.median([found[name][0] for found in rounds]) for name in names}
    print(f"\n{job}, {CORES} cores\n")
    print("| Contender | Seconds | Time over ours | Largest difference |\n|---|---|---|---|")
    ours, agree = seconds["stablegd"], True
    for name in names:
        pairs = zip(first[name][1], first["stablegd"][1], strict=True)
        difference = np.max([np.abs(a - b).max() for a, b in pairs])
        agree &= bool(difference <= AGREEMENT)
        print(f"| {name} | {seconds[name]:.2f} | {seconds[name] / ours:.1f} | {difference:.0e} |")
    fastest = min(seconds[name] for name in names if name != "stablegd")
    print(f"\nstablegd is {fastest / ours:.2f} times as fast as the fastest peer.")
    return agree


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--inputs", type=int, nargs="+", default=[9, 100])
    parser.add_argument("--steps", type=int, default=Job.steps)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peers", default="", help="only those with this in their name")
    options = parser.parse_args()
    jobs = [Job(inputs=inputs, steps=options.steps) for inputs in options.inputs]
    names = [name for name in CONTENDERS if name == "stablegd" or options.peers in name]
    agreements = [compare(job, names, options.repeats) for job in jobs]
    if not all(agreements):
        sys.exit(f"The answers differ by more than {AGREEMENT}.")


if __name__ == "__main__":
    main()
