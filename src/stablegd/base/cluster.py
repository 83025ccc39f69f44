"""An ordered map on a Dask cluster, which sends each worker the data once.

joblib's own Dask backend scatters its arguments again at every call, that is, every round, and
Dask's memory manager drops the replicas of a broadcast. A worker plugin stays put, and the
scheduler hands it to any worker that joins or restarts. Only this module imports Dask.
"""

import asyncio
import logging
import math
import pickle
import threading
import time
import uuid
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, wait
from contextlib import suppress
from itertools import islice
from typing import Any, TypeVar

import cloudpickle  # type: ignore[import-untyped]
import distributed
import numpy as np

from stablegd.base.errors import InputError
from stablegd.base.threads import single_threaded_blas

_Task = TypeVar("_Task")
_Result = TypeVar("_Result")

# Each batch costs the scheduler some milliseconds, but with several a slow worker can take fewer.
_BATCH_SECONDS = 0.25
_BATCH_BYTES = 4 << 20
# Only so many batches for each thread are under way, which bounds the scheduler's memory and ours.
_UNDER_WAY = 8
# How long a job waits when all its workers have gone, unless joblib was given a longer time.
_SECONDS_WITHOUT_WORKERS = 60.0
_POLL_SECONDS = 1.0
_SECONDS_TO_ARRIVE = 5.0
_SECONDS_TO_RELEASE = 1.0
_LOST = (
    "The connection to the Dask scheduler was lost. Check that it is running, and start again. "
    "With a checkpoint folder, training then resumes."
)


class _Payload(distributed.WorkerPlugin):  # type: ignore[misc]
    """The pickled work, with its data, as each worker holds it."""

    def __init__(self, pickled: bytes) -> None:
        self._pickled = pickled

    def setup(self, worker: Any) -> None:
        self._lock = threading.Lock()
        self._work: Callable[[Any], Any] | None = None

    def open(self) -> Callable[[Any], Any]:
        """Unpickle within a task, where a slow or failing import cannot harm the worker."""
        with self._lock:
            if self._work is None:
                self._work, self._pickled = pickle.loads(self._pickled), b""
            return self._work


class _Sweeper(distributed.SchedulerPlugin):  # type: ignore[misc]
    """Remove the payloads of a client that was killed before it could."""

    name, idempotent = "stablegd-sweeper", True

    def remove_client(self, scheduler: Any, client: str) -> None:
        for name in scheduler.worker_plugins:
            if name.startswith(_prefix(client)):
                scheduler.loop.add_callback(scheduler.unregister_worker_plugin, None, name)


class Cluster:
    """The cluster behind joblib's Dask backend. Call `release` at the end."""

    def __init__(self, backend: Any) -> None:
        self._client, self._options = backend.client, backend.submit_kwargs
        self._wait = max(_SECONDS_WITHOUT_WORKERS, backend.wait_for_workers_timeout or 0)
        self._work: object = None
        self._name: str | None = None
        self._pending: set[Any] = set()
        self.threads()
        try:
            # joblib submits an empty task if need be, which makes an adaptive cluster grow.
            backend.effective_n_jobs(-1)
        except TimeoutError:
            raise InputError(
                f"The Dask cluster has no workers after {backend.wait_for_workers_timeout:g} s. "
                "Start some, or give joblib.parallel_config a longer wait_for_workers_timeout."
            ) from None

    def threads(self) -> int:
        """Return the number of threads that the workers have now."""
        if self._client.status == "running":
            with suppress(OSError, CancelledError):
                return int(sum(self._client.nthreads().values()))
        raise InputError(_LOST)

    def map(
        self, work: Callable[[_Task], _Result], tasks: Sequence[_Task], threads: int, seconds: float
    ) -> Iterator[_Result]:
        """Begin the tasks, and yield the results in order. Dask repeats what a lost worker had."""
        if not tasks:
            return iter(())
        if work is not self._work:
            self._send(work)
        count = max(
            threads * int(np.clip(len(tasks) * seconds / threads / _BATCH_SECONDS, 1, _UNDER_WAY)),
            math.ceil(len(tasks) * len(cloudpickle.dumps(tasks[-1])) / _BATCH_BYTES),
        )
        parts = np.array_split(range(len(tasks)), min(count, len(tasks)))
        futures = (self._submit(tasks[part[0] : part[-1] + 1]) for part in parts)
        return self._results(futures, deque(islice(futures, _UNDER_WAY * threads)), threads)

    def release(self) -> None:
        """Take the data off the workers, which also stops their batches after the present task."""
        name, self._name, self._work = self._name, None, None
        while self._pending:
            self._pending.pop().release()
        if name is not None and self._client.status == "running":
            # A worker that does not answer must not hold up the result, or Ctrl-C.
            remover = threading.Thread(target=self._remove, args=[name], daemon=True)
            remover.start()
            remover.join(_SECONDS_TO_RELEASE)

    def _remove(self, name: str) -> None:
        try:
            self._client.unregister_worker_plugin(name)
        except Exception as error:
            logging.getLogger("stablegd").debug("Could not remove %s: %r", name, error)

    def _send(self, work: object) -> None:
        self.release()
        try:
            payload = _Payload(cloudpickle.dumps(work))
        except (pickle.PicklingError, TypeError) as error:
            raise InputError(
                f"The model or the loss cannot be sent to the Dask workers: {error}. Remove what "
                "cannot be pickled from it, or train on threads."
            ) from error
        self._work, self._name = work, _prefix(self._client.id) + uuid.uuid4().hex
        try:
            # If a worker dies just now, the others and its successor still get the payload.
            with suppress(OSError):
                self._client.register_plugin(_Sweeper())
                self._client.register_plugin(payload, name=self._name)
        except ImportError as error:
            raise _not_installed(error) from error

    def _submit(self, batch: Sequence[object]) -> Any:
        # Dask would search anything but bytes for futures, item by item.
        pickled, key = cloudpickle.dumps(batch), f"stablegd-{uuid.uuid4().hex}"
        if self._client.status != "running":
            raise InputError(_LOST)
        with warnings.catch_warnings():
            # One run's weights can be large, and are new in every round.
            warnings.filterwarnings("ignore", "Sending large graph")
            future = self._client.submit(_run_batch, self._name, pickled, key=key, **self._options)
        self._pending.add(future)
        return future

    def _results(self, futures: Iterator[Any], begun: deque[Any], threads: int) -> Iterator[Any]:
        while begun:
            yield from self._fetch([begun.popleft() for _ in range(min(threads, len(begun)))])
            begun.extend(islice(futures, threads))

    def _fetch(self, futures: list[Any]) -> list[Any]:
        """Dask would wait for ever if no worker were left, even for a batch that was done."""
        gather, last_seen = self._client.gather(futures, asynchronous=True), time.monotonic()
        fetching = asyncio.run_coroutine_threadsafe(gather, self._client.loop.asyncio_loop)
        try:
            while not wait([fetching], _POLL_SECONDS).done:
                if self.threads():
                    last_seen = time.monotonic()
                elif time.monotonic() - last_seen > self._wait:
                    raise InputError(
                        f"The Dask cluster has had no workers for {self._wait:g} s. Start some, "
                        "and start again. With a checkpoint folder, training then resumes."
                    )
            self._pending.difference_update(futures)
            return [result for batch in fetching.result() for result in batch]
        except distributed.KilledWorker as error:
            raise InputError(
                "Dask workers died again and again on the same runs, perhaps for lack of memory. "
                "See their logs, and give each more memory or fewer threads."
            ) from error
        except (CancelledError, distributed.comm.CommClosedError) as error:
            raise InputError(_LOST) from error
        except ImportError as error:
            raise _not_installed(error) from error
        finally:
            fetching.cancel()


def on_a_worker() -> bool:
    """Say whether this thread is running a Dask task."""
    return hasattr(distributed.utils.thread_state, "execution_state")


def _prefix(client: str) -> str:
    return f"stablegd-data-{client}-"


def _not_installed(error: ImportError) -> InputError:
    return InputError(
        f"The Dask cluster cannot import what this job needs: {error}. Install the same packages "
        "on the scheduler and the workers as here."
    )


def _run_batch(name: str, pickled: bytes) -> list[Any]:
    plugins, results = distributed.get_worker().plugins, []
    # The payload can still be on its way, if another worker died while it was being sent.
    deadline = time.monotonic() + _SECONDS_TO_ARRIVE
    while name not in plugins and time.monotonic() < deadline:
        time.sleep(0.05)
    with single_threaded_blas():
        for task in pickle.loads(pickled):
            if (payload := plugins.get(name)) is None:
                raise InputError("A Dask worker does not have the job's data. Start again.")
            results.append(payload.open()(task))
    return results
