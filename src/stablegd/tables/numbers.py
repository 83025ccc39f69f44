"""Numbers as people write them: 1,234.5 and 1.234,5, −3, (3), 20%, $5 and 12 kg."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from stablegd.base.arrays import Floats

_CURRENCY = r"(?:[A-Z]{0,2}\$|[€£¥₹₩₽₺]|(?:USD|EUR|GBP|CHF) )"
_UNIT = r"[%‰$€£¥₹₩₽₺]|°[CF]?|(?<=\s)[^\W\d_][^\s\d]{0,7}[23]?|[a-zµμ]{1,4}[²³]?"
_DRESSED = re.compile(
    rf"(?P<before>[-+(]?)\s*(?P<currency>{_CURRENCY})?\s*(?P<after>[-+(]?)"
    r"(?P<digits>[.,]?\d(?:[\d.,'’\s]*[\d.,])?)(?P<exponent>[eE][-+]?\d+)?"
    rf"(?P<close>\)?)\s*(?P<unit>{_UNIT})?(?P<end>[-)]?)"
)
_SIGNS = {"": 1.0, "+": 1.0, "-": -1.0, "()": -1.0}
_PLAIN = {mark: re.compile(rf"[-+0-9eE{mark}]*") for mark in ".,"}
# Groups of three, or India's groups of two before the last.
_DIGITS = {
    mark: re.compile(
        rf"(\d*|[1-9]\d{{0,2}}(?:[{other}'’\s]\d{{3}})+|[1-9]\d?(?:[{other}]\d\d)+[{other}]\d{{3}})"
        rf"(?:[{mark}](\d*))?"
    )
    for mark, other in (".,", ",.")
}
# The full-width forms of East Asian keyboards, and the typesetter's minus signs.
_TO_ASCII = {0xFEE0 + code: code for code in range(0x21, 0x7F)} | dict.fromkeys(
    map(ord, "−–"), 0x2D
)
_INFINITE = re.compile(r"[-+]?(?:inf|infinity|∞)", re.IGNORECASE)


def read_number(cell: str, decimal: str) -> tuple[float, str]:
    """Return the value and the sign or unit beside it. The value is NaN if there is no number."""
    cell = (cell if cell.isascii() else cell.translate(_TO_ASCII)).removeprefix("'")
    if not (parts := _DRESSED.fullmatch(cell)):
        return (math.inf if _INFINITE.fullmatch(cell) else math.nan), ""
    sign = _SIGNS.get(parts["before"] + parts["after"] + parts["close"] + parts["end"])
    if sign is None or not (digits := _DIGITS[decimal].fullmatch(parts["digits"])):
        return math.nan, ""
    whole = "".join(filter(str.isdecimal, digits[1]))
    value = sign * float(f"{whole}.{digits[2] or 0}{parts['exponent'] or ''}")
    unit = (parts["currency"] or "").strip() + (parts["unit"] or "")
    # As a spreadsheet holds it, so that a sheet and its CSV agree.
    return (float(f"{value / 100:.15g}") if unit == "%" else value), unit


def read_numbers(cells: Sequence[str], decimal: str) -> tuple[Floats, list[str]]:
    """Read many cells, quickly if all are plain. Return their values and their units."""
    if _PLAIN[decimal].fullmatch("".join(cells)):
        with suppress(ValueError):
            plain = cells if decimal == "." else [cell.replace(",", ".") for cell in cells]
            return np.fromiter(map(float, plain), np.float64, len(cells)), [""] * len(cells)
    read = [read_number(cell, decimal) for cell in cells]
    return np.array([value for value, _ in read]), [unit for _, unit in read]


def is_number(cell: str) -> bool:
    """Whether the cell is a number under either decimal mark."""
    return any(not math.isnan(read_number(cell, mark)[0]) for mark in ".,")


def decimal_marks(cells: Sequence[str]) -> set[str]:
    """Return each mark that some cell needs: 0,5 and 1.234,5 need the comma, and 1,234 neither."""
    marks, joined = set(), "".join(cells)
    for mark, other in (".,", ",."):
        if mark in joined or other in joined:
            # Without its own mark, a cell needs it only by grouping with the other one twice.
            telling = (cell for cell in cells if mark in cell or cell.count(other) > 1)
            if any(_only_with(cell, mark, other) for cell in telling):
                marks.add(mark)
    return marks


def _only_with(cell: str, mark: str, other: str) -> bool:
    return not math.isnan(read_number(cell, mark)[0]) and math.isnan(read_number(cell, other)[0])
