"""Which texts count as the same, and which mark a missing cell."""

import re
import unicodedata
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

Texts = NDArray[np.object_]

# All of these are folded. Among numbers each is missing, but among texts some may be labels.
LABEL_WORDS = {"none", "missing", "unknown", "-", "--", "---", "–", "—"}
MISSING_MARKS = {"?", ".", "n/a", "n.a.", "nan", "-nan", "nat", "null", "<na>", "\\n"}
MISSING_MARKS |= {"#n/a", "#na", "#nv", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"}
MISSING_WORDS = {"na"} | LABEL_WORDS | MISSING_MARKS
TRUTH = dict.fromkeys(("true", "yes", "wahr", "vrai", "verdadero", "1"), "1")
TRUTH |= dict.fromkeys(("false", "no", "falsch", "faux", "falso", "0"), "0")


def fold(text: str) -> str:
    """Return a key that ignores letter case, the amount of spacing and the Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def tidy(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


def is_absent(cell: str) -> bool:
    """Whether it would be missing among numbers, as any cell with no letter or digit is."""
    return cell.casefold() in MISSING_WORDS or not re.search(r"[^\W_]|∞", cell)


def each(function: Callable[[Any], Any], cells: Any, dtype: Any = bool) -> NDArray[Any]:
    """Apply a function to a column, calling it once for each different cell."""
    places, distinct = pd.factorize(cells, use_na_sentinel=False)
    return np.asarray(np.fromiter(map(function, distinct), dtype, len(distinct))[places])
