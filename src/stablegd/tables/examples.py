"""The built-in examples, from scikit-learn: diabetes (Efron, Hastie, Johnstone & Tibshirani) and
breast cancer (Wolberg, Street & Mangasarian)."""

from sklearn import datasets

from stablegd.base.arrays import choose
from stablegd.tables.table import Table


def example_table(name: str) -> Table:
    name = choose(name, {known: known for known in ("diabetes", "breast_cancer")}, "example")
    if name == "diabetes":
        bunch = datasets.load_diabetes(as_frame=True, scaled=False)
        frame = bunch.data.assign(progression=bunch.target)
    else:
        bunch = datasets.load_breast_cancer(as_frame=True)
        frame = bunch.data.assign(diagnosis=bunch.target_names[bunch.target])
    return Table(name, frame.set_axis(frame.index + 2))
