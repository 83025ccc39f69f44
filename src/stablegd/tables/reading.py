"""Read a CSV, TSV, workbook or Parquet file into a table."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from stablegd.base.errors import InputError
from stablegd.tables.cells import date_orders, decimal_marks, is_value
from stablegd.tables.delimited import split_text
from stablegd.tables.dtypes import text_of
from stablegd.tables.layout import extract, unique_names
from stablegd.tables.limits import MAX_MEGABYTES, check_limit
from stablegd.tables.options import ReadOptions, TrainingSchema
from stablegd.tables.spelling import fold, is_absent, listed
from stablegd.tables.table import Table
from stablegd.tables.totals import drop_totals
from stablegd.tables.typed_files import read_parquet, read_sheet


def read_file(
    path: Path,
    options: ReadOptions | None = None,
    schema: TrainingSchema | None = None,
    target: str | None = None,
    for_training: bool = False,
) -> Table:
    """Return the file's table. The content tells the format, and `target` helps find the header."""
    options, schema = options or ReadOptions(), schema or TrainingSchema()
    options = replace(options, missing=options.missing or schema.missing)
    table = Table(path.name, options=options, schema=schema, for_training=for_training)
    try:
        check_limit(path.name, path.stat().st_size / 1e6, MAX_MEGABYTES, "MB")
        with path.open("rb") as file:  # A pipe has no size to check beforehand.
            content = file.read(-1 if path.is_file() else MAX_MEGABYTES * 10**6 + 1)
    except OSError as error:
        raise InputError(f"There is no file {path} that can be read: {error.strerror}.") from None
    check_limit(path.name, len(content) / 1e6, MAX_MEGABYTES, "MB")
    # Zip archives (xlsx and ods), and Excel's older format
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        rows = dict(enumerate(read_sheet(content, table), 1))
        texts = {
            at: [text_of(c).strip() for c in row] for at, row in rows.items() if set(row) != {""}
        }
        used = extract(
            (row for row in texts.items() if any(row[1])), len(texts), table, target or ""
        )
        own = pd.DataFrame([[rows[at][j] for j in used] for at in table.cells.index], dtype=object)
        is_text = own.map(lambda cell: isinstance(cell, str | bool)).to_numpy()
        table.cells = table.cells.where(is_text, own.to_numpy()).replace("", np.nan).infer_objects()
    elif options.sheet is not None:
        raise table.error("is not a workbook, so it has no sheets. Leave --sheet out.")
    elif content.startswith(b"PAR1\x15"):
        cells, levels = read_parquet(content, table)
        if cells.empty:
            raise table.error("has no rows. Give a file with at least one.")
        table.cells = cells.set_axis(unique_names([*cells], table), axis=1)
        table.stored_index = table.names[:levels]
        return _with_habits(table)
    else:
        extract(*split_text(content, table), table, target or "")
    _tell_of_gaps(table)
    drop_totals(_with_habits(table))
    return table


def _tell_of_gaps(table: Table) -> None:
    """Point out labels written once for a block, and rows to predict that would vanish."""
    cells, lines = table.cells, table.cells.index
    filled = (cells.notna() & (cells != "")).to_numpy()
    apart = filled.sum(axis=0) > np.maximum(1, 4 * (filled[1:] & filled[:-1]).sum(axis=0))
    if names := listed(cells.columns[filled[0] & apart & (len(lines) > 5)]):
        advice = "If a cell stands for the rows below it, fill it down."
        table.notices.append(f"Read the empty cells of {names} as missing. {advice}")
    gaps: list[int] = []
    for row in np.flatnonzero(np.diff(lines) > 1) if table.schema.columns else ():
        gaps += range(
            lines[row] + 1 + "".join(map(str, cells.iloc[row])).count("\n"), lines[row + 1]
        )
    # In a file of one column, that is how a missing cell looks, unless it is double spaced.
    if gaps and len(table.names) == 1 and len(gaps) < max(2, len(lines) - 1):
        table.cells = cells.reindex(sorted([*lines, *gaps]))
        table.notices.append(f"Read line(s) {listed(gaps)} as missing cells.")
    elif gaps:
        table.notices.append(f"Line(s) {listed(gaps)} hold no data, and get no prediction.")


def _with_habits(table: Table) -> Table:
    """Note the decimal mark, the order of dates and the missing words that its columns show."""
    marks, orders, options, schema = set[str](), set[str](), table.options, table.schema
    for name in table.cells.select_dtypes(["object", "string"]):
        distinct = table.cells[name].dropna().unique()[:2000]
        present = [text for text in map(text_of, distinct) if not is_absent(text)][:25]
        if 2 * sum(map(is_value, present)) > len(present):
            texts = [cell for cell in distinct if isinstance(cell, str)]
            table.missing_words |= {fold(cell) for cell in texts if is_absent(cell)}
            marks, orders = marks | decimal_marks(texts), orders | date_orders(texts)
    # A file with another separator came from elsewhere, and may have another decimal mark.
    alike = options.separator == schema.separator or len(table.names) == 1
    decimal = options.decimal or _agreed(marks, schema.decimal if alike else None)
    dates = options.dates or _agreed(orders, schema.dates)
    table.options = replace(options, decimal=decimal, dates=dates)
    return table


def _agreed(found: set[str], trained: str | None) -> str | None:
    return trained if not found else min(found) if len(found) == 1 else None
