"""The one atomic write: files appear whole or not at all."""

import os
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

# Text, bytes, or a function that writes to an open file
Content = str | bytes | Callable[[BinaryIO], object]

_PARTIAL = ".partial-"


def write_atomically(files: Mapping[Path, Content], *, overwrite: bool = True) -> None:
    """Write every file in full beside its place, and only then move them all into place.

    Raises:
        FileExistsError: A file exists and `overwrite` is false.
        OSError: A file cannot be written. The caller knows what remedy to suggest.
    """
    staged = {path: path.with_name(f"{_PARTIAL}{uuid.uuid4().hex}") for path in files}

    def move() -> None:
        for path, partial in staged.items():
            if partial.exists():
                (os.replace if overwrite else _move_unless_taken)(partial, path)

    try:
        for path, content in files.items():
            with staged[path].open("xb") as stream:
                if callable(content):
                    content(stream)
                else:
                    stream.write(
                        content.encode(errors="replace") if isinstance(content, str) else content
                    )
                stream.flush()
                os.fsync(stream.fileno())
        try:
            move()
        except KeyboardInterrupt:
            move()  # stopping here would leave new files beside old ones
            raise
    finally:
        for partial in staged.values():
            with suppress(OSError):
                partial.unlink()
    for folder in {path.parent for path in files}:
        _sync(folder)


def remove_partial_files(folder: Path) -> None:
    """Delete what a killed writer left. Only the holder of a folder's lock may call this."""
    for partial in folder.glob(f"{_PARTIAL}*"):
        with suppress(OSError):
            partial.unlink()


def _move_unless_taken(partial: Path, path: Path) -> None:
    try:
        # Unlike a rename, a link fails if the name is taken, with no gap for a race.
        os.link(partial, path)
    except OSError:
        # Some file systems have no links.
        if os.path.lexists(path):
            raise FileExistsError(path) from None
        os.replace(partial, path)


def _sync(folder: Path) -> None:
    """Make a renaming survive a power cut, on the systems that allow it."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
