"""Under `ulimit`, a command must end with a result or a message."""

import ctypes
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager

from stablegd.base.errors import TooLargeError
from stablegd.base.memory import ulimit_room
from stablegd.base.threads import reserve_blas_buffers

# The address space that the libraries take as they load, with a small table
_LEAST_BYTES = 800e6
_NEARLY_FULL = 200e6
_M_ARENA_MAX = -8


@contextmanager
def within_ulimit() -> Iterator[None]:
    """Reserve no more address space than is used, and tell a lack of it from other failures."""
    if (room := ulimit_room()) < _LEAST_BYTES:
        raise TooLargeError(
            f"ulimit leaves {room / 1e6:,.0f} MB of memory, and stablegd needs at least "
            f"{_LEAST_BYTES / 1e6:,.0f} MB. Raise the limit."
        )
    if room < math.inf:
        # By default Arrow reserves a gigabyte, and OpenBLAS and malloc 100 MB for each core.
        os.environ.update(ARROW_DEFAULT_MEMORY_POOL="system", OPENBLAS_NUM_THREADS="1")
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
        reserve_blas_buffers()
    try:
        yield
    except (ImportError, OSError, RuntimeError, SystemError) as error:
        # A library that cannot be mapped, or a thread that cannot start
        if ulimit_room() < _NEARLY_FULL:
            raise MemoryError from error
        raise
