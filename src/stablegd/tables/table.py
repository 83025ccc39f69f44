"""A table as the user wrote it."""

import re
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from stablegd.base.arrays import Indices
from stablegd.base.errors import InputError
from stablegd.tables.options import ReadOptions, TrainingSchema
from stablegd.tables.profile import is_value
from stablegd.tables.spelling import Mask, Texts, fold, listed

_NEAR_THE_TOP = 25


@dataclass(frozen=True)
class Grid:
    """A file's rows of stripped cells, titles and all, without the empty rows.

    Attributes:
        lines: Where each row starts in the file, counting from 1.
        typed: The places of the columns in which the file itself holds fractions, and not text.
    """

    rows: list[list[str]]
    lines: list[int]
    notices: list[str]
    typed: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Table:
    """Cells as stripped text, with unique column names.

    Attributes:
        source: The file's or the example's name, for messages.
        lines: Each row's line in the file, or its row in a sheet or a Parquet file.
        options: What was asked for, and what the file as a whole settled.
        notices: What was decided in reading. `new_rows` adds its own.
        schema: For a file to predict, how the training file was read.
        missing_words: The folded words that stand for missing cells in its numeric columns.
        typed: The columns whose numbers were written out here, and so have a decimal point.
    """

    source: str
    cells: pd.DataFrame
    lines: Indices
    options: ReadOptions = field(default_factory=ReadOptions)
    notices: list[str] = field(default_factory=list)
    schema: TrainingSchema = field(default_factory=TrainingSchema)
    missing_words: frozenset[str] = frozenset()
    typed: frozenset[str] = frozenset()

    @cached_property
    def names(self) -> list[str]:
        return [str(name) for name in self.cells.columns]

    def text(self, name: str) -> Texts:
        return self.cells[name].to_numpy(dtype=object)

    def matches(self, name: str) -> list[str]:
        """Return the columns of that name: as written, or else in any case, or punctuation."""
        if name in self.cells.columns:
            return [name]
        for key in (fold, _letters):
            if (wanted := key(name)) and (alike := [n for n in self.names if key(n) == wanted]):
                return alike
        return []

    def find(self, name: str) -> str:
        """Return the one column that matches the name, or for `last` or a number, that column."""
        if len(alike := self.matches(name)) == 1:
            return alike[0]
        names = self.names
        places = {str(place): known for place, known in enumerate(names, 1)} | {"last": names[-1]}
        # Where names are numbers themselves, a number that is not among them is a slip.
        if not alike and fold(name) in places and not any(map(str.isdecimal, names)):
            return places[fold(name)]
        close = alike or get_close_matches(name, names, n=1)
        hint = f"Did you mean {close[0]!r}?" if close else f"Choose one of: {listed(names, 20)}."
        raise InputError(f"{self.source} has no column {name!r}. {hint}")

    def keep_rows(self, kept: Indices) -> Self:
        cells = self.cells.iloc[kept].reset_index(drop=True)
        return replace(self, cells=cells, lines=self.lines[kept])

    def bad_cells(self, name: str, bad: Mask, why: str, remedy: str) -> InputError:
        """Return the error for the first of these cells, with the lines of the next few."""
        first, *others = np.flatnonzero(bad)
        more = f" See also line(s) {listed(self.lines[others])}." if others else ""
        if (
            first < _NEAR_THE_TOP
            and len(self.names) > 1
            and not any(map(is_value, self.cells.iloc[first]))
        ):
            remedy += f" If that line names the columns, give --header {self.lines[first]}."
        return InputError(
            f"{self.source}, line {self.lines[first]}, column {name!r}: "
            f"{self.text(name)[first][:40]!r} {why}.{more} {remedy}"
        )


def _letters(name: str) -> str:
    return re.sub(r"[\s_.()\[\]-]+", "", fold(name))
