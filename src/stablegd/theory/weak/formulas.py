"""The results of Richards & Rabbat (2021), in corrected form, as functions of constants.

The constants may grow with the length of the run, so a function with `ends` evaluates several runs
at once: run j takes the first `ends[j]` of the step sizes and has entry j of each constant. `ends`
ascends. The other functions broadcast their arguments.

For a network, a displacement u has the hidden part A and the output part v, and K is their
interaction. S is XᵀX/n, G1 bounds |g′|, and B1 and B2 bound the activation's derivatives. With both
layers trained, the constants hold only on a convex set W = {‖v‖∞ ≤ L_v, ‖w − w₀‖ ≤ D}.
"""

import math
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from stablegd.base.arrays import Floats, Indices
from stablegd.base.weighted import sums_before
from stablegd.models.activations import Activation
from stablegd.models.layers import Layers
from stablegd.models.losses import Loss
from stablegd.models.smoothness import (
    Smoothness,
    Support,
    coupled_norm,
    mean_slope,
    top_second_moment,
)
from stablegd.models.three_layer import ThreeLayerNet
from stablegd.models.two_layer import TwoLayerNet

# Theorem 1 holds for any α > 0. Its term η^(1/α) favours a small α, and its condition on n a large.
_ALPHAS = np.array([1 / 8, 1 / 4, 1 / 3, 1 / 2, 2 / 3, 1, 3 / 2, 2, 4])[:, None]
Number = TypeVar("Number", float, Floats)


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
    horizon = sums_before(step_sizes)
    earlier = np.concatenate([[0.0], horizon[:-1]])
    spread = 2 * (squared_distance + earlier * descent)  # at least the mean of ‖u − w_s‖²
    nonconvexity = np.where(spread > 0, weak_convexity * spread, 0.0)
    return optimisation_error(squared_distance, horizon, nonconvexity)


def _quotient(top: Floats | float, bottom: Floats) -> Floats:
    """Divide, with 0/0 = 0: a run that has not moved is exactly as good as its start."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(top == 0, 0.0, top / bottom)


def two_layer_smallest_eigenvalue(
    layers: Layers, slope: Floats, output_size: Floats, second_moment: float
) -> Floats:
    """Theorem 3: λmin ≥ −(a + √(a² + 4b²))/2, or −a if only the first layer is trained.

    Here a = scale·G1·B2·‖v‖∞·‖S‖ and b = scale·G1·B1·√‖S‖, with G1 = `slope`,
    ‖v‖∞ = `output_size` and ‖S‖ = `second_moment`.
    """
    scale, phi = layers.scale, layers.activation
    diagonal = scale * slope * phi.max_second * output_size * second_moment
    coupling = scale * slope * phi.max_first * np.sqrt(second_moment) if layers.both else 0.0
    return -coupled_norm(diagonal, coupling)


def three_layer_smallest_eigenvalue(
    net: ThreeLayerNet, slope: Floats, output_size: Floats, second_moment: float
) -> Floats:
    """Theorem 6, sharpened: λmin ≥ −(a + √(a² + 4b²))/2.

    Here a = G1·B2·‖v‖∞·P/(M1^2c·M2^(c−1)), b = G1·B1·√P/(M1^c·M2^(c−½)) and P = ‖S‖·‖A2‖²/M2, where
    ‖A2‖²/M2 = `net.middle_moment`. That is Theorem 3 for inputs stretched by ‖A2‖/M1^c.
    """
    moment = second_moment * net.middle_moment * net.width * net.first_width ** (-2 * net.scaling)
    return two_layer_smallest_eigenvalue(net.layers, slope, output_size, moment)


def nonconvexity_constant(
    slope: Floats, max_output: Floats, activation: Activation, second_moment: float, trace: float
) -> Floats:
    """Return C = G1·max(2·B1·√Tr S, B2·L_v·‖S‖), with which uᵀ∇²R·u ≥ −G_C(u) if ‖v‖∞ ≤ L_v.

    G_C(u) = C·scale·(‖A‖_F² + K). The paper's C has the factor 2 on both terms.
    """
    coupling = 2 * activation.max_first * math.sqrt(trace)
    return slope * np.maximum(coupling, activation.max_second * max_output * second_moment)


def nonconvexity_by_neuron(
    layers: Layers,
    slope: Floats,
    max_output: Floats,
    second_moment: float,
    squared_hidden: float,
    total_weight: float,
) -> Floats:
    """Return a·‖A‖_F² + 2b·Σ_j |v_j|·‖A_j‖, with Theorem 3's a and b. It can serve for G_C(u)."""
    phi = layers.activation
    diagonal = layers.scale * phi.max_second * max_output * second_moment * squared_hidden
    return slope * (diagonal + 2 * phi.max_first * math.sqrt(second_moment) * total_weight)


class Sizes(NamedTuple):
    """‖A‖_F², ‖v‖ and an upper bound on K, for the displacement of a comparison point."""

    squared_hidden: float
    output: float
    interaction: float


@dataclass(frozen=True)
class Charges(Generic[Number]):
    """What a bound adds to R(u): a fixed part, and a rate for ‖u − w₀‖² and for each size."""

    fixed: Number
    squared_distance: Number
    squared_hidden: Number
    output: Number
    interaction: Number

    def total(self, sizes: Sizes) -> Number:
        """Return the sum of the charges on one comparison point."""
        total: Number = (
            self.fixed
            + self.squared_distance * (sizes.squared_hidden + sizes.output * sizes.output)
            + self.squared_hidden * sizes.squared_hidden
            + self.output * sizes.output
            + self.interaction * sizes.interaction
        )
        return total


def both_layers_charges(
    strength: Floats, step_size: float, steps: Floats, fall: Floats
) -> Charges[Floats]:
    """Theorem 4, sharpened. If ηβ ≤ 1, then for any u in W the mean of R_1 to R_t is at most

    R(u) + ‖u − w₀‖²/(2ηt) + C·scale·(1.25·J + 1.25·‖A‖_F² + ½√J·‖v‖ + ½K), with J = η(t − 1)·Δ_t.

    Args:
        strength: C·scale.
        steps: t, at least 1.
        fall: Δ_t = R_0 − R_t.
    """
    spread = step_size * (steps - 1) * np.maximum(fall, 0.0)
    return Charges(
        fixed=1.25 * strength * spread,
        squared_distance=1 / (2 * step_size * steps),
        squared_hidden=1.25 * strength,
        output=strength * np.sqrt(spread) / 2,
        interaction=strength / 2,
    )


def regularised_charges(
    strength: Floats, step_size: float, steps: Floats, fall: Floats
) -> Charges[Floats]:
    """Theorem 4 in the paper's form, which is never below `both_layers_charges`:

    R(u) + ‖u − w₀‖²/(2ηt) + 3·C·scale·ηt·Δ_t + λ·H(u − w₀), with λ = 3·C·scale·max(√Δ_t, 1).
    """
    horizon, fall = step_size * steps, np.maximum(fall, 0.0)
    rate = 3 * strength * np.maximum(np.sqrt(fall), 1.0)
    return Charges(
        fixed=3 * strength * horizon * fall,
        squared_distance=1 / (2 * horizon),
        squared_hidden=rate,
        output=rate * np.sqrt(horizon),
        interaction=rate,
    )


@dataclass(frozen=True)
class Region:
    """The limits of W, each shaped like the horizons.

    Attributes:
        max_output: L_v.
        radius: D. It is infinite for a loss with a bounded derivative, which needs none.
        max_slope: G1 ≥ |g′| on W.
    """

    max_output: Floats
    radius: Floats
    max_slope: Floats


def region(
    net: TwoLayerNet,
    loss: Loss,
    support: Support,
    horizons: Floats,
    holding: TwoLayerNet | None = None,
) -> Region:
    """Return a W that holds every run from `net`, and the network `holding` if one is given.

    With τ the horizon, L_v = ‖v₀‖∞ + scale·B0·G1·τ. The squared loss needs ηβ ≤ 1. It has the
    starting error B in place of G1 there, D = B√τ and G1 = B + F1·D. There must be one output, and
    a bounded activation if both layers are trained.
    """
    max_slope, layers = loss.suprema[0], net.layers
    push = mean_slope(loss, support) * horizons
    start = float(np.abs(net.output).max())
    max_output = np.full_like(push, start)
    if layers.both:
        speed = layers.scale * layers.activation.max_value
        if holding is not None:
            push = np.maximum(push, (np.abs(holding.output).max() - start) / speed)
        max_output = start + speed * push
    if math.isfinite(max_slope):
        return Region(max_output, np.full_like(push, np.inf), np.full_like(push, max_slope))
    radius = support.start_error * np.sqrt(horizons)
    if holding is not None:
        radius = np.maximum(radius, np.linalg.norm(holding.parameters - net.parameters))
    model_slope = net.derivative_bounds(support.input_norm, push).first
    return Region(max_output, radius, support.start_error + model_slope * radius)


def risk_support(loss: Loss, sample: Support, inputs: Floats) -> Support:
    """Return the support from which β and ε of the training risk itself follow, but not L or ρ.

    For a loss with a bounded derivative, averaging the rows lets √‖S‖ stand for the largest ‖x‖.
    """
    if math.isinf(loss.suprema[0]):
        return sample
    return replace(sample, input_norm=math.sqrt(max(top_second_moment(inputs), 0.0)))
