"""A module's training steps, taken again with a weight on each row that autograd follows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from stablegd.backends.pytorch.batch_norm import DifferentiableNorms
from stablegd.backends.pytorch.functional_update import FunctionalUpdate
from stablegd.backends.pytorch.groups import OneRun
from stablegd.backends.pytorch.network import (
    allow_second_derivatives,
    as_array,
    evaluating,
    gradients,
    rows_of,
    split_like,
    trained_in,
)
from stablegd.backends.pytorch.optimizers import flattened
from stablegd.backends.pytorch.probe import require_derivatives
from stablegd.backends.pytorch.settings import derive_seed, for_curvature, one_thread, recording
from stablegd.backends.pytorch.stepper import TorchStepper
from stablegd.backends.reversal import Objective, PullBack, Reversal
from stablegd.backends.stepper import Split
from stablegd.base.arrays import Floats, Indices, slices
from stablegd.base.errors import InputError

# Objectives go back through a step together while their intermediate results fit in this.
_TOGETHER_BYTES = {"cpu": 32 << 20, "device": 1 << 30}


@dataclass(frozen=True)
class _State:
    """All that a step depends on, beside its rows.

    Attributes:
        arrays: The optimiser's state, weights first, and last all running statistics, each flat.
        counts: How many gradients each parameter has had.
        batches: How many batches each BatchNorm layer has seen.
    """

    arrays: Sequence[Tensor]
    counts: Sequence[int]
    batches: Sequence[int]


class TorchReversal(Reversal):
    """Every step shares one module, whose parameters are pointed at that step's weights.

    They stay the module's own, so a backward pass that runs layers again finds them. λ is a tensor
    (objectives, size) for each of a state's arrays.
    """

    def __init__(self, stepper: TorchStepper, n: int, step_sizes: Floats) -> None:
        self._stepper, self._n, self._step_sizes = stepper, n, step_sizes
        self._n_tests = len(stepper.rows.targets) - n
        self._network = network = stepper.model.network
        with self.working():
            self._shared = stepper.shared()
            self._run = OneRun(self._shared)
            self._run.load([{"weights": stepper.model.parameters}])
            self._module, trained = self._run.module, trained_in(self._run.module)
            self._parameters = list(trained.values())
            self._first = flattened(self._parameters, 1)[0]
            sizes = {name: weight.numel() for name, weight in trained.items()}
            self._update = FunctionalUpdate(stepper.recipe, sizes, self._first)
            self._norms = DifferentiableNorms(self._module)
            self._require_differentiable()
        allow_second_derivatives(self._module)
        self._slots = stepper.slots([Split(n)])
        self.state_bytes = self._update.n_arrays * self._first.nbytes
        activations = len(self._slots(0).rows[0]) * self._shared.layout.row_bytes
        self.record_bytes = 4 * (activations + self.state_bytes)
        room = _TOGETHER_BYTES["cpu" if network.device.type == "cpu" else "device"]
        self._together = 1 if self._shared.layout.training.recomputes else room // self.record_bytes

    def start(self) -> _State:
        zeros = [torch.zeros_like(self._first)] * (self._update.n_arrays - 1)
        statistics, batches = self._norms.start(self._first)
        return _State([self._first, *zeros, statistics], [0] * len(self._parameters), batches)

    def advance(self, state: _State, steps: range) -> _State:
        for step in steps:
            state = self._step(state, step, None)
        return state

    def record(self, state: _State, step: int) -> tuple[_State, PullBack]:
        before, rows = _as_leaves(state), self._stepper.algorithm.batch(step, self._n)
        row_weights = self._first.new_ones(len(rows), requires_grad=True)
        after = self._step(before, step, row_weights)

        def pull_back(slopes: Sequence[Tensor]) -> tuple[Any, Indices, Floats]:
            self._point_at(before.arrays[0])
            *slopes, of_rows = self._back(after.arrays, before, [row_weights], slopes)
            return slopes, rows, as_array(of_rows)

        return _State([a.detach() for a in after.arrays], after.counts, after.batches), pull_back

    def predict(self, state: _State, tested: bool) -> Floats:
        chunks = self._evaluated(state, tested, np.arange(self._n_tests if tested else self._n))
        return np.concatenate([as_array(outputs.detach()) for _, outputs in chunks])

    def slopes(self, state: _State, objectives: Sequence[Objective]) -> list[Tensor]:
        state = _as_leaves(state)
        totals = [array.new_zeros(len(objectives), len(array)) for array in state.arrays]
        for number, (rows, slopes) in enumerate(objectives):
            for chunk, outputs in self._evaluated(state, True, rows):
                at_outputs = self._network.tensor(slopes[None, chunk])
                found = self._back([outputs], state, [], [at_outputs])
                for total, part in zip(totals, found, strict=True):
                    total[number] += part[0]
        return totals

    def _step(self, state: _State, step: int, row_weights: Tensor | None) -> _State:
        """Take a step, and with `row_weights` keep its graph, from them and from the state."""
        shared, slots, graph = self._shared, self._slots(step), row_weights is not None
        (rows,) = slots.rows
        inputs = shared.table.examples(rows, slots.seed)
        targets, factors = shared.targets(rows), self._network.tensor(slots.weights[0])
        factors = factors if row_weights is None else factors * row_weights
        self._point_at(state.arrays[0])
        self._norms.begin(state.arrays[-1], state.batches, row_weights)
        # The chunks and their noise are those of training.
        found: list[Any] = []
        for chunk in shared.training_chunks(len(rows)):
            with shared.noise(derive_seed(slots.seed, chunk.start)):
                outputs = self._run.outputs(shared.table, rows[chunk], rows_of(inputs, chunk))
                losses = shared.loss.by_row(outputs.reshape(len(rows[chunk]), -1), targets[chunk])
                parts = gradients([losses], self._parameters, [factors[chunk]], create_graph=graph)
            found = [_sum(*pair) for pair in zip(found, parts, strict=True)] if found else parts
        with torch.set_grad_enabled(graph):
            gradient, present = self._flat(found), [part is not None for part in found]
            if (most := self._stepper.algorithm.clip_norm) is not None:
                gradient = gradient * (most / (gradient.norm() + 1e-6)).clamp(max=1)
            size = float(self._step_sizes[step])
            arrays = self._update(state.arrays[:-1], gradient, step, size, state.counts, present)
            statistics, batches = self._norms.end(state.arrays[-1])
        counts = [count + has for count, has in zip(state.counts, present, strict=True)]
        return _State([*arrays, statistics], counts, batches)

    def _back(
        self, tops: Sequence[Tensor], state: _State, others: list[Tensor], slopes: Sequence[Tensor]
    ) -> list[Tensor]:
        """Pull each objective's slopes at `tops` back to the state's arrays and to `others`."""
        leaves = [*state.arrays, *others]

        def of_one(*slopes: Tensor) -> list[Tensor]:
            found = gradients(tops, [*leaves, *self._parameters], slopes, retain_graph=True)
            found[0] = _sum(found[0], self._flat(found[len(leaves) :]))
            pairs = zip(found, leaves, strict=False)
            return [torch.zeros_like(leaf) if part is None else part for part, leaf in pairs]

        if len(slopes[0]) > 2 and self._together > 2:
            try:
                return list(torch.vmap(of_one, chunk_size=self._together)(*slopes))
            except RuntimeError:  # vmap cannot follow every operation
                self._together = 1
        each = [of_one(*one) for one in zip(*slopes, strict=True)]
        if len(each) == 1:
            return [part[None] for part in each[0]]
        return [torch.stack(parts) for parts in zip(*each, strict=True)]

    def _evaluated(
        self, state: _State, tested: bool, rows: Indices
    ) -> Iterator[tuple[slice, Tensor]]:
        """Yield the outputs of training rows or of test rows, a chunk at a time."""
        apart = self._stepper.rows.test_inputs is not None
        table = self._stepper.shared(tested and apart).table
        # A built-in model's test rows follow its training rows.
        rows = rows + self._n * (tested and not apart)
        self._point_at(state.arrays[0])
        for chunk in slices(len(rows), table.chunk_rows):
            self._norms.begin(state.arrays[-1], state.batches, None)
            with evaluating(self._module):
                outputs = self._run.outputs(table, rows[chunk], table.inputs(rows[chunk]))
                yield chunk, outputs.reshape(len(rows[chunk]), -1)

    def _point_at(self, weights: Tensor) -> None:
        parts = split_like(weights.detach(), self._parameters)
        for weight, part in zip(self._parameters, parts, strict=True):
            weight.data = part

    def _flat(self, parts: Sequence[Tensor | None]) -> Tensor:
        pairs = zip(parts, self._parameters, strict=True)
        return torch.cat([w.new_zeros(w.numel()) if g is None else g.reshape(-1) for g, w in pairs])

    @contextmanager
    def working(self) -> Iterator[None]:
        with recording(), one_thread(), self._network.plain_recurrence(), for_curvature:
            yield

    def _require_differentiable(self) -> None:
        model, training = self._stepper.model, self._shared.layout.training
        rows, whole, norms = self._stepper.rows.inputs, training.normalises, self._norms.layers
        require_derivatives(2, self._network, model.layout, model.parameters, rows, whole)
        others = [
            type(layer).__name__
            for layer in self._module.modules()
            if layer.training and layer not in norms
            if isinstance(layer, _BatchNorm) or (layer._buffers and training.changes_buffers)
        ]
        causes = {
            "mixes rows other than in a BatchNorm layer": training.mixes_by_hand,
            f"may keep statistics in {', '.join(sorted(set(others)))}": others,
            "has BatchNorm and activation checkpointing": training.recomputes and norms,
        }
        if cause := next((text for text, found in causes.items() if found), None):
            raise InputError(
                f"influence cannot follow a row's weight through this module, which {cause}. "
                "Change that, or measure a row's effect with neighbours=LeaveOneOut(rows)."
            )
        if not self._shared.loss.has_second_derivative:
            raise InputError("influence needs a built-in loss, or one written in PyTorch.")


def _as_leaves(state: _State) -> _State:
    return _State([a.detach().requires_grad_() for a in state.arrays], state.counts, state.batches)


def _sum(first: Tensor | None, second: Tensor | None) -> Any:
    return second if first is None else first if second is None else first + second
