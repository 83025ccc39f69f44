"""Neighbours: the training set with some rows left out or replaced."""

from __future__ import annotations

import heapq
import warnings
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from stablegd.base.arrays import Floats, Indices, as_count, frozen
from stablegd.base.errors import DuplicateRowsWarning, InputError
from stablegd.base.rows import as_rows, columns_of
from stablegd.models.losses import Loss
from stablegd.training.labels import class_numbers, in_target_units


class Neighbours(ABC):
    """A scheme that says which rows each neighbouring run goes without."""

    @abstractmethod
    def left_out(self, inputs: Floats, targets: Floats) -> list[Indices]:
        """Return the rows that each neighbour leaves out, for inputs (n, d) and targets (n, k)."""


@dataclass(frozen=True, eq=False, init=False)
class LeaveOneOut(Neighbours):
    """One neighbour for each of `rows` (all rows by default), which drops exactly that row.

    A repeated row leaves its copy in, which flatters the held-out risk. `train` then gives a
    `DuplicateRowsWarning`; use `KFold` instead.

    Attributes:
        rows: The row numbers, or None for all.
    """

    rows: Indices | None

    def __init__(self, rows: ArrayLike | None = None) -> None:
        object.__setattr__(self, "rows", None if rows is None else distinct_rows(rows, "rows"))

    def left_out(self, inputs: Floats, targets: Floats) -> list[Indices]:
        if len(inputs) < 2:
            raise InputError("Leave-one-out needs at least 2 rows, and there is 1. Add rows.")
        return _one_each(np.arange(len(inputs)) if self.rows is None else self.rows, len(inputs))


@dataclass(frozen=True, eq=False, init=False)
class KFold(Neighbours):
    """Shuffled folds of nearly equal size. Each neighbour leaves one fold out.

    Identical rows share a fold, and so do rows with the same label in `groups`. With `stratify`,
    each of its classes is spread over the folds as evenly as that allows.

    The folds depend on the rows' values as well as on the seed, since the distinct rows are sorted
    before they are shuffled. Rescaling or editing the data can therefore change every fold. To
    compare two versions of the data on the same folds, give `train` a scikit-learn splitter.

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
        object.__setattr__(self, "groups", None if groups is None else _group_numbers(groups))
        classes = None if stratify is None else _group_numbers(stratify, "stratify")
        object.__setattr__(self, "stratify", classes)

    def left_out(self, inputs: Floats, targets: Floats) -> list[Indices]:
        units = distinct_row_ids(inputs, targets)
        if self.groups is not None:
            units = connected_groups(units, _one_per_row(self.groups, len(inputs)))
        return _members(self.assign(units))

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
            class_of[units] = _one_per_row(self.stratify, len(units), "stratify")
            shuffled = shuffled[np.argsort(class_of[shuffled], kind="stable")]
        fold_of, loads = np.empty(len(sizes), np.intp), [(0, fold) for fold in range(self.folds)]
        for unit in shuffled[np.argsort(-sizes[shuffled], kind="stable")]:
            load, fold_of[unit] = loads[0]
            heapq.heapreplace(loads, (load + int(sizes[unit]), int(fold_of[unit])))
        return fold_of[units]


@dataclass(frozen=True, eq=False, init=False)
class LeaveGroupOut(Neighbours):
    """One neighbour for each distinct label in `groups`, which drops all rows with that label.

    Attributes:
        groups: One label for each row, kept as numbers.
    """

    groups: Indices

    def __init__(self, groups: ArrayLike) -> None:
        object.__setattr__(self, "groups", _group_numbers(groups))

    def left_out(self, inputs: Floats, targets: Floats) -> list[Indices]:
        members = _members(_one_per_row(self.groups, len(inputs)))
        if len(members) < 2:
            raise InputError("All rows are in one group. Give at least 2 groups.")
        return members


@dataclass(frozen=True, eq=False, init=False)
class ReplaceOne(Neighbours):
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

    def left_out(self, inputs: Floats, targets: Floats) -> list[Indices]:
        return _one_each(self.rows, len(inputs))


@dataclass(frozen=True, eq=False)
class Splits(Neighbours):
    """What a scikit-learn splitter chose. Passing it to `train` again gives the same neighbours.

    Attributes:
        n: The number of rows that were split.
        tests: The rows that each neighbour leaves out and is scored on.
        unused: The rows that each neighbour leaves out as well, such as a time series' future.
        blind: Whether the splitter is known to ignore the rows' values.
    """

    n: int
    tests: tuple[Indices, ...]
    unused: tuple[Indices, ...]
    blind: bool = False

    def __repr__(self) -> str:
        return f"Splits({len(self.tests):,} splits of {self.n:,} rows)"

    def left_out(self, inputs: Floats, targets: Floats) -> list[Indices]:
        if len(inputs) != self.n:
            raise InputError(
                f"These splits are of {self.n} rows, and there are {len(inputs)}. Split again."
            )
        return list(self.tests)


@runtime_checkable
class Splitter(Protocol):
    """A scikit-learn cross-validator."""

    def split(self, X: Any, y: Any) -> Iterable[tuple[ArrayLike, ArrayLike]]:
        """Yield the row numbers of each training set and test set."""


NeighboursLike = Neighbours | Splitter | Iterable[tuple[ArrayLike, ArrayLike]]


def as_neighbours(
    given: NeighboursLike | None, inputs: Floats, targets: Floats, loss: Loss, n_outputs: int
) -> Neighbours | None:
    """Return a scheme as it is, and turn a splitter or (train, test) pairs into `Splits`."""
    if given is None or isinstance(given, Neighbours):
        return given
    if isinstance(given, str | bytes | type) or not isinstance(given, Splitter | Iterable):
        raise InputError(
            f"neighbours is {given!r}. Pass LeaveOneOut(), KFold(10), LeaveGroupOut(groups), "
            "ReplaceOne(X, y), a scikit-learn splitter, a list of (train, test) pairs, or None."
        )
    try:
        if not isinstance(given, Splitter):
            return checked_splits(given, len(inputs))
        labels: Any = class_numbers(targets, n_outputs, in_target_units(loss, targets, n_outputs))
        if labels is None:
            labels = targets[:, 0] if targets.shape[1] == 1 else targets
        # Told by name, so that scikit-learn is not imported for those who do not use it.
        blind = type(given).__name__ == "KFold" and type(given).__module__.startswith("sklearn.")
        return replace(checked_splits(given.split(inputs, labels), len(inputs)), blind=blind)
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(
            f"neighbours cannot split these rows ({str(error).rstrip('.')}). To give a splitter "
            "groups or labels of your own, pass its (train, test) pairs: "
            "neighbours=splitter.split(X, y, groups)."
        ) from error


def checked_splits(pairs: Iterable[tuple[ArrayLike, ArrayLike]], n: int) -> Splits:
    """Return (train, test) pairs as `Splits`, if they test each of n rows at most once."""
    tests, unused, tested = list[Indices](), list[Indices](), np.zeros(n, bool)
    for number, (train_rows, test_rows) in enumerate(pairs):
        train = _within(distinct_rows(train_rows, f"Split {number}'s training set"), n)
        test = _within(distinct_rows(test_rows, f"Split {number}'s test set"), n)
        uses = np.bincount(np.concatenate([train, test]), minlength=n)
        if uses.max() > 1:
            raise InputError(
                f"Split {number} both trains and tests on row {uses.argmax()}. Keep them apart."
            )
        if tested[test].any():
            raise InputError(
                f"The test sets overlap in row {test[tested[test]][0]}, and a row has only one "
                "held-out prediction. Use a splitter that tests each row at most once, such as "
                "StratifiedKFold, and not a repeated one or ShuffleSplit."
            )
        tested[test] = True
        tests.append(frozen(np.sort(test)))
        unused.append(frozen(np.flatnonzero(uses == 0)))
    if not tests:
        raise InputError(
            "neighbours holds no split. A generator can be read only once, so pass a list of "
            "(train, test) pairs."
        )
    return Splits(n, tuple(tests), tuple(unused))


def absent_rows(neighbours: Neighbours | None, left_out: Sequence[Indices]) -> Sequence[Indices]:
    """Return all the rows that each neighbour does not train on, from those it is scored on."""
    if not isinstance(neighbours, Splits):
        return left_out
    return [np.union1d(*rows) for rows in zip(left_out, neighbours.unused, strict=True)]


def warn_of_duplicates(
    neighbours: Neighbours | None, inputs: Floats, targets: Floats, stacklevel: int
) -> None:
    """Warn if a neighbour trains on a copy of a row it is scored on.

    `KFold` keeps copies together, and a user's groups say themselves which rows are independent.
    """
    if not isinstance(neighbours, LeaveOneOut | Splits):
        return
    ids, left_out = distinct_row_ids(inputs, targets), neighbours.left_out(inputs, targets)
    copies, leaked = np.bincount(ids), 0
    if copies.max() == 1:
        return
    for scored, absent in zip(left_out, absent_rows(neighbours, left_out), strict=True):
        trained = copies - np.bincount(ids[absent], minlength=len(copies))
        leaked += int(np.count_nonzero(trained[ids[scored]]))
    if leaked:
        warnings.warn(
            f"{len(ids) - len(copies):,} row(s) repeat an earlier one, so {leaked:,} left-out "
            "row(s) leave a copy in, which flatters the held-out risk. To judge the error, train "
            "with neighbours=stablegd.KFold(10), which keeps copies together.",
            DuplicateRowsWarning,
            stacklevel=stacklevel + 1,
        )


def distinct_row_ids(inputs: Floats, targets: Floats) -> Indices:
    """Number the distinct rows, so that rows with equal inputs and targets share a number."""

    def numbered(matrix: Floats) -> Indices:
        return np.unique(matrix, axis=0, return_inverse=True)[1].ravel()

    # Large ids could merge as floats, so their ranks stand in for them.
    parts = [*columns_of(inputs), targets]
    return numbered(np.column_stack([p if p.dtype.kind == "f" else numbered(p) for p in parts]))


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


def _one_each(rows: Indices, n: int) -> list[Indices]:
    return list(_within(rows, n)[:, None])


def _within(rows: Indices, n: int) -> Indices:
    outside = rows[(rows < 0) | (rows >= n)]
    if len(outside):
        raise InputError(f"There is no row {outside[0]} among {n} rows. Use rows 0 to {n - 1}.")
    return rows


def _group_numbers(groups: ArrayLike, name: str = "groups") -> Indices:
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


def _one_per_row(groups: Indices, n: int, name: str = "groups") -> Indices:
    if len(groups) != n:
        raise InputError(f"{name} has {len(groups)} labels for {n} rows. Give one for each row.")
    return groups


def connected_groups(first: Indices, second: Indices) -> Indices:
    """Number the sets of rows that are joined by sharing either of two labels."""
    n = len(first)
    links = sparse.coo_array((np.ones(n), (first, n + second)), shape=(2 * n, 2 * n))
    _, component = sparse.csgraph.connected_components(links, directed=False)
    return np.unique(component[first], return_inverse=True)[1]


def _members(numbers: Indices) -> list[Indices]:
    return np.split(np.argsort(numbers, kind="stable"), np.cumsum(np.bincount(numbers))[:-1])
