"""Whether held-out probabilities come true, and whether one band of error suits every row."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from stablegd.base.arrays import Floats, Indices

LEVEL = 0.9
_ROWS_FOR_A_RANGE = 20
_ROWS_FOR_TEN_BINS = 500
_Z = float(special.ndtri(0.975))


@dataclass(frozen=True)
class Bin:
    """The rows with a prediction from `low` to `high`, and the share of them that were hits.

    Attributes:
        claimed: The share that was promised.
        share_range: Wilson's 95% interval for the share, which takes the rows as independent.
    """

    low: float
    high: float
    rows: int
    claimed: float
    share: float
    share_range: tuple[float, float]


def reliability(probabilities: Floats, given: Indices) -> list[Bin]:
    """Bin rows by a probability from (n, classes), and count how often that class was the given.

    With two classes it is the second one's probability, and with more it is the largest.
    """
    judged = np.ones_like(given) if probabilities.shape[1] == 2 else probabilities.argmax(axis=1)
    chances = probabilities[np.arange(len(given)), judged]
    count = 10 if len(given) >= _ROWS_FOR_TEN_BINS else 5
    place = np.minimum((chances * count).astype(int), count - 1)
    return [
        _bin(at / count, (at + 1) / count, chances[rows].mean(), (judged == given)[rows])
        for at in np.unique(place)
        for rows in [place == at]
    ]


def coverage(predictions: Floats, given: Floats) -> tuple[float, list[Bin]]:
    """Return the half-width that covers `LEVEL` of the rows, and what it covers by prediction.

    The total is `LEVEL` by construction, so only the differences between the bins say anything.
    """
    errors = np.abs(given - predictions)
    half_width = float(np.quantile(errors, LEVEL, method="inverted_cdf"))
    count = int(np.clip(len(given) // _ROWS_FOR_A_RANGE, 1, 5))
    # Equal predictions share a bin, or the file's order would decide.
    place = np.searchsorted(np.quantile(predictions, np.arange(1, count) / count), predictions)
    return half_width, [
        _bin(predictions[rows].min(), predictions[rows].max(), LEVEL, errors[rows] <= half_width)
        for at in np.unique(place)
        for rows in [place == at]
    ]


def _bin(low: float, high: float, claimed: float, hits: np.ndarray) -> Bin:
    rows, share = len(hits), float(hits.mean())
    centre = (rows * share + _Z**2 / 2) / (rows + _Z**2)
    reach = _Z * (rows * share * (1 - share) + _Z**2 / 4) ** 0.5 / (rows + _Z**2)
    ends = max(0.0, min(share, centre - reach)), min(1.0, max(share, centre + reach))
    return Bin(float(low), float(high), rows, float(claimed), share, ends)
