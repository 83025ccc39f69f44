"""How numbers and the names of arguments are written for the reader."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import islice
from typing import Any

_FLAGS: ContextVar[Mapping[str, str] | None] = ContextVar("flags", default=None)


def number(value: float) -> str:
    """Write three significant digits, in full where people would."""
    if not math.isfinite(value):
        return "none"
    if 999.5 <= abs(value) < 1e7:
        return f"{float(f'{value:.3g}'):,.0f}"
    return f"{value + 0.0:.3g}"


def with_range(error: float, ends: tuple[float, float], *, percent: bool = False) -> str:
    """Write an error with the ends of its range in brackets."""
    value, low, high = (f"{v:.1%}" if percent else number(v) for v in (error, *ends))
    return f"{value} ({low} to {high.replace('none', 'any size')})"


def beside(value: float, error: float) -> str:
    """Write a value to the second digit of an error, so that differences of that size show."""
    if not error:
        return f"{value:.6g}"
    places = 1 - math.floor(math.log10(error))
    if -9 <= places <= 9:
        return f"{round(value, places) + 0.0:,.{max(0, places)}f}"
    digits = places + math.floor(math.log10(max(abs(value), error)))
    return f"{value:.{min(15, digits)}e}"


def listed(items: Iterable[Any], most: int = 5) -> str:
    """List the first few items for a message. Texts are quoted and cut short."""
    first = list(islice(items, most + 1))
    shown = [repr(item[:40]) if isinstance(item, str) else str(item) for item in first[:most]]
    return ", ".join(shown) + (", ..." if len(first) > most else "")


def argument(name: str, value: float | str | None = None) -> str:
    """Name an argument in a message as the reader types it: `width=8`, or --width 8."""
    given = [] if value is None else [value if isinstance(value, str) else f"{value:.3g}"]
    if value is False:
        return f"{argument(name)} none" if in_a_command() else f"`{name}=False`"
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
