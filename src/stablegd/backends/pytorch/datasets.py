"""A map-style Dataset as rows that are read only when they are needed.

Each item is read under a seed of its own, so its augmentation depends on no other item.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, Dataset, IterableDataset

from stablegd.backends.pytorch.settings import seed_generators, seeded
from stablegd.base.arrays import without_tensor
from stablegd.base.errors import OWN_LOOP, InputError
from stablegd.base.rows import LazyRow, Packed, as_rows, converted, digest_of, form_of, is_lazy

LABEL_KEYS = ("labels", "label")
_REREAD_ROWS = 32


@dataclass(frozen=True, slots=True)
class DatasetRow(LazyRow):
    """One item.

    Attributes:
        labelled: Whether it holds its target as well as its inputs.
        target: A hash of that target, if it is the one to train on, as no y was given.
        random: Whether the Dataset's items change from one read to the next.
        reading: How its inputs are converted, as `converted` takes it.
        augmented: The Dataset whose item is trained on in this one's place.
    """

    dataset: Any
    index: int
    labelled: bool
    target: str | None
    random: bool = False
    reading: tuple[bool, bool] = False, False
    augmented: Any = None

    def hashes_in(self, dataset: Any) -> tuple[str, str | None]:
        """Read this item of a Dataset under its own seed. Call it inside `seeded`."""
        return _hashed(dataset, self.index, self.labelled, self.target is not None, self.index)[:2]


def is_dataset(X: object) -> bool:
    """Say whether X gives one example for each index, as opposed to being an array of rows."""
    if isinstance(X, DataLoader | IterableDataset):
        raise InputError(
            f"X is a {type(X).__name__}, whose rows cannot be left out singly. Pass a map-style "
            "Dataset, such as loader.dataset, and give the batch size to Algorithm. " + OWN_LOOP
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
    rows, targets, some = np.empty(n, object), [], range(0, n, -(-n // _REREAD_ROWS))

    def hashes(index: int, seed: int) -> tuple[str, str | None]:
        return _hashed(dataset, index, labelled, gives_targets, seed)[:2]

    with seeded(0):
        random = any(hashes(index, index) != hashes(index, n + index) for index in some)
        for index in range(n):
            digest, label, inputs, target = _hashed(dataset, index, labelled, gives_targets, index)
            _require_form(inputs, form := rows[0].form if index else form_of(inputs), index)
            rows[index] = DatasetRow(digest, form, dataset, index, labelled, label, random)
            targets.append(target)
    if random:
        require_unchanged(rows[some])
    if gives_targets and len({target.shape for target in targets}) > 1:
        raise InputError("The Dataset's targets differ in shape. Give every item the same shape.")
    return rows, np.concatenate(targets) if gives_targets else None


def require_unchanged(rows: Any) -> None:
    """Read the items again, under the same seeds."""
    with seeded(0):
        for row in rows:
            if row.hashes_in(row.dataset) != (row.digest, row.target):
                raise InputError(
                    f"Item {row.index} of the Dataset differs between two reads with one seed. If "
                    "you have edited it, call train again. Draw any noise from the global "
                    "generators of torch, NumPy or random, and not from one of the Dataset's own."
                )


def augmented_by(rows: Any, dataset: Any) -> Packed:
    """Return plain rows that are trained on as a Dataset's random items. Targets must not vary."""
    if not is_dataset(dataset) or len(dataset) != len(rows):
        raise InputError("X and evaluate_on must be Datasets of the same rows, in the same order.")
    with seeded(0):
        for row in rows[:: -(-len(rows) // _REREAD_ROWS)]:
            found = row.hashes_in(dataset)
            if found != row.hashes_in(dataset) or found[1] != row.target:
                raise InputError(
                    f"Item {row.index} of X has another target than that of evaluate_on, as with "
                    "mixup, or has noise from a generator of its own. Let X vary only each row's "
                    f"own inputs, by the global generators. {OWN_LOOP}"
                )
    return np.fromiter((replace(row, augmented=dataset) for row in rows), object, len(rows))


def read_as(rows: Packed, as_floats: bool, as_column: bool) -> Packed:
    """Convert rows in this way: an array at once, and lazy rows whenever they are loaded."""
    if not is_lazy(rows):
        return converted(rows, as_floats, as_column)
    if rows[0].reading == (reading := (as_floats, as_column)):
        return rows
    return np.fromiter((replace(row, reading=reading) for row in rows), object, len(rows))


def load(rows: Any, seeds: Sequence[int] | None = None) -> Packed:
    """Return the rows' inputs: to train on if there are seeds, and otherwise to evaluate."""
    items: list[Packed] = []
    with seeded(0):
        for row, seed in zip(rows, seeds or [row.index for row in rows], strict=True):
            seed_generators(seed)
            source = row.augmented if seeds and row.augmented is not None else row.dataset
            items.append(one_row(_parts(source, row.index, row.labelled)[0], f"Item {row.index}"))
            _require_form(items[-1], form_of(items[0]), row.index)
    return converted(np.concatenate(items), *rows[0].reading)


def one_row(value: Any, name: str) -> Packed:
    """Pack one item's inputs. An image of bytes stays one, since a module may scale by the type."""
    return as_rows(map_inputs(_with_row_axis, value), name, keep_bytes=True)


def _hashed(
    dataset: Any, index: int, labelled: bool, gives_target: bool, seed: int
) -> tuple[str, str | None, Packed, Any]:
    """Return the hashes of an item's inputs and target, and then those. Call it inside `seeded`."""
    seed_generators(seed)
    (inputs, target), name = _parts(dataset, index, labelled), f"Item {index} of the Dataset"
    inputs = one_row(inputs, name)
    target = as_rows(map_inputs(_with_row_axis, target), name) if gives_target else None
    return digest_of(inputs), None if target is None else digest_of(target), inputs, target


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


def map_inputs(change: Callable[[Any], Any], inputs: Any, sequences: Any = tuple) -> Any:
    """Change each tensor of nested dicts and `sequences`, which come back as tuples."""
    if isinstance(inputs, Mapping):
        return {key: map_inputs(change, part, sequences) for key, part in inputs.items()}
    if isinstance(inputs, sequences):
        return tuple(map_inputs(change, part, sequences) for part in inputs)
    return change(inputs)


def _with_row_axis(value: Any) -> Any:
    try:
        return np.array(without_tensor(value))[None]  # a copy, as the Dataset may reuse its memory
    except (ValueError, TypeError, RuntimeError):
        return [value]  # as_rows says what is wrong


def _require_form(inputs: Packed, form: object, index: int) -> None:
    if form_of(inputs) != form:
        raise InputError(
            f"Item {index} of the Dataset is {inputs.dtype} shaped {inputs.shape[1:]}, unlike the "
            "first. Pad or crop every item to one shape. " + OWN_LOOP
        )
