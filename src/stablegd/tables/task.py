"""Turn a table of text into a task: typed inputs, a target, and what was set aside."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stablegd.base.arrays import Indices, choose
from stablegd.base.errors import InputError
from stablegd.tables import identifiers
from stablegd.tables.categories import as_categories, as_known_categories
from stablegd.tables.dtypes import Kind, kind_of
from stablegd.tables.inputs import read_input
from stablegd.tables.limits import MAX_TRAINING_ROWS
from stablegd.tables.options import TrainingSchema
from stablegd.tables.spelling import Texts, listed, truth
from stablegd.tables.table import Table
from stablegd.tables.target import Task, check_target, read_target
from stablegd.tables.values import (
    Column,
    as_dates,
    as_numbers,
    kind_of as kind_of_cells,
    require_unit,
    unit_of,
)

MIN_ROWS = 10
_TASKS: dict[str, Task] = {"regression": "regression", "classification": "classification"}
_NAMES_ROWS = (identifiers.ROW_NUMBER, identifiers.IDENTIFIER)


@dataclass(frozen=True)
class Prepared:
    """A table ready for training. Every array has one entry for each row that has a target.

    Attributes:
        frame: The inputs in use: float64 with NaN, datetime64 with NaT, or strings with None.
        y: Floats, or for classes the labels as the file spells them.
        given: The target's text.
        ids: The text of the column `id_name`, which names the rows.
        groups: A number for each row, equal within a group.
        set_aside: For each column that is neither an input nor the target, the reason.
        notices: All that was decided, in reading the file too.
        schema: What `read_table` needs in order to read a file to predict like this one.
        times: The dates or numbers of the column `time_name`, which puts the rows in order.
    """

    source: str
    frame: pd.DataFrame
    target_name: str
    y: NDArray[Any]
    given: Texts
    task: Task
    task_reason: str
    lines: Indices
    id_name: str | None
    ids: Texts | None
    groups: Indices | None
    set_aside: dict[str, str]
    notices: list[str]
    schema: TrainingSchema
    time_name: str | None = None
    times: NDArray[Any] | None = None


def prepare(
    table: Table,
    *,
    target: str | None = None,
    task: str | None = None,
    drop: Collection[str] = (),
    id_column: str | None = None,
    groups: str | None = None,
    time: str | None = None,
    categorical: Collection[str] = (),
    keep: Collection[str] = (),
) -> Prepared:
    """Choose and convert the columns. The target defaults to the last one without another role.

    Args:
        time: A column that puts the rows in order. It stays an input, unless it has another role.
        categorical: Columns to read as categories, although they hold numbers or dates.
        keep: Columns to use with their spellings as written, although they look like IDs or text.
    """
    _check_size(table)
    dropped, as_text, kept = (_find_all(table, names) for names in (drop, categorical, keep))
    roles = dict.fromkeys(dropped, "it was dropped")
    id_name, group_name = (None if n is None else table.find(n) for n in (id_column, groups))
    for column, role in ((group_name, "it gives the groups"), (id_name, "it names the rows")):
        roles |= {} if column is None else {column: role}
    time_name = None if time is None else table.find(time)
    clock = {} if time_name is None else {time_name: "it gives the times"}
    name = _target_name(table, target, clock | roles)
    asked = None if task is None else choose(task, _TASKS, "--task")
    asked = asked or ("classification" if name in as_text else None)
    read = read_target(table, name, asked, as_written=name in kept)

    notices, labelled = [*table.notices, *read.notices], ~pd.isna(read.values)
    if not labelled.all():
        notices.append(
            f"Skipped {(~labelled).sum():,} row(s) with no value for {name!r}, on line(s) "
            f"{listed(table.lines[~labelled])}."
        )
        table = table.keep_rows(np.flatnonzero(labelled))
    if len(table.lines) < MIN_ROWS:
        raise InputError(
            f"{table.source} has too few rows: {len(table.lines)} with a value for {name!r}. "
            f"Give at least {MIN_ROWS}."
        )
    y = read.values[labelled]
    check_target(name, y, read.task)
    if target is None and y.dtype != object and identifiers.names_an_id(name):
        raise InputError(
            f"The last column, {name!r}, looks like an identifier. Name the column to predict "
            "with --target."
        )

    inputs, set_aside = {}, {}
    for column in table.names:
        if column in roles:
            set_aside[column] = roles[column]
        elif column != name:
            values, reason, said = read_input(table, column, column in as_text, column in kept)
            if reason is None:
                inputs[column] = values
                notices += said
            else:
                set_aside[column] = reason
                notices.append(" ".join([f"Set {column!r} aside: {reason}.", *said]))
    if not inputs:
        reasons = " ".join(f"Set {c!r} aside: {why}." for c, why in list(set_aside.items())[:5])
        raise InputError(
            f"{table.source} has no usable input column. {reasons} Add a column of numbers or "
            "categories that varies, or name one with --keep."
        )
    if id_name is None:
        found = [column for column, reason in set_aside.items() if reason in _NAMES_ROWS]
        id_name = min(found, key=lambda column: not table.cells[column].is_unique, default=None)
    return Prepared(
        table.source,
        _frame(inputs),
        name,
        y,
        table.text(name),
        read.task,
        read.reason,
        table.lines,
        id_name,
        None if id_name is None else table.text(id_name),
        None if group_name is None else _group_numbers(table, group_name, notices),
        set_aside,
        notices,
        _schema(table, name, inputs),
        time_name,
        None if time_name is None else _times(table, time_name, notices),
    )


def new_rows(table: Table, kinds: Mapping[str, Kind]) -> pd.DataFrame:
    """Return a model's inputs from a table to predict. What was decided joins `table.notices`."""
    found = {name: table.matches(name) for name in kinds}
    # A column that is another input by its exact name cannot stand in for this one.
    found = {
        name: [c for c in alike if c == name or c not in kinds] for name, alike in found.items()
    }
    if lacking := [name for name, alike in found.items() if not alike]:
        raise InputError(
            f"{table.source} has no column {listed(lacking, 10)}, which the model needs. It has "
            f"{listed(table.names, 10)}. Add or rename the column; its cells may be empty."
        )
    inputs: dict[str, NDArray[Any]] = {}
    for name, (column, *rivals) in found.items():
        if rivals or (
            f"{column} (2)" in table.names and f"{column} (2)" not in table.schema.columns
        ):
            raise InputError(f"{table.source} has two columns that may be {name!r}. Rename one.")
        if kinds[name] == "text":
            known = table.schema.categories.get(name, ())
            inputs[name], notices = as_known_categories(table, column, known)
        elif kinds[name] == "date":
            inputs[name], notices = as_dates(Column.of(table, column))
        else:
            cells = _booleans_as_digits(Column.of(table, column))
            inputs[name], notices = as_numbers(cells)
            # A sheet holds a percentage as its fraction, which needs no sign.
            if name in table.schema.units and column not in table.typed:
                require_unit(cells, table.schema.units[name])
        table.notices.extend(notices)
    return _frame(inputs)


def _check_size(table: Table) -> None:
    if len(table.lines) > MAX_TRAINING_ROWS:
        raise InputError(
            f"{table.source} has {len(table.lines):,} rows, and the limit for training is "
            f"{MAX_TRAINING_ROWS:,}. Use a random sample of them."
        )
    if len(table.names) < 2:
        raise InputError(
            f"{table.source} has one column, and at least one input and a target are needed. If "
            "it has more, name the character between them with --separator."
        )


def _find_all(table: Table, names: Collection[str]) -> list[str]:
    """An entry that is no column's name may be several names between commas."""
    parts = ([name] if table.matches(name) else name.split(",") for name in names)
    return [table.find(name) for part in parts for name in part]


def _target_name(table: Table, target: str | None, roles: Mapping[str, str]) -> str:
    free = [name for name in table.names if name not in roles] or table.names
    name = free[-1] if target is None else table.find(target)
    if name in roles:
        raise InputError(
            f"{name!r} cannot be the target, since {roles[name]}. Name different columns with "
            "--target, --drop, --id, --groups and --time."
        )
    return name


def _group_numbers(table: Table, name: str, notices: list[str]) -> Indices:
    labels, said = as_categories(table, name)
    numbers, distinct = pd.factorize(labels)
    notices += said
    if (alone := numbers < 0).any():
        numbers[alone] = len(distinct) + np.arange(alone.sum())
        notices.append(f"{alone.sum():,} row(s) have no {name!r}, so each is a group of its own.")
    return numbers


def _times(table: Table, name: str, notices: list[str]) -> NDArray[Any]:
    column = Column.of(table, name)
    if (kind := kind_of_cells(column)) == "text":
        raise InputError(
            f"--time needs dates or numbers, and {name!r} holds text such as "
            f"{listed(table.text(name), 1)}. Name another column, or write dates as 2024-03-01."
        )
    times, said = as_dates(column) if kind == "date" else as_numbers(column)
    if (missing := pd.isna(times)).any():
        raise InputError(
            f"{table.source} has no {name!r} on line(s) {listed(table.lines[missing])}, and --time "
            "needs one for every row. Fill them in, or remove those rows."
        )
    notices += [notice for notice in said if notice not in notices]
    return times


def _booleans_as_digits(column: Column) -> Column:
    cells = [cell if (said := truth(cell)) is None else str(int(said)) for cell in column.cells]
    if set(cells) <= {"0", "1"}:
        column.cells[:] = cells
    return column


def _frame(inputs: Mapping[str, NDArray[Any]]) -> pd.DataFrame:
    # Left to itself, pandas would turn strings with None into its own type with NaN.
    frame = pd.DataFrame({name: pd.Series(v, dtype=v.dtype) for name, v in inputs.items()})
    # Categories that are spelt as dates must not be read as dates again.
    dated = [
        name for name, v in inputs.items() if v.dtype == object and kind_of(frame[name]) == "date"
    ]
    return frame.astype(dict.fromkeys(dated, "category"))


def _schema(table: Table, target: str, inputs: Mapping[str, NDArray[Any]]) -> TrainingSchema:
    categories = {
        name: sorted(set(values) - {None})
        for name, values in inputs.items()
        if values.dtype == object
    }
    units = {
        name: unit_of(Column.of(table, name))
        for name, values in inputs.items()
        if values.dtype.kind == "f" and name not in table.typed
    }
    read = table.options
    conventions = read.separator, read.decimal, read.dates, [*read.missing]
    return TrainingSchema(table.names, target, categories, *conventions, units)
