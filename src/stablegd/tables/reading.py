"""Read a comma-separated UTF-8 file with a header."""

import csv
import io
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd

from stablegd.base.errors import InputError
from stablegd.base.memory import require_memory
from stablegd.tables.table import Table, is_number

_SAVE_AS = "Save it as comma-separated UTF-8 text, with the column names in the first line."
# A short cell takes about this many times its length as a Python string in a list.
_BYTES_PER_BYTE = 25


def read_table(path: Path) -> Table:
    """Return the file's cells. Lines with nothing in them are passed over."""
    records, lines = _records(_text(path), path.name)
    if len(records) < 2:
        content = "has a header but no rows" if records else "is empty"
        raise InputError(f"{path.name} {content}. Give a header line and one line for each row.")
    header = records[0]
    if len(header) == 1 or any(mark in header[0] for mark in ";\t"):
        raise InputError(
            f"{path.name}, line {lines[0]}: the header does not list columns between commas, and "
            f"at least one input and a target are needed. {_SAVE_AS}"
        )
    if sum(map(is_number, header)) > len(header) / 2 and header != [*map(str, range(len(header)))]:
        raise InputError(
            f"{path.name}, line {lines[0]}: this looks like data, not column names. "
            "Add a first line that names the columns in words."
        )
    names = [name or f"column {number}" for number, name in enumerate(header, 1)]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"{path.name} has two columns named {repeated[0]!r}. Rename one.")
    for record, line in zip(records, lines, strict=True):
        if len(record) != len(header):
            raise InputError(
                f"{path.name}, line {line}: {len(record)} cell(s), but the header has "
                f"{len(header)}. Give every row one cell per column, and quote any with a comma."
            )
    return Table(path.name, pd.DataFrame(records[1:], columns=names), np.array(lines[1:]))


def _text(path: Path) -> str:
    try:
        require_memory(_BYTES_PER_BYTE * path.stat().st_size, f"Reading {path}", "Use fewer rows.")
        text = path.read_bytes().decode("utf-8-sig")
    except FileNotFoundError:
        raise InputError(f"There is no file {path}. Check the path.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Give a readable file.") from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(f"{path.name} is not UTF-8 text. {_SAVE_AS}")
    return text


def _records(text: str, source: str) -> tuple[list[list[str]], list[int]]:
    reader = csv.reader(io.StringIO(text, newline=""), skipinitialspace=True, strict=True)
    records, lines, line = [], [], 1
    try:
        for record in reader:
            if any(cells := [cell.strip() for cell in record]):
                records.append(cells)
                lines.append(line)
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{source}, line {line}: {error}. Check its quotes. {_SAVE_AS}") from None
    return records, lines
