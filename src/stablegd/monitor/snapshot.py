"""The user's loss on the probe batches, at a private copy of the module as it is now.

The risk is Σ_b (rows of batch b / all rows)·loss_function(batch b). The function is called on whole
batches, as the user's loop calls it, because a mean with class weights or ignored targets is not a
mean of single rows' losses. With BatchNorm in training, each batch has its own statistics.
"""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_map_only

from stablegd.backends.pytorch.copying import private_copy
from stablegd.backends.pytorch.entry import from_torch
from stablegd.backends.pytorch.loss import TorchLoss
from stablegd.backends.pytorch.model import TorchModel
from stablegd.backends.pytorch.network import as_array
from stablegd.base.arrays import Floats
from stablegd.base.errors import InputError
from stablegd.base.rows import Packed, form_of
from stablegd.models.protocol import Operator
from stablegd.monitor.modes import norm_layers
from stablegd.monitor.probe import Batch, StepLoss
from stablegd.spectrum.risk import graph_bytes, sum_of_parts, uses_batch

LossFunction = Callable[[Tensor, Tensor], Tensor]

# Graphs are kept for this much of the forward pass, and built anew in each product for the rest.
_KEPT_BYTES = 256 << 20
# Batches are joined until one forward pass keeps this much.
_PIECE_BYTES = 8 << 20


class Snapshot:
    """Use it inside `recording`. A FloatingPointError from it means that training has diverged.

    Args:
        in_training: For each of `norm_layers`, whether it uses batch statistics.
        layouts: What the adapter's checks have found, which is kept here for the next snapshot.

    Attributes:
        model: The copy. Only what the optimiser updates is trained.
        weights: The user's own parameters that make up `model.parameters`, by name and in order.
    """

    def __init__(
        self,
        module: nn.Module,
        optimiser: torch.optim.Optimizer,
        loss_function: LossFunction | StepLoss,
        probe: list[Any],
        in_training: Sequence[bool],
        layouts: dict[object, dict[object, Any]],
    ) -> None:
        duplicate = _private_copy(module, optimiser, in_training)
        pairs = zip(duplicate.named_parameters(), module.parameters(), strict=True)
        self.weights = {name: original for (name, own), original in pairs if own.requires_grad}
        if isinstance(loss_function, StepLoss):
            duplicate, rows = _BatchLosses(duplicate, loss_function, probe), 1
        else:
            rows = sum(len(batch.inputs) for batch in probe)
        # Rows are cut between batches, below, and so the adapter must not cut them again.
        self._module, self.model = duplicate, from_torch(duplicate, chunk_rows=rows)
        network = self.model.network
        # The checks are repeated only if the layers, their modes or the trained weights change.
        kinds = [type(layer).__name__ for layer in duplicate.modules()]
        shapes = [(name, weight.shape) for name, weight in self.weights.items()]
        network.layouts = layouts.setdefault((*kinds, *in_training, *shapes, network.dtype), {})
        if isinstance(loss_function, StepLoss):
            self._pieces = list(_step_pieces(self.model, probe))
            return
        for batch in probe:
            network.note_key_order(batch.keys)
        if isinstance(loss_function, nn.Module):
            loss_function = copy.deepcopy(loss_function).to(network.device, network.dtype)
        self._pieces = list(_pieces(self.model, loss_function, probe, 1 / rows))

    @property
    def batch_statistics(self) -> bool:
        """Whether some layer normalises by its batch."""
        return self._pieces[0].model.layout.training.mixes_rows

    def loss(self) -> float:
        total = 0.0
        for model, inputs, loss, share, _ in self._pieces:
            # `predict` would use the running statistics.
            outputs = as_array(model.network.call(self._module, model.network.batch(inputs)))
            outputs = outputs.reshape(len(inputs), -1)
            total += share * float(loss.value(outputs, np.zeros((len(inputs), 1))).sum())
        return total

    def hessian_operator(self) -> Operator:
        makers = [
            partial(model.hessian_operator, x, np.zeros(len(x)), loss, np.full(len(x), share))
            for model, x, loss, share, _ in self._pieces
        ]
        whole = sum_of_parts(makers, [piece.graph_bytes for piece in self._pieces], _KEPT_BYTES)

        def product(direction: Floats) -> Floats:
            total = whole(direction)
            if not np.isfinite(np.linalg.norm(total)):
                raise FloatingPointError("The Hessian is not finite.")
            return total

        return product


class _Piece(NamedTuple):
    """The rows of one forward pass. Each has the weight `share` in the risk."""

    model: TorchModel
    inputs: Packed
    loss: TorchLoss
    share: float
    graph_bytes: float


class _BatchLosses(nn.Module):
    """A framework's step as a module, whose rows are batch numbers and whose outputs are losses.

    So the adapter's checks and products serve a loss that has no value for a single row.
    """

    def __init__(self, module: nn.Module, loss: StepLoss, probe: list[tuple[Any, int]]) -> None:
        super().__init__()
        self.module, self.training = module, False

        # Copies of this module share a function, and so do not copy the batches or the trainer.
        def loss_of(module: nn.Module, number: int) -> Tensor:
            dtype = next(weight.dtype for weight in module.parameters() if weight.requires_grad)
            batch = tree_map_only(
                Tensor,
                lambda part: part.to(dtype) if part.is_floating_point() else part,
                copy.deepcopy(probe[number][0]),
            )
            value = loss.compute(module, batch)
            if not isinstance(value, Tensor) or value.numel() != 1 or not value.requires_grad:
                raise TypeError("the step must return its loss, as one number with a gradient")
            return value.reshape(())

        self._loss_of = loss_of

    def forward(self, numbers: Tensor) -> Tensor:
        wanted = [int(number) for number in numbers.flatten()]
        with torch.enable_grad():
            losses = {number: self._loss_of(self.module, number) for number in set(wanted)}
        return torch.stack([losses[number] for number in wanted])


class _LocalBatchNorm(_BatchNorm):
    """SyncBatchNorm on one process's rows. Waiting for the others would hang."""

    def _check_input_dim(self, input: Tensor) -> None:
        pass


def plain_module(module: nn.Module) -> nn.Module:
    """Return the module inside torch.compile and the data-parallel wrappers."""
    module = getattr(module, "_orig_mod", module)
    parallel = isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel)
    return plain_module(module.get_submodule("module")) if parallel else module


def _private_copy(
    module: nn.Module, optimiser: torch.optim.Optimizer, in_training: Sequence[bool]
) -> nn.Module:
    """Copy the module with only some normalisation in training, and freeze what is not updated."""
    duplicate = private_copy(module)
    updated = {id(weight) for group in optimiser.param_groups for weight in group["params"]}
    if not any(id(weight) in updated for weight in module.parameters()):
        raise InputError("The optimiser updates none of the module's parameters. Pass its own.")
    for original, weight in zip(module.parameters(), duplicate.parameters(), strict=True):
        if nn.parameter.is_lazy(weight):
            continue  # from_torch says what to do
        weight.requires_grad_(original.requires_grad and id(original) in updated)
        if not weight.isfinite().all():
            raise FloatingPointError("A parameter is not finite.")
    for layer in duplicate.modules():
        layer.training = False
        if isinstance(layer, nn.SyncBatchNorm):
            layer.__class__ = _LocalBatchNorm  # type: ignore[assignment]
        if "_original_forward" in vars(layer):  # accelerate wraps it in autocast
            vars(layer)["forward"] = vars(layer).pop("_original_forward")
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
            layer.sparse = False  # the same gradient, in a form that has a derivative
    if any(weight.dtype in (torch.float16, torch.bfloat16) for weight in duplicate.parameters()):
        duplicate.float()
    for layer, training in zip(norm_layers(duplicate), in_training, strict=True):
        layer.training = training
    return duplicate


def _pieces(
    model: TorchModel, loss_function: LossFunction, probe: list[Batch], share: float
) -> Iterator[_Piece]:
    """Join batches of like rows where that changes nothing, since each pass has a fixed cost."""
    for _, group in groupby(probe, lambda batch: form_of(batch.inputs)):
        alike = list(group)
        shaped, _ = model.read(alike[0].inputs)
        longest = max(len(batch.inputs) for batch in alike)
        fitting = max(1, _PIECE_BYTES // (longest * shaped.layout.row_bytes))
        count = 1 if uses_batch(shaped) else fitting
        waiting = iter(alike)
        while joined := list(islice(waiting, count)):
            inputs = np.concatenate([batch.inputs for batch in joined])
            loss = _loss_by_batch(shaped, loss_function, joined)
            size = graph_bytes(shaped, len(inputs))
            yield _Piece(shaped, shaped.read(inputs)[1], loss, share, size)


def _step_pieces(model: TorchModel, probe: list[tuple[Any, int]]) -> Iterator[_Piece]:
    rows, network = sum(length for _, length in probe), model.network
    loss = TorchLoss(
        lambda outputs, _: outputs, target_shape=(), dtype=network.dtype, device=str(network.device)
    )
    for number, (_, length) in enumerate(probe):
        # The size of a batch's graph is not known, so none is kept.
        yield _Piece(*model.read(np.array([number])), loss, length / rows, math.inf)


def _loss_by_batch(model: TorchModel, function: LossFunction, batches: list[Batch]) -> TorchLoss:
    """Give every row its batch's loss. The targets are built in, so those passed are ignored."""
    dtype, device = model.network.dtype, model.network.device
    targets = [y.to(device, dtype if y.is_floating_point() else None) for _, y, _ in batches]

    def by_row(outputs: Tensor, _: Tensor) -> Tensor:
        losses = []
        for part, y in zip(torch.split(outputs, [len(y) for y in targets]), targets, strict=True):
            loss = function(part.clone(), y.clone())
            if not isinstance(loss, Tensor) or loss.numel() != 1:
                raise TypeError("it must return the batch's mean, as a tensor of one number")
            if part.requires_grad and not loss.requires_grad:
                raise TypeError("it has no gradient in the outputs")
            losses.append(loss.reshape(1).expand(len(y)))
        return torch.cat(losses)

    shape = model.layout.output_shape
    return TorchLoss(by_row, output_shape=shape, target_shape=(), dtype=dtype, device=str(device))
