"""The results of Richards & Rabbat (2021), in corrected form, as functions of constants.

The constants may grow with the length of the run, so each function evaluates several runs at once:
run j takes the first `ends[j]` of the step sizes and has entry j of each constant. `ends` ascends.
"""

import numpy as np

from stablegd.base.arrays import Floats, Indices
from stablegd.models.smoothness import Smoothness, coupled_norm

# Theorem 1 holds for any α > 0. Its term η^(1/α) favours a small α, and its condition on n a large.
_ALPHAS = np.array([1 / 8, 1 / 4, 1 / 3, 1 / 2, 2 / 3, 1, 3 / 2, 2, 4])[:, None]


def distance_by_weak_convexity(
    constants: Smoothness, step_sizes: Floats, n: int, ends: Indices
) -> Floats:
    """Theorem 5: b ← (1 + ηε)·b + 2ηL/n bounds the distance to any replace-one run, if ηβ ≤ 2.

    For a constant step, L·b is (2ηL²/n)·Σ_{k<t} (1 + ηε)^k.
    """
    return distance_by_pointwise_curvature(
        constants, step_sizes, n, ends, np.full(len(step_sizes), np.inf)
    )


def distance_by_pointwise_curvature(
    constants: Smoothness, step_sizes: Floats, n: int, ends: Indices, negativity: Floats
) -> Floats:
    """Theorem 1, sharpened: b ← (1 + η·min(ε, ε_s + ρb/2))·b + 2ηL/n, if ηβ ≤ 2.

    Args:
        negativity: At each step s, an upper bound on ε_s/F2, where ε_s = max(0, −λmin).
    """
    distance = np.zeros(len(ends))
    for step, step_size in enumerate(step_sizes):
        live = slice(np.searchsorted(ends, step, side="right"), None)
        before = distance[live]
        local = constants.model_curvature[live] * negativity[step]
        local += constants.hessian_lipschitz[live] * before / 2
        expansion = 1 + step_size * np.fmin(constants.weak_convexity[live], local)
        distance[live] = expansion * before + 2 * step_size * constants.lipschitz[live] / n
    return distance


def pointwise_gap(
    constants: Smoothness, step_sizes: Floats, n: int, ends: Indices, negativity: Floats
) -> Floats:
    """Theorem 1: gap ≤ (4L²/n)·Σ_{j<t} η_j·exp(Σ_{j<s<t} a_s), at the best α of a grid.

    Here a_s = 2η_s(ε_s + 2β/n) + η_s^(1/α). An α counts only if every a_s < ½ and
    n ≥ 24ρL·exp(Σ_{0<s<t} a_s)·Σ_{0<j<t} η_j^(1−1/(2α))·Σ_{l<j} η_l. If none does, the result is
    infinite. The caller checks ηβ ≤ 3/2.

    Args:
        negativity: For each entry of `ends`, an ε_s that holds at every step of both runs.
    """
    shape = len(_ALPHAS), len(ends)
    weighted, exponent, cubic, largest = (np.zeros(shape) for _ in range(4))
    slope, horizon = 2 * (negativity + 2 * constants.smoothness / n), 0.0
    for step, step_size in enumerate(step_sizes):
        if step_size == 0:
            continue
        live = np.s_[:, np.searchsorted(ends, step, side="right") :]
        rate = step_size * slope[live[1]] + step_size ** (1 / _ALPHAS)
        weighted[live] = weighted[live] * np.exp(rate) + step_size
        largest[live] = np.maximum(largest[live], rate)
        if horizon:
            exponent[live] += rate
            cubic[live] += step_size ** (1 - 1 / (2 * _ALPHAS)) * horizon
        horizon += step_size
    factor = 24 * constants.hessian_lipschitz * constants.lipschitz * cubic
    passes = (largest < 0.5) & ((factor == 0) | (factor * np.exp(exponent) <= n))
    gaps = np.where(passes, 4 * constants.lipschitz**2 / n * weighted, np.inf)
    return np.asarray(gaps.min(axis=0))


def two_layer_smallest_eigenvalue(
    slope: Floats,
    output_size: Floats,
    *,
    scale: float,
    max_first: float,
    max_second: float,
    second_moment: float,
    both: bool,
) -> Floats:
    """Theorem 3: λmin ≥ −(a + √(a² + 4b²))/2, or −a if only the first layer is trained.

    Here a = scale·G1·B2·‖v‖∞·‖S‖ and b = scale·G1·B1·√‖S‖, with G1 = `slope`,
    ‖v‖∞ = `output_size` and ‖S‖ = `second_moment`.
    """
    diagonal = scale * slope * max_second * output_size * second_moment
    coupling = scale * slope * max_first * np.sqrt(second_moment) if both else 0.0
    return -coupled_norm(diagonal, coupling)
