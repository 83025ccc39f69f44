"""Settings that threads share, changed for a while and put back: above all, BLAS's thread count."""

import functools
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from threadpoolctl import LibController, ThreadpoolController

from stablegd.base.memory import require_memory, ulimit_room

_BLAS_BUFFERS = 100e6


class SharedSetting:
    """A setting with any number of holders: the first to enter sets it, the last restores it."""

    def __init__(self, setting: Callable[[], AbstractContextManager[object]]) -> None:
        self._setting, self._stack = setting, ExitStack()
        self._lock, self._holders = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if self._holders == 0:
                self._stack.enter_context(self._setting())
            self._holders += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._holders -= 1
            if self._holders == 0:
                self._stack.close()


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """Fix the order of BLAS's sums, so that results do not depend on the number of cores.

    Enter it in every thread that computes, which takes microseconds. Some libraries have one limit
    for the process, and the last thread to leave restores it. Others, such as MKL, have one for
    each thread, which only that thread can set and restore.
    """
    with _limits.of_process, _limits.of_thread:
        yield


@contextmanager
def _limited(*, process_wide: bool) -> Iterator[None]:
    """Hold the libraries of one kind to one thread."""
    thread = threading.get_ident()
    before = [
        (library, count)
        for library in _blas_libraries()
        if (count := library.num_threads or 1) > 1 and _is_process_wide(library) == process_wide
    ]
    try:
        for library, _ in before:
            _set_threads(library, 1)
        yield
    finally:
        if process_wide or thread == threading.get_ident():
            for library, count in before:
                _set_threads(library, count)


class _Limits(threading.local):
    of_process = SharedSetting(lambda: _limited(process_wide=True))

    def __init__(self) -> None:
        self.of_thread = SharedSetting(lambda: _limited(process_wide=False))


_limits = _Limits()


@functools.cache
def reserve_blas_buffers() -> None:
    """Make OpenBLAS allocate while there is room. If it cannot, it tries again for ever."""
    import numpy as np
    from scipy import linalg

    require_memory(_BLAS_BUFFERS, "Linear algebra", "Raise the limit on memory.")
    for cholesky in (np.linalg.cholesky, linalg.cholesky):
        cholesky(np.eye(200))


@functools.cache
def _blas_libraries() -> list[LibController]:
    if ulimit_room() < math.inf:
        reserve_blas_buffers()
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


@functools.cache
def _is_process_wide(library: LibController) -> bool:
    """Whether another thread's limit of 1 shows in this thread, whose own must be higher.

    It is tried out, as it depends on the library, its build and the version of threadpoolctl.
    """
    count, other = library.num_threads, threading.Thread(target=_set_threads, args=(library, 1))
    other.start()
    other.join()
    if shows := bool(library.num_threads == 1):
        _set_threads(library, count)
    return shows


def _set_threads(library: LibController, count: int) -> None:
    # For OpenBLAS, threadpoolctl 3.8's public setter obeys only the first thread that called it.
    getattr(library, "_real_set_num_threads", library.set_num_threads)(count)
