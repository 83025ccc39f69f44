"""The difference between two models' errors on the same held-out rows."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from scipy import special

from stablegd.base.errors import InputError
from stablegd.heldout.folds import Folds
from stablegd.heldout.score import clustered_mean

# Row by row, the standard error misses that both models vary with their training rows.
_WIDENING = 1.55
# Two nested fits that nearly agree differ steadily, whichever is the better. No difference is
# trusted that is worth less than this many parameters.
_PARAMETERS = 3.0


@dataclass(frozen=True)
class Comparison:
    """How one model does beside another, on the same held-out rows.

    Attributes:
        verdict: "better" or "worse" if the whole range lies on that side of 0, or "undecided".
        difference: The measured error less the other's, so it is below 0 for the better model.
        range: (low, high), an estimated 95% range for the true difference.
        measure: What both are of: "RMSE", "log-loss" or "share of wrong classes".
    """

    verdict: Literal["better", "worse", "undecided"]
    difference: float
    range: tuple[float, float]
    measure: str


def compare(ours: Any, theirs: Any, metric: str) -> Comparison:
    """Do `HeldOut.compare`."""
    if metric not in ("loss", "error"):
        raise InputError(f"metric is {metric!r}. Use 'loss' or 'error'.")
    if _splits(ours.folds) != _splits(theirs.folds):
        raise InputError(
            "The two results have different folds, which would add a difference of their own. "
            "Train the second with neighbours=first.folds."
        )
    mine, other = (held.target for held in (ours, theirs))
    if mine.classes is None or other.classes is None:
        given, same = mine.in_units(mine.values), mine.classes is other.classes
        slack = 1e-9 * np.abs(given).max()
        same = same and np.allclose(given, other.in_units(other.values), 1e-6, slack)
    else:
        same = np.array_equal(mine.class_numbers, other.class_numbers)
    if not same:
        raise InputError("The two results have different targets. Predict the same y, in one unit.")
    return paired(ours, theirs, metric)


def paired(ours: Any, theirs: Any, metric: str = "loss") -> Comparison:
    """Compare two `HeldOut`s row by row, whatever the folds."""
    if ours.classes is None:
        measure = "RMSE" if ours.target.scale and theirs.target.scale else "loss"
    elif metric == "error" or "margins" in (ours.target.link, theirs.target.link):
        measure = "share of wrong classes"
    else:
        measure = "log-loss"
    # Squares are taken in our standard units, where they cannot overflow.
    unit = ours.target.scale.spread if measure == "RMSE" else 1.0
    mine, other = (_losses(held, measure, unit) for held in (ours, theirs))
    weights, folds = np.minimum(ours.weights, theirs.weights), ours.folds
    choices = [held.folds.units[ours.rows] for held in (ours, theirs)]
    # The errors within a window of time go together.
    choices += [folds.of_row[ours.rows]] * (len(folds) > 2 and any(map(len, folds.unused)))
    means, reach = [np.average(each, weights=weights) for each in (mine, other)], 0.0
    # What one needless parameter adds to the summed loss, or one more mistake
    least = {"log-loss": 0.5, "share of wrong classes": 1.0}.get(measure, min(means))
    for units in choices:
        (difference, se), count = clustered_mean(mine - other, units, weights), len(set(units))
        usual = _WIDENING * special.stdtrit(count - 1, 0.975) * se if count > 1 else math.inf
        reach = max(reach, math.hypot(usual, _PARAMETERS * least / count))
    if measure == "RMSE":
        # √a − √b = (a − b)/(√a + √b)
        roots = sum(map(math.sqrt, means)) or 1.0
        difference, reach = unit * (difference / roots), unit * (reach / roots)
    low, high = float(difference - reach), float(difference + reach)
    clear = (high < 0 or low > 0) and not np.allclose(mine, other, 1e-6, 0)
    verdict: Any = ("better" if high < 0 else "worse") if clear else "undecided"
    return Comparison(verdict, difference, (low, high), measure)


def _losses(held: Any, measure: str, unit: float) -> Any:
    target, given = held.target, held.target.values
    if measure == "RMSE":
        return np.square((held.outputs - given) * (target.scale.spread / unit)).mean(axis=1)
    if measure == "log-loss":
        chances = target.probabilities(held.outputs)[np.arange(len(given)), target.class_numbers]
        return -np.log(chances.clip(np.finfo(float).eps, 1))
    if measure == "loss":
        return held.losses
    return 1.0 * (held.predicted_classes != target.class_numbers)


def _splits(folds: Folds) -> set[tuple[bytes, bytes]]:
    pairs = ((np.sort(test), np.sort(folds.absent(k))) for k, test in enumerate(folds.tests))
    return {(test.tobytes(), absent.tobytes()) for test, absent in pairs}
