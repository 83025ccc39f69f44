"""Keep left-out rows out of a layer's batch and running statistics, while they keep their slots."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

_PLAIN = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


def skip_rows(module: nn.Module, kept: Callable[[], Tensor | None]) -> None:
    """Hand each normalisation layer only the kept rows, and give the others an output of 0.

    `kept` returns which slots of the present batch count, shaped (rows,), or None for all.
    """

    def masked(layer: _NormBase, forward: Any, inputs: Tensor, /, *more: Any, **named: Any) -> Any:
        mask, index, training = kept() if layer.training else None, None, layer.training
        # If the first axis is not the rows, the stepper's check will say so.
        if mask is not None and len(inputs) % len(mask) == 0:
            index = mask.repeat_interleave(len(inputs) // len(mask)).nonzero()[:, 0]
        chosen = inputs if index is None else inputs.index_select(0, index)
        # One value has no variance, so the running statistics stand in.
        layer.training = training and chosen.numel() > layer.num_features
        try:
            outputs = forward(chosen, *more, **named)
        finally:
            layer.training = training
        if index is None:
            return outputs
        return outputs.new_zeros(len(inputs), *outputs.shape[1:]).index_copy_(0, index, outputs)

    for layer in module.modules():
        if isinstance(layer, _NormBase) and layer.training and layer.track_running_stats:
            vars(layer)["forward"] = partial(masked, layer, layer.forward)


class DifferentiableNorms:
    """A module's BatchNorm layers that train, as functions of the rows' weights and of a state.

    With weights aᵢ and m = Σ aᵢ over rows and positions, μ = Σ aᵢxᵢ/m and σ² = Σ aᵢ(xᵢ − μ)²/m. The
    running statistics are tensors in the graph, since they reach every later prediction.
    """

    def __init__(self, module: nn.Module) -> None:
        plain: list[Any] = [layer for layer in module.modules() if type(layer) in _PLAIN]
        self.layers = [layer for layer in plain if layer.training and layer.track_running_stats]
        self._sizes = [layer.num_features for layer in self.layers for _ in range(2)]
        self._statistics: list[Tensor] = []
        self._batches: list[int] = []
        self._weights: Tensor | None = None
        for number, layer in enumerate(self.layers):
            vars(layer)["forward"] = partial(self._forward, number)

    def start(self, like: Tensor) -> tuple[Tensor, list[int]]:
        """Return every layer's running mean and variance, end to end, and its count of batches."""
        parts = [part for layer in self.layers for part in (layer.running_mean, layer.running_var)]
        return torch.cat([like[:0], *parts]), [int(x.num_batches_tracked) for x in self.layers]

    def begin(self, statistics: Tensor, batches: Sequence[int], weights: Tensor | None) -> None:
        """Prepare for a pass in which the rows have these weights, or else all 1."""
        self._statistics = list(torch.split(statistics, self._sizes)) if self.layers else []
        self._batches, self._weights = list(batches), weights

    def end(self, statistics: Tensor) -> tuple[Tensor, list[int]]:
        """Return what the pass made of the statistics and counts."""
        return torch.cat(self._statistics) if self.layers else statistics.detach(), self._batches

    def _forward(self, number: int, inputs: Tensor) -> Tensor:
        layer, values = self.layers[number], inputs.reshape(*inputs.shape[:2], -1)
        mean, variance = old_mean, old_variance = self._statistics[2 * number : 2 * number + 2]
        if layer.training and inputs.numel() > layer.num_features:
            weights = inputs.new_ones(1) if self._weights is None else self._weights
            weights = weights.repeat_interleave(len(inputs) // len(weights))
            count = weights.sum() * values.shape[2]
            shares = weights / count
            mean = shares @ values.sum(2)
            centred = values - mean[:, None]
            variance = shares @ (centred * centred).sum(2)
            self._batches[number] += 1
            rate = 1 / self._batches[number] if layer.momentum is None else layer.momentum
            self._statistics[2 * number] = old_mean.lerp(mean, rate)
            unbiased = variance * (count / (count - 1))
            self._statistics[2 * number + 1] = old_variance.lerp(unbiased, rate)
        else:
            centred = values - mean[:, None]
        scale = (variance + layer.eps).rsqrt() * (1 if layer.weight is None else layer.weight)
        outputs: Tensor = centred * scale[:, None]
        return (outputs if layer.bias is None else outputs + layer.bias[:, None]).view(inputs.shape)
