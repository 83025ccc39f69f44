"""What held-out predictions say about a model: its calibration, and the columns that it uses."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

from stablegd.base.arrays import Floats, Indices, chunks
from stablegd.estimators.predictor import Predictor
from stablegd.estimators.target import Target

LEVEL = 0.9
_ROWS_FOR_A_RANGE = 20
_ROWS_FOR_TEN_BINS = 500
# Work is counted in neurons evaluated, not in seconds, so that results are reproducible.
_BUDGET = 100_000_000
_COST_OF_A_CALL = 3000
_MOST_REPEATS, _FEWEST_REPEATS = 10, 3
_FEWEST_ROWS = 50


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
    wilson = stats.binomtest(int(hits.sum()), len(hits)).proportion_ci(method="wilson")
    ends = float(wilson.low), float(wilson.high)
    return Bin(float(low), float(high), len(hits), float(claimed), float(hits.mean()), ends)


def shuffle_columns(
    predictor: Predictor,
    folds: Indices,
    inputs: Floats,
    outputs: Floats,
    target: Target,
    blocks: Sequence[slice],
    seed: int,
) -> tuple[int, float, Floats]:
    """Score each row by the model that never saw it, with one block taken from another row.

    Rows are encoded one by one, so shuffling a column's block of the inputs (n, d) is shuffling
    the column. A large table gets fewer repeats, and then a random sample of its rows.

    Returns:
        The number of rows scored, the risk of their held-out `outputs`, and their risk with each
        block shuffled, (blocks, repeats).
    """
    count, repeats = _plan(len(inputs), len(blocks), predictor.cost, predictor.n_folds)
    generator = np.random.default_rng(seed)
    rows = generator.permutation(len(inputs))[:count]
    donors = np.array([generator.permutation(len(inputs))[:count] for _ in range(repeats)])

    intact, totals = 0.0, np.zeros((len(blocks), repeats))
    for fold in np.unique(folds[rows]):
        members = np.flatnonzero(folds[rows] == fold)
        for chunk in chunks(len(members), repeats * predictor.cost):
            own, others = rows[members[chunk]], donors[:, members[chunk]]
            intact += target.loss.value(outputs[own], target.values[own]).sum()
            swaps = predictor.predict_swapped(inputs, fold, own, others, blocks)
            for total, swapped in zip(totals, swaps, strict=True):
                total += target.loss.value(swapped, target.values[own]).sum(axis=1)
    return count, float(intact) / count, totals / count


def _plan(rows: int, columns: int, cost: int, folds: int) -> tuple[int, int]:
    """Return how many rows to score, and how many times to shuffle."""
    allowed = _BUDGET // columns
    calls = _COST_OF_A_CALL * folds / rows
    repeats = int(np.clip((allowed / rows - calls) // cost, _FEWEST_REPEATS, _MOST_REPEATS))
    return min(rows, max(_FEWEST_ROWS, int(allowed / (repeats * cost + calls)))), repeats
