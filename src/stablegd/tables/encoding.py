"""Turn a table into the numbers that a network trains on, and say what was done to it."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from stablegd.base.arrays import Floats
from stablegd.base.errors import InputError
from stablegd.base.memory import require_memory
from stablegd.tables.table import Table

MIN_ROWS = 10
MAX_CATEGORIES = 100
# Stands in for the neurons' biases.
CONSTANT_INPUT = 0.5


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
    """A table in the papers' setting.

    Attributes:
        columns: (n, d), centred; a number has variance 1, and a category has an indicator.
        features: The names of the table's columns that were used.
        notices: What was skipped, filled in or set aside.
    """

    source: str
    columns: Floats
    target: Target
    features: list[str]
    notices: list[str]

    @property
    def inputs(self) -> Floats:
        """The columns scaled to a mean squared norm of 1, with a constant appended."""
        scaled = self.columns / np.sqrt(self.columns.var(axis=0).sum())
        return np.hstack([scaled, np.full((len(scaled), 1), CONSTANT_INPUT)])


def encode(table: Table, target_name: str | None = None) -> Dataset:
    """Encode a table. The target defaults to the last column."""
    name = table.names[-1] if target_name is None else table.find(target_name)
    notices: list[str] = []
    if (unlabelled := table.missing(name)).any():
        notices.append(
            f"Skipped {unlabelled.sum():,} row(s) with no value for {name!r} (an empty cell or "
            f"NaN), the first on line {table.lines[np.argmax(unlabelled)]}."
        )
        table = table.keep_rows(np.flatnonzero(~unlabelled))
    if len(table.lines) < MIN_ROWS:
        raise InputError(
            f"{table.source} has too few rows: {len(table.lines)} with a value for {name!r}. "
            f"Give at least {MIN_ROWS}."
        )
    target = _encode_target(table, name)

    blocks: dict[str, Floats] = {}
    for feature in table.names:
        if feature != name:
            block, notice = _encode_column(table, feature)
            notices += [notice] if notice else []
            if block is not None:
                blocks[feature] = block
    if not blocks:
        raise InputError(
            f"{table.source} has no usable input column. {' '.join(notices[:5])} "
            "Add a column of numbers or categories that varies."
        )
    return Dataset(table.source, np.hstack(list(blocks.values())), target, list(blocks), notices)


def _encode_target(table: Table, name: str) -> Target:
    numbers, text = table.numbers(name), table.cells[name].to_numpy(dtype=object)
    distinct, first, codes = np.unique(
        text if numbers is None else numbers, return_index=True, return_inverse=True
    )
    if len(distinct) == 1:
        raise InputError(
            f"The target {name!r} is constant, so there is nothing to learn. "
            "Name another column with --target."
        )
    if len(distinct) == 2:
        return Target(name, 2.0 * codes - 1, classes=tuple(text[first]))
    if numbers is None:
        raise InputError(
            f"The target {name!r} has {len(distinct):,} classes, and the papers cover a number or "
            "two classes. Name another column with --target, or merge the classes into two."
        )
    return Target(name, *_standardised(numbers))


def _encode_column(table: Table, name: str) -> tuple[Floats | None, str]:
    """Return a column's encoding, or None if it is set aside, and a notice if one is due."""
    numbers, missing = table.numbers(name), table.missing(name)
    if missing.all():
        return None, f"Set {name!r} aside: it is empty."
    if numbers is None:
        return _encode_categories(table, name)
    if np.nanmin(numbers) == np.nanmax(numbers):
        return None, f"Set {name!r} aside: it is constant."
    filled = np.where(missing, np.nanmedian(numbers), numbers)
    notice = f"Filled {missing.sum():,} missing cell(s) of {name!r} with its median."
    return _standardised(filled)[0][:, None], notice if missing.any() else ""


def _encode_categories(table: Table, name: str) -> tuple[Floats | None, str]:
    text = np.where(table.missing(name), "", table.cells[name].to_numpy(dtype=object))
    categories, codes = np.unique(text, return_inverse=True)
    if len(categories) == 1:
        return None, f"Set {name!r} aside: it is constant."
    if len(categories) > min(MAX_CATEGORIES, len(text) / 2):
        return None, f"Set {name!r} aside: {len(categories):,} different texts are too many."
    require_memory(
        4 * 8 * len(text) * len(categories), f"Encoding {name!r}", "Drop it or use fewer rows."
    )
    # Indicators are centred and not scaled, or a rare category would make its rows very long.
    indicators = np.eye(len(categories))[codes]
    blank = ", one of them for missing cells" if "" in categories else ""
    notice = f"Read {name!r} as {len(categories)} categories{blank}."
    return indicators - indicators.mean(axis=0), notice


def _standardised(values: Floats) -> tuple[Floats, float, float]:
    # Dividing by the largest value first keeps the squares within range.
    largest = float(np.abs(values).max())
    shrunk = values / largest
    centre, spread = float(shrunk.mean()), float(shrunk.std())
    return (shrunk - centre) / spread, centre * largest, spread * largest
