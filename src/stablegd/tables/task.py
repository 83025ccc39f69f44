"""Turn a table into a task: typed inputs, a target, and what was set aside."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from stablegd.base.arrays import Indices, choose
from stablegd.report.words import listed
from stablegd.tables.columns import Column, as_frame
from stablegd.tables.dtypes import Kind
from stablegd.tables.identifiers import IDENTIFIER, INDEX, ROW_NUMBER, names_an_id, read_input
from stablegd.tables.options import TrainingSchema
from stablegd.tables.spelling import Texts
from stablegd.tables.table import Table
from stablegd.tables.target import Task, read_target, unfit_target

MIN_ROWS = 10
_TASKS: dict[str, Task] = {"regression": "regression", "classification": "classification"}


@dataclass(frozen=True)
class Prepared:
    """A table ready for training. Every array has one entry for each row that has a target.

    Attributes:
        frame: The inputs in use: numbers, dates or categories. The index is each row's line.
        y: Floats, or for classes the labels as the file spells them.
        given: The target's text.
        ids: The text of the column `id_name`, which names the rows.
        groups: A number for each row, equal within a group. None to look for them, or False.
        set_aside: For each column that is neither an input nor the target, the reason.
        notices: All that was decided, in reading the file too.
        schema: What `read_file` needs in order to read a file to predict like this one.
        times: The column of dates or numbers that puts the rows in order. None or False likewise.
        labels: The text of the identifiers, which are no inputs but may say which rows belong
            together.
    """

    source: str
    frame: pd.DataFrame
    target_name: str
    y: np.ndarray
    given: Texts
    task: Task
    task_reason: str
    lines: Indices
    id_name: str | None
    ids: Texts | None
    groups: Indices | Literal[False] | None
    set_aside: dict[str, str]
    notices: list[str]
    schema: TrainingSchema
    times: "pd.Series[Any] | Literal[False] | None"
    labels: dict[str, Texts]

    def to_pandas(self) -> pd.DataFrame:
        """Return the inputs, so that an estimator can take this as its X."""
        return self.frame


def prepare(
    table: Table,
    *,
    target: str | None = None,
    other_targets: Collection[str] = (),
    task: str | None = None,
    drop: Collection[str] = (),
    id_column: str | None = None,
    groups: str | None = None,
    time: str | None = None,
    categorical: Collection[str] = (),
    keep: Collection[str] = (),
) -> Prepared:
    """Choose and convert the columns. The arguments are the flags of `stablegd fit`."""
    table.check(len(table.cells), "rows to train on")
    if len(table.names) < 2:
        raise table.error("has one column. If it has more, give --separator.")
    dropped, as_text, kept = map(table.find_all, (drop, categorical, keep))
    no_groups, no_time = (
        n is not None and n.lower() == "none" and not table.matches(n) for n in (groups, time)
    )
    asked_for = id_column, None if no_groups else groups, None if no_time else time
    id_name, group_name, time_name = (n and table.find(n) for n in asked_for)
    aside = dict.fromkeys(dropped, "it was dropped")
    aside |= dict.fromkeys(other_targets, "it is another target")
    roles = {group_name: "it gives the groups", id_name: "it names the rows"}
    aside |= {name: role for name, role in roles.items() if name}
    taken = {time_name: "it gives the times"} | {**aside}
    free = [name for name in table.names if name not in taken] or table.names
    if (name := free[-1] if target is None else table.find(target)) in taken:
        raise unfit_target(name, f"cannot be the target, since {taken[name]}.")
    asked = choose(task, _TASKS, "--task") if task else None
    asked = asked or ("classification" if name in as_text else None)

    table = replace(table, notices=(notices := table.notices.copy()))
    y, task, reason = read_target(Column(table, name), asked, name in kept)
    if (blank := pd.isna(y)).any():
        lines = listed(table.lines[blank])
        notices.append(f"Skipped {blank.sum():,} row(s) with no {name!r}, on line(s) {lines}.")
        table, y = replace(table, cells=table.cells[~blank]), y[~blank]
    if len(y) < MIN_ROWS:
        raise table.error(f"has too few rows: {len(y)} with a {name!r}. Give at least {MIN_ROWS}.")
    if (count := len(pd.unique(y))) == 1:
        raise unfit_target(name, "is constant, so there is nothing to learn.")
    table.check(count if task == "classification" else 0, "classes", f" in {name!r}")
    if target is None and task == "regression" and names_an_id(name):
        raise unfit_target(name, "is the last column, but looks like an identifier.")

    inputs, units = {}, dict[str, str]()
    for other in [other for other in table.names if other not in aside and other != name]:
        values, why = read_input(column := Column(table, other), other in as_text, other in kept)
        if why is None:
            inputs[other] = values
            units |= {} if column.unit is None else {other: column.unit}
        else:
            aside[other] = why
    if not inputs:
        reasons = " ".join(f"Set {c!r} aside: {why}." for c, why in [*aside.items()][:5])
        raise table.error(f"has no usable input. {reasons} Add one, or give --keep.")
    found = [c for c, why in aside.items() if why in (INDEX, ROW_NUMBER, IDENTIFIER)]
    id_name = id_name or min(found, key=lambda c: not table.cells[c].is_unique, default=None)
    categories = {c: sorted(set(v) - {None}) for c, v in inputs.items() if v.dtype == object}
    read = table.options
    habits = read.separator, read.decimal, read.dates, [*read.missing], units
    return Prepared(
        table.source,
        as_frame(inputs, table),
        name,
        y,
        table.text(name),
        task,
        reason,
        table.lines,
        id_name,
        table.text(id_name) if id_name else None,
        _group_numbers(Column(table, group_name)) if group_name else False if no_groups else None,
        aside,
        notices,
        TrainingSchema(table.names, name, categories, *habits),
        _times(Column(table, time_name)) if time_name else False if no_time else None,
        {
            c: table.text(c)
            for c, why in aside.items()
            if c not in (*dropped, *other_targets, group_name)
        },
    )


def new_rows(table: Table, kinds: Mapping[str, Kind]) -> pd.DataFrame:
    """Return a model's inputs from a table to predict. What was decided joins `table.notices`."""
    # A column that is another input by its exact name cannot stand in for this one.
    found = {n: [c for c in table.matches(n) if c == n or c not in kinds] for n in kinds}
    if lacking := [name for name, alike in found.items() if not alike]:
        remedy = f"Add it, even if empty, or rename one of {listed(table.names, 10)}."
        raise table.error(f"has no column {listed(lacking, 10)}, which the model needs. {remedy}")
    inputs, extra = {}, set(table.names) - set(table.schema.columns)
    for name, (given, *rivals) in found.items():
        if rivals or f"{given} (2)" in extra:
            raise table.error(f"has two columns that may be {name!r}. Rename one.")
        inputs[name] = Column(table, given, trained_as=name).read(kinds[name])
    return as_frame(inputs, table)


def _group_numbers(column: Column) -> Indices:
    numbers, distinct = pd.factorize(column.categories())
    if (alone := numbers < 0).any():
        numbers[alone] = len(distinct) + np.arange(alone.sum())
        column.tell(f"{alone.sum():,} row(s) have no value, so each is a group of its own")
    return numbers


def _times(column: Column) -> "pd.Series[Any]":
    if column.kind == "text":
        raise column.table.error(f"has text in {column.name!r}, and --time needs dates or numbers.")
    if blank := listed(column.table.lines[pd.isna(times := column.read(column.kind))]):
        raise column.table.error(f"has no {column.name!r} on line(s) {blank}. --time needs one.")
    return pd.Series(times, name=column.name)
