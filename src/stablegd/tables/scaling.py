"""Put one numeric column on the scale that a network trains on."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from stablegd.base.arrays import Floats

_KNOTS = 33


@dataclass(frozen=True)
class NumericScale:
    """x ↦ gain·z + a bend in z, where z = (x − centre)/spread. It rises, and is linear far out.

    Attributes:
        knots, bends: The bend is linear between these points, and constant beyond them.
    """

    centre: float
    spread: float
    gain: float = 1.0
    knots: tuple[float, ...] = (0.0,)
    bends: tuple[float, ...] = (0.0,)

    @classmethod
    def standard(cls, values: Floats, weights: Floats) -> Self:
        """Scale finite values to mean 0 and variance 1. A constant keeps the spread 1."""
        if values.min() == values.max():
            return cls(float(values[0]), 1.0)
        # Dividing by the largest value first keeps the squares within range.
        largest = float(np.abs(values).max())
        centre, spread = _moments(values / largest, weights)
        return cls(centre * largest, spread * largest)

    @classmethod
    def evened(cls, values: Floats, weights: Floats) -> Self:
        """Like `standard`, but for the mean of the standardised value and its standardised rank.

        That spreads out a skewed column's crowded end, and keeps the order and the tails.
        """
        plain = cls.standard(values, weights)
        distinct, place = np.unique(plain.apply(values), return_inverse=True)
        if len(distinct) < 3:
            return plain
        masses = np.bincount(place, weights) / weights.sum()
        ranks = np.sqrt(12) * (np.cumsum(masses) - masses / 2 - 0.5)
        knots = np.unique(np.interp(np.linspace(ranks[0], ranks[-1], _KNOTS), ranks, distinct))
        bends = np.interp(knots, distinct, ranks)
        centre, spread = _moments(distinct + np.interp(distinct, knots, bends), masses)
        shape = tuple(knots.tolist()), tuple(((bends - centre) / spread).tolist())
        return cls(plain.centre, plain.spread, 1 / spread, *shape)

    def apply(self, values: Floats) -> Floats:
        scaled = values / self.spread - self.centre / self.spread
        return np.asarray(self.gain * scaled + np.interp(scaled, self.knots, self.bends))


def _moments(values: Floats, weights: Floats) -> tuple[float, float]:
    centre = float(np.average(values, weights=weights))
    return centre, float(np.sqrt(np.average((values - centre) ** 2, weights=weights)))
