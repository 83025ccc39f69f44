"""The limits that a scheduler, a container or a shell puts on memory."""

import os
import sys
from types import SimpleNamespace

import psutil
import pytest

from stablegd.base import memory

MB = 1 << 20


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A machine with 64 GB free, on which this process holds 100 MB. Call it to lay out cgroups."""
    used = SimpleNamespace(rss=100 * MB, vms=300 * MB, data=200 * MB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=65_536 * MB))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda self: used)
    monkeypatch.setattr(memory, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)

    def lay_out(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return lay_out


SYSTEMD = {
    "own": "0::/user.slice/job.scope",
    "user.slice/job.scope/memory.max": "max",
    "user.slice/memory.max": 1000 * MB,
    "user.slice/memory.current": 900 * MB,
    "user.slice/memory.stat": f"anon 1\ninactive_file {400 * MB}\nactive_file {100 * MB}",
}
SLURM_V1 = {
    "own": "5:cpu,cpuacct:/other\n4:memory:/slurm/job_7/step_0\n0::/",
    "memory/memory.limit_in_bytes": 2**63 - 4096,
    "memory/slurm/job_7/step_0/memory.limit_in_bytes": 900 * MB,
    "memory/slurm/job_7/memory.limit_in_bytes": 1000 * MB,
    "memory/slurm/job_7/memory.usage_in_bytes": 500 * MB,
    "memory/slurm/job_7/memory.stat": f"inactive_file 7\ntotal_inactive_file {200 * MB}",
}
CONTAINER = {"own": "4:memory:/docker/unseen", "memory/memory.limit_in_bytes": 500 * MB}
UNLIMITED, OVERDRAWN = {"memory.max": "max"}, {"own": "0::/", "memory.max": 1000}


@pytest.mark.parametrize(
    ("files", "free"),
    [(UNLIMITED, 65_536), (SYSTEMD, 600), (SLURM_V1, 700), (CONTAINER, 400), (OVERDRAWN, 0)],
)
def test_the_tightest_cgroup_counts_with_its_other_processes_but_not_its_cache(
    machine, files, free
):
    machine(files)
    assert memory.available_bytes() == free * MB


@pytest.mark.parametrize(
    ("variables", "free"),
    [
        ({"MEM_PER_NODE": "4096"}, 3996),
        ({"MEM_PER_CPU": "500", "CPUS_ON_NODE": "4"}, 1900),
        ({"MEM_PER_NODE": "0"}, 65_536),
    ],
)
def test_slurm_without_cgroups(machine, monkeypatch, variables, free):
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert memory.available_bytes() == free * MB


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces it")
@pytest.mark.parametrize(("name", "free"), [("RLIMIT_AS", 700), ("RLIMIT_DATA", 800)])
def test_ulimit(machine, monkeypatch, name, free):
    import resource

    limits = {getattr(resource, name): 1000 * MB}
    monkeypatch.setattr(resource, "getrlimit", lambda k: [limits.get(k, resource.RLIM_INFINITY)])
    assert memory.available_bytes() == free * MB
    with pytest.raises(MemoryError, match=r"needs about 2\.0 GB"):
        memory.require_memory(2e9, "A job", "Use less.")
