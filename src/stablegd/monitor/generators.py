"""Leave every random generator that the user's code can reach as it was found."""

import random
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from types import CellType, CodeType, FunctionType, MethodType, ModuleType

import numpy as np
import torch

# Generators sit in settings, a few levels down. Anything longer or deeper is taken to be data.
_DEEPEST, _LONGEST = 16, 64
# Their code draws only from the global generators, or from those that it is handed.
_LIBRARIES = sys.stdlib_module_names | {"numpy", "pandas", "stablegd", "torch", "transformers"}


@contextmanager
def forked_generators(*owners: object) -> Iterator[None]:
    """Restore the global generators on leaving, and those that the owners hold or name."""
    started = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    devices = range(torch.cuda.device_count() if started else 0)
    with torch.random.fork_rng(devices, device_type="cuda"), ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        for item in _held_by(owners):
            if isinstance(item, torch.Generator):
                stack.callback(item.set_state, item.get_state())
            elif isinstance(item, np.random.Generator):
                stack.callback(setattr, item.bit_generator, "state", item.bit_generator.state)
            elif isinstance(item, np.random.RandomState):
                stack.callback(item.set_state, item.get_state(legacy=False))
            elif isinstance(item, random.Random) and not isinstance(item, random.SystemRandom):
                stack.callback(item.setstate, item.getstate())
        yield


def _held_by(owners: Iterable[object]) -> Iterable[object]:
    """Return the owners, their parts, the parts of those, and so on."""
    found: dict[int, object] = {}
    for _ in range(_DEEPEST):
        new = {id(item): item for item in owners if id(item) not in found}
        found |= new
        owners = [part for item in new.values() for part in _parts(item)]
    return found.values()


def _parts(item: object) -> Iterable[object]:
    """An object holds its attributes and class, and a function its closure and what it names."""
    if isinstance(item, list | tuple | dict):
        return [*islice(item.values() if isinstance(item, dict) else item, _LONGEST), type(item)]
    if isinstance(item, partial):
        return item.func, item.args, item.keywords
    if isinstance(item, MethodType):
        return item.__self__, item.__func__
    if isinstance(item, staticmethod | classmethod):
        return [item.__func__]
    if isinstance(item, property):
        return [item.fget]
    if isinstance(item, CellType):
        try:
            return [item.cell_contents]
        except ValueError:  # not yet assigned
            return ()
    if isinstance(item, FunctionType):
        return *_named_by(item), item.__closure__, item.__defaults__, item.__kwdefaults__
    if isinstance(item, type):
        return () if _is_library(item.__module__) else [*vars(item).values(), *item.__bases__]
    if isinstance(item, ModuleType):
        return ()
    return [*getattr(item, "__dict__", {}).values(), type(item)]


def _named_by(function: FunctionType) -> list[object]:
    """Return the globals that a function names, and those of the modules that it names."""
    if _is_library(function.__globals__.get("__name__")):
        return []
    names = set(_names_in(function.__code__))
    found = [function.__globals__.get(name) for name in names]
    modules = [m for m in found if isinstance(m, ModuleType) and not _is_library(m.__name__)]
    return found + [vars(module).get(name) for module in modules for name in names]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):  # a comprehension or an inner function
            yield from _names_in(constant)


def _is_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES
