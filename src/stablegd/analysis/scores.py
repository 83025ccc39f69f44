"""Held-out errors in the user's units: the network's, a linear model's and a constant's."""

from dataclasses import dataclass

import numpy as np
from sklearn.linear_model import LogisticRegression, RidgeCV

from stablegd.analysis.dataset import Dataset, Target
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
    linear, constant = np.empty(len(y)), np.empty(len(y))
    for fold in folds:
        rest = np.delete(np.arange(len(y)), fold)
        if isinstance(loss, Logistic):
            positives, negatives = np.sum(y[rest] > 0), np.sum(y[rest] < 0)
            # Half a row of each class keeps the odds finite when a class is absent.
            linear[fold] = constant[fold] = np.log((positives + 0.5) / (negatives + 0.5))
            if positives and negatives:
                classifier = LogisticRegression(max_iter=2000).fit(X[rest], y[rest])
                linear[fold] = classifier.decision_function(X[fold])
        else:
            linear[fold] = constant[fold] = y[rest].mean()
            if len(rest) > 1:
                ridge = RidgeCV(alphas=np.logspace(-4, 4, 17)).fit(X[rest], y[rest])
                linear[fold] = ridge.predict(X[fold])
    return score(linear, data.target, loss), score(constant, data.target, loss)
