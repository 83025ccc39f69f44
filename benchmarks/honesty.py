"""Set the estimators' claims, under default settings, beside their error on fresh rows."""

import argparse
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import designs
import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from sklearn.base import is_classifier
from threadpoolctl import threadpool_limits

import stablegd as sg

RANGE_TABLES = ("ames", "churn", "diamonds", "oj", "power_plant", "wine_red")
CLASSIFICATION = ("churn", "oj")
Design = Callable[[np.random.Generator], designs.Draw]


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print("|---" * len(cells) + "|")


def fitted(X: Any, y: Any, seed: int, classes: bool | None = None, **options: Any) -> Any:
    classes = np.asarray(y).dtype.kind not in "fi" if classes is None else classes
    kind = sg.StableClassifier if classes else sg.StableRegressor
    return kind(n_jobs=1, random_state=seed).fit(X, y, **options)


def on_fresh_rows(model: Any, X: Any, y: Any) -> tuple[float, np.ndarray]:
    """Return the true error, and whether each row is in its 90% interval or set."""
    y = np.asarray(y)
    if is_classifier(model):
        covered = (model.predict_set(X) & (y[:, None] == model.classes_)).any(axis=1)
        return float(np.mean(model.predict(X) != y)), covered
    lower, upper = model.predict_interval(X).T
    return float(np.sqrt(np.mean((model.predict(X) - y) ** 2))), (lower <= y) & (y <= upper)


def over_draws(measure: Callable[[int], Any], draws: int) -> np.ndarray:
    def quietly(seed: int) -> Any:
        with warnings.catch_warnings(action="ignore"):
            return measure(seed)

    return np.array(Parallel(-1)(map(delayed(quietly), range(draws))))


def new_groups(path: Path, columns: slice, count: int, rng: np.random.Generator) -> designs.Draw:
    """Hold back some of a real table's groups, which those columns give."""
    frame = pd.read_csv(path)
    groups = frame.groupby(list(frame.columns[columns])).ngroup()
    fresh = groups.isin(rng.permutation(groups.max() + 1)[:count])
    X, y = frame.iloc[:, :-1], frame.iloc[:, -1].to_numpy(float)
    if path.stem == "chick_weight":
        X = X.astype({"Chick": str})
    return X[~fresh], y[~fresh], X[fresh], y[fresh]


def belonging(folder: Path, draws: int) -> None:
    real = {"concrete": (slice(7), 80), "chick_weight": (slice(1), 15)}
    every: dict[str, Design] = designs.DESIGNS | {
        name: partial(new_groups, folder / f"{name}.csv", *how) for name, how in real.items()
    }

    def measure(design: Design, seed: int) -> tuple[float, ...]:
        X, y, *fresh = design(np.random.default_rng(seed))
        model = fitted(X, y, seed)
        error, covered = on_fresh_rows(model, *fresh)
        return model.held_out_.score.error, error, covered.mean()

    print_header("Design", "Claimed", "True", "Claimed over true", "Covered at 90%")
    for name, design in every.items():
        claimed, true, covered = over_draws(partial(measure, design), draws).mean(axis=0)
        print_row(name, f"{claimed:.3g}", f"{true:.3g}", f"{claimed / true:.2f}", f"{covered:.1%}")


def finding(folder: Path, draws: int) -> None:
    print_header("Table", "What was found")
    for name in ("yacht", "airfoil", "concrete"):
        frame = pd.read_csv(folder / f"{name}.csv")
        print_row(name, fitted(frame.iloc[:, :-1], frame.iloc[:, -1], 0).notices_[0])

    def measure(seed: int) -> tuple[float, ...]:
        X, y = designs.independent(np.random.default_rng(seed))
        seconds = []
        with threadpool_limits(1):
            for options in ({"groups": False, "times": False}, {}):
                began = time.process_time()
                folds = fitted(X, y, seed, **options).held_out_.folds
                seconds.append(time.process_time() - began)
        return folds.grouped or bool(folds.unused), *seconds

    acted, without, looking = over_draws(measure, 10 * draws).T
    ratio = looking[acted == 0].sum() / without[acted == 0].sum()
    print(f"\nOn {len(acted)} tables of independent rows it acted in {acted.mean():.1%}.")
    print(f"Where it did not, the fit took {ratio:.2f} times the CPU of one that did not look.")


def range_draw(path: Path, rows: int, seed: int) -> tuple[sg.HeldOut, float]:
    """Fit on some of a table's distinct rows, and take the error on the others as the truth."""
    frame = pd.read_csv(path).drop_duplicates().sample(frac=1, random_state=seed)
    while frame.iloc[:rows, -1].nunique() < 2:
        frame = frame.sample(frac=1, random_state=seed)
    X, y = frame.iloc[:, :-1], frame.iloc[:, -1]
    model = fitted(X[:rows], y[:rows], seed, path.stem in CLASSIFICATION)
    return model.held_out_, on_fresh_rows(model, X[rows:][:2000], y[rows:][:2000])[0]


def ranges(folder: Path, draws: int, tables: list[str]) -> None:
    def measure(name: str, rows: int, seed: int) -> tuple[float, ...]:
        held, truth = range_draw(folder / f"{name}.csv", rows, seed)
        (low, high), plain = held.score.range, 1.96 * held.score.error_se
        return low <= truth <= high, abs(truth - held.score.error) <= plain, high - low, 2 * plain

    print_header("Rows", *tables, "Mean", "± 1.96 standard errors", "Width over theirs")
    for rows in (30, 100, 500):
        found = np.array([over_draws(partial(measure, t, rows), 4 * draws).mean(0) for t in tables])
        shares = (f"{share:.0%}" for share in (*found[:, 0], *found[:, :2].mean(axis=0)))
        print_row(rows, *shares, f"{np.mean(found[:, 2] / found[:, 3]):.2f}")


def rare_classes(draws: int) -> None:
    def measure(shares: tuple[float, ...], seed: int) -> list[float]:
        rng = np.random.default_rng(seed)
        y = rng.choice(len(shares), 11_000, p=shares)
        X = rng.normal(size=(len(y), 5)) + np.eye(5)[y]
        covered = on_fresh_rows(fitted(X[:1000], y[:1000], seed, True), X[1000:], y[1000:])[1]
        return [covered[y[1000:] == label].mean() for label in range(len(shares))]

    print_header("Classes' shares", "Each in its 90% set")
    for shares in ((0.92, 0.08), (0.98, 0.02), (0.7, 0.25, 0.03, 0.02)):
        covered = over_draws(partial(measure, shares), draws).mean(axis=0)
        print_row(*(", ".join(f"{share:.0%}" for share in each) for each in (shares, covered)))


def main() -> None:
    parts = ("belonging", "finding", "ranges", "classes")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds CSV files, each with its target last")
    parser.add_argument("--draws", type=int, default=10, help="ranges take 4 times as many")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--tables", nargs="+", default=RANGE_TABLES, help="for the ranges")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if "belonging" in options.parts:
        belonging(options.folder, options.draws)
    if "finding" in options.parts:
        finding(options.folder, options.draws)
    if "ranges" in options.parts:
        ranges(options.folder, options.draws, list(options.tables))
    if "classes" in options.parts:
        rare_classes(options.draws)


if __name__ == "__main__":
    main()
