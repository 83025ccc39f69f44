"""The one atomic write: files appear whole or not at all."""

import errno
import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from stablegd.base.errors import InputError

# Text, bytes, or a function that writes to an open file
Content = str | bytes | Callable[[BinaryIO], object]

NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_PARTIAL = ".partial-"
# A full disk may still take a file that fits in its entry.
_TRIAL_BYTES = 4096


def write_atomically(files: Mapping[Path, Content], *, overwrite: bool = True) -> None:
    """Write every file in full beside its place, and only then move them all into place.

    If one cannot be moved, as when a spreadsheet has it open, those before it are put back.

    Raises:
        FileExistsError: A file exists and `overwrite` is false.
        OSError: Its `filename` cannot be written. The caller knows what remedy to suggest.
    """
    staged = {path: _partial_beside(path) for path in files}
    # The last move needs no undoing.
    backups = {path: _partial_beside(path) for path in list(files)[:-1] if os.path.lexists(path)}
    moved: list[Path] = []

    def move() -> None:
        for path, partial in staged.items():
            if path not in moved:
                if partial.exists():
                    with _naming(path):
                        (os.replace if overwrite else _move_unless_taken)(partial, path)
                moved.append(path)

    try:
        for path, content in files.items():
            with _naming(path):
                _write(staged[path], content)
                if path in backups:
                    _back_up(path, backups[path])
        try:
            move()
        except KeyboardInterrupt:
            move()  # stopping here would leave new files beside old ones
            raise
    except OSError as error:
        if mixed := [path.name for path in moved if not _undo(path, backups.get(path))]:
            error.strerror = f"{error.strerror}, and only {', '.join(mixed)} got new contents"
        raise
    finally:
        for partial in (*staged.values(), *backups.values()):
            with suppress(OSError):
                partial.unlink()
    for folder in {path.parent for path in files}:
        _sync(folder)


def probe(path: Path) -> None:
    """Raise the OSError that writing `path` would, as far as a trial can tell. Change nothing.

    Permission bits do not tell of a full disk, a quota, an access list or a network's rules.
    """
    trial = _partial_beside(path)
    with _naming(path):
        try:
            trial.write_bytes(bytes(_TRIAL_BYTES))
        finally:
            with suppress(OSError):
                trial.unlink()
        try:
            if path.is_file():
                path.open("r+b").close()
        except PermissionError as error:
            # POSIX lets a read-only file be replaced, but not an immutable one.
            if os.name == "nt" or error.errno == errno.EPERM:
                raise


@contextmanager
def locked(path: Path, busy: str) -> Iterator[None]:
    """Hold a lock file, or raise InputError(busy). The system drops it when its process dies."""
    import filelock  # which is slow to import

    try:
        held = filelock.FileLock(path).acquire(timeout=0)
    except filelock.Timeout:
        raise InputError(busy) from None
    with held:
        yield


def remove_partial_files(folder: Path) -> None:
    """Delete what a killed writer left. Only the holder of a folder's lock may call this."""
    for partial in folder.glob(f"{_PARTIAL}*"):
        with suppress(OSError):
            partial.unlink()


def _partial_beside(path: Path) -> Path:
    # `tempfile` would make a file that only its owner can open, and moving it keeps that.
    return path.with_name(f"{_PARTIAL}{uuid.uuid4().hex}")


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    """Make an error name the user's file, and not our partial one."""
    try:
        yield
    except OSError as error:
        error.filename, error.strerror = str(path), error.strerror or str(error)
        raise


def _write(partial: Path, content: Content) -> None:
    with partial.open("xb") as stream:
        if callable(content):
            content(stream)
        else:
            stream.write(content.encode(errors="replace") if isinstance(content, str) else content)
        stream.flush()
        os.fsync(stream.fileno())


def _back_up(path: Path, backup: Path) -> None:
    try:
        os.link(path, backup, follow_symlinks=False)
    except (OSError, NotImplementedError):
        shutil.copy2(path, backup, follow_symlinks=False)


def _undo(path: Path, backup: Path | None) -> bool:
    try:
        if backup is None:
            path.unlink()
        else:
            os.replace(backup, path)
    except OSError:
        return False
    return True


def _move_unless_taken(partial: Path, path: Path) -> None:
    try:
        # Unlike a rename, a link fails if the name is taken, with no gap for a race.
        os.link(partial, path)
    except OSError:
        # Some file systems have no links.
        if os.path.lexists(path):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST)) from None
        os.replace(partial, path)


def _sync(folder: Path) -> None:
    """Make a renaming survive a power cut, on the systems that allow it."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
