"""The runs that one thread steps together: one run in a real module, or a stack under `vmap`.

Both take a batch whose slots are the same in every run, and in which a left-out row has no weight.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stablegd.backends.pytorch import batch_norm, datasets
from stablegd.backends.pytorch.frozen import Features, FrozenPart
from stablegd.backends.pytorch.loss import DeviceLoss
from stablegd.backends.pytorch.network import Batch, Network, evaluating, rows_of, split_like
from stablegd.backends.pytorch.optimizers import flattened
from stablegd.backends.pytorch.probe import Layout
from stablegd.backends.pytorch.settings import derive_seed, seeded
from stablegd.base.arrays import Floats, Indices, slices
from stablegd.base.rows import Packed, is_lazy
from stablegd.optim.optimizers import BUFFER, RunState


class Table:
    """Rows of one form on the device, or in a Dataset. Any thread may read it.

    Attributes:
        losses_from: If a row's loss is kept in place of its outputs, the first row's target.
    """

    losses_from: int | None = None

    def __init__(
        self, network: Network, layout: Layout, inputs: Packed, frozen: FrozenPart | None
    ) -> None:
        self._network, self.chunk_rows, self._rows = network, layout.chunk_rows, inputs
        self.lazy = is_lazy(inputs)
        self._batch = None if self.lazy else network.batch(inputs)
        self.features: Features = {}
        if frozen is not None:
            rows = np.arange(len(inputs))
            chunks = (self.inputs(rows[chunk]) for chunk in slices(len(rows), self.chunk_rows))
            self.features = frozen.compute(chunks)

    def inputs(self, rows: Indices) -> Batch:
        """Return the inputs to evaluate, for row numbers of any shape."""
        if self._batch is not None:
            return rows_of(self._batch, self.index(rows))
        distinct, places = np.unique(rows, return_inverse=True)
        batch = self._network.batch(self._rows[distinct])
        return rows_of(batch, self.index(places.reshape(rows.shape)))

    def examples(self, rows: Indices, seed: int) -> Batch:
        """Return the inputs to train on. A Dataset's are drawn under a seed for each slot."""
        if self._batch is not None:
            return self.inputs(rows)
        slots = np.broadcast_to(np.arange(rows.shape[-1]), rows.shape)
        filled = np.stack([rows.ravel(), slots.ravel()])
        pairs, places = np.unique(filled, axis=1, return_inverse=True)
        seeds = [derive_seed(seed, -1 - slot) for slot in pairs[1].tolist()]
        batch = self._network.batch(datasets.load(self._rows[pairs[0]], seeds))
        return rows_of(batch, self.index(places.reshape(rows.shape)))

    def index(self, rows: NDArray[Any]) -> Tensor:
        """Copy row numbers or a mask to the device."""
        return torch.from_numpy(np.array(rows)).to(self._network.device)


@dataclass(frozen=True)
class Slots:
    """One step's batch, for each run of a group.

    Attributes:
        rows: (runs, slots), the row in each slot.
        kept: (runs, slots), False where that row is left out.
        weights: (runs, slots), each slot's factor in the loss.
        seed: Of the step's noise.
    """

    rows: Indices
    kept: NDArray[np.bool_]
    weights: Floats
    seed: int


@dataclass(frozen=True)
class Shared:
    """What all groups of a job work with, in one process."""

    network: Network
    layout: Layout
    table: Table
    loss: DeviceLoss
    optimised: set[str]
    frozen: FrozenPart | None

    def noise(self, seed: int) -> AbstractContextManager[None]:
        """Seed the global generators, if the module draws from them."""
        return seeded(seed, self.network.device) if self.layout.training.random else nullcontext()

    def targets(self, rows: Indices) -> Tensor:
        return self.loss.targets[self.table.index(rows.ravel())]

    def training_chunks(self, rows: int) -> Iterator[slice]:
        """Cut a batch into forward passes, unless it must pass through whole."""
        return slices(rows, rows if self.layout.training.uses_batch else self.table.chunk_rows)


class Group(ABC):
    """Some runs' weights and buffers on the device, with a module of their own.

    Attributes:
        module: Has a single run's shapes, for the optimiser to choose its groups from.
        weights: Each trained parameter. In a stack it has a first axis for the runs.
    """

    def __init__(self, shared: Shared, runs: int) -> None:
        self.shared, self.runs, self.module = shared, runs, shared.network.copy(shared.optimised)
        self.weights = shared.network.weights_of(self.module)
        self._start_buffers = {name: b.clone() for name, b in self.buffers().items()}

    @abstractmethod
    def backward(self, slots: Slots) -> Tensor:
        """Leave the gradient of the batch's loss in `weights`, and return that loss (runs,)."""

    @abstractmethod
    def outputs(self, table: Table, rows: Indices, inputs: Batch) -> Tensor:
        """Run the module on rows (m,) that all runs share, or (runs, m) for a stack."""

    def predict(self, table: Table, rows: Indices) -> Tensor:
        """Return outputs (runs, m, k) in evaluation mode, for row numbers (runs, m)."""
        parts = []
        with evaluating(self.module):
            for chunk in slices(rows.shape[1], max(1, table.chunk_rows // self.runs)):
                chosen = _once_if_shared(rows[:, chunk])
                outputs = self.outputs(table, chosen, table.inputs(chosen)).detach()
                if table.losses_from is not None:
                    targets = self.shared.targets(chosen + table.losses_from)
                    outputs = self.shared.loss.by_row(outputs, targets)
                parts.append(outputs.reshape(self.runs, chosen.shape[-1], -1))
        return torch.cat(parts, dim=1)

    @torch.no_grad()
    def load(self, states: Sequence[RunState]) -> None:
        flat = self.shared.network.tensor(np.array([state["weights"] for state in states]))
        for weight, part in zip(self.weights, split_like(flat, self.weights), strict=True):
            weight.copy_(part)
        for name, buffer in self.buffers().items():
            stored = states[0].get(BUFFER + name)
            buffer.copy_(self._start_buffers[name] if stored is None else torch.tensor(stored))

    def states(self) -> list[RunState]:
        """Bring the runs' weights and buffers back from the device."""
        arrays = {"weights": flattened(self.weights, self.runs).numpy(force=True)}
        for name, buffer in self.buffers().items():
            arrays[BUFFER + name] = buffer[None].numpy(force=True)
        return [{key: a[run].copy() for key, a in arrays.items()} for run in range(self.runs)]

    def clip(self, most: float) -> None:
        """Scale each run's gradient to a norm of at most `most`, as `clip_grad_norm_` does."""
        gradients = [weight.grad for weight in self.weights if weight.grad is not None]
        if gradients:
            norms = flattened(gradients, self.runs).norm(dim=1)
            factors = (most / (norms + 1e-6)).clamp(max=1)
            for part in gradients:
                part.mul_(factors.view(-1, *[1] * (part.ndim - 1)) if self.runs > 1 else factors[0])

    def buffers(self) -> dict[str, Tensor]:
        """Return those that training may change. A stack has none."""
        return {
            name: buffer
            for prefix, layer in self.module.named_modules()
            for name, buffer in layer.named_buffers(prefix, recurse=False)
            if self.shared.layout.training.changes_buffers and layer.training
        }

    def _descend(self, seed: int, rows: Indices, inputs: Batch, weights: Floats) -> Tensor:
        """Add the gradient of each run's Σ weight·loss, and return that sum (runs,)."""
        shared = self.shared
        with ExitStack() as noise:
            noise.enter_context(shared.noise(seed))
            totals = self._losses(self.outputs(shared.table, rows, inputs), rows, weights)
            if not shared.layout.training.recomputes:
                noise.close()  # so that the backward pass runs beside other threads
            if totals.requires_grad:
                totals.sum().backward()  # type: ignore[no-untyped-call]
        return totals.detach()

    def _losses(self, outputs: Tensor, rows: Indices, weights: Floats) -> Tensor:
        loss, targets = self.shared.loss, self.shared.targets(rows)
        if len(targets) < weights.size:
            targets = targets.repeat(self.runs, *[1] * (targets.ndim - 1))
        each = loss.by_row(outputs.reshape(weights.size, -1), targets).view(weights.shape)
        return (each * self.shared.network.tensor(weights)).sum(dim=1)


class OneRun(Group):
    """The module as the user would train it, so that whatever works in a plain loop works here."""

    def __init__(self, shared: Shared) -> None:
        super().__init__(shared, 1)
        # What the layers that were altered need to know of the pass that is under way
        self._mask: Tensor | None = None
        self._lookup: tuple[Features, Tensor] = {}, torch.zeros(0)
        batch_norm.skip_rows(self.module, lambda: self._mask)
        if shared.frozen is not None:
            shared.frozen.attach(self.module, lambda: self._lookup)

    def backward(self, slots: Slots, stand_in: int = 0) -> Tensor:
        """A left-out row is dropped, or if noise is drawn by slot, a kept row stands in for it."""
        shared, (rows,), (kept,), (weights,) = self.shared, slots.rows, slots.kept, slots.weights
        training, mask = shared.layout.training, None
        if not kept.any():
            # An empty batch still takes its step, with a gradient of 0 and the same buffers.
            return self._backward_without_rows(slots)
        if not kept.all() and (training.random or shared.table.lazy):
            rows, mask = np.where(kept, rows, rows[kept][stand_in]), kept
        elif not kept.all():
            rows, weights = rows[kept], weights[kept]
        inputs = shared.table.examples(rows, slots.seed)
        if mask is not None and not training.random:
            inputs = rows_of(inputs, shared.table.index(kept))
            rows, weights, mask = rows[kept], weights[kept], None
        self._mask = shared.table.index(mask) if mask is not None and training.uses_batch else None
        parts = []
        for chunk in shared.training_chunks(len(rows)):
            seed, chosen = derive_seed(slots.seed, chunk.start), rows_of(inputs, chunk)
            parts.append(self._descend(seed, rows[chunk], chosen, weights[None, chunk]))
        self._mask = None
        return sum(parts[1:], parts[0])

    def outputs(self, table: Table, rows: Indices, inputs: Batch) -> Tensor:
        if table.features:
            self._lookup = table.features, table.index(rows)
        return self.shared.network.call(self.module, inputs)

    def _backward_without_rows(self, slots: Slots) -> Tensor:
        """Autograd says which parameters have a gradient, and it is then set to exactly 0."""
        shared, rows = self.shared, slots.rows[0, :1]
        # cuDNN's recurrent layers have no backward pass in evaluation mode.
        with evaluating(self.module), shared.network.plain_recurrence(), shared.noise(slots.seed):
            outputs = self.outputs(shared.table, rows, shared.table.inputs(rows))
            if outputs.requires_grad:
                outputs.sum().backward()  # type: ignore[no-untyped-call]
        for weight in self.weights:
            if weight.grad is not None:
                weight.grad.zero_()
        return self.weights[0].new_zeros(1)


class Stack(Group):
    """Several runs as one batched computation, which pays the cost of each call once."""

    def __init__(self, shared: Shared, runs: int) -> None:
        super().__init__(shared, runs)
        self.weights = [
            torch.stack([weight.detach()] * runs).contiguous().requires_grad_(weight.requires_grad)
            for weight in self.weights
        ]
        self._tensors = shared.network.by_name(self.weights)

    def backward(self, slots: Slots) -> Tensor:
        """A left-out row passes through with a weight of 0."""
        rows = _once_if_shared(slots.rows)
        inputs = self.shared.table.examples(rows, slots.seed)
        return self._descend(derive_seed(slots.seed, 0), rows, inputs, slots.weights)

    def outputs(self, table: Table, rows: Indices, inputs: Batch) -> Tensor:
        of_one_run = partial(self.shared.network.call, self.module)
        mapped = torch.vmap(of_one_run, (0 if rows.ndim == 2 else None, 0), randomness="same")
        outputs: Tensor = mapped(inputs, self._tensors)
        return outputs


def _once_if_shared(rows: Indices) -> Indices:
    return rows[0] if len(rows) == 1 or (rows == rows[0]).all() else rows
