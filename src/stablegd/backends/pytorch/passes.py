"""A module's derivatives: products with its Jacobian and Hessian, and its tangent kernel."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stablegd.backends.pytorch.network import Batch, Network, as_array, joined, pull_back, rows_of
from stablegd.backends.pytorch.probe import Layout
from stablegd.backends.pytorch.settings import plain_attention, recording
from stablegd.base.arrays import Floats
from stablegd.base.errors import InputError
from stablegd.base.memory import require_memory
from stablegd.base.rows import Packed
from stablegd.models.losses import Loss
from stablegd.models.protocol import Operator

# The Hessian keeps the graphs of this much of the forward pass. Each takes about 3 times its share.
_KEPT_BYTES = 256 << 20
# Two Jacobians of this size are held at once.
_JACOBIAN_BYTES = 128 << 20


class Passes:
    """A network on fixed rows. Use it inside `recording`.

    Every pass records a graph, since some layers compute something else when they do not.
    """

    def __init__(
        self, network: Network, layout: Layout, rows: Packed, as_trained: bool = False
    ) -> None:
        self._whole = as_trained and layout.training.mixes_rows
        self.network, self.layout, self._batch = network, layout, network.batch(rows)
        size, n = len(rows) if self._whole else layout.chunk_rows, len(rows)
        self.chunks = [slice(start, min(start + size, n)) for start in range(0, n, size)]

    def outputs(self, weights: Sequence[Tensor], chunk: slice) -> Tensor:
        """Return one chunk's outputs (rows, k)."""
        outputs = self.network.outputs(weights, rows_of(self._batch, chunk), self._whole)
        return outputs.reshape(chunk.stop - chunk.start, self.layout.n_outputs)

    def predictions(self, weights: Sequence[Tensor]) -> Floats:
        """Return f, shaped (n, k)."""
        parts = [as_array(self.outputs(weights, chunk)) for chunk in self.chunks]
        return np.concatenate([np.zeros((0, self.layout.n_outputs)), *parts])

    def vjp(self, outputs: Tensor, weights: Sequence[Tensor], coefficients: Floats) -> Floats:
        """Return Jᵀ·coefficients (p,) for one chunk."""
        return joined(pull_back([outputs], weights, [self.network.tensor(coefficients)]))

    def jvp(self, weights: Sequence[Tensor], direction: Floats) -> Iterator[Floats]:
        """Yield J·direction for each chunk, as the derivative of Jᵀ·u in u.

        More layers have a second backward pass than have forward-mode derivatives.
        """
        parts = self.network.split(direction)
        for chunk in self.chunks:
            with plain_attention:
                outputs = self.outputs(weights, chunk)
            free = torch.zeros_like(outputs, requires_grad=True)
            gradient = pull_back([outputs], weights, [free], differentiable=True)
            yield as_array(_second_pass(gradient, [free], parts)[0])


def hessian_operator(
    passes: Passes, parameters: Floats, loss: Loss, targets: Floats, shares: Floats
) -> Operator:
    """Return v ↦ ∇²R·v, as the derivative of ⟨∇R, v⟩.

    The gradient's graph is built once for as many chunks as fit, and anew each time for the rest.
    """
    network, weights = passes.network, passes.network.leaves(parameters)

    def gradient(chunk: slice) -> list[Tensor]:
        with plain_attention:
            outputs = passes.outputs(weights, chunk)
        slopes = _Slopes.apply(outputs, loss, targets[chunk], shares[chunk, None])  # type: ignore[no-untyped-call]
        return pull_back([outputs], weights, [slopes], differentiable=True)

    # Each graph also holds a gradient, which matters when the chunks are small.
    each = passes.chunks[0].stop * passes.layout.row_bytes + network.parameter_bytes
    room = int(len(passes.chunks) == 1) or (0 if network.chunk_rows else _KEPT_BYTES // each)
    kept = [gradient(chunk) for chunk in passes.chunks[:room]]

    def product(direction: Floats) -> Floats:
        with recording():
            parts, total = network.split(np.asarray(direction, float)), np.zeros(len(direction))
            for graph in kept:
                total += joined(_second_pass(graph, weights, parts))
            for chunk in passes.chunks[room:]:
                total += joined(_second_pass(gradient(chunk), weights, parts))
        return total

    return product


class _Slopes(torch.autograd.Function):
    """weights·g′ as a function of the outputs, so that every `Loss` serves without a rewrite."""

    @staticmethod
    def forward(context: Any, outputs: Tensor, loss: Loss, targets: Floats, shares: Floats) -> Any:
        fitted = as_array(outputs)
        context.second = lambda change: shares * loss.second_product(fitted, targets, change)
        return outputs.new_tensor(shares * loss.first(fitted, targets))

    @staticmethod
    def backward(context: Any, change: Tensor) -> Any:
        return change.new_tensor(context.second(as_array(change))), None, None, None


def _second_pass(
    gradient: Sequence[Tensor], inputs: Sequence[Tensor], direction: Sequence[Tensor]
) -> list[Tensor]:
    try:
        return pull_back(gradient, inputs, direction)
    except RuntimeError as error:
        if "not implemented" not in str(error) and "differentiate twice" not in str(error):
            raise
        raise InputError(
            f"PyTorch has no second derivative of this module or its loss ({error}). Replace that "
            "layer or loss, or freeze the layer and every one before it."
        ) from error


def tangent_block(
    network: Network, layout: Layout, parameters: Floats, inputs: Packed, others: Packed
) -> Floats:
    """Return J(inputs)·J(others)ᵀ, shaped (n, k, n′, k).

    The products are taken in float64, so the kernel of a float32 module is still semidefinite.
    """
    k = layout.n_outputs
    each = k * (parameters.nbytes + layout.row_bytes)
    require_memory(3 * each, f"The Jacobian of one row's {k:,} outputs", "Use a smaller model.")
    size = max(1, min(_JACOBIAN_BYTES // each, network.chunk_rows or _JACOBIAN_BYTES))
    block, symmetric = np.empty((len(inputs), k, len(others), k)), others is inputs
    with recording(), plain_attention:
        weights = network.leaves(parameters)
        for top in range(0, len(inputs), size):
            rows = slice(top, top + size)
            first = _jacobian(network, weights, inputs[rows], k)
            for left in range(top if symmetric else 0, len(others), size):
                columns, same = slice(left, left + size), symmetric and left == top
                second = first if same else _jacobian(network, weights, others[columns], k)
                part = (first @ second.T).reshape(len(first) // k, k, -1, k)
                block[rows, :, columns] = part
                if symmetric:
                    block[columns, :, rows] = part.transpose(2, 3, 0, 1)
    return block


def _jacobian(network: Network, weights: Sequence[Tensor], rows: Packed, k: int) -> Floats:
    """Return ∂f/∂w, shaped (n·k, p)."""
    batch = network.batch(rows)

    def of_one_row(values: Sequence[Tensor], row: Batch) -> Tensor:
        alone = {key: x[None] for key, x in row.items()} if isinstance(row, dict) else row[None]
        return network.outputs(values, alone).reshape(k)

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            constants = [weight.detach() for weight in weights]
            parts = torch.func.vmap(torch.func.jacrev(of_one_row), (None, 0))(constants, batch)
    except (InputError, RuntimeError):
        # torch.func cannot follow every module, such as one that branches on its input.
        gradients = []
        for row in range(len(rows)):
            outputs = network.outputs(weights, rows_of(batch, slice(row, row + 1))).reshape(k)
            units = torch.eye(k, dtype=outputs.dtype, device=outputs.device)
            gradients += [pull_back([outputs], weights, [unit]) for unit in units]
        parts = [torch.stack(column) for column in zip(*gradients, strict=True)]
    return as_array(torch.cat([part.reshape(len(rows) * k, -1) for part in parts], dim=1))
