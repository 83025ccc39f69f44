"""Which texts count as the same, which mark a missing cell, and how a message lists them."""

import unicodedata
from collections.abc import Iterable
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

Texts = NDArray[np.object_]
Mask = NDArray[np.bool_]

# All of these are folded. The first two sets are words that some tables use as labels.
NA_WORDS = frozenset({"na"})
LABEL_WORDS = frozenset({"none", "missing", "unknown", "-", "--", "---", "–", "—"})
MISSING_MARKS = frozenset(
    {"?", ".", "n/a", "n.a.", "nan", "-nan", "nat", "null", "<na>", "\\n"}
    | {"#n/a", "#na", "#nv", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"}
)
# Among numbers or dates, none of them can be a label.
MISSING_WORDS = NA_WORDS | LABEL_WORDS | MISSING_MARKS

_TRUTH = dict.fromkeys(("true", "yes", "wahr", "vrai", "verdadero"), True) | dict.fromkeys(
    ("false", "no", "falsch", "faux", "falso"), False
)


def fold(text: str) -> str:
    """Return a key that ignores letter case, the amount of spacing and the Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def truth(text: str) -> bool | None:
    """Return what a boolean word says, or None for any other text."""
    return _TRUTH.get(text.casefold())


def listed(items: Iterable[Any], most: int = 5) -> str:
    """List the first few items for a message. Texts are quoted and cut short."""
    first = list(islice(items, most + 1))
    shown = [repr(item[:40]) if isinstance(item, str) else str(item) for item in first[:most]]
    return ", ".join(shown) + (", ..." if len(first) > most else "")
