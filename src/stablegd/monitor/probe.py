"""Draw a few of a loader's batches, and leave the loader and the random generators as they were.

Iterating a DataLoader would move its generator and its sampler's, and would start or reset its
persistent workers. So a copy of the sampler picks the rows, and they are fetched in this process.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset

from stablegd.backends.pytorch.datasets import map_inputs, without_labels
from stablegd.base.errors import InputError
from stablegd.base.rows import Packed, as_rows
from stablegd.monitor.isolation import forked_generators

# A sampler may have no end, so rows are chosen among its first million.
_MOST_INDICES = 1_000_000
_REMEDY = "Pass a list of (inputs, targets) batches in place of the loader."

Loader = DataLoader[Any] | Sequence[Any]


class Batch(NamedTuple):
    """`keys` is the inputs without their tensors, since packing loses a dict's order."""

    inputs: Packed
    targets: torch.Tensor
    keys: object


class StepLoss(NamedTuple):
    """A framework's own loss, which takes the batch in whatever form the loader gives it.

    Attributes:
        compute: Takes (module, batch) and returns the loss that training descends.
        prepare: Makes the loader's batches ready for `compute`, as by moving them to the device.
    """

    compute: Callable[[Any, Any], torch.Tensor]
    prepare: Callable[[list[Any]], Iterable[Any]]


def draw_probe(
    loader: Loader, rows: int, seed: int, whole: bool = False, step: StepLoss | None = None
) -> list[Any]:
    """Return private copies of batches that hold at most `rows` rows between them.

    `whole` keeps to the loader's own batches, whose statistics BatchNorm uses. Then only a first
    batch that is too large is cut. For a `step` none is, and each is a pair (batch, its rows).
    """
    generator, whole = np.random.default_rng(seed), whole or step is not None
    if not isinstance(loader, DataLoader | Sequence):
        raise InputError(
            f"The loader is a {type(loader).__name__}, which reading might use up. Pass a "
            "DataLoader, or a list of (inputs, targets) batches."
        )
    parts = "dataset", "collate_fn", "sampler", "batch_sampler"
    probe: list[Any] = []
    with forked_generators(seed, step, *(getattr(loader, name, None) for name in parts)):
        for batch in _batches(loader, rows, generator, whole):
            batch = copy.deepcopy(batch) if step else _checked(batch)
            if not (length := row_count(batch)):
                raise InputError(
                    f"A batch is a {type(batch).__name__} with no tensor of rows. Pass loader, as "
                    "one DataLoader or a list of its batches."
                )
            if whole and probe and length > rows:
                break
            if not step:
                kept = np.sort(generator.permutation(length)[:rows])
                batch = Batch(batch.inputs[kept], batch.targets.detach()[kept.tolist()], batch.keys)
            probe.append(batch)
            if (rows := rows - length) <= 0:
                break
        if not probe:
            raise InputError("The loader gives no rows. Pass one with at least one batch.")
        lengths = [row_count(batch) for batch in probe]
        return list(zip(step.prepare(probe), lengths, strict=True)) if step else probe


def row_count(batch: Any) -> int:
    """Return the length of the first tensor in a batch, or 0."""
    if isinstance(batch, torch.Tensor):
        return len(batch) if batch.ndim else 0
    if isinstance(batch, DataLoader):
        return 0
    fields = batch if isinstance(batch, Mapping) else getattr(batch, "__dict__", {})
    parts = batch if isinstance(batch, list | tuple) else fields.values()
    return next(filter(None, map(row_count, parts)), 0)


def _batches(
    loader: Loader, rows: int, generator: np.random.Generator, whole: bool
) -> Iterable[Any]:
    """Return batches of random rows among those that the user's loader visits, without workers."""
    if not isinstance(loader, DataLoader):
        return _shuffled(loader, generator)
    dataset, collate = loader.dataset, loader.collate_fn
    if isinstance(dataset, IterableDataset):
        return DataLoader(_deep_copy(dataset), loader.batch_size, collate_fn=collate)
    sampler = loader.batch_sampler
    if sampler is None or (type(sampler) is BatchSampler and not whole):
        # Rows are chosen singly, as whole batches of sorted data would leave most classes out.
        single = loader.sampler if sampler is None else sampler.sampler
        size = None if sampler is None else sampler.batch_size
        indices = list(islice(_deep_copy(single, dataset), _MOST_INDICES))
        chosen: Iterable[Any] = islice(_shuffled(indices, generator), rows)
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
        # A DataLoader makes lists of tuples.
        given = map_inputs(lambda leaf: leaf, batch[0], list | tuple)
        inputs = as_rows(given, "A batch's X")
        if batch[1].shape[:1] == (len(inputs),):
            return Batch(inputs, batch[1], map_inputs(lambda leaf: None, given))
    raise InputError(
        "A batch must be a pair (inputs, targets) or a dict with 'labels', and its targets a "
        f"tensor with one entry for each row. {_REMEDY}"
    )
