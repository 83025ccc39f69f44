"""What the commands show: progress, notices, and the user's own text."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TextIO

from stablegd.base.errors import Notice


def say(text: str, stream: TextIO | None = None) -> None:
    """Print text from a user's file as it is, but for control characters and what cannot encode."""
    stream = stream or sys.stdout
    shown = "".join(c if c.isprintable() or c == "\n" else " " for c in text)
    encoding = stream.encoding or "utf-8"
    print(shown.encode(encoding, "replace").decode(encoding), file=stream)


@contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int | None], None]]:
    """Yield a function of (stage, done, total) that moves a bar, if stderr is a terminal."""
    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        disable=not sys.stderr.isatty(),
    ) as bar:
        current: dict[str, progress.TaskID] = {}

        def update(stage: str, done: int, total: int | None) -> None:
            if stage not in current:
                for task in current.values():
                    bar.remove_task(task)
                current.clear()
                current[stage] = bar.add_task(stage, total=total)
            bar.update(current[stage], completed=done)

        yield update


@contextmanager
def warnings_into(notices: list[Notice]) -> Iterator[None]:
    """Add each different warning about the data or the numbers to `notices`, and show none."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    for warning in caught:
        notice = warning.message
        if warning.category in (UserWarning, RuntimeWarning):
            notice = Notice(str(notice))
        # Deprecations and the like are for a programmer, and say nothing about the result.
        if isinstance(notice, Notice) and str(notice) not in map(str, notices):
            notices.append(notice)
