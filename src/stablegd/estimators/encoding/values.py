"""Read a column of the caller's X as the same cells would be read in a file."""

import datetime
from typing import Any

import numpy as np
import pandas as pd

from stablegd.base.arrays import Floats, Mask
from stablegd.base.errors import InputError
from stablegd.tables.cells import date_orders, date_parts, read_dates, read_number
from stablegd.tables.dtypes import MOST_CODES, kind_of, moments_of, texts_of
from stablegd.tables.identifiers import (
    IDENTIFIER,
    ROW_NUMBER,
    names_an_id,
    why_not_categories,
    why_not_numbers,
)
from stablegd.tables.options import DAY_FIRST
from stablegd.tables.spelling import each, is_absent

_FEWEST_ROWS = 10


def numbers_of(column: pd.Series) -> Floats:
    """Return finite numbers, with NaN for missing cells. A duration or a time is in seconds."""
    if column.dtype.kind == "c":
        raise InputError(f"Complex data not supported: give {column.name!r} real numbers.")
    if column.dtype.kind in "biuf":
        values = column.to_numpy(dtype=np.float64, na_value=np.nan)
    else:
        values, units = np.full(len(column), np.nan), np.full(len(column), "", object)
        for row, cell in enumerate(column.astype(object).where(column.notna(), np.nan)):
            try:
                values[row], units[row] = _number(cell)
            except (TypeError, ValueError, OverflowError):
                _refuse(column, np.arange(len(column)) == row, "a number")
        if len(marked := units[np.abs(values) > 0]):
            _refuse(column, (units != marked[0]) & (np.abs(values) > 0), "the unit of the rest")
    _refuse(column, np.isinf(values), "a finite number")
    return values


def _number(cell: Any) -> tuple[float, str]:
    """Return a cell's value and its unit."""
    if isinstance(cell, datetime.timedelta | np.timedelta64 | datetime.time):
        return pd.Timedelta(
            str(cell) if isinstance(cell, datetime.time) else cell
        ).total_seconds(), ""
    if not isinstance(cell, str):
        return float(cell), ""
    value, unit = read_number(cell.strip(), ".")
    if np.isnan(value) and not is_absent(cell.strip()):
        raise ValueError(cell)
    return value, unit.strip(":")


def date_order(column: pd.Series) -> str | None:
    """Return whether dates that are text have the day or the month first, if they have either."""
    texts = [] if column.dtype.kind == "M" else [cell.strip() for cell in set(texts_of(column))]
    if not any("a" in date_parts(cell) for cell in texts):
        return None
    if len(orders := date_orders(texts)) != 1:
        raise InputError(
            f"The dates in {column.name!r} may have the day or the month first. Convert them with "
            "pandas.to_datetime, and give its format."
        )
    return orders.pop()


def seconds_of(column: pd.Series, order: str | None = None) -> Floats:
    """Return seconds since 1970, with NaN for missing cells. A time without a zone is in UTC."""
    if (missing := np.isnat(moments := moments_of(column))).any():
        texts = each(str.strip, texts_of(column), object)
        readable = missing & each(lambda cell: order or "a" not in date_parts(cell), texts)
        moments[readable] = read_dates(texts[readable], order or DAY_FIRST)
        _refuse(column, (missing := np.isnat(moments)) & ~each(is_absent, texts), "a date")
    return np.where(missing, np.nan, moments.astype(np.int64) / 1e6)


def identifiers_in(frame: pd.DataFrame, by_name_only: bool = False) -> dict[str, str]:
    """Return the columns of a caller's X that the reader would take for identifiers, with why."""
    found = {}
    for place, (name, cells) in enumerate(frame.items()):
        name, kind, why = str(name), kind_of(cells), None
        if (
            kind == "number"
            and ":" not in str(cells.iloc[0])
            and len(values := numbers_of(cells)) >= _FEWEST_ROWS
        ):
            values = values[~np.isnan(values)]
            if names_an_id(name) and not (values % 1).any() and len(set(values)) > MOST_CODES:
                why = IDENTIFIER
            elif frame.shape[1] > 1 and len(values) >= _FEWEST_ROWS and not by_name_only:
                why = why_not_numbers(name, values, place == 0)
        elif kind == "text" and len(cells) >= _FEWEST_ROWS and any(texts := texts_of(cells)):
            why = why_not_categories(name, np.where(texts == "", np.array(None), texts))
        if why in (IDENTIFIER, ROW_NUMBER):
            found[name] = why
    return found


def _refuse(column: pd.Series, wrong: Mask, wanted: str) -> None:
    for row in np.flatnonzero(wrong)[:1]:
        raise InputError(
            f"Column {column.name!r} has {str(column.iloc[row])!r} in row {row} (counting from 0), "
            f"where it needs {wanted}. Correct the cell or mark it as missing. For categories, "
            "give the column that dtype."
        )
