"""Decide a column's type, for the commands and the estimators alike."""

import datetime
import decimal
import numbers
import re
from typing import Literal

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from stablegd.tables.cells import date_parts, is_number, read_numbers
from stablegd.tables.spelling import MISSING_WORDS, TRUTH, Texts, each, is_absent

Kind = Literal["number", "date", "text"]
# More different numbers than this are a measurement, not codes for categories.
MOST_CODES = 20

_NUMBERS = (numbers.Real, decimal.Decimal, np.bool_, datetime.timedelta, datetime.time)
_DATES = (datetime.date, np.datetime64, pd.Period)


def kind_of(column: pd.Series, *, in_file: bool = False) -> Kind:
    """Go by the dtype or, for objects, by the cells. Booleans, durations and times are numbers.

    Strings are what they would be in a file. A caller's that have leading zeros stay codes.
    """
    if isinstance(column.dtype, pd.CategoricalDtype):
        return "text"
    types = set(map(type, column.dropna().to_numpy())) if column.dtype.kind in "OUS" else set()
    if column.dtype.kind == "M" or (types and all(issubclass(cell, _DATES) for cell in types)):
        return "date"
    if all(issubclass(cell, _NUMBERS) for cell in types):
        return "number"
    texts = column if in_file else pd.Series(texts_of(column)).str.strip()
    counts = texts.value_counts(sort=False)
    codes = not in_file and (counts.index.str.fullmatch(r"0\d+").any() or not any(counts.index))
    return "text" if codes else _kind_of_texts(counts)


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
