"""What `--test` and `--by` take from a file."""

from dataclasses import replace
from typing import Any

import pandas as pd

from stablegd.report.words import listed
from stablegd.tables.columns import Column
from stablegd.tables.dtypes import kind_of
from stablegd.tables.table import Table
from stablegd.tables.task import Prepared, new_rows


def subgroups_of(table: Table, name: str) -> "pd.Series[Any]":
    """Return a column's values by line."""
    column = Column(table, name)
    return pd.Series(column.read(column.kind), table.lines, name=name)


def test_rows(table: Table, data: Prepared, by: str | None) -> tuple[pd.DataFrame, Any]:
    """Return the rows that have the target, read as in training."""
    name, labels = data.target_name, sorted(set(data.y)) if data.task == "classification" else []
    if not table.matches(name):
        raise table.error(f"has no {name!r} to score against. Add it, or use stablegd predict.")
    categories = {**table.schema.categories, name: labels}
    table = replace(table, schema=replace(table.schema, categories=categories))
    y = Column(table, table.find(name), name).read("text" if labels else "number")
    if labels and (unknown := listed(sorted(set(y) - {None, *labels}))):
        raise table.error(
            f"has {unknown} as {name!r}, and training has only {listed(labels)}. Correct or empty "
            "those cells."
        )
    if not (known := ~pd.isna(y)).any():
        raise table.error(f"has no row with a {name!r}. Fill it in, or use stablegd predict.")
    if not known.all():
        table.notices.append(f"Skipped {(~known).sum():,} row(s) with no {name!r}.")
    frame = new_rows(table, {str(column): kind_of(cells) for column, cells in data.frame.items()})
    if by is not None and by not in frame and table.matches(by):
        frame[by] = subgroups_of(table, table.find(by)).to_numpy()
    return frame[known], y[known]
