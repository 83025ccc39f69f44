"""A zip of one JSON document and plain .npy arrays, which is read without running any code."""

import io
import json
import math
import os
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np
from numpy.typing import NDArray

from stablegd.base.errors import InputError, TooLargeError
from stablegd.base.files import write_atomically
from stablegd.base.memory import require_memory

MAX_DOCUMENT_BYTES = 256 << 20
MAX_ARRAY_BYTES = 2 << 30

Document = dict[str, Any]
Arrays = dict[str, NDArray[Any]]
ReadArray = Callable[[str], NDArray[Any]]
_Restored = TypeVar("_Restored")


class _Refusal(InputError):
    """The file is sound, but is not one that this version reads."""


@dataclass(frozen=True)
class Archive:
    """One kind of file.

    Attributes:
        kind: What it holds, such as "model". Its document is <kind>.json.
        version: The format that is written, and the newest that is read.
        writer: What writes such files, for messages.
        remake: How to make a damaged one again.
        shrink: How to make one that is too large smaller.
    """

    kind: str
    version: int
    writer: str
    remake: str
    shrink: str

    def pack(self, document: Document, arrays: Mapping[str, NDArray[Any]]) -> bytes:
        """Return a file that depends on nothing but its contents."""
        header = {"format": f"stablegd {self.kind}", "format_version": self.version}
        text = json.dumps(header | document, indent=1, default=self._plain)
        packed = io.BytesIO()
        with zipfile.ZipFile(packed, "w") as archive:
            self._add(archive, f"{self.kind}.json", text.encode())
            for name, array in arrays.items():
                np.save(buffer := io.BytesIO(), np.asarray(array, order="C"), allow_pickle=False)
                self._add(archive, f"{name}.npy", buffer.getvalue())
        return packed.getvalue()

    def read(
        self, path: str | os.PathLike[str], restore: Callable[[Document, ReadArray], _Restored]
    ) -> _Restored:
        """Return what `restore` makes of a file. Any usual error in it is reported as damage."""
        try:
            stream = Path(path).open("rb")  # noqa: SIM115
        except OSError as error:
            raise InputError(
                f"Cannot read {path}: {error.strerror}. Name a {self.kind} file."
            ) from None
        with stream:
            try:
                return self._parse(stream, path, restore)
            except (_Refusal, TooLargeError):
                raise
            # Damage surfaces as a dozen kinds of error, from zipfile, zlib, json, NumPy and pandas.
            except Exception as error:
                missing = isinstance(error, KeyError)
                cause = f"{error} is missing" if missing else str(error).rstrip(".")
                raise InputError(
                    f"{path} is damaged: {cause}. Restore it from a copy, or {self.remake}."
                ) from error

    def _parse(
        self, stream: BinaryIO, path: object, restore: Callable[[Document, ReadArray], _Restored]
    ) -> _Restored:
        foreign = _Refusal(
            f"{path} is not a stablegd {self.kind} file. Name one that {self.writer} wrote."
        )
        if not b"PK\x03\x04".startswith(stream.read(4)):
            raise foreign
        if not zipfile.is_zipfile(stream):
            raise ValueError("it is cut short")
        with zipfile.ZipFile(stream) as archive:
            name = f"{self.kind}.json"
            present = name in archive.namelist()
            document = json.loads(self._member(archive, name)) if present else None
            if not isinstance(document, dict) or document.get("format") != f"stablegd {self.kind}":
                raise foreign
            version = document["format_version"]
            if type(version) is not int or version < 1:
                raise ValueError(f"its format version is {version!r}")
            if version > self.version:
                raise _Refusal(
                    f"{path} was written by a newer stablegd: it has format version {version}, and "
                    f"this one reads up to {self.version}. Upgrade stablegd."
                )
            return restore(document, partial(self._array, archive))

    def _add(self, archive: zipfile.ZipFile, name: str, content: bytes) -> None:
        if len(content) > _limit(name):
            raise InputError(
                f"The {self.kind} is too large to save: {name} would take {len(content):,} bytes, "
                f"and the limit is {_limit(name):,}. {self.shrink}"
            )
        archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)

    def _array(self, archive: zipfile.ZipFile, name: str) -> NDArray[Any]:
        """Parse a .npy member, without trusting its header for how much to allocate."""
        buffer = io.BytesIO(content := self._member(archive, f"{name}.npy"))
        old = np.lib.format.read_magic(buffer) == (1, 0)
        header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        shape, _, dtype = header(buffer)
        if dtype.hasobject:
            raise ValueError(f"{name}.npy holds pickled objects")
        if math.prod(shape) * dtype.itemsize != len(content) - buffer.tell():
            raise ValueError(f"{name}.npy is not of the size that its header states")
        return np.asarray(np.load(io.BytesIO(content), allow_pickle=False))

    def _member(self, archive: zipfile.ZipFile, name: str) -> bytes:
        if name not in archive.namelist():
            raise ValueError(f"{name} is missing")
        member = archive.getinfo(name)
        if member.file_size > _limit(name):
            raise ValueError(f"{name} is larger than the limit of {_limit(name):,} bytes")
        # Only these two methods unpack no more than is asked for.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"{name} is compressed in an unknown way")
        require_memory(
            3 * member.file_size, f"Loading the {self.kind}", "Load it on a larger machine."
        )
        with archive.open(member) as stream:
            return stream.read(member.file_size + 1)

    def _plain(self, value: object) -> object:
        if isinstance(value, np.bool_ | np.integer | np.floating):
            return value.item()
        raise InputError(
            f"A {self.kind} file cannot hold {value!r}, which is a {type(value).__name__}. "
            "Use text, numbers or booleans for labels and settings."
        )


def write_file(path: str | os.PathLike[str], content: str | bytes, *, overwrite: bool) -> None:
    """Write one file whole or not at all, and say what to do if that cannot be done."""
    path = Path(path)
    try:
        if path.is_dir():
            raise InputError(f"{path} is a folder. Give the name of a file.")
        write_atomically({path: content}, overwrite=overwrite)
    except FileExistsError:
        raise InputError(
            f"{path} already exists. Choose another name, or pass overwrite=True."
        ) from None
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}. Choose a folder that exists and has room."
        ) from None


def require_fit(condition: object, part: str) -> None:
    """Report, from inside `Archive.read`, a part that contradicts the others."""
    if not condition:
        raise ValueError(f"{part} does not fit the rest")


def _limit(name: str) -> int:
    return MAX_DOCUMENT_BYTES if name.endswith(".json") else MAX_ARRAY_BYTES
