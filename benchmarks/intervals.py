"""Set the estimators' 90% intervals and sets beside MAPIE's, for coverage where it is hard."""

import argparse
import logging
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from mapie.classification import CrossConformalClassifier
from mapie.regression import (
    ConformalizedQuantileRegressor,
    CrossConformalizedQuantileRegressor,
    CrossConformalRegressor,
)
from peers import standardiser
from sklearn.ensemble import GradientBoostingRegressor, HistGradientBoostingClassifier
from sklearn.model_selection import KFold, StratifiedKFold, train_test_split
from tables import (
    CLASSIFICATION,
    CONFIDENCE,
    in_sets,
    ours,
    print_header,
    print_row,
    read,
    splits,
    warm_up,
)
from threadpoolctl import threadpool_limits

TRAINING_ROWS, SYNTHETIC_ROWS, FOLDS = 750, 3000, 5
# The noise's standard deviation, from columns that the mean does not depend on.
NOISES: dict[str, Callable[[pd.DataFrame], np.ndarray]] = {
    "grows with another column": lambda X: 0.2 * np.exp(1.2 * X["d"]).to_numpy(),
    "is large in one category": lambda X: np.where(X["site"] == "east", 1.0, 0.2),
}

# Takes new rows, and returns their predictions (n,) and intervals (n, 2).
Predict = Callable[[pd.DataFrame], tuple[np.ndarray, np.ndarray]]
# The inputs, the target, and the noise's standard deviation where it is known.
Table = tuple[pd.DataFrame, pd.Series, np.ndarray | None]


def booster(seed: int, **loss: object) -> GradientBoostingRegressor:
    settings = {"n_estimators": 300, "learning_rate": 0.05, "max_depth": 4, "subsample": 0.8}
    return GradientBoostingRegressor(**settings, min_samples_leaf=5, random_state=seed, **loss)


def fit_ours(X: pd.DataFrame, y: pd.Series, seed: int) -> Predict:
    model = ours(False, seed).fit(X, y)
    return lambda new: (model.predict(new), model.predict_interval(new, confidence=CONFIDENCE))


def fit_mapie(method: str, X: pd.DataFrame, y: pd.Series, seed: int) -> Predict:
    prepare = standardiser().fit(X)
    inputs, targets = prepare.transform(X), y.to_numpy()
    folds, quantiles = KFold(FOLDS, shuffle=True, random_state=seed), booster(seed, loss="quantile")
    if method == "split quantiles":
        X_fit, X_rest, y_fit, y_rest = train_test_split(inputs, targets, random_state=seed)
        model = ConformalizedQuantileRegressor(quantiles, CONFIDENCE)
        model.fit(X_fit, y_fit).conformalize(X_rest, y_rest)
    elif method == "cross quantiles":
        model = CrossConformalizedQuantileRegressor(quantiles, CONFIDENCE, cv=folds)
        model.fit_conformalize(inputs, targets)
    else:
        model = CrossConformalRegressor(booster(seed), CONFIDENCE, cv=folds)
        model.fit_conformalize(inputs, targets)

    def predict(new: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        predictions, ends = model.predict_interval(prepare.transform(new))
        return predictions, ends[:, :, 0]

    return predict


def synthetic(noise: str, seed: int) -> Table:
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.uniform(-1.5, 1.5, (SYNTHETIC_ROWS, 5)), columns=list("abcde"))
    X["site"] = rng.choice(["north", "east", "south", "west", "centre"], SYNTHETIC_ROWS)
    spread = NOISES[noise](X)
    y = 2 * np.sin(2 * X["a"]) + X["b"] * X["c"] + spread * rng.normal(size=SYNTHETIC_ROWS)
    return X, y, spread


def by_fifth(covered: np.ndarray, key: np.ndarray) -> list[float]:
    return [part.mean() for part in np.array_split(covered[np.argsort(key, kind="stable")], 5)]


def trial(method: str, table: Table, seed: int) -> Iterator[tuple[str, float | list[float]]]:
    """Yield each figure of one method on one split, with its heading."""
    X, y, spread = table
    fit, test = train_test_split(np.arange(len(X)), train_size=TRAINING_ROWS, random_state=seed)
    rows, truth = (X.iloc[fit], y.iloc[fit], seed), y.to_numpy()[test]
    began = time.perf_counter()
    predict = fit_ours(*rows) if method == "ours" else fit_mapie(method, *rows)
    fitted = time.perf_counter()
    predictions, ends = predict(X.iloc[test])
    predicted = time.perf_counter()
    covered = 100 * ((ends[:, 0] <= truth) & (truth <= ends[:, 1]))
    yield "Covered, %", covered.mean()
    yield "In each fifth by prediction", by_fifth(covered, predictions)
    if spread is not None:
        yield "In each fifth by true noise", by_fifth(covered, spread[test])
    yield "Mean width", np.diff(ends).mean()
    if y.min() > 0:
        yield "Negative lower ends, %", 100 * np.mean(ends[:, 0] < 0)
    yield "Fit, s", fitted - began
    yield "Predict, s", predicted - fitted


def intervals(title: str, tables: list[Table]) -> None:
    """Print each method's figures, averaged over the tables, whose places are their seeds."""
    for method in ("ours", "cross-conformal", "split quantiles", "cross quantiles"):
        trials = [dict(trial(method, table, seed)) for seed, table in enumerate(tables)]
        if method == "ours":
            print_header(title, *trials[0])
        means = (np.mean([each[heading] for each in trials], axis=0) for heading in trials[0])
        print_row(method if method == "ours" else f"MAPIE, {method}", *map(shown, means))


def shown(figure: np.ndarray) -> str:
    if figure.ndim:
        return ", ".join(f"{value:.0f}" for value in figure)
    return f"{figure:,.0f}" if figure > 100 else f"{figure:.3g}"


def our_sets(X: pd.DataFrame, y: pd.Series, new: pd.DataFrame, seed: int) -> np.ndarray:
    return ours(True, seed).fit(X, y).predict_set(new, confidence=CONFIDENCE)


def mapie_sets(X: pd.DataFrame, y: pd.Series, new: pd.DataFrame, seed: int) -> np.ndarray:
    prepare = standardiser().fit(X)
    boosting = HistGradientBoostingClassifier(
        learning_rate=0.05, min_samples_leaf=10, random_state=seed
    )
    folds = StratifiedKFold(FOLDS, shuffle=True, random_state=seed)
    model = CrossConformalClassifier(boosting, CONFIDENCE, cv=folds, random_state=seed)
    model.fit_conformalize(prepare.transform(X), np.unique(y, return_inverse=True)[1])
    return model.predict_set(prepare.transform(new))[1][:, :, 0]


def sets(paths: list[Path]) -> None:
    print_header("Table", "Sets", "Covered", "Mean size", "Empty")
    methods = {"ours": our_sets, "MAPIE, cross-conformal": mapie_sets}
    pooled: dict[str, list[np.ndarray]] = {name: [] for name in methods}
    for path in paths:
        for name, method in methods.items():
            parts = []
            for seed, (X_fit, X_test, y_fit, y_test) in enumerate(splits(path, classes=True)):
                found = method(X_fit, y_fit, X_test, seed)
                parts.append([in_sets(found, np.unique(y_fit), y_test), found.sum(axis=1)])
            pooled[name].append(np.hstack(parts))
            print_sets(path.stem, name, *pooled[name][-1])
    for name, parts in pooled.items():
        print_sets("all", name, *np.hstack(parts))


def print_sets(table: str, name: str, covered: np.ndarray, sizes: np.ndarray) -> None:
    print_row(
        table, name, f"{covered.mean():.1%}", f"{sizes.mean():.2f}", f"{np.mean(sizes == 0):.1%}"
    )


def main() -> None:
    parts = ("diamonds", "synthetic", "sets")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds CSV files, each with its target last")
    parser.add_argument("--classification", nargs="+", default=CLASSIFICATION, metavar="TABLE")
    parser.add_argument("--seeds", type=int, default=3, help="splits of each table for intervals")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    options = parser.parse_args()
    # Ours warns of extrapolation, and MAPIE logs quantiles that cross.
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    with threadpool_limits(1):
        warm_up()
        if "diamonds" in options.parts:
            X, y = read(options.folder / "diamonds.csv", np.inf)
            intervals("Diamonds", [(X, y, None)] * options.seeds)
        if "synthetic" in options.parts:
            for noise in NOISES:
                tables = [synthetic(noise, seed) for seed in range(options.seeds)]
                intervals(f"Noise that {noise}", tables)
        if "sets" in options.parts:
            sets([options.folder / f"{name}.csv" for name in options.classification])


if __name__ == "__main__":
    main()
