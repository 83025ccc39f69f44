"""Leave every random generator as it was found."""

import functools
import random
import types
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice

import numpy as np
import torch

# Generators sit in settings, a few levels down. Anything longer or deeper is taken to be data.
_DEEPEST, _LONGEST = 10, 64


@contextmanager
def undisturbed(*owners: object) -> Iterator[None]:
    """Restore the global generators on leaving, and those that the owners hold."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            stack.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        for item in _reachable(owners):
            if isinstance(item, torch.Generator):
                stack.callback(item.set_state, item.get_state())
            elif isinstance(item, np.random.Generator):
                stack.callback(setattr, item.bit_generator, "state", item.bit_generator.state)
            elif isinstance(item, np.random.RandomState):
                stack.callback(item.set_state, item.get_state(legacy=False))
            elif isinstance(item, random.Random) and not isinstance(item, random.SystemRandom):
                stack.callback(item.setstate, item.getstate())
        yield


def seed_globals(seed: int) -> None:
    """Seed the global generators that samplers and data sets draw from."""
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    torch.default_generator.manual_seed(seed)


def _reachable(owners: tuple[object, ...]) -> list[object]:
    found, level = {}, list(owners)
    for _ in range(_DEEPEST):
        new = {id(item): item for item in level if id(item) not in found}
        found.update(new)
        level = [part for item in new.values() for part in _parts(item)]
    return list(found.values())


def _parts(item: object) -> list[object]:
    """Return what an object holds. A function holds its closure and the globals that it names."""
    if isinstance(item, type | types.ModuleType):
        return []
    if isinstance(item, list | tuple):
        return list(item[:_LONGEST])
    if isinstance(item, dict):
        return list(islice(item.values(), _LONGEST))
    if isinstance(item, functools.partial):
        return [item.func, item.args, item.keywords]
    if isinstance(item, types.MethodType):
        return [item.__self__, item.__func__]
    if isinstance(item, types.FunctionType):
        named = [item.__globals__.get(name) for name in item.__code__.co_names]
        return [*named, item.__closure__, item.__defaults__]
    if isinstance(item, types.CellType):
        return [item.cell_contents] if item != types.CellType() else []
    methods = [getattr(type(item), name, None) for name in ("__getitem__", "__iter__", "__call__")]
    return [*getattr(item, "__dict__", {}).values(), *methods]
