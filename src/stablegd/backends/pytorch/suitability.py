"""What a module must be, as far as that can be told without running it."""

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from stablegd.base.errors import InputError

RANDOM = (
    "so two runs would differ by their noise as well as by their rows, and the loss would have no "
    "one Hessian. Call module.eval() first, or remove the noise."
)
COUPLED = (
    "so a row's output depends on the other rows of its batch. A row then has no loss of its own, "
    "and the result would depend on the chunks."
)


def require_suitable(module: object) -> None:
    """Refuse what is not a module with trained parameters, and layers known to be unsuitable."""
    if not isinstance(module, nn.Module):
        raise InputError(f"Expected a torch.nn.Module, but got {type(module).__name__}. Pass one.")
    if isinstance(module, torch.jit.ScriptModule | nn.DataParallel):
        raise InputError(f"The module is a {type(module).__name__}. Pass the plain one inside it.")
    trained = [weight for weight in module.parameters() if weight.requires_grad]
    if any(isinstance(weight, nn.UninitializedParameter) for weight in trained):
        raise InputError("The module has lazy layers with no weights yet. Run it on a batch first.")
    if not sum(weight.numel() for weight in trained):
        raise InputError("The module has no parameter to train. Set requires_grad on at least one.")
    kinds = sorted({f"{weight.dtype} on {weight.device}" for weight in trained})
    usable = trained[0].dtype in (torch.float32, torch.float64) and not trained[0].is_meta
    if len(kinds) > 1 or not usable:
        raise InputError(
            f"The trained parameters are {' and '.join(kinds)}. Put them all on one real device, "
            "and call module.float() or module.double()."
        )
    for name, layer in module.named_modules():
        where = f"{type(layer).__name__} {name!r}" if name else type(layer).__name__
        if isinstance(layer, _BatchNorm) and (layer.training or layer.running_mean is None):
            remedy = "Use" if layer.running_mean is None else "Call module.eval() first, or use"
            raise InputError(
                f"The module's {where} uses the batch's statistics, {COUPLED} "
                f"{remedy} GroupNorm or LayerNorm."
            )
        if layer.training and _dropout_rate(layer):
            raise InputError(f"The module's {where} applies dropout in training mode, {RANDOM}")
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and (
            layer.sparse or layer.max_norm is not None or layer.scale_grad_by_freq
        ):
            raise InputError(
                f"The module's {where} alters its weights or their gradient. Build it without "
                "sparse, max_norm and scale_grad_by_freq."
            )


def _dropout_rate(layer: nn.Module) -> float:
    if isinstance(layer, _DropoutNd):
        return layer.p
    return layer.dropout if isinstance(layer, nn.MultiheadAttention) else 0.0
