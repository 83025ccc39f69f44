"""Read a column as numbers or dates, or find that it is text. Nothing doubtful is guessed."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stablegd.base.arrays import Floats, Indices
from stablegd.tables.dates import date_orders, is_date, read_date
from stablegd.tables.dtypes import Kind
from stablegd.tables.numbers import decimal_marks, is_number, read_numbers
from stablegd.tables.options import DAY_FIRST, MONTH_FIRST
from stablegd.tables.spelling import MISSING_WORDS, Mask, fold, listed, truth
from stablegd.tables.table import Table

# More different numbers than this are a measurement, not codes for categories.
MOST_CODES = 20
_SENTINELS = (-9999, -999, -99, 999, 9999, 99999)
_PROBED = 200


@dataclass(frozen=True)
class Column:
    """A column with each different cell once, so that each is read once.

    Attributes:
        cells: The different cells, without those that would be missing among numbers.
        places: For each row, its cell's place in `cells`, or −1.
        absent: The cells that were left out, but for the empty one.
    """

    table: Table
    name: str
    cells: list[str]
    places: Indices
    absent: list[str]

    @classmethod
    def of(cls, table: Table, name: str) -> Self:
        codes, distinct = pd.factorize(table.text(name))
        words = MISSING_WORDS | {"", *map(fold, table.options.missing)}
        present = np.array([cell.casefold() not in words for cell in distinct])
        places = np.where(present, np.cumsum(present) - 1, -1)[codes]
        return cls(
            table, name, list(distinct[present]), places, [*filter(None, distinct[~present])]
        )

    def by_row(self, values: NDArray[Any], fill: Any) -> NDArray[Any]:
        return np.append(values, np.array([fill], values.dtype))[self.places]

    def refuse(self, bad: Mask, why: str, remedy: str) -> None:
        if bad.any():
            raise self.table.bad_cells(self.name, self.by_row(bad, False), why, remedy)


def kind_of(column: Column) -> Kind:
    """A column of numbers with a few stray words counts as numbers, so that they are reported."""
    # Evenly spaced cells are enough to tell a column of thousands of different ones.
    probed = np.arange(len(column.cells))[:: max(1, len(column.cells) // _PROBED)]
    cells = [column.cells[place] for place in probed]
    counts = np.bincount(column.places + 1, minlength=len(column.cells) + 1)[1:][probed]
    if not cells:
        return "text"
    dates = np.array([is_date(cell) for cell in cells])
    if 2 * counts[dates].sum() > counts.sum():
        return "date"
    numbers = np.array([is_number(cell) for cell in cells])
    many, words = numbers.sum() > MOST_CODES, counts[~numbers].sum()
    units = {unit for mark in ".," for unit in read_numbers(cells, mark)[1]}
    if not many and len(units - {""}) > 1:
        return "text"  # such as 1st and 2nd, or 6 months and 2 years
    if all(truth(cell) is not None or cell in ("0", "1") for cell in cells) and words:
        return "text"
    few_words = words <= max(1, counts.sum() // 10) and words < counts.sum() - words
    # Codes such as 1, 2, 3 and 4+ recur, and measurements seldom do.
    scattered = words < counts.sum() - words < 2 * numbers.sum()
    measured = (many or scattered) and (~numbers).sum() <= MOST_CODES
    return "number" if few_words or measured else "text"


def as_numbers(column: Column, otherwise: str = "") -> tuple[Floats, list[str]]:
    """Return the numbers, with NaN for missing cells, and notices.

    Args:
        otherwise: A sentence on what else the user can do about a word among them.
    """
    name, cells, decimal = column.name, column.cells, _decimal_mark(column)
    values, units = read_numbers(cells, decimal)
    column.refuse(np.isinf(values), "is infinite", "Correct or empty the cell.")
    if (stray := np.isnan(values)).any():
        word = cells[np.argmax(stray)]
        if is_number(word):
            mark = "point" if decimal == "." else "comma"
            why, remedy = f"is not a number with a decimal {mark}", "Correct it, or give --decimal."
        else:
            why = "is not a number, unlike most of the column"
            remedy = f"Correct it, or give --missing {word[:40]!r} if it marks a missing value."
        column.refuse(stray, why, f"{remedy} {otherwise}".strip())

    notices = _unit_notices(column, values, units, otherwise)
    other = "," if decimal == "." else "."
    if other in "".join(cells):
        place = next(place for place, cell in enumerate(cells) if other in cell)
        notices.append(f"In {name!r}, read {cells[place]!r} as {values[place]:.15g}.")
    codes = read_numbers([code for code in column.table.options.missing if code], decimal)[0]
    numbers = column.by_row(np.where(np.isin(values, codes), np.nan, values), np.nan)
    return numbers, notices + _missing_notices(column) + _sentinel_notices(name, numbers)


def unit_of(column: Column) -> str:
    """Return the commonest sign or unit in a column of numbers, or "" if they are all bare."""
    units = Counter(filter(None, read_numbers(column.cells, _decimal_mark(column))[1]))
    return units.most_common(1)[0][0] if units else ""


def require_unit(column: Column, trained: str) -> None:
    """Refuse numbers in another unit than in training. Bare ones will do, except for per cent."""
    values, units = read_numbers(column.cells, _decimal_mark(column))
    odd = [u != trained and (bool(u and trained) or "%" in (u, trained)) for u in units]
    column.refuse(
        np.array(odd, dtype=bool) & (values != 0),
        f"differs from the training file, which had {repr(trained) if trained else 'bare numbers'}",
        "Write the column as it was written there.",
    )


def as_dates(column: Column, otherwise: str = "") -> tuple[NDArray[np.datetime64], list[str]]:
    """Return the dates, with NaT for missing cells, and notices."""
    order, orders = column.table.options.dates, date_orders(column.cells)
    if order is None and len(orders) == 1:
        order = orders.pop()
    remedy = f"Say which, with --dates {DAY_FIRST} or --dates {MONTH_FIRST}."
    moments = [read_date(cell, order) for cell in column.cells]
    if order is None:
        swapped = [
            moment if cell[:4].isdecimal() else read_date(cell, MONTH_FIRST)
            for cell, moment in zip(column.cells, moments, strict=True)
        ]
        differ = np.array([a != b for a, b in zip(moments, swapped, strict=True)])
        column.refuse(
            differ, "is in a column whose dates may have the day or the month first", remedy
        )
    stray = np.array([moment is None for moment in moments], dtype=bool)
    if stray.any():
        word = column.cells[np.argmax(stray)]
        why = (
            f"is not a {order} date"
            if is_date(word)
            else "is not a date, unlike most of the column"
        )
        remedy = f"Correct it, or give --missing {word[:40]!r} if it marks a missing value."
        column.refuse(stray, why, f"{remedy} {otherwise}".strip())
    notices = _missing_notices(column)
    for cell, moment in zip(column.cells[:_PROBED], moments, strict=False):
        if not cell[:4].isdecimal() and read_date(cell, DAY_FIRST) != read_date(cell, MONTH_FIRST):
            notices.append(f"In {column.name!r}, read {cell!r} as {moment:%Y-%m-%d}.")
            break
    dates = pd.DatetimeIndex(moments, dtype="datetime64[us]").to_numpy()
    return column.by_row(dates, np.datetime64("NaT")), notices


def _decimal_mark(column: Column) -> str:
    options, cells = column.table.options, column.cells
    joined = "".join(cells)
    if column.name in column.table.typed or ("," not in joined and "." not in joined):
        return "."
    if options.decimal:
        return options.decimal
    if marks := decimal_marks(cells):
        # Where cells disagree, the commoner way wins and the others are reported.
        return min(sorted(marks)[::-1], key=lambda m: np.isnan(read_numbers(cells, m)[0]).sum())
    # Only files with semicolons are likely to group thousands with a point.
    if "," in joined or options.separator == ";":
        point, comma = (read_numbers(cells, mark)[0] for mark in ".,")
        column.refuse(
            np.isfinite(point) & (point != comma),
            "may have three decimals or a mark for thousands",
            "Say which mark is the decimal one, with --decimal point or --decimal comma.",
        )
    return "."


def _unit_notices(column: Column, values: Floats, units: list[str], otherwise: str) -> list[str]:
    found = Counter(units)
    if not any(found):
        return []
    usual = found.most_common(1)[0][0] or None
    # A bare amount may stand among prices, but 5 among percentages is either 5% or 500%.
    unit = usual or next(unit for unit in found if unit)
    may_be_bare = unit != "%" and (usual is not None or not unit.isalpha())
    if usual is None and not may_be_bare:
        odd = np.array([bool(u) for u in units])
    else:
        odd = np.array([u != unit and (bool(u) or not may_be_bare) for u in units]) & (values != 0)
    column.refuse(
        odd,
        "differs in its sign or unit from most of the column",
        f"Write all of the column in one unit. {otherwise}".strip(),
    )
    place = units.index(unit)
    return [f"In {column.name!r}, read {column.cells[place]!r} as {values[place]:.15g}."]


def _missing_notices(column: Column) -> list[str]:
    if not column.absent:
        return []
    table = column.table
    lines = table.lines[(column.places < 0) & (table.text(column.name) != "")]
    return [
        f"In {column.name!r}, read {listed(column.absent)} as missing, on line(s) {listed(lines)}."
    ]


def _sentinel_notices(name: str, numbers: Floats) -> list[str]:
    coded = np.isin(numbers, _SENTINELS)
    others = np.abs(numbers[~coded & ~np.isnan(numbers)])
    if not coded.any() or len(others) < 10:
        return []
    code = numbers[coded][0]
    if abs(code) < 3 * others.max() and not (code < 0 <= np.nanmin(numbers[~coded])):
        return []
    return [
        f"{name!r} holds {code:g}, far from its other values. It was read as a number; if it marks "
        f"a missing value, give --missing={code:g}."
    ]
