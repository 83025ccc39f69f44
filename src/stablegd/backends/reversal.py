"""The derivative of a finished run with respect to every row's weight, by one pass backwards.

Give row i a weight aᵢ, all 1, and write a step as s⁺ = U(s, a), where s holds the weights, the
optimiser's state and BatchNorm's running statistics. From λ = ∂ℓ/∂s at the end, each step backwards
adds (∂U/∂a)ᵀλ to the total and sets λ ← (∂U/∂s)ᵀλ (Ilyas & Engstrom 2025). For plain descent ∂U/∂s
is I − ηH, whose norm the papers bound.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from stablegd.backends.stepper import Rows, Segment, Split, Stepper, no_rows
from stablegd.base.arrays import Floats, Indices, slices
from stablegd.models.protocol import Model
from stablegd.optim.optimizers import GradientDescent, RunState

# Takes λ, for several objectives, one step back. It also returns the step's rows, and (∂U/∂a)ᵀλ for
# them, shaped (objectives, rows).
PullBack = Callable[[Any], tuple[Any, Indices, Floats]]
# Some test rows, and the objective's slope in their outputs (rows, k).
Objective = tuple[Indices, Floats]

# The most to hold of the records of steps, and of λ.
HELD_BYTES = 512 << 20


class Reversal(ABC):
    """The full run's steps, which can be taken forwards and differentiated. States never change.

    Attributes:
        state_bytes: Of one state, and so of one objective's λ.
        record_bytes: What `record` keeps of one step, roughly.
    """

    state_bytes: int
    record_bytes: int

    def working(self) -> AbstractContextManager[None]:
        """Hold the settings that every other method needs."""
        return nullcontext()

    @abstractmethod
    def start(self) -> Any:
        """Return the state at step 0."""

    @abstractmethod
    def advance(self, state: Any, steps: range) -> Any:
        """Return the state after these steps."""

    @abstractmethod
    def record(self, state: Any, step: int) -> tuple[Any, PullBack]:
        """Return the state after one step, and the way back through it."""

    @abstractmethod
    def predict(self, state: Any, tested: bool) -> Floats:
        """Return the outputs (rows, k) of all test rows, or else of all training rows."""

    @abstractmethod
    def slopes(self, state: Any, objectives: Sequence[Objective]) -> Any:
        """Return λ for these objectives."""


class Checkpoints:
    """A run's state at every √T-th of T steps, so that going back needs memory for only 2·√T."""

    def __init__(self, reversal: Reversal, steps: int) -> None:
        self._reversal, length = reversal, math.isqrt(steps) + 1
        self._segments = [range(at, min(at + length, steps)) for at in range(0, steps, length)]
        self._states = [reversal.start()]
        for segment in self._segments:
            self._states.append(reversal.advance(self._states[-1], segment))
        self.last = self._states.pop()

    def derivatives(self, objectives: Sequence[Objective], n: int) -> Floats:
        """Return each objective's derivative in each of the n rows' weights, (objectives, n)."""
        reversal, totals = self._reversal, np.zeros((len(objectives), n))
        size = max(1, HELD_BYTES // (4 * reversal.state_bytes))
        for group in slices(len(objectives), size):
            slopes = reversal.slopes(self.last, objectives[group])
            for state, segment in zip(self._states[::-1], self._segments[::-1], strict=True):
                pull_backs = self._recorded(state, segment)
                while pull_backs:
                    slopes, rows, of_rows = pull_backs.pop()(slopes)
                    totals[group, rows] += of_rows
        return totals

    def _recorded(self, state: Any, segment: range) -> list[PullBack]:
        """If a segment's records are too large, keep its states, and record each step when due."""
        reversal, pull_backs = self._reversal, list[PullBack]()

        def later(state: Any, step: int) -> PullBack:
            return lambda slopes: reversal.record(state, step)[1](slopes)

        for step in segment:
            if (segment.stop - step) * reversal.record_bytes <= HELD_BYTES:
                state, pull_back = reversal.record(state, step)
            else:
                pull_back = later(state, step)
                state = reversal.advance(state, range(step, step + 1))
            pull_backs.append(pull_back)
        return pull_backs


@dataclass(eq=False)
class DescentReversal(Reversal):
    """Full-batch `GradientDescent`, through the model protocol alone, so it needs no PyTorch."""

    stepper: Stepper
    model: Model
    rows: Rows
    rule: GradientDescent
    n: int
    step_sizes: Floats

    def __post_init__(self) -> None:
        self.state_bytes = self.record_bytes = 2 * self.model.parameters.nbytes

    def start(self) -> RunState:
        return self.stepper.initial_state(self.model.parameters.astype(self.rows.inputs.dtype))

    def advance(self, state: RunState, steps: range) -> RunState:
        segment = Segment(steps.start, self.step_sizes[steps.start : steps.stop], no_rows())
        return self.stepper.advance(segment, [Split(self.n, scored=False)], [state])[0].state

    def record(self, state: RunState, step: int) -> tuple[RunState, PullBack]:
        rows, n, size = self.rows, self.n, self.step_sizes[step]
        (momentum,), decay = self.rule.momenta(np.array([step])), self.rule.weight_decay

        def pull_back(slopes: tuple[Floats, Floats]) -> tuple[Any, Indices, Floats]:
            # The step is G = ∇R + decay·w, v⁺ = μ·v + G, and w⁺ = w − η·(G + μ·v⁺).
            of_weights, of_velocity = slopes
            of_velocity = of_velocity - size * momentum * of_weights
            of_gradient = of_velocity - size * of_weights
            model = self.model.with_parameters(state["weights"])
            inputs, targets, weights = rows.inputs[:n], rows.targets[:n], rows.weights[:n]
            hessian = model.hessian_operator(inputs, targets, rows.loss, weights)
            pulls = weights[:, None] * rows.loss.first(self.predict(state, False), targets)
            changes = np.array([model.jacobian_product(inputs, g) for g in of_gradient])
            of_rows = np.einsum("ik,tik->ti", pulls, changes.reshape(len(changes), n, -1))
            of_weights = of_weights + [hessian(g) + decay * g for g in of_gradient]
            return (of_weights, momentum * of_velocity), np.arange(n), of_rows

        return self.advance(state, range(step, step + 1)), pull_back

    def predict(self, state: RunState, tested: bool) -> Floats:
        inputs = self.rows.inputs[self.n :] if tested else self.rows.inputs[: self.n]
        return self.model.with_parameters(state["weights"]).predict(inputs).reshape(len(inputs), -1)

    def slopes(self, state: RunState, objectives: Sequence[Objective]) -> tuple[Floats, Floats]:
        model, tests = self.model.with_parameters(state["weights"]), self.rows.inputs[self.n :]
        found = np.array([model.jacobian_transpose_product(tests[r], g) for r, g in objectives])
        return found, np.zeros_like(found)
