"""`Folds`: the rows that each neighbour is scored on, and those that it may learn from."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from stablegd.base.arrays import Indices, Mask
from stablegd.base.errors import InputError, Notice
from stablegd.heldout.copies import ranks
from stablegd.heldout.schemes import KFold, group_numbers


@dataclass(frozen=True, eq=False, repr=False)
class Folds:
    """The splits of n rows behind a held-out result.

    Give it as `neighbours` to use the same splits and groups again, or to scikit-learn as `cv`.

    Attributes:
        tests: For each fold, the rows that it leaves out and is scored on.
        units: (n,). Rows with one number are not independent: they are copies, or share a group.
        name: The folds in words, such as "10 folds of whole groups".
        unused: For each of a splitter's folds, the other rows that it does not train on, such as a
            time series' future. Empty for any other folds.
        grouped: Whether `units` are groups.
        shuffled: Whether the folds are alike, as random draws are. Windows of time are not.
        blind: Whether they are known to be drawn without reading the rows.
        notices: Warnings, such as of a fold that trains on a copy of a row that it is scored on.
        known: False if only their sizes are right, as for a Dataset's in a run file of format 1.
    """

    tests: tuple[Indices, ...]
    units: Indices
    name: str
    unused: tuple[Indices, ...] = ()
    grouped: bool = False
    shuffled: bool = True
    blind: bool = False
    notices: tuple[Notice, ...] = ()
    known: bool = True

    def __len__(self) -> int:
        return len(self.tests)

    def __repr__(self) -> str:
        return f"Folds({len(self):,} splits of {self.n:,} rows)"

    @property
    def n(self) -> int:
        """The number of rows that were split."""
        return len(self.units)

    @cached_property
    def of_row(self) -> Indices:
        """(n,). The fold that is scored on each row, or −1 if none is."""
        numbers = np.full(self.n, -1)
        for fold, test in enumerate(self.tests):
            numbers[test] = fold
        return numbers

    @property
    def tested(self) -> Mask:
        """(n,). The rows that some fold is scored on."""
        return self.of_row >= 0

    def absent(self, fold: int) -> Indices:
        """Return all the rows that a fold does not train on."""
        return np.union1d(self.tests[fold], self.unused[fold]) if self.unused else self.tests[fold]

    def trained(self, fold: int | None) -> Mask:
        """Return the rows (n,) that a fold's model learns from, or with None all rows."""
        rows = np.ones(self.n, bool)
        if fold is not None:
            rows[self.absent(fold)] = False
        return rows

    def smaller(self, share: float) -> Folds:
        """Return two folds of the same rows, which each train on only some, for a learning curve.

        Args:
            share: Of all rows or groups, at most ½.
        """
        if not 0 < share <= 0.5 or any(map(len, self.unused)) or not self.tested.all():
            raise InputError("Give a share of at most 0.5, and folds that hold out every row.")
        place = np.random.default_rng(0).permutation(count := self.units.max() + 1)[self.units]
        tests, beyond = members(place % 2), place // 2 >= max(1, round(share * count))
        unused = tuple(np.flatnonzero(beyond & (place % 2 != fold)) for fold in range(2))
        return replace(self, tests=tests, unused=unused, name=f"2 folds that train on {share:.0%}")

    def split(self, X: Any = None, y: Any = None, groups: Any = None) -> Iterator[Any]:
        """Yield each fold's (train, test) row numbers, as a scikit-learn splitter does."""
        require_known(self)
        return ((np.flatnonzero(self.trained(k)), test) for k, test in enumerate(self.tests))

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        """Return the number of folds, as a scikit-learn splitter does."""
        return len(self)


def require_known(folds: Folds) -> None:
    """Refuse to use folds again whose rows are lost."""
    if not folds.known:
        raise InputError("This run's file does not list its folds. Train again to get them.")


def members(numbers: Indices, count: int = 0) -> tuple[Indices, ...]:
    """Return the rows that have each of at least `count` numbers from 0. −1 is in no list."""
    ends = np.cumsum(np.bincount(numbers + 1, minlength=count + 1))
    return tuple(np.split(np.argsort(numbers, kind="stable"), ends[:-1])[1:])


def take(folds: Folds, rows: Indices) -> Folds:
    """Return the same folds on a selection of the rows, in which a row may occur twice."""
    unused = tuple(np.flatnonzero(np.isin(rows, absent)) for absent in folds.unused)
    tests = members(folds.of_row[rows], len(folds))
    return replace(folds, tests=tests, units=ranks(folds.units[rows]), unused=unused)


def subset(folds: Folds, rows: Mask) -> Folds:
    """Keep some rows, and the folds that still have rows to be scored on and to train on."""
    part = take(folds, np.flatnonzero(rows))
    kept = [k for k, test in enumerate(part.tests) if len(test) and len(part.absent(k)) < part.n]
    if not part.unused:
        kept.sort(key=lambda fold: part.tests[fold][0])
    return _only(part, kept)


def inner(folds: Folds, fold: int, classes: Indices | None, most: int, seed: int) -> Folds:
    """Return up to `most` folds within one fold's training rows, which must be two or more."""
    rows = folds.trained(fold)
    part = subset(folds, rows)
    if any(map(len, part.unused)):
        # The last splits of a time series train on the most rows.
        return _only(part, [*range(len(part))][-most:])
    return partition(part, None if classes is None else classes[rows], most, seed)


def partition(folds: Folds, classes: Indices | None, most: int, seed: int) -> Folds:
    """Hold every row out, in 2 to `most` folds: the present ones merged, if they will do."""
    if len(folds) >= 2 and folds.tested.all():
        numbers = folds.of_row % most
    else:
        units = folds.units if folds.units.max() > 0 else np.arange(folds.n)
        numbers = KFold(min(most, int(units.max()) + 1), seed, stratify=classes).assign(units)
    return replace(folds, tests=members(group_numbers(numbers)), unused=())


def _only(folds: Folds, kept: list[int]) -> Folds:
    unused = tuple(folds.unused[fold] for fold in kept) if folds.unused else ()
    return replace(folds, tests=tuple(folds.tests[fold] for fold in kept), unused=unused)


def in_order(parts: Iterable[Any], folds: Folds) -> Any:
    """Join each fold's (..., rows, k), in the rows' order."""
    return np.concatenate([*parts], axis=-2)[..., np.argsort(np.concatenate(folds.tests)), :]
