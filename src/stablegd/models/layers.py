"""Closed-form derivatives of f(x) = scale·Σ_j output_j·φ(hidden_j·x), on checked arrays.

Shapes: inputs (n, d), hidden (M, d), output (M, k). The Hessian of the risk is the Gauss-Newton
part Jᵀg″J, which is positive semidefinite, plus the residual part Σ_i g′_i·∇²f_i. No second
derivative of f links two neurons, so the residual part is block diagonal by neuron.
"""

from dataclasses import dataclass

import numpy as np

from stablegd.base.arrays import Floats, chunks
from stablegd.base.memory import require_memory
from stablegd.models.activations import Activation, Elementwise
from stablegd.models.protocol import Operator, Residuals


@dataclass(frozen=True)
class Layers:
    """The arrays of a two-layer network, and the layout of its parameter vector."""

    hidden: Floats
    output: Floats
    scale: float
    activation: Activation
    both: bool

    def join(self, hidden: Floats, output: Floats) -> Floats:
        """Flatten the hidden weights, followed by the output weights if those are trained."""
        return np.concatenate([hidden.ravel(), output.ravel()]) if self.both else hidden.ravel()

    def split(self, vector: Floats) -> tuple[Floats, Floats]:
        """Undo `join`. If the output weights are frozen, the second array has no columns."""
        hidden, output = np.split(vector, [self.hidden.size])
        return hidden.reshape(self.hidden.shape), output.reshape(len(self.hidden), -1)

    def tabulate(self, function: Elementwise, inputs: Floats) -> Floats:
        """Return function(hidden_j·x_i), shaped (n, M)."""
        table = np.empty((len(inputs), len(self.hidden)))
        for rows in chunks(*table.shape):
            table[rows] = function(inputs[rows] @ self.hidden.T)
        return table

    def predict(self, inputs: Floats) -> Floats:
        """Return f, shaped (n, k)."""
        parts = [
            self.activation.value(inputs[rows] @ self.hidden.T) @ self.output
            for rows in chunks(len(inputs), len(self.hidden))
        ]
        return self.scale * np.concatenate(parts)


class Jacobian:
    """Products with J = ∂f/∂w at fixed inputs, as thin matrix products with φ′ and φ."""

    def __init__(self, layers: Layers, inputs: Floats) -> None:
        self._layers, self._inputs = layers, inputs
        self._slopes = layers.tabulate(layers.activation.first, inputs)
        self._values = layers.tabulate(layers.activation.value, inputs) if layers.both else None

    def push(self, direction: Floats) -> Floats:
        """Return J·direction, shaped (n, k)."""
        hidden, output = self._layers.split(direction)
        columns = [
            np.einsum("ia,ia->i", self._slopes @ (weights[:, None] * hidden), self._inputs)
            for weights in self._layers.output.T
        ]
        change = np.stack(columns, axis=1)
        if self._values is not None:
            change += self._values @ output
        return np.asarray(self._layers.scale * change)

    def pull(self, coefficients: Floats) -> Floats:
        """Return Jᵀ·coefficients (p,), for coefficients (n, k)."""
        layers = self._layers
        hidden = np.zeros_like(layers.hidden)
        for weights, column in zip(layers.output.T, coefficients.T, strict=True):
            hidden += weights[:, None] * ((column[:, None] * self._inputs).T @ self._slopes).T
        if self._values is None:
            return layers.scale * hidden.ravel()
        return layers.scale * layers.join(hidden, self._values.T @ coefficients)


def tangent_block(layers: Layers, inputs: Floats, others: Floats) -> Floats:
    """Return J(inputs)·J(others)ᵀ, shaped (n, k, n′, k), a few neurons at a time.

    Entry (i, a, j, b) is scale²·⟨x_i, x_j⟩·Σ_m output_ma·output_mb·φ′_im·φ′_jm. Trained output
    weights add scale²·Σ_m φ_im·φ_jm where a = b.
    """
    k, phi, same = layers.output.shape[1], layers.activation, others is inputs
    slopes = np.zeros((len(inputs) * k, len(others) * k))
    values = np.zeros((len(inputs), len(others)))

    def weighted(sums: Floats, output: Floats) -> Floats:
        return (phi.first(sums)[:, None, :] * output.T).reshape(-1, len(output))

    for neurons in chunks(len(layers.hidden), max(slopes.shape)):
        hidden, output = layers.hidden[neurons], layers.output[neurons]
        sums, other_sums = inputs @ hidden.T, others @ hidden.T
        left = weighted(sums, output)
        slopes += left @ (left if same else weighted(other_sums, output)).T
        if layers.both:
            left = phi.value(sums)
            values += left @ (left if same else phi.value(other_sums)).T
    block = slopes.reshape(len(inputs), k, len(others), k) * (inputs @ others.T)[:, None, :, None]
    for column in range(k):
        block[:, column, :, column] += values
    return np.asarray(layers.scale**2 * block)


def hessian_operator(layers: Layers, residuals: Residuals) -> Operator:
    """Return v ↦ (Jᵀg″J + Σ_i g′_i·∇²f_i)·v."""
    n, width = len(residuals.inputs), len(layers.hidden)
    require_memory(
        3 * 8 * n * width,
        f"The Hessian of {width:,} neurons on {n:,} rows",
        "Pass chunk_rows to work on fewer rows at a time, or use a smaller width.",
    )
    jacobian = Jacobian(layers, residuals.inputs)
    residual_part = _residual_operator(layers, residuals.inputs, residuals.slopes)

    def product(direction: Floats) -> Floats:
        gauss_newton = jacobian.pull(residuals.second_product(jacobian.push(direction)))
        return gauss_newton + residual_part(direction)

    return product


def residual_range(layers: Layers, inputs: Floats, slopes: Floats) -> tuple[float, float]:
    """Return the residual part's extreme eigenvalues. The Hessian's are never below the first."""
    n, d = inputs.shape
    coordinates, low, high = inputs, np.inf, -np.inf
    if d > n:
        # The blocks vanish outside the span of the rows, so n coordinates are enough.
        coordinates, low, high = inputs @ np.linalg.qr(inputs.T).Q, 0.0, 0.0
    for neurons in chunks(len(layers.hidden), coordinates.shape[1] ** 2):
        values = np.linalg.eigvalsh(_residual_blocks(layers, inputs, slopes, coordinates, neurons))
        low, high = min(low, float(values.min())), max(high, float(values.max()))
    return low, high


def _residual_blocks(
    layers: Layers, inputs: Floats, slopes: Floats, coordinates: Floats, neurons: slice
) -> Floats:
    """Return the neurons' blocks [[A_j, C_j], [C_jᵀ, 0]], or A_j alone for the first layer.

    A_j = scale·Σ_i (g′_i·output_j)·φ″_ij·x_i x_iᵀ and C_j = scale·Σ_i φ′_ij·x_i g′_iᵀ, with each
    x_i written in `coordinates`.
    """
    hidden, output = layers.hidden[neurons], layers.output[neurons]
    d, k = coordinates.shape[1], output.shape[1]
    size = d + k if layers.both else d
    blocks = np.zeros((len(hidden), size, size))
    for rows in chunks(len(inputs), max(len(hidden), d * size)):
        sums, x, g = hidden @ inputs[rows].T, coordinates[rows], slopes[rows]
        bends = layers.activation.second(sums) * (output @ g.T)
        blocks[:, :d, :d] += np.tensordot(bends, x[:, :, None] * x[:, None, :], axes=1)
        if layers.both:
            mixed = x[:, :, None] * g[:, None, :]
            blocks[:, :d, d:] += np.tensordot(layers.activation.first(sums), mixed, axes=1)
    blocks[:, d:, :d] = blocks[:, :d, d:].transpose(0, 2, 1)
    return layers.scale * blocks


def _residual_operator(layers: Layers, inputs: Floats, slopes: Floats) -> Operator:
    """Multiply by the residual part: by its blocks if they are smaller than φ″, else by φ″."""
    n, d = inputs.shape
    if (d + layers.output.shape[1]) ** 2 <= n:
        blocks = _residual_blocks(layers, inputs, slopes, inputs, slice(None))

        def by_blocks(direction: Floats) -> Floats:
            moved = np.einsum("jab,jb->ja", blocks, np.hstack(layers.split(direction)))
            return layers.join(moved[:, :d], moved[:, d:])

        return by_blocks

    bends = layers.tabulate(layers.activation.second, inputs)
    bends *= slopes @ layers.output.T
    couplings = None
    if layers.both:
        firsts = layers.tabulate(layers.activation.first, inputs)
        couplings = np.stack([firsts.T @ (g[:, None] * inputs) for g in slopes.T], axis=2)

    def by_rows(direction: Floats) -> Floats:
        hidden, output = layers.split(direction)
        sums = inputs @ hidden.T
        sums *= bends
        moved = (inputs.T @ sums).T
        if couplings is None:
            return layers.scale * moved.ravel()
        moved += np.einsum("jac,jc->ja", couplings, output)
        return layers.scale * layers.join(moved, np.einsum("jac,ja->jc", couplings, hidden))

    return by_rows
