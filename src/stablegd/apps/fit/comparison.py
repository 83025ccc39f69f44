"""The model beside its baselines, by the usual measures, on the same held-out rows."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from stablegd.apps.fit.classes import by_class
from stablegd.heldout.result import HeldOut


def compare(results: Mapping[str, HeldOut], rare: int | None) -> pd.DataFrame:
    """Return a line for each result, of which one is named "model".

    `lead` is how much lower the model's risk is than that line's. Its standard error `lead_se` is
    that of the differences row by row, which is far smaller than either risk's own.
    """
    lines, ours = {}, results["model"]
    for name, held in results.items():
        lead, error = ours.mean(held.losses - ours.losses)
        usual = _of_values(held) if rare is None else _of_classes(held, rare)
        lines[name] = usual | {"lead": lead, "lead_se": np.nan_to_num(error)}
    return pd.DataFrame.from_dict(lines, orient="index")


def _of_values(held: HeldOut) -> dict[str, float]:
    assert held.target.scale is not None
    outputs, values = held.outputs[held.weights > 0], held.target.values[held.weights > 0]
    errors, variance = outputs - values, float(values.var())
    return {
        "r2": 1 - float(np.mean(errors**2)) / variance if variance else np.nan,
        "mae": held.target.scale.spread * float(np.abs(errors).mean()),
    }


def _of_classes(held: HeldOut, rare: int) -> dict[str, float]:
    """With two classes the ranking is judged for the rarer, and with more for each in turn."""
    classes = by_class(held.predictions, held.target.class_numbers)
    ranked = classes.iloc[[rare]] if len(classes) == 2 else classes
    return {
        "balanced_accuracy": float(classes["recall"].mean()),
        "auc": float(ranked["auc"].mean()),
        "average_precision": float(ranked["average_precision"].mean()),
    }
