"""Take rows of whatever a user's own model learns from, and tell which of them are equal."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import joblib
import numpy as np
import pandas as pd
from scipy import sparse

from stablegd.base.arrays import Indices, without_tensor
from stablegd.base.errors import InputError
from stablegd.base.seeding import seeded


def as_indexable(X: Any, name: str) -> Any:
    """Return X in a form whose rows can be taken, which is the form given wherever that will do."""
    if sparse.issparse(X):
        return X.tocsr()
    if isinstance(X, Mapping):
        return {key: as_indexable(part, f"{name}'s {key}") for key, part in X.items()}
    if isinstance(X, str | bytes) or not (hasattr(X, "__len__") and hasattr(X, "__getitem__")):
        raise InputError(
            f"{name} is a {type(X).__name__}, whose rows cannot be taken by number. Pass an array, "
            "a DataFrame or a list."
        )
    return X


def count_rows(X: Any) -> int:
    if isinstance(X, Mapping):
        if len(counts := {count_rows(part) for part in X.values()}) != 1:
            raise InputError("The parts of X differ in length. Give each an entry for every row.")
        return counts.pop()
    return int(X.shape[0]) if sparse.issparse(X) else len(X)


def take_rows(X: Any, rows: Indices) -> Any:
    """Return some rows, in the type that X has."""
    if isinstance(X, list | tuple | range):
        return [X[row] for row in rows.tolist()]
    if hasattr(X, "iloc"):
        return X.iloc[rows]
    if isinstance(X, Mapping):
        return {key: take_rows(part, rows) for key, part in X.items()}
    if hasattr(X, "column_names"):  # Hugging Face's Dataset, or Arrow's Table
        return X.select(rows) if hasattr(X, "features") else X.take(rows)
    if not _is_dataset(X):
        return X[rows]
    torch = sys.modules.get("torch")
    return torch.utils.data.Subset(X, rows.tolist()) if torch else [X[row] for row in rows.tolist()]


def _is_dataset(X: Any) -> bool:
    array_like = isinstance(X, Sequence) or hasattr(X, "shape") or hasattr(X, "__array__")
    return not array_like


def digests(X: Any) -> list[str]:
    """Return a hash of each row, to compare with those of another X."""
    X = X.to_numpy() if hasattr(X, "iloc") else X
    if _is_dataset(X) and not isinstance(X, Mapping):
        return _item_digests(X)
    return [joblib.hash(_plain(take_rows(X, row))) for row in np.arange(count_rows(X))[:, None]]


def _item_digests(dataset: Any) -> list[str]:
    """Hash each item. A random one is refused: it would be scored so, and may mix in other rows."""

    def digest(row: int, seed: int) -> str:
        with seeded(seed):
            return str(joblib.hash(_plain(dataset[row])))

    n = len(dataset)
    if any(digest(row, 0) != digest(row, 1 + row) for row in range(0, n, -(-n // 32))):
        raise InputError(
            "The Dataset's items are random, so held-out rows would be scored augmented, and mixup "
            "could reach them. Pass the plain rows, and augment inside fit."
        )
    return [joblib.hash(_plain(dataset[row])) for row in range(n)]


def _plain(item: Any) -> Any:
    """Equal tensors do not pickle alike."""
    if isinstance(item, Mapping | tuple | list):
        return [*map(_plain, item.values() if isinstance(item, Mapping) else item)]
    return without_tensor(item)


def comparable(X: Any) -> Any:
    """Return numbers (n, ...) that are equal where the rows are. Numbers keep their order."""
    if sparse.issparse(X):
        X = [(row.indices, row.data) for row in X.sorted_indices()]
    if isinstance(X, Mapping):
        return np.column_stack([comparable(part) for part in X.values()])
    X = _item_digests(X) if _is_dataset(X) else X
    X = X.to_pandas() if hasattr(X, "to_pandas") else without_tensor(X)
    if isinstance(X, list | tuple) and not _is_numeric(X):
        return _sorted_codes(
            pd.Series([r if isinstance(r, str) else joblib.hash(_plain(r)) for r in X])
        )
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
    except (TypeError, ValueError, RuntimeError):  # ragged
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
