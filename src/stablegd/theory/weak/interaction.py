"""The interaction of two layers: K(A, v) = max over ‖z‖∞ ≤ 1 of ‖Σ_j z_j·v_j·A_j‖.

This is the ∞→2 norm of Bᵀ, where B has the rows v_j·A_j (Richards & Rabbat 2021, Section A.2).
Computing it is NP-hard, so it is enumerated for a few neurons and bracketed for many.
"""

import math
from dataclasses import dataclass

import numpy as np

from stablegd.base.arrays import Floats

EXACT_UP_TO = 20

_MOST_ITERATIONS = 64
_CLOSE_ENOUGH = 1.001
# The relaxation has a solution of low rank, so more columns than this only cost time.
_MOST_COLUMNS = 32
_STARTS = 16


@dataclass(frozen=True)
class Bracket:
    """A number that lies between `lower` and `upper`. A bound must use `upper`."""

    lower: float
    upper: float

    @property
    def exact(self) -> bool:
        """Whether the ends agree, up to rounding."""
        return self.upper <= self.lower * (1 + 1e-12)


def interaction(hidden: Floats, output: Floats, exact_up_to: int = EXACT_UP_TO) -> Bracket:
    """Bracket K for hidden (M, d) and output (M,), exactly if few enough rows of B are not zero."""
    hidden_size, output_size = float(np.abs(hidden).max()), float(np.abs(output).max())
    # K is linear in each layer, so the work is done where squares neither overflow nor underflow.
    hidden, output = hidden / (hidden_size or 1.0), output / (output_size or 1.0)
    rows = output[:, None] * hidden
    size = float(np.abs(rows).max())
    if not size:
        return Bracket(0.0, 0.0)
    live = np.abs(rows).max(axis=1) > 1e-100 * size
    hidden, output, rows = hidden[live], output[live], rows[live] / size
    if len(rows) <= exact_up_to:
        lower = upper = float(np.linalg.norm(_enumerated_signs(rows) @ rows))
    else:
        upper, vectors = _relax(rows)
        by_layers = np.linalg.norm(output) * _spectral_norm(hidden)
        upper = min(upper, float(by_layers) / size, singular_vector_bound(hidden, output) / size)
        planes = np.random.default_rng(0).standard_normal((vectors.shape[1], _STARTS))
        lower = float(np.linalg.norm(_ascend(rows, vectors @ planes) @ rows))
    unit = size * hidden_size * output_size
    return Bracket(unit * lower, unit * max(lower, upper))


def good_signs(rows: Floats) -> Floats:
    """Return z in {±1}^M with a large ‖Bᵀz‖: the best for few rows, and else a local maximum."""
    if len(rows) <= EXACT_UP_TO:
        return _enumerated_signs(rows)
    planes = np.random.default_rng(0).standard_normal((rows.shape[1], _STARTS))
    return _ascend(rows, rows @ planes)


def weighted_bound(rows: Floats, weights: Floats) -> float:
    """Return √(Σp_j)·‖Diag(p)^−½·B‖, which is at least K for any p > 0, as Σp_j·z_j² ≤ Σp_j."""
    return math.sqrt(weights.sum()) * _spectral_norm(rows / np.sqrt(weights)[:, None])


def singular_vector_bound(hidden: Floats, output: Floats) -> float:
    """Return √(Σ_k λ_k²·‖v ⊙ γ_k‖₁²) ≥ K, from A's singular values λ and left vectors γ."""
    left, values, _ = np.linalg.svd(hidden, full_matrices=False)
    return float(np.linalg.norm(values * (np.abs(output) @ np.abs(left))))


def _spectral_norm(matrix: Floats) -> float:
    tall = matrix if len(matrix) >= matrix.shape[1] else matrix.T
    return math.sqrt(np.linalg.eigvalsh(tall.T @ tall)[-1])


def _enumerated_signs(rows: Floats) -> Floats:
    """A convex function peaks at a corner. Pairing the two halves' sums is one matrix product."""
    half = (len(rows) + 1) // 2
    # z and −z tie, so the first half needs only the corners whose last sign is +1.
    heads, tails = _corners(half)[: 1 << (half - 1)], _corners(len(rows) - half)
    left, right = heads @ rows[:half], tails @ rows[half:]
    squares = 2 * left @ right.T + np.square(left).sum(axis=1)[:, None]
    squares += np.square(right).sum(axis=1)
    head, tail = np.unravel_index(np.argmax(squares), squares.shape)
    return np.concatenate([heads[head], tails[tail]])


def _corners(size: int) -> Floats:
    return np.asarray(1.0 - 2 * (np.arange(1 << size)[:, None] >> np.arange(size) & 1))


def _relax(rows: Floats) -> tuple[float, Floats]:
    """Let each sign be a unit vector Z_j and ascend ‖BᵀZ‖_F. Return an upper bound on K, and Z.

    At the top, p_j = ‖(BBᵀZ)_j‖ are the best weights. They give ‖BᵀZ‖_F, at most √(π/2)·K.
    """
    lengths = np.linalg.norm(rows, axis=1)
    upper = min(weighted_bound(rows, np.ones(len(rows))), weighted_bound(rows, lengths))
    vectors = rows
    if rows.shape[1] > _MOST_COLUMNS:
        vectors = rows @ np.random.default_rng(0).standard_normal((rows.shape[1], _MOST_COLUMNS))
    vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    for iteration in range(1, _MOST_ITERATIONS + 1):
        sums = rows.T @ vectors
        pulls = rows @ sums
        # The best weights are never below ‖B_j‖², and the floor keeps them positive.
        weights = np.maximum(np.sqrt(np.einsum("ja,ja->j", pulls, pulls)), lengths**2)
        vectors = pulls / weights[:, None]
        if iteration.bit_count() == 1:
            upper = min(upper, weighted_bound(rows, weights))
            if upper <= _CLOSE_ENOUGH * np.linalg.norm(sums):
                break
    return upper, vectors


def _ascend(rows: Floats, starts: Floats) -> Floats:
    """Iterate z ← sign(BBᵀz), which never lowers ‖Bᵀz‖, from each column. Return the best z."""
    signs = np.copysign(1.0, starts)
    for _ in range(_MOST_ITERATIONS):
        before, signs = signs, np.copysign(1.0, rows @ (rows.T @ signs))
        if np.array_equal(before, signs):
            break
    return np.asarray(signs[:, np.argmax(np.linalg.norm(rows.T @ signs, axis=0))])
