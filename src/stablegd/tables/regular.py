"""Let pandas parse a long text file whose rows, between its two ends, are all plain data."""

import io
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from stablegd.tables.cells import decimal_marks
from stablegd.tables.layout import Row, extract
from stablegd.tables.table import Table

# In characters: how much of each end is searched for titles, the header and notes
_HEAD, _FOOT = 12_000, 2000


def read_regular(
    text: str,
    dialect: dict[str, Any],
    rows: Callable[[str], Iterator[tuple[int, Row]]],
    table: Table,
) -> bool:
    """Give the table its cells, or return False. A ValueError means the same."""
    n, separator = text.count("\n") + 1, dialect["delimiter"]
    if len(text) < 3 * _HEAD or n < 30 or separator not in ",;\t|":
        return False
    head = text.split("\n", text[:_HEAD].count("\n") + 4 + (table.options.header or 0))[:-1]
    foot = text.rsplit("\n", text[-_FOOT:].count("\n") + 2)[1:]
    last = ((line + n - len(foot), row) for line, row in rows("\n".join(foot)))
    found = replace(table, notices=table.notices.copy())
    used = extract(chain(rows("\n".join(head)), last), n - len(foot), found)
    found.marks = decimal_marks(found.cells.to_numpy().ravel())
    mark = table.options.decimal or max(found.marks, default=".")
    no_commas = separator == "," and '"' not in text and table.schema.decimal != ","
    if not (table.options.decimal or len(found.marks) == 1 or no_commas or "." not in text):
        return False
    lines = pd.RangeIndex(found.lines[0], found.lines[-1] + 1)
    body = text.split("\n", lines[0] - 1)[-1].rsplit("\n", n - lines[-1])[0].encode()
    settings: Any = dialect | {"header": None, "keep_default_na": False, "skipinitialspace": True}

    def parse(**options: Any) -> Any:
        frame = pd.read_csv(io.BytesIO(body), low_memory=False, **settings, **options)
        return frame.set_axis(lines)

    typed, written = parse(na_values=[""], decimal=mark), cache(partial(parse, dtype=object))
    places = np.flatnonzero([kind.kind in "iuf" for kind in typed.dtypes])
    values = typed.take(places, axis=1).to_numpy(float)
    # pandas pads a short row. A row with no number may be a comment, or the header again.
    cuts = len(lines) * (len(used) - 1)
    whole = typed.iloc[:, -1].notna().all() or body.count(separator.encode()) == cuts
    if not whole or used != list(typed) or np.isnan(values).all(axis=1).any():
        return False
    plain = (values > np.floor(values)).any(axis=0)
    # Codes such as 007 keep their text.
    plain |= plain.all() or not re.search(rb"0(?<![\w.:/-]0)\d+(?![\w.:/-])", body)
    names = np.array(found.names, object)
    found.written = {name: partial(_stripped, written, j) for j, name in enumerate(names)}
    others = {name: found.written.pop(name)() for name in np.delete(names, places[plain])}
    numbers = pd.DataFrame(values[:, plain], lines, names[places[plain]])
    found.cells = numbers.join(pd.DataFrame(others, lines, dtype=object))[names]
    vars(table).update(vars(found))
    return True


def _stripped(frame: Callable[[], pd.DataFrame], place: int) -> "pd.Series[str]":
    return frame()[place].str.strip()
