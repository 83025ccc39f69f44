"""Turn a DataFrame into a model's inputs, in the same way at training and afterwards."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stablegd.base.arrays import Floats, Indices, Mask
from stablegd.base.errors import DataWarning, ExtrapolationWarning, InputError, Notice
from stablegd.base.memory import require_memory
from stablegd.base.weighted import totals, weighted_median
from stablegd.heldout.target import NumericScale
from stablegd.report.words import listed
from stablegd.tables.dtypes import Kind, are_dates, kind_of, numbers_of, seconds_of, texts_of

# Stands in for the neurons' biases.
CONSTANT_INPUT = 0.5
# Text with more than this share of numbers is probably a numeric column with stray words.
_MOSTLY = 0.8
# The fewest rows that earn missing cells an indicator, or one of too many texts a category.
ENOUGH_ROWS = 5
_MOST_INDICATORS = 100
# A value is far if it lies outside the training range by this share of the range.
_FAR = 0.5
# In standard deviations. Scaled values stop here, so that nothing after them overflows.
_LARGEST = 1e6
# A wild cell is over this many times as far from the median as any cell that is not wild.
_WILD = 7
# Of the cells that differ from the median, at most one or this share are wild, and at least this
# many are not. So the few other values of a column that is mostly zero are left alone.
_WILD_SHARE, _FEWEST_TAME = 0.05, 10


@dataclass(frozen=True, eq=False)
class Encoded:
    """Rows as a fitted estimator takes them. Pass them to its methods in place of X.

    Attributes:
        inputs: (n, d). Scaled numbers and centred indicators, and last a constant.
        far_rows: (n,). Whether some number in the row is far outside the training range.
        notices: Warnings of far rows, of unseen categories, and of missing cells in columns that
            had none.
        encoder: What encoded the rows. An estimator refuses those of another encoding.
    """

    inputs: Floats
    far_rows: Mask
    notices: list[Notice]
    encoder: Encoder


@dataclass(frozen=True)
class Block:
    """A column's inputs (n, width), and masks of the cells that training did not prepare for."""

    inputs: Floats
    newly_missing: Mask
    unseen: Mask
    far: Mask
    wild: Mask


@dataclass(frozen=True)
class NumberEncoder:
    """A scaled number, then a centred indicator of missing cells. Either may be absent.

    Attributes:
        missing: The missing cells' share of the training weight.
        scale: None if the cells that were present were all equal.
        wild_margin: If training had wild cells, a value further than this outside [low, high]
            counts as the median. Otherwise None, and no value does.
    """

    kind: Kind
    low: float
    median: float
    high: float
    scale: NumericScale | None
    missing: float
    flagged: bool
    wild_margin: float | None = None

    @classmethod
    def fit(cls, kind: Kind, values: Floats, weights: Floats, counts: Floats) -> Self:
        """Learn from values, not all missing. `counts` are the rows that each stands for."""
        missing = np.isnan(values)
        least, most, margin = _tame_range(values[~missing], counts[~missing])
        tame = (least <= values) & (values <= most)
        median = weighted_median(values[tame], weights[tame])
        distinct, place = np.unique(np.where(tame, values, median), return_inverse=True)
        low, high = float(distinct[0]), float(distinct[-1])
        scale = None
        if _varies(low, high):
            scale = NumericScale.standard(distinct, totals(place, weights))
        present, absent = totals(missing.astype(np.intp), weights, 2)
        flagged = bool(min(counts[missing].sum(), counts[~missing].sum()) >= ENOUGH_ROWS)
        share = float(absent / (present + absent))
        return cls(kind, low, median, high, scale, share, flagged, margin)

    @property
    def width(self) -> int:
        return (self.scale is not None) + self.flagged

    @property
    def variance(self) -> float:
        """The block's mean squared norm over the training rows."""
        return (self.scale is not None) + self.flagged * self.missing * (1 - self.missing)

    def wild(self, values: Floats) -> Mask:
        """Say which values are taken for mistakes."""
        margin = math.inf if self.wild_margin is None else self.wild_margin
        return (values < self.low - margin) | (values > self.high + margin)

    def apply(self, column: pd.Series) -> Block:
        values = seconds_of(column) if self.kind == "date" else numbers_of(column)
        missing, nothing = np.isnan(values), np.zeros(len(values), bool)
        parts, far, wild = [], nothing, self.wild(values)
        if self.scale is not None:
            with np.errstate(over="ignore"):
                scaled = self.scale.apply(np.where(missing | wild, self.median, values))
            parts.append(np.clip(scaled, -_LARGEST, _LARGEST))
            margin = _FAR * (self.high - self.low)
            far = (values < self.low - margin) | (values > self.high + margin)
        if self.flagged:
            parts.append(missing - self.missing)
        newly_missing = nothing if self.missing else missing
        return Block(np.column_stack(parts), newly_missing, nothing, far, wild)


@dataclass(frozen=True)
class TextEncoder:
    """An indicator for each category, where "" is that of missing cells.

    Indicators are centred and not scaled, or a rare category would make its rows very long. An
    unseen text is all zeros, which is the average of the training rows.

    Attributes:
        shares: Each category's share of the training weight. If there is one more share than
            there are categories, the last indicator pools every other text.
    """

    categories: tuple[str, ...]
    shares: tuple[float, ...]
    kind: Kind = "text"

    @classmethod
    def fit(cls, texts: NDArray[Any], weights: Floats, counts: Floats) -> Self:
        """Keep every text or, if they are too many, the commonest."""
        distinct, place = np.unique(texts, return_inverse=True)
        masses, sizes = totals(place, weights), np.bincount(place, counts)
        kept = np.ones(len(distinct), bool)
        if len(distinct) > max(2, min(_MOST_INDICATORS, sizes.sum() / 2)):
            kept = sizes >= ENOUGH_ROWS
            kept[np.argsort(-sizes, kind="stable")[_MOST_INDICATORS:]] = False
        pooled = [] if kept.all() else [masses[~kept].sum()]
        shares = np.append(masses[kept], pooled) / masses.sum()
        return cls(tuple(distinct[kept]), tuple(shares.tolist()))

    @property
    def pooled(self) -> bool:
        return len(self.shares) > len(self.categories)

    @property
    def width(self) -> int:
        return len(self.shares) if len(self.shares) > 1 else 0

    @property
    def variance(self) -> float:
        """The block's mean squared norm over the training rows."""
        return sum(share * (1 - share) for share in self.shares)

    def apply(self, column: pd.Series) -> Block:
        texts, size = texts_of(column), len(self.categories)
        numbers = {category: number for number, category in enumerate(self.categories)}
        place = np.array([numbers.get(text, size) for text in texts], np.intp)
        table = np.vstack([np.eye(self.width) - self.shares, np.zeros(self.width)])
        unknown, missing = place == self.width, texts == ""
        nothing = np.zeros_like(unknown)
        return Block(table[place], unknown & missing, unknown & ~missing, nothing, nothing)


@dataclass(frozen=True)
class Encoder:
    """What was learnt about each column. Column names are strings.

    Attributes:
        columns: The columns in use, in order.
        descriptions: What was done to each column, used or not, in order.
        notices: What was filled in, read as categories or set aside. Those that may mean lost
            information are `DataWarning`s.
    """

    columns: dict[str, NumberEncoder | TextEncoder]
    descriptions: dict[str, str]
    notices: list[Notice]

    @classmethod
    def fit(cls, frame: pd.DataFrame, weights: Floats) -> Self:
        """Learn from rows with weights (n,). A whole weight acts as that many copies of its row."""
        _require_distinct_names(frame)
        used = weights > 0
        given, frame = frame, frame.reset_index(drop=True)
        weights = np.asarray(weights[used], np.float64)
        counts = weights if (weights % 1 == 0).all() else np.ones(len(weights))
        encoder = cls({}, {}, [])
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
                coder = NumberEncoder.fit(kind, values, weights, counts)
                encoder._add_number(name, coder, int(np.isnan(values).sum()))
                if (wild := coder.wild(values)).any():
                    encoder._note_wild(given[name], np.flatnonzero(used)[wild])
        if not encoder.columns:
            raise InputError(
                f"There is no usable input column. {' '.join(map(str, encoder.notices[:5]))} "
                "Add a column of numbers or categories that varies."
            )
        return encoder

    @property
    def kinds(self) -> dict[str, Kind]:
        """The kind of each column in use."""
        return {name: coder.kind for name, coder in self.columns.items()}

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
        return columns, scaled[columns] & (np.diff(columns, prepend=-1) > 0)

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
        if absent := [name for name in self.columns if name not in frame.columns]:
            raise InputError(f"There is no column {absent[0]!r}, which the model uses. Add it.")
        n, d = len(frame), self.n_inputs
        require_memory(
            8 * n * (d + max(coder.width for coder in self.columns.values())),
            f"Encoding {n:,} rows as {d:,} inputs",
            "Use fewer rows, or drop columns that have many categories.",
        )
        inputs, far_rows = np.full((n, d), CONSTANT_INPUT), np.zeros(n, bool)
        far_columns, notices = [], list[Notice]()
        for name, place in self.blocks.items():
            block = self.columns[name].apply(frame[name])
            inputs[:, place] = block.inputs
            far_rows |= block.far
            far_columns += [name] if block.far.any() else []
            if block.unseen.any():
                first = str(frame[name].iloc[int(np.argmax(block.unseen))])
                text = (
                    f"{name!r} has {block.unseen.sum():,} cell(s) with a category unseen in "
                    f"training, such as {first!r}. They count as the average category."
                )
                notices.append(ExtrapolationWarning(text))
            if block.wild.any():
                notices.append(_wild_warning(frame[name], np.flatnonzero(block.wild)))
            if block.newly_missing.any():
                filling = "average category" if self.columns[name].kind == "text" else "median"
                text = (
                    f"{name!r} has {block.newly_missing.sum():,} missing cell(s), and had none in "
                    f"training. They count as the {filling}."
                )
                notices.append(DataWarning(text))
        if far_columns:
            text = (
                f"{far_rows.sum():,} row(s) lie far outside the training range of "
                f"{listed(far_columns)}. Their predictions are extrapolations, which the held-out "
                "error and the intervals do not cover."
            )
            notices.append(ExtrapolationWarning(text))
        inputs[:, :-1] /= self.norm
        return Encoded(inputs, far_rows, notices, self)

    def _set_aside(self, name: str, reason: str, kind: type[Notice] = Notice) -> None:
        self.descriptions[name] = f"Set aside: {reason}."
        self.notices.append(kind(f"Set {name!r} aside: {reason}."))

    def _add_number(self, name: str, coder: NumberEncoder, missing: int) -> None:
        if not coder.width:
            return self._set_aside(name, "it is constant")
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

    def _note_wild(self, column: pd.Series, rows: Indices) -> None:
        replaced = f" Replaced {len(rows):,} cell(s) far beyond all others with the median."
        self.descriptions[str(column.name)] += replaced
        self.notices.append(_wild_warning(column, rows))

    def _add_text(self, column: pd.Series, weights: Floats, counts: Floats) -> None:
        name, texts = str(column.name), texts_of(column)
        coder = TextEncoder.fit(texts, weights, counts)
        kind = DataWarning if coder.pooled else Notice
        if not coder.width:
            many = f"{len(set(texts)):,} different texts are too many"
            self._set_aside(name, many if coder.pooled else "it is constant", kind)
        else:
            reading = f"{len(coder.categories)} categories"
            if "" in coder.categories:
                reading += ", one of them for missing cells"
            if coder.pooled:
                reading += f", the commonest of {len(set(texts)):,} texts, and one for the rest"
            self.columns[name], self.descriptions[name] = coder, f"Read as {reading}."
            self.notices.append(kind(f"Read {name!r} as {reading}."))
        if not isinstance(column.dtype, pd.CategoricalDtype):
            cells = pd.Series(texts, column.index, name=name)
            self._look_for_numbers(cells, coder.pooled)
            self._look_for_dates(cells)

    def _look_for_dates(self, texts: pd.Series) -> None:
        present = texts[texts != ""]
        words = present[~are_dates(present)]
        if 0 < len(words) < (1 - _MOSTLY) * len(present):
            caution = (
                f"Most cells of {texts.name!r} are dates, but row {words.index[0]} (counting from "
                f"0) has {words.iloc[0]!r}, so it was treated as text. Correct the cell, or mark "
                "it as missing."
            )
            self.notices.append(DataWarning(caution))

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
        self.notices.append(DataWarning(caution))


def _varies(low: float, high: float) -> bool:
    # 0.1 + 0.2 and 0.3 differ only by rounding, which scaling would blow up.
    return bool(high - low > 4 * np.spacing(max(-low, high)))


def _tame_range(values: Floats, counts: Floats) -> tuple[float, float, float | None]:
    """Return the range of the values that are not wild and, if any are, a margin that they exceed.

    Walk outwards from the median. The last few values are wild if the distance jumps many times
    over to reach them. The longer the tail already is, the larger that jump must be, which spares
    a column that is merely skewed.
    """
    distinct, place = np.unique(values, return_inverse=True)
    sizes = totals(place, counts)
    median = weighted_median(distinct, sizes)
    others = distinct != median
    if sizes[others].sum() > _FEWEST_TAME:
        with np.errstate(over="ignore"):
            order = np.argsort(np.abs(distinct[others] - median), kind="stable")
            outwards, sizes = distinct[others][order], sizes[others][order]
            distances, within = np.abs(outwards - median), np.cumsum(sizes)
            lows = np.minimum.accumulate(np.minimum(outwards, median))
            highs = np.maximum.accumulate(np.maximum(outwards, median))
            tails = distances / min(weighted_median(distances, sizes), np.finfo(np.float64).max)
            jumps = np.maximum(_WILD, tails / 3) * distances
        few = within[-1] - within <= max(1, _WILD_SHARE * within[-1])
        cuts = (few & (within >= _FEWEST_TAME))[:-1] & (distances[1:] > jumps[:-1])
        for cut in np.flatnonzero(cuts):
            if _varies(low := float(lows[cut]), high := float(highs[cut])):
                return low, high, (_WILD - 1) * float(distances[cut])
    return float(distinct[0]), float(distinct[-1]), None


def _wild_warning(column: pd.Series, rows: Indices, most: int = 3) -> DataWarning:
    # The reader's frames are indexed by the file's lines.
    from_file = column.index.name == "line"
    places = [f"on line {column.index[r]}" if from_file else f"in row {r}" for r in rows[:most]]
    cells = ", ".join(f"{column.iloc[r]} {at}" for r, at in zip(rows, places, strict=False))
    cells += "" if from_file else " (counting from 0)"
    more = f" and {len(rows) - most:,} more" if len(rows) > most else ""
    return DataWarning(
        f"{column.name!r} has {cells}{more}, far beyond its other values in training. Such a cell "
        "counts as the median. Correct it or, if it is right, give the column on a log scale."
    )


def _require_distinct_names(frame: pd.DataFrame) -> None:
    if frame.columns.has_duplicates:
        name = frame.columns[frame.columns.duplicated()][0]
        raise InputError(f"Two columns are named {name!r}. Rename or drop one of them.")
