"""Measure what a study asks for: comparisons, text, timestamps, several targets, own members."""

import argparse
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from honesty import over_draws, print_header, print_row
from scipy import special
from sklearn.base import clone
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.tree import DecisionTreeRegressor
from tables import measure, ours, read, splits

import stablegd as sg


def on(columns: list[int], model):
    return make_pipeline(FunctionTransformer(lambda X: X[:, columns]), model)


# Each pair is close, so that either may be the better: a wide gap would hide a bold rule.
PAIRS = {
    "Nested lines, 3 useless columns more": (
        on([0, 1, 2, 4, 5], LinearRegression()),
        on([0, 1], LinearRegression()),
    ),
    "Nested lines, 1 faint column more": (
        on([0, 1, 3], LinearRegression()),
        on([0, 1], LinearRegression()),
    ),
    "Nested logistic, 1 faint column more": (
        on([0, 1, 3], LogisticRegression()),
        on([0, 1], LogisticRegression()),
    ),
    "Lines on two equally good columns": (on([0], Ridge()), on([1], Ridge())),
    "A tree and nearest neighbours": (
        on([0, 1], DecisionTreeRegressor(min_samples_leaf=20)),
        KNeighborsRegressor(5),
    ),
}


def one_comparison(pair: tuple, n: int, seed: int) -> tuple[bool, bool, bool]:
    """Say whether the verdict is wrong, whether there is one, and whether the range covers."""
    rng, classes = np.random.default_rng(seed), hasattr(pair[0], "predict_proba")
    X = rng.normal(size=(n + 20_000, 6))
    # The faint column gains about as much as learning it costs.
    signal = X[:, 0] + X[:, 1] + (2.5 if classes else 1) * X[:, 3] / np.sqrt(n)
    y = rng.random(len(X)) < special.expit(signal) if classes else signal + rng.normal(size=len(X))
    first = sg.cross_fit(pair[0], X[:n], y[:n], 10, seed=seed)
    second = sg.cross_fit(pair[1], X[:n], y[:n], first.folds)
    mine, other = (
        log_loss(y[n:], held.model.predict_proba(X[n:]))
        if classes
        else np.sqrt(np.mean((held.model.predict(X[n:]) - y[n:]) ** 2))
        for held in (first, second)
    )
    found = first.compare(second)
    wrong = found.verdict == ("worse" if mine < other else "better")
    return wrong, found.verdict != "undecided", found.range[0] <= mine - other <= found.range[1]


def comparisons(draws: int) -> None:
    print_header("Pair", "Rows", "Wrong winner", "Any verdict", "Range covers")
    for name, pair in PAIRS.items():
        for n in (100, 1000):
            shares = over_draws(partial(one_comparison, pair, n), draws).mean(axis=0)
            print_row(name, n, *(f"{share:.1%}" for share in shares))


def hourly(folder: Path) -> tuple[pd.DataFrame, pd.Series]:
    """Return bikeshare with one timestamp in place of its calendar columns."""
    X, y = read(folder / "bikeshare.csv")
    hours = pd.to_timedelta(24 * (X["day"] - 1) + X["hr"], "h")
    weather = X[["weathersit", "temp", "hum", "windspeed"]]
    return weather.assign(time=pd.Timestamp("2011-01-01") + hours), y


def beside_skrub(tables: dict[str, tuple[pd.DataFrame, pd.Series]]) -> None:
    import skrub

    print_header("Table", "Ours", "skrub", "Ratio")
    for name, (X, y) in tables.items():
        classes, errors = y.dtype.kind not in "fi", []
        for seed in range(3):
            split = train_test_split(X, y, test_size=1 / 3, random_state=seed)
            peer = skrub.tabular_pipeline("classifier" if classes else "regressor")
            errors.append([measure(one, split, classes)[0] for one in (ours(classes, seed), peer)])
        mine, theirs = np.mean(errors, axis=0)
        print_row(name, f"{mine:.3g}", f"{theirs:.3g}", f"{mine / theirs:.2f}")


def several_targets(folder: Path) -> None:
    table = pd.read_csv(folder / "auto_mpg.csv").select_dtypes("number").dropna()
    train, test = train_test_split(table, test_size=1 / 3, random_state=0)
    names = list(table.columns[-3:])
    X, Y = train.drop(columns=names), train[names]
    Y = Y.mask(np.random.default_rng(0).random(Y.shape) < 0.3)
    together = ours(False, 0).fit(X, Y).predict(test[X.columns])
    print_header("Target, with 30% missing", "RMSE together", "RMSE alone")
    for name, predicted in zip(names, together.T, strict=True):
        known = Y[name].notna()
        alone = ours(False, 0).fit(X[known], Y[name][known]).predict(test[X.columns])
        print_row(
            name, *(f"{np.sqrt(np.mean((p - test[name]) ** 2)):.4g}" for p in (predicted, alone))
        )


def own_member(folder: Path) -> None:
    from catboost import CatBoostClassifier

    lines = []
    for seed, split in enumerate(splits(folder / "churn.csv")):
        texts = tuple(split[0].select_dtypes(exclude="number"))
        peer = CatBoostClassifier(
            cat_features=texts, verbose=0, thread_count=1, allow_writing_files=False
        )
        model = ours(True, seed).set_params(members=[clone(peer)])
        errors = [measure(one, split, True)[0] for one in (model, peer)]
        score, wrong = model.held_out_.score, np.mean(model.predict(split[1]) != split[3])
        lines.append([*errors, score.risk, wrong, score.error, *score.range])
    print_header(
        *("Churn's log-loss with CatBoost", "CatBoost's own", "Claimed"),
        *("Share wrong", "Claimed", "From", "To"),
    )
    print_row(*(f"{value:.3f}" for value in np.mean(lines, axis=0)))


def main() -> None:
    parts = ("compare", "columns", "targets", "member")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds CSV files, each with its target last")
    parser.add_argument("--text", nargs="*", type=Path, default=[], help="such files with text")
    parser.add_argument("--draws", type=int, default=200)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if "compare" in options.parts:
        comparisons(options.draws)
    if "columns" in options.parts:
        texts = {path.stem: read(path) for path in options.text}
        beside_skrub(texts | {"bikeshare, by timestamp": hourly(options.folder)})
    if "targets" in options.parts:
        several_targets(options.folder)
    if "member" in options.parts:
        own_member(options.folder)


if __name__ == "__main__":
    main()
