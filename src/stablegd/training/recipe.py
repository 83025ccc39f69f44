"""What a run is made from: all that is needed to train it, or to take its steps again."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

import numpy as np

from stablegd.base.arrays import Floats, Indices
from stablegd.base.errors import InputError
from stablegd.optim.algorithm import Algorithm, schedule
from stablegd.training.problem import Problem
from stablegd.training.steps import steps_within_horizon


@dataclass(frozen=True)
class Missing:
    """A part of a recipe that a run's file did not hold. Any use of it raises InputError.

    Attributes:
        lack: The part and the remedy, such as "its loss function (pass loss= to load_run)".
    """

    lack: str

    def __call__(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError(f"This Run was loaded without {self.lack}.")

    __array__ = __getitem__ = __len__ = __call__

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # copying and pickling look for such names
            raise AttributeError(name)
        self()


@dataclass(frozen=True)
class Recipe:
    """What to train and when to stop, as `train` describes. Where it runs is no part of it."""

    problem: Problem
    algorithm: Algorithm
    most_steps: int
    checkpoints: frozenset[int] | None = None
    patience: int | None = None
    stop_exponent: float | None = None
    keep_neighbours: bool = False
    evaluate_every: int = 1

    @cached_property
    def step_sizes(self) -> Floats:
        """η for each planned step, or zeros if they are automatic or a PyTorch optimiser's."""
        return self._schedule[: self.steps]

    @cached_property
    def horizon(self) -> int | None:
        """The step at which `stop_exponent` ends the run, if it does."""
        if self.stop_exponent is None:
            return None
        return steps_within_horizon(self._schedule, self.problem.n, self.stop_exponent)

    @property
    def steps(self) -> int:
        """The planned number of steps."""
        return self.most_steps if self.horizon is None else self.horizon

    @cached_property
    def snapshot_steps(self) -> list[int]:
        """The steps at which to keep the model and measure distances, in order."""
        powers = (self.evaluate_every << power for power in range(self.steps.bit_length()))
        wanted = powers if self.checkpoints is None else self.checkpoints
        return sorted({0, self.steps, *(step for step in wanted if step < self.steps)})

    def evaluated(self, begin: int, end: int) -> Indices:
        """Return the steps to evaluate from `begin` to `end`, both included."""
        steps = np.arange(begin, end + 1)
        return begin + np.flatnonzero((steps % self.evaluate_every == 0) | (steps == self.steps))

    @cached_property
    def _schedule(self) -> Floats:
        if self.algorithm.step_size is None or self.algorithm.automatic:
            return np.zeros(self.most_steps)
        return schedule(self.algorithm.step_size, self.most_steps)
