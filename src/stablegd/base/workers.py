"""Where independent tasks run: on threads, or on the backend set by `joblib.parallel_config`."""

import numbers
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from contextvars import Context, copy_context
from functools import partial
from typing import TYPE_CHECKING, Self, TypeVar

import joblib
from joblib.parallel import ThreadingBackend, get_active_backend

from stablegd.base.arrays import slices
from stablegd.base.errors import InputError
from stablegd.base.memory import ulimit_room
from stablegd.base.threads import single_threaded_blas

if TYPE_CHECKING:
    from stablegd.base.cluster import Cluster

_Task = TypeVar("_Task")
_Result = TypeVar("_Result")

# After Ctrl-C, a task that takes longer than this is left to end by itself.
_SECONDS_TO_STOP = 1.0
# A thread reserves address space for its stack, its heap and BLAS's buffers.
_BYTES_A_THREAD = 400e6


class Workers:
    """An ordered parallel map, for use in a `with` block.

    Threads are the standard library's, since joblib polls for results every 10 ms, which is longer
    than a short round takes.

    Attributes:
        count: The number of tasks that run at once.
        threads: The number of threads that `map_locally` uses.
        cluster: Where `map` sends its tasks, if to Dask.
    """

    def __init__(self, n_jobs: int | None, at_most: int) -> None:
        """`n_jobs` follows joblib, except that None means all cores unless one is configured."""
        if n_jobs is not None and (not isinstance(n_jobs, numbers.Integral) or n_jobs == 0):
            raise InputError(
                f"n_jobs is {n_jobs!r}. Use a number of workers, or None or -1 for all cores."
            )
        backend = get_active_backend(prefer="threads")[0]
        wanted = get_active_backend()[1] if n_jobs is None else n_jobs
        self._at_most, self._stack = at_most, ExitStack()
        self.cluster: Cluster | None = None
        if dask_is_active():
            from stablegd.base import cluster

            if cluster.on_a_worker():
                # The cluster is busy with our caller's tasks, and to wait for it could deadlock.
                wanted = n_jobs or 1
            elif at_most > 1:
                self.cluster = cluster.Cluster(backend)
        elif not isinstance(backend, ThreadingBackend):
            self.threads, self.count = 1, self._capped(joblib.effective_n_jobs(wanted or -1))
            return
        self.threads = self._capped(min(_threads(wanted), ulimit_room() / _BYTES_A_THREAD))
        self.count = self._capped(self.cluster.threads()) if self.cluster else self.threads

    @property
    def local(self) -> int:
        """The number of tasks that may use this machine's memory at once."""
        return self.threads if self.cluster else self.count

    @property
    def on_threads(self) -> bool:
        """Whether `map` runs its tasks in this process."""
        return not self.cluster and self.count == self.threads

    def __enter__(self) -> Self:
        self._being_handled = sys.exception()
        self._stack.enter_context(single_threaded_blas())
        self._pool = ThreadPoolExecutor(self.threads, thread_name_prefix="stablegd")
        if self.cluster:
            self._stack.callback(self.cluster.release)
        elif self.count > self.threads:
            self._parallel = self._stack.enter_context(joblib.Parallel(self.count))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # Ctrl-C can land where a library cannot clean up, as between the locks of a thread's wait.
        # The error that it then raises is no news to the user.
        earlier = error.__context__ if isinstance(error, Exception) else None
        masked = isinstance(earlier, KeyboardInterrupt) and earlier is not self._being_handled
        with self._stack:
            self._pool.shutdown(wait=False, cancel_futures=True)
            if masked or isinstance(error, KeyboardInterrupt):
                waiter = threading.Thread(target=self._pool.shutdown, daemon=True)
                waiter.start()
                waiter.join(_SECONDS_TO_STOP)
            else:
                self._pool.shutdown()
        if masked:
            raise KeyboardInterrupt from None

    def map(
        self, work: Callable[[_Task], _Result], tasks: Sequence[_Task], seconds: float = 1.0
    ) -> Iterator[_Result]:
        """Yield work(task) for each task, in order. Threads and Dask begin before they are asked.

        A Dask worker is sent `work` once, however often the same object is passed in a row. So the
        data belong in it, and not in the tasks. Those that take few `seconds` each travel together.
        """
        if self.cluster:
            self.count = self._capped(self.cluster.threads())
            return self.cluster.map(work, tasks, self.count, seconds)
        if self.on_threads:
            return self.map_locally(work, tasks)
        # Lists work on every backend, and short ones bound the results held at once.
        size, delayed = 64 * self.count, joblib.delayed(partial(_on_one_blas_thread, work))
        parts = (tasks[part] for part in slices(len(tasks), size))
        return (result for part in parts for result in self._parallel(map(delayed, part)))

    def map_locally(
        self, work: Callable[[_Task], _Result], tasks: Sequence[_Task]
    ) -> Iterator[_Result]:
        """Like `map`, but in this process, for work that is cheaper than sending its data."""
        if self.threads == 1 or len(tasks) <= 1:
            return map(work, tasks)
        return self._pool.map(partial(_as_the_caller, copy_context(), work), tasks)

    def submit(self, work: Callable[[_Task], _Result], task: _Task) -> Future[_Result]:
        """Queue one task for this process's threads, which begin them in order."""
        return self._pool.submit(_as_the_caller, copy_context(), work, task)

    def _capped(self, count: float) -> int:
        return int(max(1, min(count, self._at_most)))


def dask_is_active() -> bool:
    """Tell the backend by name, so that Dask is not imported for those who do not use it."""
    return type(get_active_backend()[0]).__name__ == "DaskDistributedBackend"


def off_the_cluster(work: Callable[..., _Result], *arguments: object) -> _Result:
    """Keep someone else's uses of joblib off Dask, where a lost worker would make them fail."""
    with joblib.parallel_config("threading") if dask_is_active() else nullcontext():
        return work(*arguments)


def _as_the_caller(context: Context, work: Callable[[_Task], _Result], task: _Task) -> _Result:
    """A thread does not inherit context variables, such as which warnings are silenced."""
    return context.copy().run(_on_one_blas_thread, work, task)


def _on_one_blas_thread(work: Callable[[_Task], _Result], task: _Task) -> _Result:
    """The caller's limit reaches neither another process, nor with MKL another thread."""
    with single_threaded_blas():
        return work(task)


def _threads(n_jobs: int | None) -> int:
    """None is all cores, or the share that joblib gives a worker through NUMBA_NUM_THREADS."""
    if n_jobs is not None:
        return n_jobs if n_jobs > 0 else int(joblib.cpu_count()) + 1 + n_jobs
    share = os.environ.get("NUMBA_NUM_THREADS", "")
    return int(share) if share.isdecimal() else int(joblib.cpu_count())
