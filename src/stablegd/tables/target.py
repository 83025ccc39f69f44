"""Read the column to predict, and tell whether it is a quantity or a class."""

import re
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stablegd.base.arrays import Floats
from stablegd.base.errors import InputError
from stablegd.tables.categories import as_categories
from stablegd.tables.identifiers import why_not_categories, words
from stablegd.tables.limits import MAX_CLASSES
from stablegd.tables.spelling import fold
from stablegd.tables.table import Table
from stablegd.tables.values import MOST_CODES, Column, as_numbers, kind_of

Task = Literal["regression", "classification"]

_CLASS_NAME = re.compile(
    r"\b(?:class|type|label|category|species|kind|group|cluster|code|digit|diagnosis|variety)\b"
)
_QUANTITY_NAME = re.compile(r"\b(?:quality|score|rating|count|age|number of|years|days|price)\b")
# Up to this many consecutive whole numbers are taken for codes, whatever their frequencies.
_FEW_CODES = 5
_ZEROS = re.compile(r"[.,]0+$")
_ELSEWHERE = "Name another column with --target."


@dataclass(frozen=True)
class TargetColumn:
    """The target of every row of a table.

    Attributes:
        values: Floats with NaN, or labels with None.
    """

    values: NDArray[Any]
    task: Task
    reason: str
    notices: list[str]


def read_target(table: Table, name: str, task: Task | None, *, as_written: bool) -> TargetColumn:
    column = Column.of(table, name)
    kind = kind_of(column)
    if kind == "date" and task != "classification":
        raise InputError(f"The target {name!r} holds dates, which are not predicted. {_ELSEWHERE}")
    asked = f"The task is {task}, as asked."
    if task == "regression" and column.cells:
        if kind == "text" and not any(map(str.isdigit, "".join(column.cells))):
            raise InputError(
                f"The target {name!r} holds text, such as {column.cells[0][:40]!r}, and regression "
                f"needs numbers. Leave --task out. {_ELSEWHERE}"
            )
        numbers, notices = as_numbers(column)
        return TargetColumn(numbers, task, asked, notices)
    # Once the missing words are declared, any other one among codes is a class.
    declared = set(map(fold, table.options.missing))
    has_labels = declared and task and any(fold(cell) not in declared for cell in column.absent)
    if kind == "number" and not has_labels:
        try:
            numbers, notices = as_numbers(column, "For classes, give --task classification.")
        except InputError:
            if task is None:
                raise
        else:
            inferred, reason = (task, asked) if task else _infer(name, numbers[~np.isnan(numbers)])
            if inferred == "regression":
                return TargetColumn(numbers, inferred, reason, notices)
            labels, more = _as_classes(name, numbers, table.text(name), bool(task), as_written)
            return TargetColumn(labels, inferred, reason, notices + more)
    labels, notices = as_categories(table, name, is_target=True, as_written=as_written)
    if task is None and any(labels) and why_not_categories(name, labels):
        raise InputError(
            f"The target {name!r} looks like free text or names, not classes. {_ELSEWHERE} If "
            "they are classes, give --task classification."
        )
    reason = asked if task else f"The task is classification, since {name!r} holds text."
    return TargetColumn(labels, "classification", reason, notices)


def check_target(name: str, y: NDArray[Any], task: Task) -> None:
    count = len(pd.unique(y))
    if count == 1:
        raise InputError(
            f"The target {name!r} is constant, so there is nothing to learn. {_ELSEWHERE}"
        )
    if task == "classification" and count > MAX_CLASSES:
        raise InputError(
            f"The target {name!r} has {count:,} classes, and the limit is {MAX_CLASSES}. Merge "
            f"the rare ones, or give --task regression if they are numbers. {_ELSEWHERE}"
        )


def _as_classes(
    name: str, numbers: Floats, text: NDArray[Any], asked: bool, as_written: bool
) -> tuple[NDArray[Any], list[str]]:
    """Give equal numbers their first spelling, unless the spellings are meant to differ."""
    present = ~np.isnan(numbers)
    _, first, places = np.unique(numbers, return_index=True, return_inverse=True)
    merged = np.where(present, text[first][places], np.array(None))
    respelt = list(dict.fromkeys(zip(text[present], merged[present], strict=True)))
    respelt = [(given, kept) for given, kept in respelt if given != kept]
    # As codes, 1.10 and 1.1 are different classes, though 1.0 and 1 are not.
    codes = any(_ZEROS.sub("", given) != _ZEROS.sub("", kept) for given, kept in respelt)
    if (as_written and respelt) or (codes and asked):
        notice = f"In {name!r}, kept {respelt[0][0]!r} and {respelt[0][1]!r} apart as classes."
        return np.where(present, text, np.array(None)), [notice]
    return merged, [
        f"In {name!r}, read {given!r} as the class {kept!r}. To keep them apart, give --keep."
        for given, kept in respelt[:1]
    ]


def _infer(name: str, numbers: Floats) -> tuple[Task, str]:
    task, why = _judge(words(name), *np.unique(numbers, return_counts=True))
    reason = f"The task is {task}, since {name!r} {why}."
    if "whole numbers" in why:
        other = "regression" if task == "classification" else "classification"
        reason += f" To change that, give --task {other}."
    return task, reason


def _judge(name: str, values: Floats, counts: NDArray[np.intp]) -> tuple[Task, str]:
    if len(values) <= 2:
        return "classification", "has two values"
    if (values != np.round(values)).any():
        return "regression", "holds numbers with fractions"
    holds = f"holds {len(values):,} different whole numbers"
    recurring = counts.sum() >= 3 * len(values)
    if _QUANTITY_NAME.search(name):
        return "regression", f"{holds} and is named like a quantity"
    if _CLASS_NAME.search(name) and recurring and len(values) <= MAX_CLASSES:
        return "classification", f"{holds} and is named like a class"
    if len(values) > MOST_CODES or not recurring or np.ptp(values) >= 2 * len(values):
        return "regression", f"{holds}, too many or too far apart for codes"
    if len(values) > _FEW_CODES and _has_one_peak(values, counts):
        return "regression", f"{holds} that thin out away from one peak, as a quantity's do"
    return "classification", f"{holds} that look like codes"


def _has_one_peak(values: Floats, counts: NDArray[np.intp]) -> bool:
    """Whether the frequencies rise and then fall, but for chance, and are far from level."""
    everywhere = np.bincount((values - values[0]).astype(int), counts)
    # The square root of a count has a standard deviation near ½, whatever its size.
    heights, peak = np.sqrt(everywhere), int(np.argmax(everywhere))
    sides = heights[peak::-1], heights[peak:]
    rebound = max((side - np.minimum.accumulate(side)).max() for side in sides)
    return bool(rebound < 2 and min(heights[0], heights[-1]) < heights[peak] / 2)
