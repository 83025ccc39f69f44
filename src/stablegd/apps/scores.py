"""Held-out errors in the user's units: the network's, a linear model's and a constant's."""

from dataclasses import dataclass

import numpy as np
from sklearn.linear_model import LogisticRegression, RidgeCV

from stablegd.apps.analyse.dataset import Dataset, Target
from stablegd.base.arrays import Floats, Indices
from stablegd.models.losses import Logistic, Loss


@dataclass(frozen=True)
class Score:
    """Measured on held-out predictions.

    Attributes:
        risk: The mean loss, on the scaled target.
        error: The root mean squared error in the target's units, or the share of wrong classes.
    """

    risk: float
    error: float


def score(predictions: Floats, target: Target, loss: Loss) -> Score:
    """Score one held-out prediction for each row."""
    risk = float(loss.value(predictions[:, None], target.values[:, None]).mean())
    if target.classes:
        return Score(risk, float(np.mean((predictions > 0) != (target.values > 0))))
    return Score(risk, target.scale * float(np.sqrt(np.mean((predictions - target.values) ** 2))))


def baseline_scores(data: Dataset, loss: Loss, folds: list[Indices]) -> tuple[Score, Score]:
    """Score a linear model and a constant, each refitted without every fold in turn.

    The linear model is ridge regression, tuned within each fit, or logistic regression.
    """
    X, y = data.columns, data.target.values
    fold_of_row = np.empty(len(y), np.intp)
    for fold, rows in enumerate(folds):
        fold_of_row[rows] = fold
    baselines = _baseline_margins if isinstance(loss, Logistic) else baseline_values
    linear, constant = baselines(X, y[:, None], fold_of_row)
    return score(linear[:, 0], data.target, loss), score(constant[:, 0], data.target, loss)


def baseline_values(columns: Floats, targets: Floats, folds: Indices) -> tuple[Floats, Floats]:
    """Return a linear model's and a constant's outputs (n, 1), each fitted without the row's fold.

    The linear model is ridge regression, tuned within each fit.
    """
    linear, constant = np.empty_like(targets), np.empty_like(targets)
    for fold in np.unique(folds):
        left_out, rest = folds == fold, folds != fold
        linear[left_out] = constant[left_out] = targets[rest].mean()
        if rest.sum() > 1:
            ridge = RidgeCV(alphas=np.logspace(-4, 4, 17)).fit(columns[rest], targets[rest, 0])
            linear[left_out, 0] = ridge.predict(columns[left_out])
    return linear, constant


def _baseline_margins(columns: Floats, signs: Floats, folds: Indices) -> tuple[Floats, Floats]:
    """The same for targets of ±1, as log-odds by logistic regression."""
    linear, constant = np.empty_like(signs), np.empty_like(signs)
    for fold in np.unique(folds):
        left_out, rest = folds == fold, folds != fold
        positives, negatives = np.sum(signs[rest] > 0), np.sum(signs[rest] < 0)
        # Half a row of each class keeps the odds finite when a class is absent.
        linear[left_out] = constant[left_out] = np.log((positives + 0.5) / (negatives + 0.5))
        if positives and negatives:
            classifier = LogisticRegression(max_iter=2000).fit(columns[rest], signs[rest, 0])
            linear[left_out, 0] = classifier.decision_function(columns[left_out])
    return linear, constant
