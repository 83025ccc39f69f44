"""Find the line that names the columns, and the line on which the data start."""

import re
from collections.abc import Sequence
from itertools import pairwise, zip_longest

from stablegd.base.errors import InputError
from stablegd.tables.numbers import is_number, read_number
from stablegd.tables.options import ReadOptions, TrainingSchema
from stablegd.tables.profile import COMMENT_MARKS, FIRST_ROWS, Profile, is_value
from stablegd.tables.spelling import MISSING_WORDS, fold
from stablegd.tables.table import Grid

_AHEAD = 25
_UNITS = re.compile(r"[(\[].*[)\]]|units?:?", re.IGNORECASE)
_RULE = re.compile(r"[-=:+_ ]*[-=_]{2}[-=:+_ ]*")
_COMMON_UNIT = re.compile(
    r"[nµμumcdkMGh]?(?:m|g|s|l|L|Pa|N|J|W|Wh|V|A|Hz|M|mol|bar)[23²³]?|[KCFht1]|min|sec|deg|days?|"
    r"years?|yr|ppm|ppb|rpm|psi|lbs?|ft|in|dB|EUR|USD|GBP|.{0,6}[/°%^$€£].{0,8}"
)


def find_header(
    grid: Grid, profile: Profile, options: ReadOptions, schema: TrainingSchema, source: str
) -> tuple[int | None, int]:
    """Return the places among the grid's rows of the header, if any, and of the first data."""
    rows = grid.rows[:FIRST_ROWS]
    if options.header == 0:
        return None, next((i for i, row in enumerate(rows) if not _is_title(row, profile)), 0)
    if options.header is None:
        header, start = _familiar_header(rows, schema), 0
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


def _familiar_header(rows: list[list[str]], schema: TrainingSchema) -> int | None:
    known = {fold(name) for name in schema.columns}
    if all(map(is_value, known)):
        return None
    for place, row in enumerate(rows):
        named = [fold(cell) in known for cell in row if cell]
        if 2 * sum(named) > max(len(named), len(known)):
            return place
    return None


def _likely_header(grid: Grid, profile: Profile, source: str) -> tuple[int | None, int]:
    rows, lines = grid.rows[:FIRST_ROWS], grid.lines
    spanning = [i for i, row in enumerate(rows) if profile.spans(row)] or [0]
    wordy: list[int] = []
    for first, following in zip_longest(spanning, spanning[1:]):
        if not wordy and following and _is_preamble(grid, first, following, profile):
            continue
        values, words = profile.count(rows[first])
        if not words or words < values or words == values == 1:
            break
        if wordy and profile.known_labels(rows[first]):
            break
        wordy.append(first)
    if wordy:
        header = _best_names(grid, wordy, profile, source)
        return header, header + 1

    row, later = rows[first], rows[first + 1 : first + 1 + _AHEAD]
    if not profile.valued:
        recurs = 2 * profile.known_labels(row) > len(profile.labels)
        return (None, first) if recurs else (first, first + 1)
    names = _are_numbers_names(row, later, profile)
    if names:
        return first, first + 1
    if names is None or profile.count(row)[1]:
        raise _unclear(source, lines[first])
    start = next(i for i in range(first + 1) if i == first or not _is_title(rows[i], profile))
    if (
        start
        and lines[start - 1] == lines[start] - 1
        and _is_short_header(rows[start - 1], profile)
    ):
        return start - 1, start
    return None, start


def _best_names(grid: Grid, wordy: list[int], profile: Profile, source: str) -> int:
    """The fullest row of words names the columns. Of equals, one before a gap is a title."""
    rows, lines = grid.rows, grid.lines

    def merit(i: int) -> tuple[bool, bool, int, bool]:
        names = len({cell for cell in rows[i] if cell and not cell.endswith(":")})
        adjoins = i + 1 == len(lines) or lines[i + 1] == lines[i] + 1
        return not _has_units(rows[i]), not any(rows[i][profile.width :]), names, adjoins

    best = max(wordy, key=merit)
    like_data = 0 < profile.known_labels(rows[best]) == len(profile.labels)
    if like_data and profile.count(rows[best])[1] == 1:
        raise _unclear(source, lines[best])
    for rival in wordy:
        # One word alone is left to be reported as a stray one.
        serious = profile.count(rows[rival])[1] > 1 and not _has_units(rows[rival], bare=True)
        if serious and rows[rival] != rows[best] and merit(rival) == merit(best):
            raise InputError(
                f"{source}: line {lines[best]} or line {lines[rival]} may hold the column names. "
                f"Say which, with --header {lines[best]} or --header {lines[rival]}."
            )
    return best


def _is_short_header(row: list[str], profile: Profile) -> bool:
    """Whether a row just above the data names columns, though too few. It must not be skipped."""
    if row[0].startswith(COMMENT_MARKS) or row[0].endswith(":") or any(map(is_value, row)):
        return False
    return sum(map(bool, row)) > 1 or (len(row) == profile.width and not row[0] and bool(row[-1]))


def _is_preamble(grid: Grid, place: int, following: int, profile: Profile) -> bool:
    """Whether a row as wide as the table is a comment, or a setting such as `Samples: 120`."""
    row = grid.rows[place]
    if row[0].startswith(COMMENT_MARKS) and len(row) != profile.width:
        return True
    ahead = grid.rows[following : following + _AHEAD]
    fuller = next((later for later in ahead if sum(map(bool, later)) > 2), None)
    if sum(map(bool, row)) == 2 and row[0] and fuller and _is_all_words(fuller, profile):
        return not _has_units(fuller, bare=True)
    if not (row[0].startswith(COMMENT_MARKS) or row[0].endswith(":") or sum(map(bool, row)) == 2):
        return False
    if row[0].startswith(COMMENT_MARKS) or row[0].endswith(":"):
        return any(_is_all_words(later, profile) for later in ahead if not _has_units(later))
    # A pair such as `Operator,Ann` counts only if a gap parts it from a later row of names.
    return any(
        grid.lines[i] > grid.lines[i - 1] + 1 and _is_all_words(grid.rows[i], profile)
        for i in range(following, min(following + _AHEAD, len(grid.rows) - 1))
        if grid.rows[i] != row
    )


def _is_all_words(row: list[str], profile: Profile) -> bool:
    words = profile.count(row)[1]
    return words == len(profile.valued) > 0 and not profile.known_labels(row) and profile.spans(row)


def _is_title(row: list[str], profile: Profile) -> bool:
    if len(row) != profile.width:
        return not profile.spans(row) or row[0].startswith(COMMENT_MARKS)
    return not profile.spans(row) and not profile.count(row)[0] and not profile.known_labels(row)


def _are_numbers_names(row: list[str], later: list[list[str]], profile: Profile) -> bool | None:
    """Whether the row is 0, 1, 2, ..., or a series such as wavelengths. None if it may be."""
    series, others = _series(row, profile), [_series(other, profile) for other in later]
    if not _is_monotone(series):
        return False
    steps = {round(b - a, 6) for a, b in pairwise(series)}
    distinctive = len(series) > 2 and 2 * sum(map(_is_monotone, others)) < len(others)
    if steps == {1} and series[0] in (0, 1) and len(series) == sum(map(bool, row)):
        fractions = any(value % 1 for other in others for value in other)
        return (fractions and (len(series) > 2 or series[0] == 0)) or (
            distinctive and len(series) > 3
        )
    if profile.count(row)[1] or (profile.labels and not profile.known_labels(row) and distinctive):
        return (distinctive and (len(steps) == 1 or len(series) > 6)) or None
    return False


def _series(row: list[str], profile: Profile) -> list[float]:
    cells = (cell.replace(",", ".") for cell in row[: profile.width] if is_number(cell))
    return [read_number(cell, ".")[0] for cell in cells]


def _is_monotone(series: Sequence[float]) -> bool:
    steps = [b - a for a, b in pairwise(series)]
    return bool(steps) and (all(s > 0 for s in steps) or all(s < 0 for s in steps))


def _has_units(row: list[str], *, bare: bool = False) -> bool:
    """Units in brackets are certain. Bare ones, such as m and s, could also be names."""
    cells = [cell for cell in row if cell and fold(cell) not in MISSING_WORDS]
    forms = (_UNITS, _RULE, _COMMON_UNIT) if bare else (_UNITS, _RULE)
    marked = [any(form.fullmatch(cell) for form in forms) for cell in cells]
    return bool(cells) and (2 * sum(marked) > len(cells) or fold(cells[0]) in ("unit", "units"))


def _describes_columns(row: list[str], profile: Profile) -> bool:
    """Whether a row below the header gives units, descriptions or a rule, and no data."""
    values, words = profile.count(row)
    if values > row.count("1") and 3 * values >= words:
        return False
    if all(_RULE.fullmatch(cell) for cell in row if cell):
        return True
    # One word alone may be a slip in the first row of data, which must be reported.
    blank_labels = bool(profile.labels) and not any(row[j] for j in profile.labels if j < len(row))
    return (
        bool(words)
        and not profile.known_labels(row)
        and (words > 1 or blank_labels or _has_units(row, bare=True))
    )


def _unclear(source: str, line: int) -> InputError:
    return InputError(
        f"{source}, line {line}: this may be the column names, or data with a word among the "
        f"numbers. Say which, with --header {line} or --header none."
    )
