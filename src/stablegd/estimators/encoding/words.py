"""Free text as a few numbers: hashed TF-IDF, reduced by an SVD (latent semantic analysis)."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.preprocessing import normalize
from sklearn.utils.extmath import randomized_svd

from stablegd.base.arrays import Floats
from stablegd.tables.dtypes import Kind, texts_of

# Many words share each bucket, so no text can be read from the model.
BUCKETS = 4096
_MOST_COMPONENTS, _TEXTS_FOR_EACH, _MOST_TEXTS, _MOST_CHARACTERS = 48, 5, 5000, 5000
# The block counts as much as this many numeric columns.
_VARIANCE = 4.0


@dataclass(frozen=True, eq=False)
class WordsEncoder:
    """The leading components of a text's words and pieces of words. It is learnt without targets.

    Attributes:
        weights: (buckets,), the inverse document frequencies.
        components: (buckets, width).
        centre: (width,).
    """

    weights: NDArray[np.float32]
    components: NDArray[np.float32]
    centre: Floats
    kind: Kind = "text"
    variance = _VARIANCE

    @classmethod
    def fit(cls, texts: NDArray[Any]) -> Self:
        distinct = np.unique(texts)
        counts = _counts(distinct[:: -(-len(distinct) // _MOST_TEXTS)])
        n, present = counts.shape[0], (counts > 0).sum(axis=0).A1
        weights = (1 + np.log((1 + n) / (1 + present))).astype(np.float32)
        rows = normalize(counts.multiply(weights).tocsr())
        width = int(np.clip(n // _TEXTS_FOR_EACH, 1, _MOST_COMPONENTS))
        axes = randomized_svd(rows, width, n_iter=4, random_state=0)[2].T
        axes *= np.sqrt(_VARIANCE / ((rows @ axes).var(axis=0).sum() or 1))
        return cls(weights, axes.astype(np.float32), (rows @ axes).mean(axis=0))

    @property
    def width(self) -> int:
        return len(self.centre)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, WordsEncoder) and np.array_equal(self.centre, other.centre)

    def apply(self, column: pd.Series) -> tuple[Floats, Floats]:
        """Return the inputs (n, width), and each cell's novelty (n,), of which there is none."""
        places, distinct = pd.factorize(texts_of(column))
        rows = normalize(_counts(distinct).multiply(self.weights).tocsr())
        return (rows @ self.components - self.centre)[places], np.zeros(len(places))


def _counts(texts: NDArray[Any]) -> Any:
    """Return ln(1 + count) in each bucket, of the pieces of 3 and 4 letters, and of whole words."""
    from sklearn.feature_extraction.text import HashingVectorizer

    cut = [text[:_MOST_CHARACTERS] for text in texts]
    shared = {"n_features": BUCKETS, "alternate_sign": False, "norm": None}
    pieces = HashingVectorizer(analyzer="char_wb", ngram_range=(3, 4), **shared).transform(cut)
    return (pieces + HashingVectorizer(**shared).transform(cut)).log1p()
