"""Hold the certificate and the estimate against exact leave-one-out, in accuracy and in time."""

import argparse
import resource
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
import pandas as pd
from sklearn.datasets import load_diabetes

import stablegd as sg
from stablegd.stability.estimate import LeaveOneOutEstimate

Result = TypeVar("Result")
WIDTH, STEPS, CERTIFIED_STEPS, TIMED_RUNS = 1024, 2000, 180, 24


def trainer(folder: Path, name: str, rows: int | None = None) -> Callable[..., sg.Run]:
    """Standardise a table, and return `train` at the step 1/λmax(XᵀX/n), in float32."""
    frame = load_diabetes(as_frame=True).frame if name == "diabetes" else None
    table = (pd.read_csv(folder / f"{name}.csv") if frame is None else frame).to_numpy(float)
    if rows is not None:
        table = np.random.default_rng(0).permutation(table)[:rows]
    table = (table - table.mean(axis=0)) / table.std(axis=0)
    X = np.column_stack([table[:, :-1] / np.sqrt(table.shape[1] - 1), np.full(len(table), 0.5)])
    net = sg.TwoLayerNet.random(X.shape[1], WIDTH)
    step_size = 1 / np.linalg.eigvalsh(X.T @ X / len(X))[-1]
    return partial(sg.train, net, X, table[:, -1], "squared", step_size, checkpoints=[], dtype="f4")


def timed(work: Callable[..., Result], *arguments: object) -> tuple[Result, float]:
    began = time.perf_counter()
    return work(*arguments), time.perf_counter() - began


def estimated(train: Callable[..., sg.Run], steps: int = STEPS) -> LeaveOneOutEstimate:
    return sg.estimate_leave_one_out(train(steps))


def certificate(folder: Path) -> None:
    print("| Table | Rows | Over exact at step 30 | At 100 | Passes 2 at | Share of exact's time |")
    print("|---|---|---|---|---|---|")
    for name in ("diabetes", "concrete", "wine_red"):
        run, exact_seconds = timed(trainer(folder, name), CERTIFIED_STEPS, sg.LeaveOneOut())
        found, seconds = timed(sg.certify, run)
        ratios = found.risk / run.held_out_risk
        passes = np.argmax(ratios > 2) or f"after {run.steps}"
        print(
            f"| {name} | {len(run.X):,} | {ratios[30]:.2f} | {ratios[100]:.2f} | {passes} | "
            f"{seconds / exact_seconds:.1%} |",
            flush=True,
        )


def estimate(folder: Path) -> None:
    print("| Table | Largest error | Cost of its step | Trusted through | Seconds | Speed-up |")
    print("|---|---|---|---|---|---|")
    for name in ("concrete", "airfoil", "diabetes"):
        train = trainer(folder, name, rows=400)
        found, seconds = timed(estimated, train)
        run, exact_seconds = timed(train, STEPS, sg.LeaveOneOut())
        exact = run.held_out_risk
        print(
            f"| {name} | {np.abs(found.risk / exact - 1).max():.1%} | "
            f"{exact[found.best_step] / exact.min() - 1:.2%} | {found.trusted_through:,} | "
            f"{seconds:.1f} | {exact_seconds / seconds:.0f} |",
            flush=True,
        )


def large(folder: Path) -> None:
    train = trainer(folder, "airfoil")
    found, seconds = timed(estimated, train)
    run, some_seconds = timed(train, STEPS, sg.LeaveOneOut(np.arange(TIMED_RUNS - 1)))
    speed_up = some_seconds * (len(run.X) + 1) / TIMED_RUNS / seconds
    print(f"airfoil: {seconds:.1f} s, {speed_up:.0f} times as fast as exact leave-one-out")
    print(f"(timed on {TIMED_RUNS} of its runs and scaled up). {found}", flush=True)
    found, seconds = timed(estimated, trainer(folder, "power_plant"))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e6 if sys.platform == "darwin" else 1e6 / 1024
    )
    print(f"power_plant: {seconds:.0f} s, peak {peak:.0f} MB. {found}")


def main() -> None:
    parts = {part.__name__: part for part in (certificate, estimate, large)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the tables as CSV files")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    options = parser.parse_args()
    warnings.filterwarnings("ignore", ".*repeat an earlier one")
    # Compile first, so that no contender pays for it.
    warm = trainer(options.folder, "diabetes", rows=20)
    estimated(warm, 2), sg.certify(warm(2))
    for name in options.parts:
        parts[name](options.folder)


if __name__ == "__main__":
    main()
