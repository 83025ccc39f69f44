"""The built-in models as PyTorch modules, in float64, with their parameters in the same order."""

import torch
from torch import Tensor, nn

from stablegd.base.arrays import Floats


class LinearModule(nn.Module):
    """A `LinearModel`."""

    def __init__(self, coefficients: Floats) -> None:
        super().__init__()
        self.coefficients = _parameter(coefficients)

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs @ self.coefficients


class TwoLayerModule(nn.Module):
    """A `TwoLayerNet`. An output layer that is not trained has no `requires_grad`."""

    def __init__(
        self, hidden: Floats, output: Floats, activation: str, scaling: float, both: bool
    ) -> None:
        super().__init__()
        self.hidden, self.output = _parameter(hidden), _parameter(output, trained=both)
        self.activation, self.scale = activation, float(len(hidden) ** -scaling)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.scale * (_activate(self.activation, inputs @ self.hidden.T) @ self.output)


class ThreeLayerModule(nn.Module):
    """A `ThreeLayerNet`. The middle layer has no `requires_grad`."""

    def __init__(
        self, first: Floats, middle: Floats, output: Floats, activation: str, scaling: float
    ) -> None:
        super().__init__()
        self.first, self.middle = _parameter(first), _parameter(middle, trained=False)
        self.output, self.activation = _parameter(output), activation
        self.first_scale, self.scale = float(len(first) ** -scaling), float(len(output) ** -scaling)

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = self.first_scale * (self.middle @ self.first)
        return self.scale * (_activate(self.activation, inputs @ hidden.T) @ self.output)


def _parameter(values: Floats, trained: bool = True) -> nn.Parameter:
    return nn.Parameter(torch.tensor(values), requires_grad=trained)


def _activate(name: str, values: Tensor) -> Tensor:
    if name == "softplus":
        # The usual threshold of 20 leaves an error of 2·10⁻⁹.
        return nn.functional.softplus(values, threshold=40)
    if name == "gelu":
        return nn.functional.gelu(values)
    return {"tanh": torch.tanh, "sigmoid": torch.sigmoid, "erf": torch.erf}[name](values)
