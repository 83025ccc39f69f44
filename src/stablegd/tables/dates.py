"""Dates as people write them: 2024-03-01, 1/3/2024, 01.03.24, 1 Mar 2024, each with any time."""

import re
from collections.abc import Sequence
from datetime import datetime, timedelta

from stablegd.tables.options import DAY_FIRST, MONTH_FIRST

_MONTH_NAMES = (
    "january february march april may june july august september october november december"
)
_MONTHS = {
    spelling: number
    for number, name in enumerate(_MONTH_NAMES.split(), 1)
    for spelling in (name, name[:3], name[:4])
}
_TIME = (
    r"(?:(?:T|,?\s+)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d+)?))?"
    r"\s*(?P<half>[AP]M)?\s*(?:Z|UTC|GMT|(?P<zone>[-+]\d\d):?(?P<zone_minutes>\d\d)?)?)?"
)
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,?\s+)?"
_DAY, _NAME = r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?", r"(?P<month>[a-z]{3,9})\.?"
_YEAR = r"(?P<year>\d{4}|\d\d)"
_FORMS = [
    re.compile(form + _TIME, re.IGNORECASE)
    for form in (
        r"(?P<year>\d{4})(?P<mark>[-/.])(?P<month>\d\d?)(?P=mark)(?P<day>\d\d?)",
        rf"(?P<first>\d\d?)(?P<mark>[-/])(?P<next>\d\d?)(?P=mark){_YEAR}",
        # With a short year and a short day or month, this would be a version such as 1.2.10.
        r"(?!\d\.\d\d?\.\d\d$|\d\d\.\d\.\d\d$)(?P<first>\d\d?)(?P<mark>\.) ?(?P<next>\d\d?)\. ?"
        + _YEAR,
        rf"{_WEEKDAY}{_DAY}[-\s/]*{_NAME}[-\s/,]*{_YEAR}",
        rf"{_WEEKDAY}{_NAME}[-\s]+{_DAY}[-\s,]+{_YEAR}",
        r"(?P<year>(?:19|20)\d\d)-(?P<month>\d\d)",
        rf"{_NAME}[-\s](?P<year>\d{{4}})",
    )
]
_EITHER_ORDER = re.compile(r"^(\d\d?)([-/.]) ?(\d\d?)\2 ?(?:\d{4}|\d\d)(?![\d.])", re.MULTILINE)
# A year of two digits is taken to lie between 1969 and 2068, as POSIX has it.
_CENTURY_TURNS = 69


def read_date(cell: str, order: str | None) -> datetime | None:
    """Return the moment, in UTC if it has a zone. With no order, the day comes first."""
    match = next(filter(None, (form.fullmatch(cell) for form in _FORMS)), None)
    if match is None:
        return None
    parts = match.groupdict()
    day, month = parts.get("day", "1"), parts.get("month", "")
    if "first" in parts:
        day, month = parts["first"], parts["next"]
        if order == MONTH_FIRST:
            day, month = month, day
    year, hour = int(parts["year"]), int(parts["hour"] or 0)
    if len(parts["year"]) == 2:
        year += 1900 if year >= _CENTURY_TURNS else 2000
    if parts["half"]:
        hour = hour % 12 + 12 * (parts["half"].upper() == "PM")
    seconds = float((parts["second"] or "0").replace(",", "."))
    if zone := parts["zone"]:
        seconds -= 3600 * int(zone) + 60 * int(zone[0] + (parts["zone_minutes"] or "0"))
    try:
        number = int(month) if month.isdecimal() else _MONTHS[month.lower()]
        moment = datetime(year, number, int(day), hour, int(parts["minute"] or 0))
        return moment + timedelta(seconds=seconds)
    except (KeyError, ValueError, OverflowError):
        return None


def is_date(cell: str) -> bool:
    """Whether the cell is a date in either order."""
    return any(read_date(cell, order) for order in (DAY_FIRST, MONTH_FIRST))


def date_orders(cells: Sequence[str]) -> set[str]:
    """Return each order that some cell needs. Dates with points are taken as day first."""
    orders, dotted = set(), False
    for first, mark, second in set(_EITHER_ORDER.findall("\n".join(cells))):
        dotted |= mark == "."
        if int(first) <= 12 < int(second) <= 31:
            orders.add(MONTH_FIRST)
        elif int(second) <= 12 < int(first) <= 31:
            orders.add(DAY_FIRST)
    return orders or ({DAY_FIRST} if dotted else set())
