"""The model beside its baselines, by the usual measures, on the same held-out rows."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from stablegd.apps.fit.classes import by_class
from stablegd.heldout.result import HeldOut


def metrics_table(results: Mapping[str, HeldOut]) -> pd.DataFrame:
    """Return a line for each result, of which one is named "model".

    `lead` is how much lower the model's risk is than that line's. Its standard error `lead_se` is
    that of the differences row by row, which is far smaller than either risk's own.
    """
    lines, ours = {}, results["model"]
    for name, held in results.items():
        lead, error = ours.mean(held.losses - ours.losses)
        usual = held.metrics() | ({} if held.classes is None else _of_classes(held))
        lines[name] = usual | {"lead": lead, "lead_se": np.nan_to_num(error)}
    return pd.DataFrame.from_dict(lines, orient="index")


def _of_classes(held: HeldOut) -> dict[str, float]:
    """With two classes the ranking is judged for the rarer, and with more for each in turn."""
    used = held.weights > 0
    classes = by_class(held.predictions[used], held.target.class_numbers[used])
    ranked = classes[held.classes == held.outcome] if len(classes) == 2 else classes
    return {
        "balanced_accuracy": float(classes["recall"].mean()),
        "auc": float(ranked["auc"].mean()),
        "average_precision": float(ranked["average_precision"].mean()),
    } | dict.fromkeys(("auc_low", "auc_high") if len(classes) > 2 else (), np.nan)
