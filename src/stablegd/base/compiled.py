"""Compile a function with Numba on first use, and keep the machine code for later processes."""

import hashlib
import pickle
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core import caching, serialize

from stablegd.base.files import write_atomically

# These change the machine code, and Numba's own key leaves them out.
_NUMBA_SETTINGS = ("OPT", "BOUNDSCHECK", "LOOP_VECTORIZE", "SLP_VECTORIZE", "USING_SVML")


def compiled(function: Callable[..., None], depends_on: object = (), **options: object) -> Any:
    """Return the compiled function, which releases the GIL. Its cache never makes a call fail.

    Args:
        function: What to compile.
        depends_on: Every value from outside the function's file that is built into its code.
            The `repr` becomes part of the cache's key.
        **options: For `numba.njit`.
    """
    options |= {"nogil": True, "no_cfunc_wrapper": True, "error_model": "numpy"}
    dispatcher = numba.njit(**options)(function)
    # A set prints in another order in each process.
    ordered = {name: sorted(x) if isinstance(x, set) else x for name, x in options.items()}
    with suppress(RuntimeError):  # no folder can be written to
        dispatcher._cache = _DiskCache(function, (depends_on, ordered))
    return dispatcher


@contextmanager
def compiling_elsewhere(dispatcher: Any, command: Sequence[str]) -> Iterator[None]:
    """If nothing of this function is on disk yet, let another process fill the cache meanwhile.

    Numba compiles one function at a time in a process. While the other lives, a miss for this
    function waits for it. If it fails, the code is compiled here as usual.
    """
    with ExitStack() as stack:
        if isinstance(cache := dispatcher._cache, _DiskCache) and not cache.has_code():
            with suppress(OSError):
                quiet = subprocess.DEVNULL
                process = subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet)
                cache.compiler = stack.enter_context(process)
                stack.callback(process.terminate)
        yield


class _DiskCache(caching.FunctionCache):  # type: ignore[misc]
    """One file for each key, with a checksum. A damaged file is a miss, and so is written anew.

    Numba's own cache runs whatever its index points to. That can be damaged code or, after a
    failed write or a race between processes, the code of another key.
    """

    compiler: subprocess.Popen[bytes] | None = None

    def __init__(self, function: Callable[..., None], depends_on: object) -> None:
        super().__init__(function)
        self.key = (
            depends_on,
            function.__module__,
            self._impl.locator.get_source_stamp(),
            (numba.__version__, llvmlite.__version__),
            [getattr(numba.config, name, None) for name in _NUMBA_SETTINGS],
        )
        self._prefix = f"{self._impl.filename_base}.{_digest(self.key)}"

    def has_code(self) -> bool:
        """Whether it was saved for any argument types."""
        return any(Path(self.cache_path).glob(f"{self._prefix}.*.nbc"))

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        path = self._path(signature, context.codegen())
        while not path.exists() and self.compiler and self.compiler.poll() is None:
            time.sleep(0.02)
        try:
            checksum, _, code = path.read_bytes().partition(b"\n")
        except OSError:
            return None
        if checksum != _checksum(path, code):
            return None
        return self._impl.rebuild(context, pickle.loads(code))

    def save_overload(self, signature: Any, result: Any) -> None:
        if self._impl.check_cachable(result):
            path = self._path(signature, result.codegen)
            code = serialize.dumps(self._impl.reduce(result))
            with suppress(OSError):
                self._impl.locator.ensure_cache_path()
                write_atomically({path: _checksum(path, code) + b"\n" + code})

    def _path(self, signature: Any, codegen: Any) -> Path:
        # Numba's part of the key holds the argument types and the processor compiled for.
        digest = _digest(self._index_key(signature, codegen))
        return Path(self.cache_path, f"{self._prefix}.{digest}.nbc")


def _digest(key: object) -> str:
    return hashlib.sha256(repr(key).encode()).hexdigest()[:16]


def _checksum(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).hexdigest().encode()
