"""What Ctrl-C does to a command."""

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import typer

from stablegd.base.errors import InterruptedAfterTraining
from stablegd.cli.terminal import say

INTERRUPTED = 130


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


def _how_to_resume(folder: Path | None) -> str:
    if folder is None:
        return "No training was kept. Give --checkpoint DIR to be able to resume."
    if not any(folder.rglob("checkpoint.npz")):
        return "No training had been saved yet."
    return f"Run the same command again to resume from {folder}."
