"""Keep a measurement from the user's module, from random generators and from other processes."""

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.utils._python_dispatch import TorchDispatchMode

from stablegd.backends.pytorch.copying import private_copy
from stablegd.backends.pytorch.network import allow_second_derivatives
from stablegd.backends.pytorch.probe import require_suitable
from stablegd.backends.pytorch.references import is_library, names_in, reachable
from stablegd.backends.pytorch.settings import seeded
from stablegd.base.errors import InputError
from stablegd.monitor.update import in_framework

# Generators sit in settings, a few levels down. Anything longer or deeper is taken to be data.
_DEEPEST, _LONGEST = 15, 64


def measurable_copy(module: nn.Module, optimiser: Any, trains: Callable[[Any], bool]) -> nn.Module:
    """Copy the module with only some layers in training, and freeze what is not updated."""
    duplicate = private_copy(module)
    updated = {id(weight) for group in optimiser.param_groups for weight in group["params"]}
    if not any(id(weight) in updated for weight in module.parameters()):
        raise InputError("The optimiser updates none of the module's parameters. Pass its own.")
    for original, weight in zip(module.parameters(), duplicate.parameters(), strict=True):
        weight.requires_grad = original.requires_grad and id(original) in updated
    if any(weight.dtype in (torch.float16, torch.bfloat16) for weight in duplicate.parameters()):
        duplicate.float()
    require_suitable(duplicate)
    if not all(weight.isfinite().all() for weight in duplicate.parameters()):
        raise FloatingPointError("A parameter is not finite.")
    modes = (trains(layer) for layer in module.modules() if isinstance(layer, _NormBase))
    for layer in duplicate.modules():
        layer.training = isinstance(layer, _NormBase) and next(modes)
        if isinstance(layer, nn.SyncBatchNorm):  # make it local, for inputs of any shape
            layer.__class__ = _BatchNorm  # type: ignore[assignment]
            vars(layer)["_check_input_dim"] = lambda _: None
        if "_original_forward" in vars(layer):  # accelerate wraps it in autocast
            vars(layer)["forward"] = vars(layer).pop("_original_forward")
        if "dist_sync_fn" in vars(layer):  # a metric of torchmetrics
            # Detached, so that a loss made of all processes' states fails the derivatives' check
            vars(layer)["dist_sync_fn"] = lambda state, group: [state.detach()]
    allow_second_derivatives(duplicate)
    return duplicate


class Alone(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Refuses to talk to other processes. They would never answer, or take it for training."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace and torch.distributed.get_world_size() > 1:
            raise InputError(f"The loss needs the other processes, as it calls {func}.")
        return func(*args, **(kwargs or {}))


@contextmanager
def forked_generators(seed: int, *owners: object) -> Iterator[None]:
    """Seed the global generators. On leaving restore them, and any that the owners reach."""
    started = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    devices = range(torch.cuda.device_count() if started else 0)
    with torch.random.fork_rng(devices, device_type="cuda"), seeded(seed), ExitStack() as stack:
        for item in reachable(owners, _DEEPEST, _contents):
            if isinstance(item, torch.Generator):
                stack.callback(item.set_state, item.get_state())
            elif isinstance(item, np.random.Generator):
                stack.callback(setattr, item.bit_generator, "state", item.bit_generator.state)
            elif isinstance(item, np.random.RandomState):
                stack.callback(item.set_state, item.get_state(legacy=False))
            elif isinstance(item, random.Random) and not isinstance(item, random.SystemRandom):
                stack.callback(item.setstate, item.getstate())
        yield


def _contents(item: object) -> Iterable[object]:
    """Return an object's attributes and class, or what a function names in the user's modules."""
    if isinstance(item, list | tuple | dict):
        return [*islice(item.values() if isinstance(item, dict) else item, _LONGEST), type(item)]
    if isinstance(item, MethodType | staticmethod | classmethod):
        return [item.__func__]
    if isinstance(item, property):
        return [item.fget]
    if isinstance(item, FunctionType):
        if is_library(item.__globals__.get("__name__")):
            return ()
        names = names_in(item.__code__)
        found = [item.__globals__.get(name) for name in names]
        modules = [m for m in found if isinstance(m, ModuleType) and not is_library(m.__name__)]
        return found + [vars(module).get(name) for module in modules for name in names]
    if isinstance(item, type):
        theirs = is_library(item.__module__) or in_framework(item)  # seconds of code to search
        return () if theirs else [*vars(item).values(), *item.__bases__]
    if isinstance(item, ModuleType):
        return ()
    return [*getattr(item, "__dict__", {}).values(), type(item)]
