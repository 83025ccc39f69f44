"""Rows that are equal: whether they are copies, which must stay together, or repeat by chance."""

from functools import reduce
from typing import Any

import numpy as np
from scipy import sparse

from stablegd.base.arrays import Indices, Mask
from stablegd.base.rows import Packed, columns_of


def row_ids(*parts: Packed) -> Indices:
    """Number the distinct rows in sorted order. Rows equal in every part share a number."""

    def numbered(matrix: Packed) -> Indices:
        return np.unique(matrix, axis=0, return_inverse=True)[1].ravel()

    # Large ids could merge as floats, so their ranks stand in for them.
    columns = [matrix for part in parts for matrix in columns_of(part)]
    return numbered(np.column_stack([m if m.dtype.kind == "f" else numbered(m) for m in columns]))


def copy_ids(inputs: Packed, targets: Packed, used: Mask | None = None) -> Indices:
    """Number the rows so that copies share a number, and rows that repeat by chance do not.

    Args:
        inputs: The first axis is the rows, as in `targets`.
        used: The rows to judge by, if not all.
    """
    ids = row_ids(inputs, targets)
    judged = np.arange(len(ids)) if used is None else np.flatnonzero(used)
    repeats = len(np.unique(ids[judged])) < len(judged)
    return np.arange(len(ids)) if repeats and _by_chance(inputs[judged], ids[judged]) else ids


def _by_chance(inputs: Packed, ids: Indices) -> bool:
    """Say whether equal rows are separate observations of a few possible inputs.

    New rows will then repeat them, and holding them out together would leave nothing to learn from.
    """
    n, cells, first = len(ids), row_ids(inputs), np.unique(ids, return_index=True)[1]
    sizes = np.bincount(cells)
    # Most rows' inputs also occur with another target.
    if n >= 3 * len(first) and np.mean(np.bincount(cells[first])[cells] > 1) > 0.5:
        return True
    # Or the inputs are as few as a price list's. Copying makes even numbers, or runs, of a row.
    uneven, scattered = sizes.var() >= sizes.mean() / 3, np.count_nonzero(np.diff(cells)) > n / 2
    least = 5 if uneven and scattered else 10 if len(sizes) < 10 else 20
    if len(sizes) > 1 and sizes.mean() >= least:
        return True
    # Or rows coincide no more often than they would if their columns were drawn independently.
    pairs, chance, most = n * (n - 1) / 2, 1.0, 0
    for column in (column for matrix in columns_of(inputs) for column in matrix.T):
        if (chance := chance * coincidence(codes := ranks(column))) * pairs < 1:
            return False
        most = max(most, int(codes.max()) + 1)
    expected = chance * pairs
    if coincidence(cells) * pairs > 1.3 * expected + 2 * np.sqrt(expected):
        return False
    # One column always passes that, so its values must recur as unevenly as draws do.
    return len(sizes) > most or bool(sizes.mean() >= 3 and uneven)


def coincidence(numbers: Indices) -> float:
    """Return the share of all pairs of rows that have the same number."""
    sizes, n = np.bincount(numbers), len(numbers)
    return float(sizes @ (sizes - 1)) / max(1, n * (n - 1))


def joint(*numbers: Any) -> Indices:
    """Number the rows that agree in all of some numberings from 0."""
    return reduce(lambda first, second: ranks(first * (second.max() + 1) + second), numbers)


def connected(first: Indices, second: Indices) -> Indices:
    """Number the sets of rows that are joined by sharing either of two labels."""
    return ranks(components(first, len(first) + second, 2 * len(first))[first])


def components(starts: Indices, ends: Indices, count: int) -> Indices:
    """Number the connected sets of `count` points, from the two ends of each link."""
    links = sparse.coo_array((np.ones(len(starts)), (starts, ends)), shape=(count, count))
    return np.asarray(sparse.csgraph.connected_components(links, directed=False)[1], np.intp)


def ranks(numbers: Packed) -> Indices:
    """Renumber from 0 with no gaps, keeping the order."""
    return np.unique(numbers, return_inverse=True)[1]
