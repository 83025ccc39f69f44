"""The baselines that a model's held-out score is set beside: a line, boosted trees, a constant."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression, RidgeCV
from threadpoolctl import threadpool_limits

from stablegd.base.arrays import Floats, Indices
from stablegd.base.errors import ConvergenceWarning, Notice
from stablegd.heldout.curve import MOST_LOGIT
from stablegd.heldout.folds import Folds, in_order, members
from stablegd.heldout.result import HeldOut
from stablegd.heldout.target import Target
from stablegd.models.losses import Logistic, Softmax

_MOST_ITERATIONS = 2000
# Boosting is held to a small share of a fit's work. It grows a tree for each round, fold and class.
_ROUNDS, _MOST_TREES, _MERGED_FOLDS, _MOST_BOOSTED_INPUTS = 50, 5000, 10, 100


def baselines(
    columns: Floats, target: Target, folds: Folds, boosting_seed: int | None = None
) -> tuple[dict[str, HeldOut], list[Notice]]:
    """Cross-fit a "linear" model and a "constant" to columns (n, d), and with a seed "boosting".

    The linear model is logistic regression under a log-loss, and otherwise ridge regression, tuned
    within each fit. Notices follow, of what did not converge or would have taken too long.
    """
    notices = list[Notice]()
    partition = folds.tested.all() and not any(map(len, folds.unused))

    def held_out(fit: Callable[..., Floats], splits: Folds = folds) -> HeldOut:
        def predict(train: Indices, test: Indices) -> Floats:
            part = target[train]
            # A library's model cannot learn from one row, or one class.
            lone = len(train) == 1 or (_has_log_loss(part) and not np.ptp(part.class_numbers))
            found = _constant(part) if lone else fit(columns[train], part, columns[test])
            return np.broadcast_to(found, (len(test), target.values.shape[1]))

        most = MOST_LOGIT if _has_log_loss(target) else np.inf
        outputs = in_order((predict(*split) for split in splits.split()), splits)
        return HeldOut.of(folds, target, outputs.clip(-most, most), None)

    def linear(inputs: Floats, part: Target, new: Floats) -> Floats:
        if not _has_log_loss(part):
            ridge = RidgeCV(alphas=np.logspace(-4, 4, 17)).fit(inputs, part.values[:, 0])
            return np.asarray(ridge.predict(new)[:, None])
        model = LogisticRegression(max_iter=_MOST_ITERATIONS).fit(inputs, part.class_numbers)
        if model.n_iter_.max() >= _MOST_ITERATIONS:
            notices[:] = [
                ConvergenceWarning("The linear model did not converge, and might do better.")
            ]
        return _logits(model, _constant(part), new)

    found = {"linear": held_out(linear), "constant": held_out(lambda _, part, __: _constant(part))}
    if target.classes is not None and partition:
        # Leaving rows out makes their own class rarer, so with even classes a constant that was
        # fitted to the rest would be wrong every time.
        found["constant"] = HeldOut.of(
            folds, target, np.tile(_constant(target), (folds.n, 1)), None
        )
    if boosting_seed is None:
        return found, notices
    merged = folds
    if len(folds) > 2 * _MERGED_FOLDS and partition:
        numbers = np.random.default_rng(boosting_seed).permutation(len(folds)) % _MERGED_FOLDS
        merged = replace(folds, tests=members(numbers[folds.of_row]), unused=())
    if _ROUNDS * len(merged) * target.values.shape[1] > _MOST_TREES:
        text = "There is no boosting baseline, for so many classes and folds."
        return found, [*notices, Notice(text)]
    if merged is not folds:
        text = (
            f"For the boosting baseline, the {len(folds):,} folds were merged into {_MERGED_FOLDS}."
        )
        notices.append(Notice(text))
    # Its trees are too small to gain from threads.
    with threadpool_limits(1, "openmp"):
        return found | {"boosting": held_out(_boost, merged)}, notices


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


def _boost(columns: Floats, target: Target, new: Floats) -> Floats:
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    kept = most_correlated(columns, target.values, _MOST_BOOSTED_INPUTS)
    columns, new = columns[:, kept], new[:, kept]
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
    model = HistGradientBoostingClassifier(**settings).fit(columns, target.class_numbers)
    return _logits(model, _constant(target), new)


def _constant(target: Target) -> Floats:
    """Return the mean, or for two classes their log-odds, or for more their log-probabilities."""
    if not _has_log_loss(target):
        return np.array([target.values.mean()])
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
