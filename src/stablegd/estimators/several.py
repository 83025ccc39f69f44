"""Several targets: each gets a fit of its own, on the rows that have it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from stablegd.base.arrays import Indices, Mask
from stablegd.base.errors import InputError
from stablegd.heldout.folds import Folds, subset
from stablegd.heldout.indexing import as_indexable, count_rows, take_rows
from stablegd.heldout.result import HeldOut, StoredHeldOut


def has_several(y: Any) -> bool:
    shape = y.shape if hasattr(y, "shape") else np.asarray(y, object).shape
    return len(shape) == 2 and shape[1] > 1


def each_target(X: Any, y: Any) -> Iterator[tuple[str, Mask, Callable[[Any], Any], pd.Series]]:
    """Yield each target's name, the rows that have it, a way to take those, and its values."""
    table, n = pd.DataFrame(y).infer_objects(), count_rows(X := as_indexable(X, "X"))
    table = table.rename(columns=str) if hasattr(y, "columns") else table.add_prefix("y")
    if len(table) != n or table.columns.has_duplicates:
        raise InputError(f"y has shape {table.shape}. Give {n} rows, and each column its own name.")
    inputs = {name for name in getattr(X, "columns", ()) if isinstance(name, str)}
    for name, cells in table.items():
        if name in inputs:
            raise InputError(f"The target {name!r} is a column of X too. Drop it from X.")
        if cells.notna().sum() < 2:
            raise InputError(f"The target {name!r} has under 2 values. Drop it from y.")
    for name, cells in table.items():
        present = cells.notna().to_numpy()

        def taken(given: Any, rows: Indices = np.flatnonzero(present)) -> Any:  # noqa: B008
            whole = given is None or np.isscalar(given) or len(rows) == n
            return given if whole else take_rows(as_indexable(given, "X"), rows)

        yield str(name), present, taken, cells[present].infer_objects()


def within(neighbours: Any, present: Mask) -> Any:
    """Return the splits on the rows that have a target, if they are given by row."""
    if isinstance(neighbours, list | tuple):
        place = np.cumsum(present) - 1
        pairs = ([place[rows][present[rows]] for rows in pair] for pair in neighbours)
        return [tuple(pair) for pair in pairs if all(map(len, pair))]
    return subset(neighbours, present) if isinstance(neighbours, Folds) else neighbours


def among_all(held: HeldOut, present: Mask | None) -> HeldOut:
    """Number a result's rows as they are in the whole table."""
    if present is None or present.all() or isinstance(held, StoredHeldOut):
        return held
    folds, rows = held.folds, np.flatnonzero(present)
    units = folds.units.max() + np.cumsum(~present)
    units[rows] = folds.units
    tests, unused = (tuple(rows[own] for own in part) for part in (folds.tests, folds.unused))
    return replace(held, folds=replace(folds, tests=tests, units=units, unused=unused))
