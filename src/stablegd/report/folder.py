"""The output folder: check it before the work, format its CSV and JSON, and write them whole."""

import json
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any

from stablegd.base.errors import InputError
from stablegd.base.files import NO_ROOM, Content, locked, probe, write_atomically
from stablegd.report.authors import author_of
from stablegd.report.words import argument

MODEL_NAME = "model.stablegd"
FIT_REPORT = ("summary.json", "curves.csv", "rows.csv", "report.html")
_SUMMARY_VERSION = 1

Column = tuple[str, Iterable[Any]]

_OPENS_A_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
# Numbers in any notation, and labels such as "+" or "+/-", name no function and no cell.
_HARMLESS = re.compile(r" *([+-][\d.,]+([eE][+-]?\d+)?%?|[+-][+\-/]*) *")
# The csv module would leave semicolons and tabs bare, and a spreadsheet may split at those too.
_ENDS_A_CELL = re.compile(r'[,;"\t\r\n]')


def check_folder(folder: Path, names: Iterable[str], source: Path | None = None) -> None:
    """Refuse, before any work is done, a folder that cannot take the files or would lose data."""
    out = argument("folder")
    with _explained(folder):
        existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        if not existing.is_dir():
            raise InputError(f"{existing} is a file, not a folder. Give {out} a folder.")
        if not os.access(existing, os.W_OK | os.X_OK):
            raise InputError(
                f"Cannot write to {existing}. Give {out} a folder that you can write to."
            )
        for part in folder.absolute().parts[len(existing.absolute().parts) :]:
            # Looking a name up finds one that is too long, and creates nothing.
            with suppress(FileNotFoundError):
                (existing / part).lstat()
        for path in (folder, *folder.parents):
            if path.is_symlink() and not path.exists():
                raise InputError(f"{path} is a broken link. Give {out} another folder.")
        for path in (folder / name for name in names):
            if path.is_dir():
                raise InputError(f"{path} is a folder. Move it, or give {out} another folder.")
            if _same(path, source):
                raise InputError(f"The output would replace {source}. Give {out} another folder.")
            probe(path if existing == folder else existing / folder.name)


def protect_others(paths: Iterable[Path], author: str, place: str = "folder") -> None:
    """Refuse to replace anything that `author` did not write. An empty file has nothing to lose."""
    for path in paths:
        if os.path.isfile(path) and os.path.getsize(path) and (other := author_of(path)) != author:
            whose = f"was written by `{other}`" if other else f"exists, and is not from `{author}`"
            raise InputError(
                f"{path} {whose}. Give {argument('overwrite', True)} to replace it, or give "
                f"{argument('folder')} another {place}."
            )


@contextmanager
def working_in(folder: Path) -> Iterator[None]:
    """Keep other commands out of a folder. If it was made for this and stays empty, it goes."""
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    lock = folder / ".stablegd.lock"
    busy = (
        f"Another stablegd command is working in {folder}. Wait for it to end, or give "
        f"{argument('folder')} another folder."
    )
    with ExitStack() as stack:
        for path in reversed(made):
            stack.callback(_quietly, path.rmdir)
        with _explained(folder):
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(lock, busy))
        # The holder deletes the file before letting go, so a lock on a deleted one is none.
        if not lock.exists():
            raise InputError(busy)
        stack.callback(_quietly, lock.unlink)
        yield


def _quietly(remove: Callable[[], None]) -> None:
    with suppress(OSError):
        remove()


def check_file(path: Path, sources: Iterable[Path]) -> Path:
    """The same for one file. Return where it really is, so that a link is not itself replaced."""
    with _explained(path):
        if path.exists() and not path.is_file():
            kind = "a folder" if path.is_dir() else "not an ordinary file"
            raise InputError(f"{path} is {kind}. Give --out a file, such as predictions.csv.")
        for source in sources:
            if _same(path, source):
                raise InputError(f"The output would replace {source}. Give --out another file.")
        path = Path(os.path.realpath(path))
    check_folder(path.parent, [path.name])
    return path


def write_files(folder: Path, files: Mapping[str, Content], *, overwrite: bool = True) -> None:
    """Write files into a folder, which is made if need be. Either all are written or none."""
    with _explained(folder):
        folder.mkdir(parents=True, exist_ok=True)
        paths = {folder / name: content for name, content in files.items()}
        write_atomically(paths, overwrite=overwrite)


def _same(path: Path, source: Path | None) -> bool:
    return source is not None and path.exists() and os.path.exists(source) and path.samefile(source)


@contextmanager
def _explained(place: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if isinstance(error, PermissionError):
            remedy = "Close any program that has it open, check its permissions, or give"
        else:
            remedy = "Free some space, or give" if error.errno in NO_ROOM else "Give"
        if error.filename and Path(error.filename).parent == place:
            place = Path(error.filename)
        raise InputError(
            f"Cannot write to {place}: {error.strerror}. {remedy} {argument('folder')} another "
            "place."
        ) from None


def summary_json(summary: Mapping[str, Any]) -> str:
    """Return the text of summary.json, which is strict JSON and states its format's version."""
    document = plain_values({"format_version": _SUMMARY_VERSION, **summary})
    return json.dumps(document, indent=2, allow_nan=False) + "\n"


def plain_values(value: Any) -> Any:
    """Replace NumPy's scalars by Python's, and infinities by JSON's null."""
    if isinstance(value, dict):
        return {key: plain_values(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain_values(item) for item in value]
    if hasattr(value, "item"):  # the commands load this module before NumPy
        value = value.item()
    return None if isinstance(value, float) and not math.isfinite(value) else value


def sheet(
    columns: Sequence[Column], ids: Column | None = None, ids_at: int = 0, *, header: bool = True
) -> str:
    """Return named columns of text or numbers as CSV, with the user's ID column among them.

    A spreadsheet can open it without running the user's text as a formula.
    """
    columns = list(columns)
    if ids is not None:
        taken = ids[0].casefold() in {name.casefold() for name, _ in columns}
        columns.insert(ids_at, (f"id_{ids[0]}" if taken else ids[0], ids[1]))
    cells = (chain([name] if header else [], values) for name, values in columns)
    lines = zip(*(map(_cell, column) for column in cells), strict=True)
    return "".join(",".join(line) + "\n" for line in lines)


def _cell(value: str | float | None) -> str:
    if not isinstance(value, str):
        return "" if value is None else repr(float(value)).removesuffix(".0")
    if _OPENS_A_FORMULA.match(value) and not _HARMLESS.fullmatch(value):
        value = f"'{value}"
    return '"' + value.replace('"', '""') + '"' if _ENDS_A_CELL.search(value) else value
