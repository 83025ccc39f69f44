"""Turn a DataFrame into a network's inputs, in the same way at training and afterwards."""

import math
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Self

import numpy as np
import pandas as pd

from stablegd.base.arrays import Floats
from stablegd.base.errors import InputError
from stablegd.base.memory import require_memory
from stablegd.tables.codes import NumberCode, TextCode
from stablegd.tables.dtypes import Kind, kind_of, numbers_of, seconds_of, texts_of
from stablegd.tables.spelling import Mask

# Stands in for the neurons' biases.
CONSTANT_INPUT = 0.5
# Text with more than this share of numbers is probably a numeric column with stray words.
_MOSTLY = 0.8

Code = NumberCode | TextCode


@dataclass(frozen=True)
class Encoded:
    """Rows as a network takes them.

    Attributes:
        inputs: (n, d). The last column is the constant.
        unseen: The number of cells with a new category, for each column that has any.
        far_rows: (n,). Whether some number in the row is far outside the training range.
        notices: Sentences on those, and on missing cells in columns that had none.
    """

    inputs: Floats
    unseen: dict[str, int]
    far_rows: Mask
    notices: list[str]


@dataclass(frozen=True)
class Encoder:
    """What was learnt about each column. Column names are strings.

    Attributes:
        codes: The columns in use, in order.
        descriptions: What was done to each column, used or not, in order.
        notices: What was filled in, read as categories or set aside.
        cautions: Those notices that may mean lost information.
    """

    codes: dict[str, Code]
    descriptions: dict[str, str]
    notices: list[str]
    cautions: list[str]

    @classmethod
    def fit(cls, frame: pd.DataFrame, weights: Floats) -> Self:
        """Learn from rows with weights (n,). A whole weight acts as that many copies of its row."""
        if frame.columns.has_duplicates:
            name = frame.columns[frame.columns.duplicated()][0]
            raise InputError(f"Two columns are named {name!r}. Rename or drop one of them.")
        used = weights > 0
        frame = frame.reset_index(drop=True)
        weights = np.asarray(weights[used], np.float64)
        counts = weights if (weights % 1 == 0).all() else np.ones(len(weights))
        encoder = cls({}, {}, [], [])
        for name in frame.columns:
            column = frame[name]
            if column[used].isna().all():
                encoder._set_aside(name, "it is empty")
            elif (kind := kind_of(column[used])) == "text":
                encoder._add_text(column[used], weights, counts)
            else:
                read = seconds_of if kind == "date" else numbers_of
                # Rows without weight are blanked first, so that messages number rows as given.
                values = read(column if used.all() else column.where(used))[used]
                code = NumberCode.fit(kind, values, weights, counts)
                encoder._add_number(name, code, int(np.isnan(values).sum()))
        if not encoder.codes:
            raise InputError(
                f"There is no usable input column. {' '.join(encoder.notices[:5])} "
                "Add a column of numbers or categories that varies."
            )
        return encoder

    @property
    def kinds(self) -> dict[str, Kind]:
        """The kind of each column in use."""
        return {name: code.kind for name, code in self.codes.items()}

    @property
    def blocks(self) -> dict[str, slice]:
        """The inputs that each column in use becomes."""
        edges = pairwise(accumulate((code.width for code in self.codes.values()), initial=0))
        return {name: slice(*ends) for name, ends in zip(self.codes, edges, strict=True)}

    @property
    def n_inputs(self) -> int:
        """d, the constant included."""
        return sum(code.width for code in self.codes.values()) + 1

    def transform(self, frame: pd.DataFrame) -> Encoded:
        """Encode the columns in use, found by name.

        The blocks are scaled together, to a mean squared norm of 1 over the training rows.
        """
        if absent := [name for name in self.codes if name not in frame.columns]:
            raise InputError(f"There is no column {absent[0]!r}, which the model uses. Add it.")
        n, d = len(frame), self.n_inputs
        require_memory(
            8 * n * (d + max(code.width for code in self.codes.values())),
            f"Encoding {n:,} rows as {d:,} inputs",
            "Use fewer rows, or drop columns that have many categories.",
        )
        inputs, far_rows = np.full((n, d), CONSTANT_INPUT), np.zeros(n, bool)
        unseen, far_columns, notices = {}, [], []
        for name, place in self.blocks.items():
            block = self.codes[name].apply(frame[name])
            inputs[:, place] = block.inputs
            far_rows |= block.far
            far_columns += [name] if block.far.any() else []
            if block.unseen.any():
                unseen[name] = int(block.unseen.sum())
                first = str(frame[name].iloc[int(np.argmax(block.unseen))])
                notices.append(
                    f"{name!r} has {unseen[name]:,} cell(s) with a category unseen in training, "
                    f"such as {first!r}. They count as the average category."
                )
            if block.newly_missing.any():
                filling = "average category" if self.codes[name].kind == "text" else "median"
                notices.append(
                    f"{name!r} has {block.newly_missing.sum():,} missing cell(s), and had none in "
                    f"training. They count as the {filling}."
                )
        if far_columns:
            notices.append(
                f"{far_rows.sum():,} row(s) lie far outside the training range of "
                f"{listed(far_columns)}. Their predictions are extrapolations, which the held-out "
                "error and the intervals do not cover."
            )
        inputs[:, :-1] /= math.sqrt(sum(code.variance for code in self.codes.values()))
        return Encoded(inputs, unseen, far_rows, notices)

    def _set_aside(self, name: str, reason: str) -> None:
        self.descriptions[name] = f"Set aside: {reason}."
        self.notices.append(f"Set {name!r} aside: {reason}.")

    def _add_number(self, name: str, code: NumberCode, missing: int) -> None:
        if not code.width:
            return self._set_aside(name, "it is constant")
        self.codes[name] = code
        if code.scale is None:
            self.descriptions[name] = "Constant where present, so only its presence is used."
            self.notices.append(f"Used only whether {name!r} is missing: it is otherwise constant.")
            return None
        what = "A date, read as elapsed time and" if code.kind == "date" else "A number,"
        self.descriptions[name] = f"{what} standardised."
        if missing:
            flag = ", and marked them with an indicator" if code.flagged else ""
            filled = f"Filled {missing:,} missing cell(s)"
            self.descriptions[name] += f" {filled} with the median{flag}."
            self.notices.append(f"{filled} of {name!r} with its median{flag}.")
        return None

    def _add_text(self, column: pd.Series, weights: Floats, counts: Floats) -> None:
        name, texts = str(column.name), texts_of(column)
        code = TextCode.fit(texts, weights, counts)
        if not code.width:
            many = f"{len(set(texts)):,} different texts are too many"
            self._set_aside(name, many if code.pooled else "it is constant")
        else:
            reading = f"{len(code.categories)} categories"
            if "" in code.categories:
                reading += ", one of them for missing cells"
            if code.pooled:
                reading += f", the commonest of {len(set(texts)):,} texts, and one for the rest"
            self.codes[name], self.descriptions[name] = code, f"Read as {reading}."
            self.notices.append(f"Read {name!r} as {reading}.")
        if code.pooled:
            self.cautions.append(self.notices[-1])
        if not isinstance(column.dtype, pd.CategoricalDtype):
            self._look_for_numbers(pd.Series(texts, column.index, name=name), code.pooled)

    def _look_for_numbers(self, texts: pd.Series, too_many: bool) -> None:
        present = texts[texts != ""]
        words = present[pd.to_numeric(present, errors="coerce").isna()]
        if len(words) >= (1 - _MOSTLY) * len(present) or (words.empty and not too_many):
            return
        if words.empty:
            cause = "are numbers stored as text"
        else:
            cause = f"are numbers, but row {words.index[0]} (counting from 0) has {words.iloc[0]!r}"
        caution = (
            f"Most cells of {texts.name!r} {cause}, so it was treated as text. "
            "If it is a quantity, convert it to numbers."
        )
        self.notices.append(caution)
        self.cautions.append(caution)


def listed(names: list[object] | list[str], most: int = 5) -> str:
    """Quote the first few names, and count the others."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more
