"""Split a text file into cells. chardet names its encoding, and CleverCSV its dialect."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, islice, tee
from typing import Any

import chardet
import clevercsv

from stablegd.tables.cells import ONES
from stablegd.tables.layout import extract
from stablegd.tables.options import SPACES
from stablegd.tables.regular import read_regular
from stablegd.tables.spelling import fold, key
from stablegd.tables.table import LIMITS, Table

_UNICODE = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
_CODE_PAGES = ["cp1251", "cp1253", "cp1255", "cp1256", "cp932", "gb18030", "big5", "cp949"]
# Stretches of ASCII read the same in every code page, and would drown a table's few words.
_NO_EVIDENCE = re.compile(rb"(?<=[\t-@])[\t-~]{2,}[\0-@]\0*|(?:[\t-@]\0)+(?=[\t-@]\0)")
_ROW = re.compile(r'(?:"[^"]*+"|\w)(?:[^\n"]++|"[^"]*+")*+')
_NO_SEPARATOR = "\0"
_STATA_AND_SPSS = (b"<stata_dta>", b"$FL2", b"$FL3")


def read_text(content: bytes, table: Table) -> None:
    text, separator = _decode(content, table), table.options.separator
    if re.match(r'\s*(?:<[?!]|<html|<table|\{\s*"|\[\s*[{\[])', text, re.IGNORECASE):
        raise table.error("holds JSON, XML or HTML. Save the table as CSV or xlsx.")
    if declared := re.match(r'"?sep=(.)"?[,;\t ]*(?=\n)', text, re.IGNORECASE):
        separator, text = separator or declared[1], text[declared.end() :]
    dialect = _dialect(text, separator, table)
    table.options = replace(table.options, separator=dialect["delimiter"])
    with suppress(ValueError):  # Whatever is amiss is explained when each row is looked at.
        if read_regular(text, dialect, partial(_rows, dialect=dialect, table=table), table):
            return
    count = sum(1 for _ in islice(_ROW.finditer(text), LIMITS["rows"] + 999))
    extract(_rows(text, dialect, table), count, table)


def _decode(content: bytes, table: Table) -> str:
    sample = _NO_EVIDENCE.sub(b"", content[:9999] if content.isascii() else content)
    # Offered every script, chardet takes a lone °C or größe for Korean.
    known = [*_UNICODE, "cp1252", *(_CODE_PAGES if re.search(rb"[\x80-\xff]{4}", sample) else ())]
    found = chardet.detect(sample, max_bytes=len(sample) + 1, include_encodings=known)["encoding"]
    if not (encoding := table.options.encoding or found) or content.startswith(_STATA_AND_SPSS):
        raise table.error(
            "is not text, xlsx or Parquet. Save it as CSV, uncompressed, or give --encoding."
        )
    try:
        text = content.decode(encoding)
    except (LookupError, UnicodeError) as error:
        line = content.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise table.error(f"this is not {encoding} text. Give its --encoding.", line) from None
    if not table.options.encoding and encoding.lower() not in _UNICODE:
        table.notices.append(f"Read the file as {encoding}. If it looks wrong, give --encoding.")
    table.notices += ["Read NUL bytes as spaces."] if "\0" in text else []
    # Joined files have byte-order marks inside, and MS-DOS ends a file with Ctrl-Z.
    text = text.replace("\ufeff", "").replace("\u200b", "").replace("\0", " ").rstrip("\x1a")
    return re.sub(r"\r\r?\n|\r", "\n", text) if "\r" in text else text


def _dialect(text: str, separator: str | None, table: Table) -> dict[str, Any]:
    text = text.split("\n", (table.options.header or 1) - 1)[-1]
    lines = (found[1] for found in re.finditer(r"(?m)^(?!# ) *+(.{0,5000}\S)", text))
    # CleverCSV knows neither padding nor runs of spaces.
    sample = re.sub(" +(?=[,;\t| ])|(?<=[,;\t|]) +", "", "\n".join(islice(lines, 200))[:16_000])
    # A file to predict may have one column, whose commas or spaces are then inside its cells.
    schema, first = table.schema, fold(text.lstrip()[:999].partition("\n")[0].strip('"'))
    lone = len(schema.columns) == 2 and schema.decimal == "," and re.fullmatch(r"[-\d,\n]+", sample)
    category = key(first) in map(key, chain(*schema.categories.values()))
    if lone or category or first in map(fold, schema.columns):
        separator = separator or _NO_SEPARATOR
    offered = [separator] if separator else [",", ";", "\t", "|", SPACES]
    found = clevercsv.Detector().detect(
        re.sub("1{5,}", "11111", sample.translate(ONES)) or "-", offered, method="consistency"
    )
    spaced = re.fullmatch(r"(-?\d+,\d+ )+-?\d+,\d+", sample.rpartition("\n")[2])
    if not separator and (found is None or (spaced and found.delimiter == ",")):
        raise table.error("can be split into cells in two ways. Say which, with --separator.")
    return {
        "delimiter": separator or (found and found.delimiter) or _NO_SEPARATOR,
        "quotechar": "'" if found and found.quotechar == "'" and '"' not in text else '"',
        "escapechar": "\\" if found and found.escapechar == "\\" and '\\"' in sample else None,
    }


def _rows(text: str, dialect: dict[str, Any], table: Table) -> Iterator[tuple[int, list[str]]]:
    lines = (found[0] for found in re.finditer(r".*\n", text + "\n\n"))
    if dialect["delimiter"] == SPACES:
        # The # before a header must not become a cell of its own.
        lines = (re.sub("^# +", "#\xa0", at.replace("\t", " ").strip()) + "\n" for at in lines)
    csv.field_size_limit(max(csv.field_size_limit(), len(text) + 2))
    ahead, behind = tee(lines)
    reader, start = csv.reader(ahead, skipinitialspace=True, **dialect), 1
    try:
        for record in reader:
            # People type on after a closing quote. That is harmless, unless it swallows rows.
            if len(spanned := list(islice(behind, reader.line_num + 1 - start))) > 1:
                list(csv.reader(spanned, skipinitialspace=True, strict=True, **dialect))
            if any(cells := [cell.strip() for cell in record]):
                yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise table.error(f"{error}. Close its quotes, and double inner ones.", start) from None
