"""Which normalisation layers the user's loop trains with batch statistics."""

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase


def norm_layers(module: nn.Module) -> dict[str, nn.Module]:
    """Return the layers that may keep running statistics, by name."""
    return {name: layer for name, layer in module.named_modules() if isinstance(layer, _NormBase)}


class Modes:
    """A layer trains if it is in training mode, or if the last step moved its running statistics.

    The flag alone would mislead while the user validates, and a remembered flag would mislead once
    the user freezes the layer.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._before: dict[str, list[Tensor]] = {}

    def before_step(self) -> None:
        """Note the running statistics, ahead of the step that will be measured."""
        self._before = {
            name: [buffer.clone() for buffer in layer.buffers()]
            for name, layer in norm_layers(self._module).items()
        }

    def names(self) -> set[str]:
        """Return the names of the layers that train."""
        return {
            name
            for name, layer in norm_layers(self._module).items()
            if layer.training or not all(map(_same, self._before.get(name, ()), layer.buffers()))
        }


def _same(before: Tensor, now: Tensor) -> bool:
    return torch.equal(before.to(now), now)
