"""Compile a function with Numba on first use, and keep the machine code for later processes."""

from collections.abc import Callable
from typing import Any

import numba


def compiled(function: Callable[..., None], **options: object) -> Any:
    """Return the compiled function, which releases the GIL."""
    options |= {"nogil": True, "no_cfunc_wrapper": True, "error_model": "numpy"}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # no folder can be written to
        return numba.njit(**options)(function)
