"""Rows that are equal: whether they are copies, which must stay together, or repeat by chance."""

import numpy as np
from scipy import sparse

from stablegd.base.arrays import Indices, Mask
from stablegd.base.rows import Packed, columns_of

# Equal rows can be chance only if there are this many rows for each distinct one.
_CHANCE_REPEATS = 3


def row_ids(*parts: Packed) -> Indices:
    """Number the distinct rows in sorted order. Rows equal in every part share a number."""

    def numbered(matrix: Packed) -> Indices:
        return np.unique(matrix, axis=0, return_inverse=True)[1].ravel()

    # Large ids could merge as floats, so their ranks stand in for them.
    columns = [matrix for part in parts for matrix in columns_of(part)]
    return numbered(np.column_stack([m if m.dtype.kind == "f" else numbered(m) for m in columns]))


def copy_ids(inputs: Packed, targets: Packed, used: Mask | None = None) -> Indices:
    """Number the rows so that copies share a number, and rows that repeat by chance do not.

    Equal rows are chance if they are many, and most rows' inputs also occur with another target.
    Holding out all rows with one target would then leave only the others at those inputs.

    Args:
        inputs: The first axis is the rows, as in `targets`.
        used: The rows to judge by, if not all.
    """
    ids = row_ids(inputs, targets)
    judged = np.arange(len(ids)) if used is None else np.flatnonzero(used)
    first = np.unique(ids[judged], return_index=True)[1]
    if len(judged) < _CHANCE_REPEATS * len(first):
        return ids
    cells = row_ids(inputs[judged])
    by_chance = np.mean(np.bincount(cells[first])[cells] > 1) > 0.5
    return np.arange(len(ids)) if by_chance else ids


def connected(first: Indices, second: Indices) -> Indices:
    """Number the sets of rows that are joined by sharing either of two labels."""
    n = len(first)
    links = sparse.coo_array((np.ones(n), (first, n + second)), shape=(2 * n, 2 * n))
    return ranks(sparse.csgraph.connected_components(links, directed=False)[1][first])


def ranks(numbers: Indices) -> Indices:
    """Renumber from 0 with no gaps, keeping the order."""
    return np.unique(numbers, return_inverse=True)[1]
