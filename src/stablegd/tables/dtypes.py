"""Read a pandas column of any dtype as numbers, dates or texts. Rows count from 0."""

import datetime
import decimal
import numbers
import re
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stablegd.base.arrays import Floats
from stablegd.base.errors import InputError

Kind = Literal["number", "date", "text"]

_NUMBERS = (numbers.Real, decimal.Decimal, np.bool_, datetime.timedelta)
_DATES = (datetime.date, np.datetime64)
# A day with an optional time, or a month of a year that could hardly be a part number.
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d.*)?|(1[5-9]|2[01])\d\d-\d\d")


def kind_of(column: pd.Series) -> Kind:
    """Go by the dtype or, for objects, by the cells.

    Booleans and durations are numbers. Strings are dates if all but the blank ones are ISO dates.
    """
    if isinstance(column.dtype, pd.CategoricalDtype):
        return "text"
    if column.dtype.kind == "M" or isinstance(column.dtype, pd.PeriodDtype):
        return "date"
    if column.dtype.kind in "biufcm":
        return "number"
    types = set(map(type, column.dropna()))
    if all(issubclass(cell, _NUMBERS) for cell in types):
        return "number"
    if all(issubclass(cell, _DATES) for cell in types):
        return "date"
    cells = column[~_blank(column)]
    return (
        "date"
        if len(cells) and all(map(_looks_like_date, cells)) and are_dates(cells).all()
        else "text"
    )


def are_dates(column: pd.Series) -> NDArray[np.bool_]:
    """Say which cells are dates, or strings that spell a real date as ISO 8601 does."""
    likely = np.array([_looks_like_date(cell) for cell in column], bool)
    return np.asarray(_parse_dates(column.astype(object).where(likely, None)).notna())


def numbers_of(column: pd.Series) -> Floats:
    """Return finite numbers, with NaN for missing cells. A duration is in seconds."""
    if column.dtype.kind == "c":
        raise InputError(f"Complex data not supported: give {column.name!r} real numbers.")
    if column.dtype.kind in "biuf":
        values = column.to_numpy(dtype=np.float64, na_value=np.nan)
    else:
        values = np.full(len(column), np.nan)
        for row, (cell, missing) in enumerate(zip(column, column.isna(), strict=True)):
            try:
                values[row] = np.nan if missing else _number(cell)
            except (TypeError, ValueError, OverflowError):
                raise _wrong_cell(column, row, "a number") from None
    if np.isinf(values).any():
        raise _wrong_cell(column, int(np.argmax(np.isinf(values))), "a finite number")
    return values


def seconds_of(column: pd.Series) -> Floats:
    """Return seconds since 1970, with NaN for missing cells. A time without a zone is in UTC."""
    if isinstance(column.dtype, pd.PeriodDtype):
        column = column.dt.to_timestamp()
    cells = column
    if not pd.api.types.is_datetime64_any_dtype(column):
        # pandas would read a bare number as nanoseconds.
        cells = column.astype(object)
        cells = cells.where(np.array([isinstance(cell, (str, *_DATES)) for cell in cells]), None)
    dates = _parse_dates(cells)
    missing = dates.isna().to_numpy()
    if missing.any() and (wrong := missing & ~_blank(column)).any():
        raise _wrong_cell(column, int(np.argmax(wrong)), "a date")
    ticks = dates.dt.tz_localize(None).to_numpy().astype("datetime64[us]").astype(np.int64)
    return np.where(missing, np.nan, ticks / 1e6)


def texts_of(column: pd.Series) -> NDArray[Any]:
    """Return strings, with "" for missing cells."""
    cells = zip(column.astype(object), column.isna(), strict=True)
    return np.array(["" if missing else _text(cell) for cell, missing in cells], dtype=object)


def _blank(column: pd.Series) -> NDArray[np.bool_]:
    spaces = np.array([isinstance(cell, str) and not cell.strip() for cell in column], bool)
    return np.asarray(spaces | column.isna().to_numpy())


def _looks_like_date(cell: object) -> bool:
    if isinstance(cell, str):
        return _ISO_DATE.fullmatch(cell.strip()) is not None
    return isinstance(cell, _DATES)


def _parse_dates(cells: pd.Series) -> pd.Series:
    if cells.dtype == object:
        stripped = [cell.strip() if isinstance(cell, str) else cell for cell in cells]
        cells = pd.Series(stripped, dtype=object)
    return pd.to_datetime(cells, errors="coerce", utc=True, format="ISO8601")


def _number(cell: Any) -> float:
    if isinstance(cell, datetime.timedelta | np.timedelta64):
        return pd.Timedelta(cell).total_seconds()
    return float(cell)


def _text(cell: object) -> str:
    # One missing cell turns a column of whole numbers into floats, so 3.0 must match 3.
    whole = isinstance(cell, float | np.floating) and float(cell).is_integer()
    return f"{cell:.0f}" if whole else str(cell)


def _wrong_cell(column: pd.Series, row: int, wanted: str) -> InputError:
    return InputError(
        f"Column {column.name!r} has {str(column.iloc[row])!r} in row {row} (counting from 0), "
        f"where it needs {wanted}. Correct the cell, or mark it as missing."
    )
