"""Calibration: whether held-out probabilities come true, and held-out intervals cover."""

from typing import NamedTuple

import numpy as np
from scipy import stats

from stablegd.base.arrays import Floats, Indices

LEVEL = 0.9
_ROWS_FOR_A_RANGE = 20
_ROWS_FOR_TEN_BINS = 500
_RARE, _EVENTS_IN_A_BIN = 0.2, 8


class Bin(NamedTuple):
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
    edges = np.linspace(0, 1, count + 1)
    if probabilities.shape[1] == 2 and not _RARE < given.mean() < 1 - _RARE:
        # Even bins would put nearly every row in one. These each expect as many rare outcomes.
        order = np.sort(chances)
        expected = np.cumsum(order if given.mean() < 0.5 else 1 - order)
        count = int(np.clip(expected[-1] // _EVENTS_IN_A_BIN, 3, count))
        cuts = order[expected.searchsorted(expected[-1] * np.arange(1, count) / count)]
        edges = np.r_[order[0], cuts, order[-1]]
    place = edges[1:-1].searchsorted(chances, "right")
    return [
        _bin(float(edges[at]), float(edges[at + 1]), chances[rows].mean(), (judged == given)[rows])
        for at in np.unique(place)
        for rows in [place == at]
    ]


def margin(predictions: Floats, given: Floats) -> float:
    """Return the one half-width that covers `LEVEL` of the rows."""
    return float(np.quantile(np.abs(given - predictions), LEVEL, method="inverted_cdf"))


def coverage(
    predictions: Floats, given: Floats, intervals: Floats
) -> tuple[list[Bin], list[float]]:
    """Bin rows by their prediction, and return what their intervals (n, 2) cover, and how wide."""
    hits = (intervals[:, 0] <= given) & (given <= intervals[:, 1])
    count = int(np.clip(len(given) // _ROWS_FOR_A_RANGE, 1, 5))
    # Equal predictions share a bin, or the file's order would decide.
    place = np.searchsorted(np.quantile(predictions, np.arange(1, count) / count), predictions)
    members = [place == at for at in np.unique(place)]
    bins = [_bin(predictions[r].min(), predictions[r].max(), LEVEL, hits[r]) for r in members]
    with np.errstate(over="ignore"):
        return bins, [float(np.median(np.diff(intervals[rows]))) for rows in members]


def _bin(low: float, high: float, claimed: float, hits: np.ndarray) -> Bin:
    wilson = stats.binomtest(int(hits.sum()), len(hits)).proportion_ci(method="wilson")
    ends = float(wilson.low), float(wilson.high)
    return Bin(float(low), float(high), len(hits), float(claimed), float(hits.mean()), ends)
