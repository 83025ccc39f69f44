"""The schemes that a user names as `neighbours`. `Folds.of` applies one to some rows."""

from __future__ import annotations

import heapq
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from stablegd.base.arrays import Floats, Indices, as_count, frozen
from stablegd.base.errors import InputError
from stablegd.base.rows import as_rows


@dataclass(frozen=True, eq=False, init=False)
class LeaveOneOut:
    """One neighbour for each of `rows` (all rows by default), which drops exactly that row.

    A repeated row leaves its copy in, which flatters the held-out risk. `train` then gives a
    `DuplicateRowsWarning`; use `KFold` instead.

    Attributes:
        rows: The row numbers, or None for all.
    """

    rows: Indices | None

    def __init__(self, rows: ArrayLike | None = None) -> None:
        object.__setattr__(self, "rows", None if rows is None else distinct_rows(rows, "rows"))


@dataclass(frozen=True, eq=False, init=False)
class KFold:
    """Shuffled folds of nearly equal size. Each neighbour leaves one fold out.

    Copies of a row share a fold, unless rows repeat by chance, as in a table of a few yes/no
    columns. So do rows with the same label in `groups`. With `stratify`, each of its classes is
    spread over the folds as evenly as that allows.

    Without those, the folds depend on the seed and the number of rows alone. To compare two
    versions of any data on the same folds, give the first's `held_out.folds` again.

    Attributes:
        folds: The number of folds.
        seed: Shuffles the rows.
        groups: One label for each row, kept as numbers, or None.
        stratify: Each row's class, kept as numbers, or None.
    """

    folds: int
    seed: int
    groups: Indices | None
    stratify: Indices | None

    def __init__(
        self,
        folds: int = 10,
        seed: int = 0,
        *,
        groups: ArrayLike | None = None,
        stratify: ArrayLike | None = None,
    ) -> None:
        object.__setattr__(self, "folds", as_count(folds, "The number of folds", 2))
        object.__setattr__(self, "seed", as_count(seed, "The seed", 0))
        object.__setattr__(self, "groups", None if groups is None else group_numbers(groups))
        classes = None if stratify is None else group_numbers(stratify, "stratify")
        object.__setattr__(self, "stratify", classes)

    def assign(self, units: Indices) -> Indices:
        """Return each row's fold, where `units` alone says which rows stay together.

        Args:
            units: (n,). A number for each row, from 0 and with no gaps.
        """
        sizes = np.bincount(units)
        if len(sizes) < self.folds:
            kind = "distinct rows" if self.groups is None else "separate groups"
            raise InputError(
                f"{self.folds} folds need at least {self.folds} {kind}, and there are only "
                f"{len(sizes)}. Use fewer folds or more rows."
            )
        # The largest units go first, each to the emptiest fold; equal ones come in shuffled order.
        shuffled = np.random.default_rng(self.seed).permutation(len(sizes))
        if self.stratify is not None:
            class_of = np.empty(len(sizes), np.intp)
            class_of[units] = one_per_row(self.stratify, len(units), "stratify")
            shuffled = shuffled[np.argsort(class_of[shuffled], kind="stable")]
        fold_of, loads = np.empty(len(sizes), np.intp), [(0, fold) for fold in range(self.folds)]
        for unit in shuffled[np.argsort(-sizes[shuffled], kind="stable")]:
            load, fold_of[unit] = loads[0]
            heapq.heapreplace(loads, (load + int(sizes[unit]), int(fold_of[unit])))
        return fold_of[units]


@dataclass(frozen=True, eq=False, init=False)
class LeaveGroupOut:
    """One neighbour for each distinct label in `groups`, which drops all rows with that label.

    Attributes:
        groups: One label for each row, kept as numbers.
    """

    groups: Indices

    def __init__(self, groups: ArrayLike) -> None:
        object.__setattr__(self, "groups", group_numbers(groups))


@dataclass(frozen=True, eq=False, init=False)
class ReplaceOne:
    """The papers' neighbours: neighbour j has the fresh example (X[j], y[j]) in place of rows[j].

    By default the examples replace rows 0, 1, 2 and so on.

    Attributes:
        X: The fresh inputs, in the form of the training inputs.
        y: Their targets.
        rows: The row that each replaces.
    """

    X: Floats
    y: Floats
    rows: Indices

    def __init__(self, X: object, y: ArrayLike, rows: ArrayLike | None = None) -> None:
        inputs = as_rows(X, "ReplaceOne's X")
        numbers = _row_numbers(np.arange(len(inputs)) if rows is None else rows)
        if len(numbers) != len(inputs):
            raise InputError(
                f"ReplaceOne has {len(inputs)} example(s) for {len(numbers)} row(s). "
                "Give one example for each row to replace."
            )
        object.__setattr__(self, "X", frozen(inputs))
        object.__setattr__(self, "y", frozen(as_rows(y, "ReplaceOne's y")))
        object.__setattr__(self, "rows", numbers)


Scheme = LeaveOneOut | KFold | LeaveGroupOut | ReplaceOne


def distinct_rows(rows: ArrayLike, name: str) -> Indices:
    """Return the numbers of rows to leave out, each listed once."""
    numbers = _row_numbers(rows, name)
    if len(np.unique(numbers)) < len(numbers):
        raise InputError(f"{name} names a row twice. List each row to leave out once.")
    return numbers


def _row_numbers(rows: ArrayLike, name: str = "rows") -> Indices:
    try:
        numbers = np.asarray(rows)
    except ValueError:  # ragged
        numbers = np.empty(0)
    if numbers.ndim != 1 or numbers.size == 0 or numbers.dtype.kind not in "iu":
        raise InputError(
            f"{name} must list at least one row by its whole number, such as [0, 5, 9]. "
            "For a mask, pass numpy.flatnonzero(mask)."
        )
    return frozen(numbers.astype(np.intp))


def within(rows: Indices, n: int) -> Indices:
    """Return row numbers, if each is one of n."""
    outside = rows[(rows < 0) | (rows >= n)]
    if len(outside):
        raise InputError(f"There is no row {outside[0]} among {n} rows. Use rows 0 to {n - 1}.")
    return rows


def group_numbers(groups: ArrayLike, name: str = "groups") -> Indices:
    """Number labels of any type from 0, in order of first appearance."""
    labels = np.asarray(groups, dtype=object)
    if labels.ndim != 1:
        raise InputError(f"{name} has shape {labels.shape}. Pass one label for each row.")
    numbers: dict[Hashable, int] = {}
    for row, label in enumerate(labels):
        missing = not isinstance(label, str) and str(label) in ("None", "nan", "NaT", "<NA>")
        if missing or not isinstance(label, Hashable):
            raise InputError(f"{name} has no label in row {row}. Give every row one.")
        numbers.setdefault(label, len(numbers))
    return frozen(np.array([numbers[label] for label in labels], np.intp))


def one_per_row(groups: Indices, n: int, name: str = "groups") -> Indices:
    """Return the labels, if there are n."""
    if len(groups) != n:
        raise InputError(f"{name} has {len(groups)} labels for {n} rows. Give one for each row.")
    return groups
