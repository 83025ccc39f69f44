"""`complexity`: the measures of a network's size in Richards & Rabbat (2021), Section A.2."""

import math
import numbers
from dataclasses import dataclass

import numpy as np

from stablegd.base.arrays import Floats
from stablegd.base.errors import InputError
from stablegd.models.three_layer import ThreeLayerNet
from stablegd.models.two_layer import TwoLayerNet
from stablegd.theory.weak.interaction import Bracket, interaction


@dataclass(frozen=True)
class Complexity:
    """The size of hidden weights A and output weights v, computed from the weights alone.

    Attributes:
        total_weight: scale·Σ_j |v_j|·‖A_j‖, which is never below scale·K.
        norm_term: ‖A‖_F² + √horizon·‖v‖.
        interaction: K, the largest ‖Σ_j z_j·v_j·A_j‖ over signs z. This is an ∞→2 norm.
        penalty: H = norm_term + K, the regulariser of Theorem 4.
        nonconvexity: G_C at C = 1, which is scale·(‖A‖_F² + K). G_C is proportional to C.
        scale: width^−scaling. The paper compares scale·H with the Total Weight.
    """

    total_weight: float
    norm_term: float
    interaction: Bracket
    penalty: Bracket
    nonconvexity: Bracket
    scale: float


def complexity(
    net: TwoLayerNet | ThreeLayerNet,
    start: TwoLayerNet | ThreeLayerNet | None = None,
    *,
    horizon: float = 0.0,
) -> Complexity:
    """Measure a network's weights or, given `start`, their displacement from it.

    K is exact for up to 20 neurons, and bracketed for more. A ThreeLayerNet is measured as the
    two-layer network that computes the same function: A = first_width^−scaling·middle @ first.

    Args:
        net: A network with one output.
        start: A network of the same shape and scaling, such as `run.start`.
        horizon: ηt, the sum of the step sizes, by whose root H weighs the output weights.
    """
    if not isinstance(horizon, numbers.Real) or not 0 <= float(horizon) < math.inf:
        raise InputError(f"horizon is {horizon!r}. Use a finite number of 0 or more.")
    hidden, output = _weights(net, "net")
    if start is not None:
        start_hidden, start_output = _weights(start, "start")
        if start_hidden.shape != hidden.shape or start.scaling != net.scaling:
            raise InputError(
                f"net is {net!r}, but start is {start!r}. Pass a start with the same width, "
                "inputs and scaling, such as run.start."
            )
        hidden, output = hidden - start_hidden, output - start_output

    scale, coupled = net.layers.scale, interaction(hidden, output)
    squares = np.einsum("ja,ja->j", hidden, hidden)
    squared_norm = float(squares.sum())
    norm_term = squared_norm + math.sqrt(horizon) * math.hypot(*output)
    return Complexity(
        total_weight=scale * float(np.abs(output) @ np.sqrt(squares)),
        norm_term=norm_term,
        interaction=coupled,
        penalty=Bracket(norm_term + coupled.lower, norm_term + coupled.upper),
        nonconvexity=Bracket(
            scale * (squared_norm + coupled.lower), scale * (squared_norm + coupled.upper)
        ),
        scale=scale,
    )


def _weights(net: object, name: str) -> tuple[Floats, Floats]:
    if not isinstance(net, TwoLayerNet | ThreeLayerNet):
        raise InputError(
            f"{name} is a {type(net).__name__}. Pass a TwoLayerNet or a ThreeLayerNet, "
            "such as run.model."
        )
    if net.n_outputs != 1:
        raise InputError(
            f"{name} has {net.n_outputs} outputs, but these measures are defined for one. "
            "Build a network from one column of its output weights."
        )
    return net.layers.hidden, net.output.ravel()
