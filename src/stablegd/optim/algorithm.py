"""The one value that says how weights move."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, fields, replace
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from stablegd.base.arrays import Floats, Indices, as_count, as_floats, as_positive
from stablegd.base.errors import InputError
from stablegd.optim.optimizers import GradientDescent, Optimizer
from stablegd.optim.snapshot import snapshot

StepSize = float | ArrayLike | Callable[[int], float]

_PLAIN_DESCENT = GradientDescent()


@dataclass(frozen=True, eq=False)
class Algorithm:
    """How every run's weights move. `train` keeps it as `run.algorithm`.

    `train`'s own `step_size`, `momentum` and `weight_decay` build one for full-batch descent. All
    runs share the batches and the noise, and a left-out row reaches neither a gradient nor
    BatchNorm's statistics.

    Attributes:
        optimizer: A function of a module that returns a `torch.optim` optimiser of its parameters.
            It is called for each run, or each stack of runs. The default is plain descent.
        scheduler: A function of that optimiser that returns a learning-rate scheduler. It is
            stepped after every step, and must need no metric.
        batch_size: The rows in each step, or None for all.
        clip_norm: The largest norm of a step's gradient, as in `clip_grad_norm_`, or None.
        seed: Draws the batches, and the noise of dropout and augmentation.
        step_size: The learning rate of the default optimiser, in any form that `train` takes.
    """

    optimizer: Optimizer | Callable[[Any], Any] = _PLAIN_DESCENT
    scheduler: Callable[[Any], Any] | None = None
    batch_size: int | None = None
    clip_norm: float | None = None
    seed: int = 0
    _: KW_ONLY
    step_size: StepSize | None = None

    def __post_init__(self) -> None:
        optimizer, scheduler = self.optimizer, self.scheduler
        if not isinstance(optimizer, Optimizer) and not _is_function(optimizer):
            raise InputError(
                f"optimizer is {_named(optimizer)}, but each run needs its own. Pass a function: "
                "optimizer=lambda module: torch.optim.AdamW(module.parameters(), 1e-3)."
            )
        if scheduler is not None and not _is_function(scheduler):
            raise InputError(
                f"scheduler is {_named(scheduler)}, but each optimiser needs its own. Pass a "
                "function: scheduler=lambda optimizer: CosineAnnealingLR(optimizer, steps)."
            )
        if scheduler is not None and not self.uses_torch:
            raise InputError("A scheduler needs a PyTorch optimizer. Pass one, or use step_size.")
        if self.step_size is not None and self.uses_torch:
            raise InputError("A PyTorch optimiser has its own learning rate. Leave out step_size.")
        if self.batch_size is not None:
            object.__setattr__(self, "batch_size", as_count(self.batch_size, "batch_size"))
        if self.clip_norm is not None:
            object.__setattr__(self, "clip_norm", as_positive(self.clip_norm, "clip_norm"))
        object.__setattr__(self, "seed", as_count(self.seed, "The seed", 0))

    def batch(self, step: int, n: int) -> Indices:
        """Return the row numbers of a step: shuffled epochs of all rows, with a short last batch.

        They depend on the seed and the step alone. A neighbour has the same batches, and gives
        its left-out rows a weight of 0 in them.

        Args:
            step: Counted from 0.
            n: The number of training rows.
        """
        step, n = as_count(step, "The step", 0), as_count(n, "The number of rows")
        if (size := self.batch_size) is None:
            return np.arange(n)
        epoch, place = divmod(step, -(-n // size))
        return _shuffled(self.seed, epoch, n)[place * size : (place + 1) * size].copy()

    @property
    def uses_torch(self) -> bool:
        """Whether the optimiser is one of PyTorch's."""
        return not isinstance(self.optimizer, Optimizer)

    def detached(self) -> Algorithm:
        """Return a copy for a Run to keep, whose settings no later change can reach."""
        size = _Tabulated(size) if callable(size := self.step_size) else copy.deepcopy(size)
        optimizer, scheduler = map(snapshot, (self.optimizer, self.scheduler))
        return replace(self, optimizer=optimizer, scheduler=scheduler, step_size=size)

    @property
    def automatic(self) -> bool:
        """Whether the step sizes follow the full run's curvature, and so depend on the data."""
        return isinstance(self.step_size, str) and self.step_size == "auto"

    def beyond_plain_descent(self) -> list[str]:
        """Name every setting that differs from full-batch descent, w ← w − η·∇R(w).

        Only the step size and the seed may differ, so theory declines any setting added later.
        """
        others = [f for f in fields(self) if f.name not in ("optimizer", "step_size", "seed")]
        changed = [f.name for f in others if getattr(self, f.name) != f.default]
        if self.optimizer == _PLAIN_DESCENT:
            return changed
        return ["a PyTorch optimiser" if self.uses_torch else str(self.optimizer), *changed]


class DefaultStep(float):
    """A step size that came from the data, which it still shows when a run is resumed."""


def _is_function(value: object) -> bool:
    return callable(value) and not isinstance(value, type)


def _named(value: object) -> str:
    return f"the class {value.__name__}" if isinstance(value, type) else f"a {type(value).__name__}"


@lru_cache(maxsize=8)
def _shuffled(seed: int, epoch: int, n: int) -> Indices:
    return np.random.default_rng([seed, epoch]).permutation(n)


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
