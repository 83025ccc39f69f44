"""Read workbooks and Parquet files, whose cells keep their own types."""

import io
import re
import zipfile
from typing import Any

import pandas as pd
import pyarrow as pa
import python_calamine as calamine
from pyarrow import parquet

from stablegd.base.memory import require_memory
from stablegd.report.words import listed
from stablegd.tables.dtypes import text_of
from stablegd.tables.layout import extract, name_columns
from stablegd.tables.spelling import fold
from stablegd.tables.table import Table


def read_sheet(content: bytes, table: Table) -> None:
    """Give the table the cells of the named sheet, or of the first that is not far too small."""
    try:
        if content.startswith(b"PK"):
            _check_archive(zipfile.ZipFile(io.BytesIO(content)), table)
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
        raise table.error("is empty. Give a header row, and the data below it.")
    largest = max(sheet.height * sheet.width for sheet in sheets)
    chosen = next(sheet for sheet in sheets if 5 * sheet.height * sheet.width >= largest)
    table.check(chosen.total_height * chosen.total_width, "cells")
    if others := listed(sheet.name for sheet in sheets if sheet is not chosen):
        table.notices.append(f"Read the sheet {chosen.name!r}. --sheet chooses another: {others}.")
    rows = chosen.to_python(skip_empty_area=False)
    # A cell merged downwards holds its value for every row that it spans.
    for (top, left), (bottom, _) in chosen.merged_cell_ranges or ():
        for row in rows[top + 1 : bottom + 1] if left < len(rows[0]) else ():
            row[left] = rows[top][left]
    texts = ([text_of(cell).strip() for cell in row] for row in rows)
    filled = ((line, row) for line, row in enumerate(texts, 1) if any(row))
    used = extract(filled, sum(row.count("") < len(row) for row in rows), table)
    own = pd.DataFrame([rows[line - 1] for line in table.lines], table.lines, dtype=object)
    own = own[used].set_axis(table.names, axis=1)
    is_text = own.map(lambda cell: isinstance(cell, str | bool))
    table.cells = own.mask(is_text, table.cells).mask(table.cells == "").infer_objects()


def _check_archive(archive: zipfile.ZipFile, table: Table) -> None:
    """calamine lays a sheet out densely, so one far value could exhaust the memory."""
    table.check(sum(part.file_size for part in archive.infolist()) / 1e6, "MB", " once unpacked")
    for part in (part for part in archive.infolist() if part.file_size < 20e6):
        if found := re.findall(rb'<c r="([A-Z]+)(\d+)"[^>]*(?<!/)>', archive.read(part)):
            letters = max({letters for letters, _ in found}, key=lambda text: (len(text), text))
            width = sum(26**i * (letter - 64) for i, letter in enumerate(letters[::-1]))
            table.check(width * int(found[-1][1]), "cells", " as far as its farthest value")


def read_parquet(content: bytes, table: Table) -> None:
    """Give the table its columns. An index that pandas stored comes first."""
    try:
        file = parquet.ParquetFile(pa.BufferReader(content))
        table.check_shape(file.metadata.num_rows, len(file.schema))
        if not (file.metadata.num_rows and len(file.schema)):
            raise table.error("has no rows. Give a file with at least one.")
        _check_unpacked_size(file, table)
        frame = (data := file.read()).to_pandas(ignore_metadata=True, integer_object_nulls=True)
    except (pa.ArrowException, OSError) as error:
        raise table.error(f"is not a Parquet file that can be read ({error!r}).") from None
    stored = data.schema.pandas_metadata or {"columns": [], "index_columns": []}
    index, kinds = stored["index_columns"], {c["name"]: c["pandas_type"] for c in stored["columns"]}
    for place, (name, kind) in enumerate(zip(frame, map(str, data.schema.types), strict=True)):
        coded = kinds.get(name) == "categorical"
        if coded or re.match("bool|.*(string|binary)(_view)?$|[a-z_]*(list|struct|map)", kind):
            cells = frame.iloc[:, place].dropna()
            cells = cells.str.decode("utf-8", "replace") if kind.endswith("binary") else cells
            texts = cells.astype(str).str.strip().reindex(frame.index)
            # Digits alone, such as postal codes, were stored as text on purpose.
            coded = coded or texts.dropna().str.isdecimal().all()
            frame.isetitem(place, texts.astype("category") if coded else texts)
    order = sorted(range(frame.shape[1]), key=lambda place: frame.columns[place] not in index)
    names = [re.sub(r"^__index_level_\d+__$", "", frame.columns[place]) for place in order]
    table.cells = frame.iloc[:, order].set_axis(name_columns(names, len(names), table), axis=1)
    table.cells.index += 1
    table.stored_index = table.names[: sum(name in index for name in frame)]


def _check_unpacked_size(file: Any, table: Table) -> None:
    """A small file can hold long lists, or one long text many times over."""
    groups = [file.metadata.row_group(place) for place in range(file.num_row_groups)]
    size, cells = sum(group.total_byte_size for group in groups), 0
    for place, leaf in enumerate(file.schema):
        chunks = [group.column(place) for group in groups]
        table.check(cells := cells + sum(chunk.num_values for chunk in chunks), "cells")
        table.check(size / 1e6, "MB", " once unpacked")
        if leaf.physical_type.endswith("BYTE_ARRAY"):
            # No cell is longer than its chunk, so this many rows unpack to at most about 60 MB.
            rows = 1 + 60_000_000 // max(1, *(chunk.total_uncompressed_size for chunk in chunks))
            for batch in file.iter_batches(rows, columns=[leaf.path]):
                table.check((size := size + batch.nbytes) / 1e6, "MB", " once unpacked")
    # Text is copied several times on its way to a category.
    require_memory(8 * size, f"Reading {table.source}", "Use fewer rows, or drop its long texts.")
