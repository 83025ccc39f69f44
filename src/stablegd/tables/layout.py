"""Find the header and the data among titles, units, comments and footnotes."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import dropwhile, islice, takewhile

import numpy as np
import pandas as pd

from stablegd.report.words import listed
from stablegd.tables.cells import is_value, read_number
from stablegd.tables.spelling import MISSING_MARKS, fold, is_absent, tidy
from stablegd.tables.table import Table

Row = list[str]
_COMMENTS = ("#", "//", "%", "```")
_HEAD, _FOOT = 400, 30  # The header is sought among the first rows, and notes among the last.


class Profile:
    """What rows of data look like, from the later half of a file's first rows.

    Attributes:
        width: The usual number of cells, of which `filled` are not empty.
        valued: The columns of numbers or dates.
        labels: For each column of a few recurring texts, those texts.
    """

    def __init__(self, head: list[Row], missing: Sequence[str]) -> None:
        # Comments may outnumber the rows below them.
        head = [*dropwhile(lambda row: row[0].startswith(_COMMENTS), head)] or head
        widths = Counter(map(len, head[len(head) // 2 :]))
        # Titles and comments are short, so a long row counts for more.
        self.width = max(widths, key=lambda width: (widths[width] * min(width, 3), width))
        self.rows = [row for row in head[len(head) // 2 :] if len(row) == self.width]
        self.filled = sorted(sum(map(bool, row)) for row in self.rows)[len(self.rows) // 2]
        self.missing, self.valued, self.labels = set(map(fold, missing)), [], {}
        self.is_value = cache(is_value)
        for place, column in enumerate(zip(*self.rows, strict=True)):
            if 2 * sum(map(self.is_value, present := self.present(column[:25]))) > len(present):
                self.valued.append(place)
            elif present and 2 * len(set(column)) <= len(column):
                self.labels[place] = set(column) - {""}

    def present(self, cells: Sequence[str]) -> Row:
        found = [cell for cell in cells if cell[-1:].isdecimal() or not is_absent(cell)]
        return [cell for cell in found if fold(cell) not in self.missing] if self.missing else found

    def count(self, row: Row) -> tuple[int, int, int]:
        """Count the values and the words in the columns for values, and the familiar labels."""
        cells = self.present([row[j] for j in self.valued if j < len(row)])
        known = sum(j < len(row) and row[j] in labels for j, labels in self.labels.items())
        return (values := sum(map(self.is_value, cells))), len(cells) - values, known

    def spans(self, row: Row) -> bool:
        """Whether the row reaches across the table, as a title or a note does not."""
        return 2 * sum(map(bool, row)) > self.filled and len(row) >= self.width - 1

    def is_comment(self, row: Row) -> bool:
        if not row[0].startswith(_COMMENTS) or fold(row[0]) in MISSING_MARKS:
            return False
        values, _, known = self.count(row)
        whole = len(row) == self.width and self.spans(row)
        return not (values or known or (whole and not self.valued))

    def is_remark(self, row: Row) -> bool:
        """Whether it is a few words among far fuller rows, where no name of a row could stand."""
        if " " not in row[0] or self.spans(row) or self.filled < 3 or any(map(is_value, row)):
            return False
        return len(row) < self.width or 0 in self.valued

    def describes_columns(self, row: Row) -> bool:
        """Whether a row below the header is no data: units, a rule, or a second row of names."""
        values, words, known = self.count(row)
        # Widths with types, such as 5s 15s 20d
        if [all(re.fullmatch(r"\d+[a-z]", c) for c in r) for r in (row, self.rows[-1])] == [1, 0]:
            return len(row) > 1
        if known or (values > row.count("1") and 3 * values >= words):
            return False
        labels = [row[j] for j in self.labels if j < len(row)]
        # One strange word may be a slip in the first row of data, which must be reported.
        strange = words + len(self.present(labels)) + (not row[0] or set(labels) == {""})
        return strange > 1 or (not values and _has_units(row))


def extract(found: Iterator[tuple[int, Row]], count: int, table: Table) -> list[int]:
    """Give the table its cells, from `count` rows with their lines. Return the columns' places."""

    def skip(lines: Iterable[int], what: str) -> None:
        if skipped := {line: rows.pop(line) for line in list(lines)}:
            first = listed([next(filter(None, skipped[min(skipped)]))])
            table.notices.append(f"Skipped line(s) {listed(sorted(skipped))} ({first}) {what}.")

    if not (rows := dict(islice(found, _HEAD + 2 * (table.options.header or 0)))):
        raise table.error("is empty. Give a header line and one line for each row.")
    profile, later = Profile([*rows.values()], table.options.missing), count - len(rows)
    table.check_shape(0, profile.width)
    if (line := table.options.header) is None:
        line = _find_header(rows, profile, table)
    elif line and line not in rows:
        raise table.error(f"has nothing on line {line}. Give --header another line, or none.")
    header = rows.pop(line, [])
    above = takewhile(lambda at: at < line if line else _is_note(rows[at], True, profile), rows)
    skip(above, "above the table")
    units = takewhile(lambda at: line and profile.describes_columns(rows[at]), [*rows][:-1][:3])
    skip(units, "as units or descriptions. If they are the names, give --header")
    table.check_shape(len(rows) + later, profile.width)
    rows.update(found)
    again = header if profile.count(header)[1] or profile.labels else None
    skip((at for at, row in rows.items() if row == again), "as the header again")
    skip((at for at, row in rows.items() if profile.is_comment(row)), "as comments")
    foot = [*rows][1:][: -_FOOT - 1 : -1]
    skip(takewhile(lambda at: _is_note(rows[at], at - 1 not in rows, profile), foot), "as notes")
    skip((at for at, row in rows.items() if profile.is_remark(row)), "as remarks")
    if not rows:
        raise table.error("has a header but no rows. If that line is data, give --header none.")
    # R writes no name above its row names.
    row_names = {row[0] for row in rows.values() if len(row) == len(header) + 1 > 2}
    if len(row_names) == len(rows) > 2 and any(row[-1] for row in rows.values()):
        header.insert(0, "")
    width, models = (len(header), [header]) if header else (profile.width, profile.rows)
    needed = max(place for row in models for place, cell in enumerate(row, 1) if cell)
    # Trailing separators may come and go, but a cell too many or too few is an error.
    for line, row in rows.items():
        if len(row) != width and (len(row) < needed or any(row[width:])):
            remedy = "Quote any cell that holds the separator, or give --separator or --header."
            raise table.error(f"{len(row)} cell(s), but the table has {needed}. {remedy}", line)
        row[width:] = [""] * (width - len(row))
    cells = pd.DataFrame([*rows.values()], [*rows], dtype=object)
    # Margins make columns with neither a name nor a cell.
    used = [j for j in range(width) if any(header[j : j + 1]) or any(cells[j])]
    used = list(range(used[-1] + 1)) if table.schema.columns and not header else used
    names = name_columns(header and [header[j] for j in used], len(used), table)
    table.cells = cells[used].set_axis(names, axis=1)
    return used


def name_columns(header: Row, width: int, table: Table) -> list[str]:
    """Give each column a name of its own: from the header, as in training, or by its place."""
    names, trained = [f"column {place}" for place in range(1, width + 1)], table.schema.columns
    if not header:
        inputs = [name for name in trained if name != table.schema.target]
        names = list(next(known for known in (trained, inputs, names) if len(known) == width))
        table.notices.append(f"Found no header (see --header), so the columns are {listed(names)}.")
        return names
    given, seen = [tidy(name) for name in header], Counter[str]()
    given[0] = re.sub("^# (?!of )", "", given[0])  # NumPy writes its header as a comment.
    for place, name in enumerate(given):
        seen[name] += 1
        if name:
            names[place] = name if seen[name] == 1 else f"{name} ({seen[name]})"
        if names[place] != name:
            while names[place] in given:
                names[place] += "'"
            table.notices.append(f"Column {place + 1} needs a name, so it is {names[place]!r}.")
    return names


def _find_header(head: dict[int, Row], profile: Profile, table: Table) -> int:
    """Return the line of the column names, or 0 if there is none."""
    rows = {line: row for line, row in head.items() if profile.spans(row)} or head
    known, target = set(map(fold, table.schema.columns)), table.options.target or ""
    least = max(2, len(known) - 2) if all(map(is_value, known)) else len(known) / 2
    for line, row in rows.items() if known else ():
        if len(known & set(map(fold, row))) > max(least, sum(map(bool, row)) / 2):
            return line
    plain = [at for at, row in rows.items() if not (profile.is_comment(row) or row[0][-1:] == ":")]
    wordy, streak = list[int](), 0
    for line, row in rows.items():
        values, words, labels = profile.count(row)
        if words >= max(1, values) and not words == values == 1 and not (wordy and labels):
            wordy.append(line)
        # In a narrow table, settings such as `Samples,120` can pass for a row or two of data.
        streak = streak + 1 if not words and line in plain else 0
        if streak > (0 if profile.filled > 3 else 2):
            break

    def merit(line: int) -> tuple[int, ...]:
        """The first of the fullest rows of words has the names, unless a gap makes it a title."""
        names = {fold(cell) for cell in rows[line] if cell and not cell.endswith(":")}
        fits = not _has_units(rows[line]) and not any(rows[line][profile.width :])
        adjoins = line + 1 in head and (line + 2 in head or line == wordy[-1])
        return fits, fold(target) in names, len(names), line in plain, adjoins

    line = max(wordy, key=merit) if wordy else next(iter(plain or rows))
    _, words, labels = profile.count(rows[line])
    if not profile.valued:
        return 0 if 2 * labels > len(profile.labels) else line
    if wordy and not (words == 1 and 0 < labels == len(profile.labels)):
        return line
    if (names := _are_numbers_names(rows[line], profile, target)) is None:
        raise table.error(f"this may be names. Give --header {line} or --header none.", line)
    if names:
        table.notices.append(f"Took line {line} as the names. If it is data, give --header none.")
        return line
    # Too few names, just above the data, must not be skipped as a title.
    row = head.get(line - 1, [""])
    named = sum(map(bool, row)) > 1 or (len(row) == profile.width and row[-1])
    return line - 1 if named and not (profile.is_comment(row) or any(map(is_value, row))) else 0


def _are_numbers_names(row: Row, profile: Profile, target: str) -> bool | None:
    """Whether the row is 0, 1, 2, or a series such as years or wavelengths. None if it may be."""
    (_, words, known), named = profile.count(row), bool(target) and target in row
    # A number up to the width may count columns, and is then in the first row only by chance.
    if named and not (target.isdecimal() and 0 < int(target) <= len(row)):
        return True
    rows = [[*cells, ""][: profile.width] for cells in (row, *profile.rows[-25:])]
    grid = np.array([[read_number(c.replace(",", "."), ".")[0] for c in cells] for cells in rows])
    grid = grid[:, np.isfinite(grid[0])]
    series, others, steps = grid[0], grid[1:], set(np.diff(grid[0]).round(6))
    monotone = (np.abs(np.sign(np.diff(grid)).sum(axis=1)) == len(series) - 1) & (len(series) > 1)
    rare = len(series) > 2 and monotone[1:].mean() < 0.5
    if steps == {1} and series[0] in (0, 1) and len(series) == sum(map(bool, row)):
        fractions = bool((others % 1 > 0).any()) and (len(series) > 2 or series[0] == 0)
        return fractions or (rare and len(series) > 3) or (named and len(series) > 2)
    if named and steps == {1} and len(series) > 2 and not known:
        return True
    if monotone[0] and (words or (profile.labels and not known and rare)):
        return named or (rare and (len(steps) == 1 or len(series) > 6)) or None
    # Years or wavelengths lie far from the values below them.
    far = (np.abs(series - others).min(axis=0) > 3 * np.ptp(others, axis=0)).all()
    return None if words or (monotone[0] and far and not known and len(others) > 4) else False


def _has_units(row: Row) -> bool:
    """Whether half of the cells are in brackets or mere signs, as units and rules are."""
    cells = [cell for cell in row if cell and fold(cell) not in MISSING_MARKS]
    marked = sum(bool(re.fullmatch(r"[(\[].*[)\]]|[\W_]+", cell)) for cell in cells)
    return 2 * marked >= len(cells) > 0 or fold(row[0]).rstrip(":") in ("unit", "units")


def _is_note(row: Row, after_gap: bool, profile: Profile) -> bool:
    """Whether a row at either end of the data is a title, a setting or a footnote."""
    place, text = next((j, cell) for j, cell in enumerate(row) if cell)
    values, _, known = profile.count(row)
    if (is_value(text) and text[0] != "(") or not profile.present([text]) or known:
        return profile.is_comment(row)
    # In a column of numbers alone, a last word is a stray one. Elsewhere it may be an ID.
    wordy = after_gap or " " in text or ":" in text or place in profile.valued
    narrow = len(row) < profile.width or (wordy and not profile.spans(row) and profile.width > 1)
    return narrow and (not values or text.endswith(":") or place in profile.valued)
