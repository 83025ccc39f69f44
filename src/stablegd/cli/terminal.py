"""What the commands show: progress, notices, and the user's own text."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TextIO

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID

Update = Callable[[str, int, int | None], None]
# Labels are padded or cut, so that the bar stays in its place.
_LABEL_WIDTH = 30
_SECONDS_BETWEEN_LINES = 60.0


def say(text: str, stream: TextIO | None = None) -> None:
    """Print text from a user's file as it is, but for control characters and what cannot encode."""
    stream = stream or sys.stdout
    shown = "".join(c if c.isprintable() or c == "\n" else " " for c in text)
    encoding = stream.encoding or "utf-8"
    print(shown.encode(encoding, "replace").decode(encoding), file=stream)


def _display() -> "Progress":
    from rich import progress
    from rich.console import Console

    return progress.Progress(
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        disable=not sys.stderr.isatty(),
    )


def _log_lines() -> Update:
    """A log file cannot show a bar, so it gets a line now and then."""
    last = time.monotonic()

    def update(stage: str, done: int, total: int | None) -> None:
        nonlocal last
        if time.monotonic() - last >= _SECONDS_BETWEEN_LINES and not sys.stderr.isatty():
            say(f"{stage}: {done:,} of {total:,}." if total else f"{stage}.", sys.stderr)
            last = time.monotonic()

    return update


@contextmanager
def progress_bar() -> Iterator[Update]:
    """Yield a function of (stage, done, total) that moves a bar, if stderr is a terminal."""
    with _display() as bar:
        current: dict[str, TaskID] = {}
        log = _log_lines()

        def update(stage: str, done: int, total: int | None) -> None:
            if stage not in current:
                for task in current.values():
                    bar.remove_task(task)
                current.clear()
                current[stage] = bar.add_task(stage, total=total)
            bar.update(current[stage], completed=done)
            log(stage, done, total)

        yield update


@contextmanager
def one_bar() -> Iterator[Callable[[float, float], Update]]:
    """Show one bar for a whole job. Yield a function that gives a part of it its share of the bar.

    Within a part, a stage lies between its own `start` and `end`, if it has them.
    """
    with _display() as bar:
        task, log = bar.add_task("Starting", total=1), _log_lines()

        def part(first: float, last: float) -> Update:
            def update(stage: str, done: int, total: int | None) -> None:
                start, end = getattr(stage, "start", 0.0), getattr(stage, "end", 1.0)
                share = start + (end - start) * (min(1, done / total) if total else 0)
                reached = max(bar.tasks[0].completed, first + (last - first) * share)
                label = stage if len(stage) <= _LABEL_WIDTH else stage[: _LABEL_WIDTH - 3] + "..."
                bar.update(task, description=label.ljust(_LABEL_WIDTH), completed=reached)
                log(stage, done, total)

            return update

        yield part
