"""Write a set of files so that none is ever left half-written."""

import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from stablegd.base.errors import InputError


def check_folder(folder: Path, names: Iterable[str], source: Path | None = None) -> None:
    """Refuse, before any work is done, a folder that cannot take the files or would lose data."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not existing.is_dir():
        raise InputError(f"{existing} is a file, not a folder. Give --out a folder.")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise InputError(f"Cannot write to {existing}. Give --out a folder that you can write to.")
    for path in (folder / name for name in names):
        if path.is_dir():
            raise InputError(f"{path} is a folder. Move it, or give --out another folder.")
        if source is not None and path.exists() and source.exists() and path.samefile(source):
            raise InputError(f"The output would replace {source}. Give --out another folder.")


def write_files(folder: Path, files: Mapping[str, str | bytes]) -> None:
    """Write every file in full to one side, and only then move them all into place."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".partial-") as staging:
            for name, content in files.items():
                encoded = content.encode(errors="replace") if isinstance(content, str) else content
                Path(staging, name).write_bytes(encoded)
            for name in files:
                Path(staging, name).replace(folder / name)
    except OSError as error:
        raise InputError(
            f"Cannot write to {folder}: {error.strerror}. Free some space, or give --out another "
            "folder."
        ) from None
