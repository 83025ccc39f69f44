"""Standard output and error that cannot stop a job, as a closed pipe or terminal would."""

import errno
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO, cast

from stablegd.base.errors import InputError

# The reader has gone: a pipe, a terminal, a pipe on Windows, a closed descriptor, a socket
_NOBODY_READS = (errno.EPIPE, errno.EIO, errno.EINVAL, errno.EBADF, errno.ECONNRESET)


class _Lenient:
    """A stream that remembers its first failure, and then discards what it is given."""

    def __init__(self, stream: TextIO | None) -> None:
        # Python has None for a stream that was closed before it started.
        self._stream = stream or io.StringIO()
        self.failure: OSError | None = None

    def write(self, text: str) -> int:
        with self._forgiving():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._forgiving():
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.failure = self.failure or error
            # Python flushes again at exit, and a failure there would change the exit status.
            with suppress(OSError), open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


@contextmanager
def lenient_streams() -> Iterator[None]:
    """Let a command finish, whatever becomes of what it prints."""
    out, err = (cast(TextIO, _Lenient(stream)) for stream in (sys.stdout, sys.stderr))
    with redirect_stdout(out), redirect_stderr(err):
        try:
            yield
        finally:
            out.flush()
            err.flush()


def require_output_written() -> None:
    """Raise InputError if output was lost that somebody is going to read, as on a full disk."""
    sys.stdout.flush()
    failure = getattr(sys.stdout, "failure", None)
    if failure is not None and failure.errno not in _NOBODY_READS:
        raise InputError(
            f"The command finished, but its standard output is incomplete: {failure.strerror}. "
            "Send it somewhere that has room."
        )
