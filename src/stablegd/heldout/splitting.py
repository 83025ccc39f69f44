"""The one rule for which rows stay together, which turns `neighbours` into `Folds`."""

from __future__ import annotations

import numbers
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Literal, Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from stablegd.base.arrays import Indices, Mask, as_count, frozen
from stablegd.base.errors import DataWarning, DuplicateRowsWarning, InputError, Notice
from stablegd.base.rows import Packed
from stablegd.heldout.copies import connected, copy_ids, ranks, row_ids
from stablegd.heldout.folds import Folds, members, require_known
from stablegd.heldout.schemes import (
    KFold,
    LeaveGroupOut,
    LeaveOneOut,
    ReplaceOne,
    Scheme,
    distinct_rows,
    group_numbers,
    one_per_row,
    within,
)
from stablegd.report.words import argument


@runtime_checkable
class Splitter(Protocol):
    """A scikit-learn cross-validator."""

    def split(self, X: Any, y: Any, groups: Any = None) -> Iterable[tuple[ArrayLike, ArrayLike]]:
        """Yield the row numbers of each training set and test set."""


Pairs = Iterable[tuple[ArrayLike, ArrayLike]]
Neighbours = int | Literal["loo"] | Scheme | Folds | Splitter | Pairs


def make_folds(
    neighbours: Neighbours,
    inputs: Packed,
    targets: Packed,
    *,
    groups: ArrayLike | None = None,
    given: tuple[Any, Any] | None = None,
    classes: Indices | None = None,
    used: Mask | None = None,
    seed: int = 0,
) -> Folds:
    """Split n rows. Given groups say which rows are independent, and no split may cut one.

    Args:
        neighbours: What the user asked for.
        inputs: The rows as numbers, like `targets`, in which to look for copies.
        groups: A label for each row.
        given: X and y as the user gave them, for a splitter.
        classes: A number of folds is stratified by these.
        used: The rows that have weight, if not all. The others decide nothing.
        seed: Shuffles a number of folds.
    """
    require_neighbours(neighbours)
    n = len(targets)
    used = np.ones(n, bool) if used is None else used
    labels = None if groups is None else one_per_row(group_numbers(groups), n)
    if labels is not None:
        labels = _by_contents(labels, copies := row_ids(inputs, targets), used)
        if len(np.unique(labels[used])) < 2:
            raise InputError(f"The rows form one group. Give {argument('groups')} at least 2.")
    else:
        copies = copy_ids(inputs, targets, used)

    if isinstance(neighbours, numbers.Integral | str):
        return _dealt(neighbours, copies, labels, classes, used, seed)
    if isinstance(neighbours, KFold):
        # Distinct rows go by their numbers, so that the folds owe nothing to their values.
        units = np.arange(n) if copies.max() == n - 1 else copies
        folds = k_folds(neighbours, units if labels is None else labels)
    elif isinstance(neighbours, Folds):
        require_known(neighbours)
        if (folds := neighbours).n != n:
            raise InputError(f"These folds are of {folds.n} rows, and there are {n}. Split again.")
    elif isinstance(neighbours, Scheme):
        folds = listed_folds(neighbours, n)
    else:
        folds = _from_splitter(neighbours, n, given or (inputs, targets), groups)
    if labels is not None:
        return _with_groups(folds, labels, groups)
    exempt = folds.grouped or isinstance(neighbours, KFold | ReplaceOne)
    return replace(folds, notices=() if exempt else _copy_warnings(folds, copies))


def require_neighbours(given: object, *, replacing: bool = True) -> None:
    """Refuse what is no kind of `neighbours`, before any work is done."""
    if isinstance(given, ReplaceOne) and not replacing:
        raise InputError(
            "ReplaceOne is for train. Give neighbours that leave rows out, such as 10."
        )
    if isinstance(given, numbers.Integral):
        as_count(given, "neighbours", 2)
    elif not isinstance(given, str) or given != "loo":
        known = isinstance(given, Scheme | Splitter | Iterable)
        if not known or isinstance(given, str | bytes | type):
            raise InputError(
                f"neighbours is {given!r}. Give a number of folds, 'loo', a scheme such as "
                "KFold(10), a scikit-learn splitter, or a list of (train, test) pairs."
            )


def k_folds(scheme: KFold, units: Indices) -> Folds:
    """Deal the units (n,) into folds. The scheme's own groups join them further."""
    if scheme.groups is not None:
        units = connected(units, one_per_row(scheme.groups, len(units)))
    grouped = scheme.groups is not None
    blind = not grouped and scheme.stratify is None
    tests = members(scheme.assign(units))
    return Folds(
        tests, units, name_of(scheme.folds, len(tests), grouped), grouped=grouped, blind=blind
    )


def stored_k_folds(scheme: KFold, inputs: Packed, targets: Packed) -> Folds:
    """Return the folds of a file that lists none. Its writer sorted the distinct rows."""
    folds = replace(k_folds(scheme, copies := row_ids(inputs, targets)), blind=False)
    if np.array_equal(copies, copy_ids(inputs, targets)):
        return folds
    text = (
        "These stored folds hold all equal rows out together, though the rows repeat by chance. So "
        "the held-out risk is too high. For the right one, train again from the start."
    )
    return replace(folds, notices=(DataWarning(text),))


def listed_folds(scheme: LeaveOneOut | LeaveGroupOut | ReplaceOne, n: int) -> Folds:
    """Return the folds of a scheme that lists its rows itself."""
    if isinstance(scheme, LeaveGroupOut):
        if len(tests := members(one_per_row(scheme.groups, n))) < 2:
            raise InputError("All rows are in one group. Give at least 2 groups.")
        return Folds(tests, scheme.groups, "leave-one-group-out", grouped=True)
    if isinstance(scheme, LeaveOneOut) and n < 2:
        raise InputError("Leave-one-out needs at least 2 rows, and there is 1. Add rows.")
    rows = np.arange(n) if scheme.rows is None else within(scheme.rows, n)
    name = "leave-one-out" if isinstance(scheme, LeaveOneOut) else "replace-one"
    return Folds(tuple(rows[:, None]), np.arange(n), name)


def name_of(scheme: object, count: int, grouped: bool) -> str:
    """Describe the folds that a number, "loo" or anything else gave."""
    if isinstance(scheme, numbers.Integral):
        return f"{count:,} folds" + " of whole groups" * grouped
    if scheme == "loo":
        return "leave-one-group-out" if grouped else "leave-one-out"
    return f"{count:,} given splits"


def _dealt(
    count: Any,
    copies: Indices,
    labels: Indices | None,
    classes: Indices | None,
    used: Mask,
    seed: int,
) -> Folds:
    """Deal the distinct rows, so that neither the rows' order nor a whole weight can matter."""
    grouped = labels is not None
    units = copies if labels is None else labels
    first = np.flatnonzero(used)[np.unique(row_ids(copies, units)[used], return_index=True)[1]]
    dealt = ranks(units[first])
    if dealt.max() < 1:
        raise InputError("The rows are all equal. Give at least 2 separate groups of rows.")
    if count != "loo":
        strata = None if classes is None else classes[first]
        dealt = KFold(min(count, int(dealt.max()) + 1), seed, stratify=strata).assign(dealt)
    name = name_of(count, int(dealt.max()) + 1, grouped)
    # No fold saw a row without weight, but it must still go to the one that missed its group.
    fold_of_unit = np.zeros(units.max() + 1, np.intp)
    fold_of_unit[units[first]] = group_numbers(dealt)
    return Folds(members(fold_of_unit[units]), units, name, grouped=grouped)


def _by_contents(groups: Indices, distinct: Indices, used: Mask) -> Indices:
    """Number the groups by the rows that they hold, so that neither names nor order matter."""
    contents: list[list[int]] = [[] for _ in range(groups.max() + 1)]
    for row, group in np.unique(np.column_stack([distinct, groups])[used], axis=0).tolist():
        contents[group].append(row)
    return np.argsort(sorted(range(len(contents)), key=contents.__getitem__))[groups]


def _from_splitter(given: Any, n: int, data: tuple[Any, Any], groups: Any) -> Folds:
    try:
        if not isinstance(given, Splitter):
            return _from_pairs(given, n)
        folds = _from_pairs(given.split(*data) if groups is None else given.split(*data, groups), n)
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(
            f"neighbours cannot split these rows ({str(error).rstrip('.')}). Give a splitter that "
            "suits them or (train, test) pairs, and any groups as groups=."
        ) from error
    # Told by name, so that scikit-learn is not imported for those who do not use it.
    blind = type(given).__name__ == "KFold" and type(given).__module__.startswith("sklearn.")
    return replace(folds, shuffled=getattr(given, "shuffle", False) is True, blind=blind)


def _from_pairs(pairs: Pairs, n: int) -> Folds:
    """Check that (train, test) pairs test each of n rows at most once."""
    tests, unused, tested = list[Indices](), list[Indices](), np.zeros(n, bool)
    for number, (train_rows, test_rows) in enumerate(pairs):
        train = within(distinct_rows(train_rows, f"Split {number}'s training set"), n)
        test = within(distinct_rows(test_rows, f"Split {number}'s test set"), n)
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
    name = name_of(None, len(tests), False)
    return Folds(tuple(tests), np.arange(n), name, tuple(unused), shuffled=False)


def _leaked(folds: Folds, numbers: Indices) -> Indices:
    """Return the rows whose fold trains on another row with the same number."""
    sizes, found = np.bincount(numbers), [np.zeros(0, np.intp)]
    for fold, test in enumerate(folds.tests if sizes.max() > 1 else ()):
        absent = np.bincount(numbers[folds.absent(fold)], minlength=len(sizes))
        found.append(test[absent[numbers[test]] < sizes[numbers[test]]])
    return np.concatenate(found)


def _with_groups(folds: Folds, labels: Indices, groups: Any) -> Folds:
    if len(rows := _leaked(folds, labels)):
        label = np.asarray(groups, dtype=object)[rows[0]]
        raise InputError(
            f"neighbours cuts through the groups: split {folds.of_row[rows[0]]} is scored on row "
            f"{rows[0]}, and trains on other rows of its group, {label!r}. That flatters the "
            "error. Give a number of folds, LeaveGroupOut(groups), or a splitter that keeps groups "
            "whole, such as GroupKFold."
        )
    # Folds that have groups of their own keep them, such as sites that hold several subjects.
    units = connected(labels, folds.units) if folds.grouped else labels
    name = folds.name + " of whole groups" * folds.name.endswith(" folds")
    return replace(folds, units=units, name=name, grouped=True, blind=False, notices=())


def _copy_warnings(folds: Folds, copies: Indices) -> tuple[Notice, ...]:
    if not (leaked := len(_leaked(folds, copies))):
        return ()
    text = (
        f"{folds.n - copies.max() - 1:,} row(s) repeat an earlier one, so {leaked:,} held-out "
        "row(s) leave a copy in, which flatters the error unless new rows will repeat old ones "
        "too. Drop the copies, or use neighbours=stablegd.KFold(10), which keeps them together."
    )
    return (DuplicateRowsWarning(text),)
