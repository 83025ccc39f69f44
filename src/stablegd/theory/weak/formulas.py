"""The results of Richards & Rabbat (2021), in corrected form, as functions of constants.

The constants may grow with the length of the run, so a function with `ends` evaluates several runs
at once: run j takes the first `ends[j]` of the step sizes and has entry j of each constant. `ends`
ascends. The other functions broadcast their arguments.
"""

import numpy as np

from stablegd.base.arrays import Floats, Indices
from stablegd.models.smoothness import Smoothness, coupled_norm

# Theorem 1 holds for any α > 0. Its term η^(1/α) favours a small α, and its condition on n a large.
_ALPHAS = np.array([1 / 8, 1 / 4, 1 / 3, 1 / 2, 2 / 3, 1, 3 / 2, 2, 4])[:, None]


def cocoercivity_defect(
    negativity: Floats | float, distance: Floats, hessian_lipschitz: Floats | float = 0.0
) -> Floats:
    """Lemmas 1 and 2: ⟨q, d⟩ ≥ 2η(1 − ηβ/2)‖q‖² − E. Return E = negativity·D² + ρD³/3.

    Here d = x − y, q = ∇R(x) − ∇R(y), and `distance` is D = ‖d − ηq‖. Lemma 2 has negativity = ε
    and no ρ. Lemma 1 has the mean of max(0, −λmin) at x and at y, or anything larger.
    """
    return distance**2 * (negativity + hessian_lipschitz * distance / 3)


def neighbour_negativity(negativity: Floats, smoothness: Floats, n: int) -> Floats:
    """Lemma 1: ε_s + 2β/n bounds −λmin of a risk, if ε_s does with one row replaced."""
    return negativity + 2 * smoothness / n


def expansion(step_size: Floats | float, negativity: Floats) -> Floats:
    """Lemma 2, sharpened: a step moves two points at most 1 + ηε times as far apart, if ηβ ≤ 2.

    `negativity` is an ε that holds on the segment between them.
    """
    return 1 + step_size * negativity


def segment_negativity(negativity: Floats, hessian_lipschitz: Floats, length: Floats) -> Floats:
    """Return ε_s + ρ·length/2, which bounds −λmin of the mean Hessian on a segment from w_s."""
    return negativity + hessian_lipschitz * length / 2


def exponential_gap(constants: Smoothness, step_size: float, n: int, steps: int) -> float:
    """Theorem 5 as printed: gap ≤ (2ηL²/n)·Σ_{k<t} exp(ηεk/(1 − 2ηε)), at the last constants.

    It is infinite unless 2ηε < 1. The caller checks ηβ ≤ 3/2.
    """
    rate = step_size * constants.weak_convexity[-1]
    if 2 * rate >= 1:
        return np.inf
    growth = np.exp(np.arange(steps) * rate / (1 - 2 * rate)).sum()
    return float(2 * step_size * constants.lipschitz[-1] ** 2 / n * growth)


def distance_by_weak_convexity(
    constants: Smoothness, step_sizes: Floats, n: int, ends: Indices
) -> Floats:
    """Theorem 5: b ← (1 + ηε)·b + 2ηL/n bounds the distance to any replace-one run, if ηβ ≤ 2.

    For a constant step, L·b is (2ηL²/n)·Σ_{k<t} (1 + ηε)^k.
    """
    unknown = np.full(len(step_sizes), np.inf)
    with np.errstate(invalid="ignore"):  # a linear model has F2 = 0
        return distance_by_pointwise_curvature(constants, step_sizes, n, ends, unknown)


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
        local = segment_negativity(local, constants.hessian_lipschitz[live], before)
        factor = expansion(step_size, np.fmin(constants.weak_convexity[live], local))
        distance[live] = factor * before + 2 * step_size * constants.lipschitz[live] / n
    return distance


def pointwise_gap(
    constants: Smoothness, step_sizes: Floats, n: int, ends: Indices, negativity: Floats
) -> Floats:
    """Theorem 1: gap ≤ (4L²/n)·Σ_{j<t} η_j·exp(Σ_{j<s<t} a_s), at the best α of a grid.

    Here a_s = 2η_s(ε_s + 2β/n) + η_s^(1/α). An α counts only if every a_s < ½ and
    n ≥ 24ρL·exp(Σ_{0<s<t} a_s)·Σ_{0<j<t} η_j^(1−1/(2α))·Σ_{l<j} η_l. If none does, the result is
    infinite. The caller checks ηβ ≤ 3/2.

    Args:
        negativity: For each entry of `ends`, an ε_s that holds at every step of both runs. Or,
            shaped (steps, 1), one for each step.
    """
    shape = len(_ALPHAS), len(ends)
    weighted, exponent, cubic, largest = (np.zeros(shape) for _ in range(4))
    by_step, horizon = np.broadcast_to(negativity, (len(step_sizes), len(ends))), 0.0
    for step, step_size in enumerate(step_sizes):
        if step_size == 0:
            continue
        live = np.s_[:, np.searchsorted(ends, step, side="right") :]
        slope = neighbour_negativity(by_step[step, live[1]], constants.smoothness[live[1]], n)
        rate = 2 * step_size * slope + step_size ** (1 / _ALPHAS)
        weighted[live] = weighted[live] * np.exp(rate) + step_size
        largest[live] = np.maximum(largest[live], rate)
        if horizon:
            exponent[live] += rate
            cubic[live] += step_size ** (1 - 1 / (2 * _ALPHAS)) * horizon
        horizon += step_size
    factor = 24 * constants.hessian_lipschitz * constants.lipschitz * cubic
    passes = (largest < 0.5) & ((cubic == 0) | (factor == 0) | (factor * np.exp(exponent) <= n))
    gaps = np.where(passes, 4 * constants.lipschitz**2 / n * weighted, np.inf)
    return np.asarray(gaps.min(axis=0))


def squared_distance_from_start(horizon: Floats, descent: Floats, eta_beta: Floats) -> Floats:
    """Lemmas 3 and 4, corrected: ‖w_t − w₀‖² ≤ ηt(R_0 − R_t)/(1 − ηβ/2), if ηβ < 2.

    `horizon` is ηt and `descent` is R_0 − R_t or more. For a schedule, `horizon` is the sum of the
    steps, and `eta_beta` has the largest.
    """
    room = 1 - eta_beta / 2
    return np.where(room > 0, _quotient(horizon * descent, room), np.inf)


def optimisation_error(
    squared_distance: Floats | float, horizon: Floats, mean_nonconvexity: Floats
) -> Floats:
    """Lemma 4, corrected: R̄ − R(u) ≤ ‖u − w₀‖²/(2ηt) + ½·mean_{s<t} G(u − w_s), if ηβ ≤ 1.

    R̄ is the mean of R_1 to R_t, and `horizon` is ηt. The mean of G is over steps 0 to t − 1.
    Lemma 3 is the case G = ε‖·‖², and Proposition 1 is the expectation of both sides.
    """
    return _quotient(squared_distance, 2 * horizon) + mean_nonconvexity / 2


def weakly_convex_optimisation_error(
    squared_distance: Floats | float,
    weak_convexity: Floats,
    step_sizes: Floats,
    descent: Floats | float,
) -> Floats:
    """Theorem 2: R̄ − R(u) ≤ (1/(2ηt) + ε)‖u − w₀‖² + εη(t − 1)Δ_t, if ηβ ≤ 1 and η is constant.

    The result has an entry for each t from 0 to `len(step_sizes)`, and `descent` is
    Δ_t = R_0 − R_t or more. Add Theorem 5's gap for the true risk of a random step.
    """
    horizon = np.concatenate([[0.0], np.cumsum(step_sizes)])
    earlier = np.concatenate([[0.0], horizon[:-1]])
    spread = 2 * (squared_distance + earlier * descent)  # at least the mean of ‖u − w_s‖²
    nonconvexity = np.where(spread > 0, weak_convexity * spread, 0.0)
    return optimisation_error(squared_distance, horizon, nonconvexity)


def _quotient(top: Floats | float, bottom: Floats) -> Floats:
    """Divide, with 0/0 = 0: a run that has not moved is exactly as good as its start."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(top == 0, 0.0, top / bottom)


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
