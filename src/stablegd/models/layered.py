"""What the two-layer and the three-layer network share: their products, and their random start."""

from __future__ import annotations

import numbers
from abc import abstractmethod

import numpy as np
from numpy.typing import ArrayLike

from stablegd.base.arrays import Floats, as_columns, as_count, as_inputs, as_vector, choose
from stablegd.base.errors import InputError
from stablegd.models.activations import ACTIVATIONS
from stablegd.models.layers import Layers, hessian_operator
from stablegd.models.losses import Loss
from stablegd.models.protocol import Model, Operator, Residuals


class LayeredNet(Model):
    """A network that computes as two layers, whose weights are a linear map T of its parameters.

    So its Jacobian is J·T and its Hessian Tᵀ·H·T, where J and H are those of `layers`. T is the
    identity unless a subclass says otherwise.
    """

    output: Floats

    @property
    @abstractmethod
    def layers(self) -> Layers:
        """The two-layer network that computes the same function. Not public."""

    @property
    def n_features(self) -> int:
        return int(self.layers.hidden.shape[1])

    @property
    def n_outputs(self) -> int:
        return self.output.size // len(self.output)

    def predict(self, X: ArrayLike) -> Floats:
        return self._shaped(self.layers.predict(as_inputs(X, self.n_features)))

    def jacobian_product(self, X: ArrayLike, direction: ArrayLike) -> Floats:
        inputs = as_inputs(X, self.n_features)
        vector = as_vector(direction, self.parameters.size, "direction")
        return self._shaped(self.layers.jvp(inputs, self._lift(vector)))

    def jacobian_transpose_product(self, X: ArrayLike, coefficients: ArrayLike) -> Floats:
        inputs = as_inputs(X, self.n_features)
        columns = as_columns(coefficients, len(inputs), self.n_outputs, "coefficients")
        return self._lower(self.layers.vjp(inputs, columns))

    def hessian_operator(
        self,
        X: ArrayLike,
        y: ArrayLike,
        loss: str | Loss = "squared",
        weights: ArrayLike | None = None,
    ) -> Operator:
        product = hessian_operator(self.layers, Residuals(self, X, y, loss, weights))
        return lambda direction: self._lower(product(self._lift(direction)))

    def _lift(self, direction: Floats) -> Floats:
        """Return T·direction."""
        return direction

    def _lower(self, vector: Floats) -> Floats:
        """Return Tᵀ·vector."""
        return vector

    def _shaped(self, columns: Floats) -> Floats:
        return columns[:, 0] if self.output.ndim == 1 else columns


def checked_form(activation: str, scaling: float) -> dict[str, object]:
    """Return the two attributes that every network has besides its weights."""
    if not isinstance(scaling, numbers.Real) or not 0 <= scaling <= 2:
        raise InputError(f"scaling is {scaling!r}. Use 0 to 2; the papers use 0.5 to 1.")
    name = choose(activation, {name: name for name in ACTIVATIONS}, "activation")
    return {"activation": name, "scaling": float(scaling)}


def as_even_width(width: int) -> int:
    """Return a width that a random start can fill with pairs."""
    if (width := as_count(width, "The width", 2)) % 2:
        raise InputError(
            f"The width is {width}, but neurons start in cancelling pairs. "
            f"Use an even width, such as {width + 1}."
        )
    return width


def cancelling_pairs(
    generator: np.random.Generator, width: int, fan_in: int, n_outputs: int = 1
) -> tuple[Floats, Floats]:
    """Draw normal weights (width, fan_in) and outputs of ±1. The second half cancels the first."""
    weights = generator.standard_normal((width // 2, fan_in))
    signs = generator.choice([-1.0, 1.0], width // 2 if n_outputs == 1 else (width // 2, n_outputs))
    return np.concatenate([weights, weights]), np.concatenate([signs, -signs])
