"""A table as the user wrote it, and what its cells mean."""

from dataclasses import dataclass
from difflib import get_close_matches

import numpy as np
import pandas as pd

from stablegd.base.arrays import Floats, Indices
from stablegd.base.errors import InputError

_MISSING = frozenset({"", "?", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null"})
# Digits with separators, a currency or a per cent sign: a number, but an ambiguous one.
_DRESSED_NUMBER = r"[-+−(]?[$€£]?\s*\d[\d\s.,']*\s*[%$€£)]?"


@dataclass(frozen=True)
class Table:
    """Cells as stripped text, with unique column names.

    Attributes:
        source: The file's or the example's name, for messages.
        lines: Each row's line in the file.
    """

    source: str
    cells: pd.DataFrame
    lines: Indices

    @property
    def names(self) -> list[str]:
        return [str(name) for name in self.cells.columns]

    def find(self, name: str) -> str:
        """Return the column of that name, in any letter case if only one matches."""
        alike = [known for known in self.names if known.casefold() == name.strip().casefold()]
        if name in self.names or len(alike) == 1:
            return name if name in self.names else alike[0]
        close = alike or get_close_matches(name, self.names, n=1)
        listed = ", ".join(self.names[:20]) + (", ..." if len(self.names) > 20 else "")
        hint = f"Did you mean {close[0]!r}?" if close else f"Choose one of: {listed}."
        raise InputError(f"{self.source} has no column {name!r}. {hint}")

    def keep_rows(self, kept: Indices) -> "Table":
        return Table(self.source, self.cells.iloc[kept].reset_index(drop=True), self.lines[kept])

    def missing(self, name: str) -> np.ndarray[tuple[int, ...], np.dtype[np.bool_]]:
        return self.cells[name].isin(_MISSING).to_numpy()

    def numbers(self, name: str) -> Floats | None:
        """Return a numeric column with NaN for its missing cells, or None for a text column.

        A column of numbers with a few stray words is an error: as categories it would be misread.
        """
        text, present = self.cells[name], ~self.missing(name)
        values = np.array([_number(cell) for cell in text])
        values[~present] = np.nan
        if np.isinf(values).any():
            raise self._bad_cell(
                name, np.isinf(values), "is infinite", "Correct or empty the cell."
            )
        stray = present & np.isnan(values)
        if not stray.any():
            return values
        if text[stray].str.fullmatch(_DRESSED_NUMBER).all():
            remedy = "Write numbers with a decimal point, and no grouping, currency or % sign."
            raise self._bad_cell(name, stray, "is not a plain number", remedy)
        numeric = values[present & ~stray]
        few_words = stray.sum() <= max(1, present.sum() // 10) and len(numeric) > stray.sum()
        if few_words or (len(numeric) > stray.sum() and len(np.unique(numeric)) > 20):
            remedy = "Correct the cell, or empty it if the value is missing."
            raise self._bad_cell(name, stray, "is not a number, unlike most of the column", remedy)
        return None

    def _bad_cell(
        self, name: str, bad: np.ndarray[tuple[int, ...], np.dtype[np.bool_]], why: str, remedy: str
    ) -> InputError:
        row = int(np.argmax(bad))
        return InputError(
            f"{self.source}, line {self.lines[row]}, column {name!r}: "
            f"{self.cells[name].iloc[row][:40]!r} {why}. {remedy}"
        )


def _number(cell: str) -> float:
    try:
        # Python reads 1_000 as a number, but in a table it is a code.
        return np.nan if "_" in cell else float(cell.replace("−", "-"))
    except ValueError:
        return np.nan


def is_number(cell: str) -> bool:
    return bool(np.isfinite(_number(cell)))
