"""Which columns matter: how much the held-out risk rises when one of them is shuffled."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from stablegd.base.arrays import Floats, Indices, chunks
from stablegd.models.losses import Loss
from stablegd.models.two_layer import TwoLayerNet

# Work is counted in neurons evaluated, not in seconds, so that results are reproducible.
_BUDGET = 100_000_000
_COST_OF_A_CALL = 3000
_MOST_REPEATS, _FEWEST_REPEATS = 10, 3
_FEWEST_ROWS = 50


@dataclass(frozen=True, eq=False)
class Shuffles:
    """Held-out risks, measured on the same `rows` with and without a column shuffled.

    Attributes:
        shuffled: For each column, the risk in each repeat.
    """

    rows: int
    intact: float
    shuffled: dict[str, Floats]


def shuffle_columns(
    networks: Sequence[TwoLayerNet],
    fold_of_row: Indices,
    inputs: Floats,
    targets: Floats,
    blocks: Mapping[str, slice],
    loss: Loss,
    seed: int,
) -> Shuffles:
    """Score each row by the network that never saw it, with one block taken from another row.

    Rows are encoded one by one, so shuffling a column's block of the inputs (n, d) is shuffling
    the column. A large table gets fewer repeats, and then a random sample of its rows.
    """
    count, repeats = _plan(len(inputs), len(blocks), networks[0].width, len(networks))
    generator = np.random.default_rng(seed)
    rows = generator.permutation(len(inputs))[:count]
    donors = np.array([generator.permutation(len(inputs))[:count] for _ in range(repeats)])

    intact, totals = 0.0, np.zeros((len(blocks), repeats))
    for fold in np.unique(fold_of_row[rows]):
        net, members = networks[fold].layers, np.flatnonzero(fold_of_row[rows] == fold)
        for chunk in chunks(len(members), repeats * len(net.hidden)):
            own, others = rows[members[chunk]], donors[:, members[chunk]]
            intact += loss.value(net.predict(inputs[own]), targets[own]).sum()
            # Only one block changes, so a wide table costs no more for each column than a thin one.
            sums = inputs[own] @ net.hidden.T
            for total, block in zip(totals, blocks.values(), strict=True):
                change = (inputs[others, block] - inputs[own, block]) @ net.hidden[:, block].T
                outputs = net.scale * (net.activation.value(sums + change) @ net.output)
                total += loss.value(outputs, targets[own]).sum(axis=1)
    return Shuffles(count, float(intact) / count, dict(zip(blocks, totals / count, strict=True)))


def _plan(rows: int, columns: int, width: int, folds: int) -> tuple[int, int]:
    """Return how many rows to score, and how many times to shuffle."""
    allowed = _BUDGET // columns
    calls = _COST_OF_A_CALL * folds / rows
    repeats = int(np.clip((allowed / rows - calls) // width, _FEWEST_REPEATS, _MOST_REPEATS))
    return min(rows, max(_FEWEST_ROWS, int(allowed / (repeats * width + calls)))), repeats
