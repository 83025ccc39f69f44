"""A stepper advances a group of runs through a segment of steps. This is the unit of parallel work.

`NumpyStepper` is the readable reference. It serves any model and any optimiser on arrays, and the
faster steppers are tested against it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from stablegd.base.arrays import Floats, Indices
from stablegd.models.losses import Loss
from stablegd.models.protocol import Model
from stablegd.optim.optimizers import Optimizer, RunState


def no_rows() -> Indices:
    """Return an empty list of row numbers."""
    return np.zeros(0, np.intp)


@dataclass(frozen=True)
class Rows:
    """Every row that any run sees, in the working precision, with the loss that scores them.

    Attributes:
        inputs: (N, d), or whatever rows the model reads.
        targets: (N, k).
        weights: (N,), each row's weight over the full sample's total weight.
    """

    inputs: Floats
    targets: Floats
    weights: Floats
    loss: Loss


@dataclass(frozen=True)
class Split:
    """One run's rows. It trains on the first n, less `left_out`, plus `added`.

    Attributes:
        watched: The rows whose predictions are kept.
        watch_trained: Whether to keep the trained rows' predictions too, after the watched ones.
    """

    n: int
    left_out: Indices = field(default_factory=no_rows)
    added: Indices = field(default_factory=no_rows)
    watched: Indices = field(default_factory=no_rows)
    watch_trained: bool = False

    def trained(self) -> Indices:
        """List the rows, on demand: lists for all of leave-one-out would be n × n."""
        return np.concatenate([np.delete(np.arange(self.n), self.left_out), self.added])

    @property
    def n_predicted(self) -> int:
        """The number of rows whose predictions are kept."""
        trained = self.n - len(self.left_out) + len(self.added)
        return len(self.watched) + self.watch_trained * trained


@dataclass(frozen=True)
class Segment:
    """The s steps that begin at step number `first`, with η for each."""

    first: int
    step_sizes: Floats


@dataclass(frozen=True)
class SegmentResult:
    """A run's state after a segment, and what was seen at each of its s + 1 iterates.

    After a divergence the entries are not finite. That is data for the engine, and no error.

    Attributes:
        risks: (s + 1,), R at each iterate.
        largest_slopes: (s + 1,), the largest |g′| over the trained rows.
        predictions: (s + 1, predicted rows, k).
        step_lengths: (s,), the norm of each step.
    """

    state: RunState
    risks: Floats
    largest_slopes: Floats
    predictions: Floats
    step_lengths: Floats


class Stepper(ABC):
    """Steps runs of one model, on one set of rows, by one algorithm. Any thread may call it.

    It keeps no run's state, so a result does not depend on where the steps are cut into segments.
    """

    def groups(self, runs: int) -> list[slice]:
        """Say which runs advance together. This must not depend on the number of workers."""
        return [slice(run, run + 1) for run in range(runs)]

    @abstractmethod
    def initial_state(self, weights: Floats) -> RunState:
        """Return a run's state at step 0, for weights (p,) in the working precision."""

    @abstractmethod
    def advance(
        self, segment: Segment, splits: Sequence[Split], states: Sequence[RunState]
    ) -> list[SegmentResult]:
        """Take a segment's steps in each run of a group."""

    @abstractmethod
    def gradient(self, split: Split, weights: Floats) -> Floats:
        """Return ∇R (p,) in the weights' precision. It is not finite where the risk is not."""


class ForwardResult(NamedTuple):
    """What a model shows at one iterate.

    Attributes:
        fitted, slopes: f and g′ at the trained rows, (rows, k).
        watched: f at the watched rows.
        gradient: Returns ∇R. It is called only if it was asked for.
    """

    fitted: Floats
    slopes: Floats
    watched: Floats
    gradient: Callable[[], Floats]


# Takes the weights, and whether the gradient will be wanted
Forward = Callable[[Floats, bool], ForwardResult]


@dataclass(frozen=True, eq=False)
class NumpyStepper(Stepper):
    """Full-batch steps through the model protocol alone, one run after another."""

    model: Model
    rows: Rows
    optimizer: Optimizer

    def initial_state(self, weights: Floats) -> RunState:
        return {"weights": weights, **self.optimizer.initial_state(weights)}

    def advance(
        self, segment: Segment, splits: Sequence[Split], states: Sequence[RunState]
    ) -> list[SegmentResult]:
        return [self.advance_run(segment, *run) for run in zip(splits, states, strict=True)]

    @np.errstate(over="ignore", invalid="ignore")
    def advance_run(self, segment: Segment, split: Split, state: RunState) -> SegmentResult:
        """Take a segment's steps in one run."""
        rows, trained, forward = self.rows, split.trained(), self.forward(split)
        steps, watched = len(segment.step_sizes), len(split.watched)
        targets, row_weights = rows.targets[trained], rows.weights[trained]
        risks, largest_slopes = np.full(steps + 1, np.nan), np.full(steps + 1, np.nan)
        predictions = np.full((steps + 1, split.n_predicted, self.model.n_outputs), np.nan)
        step_lengths = np.full(steps, np.nan)
        for step in range(steps + 1):
            if not np.isfinite(weights := state["weights"]).all():
                break
            seen = forward(weights, step < steps)
            risks[step] = row_weights @ rows.loss.value(seen.fitted, targets)
            largest_slopes[step] = np.abs(seen.slopes).max()
            predictions[step, :watched] = seen.watched
            if split.watch_trained:
                predictions[step, watched:] = seen.fitted
            if step == steps or not np.isfinite(risks[step]):
                break
            direction, carried = self.optimizer.update(seen.gradient(), state, segment.first + step)
            move = segment.step_sizes[step] * direction
            step_lengths[step] = np.linalg.norm(move)
            state = {"weights": (weights - move).astype(weights.dtype), **carried}
        return SegmentResult(state, risks, largest_slopes, predictions, step_lengths)

    @np.errstate(over="ignore", invalid="ignore")
    def gradient(self, split: Split, weights: Floats) -> Floats:
        if np.isfinite(weights).all():
            seen = self.forward(split)(weights, True)
            if np.isfinite(seen.slopes).all():
                return seen.gradient().astype(weights.dtype)
        return np.full_like(weights, np.nan)

    def forward(self, split: Split) -> Forward:
        """Gather a run's rows, and return the function that passes them through the model."""
        rows, trained = self.rows, split.trained()
        inputs, watched = rows.inputs[trained], rows.inputs[split.watched]
        targets, row_weights = rows.targets[trained], rows.weights[trained, None]

        def forward(weights: Floats, with_gradient: bool) -> ForwardResult:
            model = self.model.with_parameters(weights)
            fitted = model.predict(inputs).reshape(len(inputs), -1)
            slopes = rows.loss.first(fitted, targets)
            return ForwardResult(
                fitted,
                slopes,
                model.predict(watched).reshape(len(watched), -1) if len(watched) else fitted[:0],
                lambda: model.jacobian_transpose_product(inputs, row_weights * slopes),
            )

        return forward
