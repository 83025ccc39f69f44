"""Tables whose rows belong together, each with fresh rows that give the true error.

A design takes a generator, and returns X, y, and the same for new subjects or later rows.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd

Generator = np.random.Generator
Table = tuple[pd.DataFrame, np.ndarray]
Draw = tuple[pd.DataFrame, np.ndarray, pd.DataFrame, np.ndarray]


def normal(rng: Generator, rows: int, columns: int) -> pd.DataFrame:
    return pd.DataFrame(rng.normal(size=(rows, columns))).add_prefix("x")


def repeated(frame: pd.DataFrame, times: int) -> pd.DataFrame:
    return frame.loc[frame.index.repeat(times)].reset_index(drop=True)


def replicates(rng: Generator, fresh: int = 0) -> Table:
    """Specimens with noise of their own, each measured three times."""
    X = normal(rng, n := fresh or 60, 5)
    y = np.repeat(X["x0"].to_numpy() + rng.normal(size=n), 3) + 0.05 * rng.normal(size=3 * n)
    return repeated(X, 3), y


def near_copies(rng: Generator, fresh: int = 0) -> Table:
    """Specimens three times, with 1% noise on the inputs. Each one's class is a coin toss."""
    X = repeated(normal(rng, n := fresh or 50, 5), 3)
    return X + 0.01 * rng.normal(size=X.shape), np.repeat(rng.random(n) < 0.5, 3)


def visits(label: str | None, rng: Generator, fresh: int = 0) -> Table:
    """Patients with five visits and one outcome. Without a label, fixed columns give them away."""
    n = fresh or 60
    fixed = {"age": rng.integers(30, 80, n), "height": rng.integers(150, 195, n)}
    X = repeated(pd.DataFrame(fixed | {"sex": rng.choice(["f", "m"], n)}), 5)
    X = X.assign(visit=np.tile(np.arange(5), n), marker=rng.normal(size=5 * n))
    y = np.repeat((fixed["age"] - 55) / 30 + rng.normal(size=n) > 0, 5)
    if label is not None:
        numbers = np.repeat(100_000 + 1000 * bool(fresh) + rng.permutation(n), 5)
        X[label] = (
            [f"S-{number}" for number in numbers] if label.isupper() and label != "MRN" else numbers
        )
        X["height"] += rng.integers(-1, 2, 5 * n)
    return X, y


def cases_first(name: str, rng: Generator, fresh: int = 0) -> Table:
    """Rows numbered from 1001, the cases before the controls. New rows are numbered on."""
    X = normal(rng, n := fresh or 200, 4)
    X[name] = 1001 + 200 * bool(fresh) + np.arange(n)
    return X, rng.random(n) < 0.5 if fresh else np.arange(n) < n // 2


def drift(rng: Generator) -> Draw:
    """Weekly readings with a bending trend, a season and a wander, in shuffled order."""
    week = np.arange(640)
    level = 315 + 0.015 * week + 2e-5 * week**2 + np.cumsum(0.1 * rng.normal(size=640))
    y = level + 3 * np.sin(2 * np.pi * week / 52.18) + 0.3 * rng.normal(size=640)
    X = pd.DataFrame({"date": pd.Timestamp("1990-01-06") + pd.to_timedelta(7 * week, "D")})
    X["month"], past = X["date"].dt.month, rng.permutation(600)
    return X.iloc[past], y[past], X[600:], y[600:]


def independent(rng: Generator) -> Table:
    """Independent rows, with whole numbers and categories that matter."""
    n, levels = int(rng.choice([60, 150, 400])), int(rng.choice([3, 6, 12]))
    X = normal(rng, n, int(rng.integers(0, 5)))
    X["age"], X["count"] = rng.integers(18, 80, n), rng.poisson(rng.choice([2, 8, 30]), n)
    X["score"], X["smoker"] = rng.integers(1, 11, n), rng.random(n) < 0.3
    X["kind"] = np.array(list("abcdefghijkl"))[kind := rng.integers(0, levels, n)]
    age = (X["age"].to_numpy() - 50) / 18
    shape = [age, np.sin(2 * age), age**2, age > 0, age * X["smoker"]][rng.integers(5)]
    y = np.asarray(
        shape
        + rng.normal(size=levels)[kind]
        + np.sqrt(X["count"]) / 2
        + X.iloc[:, 0] / X.iloc[:, 0].std()
    )
    y = y + rng.choice([0.1, 0.5, 1.0]) * rng.normal(size=n)
    return X, y > np.median(y) if rng.random() < 0.4 else y


def with_fresh(design: Callable[..., Table], rng: Generator) -> Draw:
    return *design(rng), *design(rng, 600)


DESIGNS: dict[str, Callable[[Generator], Draw]] = {
    "triplicates": partial(with_fresh, replicates),
    "near copies": partial(with_fresh, near_copies),
    **{
        f"visits, {label or 'no label'}": partial(with_fresh, partial(visits, label))
        for label in ("MRN", "USUBJID", "patient_id", None)
    },
    **{
        f"cases first, {n}": partial(with_fresh, partial(cases_first, n))
        for n in ("a", "patient_id")
    },
    "drift": drift,
}
