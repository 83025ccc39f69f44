"""Leave every random generator that the user's code can reach as it was found."""

import random
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from types import FunctionType, MethodType, ModuleType

import numpy as np
import torch

from stablegd.backends.pytorch.references import is_library, names_in, reachable

# Generators sit in settings, a few levels down. Anything longer or deeper is taken to be data.
_DEEPEST, _LONGEST = 15, 64


@contextmanager
def forked_generators(*owners: object) -> Iterator[None]:
    """Restore the global generators on leaving, and those that the owners hold or name."""
    started = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    devices = range(torch.cuda.device_count() if started else 0)
    with torch.random.fork_rng(devices, device_type="cuda"), ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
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
        return () if is_library(item.__module__) else [*vars(item).values(), *item.__bases__]
    if isinstance(item, ModuleType):
        return ()
    return [*getattr(item, "__dict__", {}).values(), type(item)]
