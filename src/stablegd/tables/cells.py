"""Numbers, durations and dates as people write them, brought to a form that pandas parses."""

import re
from collections.abc import Iterable
from datetime import date

import numpy as np
import pandas as pd

from stablegd.base.arrays import Floats
from stablegd.tables.options import DAY_FIRST, MONTH_FIRST
from stablegd.tables.spelling import Texts, each

_NUMBER = re.compile(
    r"'?(?P<limit>[<≤>≥]?)=? ?(?P<before>[-+(]?) ?"
    r"(?P<currency>[A-Z]{0,2}\$|[€£¥₹₩₽₺]|(?:USD|EUR|GBP|CHF)\s)?\s*(?P<after>[-+(]?)"
    r"(?P<digits>[.,]?\d(?:[\d.,'’\s]*[\d.,])?)(?P<exponent>[eE][-+]?\d+)?(?P<close>\)?)\s*"
    r"(?P<unit>[%‰$€£¥₹₩₽₺]|°[CF]?|(?<=\s)[^\W\d_][^\s\d]{0,7}[23]?|[a-zµμ]{1,4}[²³]?|[KMB]|MM)?"
    r"(?P<end>[-)]?)"
)
_PLAIN = {mark: re.compile(rf"-?\d+(?:[{mark}]\d+)?", re.ASCII) for mark in ".,"}
_POWERS = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12}
# Without a currency these may be kelvins, moles or metres.
_MONEY = _POWERS | {"k": 3, "m": 6, "mm": 6, "mn": 6, "mio": 6, "b": 9, "bn": 9, "tn": 12}
_SIGNS = {"": 1.0, "+": 1.0, "-": -1.0, "()": -1.0}
# Groups of three, or India's groups of two before the last.
_GROUPED = r"(\d*|[1-9]\d{0,2}(?:[,'’\s]\d{3})+|[1-9]\d?(?:,\d\d)+,\d{3})(?:\.(\d*))?"
ONES = str.maketrans("23456789", "1" * 8)
_SWAP_MARKS = str.maketrans(",.", ".,")
# The full-width forms of East Asian keyboards, and the typesetter's minus signs.
_TO_ASCII = {0xFEE0 + code: code for code in range(0x21, 0x7F)} | {0x2212: 0x2D, 0x2013: 0x2D}
_DURATION = re.compile(
    r"(?P<short>\d{1,4}:[0-5]\d([.,]\d+)?)|(\d{1,4} days?,? )?\d{1,5}(:[0-5]\d){2}([.,]\d+)?"
    r"|\d{1,4} ?h ?\d\d? ?m(in)?( ?\d\d? ?s)?|\d{1,4} ?m(in)? ?\d\d?(\.\d+)? ?s"
)

_DAY, _YEAR = r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?", r"(?P<year>\d{4}|\d\d)"
_MONTH = r"(?P<month>(jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec)(\w*(er|ry|ch|il|st)|[ety])?)"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,?\s+)?"
_TIME = r"(?:(?:T|,?\s+)(?P<time>\d\d?:[\d:.,]+\s*(?:[AP]M)?\s*(?:Z|UTC|GMT|[-+][\d:]+)?))?"
_NO_VERSION = r"(?!(\d\.\d\d?|\d\d\.\d)\.\d\d$)"  # such as 1.2.10
# pandas finds a date in almost anything, and swaps a day and month that do not fit, in silence.
_DATES = [
    re.compile(form + _TIME, re.IGNORECASE)
    for form in (
        r"(?P<year>\d{4})(?P<mark>[-/.])(?P<month>\d\d?)(?P=mark)(?P<day>\d\d?)",
        r"(?P<year>(?:19|20)\d\d)(?P<month>[01]\d)(?P<day>[0-3]\d)(?=[T ])",
        rf"{_NO_VERSION}(?P<a>[0-3]?\d)(?P<mark>[-/.]) ?(?P<b>[0-3]?\d)(?P=mark) ?{_YEAR}",
        rf"{_WEEKDAY}{_DAY}[-\s/]*{_MONTH}\.?[-\s/,]*{_YEAR}",
        rf"{_WEEKDAY}{_MONTH}\.?[-\s]+{_DAY}[-\s,]+{_YEAR}",
        r"(?P<year>(?:1[5-9]|2[01])\d\d)[-/](?P<month>0\d|1[012])",
        r"(?P<month>0?\d|1[012])[-/](?P<year>(?:19|20)\d\d)",
        rf"{_MONTH}\.?(?:[-/]|\s(?=\d{{4}})|\s'){_YEAR}",
    )
]


def read_number(cell: str, decimal: str) -> tuple[float, str]:
    """Return the value, or NaN, and its unit: 1.234,5 €, (3), 20%, <0.5, or 1:41:40 as seconds."""
    if _PLAIN[decimal].fullmatch(cell):
        return float(cell.replace(",", ".")), ""
    cell = cell if cell.isascii() else cell.translate(_TO_ASCII)
    if duration := _DURATION.fullmatch(cell):
        spelt = re.sub(r"(?<=\d),", ".", f"0:{cell}" if duration["short"] else cell)
        return pd.Timedelta(spelt).total_seconds(), ":"
    if not (parts := _NUMBER.fullmatch(cell)):
        return (np.inf if cell.lstrip("+-").lower() in ("inf", "infinity", "∞") else np.nan), ""
    sign = _SIGNS.get(parts["before"] + parts["after"] + parts["close"] + parts["end"])
    digits = parts["digits"] if decimal == "." else parts["digits"].translate(_SWAP_MARKS)
    if sign is None or not (grouped := re.fullmatch(_GROUPED, digits)):
        return np.nan, ""
    whole = "".join(filter(str.isdecimal, grouped[1]))
    value = sign * float(f"{whole}.{grouped[2] or 0}{parts['exponent'] or ''}")
    # Half of a detection limit is the usual stand-in for what lies below it.
    value /= 2 if parts["limit"] in ("<", "≤") and value > 0 else 1
    currency, unit = (parts["currency"] or "").strip(), parts["unit"] or ""
    if power := (_MONEY if currency else _POWERS).get(unit.lower()):
        return float(f"{value * 10**power:.15g}"), currency
    if re.search(r"\d[KMB]", cell):
        return np.nan, ""  # 4B is a code.
    # A percentage is its fraction, so that a sheet and its CSV agree.
    return (float(f"{value / 100:.15g}") if unit == "%" else value), currency + unit


def read_numbers(cells: Texts, decimal: str) -> tuple[Floats, Texts]:
    """Return the values and units of a column. Only what pandas cannot read is read one by one."""
    plain = cells if decimal == "." else each(lambda c: c.translate(_SWAP_MARKS), cells, object)
    values = np.array(pd.to_numeric(plain, errors="coerce"), np.float64)
    units, rest = np.full(len(cells), "", object), np.isnan(values)
    read = each(lambda cell: read_number(cell, decimal), cells[rest], "f8,O")
    values[rest], units[rest] = read["f0"], read["f1"]
    return values, units


def is_number(cell: str) -> bool:
    """Whether the cell is a number under either decimal mark."""
    return any(read_number(cell, mark)[0] > -np.inf for mark in ".,")


def is_value(cell: str) -> bool:
    return bool(_PLAIN["."].fullmatch(cell) or is_number(cell) or date_parts(cell))


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """Return each mark that some cell needs: 0,5 and 1.234,5 need the comma, and 1,234 neither."""
    shapes = set(re.sub("[01]{5,}", "1111", "\n".join(cells).translate(ONES)).split("\n"))
    fits = ([mark for mark in ".," if read_number(c, mark)[0] > -np.inf] for c in shapes)
    return {marks[0] for marks in fits if len(marks) == 1}


def date_parts(cell: str) -> dict[str, str]:
    """Return the parts of a date, or none. `a` and `b` are the day and month, in either order."""
    return next((found.groupdict("") for form in _DATES if (found := form.fullmatch(cell))), {})


def date_orders(cells: Iterable[str]) -> set[str]:
    """Return each order that some cell needs. Failing that, dates with points are day first."""
    parts = [found for found in map(date_parts, set(cells)) if "a" in found]
    orders = {DAY_FIRST for p in parts if int(p["b"]) <= 12 < int(p["a"]) <= 31}
    orders |= {MONTH_FIRST for p in parts if int(p["a"]) <= 12 < int(p["b"]) <= 31}
    return orders or {DAY_FIRST for p in parts if p["mark"] == "."}


def read_dates(cells: Texts, order: str, near: int | None = None) -> np.ndarray:
    """Return moments in UTC, or NaT. A short year is the one nearest to `near`, or else is past."""
    places, distinct = pd.factorize(cells)
    parts, latest = [date_parts(cell) for cell in distinct], date.today().year
    short = {int(p["year"]) for p in parts if len(p.get("year", "")) == 2}
    past = np.sort([latest - (latest - year) % 100 for year in short])
    # Dates of expiry run on from today, and must not be torn a century apart.
    latest = max([latest, *(past[:-1][np.diff(past) > 70] + 100)]) if near is None else near + 50

    def spelt(p: dict[str, str]) -> str:
        day, month = p.get("a") or p.get("day", "1"), p.get("b") or p["month"]
        day, month = (month, day) if "a" in p and order == MONTH_FIRST else (day, month)
        year = p["year"] if len(p["year"]) == 4 else latest - (latest - int(p["year"])) % 100
        return f"{year}-{month:0>2}-{day:0>2} {p['time']}".strip()

    spellings = [spelt(p) if p else "" for p in parts]
    moments = pd.to_datetime(spellings, format="mixed", errors="coerce", utc=True)
    return moments.tz_localize(None).to_numpy("datetime64[us]")[places]
