"""A map-style Dataset as rows that are read only when they are needed.

Each item is read under a seed of its own, so its augmentation depends on no other item.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, Dataset, IterableDataset

from stablegd.backends.pytorch.settings import seed_generators, seeded
from stablegd.base.arrays import without_tensor
from stablegd.base.errors import InputError
from stablegd.base.rows import LazyRow, Packed, as_rows, converted, digest_of, form_of

LABEL_KEYS = ("labels", "label")
_REREAD_ROWS = 8


@dataclass(frozen=True, slots=True)
class DatasetRow(LazyRow):
    """One item.

    Attributes:
        labelled: Whether it holds its target as well as its inputs.
        gives_target: Whether that target is the one to train on, as no y was given.
        reading: How its inputs are converted, as `converted` takes it.
    """

    dataset: Any
    index: int
    labelled: bool
    gives_target: bool
    reading: tuple[bool, bool] = False, False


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


def without_labels(X: Any) -> tuple[Any, Any]:
    """Take the targets out of a dict or its packed rows. They are None if it holds none."""
    keys = X.dtype.names or () if isinstance(X, np.ndarray) else X if isinstance(X, Mapping) else ()
    if not (found := [key for key in LABEL_KEYS if key in keys]):
        return X, None
    return {key: X[key] for key in keys if key not in found}, X[found[0]]


def first_inputs(dataset: Any, labelled: bool) -> Any:
    """Return the inputs of the first item, as the Dataset gives them."""
    if not len(dataset):
        raise InputError("The Dataset has no rows. Pass at least one.")
    with seeded(0):
        return _parts(dataset, 0, labelled)[0]


def read_dataset(
    dataset: Any, labelled: bool, gives_targets: bool = True
) -> tuple[Packed, Packed | None]:
    """Pass over a Dataset once, and return its lazy rows and any targets."""
    n, gives_targets = len(dataset), labelled and gives_targets
    rows, targets = np.empty(n, object), []
    with seeded(0):
        for index in range(n):
            seed_generators(index)
            inputs, target = _item(dataset, index, labelled, gives_targets)
            form = form_of(inputs) if not index else rows[0].form
            _require_form(inputs, form, index)
            place = dataset, index, labelled, gives_targets
            rows[index] = DatasetRow(digest_of(inputs), form, *place)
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
    return rows, _joined(targets) if gives_targets else None


def read_as(rows: Packed, as_floats: bool, as_column: bool) -> Packed:
    """Return the same lazy rows, to be converted in this way whenever they are loaded."""
    if rows[0].reading == (reading := (as_floats, as_column)):
        return rows
    return np.fromiter((replace(row, reading=reading) for row in rows), object, len(rows))


def load(rows: Any, seeds: Sequence[int] | None = None) -> tuple[Packed, Packed | None]:
    """Return the rows' inputs and any targets. By default each row has one fixed augmentation."""
    items = []
    with seeded(0):
        for row, seed in zip(rows, seeds or [row.index for row in rows], strict=True):
            seed_generators(seed)
            items.append(_item(row.dataset, row.index, row.labelled, row.gives_target))
            _require_form(items[-1][0], row.form, row.index)
    inputs, targets = zip(*items, strict=True)
    batch = converted(np.concatenate(inputs), *rows[0].reading)
    return batch, _joined(targets) if all(row.gives_target for row in rows) else None


def one_row(value: Any, name: str) -> Packed:
    """Pack one item's inputs. An image of bytes stays one, since a module may scale by the type."""
    return as_rows(_with_row_axis(value), name, keep_bytes=True)


def _item(dataset: Any, index: int, labelled: bool, gives_target: bool) -> tuple[Packed, Any]:
    inputs, target = _parts(dataset, index, labelled)
    name = f"Item {index} of the Dataset"
    return one_row(inputs, name), as_rows(_with_row_axis(target), name) if gives_target else None


def _parts(dataset: Any, index: int, labelled: bool) -> tuple[Any, Any]:
    item, target = without_labels(dataset[index])
    if isinstance(item, list) and (labelled or len({np.shape(part) for part in item}) > 1):
        item = tuple(item)
    if labelled and target is None:
        if not isinstance(item, tuple) or len(item) < 2:
            raise InputError(
                "y is missing, and the Dataset's items hold no target. Return (inputs, target) or "
                "a dict with 'labels', or pass y."
            )
        item, target = item[:-1], item[-1]
    if isinstance(item, tuple) and len(item) == 1:
        item = without_labels(item[0])[0]
    return item, target


def _with_row_axis(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _with_row_axis(part) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(map(_with_row_axis, value))
    try:
        return np.array(without_tensor(value))[None]  # a copy, as the Dataset may reuse its memory
    except (ValueError, TypeError, RuntimeError):
        return [value]  # as_rows says what is wrong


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
