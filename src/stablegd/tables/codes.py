"""How one column becomes a block of inputs, learnt from weighted rows."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stablegd.base.arrays import Floats, Indices
from stablegd.tables.dtypes import Kind, numbers_of, seconds_of, texts_of
from stablegd.tables.scaling import NumericScale
from stablegd.tables.spelling import Mask

# The fewest rows that earn missing cells an indicator, or one of too many texts a category.
ENOUGH_ROWS = 5
_MOST_INDICATORS = 100
# A value is far if it lies outside the training range by this share of the range.
_FAR = 0.5
# In standard deviations. Scaled values stop here, so that nothing after them overflows.
_LARGEST = 1e6


@dataclass(frozen=True)
class Block:
    """A column's inputs (n, width), and masks of the cells that training did not prepare for."""

    inputs: Floats
    newly_missing: Mask
    unseen: Mask
    far: Mask


@dataclass(frozen=True)
class NumberCode:
    """A scaled number, then a centred indicator of missing cells. Either may be absent.

    Attributes:
        missing: The missing cells' share of the training weight.
        scale: None if the cells that were present were all equal.
    """

    kind: Kind
    low: float
    median: float
    high: float
    scale: NumericScale | None
    missing: float
    flagged: bool

    @classmethod
    def fit(cls, kind: Kind, values: Floats, weights: Floats, counts: Floats) -> Self:
        """Learn from values, not all missing. `counts` are the rows that each stands for."""
        missing = np.isnan(values)
        median = weighted_median(values[~missing], weights[~missing])
        distinct, place = np.unique(np.where(missing, median, values), return_inverse=True)
        low, high = float(distinct[0]), float(distinct[-1])
        scale = None
        # 0.1 + 0.2 and 0.3 differ only by rounding, which scaling would blow up.
        if high - low > 4 * np.spacing(max(-low, high)):
            scale = NumericScale.standard(distinct, totals(place, weights))
        present, absent = totals(missing.astype(np.intp), weights, 2)
        flagged = bool(min(counts[missing].sum(), counts[~missing].sum()) >= ENOUGH_ROWS)
        return cls(kind, low, median, high, scale, float(absent / (present + absent)), flagged)

    @property
    def width(self) -> int:
        return (self.scale is not None) + self.flagged

    @property
    def variance(self) -> float:
        """The block's mean squared norm over the training rows."""
        return (self.scale is not None) + self.flagged * self.missing * (1 - self.missing)

    def apply(self, column: pd.Series) -> Block:
        values = seconds_of(column) if self.kind == "date" else numbers_of(column)
        missing, nothing = np.isnan(values), np.zeros(len(values), bool)
        parts, far = [], nothing
        if self.scale is not None:
            with np.errstate(over="ignore"):
                scaled = self.scale.apply(np.where(missing, self.median, values))
            parts.append(np.clip(scaled, -_LARGEST, _LARGEST))
            margin = _FAR * (self.high - self.low)
            far = (values < self.low - margin) | (values > self.high + margin)
        if self.flagged:
            parts.append(missing - self.missing)
        return Block(np.column_stack(parts), nothing if self.missing else missing, nothing, far)


@dataclass(frozen=True)
class TextCode:
    """An indicator for each category, where "" is that of missing cells.

    Indicators are centred and not scaled, or a rare category would make its rows very long. An
    unseen text is all zeros, which is the average of the training rows.

    Attributes:
        shares: Each category's share of the training weight. If there is one more share than
            there are categories, the last indicator pools every other text.
    """

    categories: tuple[str, ...]
    shares: tuple[float, ...]
    kind: Kind = "text"

    @classmethod
    def fit(cls, texts: NDArray[Any], weights: Floats, counts: Floats) -> Self:
        """Keep every text or, if they are too many, the commonest."""
        distinct, place = np.unique(texts, return_inverse=True)
        masses, sizes = totals(place, weights), np.bincount(place, counts)
        kept = np.ones(len(distinct), bool)
        if len(distinct) > max(2, min(_MOST_INDICATORS, sizes.sum() / 2)):
            kept = sizes >= ENOUGH_ROWS
            kept[np.argsort(-sizes, kind="stable")[_MOST_INDICATORS:]] = False
        pooled = [] if kept.all() else [masses[~kept].sum()]
        shares = np.append(masses[kept], pooled) / masses.sum()
        return cls(tuple(distinct[kept]), tuple(shares.tolist()))

    @property
    def pooled(self) -> bool:
        return len(self.shares) > len(self.categories)

    @property
    def width(self) -> int:
        return len(self.shares) if len(self.shares) > 1 else 0

    @property
    def variance(self) -> float:
        """The block's mean squared norm over the training rows."""
        return sum(share * (1 - share) for share in self.shares)

    def apply(self, column: pd.Series) -> Block:
        texts, size = texts_of(column), len(self.categories)
        numbers = {category: number for number, category in enumerate(self.categories)}
        place = np.array([numbers.get(text, size) for text in texts], np.intp)
        table = np.vstack([np.eye(self.width) - self.shares, np.zeros(self.width)])
        unknown, missing = place == self.width, texts == ""
        return Block(table[place], unknown & missing, unknown & ~missing, np.zeros_like(unknown))


def totals(numbers: Indices, weights: Floats, at_least: int = 0) -> Floats:
    """Sum the weights of each number, smallest first, so that the rows' order cannot matter."""
    order = np.argsort(weights, kind="stable")
    return np.asarray(np.bincount(numbers[order], weights[order], at_least), np.float64)


def weighted_median(values: Floats, weights: Floats) -> float:
    """Return the median that repeating each value by its weight would give."""
    distinct, place = np.unique(values, return_inverse=True)
    below = np.cumsum(totals(place, weights))
    # The slack finds an even split, however the weights round.
    first, last = np.searchsorted(below / below[-1], [0.5 - 1e-12, 0.5 + 1e-12])
    return float(distinct[first] / 2 + distinct[last] / 2)
