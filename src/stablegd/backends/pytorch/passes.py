"""Forward and backward passes over rows that are already on the device, a chunk at a time."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stablegd.backends.leg import Leg, LegResult, Rows, Sight, take_steps
from stablegd.backends.pytorch.network import Network, as_array, joined, pull_back, rows_of
from stablegd.backends.pytorch.probe import Layout
from stablegd.backends.pytorch.settings import one_thread, plain_attention, recording
from stablegd.base.arrays import Floats
from stablegd.base.errors import InputError
from stablegd.base.rows import Packed
from stablegd.models.losses import Loss
from stablegd.models.protocol import Operator

# The Hessian keeps the graphs of this much of the forward pass. Each takes about 3 times its share.
_KEPT_BYTES = 256 << 20


class Passes:
    """A network on fixed rows. Use it inside `recording`.

    Every pass records a graph, since some layers compute something else when they do not.
    """

    def __init__(self, network: Network, layout: Layout, rows: Packed) -> None:
        self.network, self.layout, self._batch = network, layout, network.batch(rows)
        size, n = layout.chunk_rows, len(rows)
        self.chunks = [slice(start, min(start + size, n)) for start in range(0, n, size)]

    def outputs(self, weights: Sequence[Tensor], chunk: slice) -> Tensor:
        """Return one chunk's outputs (rows, k)."""
        outputs = self.network.outputs(weights, rows_of(self._batch, chunk))
        return outputs.reshape(chunk.stop - chunk.start, self.layout.n_outputs)

    def predictions(self, weights: Sequence[Tensor]) -> Floats:
        """Return f, shaped (n, k)."""
        parts = [as_array(self.outputs(weights, chunk)) for chunk in self.chunks]
        return np.concatenate([np.zeros((0, self.layout.n_outputs)), *parts])

    def pull(self, outputs: Tensor, weights: Sequence[Tensor], coefficients: Floats) -> Floats:
        """Return Jᵀ·coefficients (p,) for one chunk."""
        return joined(pull_back([outputs], weights, [self.network.tensor(coefficients)]))

    def push(self, weights: Sequence[Tensor], direction: Floats) -> Iterator[Floats]:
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


def advance(network: Network, layout: Layout, rows: Rows, leg: Leg) -> LegResult:
    """Advance a run with one forward and one backward pass over the trained rows at each step."""
    targets, shares = rows.targets[leg.trained_rows], rows.weights[leg.trained_rows]

    def look(parameters: Floats, last: bool) -> Sight:
        weights, gradient = network.leaves(parameters), np.zeros(len(parameters))
        fitted, slopes = np.empty((2, len(targets), layout.n_outputs))
        for chunk in trained.chunks:
            outputs = trained.outputs(weights, chunk)
            fitted[chunk] = as_array(outputs)
            slopes[chunk] = rows.loss.first(fitted[chunk], targets[chunk])
            if not last:
                gradient += trained.pull(outputs, weights, shares[chunk, None] * slopes[chunk])
            del outputs  # or two chunks' graphs would be held at once
        return Sight(fitted, slopes, watched.predictions(weights), lambda: gradient)

    with recording(), one_thread():
        trained = Passes(network, layout, rows.inputs[leg.trained_rows])
        watched = Passes(network, layout, rows.inputs[leg.watched_rows])
        return take_steps(look, rows, leg, layout.n_outputs)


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
