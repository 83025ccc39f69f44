"""The cache of machine code never runs the wrong code, and never makes a call fail."""

import errno
import os
import runpy
import shutil
import sys
import tempfile

import numba
import numpy as np
import pytest

from stablegd.backends.numba import loop, vectors
from stablegd.base.compiled import compiled, compiling_elsewhere

FACTOR = 2


def scale(numbers):
    numbers[0] *= FACTOR


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def call(dtype=np.float64, **options):
    """Call `scale` as a new process would, check the result, and say where the code came from."""
    function, numbers = compiled(scale, FACTOR, **options), np.full(1, 3, dtype)
    function(numbers)
    assert numbers[0] == 3 * FACTOR
    return "loaded" if function.stats.cache_hits else "compiled"


def test_hosts_that_build_in_other_values_share_a_cache_but_no_code(monkeypatch):
    found = []
    for factor in (2, 5, 2, 5):
        monkeypatch.setitem(globals(), "FACTOR", factor)
        found.append(call())
    assert found == ["compiled", "compiled", "loaded", "loaded"]


def test_types_options_and_numbas_settings_are_in_the_key(monkeypatch):
    assert [call(), call(np.float32), call(fastmath={"contract"})] == ["compiled"] * 3
    monkeypatch.setattr(numba.config, "BOUNDSCHECK", 1)
    assert call() == "compiled"


def test_the_kernels_key_holds_the_vector_width(monkeypatch):
    def key(width):
        monkeypatch.setattr(vectors, "VECTOR_BYTES", width)
        return runpy.run_path(loop.__file__)["run_segment"]._cache.key

    assert key(64) == key(64) != key(128)


def call_beside(*command):
    function = compiled(scale, FACTOR)
    with compiling_elsewhere(function, command):
        function(np.ones(1))
    return "loaded" if function.stats.cache_hits else "compiled"


def test_a_miss_waits_for_the_process_that_is_compiling(cache):
    call()
    (path,) = cache.glob("*/*")
    aside = path.rename(cache / "aside")
    late = f"import os, time; time.sleep(0.3); os.rename({str(aside)!r}, {str(path)!r})"
    assert call_beside(sys.executable, "-c", late) == "loaded"


def test_no_process_is_started_once_there_is_code(monkeypatch):
    call()
    monkeypatch.setattr("subprocess.Popen", lambda *_, **__: pytest.fail("one was started"))
    assert call_beside(sys.executable) == "loaded"


@pytest.mark.parametrize("command", [[sys.executable, "-c", "1/0"], ["no such program"]])
def test_code_is_compiled_here_if_the_other_process_fails(command):
    assert call_beside(*command) == "compiled"


def one_bit_flipped(content):
    at = content.index(b"NRT_")  # inside the machine code, where unpickling notices nothing
    return content[:at] + b"O" + content[at + 1 :]


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda content: content[:-100], lambda _: b"\x80junk\n" * 99, one_bit_flipped],
    ids=["emptied", "truncated", "garbage", "one bit"],
)
def test_a_damaged_cache_heals(damage, cache):
    call()
    (path,) = cache.glob("*/*")
    path.write_bytes(damage(path.read_bytes()))
    assert [call(), call()] == ["compiled", "loaded"]


def test_another_keys_file_is_not_run(cache):
    call()
    call(np.float32)
    shutil.copy(*cache.glob("*/*"))
    assert sorted([call(), call(np.float32)]) == ["compiled", "loaded"]


def failing(number):
    def fail(*arguments, **options):
        raise OSError(number, os.strerror(number))

    return fail


def test_a_full_disk_leaves_no_file(cache, monkeypatch):
    monkeypatch.setattr(os, "fsync", failing(errno.ENOSPC))
    assert call() == "compiled"
    assert not list(cache.glob("*/*"))


def test_no_folder_can_be_written_to(monkeypatch):
    imported_earlier, numbers = compiled(scale), np.ones(1)
    monkeypatch.setattr(tempfile, "TemporaryFile", failing(errno.EROFS))
    imported_earlier(numbers)
    assert numbers[0] == FACTOR
    assert call() == "compiled"
