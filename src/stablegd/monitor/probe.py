"""Draw a few of a loader's batches, and leave the loader and the random generators as they were.

Iterating a DataLoader would move its generator and its sampler's, and would start or reset its
persistent workers. So a copy of the sampler picks the rows, and they are fetched in this process.
"""

import copy
import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from types import MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset

from stablegd.base.errors import InputError
from stablegd.base.rows import Packed, as_rows

# A sampler may have no end, so rows are chosen among its first million.
_MOST_INDICES = 1_000_000
# Generators sit in settings, a few levels down. Anything longer or deeper is taken to be data.
_DEEPEST, _LONGEST = 10, 64
_REMEDY = "Pass a list of (inputs, targets) batches in place of the loader."


class Batch(NamedTuple):
    inputs: Packed
    targets: torch.Tensor


def draw_probe(loader: DataLoader[Any] | Sequence[Any], rows: int, seed: int) -> list[Batch]:
    """Return private copies of batches that hold at most `rows` rows between them."""
    generator = np.random.default_rng(seed)
    if isinstance(loader, DataLoader):
        with forked_generators(loader.dataset, loader.collate_fn):
            random.seed(seed)
            np.random.seed(seed)  # noqa: NPY002
            torch.default_generator.manual_seed(seed)
            return _take(_private_loader(loader, rows, generator), rows, generator)
    if not isinstance(loader, Sequence):
        raise InputError(
            f"The loader is a {type(loader).__name__}, which reading might use up. Pass a "
            "DataLoader, or a list of (inputs, targets) batches."
        )
    return _take(_shuffled(loader, generator), rows, generator)


@contextmanager
def forked_generators(*owners: object) -> Iterator[None]:
    """Restore the global generators on leaving, and those among the owners' attributes."""
    started = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    devices = range(torch.cuda.device_count() if started else 0)
    with torch.random.fork_rng(devices, device_type="cuda"), ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        for item in _held_by(owners):
            if isinstance(item, torch.Generator):
                stack.callback(item.set_state, item.get_state())
            elif isinstance(item, np.random.Generator):
                stack.callback(setattr, item.bit_generator, "state", item.bit_generator.state)
            elif isinstance(item, np.random.RandomState):
                stack.callback(item.set_state, item.get_state(legacy=False))
            elif isinstance(item, random.Random) and not isinstance(item, random.SystemRandom):
                stack.callback(item.setstate, item.getstate())
        yield


def _held_by(owners: Iterable[object]) -> Iterable[object]:
    """Return the owners, their attributes and items, those that these hold, and so on."""
    found: dict[int, object] = {}
    for _ in range(_DEEPEST):
        new = {id(item): item for item in owners if id(item) not in found}
        found |= new
        owners = [part for item in new.values() for part in _parts(item)]
    return found.values()


def _parts(item: object) -> Iterable[object]:
    if isinstance(item, list | tuple | dict):
        return islice(item.values() if isinstance(item, dict) else item, _LONGEST)
    if isinstance(item, partial):
        return item.func, item.args, item.keywords
    if isinstance(item, MethodType):
        return [item.__self__]
    return () if isinstance(item, type | ModuleType) else getattr(item, "__dict__", {}).values()


def _private_loader(
    loader: DataLoader[Any], rows: int, generator: np.random.Generator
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
    if type(sampler) is BatchSampler:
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


def _take(batches: Iterable[Any], rows: int, generator: np.random.Generator) -> list[Batch]:
    probe: list[Batch] = []
    for batch in batches:
        inputs, targets = _checked(batch)
        kept = np.sort(generator.permutation(len(inputs))[:rows])
        probe.append(Batch(inputs[kept], targets.detach()[kept.tolist()]))
        rows -= len(kept)
        if not rows:
            break
    if not probe:
        raise InputError("The loader gives no rows. Pass one with at least one batch.")
    return probe


def _checked(batch: Any) -> Batch:
    if isinstance(batch, list | tuple) and len(batch) == 2 and isinstance(batch[1], torch.Tensor):
        # A DataLoader turns a tuple of inputs into a list.
        given = tuple(batch[0]) if isinstance(batch[0], list) else batch[0]
        inputs = as_rows(given, "A batch's X")
        if batch[1].shape[:1] == (len(inputs),):
            return Batch(inputs, batch[1])
    raise InputError(
        "A batch must be a pair (inputs, targets), whose targets are a tensor with one entry for "
        f"each row. {_REMEDY}"
    )
