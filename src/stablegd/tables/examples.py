"""The built-in examples: two public tables that come with scikit-learn."""

import numpy as np
from sklearn import datasets

from stablegd.base.arrays import choose
from stablegd.tables.table import Table


def _diabetes() -> Table:
    """Disease progression after a year in 442 patients (Efron, Hastie, Johnstone & Tibshirani)."""
    frame = datasets.load_diabetes(as_frame=True, scaled=False).frame
    cells = frame.rename(columns={"target": "progression"}).astype(str)
    return Table("diabetes", cells, np.arange(len(cells)) + 2)


def _breast_cancer() -> Table:
    """Diagnoses of 569 breast masses in Wisconsin (Wolberg, Street & Mangasarian)."""
    bunch = datasets.load_breast_cancer(as_frame=True)
    cells = bunch.data.astype(str).assign(diagnosis=bunch.target_names[bunch.target])
    return Table("breast_cancer", cells, np.arange(len(cells)) + 2)


def example_table(name: str) -> Table:
    """Return the example of that name."""
    return choose(name, {"diabetes": _diabetes, "breast_cancer": _breast_cancer}, "example")()
