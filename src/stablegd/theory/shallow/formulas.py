"""The results of Richards & Kuzborskij (2021), in corrected form, as functions of constants.

Arrays run over the step T = 0, 1, 2 and so on. `risks` holds the expected training risk at each.
docs/corrections.md says where each form differs from the printed one.

K̂ = JJᵀ/n is the empirical kernel at the start and K its mean over the hidden weights. With the
starting residuals r = y − ŷ₀, Q̂ = rᵀ(nK̂)⁻¹r and Q = rᵀ(nK)⁻¹r. `draws` counts the independent
neurons: the width, or half of it if they come in pairs.
"""

import math

import numpy as np

from stablegd.base.arrays import Floats
from stablegd.base.weighted import sums_before
from stablegd.models.layers import Layers
from stablegd.models.shallow import ShallowConstants

FAILURE_PROBABILITY = 0.05


def smallest_eigenvalue(constants: ShallowConstants, risks: Floats) -> Floats:
    """Lemma 1: λmin ≥ −H·√(2·L_S)."""
    return np.asarray(-constants.model_curvature * np.sqrt(2 * risks))


def largest_eigenvalue(constants: ShallowConstants, risks: Floats) -> Floats:
    """Lemma 1: λmax ≤ min(ρ, G² + H·√(2·L_S))."""
    local = constants.squared_slope - smallest_eigenvalue(constants, risks)
    return np.asarray(np.minimum(constants.global_smoothness, local))


def segment_eigenvalue(constants: ShallowConstants, risks: Floats, distances: Floats) -> Floats:
    """Lemma 1: λmin ≥ −H·(√(2·L_S(V)) + G·‖W − V‖) everywhere between V and W."""
    errors = np.sqrt(2 * risks) + constants.model_slope * distances
    return np.asarray(-constants.model_curvature * errors)


def convexity_defect(constants: ShallowConstants, risks: Floats, distances: Floats) -> Floats:
    """Equation 17: L_S(V) + ⟨∇L_S(V), W − V⟩ − L_S(W) ≤ ½H·√(2·L_S(V))·‖W − V‖²."""
    return np.asarray(-smallest_eigenvalue(constants, risks) * np.square(distances) / 2)


def descent_rate(constants: ShallowConstants, step_size: float) -> float:
    """Lemma 6: a step lowers L_S by at least η·(1 − ηρ/2) times ‖∇L_S‖²."""
    return step_size * (1 - step_size * constants.smoothness / 2)


def path_length(constants: ShallowConstants, step_size: float, risks: Floats) -> Floats:
    """Lemma 6: ‖W_T − W₀‖² ≤ ηT·(L_S(W₀) − L_S(W_T))/(1 − ηρ/2), for one sample's risks."""
    steps, rate = np.arange(len(risks)), descent_rate(constants, step_size)
    if not rate > 0:
        return np.where(steps == 0, 0.0, np.inf)
    return np.asarray(step_size / rate * step_size * steps * np.maximum(risks[0] - risks, 0.0))


def eigenvalue_between_runs(
    constants: ShallowConstants, horizons: Floats, start_risks: tuple[float, float]
) -> Floats:
    """Lemma 7: λmin ≥ −H·(4G·√(ηT) + √2)·(√L_S(W₀) + √L_S′(W₀)), if η ≤ 1/(2ρ) for the global ρ.

    The Hessian is that of the rows which two neighbouring samples share, on the segments from each
    run's W_T towards the other's that Lemma 5 uses.
    """
    reach = 4 * constants.model_slope * np.sqrt(horizons) + math.sqrt(2)
    return np.asarray(-constants.model_curvature * reach * np.sqrt(start_risks).sum())


def cocoercivity_defect(constants: ShallowConstants, squared_distances: Floats) -> Floats:
    """Lemma 5: 2η·(1 − ηρ/2)·‖g‖² − ⟨D, g⟩ ≤ κ·‖D − ηg‖², given ‖D − ηg‖².

    D is the difference of two neighbouring runs, and g that of their shared rows' gradients.
    """
    return constants.negative_curvature * squared_distances


def expansion(constants: ShallowConstants, step_size: float) -> float:
    """Lemma 5: ‖D − ηg‖² is at most 1/(1 − 2ηκ) times ‖D‖², if 2ηκ < 1."""
    contraction = 1 - 2 * step_size * constants.negative_curvature
    return 1 / contraction if contraction > 0 else math.inf


def summed_gradients(constants: ShallowConstants, risks: Floats) -> Floats:
    """Lemma 4: M_T = Σ_{j<T} mean_i ‖∇ℓ(W_j, z_i)‖² ≤ 2G²·Σ_{j<T} risk_j."""
    return 2 * constants.squared_slope * sums_before(risks[:-1])


def stability_from_gradients(
    constants: ShallowConstants, step_size: float, n: int, gradient_sums: Floats
) -> Floats:
    """Lemma 4: stab_T ≤ 4e·(η²T/n²)·(1 − 2ηκ)^−(T−1)·M_T, if 2ηκ < 1."""
    steps, factor = np.arange(len(gradient_sums)), expansion(constants, step_size)
    if math.isinf(factor):
        return np.where(steps == 0, 0.0, np.inf)
    growth = factor ** np.maximum(steps - 1.0, 0.0)
    squared_moves = step_size * (step_size * gradient_sums)
    return np.where(steps == 0, 0.0, 4 * math.e * steps / n**2 * growth * squared_moves)


def stability(constants: ShallowConstants, step_size: float, n: int, risks: Floats) -> Floats:
    """Lemma 4: stab_T ≤ 4e·(η²T/n²)·(1 − 2ηκ)^−(T−1)·2G²·Σ_{j<T} risk_j, if 2ηκ < 1."""
    return stability_from_gradients(constants, step_size, n, summed_gradients(constants, risks))


def gap_from_stability(constants: ShallowConstants, stability: Floats, risks: Floats) -> Floats:
    """Lemma 3: gap ≤ G·√(2P·risk) + ½G²P, where P bounds the stability in the spectral norm."""
    slope = constants.model_slope
    return slope * np.sqrt(2 * stability * risks) + constants.squared_slope * stability / 2


def sufficient_width(constants: ShallowConstants, width: int, horizons: Floats) -> Floats:
    """Theorem 1's condition 3ηTκ ≤ 1, solved for the width: m ≥ 18·(ηT)²·Cx⁴·B2²·C0."""
    return np.where(horizons > 0, width * (3 * horizons * constants.negative_curvature) ** 2, 0.0)


def gap_factor(constants: ShallowConstants, n: int, horizons: Floats | float) -> Floats:
    """Theorem 1's factor A = 4e^1.5·s + 4e³·s², with s = G²ηT/n. `horizons` holds ηT."""
    reach = constants.squared_slope * np.asarray(horizons) / n
    return np.asarray(4 * math.e**1.5 * reach + 4 * math.e**3 * reach**2)


def gap(constants: ShallowConstants, step_size: float, n: int, risks: Floats) -> Floats:
    """Theorem 1: gap_T ≤ A·(1/T)·Σ_{j<T} risk_j."""
    steps = np.arange(len(risks))
    factor = gap_factor(constants, n, step_size * steps)
    return np.asarray(factor * sums_before(risks[:-1]) / np.maximum(steps, 1))


def gap_from_start(
    constants: ShallowConstants, n: int, horizons: Floats | float, start_risk: float
) -> Floats:
    """Corollary 1: gap_T ≤ A·start_risk, for the expected risk at the start or its bound C0."""
    return np.asarray(gap_factor(constants, n, horizons) * start_risk)


def oracle_strength(constants: ShallowConstants, start_risk: float, horizons: Floats) -> Floats:
    """The oracle is Δ = min_W L_S(W) + ½λ‖W − W₀‖², with λ = 1/(ηT) + H·√(2·L_S(W₀))."""
    with np.errstate(divide="ignore"):
        return np.asarray(1 / horizons + constants.model_curvature * math.sqrt(2 * start_risk))


def oracle_objective(strengths: Floats, risk: Floats | float, distance: Floats | float) -> Floats:
    """Lemma 2: L_S(W_T) ≤ (1/T)·Σ_{j=1..T} L_S(W_j) ≤ Δ ≤ L_S(W) + ½λ‖W − W₀‖², for any W."""
    # The start pays no penalty, also at step 0, where λ is infinite.
    return np.asarray(risk + np.where(distance > 0, strengths, 0.0) * np.square(distance) / 2)


def oracle_floor(
    constants: ShallowConstants, strengths: Floats, risks: Floats, values: Floats, slopes: Floats
) -> Floats:
    """Bound Δ from below, given a point's risk, its objective and the norm of its gradient.

    By Equation 17 the objective lies, everywhere, above a parabola that touches it at the point and
    has curvature μ = λ − H·√(2·risk). So Δ ≥ value − slope²/(2μ) if μ > 0, which is so for every
    point that is no worse than the start.
    """
    curvature = strengths + smallest_eigenvalue(constants, risks)
    drop = np.square(slopes) / (2 * np.where(curvature > 0, curvature, 1.0))
    return np.where(curvature > 0, np.maximum(values - drop, 0.0), 0.0)


def summed_risk(steps: Floats | int, oracles: Floats) -> Floats:
    """Lemma 2: Σ_{j<T} L_S(W_j) ≤ 2T·Δ."""
    return np.asarray(2 * steps * oracles)


def true_risk(
    constants: ShallowConstants, n: int, horizons: Floats | float, oracles: Floats | float
) -> Floats:
    """Corollary 2: E L(W_T) ≤ (1 + 2A)·E Δ."""
    return np.asarray((1 + 2 * gap_factor(constants, n, horizons)) * oracles)


def true_risk_constant(constants: ShallowConstants) -> float:
    """Corollary 2 leaves C open in (1 + C·(ηT/n)·(1 + ηT/n))·E Δ. max(8e^1.5·G², 8e³·G⁴) serves."""
    squared = constants.squared_slope
    return 8 * squared * max(math.e**1.5, math.e**3 * squared)


def excess_risk(
    constants: ShallowConstants,
    n: int,
    horizons: Floats | float,
    distance: float,
    noise_variance: float,
) -> Floats:
    """Early stopping: E L(W_T) − σ²/2 ≤ A·σ² + (1 + 2A)·2R²/(3ηT), under Theorem 1's conditions.

    The targets are those of a teacher at distance R from the start, plus centred noise of variance
    σ². This is Corollary 2 with the teacher as the oracle's point. If ηT = n^α it is of order
    n^(α−1) + n^−α.
    """
    factor = gap_factor(constants, n, horizons)
    with np.errstate(divide="ignore"):
        bias = 2 * np.square(distance) / (3 * np.asarray(horizons)) if distance else 0.0
    return np.asarray(factor * noise_variance + (1 + 2 * factor) * bias)


def prediction_change(constants: ShallowConstants, distance: float) -> float:
    """Equation 15: |f_W − f_V| ≤ G·‖W − V‖, in the spectral norm and so in Frobenius's too."""
    return constants.model_slope * distance


def squared_gradient(constants: ShallowConstants, losses: Floats) -> Floats:
    """Equation 15, for one row's loss: ‖∇ℓ‖² ≤ 2G²·ℓ."""
    return 2 * constants.squared_slope * losses


def remainder(layers: Layers, move: Floats, inputs: Floats) -> Floats:
    """Lemma 8: e(x) = Σ_k u_k·⟨x, D_k⟩²·∫₀¹(1 − τ)·φ″(⟨x, V_k + τD_k⟩)dτ, by Gauss-Legendre.

    V is `layers.hidden` and D is `move`, both (width, d). The result is (n, outputs).
    """
    points, weights = np.polynomial.legendre.leggauss(64)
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
    """Theorem 2: Δ ≤ ½·strength·Q̂ + H²Q̂²/8, for the strengths of `oracle_strength`."""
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
