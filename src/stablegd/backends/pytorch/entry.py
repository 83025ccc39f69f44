"""The way in to the adapter, which imports PyTorch only when it is called."""

from __future__ import annotations

from typing import TYPE_CHECKING

from stablegd.base.arrays import as_count, require_torch
from stablegd.models.losses import Loss, LossLike, as_loss, is_function

if TYPE_CHECKING:
    from torch import nn

    from stablegd.backends.pytorch.model import TorchModel


def from_torch(module: nn.Module, *, chunk_rows: int | None = None) -> TorchModel:
    """Make a model of a private copy of a PyTorch module. The module itself is never changed.

    The trained parameters are those with `requires_grad`. The work is done on the module's device
    and in its dtype, without `torch.compile`. Each layer trains in the mode that it is in now, and
    predicts in evaluation mode. Derivatives are checked against finite differences when rows are
    first seen. A module that fails the check still trains as it would in a plain loop, but its
    curvature is refused.

    Args:
        module: Its forward pass takes a batch of rows, and returns one tensor, or a dict or an
            object with `logits`.
        chunk_rows: The most rows in one forward pass. The default keeps the activations of a pass
            to about 8 MB on a CPU, or more for a large module.

    Raises:
        InputError: The module cannot be copied, or has nothing to train.
    """
    require_torch()
    from stablegd.backends.pytorch.model import TorchModel
    from stablegd.backends.pytorch.network import Network
    from stablegd.backends.pytorch.probe import require_suitable

    require_suitable(module)
    network = Network(module, None if chunk_rows is None else as_count(chunk_rows, "chunk_rows"))
    return TorchModel(network, network.start())


def any_loss(loss: LossLike) -> Loss:
    """Return the loss of that name or of that PyTorch function, or the loss itself."""
    if not is_function(loss):
        return as_loss(loss)
    require_torch()
    from stablegd.backends.pytorch.loss import TorchLoss

    return TorchLoss.of(loss)
