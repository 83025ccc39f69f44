"""Time many training runs in stablegd, JAX and PyTorch on the same cores, and compare answers."""

import argparse
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from contenders import CONTENDERS, CORES, Answer, Job

AGREEMENT = 1e-4


def best_time(name: str, job: Job, repeats: int) -> tuple[float, Answer]:
    """Return the fastest of the timed calls. An untimed one first does any compiling."""
    solve = CONTENDERS[name](job)
    answer, times = solve(), []
    for _ in range(repeats):
        began = time.perf_counter()
        solve()
        times.append(time.perf_counter() - began)
    return min(times), answer


def compare(job: Job, repeats: int) -> bool:
    """Print a table for one job, and return whether all the answers agree."""
    print(f"\n{job}, {CORES} cores\n")
    print("| Contender | Seconds | Time over ours | Largest difference |\n|---|---|---|---|")
    results, agree = {}, True
    for name in CONTENDERS:
        # A process each, so that no library's idle threads take cores from another.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            seconds, answer = results[name] = process.submit(best_time, name, job, repeats).result()
        our_seconds, our_answer = results["stablegd"]
        difference = np.max([np.abs(a - b).max() for a, b in zip(answer, our_answer, strict=True)])
        agree &= bool(difference <= AGREEMENT)
        print(f"| {name} | {seconds:.2f} | {seconds / our_seconds:.1f} | {difference:.0e} |")
    fastest = min(seconds for name, (seconds, _) in results.items() if name != "stablegd")
    print(f"\nstablegd is {fastest / our_seconds:.2f} times as fast as the fastest peer.")
    return agree


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--inputs", type=int, nargs="+", default=[9, 100])
    parser.add_argument("--steps", type=int, default=Job.steps)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    jobs = [Job(inputs=inputs, steps=options.steps) for inputs in options.inputs]
    agreements = [compare(job, options.repeats) for job in jobs]
    if not all(agreements):
        sys.exit(f"The answers differ by more than {AGREEMENT}.")


if __name__ == "__main__":
    main()
