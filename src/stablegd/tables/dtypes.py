"""Decide a column's type, for the commands and the estimators alike, and read it as that type."""

import datetime
import decimal
import numbers
import re
from typing import Literal

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from stablegd.base.arrays import Floats, Mask
from stablegd.base.errors import InputError
from stablegd.tables.cells import date_parts, is_number, read_numbers
from stablegd.tables.spelling import MISSING_WORDS, TRUTH, Texts, each, is_absent

Kind = Literal["number", "date", "text"]
# More different numbers than this are a measurement, not codes for categories.
MOST_CODES = 20

_NUMBERS = (numbers.Real, decimal.Decimal, np.bool_, datetime.timedelta)
_DATES = (datetime.date, np.datetime64, pd.Period)


def kind_of(column: pd.Series, *, in_file: bool = False) -> Kind:
    """Go by the dtype or, for objects, by the cells. Booleans and durations are numbers.

    A caller's strings are text unless all are ISO dates. In a file, strings may spell anything.
    """
    if isinstance(column.dtype, pd.CategoricalDtype):
        return "text"
    types = set(map(type, column.dropna().to_numpy())) if column.dtype.kind in "OUS" else set()
    if column.dtype.kind == "M" or (types and all(issubclass(cell, _DATES) for cell in types)):
        return "date"
    if all(issubclass(cell, _NUMBERS) for cell in types):
        return "number"
    if in_file:
        return _kind_of_texts(column.value_counts(sort=False))
    cells = column[each(str.strip, texts_of(column))]
    return "date" if len(cells) and are_dates(cells).all() else "text"


def _kind_of_texts(found: pd.Series) -> Kind:
    """Numbers with a few stray words count as numbers, so that the words are reported."""
    # A few hundred evenly spaced cells are enough to tell a column of thousands.
    found = found.iloc[:: max(1, len(found) // 200)]
    cells = texts_of(found.index.to_series())
    present = each(lambda cell: cell and cell.casefold() not in MISSING_WORDS, cells)
    cells, counts = cells[present], found.to_numpy()[present]
    if 2 * counts[each(date_parts, cells)].sum() > counts.sum():
        return "date"
    limits = each(re.compile("[<≤>≥]").match, cells)
    plain = each(is_number, cells) & ~limits
    many, values = plain.sum() > MOST_CODES, counts[plain].sum()
    # Codes such as 1, 2, 3 and >3 recur, and measurements seldom do.
    measured = many or values < 2 * plain.sum()
    limits &= measured or any(re.search(r"\d[.,]\d", cell) for cell in cells[plain])
    words = counts[~(plain | limits | (each(is_absent, cells) & (plain.sum() > 1)))]
    # Such as 6 months and 2 years, shifts at 6:00 and 14:30, titres of 1:10, or yes and 0
    units = {unit for mark in ".," for unit in read_numbers(cells, mark)[1]} - {""}
    slots = all(re.fullmatch(r"\d+:\d[05]", cell) for cell in cells)
    booleans = len(words) and all(cell.casefold() in TRUTH for cell in cells)
    if words.sum() >= values or (not many and (len(units) > 1 or slots or booleans)):
        return "text"
    few_words = words.sum() <= max(1, counts.sum() // 10)
    return "number" if few_words or (measured and len(words) <= MOST_CODES) else "text"


def are_dates(column: pd.Series) -> Mask:
    """Say which cells are dates, or strings that spell a real date as ISO 8601 does."""
    likely = [isinstance(c, _DATES) or bool(date_parts(str(c).strip())) for c in column]
    return np.where(likely, ~np.isnat(moments_of(column)), False)


def numbers_of(column: pd.Series) -> Floats:
    """Return finite numbers, with NaN for missing cells. A duration is in seconds."""
    if column.dtype.kind == "c":
        raise InputError(f"Complex data not supported: give {column.name!r} real numbers.")
    if column.dtype.kind in "biuf":
        values = column.to_numpy(dtype=np.float64, na_value=np.nan)
    else:
        values = np.full(len(column), np.nan)
        for row, cell in enumerate(column.astype(object).where(column.notna(), np.nan)):
            lasts = isinstance(cell, datetime.timedelta | np.timedelta64)
            try:
                values[row] = pd.Timedelta(cell).total_seconds() if lasts else float(cell)
            except (TypeError, ValueError, OverflowError):
                _refuse(column, np.arange(len(column)) == row, "a number")
    _refuse(column, np.isinf(values), "a finite number")
    return values


def seconds_of(column: pd.Series) -> Floats:
    """Return seconds since 1970, with NaN for missing cells. A time without a zone is in UTC."""
    if (missing := np.isnat(moments := moments_of(column))).any():
        _refuse(column, missing & each(str.strip, texts_of(column)), "a date")
    return np.where(missing, np.nan, moments.astype(np.int64) / 1e6)


def texts_of(column: pd.Series) -> Texts:
    """Return strings, with "" for missing cells."""
    cells = np.where(column.isna(), "", column.to_numpy(object))
    return cells if infer_dtype(cells) == "string" else np.array([*map(text_of, cells)], object)


def text_of(cell: object) -> str:
    # One missing cell turns a column of whole numbers into floats, so 3.0 must match 3.
    whole = isinstance(cell, float | np.floating) and cell.is_integer()
    return f"{cell:.0f}" if whole else str(cell)


def moments_of(cells: pd.Series) -> np.ndarray:
    if cells.dtype.kind != "M":
        # pandas would read a bare number as nanoseconds.
        kept = [c.start_time if isinstance(c, pd.Period) else c for c in cells]
        cells = pd.Series([str(c).strip() if isinstance(c, (str, *_DATES)) else "" for c in kept])
    moments = pd.to_datetime(cells, errors="coerce", utc=True, format="ISO8601")
    return moments.dt.tz_localize(None).to_numpy().astype("datetime64[us]")


def _refuse(column: pd.Series, wrong: Mask, wanted: str) -> None:
    for row in np.flatnonzero(wrong)[:1]:
        raise InputError(
            f"Column {column.name!r} has {str(column.iloc[row])!r} in row {row} (counting from 0), "
            f"where it needs {wanted}. Correct the cell, or mark it as missing."
        )
