"""A map-style Dataset as rows that are read only when they are needed.

Each item is read under a seed of its own, so its augmentation depends on no other item.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, Dataset, IterableDataset

from stablegd.backends.pytorch.settings import seed_generators, seeded
from stablegd.base.arrays import without_tensor
from stablegd.base.errors import InputError
from stablegd.base.rows import LazyRow, Packed, as_rows, digest_of, form_of

LABEL_KEYS = ("labels", "label")
_REREAD_ROWS = 8


@dataclass(frozen=True, slots=True)
class DatasetRow(LazyRow):
    """One item. `labelled` says whether it holds its target as well as its inputs."""

    dataset: Any
    index: int
    labelled: bool


def is_dataset(X: object) -> bool:
    """Say whether X gives one example for each index, as opposed to being an array of rows."""
    if isinstance(X, DataLoader | IterableDataset):
        raise InputError(
            f"X is a {type(X).__name__}, whose rows cannot be left out singly. Pass a map-style "
            "Dataset, such as loader.dataset, and give the batch size to Algorithm."
        )
    indexed = hasattr(X, "__getitem__") and hasattr(X, "__len__")
    array_like = isinstance(X, Mapping | Sequence) or hasattr(X, "__array__") or hasattr(X, "nnz")
    return indexed and (isinstance(X, Dataset) or not array_like)


def read_dataset(dataset: Any, labelled: bool) -> tuple[Packed, Packed | None]:
    """Pass over a Dataset once, and return its lazy rows and any targets."""
    if not (n := len(dataset)):
        raise InputError("The Dataset has no rows. Pass at least one.")
    rows, targets = np.empty(n, object), []
    for index in range(n):
        with seeded(index):
            inputs, target = _item(dataset, index, labelled)
        form = form_of(inputs) if not index else rows[0].form
        _require_form(inputs, form, index)
        rows[index] = DatasetRow(digest_of(inputs), form, dataset, index, labelled)
        targets.append(target)
    for row in rows[:: -(-n // _REREAD_ROWS)]:
        inputs, target = load([row])
        same_target = target is None or np.array_equal(target, targets[row.index])
        if digest_of(inputs) != row.digest or not same_target:
            raise InputError(
                f"Item {row.index} of the Dataset differs between two reads with one seed, so runs "
                "could not share their noise. Draw from the global generators of torch, NumPy or "
                "random, and not from a generator of the Dataset's own."
            )
    return rows, _joined(targets) if labelled else None


def load(rows: Any, seeds: Sequence[int] | None = None) -> tuple[Packed, Packed | None]:
    """Return the rows' inputs and any targets. By default each row has one fixed augmentation."""
    items = []
    with seeded(0):
        for row, seed in zip(rows, seeds or [row.index for row in rows], strict=True):
            seed_generators(seed)
            items.append(_item(row.dataset, row.index, row.labelled))
            _require_form(items[-1][0], row.form, row.index)
    inputs, targets = zip(*items, strict=True)
    return np.concatenate(inputs), _joined(targets) if rows[0].labelled else None


def _item(dataset: Any, index: int, labelled: bool) -> tuple[Packed, Any]:
    item, target = dataset[index], None
    if labelled and isinstance(item, Mapping) and (keys := [k for k in LABEL_KEYS if k in item]):
        item, target = {key: item[key] for key in item if key != keys[0]}, item[keys[0]]
    elif labelled and isinstance(item, tuple | list) and len(item) > 1:
        item, target = item[0] if len(item) == 2 else tuple(item[:-1]), item[-1]
    elif labelled:
        raise InputError(
            "y is missing, and the Dataset's items hold no target. Return (inputs, target) or a "
            "dict with 'labels', or pass y."
        )
    name = f"Item {index} of the Dataset"
    return as_rows(_one_row(item), name), as_rows(_one_row(target), name) if labelled else None


def _one_row(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _one_row(part) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(map(_one_row, value))
    return np.asarray(without_tensor(value))[None]


def _require_form(inputs: Packed, form: object, index: int) -> None:
    if form_of(inputs) != form:
        raise InputError(
            f"Item {index} of the Dataset is {inputs.dtype} shaped {inputs.shape[1:]}, unlike the "
            "first. Pad or crop every item to one shape."
        )


def _joined(targets: Sequence[Packed]) -> Packed:
    if len({target.shape for target in targets}) > 1:
        raise InputError("The Dataset's targets differ in shape. Give every item the same shape.")
    return np.concatenate(targets)
