"""Merge identical rows, and decide which rows are held out together."""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from stablegd.base.arrays import Floats, Indices
from stablegd.base.errors import InputError
from stablegd.estimators.encoder import totals
from stablegd.estimators.target import Target
from stablegd.tables.spelling import Mask
from stablegd.training.neighbours import KFold, LeaveGroupOut, connected_groups, distinct_row_ids

_CHANCE_REPEATS = 3


@dataclass(frozen=True, eq=False)
class Sample:
    """The m distinct rows among the n given, sorted, and the fold of each.

    Attributes:
        distinct_of_row: (n,). Which distinct row each given row is.
        weights: (m,). The sum over each row's copies. A row with none takes no part.
        units: (m,). Rows with one number are not independent, since they share a group.
        folds: (m,). The fold that holds the row out.
    """

    distinct_of_row: Indices
    weights: Floats
    units: Indices
    folds: Indices

    @property
    def used(self) -> Mask:
        """(m,). The rows that have weight."""
        return self.weights > 0

    @property
    def fold_of_row(self) -> Indices:
        """(n,). The fold that holds out each row, as given."""
        return self.folds[self.distinct_of_row]

    @classmethod
    def split(
        cls,
        inputs: Floats,
        target: Target,
        weights: Floats,
        groups: ArrayLike | None,
        neighbours: int | Literal["loo"],
        seed: int,
    ) -> tuple[Self, Indices]:
        """Return the sample, and for each of its rows (m,) the first given row that equals it."""
        distinct = distinct_row_ids(inputs, target.values)
        if _repeat_by_chance(inputs[weights > 0], distinct[weights > 0]):
            distinct = np.arange(len(distinct))
        first = np.unique(distinct, return_index=True)[1]
        masses = totals(distinct, weights)
        used, weighted = masses > 0, weights > 0
        labels = distinct if groups is None else _group_numbers(groups, len(distinct))

        # Copies of a row in two groups tie those groups together.
        units = np.zeros(len(first), np.intp)
        units[distinct[weighted]] = connected_groups(
            _ranks(distinct[weighted]), _ranks(labels[weighted])
        )
        count = int(units.max()) + 1
        if count < 2:
            raise InputError(
                "The rows form one group, counting groups that share an identical row as one. "
                "Give at least 2 separate groups."
            )
        folds = units.copy()
        if neighbours != "loo":
            classes = None if target.classes is None else target.class_numbers[first][used]
            folds[used] = KFold(min(neighbours, count), seed, stratify=classes).assign(units[used])
        # Numbered as training will number them
        folds[used] = LeaveGroupOut(folds[used]).groups
        # No run saw a row without weight, but it must still go to the run that missed its group.
        fold_of_label = np.zeros(labels.max() + 1, np.intp)
        fold_of_label[labels[weighted]] = folds[distinct[weighted]]
        folds[~used] = fold_of_label[labels[first[~used]]]
        return cls(distinct, masses, units, folds), first


def _repeat_by_chance(inputs: Floats, distinct: Indices) -> bool:
    """Say whether equal rows are separate observations of a few possible values, and no copies.

    Then most rows have inputs that also occur with another target. Holding out all rows with one
    target would leave only the others at those inputs, and nothing could be learnt.
    """
    if len(distinct) < _CHANCE_REPEATS * len(first := np.unique(distinct, return_index=True)[1]):
        return False
    cells = distinct_row_ids(inputs, inputs[:, :0])
    return bool(np.mean(np.bincount(cells[first])[cells] > 1) > 0.5)


def _group_numbers(groups: ArrayLike, n_rows: int) -> Indices:
    numbers = LeaveGroupOut(groups).groups
    if len(numbers) != n_rows:
        raise InputError(
            f"groups has {len(numbers)} labels for {n_rows} rows. Give one for each row."
        )
    return numbers


def _ranks(numbers: Indices) -> Indices:
    return np.unique(numbers, return_inverse=True)[1]
