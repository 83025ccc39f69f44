"""A prepared table in the papers' setting: inputs of unit size, and a number or two classes."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from stablegd.base.arrays import Floats
from stablegd.base.errors import InputError
from stablegd.tables.encoder import Encoder
from stablegd.tables.numbers import is_number, read_numbers
from stablegd.tables.scaling import NumericScale
from stablegd.tables.task import Prepared


@dataclass(frozen=True)
class Target:
    """The target as trained on: (value − centre)/scale, or −1 and 1 for the two `classes`."""

    name: str
    values: Floats
    centre: float = 0.0
    scale: float = 1.0
    classes: tuple[str, ...] = ()

    @property
    def task(self) -> Literal["regression", "classification"]:
        return "classification" if self.classes else "regression"


@dataclass(frozen=True)
class Dataset:
    """What an analysis trains on.

    Attributes:
        inputs: (n, d + 1), with a mean squared norm of 1 but for the last, which is constant.
        columns: (n, d), for the linear model. A number has variance 1, and an indicator is centred.
        features: The names of the table's columns that were used.
        notices: What was skipped, filled in or set aside.
    """

    source: str
    inputs: Floats
    columns: Floats
    target: Target
    features: list[str]
    notices: list[str]


def encode(prepared: Prepared) -> Dataset:
    target = _target(prepared)
    frame, notices = prepared.frame.copy(), list(prepared.notices)
    # Left to the encoder, missing numbers would get indicators too. Here a number is one input.
    for name, column in prepared.frame.items():
        if column.dtype != object and (missing := column.isna().sum()):
            frame[name] = column.fillna(column.median())
            notices.append(f"Filled {missing:,} missing cell(s) of {name!r} with its median.")
    encoder = Encoder.fit(frame, np.ones(len(frame)))
    inputs = encoder.transform(frame).inputs
    columns = inputs[:, :-1] * np.sqrt(sum(code.variance for code in encoder.codes.values()))
    notices += encoder.notices
    return Dataset(prepared.source, inputs, columns, target, list(encoder.kinds), notices)


def has_many_codes(prepared: Prepared) -> bool:
    """Whether the target is more than two classes, all of them named by numbers."""
    if prepared.task == "regression":
        return False
    classes = set(prepared.y)
    return len(classes) > 2 and all(map(is_number, classes))


def _target(prepared: Prepared) -> Target:
    name, y = prepared.target_name, prepared.y
    if prepared.task == "regression":
        scale = NumericScale.standard(y, np.ones(len(y)))
        return Target(name, scale.apply(y), scale.centre, scale.spread)
    classes = sorted(pd.unique(y))
    numbers = read_numbers(classes, prepared.precedent.decimal or ".")[0]
    numeric = not np.isnan(numbers).any()
    if len(classes) > 2:
        remedy = "Give --task regression, name" if numeric else "Name"
        raise InputError(
            f"The target {name!r} has {len(classes):,} classes, and the papers cover a number or "
            f"two classes. {remedy} another column with --target, or use stablegd fit."
        )
    if numeric and numbers[0] > numbers[1]:
        classes.reverse()
    return Target(name, np.where(y == classes[1], 1.0, -1.0), classes=tuple(classes))
