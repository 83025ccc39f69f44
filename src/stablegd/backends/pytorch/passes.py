"""A module's derivatives: products with its Jacobian and Hessian, and its tangent kernel."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stablegd.backends.pytorch.network import (
    Network,
    as_array,
    joined,
    pull_back,
    rows_of,
    split_like,
)
from stablegd.backends.pytorch.probe import Layout, require_derivatives
from stablegd.backends.pytorch.settings import for_curvature, recording
from stablegd.base.arrays import Floats, slices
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
    """A module of its own, at fixed parameters, on rows that go to the device a chunk at a time.

    The parameters are really the module's, so a backward pass that runs layers again finds them.
    Every pass records a graph, since some layers compute something else when they do not.

    Args:
        order: The highest derivative that will be taken, which is checked first.
        as_trained: Whether normalisation layers keep their modes. All rows are then one batch.
    """

    def __init__(
        self,
        network: Network,
        layout: Layout,
        parameters: Floats,
        rows: Packed,
        order: int,
        as_trained: bool = False,
    ) -> None:
        self.network, self.layout, self._rows, self._order = network, layout, rows, order
        if as_trained and layout.training.mixes_by_hand:
            raise InputError(
                "In training mode the module mixes rows other than in a BatchNorm layer, so the "
                "derivatives of its training loss are not known. Use PyTorch's BatchNorm, or call "
                "module.eval() for those of evaluation mode. To train it, give a step_size."
            )
        whole, n = as_trained and layout.training.normalises, len(rows)
        size = n if whole and layout.training.mixes_rows else layout.chunk_rows
        self.chunks = list(slices(n, size))
        with self.working():
            if order:
                require_derivatives(order, network, layout, parameters, rows, whole)
            self.module = network.function_at(parameters, whole)
        self.weights, self._size = network.weights_of(self.module), len(parameters)

    @contextmanager
    def working(self) -> Iterator[None]:
        """Hold the settings over both passes, as the backward one may repeat the forward one."""
        precise = for_curvature if self._order == 2 else nullcontext()
        with recording(), self.network.plain_recurrence(), precise:
            yield

    def outputs(self, chunk: slice) -> Tensor:
        """Return one chunk's outputs (rows, k). Call it inside `working`."""
        outputs = self.network.call(self.module, self.network.batch(self._rows[chunk]))
        return outputs.reshape(chunk.stop - chunk.start, self.layout.n_outputs)

    def vjp(self, coefficients: Callable[[slice, Floats], Floats]) -> Floats:
        """Return Jᵀ·c (p,), where a chunk and its outputs give that chunk's part of c."""
        total = np.zeros(self._size)
        with self.working():
            for chunk in self.chunks:
                outputs = self.outputs(chunk)
                slopes = self.network.tensor(coefficients(chunk, as_array(outputs)))
                total += joined(pull_back([outputs], self.weights, [slopes]))
        return total

    def jvp(self, direction: Floats) -> Floats:
        """Return J·direction (n, k), as the derivative of Jᵀ·u in u.

        More layers have a second backward pass than have forward-mode derivatives.
        """
        changes = []
        with self.working():
            parts = split_like(self.network.tensor(direction), self.weights)
            for chunk in self.chunks:
                outputs = self.outputs(chunk)
                free = torch.zeros_like(outputs, requires_grad=True)
                gradient = pull_back([outputs], self.weights, [free], differentiable=True)
                changes.append(as_array(_second_pass(gradient, [free], parts)[0]))
        return np.concatenate(changes)

    def hessian_operator(self, loss: Loss, targets: Floats, shares: Floats) -> Operator:
        """Return v ↦ ∇²R·v, as the derivative of ⟨∇R, v⟩.

        The gradient's graph is kept for as many chunks as fit, and built each time for the rest.
        """
        network, weights = self.network, self.weights

        def gradient(chunk: slice) -> list[Tensor]:
            outputs = self.outputs(chunk)
            slopes = _Slopes.apply(outputs, loss, targets[chunk], shares[chunk, None])  # type: ignore[no-untyped-call]
            return pull_back([outputs], weights, [slopes], differentiable=True)

        # Each graph also holds a gradient, which matters when the chunks are small.
        each = self.chunks[0].stop * self.layout.row_bytes + network.parameter_bytes
        room = int(len(self.chunks) == 1) or (0 if network.chunk_rows else _KEPT_BYTES // each)
        with self.working():
            kept = [gradient(chunk) for chunk in self.chunks[:room]]

        def product(direction: Floats) -> Floats:
            with self.working():
                total = np.zeros(len(direction))
                parts = split_like(network.tensor(np.asarray(direction, float)), weights)
                for graph in kept:
                    total += joined(_second_pass(graph, weights, parts))
                for chunk in self.chunks[room:]:
                    total += joined(_second_pass(gradient(chunk), weights, parts))
            return total

        return product

    def tangent_block(self, inputs: Packed, others: Packed) -> Floats:
        """Return J(inputs)·J(others)ᵀ, shaped (n, k, n′, k).

        The products are taken in float64, so a float32 module's kernel is still semidefinite.
        """
        k = self.layout.n_outputs
        each = k * (8 * self._size + self.layout.row_bytes)
        require_memory(3 * each, f"The Jacobian of one row's {k:,} outputs", "Use a smaller model.")
        size = max(1, min(_JACOBIAN_BYTES // each, self.network.chunk_rows or _JACOBIAN_BYTES))
        block, symmetric = np.empty((len(inputs), k, len(others), k)), others is inputs
        with self.working(), for_curvature:
            for top in range(0, len(inputs), size):
                rows = slice(top, top + size)
                first = self._jacobian(inputs[rows])
                for left in range(top if symmetric else 0, len(others), size):
                    columns, same = slice(left, left + size), symmetric and left == top
                    second = first if same else self._jacobian(others[columns])
                    part = (first @ second.T).reshape(len(first) // k, k, -1, k)
                    block[rows, :, columns] = part
                    if symmetric:
                        block[columns, :, rows] = part.transpose(2, 3, 0, 1)
        return block

    def _jacobian(self, rows: Packed) -> Floats:
        """Return ∂f/∂w, shaped (n·k, p)."""
        network, module, weights = self.network, self.module, self.weights
        batch, k = network.batch(rows), self.layout.n_outputs

        def of_one_row(values: Sequence[Tensor], row: Any) -> Tensor:
            return network.call(module, rows_of(row, None), network.by_name(values)).reshape(k)

        if network.stackable:
            constants = [weight.detach() for weight in weights]
            parts = torch.func.vmap(torch.func.jacrev(of_one_row), (None, 0))(constants, batch)
        else:
            gradients = []
            for row in range(len(rows)):
                outputs = network.call(module, rows_of(batch, slice(row, row + 1))).reshape(k)
                units = torch.eye(k, dtype=outputs.dtype, device=outputs.device)
                gradients += [pull_back([outputs], weights, [unit]) for unit in units]
            parts = [torch.stack(column) for column in zip(*gradients, strict=True)]
        return as_array(torch.cat([part.reshape(len(rows) * k, -1) for part in parts], dim=1))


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
