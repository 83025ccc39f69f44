"""Read spreadsheets and Parquet files into the text that a clean CSV file would hold."""

import io
import re
import zipfile
from datetime import datetime
from typing import Any

from stablegd.base.errors import InputError
from stablegd.base.memory import require_memory
from stablegd.tables.limits import check_bytes, check_shape
from stablegd.tables.spelling import fold, listed
from stablegd.tables.table import Grid

# Zip archives (xlsx and ods), and Excel's older format.
WORKBOOK_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
PARQUET_START = b"PAR1\x15"

_LAST_CELL = re.compile(rb'<dimension ref="[A-Z]+\d+:([A-Z]+)(\d+)"')
_BYTES_PER_SHEET_CELL = 64


def read_sheet(content: bytes, wanted: str | None, source: str) -> Grid:
    """Return the named sheet, or else the first one that is not far smaller than the largest."""
    import python_calamine as calamine

    try:
        _check_workbook_size(content, source)
        book = calamine.CalamineWorkbook.from_filelike(io.BytesIO(content))
        if wanted is None:
            visible = calamine.SheetVisibleEnum.Visible
            names = [sheet.name for sheet in book.sheets_metadata if sheet.visible == visible]
        else:
            names = [_find_sheet(book.sheet_names, wanted, source)]
        sheets = [sheet for name in names if (sheet := book.get_sheet_by_name(name)).height]
    except (calamine.CalamineError, zipfile.BadZipFile, OSError) as error:
        raise InputError(
            f"{source} is not a workbook that can be read ({error}). Unzip it if it is an "
            "archive, or save it again as xlsx or CSV, with no password."
        ) from None
    if not sheets:
        return Grid([], [], [])
    largest = max(sheet.height * sheet.width for sheet in sheets)
    chosen = next(sheet for sheet in sheets if 5 * sheet.height * sheet.width >= largest)
    check_shape(source, chosen.height, chosen.width)

    values = chosen.to_python(skip_empty_area=False)
    typed = {j for row in values for j, v in enumerate(row) if isinstance(v, float) and v % 1}
    cells = [list(map(_text, row)) for row in values]
    # A cell merged downwards holds its value for every row that it spans.
    for (top, left), (bottom, _) in chosen.merged_cell_ranges or ():
        for row in cells[top + 1 : bottom + 1]:
            if left < len(row):
                row[left] = cells[top][left]
    lines = [line for line, row in enumerate(cells, 1) if any(row)]
    others = [sheet.name for sheet in sheets if sheet is not chosen]
    notice = f"Read the sheet {chosen.name!r}. Choose another with --sheet: {listed(others)}."
    rows = [cells[line - 1] for line in lines]
    return Grid(rows, lines, [notice] if others else [], frozenset(typed))


def read_parquet(content: bytes, source: str) -> tuple[list[str], Grid]:
    """Return the column names and the rows. An index that pandas stored comes first."""
    import pyarrow as pa
    from pyarrow import parquet

    try:
        file = parquet.ParquetFile(pa.BufferReader(content))
        check_shape(source, file.metadata.num_rows, file.metadata.num_columns)
        table = file.read()
        index = (table.schema.pandas_metadata or {}).get("index_columns", [])
        order = sorted(range(table.num_columns), key=lambda j: table.column_names[j] not in index)
        columns, typed = [], set()
        for place, column in enumerate(map(table.column, order)):
            if pa.types.is_floating(column.type) or pa.types.is_decimal(column.type):
                typed.add(place)
            if pa.types.is_floating(column.type) or pa.types.is_timestamp(column.type):
                # Arrow writes a float32 with its own shortest digits: 0.1, not 0.10000000149.
                column = column.cast(pa.string())
            columns.append(list(map(_text, column.to_pylist())))
    except (pa.ArrowException, OSError, ValueError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise InputError(
            f"{source} is not a Parquet file that can be read ({reason}). Write it again."
        ) from None
    names = [re.sub(r"^__index_level_\d+__$", "", table.column_names[j]) for j in order]
    rows = [list(row) for row in zip(*columns, strict=True)]
    return names, Grid(rows, list(range(1, len(rows) + 1)), [], frozenset(typed))


def _text(value: Any) -> str:
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    if isinstance(value, datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    return "" if value is None else str(value).replace("\u200b", "").strip()


def _find_sheet(names: list[str], wanted: str, source: str) -> str:
    known = {str(place): name for place, name in enumerate(names, 1)}
    known |= {fold(name): name for name in names}
    if fold(wanted) not in known:
        raise InputError(f"{source} has no sheet {wanted!r}. Choose one of: {listed(names, 20)}.")
    return known[fold(wanted)]


def _check_workbook_size(content: bytes, source: str) -> None:
    """The reader lays a sheet out densely, so one stray cell far away could exhaust the memory."""
    if not content.startswith(WORKBOOK_STARTS[0]):
        return
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        check_bytes(f"{source}, unpacked,", sum(part.file_size for part in archive.infolist()))
        for name in archive.namelist():
            if name.startswith("xl/worksheets/") and name.endswith(".xml"):
                with archive.open(name) as part:
                    last = _LAST_CELL.search(part.read(4096))
                if last:
                    width = sum(26**i * (c - ord("A") + 1) for i, c in enumerate(last[1][::-1]))
                    require_memory(
                        _BYTES_PER_SHEET_CELL * width * int(last[2]),
                        f"Reading {source} as far as cell {(last[1] + last[2]).decode()}",
                        "Delete the rows and columns beyond the table, or save it as CSV.",
                    )
