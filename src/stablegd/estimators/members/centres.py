"""Synthetic rows, drawn from clusters of real ones, for a kernel to use as its centres."""

import numpy as np

from stablegd.base.arrays import Floats, Indices

# A cluster has from this many rows to twice as many, unless the whole table has fewer.
_CLUSTER_ROWS = 10


def synthetic_rows(inputs: Floats, places: Floats, count: int, seed: int) -> Floats:
    """Return about `count` draws from the normal distributions of small clusters of rows (n, d).

    Args:
        places: (n, p). The rows' coordinates, in which the clusters are compact.
    """
    generator, draws = np.random.default_rng(seed), []
    for rows in _clusters(places, np.arange(len(inputs))):
        mean = inputs[rows].mean(axis=0)
        mixtures = generator.normal(size=(-(-count * len(rows) // len(inputs)), len(rows)))
        draws.append(mean + mixtures @ (inputs[rows] - mean) / np.sqrt(max(1, len(rows) - 1)))
    return np.vstack(draws)


def _clusters(places: Floats, rows: Indices) -> list[Indices]:
    """Halve the rows along their leading direction, again and again."""
    if len(rows) < 2 * _CLUSTER_ROWS:
        return [rows]
    centred = places[rows] - places[rows].mean(axis=0)
    direction = centred[np.square(centred).sum(axis=1).argmax()]
    for _ in range(4):  # power iteration
        direction = (centred @ direction) @ centred
        direction /= np.linalg.norm(direction) or 1.0
    lower, upper = np.array_split(rows[np.argsort(centred @ direction, kind="stable")], 2)
    return _clusters(places, lower) + _clusters(places, upper)
