"""The user's loss on the probe batches, at a private copy of the module as it is now.

The risk is Σ_b (rows of batch b / all rows)·loss_function(batch b). The function is called on whole
batches, as the user's loop calls it, because a mean with class weights or ignored targets is not a
mean of single rows' losses. With BatchNorm in training, each batch has its own statistics.
"""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import groupby
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from stablegd.backends.pytorch import settings
from stablegd.backends.pytorch.derivative_check import Subject, is_wrong
from stablegd.backends.pytorch.entry import from_torch
from stablegd.backends.pytorch.isolation import require_self_contained
from stablegd.backends.pytorch.network import as_array, gradients, joined, pull_back, split_like
from stablegd.backends.pytorch.probe import agree, kinks_behind, require_derivatives
from stablegd.base.arrays import Floats
from stablegd.base.errors import InputError
from stablegd.base.rows import form_of
from stablegd.models.protocol import Operator
from stablegd.monitor.isolation import Alone, forked_generators, measurable_copy
from stablegd.monitor.probe import Batch, Loader, StepLoss, draw_probe

# Computes the loss of some batches, each times its number of rows
Part = Callable[[], Tensor]

# Graphs are kept for this much of the forward pass, and built anew in each product for the rest.
_KEPT_BYTES = 256 << 20
# Batches are joined until one forward pass keeps this much.
_PART_BYTES = 8 << 20


class Snapshot(NamedTuple):
    """`weights` are the user's own parameters that `hessian` covers, by name and in order."""

    loss: float
    hessian: Operator
    weights: dict[str, nn.Parameter]
    precision: np.dtype[Any]
    batch_statistics: bool


class Risk:
    """The mean loss on the probe rows, as a function of the parameters that are updated."""

    def __init__(
        self, module: Any, optimiser: Any, loss: Any, loader: Loader | None, rows: int, seed: int
    ) -> None:
        order = "Pass the module, its optimiser, the loss function and the loader, in that order."
        if not isinstance(module, nn.Module):
            raise InputError(f"The module is a {type(module).__name__}. {order}")
        if not hasattr(optimiser, "param_groups"):
            raise InputError(f"The optimiser is a {type(optimiser).__name__}. {order}")
        if isinstance(loss, type) or not (callable(loss) or isinstance(loss, StepLoss)):
            raise InputError(
                f"The loss function is {loss!r}. Pass the one that your loop calls, such as "
                "torch.nn.CrossEntropyLoss()."
            )
        if (how := getattr(loss, "reduction", None)) in ("sum", "none"):
            raise InputError(f"The loss has reduction={how!r}. Pass one with reduction='mean'.")
        if loader is None:
            raise InputError("The loader is missing. Pass your DataLoader, or a list of batches.")
        self._module, self._optimiser, self._loss = _plain(module), optimiser, loss
        self.reruns_step = isinstance(loss, StepLoss)
        self.before_step()
        with settings.recording():
            step = loss if self.reruns_step else None
            self._probe = draw_probe(loader, rows, seed, bool(self._statistics), step)
        self._rows = sum(batch[1] if step else len(batch.inputs) for batch in self._probe)
        self._checked: dict[object, dict[object, Any]] = {}

    def before_step(self) -> None:
        """Note the running statistics, ahead of the step that will be measured."""
        norms = (layer for layer in self._module.modules() if isinstance(layer, _NormBase))
        self._statistics = {layer: [x.clone() for x in layer.buffers()] for layer in norms}

    def _trains(self, layer: _NormBase) -> bool:
        """The flag alone would mislead while the user validates."""
        pairs = zip(self._statistics.get(layer, ()), layer.buffers(), strict=False)
        return layer.training or not all(torch.equal(old.to(now), now) for old, now in pairs)

    @contextmanager
    def snapshot(self) -> Iterator[Snapshot]:
        """Take products inside this context. A FloatingPointError means that training diverged."""
        with forked_generators(0, self._loss), settings.recording(), ExitStack() as stack:
            if torch.distributed.is_available() and torch.distributed.is_initialized():
                stack.enter_context(Alone())  # type: ignore[no-untyped-call]
            module = measurable_copy(self._module, self._optimiser, self._trains)
            pairs = zip(module.named_parameters(), self._module.parameters(), strict=True)
            weights = {name: original for (name, own), original in pairs if own.requires_grad}
            first = _trained(module)[0]
            # The checks are repeated only if the layers, their modes or the trained weights change.
            kinds = [(type(layer).__name__, layer.training) for layer in module.modules()]
            shapes = [(name, weight.shape) for name, weight in weights.items()]
            checked = self._checked.setdefault((*kinds, *shapes, first.dtype), {})
            with settings.for_curvature, settings.plain_recurrence(module, first.device):
                read = self._step_parts if self.reruns_step else self._output_parts
                loss, hessian = _differentiated(list(read(module, checked)), module, self._rows)
                norms = any(isinstance(x, _BatchNorm) and x.training for x in module.modules())
                yield Snapshot(loss, hessian, weights, np.dtype(f"f{first.itemsize}"), norms)

    def _output_parts(self, module: nn.Module, checked: dict[object, Any]) -> Iterator[Part]:
        """Join batches of like rows where that changes nothing, as each pass has a fixed cost."""
        model, function = from_torch(module), self._loss
        network, dtype = model.network, model.network.dtype
        network.layouts = checked
        if isinstance(function, nn.Module):
            function = copy.deepcopy(function).to(network.device, dtype)

        def part(batches: list[Batch]) -> Tensor:
            _, rows = model.read(np.concatenate([batch.inputs for batch in batches]))
            outputs = network.call(module, network.batch(rows))
            if outputs.isnan().any():  # some losses refuse it
                raise FloatingPointError("An output is not a number.")
            targets = [_own(batch.targets, dtype).to(network.device) for batch in batches]
            pairs = zip(torch.split(outputs, [len(y) for y in targets]), targets, strict=True)
            return torch.stack([len(y) * _one(function(f.clone(), y)) for f, y in pairs]).sum()

        for _, group in groupby(self._probe, lambda batch: form_of(batch.inputs)):
            alike = list(group)
            network.note_key_order(alike[0].keys)
            shaped, rows = model.read(alike[0].inputs)
            layout, mode = shaped.layout, shaped.layout.training
            require_derivatives(2, network, layout, model.parameters, rows, mode.normalises)
            largest = max(len(batch.inputs) for batch in alike) * layout.row_bytes
            count = 1 if mode.uses_batch else max(1, _PART_BYTES // largest)
            yield from (partial(part, alike[at : at + count]) for at in range(0, len(alike), count))

    def _step_parts(self, module: nn.Module, checked: dict[object, Any]) -> Iterator[Part]:
        def part(module: nn.Module, batch: Any, rows: int) -> Tensor:
            return rows * _one(self._loss.compute(module, _own(batch, _trained(module)[0].dtype)))

        if not checked:
            trial = measurable_copy(self._module, self._optimiser, self._trains)
            _check_step(partial(part, trial, *self._probe[0]), trial, self._module)
            checked["step"] = True
        return (partial(part, module, *pair) for pair in self._probe)


def _differentiated(parts: list[Part], module: nn.Module, rows: int) -> tuple[float, Operator]:
    """Return the parts' sum over `rows`, and its Hessian.

    A graph that is not kept is freed by a pass through it, since a step may store its outputs.
    """
    weights, total, room = _trained(module), 0.0, _KEPT_BYTES
    kept: dict[int, list[Tensor]] = {}
    saved: dict[int, int] = {}

    def run(number: int) -> Tensor:
        with settings.seeded(number, weights[0].device):  # the same noise in every product
            return parts[number]() / rows

    def note(tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided:
            saved.setdefault(tensor.data_ptr(), tensor.nbytes)
        return tensor.detach()

    for number in range(len(parts)):
        saved = {x.data_ptr(): x.nbytes * x.requires_grad for x in module.parameters()}
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            loss = run(number)
        if not math.isfinite(total := total + loss.item()):
            raise FloatingPointError("The loss is not finite.")
        if (room := room - sum(saved.values())) >= 0 or len(parts) == 1:
            kept[number] = pull_back([loss], weights, [torch.ones_like(loss)], differentiable=True)
        else:
            gradients([loss], weights, [None])

    def product(direction: Floats) -> Floats:
        slopes = split_like(weights[0].new_tensor(direction), weights)
        result = sum(joined(pull_back(graph, weights, slopes)) for graph in kept.values())
        for loss in map(run, range(len(kept), len(parts))):
            graph = pull_back([loss], weights, [torch.ones_like(loss)], differentiable=True)
            result += joined(pull_back(graph, weights, slopes))
            gradients([loss], weights, [None])
        if not np.isfinite(np.linalg.norm(result)):
            raise FloatingPointError("The Hessian is not finite.")
        return np.asarray(result)

    return total, product


def _check_step(loss: Part, trial: nn.Module, original: nn.Module) -> None:
    """Refuse a step that is not a fixed function of its module, with true derivatives."""
    device, dtype = _trained(trial)[0].device, _trained(trial)[0].dtype

    def outputs(*_: object) -> Tensor:
        with settings.seeded(0, device):
            return loss()

    originals = WeakIdKeyDictionary(dict.fromkeys(original.parameters()))
    network: Any = SimpleNamespace(call=outputs, device=device, originals=originals)
    # The step may change its module's other tensors, such as a metric's.
    held = [x for layer in trial.modules() for x in vars(layer).values() if isinstance(x, Tensor)]
    require_self_contained(network, trial, {"held": held})
    if not agree(as_array(first := outputs()), as_array(outputs()), dtype):
        raise InputError("The step gives another loss each time that it is run on one batch.")

    def subject_in(dtype: torch.dtype) -> Subject:
        return trial.to(dtype), outputs

    if any(is_wrong(order, subject_in, dtype, not kinks_behind(first)) for order in (1, 2)):
        raise InputError(
            "PyTorch's derivatives of the step's loss are not those of its values. That comes of "
            "detach, a custom autograd.Function, or a metric that is summed over processes."
        )


def _trained(module: nn.Module) -> list[Tensor]:
    return [weight for weight in module.parameters() if weight.requires_grad]


def _own(batch: Any, dtype: torch.dtype) -> Any:
    """Return a copy that may be changed in place, with its floats in this dtype."""
    batch = copy.deepcopy(batch)
    return tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, batch)


def _one(loss: object) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise InputError("The loss must be the batch's mean, as a tensor of one number.")
    if not loss.requires_grad:
        raise InputError("The loss has no gradient. Write it with differentiable operations.")
    return loss.reshape(())


def _plain(module: nn.Module) -> nn.Module:
    """Return the module inside torch.compile and the data-parallel wrappers."""
    module = getattr(module, "_orig_mod", module)
    parallel = isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel)
    return _plain(module.get_submodule("module")) if parallel else module
