"""The Hessian of the mean loss over a loader's rows, however they are cut into batches."""

import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from stablegd.base.arrays import Floats
from stablegd.base.errors import InputError
from stablegd.base.rows import form_of
from stablegd.models.examples import Examples, read_examples
from stablegd.models.losses import LossLike
from stablegd.models.protocol import Model, Operator

# Data up to this size are kept. Larger data are read again for every product.
_KEPT_BYTES = 256 << 20
_PAIRS = "Pass X and y, or a DataLoader whose batches are (inputs, targets)."


class Batches:
    """A loader that must give the same rows on every pass, in any order.

    Attributes:
        kept: The batches, joined if their rows are alike, or None if they are too large to keep.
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
        self.n, size, kept = 0, 0, []
        for batch in self._read():
            self.n += len(batch.inputs)
            size += batch.inputs.nbytes + batch.targets.nbytes
            if size <= _KEPT_BYTES:
                # A loader may fill the same tensors again.
                kept.append(
                    batch._replace(inputs=batch.inputs.copy(), targets=batch.targets.copy())
                )
        if not self.n:
            raise InputError(f"The loader gives no batches. {_PAIRS}")
        self.kept = _joined(kept) if size <= _KEPT_BYTES else None
        if self.kept is not None:
            for _ in self._read():  # random data would otherwise go unnoticed
                pass

    def hessian_operator(self) -> Operator:
        """Weight every row by 1/n. A mean of the batches' means would overweight a short one."""

        def product(direction: Floats) -> Floats:
            total = np.zeros_like(direction)
            for model, loss, inputs, targets in self.kept or self._read():
                shares = np.full(len(inputs), 1 / self.n)
                total += model.hessian_operator(inputs, targets, loss, shares)(direction)
            return total

        return product

    def _read(self) -> Iterator[Examples]:
        count = checksum = 0
        for pair in self._loader:
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                size = f" of {len(pair)}" if isinstance(pair, tuple | list) else ""
                raise InputError(f"A batch is a {type(pair).__name__}{size}. {_PAIRS}")
            batch = read_examples(self._model, _inputs(pair[0]), pair[1], self._loss, "A batch's ")
            self._loss, count = batch.loss, count + len(batch.inputs)
            for row in range(len(batch.inputs)):
                inputs, targets = batch.inputs[row : row + 1], batch.targets[row : row + 1]
                # The square keeps exchanged targets from cancelling, as a checksum is linear.
                checksum += zlib.crc32(targets.tobytes(), zlib.crc32(inputs.tobytes())) ** 2
            yield batch
        if self._signature not in (None, (count, checksum)):
            raise InputError(
                "The loader gives other rows on each pass, so its loss has no one Hessian. Turn "
                "off random augmentation, sampling and drop_last, or pass list(loader)."
            )
        self._signature = count, checksum


def _inputs(given: Any) -> object:
    """A DataLoader turns a tuple of inputs into a list of tensors."""
    several = isinstance(given, list) and all(hasattr(part, "detach") for part in given)
    return tuple(given) if several else given


def _joined(batches: list[Examples]) -> list[Examples]:
    if len({(form_of(batch.inputs), form_of(batch.targets)) for batch in batches}) > 1:
        return batches
    inputs = np.concatenate([batch.inputs for batch in batches])
    targets = np.concatenate([batch.targets for batch in batches])
    return [batches[0]._replace(inputs=inputs, targets=targets)]
