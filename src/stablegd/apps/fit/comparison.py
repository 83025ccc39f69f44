"""The model beside its baselines, by the usual measures, on the same held-out rows."""

import math
from collections.abc import Mapping

import numpy as np
import pandas as pd
from scipy import special

from stablegd.apps.fit.classes import by_class
from stablegd.base.arrays import Floats, Indices
from stablegd.estimators.target import Target


def probabilities_of(outputs: Floats) -> Floats:
    """Turn one logit (n, 1), or one output for each class (n, k), into probabilities."""
    logits = np.hstack([np.zeros_like(outputs), outputs]) if outputs.shape[1] == 1 else outputs
    return np.asarray(special.softmax(logits, axis=1))


def compare(
    outputs: Mapping[str, Floats], target: Target, units: Indices, rare: int | None
) -> pd.DataFrame:
    """Return a line for each set of outputs (n, k), of which one is named "model".

    `lead` is how much lower the model's risk is than that line's. Its standard error `lead_se` is
    that of the differences row by row, which is far smaller than either risk's own.
    """
    ours, lines = target.loss.value(outputs["model"], target.values), {}
    for name, found in outputs.items():
        gains = target.loss.value(found, target.values) - ours
        sums = np.bincount(units, gains - gains.mean()) / len(gains)
        error = math.sqrt(float(sums @ sums) * len(sums) / max(1, len(sums) - 1))
        usual = _of_values(found, target) if rare is None else _of_classes(found, target, rare)
        lines[name] = usual | {"lead": float(gains.mean()), "lead_se": error}
    return pd.DataFrame.from_dict(lines, orient="index")


def _of_values(outputs: Floats, target: Target) -> dict[str, float]:
    assert target.scale is not None
    errors, variance = outputs - target.values, float(target.values.var())
    return {
        "r2": 1 - float(np.mean(errors**2)) / variance if variance else np.nan,
        "mae": target.scale.spread * float(np.abs(errors).mean()),
    }


def _of_classes(outputs: Floats, target: Target, rare: int) -> dict[str, float]:
    """With two classes the ranking is judged for the rarer, and with more for each in turn."""
    classes = by_class(probabilities_of(outputs), target.class_numbers)
    ranked = classes.iloc[[rare]] if len(classes) == 2 else classes
    return {
        "balanced_accuracy": float(classes["recall"].mean()),
        "auc": float(ranked["auc"].mean()),
        "average_precision": float(ranked["average_precision"].mean()),
    }
