"""Check what scikit-learn's callers pass as X, y and sample_weight."""

import warnings
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.exceptions import DataConversionWarning
from sklearn.utils.validation import check_array, validate_data

from stablegd.base.arrays import Floats, as_weights
from stablegd.base.errors import InputError

# Sums of weights must not overflow.
_HEAVIEST = 1e100


def as_frame(estimator: object, X: Any, *, reset: bool) -> pd.DataFrame:
    """Return X with strings for column names, after recording or checking its columns."""
    if hasattr(X, "to_pandas"):
        X = X.to_pandas()
    try:
        if not isinstance(X, pd.DataFrame):
            X = _as_matrix(X)
        elif 0 in X.shape:
            raise ValueError(f"X has shape {X.shape}. Pass at least one row and one column.")
        validate_data(estimator, X, reset=reset, skip_check_array=True)
    except (TypeError, ValueError) as error:
        raise InputError(str(error)) from None
    if isinstance(X, pd.DataFrame):
        return X.set_axis([str(name) for name in X.columns], axis=1)
    frame = pd.DataFrame(X, columns=[f"x{number}" for number in range(X.shape[1])])
    if reset and X.dtype.kind in "US":
        # An array of strings has turned its numeric columns into text too.
        for name, cells in zip(frame.columns, X.T, strict=True):
            with suppress(ValueError):
                frame[name] = cells.astype(np.float64)
    return frame


def as_target(y: Any, n_rows: int) -> NDArray[Any]:
    """Return one value for each row, of the type that it was given in."""
    if y is None:
        raise InputError("fit requires y to be passed, but the target y is None.")
    try:
        values = _as_array(y)
    except ValueError:
        raise InputError("y is ragged. Pass one value for each row.") from None
    if values.shape == (n_rows, 1):
        warnings.warn(
            "A column-vector y was passed when a 1d array was expected. Pass y.ravel().",
            DataConversionWarning,
            stacklevel=4,
        )
        values = values[:, 0]
    if values.shape != (n_rows,):
        raise InputError(
            f"y has shape {values.shape}, but X has {n_rows} rows. Pass one value for each row."
        )
    if (missing := pd.isna(values)).any():
        raise InputError(
            f"y is missing (NaN or None) in row {np.argmax(missing)} (counting from 0). "
            "Fill in the value or drop the row."
        )
    return values


def as_row_weights(sample_weight: Any, n_rows: int) -> Floats:
    """Return one weight for each row, which is 1 by default."""
    if sample_weight is None:
        return np.ones(n_rows)
    if hasattr(sample_weight, "__array__"):
        sample_weight = np.asarray(sample_weight)
    weights = as_weights(sample_weight, n_rows)
    if weights.max() > _HEAVIEST:
        raise InputError(f"sample_weight reaches {weights.max():.3g}. Scale the weights down.")
    return weights


def _as_matrix(X: Any) -> Any:
    if isinstance(X, list | tuple | np.ndarray):
        X = _as_array(X)
    return check_array(X, dtype=None, ensure_all_finite=False, input_name="X")


def _as_array(values: Any) -> NDArray[Any]:
    if isinstance(values, np.ma.MaskedArray) and values.mask.any():
        return np.where(values.mask, np.array(None), values.data)
    array = np.asarray(values)
    if isinstance(values, list | tuple) and array.dtype.kind == "U":
        # NumPy turns the numbers and NaNs of a mixed list into text.
        objects = np.asarray(values, dtype=object)
        if not all(isinstance(cell, str) for cell in objects.flat):
            return objects
    return array
