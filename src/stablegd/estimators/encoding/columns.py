"""One column's inputs, and which of its cells training did not prepare for."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stablegd.base.arrays import Floats
from stablegd.base.weighted import rounded_range, totals, weighted_median
from stablegd.estimators.encoding.taming import Taming, varies
from stablegd.estimators.encoding.values import numbers_of, seconds_of
from stablegd.heldout.target import NumericScale
from stablegd.tables.dtypes import Kind, texts_of
from stablegd.tables.spelling import each, pseudonym

# A cell's novelty is 0, one of these, or its distance outside the training range in deviations.
BLANK, UNSEEN = -1.0, -2.0
# The fewest rows that earn missing cells an indicator, or one of too many texts a category.
ENOUGH_ROWS = 5
_MOST_INDICATORS = 100
# Training was seldom blank if it was in under this share of its rows.
SELDOM = 0.02
# A value is far if it lies outside the training range by this share of the range.
_FAR = 0.5
# In standard deviations. Scaled values stop here, so that nothing after them overflows.
_LARGEST = 1e6
# The middles of five equally likely slices of a normal distribution, scaled to a variance of 1
_TYPICAL = np.array([-1.46, -0.6, 0.0, 0.6, 1.46])
_MOST_TYPICAL = 12
_DAY = 86_400
# Each one's period and unit, in seconds
CYCLES = {"hour": (_DAY, 3600), "weekday": (7 * _DAY, _DAY), "season": (365.2425 * _DAY, _DAY)}


@dataclass(frozen=True)
class NumberEncoder:
    """A scaled number, then a centred indicator of missing cells. Either may be absent.

    Attributes:
        low, high: The range that training covered, rounded outwards.
        median: What fills a missing cell. If it filled none, it is moved off a rare value.
        missing: The missing cells' share of the training weight.
        scale: None if the cells that were present were all equal.
        order: Whether dates written as text have the day or the month first.
        levels: Its values, if they stand for sites, so that any other is unseen.
        is_time: Whether any value above `high` is in the future, as a date's is.
        part: One of `CYCLES`, if that is what it reads of the dates in the column `source`.
        zone: The time zone in which it reads that, if not UTC.
        wild_margin: Only from a file of format 2, whose model takes a value further than this
            outside [low, high] as the median.
    """

    kind: Kind
    low: float
    median: float
    high: float
    scale: NumericScale | None
    missing: float
    flagged: bool
    taming: Taming | None = None
    order: str | None = None
    levels: tuple[float, ...] | None = None
    is_time: bool = False
    part: str | None = None
    source: str | None = None
    zone: str | None = None
    wild_margin: float | None = None

    @classmethod
    def fit(
        cls,
        kind: Kind,
        values: Floats,
        weights: Floats,
        counts: Floats,
        taming: Taming | None,
        order: str | None,
    ) -> Self:
        """Learn from values, not all missing. `counts` are the rows that each stands for."""
        missing = np.isnan(values)
        median = weighted_median(values[~missing], weights[~missing])
        distinct, place = np.unique(np.where(missing, median, values), return_inverse=True)
        low, high, scale = float(distinct[0]), float(distinct[-1]), None
        if varies(low, high):
            tamed = distinct if taming is None else taming.apply(distinct)
            scale = NumericScale.standard(tamed, totals(place, weights))
            low, high = map(float, rounded_range(distinct, totals(place, weights)))
            if not missing.any() and 0 < counts[values == median].sum() < ENOUGH_ROWS:
                others = distinct[distinct != median]
                median = median / 2 + float(others[np.abs(others / 2 - median / 2).argmin()]) / 2
        present, absent = totals(missing.astype(np.intp), weights, 2)
        flagged = bool(min(counts[missing].sum(), counts[~missing].sum()) >= ENOUGH_ROWS)
        share = float(absent / (present + absent))
        coder = cls(kind, low, median, high, scale, share, flagged, taming, order)
        return coder.ending_with(distinct) if kind == "date" else coder

    def ending_with(self, times: Floats) -> Self:
        """Put `high` just after the latest time, since the future starts there."""
        return replace(self, high=float(np.nanmax(times) + (self.high - self.low) / 10_000))

    @property
    def width(self) -> int:
        return (self.scale is not None) + self.flagged

    @property
    def variance(self) -> float:
        """The block's mean squared norm over the training rows."""
        return (self.scale is not None) + self.flagged * self.missing * (1 - self.missing)

    @property
    def dated(self) -> bool:
        return self.kind == "date" or self.is_time

    def read(self, column: pd.Series) -> Floats:
        """Return numbers, or seconds since 1970, with NaN for missing cells."""
        if self.part is not None:
            # 1970 began on a Thursday, and the weekdays count from Monday.
            (period, unit), shift = CYCLES[self.part], 3 * _DAY * (self.part == "weekday")
            seconds = seconds_of(column, self.order)
            if self.zone is not None:
                local = pd.to_datetime(seconds, unit="s", utc=True).tz_convert(self.zone)
                seconds = seconds_of(pd.Series(local.tz_localize(None)))
            within = (seconds + shift) % period / unit
            return np.floor(within) if self.part == "weekday" else within
        return seconds_of(column, self.order) if self.kind == "date" else numbers_of(column)

    def far(self, values: Floats) -> Any:
        """Say which values lie far outside the training range."""
        margin = _FAR * (self.high - self.low)
        return (values < self.low - margin) | (values > self.high + margin)

    def apply(self, column: pd.Series) -> tuple[Floats, Floats]:
        """Return the inputs (n, width), and each cell's novelty (n,)."""
        values = self.read(column)
        missing, parts, novelty = np.isnan(values), [], np.zeros(len(values))
        if self.scale is not None:
            with np.errstate(over="ignore"):
                outside = np.fmax(self.low - values, values - self.high)
                new = self.far(values) | ((values > self.high) & self.dated)
                novelty[new] = np.minimum(outside[new] / self.scale.spread, _LARGEST)
                ignored = missing if self.wild_margin is None else ~(outside <= self.wild_margin)
                parts.append(self._scaled(np.where(ignored, self.median, values)))
        if self.flagged:
            parts.append(missing - self.missing)
        if self.levels is not None:
            novelty[~missing & ~np.isin(values, self.levels)] = UNSEEN
        if not self.flagged or self.missing < SELDOM:
            novelty[missing] = BLANK
        return np.column_stack(parts), novelty

    def typical(self) -> tuple[Floats, Floats]:
        """Return a few blocks (s, width) that stand for the training values, and their shares."""
        blocks = np.full((len(_TYPICAL), self.width), -self.missing)
        if self.scale is not None:
            blocks[:, 0] = _TYPICAL.clip(*self._scaled(np.array([self.low, self.high])))
            # A skewed column's deviation comes from values beyond those.
            blocks[:, 0] /= np.sqrt(np.mean(blocks[:, 0] ** 2))
        return blocks, np.full(len(blocks), 1 / len(blocks))

    def _scaled(self, values: Floats) -> Floats:
        assert self.scale is not None
        tamed = values if self.taming is None else self.taming.apply(values)
        return np.clip(self.scale.apply(tamed), -_LARGEST, _LARGEST)


@dataclass(frozen=True)
class TextEncoder:
    """An indicator for each category, where "" is that of missing cells.

    Indicators are centred and not scaled, or a rare category would make its rows very long. An
    unseen text is all zeros, which is the average of the training rows.

    Attributes:
        shares: Each category's share of the training weight. If there is one more share than
            there are categories, the last indicator pools every other text.
        hashed: Whether the categories are `pseudonym`s, as in a file that holds no rows.
    """

    categories: tuple[str, ...]
    shares: tuple[float, ...]
    kind: Kind = "text"
    hashed: bool = False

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

    def apply(self, column: pd.Series) -> tuple[Floats, Floats]:
        """Return the inputs (n, width), and each cell's novelty (n,)."""
        texts, size = texts_of(column), len(self.categories)
        numbers = {category: number for number, category in enumerate(self.categories)}
        known = each(pseudonym, texts, object) if self.hashed else texts
        place = np.array([numbers.get(text, size) for text in known], np.intp)
        table = np.vstack([np.eye(self.width) - self.shares, np.zeros(self.width)])
        seldom = np.append(self.shares, 0)[place] < SELDOM
        return table[place], np.where(texts == "", BLANK * seldom, UNSEEN * (place == self.width))

    def without_texts(self) -> Self:
        return replace(self, categories=tuple(map(pseudonym, self.categories)), hashed=True)

    def typical(self) -> tuple[Floats, Floats]:
        """Return the blocks (s, width) of the commonest categories, and their shares."""
        shares = np.array(self.shares)
        commonest = np.argsort(-shares, kind="stable")[:_MOST_TYPICAL]
        return (np.eye(self.width) - shares)[commonest], shares[commonest] / shares[commonest].sum()
