"""Copy a function with the values that its variables have now.

`lambda module: AdamW(module.parameters(), lr)` reads `lr` when it is called, and a loop over
learning rates has moved on by the time that a run is replayed.
"""

import copy
from argparse import Namespace
from dataclasses import is_dataclass
from types import CellType, CodeType, FunctionType, SimpleNamespace
from typing import Any


def snapshot(function: Any, depth: int = 3) -> Any:
    """Return such a copy of a user's function, and anything else as it is."""
    if not isinstance(function, FunctionType) or not depth:
        return function

    def kept(value: Any) -> Any:
        if isinstance(value, dict | Namespace | SimpleNamespace) or is_dataclass(value):
            return copy.copy(value)
        own = getattr(value, "__globals__", None) is function.__globals__
        return snapshot(value, depth - 1) if own else value

    names = {*_names(function.__code__), "__builtins__", "__name__", "__package__"}
    scope = {name: kept(value) for name, value in function.__globals__.items() if name in names}
    cells = [
        c if repr(c).endswith("empty>") else CellType(kept(c.cell_contents))
        for c in function.__closure__ or ()
    ]
    made = FunctionType(function.__code__, scope, None, function.__defaults__, tuple(cells))
    made.__kwdefaults__ = function.__kwdefaults__
    return made if "<" in function.__qualname__ else _Named(made, function)


def _names(code: CodeType) -> list[str]:
    inner = (name for part in code.co_consts if isinstance(part, CodeType) for name in _names(part))
    return [*code.co_names, *inner]


class _Named:
    """The copy of a function that pickle finds by its name, as it must still."""

    def __init__(self, function: FunctionType, original: FunctionType) -> None:
        self._function, self._original = function, original

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._function(*arguments, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return copy.copy, (self._original,)
