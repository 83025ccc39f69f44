"""PyTorch's own settings, changed for a while and put back, from any number of threads at once."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel


class _Shared:
    """A setting of the whole process: the first thread to enter sets it, the last restores it."""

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
def _without_cudnn() -> Iterator[None]:
    before, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = before


# The fused attention kernels and cuDNN's recurrent layers have no second derivatives.
plain_attention = _Shared(lambda: sdpa_kernel(SDPBackend.MATH))
plain_recurrence = _Shared(_without_cudnn)

_threads_lock = threading.Lock()
_threads_before: list[int] = []


@contextmanager
def one_thread() -> Iterator[None]:
    """Fix the order of PyTorch's sums, so that a result does not depend on where it was computed.

    Each thread has its own count, but a new one starts from the last that any thread set. So all
    restore the count that the first of them found.
    """
    with _threads_lock:
        found = torch.get_num_threads()
        before = _threads_before[0] if _threads_before else found
        _threads_before.append(before)
        if found != 1:
            torch.set_num_threads(1)
    try:
        yield
    finally:
        with _threads_lock:
            _threads_before.pop()
            if before != 1:
                torch.set_num_threads(before)


@contextmanager
def recording() -> Iterator[None]:
    """Record a graph in the tensors' own precision, whatever the caller has switched on or off."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for device in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        yield
