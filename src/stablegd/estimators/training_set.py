"""The rows that the members learn from: identical ones merged, and the rest sorted."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from stablegd.base.arrays import Floats, Indices, Mask
from stablegd.heldout.copies import row_ids
from stablegd.heldout.folds import Folds
from stablegd.heldout.target import Target

# What is shared between G groups flatters the error by about 1/G.
FEW_GROUPS = 20


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """What every member of the blend learns from.

    Attributes:
        inputs: (m, d). The last is the constant.
        columns: (d − 1,). The number of the table's column that each other input came from.
        numeric: (d − 1,). Whether the input is a scaled number, and not an indicator.
        weights: (m,), all above 0.
        given: The rows of X as it was given, if there are members that take it so.
        wants_full: If not, any fold's model may stand in for that of all rows.
    """

    inputs: Floats
    columns: Indices
    numeric: Mask
    target: Target
    weights: Floats
    folds: Folds
    given: Any = None
    wants_full: bool = True

    def risk(self, outputs: Floats) -> float:
        """The weighted mean loss of outputs (m, k), over the rows where they are not NaN."""
        rows = ~np.isnan(outputs[:, 0])
        losses = self.target.loss.value(outputs[rows], self.target.values[rows])
        return float(np.average(losses, weights=self.weights[rows]))


def merged_rows(inputs: Floats, target: Target, folds: Folds) -> Indices:
    """Number the rows (n,) so that copies within a unit and a fold share a number.

    The numbers follow the rows' values, so that their order cannot matter. It is kept for a
    splitter's folds, and for rows that repeat by chance, since the folds then depend on it.
    """
    copies, rows = row_ids(inputs, target.values), np.arange(folds.n)
    merged = row_ids(copies, folds.units, folds.of_row)
    by_chance = copies.max() < merged.max() == rows[-1] and not folds.grouped
    return rows if folds.unused or by_chance else merged
