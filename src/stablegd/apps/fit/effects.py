"""The direction and shape of a column's effect: the model's partial dependence on it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stablegd.apps.fit.importance import input_numbers, predict_swapped
from stablegd.base.arrays import Floats, Indices
from stablegd.estimators.encoding.columns import NumberEncoder, TextEncoder
from stablegd.estimators.encoding.encoder import Encoded
from stablegd.estimators.encoding.words import WordsEncoder
from stablegd.estimators.fitted import Fitted
from stablegd.heldout.result import HeldOut
from stablegd.tables.dtypes import Kind, texts_of

_MOST_EFFECTS, _MOST_CATEGORIES, _ROWS = 6, 8, 50
_QUANTILES = np.linspace(0.02, 0.98, 13)
# A main column has at least this share of the largest rise.
_MAIN = 0.02
# A turn of less than this share of a curve's range is not remarked on.
_RIPPLE = 0.15


@dataclass(frozen=True)
class Effect:
    """The mean prediction over a sample of rows, when all are given each value of a column.

    Attributes:
        columns: That column, and then the correlated ones that were moved with it.
        values: Numbers, dates in seconds since 1970, or categories by falling prediction.
        predictions: In the target's units, or the probability of the class `label`.
    """

    columns: list[str]
    kind: Kind
    values: list[Any]
    predictions: list[float]
    label: str | None

    @property
    def shape(self) -> str:
        """What the prediction does, in a few words."""
        if self.kind == "text":
            highest, lowest = (repr(self.values[end] or "missing") for end in (0, -1))
            return f"is highest for {highest} and lowest for {lowest}"
        moves = _moves(np.array(self.predictions))
        if len(moves) > 2:
            return "goes up and down"
        return ", then ".join(moves) or "is flat"


def main_effects(
    fitted: Fitted,
    held: HeldOut,
    encoded: Encoded,
    frame: pd.DataFrame,
    joint: pd.DataFrame,
    rare: int | None,
) -> list[Effect]:
    """Return the effects of the first few sets in `joint`, from the encoded and given rows."""
    generator, places = np.random.default_rng(fitted.seed), input_numbers(fitted)
    rows, effects = _typical_rows(held), []
    for columns in main_sets(joint)[:_MOST_EFFECTS]:
        coder = fitted.encoder.columns[columns[0]]
        if isinstance(coder, WordsEncoder):
            continue
        kind, cells = coder.kind, _cells(frame[fitted.encoder.source_of(columns[0])], coder)
        values, source_rows = _grid(cells, kind, len(columns) > 1, len(rows), generator)
        if len(values) < 2:
            continue
        block = np.concatenate([places[name] for name in columns])
        outputs, label = _held_out_swapped(fitted, encoded, rows, source_rows, block), None
        if fitted.target.classes is None:
            curve = fitted.target.in_units(outputs[..., 0].mean(axis=1))
        else:
            curves = np.array([held.target.probabilities(one).mean(axis=0) for one in outputs])
            shown = rare if curves.shape[1] == 2 else np.ptp(curves, axis=0).argmax()
            curve, label = curves[:, shown], str(fitted.target.classes[shown])
        order = np.argsort(-curve, kind="stable") if kind == "text" else np.arange(len(curve))
        effects.append(Effect(columns, kind, values[order].tolist(), curve[order].tolist(), label))
    return effects


def main_sets(joint: pd.DataFrame) -> list[list[str]]:
    """Return the sets of columns whose rise is neither slight nor within the shuffles' scatter."""
    joint = joint[~joint["screened_out"]]
    least = np.maximum(joint["deviation"], _MAIN * joint["rise"].abs().max())
    return list(joint["columns"][joint["rise"] > least])


def _held_out_swapped(
    fitted: Fitted, encoded: Encoded, rows: Indices, source_rows: Indices, block: Indices
) -> Floats:
    """Predict rows (r,) with a block from source_rows (s, r), by models that never saw the rows.

    A model that has learnt a row by heart would hardly react to one changed column.
    """
    folds = fitted.folds.of_row[fitted.distinct_of_row[rows]]
    outputs = np.empty((*source_rows.shape, fitted.outputs.shape[1]))
    for fold in np.unique(folds):
        own = folds == fold
        swaps = predict_swapped(
            fitted.predictor.by_fold[fold], encoded, rows[own], source_rows[:, own], [block]
        )
        outputs[:, own] = next(swaps)
    return outputs


def _cells(column: pd.Series, coder: NumberEncoder | TextEncoder) -> NDArray[Any]:
    """Return texts, or numbers with NaN for any that are missing, or rare and extreme."""
    if isinstance(coder, TextEncoder):
        return texts_of(column)
    values = coder.read(column)
    return np.where(coder.far(values), np.nan, values)


def _typical_rows(held: HeldOut) -> Indices:
    """Choose rows evenly by their prediction. A random few would shift every curve up or down."""
    order = held.rows[np.lexsort([held.outputs[:, 0], held.outputs.argmax(axis=1)])]
    count = min(_ROWS, len(order))
    return np.asarray(order[((np.arange(count) + 0.5) * len(order) / count).astype(np.intp)])


def _grid(
    cells: NDArray[Any], kind: Kind, joint: bool, count: int, generator: np.random.Generator
) -> tuple[NDArray[Any], Indices]:
    """Choose values of a column, and for each of them `count` rows that have it.

    Columns that move together come from the rows nearest to the value, so no impossible mix of
    them is predicted. The value is then the mean over those rows.
    """
    if kind == "text":
        texts, sizes = np.unique(cells, return_counts=True)
        values = texts[np.argsort(-sizes, kind="stable")[:_MOST_CATEGORIES]]
        return values, np.array(
            [generator.choice(np.flatnonzero(cells == v), count) for v in values]
        )
    present = np.flatnonzero(~np.isnan(cells))
    values = np.unique(cells[present])
    if len(values) > len(_QUANTILES):
        values = np.unique(np.quantile(cells[present], _QUANTILES, method="nearest"))
    reach, source_rows = len(present) // (2 * len(_QUANTILES)) if joint else 0, []
    for value in values:
        distances = np.abs(cells[present] / 2 - value / 2)
        near = present[distances <= np.partition(distances, reach)[reach]]
        source_rows.append(generator.choice(near, count))
    if joint:
        values = (cells[source_rows] / count).sum(axis=1)
    return np.sort(values), np.array(source_rows)[np.argsort(values, kind="stable")]


def _moves(curve: Floats) -> list[str]:
    """List the curve's rises and falls, leaving out ripples."""
    least, moves = _RIPPLE * curve.max() - _RIPPLE * curve.min(), list[str]()
    low = high = curve[0]
    for value in curve:
        low, high = min(low, value), max(high, value)
        for move, size in (("rises", value - low), ("falls", high - value)):
            if size > least and moves[-1:] != [move]:
                moves.append(move)
                low = high = value
                break
    return moves
