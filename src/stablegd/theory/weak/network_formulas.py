"""Richards & Rabbat's (2021) results for networks, in corrected form, as functions of constants.

A displacement u has the hidden part A and the output part v, and K is their interaction. S is
XᵀX/n, G1 bounds |g′|, and B1 and B2 bound the activation's derivatives.
"""

import math
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from stablegd.base.arrays import Floats
from stablegd.models.activations import Activation
from stablegd.theory.weak.formulas import two_layer_smallest_eigenvalue

Number = TypeVar("Number", float, Floats)


def three_layer_smallest_eigenvalue(
    slope: Floats,
    output_size: Floats,
    *,
    first_width: int,
    width: int,
    scaling: float,
    activation: Activation,
    second_moment: float,
    middle_moment: float,
) -> Floats:
    """Theorem 6, sharpened: λmin ≥ −(a + √(a² + 4b²))/2.

    Here a = G1·B2·‖v‖∞·P/(M1^2c·M2^(c−1)), b = G1·B1·√P/(M1^c·M2^(c−½)) and P = ‖S‖·‖A2‖²/M2, where
    ‖A2‖²/M2 = `middle_moment`. That is Theorem 3 for inputs stretched by ‖A2‖/M1^c.
    """
    return two_layer_smallest_eigenvalue(
        slope,
        output_size,
        scale=width**-scaling,
        max_first=activation.max_first,
        max_second=activation.max_second,
        second_moment=second_moment * middle_moment * width * first_width ** (-2 * scaling),
        both=True,
    )


def nonconvexity_constant(
    slope: Floats, max_output: Floats, activation: Activation, second_moment: float, trace: float
) -> Floats:
    """Return C = G1·max(2·B1·√Tr S, B2·L_v·‖S‖), with which uᵀ∇²R·u ≥ −G_C(u) if ‖v‖∞ ≤ L_v.

    G_C(u) = C·scale·(‖A‖_F² + K). The paper's C has the factor 2 on both terms.
    """
    coupling = 2 * activation.max_first * math.sqrt(trace)
    return slope * np.maximum(coupling, activation.max_second * max_output * second_moment)


def nonconvexity_by_neuron(
    slope: float,
    max_output: float,
    activation: Activation,
    second_moment: float,
    *,
    scale: float,
    squared_hidden: float,
    total_weight: float,
) -> float:
    """Return a·‖A‖_F² + 2b·Σ_j |v_j|·‖A_j‖, with Theorem 3's a and b. It can serve for G_C(u)."""
    diagonal = scale * activation.max_second * max_output * second_moment * squared_hidden
    return slope * (diagonal + 2 * activation.max_first * math.sqrt(second_moment) * total_weight)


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
