"""The commands' reader, for use from Python."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from stablegd.base.errors import DataWarning
from stablegd.tables.columns import Column, as_frame
from stablegd.tables.identifiers import read_input
from stablegd.tables.options import ReadOptions
from stablegd.tables.reading import read_file
from stablegd.tables.target import Task, read_target


def read_table(
    path: str | os.PathLike[str],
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
        **options: `separator`, `encoding`, `sheet`, `header` (a line, or 0), `decimal` ("." or
            ","), `dates` and `missing` (a list), which act as the commands' flags do.

    Raises:
        InputError: The file cannot be read, or can be read in two ways.
    """
    table = read_file(Path(path), ReadOptions(**options), target=target)
    as_text, kept, found = table.find_all(categorical), table.find_all(keep), {}
    target = target and table.find(target)
    for name in table.names:
        column = Column(table, name)
        if name == target:
            task: Task | None = "classification" if name in as_text else None
            found[name] = read_target(column, task, name in kept)[0]
        elif (read := read_input(column, name in as_text, name in kept))[1] is None:
            found[name] = read[0]
        table.notices += column.notices
    for notice in table.notices:
        warnings.warn(notice, DataWarning, stacklevel=2)
    return as_frame(found, table)
