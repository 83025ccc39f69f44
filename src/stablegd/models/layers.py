"""Closed-form derivatives of f(x) = scale·Σ_j output_j·φ(hidden_j·x), on checked arrays.

Shapes: inputs (n, d), hidden (M, d), output (M, k). The Hessian of the risk is the Gauss-Newton
part Jᵀg″J, which is positive semidefinite, plus the residual part Σ_i g′_i·∇²f_i. No second
derivative of f links two neurons, so the residual part is block diagonal by neuron.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from stablegd.base.arrays import Floats, chunks
from stablegd.base.memory import require_memory
from stablegd.models.activations import Activation, Elementwise
from stablegd.models.protocol import Operator, Residuals

# Larger temporaries come fresh from the system each time, which costs more than filling them.
_CACHED_ELEMENTS = 1 << 16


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

    def row_chunks(self, n: int) -> Iterator[slice]:
        """Split n rows so that a table of rows × neurons stays in the cache, if the weights do."""
        return chunks(n, len(self.hidden), max(_CACHED_ELEMENTS, 4 * self.hidden.size))

    def tabulate(self, function: Elementwise, inputs: Floats) -> Floats:
        """Return function(hidden_j·x_i), shaped (n, M)."""
        table = np.empty((len(inputs), len(self.hidden)))
        for rows in self.row_chunks(len(inputs)):
            table[rows] = function(inputs[rows] @ self.hidden.T)
        return table

    def predict(self, inputs: Floats) -> Floats:
        """Return f, shaped (n, k)."""
        parts = [
            self.activation.value(inputs[rows] @ self.hidden.T) @ self.output
            for rows in self.row_chunks(len(inputs))
        ]
        return self.scale * np.concatenate(parts)

    def jvp(self, inputs: Floats, direction: Floats) -> Floats:
        """Return J·direction, shaped (n, k), a few rows at a time."""
        parts = self.row_chunks(len(inputs))
        return np.concatenate([Jacobian(self, inputs[rows]).jvp(direction) for rows in parts])

    def vjp(self, inputs: Floats, coefficients: Floats) -> Floats:
        """Return Jᵀ·coefficients (p,), for coefficients (n, k), a few rows at a time."""
        total = np.zeros(self.hidden.size + (self.output.size if self.both else 0))
        for rows in self.row_chunks(len(inputs)):
            total += Jacobian(self, inputs[rows]).vjp(coefficients[rows])
        return total


class Jacobian:
    """Products with J = ∂f/∂w at fixed inputs, as thin matrix products with φ′ and φ."""

    def __init__(self, layers: Layers, inputs: Floats) -> None:
        self._layers, self._inputs = layers, inputs
        self._slopes = layers.tabulate(layers.activation.first, inputs)
        self._values = layers.tabulate(layers.activation.value, inputs) if layers.both else None

    def jvp(self, direction: Floats) -> Floats:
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

    def vjp(self, coefficients: Floats) -> Floats:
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
    inputs, width = residuals.inputs, len(layers.hidden)
    n, d = inputs.shape
    by_rows = (d + layers.output.shape[1]) ** 2 > n
    require_memory(
        (5 if by_rows else 3) * 8 * n * width,
        f"The Hessian of {width:,} neurons on {n:,} rows",
        "Pass chunk_rows to work on fewer rows at a time, or use a smaller width.",
    )
    if by_rows:
        return _hessian_by_rows(layers, residuals)
    # The residual part's blocks are smaller than a table of φ″.
    jacobian = Jacobian(layers, inputs)
    blocks = _residual_blocks(layers, inputs, residuals.slopes, inputs, slice(None))

    def product(direction: Floats) -> Floats:
        gauss_newton = jacobian.vjp(residuals.second_product(jacobian.jvp(direction)))
        moved = np.einsum("jab,jb->ja", blocks, np.hstack(layers.split(direction)))
        return gauss_newton + layers.join(moved[:, :d], moved[:, d:])

    return product


def residual_range(layers: Layers, inputs: Floats, slopes: Floats) -> tuple[float, float]:
    """Return the residual part's extreme eigenvalues. The Hessian's are never below the first."""
    n, d = inputs.shape
    coordinates, low, high = inputs, np.inf, -np.inf
    if d > n:
        # The blocks vanish outside the span of the rows, so n coordinates are enough.
        coordinates, low, high = inputs @ np.linalg.qr(inputs.T).Q, 0.0, 0.0
    for neurons in chunks(len(layers.hidden), coordinates.shape[1] ** 2):
        blocks = _residual_blocks(layers, inputs, slopes, coordinates, neurons)
        # No eigenvalue exceeds the Frobenius norm, so the largest blocks soon rule out the rest.
        unit = max(float(np.abs(blocks).max()), 1e-300)  # or small squares would underflow
        sizes = unit * np.linalg.norm(blocks / unit, axis=(1, 2))
        order = np.argsort(-sizes)
        large = blocks.shape[1] >= 32  # where one block is worth a call of its own
        count = 1 if large else 64
        for first in range(0, len(order), count):
            if sizes[order[first]] < min(-low, high):
                break
            part = blocks[order[first : first + count]]
            if not (large and low < high and _lies_within(part[0], low, high)):
                values = np.linalg.eigvalsh(part)
                low, high = min(low, float(values.min())), max(high, float(values.max()))
    return low, high


def _lies_within(block: Floats, low: float, high: float) -> bool:
    """Two Cholesky factorisations tell this far sooner than the eigenvalues would."""
    identity = np.eye(len(block))
    try:
        np.linalg.cholesky(block - low * identity)
        np.linalg.cholesky(high * identity - block)
    except np.linalg.LinAlgError:
        return False
    return True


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
    # A_j is symmetric, so only its lower triangle is summed.
    first, second = np.tril_indices(d)
    lower, longest = np.zeros((len(hidden), len(first))), max(len(hidden), len(first), d * k)
    for rows in chunks(len(inputs), longest, max(_CACHED_ELEMENTS, lower.size)):
        sums, x, g = hidden @ inputs[rows].T, coordinates[rows], slopes[rows]
        seconds = layers.activation.second(sums) * (output @ g.T)
        columns = np.ascontiguousarray(x.T)
        lower += seconds @ np.concatenate([columns[a] * columns[: a + 1] for a in range(d)]).T
        if layers.both:
            mixed = x[:, :, None] * g[:, None, :]
            blocks[:, :d, d:] += np.tensordot(layers.activation.first(sums), mixed, axes=1)
    blocks[:, first, second] = blocks[:, second, first] = lower
    blocks[:, d:, :d] = blocks[:, :d, d:].transpose(0, 2, 1)
    return layers.scale * blocks


def _hessian_by_rows(layers: Layers, residuals: Residuals) -> Operator:
    """Both parts share one product with the inputs on the way in, and one on the way out."""
    inputs, slopes, phi = residuals.inputs, residuals.slopes, layers.activation
    firsts, seconds = layers.tabulate(phi.first, inputs), layers.tabulate(phi.second, inputs)
    seconds *= slopes @ layers.output.T
    values = layers.tabulate(phi.value, inputs) if layers.both else None

    def product(direction: Floats) -> Floats:
        hidden, output = layers.split(direction)
        sums = inputs @ hidden.T
        table = sums * firsts
        change = table @ layers.output
        if values is not None:
            change += values @ output
        coefficients = residuals.second_product(layers.scale * change)
        left, right, moved = coefficients, layers.output, output
        if values is not None:
            moved = table.T @ slopes + values.T @ coefficients
            left, right = np.hstack([left, slopes]), np.hstack([right, output])
        np.matmul(left, right.T, out=table)
        table *= firsts
        sums *= seconds
        sums += table
        return layers.scale * layers.join(sums.T @ inputs, moved)

    return product
