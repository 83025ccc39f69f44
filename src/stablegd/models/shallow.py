"""The constants of Richards & Kuzborskij (2021): squared loss, first layer trained."""

import math
from dataclasses import dataclass

import numpy as np

from stablegd.models.smoothness import Support
from stablegd.models.two_layer import TwoLayerNet


@dataclass(frozen=True)
class ShallowConstants:
    """Bounds that hold for every row of the population.

    Attributes:
        model_slope: G = Cx·B1 ≥ ‖∇f‖.
        model_curvature: H = Cx²·B2/√m ≥ ‖∇²f‖.
        start_loss: C0 ≥ ℓ(W₀, z).
        max_error: √m·B0 + Cy ≥ |f − y| at any weights. Infinite for an unbounded activation.
    """

    model_slope: float
    model_curvature: float
    start_loss: float
    max_error: float

    @classmethod
    def of(cls, net: TwoLayerNet, support: Support) -> "ShallowConstants":
        """Compute the constants of a network whose first layer is trained."""
        layers = net.layers
        slope, curvature, _ = net.derivative_bounds(support.input_norm, np.zeros(1))
        total_output = layers.scale * float(np.linalg.norm(layers.output, axis=1).sum())
        max_prediction = total_output * layers.activation.max_value if total_output else 0.0
        return cls(
            model_slope=float(slope[0]),
            model_curvature=float(curvature[0]),
            start_loss=float(np.square(support.start_error)) / 2,
            max_error=max_prediction + support.target,
        )

    @property
    def squared_slope(self) -> float:
        """G², as a product, since a float's power raises where it should overflow to infinity."""
        return self.model_slope * self.model_slope

    @property
    def negative_curvature(self) -> float:
        """κ = H·√(2·C0), which bounds −λmin wherever the risk is below its start."""
        return self.model_curvature * math.sqrt(2 * self.start_loss)

    @property
    def global_smoothness(self) -> float:
        """The paper's ρ = G² + H·(√m·B0 + Cy), which bounds λmax at any weights."""
        bending = self.model_curvature * self.max_error if self.model_curvature else 0.0
        return self.squared_slope + bending

    @property
    def smoothness(self) -> float:
        """The lesser of ρ and G² + 2κ; the second bounds λmax on every segment the proofs use."""
        return min(self.global_smoothness, self.squared_slope + 2 * self.negative_curvature)

    @property
    def largest_step(self) -> float:
        """The step condition is η ≤ 1/(2ρ)."""
        return 1 / (2 * self.smoothness) if self.smoothness else math.inf
