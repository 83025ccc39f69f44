"""A table in the papers' setting: inputs of unit size, and a number or two classes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from stablegd.base.arrays import Floats, as_floats, without_tensor
from stablegd.base.errors import InputError
from stablegd.estimators.encoding.values import date_order, numbers_of, seconds_of
from stablegd.estimators.structure.layout import Layout, lay_out
from stablegd.heldout.indexing import require_aligned
from stablegd.heldout.target import NumericScale, Target
from stablegd.models.losses import Logistic, Squared
from stablegd.report.words import argument
from stablegd.tables.cells import is_number, read_numbers
from stablegd.tables.dtypes import kind_of
from stablegd.tables.target import Task
from stablegd.tables.task import Prepared


@dataclass(frozen=True)
class AnalysedData:
    """What an analysis trains on.

    Attributes:
        inputs: (n, d + 1), with a mean squared norm of 1 but for the last, which is constant.
        columns: (n, d), for the linear model. A number has variance 1, and an indicator is centred.
        target: Its `values` (n, 1) are a number standardised by `scale`, or −1 and 1 for the two
            `classes`, which are text.
        target_name: Its name in the report.
        features: The names of the table's columns that were used.
        notices: What was filled in, read as categories or set aside.
    """

    inputs: Floats
    columns: Floats
    target: Target
    target_name: str
    features: list[str]
    notices: list[str]

    @property
    def task(self) -> Task:
        """Whether it is "regression" or "classification"."""
        return "regression" if self.target.classes is None else "classification"


def as_dataset(X: Any, y: Any, task: str | None, **said: Any) -> tuple[AnalysedData, Layout]:
    """Check and encode what `analyse` was given. `said` is for `lay_out`."""
    require_aligned(X, y=y, groups=said["groups"], times=said["times"])
    frame = _frame(X, "X")
    (target, target_name), notices = _target(y, len(frame), task), []
    # Left to the encoder, missing numbers would get indicators too. Here a number is one input.
    for place, (name, column) in enumerate(list(frame.items())):
        if 0 < (missing := column.isna().sum()) < len(frame) and kind_of(column) != "text":
            if kind_of(column) == "number":
                column = pd.Series(numbers_of(column))
            elif column.dtype.kind != "M":
                column = pd.Series(pd.to_datetime(seconds_of(column, date_order(column)), unit="s"))
            frame.isetitem(place, column.fillna(column.median()).array)
            notices.append(f"Filled {missing:,} missing cell(s) of {name!r} with its median.")
    layout = lay_out(X, frame, target, np.ones(len(frame)), **said)
    inputs, encoder = layout.rows.inputs, layout.rows.encoder
    columns = inputs[:, :-1] * encoder.norm
    notices += map(str, encoder.notices)
    return AnalysedData(inputs, columns, target, target_name, list(encoder.kinds), notices), layout


def papers_task(
    columns: Callable[..., Prepared], task: str | None
) -> tuple[Prepared, pd.Series, str]:
    """Return a file's columns for `stablegd analyse`, its target, and the reason for the task."""
    table = columns(task=task)
    reason, labels = table.task_reason, set(table.y if table.task == "classification" else ())
    if task is None and len(labels) > 2 and all(map(is_number, labels)):
        table = columns(task="regression")
        reason = (
            f"The values of {table.target_name!r} look like codes for classes, but the papers "
            "cover only two, so they were taken as numbers. For classes, use stablegd fit."
        )
        table.notices.append(reason)
    y = pd.Series(table.y, name=table.target_name)
    y.attrs["decimal"] = table.schema.decimal
    return table, y, reason


def _frame(values: Any, name: str) -> pd.DataFrame:
    """Return a copy whose unnamed columns are x0, x1 and so on."""
    values = values.to_pandas() if hasattr(values, "to_pandas") else without_tensor(values)
    try:
        frame = pd.DataFrame(values).copy()
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} is not a table ({error}). Pass one row per example.") from None
    if frame.empty:
        raise InputError(f"{name} is empty. Pass one row per example.")
    if isinstance(frame.columns, pd.RangeIndex):
        return frame.add_prefix("x") if name == "X" else frame.rename(columns={0: name})
    return frame.rename(columns=str)


def _target(y: Any, n_rows: int, task: str | None) -> tuple[Target, str]:
    if task not in (None, "regression", "classification"):
        raise InputError(f"task is {task!r}. Use 'regression', 'classification' or None.")
    if (table := _frame(y, "y")).shape != (n_rows, 1):
        raise InputError(f"y has shape {np.shape(y)}. Pass one value for each of {n_rows} rows.")
    name, column = table.columns[0], table.iloc[:, 0]
    if (missing := column.isna()).any():
        raise InputError(
            f"y is missing in row {np.argmax(missing)} (counting from 0). Fill in the value or "
            "drop the row."
        )
    if (count := column.nunique()) == 1:
        raise InputError("y is constant, so there is nothing to learn. Pass a target that varies.")
    if task == "regression" or (task is None and count > 2 and kind_of(column) == "number"):
        values = as_floats(column, "y")
        scale = NumericScale.standard(values, np.ones(n_rows))
        return Target(scale.apply(values)[:, None], Squared(), scale), name

    labels = column.astype(str)
    classes = sorted(labels.unique())
    # Labels that are numbers go in their order. A column from a file knows its decimal mark.
    mark = getattr(y, "attrs", {}).get("decimal") or "."
    numbers = read_numbers(np.array(classes, object), mark)[0]
    numeric = not np.isnan(numbers).any()
    if len(classes) > 2:
        remedy = f"Give {argument('task', 'regression')}, name" if numeric else "Name"
        raise InputError(
            f"The target {name!r} has {len(classes):,} classes, and the papers cover a number or "
            f"two classes. {remedy} another column with {argument('y')}, or use "
            f"{argument('StableClassifier')}."
        )
    if numeric and numbers[0] > numbers[1]:
        classes.reverse()
    signs = np.where(labels == classes[1], 1.0, -1.0)
    return Target(signs[:, None], Logistic(), classes=np.array(classes, object)), name
