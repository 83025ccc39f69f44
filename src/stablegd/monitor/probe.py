"""Draw a few of a loader's batches, and leave the loader and the random generators as they were.

Iterating a DataLoader would move its generator and its sampler's, and would start or reset its
persistent workers. So a copy of the sampler picks the rows, and they are fetched in this process.
"""

import copy
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset

from stablegd.backends.pytorch.datasets import without_labels
from stablegd.base.errors import InputError
from stablegd.base.rows import Packed, as_rows
from stablegd.monitor.generators import forked_generators

# A sampler may have no end, so rows are chosen among its first million.
_MOST_INDICES = 1_000_000
_REMEDY = "Pass a list of (inputs, targets) batches in place of the loader."

Loader = DataLoader[Any] | Sequence[Any]


class Batch(NamedTuple):
    """`keys` is the inputs without their tensors, since packing loses a dict's order."""

    inputs: Packed
    targets: torch.Tensor
    keys: object


@dataclass(frozen=True)
class StepLoss:
    """A framework's own loss, which takes the batch in whatever form the loader gives it.

    Attributes:
        compute: Takes (module, batch) and returns the batch's mean loss.
        prepare: Makes a loader's batch ready for `compute`, as by moving it to the device.
    """

    compute: Callable[[Any, Any], torch.Tensor]
    prepare: Callable[[Any], Any]


def draw_probe(loader: Loader, rows: int, seed: int, whole: bool = False) -> list[Batch]:
    """Return private copies of batches that hold at most `rows` rows between them.

    `whole` keeps to the loader's own batches, whose statistics BatchNorm uses. Then only a first
    batch that is too large is cut.
    """
    generator = np.random.default_rng(seed)
    probe: list[Batch] = []
    with _reading(loader, seed):
        for batch in _batches(loader, rows, generator, whole):
            inputs, targets, keys = _checked(batch)
            if whole and probe and len(inputs) > rows:
                break
            kept = np.sort(generator.permutation(len(inputs))[:rows])
            probe.append(Batch(inputs[kept], targets.detach()[kept.tolist()], keys))
            if not (rows := rows - len(kept)):
                break
    if not probe:
        raise InputError("The loader gives no rows. Pass one with at least one batch.")
    return probe


def draw_batches(loader: Loader, rows: int, seed: int, loss: StepLoss) -> list[tuple[Any, int]]:
    """Return whole batches of any form with their lengths: one, or as many as fit in `rows`."""
    probe: list[tuple[Any, int]] = []
    with _reading(loader, seed, loss.prepare):
        for batch in _batches(loader, rows, np.random.default_rng(seed), whole=True):
            if not (length := _length(batch)):
                raise InputError(
                    f"A batch is a {type(batch).__name__} with no tensor of rows. Pass loader, as "
                    "one DataLoader or a list of its batches."
                )
            if (rows := rows - length) < 0 and probe:
                break
            probe.append((loss.prepare(copy.deepcopy(batch)), length))
    if not probe:
        raise InputError("The loader gives no rows. Pass one with at least one batch.")
    return probe


def _length(batch: Any) -> int:
    """Return the length of the first tensor in a batch, or 0."""
    if isinstance(batch, torch.Tensor):
        return len(batch) if batch.ndim else 0
    if isinstance(batch, DataLoader):
        return 0
    fields = batch if isinstance(batch, Mapping) else getattr(batch, "__dict__", {})
    parts = batch if isinstance(batch, list | tuple) else fields.values()
    return next(filter(None, map(_length, parts)), 0)


@contextmanager
def _reading(loader: Loader, seed: int, *others: object) -> Iterator[None]:
    if isinstance(loader, DataLoader):
        others += (loader.dataset, loader.collate_fn, loader.sampler, loader.batch_sampler)
    with forked_generators(*others):
        random.seed(seed)
        np.random.seed(seed)  # noqa: NPY002
        torch.default_generator.manual_seed(seed)
        yield


def _batches(
    loader: Loader, rows: int, generator: np.random.Generator, whole: bool
) -> Iterable[Any]:
    if isinstance(loader, DataLoader):
        return _private_loader(loader, rows, generator, whole)
    if not isinstance(loader, Sequence):
        raise InputError(
            f"The loader is a {type(loader).__name__}, which reading might use up. Pass a "
            "DataLoader, or a list of (inputs, targets) batches."
        )
    return _shuffled(loader, generator)


def _private_loader(
    loader: DataLoader[Any], rows: int, generator: np.random.Generator, whole: bool
) -> Iterable[Any]:
    """Return a loader of its own, with no workers, over random rows of those the user's visits."""
    dataset, collate = loader.dataset, loader.collate_fn
    if isinstance(dataset, IterableDataset):
        return DataLoader(_deep_copy(dataset), loader.batch_size, collate_fn=collate)
    sampler = loader.batch_sampler
    if sampler is None:
        indices = list(islice(_deep_copy(loader.sampler, dataset), _MOST_INDICES))
        chosen = _shuffled(indices, generator)
        return DataLoader(_shallow_copy(dataset), None, sampler=chosen, collate_fn=collate)
    if type(sampler) is BatchSampler and not whole:
        # Rows are chosen singly, as whole batches of sorted data would leave most classes out.
        indices = list(islice(_deep_copy(sampler.sampler, dataset), _MOST_INDICES))
        chosen, size = islice(_shuffled(indices, generator), rows), sampler.batch_size
        return DataLoader(_shallow_copy(dataset), size, sampler=chosen, collate_fn=collate)
    groups = [list(group) for group in islice(_deep_copy(sampler, dataset), _MOST_INDICES // 100)]
    chosen = _shuffled(groups, generator)
    return DataLoader(_shallow_copy(dataset), batch_sampler=chosen, collate_fn=collate)


def _shuffled(items: Sequence[Any], generator: np.random.Generator) -> Iterator[Any]:
    return (items[index] for index in generator.permutation(len(items)))


def _deep_copy(source: Any, shared: object = None) -> Any:
    try:
        return copy.deepcopy(source, {id(shared): shared})
    except (TypeError, RuntimeError, copy.Error) as error:
        raise InputError(
            f"The loader's {type(source).__name__} cannot be copied ({error}), and reading from it "
            f"would change your training. {_REMEDY}"
        ) from error


def _shallow_copy(item: Any) -> Any:
    """Share the data, but keep whatever a read stores, such as a file opened on first use."""
    if type(item) is list and item and isinstance(item[0], Dataset):
        return [_shallow_copy(part) for part in item]
    # A copy with a finaliser would close the original's files.
    if not isinstance(item, Dataset) or hasattr(item, "__del__") or isinstance(item, list | dict):
        return item
    duplicate = object.__new__(type(item))
    vars(duplicate).update({name: _shallow_copy(part) for name, part in vars(item).items()})
    return duplicate


def _checked(batch: Any) -> Batch:
    if isinstance(batch, Mapping):
        batch = without_labels(batch)
    if isinstance(batch, list | tuple) and len(batch) == 2 and isinstance(batch[1], torch.Tensor):
        inputs = as_rows(_rebuilt(batch[0], lambda leaf: leaf), "A batch's X")
        if batch[1].shape[:1] == (len(inputs),):
            return Batch(inputs, batch[1], _rebuilt(batch[0], lambda leaf: None))
    raise InputError(
        "A batch must be a pair (inputs, targets) or a dict with 'labels', and its targets a "
        f"tensor with one entry for each row. {_REMEDY}"
    )


def _rebuilt(inputs: Any, change: Callable[[Any], Any]) -> Any:
    """Change each tensor of nested inputs, and restore the tuples that a DataLoader made lists."""
    if isinstance(inputs, Mapping):
        return {key: _rebuilt(part, change) for key, part in inputs.items()}
    if isinstance(inputs, list | tuple):
        return tuple(_rebuilt(part, change) for part in inputs)
    return change(inputs)
