"""Refuse a job that would not fit in memory, before it allocates."""

import math
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

from stablegd.base.errors import TooLargeError

# Below this the question costs more than the allocation.
_ALWAYS_FITS = 32 << 20
_OWN_CGROUPS, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# For cgroup v2 and v1: the files of the limit and the usage, and the page cache in memory.stat
_V2 = "memory.max", "memory.current", r"^(?:in)?active_file (\d+)"
_V1 = "memory.limit_in_bytes", "memory.usage_in_bytes", r"^total_(?:in)?active_file (\d+)"


def available_bytes() -> int:
    """Return the free memory, within the limits of a container, Slurm, systemd and ulimit."""
    resident = psutil.Process().memory_info().rss
    rooms = [*_cgroup_rooms(resident), *_slurm_room(resident), ulimit_room()]
    return int(max(0, min(psutil.virtual_memory().available, *rooms)))


def ulimit_room() -> float:
    """Return the address space that `ulimit` leaves, which is infinite if there is no limit."""
    rooms = [math.inf]
    if sys.platform == "linux":  # other systems do not enforce these
        import resource

        for kind, taken in ((resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")):
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                rooms.append(limit - getattr(psutil.Process().memory_info(), taken))
    return min(rooms)


def require_memory(n_bytes: float, job: str, remedy: str) -> None:
    """Raise TooLargeError unless `n_bytes` more can be allocated."""
    if n_bytes > _ALWAYS_FITS and n_bytes > (available := available_bytes()):
        raise TooLargeError(
            f"{job} needs about {n_bytes / 1e9:,.1f} GB of memory, and "
            f"{available / 1e9:,.1f} GB is free. {remedy}"
        )


def _cgroup_rooms(resident: int) -> Iterator[int]:
    """Yield what is left in this process's cgroup and in each above it, since any may be limited.

    A container sees its own cgroup at the root, so the walk up finds that one too.
    """
    entries = re.findall(r"^\d+:([^:]*):/(.*)", _text(_OWN_CGROUPS), re.MULTILINE)
    paths = {name: path for names, path in entries for name in names.split(",")}
    for controller, (limit_file, usage_file, cache) in (("", _V2), ("memory", _V1)):
        own = PurePosixPath(paths.get(controller, ""))
        for group in (_CGROUP_ROOT / controller / level for level in (own, *own.parents)):
            if (limit := _text(group / limit_file)).isdecimal():
                # The usage includes cached files, which the kernel drops when it needs the room.
                cached = re.findall(cache, _text(group / "memory.stat"), re.MULTILINE)
                usage = int(_text(group / usage_file) or 0) - sum(map(int, cached))
                yield int(limit) - max(usage, resident)


def _slurm_room(resident: int) -> Iterator[int]:
    """Without cgroups, Slurm polls a job and kills it when it is over. Zero means no limit."""

    def number(name: str) -> int:
        return int(text) if (text := os.environ.get(f"SLURM_{name}", "")).isdecimal() else 0

    cpus = number("CPUS_ON_NODE") or number("CPUS_PER_TASK") or 1
    if megabytes := number("MEM_PER_NODE") or number("MEM_PER_CPU") * cpus:
        yield (megabytes << 20) - resident


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""
