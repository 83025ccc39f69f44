"""A table made ready to learn from: its inputs, its groups and its times, given or found."""

import numbers
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from stablegd.base.arrays import Floats, Mask
from stablegd.base.errors import DataWarning, InputError, Notice
from stablegd.base.threads import single_threaded_blas
from stablegd.estimators.encoding.columns import NumberEncoder
from stablegd.estimators.encoding.encoder import Encoded, Encoder
from stablegd.estimators.encoding.extras import add_extras
from stablegd.estimators.encoding.values import date_order, identifiers_in, numbers_of, seconds_of
from stablegd.estimators.structure.finding import Search, Structure
from stablegd.heldout.folds import Folds
from stablegd.heldout.forward import forward_folds
from stablegd.heldout.schemes import group_numbers, one_per_row
from stablegd.heldout.score import Score
from stablegd.heldout.splitting import Neighbours, make_folds
from stablegd.heldout.target import Target
from stablegd.report.words import argument, listed, number
from stablegd.tables.dtypes import kind_of
from stablegd.tables.task import Prepared

_WINDOWS = 10
# The error that is stated beside the main one is measured on this many folds.
_OTHER_FOLDS = 5
# A structure that raises the risk by less than this factor earns no warning.
_SLIGHT = 1.1


@dataclass(frozen=True, eq=False)
class Layout:
    """The rows as they are trained on, and how they are to be held out.

    Attributes:
        with_labels: The same rows with the groups' labels among the inputs, if those were found.
        time_name: The input that is the time, or else a word for it.
        found: The part of this that the user did not say.
        identifiers: The numeric columns that were set aside as such, each with one of its cells.
    """

    rows: Encoded
    with_labels: Encoded
    target: Target
    used: Mask
    groups: Any
    times: Floats | None
    time_name: str
    found: Structure
    identifiers: dict[str, Any]

    def folds(
        self, neighbours: Neighbours, seed: int, given: tuple[Any, Any] | None = None
    ) -> Folds:
        """Split the rows. `given` is X and y for a splitter."""
        if self.times is None:
            return self._split(neighbours, self.rows, self.groups, seed, given)
        units = None if self.groups is None else self._split(2, self.rows, self.groups, seed).units
        count = neighbours if isinstance(neighbours, numbers.Integral) else _WINDOWS
        return forward_folds(self.times, int(count), self.time_name, units, self.used, seed)

    def with_given(self, X: Any) -> "Layout":
        """Keep X beside the encoded rows, for the user's members."""
        return replace(
            self, rows=replace(self.rows, given=X), with_labels=replace(self.with_labels, given=X)
        )

    def other_folds(self, seed: int) -> Folds | None:
        """Return the folds for `with_labels` that ignore what was found, if anything was."""
        if self.found.groups is None and self.found.time is None:
            return None
        groups = None if self.found.groups else self.groups
        return self._split(_OTHER_FOLDS, self.with_labels, groups, seed)

    def told(self, ours: Score, other: Score | None) -> list[Notice]:
        """Say in one sentence what was found, with the error on our folds and on the other ones."""
        found, scale = self.found, self.target.scale

        def error(value: float) -> str:
            return f"{value:.1%}" if scale is None else number(value)

        if (sites := found.sites) is not None:
            new = min(1.0, ours.error + max(0.0, sites.more_wrong))
            if scale is not None:
                new = float(np.hypot(ours.error, scale.spread * np.sqrt(sites.excess)))
            text = (
                f"The error is {error(ours.error)} for more rows of the {sites.count:,} known "
                f"values of {listed(sites.columns, 3)}, and is estimated at {error(new)} for a new "
                f"one (to measure that, give it as {argument('groups')})."
            )
            return [Notice(text)]
        if other is None:
            return []
        facts, flags, new_row, known_row = [], [], "a row", "one"
        if (groups := found.groups) is not None:
            alike = {"equal": "equal inputs", "near": "nearly equal inputs"}.get(groups.kind)
            alike = alike or f"the same {listed(groups.columns, 3)}"
            facts.append(f"rows with {alike} belong together, in {len(groups.sizes):,} groups")
            flags, new_row, known_row = ["groups"], "a new group", "another row of a known one"
        if found.time is not None:
            facts.append(f"the target drifts with {found.time!r}")
            new_row = "later rows" + " of new groups" * bool(flags)
            flags, known_row = (
                [*flags, "times"],
                "rows within the period" + " of known ones" * bool(flags),
            )
        off = " and ".join(argument(flag, False) for flag in flags)
        text = (
            f"{' and '.join(facts)}: the error is {error(ours.error)} for {new_row}, as reported, "
            f"and {error(other.error)} for {known_row} (for that, give {off})."
        )
        kind = DataWarning if ours.risk > _SLIGHT * other.risk else Notice
        return [kind(text[0].upper() + text[1:])]

    def _split(
        self, neighbours: Neighbours, rows: Encoded, groups: Any, seed: int, given: Any = None
    ) -> Folds:
        return make_folds(
            neighbours,
            rows.inputs,
            self.target.values,
            groups=groups,
            given=given,
            classes=self.target.strata,
            used=self.used,
            seed=seed,
        )


@single_threaded_blas()
def lay_out(
    X: Any,
    frame: pd.DataFrame,
    target: Target,
    weights: Floats,
    *,
    groups: Any,
    times: Any,
    neighbours: Neighbours,
    keep: Collection[str] = (),
) -> Layout:
    """Encode a table, and look for the groups or the times that are None.

    Nothing is looked for if `neighbours` gives the splits itself.

    Args:
        X: As it was given. From a file, it has columns that were set aside, and no identifiers.
        frame: Its inputs.
        keep: Columns to use even if they look like identifiers.
    """
    ours = isinstance(neighbours, numbers.Integral | str)
    if not _is_absent(times) and not isinstance(neighbours, numbers.Integral):
        raise InputError(
            f"{argument('times')} makes its own splits, so give {argument('neighbours')} a number "
            "of windows."
        )
    aside, labels = _set_aside(X, frame, keep, by_name_only=not ours or not _is_absent(times))
    identifiers = {name: frame[name].iloc[0] for name in aside if kind_of(frame[name]) == "number"}
    if isinstance(groups, str):
        aside[groups], groups = "it gives the groups", _column(frame, groups, "groups")
    moments, name = (None, "") if _is_absent(times) else _read_times(times, frame)
    aside.pop(name, None)
    identifiers.pop(name, None)
    rows = with_labels = _encoded(frame, weights, target, aside)

    found, known = (
        Structure(),
        False if _is_absent(groups) else one_per_row(group_numbers(groups), len(frame)),
    )
    if ours and (groups is None or times is None):
        search = Search(frame.assign(**labels), rows, target.values, weights > 0)
        found = search.structure(groups is None or known, times is None)
        if found.time is not None:
            # A row with no time is never held out.
            moments, name = np.nan_to_num(search.numbers[found.time], nan=-np.inf), found.time
    if labelled := [label for label in found.labels if label not in keep]:
        aside |= dict.fromkeys(labelled, "it names the groups")
        rows = _encoded(frame, weights, target, aside)
    if isinstance(coder := rows.encoder.columns.get(name), NumberEncoder):
        coder = coder.ending_with(coder.read(frame[name])[weights > 0])
        rows.encoder.columns[name] = replace(coder, is_time=True)
    for site in found.sites.columns if found.sites else ():
        if isinstance(coder := rows.encoder.columns.get(site), NumberEncoder):
            levels = np.unique(coder.read(frame[site])[weights > 0])
            rows.encoder.columns[site] = replace(
                coder, levels=tuple(levels[~np.isnan(levels)].tolist())
            )
    groups = found.groups.parts if found.groups else None if groups is False else groups
    used, name = weights > 0, name or "time"
    return Layout(rows, with_labels, target, used, groups, moments, name, found, identifiers)


def _encoded(
    frame: pd.DataFrame, weights: Floats, target: Target, aside: dict[str, str]
) -> Encoded:
    encoder, used = Encoder.fit(frame, weights, target.values, aside), weights > 0
    offered = frame[used].drop(columns=list(aside), errors="ignore")
    add_extras(encoder, offered, target.values[used], weights[used])
    return encoder.transform(frame)


def _is_absent(given: object) -> bool:
    return given is None or given is False


def _set_aside(
    X: Any, frame: pd.DataFrame, keep: Collection[str], by_name_only: bool
) -> tuple[dict[str, str], dict[str, Any]]:
    """Return the identifiers with the reasons, and the cells of any columns beside the frame's.

    A user who gives the times or the splits has said what the rows' order means, so a column that
    counts them may be an input.
    """
    if isinstance(X, Prepared):
        return {}, X.labels
    if isinstance(keep, str) or set(map(str, keep)) - set(frame.columns):
        raise InputError(f"keep is {keep!r}. List some of X's columns: {listed(frame.columns)}.")
    found = identifiers_in(frame, by_name_only)
    found = {name: why for name, why in found.items() if name not in map(str, keep)}
    return found if len(found) < frame.shape[1] else {}, {}


def _column(frame: pd.DataFrame, name: str, role: str) -> pd.Series:
    if name not in frame.columns:
        raise InputError(
            f"{role} is {name!r}, and X has no such column. Give a value for each row."
        )
    return frame[name]


def _read_times(times: Any, frame: pd.DataFrame) -> tuple[Floats, str]:
    """Return the times as numbers, and their name."""
    cells = _column(frame, times, "times") if isinstance(times, str) else times
    if np.shape(cells) != (len(frame),):
        raise InputError(
            f"times has shape {np.shape(cells)}. Give one for each of {len(frame)} rows."
        )
    name, cells = str(getattr(cells, "name", None) or ""), pd.Series(cells).rename("times")
    if (kind := kind_of(cells)) == "text":
        raise InputError("times holds text. Give dates or numbers.")
    values = seconds_of(cells, date_order(cells)) if kind == "date" else numbers_of(cells)
    if (missing := np.isnan(values)).any():
        raise InputError(
            f"times is missing in row {missing.argmax()}. Fill it in, or drop the row."
        )
    same = (n for n, column in frame.items() if np.array_equal(column.to_numpy(), cells.to_numpy()))
    return values, name or str(next(same, ""))
