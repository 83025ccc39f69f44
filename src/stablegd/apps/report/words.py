"""How numbers and the names of arguments are written for the reader."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

_FLAGS: ContextVar[Mapping[str, str] | None] = ContextVar("flags", default=None)


def number(value: float) -> str:
    """Write three significant digits, in full where people would."""
    if not math.isfinite(value):
        return "none"
    if 999.5 <= abs(value) < 1e7:
        return f"{float(f'{value:.3g}'):,.0f}"
    return f"{value + 0.0:.3g}"


def argument(name: str, value: float | str | None = None) -> str:
    """Name an argument in a message as the reader types it: `width=8`, or --width 8."""
    given = [] if value is None else [value if isinstance(value, str) else f"{value:.3g}"]
    if value is True:
        return argument(name) if in_a_command() else f"`{name}=True`"
    if (flags := _FLAGS.get()) is not None:
        return " ".join([flags.get(name, f"--{name}"), *given])
    return f"`{'='.join([name, *map(repr if isinstance(value, str) else str, given)])}`"


def in_a_command() -> bool:
    """Whether the reader typed flags, and not Python."""
    return _FLAGS.get() is not None


@contextmanager
def arguments_as_flags(flags: Mapping[str, str]) -> Iterator[None]:
    """Make `argument` write flags. `flags` has those that are not simply --name."""
    token = _FLAGS.set(flags)
    try:
        yield
    finally:
        _FLAGS.reset(token)
