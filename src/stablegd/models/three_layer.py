"""The three-layer network of Richards & Rabbat (2021), Equation 11.

It is a two-layer network whose hidden weights are a fixed linear map T of the first layer.
"""

from __future__ import annotations

import copy
import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike

from stablegd.base.arrays import Floats, as_count, as_floats, as_vector, frozen, require_torch
from stablegd.base.errors import InputError
from stablegd.base.memory import require_memory
from stablegd.models.activations import ACTIVATIONS
from stablegd.models.layered import LayeredNet, as_even_width, cancelling_pairs, checked_form
from stablegd.models.layers import Layers, residual_range
from stablegd.models.losses import Loss
from stablegd.models.protocol import Residuals
from stablegd.models.smoothness import top_second_moment

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True, eq=False)
class _Middle:
    """The frozen layer. All models of a run share one, so its norm is computed once."""

    matrix: Floats
    scale: float

    @cached_property
    def second_moment(self) -> float:
        return top_second_moment(self.matrix)

    def forward(self, first: Floats) -> Floats:
        return self.scale * (self.matrix @ first)

    def backward(self, hidden: Floats) -> Floats:
        return self.scale * (self.matrix.T @ hidden)


@dataclass(frozen=True, eq=False, init=False, repr=False)
class ThreeLayerNet(LayeredNet):
    """f(x) = width^−c · Σ_j output[j]·activation(first_width^−c · middle[j] @ first @ x).

    Immutable. The first activation is linear and the middle layer is frozen. The parameter vector
    is `first.ravel()` followed by `output.ravel()`. There is no default step: give `train` one.

    Attributes:
        first: (first_width, d).
        middle: (width, first_width).
        output: (width,) or, for k outputs, (width, k).
        activation: "tanh", "sigmoid", "erf", "softplus" or "gelu".
        scaling: The exponent c. The paper takes it from ½ to 1.
    """

    first: Floats
    output: Floats
    activation: str
    scaling: float
    _middle: _Middle
    _hidden: Floats

    def __init__(
        self,
        first: ArrayLike,
        middle: ArrayLike,
        output: ArrayLike,
        activation: str = "tanh",
        scaling: float = 0.5,
    ) -> None:
        low, mid = as_floats(first, "first"), as_floats(middle, "middle")
        top = as_floats(output, "output")
        shaped = low.ndim == 2 and top.ndim in (1, 2) and mid.shape == (len(top), len(low))
        if not (shaped and low.size and top.size):
            raise InputError(
                f"first has shape {low.shape}, middle {mid.shape} and output {top.shape}. Pass "
                "first as (first_width, inputs), middle as (width, first_width), and output as "
                "(width,) or (width, outputs)."
            )
        vars(self).update(checked_form(activation, scaling))
        vars(self).update(_middle=_Middle(frozen(mid), len(low) ** -self.scaling))
        self._set_weights(low, top)

    @classmethod
    def random(
        cls,
        n_features: int,
        width: int,
        seed: int = 0,
        *,
        first_width: int | None = None,
        activation: str = "tanh",
        scaling: float = 0.5,
    ) -> Self:
        """Draw standard normal first and middle layers, and output weights of ±1.

        Neuron j + width/2 repeats neuron j's middle weights with the opposite output, so f = 0 at
        the start.

        Args:
            n_features: The number of inputs.
            width: The number of hidden neurons, which must be even.
            seed: Draws the weights.
            first_width: The size of the linear first layer. The default is `width`.
            activation: As for the class.
            scaling: As for the class.
        """
        n_features, width = as_count(n_features, "n_features"), as_even_width(width)
        first_width = width if first_width is None else as_count(first_width, "first_width")
        require_memory(
            3 * 8 * (width * first_width + (width + first_width) * n_features),
            f"A network of widths {first_width:,} and {width:,}",
            "Use a smaller width or first_width.",
        )
        generator = np.random.default_rng(as_count(seed, "The seed", 0))
        first = generator.standard_normal((first_width, n_features))
        middle, output = cancelling_pairs(generator, width, first_width)
        return cls(first, middle, output, activation, scaling)

    def __repr__(self) -> str:
        return (
            f"ThreeLayerNet(width={self.width}, first_width={self.first_width}, "
            f"n_features={self.n_features}, n_outputs={self.n_outputs}, "
            f"activation={self.activation!r}, scaling={self.scaling})"
        )

    @property
    def middle(self) -> Floats:
        """The frozen weights, (width, first_width)."""
        return self._middle.matrix

    @property
    def width(self) -> int:
        """The number of neurons that have an activation."""
        return len(self.output)

    @property
    def first_width(self) -> int:
        """The number of linear neurons."""
        return len(self.first)

    @property
    def layers(self) -> Layers:
        output, scale = self.output.reshape(self.width, -1), self.width**-self.scaling
        return Layers(self._hidden, output, scale, ACTIVATIONS[self.activation], both=True)

    @property
    def middle_moment(self) -> float:
        """‖middle‖²/width, in the spectral norm and by a dense solver. Not public."""
        return self._middle.second_moment

    @property
    def parameters(self) -> Floats:
        return np.concatenate([self.first.ravel(), self.output.ravel()])

    def with_parameters(self, parameters: ArrayLike) -> Self:
        first, output = self._split(parameters, "parameters")
        # The constructor would check and copy the middle layer, at every step of a run.
        moved = copy.copy(self)
        moved._set_weights(first, output)
        return moved

    def to_torch(self) -> nn.Module:
        """Return a float64 PyTorch module of the same function and trained parameters."""
        require_torch()
        from stablegd.backends.pytorch.built_in import ThreeLayerModule

        return ThreeLayerModule(self.first, self.middle, self.output, self.activation, self.scaling)

    def curvature_floor(self, X: ArrayLike, y: ArrayLike, loss: str | Loss = "squared") -> float:
        """Bound the residual part as if T stretched every direction as much as it does any."""
        residuals = Residuals(self, X, y, loss, None)
        stretch = self._middle.scale * math.sqrt(self.width * self.middle_moment)
        if not stretch:
            return 0.0  # f is linear in the output weights, and the first layer has no effect
        layers = replace(self.layers, hidden=self._hidden / stretch)
        return min(0.0, residual_range(layers, stretch * residuals.inputs, residuals.slopes)[0])

    def _set_weights(self, first: Floats, output: Floats) -> None:
        hidden = frozen(self._middle.forward(first))
        vars(self).update(first=frozen(first), output=frozen(output), _hidden=hidden)

    def _split(self, values: ArrayLike, name: str) -> tuple[Floats, Floats]:
        vector = as_vector(values, self.first.size + self.output.size, name)
        first, output = np.split(vector, [self.first.size])
        return first.reshape(self.first.shape), output.reshape(self.output.shape)

    def _lift(self, direction: Floats) -> Floats:
        first, output = self._split(direction, "direction")
        return self.layers.join(self._middle.forward(first), output)

    def _lower(self, vector: Floats) -> Floats:
        hidden, output = self.layers.split(vector)
        return np.concatenate([self._middle.backward(hidden).ravel(), output.ravel()])
