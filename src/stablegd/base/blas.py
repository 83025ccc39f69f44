"""Keep BLAS on one thread while runs have threads of their own."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

from threadpoolctl import ThreadpoolController

from stablegd.base.shared_setting import SharedSetting


@functools.cache
def _controller() -> ThreadpoolController:
    return ThreadpoolController()


_one_thread = SharedSetting(lambda: _controller().limit(limits=1, user_api="blas"))


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """Fix the order of BLAS's sums, so that results do not depend on the number of cores.

    The setting belongs to the whole process, so the last caller to leave restores it.
    """
    with _one_thread:
        yield
