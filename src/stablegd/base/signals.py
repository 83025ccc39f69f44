"""Putting off Ctrl-C until a block has finished."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def ctrl_c_held() -> Iterator[list[int]]:
    """Let a block finish. Yield a list that gains an entry if Ctrl-C is pressed meanwhile."""
    pressed: list[int] = []
    # Signals reach only the main thread, and a background job ignores this one.
    in_main = threading.current_thread() is threading.main_thread()
    if not in_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield pressed
        return
    signal.signal(signal.SIGINT, lambda number, frame: pressed.append(number))
    try:
        yield pressed
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
