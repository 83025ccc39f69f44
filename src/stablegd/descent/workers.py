"""Where independent tasks run: on threads, or on the backend set by `joblib.parallel_config`."""

import numbers
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Self, TypeVar

import joblib
from joblib.parallel import ThreadingBackend, get_active_backend

from stablegd.base.blas import single_threaded_blas
from stablegd.base.errors import InputError

_Task = TypeVar("_Task")
_Result = TypeVar("_Result")


class Workers:
    """An ordered parallel map, for use in a `with` block.

    Threads are the standard library's, since joblib polls for results every 10 ms, which is longer
    than a short round takes.
    """

    def __init__(self, n_jobs: int | None, at_most: int) -> None:
        """`n_jobs` follows joblib, except that None means all cores unless one is configured."""
        if n_jobs is not None and (not isinstance(n_jobs, numbers.Integral) or n_jobs == 0):
            raise InputError(
                f"n_jobs is {n_jobs!r}. Use a number of workers, or None or -1 for all cores."
            )
        n_jobs = get_active_backend()[1] if n_jobs is None else n_jobs
        self._threads = isinstance(get_active_backend(prefer="threads")[0], ThreadingBackend)
        if not self._threads:
            count = joblib.effective_n_jobs(n_jobs or -1)
        elif n_jobs is None:
            count = _default_threads()
        else:
            count = n_jobs if n_jobs > 0 else joblib.cpu_count() + 1 + n_jobs
        self.count: int = max(1, min(int(count), at_most))
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        self._stack.enter_context(single_threaded_blas())
        if self._threads:
            self._pool = ThreadPoolExecutor(self.count)
            self._stack.callback(self._pool.shutdown, cancel_futures=True)
        else:
            self._parallel = self._stack.enter_context(joblib.Parallel(self.count))
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def map(self, work: Callable[[_Task], _Result], tasks: Sequence[_Task]) -> Iterator[_Result]:
        """Yield work(task) for each task, in order."""
        if self._threads or self.count == 1:
            yield from self.map_locally(work, tasks)
            return
        # Lists work on every backend, and short ones bound the results held at once.
        size, delayed = 64 * self.count, joblib.delayed(partial(_on_one_blas_thread, work))
        for start in range(0, len(tasks), size):
            yield from self._parallel(map(delayed, tasks[start : start + size]))

    def map_locally(
        self, work: Callable[[_Task], _Result], tasks: Sequence[_Task]
    ) -> Iterator[_Result]:
        """Like `map`, but in this process, for work that is cheaper than sending its data."""
        threaded = self._threads and self.count > 1 and len(tasks) > 1
        return self._pool.map(work, tasks) if threaded else map(work, tasks)


def _on_one_blas_thread(work: Callable[[_Task], _Result], task: _Task) -> _Result:
    """A worker process has its own BLAS, which the caller's limit does not reach."""
    with single_threaded_blas():
        return work(task)


def _default_threads() -> int:
    """All cores, or the share that joblib gives a worker process through NUMBA_NUM_THREADS."""
    share = os.environ.get("NUMBA_NUM_THREADS", "")
    return int(share) if share.isdecimal() else int(joblib.cpu_count())
