"""The baselines that a network's held-out score is set beside: a linear model and a constant."""

import numpy as np
from sklearn.linear_model import LogisticRegression, RidgeCV

from stablegd.base.arrays import Floats, Indices
from stablegd.base.errors import ConvergenceWarning, Notice
from stablegd.estimators.target import Target
from stablegd.models.losses import Logistic, Softmax

# Where scikit-learn's log_loss clips, so that one row cannot make the risk infinite
LEAST_LOG_PROBABILITY = float(np.log(np.finfo(float).eps))
_MOST_ITERATIONS = 2000


def baseline_outputs(
    columns: Floats, target: Target, folds: Indices
) -> tuple[Floats, Floats, list[Notice]]:
    """Return a linear model's and a constant's outputs (n, k), each fitted without the row's fold.

    The linear model is logistic regression under a log-loss, and otherwise ridge regression, tuned
    within each fit. A notice follows them if it did not converge.
    """
    linear, constant = np.empty_like(target.values), np.empty_like(target.values)
    fit = _logistic if isinstance(target.loss, Logistic | Softmax) else _ridge
    converged = True
    # cross_val_predict cannot fit a fold that leaves one row, or one class, to learn from.
    for fold in np.unique(folds):
        out, rest = folds == fold, folds != fold
        linear[out], constant[out], done = fit(columns[rest], target[rest], columns[out])
        converged &= done
    doubt = ConvergenceWarning("The linear model did not converge, and might do better.")
    return linear, constant, [] if converged else [doubt]


def _ridge(columns: Floats, target: Target, new: Floats) -> tuple[Floats, Floats, bool]:
    mean = np.array([target.values.mean()])
    if len(columns) == 1:
        return mean, mean, True
    ridge = RidgeCV(alphas=np.logspace(-4, 4, 17)).fit(columns, target.values[:, 0])
    return ridge.predict(new)[:, None], mean, True


def _logistic(columns: Floats, target: Target, new: Floats) -> tuple[Floats, Floats, bool]:
    """Return log-odds for two classes, and log-probabilities for more."""
    given, count = target.class_numbers, max(2, target.values.shape[1])
    # Half a row of each class keeps the loss finite when a class is absent.
    sizes = np.bincount(given, minlength=count) + 0.5
    prior = np.log(sizes[1:] / sizes[0] if count == 2 else sizes / sizes.sum())
    if given.min() == given.max():
        return prior, prior, True
    model = LogisticRegression(max_iter=_MOST_ITERATIONS).fit(columns, given)
    linear = np.tile(prior, (len(new), 1))
    if count == 2:
        linear[:, 0] = model.decision_function(new)
    else:
        linear[:, model.classes_] = np.log(
            np.maximum(model.predict_proba(new), np.finfo(float).eps)
        )
    return linear, prior, bool(model.n_iter_.max() < _MOST_ITERATIONS)
