"""Measure what a round costs on a local Dask cluster and on threads, and when a cluster pays."""

import argparse
import logging
import math
import statistics
import time

import distributed
import joblib
import numpy as np

import stablegd as sg
from stablegd.base.workers import Workers
from stablegd.models.losses import Squared
from stablegd.training.engine import Engine
from stablegd.training.problem import build_problem
from stablegd.training.recipe import Recipe

INPUTS = 9
# Runs, and the width of each
SHAPES = ((11, 256), (11, 4096), (201, 256), (201, 4096))
CLUSTER_CORES = (8, 32)


def table(rows: int) -> tuple[np.ndarray, np.ndarray]:
    generator = np.random.default_rng(0)
    X = generator.standard_normal((rows, INPUTS)) / math.sqrt(INPUTS)
    return X, np.sin(2 * X.sum(axis=1)) + 0.3 * generator.standard_normal(rows)


def round_cost(runs: int, width: int, cores: int, repeats: int) -> tuple[float, float]:
    """Return the seconds that a call of train, and each round, spend on anything but steps."""
    net, neighbours = sg.TwoLayerNet.random(INPUTS, width), sg.LeaveOneOut(range(runs - 1))
    problem = build_problem(net, *table(256), Squared(), neighbours, dtype="float32")
    calls, rounds = [], []
    for _ in range(3):
        engine, waits, busy = Engine(Recipe(problem, sg.Algorithm(step_size=0.1), repeats)), [], 0.0
        opened = time.perf_counter()
        with Workers(cores, at_most=runs) as workers:
            for _ in range(repeats):
                began = time.perf_counter()
                stepping = engine.advance(1, workers) * runs / cores
                waits.append(time.perf_counter() - began - stepping)
                busy += stepping
        # The first round also sends the data, which counts towards the call.
        rounds.append(statistics.median(waits[1:]))
        calls.append(time.perf_counter() - opened - busy - sum(waits[1:]) - rounds[-1])
    return max(0.0, statistics.median(calls)), statistics.median(rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cores", type=int, default=2, help="threads, and worker processes")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--repeats", type=int, default=9)
    options = parser.parse_args()
    cores, repeats = options.cores, max(2, options.repeats)
    # A short job's rounds end at steps 1, 2, 4, … and the last, and one more replays the best step.
    least_rounds = (options.steps - 1).bit_length() + 2
    sizes = [size for size in CLUSTER_CORES if size > cores] or [4 * cores]

    def measure() -> list[tuple[float, float]]:
        round_cost(*SHAPES[0], cores, 2)  # compiles
        return [round_cost(*shape, cores, repeats) for shape in SHAPES]

    thread_costs = measure()
    place = {"host": "127.0.0.1", "scheduler_port": 0, "dashboard_address": "127.0.0.1:0"}
    quiet = {"scheduler_kwargs": {"dashboard": False}, "silence_logs": logging.ERROR}
    with (
        distributed.LocalCluster(n_workers=cores, threads_per_worker=1, **place, **quiet) as local,
        distributed.Client(local),
        joblib.parallel_config(backend="dask"),
    ):
        dask_costs = measure()

    print(f"Measured on {cores} threads, and on {cores} Dask worker processes over loopback.\n")
    heads = ["Runs", "Parameters", "Round on threads, ms", "Round on Dask, ms", "Call on Dask, ms"]
    heads += [f"{size} cores pay above, s" for size in sizes]
    print(f"| {' | '.join(heads)} |\n{'|---' * len(heads)}|")
    for (runs, width), (_, here), (call, there) in zip(
        SHAPES, thread_costs, dask_costs, strict=True
    ):
        cells = [f"{runs}", f"{width * INPUTS:,}", *(f"{1e3 * t:.1f}" for t in (here, there, call))]
        for size in sizes:
            saved = 1 - math.ceil(runs / size) / math.ceil(runs / cores)
            extra = call + least_rounds * (there - here)
            cells.append(f"{extra / saved:.1f}" if saved else "never")
        print(f"| {' | '.join(cells)} |")
    print(
        "\nThe last columns are estimated: the time T on these threads above which a cluster with "
        "such cores is faster.\n"
        "T = (call + R·(Dask round − thread round)) / (1 − ⌈runs/K⌉/⌈runs/L⌉),"
        f" for K cores there, L = {cores} here, and R = {least_rounds} rounds for "
        f"{options.steps:,} steps."
    )


if __name__ == "__main__":
    main()
