"""Step sizes that we choose: the theory's safe one, one to learn with, and the automatic one."""

import math
from collections.abc import Callable

import numpy as np

from stablegd.base.arrays import Floats, as_positive
from stablegd.base.errors import InputError
from stablegd.models.losses import Loss, Squared
from stablegd.models.protocol import Model
from stablegd.models.shallow import ShallowConstants
from stablegd.models.smoothness import HasDerivativeBounds, Support, smoothness, top_second_moment
from stablegd.models.two_layer import TwoLayerNet

# Descent is stable while η·λmax < 2, and with momentum near 1 while η·λmax < 4/3. The rest is room
# for λmax to grow between probes.
STEP_TIMES_SHARPNESS = 0.8
_FIRST_PRODUCTS, _LATER_PRODUCTS = 16, 4


def steps_within_horizon(step_sizes: Floats, n: int, exponent: float) -> int | None:
    """Return the last step T with η_0 + … + η_{T−1} ≤ n^exponent, or None if the steps end first.

    For a constant step this is Richards & Kuzborskij's early-stopping rule ηT = n^α.
    """
    if as_positive(exponent, "stop_exponent") > 1:
        raise InputError(f"stop_exponent is {exponent!r}. Use a value up to 1; 0.5 is the best.")
    horizons, limit, rounding = np.cumsum(step_sizes), n**exponent, 1 + 1e-9
    if not len(horizons) or (horizons[-1] + step_sizes[-1]) <= limit * rounding:
        return None
    return int(np.searchsorted(horizons, limit * rounding, side="right"))


def safe_step_size(model: Model, loss: Loss, support: Support, steps: int) -> float | None:
    """Return the step 1/(2·smoothness) that the theorems ask for, or None without constants.

    With the squared loss and the first layer trained, the smoothness is Richards & Kuzborskij's ρ.
    Otherwise it is Richards & Rabbat's β. With both layers trained, β grows with the distance that
    `steps` steps can cover, and the step is found by bisection.
    """
    if not isinstance(model, HasDerivativeBounds):
        return None

    @np.errstate(all="ignore")
    def allowed(step_size: float) -> float:
        if isinstance(model, TwoLayerNet) and model.trained == "first" and type(loss) is Squared:
            return ShallowConstants.of(model, support).largest_step
        constants = smoothness(model, loss, support, np.array([step_size * steps]))
        return float(0.5 / constants.smoothness[0])

    high = allowed(0.0)
    if math.isinf(high):
        return 1.0  # the risk is flat, so every step is safe
    if allowed(high) >= high:
        return high
    low = high / 2
    while allowed(low) < low:
        low, high = low / 2, low
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (middle, high) if middle <= allowed(middle) else (low, middle)
    return low


def learning_step_size(net: TwoLayerNet, loss: Loss, inputs: Floats) -> float:
    """Return 1/(G2·λmax(XᵀX/n)), the step that suits the first layer's Gauss-Newton curvature.

    It uses the average row where the safe step uses the worst, and no theorem covers it. Trained
    output weights add the second moment of the neurons' values to the curvature.
    """
    curvature = top_second_moment(inputs)
    if net.trained == "both":
        layers = net.layers
        # Evenly spaced rows are enough for a heuristic, and keep the table small.
        values = layers.tabulate(layers.activation.value, inputs[:: -(-len(inputs) // 500)])
        curvature += top_second_moment(layers.scale * values)
    return 1 / (loss.suprema[1] * curvature) if curvature else 1.0


def next_probe(step: int) -> int:
    """Return the step of the probe after this one. It depends on nothing else, unlike a round."""
    return step + min(64, max(4, step // 4))


def sharpness(
    gradient: Callable[[Floats], Floats], weights: Floats, direction: Floats | None
) -> tuple[float, Floats]:
    """Estimate the Hessian's norm by power iteration, and return it with its direction.

    The products are differences of gradients, so they run at the speed of training.

    Args:
        direction: What the last probe returned, or None for the first.
    """

    def unit(vector: Floats) -> Floats:
        return vector / (np.linalg.norm(vector) or 1.0)

    products, here = _LATER_PRODUCTS, gradient(weights).astype(np.float64)
    if direction is None:
        products, direction = _FIRST_PRODUCTS, np.random.default_rng(0).standard_normal(len(here))
    # A direction that is turning unstable comes to dominate the gradient, even if it is a new one.
    direction = unit(direction) + np.copysign(0.5, direction @ here) * unit(here)
    radius = np.cbrt(float(np.finfo(weights.dtype).eps)) * max(1.0, float(np.abs(weights).max()))
    for _ in range(products):
        moved = (weights + radius * unit(direction)).astype(weights.dtype)
        change = gradient(moved) - here
        direction = change if change.any() else direction
    return float(np.linalg.norm(change) / radius), direction
