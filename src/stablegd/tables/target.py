"""Read the column to predict, and tell whether it is a quantity or a class."""

import re
from typing import Literal

import numpy as np
import pandas as pd

from stablegd.base.arrays import Floats
from stablegd.base.errors import InputError
from stablegd.tables.columns import Column
from stablegd.tables.dtypes import MOST_CODES
from stablegd.tables.identifiers import why_not_categories, words
from stablegd.tables.table import LIMITS

Task = Literal["regression", "classification"]

_CLASS = r"class|type|label|category|species|kind|group|cluster|code|digit|diagnosis|variety"
_QUANTITY = r"quality|score|rating|count|age|number of|years|days|price"
_FEW_CODES = 5  # So few consecutive whole numbers are codes, whatever their frequencies.


def read_target(column: Column, task: Task | None, kept: bool) -> tuple[np.ndarray, Task, str]:
    """Return floats with NaN or labels with None, the task, and the reason for it."""
    name, why, numbers = column.name, "as asked", None
    if column.kind == "date" and task != "classification":
        raise unfit_target(name, "holds dates, which are not predicted.")
    if task == "regression" and not re.search(r"\d", "".join(column.texts)):
        raise unfit_target(name, "holds no digits, and regression needs numbers. Leave --task out.")
    if task == "regression" or (task is None and column.kind == "number"):
        numbers = column.numbers()
        if task is None:
            task, holds = _judge(words(name), numbers[~np.isnan(numbers)])
            why = f"since {name!r} {holds}"
        if task == "regression":
            return numbers, task, f"The task is regression, {why}."
    if numbers is None:
        labels = column.categories(kept, is_target=True)
    else:
        spellings = pd.Series(column.texts, dtype=object).groupby(column.texts if kept else numbers)
        labels = np.where(np.isnan(numbers), np.array(None), spellings.transform("first"))
        for row in np.flatnonzero((labels != column.texts) & ~np.isnan(numbers))[:1]:
            column.tell(f"merged {column.texts[row]!r} as {labels[row]!r}. See --keep")
    if task is None and any(labels) and why_not_categories(name, labels):
        raise unfit_target(name, "looks like free text or names. For classes, give --task.")
    why = why if task else f"since {name!r} holds text"
    return labels, "classification", f"The task is classification, {why}."


def unfit_target(name: str, why: str) -> InputError:
    return InputError(f"The column {name!r} {why} Name another column with --target.")


def _judge(name: str, numbers: Floats) -> tuple[Task, str]:
    values, counts = np.unique(numbers, return_counts=True)
    if len(values) <= 2:
        return "classification", "has two values"
    if (values != np.round(values)).any():
        return "regression", "holds numbers with fractions"
    recurring = counts.sum() >= 3 * len(values)
    task: Task = "regression"
    if re.search(rf"\b({_QUANTITY})\b", name):
        why = " and is named like a quantity"
    elif re.search(rf"\b({_CLASS})\b", name) and recurring and len(values) <= LIMITS["classes"]:
        task, why = "classification", " and is named like a class"
    elif len(values) > MOST_CODES or not recurring or np.ptp(values) >= 2 * len(values):
        why = ", too many or too far apart for codes"
    elif len(values) > _FEW_CODES and _has_one_peak(np.bincount((numbers - values[0]).astype(int))):
        why = " that thin out away from one peak, as a quantity's do"
    else:
        task, why = "classification", " that look like codes"
    return task, f"holds {len(values):,} different whole numbers{why}. --task changes that"


def _has_one_peak(counts: np.ndarray) -> bool:
    """Whether the frequencies rise and then fall, but for chance, and are far from level."""
    # The square root of a count has a standard deviation near ½, whatever its size.
    heights, peak = np.sqrt(counts), int(np.argmax(counts))
    sides = heights[peak::-1], heights[peak:]
    rebound = max((side - np.minimum.accumulate(side)).max() for side in sides)
    return bool(rebound < 2 and min(heights[0], heights[-1]) < heights[peak] / 2)
