"""The results of Richards & Kuzborskij (2021), in corrected form, as functions of constants.

Arrays run over the step T = 0, 1, 2 and so on. `risks` holds the expected training risk at each.
docs/bounds.md says where each form differs from the printed one.
"""

import math

import numpy as np

from stablegd.base.arrays import Floats
from stablegd.models.shallow import ShallowConstants


def smallest_eigenvalue(constants: ShallowConstants, risks: Floats) -> Floats:
    """Lemma 1: λmin ≥ −H·√(2·L_S)."""
    return np.asarray(-constants.model_curvature * np.sqrt(2 * risks))


def largest_eigenvalue(constants: ShallowConstants, risks: Floats) -> Floats:
    """Lemma 1: λmax ≤ min(ρ, G² + H·√(2·L_S))."""
    local = constants.squared_slope - smallest_eigenvalue(constants, risks)
    return np.asarray(np.minimum(constants.global_smoothness, local))


def stability(constants: ShallowConstants, step_size: float, n: int, risks: Floats) -> Floats:
    """Lemma 4: stab_T ≤ 4e·(η²T/n²)·(1 − 2ηκ)^−(T−1)·2G²·Σ_{j<T} risk_j, if 2ηκ < 1."""
    steps = np.arange(len(risks))
    contraction = 1 - 2 * step_size * constants.negative_curvature
    if contraction <= 0:
        return np.where(steps == 0, 0.0, np.inf)
    squared_moves = 2 * np.square(step_size * constants.model_slope) * _sums_before(risks)
    growth = contraction ** -np.maximum(steps - 1.0, 0.0)
    return np.asarray(4 * math.e * steps / n**2 * growth * squared_moves)


def gap_from_stability(constants: ShallowConstants, stability: Floats, risks: Floats) -> Floats:
    """Lemma 3: gap ≤ G·√(2P·risk) + ½G²P, where P bounds the stability in the spectral norm."""
    slope = constants.model_slope
    return slope * np.sqrt(2 * stability * risks) + constants.squared_slope * stability / 2


def sufficient_width(constants: ShallowConstants, width: int, horizons: Floats) -> Floats:
    """Theorem 1's condition 3ηTκ ≤ 1, solved for the width: m ≥ 18·(ηT)²·Cx⁴·B2²·C0."""
    return np.where(horizons > 0, width * (3 * horizons * constants.negative_curvature) ** 2, 0.0)


def gap(constants: ShallowConstants, step_size: float, n: int, risks: Floats) -> Floats:
    """Theorem 1: gap_T ≤ (4e^1.5·s + 4e³·s²)·(1/T)·Σ_{j<T} risk_j, with s = G²ηT/n."""
    steps = np.arange(len(risks))
    reach = constants.squared_slope * step_size * steps / n
    factor = 4 * math.e**1.5 * reach + 4 * math.e**3 * reach**2
    return np.asarray(factor * _sums_before(risks) / np.maximum(steps, 1))


def oracle_strength(constants: ShallowConstants, start_risk: float, horizons: Floats) -> Floats:
    """The oracle is Δ = min_W L_S(W) + ½λ‖W − W₀‖², with λ = 1/(ηT) + H·√(2·L_S(W₀))."""
    with np.errstate(divide="ignore"):
        return np.asarray(1 / horizons + constants.model_curvature * math.sqrt(2 * start_risk))


def _sums_before(values: Floats) -> Floats:
    return np.concatenate([[0.0], np.cumsum(values[:-1])])
