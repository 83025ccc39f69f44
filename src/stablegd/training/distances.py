"""How far apart the runs are at one step. This is the measured stability."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from operator import call
from typing import Any

import numpy as np

from stablegd.base.arrays import Floats, Indices, chunks, slices
from stablegd.base.workers import Workers
from stablegd.models.protocol import HasWeightMatrix, Model

# Up to this many neighbours every pair's spectral norm is taken; above it, a ring of pairs.
_ALL_PAIRS_UP_TO = 12
_COMPARED_ROWS = 128
_LEAST_SIZE_TO_ITERATE, _SUBSPACE = 48, 6


@dataclass(frozen=True)
class Distances:
    """Mean squared distances, in the Frobenius and the spectral norm, and between outputs.

    Each is NaN where it is not defined or not measured.
    """

    to_full: float
    between: float
    spectral_to_full: float
    spectral_between: float
    outputs_to_full: float = np.nan


def compared_rows(n: int) -> Indices:
    """Return the evenly spaced training rows at which runs' outputs are compared."""
    return np.arange(0, n, -(-n // _COMPARED_ROWS))


def squared_output_distance(outputs: Floats, others: Floats) -> float:
    """Return the mean over rows of ‖f(x) − f′(x)‖²."""
    with np.errstate(over="ignore", invalid="ignore"):
        return float(np.square(outputs - others).sum()) / len(outputs)


def measure_distances(model: Model, weights: Floats, workers: Workers) -> Distances:
    """Measure the neighbours weights[1:] against the full run weights[0], and each other."""
    count = len(weights) - 1
    if not isinstance(model, HasWeightMatrix):
        return Distances(*_mean_squares(weights), np.nan, np.nan)

    runs = range(1, count + 1)
    pairs = [(0, run) for run in runs]
    ring = ((i, i % count + 1) for i in runs)
    pairs += combinations(runs, 2) if count <= _ALL_PAIRS_UP_TO else ring
    size = max(1, min(16, (1 << 20) // weights.shape[1]))
    batches = (np.array(pairs[part]) for part in slices(len(pairs), size))
    # All of it is queued, or this thread would hold the GIL just as a round's segments begin.
    parts: list[Callable[[], Any]] = [partial(_mean_squares, weights)]
    parts += (partial(_squared_spectral_norms, model, weights, batch) for batch in batches)
    (to_full, between), *found = workers.map_locally(call, parts)
    norms = np.concatenate(found)
    spectral_between = float(norms[count:].mean()) if count > 1 else np.nan
    return Distances(to_full, between, float(norms[:count].mean()), spectral_between)


def _mean_squares(weights: Floats) -> tuple[float, float]:
    """Over K neighbours, mean_{i≠j} ‖w_i − w_j‖² = 2/(K − 1)·Σ_i ‖w_i − w̄‖², so pairs cost O(K)."""
    neighbours, count = weights[1:], len(weights) - 1
    full = weights[0].astype(np.float64)
    parts = list(chunks(*neighbours.shape))
    # Offsets from the full run are small, so their mean does not lose digits to the weights.
    centre = sum((neighbours[part] - full).sum(axis=0) for part in parts) / count
    spread = 0.0
    for part in parts:
        offsets = neighbours[part] - full
        offsets -= centre
        spread += float(np.square(offsets, out=offsets).sum())
    to_full = spread / count + float(np.square(centre).sum())
    return to_full, 2 * spread / (count - 1) if count > 1 else np.nan


def _squared_spectral_norms(model: HasWeightMatrix, weights: Floats, pairs: Indices) -> Floats:
    differences = weights[pairs[:, 0]] - weights[pairs[:, 1]]
    if not (size := float(max(differences.max(), -differences.min()))):
        return np.zeros(len(pairs))
    # The products are taken in the run's precision, on a scale where they cannot underflow.
    differences /= size
    matrices = model.as_matrices(differences)
    if matrices.shape[1] < matrices.shape[2]:
        matrices = matrices.transpose(0, 2, 1)
    grams = (matrices.transpose(0, 2, 1) @ matrices).astype(np.float64)
    return size * size * largest_eigenvalues(grams, float(np.finfo(weights.dtype).eps))


def largest_eigenvalues(grams: Floats, tolerance: float) -> Floats:
    """Return λmax of each positive semidefinite matrix (count, d, d), to a relative tolerance.

    Two runs differ mostly in a few directions, which subspace iteration soon finds. With Ritz
    values θ₁ ≥ θ₂ ≥ …, and residuals R whose first is r, Weyl's inequality gives
    λ₂ ≤ b = max(θ₂, √(‖G‖²_F − Σθ²)) + ‖R‖. If b < θ₁, Temple's gives λmax − θ₁ ≤ ‖r‖²/(θ₁ − b).
    LAPACK takes the matrices that this does not settle.
    """
    if (size := grams.shape[1]) < _LEAST_SIZE_TO_ITERATE:
        return np.linalg.eigvalsh(grams)[:, -1]
    images = grams @ np.random.default_rng(0).standard_normal((size, _SUBSPACE))
    for _ in range(2):
        basis = np.linalg.qr(grams @ images).Q
        images = grams @ basis
    ritz, turn = np.linalg.eigh(basis.transpose(0, 2, 1) @ images)
    residuals = np.square(images @ turn - basis @ turn * ritz[:, None, :]).sum(axis=1)
    outside = np.sqrt(np.abs(np.einsum("kab,kab->k", grams, grams) - np.square(ritz).sum(axis=1)))
    values, second = ritz[:, -1], np.maximum(ritz[:, -2], outside) + np.sqrt(residuals.sum(axis=1))
    unproven = ~(residuals[:, -1] < tolerance * values * (values - second))
    values[unproven] = np.linalg.eigvalsh(grams[unproven])[:, -1]
    return np.asarray(values)
