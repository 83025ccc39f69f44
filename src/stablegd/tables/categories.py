"""Read a column as categories: which cells are missing, and which spellings are one category."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

import numpy as np
import pandas as pd

from stablegd.tables.spelling import (
    LABEL_WORDS,
    MISSING_MARKS,
    MISSING_WORDS,
    NA_WORDS,
    Texts,
    fold,
    listed,
    truth,
)
from stablegd.tables.table import Table

_TWO_LETTER_CODE = re.compile(r"[A-Z][A-Za-z]")
# In a target, NA this common is taken for a class, unless the file uses it for missing numbers.
_COMMON = 0.1


def as_categories(
    table: Table, name: str, *, is_target: bool = False, as_written: bool = False
) -> tuple[Texts, list[str]]:
    """Return each row's category in its commonest spelling, or None, and notices."""
    counts = Counter(table.text(name))
    absent, notices = _missing_cells(table, name, counts, is_target)
    present = [cell for cell, _ in counts.most_common() if cell not in absent]
    key = (lambda cell: cell) if as_written else _key(present)
    groups: dict[Hashable, list[str]] = defaultdict(list)
    for cell in present:
        groups[key(cell)].append(cell)
    if merged := [group for group in groups.values() if len(group) > 1]:
        shown = "; ".join(f"{listed(group[1:], 3)} into {group[0]!r}" for group in merged[:3])
        more = "; ..." if len(merged) > 3 else ""
        notices.append(f"In {name!r}, merged {shown}{more}. To keep them apart, give --keep.")
    spelt = {cell: _tidy(group[0], as_written) for group in groups.values() for cell in group}
    return _respelt(table.text(name), spelt.get), notices


def as_known_categories(table: Table, name: str, known: Sequence[str]) -> tuple[Texts, list[str]]:
    """Like `as_categories`, but in the spellings of the training table."""
    key = _key(known)
    spelling = {key(category): category for category in reversed(known)}
    absent = {"", *map(fold, table.options.missing)}
    if not table.options.missing:
        absent |= MISSING_MARKS | NA_WORDS
    exact, changed = set(known), {}

    def respell(cell: str) -> str | None:
        if cell in exact or not cell:
            return cell or None
        if (category := spelling.get(key(cell))) is None and fold(cell) not in absent:
            return cell
        changed[cell] = "missing" if category is None else repr(category)
        return category

    values = _respelt(table.text(name), respell)
    shown = ", ".join(f"{cell!r} as {meaning}" for cell, meaning in list(changed.items())[:5])
    return values, [f"In {name!r}, read {shown}."] if changed else []


def _missing_cells(
    table: Table, name: str, counts: Counter[str], is_target: bool
) -> tuple[set[str], list[str]]:
    declared = set(map(fold, table.options.missing))
    doubtful = [cell for cell in counts if cell.casefold() in MISSING_WORDS]
    labels = {fold(cell) for cell in counts if cell} - MISSING_MARKS - NA_WORDS

    def is_missing(cell: str) -> bool:
        word = fold(cell)
        if word in MISSING_MARKS:
            return True
        if word in LABEL_WORDS:
            return word in table.missing_words and len(labels - {word}) > 1
        # Na is sodium, and NA stands beside EU or GB. Beside empty cells, it says something else.
        if any(_TWO_LETTER_CODE.fullmatch(c) and fold(c) not in ("na", "no") for c in counts):
            return False
        if is_target and len(labels) < 2:
            return False
        common = is_target and counts[cell] >= _COMMON * counts.total()
        return word in table.missing_words or not common

    if declared:
        absent = [cell for cell in counts if cell and fold(cell) in declared]
    else:
        absent = list(filter(is_missing, doubtful))
    notices = []
    if absent:
        hint = "" if declared else " To keep such words as labels, give --missing ''."
        notices.append(f"In {name!r}, read {listed(absent)} as missing.{hint}")
    if kept := [cell for cell in doubtful if cell not in absent]:
        notices.append(
            f"In {name!r}, kept {listed(kept)} as a label. If it marks a missing value, give "
            f"--missing={kept[0]!r}."
        )
    return {"", *absent}, notices


def _key(categories: Iterable[str]) -> Callable[[str], Hashable]:
    """In a column of booleans TRUE, yes and 1 are one category. Elsewhere the folded text is."""

    def boolean(cell: str) -> Hashable:
        said = {"1": True, "0": False}.get(cell, truth(cell))
        return fold(cell) if said is None else said

    return boolean if all(isinstance(boolean(cell), bool) for cell in categories) else fold


def _tidy(cell: str, as_written: bool) -> str:
    return cell if as_written else " ".join(unicodedata.normalize("NFC", cell).split())


def _respelt(cells: Texts, respell: Callable[[str], str | None]) -> Texts:
    codes, distinct = pd.factorize(cells)
    return np.array([respell(cell) for cell in distinct], dtype=object)[codes]
