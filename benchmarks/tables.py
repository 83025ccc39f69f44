"""Set the estimators' defaults beside scikit-learn's models, on a folder of CSV tables."""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from peers import PEERS, peer
from sklearn.base import BaseEstimator
from sklearn.metrics import log_loss, roc_auc_score, root_mean_squared_error
from sklearn.model_selection import train_test_split

import stablegd as sg

MOST_ROWS, SPLITS, FLIPPED_SHARE = 1500, 3, 0.1
CLASSIFICATION = ("glass", "heart", "ionosphere", "penguins", "sonar")


def read(path: Path) -> tuple[pd.DataFrame, pd.Series]:
    frame = pd.read_csv(path)
    frame = frame.sample(MOST_ROWS, random_state=0) if len(frame) > MOST_ROWS else frame
    return frame.iloc[:, :-1], frame.iloc[:, -1]


def error(model: BaseEstimator, X: pd.DataFrame, y: pd.Series, classes: bool) -> float:
    if classes:
        return log_loss(y, model.predict_proba(X), labels=model.classes_)
    return root_mean_squared_error(y, model.predict(X))


def compare(path: Path, classes: bool, covered: list[bool]) -> dict[str, float]:
    """Return each model's mean test error, and add each test row's coverage to `covered`."""
    X, y = read(path)
    errors: dict[str, list[float]] = {name: [] for name in ("ours", *PEERS)}
    for seed in range(SPLITS):
        X_fit, X_test, y_fit, y_test = train_test_split(
            X, y, test_size=0.25, random_state=seed, stratify=y if classes else None
        )
        ours = (sg.StableClassifier if classes else sg.StableRegressor)(random_state=seed)
        for name, found in errors.items():
            model = ours if name == "ours" else peer(name, X, classes)
            found.append(error(model.fit(X_fit, y_fit), X_test, y_test, classes))
        if not classes:
            lower, upper = ours.predict_interval(X_test, confidence=0.9).T
            covered.extend((lower <= y_test) & (y_test <= upper))
    return {name: float(np.mean(found)) for name, found in errors.items()}


def accuracy(folder: Path, classification: list[str]) -> None:
    print("| Table | Ours | " + " | ".join(PEERS) + " | Ours over the better of the last two |")
    print("|---" * (len(PEERS) + 3) + "|")
    ratios, covered = [], []
    for path in sorted(folder.glob("*.csv")):
        errors = compare(path, path.stem in classification, covered)
        ratios.append(errors["ours"] / min(errors["boosting"], errors["kernel"]))
        cells = " | ".join(f"{value:.3g}" for value in errors.values())
        print(f"| {path.stem} | {cells} | {ratios[-1]:.2f} |", flush=True)
    print(f"\nGeometric mean of the ratios: {np.exp(np.mean(np.log(ratios))):.3f}")
    print(f"90% intervals covered {np.mean(covered):.1%} of {len(covered):,} test rows.")


def suspects(folder: Path) -> None:
    X, y = read(folder / "ionosphere.csv")
    labels, scores = (y == y.iloc[0]).to_numpy(), []
    for seed in range(5):
        flipped = np.random.default_rng(seed).permutation(len(y)) < FLIPPED_SHARE * len(y)
        model = sg.StableClassifier(random_state=seed).fit(X, labels ^ flipped)
        scores.append(roc_auc_score(flipped, model.suspicion_))
    print(f"AUC for flipped labels: {np.round(scores, 3)}, mean {np.mean(scores):.3f}")


def speed(folder: Path) -> None:
    X, y = read(folder / "concrete.csv")
    X_fit, X_test, y_fit, _ = train_test_split(X, y, train_size=800, random_state=0)
    sg.StableRegressor(max_steps=1).fit(X_fit, y_fit)  # compiles the kernel
    began = time.perf_counter()
    sg.StableRegressor(random_state=0).fit(X_fit, y_fit).predict_interval(X_test)
    print(f"800 rows of concrete, with intervals: {time.perf_counter() - began:.1f} s")


def main() -> None:
    parts = ("accuracy", "suspects", "speed")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds CSV files, each with its target last")
    parser.add_argument("--classification", nargs="*", default=CLASSIFICATION, metavar="TABLE")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    options = parser.parse_args()
    # The peers warn of iteration limits, and ours of extrapolation.
    warnings.simplefilter("ignore")
    if "accuracy" in options.parts:
        accuracy(options.folder, options.classification)
    if "suspects" in options.parts:
        suspects(options.folder)
    if "speed" in options.parts:
        speed(options.folder)


if __name__ == "__main__":
    main()
