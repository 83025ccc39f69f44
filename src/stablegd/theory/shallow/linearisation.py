"""A model's first-order expansion at the start: its error, and where it fits every row."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Generic

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stablegd.base.arrays import Floats, as_columns, as_inputs
from stablegd.base.errors import InputError
from stablegd.base.memory import require_memory
from stablegd.models.linear import LinearModel
from stablegd.models.protocol import Model, require_model
from stablegd.models.two_layer import TwoLayerNet
from stablegd.spectrum.tangent import tangent_kernel
from stablegd.theory.shallow.formulas import remainder_bound
from stablegd.training.trajectory import ModelT

# Rounding moves an eigenvalue by about 10⁻¹⁶ of the largest, so above this Q̂ keeps five digits.
_SMALLEST_SHARE = 1e-10


@dataclass(frozen=True, eq=False)
class Linearisation:
    """Three arrays, each shaped like the model's predictions.

    Attributes:
        predictions: f(x; w₀) + J₀·(w − w₀).
        remainder: The measured f(x; w) minus `predictions`.
        bound: A bound on the remainder's size, rounding apart. It is infinite for a model whose
            curvature is not known.
    """

    predictions: Floats
    remainder: Floats
    bound: Floats


def linearise(start: Model, model: Model, X: ArrayLike) -> Linearisation:
    """Expand `model` to first order about `start`, which is the same model at other parameters.

    For a two-layer network with output weights u, whose hidden weights moved by D, the bound is
    ½·max|u|·B2·‖x‖²·‖D‖op² (Richards & Kuzborskij 2021, Lemma 8, corrected). Output weights that
    moved by δu add B1·‖x‖·‖D‖op·‖δu‖. Here u includes the factor width^−scaling.

    Args:
        start: The model at w₀, such as `run.start`.
        model: The model at w, such as `run.model`.
        X: The rows at which to compare the two, (n, d).
    """
    require_model(start)
    require_model(model)
    if _architecture(start) != _architecture(model):
        raise InputError(
            "start and model differ in more than their trained parameters. "
            "Pass two points of one run, such as run.start and run.model."
        )
    inputs, move = as_inputs(X, start.n_features), model.parameters - start.parameters
    predictions = start.predict(inputs) + start.jacobian_product(inputs, move)
    remainder = model.predict(inputs).reshape(predictions.shape) - predictions
    if isinstance(start, TwoLayerNet):
        bound = _network_bound(start, move, inputs).reshape(predictions.shape)
    else:
        bound = np.full(predictions.shape, 0.0 if isinstance(start, LinearModel) else np.inf)
    return Linearisation(predictions, remainder, bound)


def _architecture(model: Model) -> tuple[object, ...]:
    shared = (type(model), model.n_features, model.n_outputs, model.parameters.size)
    if not isinstance(model, TwoLayerNet):
        return shared
    frozen = model.output.ravel().tolist() if model.trained == "first" else None
    return (*shared, model.activation, model.scaling, frozen)


def _network_bound(start: TwoLayerNet, move: Floats, inputs: Floats) -> Floats:
    layers, phi = start.layers, start.layers.activation
    hidden, output = layers.split(move)
    distance, norms = float(np.linalg.norm(hidden, 2)), np.linalg.norm(inputs, axis=1)[:, None]
    curvatures = layers.scale * np.abs(layers.output).max(axis=0) * phi.max_second * norms**2
    bound = remainder_bound(curvatures, distance)
    if layers.both:
        bound += layers.scale * phi.max_first * norms * distance * np.linalg.norm(output, axis=0)
    return bound


@dataclass(frozen=True, eq=False)
class Interpolant(Generic[ModelT]):
    """The minimum-norm interpolant of a linearised model. Every number is measured.

    Attributes:
        model: The model at w₀ + Jᵀ(JJᵀ)⁻¹r. Its linearisation fits every row, so its own errors
            are the remainders of `linearise`.
        squared_distance: Q̂ = rᵀ(JJᵀ)⁻¹r, which is ‖w − w₀‖².
        smallest_eigenvalue: That of JJᵀ, on the scale of `tangent_kernel`.
    """

    model: ModelT
    squared_distance: float
    smallest_eigenvalue: float


@dataclass(frozen=True)
class Decomposition:
    """A kernel's rising eigenvalues, its eigenvectors, and the residuals r in that basis."""

    values: Floats
    vectors: Floats
    residuals: Floats

    @classmethod
    def of(cls, kernel: Floats, residuals: Floats) -> Decomposition:
        values, vectors = np.linalg.eigh(kernel)
        return cls(values, vectors, vectors.T @ residuals)

    @property
    def reliable(self) -> NDArray[np.bool_]:
        """Which eigenvalues stand clear of rounding."""
        return np.asarray(self.values > _SMALLEST_SHARE * self.values[-1])

    @property
    def squared_distance(self) -> float:
        """rᵀ·kernel⁻¹·r."""
        return float(self.residuals @ (self.residuals / self.values))

    def solve(self, ridge: float = 0.0) -> Floats:
        """Return (kernel + ridge·I)⁻¹·r."""
        return np.asarray(self.vectors @ (self.residuals / (np.maximum(self.values, 0) + ridge)))

    def singularity(self) -> str | None:
        """Say why the kernel cannot be inverted, or return None if it can."""
        if self.reliable.all():
            return None
        return (
            f"Only {self.reliable.sum():,} of its {len(self.values):,} eigenvalues exceed "
            f"{_SMALLEST_SHARE:g} of the largest. Use fewer rows, or more inputs."
        )


def plain_singularity(inputs: Floats, equations: int, parameters: int | None) -> str | None:
    """Say why a kernel is singular, where the rows alone show it. None counts no parameters."""
    _, first, owners = np.unique(inputs, axis=0, return_index=True, return_inverse=True)
    earliest = first[owners.ravel()]
    if (repeats := np.flatnonzero(earliest != np.arange(len(inputs)))).size:
        row = repeats[0]
        return (
            f"Rows {earliest[row]} and {row} have the same inputs (counting from 0). "
            "Merge the rows that repeat."
        )
    if parameters is not None and equations > parameters:
        return (
            f"There are {equations:,} targets and only {parameters:,} parameters. "
            "Use a larger model, or fewer rows."
        )
    return None


def interpolant(net: ModelT, X: ArrayLike, y: ArrayLike) -> Interpolant[ModelT]:
    """Move `net` as little as possible, so that its linearisation fits every row.

    With the Jacobian J and the residuals r = y − f(X) of `net`, the move is Jᵀ(JJᵀ)⁻¹r. This is the
    point behind Richards & Kuzborskij 2021, Theorem 2. It serves any model.

    Args:
        net: The model at w₀.
        X: The inputs, (n, d).
        y: The targets, (n,) or (n, outputs).

    Raises:
        InputError: JJᵀ is singular, or too nearly so to invert. A pseudo-inverse would give a point
            that need not interpolate, and for which the theorem is false.
    """
    require_model(net)
    inputs = as_inputs(X, net.n_features)
    targets, predictions = as_columns(y, len(inputs), net.n_outputs), net.predict(inputs)
    size = targets.size
    if (reason := plain_singularity(inputs, size, net.parameters.size)) is None:
        require_memory(5 * 8 * size**2, f"Interpolating {size:,} targets", "Pass fewer rows.")
        kernel = tangent_kernel(net, inputs).reshape(size, size)
        parts = Decomposition.of(kernel, targets.ravel() - predictions.ravel())
        reason = parts.singularity()
    if reason is not None:
        raise InputError(f"The tangent kernel is singular, so it gives no interpolant. {reason}")
    move = net.jacobian_transpose_product(inputs, parts.solve().reshape(predictions.shape))
    model = net.with_parameters(net.parameters + move)
    return Interpolant(model, parts.squared_distance, float(parts.values[0]))
