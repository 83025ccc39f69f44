"""Step sizes: the caller's, the theory's safe one, and one large enough to learn with."""

import math
import numbers
from collections.abc import Callable
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from stablegd.base.arrays import Floats, as_floats, as_positive
from stablegd.base.errors import InputError
from stablegd.models.losses import Loss, Squared
from stablegd.models.protocol import Model
from stablegd.models.shallow import ShallowConstants
from stablegd.models.smoothness import HasDerivativeBounds, Support, smoothness, top_second_moment
from stablegd.models.two_layer import TwoLayerNet

StepSize = float | ArrayLike | Callable[[int], float]
Momentum = float | Literal["auto"]

_MOST_MOMENTUM = 0.99


def schedule(step_size: StepSize, steps: int) -> Floats:
    """Return η for each step, from a constant, a sequence, or a function of the step number."""
    if callable(step_size):
        step_size = [step_size(step) for step in range(steps)]
    if not isinstance(step_size, list | tuple) and np.ndim(step_size) == 0:
        return np.full(steps, as_positive(np.asarray(step_size).item(), "The step size"))
    sizes = as_floats(step_size, "The step-size schedule")
    if sizes.ndim != 1 or len(sizes) < steps:
        raise InputError(
            f"The step-size schedule has shape {sizes.shape}, but there are {steps} steps. "
            "Give one step size for each."
        )
    if (sizes < 0).any():
        raise InputError(
            f"The step size at step {np.argmax(sizes < 0)} is negative. Use sizes of 0 or more."
        )
    return sizes[:steps].copy()


def momentum_schedule(momentum: Momentum, steps: int) -> Floats | None:
    """Return μ for each step, or None for plain descent. "auto" is min(0.99, t/(t + 3))."""
    if isinstance(momentum, str) and momentum == "auto":
        return np.minimum(_MOST_MOMENTUM, np.arange(steps) / (np.arange(steps) + 3))
    if not isinstance(momentum, numbers.Real) or not 0 <= float(momentum) < 1:
        raise InputError(f"momentum is {momentum!r}. Use 'auto', or a number from 0 to below 1.")
    return np.full(steps, float(momentum)) if momentum else None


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
