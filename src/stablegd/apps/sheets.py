"""CSV files that a spreadsheet can open without running the user's text as a formula."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

Column = tuple[str, Iterable[Any]]

_OPENS_A_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
# Numbers in any notation, and labels such as "+" or "+/-", name no function and no cell.
_HARMLESS = re.compile(r" *([+-][\d.,]+([eE][+-]?\d+)?%?|[+-][+\-/]*) *")
# The csv module would leave semicolons and tabs bare, and a spreadsheet may split at those too.
_ENDS_A_CELL = re.compile(r'[,;"\t\r\n]')


def sheet(columns: Sequence[Column], ids: Column | None = None, ids_at: int = 0) -> str:
    """Return named columns of text or numbers as CSV, with the user's ID column among them."""
    columns = list(columns)
    if ids is not None:
        taken = ids[0].casefold() in {name.casefold() for name, _ in columns}
        columns.insert(ids_at, (f"id_{ids[0]}" if taken else ids[0], ids[1]))
    lines = zip(*(map(_cell, [name, *values]) for name, values in columns), strict=True)
    return "".join(",".join(line) + "\n" for line in lines)


def _cell(value: str | float | None) -> str:
    if not isinstance(value, str):
        return "" if value is None else repr(float(value)).removesuffix(".0")
    if _OPENS_A_FORMULA.match(value) and not _HARMLESS.fullmatch(value):
        value = f"'{value}"
    return '"' + value.replace('"', '""') + '"' if _ENDS_A_CELL.search(value) else value
