"""Read a CSV, TSV, workbook or Parquet file, or a built-in example."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from stablegd.base.arrays import choose
from stablegd.base.errors import DataWarning, InputError
from stablegd.report.words import listed
from stablegd.tables.cells import date_orders, decimal_marks
from stablegd.tables.columns import Column, as_frame
from stablegd.tables.dtypes import kind_of
from stablegd.tables.identifiers import plain_measurements, read_input
from stablegd.tables.options import ReadOptions, TrainingSchema
from stablegd.tables.spelling import fold, is_absent
from stablegd.tables.table import LIMITS, Table
from stablegd.tables.target import Task, read_target
from stablegd.tables.totals import drop_totals
from stablegd.tables.typed_files import read_parquet, read_sheet


def read_table(
    path: str | Path,
    *,
    target: str | None = None,
    categorical: Sequence[str] = (),
    keep: Sequence[str] = (),
    **options: Any,
) -> pd.DataFrame:
    """Return a file's numbers, dates and categories, indexed by line, as the commands read them.

    Whatever was skipped, converted or set aside is told by a `DataWarning`.

    Args:
        path: A CSV, TSV, workbook or Parquet file.
        target: The column to predict, read as a quantity or as classes. Its name tells the header.
        categorical: Columns to read as categories, although they hold numbers or dates.
        keep: Columns to keep as written, although they look like IDs or free text.
        **options: `separator`, `encoding`, `sheet`, `header` (a line, or 0), `decimal`, `dates`
            and `missing` (a list), which act as the commands' flags do.

    Raises:
        InputError: The file cannot be read, or can be read in two ways.
    """
    table = read_file(Path(path), ReadOptions(target=target, **options))
    as_text, kept, found = table.find_all(categorical), table.find_all(keep), {}
    target = target and table.find(target)
    plain = plain_measurements(table) - {target, *as_text}
    for name in (name for name in table.names if name not in plain):
        column = Column(table, name)
        if name == target:
            task: Task | None = "classification" if name in as_text else None
            found[name] = read_target(column, task, name in kept)[0]
        elif (read := read_input(column, name in as_text, name in kept))[1] is None:
            found[name] = read[0]
    for notice in table.notices:
        warnings.warn(notice, DataWarning, stacklevel=2)
    names = [name for name in table.names if name in found or name in plain]
    return table.cells[list(plain)].join(as_frame(found, table))[names].rename_axis("line")


def read_file(path: Path, options: ReadOptions, schema: TrainingSchema | None = None) -> Table:
    """Return the file's table. The content tells the format. A file to predict has a schema."""
    options = replace(options, missing=options.missing or (schema.missing if schema else ()))
    table = Table(path.name, options=options, schema=schema or TrainingSchema())
    try:
        table.check(path.stat().st_size / 1e6, "MB")
        with path.open("rb") as file:  # A pipe has no size to check beforehand.
            content = file.read(-1 if path.is_file() else LIMITS["MB"] * 10**6 + 1)
    except OSError as error:
        raise InputError(f"There is no file {path} that can be read: {error.strerror}.") from None
    table.check(len(content) / 1e6, "MB")
    # Zip archives (xlsx and ods), and Excel's older format
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        read_sheet(content, table)
    elif options.sheet is not None:
        raise table.error("is not a workbook, so it has no sheets. Leave --sheet out.")
    elif content.startswith(b"PAR1\x15"):
        read_parquet(content, table)
        return _with_habits(table)
    else:
        from stablegd.tables.delimited import read_text  # CleverCSV is slow to import.

        read_text(content, table)
    _tell_of_gaps(table)
    drop_totals(_with_habits(table))
    return table


def example_table(name: str) -> Table:
    """Return diabetes (Efron et al.) or breast_cancer (Wolberg et al.), from scikit-learn."""
    from sklearn import datasets

    name = choose(name, {known: known for known in ("diabetes", "breast_cancer")}, "example")
    if name == "diabetes":
        bunch = datasets.load_diabetes(as_frame=True, scaled=False)
        frame = bunch.data.assign(progression=bunch.target)
    else:
        bunch = datasets.load_breast_cancer(as_frame=True)
        frame = bunch.data.assign(diagnosis=bunch.target_names[bunch.target])
    return Table(name, frame.set_axis(frame.index + 2))


def _tell_of_gaps(table: Table) -> None:
    """Point out labels written once for a block, and rows to predict that would vanish."""
    cells, lines = table.cells, table.lines
    filled = (cells.notna() & (cells != "")).to_numpy()
    apart = filled.sum(axis=0) > np.maximum(1, 4 * (filled[1:] & filled[:-1]).sum(axis=0))
    if names := listed(cells.columns[filled[0] & apart & (len(lines) > 5)]):
        table.notices.append(f"If a cell of {names} stands for the empty ones below, fill it down.")
    gaps: list[int] = []
    for row in np.flatnonzero(np.diff(lines) > 1) if table.schema.columns else ():
        breaks = "".join(map(str, cells.iloc[row])).count("\n")
        gaps += range(lines[row] + breaks + 1, lines[row + 1])
    # In a file of one column, that is how a missing cell looks, unless it is double spaced.
    if gaps and len(table.names) == 1 and len(gaps) < max(2, len(lines) - 1):
        table.cells = cells.reindex(sorted([*lines, *gaps]))
        table.notices.append(f"Read line(s) {listed(gaps)} as missing cells.")
    elif gaps:
        table.notices.append(f"Line(s) {listed(gaps)} hold no data, and get no prediction.")


def _with_habits(table: Table) -> Table:
    """Note the decimal mark, the order of dates and the missing words that its columns show."""
    options, schema = table.options, table.schema
    marks, orders = set[Any](table.marks), set[Any]()
    for name in table.cells.select_dtypes(["object", "string"]):
        if (kind := kind_of(column := table.cells[name], in_file=True)) != "text":
            texts = [cell for cell in column.unique()[:2000] if isinstance(cell, str)]
            table.missing_words |= {fold(cell) for cell in texts if is_absent(cell)}
            marks |= decimal_marks(texts) if kind == "number" else set()
            orders |= date_orders(texts) if kind == "date" else set()
    # A file with another separator came from elsewhere, and may have another decimal mark.
    if not marks and (options.separator == schema.separator or len(table.names) == 1):
        marks = {schema.decimal}
    mark, order = (min(s) if len(s) == 1 else None for s in (marks, orders or {schema.dates}))
    table.options = replace(options, decimal=options.decimal or mark, dates=options.dates or order)
    return table
