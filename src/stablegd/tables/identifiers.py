"""Recognise the columns that name or describe rows, and so measure nothing."""

import re
from collections import Counter

import numpy as np

from stablegd.base.arrays import Floats
from stablegd.tables.spelling import Texts

ROW_NUMBER, IDENTIFIER = "it is a row number", "it is an identifier"

_THINGS = (
    "row|line|record|sample|specimen|case|subject|patient|participant|respondent|student|"
    "customer|user|order|serial|obs|observation|run|trial|item|entry|s|sr|sl"
)
# Names as `words` gives them. The first kind says what the column is, and the second only hints.
_ID_NAME = re.compile(
    rf"(?:.* )?(?:id|uuid|guid|identifier)|id .*|(?:{_THINGS}) ?(?:id|number|no|nr|num|#)"
)
_COUNTER_NAME = re.compile(
    rf"(?:{_THINGS})|index|idx|key|no|nr|num|number|#|rownames|unnamed.*|.* (?:no|nr|#|key|code)"
)
_VAGUE_NAME = re.compile(r"column \d+|v 1|0|.*(?:id|index|number|num)")
_MEASURE_NAME = re.compile(
    r"\b(?:age|time|(?:second|minute|hour|day|week|month|year|cycle)s?|dose|temp|temperature|"
    r"angle|depth|distance|height|length|weight|mass|size|speed|count|score|percent)\b"
)
_TEXT_NAME = re.compile(r"(?:.* )?(?:comments?|notes?|remarks?|descriptions?)")
_NEARLY_ALL = 0.9


def words(name: str) -> str:
    """Split a name into lower-case words: PassengerId and passenger_id give `passenger id`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[^\W\d])(?=[\d#])", " ", name)
    return " ".join(re.findall(r"[^\W_]+|#", spaced.casefold()))


def names_an_id(name: str) -> bool:
    return bool(_ID_NAME.fullmatch(words(name)))


def why_not_numbers(name: str, numbers: Floats, *, is_first: bool) -> str | None:
    """Return why whole numbers are no measurement, if they are not.

    Measured integers that are all different are spread thinly. Row numbers fill most of their
    range, also when shuffled or when some rows were dropped. The vaguer the name, the fuller the
    range must be.
    """
    values = numbers[~np.isnan(numbers)]
    if len(values) < 2 or (values != np.round(values)).any() or values.min() < 0:
        return None
    distinct, low = len(np.unique(values)), values.min()
    fullness = distinct / (values.max() - low + 1)
    reason = ROW_NUMBER if low <= 1 and fullness > 0.5 else IDENTIFIER
    if names_an_id(name):
        return reason
    if distinct < _NEARLY_ALL * len(values):
        return None
    if _COUNTER_NAME.fullmatch(words(name)):
        return reason
    if distinct < len(values) or _MEASURE_NAME.search(words(name)):
        return None
    # R gives its row names the name X.
    vague = _VAGUE_NAME.fullmatch(words(name)) or (name == "X" and low <= distinct)
    if vague and fullness >= (0.2 if is_first else 0.5):
        # Among a few dozen rows, measurements can be all different by chance.
        unlikely = distinct * fullness > 10 or (np.diff(values) > 0).all()
        if unlikely and (is_first or not name.startswith("column ")):
            return reason
    from_the_start = low <= 1 or (is_first and low <= 0.02 * distinct + 2)
    return ROW_NUMBER if from_the_start and fullness >= (0.7 if is_first else 1) else None


def why_not_categories(name: str, texts: Texts) -> str | None:
    """Return why texts are no categories, if they are not."""
    counts = Counter(text for text in texts if text is not None)
    length = sum(text.count(" ") + 1 for text in counts) / len(counts)
    lone = sum(count == 1 for count in counts.values())
    scattered = len(counts) > len(texts) / 2 or lone > max(10, _NEARLY_ALL * counts.total())
    if _TEXT_NAME.fullmatch(words(name)) and (length >= 3 or scattered):
        return "it is free text"
    if length >= 4 and (scattered or (lone > 2 and 3 * lone > len(counts))):
        return "it is free text"
    if len(counts) >= _NEARLY_ALL * len(texts) or (names_an_id(name) and scattered):
        return IDENTIFIER
    return f"{len(counts):,} different texts are too many" if scattered else None
