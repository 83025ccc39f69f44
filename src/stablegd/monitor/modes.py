"""Which normalisation layers the user's loop trains with batch statistics."""

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase


def norm_layers(module: nn.Module) -> list[nn.Module]:
    """Return the layers that may keep running statistics."""
    return [layer for layer in module.modules() if isinstance(layer, _NormBase)]


class Modes:
    """A layer trains if it is in training mode, or if the last step moved its running statistics.

    The flag alone would mislead while the user validates, and a remembered flag would mislead once
    the user freezes the layer.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._before: dict[nn.Module, list[Tensor]] = {}

    def before_step(self) -> None:
        """Note the running statistics, ahead of the step that will be measured."""
        self._before = {
            layer: [buffer.clone() for buffer in layer.buffers()]
            for layer in norm_layers(self._module)
        }

    def in_training(self) -> list[bool]:
        """Say for each of `norm_layers` whether it trains."""
        return [
            layer.training or not all(map(_same, self._before.get(layer, ()), layer.buffers()))
            for layer in norm_layers(self._module)
        ]


def _same(before: Tensor, now: Tensor) -> bool:
    return torch.equal(before.to(now), now)
