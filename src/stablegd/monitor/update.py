"""What an optimiser's step does along an eigenvector of the Hessian.

On a quadratic with curvature λ, PyTorch's SGD follows w″ = a·w′ − b·w. With momentum β and
dampening τ, a = 1 + β − (1 − τ)ηλ and b = β. With Nesterov's momentum, a = (1 + β)(1 − ηλ) and
b = β(1 − ηλ). The larger root of z² − az + b is the growth per step.
"""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Update:
    """One parameter group's settings at one step. Only SGD's are modelled beyond the rate."""

    learning_rate: float
    is_sgd: bool = False
    momentum: float = 0.0
    dampening: float = 0.0
    nesterov: bool = False

    @property
    def threshold(self) -> float:
        """The ηλ at which a root passes −1, or NaN if the optimiser is not SGD."""
        if not self.is_sgd:
            return math.nan
        gain = 1 + 2 * self.momentum if self.nesterov else 1 - self.dampening
        return 2 * (1 + self.momentum) / gain if gain > 0 else math.inf

    def growth(self, smallest: float) -> float:
        """Return the growth per step at the eigenvalue min(smallest, 0). Plainly, it is 1 + ηε."""
        if smallest >= 0:
            return 1.0
        push, beta = -self.learning_rate * smallest, self.momentum
        if self.nesterov:
            a, b = (1 + beta) * (1 + push), beta * (1 + push)
        else:
            a, b = 1 + beta + (1 - self.dampening) * push, beta
        return (a + math.sqrt(abs(a * a - 4 * b))) / 2


def updates(optimiser: "torch.optim.Optimizer") -> list[Update]:
    """Return each group's present settings. A group that has no learning rate gets NaN."""
    import torch

    found = []
    for group in optimiser.param_groups:
        rate = math.nan if group.get("lr") is None else float(group["lr"])
        if not isinstance(optimiser, torch.optim.SGD):
            found.append(Update(rate))
        elif not group["momentum"]:  # SGD then ignores the dampening
            found.append(Update(rate, True))
        else:
            beta, dampening = float(group["momentum"]), float(group["dampening"])
            found.append(Update(rate, True, beta, dampening, group["nesterov"]))
    return found
