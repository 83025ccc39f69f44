"""Read a user's held-out predictions as numbers or classes, and choose the step to stop at."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import special

from stablegd.base.arrays import Floats, as_floats
from stablegd.base.errors import InputError
from stablegd.heldout.folds import Folds
from stablegd.heldout.result import HeldOut
from stablegd.heldout.target import NumericScale, Target
from stablegd.models.losses import Softmax, Squared

Metric = str | Callable[[Any, Any], float]

# Where scikit-learn's log_loss clips, so that one row cannot make the risk infinite
_LEAST_PROBABILITY = float(np.finfo(float).eps)
MOST_LOGIT = -float(np.log(_LEAST_PROBABILITY))


def as_logits(probabilities: Floats) -> Floats:
    """Turn (..., classes) into outputs for the log-loss: one log-odds for two, else logarithms."""
    logs = np.log(np.maximum(probabilities, _LEAST_PROBABILITY))
    return np.diff(logs) if logs.shape[-1] == 2 else logs


def read_target(y: NDArray[Any], found: NDArray[Any], task: str | None) -> Target:
    """Tell the task, if it is not given, from y and the shape and values of its predictions."""
    k, labels = found.shape[-1], pd.unique(y.ravel())
    whole = y.dtype.kind != "f" or not (labels % 1).any()
    if task is None and y.ndim == 1 and whole:
        # Counts and ratings are whole too, but their predictions are not.
        hard = found.dtype.kind != "f" and np.isin(found, labels).all()
        task = "classification" if k > 1 or len(labels) == 2 or hard else None
    if task != "classification" and (task or y.dtype.kind in "fiub"):
        values = as_floats(y, "y").reshape(len(y), -1)
        return Target(values, Squared(), NumericScale(0, 1), given=y)
    if k > max(2, len(labels)) and y.dtype.kind in "iu" and np.isin(labels, range(k)).all():
        return Target(np.eye(k)[y], Softmax(), classes=np.arange(k), given=y)
    target = Target.of_labels(y)
    return replace(target, link="margins") if k == 1 and np.isin(found, labels).all() else target


def read_outputs(found: NDArray[Any], target: Target) -> Floats:
    """Turn predictions (..., k) into outputs as the target's loss takes them."""
    k, wanted = found.shape[-1], len(target.values.T if target.classes is None else target.classes)
    if target.classes is not None and k == 1 and target.link == "margins":
        return as_logits(1.0 * (found == target.classes))
    found = found.astype(np.float64)
    in_range = not ((found < 0) | (found > 1)).any()
    if target.classes is not None and (k, wanted) == (1, 2) and in_range:
        return as_logits(np.concatenate([1 - found, found], axis=-1))
    if k != wanted:
        each = (
            "number(s)" if target.classes is None else "probabilities, in the sorted labels' order"
        )
        raise InputError(
            f"A row's prediction is {k} number(s), such as {found.flat[0]:.3g}. Return {wanted} "
            f"{each}, or give another task."
        )
    if target.classes is None:
        return found
    # Anything but probabilities is taken for logits.
    return as_logits(
        found / found.sum(-1, keepdims=True) if in_range else special.softmax(found, -1)
    )


def result(folds: Folds, target: Target, outputs: Floats, **known: Any) -> HeldOut:
    """Return the result for outputs (rows, k). With no probabilities, a row's loss is 0 or 1."""
    if not (finite := np.isfinite(outputs).all(axis=1)).all():
        row = np.flatnonzero(folds.tested)[finite.argmin()]
        raise InputError(f"The held-out prediction of row {row} is not finite. Check the model.")
    if target.classes is not None and target.link == "margins":
        chosen = known.setdefault("chosen", target.chosen(outputs))
        known["losses"] = 1.0 * (chosen != target.class_numbers[folds.tested])
        known["predictions"] = np.eye(len(target.classes))[chosen]
    return HeldOut.of(folds, target, outputs, None, **known)


def losses_of(target: Target, outputs: Floats) -> Floats:
    """Return each row's loss, for outputs (..., rows, k). It is infinite after a divergence."""
    if target.link == "margins":
        return np.asarray(1.0 * (target.chosen(outputs) != target.class_numbers))
    with np.errstate(all="ignore"):
        return np.nan_to_num(target.loss.value(outputs, target.values), nan=np.inf, posinf=np.inf)


def best_point(target: Target, outputs: Floats, metric: Metric) -> int:
    """Return the best of outputs (points, rows, k). The lower risk settles a tie.

    A function of (y, predictions) may rise or fall as they improve, so the best is the one that
    comes nearest to its value for perfect predictions.
    """
    scores = risks = losses_of(target, outputs).mean(axis=1)
    if metric == "error" and target.classes is not None:
        scores = (target.chosen(outputs) != target.class_numbers).mean(axis=1)
    elif callable(metric):
        classes = target.classes
        perfect = target.values * (1 if classes is None else 15)

        def value(found: Floats) -> float:
            if classes is None:
                return metric(target.given, found.reshape(np.asarray(target.given).shape))
            chances = target.probabilities(found)
            try:
                return metric(target.given, chances[:, 1] if len(classes) == 2 else chances)
            except (TypeError, ValueError):  # It takes labels, as accuracy_score does.
                return metric(target.given, classes[target.chosen(found)])

        pairs = zip(outputs, risks, strict=True)
        scores = np.array([value(found) if risk < np.inf else np.inf for found, risk in pairs])
        scores = np.abs(scores - value(perfect))
    return int(np.lexsort((risks, scores))[0])
