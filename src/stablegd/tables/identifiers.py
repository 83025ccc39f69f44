"""Read an input column, unless it names or describes rows, and so measures nothing."""

import re
from collections import Counter

import numpy as np
import pandas as pd

from stablegd.base.arrays import Floats
from stablegd.tables.cells import is_number
from stablegd.tables.columns import GAP_CODES, Column
from stablegd.tables.dtypes import MOST_CODES
from stablegd.tables.spelling import Texts, each
from stablegd.tables.table import LIMITS, Table

ROW_NUMBER, IDENTIFIER, INDEX = "it is a row number", "it is an identifier", "it is the index"

_THINGS = "row|line|record|sample|specimen|case|subject|patient|participant|respondent|student"
_THINGS += "|customer|user|order|serial|obs|observation|run|trial|item|entry|s|sr|sl"
# Names as `words` gives them. The first kind says what the column is, and the second only hints.
_ID_NAME = rf"(.* )?(id|uuid|guid|identifier)|id .*|({_THINGS}) ?(id|number|no|nr|num|#)"
_COUNTER = rf"({_THINGS})|index|idx|key|no|nr|num|number|#|rownames|unnamed.*|.* (no|nr|#|key|code)"
_VAGUE_NAME = r"column \d+|v 1|0|.*(id|index|number|num)"
_MEASURES = (
    "age|t|time|date|period|(second|minute|hour|day|week|month|quarter|year|cycle)s?|dose|temp|"
    "temperature|angle|depth|distance|height|length|weight|mass|size|speed|count|score|percent"
)
_NEARLY_ALL = 0.9


def plain_measurements(table: Table) -> set[str]:
    """Return, all at once, the typed columns that `read_input` would pass on unchanged."""
    values = (numbers := table.cells.select_dtypes("float64")).to_numpy()
    ends = [values == np.fmin.reduce(values), values == np.fmax.reduce(values)]
    coded = (np.sum(ends, axis=(0, 1)) > 2) | np.isin(values, GAP_CODES).any(axis=0)
    plain = (values > np.floor(values)).any(axis=0) & ~np.isinf(values).any(axis=0)
    plain &= ~coded & (np.isfinite(values).sum(axis=0) > 1) & (not table.options.missing)
    return set(numbers.columns[plain]) - set(table.stored_index)


def read_input(column: Column, categorical: bool, kept: bool) -> tuple[np.ndarray, str | None]:
    """Return the values, and the reason to set them aside if there is one."""
    table, name, kind = column.table, column.name, "text" if categorical else column.kind
    # An ID with fractions is an inner diameter, and one with a few values is a site or a batch.
    coded = kind == "number" and not kept and names_an_id(name)
    coded = coded and not any(re.search(r"\.(?!0$)|,", cell) for cell in column.texts)
    kind, told = "text" if coded else kind, len(table.notices)
    present = ~pd.isna(values := column.read(kind, kept))
    found, why = values[present], None
    # Numbers need only be told from a constant, which is faster than counting them.
    count = len(set(found) if kind == "text" or not len(found) else {found.min(), found.max()})
    # One mark or none, as in a column of ticks, is two categories.
    if count == 0 or (count == 1 and (kind != "text" or present.all())):
        why = "it is constant" if count else "it is empty"
    elif kept or categorical:
        table.check(count if kind == "text" else 0, "categories", f" in {name!r}")
    elif name in table.stored_index or (coded and count > MOST_CODES):
        why = IDENTIFIER if coded else INDEX
    elif kind == "text":
        # The estimators try whether texts of several words help.
        why = why_not_categories(name, values)
        why = (
            None
            if why != IDENTIFIER and sum(" " in text for text in found) > len(found) / 2
            else why
        )
        if 0 < 2 * (odd := ~each(is_number, found)).sum() < len(found):
            word = f"{found[odd][0]!r} on line {table.lines[present][odd][0]}"
            column.tell(f"read numbers as categories, beside {word}. If a gap, give --missing")
    # The only input of a table is meant as one, even if it runs 1, 2, 3.
    elif kind == "number" and table.cells.shape[1] > 2 and not column.unit:
        timed = column.given.dtype.kind not in "iuf" and ":" in column.texts[0]
        why = None if timed else why_not_numbers(name, found, name == table.cells.columns[0])
    if why is not None:
        table.notices[told:] = [f"Set {name!r} aside: {why}." + " See --keep." * (count > 1)]
    return values, why


def words(name: str) -> str:
    """Split a name into lower-case words: PassengerId and passenger_id give `passenger id`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[^\W\d])(?=[\d#])", " ", name)
    return " ".join(re.findall(r"[^\W_]+|#", spaced.casefold()))


def names_an_id(name: str) -> bool:
    return bool(re.fullmatch(_ID_NAME, words(name)))


def why_not_numbers(name: str, values: Floats, is_first: bool) -> str | None:
    """Return why whole numbers are no measurement, if they are not.

    Measured integers that are all different are spread thinly. Row numbers fill most of their
    range, also when shuffled or when some rows were dropped. The vaguer the name, the fuller the
    range must be.
    """
    if (values != np.round(values)).any() or values.min() < 0:
        return None
    distinct, low = len(np.unique(values)), values.min()
    fullness = distinct / (values.max() - low + 1)
    reason = ROW_NUMBER if low <= 1 and fullness > 0.5 else IDENTIFIER
    if distinct < _NEARLY_ALL * len(values):
        return None
    # NO may be nitric oxide, so the values must agree with the name.
    ordered = (np.diff(values) > 0).mean() > _NEARLY_ALL
    if re.fullmatch(_COUNTER, words(name)) and (
        ordered or low >= 1000 or fullness > 0.7 or "unnamed" in words(name)
    ):
        return reason
    if distinct < len(values) or re.search(rf"\b({_MEASURES})\b", words(name)):
        return None
    # R gives its row names the name X.
    vague = re.fullmatch(_VAGUE_NAME, words(name)) or (name == "X" and low <= distinct)
    if vague and fullness >= (0.2 if is_first else 0.5):
        # Among a few dozen rows, measurements can be all different by chance.
        unlikely = distinct * fullness > 10 or (np.diff(values) > 0).all()
        if unlikely and (is_first or not name.startswith("column ")):
            return reason
    # Measurements that are all different do not fill their range, wherever it starts. Years do.
    numbered = distinct >= 100 or (distinct >= 20 and (low >= 100 or (np.diff(values) > 0).all()))
    if numbered and fullness >= _NEARLY_ALL and not 1800 <= low <= values.max() <= 2200:
        return reason
    from_the_start = low <= 1 or (is_first and low <= 0.02 * distinct + 2)
    return ROW_NUMBER if from_the_start and fullness >= (0.7 if is_first else 1) else None


def why_not_categories(name: str, texts: Texts) -> str | None:
    """Return why texts are no categories, if they are not."""
    counts = Counter(text for text in texts if text is not None)
    length = sum(text.count(" ") + 1 for text in counts) / len(counts)
    lone = sum(count == 1 for count in counts.values())
    scattered = len(counts) > len(texts) / 2 or lone > max(10, _NEARLY_ALL * counts.total())
    if length >= 3 and (scattered or (lone > 2 and 3 * lone > len(counts))):
        return "it is free text"
    if len(counts) >= _NEARLY_ALL * len(texts) or (names_an_id(name) and scattered):
        return IDENTIFIER
    too_many = scattered or len(counts) > LIMITS["categories"]
    return f"{len(counts):,} different texts are too many" if too_many else None
