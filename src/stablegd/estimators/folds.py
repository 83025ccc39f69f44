"""Merge identical rows, and decide which rows are held out together."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from stablegd.base.arrays import Floats, Indices
from stablegd.base.errors import InputError
from stablegd.base.weighted import totals
from stablegd.estimators.target import Target
from stablegd.tables.spelling import Mask
from stablegd.training.neighbours import (
    KFold,
    LeaveGroupOut,
    Neighbours,
    Splits,
    checked_splits,
    distinct_row_ids,
)

# A scikit-learn splitter is typed as any object, since it may or may not take groups.
NeighboursSetting = int | Literal["loo"] | Any

_CHANCE_REPEATS = 3
# What is shared between G groups flatters the error by about 1/G.
FEW_GROUPS = 20


@dataclass(frozen=True, eq=False)
class Sample:
    """The m distinct rows among the n given, and the fold of each.

    Attributes:
        distinct_of_row: (n,). Which distinct row each given row is.
        weights: (m,). The sum over each row's copies. A row with none takes no part.
        units: (m,). Rows with one number are not independent, since they share a group.
        folds: (m,). The fold that holds the row out, or −1 if none does.
        grouped: Whether the user gave groups.
        unused: For each of a splitter's folds, the other rows that it does not train on, such as a
            time series' future. Empty if the folds are our own.
    """

    distinct_of_row: Indices
    weights: Floats
    units: Indices
    folds: Indices
    grouped: bool = False
    unused: tuple[Indices, ...] = ()

    @property
    def used(self) -> Mask:
        """(m,). The rows that have weight."""
        return self.weights > 0

    @property
    def scored(self) -> Mask:
        """(m,). The rows that have weight, and a held-out prediction."""
        return self.used & (self.folds >= 0)

    @property
    def n_folds(self) -> int:
        return int(self.folds.max()) + 1

    @property
    def n_units(self) -> int:
        """The number of independent observations behind the held-out error."""
        return len(np.unique(self.units[self.scored]))

    @property
    def fold_of_row(self) -> Indices:
        """(n,). The fold that holds out each row, as given."""
        return self.folds[self.distinct_of_row]

    @property
    def neighbours(self) -> Neighbours:
        """The folds, as `train` takes them."""
        if not self.unused:
            return LeaveGroupOut(self.folds)
        tests = tuple(np.flatnonzero(self.folds == fold) for fold in range(self.n_folds))
        return Splits(len(self.folds), tests, self.unused)

    def trained(self, fold: int | None) -> Mask:
        """(m,). The rows that a fold's model learns from, or with None the model of all rows."""
        if fold is None:
            return self.used
        rows = self.used & (self.folds != fold)
        if self.unused:
            rows[self.unused[fold]] = False
        return np.asarray(rows)

    def subset(self, rows: Mask) -> Self:
        """Keep some rows, and the folds that still have rows to hold out and to train on."""
        folds, place = np.full(np.count_nonzero(rows), -1), np.cumsum(rows) - 1
        kept = [f for f in np.unique(self.folds[rows]) if f >= 0 and self.trained(f)[rows].any()]
        for number, fold in enumerate(kept):
            folds[self.folds[rows] == fold] = number
        if kept and not self.unused:
            folds = LeaveGroupOut(folds).groups
        absent = [self.unused[fold] for fold in kept] if self.unused else []
        return replace(
            self,
            distinct_of_row=np.arange(len(folds)),
            weights=self.weights[rows],
            units=_ranks(self.units[rows]),
            folds=folds,
            unused=tuple(place[numbers[rows[numbers]]] for numbers in absent),
        )

    def inner(self, fold: int, target: Target, most: int, seed: int) -> Self:
        """Return a fold's training rows, two or more, with up to `most` folds of their own."""
        rows = self.trained(fold)
        inner = self.subset(rows)
        if any(map(len, inner.unused)):
            # The last splits of a time series train on the most rows.
            early = max(0, inner.n_folds - most)
            return replace(
                inner, folds=np.maximum(inner.folds - early, -1), unused=inner.unused[early:]
            )
        return inner.in_folds(target[rows], most, seed)

    def in_folds(self, target: Target, most: int, seed: int) -> Self:
        """Hold every row out, in 2 to `most` folds: the present ones merged, if they will do."""
        if self.n_folds >= 2 and self.folds.min() >= 0:
            folds = self.folds % most
        else:
            units = self.units if self.units.max() > 0 else np.arange(len(self.units))
            folds = _k_fold(units, target, most, seed)
        return replace(self, folds=LeaveGroupOut(folds).groups, unused=())

    @classmethod
    def split(
        cls,
        inputs: Floats,
        target: Target,
        weights: Floats,
        groups: ArrayLike | None,
        neighbours: NeighboursSetting,
        seed: int,
    ) -> tuple[Self, Indices]:
        """Return the sample, and for each of its rows (m,) the first given row that equals it.

        With folds of our own the rows are sorted, so that their order cannot matter.
        """
        n, weighted = len(inputs), weights > 0
        given = None if groups is None else _group_numbers(groups, n)
        if not isinstance(neighbours, int | str):
            splits, rows = _splits(neighbours, inputs, target, groups), np.arange(n)
            folds = np.full(n, -1)
            for fold, test in enumerate(splits.tests):
                folds[test] = fold
            units = rows if given is None else given
            sample = cls(rows, weights, units, folds, given is not None, splits.unused)
            if sample.subset(weighted).n_folds < sample.n_folds:
                raise InputError(
                    "A split of neighbours trains or tests only on rows of weight 0. Drop those "
                    "rows before splitting."
                )
            return sample, rows

        distinct = distinct_row_ids(inputs, target.values)
        if given is not None:
            labels = _by_contents(given, distinct, weighted)
            distinct = distinct_row_ids(1.0 * distinct[:, None], 1.0 * labels[:, None])
        elif _repeat_by_chance(inputs[weighted], distinct[weighted]):
            labels = distinct = np.arange(n)
        else:
            labels = distinct
        first = np.unique(distinct, return_index=True)[1]
        masses = totals(distinct, weights)
        used, units = masses > 0, np.zeros(len(first), np.intp)
        units[used] = _ranks(labels[first][used])
        if units.max() < 1:
            kind = "are all equal" if given is None else "form one group"
            raise InputError(f"The rows {kind}. Give at least 2 separate groups of rows.")
        folds = units.copy()
        if isinstance(neighbours, int):
            folds[used] = _k_fold(units[used], target[first][used], neighbours, seed)
        # Numbered as training will number them
        folds[used] = LeaveGroupOut(folds[used]).groups
        # No run saw a row without weight, but it must still go to the run that missed its group.
        fold_of_label = np.zeros(labels.max() + 1, np.intp)
        fold_of_label[labels[weighted]] = folds[distinct[weighted]]
        folds[~used] = fold_of_label[labels[first[~used]]]
        return cls(distinct, masses, units, folds, given is not None), first


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """What every member of the blend learns from. Every row has weight.

    Attributes:
        inputs: (m, d). The last is the constant.
        columns: (d − 1,). The number of the table's column that each other input came from.
        numeric: (d − 1,). Whether the input is a scaled number, and not an indicator.
    """

    inputs: Floats
    columns: Indices
    numeric: Mask
    target: Target
    sample: Sample

    def risk(self, outputs: Floats) -> float:
        """The weighted mean loss of outputs (m, k), over the rows where they are not NaN."""
        rows = ~np.isnan(outputs[:, 0])
        losses = self.target.loss.value(outputs[rows], self.target.values[rows])
        return float(np.average(losses, weights=self.sample.weights[rows]))


def _splits(given: Any, inputs: Floats, target: Target, groups: ArrayLike | None) -> Splits:
    pairs: Iterable[tuple[ArrayLike, ArrayLike]] = given
    try:
        if hasattr(given, "split"):
            y = target.values[:, 0] if target.classes is None else target.class_numbers
            pairs = given.split(inputs, y) if groups is None else given.split(inputs, y, groups)
        return checked_splits(pairs, len(inputs))
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(
            f"neighbours cannot split these rows ({str(error).rstrip('.')}). Give a splitter that "
            "suits them, and any groups to fit(X, y, groups=...)."
        ) from error


def _k_fold(units: Indices, target: Target, most: int, seed: int) -> Indices:
    classes = None if target.classes is None else target.class_numbers
    return KFold(min(most, int(units.max()) + 1), seed, stratify=classes).assign(units)


def _by_contents(groups: Indices, distinct: Indices, weighted: Mask) -> Indices:
    """Number the groups by the rows that they hold, so that neither names nor order matter."""
    contents: list[list[int]] = [[] for _ in range(groups.max() + 1)]
    for row, group in np.unique(np.column_stack([distinct, groups])[weighted], axis=0).tolist():
        contents[group].append(row)
    return np.argsort(sorted(range(len(contents)), key=contents.__getitem__))[groups]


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
