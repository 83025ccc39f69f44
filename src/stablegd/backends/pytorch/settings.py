"""PyTorch's own settings, changed for a while and put back, from any number of threads at once."""

import hashlib
import random
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from stablegd.base.threads import SharedSetting


@contextmanager
def _set(owner: object, **values: object) -> Iterator[None]:
    with ExitStack() as stack:
        for name, value in values.items():
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


@contextmanager
def _for_curvature() -> Iterator[None]:
    """Fused attention has no second derivative, and Lanczos cannot converge on TF32's 10 bits.

    PyTorch has older and newer flags for TF32, and refuses to read the older if they differ.
    """
    backends: Any = torch.backends
    newer = []
    if hasattr(backends, "fp32_precision"):
        cudnn = backends.cudnn
        newer = [backends.cuda.matmul, backends.mkldnn.matmul, cudnn.conv, cudnn.rnn]

    def restore(flags: Any, precision: str) -> None:
        flags.fp32_precision = "none"  # which inherits
        if flags.fp32_precision != precision:
            flags.fp32_precision = precision

    with sdpa_kernel(SDPBackend.MATH), ExitStack() as stack:
        for flags in newer:
            stack.callback(restore, flags, flags.fp32_precision)
        with suppress(RuntimeError):
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        with suppress(RuntimeError):
            stack.enter_context(_set(backends.cudnn, allow_tf32=False))
        for flags in newer:
            flags.fp32_precision = "ieee"
        yield


for_curvature = SharedSetting(_for_curvature)
# cuDNN's recurrent layers have no second derivative either.
_without_cudnn = SharedSetting(lambda: _set(torch.backends.cudnn, enabled=False))
_repeatable = SharedSetting(lambda: _set(torch.backends.cudnn, deterministic=True, benchmark=False))
# Compiled code has no second derivative, and would be compiled again for every copy.
_eager = SharedSetting(lambda: torch.compiler.set_stance("force_eager"))

_threads_lock = threading.Lock()
_threads_before: list[int] = []


def plain_recurrence(module: torch.nn.Module, device: torch.device) -> AbstractContextManager[None]:
    """Do without cuDNN, if the module has a recurrent layer that would use it."""
    layers = module.modules() if device.type == "cuda" else ()
    return _without_cudnn if any(isinstance(x, torch.nn.RNNBase) for x in layers) else nullcontext()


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
    """Record a graph, repeatably and in the tensors' own dtype, whatever the caller has set."""
    with _repeatable, torch.inference_mode(False), torch.enable_grad(), ExitStack() as stack:
        if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):
            stack.enter_context(_eager)
        for device in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        yield


_CPU = torch.device("cpu")
_generators_lock = threading.RLock()


def derive_seed(seed: int, number: int) -> int:
    """Return a 32-bit seed that is unrelated to that of any other pair."""
    return int.from_bytes(hashlib.blake2b(f"{seed} {number}".encode(), digest_size=4).digest())


@contextmanager
def seeded(seed: int, device: torch.device = _CPU) -> Iterator[None]:
    """Lend out the global generators of PyTorch, NumPy and `random`, to one thread at a time."""
    with _generators_lock, ExitStack() as stack:
        stack.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        stack.callback(random.setstate, random.getstate())
        for generator in _generators(device):
            stack.callback(generator.set_state, generator.get_state())
        seed_generators(seed, device)
        yield


def seed_generators(seed: int, device: torch.device = _CPU) -> None:
    """Seed them again, inside `seeded`."""
    np.random.seed(seed)  # noqa: NPY002
    random.seed(seed)
    for generator in _generators(device):
        generator.manual_seed(seed)


def generator_states(device: torch.device) -> tuple[object, ...]:
    """Return a value that changes whenever one of those generators is drawn from."""
    _, keys, *position = np.random.get_state()  # noqa: NPY002
    states = (generator.get_state().numpy().tobytes() for generator in _generators(device))
    return np.asarray(keys).tobytes(), *position, random.getstate(), *states


def _generators(device: torch.device) -> list[torch.Generator]:
    if device.type == "cuda":
        return [torch.default_generator, torch.cuda.default_generators[device.index or 0]]
    if device.type == "mps":
        return [torch.default_generator, torch.mps._get_default_mps_generator()]
    return [torch.default_generator]
