"""Which texts count as the same, and which mark a missing cell."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from hashlib import blake2b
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
_PSEUDONYM = re.compile("#[0-9a-f]{12}:[0-9a-f]{4}")


def fold(text: str) -> str:
    """Return a key that ignores letter case, the amount of spacing and the Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def merged(counts: Mapping[str, int], is_target: bool) -> dict[str, str]:
    """Give each text, the commonest first, the usual spelling of its category.

    TRUE, yes and 1 are one boolean, and as classes 1.0 is 1. Case is ignored in a word, or if only
    one form is common. In the genotypes AA, Aa and aa it is the information.
    """
    truth, alike = TRUTH if all(fold(c) in TRUTH for c in counts) else {}, defaultdict(list)
    for cell in counts:
        bare = re.sub(r"(?<=\d)[.,]0+$", "", cell) if is_target else cell
        alike[truth.get(fold(cell)) or key(bare)].append(cell)
    spelt: dict[str, str] = {}
    for cells in alike.values():
        enough = max(3, sum(counts[cell] for cell in cells) / 20)
        forms = {"".join(filter(str.isalpha, tidy(c))) for c in cells if counts[c] >= enough}
        words = all(len(set(f.lower())) > 2 and (f.isupper() or f[1:].islower()) for f in forms)
        apart = len(forms) > 1 and not (words or truth or " " in tidy(cells[0]))
        spelt |= {cell: tidy(cell if apart else cells[0]) for cell in cells}
    return spelt


def as_trained(cells: Iterable[str], known: Sequence[str]) -> dict[str, str]:
    """Give each text the one category of training that it may be a spelling of, if there is one."""
    truth, alike = TRUTH if all(fold(c) in TRUTH for c in known) else {}, defaultdict(list)
    for category in known:
        alike[truth.get(fold(category)) or key(category)].append(category)
    spelt, exact = {}, set(map(pseudonym, known))
    for cell in cells:
        found = alike[truth.get(fold(cell)) or key(cell)]
        forms = [form for form in (cell, tidy(cell)) if pseudonym(form) in exact]
        spelt[cell] = forms[0] if forms else found[0] if len(found) == 1 else tidy(cell)
    return spelt


def pseudonym(text: str) -> str:
    """Return what stands for a category in a model file: hashes of its `key` and of its spelling.

    A word for a gap or a boolean stays as it is, and so does a pseudonym.
    """
    if not text or fold(text) in (*MISSING_WORDS, *TRUTH) or _PSEUDONYM.fullmatch(text):
        return text
    return key(text) + ":" + _hash(text)[:4]


def key(text: str) -> str:
    """Return what the spellings of one category share, as "red", "Red." and their pseudonyms do."""
    if _PSEUDONYM.fullmatch(text):
        return text[:-5]
    return "#" + _hash(re.sub(r"(?<=\w)\.$", "", fold(text)))


def _hash(text: str) -> str:
    return blake2b(text.encode(errors="replace"), digest_size=6, person=b"stablegd").hexdigest()


def tidy(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


def is_absent(cell: str) -> bool:
    """Whether it would be missing among numbers, as any cell with no letter or digit is."""
    return cell.casefold() in MISSING_WORDS or not re.search(r"[^\W_]|∞", cell)


def each(function: Callable[[Any], Any], cells: Any, dtype: Any = bool) -> NDArray[Any]:
    """Apply a function to a column, calling it once for each different cell."""
    places, distinct = pd.factorize(cells, use_na_sentinel=False)
    return np.asarray(np.fromiter(map(function, distinct), dtype, len(distinct))[places])
