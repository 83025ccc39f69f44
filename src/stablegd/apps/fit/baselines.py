"""Held-out errors with standard errors, and a linear model and a constant to set beside them."""

import math
import warnings
from dataclasses import dataclass

import numpy as np
from sklearn.linear_model import LogisticRegression

from stablegd.base.arrays import Floats, Indices
from stablegd.estimators.fitted import Fitted
from stablegd.estimators.suspects import class_numbers

_MOST_ITERATIONS = 2000


@dataclass(frozen=True)
class Score:
    """Measured on held-out predictions, each with its estimated standard error.

    Attributes:
        risk: The mean loss, on the standardised target.
        error: The root mean squared error in the target's units, or the share of wrong classes.
    """

    risk: float
    risk_se: float
    error: float
    error_se: float


def score(outputs: Floats, fitted: Fitted) -> Score:
    """Score held-out outputs (n, k), one for each training row as given."""
    rows = fitted.sample.distinct_of_row
    targets, units = fitted.sample.targets[rows], fitted.sample.units[rows]
    risk, risk_se = _mean(fitted.loss.value(outputs, targets), units)
    if fitted.target_scale is None:
        chosen = outputs[:, 0] > 0 if outputs.shape[1] == 1 else outputs.argmax(axis=1)
        return Score(risk, risk_se, *_mean(1.0 * (chosen != class_numbers(targets)), units))
    spread, root = fitted.target_scale.spread, math.sqrt(2 * risk)
    return Score(risk, risk_se, spread * root, spread * risk_se / root if root else 0.0)


def baseline_logits(columns: Floats, targets: Floats, folds: Indices) -> tuple[Floats, Floats]:
    """`baseline_values` for classes, by logistic regression, shaped like the targets (n, k)."""
    given, count = class_numbers(targets), max(2, targets.shape[1])
    linear, constant = np.empty((len(given), count)), np.empty((len(given), count))
    for fold in np.unique(folds):
        left_out, rest = folds == fold, folds != fold
        sizes = np.bincount(given[rest], minlength=count)
        # Half a row of each class keeps the loss finite when a class is absent.
        linear[left_out] = constant[left_out] = np.log((sizes + 0.5) / (sizes + 0.5).sum())
        if np.count_nonzero(sizes) > 1:
            model = LogisticRegression(max_iter=_MOST_ITERATIONS).fit(columns[rest], given[rest])
            if model.n_iter_.max() >= _MOST_ITERATIONS:
                warnings.warn(
                    "The linear model did not converge, and might do better.", stacklevel=2
                )
            chances = np.maximum(model.predict_proba(columns[left_out]), np.finfo(float).eps)
            linear[np.ix_(left_out, model.classes_)] = np.log(chances)
    return (np.diff(linear), np.diff(constant)) if count == 2 else (linear, constant)


def _mean(values: Floats, units: Indices) -> tuple[float, float]:
    """Return the mean and its cluster-robust standard error, as `Fitted.held_out_risk` does."""
    sums = np.bincount(units, values - values.mean()) / len(values)
    return float(values.mean()), math.sqrt(len(sums) / (len(sums) - 1) * float(sums @ sums))
