"""The user's loss on the probe batches, at a private copy of the module as it is now.

The risk is Σ_b (rows of batch b / all rows)·loss_function(batch b). The function is called on whole
batches, as the user's loop calls it, because a mean with class weights or ignored targets is not a
mean of single rows' losses.
"""

import copy
from collections.abc import Callable, Iterator
from itertools import chain, groupby, islice, starmap

import numpy as np
import torch
from torch import Tensor, nn

from stablegd.backends.pytorch.entry import from_torch
from stablegd.backends.pytorch.loss import TorchLoss
from stablegd.backends.pytorch.model import TorchModel
from stablegd.base.arrays import Floats
from stablegd.base.errors import InputError
from stablegd.base.rows import Packed, form_of
from stablegd.models.protocol import Operator
from stablegd.monitor.probe import Batch
from stablegd.spectrum.hessian import sum_of

LossFunction = Callable[[Tensor, Tensor], Tensor]

# Graphs are kept for this much of the forward pass, and built anew in each product for the rest.
_KEPT_BYTES = 256 << 20
# Batches are joined until one forward pass keeps this much.
_PIECE_BYTES = 8 << 20


class Snapshot:
    """Use it inside `recording`. A FloatingPointError from it means that training has diverged."""

    def __init__(
        self,
        module: nn.Module,
        optimiser: torch.optim.Optimizer,
        loss_function: LossFunction,
        probe: list[Batch],
    ) -> None:
        self._rows = sum(len(batch.inputs) for batch in probe)
        # Rows are cut between batches, below, and so the adapter must not cut them again.
        self.model = from_torch(_private_copy(module, optimiser), chunk_rows=self._rows)
        if isinstance(loss_function, nn.Module):
            network = self.model.network
            loss_function = copy.deepcopy(loss_function).to(network.device, network.dtype)
        self._pieces = list(_pieces(self.model, loss_function, probe))

    def loss(self) -> float:
        total = 0.0
        for model, inputs, loss in self._pieces:
            outputs = model.predict(inputs).reshape(len(inputs), -1)
            total += float(loss.value(outputs, np.zeros((len(inputs), 1))).sum())
        return total / self._rows

    def hessian_operator(self) -> Operator:
        def operator_of(model: TorchModel, inputs: Packed, loss: TorchLoss) -> Operator:
            n = len(inputs)
            return model.hessian_operator(inputs, np.zeros(n), loss, np.full(n, 1 / self._rows))

        sizes = [len(x) * m.layout.row_bytes + m.parameters.nbytes for m, x, _ in self._pieces]
        room = 1 if len(sizes) == 1 else int((np.cumsum(sizes) <= _KEPT_BYTES).sum())
        kept = [operator_of(*piece) for piece in self._pieces[:room]]
        whole = sum_of(lambda: chain(kept, starmap(operator_of, self._pieces[room:])))

        def product(direction: Floats) -> Floats:
            total = whole(direction)
            if not np.isfinite(np.linalg.norm(total)):
                raise FloatingPointError("The Hessian is not finite.")
            return total

        return product


def _private_copy(module: nn.Module, optimiser: torch.optim.Optimizer) -> nn.Module:
    """Copy the module into evaluation mode, and freeze whatever the optimiser does not update."""
    module = getattr(module, "_orig_mod", module)  # inside torch.compile
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _private_copy(module.module, optimiser)
    # deepcopy refuses a tensor with a history, such as an output kept from the last forward pass.
    detached = {
        id(value): value.detach().clone()
        for layer in module.modules()
        for value in [*vars(layer).values(), *layer.buffers(recurse=False)]
        if isinstance(value, Tensor) and not value.is_leaf
    }
    try:
        duplicate = copy.deepcopy(module, detached)
    except (RuntimeError, TypeError) as error:
        raise InputError(
            f"The module cannot be copied ({error}). Remove whatever copy.deepcopy refuses."
        ) from error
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
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
            layer.sparse = False  # the same gradient, in a form that has a derivative
    if any(weight.dtype in (torch.float16, torch.bfloat16) for weight in duplicate.parameters()):
        duplicate.float()
    duplicate.eval()
    return duplicate


def _pieces(
    model: TorchModel, loss_function: LossFunction, probe: list[Batch]
) -> Iterator[tuple[TorchModel, Packed, TorchLoss]]:
    """Join batches of like rows, since each pass has a fixed cost."""
    for _, group in groupby(probe, lambda batch: form_of(batch.inputs)):
        alike = list(group)
        shaped, _ = model.read(alike[0].inputs)
        longest = max(len(batch.inputs) for batch in alike)
        count = max(1, _PIECE_BYTES // (longest * shaped.layout.row_bytes))
        waiting = iter(alike)
        while joined := list(islice(waiting, count)):
            inputs = np.concatenate([batch.inputs for batch in joined])
            yield shaped, inputs, _loss_by_batch(shaped, loss_function, joined)


def _loss_by_batch(model: TorchModel, function: LossFunction, batches: list[Batch]) -> TorchLoss:
    """Give every row its batch's loss. The targets are built in, so those passed are ignored."""
    dtype, device = model.network.dtype, model.network.device
    targets = [y.to(device, dtype if y.is_floating_point() else None) for _, y in batches]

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
