"""Refuse a job that would not fit in memory, before it allocates."""

from pathlib import Path

import psutil

from stablegd.base.errors import TooLargeError

# Below this the question costs more than the allocation.
_ALWAYS_FITS = 32 << 20
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def available_bytes() -> int:
    """Return the free memory, within the container's limit where there is one."""
    available = int(psutil.virtual_memory().available)
    for path in _CONTAINER_LIMITS:
        try:
            limit = int(Path(path).read_text())
        except (OSError, ValueError):
            continue
        available = min(available, limit - psutil.Process().memory_info().rss)
    return max(available, 0)


def require_memory(n_bytes: float, job: str, remedy: str) -> None:
    """Raise TooLargeError unless `n_bytes` more can be allocated."""
    if n_bytes > _ALWAYS_FITS and n_bytes > (available := available_bytes()):
        raise TooLargeError(
            f"{job} needs about {n_bytes / 1e9:,.1f} GB of memory, and "
            f"{available / 1e9:,.1f} GB is free. {remedy}"
        )
