"""Decide what the rows' structure is: subjects, sites, or an order in time."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from stablegd.base.arrays import Floats, Indices, Mask
from stablegd.estimators.encoding.columns import NumberEncoder
from stablegd.estimators.encoding.encoder import Encoded
from stablegd.estimators.encoding.words import WordsEncoder
from stablegd.estimators.quick_model import QuickModel, standardised
from stablegd.estimators.structure.candidates import (
    Candidate,
    blanks_apart,
    candidates,
)
from stablegd.estimators.structure.evidence import (
    Evidence,
    agreement,
    drifts,
    roughness,
    some_parts,
)
from stablegd.heldout.copies import copy_ids, joint, ranks, row_ids
from stablegd.tables.dtypes import texts_of
from stablegd.tables.identifiers import words

_FEWEST_ROWS = 20
# Parts of this many rows are sites or categories, which new rows will share. So are fewer parts
# than this, unless the table was plainly built from them.
_LARGE = 20
_MOST_MEASURED = 4
# The largest p-value and the least rise in the error. A miss is worse than a false alarm, so a
# structure that speaks for itself needs less: a label, or a set of columns that agree.
_NEEDED = {
    "set": (0.02, 1.0),
    "text": (0.005, 1.05),
    "number": (0.001, 1.1),
    "large": (0.001, 1.15),
}
_CLOCK = (
    r"(calendar )?(year|yr|date|t|time|timestamp|day|week|month|quarter|period)s?"
    r"( no| number| index)?"
)


@dataclass(frozen=True)
class Sites:
    """Large parts, which new rows will mostly share, and the quick model's estimates for a new one.

    Attributes:
        excess: How much higher the mean squared error is, on the scale of the target's values.
        more_wrong: How much higher the share of wrong classes is.
    """

    columns: tuple[str, ...]
    count: int
    excess: float
    more_wrong: float


@dataclass(frozen=True)
class Structure:
    """What was found. Any of it may be None.

    Attributes:
        groups: Many small parts, such as patients. New rows will come from new ones.
        labels: The input columns that only name those parts.
        time: The column along which the target drifts.
    """

    groups: Candidate | None = None
    labels: tuple[str, ...] = ()
    sites: Sites | None = None
    time: str | None = None


class Search:
    """A table's distinct rows, sorted so that their order matters only where it is the evidence."""

    def __init__(self, frame: pd.DataFrame, encoded: Encoded, y: Floats, used: Mask) -> None:
        """`frame` has every column that might tell, those that are no inputs too."""
        self.encoder, self.frame = encoded.encoder, frame
        copies = copy_ids(encoded.inputs, y, used)
        order = np.flatnonzero(used)[np.argsort(row_ids(encoded.inputs, y)[used], kind="stable")]
        self.rows = order[np.sort(np.unique(copies[order], return_index=True)[1])]
        self.copies, self.inputs, self.y = copies, encoded.inputs[self.rows], y[self.rows]
        coders = self.encoder.columns.items()
        self.numbers = {
            name: c.read(frame[name])
            for name, c in coders
            if isinstance(c, NumberEncoder) and not c.part
        }

    @cached_property
    def codes(self) -> dict[str, Indices]:
        """Each column's values as numbers (n,) in their order, with 0 for a missing cell."""
        found = {}
        for name, cells in self.frame.items():
            values = self.numbers[name] if name in self.numbers else texts_of(cells)
            values = (
                values if name in self.numbers else np.where(values == "", np.array(None), values)
            )
            found[str(name)] = pd.factorize(values, sort=True)[0] + 1
        return found

    def structure(self, groups: Indices | bool, times: bool) -> Structure:
        """Look for groups if that is True, or else take those given, and for a time if asked."""
        if len(self.rows) < _FEWEST_ROWS:
            return Structure()
        found = self._partitions() if groups is True else Structure()
        known = found.groups.parts if found.groups else None if isinstance(groups, bool) else groups
        for name in self._clocks() if times else ():
            # Rows of one day agree because of the day, and forward folds keep them together.
            daily = found.groups is not None and found.groups.columns == (name,)
            units = None if known is None or daily else known[self.rows]
            inputs = self._without(name, *found.labels)
            if drifts(inputs, self.y, self.numbers[name][self.rows], units):
                return Structure(time=name) if daily else replace(found, sites=None, time=name)
        return found

    def _without(self, *names: str) -> Floats:
        blocks = [np.r_[block] for name, block in self.encoder.blocks.items() if name in names]
        return np.delete(self.inputs, np.concatenate([[-1], *blocks]), axis=1)

    def _clocks(self) -> Iterator[str]:
        """Yield the columns that may be the time: dates, and numbers that count years or steps."""
        for name, values in self.numbers.items():
            said, steps = words(name), np.diff(values)
            if np.isnan(values).mean() > 0.05 or re.search(r"birth|born|\bdob\b", said):
                continue
            years = np.nanmin(values) >= 1800 and np.nanmax(values) <= 2200
            ordered = not (steps < 0).any() or not (steps > 0).any()
            days = np.nanmin(values) >= 1800_00_00 and np.nanmax(values) <= 2200_00_00
            named = re.fullmatch(_CLOCK, said) and (years or days or ordered)
            if self.encoder.columns[name].kind == "date" or named:
                yield name

    def _partitions(self) -> Structure:
        codes = {name: numbers[self.rows] for name, numbers in self.codes.items()}
        blocks, least = self.encoder.blocks, max(_LARGE, len(self.rows) / 10)
        measured = [blocks[name].start for name in self.numbers if codes[name].max() >= least]
        # Notes that are copied forward from visit to visit are near copies too.
        views = [self.inputs[:, measured]]
        for name, coder in self.encoder.columns.items():
            if isinstance(coder, WordsEncoder):
                texts = texts_of(self.frame[name])[self.rows]
                views += [self.inputs[:, blocks[name]], coder.sketch(texts)]
        listed = candidates(codes, list(self.encoder.kinds), *views)
        if (distinct := row_ids(self.inputs, self.y).max() + 1) < len(self.rows):
            # Equal rows were judged to repeat by chance, so they are no group.
            listed = [one for one in listed if len(one.sizes) != distinct]
        weighed = {
            one: self._evidence(one, some_parts(one.parts)) for one in self._screened(listed)
        }
        passed = {one: evidence for one, evidence in weighed.items() if evidence is not None}
        if small := [one for one in passed if not self._is_large(one)]:
            best = self._best({one: passed[one].rise for one in small})
            same = [c for c in listed if self._is_label(c) and _agree(c.parts, best.parts)]
            labels = tuple(c.columns[0] for c in same if c.columns[0] in blocks)
            # If nothing else is known of them, there is nothing to say of a new one.
            if len(labels) < len(blocks):
                return Structure(self._on_all_rows(same[0] if same else best), labels)
        if not passed:
            return Structure()
        sites = max(passed, key=lambda one: passed[one].rise)
        found, y = passed[sites], self.y[some_parts(sites.parts)]
        wrong = [np.mean(_largest(y - r) != _largest(y)) for r in (found.new, found.known)]
        excess = np.mean(found.new**2 - found.known**2)
        return Structure(
            sites=Sites(sites.columns, len(sites.sizes), float(excess), float(wrong[0] - wrong[1]))
        )

    def _best(self, rises: dict[Candidate, float]) -> Candidate:
        """Return the partition that explains most, or a label whose parts hold several of its."""
        best = max(rises, key=lambda one: (one.kind != "near", rises[one]))
        # Equal rows agree in every column, and no one of those says why.
        best = next((c for c in rises if len(c.columns) > 1 and _agree(best.parts, c.parts)), best)
        for other in sorted(rises, key=lambda one: -len(one.sizes)):
            if len(other.sizes) < len(best.sizes) and (
                self._is_label(other) or other.kind == "near"
            ):
                # With one row from each of the smaller parts, only the larger can explain anything.
                rows = np.unique(best.parts, return_index=True)[1]
                rows = rows[some_parts(ranks(other.parts[rows]))]
                coarse = other.kind != "near" or 2 * len(other.sizes) < len(best.sizes)
                best = other if coarse and self._evidence(other, rows) is not None else best
        return best

    def _screened(self, listed: list[Candidate]) -> list[Candidate]:
        """Keep the few columns within whose values a line's residuals agree most, and all sets."""
        singles = [one for one in listed if one.kind == "column"]
        if singles:
            texts = [one.columns[0] for one in singles if one.columns[0] not in self.numbers]
            z, y = standardised(self._without(*texts)), self.y - self.y.mean(axis=0)
            residuals = y - z @ np.linalg.solve(
                z.T @ z + (1 + z.shape[1]) * np.eye(z.shape[1]), z.T @ y
            )
            chances = {one: agreement(residuals, one.parts).chance for one in singles}
            singles = [one for one in singles if chances[one] < 0.05 or one.columns[0] in texts]
            singles.sort(
                key=lambda one: (chances[one] > 0.05, not self._is_label(one), chances[one])
            )
        return singles[:_MOST_MEASURED] + [one for one in listed if one.kind != "column"]

    def _evidence(self, candidate: Candidate, rows: Indices) -> Evidence | None:
        """Return how the error of some rows rises when parts are held out, if it clearly does."""
        name = candidate.columns[0] if candidate.kind == "column" else ""
        numeric = name in self.numbers and not self._is_counted(candidate)
        rows = rows[~np.isnan(self.numbers[name][self.rows[rows]])] if numeric else rows
        if (parts := ranks(candidate.parts[rows])).max(initial=0) < 3 or parts.max() + 3 > len(
            rows
        ):
            return None

        def residuals(*dropped: str) -> Floats:
            return QuickModel(self._without(*dropped)[rows], self.y[rows]).without_parts(parts)

        found = agreement(residuals() if numeric else residuals(name), parts)
        kind = "number" if numeric else "text" if name else "set"
        kind = "large" if self._is_large(candidate) else kind
        if found.chance > _NEEDED[kind][0] or found.rise < _NEEDED[kind][1]:
            return None
        # A quantity's unseen values can be interpolated, and a label's cannot.
        smooth = (
            numeric and roughness(residuals(name), parts, self.numbers[name][self.rows[rows]]) < 0.4
        )
        return None if smooth else found

    def _is_large(self, candidate: Candidate) -> bool:
        sizes = candidate.sizes
        even = sizes.var() <= sizes.mean() / 4
        built = candidate.kind != "column" or even or self._in_blocks(candidate)
        # A category's values are drawn row by row, and often some are far commoner than others.
        few = len(sizes) < _LARGE * (2.5 if sizes.var() > 1.5 * sizes.mean() else 1)
        return bool(np.median(sizes[candidate.parts]) >= _LARGE or (few and not built))

    def _in_blocks(self, candidate: Candidate) -> bool:
        """Whether each part's rows lie together in the table."""
        parts = candidate.parts[np.argsort(self.rows)]
        return bool(np.count_nonzero(np.diff(parts)) < 1.2 * len(candidate.sizes))

    def _is_counted(self, candidate: Candidate) -> bool:
        """Whether numbers were given to the parts in turn, as to cases and then to controls."""
        values = self.numbers[candidate.columns[0]][self.rows]
        distinct = np.unique(values[~np.isnan(values)])
        whole = not (distinct % 1).any() and len(distinct) >= max(
            _LARGE, 0.8 * float(np.ptp(distinct))
        )
        fixed = len(np.unique(joint(candidate.parts, row_ids(self.y)))) <= 1.05 * len(distinct)
        return bool(
            whole and fixed and (self._in_blocks(candidate) or distinct[0] > 2 * np.ptp(distinct))
        )

    def _is_label(self, candidate: Candidate) -> bool:
        """Whether it is one column that measures nothing: text, or codes that have no trend."""
        if candidate.kind != "column":
            return False
        if (name := candidate.columns[0]) not in self.numbers or self._is_counted(candidate):
            return True
        values = np.nan_to_num(self.numbers[name][self.rows])
        dense = len(candidate.sizes) >= 0.9 * np.ptp(values)
        if (
            (values % 1).any()
            or self.encoder.columns[name].kind == "date"
            or not (dense or np.median(values) > 2200)
        ):
            return False
        if dense and self._in_blocks(candidate):
            return True
        means = [np.bincount(candidate.parts, v) / candidate.sizes for v in (values, *self.y.T)]
        trend = np.abs(standardised(np.column_stack(means[1:])).T @ standardised(means[0][:, None]))
        return bool(trend.max(initial=0) < 3 * np.sqrt(len(means[0])))

    def _on_all_rows(self, candidate: Candidate) -> Candidate:
        """Extend a partition of the distinct rows to their copies, and to rows without weight."""
        codes = [self.codes[name] for name in candidate.columns]
        if codes:
            return replace(candidate, parts=joint(*codes) if codes[1:] else blanks_apart(codes[0]))
        numbers = -1 - np.arange(self.copies.max() + 1)
        numbers[self.copies[self.rows]] = candidate.parts
        return replace(candidate, parts=ranks(numbers[self.copies]))


def _agree(first: Indices, second: Indices) -> bool:
    """Say whether two numberings make nearly the same partition, and the first splits no part."""
    count = joint(first, second).max() + 1
    return bool(count == second.max() + 1 and first.max() + 1 >= 0.9 * count)


def _largest(outputs: Floats) -> Indices:
    return np.asarray(
        outputs[:, 0] > 0 if outputs.shape[1] == 1 else outputs.argmax(axis=1), np.intp
    )
