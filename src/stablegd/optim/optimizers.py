"""Optimisers on arrays. One that is added here trains any model, and is saved and replayed."""

from __future__ import annotations

import numbers
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from stablegd.base.arrays import Floats, Indices, as_positive
from stablegd.base.errors import InputError

Momentum = float | Literal["auto"]
# Named arrays: a run's "weights" (p,), whatever its optimiser adds, and a module's buffers
RunState = Mapping[str, NDArray[Any]]
BUFFER = "buffer/"

_MOST_MOMENTUM = 0.99


class Optimizer(ABC):
    """Turns gradients into directions: a step is w ← w − η·direction.

    Subclass it as a frozen dataclass, since its repr identifies a checkpoint.
    """

    def initial_state(self, weights: Floats) -> RunState:
        """Return the arrays that are carried from step to step, as they are at step 0."""
        return {}

    @abstractmethod
    def update(self, gradient: Floats, state: RunState, step: int) -> tuple[Floats, RunState]:
        """Return the direction (p,), and the carried arrays after this step."""

    def __str__(self) -> str:
        return type(self).__name__


@dataclass(frozen=True)
class GradientDescent(Optimizer):
    """With G = ∇R + weight_decay·w: velocity ← μ·velocity + G, and direction = G + μ·velocity.

    Attributes:
        momentum: Nesterov's μ, or "auto" for min(0.99, t/(t + 3)) at step t.
        weight_decay: The strength of the penalty ‖w‖²/2.
    """

    momentum: Momentum = 0.0
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        momentum, decay = self.momentum, self.weight_decay
        if not (isinstance(momentum, str) and momentum == "auto"):
            if not isinstance(momentum, numbers.Real) or not 0 <= float(momentum) < 1:
                raise InputError(
                    f"momentum is {momentum!r}. Use 'auto', or a number from 0 to below 1."
                )
            object.__setattr__(self, "momentum", float(momentum))
        decay = 0.0 if decay == 0 else as_positive(decay, "weight_decay")
        object.__setattr__(self, "weight_decay", decay)

    def momenta(self, steps: Indices) -> Floats:
        """Return μ at each of these steps."""
        if isinstance(self.momentum, str):
            return np.minimum(_MOST_MOMENTUM, steps / (steps + 3))
        return np.full(len(steps), self.momentum)

    def initial_state(self, weights: Floats) -> RunState:
        return {"velocity": np.zeros_like(weights)} if self.momentum else {}

    def update(self, gradient: Floats, state: RunState, step: int) -> tuple[Floats, RunState]:
        direction = gradient + self.weight_decay * state["weights"]
        if not self.momentum:
            return direction, {}
        (momentum,), velocity = self.momenta(np.array([step])), state["velocity"]
        velocity = (momentum * velocity + direction).astype(velocity.dtype)
        return direction + momentum * velocity, {"velocity": velocity}

    def __str__(self) -> str:
        used = {"momentum": self.momentum, "weight decay": self.weight_decay}
        return " and ".join(name for name in used if used[name]) or type(self).__name__
