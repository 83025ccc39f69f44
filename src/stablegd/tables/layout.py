"""Take the table out of what surrounds it: titles, units, comments and footnotes."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice, takewhile

import pandas as pd

from stablegd.tables.cells import is_value
from stablegd.tables.header import Profile, Row, find_header
from stablegd.tables.limits import check_shape
from stablegd.tables.spelling import listed, tidy
from stablegd.tables.table import Table

# The header is sought among the first rows, and notes among the last.
_HEAD, _FOOT = 400, 30


def extract(found: Iterator[tuple[int, Row]], count: int, table: Table, target: str) -> list[int]:
    """Give the table its cells, from `count` rows with their lines. Return the columns' places."""

    def skip(lines: Iterable[int], what: str) -> None:
        if skipped := {line: rows.pop(line) for line in list(lines)}:
            first = listed([next(filter(None, skipped[min(skipped)]))])
            table.notices.append(f"Skipped line(s) {listed(sorted(skipped))} ({first}) {what}.")

    if not (rows := dict(islice(found, _HEAD))):
        raise table.error("is empty. Give a header line and one line for each row.")
    profile, later = Profile([*rows.values()], table.options.missing), count - len(rows)
    check_shape(table.source, 0, profile.width, table.for_training)
    if (line := table.options.header) is None:
        line = find_header(rows, profile, table, target)
    elif line and line not in rows:
        raise table.error(f"has nothing on line {line}. Give --header another line, or none.")
    header = rows.pop(line, [])
    above = takewhile(lambda at: at < line if line else _is_note(rows[at], True, profile), rows)
    skip(above, "above the table")
    units = takewhile(lambda at: line and profile.describes_columns(rows[at]), [*rows][:-1][:3])
    skip(units, "as units or descriptions. If they are the names, give --header")
    check_shape(table.source, len(rows) + later, profile.width, table.for_training)
    rows.update(found)
    again = header if any(profile.count(header)[1:2]) or profile.labels else None
    skip((at for at, row in rows.items() if row == again), "as the header again")
    skip((at for at, row in rows.items() if profile.is_comment(row)), "as comments")
    foot = [*rows][1:][: -_FOOT - 1 : -1]
    skip(takewhile(lambda at: _is_note(rows[at], at - 1 not in rows, profile), foot), "as notes")
    if not rows:
        raise table.error("has a header but no rows. If that line is data, give --header none.")
    # R writes no name above its row names.
    row_names = {row[0] for row in rows.values() if len(row) == len(header) + 1 > 2}
    if len(row_names) == len(rows) > 2 and any(row[-1] for row in rows.values()):
        header.insert(0, "")
    width = len(header) or profile.width
    needed = max(
        j for row in [header] * bool(header) or profile.rows for j, c in enumerate(row, 1) if c
    )
    # Trailing separators may come and go, but a cell too many or too few is an error.
    for line, row in rows.items():
        if len(row) != width and (len(row) < needed or any(row[width:])):
            remedy = "Quote any cell that holds the separator, or give --separator or --header."
            raise table.error(f"{len(row)} cell(s), but the table has {needed}. {remedy}", line)
    cells = pd.DataFrame(
        [(row + [""] * width)[:width] for row in rows.values()], [*rows], dtype=object
    )
    # Margins make columns with neither a name nor a cell.
    used = [j for j in range(width) if any(header[j : j + 1]) or any(cells[j])]
    used = list(range(used[-1] + 1)) if table.schema.columns and not header else used
    names = (
        unique_names([header[j] for j in used], table) if header else _numbered(len(used), table)
    )
    table.cells = cells[used].set_axis(names, axis=1)
    return used


def unique_names(header: Row, table: Table) -> list[str]:
    names, seen = [tidy(name) for name in header], Counter[str]()
    names[0] = re.sub("^# (?!of )", "", names[0])  # NumPy writes its header as a comment.
    for place, name in enumerate(given := names.copy()):
        seen[name] += 1
        if not name or seen[name] > 1:
            names[place] = f"{name} ({seen[name]})" if name else f"column {place + 1}"
            while names[place] in given:
                names[place] += "'"
            table.notices.append(
                f"Column {place + 1} has no name of its own: it is {names[place]!r}."
            )
    return names


def _numbered(width: int, table: Table) -> list[str]:
    """Name the columns of a file with no header: as in training, or else by their places."""
    trained, numbered = table.schema.columns, [f"column {j}" for j in range(1, width + 1)]
    inputs = [name for name in trained if name != table.schema.target]
    names = list(next(known for known in (trained, inputs, numbered) if len(known) == width))
    table.notices.append(f"Found no header (see --header), so the columns are {listed(names)}.")
    return names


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
