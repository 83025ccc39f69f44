"""Take rows of whatever a user's own model learns from, and tell which of them are equal."""

from typing import Any

import joblib
import numpy as np
import pandas as pd
from scipy import sparse

from stablegd.base.arrays import Indices, without_tensor
from stablegd.base.errors import InputError


def as_indexable(X: Any, name: str) -> Any:
    """Return X in a form whose rows can be taken, which is the form given wherever that will do."""
    if sparse.issparse(X):
        return X.tocsr()
    if isinstance(X, str | bytes) or not (hasattr(X, "__len__") and hasattr(X, "__getitem__")):
        raise InputError(
            f"{name} is a {type(X).__name__}, whose rows cannot be taken by number. Pass an array, "
            "a DataFrame or a list."
        )
    return X


def count_rows(X: Any) -> int:
    return int(X.shape[0]) if sparse.issparse(X) else len(X)


def take_rows(X: Any, rows: Indices) -> Any:
    """Return some rows, in the type that X has."""
    if isinstance(X, list | tuple | range):
        return [X[row] for row in rows.tolist()]
    if hasattr(X, "iloc"):
        return X.iloc[rows]
    return X.take(rows) if hasattr(X, "column_names") else X[rows]


def comparable(X: Any) -> Any:
    """Return numbers (n, ...) that are equal where the rows are. Numbers keep their order."""
    if sparse.issparse(X):
        X = [(row.indices, row.data) for row in X.sorted_indices()]
    X = X.to_pandas() if hasattr(X, "to_pandas") else without_tensor(X)
    if isinstance(X, list | tuple) and not _is_numeric(X):
        return _sorted_codes(pd.Series([r if isinstance(r, str) else joblib.hash(r) for r in X]))
    if not isinstance(X, pd.DataFrame):
        X = np.asarray(X).reshape(len(X), -1)
        if X.dtype.kind in "iub" or (X.dtype.kind == "f" and not np.isnan(X).any()):
            return (
                X.astype(np.float64) if X.dtype.kind == "f" or np.abs(1.0 * X).max() < 2**53 else X
            )
    return np.column_stack([_sorted_codes(cells) for _, cells in pd.DataFrame(X).items()])


def _is_numeric(rows: Any) -> bool:
    try:
        return not isinstance(rows[0], str) and np.asarray(rows).dtype.kind in "fiub"
    except (TypeError, ValueError):  # ragged
        return False


def _sorted_codes(cells: pd.Series) -> Any:
    return 1.0 * pd.factorize(cells.map(str) if cells.dtype == object else cells, sort=True)[0]


def require_aligned(X: Any, **others: Any) -> None:
    """Refuse a Series whose index is X's in another order. Either pairing might be meant."""
    for name, other in others.items():
        if isinstance(X, pd.DataFrame | pd.Series) and isinstance(other, pd.DataFrame | pd.Series):
            ours, theirs = X.index, other.index
            same = len(ours) == len(theirs) and ours.isin(theirs).all() and theirs.isin(ours).all()
            if same and not ours.equals(theirs):
                raise InputError(
                    f"X and {name} have the same index in different orders. To pair the rows by "
                    f"it, pass {name}.loc[X.index], or by position, {name}.to_numpy()."
                )
