"""Find the line that names the columns, and the line on which the data start."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

from stablegd.base.errors import InputError
from stablegd.tables.dates import is_date
from stablegd.tables.numbers import is_number, read_number
from stablegd.tables.options import Precedent, ReadOptions
from stablegd.tables.spelling import MISSING_WORDS, fold
from stablegd.tables.table import Grid

# The header is sought among this many rows, and the later half of them shows what data look like.
_SAMPLE = 400
_TYPED_CELLS = 25
_UNITS = re.compile(r"[(\[].*[)\]]|units?:?", re.IGNORECASE)
_RULE = re.compile(r"[-=:+_ ]*[-=_]{2}[-=:+_ ]*")
COMMENT_MARKS = ("#", "//", "%")


def is_value(cell: str) -> bool:
    return is_number(cell) or is_date(cell)


@dataclass(frozen=True)
class Profile:
    """What a file's rows of data look like.

    Attributes:
        width: The usual number of cells.
        filled: The usual number of cells that are not empty.
        valued: The columns of numbers or dates.
        labels: For each column of a few recurring texts, those texts.
        missing: The folded words that may stand for a missing cell.
    """

    width: int
    filled: int
    valued: list[int]
    labels: dict[int, set[str]]
    missing: frozenset[str]

    @classmethod
    def of(cls, rows: list[list[str]], options: ReadOptions) -> Self:
        sample = rows[:_SAMPLE]
        sample = sample[len(sample) // 2 :]
        widths = Counter(map(len, sample))
        width = max(widths, key=lambda width: (widths[width] * min(width, 3), width))
        sample = [row for row in sample if len(row) == width]
        missing = MISSING_WORDS | {"", *map(fold, options.missing)}
        valued, labels = [], {}
        for place, column in enumerate(zip(*sample, strict=True)):
            present = [cell for cell in column[:_TYPED_CELLS] if fold(cell) not in missing]
            if 2 * sum(map(is_value, present)) > len(present):
                valued.append(place)
            elif present and 2 * len(set(column)) <= len(column):
                labels[place] = set(column)
        filled = sorted(sum(map(bool, row)) for row in sample)[len(sample) // 2]
        return cls(width, filled, valued, labels, missing)

    def count(self, row: list[str]) -> tuple[int, int]:
        """Count the row's values and its words, in the columns that should hold values."""
        cells = [row[j] for j in self.valued if j < len(row) and fold(row[j]) not in self.missing]
        values = sum(map(is_value, cells))
        return values, len(cells) - values

    def known_labels(self, row: list[str]) -> int:
        return sum(j < len(row) and row[j] in labels for j, labels in self.labels.items())

    def spans(self, row: list[str]) -> bool:
        """Whether the row reaches across the table, as a title or a note does not."""
        filled = sum(map(bool, row))
        return 2 * filled > self.filled and len(row) >= self.width - 1 and any(row[: self.width])


def find_header(
    grid: Grid, profile: Profile, options: ReadOptions, precedent: Precedent, source: str
) -> tuple[int | None, int]:
    """Return the places among the grid's rows of the header, if any, and of the first data."""
    rows = grid.rows[:_SAMPLE]
    if options.header == 0:
        return None, next((i for i, row in enumerate(rows) if not _is_title(row, profile)), 0)
    if options.header is None:
        header, start = _familiar_header(rows, precedent), 0
        if header is None:
            header, start = _likely_header(grid, profile, source)
        if header is None:
            return None, start
    elif options.header in grid.lines:
        header = grid.lines.index(options.header)
    else:
        raise InputError(
            f"{source} has nothing on line {options.header}. Give --header the line that names "
            "the columns, or none."
        )
    start = header + 1
    while start < len(grid.rows) - 1 and start <= header + 3:
        if not _describes_columns(grid.rows[start], profile):
            break
        start += 1
    return header, start


def _familiar_header(rows: list[list[str]], precedent: Precedent) -> int | None:
    known = {fold(name) for name in precedent.columns}
    if all(map(is_value, known)):
        return None
    for place, row in enumerate(rows):
        named = [fold(cell) in known for cell in row if cell]
        if 2 * sum(named) > max(len(named), len(known)):
            return place
    return None


def _likely_header(grid: Grid, profile: Profile, source: str) -> tuple[int | None, int]:
    rows, lines = grid.rows[:_SAMPLE], grid.lines
    spanning = [i for i, row in enumerate(rows) if profile.spans(row)] or [0]
    wordy: list[int] = []
    for count, place in enumerate(spanning):
        row, following = rows[place], spanning[count + 1 : count + 2]
        if not wordy and following and _is_preamble(grid, place, following[0], profile):
            continue
        values, words = profile.count(row)
        if not (words and words >= values) or (wordy and profile.known_labels(row)):
            break
        wordy.append(place)

    if wordy:
        # The fullest row names the columns. Of equals, one before a gap or with a colon is a title.
        def merit(i: int) -> tuple[bool, bool, int, bool]:
            adjoins = i + 1 == len(lines) or lines[i + 1] == lines[i] + 1
            fits = len(rows[i]) <= profile.width or not any(rows[i][profile.width :])
            names = len({cell for cell in rows[i] if cell and not cell.endswith(":")})
            return not _has_units(rows[i]), fits, names, adjoins

        header = max(wordy, key=merit)
        like_data = 0 < profile.known_labels(rows[header]) == len(profile.labels)
        if like_data and profile.count(rows[header])[1] == 1:
            raise _unclear(source, lines[header])
        return header, header + 1

    first, row = place, rows[place]
    if not profile.valued:
        recurs = 2 * profile.known_labels(row) > len(profile.labels)
        return (None, first) if recurs else (first, first + 1)
    if _has_numbers_for_names(row, rows[first + 1 :], profile):
        return first, first + 1
    if profile.count(row)[1]:
        raise _unclear(source, lines[first])
    return None, next(i for i in range(first + 1) if i == first or not _is_title(rows[i], profile))


def _is_preamble(grid: Grid, place: int, following: int, profile: Profile) -> bool:
    """Whether a row as wide as the table is a comment, or a setting such as `Samples: 120`."""
    row = grid.rows[place]
    if row[0].startswith(COMMENT_MARKS) and len(row) != profile.width:
        return True
    if not (row[0].startswith(COMMENT_MARKS) or row[0].endswith(":") or sum(map(bool, row)) == 2):
        return False
    if row[0].startswith(COMMENT_MARKS) or row[0].endswith(":"):
        ahead = grid.rows[following : following + _TYPED_CELLS]
        return any(_is_all_words(later, profile) for later in ahead if not _has_units(later))
    # A pair such as `Operator,Ann` counts only if a gap parts it from a later row of names.
    return any(
        grid.lines[i] > grid.lines[i - 1] + 1 and _is_all_words(grid.rows[i], profile)
        for i in range(following, min(following + _TYPED_CELLS, len(grid.rows) - 1))
        if grid.rows[i] != row
    )


def _is_all_words(row: list[str], profile: Profile) -> bool:
    words = profile.count(row)[1]
    return words == len(profile.valued) > 0 and not profile.known_labels(row) and profile.spans(row)


def _is_title(row: list[str], profile: Profile) -> bool:
    if len(row) != profile.width:
        return not profile.spans(row) or row[0].startswith(COMMENT_MARKS)
    return not profile.spans(row) and not profile.count(row)[0] and not profile.known_labels(row)


def _has_numbers_for_names(row: list[str], later: list[list[str]], profile: Profile) -> bool:
    """Whether the row is 0, 1, 2, ..., or a series such as wavelengths beside a named column."""
    series = _series(row, profile)
    if not _is_monotone(series):
        return False
    named = profile.count(row)[1] or (profile.labels and not profile.known_labels(row))
    counting = series[0] in (0, 1) and all(b - a == 1 for a, b in pairwise(series))
    if counting and len(series) == len(profile.valued) + len(profile.labels):
        return len(series) > 2 or series[0] == 0
    usual = sum(_is_monotone(_series(other, profile)) for other in later[:_TYPED_CELLS])
    distinctive = len(series) > 2 and 2 * usual < len(later[:_TYPED_CELLS])
    return bool(named and (counting or distinctive or profile.count(row)[1] > 1)) or (
        distinctive and counting
    )


def _series(row: list[str], profile: Profile) -> list[float]:
    cells = (cell.replace(",", ".") for cell in row[: profile.width] if is_number(cell))
    return [read_number(cell, ".")[0] for cell in cells]


def _is_monotone(series: Sequence[float]) -> bool:
    steps = [b - a for a, b in pairwise(series)]
    return bool(steps) and (all(s > 0 for s in steps) or all(s < 0 for s in steps))


def _has_units(row: list[str]) -> bool:
    cells = [cell for cell in row if cell and fold(cell) not in MISSING_WORDS]
    marked = [bool(_UNITS.fullmatch(cell) or _RULE.fullmatch(cell)) for cell in cells]
    return bool(cells) and (2 * sum(marked) > len(cells) or fold(cells[0]) in ("unit", "units"))


def _describes_columns(row: list[str], profile: Profile) -> bool:
    """Whether a row below the header gives units, descriptions or a rule, and no data."""
    values, words = profile.count(row)
    if values > (words - 1) / 3 and values:
        return False
    if all(_RULE.fullmatch(cell) for cell in row if cell):
        return True
    # One word alone may be a slip in the first row of data, which must be reported.
    blank_labels = bool(profile.labels) and not any(row[j] for j in profile.labels if j < len(row))
    return (
        bool(words)
        and not profile.known_labels(row)
        and (words > 1 or blank_labels or _has_units(row))
    )


def _unclear(source: str, line: int) -> InputError:
    return InputError(
        f"{source}, line {line}: this may be the column names, or data with a word among the "
        f"numbers. Say which, with --header {line} or --header none."
    )
