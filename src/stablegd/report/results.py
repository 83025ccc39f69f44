"""Write a finished job's files, and keep all that can be kept when one of them fails."""

import os
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from stablegd.base.errors import InputError
from stablegd.report.folder import check_folder, protect_others, working_in, write_files

# Each file's name, and the function that makes its contents
Makers = Mapping[str, Callable[[], str | bytes]]


class Results:
    """The output folder after the work is done, when it is too late to refuse.

    Attributes:
        faults: A sentence for each file that failed, was saved elsewhere, or is an earlier run's.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self.faults = folder, list[str]()
        self._tag = uuid.uuid4().hex[:8]
        self._earlier = folder / f"earlier-{self._tag}"
        self._stuck: set[str] = set()

    def write(self, makers: Makers, *, overwrite: bool = True) -> Path | None:
        """Write together all the files that can be made, in a spare folder if need be.

        Returns:
            The folder that took them, or None if none did.
        """
        files = {}
        for name, make in makers.items():
            try:
                files[name] = make()
            except Exception as error:  # a figure can fail in any way
                self.faults.append(f"{self.folder / name} could not be made ({cause_of(error)}).")
        if not files:
            return None
        try:
            write_files(self.folder, files, overwrite=overwrite)
        except InputError as error:
            self.faults.append(str(error))
            return self._rescue(files)
        self._stuck -= set(files)
        self.set_aside(name for name in makers if name not in files)
        return self.folder

    def set_aside(self, names: Iterable[str]) -> None:
        """Move an earlier run's files into a subfolder, so that they cannot pass for new ones."""
        for name in names:
            if os.path.isfile(self.folder / name):
                try:
                    self._earlier.mkdir(exist_ok=True)
                    os.replace(self.folder / name, self._earlier / name)
                except OSError:
                    self._stuck.add(name)

    def account(self) -> str:
        """Say what failed, and where an earlier run's files are."""
        told = list(self.faults)
        for name in sorted(self._stuck):
            told.append(f"{self.folder / name} is still that of an earlier run.")
        with suppress(OSError):
            self._earlier.rmdir()  # only if it is empty
        if os.path.isdir(self._earlier):
            told.append(f"An earlier run's files were moved to {self._earlier}.")
        return " ".join(told)

    def finish(self) -> None:
        """Raise InputError if anything failed. Otherwise delete the files that were replaced."""
        if self.faults:
            raise InputError(self.account())
        with suppress(OSError):
            for path in list(self._earlier.iterdir()):
                path.unlink()
            self._earlier.rmdir()

    def _rescue(self, files: Mapping[str, str | bytes]) -> Path | None:
        names = ", ".join(files)
        for parent, mode in self._spare_places():
            spare = parent / f"stablegd-rescued-{self._tag}"
            try:
                spare.mkdir(mode, exist_ok=True)
                write_files(spare, files)
            except (OSError, InputError):
                with suppress(OSError):
                    spare.rmdir()
            else:
                self.faults.append(f"The new {names} went to {spare} instead.")
                return spare
        self.faults.append(f"No other folder could take {names} either.")
        return None

    def _spare_places(self) -> Iterator[tuple[Path, int]]:
        """Yield folders that may be on another disk, each with the mode for a folder inside it."""
        yield self.folder.parent, 0o777
        yield Path(), 0o777
        with suppress(OSError):
            # Other users can look in there, and the files may hold the user's rows.
            yield Path(tempfile.gettempdir()), 0o700


def write_report(folder: Path, makers: Makers, author: str, overwrite: bool) -> None:
    """Check a folder, take its lock, and write files together."""
    check_folder(folder, makers)
    with working_in(folder):
        if not overwrite:
            protect_others((folder / name for name in makers), author)
        write_results(folder, makers)


def write_results(folder: Path, makers: Makers) -> None:
    """Write files together. If one fails, keep the others and raise an InputError that names it."""
    results = Results(folder)
    results.write(makers)
    results.finish()


def cause_of(error: Exception) -> str:
    """Describe any error in one line."""
    text = " ".join(str(error).split()).rstrip(".")
    return text if isinstance(error, InputError) else f"{type(error).__name__}: {text}".strip(": ")
