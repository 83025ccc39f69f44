"""Turn what callers pass into checked values. Callers' arrays are never changed."""

import math
import numbers
import sys
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stablegd.base.errors import InputError

Floats = NDArray[np.floating[Any]]
Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]

_Choice = TypeVar("_Choice")
_Array = TypeVar("_Array", bound=NDArray[Any])

# Temporaries of 8 MB: small beside any memory limit, large enough for BLAS to run at full speed.
_CHUNK_ELEMENTS = 1 << 20


def require_torch() -> None:
    """Say how to install PyTorch if it is missing."""
    try:
        import torch  # noqa: F401
    except ImportError as error:
        raise ImportError(
            "This needs PyTorch. Install it with: pip install 'stablegd[torch]'"
        ) from error


def without_tensor(values: Any) -> Any:
    """Turn a PyTorch tensor on any device into an array. A masked array is refused."""
    if np.ma.is_masked(values):
        raise InputError("An array has masked entries. Fill them in, or drop their rows.")
    torch = sys.modules.get("torch")
    tensor: type[Any] | None = getattr(torch, "Tensor", None)
    if tensor is None or not isinstance(values, tensor):
        return values
    values = values.detach().cpu().to_dense()
    return (values.double() if values.is_floating_point() else values).numpy(force=True)


def as_floats(values: ArrayLike, name: str) -> Floats:
    """Return a C-ordered float64 array, or say which entry is not a finite number."""
    values = without_tensor(values)
    try:
        if np.iscomplexobj(values):
            raise TypeError("complex values")
        array = np.asarray(values, dtype=np.float64, order="C")
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(
            f"{name} must be a dense, rectangular array of real numbers ({error}). "
            "Encode text as numbers first."
        ) from None
    if not np.isfinite(array).all():
        position = np.argwhere(~np.isfinite(np.atleast_1d(array)))[0]
        value = np.atleast_1d(array)[tuple(position)]
        place = ", column ".join(str(index) for index in position[:2])
        raise InputError(
            f"{name} has {'NaN' if np.isnan(value) else 'an infinite value'} in row {place} "
            "(counting from 0). Fill in the value or drop the row."
        )
    return array


def as_inputs(X: ArrayLike, n_features: int, name: str = "X") -> Floats:
    """Return inputs shaped (n, n_features). A vector is read as one column if n_features is 1."""
    inputs = as_floats(X, name)
    if inputs.ndim == 1 and n_features == 1:
        inputs = inputs[:, None]
    if inputs.ndim != 2 or inputs.shape[1] != n_features:
        raise InputError(
            f"{name} has shape {inputs.shape}, but the model takes (rows, {n_features}). "
            "Pass one row per example and one column per input, or build the model to match."
        )
    if len(inputs) == 0:
        raise InputError(f"{name} has no rows. Pass at least one.")
    return inputs


def as_columns(y: ArrayLike, n_rows: int, n_outputs: int, name: str = "y") -> Floats:
    """Return values shaped (n_rows, n_outputs), so that (n,) never broadcasts against (n, 1)."""
    given = as_floats(y, name)
    columns = given[:, None] if given.ndim == 1 else given
    if columns.shape != (n_rows, n_outputs):
        expected = (n_rows,) if n_outputs == 1 else (n_rows, n_outputs)
        raise InputError(
            f"{name} has shape {given.shape}, but {n_rows} rows of inputs and {n_outputs} "
            f"output(s) need {expected}. Pass one value per row and output."
        )
    return columns


def as_vector(values: ArrayLike, size: int, name: str) -> Floats:
    """Return a vector of exactly `size` finite numbers."""
    vector = as_floats(values, name)
    if vector.shape != (size,):
        raise InputError(f"{name} has shape {vector.shape}. Pass a vector of shape ({size},).")
    return vector


def as_weights(values: ArrayLike, n_rows: int) -> Floats:
    """Return one weight of 0 or more for each row, not all of them 0."""
    weights = as_vector(values, n_rows, "sample_weight")
    if (weights < 0).any():
        raise InputError(
            f"sample_weight is negative in row {np.argmax(weights < 0)}. Use weights of 0 or more."
        )
    if not weights.any():
        raise InputError("Every sample weight is zero. Give at least one row a weight above zero.")
    return weights


def as_count(value: object, name: str, minimum: int = 1) -> int:
    """Return a whole number that is at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise InputError(f"{name} is {value!r}. Use a whole number of at least {minimum}.")
    return int(value)


def as_positive(value: object, name: str) -> float:
    """Return a finite number above zero."""
    if not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise InputError(f"{name} is {value!r}. Use a finite number above 0.")
    return float(value)


def as_nonnegative(value: object, name: str) -> float:
    """Return a finite number of zero or more."""
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        raise InputError(f"{name} is {value!r}. Use a finite number of 0 or more.")
    return float(value)


def choose(key: object, options: Mapping[str, _Choice], name: str) -> _Choice:
    """Look an option up by name, whatever its letter case, hyphens and underscores."""

    def plain(text: str) -> str:
        return text.lower().replace("-", "").replace("_", "")

    for option, value in options.items():
        if isinstance(key, str) and plain(key) == plain(option):
            return value
    raise InputError(f"Unknown {name} {key!r}. Choose one of: {', '.join(options)}.")


def frozen(array: _Array) -> _Array:
    """Return a read-only copy, which later changes to the original cannot reach."""
    copy = array.copy()
    copy.flags.writeable = False
    return copy


def chunks(count: int, elements_each: int, at_most: int | None = None) -> Iterator[slice]:
    """Split `count` items into slices whose temporaries stay small, or under `at_most` elements."""
    size = max(1, min(_CHUNK_ELEMENTS, at_most or _CHUNK_ELEMENTS) // max(1, elements_each))
    return slices(count, size)


def slices(count: int, size: int) -> Iterator[slice]:
    """Split `count` items into slices of `size`. The last may be shorter."""
    return (slice(start, min(start + size, count)) for start in range(0, count, size))
