"""What Ctrl-C does to a command."""

import functools
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import typer

from stablegd.cli.terminal import say

INTERRUPTED = 130


class InterruptedAfterTraining(KeyboardInterrupt):
    """Ctrl-C came when there was no training left to resume. Its text says what was kept."""


def interruptible(command: Callable[..., None]) -> Callable[..., None]:
    """Make Ctrl-C end a command with one line that says what was kept."""

    @functools.wraps(command)
    def wrapped(**options: Any) -> None:
        try:
            command(**options)
        except KeyboardInterrupt as stop:
            training = "checkpoint" in options and not isinstance(stop, InterruptedAfterTraining)
            advice = _how_to_resume(options["checkpoint"]) if training else ""
            say(f"{str(stop) or 'Interrupted.'} {advice}".rstrip(), sys.stderr)
            raise typer.Exit(INTERRUPTED) from None

    return wrapped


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


def _how_to_resume(folder: Path | None) -> str:
    if folder is None:
        return "No training was kept. Give --checkpoint DIR to be able to resume."
    if not any(folder.glob("*/checkpoint.npz")):
        return "No training had been saved yet."
    return f"Run the same command again to resume from {folder}."
