"""Richards & Kuzborskij (2021) on linearisation and tangent kernels, in corrected form.

K̂ = JJᵀ/n is the empirical kernel at the start and K its mean over the hidden weights. With the
starting residuals r = y − ŷ₀, Q̂ = rᵀ(nK̂)⁻¹r and Q = rᵀ(nK)⁻¹r. `draws` counts the independent
neurons: the width, or half of it if they come in pairs.
"""

import math

import numpy as np

from stablegd.base.arrays import Floats
from stablegd.models.layers import Layers
from stablegd.models.shallow import ShallowConstants

FAILURE_PROBABILITY = 0.05


def prediction_change(constants: ShallowConstants, distance: float) -> float:
    """Equation 15: |f_W − f_V| ≤ G·‖W − V‖, in the spectral norm and so in Frobenius's too."""
    return constants.model_slope * distance


def squared_gradient(constants: ShallowConstants, losses: Floats) -> Floats:
    """Equation 15, for one row's loss: ‖∇ℓ‖² ≤ 2G²·ℓ."""
    return 2 * constants.squared_slope * losses


def remainder(layers: Layers, move: Floats, inputs: Floats, nodes: int = 64) -> Floats:
    """Lemma 8: e(x) = Σ_k u_k·⟨x, D_k⟩²·∫₀¹(1 − τ)·φ″(⟨x, V_k + τD_k⟩)dτ, by Gauss-Legendre.

    V is `layers.hidden` and D is `move`, both (width, d). The result is (n, outputs).
    """
    points, weights = np.polynomial.legendre.leggauss(nodes)
    sums, changes = inputs @ layers.hidden.T, inputs @ move.T
    integrals = sum(
        weight * (1 - time) * layers.activation.second(sums + time * changes)
        for time, weight in zip((points + 1) / 2, weights / 2, strict=True)
    )
    return np.asarray(layers.scale * (changes**2 * integrals) @ layers.output)


def remainder_bound(model_curvature: Floats, spectral_distance: float) -> Floats:
    """Lemma 8: |e(x)| ≤ ½H·‖W − V‖op², where H = B2·‖x‖²/√m."""
    return np.asarray(model_curvature * np.square(spectral_distance) / 2)


def kernel_deviation(constants: ShallowConstants, n: int, draws: int, delta: float) -> float:
    """Proposition 1: with probability 1 − δ, ‖K̂ − K‖op ≤ γ = G²·√(ln(2n/δ)/(2·draws))."""
    return constants.squared_slope * math.sqrt(math.log(2 * n / delta) / (2 * draws))


def sufficient_draws(constants: ShallowConstants, n: int, smallest: float, delta: float) -> float:
    """Theorem 2's condition γ ≤ λ/2, for λ = λmin(K): draws ≥ 2G⁴·ln(2n/δ)/λ²."""
    ratio = constants.squared_slope / smallest if smallest > 0 else math.inf
    return 2 * ratio * ratio * math.log(2 * n / delta)


def kernel_ratio(deviation: float, smallest: float) -> float:
    """Theorem 2: if ‖K̂ − K‖op ≤ γ < λ, then K ⪯ c·K̂ and so Q̂ ≤ c·Q, with c = 1/(1 − γ/λ)."""
    return smallest / (smallest - deviation) if deviation < smallest else math.inf


def oracle_by_empirical_kernel(
    constants: ShallowConstants, strengths: Floats, squared_distance: float
) -> Floats:
    """Theorem 2: Δ ≤ ½·strength·Q̂ + H²Q̂²/8, for the strengths of `formulas.oracle_strength`."""
    if squared_distance == 0:
        return np.zeros_like(strengths)
    error = remainder_bound(np.array(constants.model_curvature), math.sqrt(squared_distance))
    return np.asarray(strengths * squared_distance / 2 + error**2 / 2)


def oracle_by_limit_kernel(
    constants: ShallowConstants, strengths: Floats, squared_distance: float
) -> Floats:
    """Theorem 2: Δ ≤ strength·Q + H²Q²/2 with probability 1 − δ, given `sufficient_draws`."""
    return oracle_by_empirical_kernel(constants, strengths, 2 * squared_distance)


def start_prediction(max_value: float, n: int, delta: float) -> float:
    """Theorem 2: with independent random signs, max|ŷ₀| ≤ h = B0·√(2·ln(2n/δ)), but for δ."""
    return max_value * math.sqrt(2 * math.log(2 * n / delta))


def distance_from_targets(target_distance: float, max_prediction: float, smallest: float) -> float:
    """Theorem 2: √Q ≤ √(yᵀ(nK)⁻¹y) + h/√λ if max|ŷ₀| ≤ h. The first argument is that root."""
    return target_distance + max_prediction / math.sqrt(smallest)
