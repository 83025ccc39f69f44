"""What a study reports of held-out predictions, as TRIPOD+AI asks (Collins et al. 2024)."""

import math

import numpy as np
import pandas as pd
from scipy import optimize, special
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

from stablegd.base.arrays import Floats, Indices, Mask
from stablegd.heldout.score import clustered_mean

_THRESHOLDS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.7)
_MOST_LOGIT = 30.0


def of_numbers(predicted: Floats, given: Floats, weights: Floats, unit: float) -> dict[str, float]:
    """Return R², the mean absolute error, and the mean of predicted − given, times their unit."""
    r2 = metrics.r2_score(given, predicted, sample_weight=weights) if np.ptp(given) else math.nan
    mae = metrics.mean_absolute_error(given, predicted, sample_weight=weights)
    bias = np.average((predicted - given).mean(axis=1), weights=weights)
    return {"r2": float(r2), "mae": unit * float(mae), "bias": unit * float(bias)}


def of_outcome(chances: Floats, event: Mask, weights: Floats, units: Indices) -> dict[str, float]:
    """Return how well one class's probabilities rank its rows, and how well they come true.

    The calibration slope is that of a logistic regression on their log-odds, and should be 1. The
    intercept is the shift of those that makes the mean probability right, and should be 0.
    """
    brier = metrics.brier_score_loss(event, chances, sample_weight=weights, pos_label=True)
    names = "auc", "auc_low", "auc_high", "calibration_slope", "calibration_intercept"
    if event.all() or not event.any():
        return {"brier": float(brier)} | dict.fromkeys(names, math.nan)
    logits, slope = special.logit(chances).clip(-_MOST_LOGIT, _MOST_LOGIT), math.nan
    # Where the classes do not overlap, the best slope is infinite.
    if logits[event].min() < logits[~event].max() and logits[event].max() > logits[~event].min():
        line = LogisticRegression(C=1e12, solver="newton-cholesky", tol=1e-10)
        slope = line.fit(logits[:, None], event, weights).coef_[0, 0]
    reach = 2 * _MOST_LOGIT
    shift = optimize.brentq(lambda a: weights @ (special.expit(logits + a) - event), -reach, reach)
    found = *_auc(chances, event, weights, units), slope, shift
    return {"brier": float(brier)} | dict(zip(names, map(float, found), strict=True))


def net_benefit(chances: Floats, event: Mask, weights: Floats) -> pd.DataFrame:
    """Return (true − false positives · t/(1 − t))/n at thresholds t (Vickers & Elkin 2006)."""
    t = np.array(_THRESHOLDS)[:, None]
    gains = np.where(event, 1.0, -t / (1 - t)) * weights / weights.sum()
    model, everyone = (gains * (chances >= t)).sum(axis=1), gains.sum(axis=1)
    return pd.DataFrame({"threshold": _THRESHOLDS, "model": model, "treat_all": everyone})


def _auc(chances: Floats, event: Mask, weights: Floats, units: Indices) -> tuple[float, ...]:
    """Return the AUC and DeLong's 95% range, on the logit scale, with a group as one observation.

    An AUC of 1 has no scatter. With k rows of the rarer class, it reaches down by 3/(k + 3).
    """
    auc, influence = metrics.roc_auc_score(event, chances, sample_weight=weights), 0 * chances
    for own, sign in ((event, 1), (~event, -1)):
        others = np.sort(sign * chances[~own])
        beaten = sum(others.searchsorted(sign * chances[own], side) for side in ("left", "right"))
        influence[own] = (beaten / 2 / len(others) - auc) / np.average(own, weights=weights)
    se, fewest = clustered_mean(influence, units, weights)[1], min(event.sum(), (~event).sum())
    reach = 1.96 * se / (auc * (1 - auc)) if 0 < auc < 1 else 0.0
    low, high = special.expit(special.logit(auc) + np.array([-reach, reach]))
    return auc, low if auc < 1 else 1 - 3 / (fewest + 3), high
