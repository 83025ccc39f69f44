"""Read a CSV, TSV, spreadsheet or Parquet file into a table of text."""

import re
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd

from stablegd.base.errors import InputError
from stablegd.tables.dates import date_orders
from stablegd.tables.decoding import decode
from stablegd.tables.delimited import split
from stablegd.tables.layout import extract, name_columns
from stablegd.tables.limits import MAX_BYTES, check_bytes
from stablegd.tables.numbers import decimal_marks
from stablegd.tables.options import ReadOptions, TrainingSchema
from stablegd.tables.profile import is_value
from stablegd.tables.spelling import MISSING_WORDS, fold, listed
from stablegd.tables.table import Grid, Table
from stablegd.tables.typed_files import PARQUET_START, WORKBOOK_STARTS, read_parquet, read_sheet

__all__ = ["ReadOptions", "TrainingSchema", "read_table"]

_MARKUP = re.compile(r'\s*(?:<[?!]|<html|<table|\{\s*"|\[\s*[{\[])', re.IGNORECASE)
# A file's habits show in this many of a column's different cells.
_TELLING_CELLS = 2000


def read_table(
    path: Path, options: ReadOptions | None = None, schema: TrainingSchema | None = None
) -> Table:
    """Return the file's table. The format is told by the content, whatever the file's name.

    For a file to predict, pass the training table's `Prepared.schema`.
    """
    options, schema = options or ReadOptions(), schema or TrainingSchema()
    options = replace(options, missing=options.missing or schema.missing)
    source, content, separator = path.name, _content(path), None
    header: list[str] | None
    if options.sheet is not None and not content.startswith(WORKBOOK_STARTS):
        raise InputError(f"{source} is not a workbook, so it has no sheets. Leave --sheet out.")
    if content.startswith(PARQUET_START):
        header, grid = read_parquet(content, source)
        if not grid.rows:
            raise InputError(f"{source} has no rows. Give a file with at least one.")
    elif content.startswith(WORKBOOK_STARTS):
        sheet = read_sheet(content, options.sheet, source)
        header, grid = extract(sheet, options, schema, source)
    else:
        text, notices = decode(content, options.encoding, source)
        if _MARKUP.match(text):
            raise InputError(f"{source} holds JSON, XML or HTML. Save the table as CSV or xlsx.")
        grid, separator = split(text, options.separator, schema, source)
        header, grid = extract(replace(grid, notices=notices), options, schema, source)

    if schema.columns:
        grid = _with_empty_rows_told(grid)
    cells = np.array(grid.rows, dtype=object)
    # Margins and trailing separators make columns with neither a name nor a cell.
    used = [j for j in range(cells.shape[1]) if (header and header[j]) or any(cells[:, j])]
    if header is None and schema.columns:
        used = list(range(used[-1] + 1))
    names, notices = name_columns(header and [header[j] for j in used], len(used), schema)
    frame = pd.DataFrame(cells[:, used], columns=names, dtype=object)
    options = replace(options, separator=separator)
    lines = np.array(grid.lines, dtype=np.intp)
    typed = frozenset(name for name, j in zip(names, used, strict=True) if j in grid.typed)
    return _settled(
        Table(source, frame, lines, options, grid.notices + notices, schema, typed=typed)
    )


def _content(path: Path) -> bytes:
    try:
        check_bytes(path.name, path.stat().st_size)
        with path.open("rb") as file:
            # A pipe has no size to check beforehand.
            content = file.read() if path.is_file() else file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        raise InputError(f"There is no file {path}. Check the path.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Give a readable file.") from None
    check_bytes(path.name, len(content))
    return content


def _with_empty_rows_told(grid: Grid) -> Grid:
    """Predictions are matched to rows by order, so an empty row must not vanish unnoticed."""
    gaps = [
        line
        for row, (start, following) in zip(grid.rows, pairwise(grid.lines), strict=False)
        if following > start + 1
        for line in range(start + 1 + "".join(row).count("\n"), following)
    ]
    if not gaps:
        return grid
    notice = f"Line(s) {listed(gaps)} hold no data, and get no prediction."
    # In a file of one column, that is how a missing cell looks, unless it is double spaced.
    if len(grid.rows[0]) == 1 and (len(gaps) == 1 or len(gaps) < len(grid.rows) - 1):
        by_line = dict(zip(grid.lines, grid.rows, strict=True))
        lines = sorted([*grid.lines, *gaps])
        grid = replace(grid, rows=[by_line.get(line, [""]) for line in lines], lines=lines)
        notice = f"Read line(s) {listed(gaps)} as missing cells."
    return replace(grid, notices=[*grid.notices, notice])


def _settled(table: Table) -> Table:
    """Note the decimal mark, the order of dates and the missing words that its columns show."""
    marks, orders, missing = set(), set(), set()
    for name in table.names:
        distinct = list(pd.unique(table.text(name))[:_TELLING_CELLS])
        absent = {cell for cell in distinct if cell.casefold() in MISSING_WORDS}
        present = [cell for cell in distinct if cell and cell not in absent]
        if 2 * sum(map(is_value, present[:25])) > len(present[:25]):
            marks |= set() if name in table.typed else decimal_marks(present)
            orders |= date_orders(present)
            missing |= set(map(fold, absent))
    options, schema = table.options, table.schema
    # A file with another separator came from elsewhere, and may have another decimal mark.
    if not marks and (options.separator == schema.separator or len(table.names) == 1):
        marks = {schema.decimal} if schema.decimal else marks
    orders = orders or ({schema.dates} if schema.dates else orders)
    options = replace(
        options,
        decimal=options.decimal or (marks.pop() if len(marks) == 1 else None),
        dates=options.dates or (orders.pop() if len(orders) == 1 else None),
    )
    return replace(table, options=options, missing_words=frozenset(missing))
