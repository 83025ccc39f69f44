"""Which columns a model relies on: the rise in held-out error when they are shuffled."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats
from scipy.cluster import hierarchy

from stablegd.apps.baselines import correlations
from stablegd.base.arrays import Floats, Indices, chunks
from stablegd.estimators.encoding.encoder import Encoded
from stablegd.estimators.fitted import Fitted
from stablegd.estimators.predictor import Function, Inputs, Predictor
from stablegd.heldout.result import HeldOut
from stablegd.heldout.target import Target

STRONG_CORRELATION = 0.8
# Work is counted in neurons evaluated, not in seconds, so that results are reproducible.
_BUDGET = 100_000_000
# A small table is quick to fit, so its shuffles get less.
_LEAST_FOR_A_COLUMN, _FOR_A_PAIR_OF_ROWS = 1_000_000, 3
_COST_OF_A_CALL = 3000
_MOST_REPEATS, _FEWEST_REPEATS = 10, 3
_FEWEST_ROWS = 50
# Of a table with more columns than the first, as many as the second are shuffled one by one.
_WIDE, _SCREENED = 200, 40
_ROWS_FOR_CORRELATION = 2000


class Importance(NamedTuple):
    """`Assessment`'s `importance` and `joint_importance`, and the rows and repeats behind them."""

    alone: pd.DataFrame
    joint: pd.DataFrame
    rows: int
    repeats: int


def measure_importance(fitted: Fitted, held: HeldOut, encoded: Encoded) -> Importance:
    """Shuffle each column of the training rows, and each set of correlated columns."""
    names, places = list(fitted.encoder.blocks), input_numbers(fitted)
    encoded, target, outputs = encoded[held.rows], held.target, held.outputs
    inputs, folds = encoded.inputs, held.folds.of_row[held.rows]
    chosen = names if len(names) <= _WIDE else _screen(inputs, outputs, places)
    sets = correlated_sets(inputs, {name: places[name] for name in chosen})
    if rest := tuple(name for name in names if name not in chosen):
        sets.append(rest)
    shuffles = list(dict.fromkeys([*((name,) for name in chosen), *sets]))
    slices = fitted.encoder.blocks
    blocks = [np.concatenate([places[n] for n in s]) if s[1:] else slices[s[0]] for s in shuffles]
    count, intact, shuffled = shuffle_columns(
        fitted.predictor, folds, encoded, outputs, target, blocks, fitted.seed
    )
    unit, rises = 1.0, shuffled - intact
    if target.scale is not None:
        unit, rises = target.scale.spread, np.sqrt(2 * shuffled) - np.sqrt(2 * intact)
    found = pd.DataFrame(
        {"rise": unit * rises.mean(axis=1), "deviation": unit * rises.std(axis=1, ddof=1)}
    )
    alone = found[: len(chosen)].set_axis(chosen).reindex(pd.Index(names, name="column"))
    alone = alone.sort_values("rise", ascending=False, kind="stable")
    joint = found.iloc[[shuffles.index(together) for together in sets]].copy()
    joint.insert(0, "columns", pd.Series([list(together) for together in sets], joint.index))
    joint["screened_out"] = [together is rest for together in sets]
    joint = joint.sort_values("rise", ascending=False, kind="stable", ignore_index=True)
    return Importance(alone, joint, count, rises.shape[1])


def input_numbers(fitted: Fitted) -> dict[str, Indices]:
    """Return the numbers of the inputs that each column became."""
    return {name: np.arange(b.start, b.stop) for name, b in fitted.encoder.blocks.items()}


def _screen(inputs: Floats, outputs: Floats, places: Mapping[str, Indices]) -> list[str]:
    """Choose the columns that the predictions follow most closely, along a line or a bend."""
    closeness = np.maximum(correlations(inputs, outputs), correlations(np.abs(inputs), outputs))
    chosen = set(sorted(places, key=lambda name: -closeness[places[name]].max())[:_SCREENED])
    return [name for name in places if name in chosen]


def correlated_sets(inputs: Floats, places: Mapping[str, Indices]) -> list[tuple[str, ...]]:
    """Split the columns into sets, within which every pair is strongly correlated.

    The measure is the root of the RV coefficient of the inputs' ranks. For two numbers that is the
    size of Spearman's correlation, and it is 1 for two spellings of the same categories.
    """
    names = list(places)
    if len(names) == 1:
        return [tuple(names)]
    rows = inputs[:: -(-len(inputs) // _ROWS_FOR_CORRELATION)]
    ranks = stats.rankdata(rows[:, np.concatenate([*places.values()])], axis=0)
    ranks -= ranks.mean(axis=0)
    starts = np.cumsum([0, *map(len, places.values())])[:-1]
    shared = np.array(
        [
            np.add.reduceat(((block.T @ ranks) ** 2).sum(axis=0), starts)
            for block in np.split(ranks, starts[1:], axis=1)
        ]
    )
    sizes = np.sqrt(np.maximum(shared.diagonal(), 1))
    distances = np.maximum(0, 1 - np.sqrt(shared / np.outer(sizes, sizes)))
    tree = hierarchy.linkage(distances[np.triu_indices(len(names), 1)], "complete")
    labels = hierarchy.fcluster(tree, 1 - STRONG_CORRELATION, "distance")
    return [tuple(names[at] for at in np.flatnonzero(labels == one)) for one in pd.unique(labels)]


def shuffle_columns(
    predictor: Predictor,
    folds: Indices,
    encoded: Encoded,
    outputs: Floats,
    target: Target,
    blocks: Sequence[slice | Indices],
    seed: int,
) -> tuple[int, float, Floats]:
    """Score each row by the model that never saw it, with one block taken from another row.

    Rows are encoded one by one, so shuffling a column's block of the inputs (n, d) is shuffling
    the column. A large table gets fewer repeats, and then a random sample of its rows.

    Returns:
        The number of rows scored, the risk of their held-out `outputs`, and their risk with each
        block shuffled, (blocks, repeats).
    """
    inputs = encoded.inputs
    count, repeats = _plan(len(inputs), len(blocks), predictor.cost, predictor.n_folds)
    generator = np.random.default_rng(seed)
    rows = generator.permutation(len(inputs))[:count]
    source_rows = np.array([generator.permutation(len(inputs))[:count] for _ in range(repeats)])

    intact, totals = 0.0, np.zeros((len(blocks), repeats))
    for fold in np.unique(folds[rows]):
        members = np.flatnonzero(folds[rows] == fold)
        for chunk in chunks(len(members), repeats * predictor.cost):
            own, others = rows[members[chunk]], source_rows[:, members[chunk]]
            intact += target.loss.value(outputs[own], target.values[own]).sum()
            swaps = predict_swapped(predictor.by_fold[fold], encoded, own, others, blocks)
            for total, swapped in zip(totals, swaps, strict=True):
                total += target.loss.value(swapped, target.values[own]).sum(axis=1)
    return count, float(intact) / count, totals / count


def predict_swapped(
    model: Function, encoded: Encoded, rows: Indices, source_rows: Indices, blocks: Sequence[Inputs]
) -> Iterator[Floats]:
    """Do `Function.predict_swapped`. For a user's members, the given columns are swapped too."""
    if (given := encoded.given) is None:
        yield from model.predict_swapped(encoded.inputs, rows, source_rows, list(blocks))
        return
    encoder, sources = encoded.encoder, source_rows.ravel()
    places = [list(encoder.descriptions).index(encoder.source_of(n)) for n in encoder.columns]
    for block in blocks:
        part = encoded[np.tile(rows, len(source_rows))]
        part.inputs[:, block] = encoded.inputs[sources][:, block]
        for place in set(np.take(places, encoder.sources[0][block]).tolist()):
            if isinstance(given, pd.DataFrame):
                part.given.isetitem(place, given.iloc[sources, place].array)
            else:
                part.given[:, place] = given[sources][:, place]
        yield model.predict_given(part.inputs, part.given).reshape(*source_rows.shape, -1)


def _plan(rows: int, columns: int, cost: int, folds: int) -> tuple[int, int]:
    """Return how many rows to score, and how many times to shuffle."""
    allowed = min(_BUDGET // columns, max(_LEAST_FOR_A_COLUMN, _FOR_A_PAIR_OF_ROWS * rows**2))
    calls = _COST_OF_A_CALL * folds / rows
    repeats = int(np.clip((allowed / rows - calls) // cost, _FEWEST_REPEATS, _MOST_REPEATS))
    return min(rows, max(_FEWEST_ROWS, int(allowed / (repeats * cost + calls)))), repeats
