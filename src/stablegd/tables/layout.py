"""Take the table out of what surrounds it: titles, units, comments, totals and footnotes."""

import re
import unicodedata
from collections import Counter
from itertools import pairwise, repeat

import numpy as np

from stablegd.base.arrays import Floats
from stablegd.base.errors import InputError
from stablegd.tables.header import find_header
from stablegd.tables.numbers import read_numbers
from stablegd.tables.options import ReadOptions, TrainingSchema
from stablegd.tables.profile import COMMENT_MARKS, Profile, is_value
from stablegd.tables.spelling import fold, listed
from stablegd.tables.table import Grid

_TOTAL = re.compile(r"(?:grand |sub-? ?)?totals?\b.{0,20}|.{1,30} total:?|(?:sum|summe|gesamt):?")
_STATISTIC = re.compile(
    r"(?:mean|average|avg|median|min|max|minimum|maximum|count|sd|std|std\.? ?dev|stdev)[.:]?"
)
_FOOT_ROWS = 30


def extract(
    grid: Grid, options: ReadOptions, schema: TrainingSchema, source: str
) -> tuple[list[str] | None, Grid]:
    """Return the header's cells, if there is one, and the rows of data, all equally long."""
    if not grid.rows:
        raise InputError(f"{source} is empty. Give a header line and one line for each row.")
    profile = Profile.of(grid.rows, options)
    _drop_lone_comment_mark(grid.rows, profile)
    place, start = find_header(grid, profile, options, schema, source)
    header = None if place is None else _uncommented(grid.rows[place])
    end = _end_of_data(grid, start, profile)
    kept = [i for i in range(start, end) if not _interrupts(grid.rows[i], header, profile)]
    if not kept:
        raise InputError(
            f"{source} has a header but no rows. Give one line for each row, or --header none if "
            "that line holds data."
        )
    notices = list(grid.notices)
    for skipped, what in (
        (range(start if place is None else place), "above the table"),
        (range(start if place is None else place + 1, start), "of units or descriptions"),
        (sorted({*range(start, end)} - {*kept}), "of comments, totals or repeated names"),
        (range(end, len(grid.rows)), "of totals or notes below the table"),
    ):
        if skipped:
            notices.append(
                f"Skipped {len(skipped):,} line(s) {what}: {listed(grid.lines[i] for i in skipped)}"
                f" (the first begins {next(filter(None, grid.rows[skipped[0]]))[:40]!r})."
            )
    if (
        place is not None
        and options.header is None
        and 2 * profile.count(grid.rows[place])[0] > len(profile.valued)
    ):
        notices.append(
            f"Took the numbers on line {grid.lines[place]} as column names. If they are data, give "
            "--header none."
        )
    rows, lines = [grid.rows[i] for i in kept], [grid.lines[i] for i in kept]
    if header is not None and _lacks_name_for_row_names(header, rows):
        header = ["", *header]
        notices.append("The header is one name short, so the first column was taken as row names.")
    return header, Grid(
        _equally_long(header, rows, lines, profile, source), lines, notices, grid.typed
    )


def name_columns(
    header: list[str] | None, width: int, schema: TrainingSchema
) -> tuple[list[str], list[str]]:
    """Return a unique name for each column, and notices of those that the file did not give."""
    if header is None:
        inputs = [name for name in schema.columns if name != schema.target]
        for known in (list(schema.columns), inputs):
            if len(known) == width:
                return known, [f"Found no header, so the columns were taken as {listed(known)}."]
        return [f"column {place}" for place in range(1, width + 1)], [
            f"Found no header, so the columns are named 'column 1' to 'column {width}'. If the "
            "file has one, give its line with --header."
        ]
    given = [" ".join(unicodedata.normalize("NFC", name).split()) for name in header]
    names, taken, seen, notices = [], set(given), Counter[str](), []
    for place, name in enumerate(given, 1):
        seen[name] += 1
        if not name or seen[name] > 1:
            new = f"{name} ({seen[name]})" if name else f"column {place}"
            while new in taken:
                new += "'"
            taken.add(new)
            why = f"repeats the name {name!r}" if name else "has no name"
            notices.append(f"Column {place} {why}, so it is called {new!r}.")
            name = new
        names.append(name)
    return names, notices[:10]


def _drop_lone_comment_mark(rows: list[list[str]], profile: Profile) -> None:
    """Between spaces, the # before a header is a cell of its own."""
    for row, following in pairwise(rows):
        if row[0] != "#":
            return
        if len(row) == profile.width + 1 and following[0] != "#":
            values, words = profile.count(following)
            if values and not words and row[-1]:
                del row[0]


def _uncommented(header: list[str]) -> list[str]:
    """NumPy writes its header as a comment."""
    return [header[0].removeprefix("# ") if header[0][2:5] != "of " else header[0], *header[1:]]


def _interrupts(row: list[str], header: list[str] | None, profile: Profile) -> bool:
    """Whether a row among the data is a comment, a subtotal or the header again."""
    first = row[0]
    if first.startswith(COMMENT_MARKS) and fold(first) not in profile.missing:
        if profile.count(row)[0] or profile.known_labels(row):
            return False
        return bool(profile.valued) or len(row) != profile.width or not profile.spans(row)
    if row == header:
        return bool(profile.count(row)[1] or (profile.labels and not profile.known_labels(row)))
    if first[-5:].lower() != "total" and first[:5].lower() != "total":
        return False
    label = fold(first)
    return bool(_TOTAL.fullmatch(label)) and (0 in profile.valued or label.startswith("sub"))


def _end_of_data(grid: Grid, start: int, profile: Profile) -> int:
    end = len(grid.rows)
    while end > max(start + 1, len(grid.rows) - _FOOT_ROWS):
        row, after_gap = grid.rows[end - 1], grid.lines[end - 1] > grid.lines[end - 2] + 1
        if not (_is_note(row, after_gap, profile) or _is_summary(grid.rows, start, end, profile)):
            break
        end -= 1
    return end


def _is_note(row: list[str], after_gap: bool, profile: Profile) -> bool:
    place, text = next((j, cell) for j, cell in enumerate(row) if cell)
    if (is_value(text) and not text.startswith("(")) or fold(text) in profile.missing:
        return False
    if profile.known_labels(row) or (profile.count(row)[0] and not text.endswith(":")):
        return False
    if len(row) < profile.width:
        return True
    # In a column of numbers alone, a last word is a stray one. Elsewhere it may be an ID.
    wordy = after_gap or " " in text or ":" in text or place in profile.valued
    return wordy and not profile.spans(row) and profile.width > 1


def _is_summary(rows: list[list[str]], start: int, end: int, profile: Profile) -> bool:
    """Whether the last row sums up the others, by its label or by its arithmetic."""
    row = rows[end - 1]
    place, label = next((j, fold(cell)) for j, cell in enumerate(row) if cell)
    if end - start < 4 or not profile.valued or len(row) > profile.width:
        return False
    if _TOTAL.fullmatch(label) or _STATISTIC.fullmatch(label):
        if place in profile.valued:
            return True
        # Among categories, `average` and `total` can be real ones.
        if any(fold(other[place]) == label for other in rows[start : end - 1] if other[place:]):
            return False
        return (
            place not in profile.labels
            or bool(_TOTAL.fullmatch(label))
            or _adds_up(rows[start:end], profile, means=True)
        )
    # With no label, zeros alone prove nothing.
    return (
        not row[0]
        and any(map(str.strip, row, repeat("0.,")))
        and _adds_up(rows[start:end], profile, means=False)
    )


def _adds_up(rows: list[list[str]], profile: Profile, *, means: bool) -> bool:
    """Whether each number in the last row is the sum of those above it, or perhaps their mean."""
    agreed = []
    for j in profile.valued:
        if rows[-1][j:] and rows[-1][j]:
            cells = [row[j] for row in rows if row[j:] and row[j]]
            agreed.append(any(_is_total(read_numbers(cells, m)[0], means) for m in ".,"))
            if not agreed[-1]:
                break
    return bool(agreed) and all(agreed)


def _is_total(values: Floats, means: bool) -> bool:
    above = values[:-1][np.isfinite(values[:-1])]
    if len(above) < 3:
        return False
    totals = [above.sum(), above.mean()] if means else [above.sum()]
    return bool(np.isclose(totals, values[-1], rtol=1e-3, atol=0).any())


def _lacks_name_for_row_names(header: list[str], rows: list[list[str]]) -> bool:
    """R writes no name above its row names."""
    return (
        len(header) > 1
        and all(len(row) == len(header) + 1 for row in rows)
        and any(row[-1] for row in rows)
        and len({row[0] for row in rows}) == len(rows) > 2
    )


def _equally_long(
    header: list[str] | None, rows: list[list[str]], lines: list[int], profile: Profile, source: str
) -> list[list[str]]:
    """Trailing separators may come and go, but a cell too many or too few is an error."""
    if header is None:
        width = profile.width
        needed = max((_length(row) for row in rows if len(row) == width), default=width)
    else:
        width, needed = len(header), _length(header)
    for place, row in enumerate(rows):
        if len(row) != width:
            if len(row) < needed or any(row[width:]):
                usual = "other lines have" if header is None else "the header has"
                raise InputError(
                    f"{source}, line {lines[place]}: {len(row)} cell(s), but {usual} {needed}. "
                    "Give every row one cell for each column, and quote any that holds the "
                    "separator. If the layout was misjudged, give --separator or --header."
                )
            rows[place] = [*row, *[""] * width][:width]
    return rows


def _length(row: list[str]) -> int:
    return max(j for j, cell in enumerate(row, 1) if cell)
