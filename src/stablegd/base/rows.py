"""Rows of any shape and kind, held as one NumPy array whose first axis is the rows.

Several inputs for each row become the fields of a structured array, which slices, concatenates and
pickles like any other. Whole numbers and booleans keep their kind, since they may be ids or masks.
Rows that are too large to hold are an array of `LazyRow` objects.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stablegd.base.arrays import as_floats, without_tensor
from stablegd.base.errors import InputError

Packed = NDArray[Any]


@dataclass(frozen=True, slots=True)
class LazyRow:
    """A row that is read when it is needed. Equal rows have an equal `digest`."""

    digest: str
    form: object


@dataclass(frozen=True)
class Items:
    """Packed rows as a map-style Dataset, so that they can stand among a Dataset's lazy rows."""

    inputs: Packed
    targets: Packed | None = None

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, index: int) -> Any:
        def unpacked(rows: Packed) -> Any:
            names = rows.dtype.names
            return {name: unpacked(rows[name]) for name in names} if names else rows[index]

        inputs = unpacked(self.inputs)
        return inputs if self.targets is None else (inputs, self.targets[index])


def is_lazy(rows: object) -> bool:
    """Say whether this is an array of `LazyRow` objects."""
    objects = isinstance(rows, np.ndarray) and rows.dtype == object and rows.ndim == 1
    return objects and all(isinstance(row, LazyRow) for row in np.asarray(rows)[:1])


def as_rows(values: object, name: str, *, keep_bytes: bool = False) -> Packed:
    """Pack an array or a tensor, or dicts and tuples of them to any depth, and check every number.

    Whole numbers become int64, except that uint8 stays as it is with `keep_bytes`.
    """
    if isinstance(values, np.ndarray) and values.size and is_lazy(values):
        return values
    if isinstance(values, np.ndarray) and values.dtype.names:
        values = {key: values[key] for key in values.dtype.names}
    elif isinstance(values, tuple) and _holds_rows(values):
        values = {position_name(index): value for index, value in enumerate(values)}
    if not isinstance(values, Mapping):
        return _as_array(values, name, keep_bytes)
    if not values or not all(isinstance(key, str) and key for key in values):
        raise InputError(f"{name} has the keys {list(values)}. Name each input with a string.")
    fields = {
        key: as_rows(values[key], f"{name}'s {key}", keep_bytes=keep_bytes)
        for key in sorted(values)
    }
    lengths = {key: len(field) for key, field in fields.items()}
    if len(set(lengths.values())) > 1:
        raise InputError(
            f"The parts of {name} differ in length: {lengths}. Give each one entry for every row, "
            "along its first axis."
        )
    layout = [(key, field.dtype, field.shape[1:]) for key, field in fields.items()]
    packed = np.empty(max(lengths.values()), layout)
    for key, field in fields.items():
        packed[key] = field
    return packed


def converted(rows: Packed, as_floats: bool, as_column: bool) -> Packed:
    """Read whole numbers as floats, or a vector as one column, or both."""
    rows = rows.astype(np.float64) if as_floats else rows
    return rows[:, None] if as_column and rows.ndim == 1 else rows


def position_name(index: int) -> str:
    """Name the field that holds one entry of a tuple."""
    return f"[{index}]"


def columns_of(rows: Packed) -> list[Packed]:
    """Return each input of the rows as a matrix (n, entries). Digests stand in for lazy rows."""
    if is_lazy(rows):
        return [np.array([[int(row.digest[:15], 16)] for row in rows], np.int64)]
    if rows.dtype.names:
        return [part for key in rows.dtype.names for part in columns_of(rows[key])]
    return [rows.reshape(len(rows), -1)]


def form_of(rows: Packed) -> tuple[np.dtype[Any], object]:
    """Return what rows must share if they are to be concatenated without a conversion."""
    return rows.dtype, rows[0].form if is_lazy(rows) else rows.shape[1:]


def digest_of(*arrays: Packed) -> str:
    """Return a hash of the arrays' types, shapes and values, which is the same on every machine."""
    digest = hashlib.sha256()
    for array in arrays:
        if is_lazy(array):
            digest.update("".join(row.digest for row in array).encode())
        elif array.dtype.names:
            # Field by field, since the padding between fields holds anything.
            digest.update(repr([(n, digest_of(array[n])) for n in array.dtype.names]).encode())
        else:
            plain = np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
            digest.update(f"{plain.dtype.str}{plain.shape}".encode())
            digest.update(plain.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def in_precision(rows: Packed, dtype: np.dtype[Any]) -> Packed:
    """Cast an array of floats, and leave ids and packed inputs as they are."""
    return rows.astype(dtype, copy=False) if rows.dtype.kind == "f" else rows


def _holds_rows(value: object) -> bool:
    """Tell a tuple of inputs from a tuple of numbers."""
    if isinstance(value, tuple):
        return bool(value) and all(map(_holds_rows, value))
    return isinstance(value, Mapping) or bool(getattr(value, "ndim", 0))


def _as_array(values: Any, name: str, keep_bytes: bool) -> Packed:
    values = without_tensor(values)
    try:
        kind = np.asarray(values).dtype.kind
    except (TypeError, ValueError, RuntimeError):
        kind = "f"  # as_floats says what is wrong
    if keep_bytes and kind == "u" and np.asarray(values).itemsize == 1:
        array = np.asarray(values, order="C")
    elif kind in "iub":
        array = np.asarray(values, bool if kind == "b" else np.int64, order="C")
    else:
        array = as_floats(values, name)
    if array.size == 0:
        raise InputError(f"{name} has no rows, or its rows are empty. Pass at least one.")
    return np.atleast_1d(array)
