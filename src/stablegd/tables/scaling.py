"""Put one numeric column on the scale that a network trains on."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from stablegd.base.arrays import Floats


@dataclass(frozen=True)
class NumericScale:
    """x ↦ (x − centre)/spread.

    Evening out skew by rank helps some tables a little, and ruins those that are nearly linear.
    """

    centre: float
    spread: float

    @classmethod
    def standard(cls, values: Floats, weights: Floats) -> Self:
        """Scale finite values to mean 0 and variance 1. A constant keeps the spread 1."""
        if values.min() == values.max():
            return cls(float(values[0]), 1.0)
        # Dividing by the largest value first keeps the squares within range.
        largest = float(np.abs(values).max())
        centre = float(np.average(values / largest, weights=weights))
        spread = float(np.sqrt(np.average((values / largest - centre) ** 2, weights=weights)))
        return cls(centre * largest, spread * largest)

    def apply(self, values: Floats) -> Floats:
        return values / self.spread - self.centre / self.spread
