"""Turn a DataFrame into a model's inputs, in the same way at training and afterwards."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Any, Self

import numpy as np
import pandas as pd

from stablegd.base.arrays import Floats, Indices, Mask
from stablegd.base.errors import DataWarning, ExtrapolationWarning, InputError, Notice
from stablegd.base.memory import require_memory
from stablegd.estimators.encoding.columns import BLANK, CYCLES, UNSEEN, NumberEncoder, TextEncoder
from stablegd.estimators.encoding.taming import Taming, choose_taming, find_extremes
from stablegd.estimators.encoding.values import date_order, numbers_of, seconds_of
from stablegd.estimators.encoding.words import WordsEncoder
from stablegd.heldout.copies import row_ids
from stablegd.heldout.indexing import take_rows
from stablegd.report.words import listed
from stablegd.tables.dtypes import Kind, kind_of, texts_of
from stablegd.tables.identifiers import IDENTIFIER, ROW_NUMBER, names_an_id

# Stands in for the neurons' biases.
CONSTANT_INPUT = 0.5
# Of more columns with extreme values, the later ones are tamed on the log scale without a trial.
_MOST_TRIED = 8
_RECURRING = 3


class ExtremeValueWarning(DataWarning):
    """It quotes training cells, so a file that holds no rows leaves it out."""


@dataclass(frozen=True, eq=False)
class Encoded:
    """Rows as a fitted estimator takes them. Pass them to its methods in place of X.

    Attributes:
        inputs: (n, d). Scaled numbers and centred indicators, and last a constant.
        far_rows: (n,). Whether some number in the row is far outside the training range.
        novelty: (n, columns in use). It is not 0 where `new_ground` names the cell.
        notices: Warnings of far rows, of unseen categories, and of missing cells in columns that
            had none.
        encoder: What encoded the rows. An estimator refuses those of another encoding.
        given: X as it was given, if the estimator has `members` that take it so.
    """

    inputs: Floats
    far_rows: Mask
    novelty: Floats
    notices: list[Notice]
    encoder: Encoder
    given: Any = None

    def __getitem__(self, rows: Any) -> Self:
        parts = self.inputs[rows], self.far_rows[rows], self.novelty[rows]
        given = (
            None if self.given is None else take_rows(self.given, np.arange(len(self.inputs))[rows])
        )
        return type(self)(*parts, self.notices, self.encoder, given)

    @property
    def new_ground(self) -> list[str]:
        """For each row, why training did not prepare for it, or "". Its interval is then wider."""
        reasons: list[list[str]] = [[] for _ in self.novelty]
        columns = list(self.encoder.columns.items())
        for row, place in np.argwhere(self.novelty).tolist():
            (name, coder), novelty = columns[place], float(self.novelty[row, place])
            why = {BLANK: "is blank", UNSEEN: "is unseen"}.get(novelty)
            if (
                why is None
                and getattr(coder, "dated", False)
                and self.inputs[row, self.encoder.blocks[name].start] > 0
            ):
                why = "is past the last date"
            reasons[row].append(f"{name} {why or 'is far outside the training range'}")
        return ["; ".join(texts) for texts in reasons]


@dataclass(frozen=True)
class Encoder:
    """What was learnt about each column. Column names are strings.

    Attributes:
        columns: The columns in use, in order.
        descriptions: What was done to each column, used or not, in order.
        notices: What was filled in, read as categories or set aside. Those that may mean lost
            information are `DataWarning`s.
        slips: The training rows with an extreme value that their target does not follow.
    """

    columns: dict[str, NumberEncoder | TextEncoder | WordsEncoder]
    descriptions: dict[str, str]
    notices: list[Notice]
    slips: list[int] = field(default_factory=list)

    @classmethod
    def fit(
        cls,
        frame: pd.DataFrame,
        weights: Floats,
        y: Floats | None = None,
        aside: Mapping[str, str] | None = None,
    ) -> Self:
        """Learn from rows with weights (n,). A whole weight acts as that many copies of its row.

        Args:
            y: (n, k). Its held-out error chooses how far extreme values are tamed.
            aside: The columns not to use, each with the reason.
        """
        _require_distinct_names(frame)
        used, aside = weights > 0, aside or {}
        given, frame = frame, frame.reset_index(drop=True)
        weights = np.asarray(weights[used], np.float64)
        counts = weights if (weights % 1 == 0).all() else np.ones(len(weights))
        encoder, extreme = cls({}, {}, []), dict[str, tuple[NumberEncoder, Taming, Floats]]()
        for name in frame.columns:
            column = frame[name]
            if name in aside or column[used].isna().all():
                why = aside.get(name, "it is empty")
                # A count of the rows may be meant as an input.
                counts_rows = why in (ROW_NUMBER, IDENTIFIER) and not names_an_id(name)
                doubtful = counts_rows and kind_of(column) == "number"
                encoder.set_aside(
                    name, why + ". See `keep`" * doubtful, DataWarning if doubtful else Notice
                )
            elif (kind := kind_of(column[used])) == "text":
                encoder._add_text(column[used], weights, counts)
            else:
                # Rows without weight are blanked first, so that messages number rows as given.
                cells = column if used.all() else column.where(used)
                order = date_order(cells) if kind == "date" else None
                values = (seconds_of(cells, order) if kind == "date" else numbers_of(cells))[used]
                present = ~np.isnan(values)
                taming = find_extremes(values[present], counts[present])
                coder = NumberEncoder.fit(kind, values, weights, counts, taming, order)
                encoder._add_number(name, coder, int((~present).sum()))
                extreme |= {} if taming is None else {name: (coder, taming, values)}
        for place, (name, (coder, strongest, values)) in enumerate(extreme.items()):
            taming, slips = replace(strongest, form="log"), values[:0]
            if y is not None and place < _MOST_TRIED:
                inputs, present = encoder.transform(frame[used]).inputs, ~np.isnan(values)
                # Distinct and sorted, so that neither copies nor the rows' order can matter
                rows = np.unique(row_ids(inputs, y[used])[present], return_index=True)[1]
                others = np.delete(inputs, encoder.blocks[name], axis=1)[present]
                taming, slips = choose_taming(
                    strongest, values[present][rows], others[rows], y[used][present][rows]
                )
                encoder.slips.extend(np.flatnonzero(used)[np.isin(values, slips)].tolist())
            coder = NumberEncoder.fit(coder.kind, values, weights, counts, taming, coder.order)
            # Where extreme values are too few to expect more, the next is new ground.
            followed = strongest.beyond(values) & ~np.isin(values, slips)
            if taming is not None and counts[followed].sum() < _RECURRING:
                coder = replace(coder, low=strongest.low, high=strongest.high)
            encoder.columns[name] = coder
            encoder._note_extremes(
                given[name], np.flatnonzero(used)[strongest.beyond(values)], taming
            )
        return encoder

    @property
    def kinds(self) -> dict[str, Kind]:
        """The kind of each column in use."""
        return {name: c.kind for name, c in self.columns.items() if name == self.source_of(name)}

    def source_of(self, name: str) -> str:
        """Return the table's column that one in use is read from. It is mostly that one itself."""
        return getattr(self.columns[name], "source", None) or name

    def use(self, name: str, coder: NumberEncoder | WordsEncoder, text: str) -> None:
        """Add a column, or read one in another way."""
        source = getattr(coder, "source", None)
        self._forget(name)
        self.descriptions[source or name] = (
            f"{self.descriptions[source]} {text}" if source else text
        )
        self.columns[name] = coder
        self.notices.append(Notice(text))

    def _forget(self, name: str) -> None:
        said = f"Set {name!r} aside", f"Read {name!r} as"
        self.notices[:] = [notice for notice in self.notices if not str(notice).startswith(said)]

    @property
    def blocks(self) -> dict[str, slice]:
        """The inputs that each column in use becomes."""
        edges = pairwise(accumulate((coder.width for coder in self.columns.values()), initial=0))
        return {name: slice(*ends) for name, ends in zip(self.columns, edges, strict=True)}

    @property
    def sources(self) -> tuple[Indices, Mask]:
        """For each input but the constant, its column's place, and whether it is a number."""
        coders = list(self.columns.values())
        columns = np.repeat(np.arange(len(coders)), [coder.width for coder in coders])
        scaled = np.array([getattr(coder, "scale", None) is not None for coder in coders])
        words = np.array([isinstance(coder, WordsEncoder) for coder in coders])
        return columns, words[columns] | (scaled[columns] & (np.diff(columns, prepend=-1) > 0))

    @property
    def n_inputs(self) -> int:
        """d, the constant included."""
        return sum(coder.width for coder in self.columns.values()) + 1

    @property
    def norm(self) -> float:
        """The root mean squared norm of the blocks over the training rows, before scaling."""
        return math.sqrt(sum(coder.variance for coder in self.columns.values()))

    def transform(self, frame: pd.DataFrame) -> Encoded:
        """Encode the columns in use, found by name.

        The blocks are scaled together, to a mean squared norm of 1 over the training rows.
        """
        _require_distinct_names(frame)
        if not self.columns:
            raise InputError(
                f"There is no usable input column. {' '.join(map(str, self.notices[:5]))} "
                "Add a column of numbers or categories that varies."
            )
        if absent := [name for name in self.kinds if name not in frame.columns]:
            raise InputError(f"There is no column {absent[0]!r}, which the model uses. Add it.")
        n, d = len(frame), self.n_inputs
        require_memory(
            8 * n * (d + max(coder.width for coder in self.columns.values())),
            f"Encoding {n:,} rows as {d:,} inputs",
            "Use fewer rows, or drop columns that have many categories.",
        )
        inputs, far_rows = np.full((n, d), CONSTANT_INPUT), np.zeros(n, bool)
        novelty, far_columns, notices = np.zeros((n, len(self.columns))), [], list[Notice]()
        for place, (name, block) in enumerate(self.blocks.items()):
            coder, cells = self.columns[name], frame[self.source_of(name)]
            inputs[:, block], novelty[:, place] = coder.apply(cells)
            if isinstance(coder, NumberEncoder) and (outside := novelty[:, place] > 0).any():
                far_rows |= (far := outside & coder.far(coder.read(cells)))
                far_columns += [name] if far.any() else []
            if (unseen := novelty[:, place] == UNSEEN).any():
                text = (
                    f"{name!r} has {unseen.sum():,} cell(s) with a category unseen in training, "
                    f"such as {str(cells.iloc[int(unseen.argmax())])!r}."
                ) + " They count as the average category." * (coder.kind == "text")
                if isinstance(coder, WordsEncoder):
                    text = f"{name!r} has {unseen.sum():,} text(s) with hardly a familiar word."
                notices.append(ExtrapolationWarning(text))
            never = "" not in getattr(coder, "categories", ()) and not getattr(coder, "missing", 0)
            if never and (blank := np.count_nonzero(novelty[:, place] == BLANK)):
                text = (
                    f"{name!r} has {blank:,} missing cell(s), and had none in training. They count "
                    f"as the {'average category' if coder.kind == 'text' else 'median'}. If it "
                    "will not be known for new rows, fit without it."
                )
                notices.append(DataWarning(text))
            if getattr(coder, "part", None) == "hour" and n > 1:
                assert isinstance(coder, NumberEncoder)
                if not (seconds_of(cells, coder.order) % CYCLES["hour"][0]).any():
                    text = (
                        f"{self.source_of(name)!r} has no time of day, so every row counts as "
                        "midnight, and the model uses the hour. Give the times."
                    )
                    notices.append(DataWarning(text))
        if far_columns:
            text = (
                f"{far_rows.sum():,} row(s) lie far outside the training range of "
                f"{listed(far_columns)}. Their predictions are extrapolations, which the held-out "
                "error does not cover."
            )
            notices.append(ExtrapolationWarning(text))
        inputs[:, :-1] /= self.norm
        return Encoded(inputs, far_rows, novelty, notices, self)

    def set_aside(self, name: str, reason: str, kind: type[Notice] = Notice) -> None:
        if name in self.descriptions:
            self._forget(name)
        self.descriptions[name] = f"Set aside: {reason}."
        self.notices.append(kind(f"Set {name!r} aside: {reason}."))

    def _add_number(self, name: str, coder: NumberEncoder, missing: int) -> None:
        if not coder.width:
            return self.set_aside(name, "it is constant")
        self.columns[name] = coder
        if coder.scale is None:
            self.descriptions[name] = "Constant where present, so only its presence is used."
            self.notices.append(
                Notice(f"Used only whether {name!r} is missing: it is otherwise constant.")
            )
            return None
        what = "A date, read as elapsed time and" if coder.kind == "date" else "A number,"
        self.descriptions[name] = f"{what} standardised."
        if missing:
            flag = ", and marked them with an indicator" if coder.flagged else ""
            filled = f"Filled {missing:,} missing cell(s)"
            self.descriptions[name] += f" {filled} with the median{flag}."
            self.notices.append(Notice(f"{filled} of {name!r} with its median{flag}."))
        return None

    def _note_extremes(self, column: pd.Series, rows: Indices, taming: Taming | None) -> None:
        # The reader's frames are indexed by the file's lines.
        from_file, shown = column.index.name == "line", rows[:3]
        places = [f"on line {column.index[r]}" if from_file else f"in row {r}" for r in shown]
        cells = ", ".join(f"{column.iloc[r]} {at}" for r, at in zip(shown, places, strict=True))
        cells += "" if from_file else " (counting from 0)"
        cells += f" and {len(rows) - len(shown):,} more" if len(rows) > len(shown) else ""
        done = "used as they are, since the target follows them"
        if taming is not None:
            done = "drawn in towards the rest, in their order"
        self.descriptions[str(column.name)] += f" {len(rows):,} extreme cell(s) are {done}."
        text = (
            f"{column.name!r} has {cells}, far beyond its other values. Check that this is no "
            f"slip. Such values are {done}."
        )
        if count := len(set(self.slips).intersection(rows.tolist())):
            text += (
                f" The target does not follow {count:,} of them, so their rows count neither in "
                "training nor in the error."
            )
        self.notices.append(ExtremeValueWarning(text))

    def _add_text(self, column: pd.Series, weights: Floats, counts: Floats) -> None:
        name, texts = str(column.name), texts_of(column)
        coder = TextEncoder.fit(texts, weights, counts)
        kind = DataWarning if coder.pooled else Notice
        if not coder.width:
            many = f"{len(set(texts)):,} different texts are too many"
            self.set_aside(name, many if coder.pooled else "it is constant", kind)
        else:
            reading = f"{len(coder.categories)} categories"
            if "" in coder.categories:
                reading += ", one of them for missing cells"
            if coder.pooled:
                reading += f", the commonest of {len(set(texts)):,} texts, and one for the rest"
            self.columns[name], self.descriptions[name] = coder, f"Read as {reading}."
            self.notices.append(kind(f"Read {name!r} as {reading}."))


def _require_distinct_names(frame: pd.DataFrame) -> None:
    if frame.columns.has_duplicates:
        name = frame.columns[frame.columns.duplicated()][0]
        raise InputError(f"Two columns are named {name!r}. Rename or drop one of them.")
