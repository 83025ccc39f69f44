"""The convex set W on which a two-layer network has the constants that Richards & Rabbat assume.

W = {‖v‖∞ ≤ L_v, ‖w − w₀‖ ≤ D}. With both layers trained, no constants hold on the whole space.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from stablegd.base.arrays import Floats
from stablegd.models.losses import Loss
from stablegd.models.smoothness import Support, smoothness
from stablegd.models.two_layer import TwoLayerNet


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
    lipschitz_loss = math.isfinite(max_slope)
    push = (max_slope if lipschitz_loss else support.start_error) * horizons
    start = float(np.abs(net.output).max())
    max_output = np.full_like(push, start)
    if layers.both:
        speed = layers.scale * layers.activation.max_value
        if holding is not None:
            push = np.maximum(push, (np.abs(holding.output).max() - start) / speed)
        max_output = start + speed * push
    if lipschitz_loss:
        return Region(max_output, np.full_like(push, np.inf), np.full_like(push, max_slope))
    radius = support.start_error * np.sqrt(horizons)
    if holding is not None:
        radius = np.maximum(radius, np.linalg.norm(holding.parameters - net.parameters))
    model_slope = net.derivative_bounds(support.input_norm, push).first
    return Region(max_output, radius, support.start_error + model_slope * radius)


def risk_curvature(
    net: TwoLayerNet, loss: Loss, sample: Support, second_moment: float, horizons: Floats
) -> tuple[Floats, Floats]:
    """Return β and ε of the training risk itself, which can be below those of a single row.

    For a loss with a bounded derivative, √‖S‖ takes the place of the largest ‖x‖, where
    ‖S‖ = `second_moment` is that of XᵀX/n.
    """
    if math.isfinite(loss.suprema[0]):
        sample = replace(sample, input_norm=math.sqrt(second_moment))
    constants = smoothness(net, loss, sample, horizons)
    return constants.smoothness, constants.weak_convexity
