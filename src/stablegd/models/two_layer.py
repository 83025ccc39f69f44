"""The two-layer network of both papers."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike

from stablegd.base.arrays import (
    Floats,
    as_count,
    as_floats,
    as_vector,
    choose,
    frozen,
    require_torch,
)
from stablegd.base.errors import InputError
from stablegd.base.memory import require_memory
from stablegd.models.activations import ACTIVATIONS
from stablegd.models.layered import LayeredNet, as_even_width, cancelling_pairs, checked_form
from stablegd.models.layers import Layers, residual_range, tangent_block
from stablegd.models.losses import Loss
from stablegd.models.protocol import Residuals
from stablegd.models.smoothness import DerivativeBounds, coupled_norm

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True, eq=False, init=False, repr=False)
class TwoLayerNet(LayeredNet):
    """f(x) = width^−scaling · Σ_j output[j]·activation(hidden[j] @ x). Immutable.

    There are no biases; append a constant column to the inputs for them.

    Attributes:
        hidden: (width, d).
        output: (width,) or, for k outputs, (width, k).
        activation: "tanh", "sigmoid", "erf", "softplus" or "gelu".
        scaling: The exponent c. The papers take it from ½ to 1.
        trained: "first" for the hidden weights alone, or "both". The parameter vector is
            `hidden.ravel()`, followed for "both" by `output.ravel()`.
    """

    hidden: Floats
    output: Floats
    activation: str
    scaling: float
    trained: str

    def __init__(
        self,
        hidden: ArrayLike,
        output: ArrayLike,
        activation: str = "tanh",
        scaling: float = 0.5,
        trained: str = "first",
    ) -> None:
        first, second = as_floats(hidden, "hidden"), as_floats(output, "output")
        shaped = first.ndim == 2 and second.ndim in (1, 2) and len(first) == len(second)
        if not (shaped and first.size and second.size):
            raise InputError(
                f"hidden has shape {first.shape} and output {second.shape}. Pass hidden as "
                "(width, inputs), and output as (width,) or (width, outputs)."
            )
        vars(self).update(
            hidden=frozen(first),
            output=frozen(second),
            **checked_form(activation, scaling),
            trained=choose(trained, {"first": "first", "both": "both"}, "trained layers"),
        )

    @classmethod
    def random(
        cls,
        n_features: int,
        width: int = 1024,
        seed: int = 0,
        *,
        activation: str = "tanh",
        scaling: float = 0.5,
        trained: str = "first",
        n_outputs: int = 1,
    ) -> Self:
        """Draw standard normal hidden weights and output weights of ±1, in cancelling pairs.

        Neuron j + width/2 repeats neuron j with the opposite output, so f = 0 at the start.

        Args:
            n_features: The number of inputs.
            width: The number of hidden neurons, which must be even.
            seed: Draws the weights.
            activation: As for the class.
            scaling: As for the class.
            trained: As for the class.
            n_outputs: The number of outputs, such as one for each class.
        """
        n_features, width = as_count(n_features, "n_features"), as_even_width(width)
        n_outputs = as_count(n_outputs, "n_outputs")
        needed = 3 * 8 * width * (n_features + n_outputs)
        require_memory(needed, f"A network of width {width:,}", "Use a smaller width.")
        generator = np.random.default_rng(as_count(seed, "The seed", 0))
        hidden, output = cancelling_pairs(generator, width, n_features, n_outputs)
        return cls(hidden, output, activation, scaling, trained)

    def __repr__(self) -> str:
        return (
            f"TwoLayerNet(width={self.width}, n_features={self.n_features}, "
            f"n_outputs={self.n_outputs}, activation={self.activation!r}, "
            f"scaling={self.scaling}, trained={self.trained!r})"
        )

    @property
    def width(self) -> int:
        """The number of hidden neurons."""
        return len(self.hidden)

    @property
    def layers(self) -> Layers:
        output, scale = self.output.reshape(self.width, -1), self.width**-self.scaling
        both = self.trained == "both"
        return Layers(self.hidden, output, scale, ACTIVATIONS[self.activation], both)

    @property
    def parameters(self) -> Floats:
        return self.layers.join(self.hidden, self.output)

    def with_parameters(self, parameters: ArrayLike) -> Self:
        vector = as_vector(parameters, self.parameters.size, "parameters")
        hidden, output = self.layers.split(vector)
        output = output.reshape(self.output.shape) if output.size else self.output
        return type(self)(hidden, output, self.activation, self.scaling, self.trained)

    def to_torch(self) -> nn.Module:
        """Return a float64 PyTorch module of the same function and trained parameters."""
        require_torch()
        from stablegd.backends.pytorch.built_in import TwoLayerModule

        both = self.trained == "both"
        return TwoLayerModule(self.hidden, self.output, self.activation, self.scaling, both)

    def curvature_floor(self, X: ArrayLike, y: ArrayLike, loss: str | Loss = "squared") -> float:
        residuals = Residuals(self, X, y, loss, None)
        return residual_range(self.layers, residuals.inputs, residuals.slopes)[0]

    def tangent_block(self, inputs: Floats, others: Floats) -> Floats:
        return tangent_block(self.layers, inputs, others)

    def as_matrices(self, vectors: Floats) -> Floats:
        """Give each neuron a row: its hidden weights, then its output weights if trained."""
        parts = np.split(vectors, [self.hidden.size], axis=1)
        return np.concatenate([p.reshape(len(vectors), self.width, -1) for p in parts], axis=2)

    def derivative_bounds(self, input_norm: float, push: Floats) -> DerivativeBounds:
        """Bound f's derivatives where no weight is larger than a run can make it.

        A step moves an output weight by at most η·scale·max|φ|·mean|g′|. An unbounded φ grows with
        the hidden weights, which grow with the output weights, so the two solve a linear system.
        """
        # A NumPy number overflows to infinity, where a Python float's power would raise.
        layers, x = self.layers, np.float64(input_norm)
        phi, scale, root_width = layers.activation, layers.scale, math.sqrt(self.width)
        v = np.full_like(push, np.linalg.norm(layers.output, axis=1).max())
        if not layers.both:
            return DerivativeBounds(
                scale * root_width * v * phi.max_first * x,
                scale * v * phi.max_second * x**2,
                scale * v * phi.max_third * x**3,
            )
        if math.isinf(phi.max_value):
            rise = phi.max_first * x
            longest = np.linalg.norm(self.hidden, axis=1).max()
            start = abs(phi.value(np.zeros(1))[0]) + rise * longest
            time = scale * rise * push
            cosh, sinh = np.cosh(time), np.sinh(time)
            max_value = start * cosh + rise * v * sinh
            v = v * cosh + (start / rise * sinh if rise else scale * start * push)
        else:
            max_value = phi.max_value
            v = v + scale * max_value * push
        return DerivativeBounds(
            scale * root_width * np.hypot(v * phi.max_first * x, max_value),
            scale * coupled_norm(v * phi.max_second * x**2, phi.max_first * x),
            scale * (v * phi.max_third * x**3 + 2 / math.sqrt(3) * phi.max_second * x**2),
        )

    def prediction_bound(self, input_norm: float) -> float:
        """Merge equal neurons, so that pairs cancel, and use φ's supremum or its slope."""
        layers, phi = self.layers, self.layers.activation
        hidden, owner = np.unique(self.hidden, axis=0, return_inverse=True)
        output = np.zeros((len(hidden), self.n_outputs))
        np.add.at(output, owner.ravel(), layers.output)
        sizes = np.linalg.norm(output, axis=1)
        if not sizes.any():
            return 0.0
        at_origin = np.linalg.norm(output.sum(axis=0) * phi.value(np.zeros(1)))
        rise = phi.max_first * input_norm * np.linalg.norm(sizes) * np.linalg.norm(hidden, 2)
        return layers.scale * min(float(sizes.sum()) * phi.max_value, float(at_origin + rise))
