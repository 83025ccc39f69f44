"""The linear model: the convex case, against which a network's behaviour can be compared."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike

from stablegd.base.arrays import (
    Floats,
    as_columns,
    as_count,
    as_floats,
    as_inputs,
    as_vector,
    frozen,
    require_torch,
)
from stablegd.base.errors import InputError
from stablegd.models.losses import Loss
from stablegd.models.protocol import Model, Operator, Residuals
from stablegd.models.smoothness import DerivativeBounds

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True, eq=False, init=False)
class LinearModel(Model):
    """f(x) = x @ coefficients, for coefficients (d,) or (d, k).

    There is no intercept; append a constant column to the inputs for one.

    Attributes:
        coefficients: (d,), or (d, k) for k outputs.
    """

    coefficients: Floats

    def __init__(self, coefficients: ArrayLike) -> None:
        values = as_floats(coefficients, "coefficients")
        if values.ndim not in (1, 2) or values.size == 0:
            raise InputError(
                f"coefficients has shape {values.shape}. Pass (inputs,) or (inputs, outputs)."
            )
        object.__setattr__(self, "coefficients", frozen(values))

    @classmethod
    def zeros(cls, n_features: int) -> Self:
        """Return the model with one output that predicts 0."""
        return cls(np.zeros(as_count(n_features, "n_features")))

    @property
    def n_features(self) -> int:
        return len(self.coefficients)

    @property
    def n_outputs(self) -> int:
        return self.coefficients.size // self.n_features

    @property
    def parameters(self) -> Floats:
        return self.coefficients.ravel()

    def with_parameters(self, parameters: ArrayLike) -> Self:
        vector = as_vector(parameters, self.coefficients.size, "parameters")
        return type(self)(vector.reshape(self.coefficients.shape))

    def to_torch(self) -> nn.Module:
        """Return a float64 PyTorch module of the same function and trained parameters."""
        require_torch()
        from stablegd.backends.pytorch.built_in import LinearModule

        return LinearModule(self.coefficients)

    def predict(self, X: ArrayLike) -> Floats:
        return as_inputs(X, self.n_features) @ self.coefficients

    def jacobian_product(self, X: ArrayLike, direction: ArrayLike) -> Floats:
        return self.with_parameters(direction).predict(X)

    def jacobian_transpose_product(self, X: ArrayLike, coefficients: ArrayLike) -> Floats:
        inputs = as_inputs(X, self.n_features)
        columns = as_columns(coefficients, len(inputs), self.n_outputs, "coefficients")
        return (inputs.T @ columns).ravel()

    def hessian_operator(
        self,
        X: ArrayLike,
        y: ArrayLike,
        loss: str | Loss = "squared",
        weights: ArrayLike | None = None,
    ) -> Operator:
        residuals = Residuals(self, X, y, loss, weights)

        def product(direction: Floats) -> Floats:
            change = residuals.inputs @ direction.reshape(self.n_features, -1)
            return (residuals.inputs.T @ residuals.second_product(change)).ravel()

        return product

    def tangent_block(self, inputs: Floats, others: Floats) -> Floats:
        return np.asarray(np.einsum("ij,ab->iajb", inputs @ others.T, np.eye(self.n_outputs)))

    def as_matrices(self, vectors: Floats) -> Floats:
        return vectors.reshape(len(vectors), self.n_features, -1)

    def curvature_floor(self, X: ArrayLike, y: ArrayLike, loss: str | Loss = "squared") -> float:
        """A convex loss of a linear function is convex."""
        return 0.0

    def derivative_bounds(self, input_norm: float, push: Floats) -> DerivativeBounds:
        zero = np.zeros_like(push)
        return DerivativeBounds(zero + input_norm, zero, zero)

    def prediction_bound(self, input_norm: float) -> float:
        return input_norm * float(np.linalg.norm(self.coefficients))
