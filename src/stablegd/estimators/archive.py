"""A zip of one JSON document and plain .npy arrays. Reading it runs no code."""

import io
import json
import math
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stablegd.base.errors import InputError
from stablegd.base.memory import require_memory

DOCUMENT = "model.json"
MAX_DOCUMENT_BYTES = 256 << 20
MAX_ARRAY_BYTES = 2 << 30


def pack(document: Mapping[str, Any], arrays: Mapping[str, NDArray[Any]]) -> bytes:
    """Return the archive's bytes, which depend on nothing but the contents."""
    members = {DOCUMENT: json.dumps(document, indent=1, default=_plain).encode()}
    for name, array in arrays.items():
        buffer = io.BytesIO()
        np.lib.format.write_array(buffer, np.ascontiguousarray(array), (1, 0), allow_pickle=False)
        members[f"{name}.npy"] = buffer.getvalue()
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, content in members.items():
            if len(content) > _limit(name):
                raise InputError(
                    f"The model is too large to save: {name} would take {len(content):,} bytes, "
                    f"and the limit is {_limit(name):,}. Use fewer neighbours or a smaller width."
                )
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return packed.getvalue()


def read_document(archive: zipfile.ZipFile) -> Any:
    """Parse the JSON member."""
    return json.loads(_read(archive, DOCUMENT))


def read_array(archive: zipfile.ZipFile, name: str) -> NDArray[Any]:
    """Parse a .npy member, without trusting its header for how much to allocate."""
    buffer = io.BytesIO(content := _read(archive, f"{name}.npy"))
    np.lib.format.read_magic(buffer)
    shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(buffer)
    if dtype.hasobject:
        raise ValueError(f"{name}.npy holds pickled objects")
    if math.prod(shape) * dtype.itemsize != len(content) - buffer.tell():
        raise ValueError(f"{name}.npy is not of the size that its header states")
    flat = np.frombuffer(content, dtype, offset=buffer.tell())
    return flat.reshape(shape, order="F" if fortran_order else "C").copy()


def _read(archive: zipfile.ZipFile, name: str) -> bytes:
    if name not in archive.namelist():
        raise ValueError(f"{name} is missing")
    member = archive.getinfo(name)
    if member.file_size > _limit(name):
        raise ValueError(f"{name} is larger than the limit of {_limit(name):,} bytes")
    # Only these two methods unpack no more than is asked for.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"{name} is compressed in an unknown way")
    require_memory(3 * member.file_size, "Loading the model", "Load it on a larger machine.")
    with archive.open(member) as stream:
        return stream.read(member.file_size + 1)


def _limit(name: str) -> int:
    return MAX_DOCUMENT_BYTES if name == DOCUMENT else MAX_ARRAY_BYTES


def _plain(value: object) -> object:
    if isinstance(value, np.bool_ | np.integer | np.floating):
        return value.item()
    raise InputError(
        f"A model file cannot hold {value!r}, which is a {type(value).__name__}. "
        "Use text, numbers or booleans for labels and settings."
    )
