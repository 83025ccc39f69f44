"""The Hessian of a mean loss as an operator, from arrays, a Dataset or a loader.

With BatchNorm in training, the risk is Σ_b (rows of batch b / all rows)·(mean loss of batch b), and
each batch has statistics of its own. Batches are then neither joined nor cut.
"""

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from stablegd.base.arrays import Floats, Indices, as_count, as_weights
from stablegd.base.errors import InputError
from stablegd.base.rows import form_of, is_lazy
from stablegd.models.examples import Examples, ReadsOwnRows, read_examples
from stablegd.models.losses import LossLike
from stablegd.models.protocol import HasCurvatureFloor, Model, Operator
from stablegd.optim.algorithm import Algorithm

# Data, or the graphs of forward passes, are kept up to this size. More are made in every product.
_KEPT_BYTES = 256 << 20
_PAIRS = "Pass X and y, or a DataLoader whose batches are (inputs, targets)."


class Hessian(NamedTuple):
    """v ↦ ∇²R·v.

    Attributes:
        floor: A number that no eigenvalue is below.
        target_values: The distinct numbers among the targets, or a few of them if there are many.
    """

    operator: Operator
    floor: float
    target_values: set[float]


def hessian_of(
    model: Model,
    X: Any,
    y: ArrayLike | None,
    loss: LossLike,
    sample_weight: ArrayLike | None,
    chunk_rows: int | None,
    algorithm: Algorithm | None,
) -> Hessian:
    """Read `curvature`'s arguments. Batch statistics are those of the algorithm's first epoch."""
    indexed = isinstance(X, Mapping) or (hasattr(X, "__getitem__") and not isinstance(X, Iterable))
    if y is not None or (indexed and isinstance(model, ReadsOwnRows)):
        model, loss, inputs, targets = read_examples(model, X, y, loss)
    elif sample_weight is not None:
        raise InputError("sample_weight needs rows in a fixed order. Pass X and y as arrays.")
    else:
        batches, algorithm = _Batches(model, X, loss), None
        if batches.kept is None or len(batches.kept) > 1:
            return Hessian(batches.operator(), -np.inf, batches.target_values)
        model, loss, inputs, targets = batches.kept[0]
    n = len(inputs)
    weights: Floats = np.ones(n) if sample_weight is None else as_weights(sample_weight, n)
    weights, floor = weights / weights.sum(), -np.inf
    # A floor leaves out the loss's own curvature, which only a convex loss makes safe.
    if isinstance(model, HasCurvatureFloor) and np.ptp(weights) == 0 and loss.convex:
        floor = model.curvature_floor(inputs, targets, loss)

    def operator_of(rows: Indices | slice) -> Operator:
        part = inputs[rows], targets[rows], loss, weights[rows]
        operator: Operator = model.hessian_operator(*part)
        return operator

    size = n if chunk_rows is None else as_count(chunk_rows, "chunk_rows")
    if is_lazy(inputs):  # a Dataset need not fit in memory
        size = min(size, _layout(model).chunk_rows)
    if not uses_batch(model):
        parts = np.split(np.arange(n), range(size, n, size))
    elif algorithm is None or algorithm.batch_size is None:
        parts = [np.arange(n)]
    else:
        parts = [algorithm.batch(step, n) for step in range(-(-n // algorithm.batch_size))]
        if len(parts[-1]) == 1 < len(parts[0]):  # one value has no variance
            parts[-2:] = [np.concatenate(parts[-2:])]
    if len(parts) == 1:
        return Hessian(operator_of(slice(None)), floor, _some_values(targets))
    sizes = [graph_bytes(model, len(rows)) for rows in parts]
    room = _KEPT_BYTES if chunk_rows is None else 0
    operator = sum_of_parts([partial(operator_of, rows) for rows in parts], sizes, room)
    return Hessian(operator, floor, _some_values(targets))


def uses_batch(model: Model) -> bool:
    """Say whether a model that has read its rows must be given each batch whole and alone."""
    return (layout := _layout(model)) is not None and bool(layout.training.uses_batch)


def graph_bytes(model: Model, rows: int) -> float:
    """Return what a module keeps for products on this many rows. For other models it is ∞."""
    layout = _layout(model)
    return np.inf if layout is None else rows * int(layout.row_bytes) + model.parameters.nbytes


def sum_of_parts(
    makers: Sequence[Callable[[], Operator]], sizes: Sequence[float], kept_bytes: int
) -> Operator:
    """Add operators. Those that fit in `kept_bytes` are made once, and the rest in each product."""
    room = 1 if len(sizes) == 1 else int((np.cumsum(sizes) <= kept_bytes).sum())
    kept = [make() for make in makers[:room]]
    return _sum_of(lambda: chain(kept, (make() for make in makers[room:])))


def _sum_of(operators: Callable[[], Iterable[Operator]]) -> Operator:
    def product(direction: Floats) -> Floats:
        return sum((operator(direction) for operator in operators()), np.zeros_like(direction))

    return product


def _layout(model: Model) -> Any:
    return getattr(model, "layout", None) if isinstance(model, ReadsOwnRows) else None


def _some_values(targets: Floats) -> set[float]:
    return set(np.unique(targets)[:3].tolist())


class _Batches:
    """A loader that must give the same rows on every pass, in any order.

    Attributes:
        n: The number of rows.
        kept: The batches, joined where that changes nothing, or None if they are too large.
        target_values: As in `Hessian`.
    """

    def __init__(self, model: Model, loader: object, loss: LossLike) -> None:
        if not isinstance(loader, Iterable) or hasattr(loader, "shape"):
            raise InputError(f"y is missing. {_PAIRS}")
        if isinstance(loader, Iterator):
            raise InputError(
                "The batches can be read only once. Pass the DataLoader itself, or a list of them."
            )
        self._model, self._loader, self._loss = model, loader, loss
        self._signature: tuple[int, int] | None = None
        self._grouping: int | None = None
        self.kept: list[Examples] | None = None
        self.target_values: set[float] = set()
        self.n, size, kept = 0, 0, []
        for batch in self._read():
            self.n += len(batch.inputs)
            self.target_values |= _some_values(batch.targets)
            size += batch.inputs.nbytes + batch.targets.nbytes
            if size <= _KEPT_BYTES:
                # A loader may fill the same tensors again.
                inputs, targets = batch.inputs.copy(), batch.targets.copy()
                kept.append(batch._replace(inputs=inputs, targets=targets))
        if not self.n:
            raise InputError(f"The loader gives no batches. {_PAIRS}")
        self.kept = _joined(kept) if size <= _KEPT_BYTES else None
        if self.kept is not None:
            for _ in self._read():  # random data would otherwise go unnoticed
                pass

    def operator(self) -> Operator:
        """Weight every row by 1/n. A mean of the batches' means would overweight a short one."""

        def operator_of(batch: Examples) -> Operator:
            model: Model = batch.model
            shares = np.full(len(batch.inputs), 1 / self.n)
            return model.hessian_operator(batch.inputs, batch.targets, batch.loss, shares)

        if self.kept is None:
            return _sum_of(lambda: map(operator_of, self._read()))
        sizes = [graph_bytes(batch.model, len(batch.inputs)) for batch in self.kept]
        return sum_of_parts([partial(operator_of, b) for b in self.kept], sizes, _KEPT_BYTES)

    def _read(self) -> Iterator[Examples]:
        """Pass over the loader, and refuse it if its rows have changed."""
        count = checksum = grouping = 0
        for pair in self._loader:
            if isinstance(pair, Mapping) and isinstance(self._model, ReadsOwnRows):
                pair = self._model.split_labels(pair, "A batch")
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                size = f" of {len(pair)}" if isinstance(pair, tuple | list) else ""
                raise InputError(f"A batch is a {type(pair).__name__}{size}. {_PAIRS}")
            X, y = pair
            if isinstance(X, list) and all(hasattr(part, "detach") for part in X):
                X = tuple(X)  # a DataLoader turns a tuple of inputs into a list of tensors
            batch = read_examples(self._model, X, y, self._loss, "A batch's ")
            self._loss, count, before = batch.loss, count + len(batch.inputs), checksum
            for row in range(len(batch.inputs)):
                inputs, targets = batch.inputs[row : row + 1], batch.targets[row : row + 1]
                # The square keeps exchanged targets from cancelling, as a checksum is linear.
                checksum += zlib.crc32(targets.tobytes(), zlib.crc32(inputs.tobytes())) ** 2
            grouping += (checksum - before) ** 2 if uses_batch(batch.model) else 0
            yield batch
        if self._signature not in (None, (count, checksum)):
            raise InputError(
                "The loader gives other rows on each pass, so its loss has no one Hessian. Turn "
                "off random augmentation, sampling and drop_last, or pass list(loader)."
            )
        if self.kept is None and self._grouping not in (None, grouping):
            raise InputError(
                "The loader groups its rows differently on each pass, which changes the batches' "
                "statistics, and they are too many to keep. Turn off shuffling."
            )
        self._signature, self._grouping = (count, checksum), grouping


def _joined(batches: list[Examples]) -> list[Examples]:
    forms = {(form_of(batch.inputs), form_of(batch.targets)) for batch in batches}
    if len(forms) > 1 or uses_batch(batches[0].model):
        return batches
    inputs = np.concatenate([batch.inputs for batch in batches])
    targets = np.concatenate([batch.targets for batch in batches])
    return [batches[0]._replace(inputs=inputs, targets=targets)]
