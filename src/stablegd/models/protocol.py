"""What the layers above ask of a model, and the extras that a model may offer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol, Self, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from stablegd.base.arrays import Floats, as_vector
from stablegd.base.errors import InputError
from stablegd.models.examples import read_examples
from stablegd.models.losses import Loss

Operator = Callable[[Floats], Floats]


@runtime_checkable
class Model(Protocol):
    """An immutable differentiable function f(x; w) with p trained parameters w.

    Inputs X are (n, n_features). Predictions are (n, n_outputs), or (n,) for one output. The risk
    is R(w) = Σ_i weights_i·g(f(x_i; w), y_i), where the weights default to 1/n. A subclass inherits
    `gradient`.
    """

    @property
    def n_features(self) -> int:
        """The number of inputs."""

    @property
    def n_outputs(self) -> int:
        """The number of outputs."""

    @property
    def parameters(self) -> Floats:
        """The trained parameters as one vector (p,). Frozen ones are not in it."""

    def with_parameters(self, parameters: ArrayLike) -> Self:
        """Return the same model at other parameters."""

    def predict(self, X: ArrayLike) -> Floats:
        """Return f at each row."""

    def jacobian_product(self, X: ArrayLike, direction: ArrayLike) -> Floats:
        """Return J·direction, shaped like the predictions, where J = ∂f/∂w."""

    def jacobian_transpose_product(self, X: ArrayLike, coefficients: ArrayLike) -> Floats:
        """Return Jᵀ·coefficients (p,), for coefficients shaped like the predictions."""

    def hessian_operator(
        self,
        X: ArrayLike,
        y: ArrayLike,
        loss: str | Loss = "squared",
        weights: ArrayLike | None = None,
    ) -> Operator:
        """Return the function v ↦ ∇²R·v, with the work that all products share already done."""

    def gradient(
        self,
        X: ArrayLike,
        y: ArrayLike,
        loss: str | Loss = "squared",
        weights: ArrayLike | None = None,
    ) -> Floats:
        """Return ∇R = Jᵀ(weights·g′), shaped (p,)."""
        residuals = Residuals(self, X, y, loss, weights)
        return self.jacobian_transpose_product(residuals.inputs, residuals.slopes)


class Residuals:
    """The weighted derivatives of the loss at a model's predictions, from unchecked arguments."""

    def __init__(
        self, model: Model, X: ArrayLike, y: ArrayLike, loss: str | Loss, weights: ArrayLike | None
    ) -> None:
        _, self._loss, self.inputs, self._targets = read_examples(model, X, y, loss)
        n = len(self.inputs)
        self._predictions = model.predict(self.inputs).reshape(n, -1)
        shares = np.full(n, 1 / n) if weights is None else as_vector(weights, n, "weights")
        self._weights = shares[:, None]
        self.slopes: Floats = self._weights * self._loss.first(self._predictions, self._targets)

    def second_product(self, change: Floats) -> Floats:
        """Return weights·g″·change, shaped (n, k)."""
        return self._weights * self._loss.second_product(self._predictions, self._targets, change)


@runtime_checkable
class HasWeightMatrix(Protocol):
    """A model whose parameters form a matrix, so that they have a spectral norm."""

    def as_matrices(self, vectors: Floats) -> Floats:
        """Reshape parameter vectors (count, p) to matrices (count, rows, columns)."""


@runtime_checkable
class HasCurvatureFloor(Protocol):
    """A model that can bound its Hessian from below without iteration."""

    def curvature_floor(self, X: ArrayLike, y: ArrayLike, loss: str | Loss = "squared") -> float:
        """Return a number that no eigenvalue of the mean loss's Hessian is below."""


@runtime_checkable
class HasTangentKernel(Protocol):
    """A model with a faster way to J·Jᵀ than one pair of Jacobian products for each column."""

    def tangent_block(self, inputs: Floats, others: Floats) -> Floats:
        """Return J(inputs)·J(others)ᵀ, shaped (n, k, n′, k), for checked inputs.

        n·k and n′·k are at most about a thousand. On the diagonal, `others` is `inputs`.
        """


def require_model(model: object) -> None:
    """Say what is wrong when the first argument is not a model."""
    if not isinstance(model, Model):
        raise InputError(
            f"Expected a model, but got {type(model).__name__}. Pass a TwoLayerNet, a LinearModel, "
            "from_torch(module), or an object that meets the stablegd.Model protocol."
        )
