"""Free text as a few numbers: hashed TF-IDF, reduced by an SVD (latent semantic analysis)."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.preprocessing import normalize
from sklearn.utils.extmath import randomized_svd

from stablegd.base.arrays import Floats
from stablegd.estimators.encoding.columns import BLANK, SELDOM, UNSEEN
from stablegd.tables.dtypes import Kind, texts_of

# Many words share each bucket, so no text can be read from the model.
BUCKETS = 4096
_MOST_COMPONENTS, _TEXTS_FOR_EACH, _MOST_TEXTS, _MOST_CHARACTERS = 48, 5, 5000, 5000
# The block counts as much as this many numeric columns.
_VARIANCE = 4.0
# New texts have shorter components than those that they were learnt from, but not by this factor.
_FAMILIAR = 0.25
_TYPICAL, _SKETCHED = 12, 128


@dataclass(frozen=True, eq=False)
class WordsEncoder:
    """The leading components of a text's words and pieces of words. It is learnt without targets.

    Attributes:
        weights: (buckets,), the inverse document frequencies.
        components: (buckets, width).
        centre: (width,), like `deviations`.
        least: A text whose components are shorter than this is unfamiliar.
    """

    weights: NDArray[np.float32]
    components: NDArray[np.float32]
    centre: Floats
    deviations: Floats
    least: float
    kind: Kind = "text"
    variance, levels = _VARIANCE, None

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
        found, blanks = rows @ axes, np.mean(texts == "")
        least = _FAMILIAR * float(np.quantile(np.linalg.norm(found, axis=1), 0.1))
        least = least if blanks < SELDOM else 0.0
        return cls(weights, axes.astype(np.float32), found.mean(axis=0), found.std(axis=0), least)

    @property
    def width(self) -> int:
        return len(self.centre)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, WordsEncoder) and np.array_equal(self.centre, other.centre)

    def apply(self, column: pd.Series) -> tuple[Floats, Floats]:
        """Return the inputs (n, width), and each cell's novelty (n,)."""
        places, distinct = pd.factorize(texts_of(column))
        rows = self._tf_idf(distinct)
        strange = np.linalg.norm(found := rows @ self.components, axis=1) < self.least
        novelty = strange * np.where(distinct == "", BLANK, UNSEEN)
        return np.where(strange[:, None], 0.0, found - self.centre)[places], novelty[places]

    def sketch(self, texts: NDArray[Any]) -> Floats:
        """Return a random projection (n, 128), which keeps the distances between all texts."""
        directions = np.random.default_rng(0).normal(size=(BUCKETS, _SKETCHED))
        return np.asarray(self._tf_idf(texts) @ directions)

    def _tf_idf(self, texts: NDArray[Any]) -> Any:
        return normalize(_counts(texts).multiply(self.weights).tocsr())

    def typical(self) -> tuple[Floats, Floats]:
        """Return a few blocks (s, width) that stand for the training texts, and their shares."""
        signs = np.random.default_rng(0).choice([-1, 1], (_TYPICAL, self.width))
        return np.vstack([signs, -signs]) * self.deviations, np.full(2 * _TYPICAL, 0.5 / _TYPICAL)


def _counts(texts: NDArray[Any]) -> Any:
    """Return ln(1 + count) in each bucket, of the pieces of 3 and 4 letters, and of whole words."""
    from sklearn.feature_extraction.text import HashingVectorizer

    cut = [text[:_MOST_CHARACTERS] for text in texts]
    shared = {"n_features": BUCKETS, "alternate_sign": False, "norm": None}
    pieces = HashingVectorizer(analyzer="char_wb", ngram_range=(3, 4), **shared).transform(cut)
    return (pieces + HashingVectorizer(**shared).transform(cut)).log1p()
