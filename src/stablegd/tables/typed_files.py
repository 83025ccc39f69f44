"""Read workbooks and Parquet files, whose cells keep their own types."""

import io
import re
import zipfile
from typing import Any

import pandas as pd
import pyarrow as pa
import python_calamine as calamine
from pyarrow import parquet

from stablegd.tables.limits import MAX_CELLS, MAX_MEGABYTES, check_limit, check_shape
from stablegd.tables.spelling import fold, listed
from stablegd.tables.table import Table


def read_sheet(content: bytes, table: Table) -> list[list[Any]]:
    """Return the rows of the named sheet, or of the first that is not far below the largest."""
    try:
        parts = zipfile.ZipFile(io.BytesIO(content)).infolist() if content[:2] == b"PK" else []
        check_limit(table.source, sum(p.file_size for p in parts) / 1e6, MAX_MEGABYTES, "MB inside")
        book = calamine.CalamineWorkbook.from_filelike(io.BytesIO(content))
        visible = calamine.SheetVisibleEnum.Visible
        names = [sheet.name for sheet in book.sheets_metadata if sheet.visible == visible]
        if wanted := table.options.sheet:
            known = {str(place): name for place, name in enumerate(book.sheet_names, 1)}
            known |= {fold(name): name for name in book.sheet_names}
            if fold(wanted) not in known:
                raise table.error(f"has no sheet {wanted!r}. Choose one of: {listed(names, 20)}.")
            names = [known[fold(wanted)]]
        sheets = [sheet for name in names if (sheet := book.get_sheet_by_name(name)).height]
    except (calamine.CalamineError, zipfile.BadZipFile, OSError) as error:
        remedy = "Save it as xlsx or CSV, with no password and no cell far beyond the table."
        raise table.error(f"is not a workbook that can be read ({error}). {remedy}") from None
    if not sheets:
        return []
    largest = max(sheet.height * sheet.width for sheet in sheets)
    chosen = next(sheet for sheet in sheets if 5 * sheet.height * sheet.width >= largest)
    bottom, right = (place + 1 for place in chosen.end or (0, 0))
    check_shape(f"{table.source}, as far as its last cell in row {bottom:,},", bottom, right, False)
    if others := listed(sheet.name for sheet in sheets if sheet is not chosen):
        table.notices.append(f"Read the sheet {chosen.name!r}. --sheet chooses another: {others}.")
    rows = chosen.to_python(skip_empty_area=False)
    # A cell merged downwards holds its value for every row that it spans.
    for (top, left), (bottom, _) in chosen.merged_cell_ranges or ():
        for row in rows[top + 1 : bottom + 1] if left < right else ():
            row[left] = rows[top][left]
    return rows


def read_parquet(content: bytes, table: Table) -> tuple[pd.DataFrame, int]:
    """Return the columns, and how many of the first ones are an index that pandas stored."""
    try:
        file = parquet.ParquetFile(pa.BufferReader(content))
        check_shape(table.source, file.metadata.num_rows, len(file.schema), table.for_training)
        _check_unpacked_size(file, table.source)
        data = file.read()
        frame = data.to_pandas(ignore_metadata=True, integer_object_nulls=True)
    except (pa.ArrowException, OSError) as error:
        raise table.error(f"is not a Parquet file that can be read ({error!r}).") from None
    for place, kind in enumerate(data.schema.types):
        if re.match("bool|.*(string|binary)(_view)?$|[a-z_]*(list|struct|map)", str(kind)):
            texts = frame.iloc[:, place].astype(str).str.strip().where(frame.iloc[:, place].notna())
            # Digits alone, such as postal codes, were stored as text on purpose.
            codes = texts.dropna().str.isdecimal().all()
            frame.isetitem(place, texts.astype("category") if codes else texts)
    index = (data.schema.pandas_metadata or {}).get("index_columns", [])
    later = [name not in index for name in data.column_names]
    frame.columns = [re.sub(r"^__index_level_\d+__$", "", name) for name in data.column_names]
    frame = frame.iloc[:, sorted(range(len(later)), key=later.__getitem__)]
    return frame.set_axis(range(1, len(frame) + 1)), later.count(False)


def _check_unpacked_size(file: Any, source: str) -> None:
    """A small file can hold long lists, or one long text many times over."""
    groups = [file.metadata.row_group(place) for place in range(file.num_row_groups)]
    size, cells = sum(group.total_byte_size for group in groups), 0
    for place, leaf in enumerate(file.schema if groups else ()):
        chunks = [group.column(place) for group in groups]
        check_limit(source, cells := cells + sum(c.num_values for c in chunks), MAX_CELLS, "cells")
        check_limit(source, size / 1e6, MAX_MEGABYTES, "MB inside")
        if leaf.physical_type.endswith("BYTE_ARRAY"):
            # No cell is longer than its chunk, so this many rows unpack to at most about 60 MB.
            rows = 1 + 60_000_000 // max(1, *(chunk.total_uncompressed_size for chunk in chunks))
            for batch in file.iter_batches(rows, columns=[leaf.path]):
                check_limit(source, (size := size + batch.nbytes) / 1e6, MAX_MEGABYTES, "MB inside")
