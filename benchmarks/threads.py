"""Set the cost of a step in the job of many runs beside its cost in one run alone."""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from contenders import CORES, Job, ours

import stablegd as sg


def microseconds(job: Job) -> list[float]:
    """Time a step on each core: alone, in unrelated runs side by side, and in the job."""
    (net, X, y), solve = job.data(), ours(job)
    steps = (job.left_out + 1) * job.steps // CORES

    def alone(_: object = None) -> None:
        sg.train(net, X, y, "squared", job.step_size, steps, checkpoints=[], dtype="float32")

    def side_by_side() -> None:
        with ThreadPoolExecutor(CORES) as pool:
            list(pool.map(alone, range(CORES)))

    times = []
    for work in (alone, side_by_side, solve):
        began = time.perf_counter()
        work()
        times.append((time.perf_counter() - began) / steps * 1e6)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=15)
    repeats = parser.parse_args().repeats
    print("| Inputs | Alone, µs | Side by side, µs | In the job, µs | Job over alone |")
    print("|---" * 5 + "|")
    for inputs in (9, 100):
        # The first call compiles. The three are timed in turn, so that they meet the same noise.
        times = np.array([microseconds(Job(inputs=inputs)) for _ in range(repeats + 1)])[1:]
        alone, beside, job = np.median(times, axis=0)
        ratio = np.median(times[:, 2] / times[:, 0])
        print(f"| {inputs} | {alone:.0f} | {beside:.0f} | {job:.0f} | {ratio:.2f} |")


if __name__ == "__main__":
    main()
