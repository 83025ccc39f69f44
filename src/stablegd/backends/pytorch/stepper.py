"""The stepper for a PyTorch module: any optimiser, mini-batches, noise and batch statistics.

The runs are coupled. A step's rows and noise depend on the seed and the step alone, a left-out row
keeps its slot with a weight of 0, and the loss is divided by the whole batch's size. A run's state
goes to the device at the start of a segment and comes back at its end.
"""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stablegd.backends.pytorch import datasets
from stablegd.backends.pytorch.frozen import FrozenPart
from stablegd.backends.pytorch.groups import Group, OneRun, Shared, Slots, Stack, Table
from stablegd.backends.pytorch.loss import DeviceLoss
from stablegd.backends.pytorch.model import TorchModel
from stablegd.backends.pytorch.network import as_array
from stablegd.backends.pytorch.optimizers import Recipe, flattened
from stablegd.backends.pytorch.probe import agree
from stablegd.backends.pytorch.settings import derive_seed, one_thread, recording
from stablegd.backends.stepper import Rows, Segment, SegmentResult, Split, Stepper
from stablegd.base.arrays import Floats, Indices
from stablegd.base.errors import OWN_LOOP, InputError
from stablegd.base.memory import available_bytes
from stablegd.base.rows import is_lazy
from stablegd.optim.algorithm import Algorithm
from stablegd.optim.optimizers import GradientDescent, RunState

_PROBED_ROWS = 6
_MOST_STACKED = 32
# Stacking saves the fixed cost of each call. It pays while one run's weights and activations are so
# small that this cost matters, and while the stack's stay in the cache.
_STACKED_RUN_BYTES = {"cpu": 2 << 20, "device": 64 << 20}
_STACK_BYTES = {"cpu": 16 << 20, "device": 1 << 30}


class TorchStepper(Stepper):
    """The full run steps alone, as a plain loop would. Neighbours are stacked if that is sound."""

    measures_outputs = True

    def __init__(self, model: TorchModel, rows: Rows, algorithm: Algorithm, steps: int) -> None:
        self.model, self.rows, self.algorithm = model, rows, algorithm
        self._steps, self._n_kept = steps, 1 if rows.losses_only else model.n_outputs
        if is_lazy(rows.inputs):
            datasets.require_unchanged(rows.inputs)
        self.__setstate__({})
        with recording(), one_thread():
            self.recipe = Recipe(algorithm, model.network.copy(), steps)
            self.step_sizes = self.recipe.step_sizes
            self._frozen = self._find_frozen_part()
            self._require_no_hidden_state()

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in ("_lock", "_local", "_tables")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._lock, self._local = threading.RLock(), threading.local()
        self._tables: dict[bool, Shared] = {}

    def groups(self, runs: int) -> list[slice]:
        with recording(), one_thread():
            if runs > 1:
                self._require_separate_slots()
            size = self._stack_size() if runs > 2 else 1
        stacks = -(-(runs - 1) // size)
        ends = [0, *(1 + (runs - 1) * stack // max(stacks, 1) for stack in range(stacks + 1))]
        return [slice(*pair) for pair in pairwise(ends)]

    def initial_state(self, weights: Floats) -> RunState:
        rule = self.algorithm.optimizer
        carried = rule.initial_state(weights) if isinstance(rule, GradientDescent) else {}
        return {"weights": weights, **carried}

    def identity(self) -> Mapping[str, Any]:
        algorithm, parts = self.algorithm, dict[str, Any]()
        if algorithm.uses_torch:
            parts |= {"optimizer": self.recipe.description, "settings": self.recipe.settings}
            parts["options"] = self.recipe.options
        if self.model.training_effects or algorithm.uses_torch or is_lazy(self.rows.inputs):
            with recording(), one_thread():
                parts["training_losses"] = self._trial([1]).risks[:1]
            parts["seed"] = str(algorithm.seed)
            # Such as dropout's rate, which may have no effect at the start
            found = _counters(self.model.network.copy())
            parts["layers"] = np.array([v for _, v in sorted(found.items()) if type(v) is float])
        return parts

    def advance(
        self, segment: Segment, splits: Sequence[Split], states: Sequence[RunState]
    ) -> list[SegmentResult]:
        with recording(), one_thread():
            return self._advance(self._group(len(splits)), segment, splits, states)

    def gradient(self, split: Split, weights: Floats) -> Floats:
        with recording(), one_thread():
            group = self._group(1)
            group.load([{"weights": weights}])
            self._backward(group, self.slots([split])(0))
            parts = [torch.zeros_like(w) if w.grad is None else w.grad for w in group.weights]
            return flattened(parts, 1)[0].numpy(force=True).astype(weights.dtype)

    def _advance(
        self, group: Group, segment: Segment, splits: Sequence[Split], states: Sequence[RunState]
    ) -> list[SegmentResult]:
        steps, evaluated, slots = len(segment.step_sizes), segment.offsets, self.slots(splits)
        results = [SegmentResult.blank(steps, len(evaluated), s, self._n_kept) for s in splits]
        group.load(states)
        optimised = [weight for weight in group.weights if weight.requires_grad]
        update = self.recipe.build(group.module, optimised, states) if steps else None
        losses, lengths, place = [], [], 0
        before = flattened(group.weights, group.runs) if splits[0].scored else None
        for offset in range(steps + 1):
            if place < len(evaluated) and evaluated[place] == offset:
                self._evaluate(group, splits, results, place, offset)
                place += 1
            if update is None or offset == steps:
                break
            step = segment.first + offset
            losses.append(self._backward(group, slots(step)))
            update.step(step, float(segment.step_sizes[offset]))
            if before is not None:
                before, move = (after := flattened(group.weights, group.runs)), after - before
                lengths.append((move if move.is_mps else move.double()).norm(dim=1))
        if update is None:
            return [replace(r, state=state) for r, state in zip(results, states, strict=True)]
        batch_losses = np.abs(as_array(torch.stack(losses, dim=1)))
        for run, (weights, carried) in enumerate(zip(group.states(), update.states(), strict=True)):
            result = results[run] = replace(results[run], state={**weights, **carried})
            # Where the risk was not measured, the batch's loss still shows a divergence.
            unscored = np.setdiff1d(np.arange(steps), evaluated if splits[run].scored else [])
            result.risks[unscored] = batch_losses[run, unscored]
            if lengths:
                result.step_lengths[:] = as_array(torch.stack(lengths)[:, run])
            if not np.isfinite(weights["weights"]).all():
                result.step_lengths[-1] = np.inf
        return results

    def _backward(self, group: Group, slots: Slots) -> Tensor:
        for weight in group.weights:
            weight.grad = None
        losses = group.backward(slots)
        if self.algorithm.clip_norm is not None:
            group.clip(self.algorithm.clip_norm)
        return losses

    def slots(self, splits: Sequence[Split]) -> Any:
        """Return the function from a step to its batch. A replacement takes its row's slot."""
        n, algorithm = splits[0].n, self.algorithm
        rows, kept = np.tile(np.arange(n), (len(splits), 1)), np.ones((len(splits), n), bool)
        for run, split in enumerate(splits):
            rows[run, split.left_out[: len(split.added)]] = split.added
            kept[run, split.left_out[len(split.added) :]] = False
        weights = kept * self.rows.weights[rows] * n

        def slots(step: int) -> Slots:
            batch, seed = algorithm.batch(step, n), derive_seed(algorithm.seed, step)
            return Slots(rows[:, batch], kept[:, batch], weights[:, batch] / len(batch), seed)

        return slots

    def _evaluate(
        self,
        group: Group,
        splits: Sequence[Split],
        results: Sequence[SegmentResult],
        place: int,
        offset: int,
    ) -> None:
        rows = self.rows
        scored = [s.trained() if s.scored else s.watched[:0] for s in splits]
        wanted = [np.concatenate([s.watched, t]) for s, t in zip(splits, scored, strict=True)]
        predicted = self._predict(group, wanted)
        for split, trained, result, outputs in zip(splits, scored, results, predicted, strict=True):
            result.predictions[place] = outputs[: split.n_predicted]
            if split.scored and rows.losses_only:
                result.risks[offset] = rows.weights[trained] @ outputs[len(split.watched) :, 0]
                result.largest_slopes[offset] = np.nan
            elif split.scored:
                fitted, targets = outputs[len(split.watched) :], rows.targets[trained]
                with np.errstate(over="ignore", invalid="ignore"):
                    result.risks[offset] = rows.weights[trained] @ rows.loss.value(fitted, targets)
                    result.largest_slopes[offset] = np.abs(rows.loss.first(fitted, targets)).max()

    def _predict(self, group: Group, wanted: Sequence[Indices]) -> list[Floats]:
        """Return each run's outputs at its own rows. Short lists are padded to make one array."""
        n, k = len(self.rows.inputs), self._n_kept
        outputs: list[Floats] = [np.empty((len(rows), k)) for rows in wanted]
        for tested in (False, True):
            places = [np.flatnonzero((rows >= n) == tested) for rows in wanted]
            if longest := max(map(len, places)):
                chosen = [rows[at] - n * tested for rows, at in zip(wanted, places, strict=True)]
                padded = np.array([np.resize(rows, longest) for rows in chosen])
                found = as_array(group.predict(self.shared(tested).table, padded))
                for run, at in enumerate(places):
                    outputs[run][at] = found[run, : len(at)]
        return outputs

    def shared(self, tested: bool = False) -> Shared:
        """Move the rows to the device, once in each process."""
        with self._lock:
            if tested not in self._tables:
                model, rows = self.model, self.rows
                network, inputs = model.network, rows.test_inputs if tested else rows.inputs
                assert inputs is not None
                table = Table(network, model.read(inputs)[0].layout, inputs, self._frozen)
                table.losses_from = len(rows.inputs) * tested if rows.losses_only else None
                loss = DeviceLoss(rows.loss, rows.targets, network)
                optimised, frozen = self.recipe.optimised, self._frozen
                self._tables[tested] = Shared(network, model.layout, table, loss, optimised, frozen)
            return self._tables[tested]

    def _group(self, runs: int) -> Group:
        """Return this thread's group of that size, since copying a module is slow."""
        groups: dict[int, Group] = vars(self._local).setdefault("groups", {})
        if runs not in groups:
            groups[runs] = OneRun(self.shared()) if runs == 1 else Stack(self.shared(), runs)
        return groups[runs]

    def _find_frozen_part(self) -> FrozenPart | None:
        """A Dataset's rows may be augmented, and are too many to keep, so they have no features."""
        network, rows = self.model.network, self.rows
        tables = [rows.inputs] if rows.test_inputs is None else [rows.inputs, rows.test_inputs]
        if any(map(is_lazy, tables)) or len(rows.inputs) < 3:
            return None
        module = network.copy(self.recipe.optimised)
        sample = rows.inputs[:: -(-len(rows.inputs) // _PROBED_ROWS)]
        frozen = FrozenPart(network, module, network.batch(sample), len(sample))
        on_gpu = network.device.type == "cuda"
        free = torch.cuda.mem_get_info(network.device)[0] if on_gpu else available_bytes()
        # Joining the chunks takes twice the features' size.
        return frozen if frozen.names and 4 * frozen.row_bytes * len(rows.targets) < free else None

    def _split(self) -> Split:
        """Return a run on the first few rows, for a trial."""
        n = min(_PROBED_ROWS, len(self.rows.inputs))
        return Split(n, watched=np.arange(n), scored=False)

    def _trial(self, lengths: Sequence[int]) -> SegmentResult:
        """Take a few steps in segments of these lengths, each in a new module."""
        first = 0
        state = self.initial_state(self.model.parameters.astype(self.model.precision))
        for length in lengths:
            segment = Segment(first, np.full(length, 1e-4), np.array([length]))
            (result,) = self._advance(OneRun(self.shared()), segment, [self._split()], [state])
            first, state = first + length, result.state
        return result

    def _require_no_hidden_state(self) -> None:
        """Refuse state that a run's weights, buffers and optimiser do not carry between rounds."""
        if self._steps < 2:
            return
        group, slots, seen = OneRun(self.shared()), self.slots([self._split()])(0), []
        for _ in range(2):
            group.backward(slots)
            seen.append(_counters(group.module))
        counting = [name for name, value in seen[0].items() if abs(seen[1][name] - value) > 1e-6]
        whole, cut = (self._trial(parts).predictions for parts in ([2], [1, 1]))
        if self.model.network.device.type == "cpu":  # one thread repeats itself to the last digit
            same = np.allclose(whole, cut, 0, 1e-5 * np.abs(whole).max(), True)
        else:
            same = agree(whole, cut, torch.float32)
        if counting or not same:
            where = f"in the plain attribute {counting[0]}" if counting else "somewhere"
            raise InputError(
                f"The module or the optimiser keeps state {where}, which cannot be shared or "
                "restored. Keep it in a buffer or in optimizer.state, and draw noise from the "
                f"global generators. {OWN_LOOP}"
            )

    def _require_separate_slots(self) -> None:
        """Show by experiment that what stands in a left-out row's slot affects nothing."""
        training, dtype = self.model.layout.training, self.model.network.dtype
        if training.random and (n := self._split().n) > 2:
            kept, seen = np.arange(n)[None] != 1, []
            for stand_in in (0, -1):
                group = OneRun(self.shared())
                group.backward(Slots(np.arange(n)[None], kept, kept / n, 0), stand_in)
                gradients = [w.grad for w in group.weights if w.grad is not None]
                parts = [flattened(gradients or group.weights, 1), *group.buffers().values()]
                seen.append([as_array(part) for part in parts])
            if not all(agree(one, other, dtype) for one, other in zip(*seen, strict=True)):
                raise InputError(
                    "The module's noise needs every slot of a batch filled, but it mixes the rows "
                    "other than in a BatchNorm layer, or its draws depend on them, as RReLU's do. "
                    "A left-out row's slot would affect the rest. Replace that layer. " + OWN_LOOP
                )

    def _stack_size(self) -> int:
        """Choose by size and never by a clock, since the choice changes the rounding."""
        network, layout, n = self.model.network, self.model.layout, len(self.rows.inputs)
        place = "cpu" if network.device.type == "cpu" else "device"
        rows = min(n, self.algorithm.batch_size or n)
        each = 4 * network.parameter_bytes + rows * layout.row_bytes
        size = min(_MOST_STACKED, _STACK_BYTES[place] // each)
        small = each <= _STACKED_RUN_BYTES[place] and rows <= layout.chunk_rows
        plain = self._frozen is None and not self.rows.losses_only
        return size if small and plain and self.recipe.stackable and network.stackable else 1


def _counters(module: nn.Module) -> dict[str, float]:
    """Return the single numbers in the layers' plain attributes, by name."""
    return {
        f"{prefix}.{name}".lstrip("."): value.item() if isinstance(value, Tensor) else value
        for prefix, layer in module.named_modules()
        for name, value in vars(layer).items()
        if type(value) in (int, float) or (isinstance(value, Tensor) and value.numel() == 1)
    }
