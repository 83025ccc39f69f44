"""A folder in which the engine's state outlives the process."""

import logging
import os
import time
import weakref
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Self

import filelock
import numpy as np
from numpy.lib.npyio import NpzFile

from stablegd.base.errors import InputError
from stablegd.training.checkpoint_format import FORMAT_VERSION, restore, to_arrays
from stablegd.training.engine import Engine
from stablegd.training.identity import Identity, first_difference

FILE_NAME = "checkpoint.npz"
# The next save waits this many times as long as the last one took.
_WORK_PER_SAVE = 10


class CheckpointFolder:
    """Entering locks the folder, and puts the engine in the state that was saved there, if any."""

    def __init__(self, folder: str | os.PathLike[str], engine: Engine, identity: Identity) -> None:
        if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
            raise InputError(f"checkpoint_folder is {folder!r}. Give the path of a folder.")
        self.path = Path(folder).absolute()
        self._file, self._engine, self._identity = self.path / FILE_NAME, engine, identity
        self._due = 0.0

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            with self._explained("write to"):
                self.path.mkdir(parents=True, exist_ok=True)
                stack.enter_context(self._locked())
            with self._explained("read"):
                if self._file.exists():
                    self._resume()
            # A weak reference, or the weights of an old round would stay in memory.
            self._saved = weakref.ref(self._engine.state)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def save_if_due(self) -> None:
        """Save, unless that would bring saving above a tenth of the time."""
        if (began := time.perf_counter()) >= self._due:
            self.save()
            ended = time.perf_counter()
            self._due = ended + _WORK_PER_SAVE * (ended - began)

    def save(self) -> None:
        """Replace the checkpoint in one step, so that a crash leaves the old one or the new."""
        if (state := self._engine.state) is self._saved():
            return
        arrays = {"format_version": np.asarray(FORMAT_VERSION), **to_arrays(self._engine)}
        arrays |= {f"job/{part}": value for part, value in self._identity.items()}
        partial = self._file.with_suffix(".partial")
        with self._explained("write to"):
            try:
                with partial.open("wb") as stream:
                    with zipfile.ZipFile(stream, "w") as archive:
                        for name, array in arrays.items():
                            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                                np.lib.format.write_array(member, array, allow_pickle=False)
                    stream.flush()
                    os.fsync(stream.fileno())
                partial.replace(self._file)
            finally:
                partial.unlink(missing_ok=True)
        _sync_folder(self.path)
        self._saved = weakref.ref(state)

    def _resume(self) -> None:
        with self._file.open("rb") as stream:
            try:
                with zipfile.ZipFile(stream) as archive:
                    if (member := archive.testzip()) is not None:
                        raise ValueError(f"{member} fails its checksum")
                with NpzFile(stream, allow_pickle=False) as arrays:
                    self._require_same_job(arrays)
                    restore(self._engine, arrays)
            except (InputError, MemoryError):
                raise
            # A zip reader raises a dozen kinds of error, by which byte is wrong.
            except Exception as error:
                raise InputError(
                    f"{self._file} is damaged, or is not a stablegd checkpoint ({error}). Delete "
                    "it to start afresh, or choose another checkpoint folder."
                ) from error
        logging.getLogger("stablegd").info(
            "Resuming from step %s, saved in %s.", f"{self._engine.state.step:,}", self.path
        )

    def _require_same_job(self, arrays: NpzFile) -> None:
        if (version := int(arrays["format_version"])) > FORMAT_VERSION:
            raise InputError(
                f"{self._file} has format {version}, and this stablegd reads up to "
                f"{FORMAT_VERSION}. Upgrade stablegd, or choose another checkpoint folder."
            )
        saved = {part: arrays[f"job/{part}"] for part in self._identity}
        if difference := first_difference(saved, self._identity):
            raise InputError(
                f"The checkpoint in {self.path} is of another job: {difference}. Repeat that job "
                "to resume it, or choose another checkpoint folder."
            )

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """The system drops the lock when its process dies, so a killed run leaves none."""
        lock = filelock.FileLock(self._file.with_suffix(".lock"))
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            raise InputError(
                f"Another run is using the checkpoint folder {self.path}. Wait for it to end, or "
                "choose another folder."
            ) from None
        try:
            yield
        finally:
            lock.release()

    @contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
            raise InputError(
                f"Cannot {action} the checkpoint folder {self.path}: {cause or error}. Choose a "
                "folder that you can write to, with space to spare."
            ) from None


def _sync_folder(folder: Path) -> None:
    """Make a renaming survive a power cut, on the systems that allow it."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
