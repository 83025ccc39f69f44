"""Show by experiment that a copy of a module depends on its own tensors, and alters no others."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from stablegd.backends.pytorch.network import Batch, Network
from stablegd.backends.pytorch.settings import seeded
from stablegd.base.errors import InputError


def require_self_contained(network: Network, module: nn.Module, batch: Batch) -> None:
    """Run a copy once, and refuse it if it trains or changes a tensor that it does not own."""
    own = [*module.parameters(), *module.buffers(), *tree_leaves(batch)]
    watcher = _ForeignTensors(own, network)
    try:
        with seeded(0, network.device), watcher:
            network.call(module, batch)
    finally:
        changed = watcher.restore()
    if changed or watcher.trained:
        raise InputError(
            f"The module {'changes' if changed else 'uses'} a tensor that it does not reach "
            "through its own parameters or buffers, such as that of a layer in a global variable "
            "or only in a plain list. Make that layer an attribute, or part of an nn.ModuleList, "
            "and call it through self. If it is meant to stay fixed, freeze it and call its eval()."
        )


class _ForeignTensors(TorchFunctionMode):
    """Notes the tensors that a pass uses, and neither owns nor makes."""

    def __init__(self, own: list[Tensor], network: Network) -> None:
        self._known = WeakIdKeyDictionary(dict.fromkeys(own))
        self._before = WeakIdKeyDictionary()
        self._originals, self.trained = network.originals, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        foreign = [x for x in _tensors((args, kwargs)) if x not in self._known and x.is_leaf]
        for tensor in foreign:
            if tensor not in self._before and tensor.layout == torch.strided:
                self._before[tensor] = tensor.detach().clone()
        result = func(*args, **(kwargs or {}))
        for made in _tensors(result):
            self.trained |= any(
                x.requires_grad and (made.requires_grad or x in self._originals)
                for x in foreign
                if x is not made
            )
            if made not in self._before:
                self._known[made] = None
        return result

    def restore(self) -> bool:
        """Undo any change to those that outlive the pass, and say whether there was one."""
        changed = [
            (tensor, before)
            for tensor, before in self._before.items()  # type: ignore[no-untyped-call]
            if tensor.shape == before.shape and not torch.allclose(tensor, before, 0, 0, True)
        ]
        for tensor, before in changed:
            tensor.data.copy_(before)
        return bool(changed)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
