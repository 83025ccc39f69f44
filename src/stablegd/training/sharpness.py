"""The automatic step size, which shrinks as the full run's curvature grows."""

import numpy as np

from stablegd.backends.leg import Leg, Rows, advance
from stablegd.base.arrays import Floats, Indices
from stablegd.models.protocol import Model

# Descent is stable while η·λmax < 2, and with momentum near 1 while η·λmax < 4/3. The rest is room
# for λmax to grow between probes.
STEP_TIMES_SHARPNESS = 0.8
_FIRST_PRODUCTS, _LATER_PRODUCTS = 16, 4


def next_probe(step: int) -> int:
    """Return the step of the probe after this one. It depends on nothing else, unlike a round."""
    return step + min(64, max(4, step // 4))


def sharpness(
    model: Model, rows: Rows, trained: Indices, weights: Floats, direction: Floats | None
) -> tuple[float, Floats]:
    """Estimate the Hessian's norm by power iteration, and return it with its direction.

    The products are differences of gradients, so they run at the speed of training.

    Args:
        direction: What the last probe returned, or None for the first.
    """

    def gradient(point: Floats) -> Floats:
        # After one step of size 0 and momentum 0, the velocity is the gradient.
        leg = Leg(point, trained, trained[:0], np.zeros(1), momenta=np.zeros(1))
        return np.asarray(advance(model, rows, leg).velocity, np.float64)

    def unit(vector: Floats) -> Floats:
        return vector / (np.linalg.norm(vector) or 1.0)

    products, here = _LATER_PRODUCTS, gradient(weights)
    if direction is None:
        products, direction = _FIRST_PRODUCTS, np.random.default_rng(0).standard_normal(len(here))
    # A direction that is turning unstable comes to dominate the gradient, even if it is a new one.
    direction = unit(direction) + np.copysign(0.5, direction @ here) * unit(here)
    reach = np.cbrt(float(np.finfo(weights.dtype).eps)) * max(1.0, float(np.abs(weights).max()))
    for _ in range(products):
        moved = (weights + reach * unit(direction)).astype(weights.dtype)
        change = gradient(moved) - here
        direction = change if change.any() else direction
    return float(np.linalg.norm(change) / reach), direction
