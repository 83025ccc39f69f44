"""Set the estimators' defaults beside CatBoost, RealMLP and tuned linear and kernel models."""

import argparse
import json
import multiprocessing
import resource
import sys
import time
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from peers import PEERS, peer
from scipy.stats import gmean
from sklearn.base import BaseEstimator
from sklearn.metrics import log_loss, roc_auc_score, root_mean_squared_error
from sklearn.model_selection import train_test_split
from threadpoolctl import threadpool_limits

import stablegd as sg

TABLES = (
    *("airfoil", "ames", "auto_mpg", "bikeshare", "carseats", "chem_yield", "churn", "concrete"),
    *("energy", "glass", "hitters", "ionosphere", "meats", "oj", "sonar", "wine_red", "yacht"),
)
CLASSIFICATION = ("churn", "glass", "heart", "ionosphere", "oj", "penguins", "sonar")
MOST_ROWS, SPLITS, CONFIDENCE, FLIPPED_SHARE = 1200, 2, 0.9, 0.1
NOISE_SHAPE, NOISE_SEEDS = (80, 200), 5

Split = tuple[pd.DataFrame, pd.DataFrame, pd.Series, pd.Series]
Estimator = sg.StableRegressor | sg.StableClassifier


def read(path: Path, most_rows: float = MOST_ROWS) -> tuple[pd.DataFrame, pd.Series]:
    frame = pd.read_csv(path)
    frame = frame.sample(int(most_rows), random_state=0) if len(frame) > most_rows else frame
    return frame.iloc[:, :-1], frame.iloc[:, -1]


def splits(path: Path, classes: bool | None = None) -> Iterator[Split]:
    """Yield (X_fit, X_test, y_fit, y_test) for the seeds 0, 1 and so on."""
    X, y = read(path)
    classes = path.stem in CLASSIFICATION if classes is None else classes
    for seed in range(SPLITS):
        yield tuple(
            train_test_split(
                X, y, test_size=1 / 3, random_state=seed, stratify=y if classes else None
            )
        )


def measure(model: BaseEstimator, split: Split, classes: bool) -> tuple[float, float]:
    """Fit on one thread. Return the test RMSE or log-loss, and the CPU seconds of the fit."""
    X_fit, X_test, y_fit, y_test = split
    with threadpool_limits(1):
        began = time.process_time()
        model.fit(X_fit, y_fit)
        seconds = time.process_time() - began
        if classes:
            chances = model.predict_proba(X_test)
            return float(log_loss(y_test, chances, labels=model.classes_)), seconds
        return float(root_mean_squared_error(y_test, model.predict(X_test))), seconds


class PeerResults:
    """The peers' errors and seconds, each measured when first asked for and kept in a file."""

    def __init__(self, cache: Path | None) -> None:
        self.cache = cache
        lines = cache.read_text().splitlines() if cache and cache.exists() else []
        self.known = {(r["table"], r["seed"], r["model"]): r for r in map(json.loads, lines)}

    def of(self, name: str, path: Path, classes: bool) -> tuple[float, float]:
        """Return a peer's error and seconds on a table, averaged over the splits."""
        records = []
        for seed, split in enumerate(splits(path, classes)):
            if (key := (path.stem, seed, name)) not in self.known:
                found = measure(peer(name, split[0], classes, seed), split, classes)
                fields = ("table", "seed", "model", "error", "seconds")
                self.known[key] = dict(zip(fields, (*key, *found), strict=True))
                if self.cache:
                    with self.cache.open("a") as stream:
                        print(json.dumps(self.known[key]), file=stream)
            records.append((self.known[key]["error"], self.known[key]["seconds"]))
        return tuple(np.mean(records, axis=0))


@dataclass(frozen=True)
class Outcome:
    """Our means over a table's splits, and whether each test row's interval or set covered it."""

    error: float
    seconds: float
    claimed: float
    covered: np.ndarray


def ours(classes: bool, seed: int) -> Estimator:
    return (sg.StableClassifier if classes else sg.StableRegressor)(n_jobs=1, random_state=seed)


def claim(model: Estimator) -> float:
    return model.held_out_rmse_ if isinstance(model, sg.StableRegressor) else model.held_out_risk_


def covers(model: Estimator, X: pd.DataFrame, y: pd.Series) -> np.ndarray:
    if isinstance(model, sg.StableRegressor):
        lower, upper = model.predict_interval(X, confidence=CONFIDENCE).T
        return (lower <= y.to_numpy()) & (y.to_numpy() <= upper)
    return in_sets(model.predict_set(X, confidence=CONFIDENCE), model.classes_, y)


def in_sets(sets: np.ndarray, classes: np.ndarray, y: pd.Series) -> np.ndarray:
    """Say whether each row's label is in its set, given as (n, classes) booleans."""
    return (sets & (y.to_numpy()[:, None] == classes)).any(axis=1)


def warm_up() -> None:
    """Compile whatever a default fit compiles, so that no timing includes it."""
    X = np.random.default_rng(0).normal(size=(120, 4))
    y = X[:, 0] + X[:, 1] ** 2
    ours(False, 0).fit(X, y)
    for edges in ([1], [0, 2]):
        ours(True, 0).fit(X, np.digitize(y, edges))


def our_outcome(path: Path, classes: bool) -> Outcome:
    figures, covered = [], []
    for seed, split in enumerate(splits(path, classes)):
        model = ours(classes, seed)
        figures.append((*measure(model, split, classes), claim(model)))
        covered.append(covers(model, split[1], split[3]))
    return Outcome(*np.mean(figures, axis=0), np.concatenate(covered))


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print("|---" * len(cells) + "|")


def accuracy(tables: dict[Path, bool], names: Sequence[str], results: PeerResults) -> None:
    warm_up()
    timed = "catboost" in names
    print_header(
        *("Table", "Ours", *names, "Over the best peer", "Claimed over test", "Covered"),
        *("Our CPU seconds", *["CatBoost's"] * timed),
    )
    outcomes, ratios, rival_seconds = {}, {}, []
    for path, classes in tables.items():
        outcome = outcomes[path] = our_outcome(path, classes)
        peers = {name: results.of(name, path, classes) for name in names}
        errors = [error for error, _ in peers.values()]
        ratios[path.stem] = outcome.error / min(errors)
        seconds = [peers["catboost"][1]] if timed else []
        rival_seconds += seconds
        print_row(
            path.stem,
            *(
                f"{error:,.0f}" if error > 999 else f"{error:.3g}"
                for error in (outcome.error, *errors)
            ),
            f"{ratios[path.stem]:.2f}",
            f"{outcome.claimed / outcome.error:.2f}",
            f"{outcome.covered.mean():.1%}",
            *(f"{value:.1f}" for value in (outcome.seconds, *seconds)),
        )
    worst = max(ratios, key=ratios.get)
    print(f"\nError over the best peer's: geometric mean {gmean([*ratios.values()]):.3f}, ", end="")
    print(f"worst {ratios[worst]:.2f} ({worst}).")
    honesty = gmean([outcome.claimed / outcome.error for outcome in outcomes.values()])
    print(f"Claimed error over test error: geometric mean {honesty:.3f}.")
    if timed:
        spent = np.array([outcome.seconds for outcome in outcomes.values()])
        print(
            f"CPU time over CatBoost's: {spent.sum() / sum(rival_seconds):.2f} in total, ", end=""
        )
        print(f"geometric mean {gmean(spent / rival_seconds):.2f}.")
    for what, classes in (("intervals", False), ("sets", True)):
        if found := [outcomes[path].covered for path in tables if tables[path] == classes]:
            rows = np.concatenate(found)
            print(f"{CONFIDENCE:.0%} {what} covered {rows.mean():.1%} of {len(rows):,} test rows.")


def noise() -> None:
    """Nothing can be learnt here, so a claim well below 1 is skill that does not exist."""
    print_header("Pure noise", "Claimed error over a constant's, by seed", "Mean")
    for classes in (False, True):
        ratios = []
        for seed in range(NOISE_SEEDS):
            rng = np.random.default_rng(seed)
            X, y = rng.normal(size=NOISE_SHAPE), rng.normal(size=NOISE_SHAPE[0])
            y, constant = (y > np.median(y), np.log(2)) if classes else (y, y.std())
            ratios.append(claim(ours(classes, seed).fit(X, y)) / constant)
        each = ", ".join(f"{ratio:.3f}" for ratio in ratios)
        print_row("two classes" if classes else "regression", each, f"{np.mean(ratios):.3f}")


def large(path: Path) -> None:
    """Use a fresh process for each fit, since the peak memory of this one never falls."""
    X, y = read(path, np.inf)
    X_fit, X_test, y_fit, y_test = train_test_split(X, y, test_size=1 / 3, random_state=0)
    print_header(f"Rows of {path.stem}", "Wall seconds", "Peak MB", "Claimed RMSE", "Test RMSE")
    for job in ((X, y, None, None), (X_fit, y_fit, X_test, y_test)):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            print_row(*pool.submit(_fit_large, *job).result())


def _fit_large(
    X: pd.DataFrame, y: pd.Series, X_test: pd.DataFrame | None, y_test: pd.Series | None
) -> list[str]:
    began = time.perf_counter()
    model = sg.StableRegressor(random_state=0).fit(X, y)
    seconds, error = time.perf_counter() - began, "no rows left"
    if X_test is not None:
        error = f"{root_mean_squared_error(y_test, model.predict(X_test)):.3f}"
    return [
        f"{len(X):,}",
        f"{seconds:.0f}",
        f"{_peak_bytes() / 1e6:,.0f}",
        f"{claim(model):.3f}",
        error,
    ]


def _peak_bytes() -> int:
    if sys.platform == "linux":
        # Here getrusage would also count the peak of the process that started this one.
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def suspects(folder: Path) -> None:
    X, y = read(folder / "ionosphere.csv")
    labels, scores = (y == y.iloc[0]).to_numpy(), []
    for seed in range(5):
        flipped = np.random.default_rng(seed).permutation(len(y)) < FLIPPED_SHARE * len(y)
        scores.append(roc_auc_score(flipped, ours(True, seed).fit(X, labels ^ flipped).suspicion_))
    print(f"\nAUC for flipped labels: {np.round(scores, 3)}, mean {np.mean(scores):.3f}")


def main() -> None:
    parts = ("accuracy", "noise", "large", "suspects")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds CSV files, each with its target last")
    parser.add_argument("--tables", nargs="+", default=TABLES, metavar="TABLE")
    parser.add_argument("--classification", nargs="*", default=CLASSIFICATION, metavar="TABLE")
    parser.add_argument("--large", default="power_plant", metavar="TABLE")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--cache", type=Path, metavar="FILE", help="keeps the peers' results")
    parser.add_argument(
        "--parts",
        nargs="+",
        choices=(*parts, "peers"),
        default=parts,
        help="'peers' runs the peers alone, one after another, to fill the cache",
    )
    options = parser.parse_args()
    # The peers warn of iteration limits, and ours of extrapolation.
    warnings.simplefilter("ignore")
    tables = {
        options.folder / f"{name}.csv": name in options.classification for name in options.tables
    }
    absent = [path for path in tables if not path.is_file()]
    if absent and {"peers", "accuracy"} & {*options.parts}:
        parser.error(f"There is no {absent[0]}. Name the tables that you have with --tables.")
    results = PeerResults(options.cache)
    if "peers" in options.parts:
        print_header("Peer", "Table", "Error", "CPU seconds")
        for name in options.peers:
            for path, classes in tables.items():
                error, seconds = results.of(name, path, classes)
                print_row(name, path.stem, f"{error:.4g}", f"{seconds:.1f}")
    if "accuracy" in options.parts:
        accuracy(tables, options.peers, results)
    if "noise" in options.parts:
        noise()
    if "large" in options.parts:
        large(options.folder / f"{options.large}.csv")
    if "suspects" in options.parts:
        suspects(options.folder)


if __name__ == "__main__":
    main()
