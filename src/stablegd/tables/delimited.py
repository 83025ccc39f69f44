"""Split text into cells. CleverCSV picks the separator, and the standard library does the rest."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from stablegd.base.errors import InputError
from stablegd.tables.limits import MAX_COLUMNS, check_shape
from stablegd.tables.numbers import is_number
from stablegd.tables.options import SPACES, TrainingSchema
from stablegd.tables.profile import usual_width
from stablegd.tables.spelling import fold
from stablegd.tables.table import Grid

# In order of preference, where the sniffer cannot tell them apart.
_SEPARATORS = ("\t", ";", ",", "|", SPACES)
_DECLARED = re.compile(r'"?sep=(.)"?[,;\t ]*(?=\n|$)', re.IGNORECASE)
_DECIMAL_COMMAS = re.compile(r"\d,\d+ +-?\d+(?:,\d|$| )")
_SAMPLE_LINES, _SNIFFED_CELLS = 300, 2000
# A separator that no line holds, for a file of one column.
_NO_SEPARATOR = "\0"


def split(
    text: str, separator: str | None, schema: TrainingSchema, source: str
) -> tuple[Grid, str]:
    """Return the cells, and the separator that was used."""
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    if declared := _DECLARED.match(text):
        separator, text = separator or declared[1], text[declared.end() :]
    n_lines = text.count("\n")
    check_shape(source, n_lines, 1)
    sample = [line for line in text.lstrip("\n").split("\n", _SAMPLE_LINES)[:_SAMPLE_LINES] if line]
    separator = separator or _sniff(sample, schema, source)
    if separator == SPACES:
        text = _single_spaced(text)
    check_shape(source, n_lines, usual_width(_loosely(sample, separator)))

    quoting: dict[str, Any] = {"delimiter": separator, "skipinitialspace": True}
    mark = re.escape(separator)
    wrapped = re.compile(rf"(?:^|{mark}) *'[^']*' *(?:{mark}|$)")
    if any(map(wrapped.search, sample)) and '"' not in text:
        quoting["quotechar"] = "'"
    try:
        return _parse(text, source, strict=True, **quoting), separator
    except InputError:
        # Some programs escape a quote with a backslash, and people type on after a closing one.
        escape = "\\" if '\\"' in text else None
        grid = _parse(text, source, strict=False, escapechar=escape, **quoting)
        if any("\n" in cell for row in grid.rows for cell in row) or not _ends_closed(text):
            raise
        return grid, separator


def _parse(text: str, source: str, **dialect: Any) -> Grid:
    reader = csv.reader(io.StringIO(text), **dialect)
    rows, lines, line = [], [], 1
    try:
        for record in reader:
            if any(cells := [cell.strip() for cell in record]):
                rows.append(cells)
                lines.append(line)
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{source}, line {line}: {error}. Check that its quotes are closed, and that a quote "
            "inside a cell is doubled."
        ) from None
    return Grid(rows, lines, [])


def _ends_closed(text: str) -> bool:
    return text.rstrip().rpartition("\n")[2].replace('\\"', "").count('"') % 2 == 0


def _sniff(sample: list[str], schema: TrainingSchema, source: str) -> str:
    """Offer the sniffer the separators that cut most lines into equally many cells."""
    sample = [line for line in sample if not line.startswith("# ")] or sample
    if sample and _is_one_column(sample, schema):
        return _NO_SEPARATOR
    shares: dict[str, float] = {}
    for separator in _SEPARATORS:
        rows = _loosely(sample, separator)
        if (width := usual_width(rows)) > 1:
            if width > MAX_COLUMNS and separator != SPACES:
                check_shape(source, 1, width)
            shares[separator] = sum(len(row) == width for row in rows) / len(rows)
    if not shares:
        return _NO_SEPARATOR
    best = max(shares.values())
    candidates = [separator for separator, share in shares.items() if share >= 0.8 * best]
    if len(candidates) == 1:
        return candidates[0]
    # To the sniffer, the commas of 1,5 2,5 3,5 look like separators.
    if set(candidates) == {",", SPACES} and all(
        _DECIMAL_COMMAS.search(line) for line in sample[-5:]
    ):
        return SPACES
    # Most files never need it, and it takes a tenth of a second to import.
    from clevercsv.consistency import ConsistencyDetector
    from clevercsv.dialect import SimpleDialect

    detector = ConsistencyDetector(skip=False)

    def consistency(separator: str) -> float:
        rows = _loosely(sample, separator)
        # Written out again, the rows have no padding and no cut in the middle of a quote.
        kept = rows[-max(2, _SNIFFED_CELLS // usual_width(rows)) :]
        csv.writer(written := io.StringIO(), delimiter=separator).writerows(kept)
        dialect = SimpleDialect(separator, '"', "")
        scores = detector.compute_consistency_scores(written.getvalue(), [dialect])
        return float(scores[dialect].Q or 0)

    return max(candidates, key=consistency)


def _is_one_column(sample: list[str], schema: TrainingSchema) -> bool:
    """Whether the commas or spaces of a file to predict lie inside its only column's cells."""
    known = [*schema.columns, *chain.from_iterable(schema.categories.values())]
    if fold(sample[0].strip('"')) in map(fold, known):
        return True
    return (
        schema.decimal == ","
        and len(schema.columns) == 2
        and all(is_number(line.strip()) for line in sample)
    )


def _loosely(sample: list[str], separator: str) -> list[list[str]]:
    text = "\n".join(sample)
    if separator == SPACES:
        text = _single_spaced(text)
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)

    def until_error() -> Iterator[list[str]]:
        try:
            yield from reader
        except csv.Error:
            return

    rows = ([cell.strip() for cell in row] for row in islice(until_error(), _SAMPLE_LINES))
    return [row for row in rows if any(row)]


def _single_spaced(text: str) -> str:
    return "\n".join(line.strip() for line in text.replace("\t", " ").split("\n"))
