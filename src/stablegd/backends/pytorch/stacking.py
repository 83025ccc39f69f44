"""Which modules may run as a stack under `vmap`. Any other runs as it would in a plain loop."""

from torch import nn

from stablegd.backends.pytorch.built_in import LinearModule, ThreeLayerModule, TwoLayerModule

# Each is a function of one row and its own weights alone, with autograd's own gradient.
_SAFE = {
    *(LinearModule, TwoLayerModule, ThreeLayerModule),
    *(nn.Sequential, nn.Identity, nn.Flatten, nn.Linear, nn.LayerNorm, nn.Dropout),
    *(nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Softplus, nn.Tanh, nn.Sigmoid),
}


def is_stackable(module: nn.Module) -> bool:
    """Say whether it is made of those layers alone, with no hook, buffer or method of its own."""
    for layer in module.modules():
        added = (callable(v) or (k.endswith("hooks") and v) for k, v in vars(layer).items())
        if type(layer) not in _SAFE or layer._buffers or any(added):
            return False
    return not any(weight._backward_hooks for weight in module.parameters())
