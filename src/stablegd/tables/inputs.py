"""Read one input column as numbers, dates or categories, or find why it should be set aside."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stablegd.base.errors import InputError
from stablegd.tables.categories import as_categories
from stablegd.tables.identifiers import IDENTIFIER, names_an_id, why_not_categories, why_not_numbers
from stablegd.tables.limits import MAX_CATEGORIES
from stablegd.tables.numbers import is_number
from stablegd.tables.table import Table
from stablegd.tables.values import MOST_CODES, Column, as_dates, as_numbers, kind_of

# The values, the reason to set them aside if there is one, and notices.
Input = tuple[NDArray[Any], str | None, list[str]]

_READERS: dict[str, Callable[[Column, str], tuple[NDArray[Any], list[str]]]] = {
    "number": as_numbers,
    "date": as_dates,
}
_OTHERWISE = "Or name the column with --categorical or --drop."
_TO_USE_IT = "To use it, give --keep."


def read_input(table: Table, name: str, categorical: bool, kept: bool) -> Input:
    column = Column.of(table, name)
    kind = "text" if categorical else kind_of(column)
    if kind == "number" and not kept and names_an_id(name) and not _has_fractions(column):
        # Codes for a few sites or batches are categories.
        if len(column.cells) > MOST_CODES:
            return table.text(name), IDENTIFIER, [_TO_USE_IT]
        kind = "text"
    if kind == "text":
        return _read_text(column, categorical, kept)
    values, notices = _READERS[kind](column, _OTHERWISE)
    if (count := len(pd.unique(values[~pd.isna(values)]))) < 2:
        return values, "it is constant" if count else "it is empty", []
    # The only input of a table is meant as one, even if it runs 1, 2, 3.
    if kind == "date" or kept or len(table.names) == 2:
        return values, None, notices
    reason = why_not_numbers(name, values, is_first=name == table.names[0])
    return values, reason, [_TO_USE_IT] if reason else notices


def _read_text(column: Column, categorical: bool, kept: bool) -> Input:
    table, name = column.table, column.name
    values, notices = as_categories(table, name, as_written=kept)
    distinct = set(values)
    # One mark or none, as in a column of ticks, is two categories.
    if len(distinct) == 1:
        return values, "it is empty" if None in distinct else "it is constant", []
    count = len(distinct - {None})
    too_many = f"it has {count:,} categories, and the limit is {MAX_CATEGORIES:,}"
    if categorical or kept:
        if count > MAX_CATEGORIES:
            raise InputError(f"Cannot use {name!r}: {too_many}. Merge the rare ones, or drop it.")
        return values, None, notices
    if reason := why_not_categories(name, values):
        return values, reason, [_TO_USE_IT] if count <= MAX_CATEGORIES else []
    if count > MAX_CATEGORIES:
        return values, too_many, ["To use it, merge the rare ones."]
    words = column.by_row(np.array([not is_number(cell) for cell in column.cells], bool), False)
    if 0 < 2 * words.sum() < (column.places >= 0).sum():
        row = np.argmax(words)
        notices.append(
            f"{name!r} mixes numbers with words, such as {values[row]!r} on line "
            f"{table.lines[row]}, so it was read as categories. If a word marks a missing value, "
            "name it with --missing."
        )
    return values, None, notices


def _has_fractions(column: Column) -> bool:
    """An ID with fractions is an inner diameter, or the like."""
    return any("." in cell.removesuffix(".0") or "," in cell for cell in column.cells)
