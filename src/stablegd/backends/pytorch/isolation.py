"""Show by experiment that a copy of a module depends on its own tensors, and alters no others."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from stablegd.backends.pytorch.network import Batch, Network, evaluating
from stablegd.backends.pytorch.settings import seeded
from stablegd.base.errors import InputError

# Beyond this, nothing is gained by batching a module's calls with torch.func.
_SWAPPED_BYTES = 16 << 20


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


def takes_other_weights(network: Network, batch: Batch) -> bool:
    """Say whether `functional_call` gives the gradient of a module that really has those weights.

    It does not if the backward pass runs layers again, as activation checkpointing does, or if a
    parameter has a hook or is reached by another way than its name.
    """
    if network.parameter_bytes > _SWAPPED_BYTES:
        return False
    real, blank = network.copy(), network.copy()
    weights = network.weights_of(real)
    given = [weight.detach().clone().requires_grad_() for weight in weights]
    for weight in network.weights_of(blank):
        weight.detach().fill_(torch.nan)

    def gradient(outputs: Callable[[], Tensor], leaves: list[Tensor]) -> list[Tensor]:
        with seeded(0, network.device):
            found = outputs()
            slopes = torch.autograd.grad(found, leaves, torch.rand_like(found), allow_unused=True)
        return [found, *(slope.to_dense() for slope in slopes if slope is not None)]

    def same() -> bool:
        ones = gradient(lambda: network.call(real, batch), weights)
        others = gradient(lambda: network.call(blank, batch, network.by_name(given)), given)
        return len(ones) == len(others) and all(
            (a - b).norm() <= 1e-4 * a.norm() for a, b in zip(ones, others, strict=True)
        )

    try:
        if any(layer.training for layer in real.modules()) and not same():
            return False
        with evaluating(real), evaluating(blank), network.plain_recurrence():
            return same() and not any(weight._backward_hooks for weight in weights)
    except (InputError, RuntimeError):
        return False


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
