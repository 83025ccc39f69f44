"""The ways in to the adapter, which import PyTorch only when they are called."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from stablegd.base.arrays import as_count

if TYPE_CHECKING:
    from torch import nn

    from stablegd.backends.pytorch.model import TorchModel
    from stablegd.models.losses import Loss


def require_torch() -> None:
    """Say how to install PyTorch if it is missing."""
    try:
        import torch  # noqa: F401
    except ImportError as error:
        raise ImportError(
            "This needs PyTorch. Install it with: pip install 'stablegd[torch]'"
        ) from error


def from_torch(module: "nn.Module", *, chunk_rows: int | None = None) -> "TorchModel":
    """Make a model of a private copy of a PyTorch module. The module itself is never changed.

    The trained parameters are those with `requires_grad`. The work is done on the module's device
    and in its dtype. docs/pytorch.md lists the forms of data and the losses that it takes.

    Args:
        chunk_rows: The most rows in one forward pass. The default keeps the activations of a pass
            to about 8 MB on a CPU, or more for a large module.

    Raises:
        InputError: The module is not a fixed function of one row, as with dropout or BatchNorm in
            training mode.
    """
    require_torch()
    from stablegd.backends.pytorch.model import TorchModel
    from stablegd.backends.pytorch.network import Network

    network = Network(module, None if chunk_rows is None else as_count(chunk_rows, "chunk_rows"))
    return TorchModel(network, network.start())


def torch_loss(function: Callable[..., Any]) -> "Loss":
    """Make a loss of a PyTorch function of (outputs, targets)."""
    require_torch()
    from stablegd.backends.pytorch.loss import TorchLoss

    return TorchLoss.of(function)
