"""Smoothness constants of a loss composed with a model, on a region that no run leaves.

Richards & Rabbat (2021) assume such constants; docs/bounds.md derives them. Every function accepts
an array of horizons and then gives an array of constants.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from stablegd.base.arrays import Floats
from stablegd.models.losses import Loss
from stablegd.models.protocol import Model


class DerivativeBounds(NamedTuple):
    """Bounds on the operator norms of ∇f, ∇²f and ∇³f in the parameters (F1, F2 and F3)."""

    first: Floats
    second: Floats
    third: Floats


@runtime_checkable
class HasDerivativeBounds(Protocol):
    """A model that the theory has constants for."""

    @property
    def n_outputs(self) -> int:
        """The number of outputs."""

    @property
    def parameters(self) -> Floats:
        """The trained parameters."""

    def derivative_bounds(self, input_norm: float, push: Floats) -> DerivativeBounds:
        """Bound f's derivatives for ‖x‖ ≤ input_norm, on runs with Σ_s η_s·mean|g′| ≤ push."""

    def prediction_bound(self, input_norm: float) -> float:
        """Bound |f(x)| for ‖x‖ ≤ input_norm, at the present parameters."""


@runtime_checkable
class HasKinks(Protocol):
    """A model or a loss that may not be smooth."""

    @property
    def kinks(self) -> tuple[str, ...]:
        """The names of its operations that have no continuous second derivative."""


@dataclass(frozen=True)
class Support:
    """Bounds that hold for every row of the population: ‖x‖, |y| and |f(x; w₀) − y|."""

    input_norm: float
    target: float
    start_error: float

    @classmethod
    def of_sample(cls, model: Model, inputs: Floats, targets: Floats) -> "Support":
        """Take the maxima over a sample of inputs and targets (n, k).

        Packed inputs have no norm, and class numbers no error. Those maxima are infinite.
        """

        def longest(rows: Floats) -> float:
            return float(np.linalg.norm(rows.reshape(len(rows), -1), axis=1).max())

        predictions = model.predict(inputs).reshape(len(inputs), -1)
        return cls(
            math.inf if inputs.dtype.names else longest(inputs),
            longest(targets),
            longest(predictions - targets) if predictions.shape == targets.shape else math.inf,
        )


@dataclass(frozen=True)
class Smoothness:
    """Constants of one row's loss ℓ(w), each shaped like the horizons.

    Attributes:
        lipschitz: L ≥ ‖∇ℓ‖.
        smoothness: β ≥ ‖∇²ℓ‖.
        hessian_lipschitz: ρ ≥ ‖∇³ℓ‖.
        weak_convexity: ε, with ∇²ℓ ⪰ −εI.
        model_curvature: F2 ≥ ‖∇²f‖.
    """

    lipschitz: Floats
    smoothness: Floats
    hessian_lipschitz: Floats
    weak_convexity: Floats
    model_curvature: Floats


def mean_slope(loss: Loss, support: Support, n_outputs: int = 1) -> float:
    """Bound the mean of ‖g′‖ along a run: by G1, or for the squared loss by the starting error."""
    max_slope = loss.suprema[0] * math.sqrt(n_outputs)
    return max_slope if math.isfinite(max_slope) else support.start_error


def smoothness(
    model: HasDerivativeBounds,
    loss: Loss,
    support: Support,
    horizons: Floats,
    holding: Sequence[HasDerivativeBounds] = (),
) -> Smoothness:
    """Return the constants for runs whose step sizes sum to at most `horizons`.

    They are L = G1·F1, β = G2·F1² + G1·F2, ρ = G3·F1³ + 3·G2·F1·F2 + G1·F3 and ε = G1·F2.
    The squared loss has no global G1. If ηβ ≤ 1, though, a run stays within B·√horizon of its
    start, where B bounds the starting error, and there G1 = B + F1·B·√horizon.

    The set grows to hold the models `holding` too. Derivative bounds are convex in the weights, so
    on a convex hull they are largest at a corner. The squared loss's ball reaches the farthest one.
    """
    push = mean_slope(loss, support, model.n_outputs) * horizons
    bounds = np.array(model.derivative_bounds(support.input_norm, push))
    for other in holding:
        bounds = np.maximum(bounds, other.derivative_bounds(support.input_norm, np.zeros(1)))
        with np.errstate(divide="ignore", invalid="ignore"):
            reach = np.linalg.norm(other.parameters - model.parameters) / support.start_error
        horizons = np.fmax(horizons, reach**2)
    (f1, f2, f3), (max_slope, g2, g3) = bounds, loss.suprema
    g1: Floats | float = max_slope * math.sqrt(model.n_outputs)
    if math.isinf(max_slope):
        g1 = support.start_error * (1 + f1 * np.sqrt(horizons))
    constants = {
        "lipschitz": g1 * f1,
        "smoothness": g2 * f1**2 + g1 * f2,
        "hessian_lipschitz": g3 * f1**3 + 3 * g2 * f1 * f2 + g1 * f3,
        "weak_convexity": g1 * f2,
        "model_curvature": f2,
    }
    # An overflow times zero is NaN, and infinity is the safe reading of it.
    return Smoothness(**{name: np.fmin(value, np.inf) for name, value in constants.items()})


def coupled_norm(diagonal: Floats, coupling: Floats | float) -> Floats:
    """Return the top eigenvalue of [[a, b], [b, 0]], which is (a + √(a² + 4b²))/2."""
    return (diagonal + np.hypot(diagonal, 2 * coupling)) / 2


def top_second_moment(inputs: Floats, weights: Floats | None = None) -> float:
    """Return λmax of (1/n)·Σ_i weights_i·x_i x_iᵀ, by a dense solver on the smaller Gram matrix."""
    if weights is not None:
        inputs = inputs * np.sqrt(weights)[:, None]
    n, d = len(inputs), inputs.shape[1]
    gram = inputs.T @ inputs if d <= n else inputs @ inputs.T
    return float(np.linalg.eigvalsh(gram)[-1]) / n
