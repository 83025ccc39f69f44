"""A table as the user wrote it, and the largest that is taken."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from difflib import get_close_matches

import pandas as pd

from stablegd.base.arrays import Indices
from stablegd.base.errors import InputError
from stablegd.base.memory import require_memory
from stablegd.report.words import listed
from stablegd.tables.dtypes import texts_of
from stablegd.tables.options import ReadOptions, TrainingSchema
from stablegd.tables.spelling import Texts, fold

LIMITS = {"MB": 500, "rows": 2_000_000, "rows to train on": 200_000, "columns": 10_000}
LIMITS |= {"cells": 50_000_000, "categories": 1000, "classes": 100}


@dataclass
class Table:
    """What is known of a file. Each stage of reading adds to it.

    Attributes:
        cells: Stripped text, or the file's own types. The index is each row's line.
        options: What was asked for, and what the file as a whole settled.
        missing_words: The folded words that stand for missing cells in its numeric columns.
        written: For each column of a text file that pandas parsed, a way to get its text by line.
        marks: The decimal marks that such columns show.
        stored_index: The columns that were a DataFrame's index.
    """

    source: str
    cells: pd.DataFrame = field(default_factory=pd.DataFrame)
    options: ReadOptions = field(default_factory=ReadOptions)
    schema: TrainingSchema = field(default_factory=TrainingSchema)
    notices: list[str] = field(default_factory=list)
    missing_words: set[str] = field(default_factory=set)
    written: dict[str, Callable[[], "pd.Series[str]"]] = field(default_factory=dict)
    marks: set[str] = field(default_factory=set)
    stored_index: list[str] = field(default_factory=list)

    @property
    def names(self) -> list[str]:
        return self.cells.columns.tolist()

    @property
    def lines(self) -> Indices:
        return self.cells.index.to_numpy()

    def error(self, text: str, line: int | str = "") -> InputError:
        return InputError(self.source + (f", line {line}: " if line else " ") + text)

    def check(self, count: float, unit: str, where: str = "") -> None:
        """Refuse what is past a limit. Each is checked before the work that it guards."""
        if count > LIMITS[unit]:
            found = f"has at least {count:,.0f} {unit}{where}"
            raise self.error(f"{found}, and the limit is {LIMITS[unit]:,}. Use fewer {unit}.")

    def check_shape(self, rows: int, columns: int) -> None:
        self.check(rows, "rows to train on" if self.options.training else "rows")
        self.check(columns, "columns")
        self.check(rows * columns, "cells")
        # A short cell is a Python string, with its places in a row's list and in the frame.
        require_memory(120 * rows * columns, f"Reading {self.source}", "Use fewer rows.")

    def text(self, name: str) -> Texts:
        if name in self.written:
            return texts_of(self.written[name]().reindex(self.cells.index))
        column, dated = self.cells[name], self.cells[name].dtype.kind == "M"
        # These two print with no spurious digits or midnights only in their own dtype.
        column = column.astype(str).astype(float) if column.dtype == "float32" else column
        return texts_of(column.astype(str).mask(column.isna()) if dated else column)

    def matches(self, name: str) -> list[str]:
        """Return the columns of that name: as written, or else in any case, or punctuation."""
        for key in (str, fold, lambda text: re.sub(r"[\s_.()\[\]-]+", "", fold(text))):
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
        raise self.error(f"has no column {name!r}. {hint}")

    def find_all(self, names: Iterable[str]) -> list[str]:
        """Find each name. One that is no column's may be several names between commas."""
        parts = ([name] if self.matches(name) else name.split(",") for name in names)
        return [self.find(name) for part in parts for name in part]
