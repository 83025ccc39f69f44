"""The one value that says how weights move."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, fields, replace

import numpy as np
from numpy.typing import ArrayLike

from stablegd.base.arrays import Floats, as_floats, as_positive
from stablegd.base.errors import InputError
from stablegd.optim.optimizers import GradientDescent, Optimizer

StepSize = float | ArrayLike | Callable[[int], float]

_PLAIN_DESCENT = GradientDescent()


@dataclass(frozen=True, eq=False)
class Algorithm:
    """How every run's weights move. `train` keeps it as `run.algorithm`.

    `train`'s own `step_size`, `momentum` and `weight_decay` build one.

    Attributes:
        optimizer: The update rule. The default is plain gradient descent.
        step_size: The learning rate, in any form that `train` takes.
    """

    optimizer: Optimizer = _PLAIN_DESCENT
    _: KW_ONLY
    step_size: StepSize | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.optimizer, Optimizer):
            raise InputError(f"optimizer is {self.optimizer!r}. Pass run.algorithm.optimizer.")

    def detached(self) -> Algorithm:
        """Return a copy for a Run to keep, whose step sizes no later change can reach."""
        size = self.step_size
        return replace(self, step_size=_Tabulated(size) if callable(size) else copy.deepcopy(size))

    @property
    def automatic(self) -> bool:
        """Whether the step sizes follow the full run's curvature, and so depend on the data."""
        return isinstance(self.step_size, str) and self.step_size == "auto"

    def beyond_plain_descent(self) -> list[str]:
        """Name every setting that differs from full-batch descent, w ← w − η·∇R(w).

        Only the step size may differ, so theory declines any setting that is added later.
        """
        others = [f for f in fields(self) if f.name not in ("optimizer", "step_size")]
        changed = [f.name for f in others if getattr(self, f.name) != f.default]
        return changed if self.optimizer == _PLAIN_DESCENT else [str(self.optimizer), *changed]


class _Tabulated:
    """A function of the step number that is asked once a step, and pickles as its answers."""

    def __init__(self, function: Callable[[int], float]) -> None:
        self._function, self._values = function, list[float]()

    def __call__(self, step: int) -> float:
        while len(self._values) <= step:
            self._values.append(self._function(len(self._values)))
        return self._values[step]

    def __repr__(self) -> str:
        return repr(self._function)

    def __reduce__(self) -> tuple[object, ...]:
        return list, (self._values,)


def schedule(step_size: StepSize, steps: int) -> Floats:
    """Return η for each step, from a constant, a sequence, or a function of the step number."""
    if callable(step_size):
        step_size = [step_size(step) for step in range(steps)]
    if not isinstance(step_size, list | tuple) and np.ndim(step_size) == 0:
        return np.full(steps, as_positive(np.asarray(step_size).item(), "The step size"))
    sizes = as_floats(step_size, "The step-size schedule")
    if sizes.ndim != 1 or len(sizes) < steps:
        raise InputError(
            f"The step-size schedule has shape {sizes.shape}, but there are {steps} steps. "
            "Give one step size for each."
        )
    if (sizes < 0).any():
        raise InputError(
            f"The step size at step {np.argmax(sizes < 0)} is negative. Use sizes of 0 or more."
        )
    return sizes[:steps].copy()
