"""Check the X, y and weights that an estimator is given, and put each in one form."""

import math
import warnings
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.sparse import issparse
from sklearn.exceptions import DataConversionWarning
from sklearn.utils.validation import check_array, validate_data

from stablegd.base.arrays import Floats, as_weights
from stablegd.base.errors import DataWarning, InputError, Notice
from stablegd.base.memory import require_memory
from stablegd.report.words import listed

# Sums of weights must not overflow.
_HEAVIEST = 1e100
# An effective number of rows below this share of the rows earns a warning.
_FEW_EFFECTIVE = 0.1
# The array, the frame made of it, and the encoded inputs.
_DENSE_COPIES = 3


def as_frame(estimator: object, X: Any, *, reset: bool) -> pd.DataFrame:
    """Return X with strings for column names, after recording or checking its columns.

    Without `reset` the estimator must be fitted, and the columns return in the order of training.
    """
    if hasattr(X, "to_pandas"):
        X = X.to_pandas()
    elif issparse(X):
        X = _as_dense(X)
    try:
        if not isinstance(X, pd.DataFrame):
            X = _as_array(X) if isinstance(X, list | tuple | np.ndarray) else X
            X = check_array(X, dtype=None, ensure_all_finite=False, input_name="X")
        elif 0 in X.shape:
            raise ValueError(f"X has shape {X.shape}. Pass at least one row and one column.")
    except (TypeError, ValueError) as error:
        raise InputError(str(error)) from None
    try:
        if isinstance(X, pd.DataFrame) and not reset:
            X = _in_training_order(estimator, X)
        validate_data(estimator, X, reset=reset, skip_check_array=True)
    except (TypeError, ValueError) as error:
        remedy = "" if reset else f"\n{_column_remedy(_trained_names(estimator), X)}"
        raise InputError(str(error).rstrip() + remedy) from None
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


def weight_warnings(weights: Floats) -> list[Notice]:
    """Warn if the effective number of rows, (Σw)²/Σw², is a small share of those with weight."""
    shares = weights[weights > 0] / weights.sum()
    effective = 1 / float(shares @ shares)
    if effective >= _FEW_EFFECTIVE * len(shares):
        return []
    text = (
        f"The weights are so uneven that the effective number of rows is {effective:,.1f}, out of "
        f"{len(shares):,}: the heaviest row, with its copies, has {shares.max():.1%} of the "
        "weight. The model and its held-out error rest on those few rows. Check sample_weight, "
        "or cap the largest weights."
    )
    return [DataWarning(text)]


def _in_training_order(estimator: Any, X: pd.DataFrame) -> pd.DataFrame:
    """Match columns by name where scikit-learn would not, as it knows only names that are text."""
    named = hasattr(estimator, "feature_names_in_")
    if named and all(isinstance(name, str) for name in X.columns):
        return X
    trained, given = _trained_names(estimator), [str(name) for name in X.columns]
    if sorted(given) == sorted(trained):
        ordered = X.set_axis(given, axis=1)[trained]
        return ordered if named else ordered.set_axis(range(len(trained)), axis=1)
    # Without names on both sides there is only position. scikit-learn warns if one side has text.
    unrelated = set(given).isdisjoint(trained) and (named or _are_positions(trained))
    if unrelated or _are_positions(given):
        return X
    raise ValueError("The columns of X are not those that were given to fit.")


def _trained_names(estimator: Any) -> list[str]:
    return list(estimator._model.encoder.descriptions)


def _are_positions(names: list[str]) -> bool:
    """Say whether these are the labels that pandas or `as_frame` gives an array's columns."""
    return [name.removeprefix("x") for name in names] == [*map(str, range(len(names)))]


def _column_remedy(trained: list[str], X: Any) -> str:
    """Say how to make X's columns those of training."""
    given = [str(name) for name in X.columns] if isinstance(X, pd.DataFrame) else []
    known, present = set(trained), set(given)
    if known.isdisjoint(given):
        return f"Pass the {len(trained):,} column(s) given to fit, in order, without the target."
    remedies = []
    if extra := [name for name in given if name not in known]:
        remedies.append(f"Drop {listed(extra)} from X: pass only the inputs, without the target.")
    if absent := [name for name in trained if name not in present]:
        remedies.append(f"Add {listed(absent)} to X.")
    return " ".join(remedies) or f"Pass each column once, in the order {listed(trained)}."


def _as_dense(X: Any) -> NDArray[Any]:
    require_memory(
        _DENSE_COPIES * 8 * math.prod(X.shape),
        f"Making a sparse X of shape {X.shape} dense",
        "Pass categories as text columns, not one-hot encoded, or use fewer columns or rows.",
    )
    return np.asarray(X.toarray())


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
