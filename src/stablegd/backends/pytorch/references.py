"""Find what a user's code can reach through its closures, defaults and global variables."""

import dis
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType
from typing import Any

# Their global variables hold nothing of the user's.
_LIBRARIES = sys.stdlib_module_names | {"numpy", "pandas", "stablegd", "torch", "transformers"}
ATOMS = frozenset({type(None), bool, int, float, str})


def reachable(
    roots: Iterable[Any], depth: int, contents: Callable[[Any], Iterable[Any]]
) -> Iterator[Any]:
    """Yield the roots, and then whatever is up to `depth` references away, nearest first.

    What a callable has captured is always followed. `contents` says what else an object holds.
    """
    seen: dict[int, Any] = {}
    for _ in range(depth + 1):
        level = {id(x): x for x in roots if type(x) not in ATOMS and id(x) not in seen}
        yield from level.values()
        seen |= level
        roots = (x for value in level.values() for x in (*_captured(value), *contents(value)))


def _captured(value: Any) -> Iterable[Any]:
    if isinstance(value, FunctionType):
        defaults = *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()
        return *(value.__closure__ or ()), *defaults, *globals_of(value).values()
    if isinstance(value, CellType):
        with suppress(ValueError):  # it is empty
            return (value.cell_contents,)
    if isinstance(value, MethodType | BuiltinMethodType):
        return (value.__self__,)
    if isinstance(value, functools.partial):
        return value.func, *value.args, *value.keywords.values()
    return ()


def globals_of(function: FunctionType) -> dict[str, Any]:
    """Return the global variables that a function reads, unless it is a library's."""
    scope = function.__globals__
    if is_library(scope.get("__name__")):
        return {}
    return {n: scope[n] for n in names_in(function.__code__, "LOAD_GLOBAL") if n in scope}


@functools.lru_cache(1024)
def names_in(code: CodeType, opname: str | None = None) -> frozenset[str]:
    """Return the names that code and its inner functions use: all, or one kind of instruction's."""
    names: set[str] = set()
    for instruction in dis.get_instructions(code):
        if instruction.opcode in dis.hasname and opname in (None, instruction.opname):
            names.add(instruction.argval)
        elif isinstance(instruction.argval, CodeType):
            names |= names_in(instruction.argval, opname)
    return frozenset(names)


def is_library(module_name: object) -> bool:
    """Say whether a module is part of Python, or of a library that stablegd knows."""
    return str(module_name).partition(".")[0] in _LIBRARIES
