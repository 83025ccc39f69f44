"""The baselines that a model's held-out score is set beside: a line, boosted trees, a constant."""

from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression, RidgeCV
from threadpoolctl import threadpool_limits

from stablegd.base.arrays import Floats, Indices
from stablegd.base.errors import ConvergenceWarning, Notice
from stablegd.estimators.target import Target
from stablegd.models.losses import Logistic, Softmax
from stablegd.tables.spelling import Mask

# Where scikit-learn's log_loss clips, so that one row cannot make the risk infinite
LEAST_LOG_PROBABILITY = float(np.log(np.finfo(float).eps))
_MOST_ITERATIONS = 2000
# Boosting is held to a small share of a fit's work. It grows a tree for each round, fold and class.
_ROUNDS, _MOST_TREES, _MERGED_FOLDS, _MOST_BOOSTED_INPUTS = 50, 5000, 10, 100

# Says which rows (n,) a fold's model may learn from.
Trained = Callable[[int], Mask]


def baseline_outputs(
    columns: Floats, target: Target, folds: Indices, trained: Trained | None = None
) -> tuple[Floats, Floats, list[Notice]]:
    """Return a linear model's and a constant's outputs (n, k), each fitted without the row's fold.

    The linear model is logistic regression under a log-loss, and otherwise ridge regression, tuned
    within each fit. A notice follows them if it did not converge. Rows of fold −1 get NaN.
    """
    linear, constant = np.full((2, *target.values.shape), np.nan)
    fit = _logistic if _has_log_loss(target) else _ridge
    converged = True
    # cross_val_predict cannot fit a fold that leaves one row, or one class, to learn from.
    for fold in np.unique(folds[folds >= 0]):
        out, rest = folds == fold, folds != fold if trained is None else trained(fold)
        linear[out], constant[out], done = fit(columns[rest], target[rest], columns[out])
        converged &= done
    # Leaving rows out makes their own class rarer, so with even classes a constant that was fitted
    # to the rest would be wrong every time.
    if target.classes is not None and _is_partition(folds, trained):
        constant[:] = _prior(target) if _has_log_loss(target) else target.values.mean()
    doubt = ConvergenceWarning("The linear model did not converge, and might do better.")
    return linear, constant, [] if converged else [doubt]


def boosting_outputs(
    columns: Floats, target: Target, folds: Indices, trained: Trained, seed: int
) -> tuple[Floats | None, list[Notice]]:
    """Return the held-out outputs (n, k) of boosted trees, or None if they would take too long."""
    notices, count = [], len(np.unique(folds[folds >= 0]))
    if merged := count > 2 * _MERGED_FOLDS and _is_partition(folds, trained):
        folds = (np.random.default_rng(seed).permutation(folds.max() + 1) % _MERGED_FOLDS)[folds]
        text = f"For the boosting baseline, the {count:,} folds were merged into {_MERGED_FOLDS}."
        notices, count = [Notice(text)], _MERGED_FOLDS
    if _ROUNDS * count * target.values.shape[1] > _MOST_TREES:
        return None, [Notice("There is no boosting baseline, for so many classes and folds.")]
    outputs = np.full(target.values.shape, np.nan)
    # Its trees are too small to gain from threads.
    with threadpool_limits(1, "openmp"):
        for fold in np.unique(folds[folds >= 0]):
            out, rest = folds == fold, folds != fold if merged else trained(fold)
            kept = most_correlated(columns[rest], target.values[rest], _MOST_BOOSTED_INPUTS)
            outputs[out] = _boost(columns[np.ix_(rest, kept)], target[rest], columns[out][:, kept])
    return outputs, notices


def correlations(columns: Floats, values: Floats) -> Floats:
    """Return each column's largest absolute correlation (d,) with any of the values (n, k)."""
    left, right = columns - columns.mean(axis=0), values - values.mean(axis=0)
    sizes = np.outer(np.linalg.norm(left, axis=0), np.linalg.norm(right, axis=0))
    return np.asarray((np.abs(left.T @ right) / np.where(sizes > 0, sizes, 1)).max(axis=1))


def most_correlated(columns: Floats, values: Floats, count: int) -> Indices:
    """Return the numbers of at most `count` columns, in their order."""
    return np.sort(np.argsort(-correlations(columns, values), kind="stable")[:count])


def _has_log_loss(target: Target) -> bool:
    return isinstance(target.loss, Logistic | Softmax)


def _is_partition(folds: Indices, trained: Trained | None) -> bool:
    """Whether every row is held out once, and trained on in all the other folds."""
    return bool(folds.min() >= 0) and (
        trained is None or all((trained(fold) == (folds != fold)).all() for fold in set(folds))
    )


def _ridge(columns: Floats, target: Target, new: Floats) -> tuple[Floats, Floats, bool]:
    mean = np.array([target.values.mean()])
    if len(columns) == 1:
        return mean, mean, True
    ridge = RidgeCV(alphas=np.logspace(-4, 4, 17)).fit(columns, target.values[:, 0])
    return ridge.predict(new)[:, None], mean, True


def _logistic(columns: Floats, target: Target, new: Floats) -> tuple[Floats, Floats, bool]:
    given, prior = target.class_numbers, _prior(target)
    if given.min() == given.max():
        return prior, prior, True
    model = LogisticRegression(max_iter=_MOST_ITERATIONS).fit(columns, given)
    return _logits(model, prior, new), prior, bool(model.n_iter_.max() < _MOST_ITERATIONS)


def _boost(columns: Floats, target: Target, new: Floats) -> Floats:
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    # On small tables, fewer and smaller trees than the default do about as well, far sooner.
    settings = {
        "max_iter": _ROUNDS,
        "learning_rate": 0.15,
        "max_leaf_nodes": int(np.clip(len(columns) // 60, 4, 31)),
        "min_samples_leaf": int(np.clip(len(columns) // 10, 1, 10)),
        "l2_regularization": 1.0,
        "max_bins": 63,
        "early_stopping": False,
        "random_state": 0,
    }
    if not _has_log_loss(target):
        model = HistGradientBoostingRegressor(**settings).fit(columns, target.values[:, 0])
        return np.asarray(model.predict(new)[:, None])
    given, prior = target.class_numbers, _prior(target)
    if given.min() == given.max():
        return prior
    return _logits(HistGradientBoostingClassifier(**settings).fit(columns, given), prior, new)


def _prior(target: Target) -> Floats:
    """Return the classes' log-odds if they are two, and otherwise their log-probabilities."""
    count = max(2, target.values.shape[1])
    # Half a row of each class keeps the loss finite when a class is absent.
    sizes = np.bincount(target.class_numbers, minlength=count) + 0.5
    return np.asarray(np.log(sizes[1:] / sizes[0] if count == 2 else sizes / sizes.sum()))


def _logits(model: Any, prior: Floats, new: Floats) -> Floats:
    """Return outputs like `prior`, which stands in for the classes that the model never saw."""
    outputs = np.tile(prior, (len(new), 1))
    if len(prior) == 1:
        outputs[:, 0] = model.decision_function(new)
    else:
        chances = np.maximum(model.predict_proba(new), np.finfo(float).eps)
        outputs[:, model.classes_] = np.log(chances)
    return outputs
