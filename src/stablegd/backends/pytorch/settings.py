"""PyTorch's own settings, changed for a while and put back, from any number of threads at once."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from stablegd.base.threads import SharedSetting


@contextmanager
def _without_cudnn() -> Iterator[None]:
    before, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = before


# The fused attention kernels and cuDNN's recurrent layers have no second derivatives.
plain_attention = SharedSetting(lambda: sdpa_kernel(SDPBackend.MATH))
plain_recurrence = SharedSetting(_without_cudnn)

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
