"""A stepper advances a group of runs through a segment of steps. This is the unit of parallel work.

`NumpyStepper` is the readable reference. It serves any model and any optimiser on arrays, and the
faster steppers are tested against it.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from stablegd.base.arrays import Floats, Indices
from stablegd.models.losses import Loss
from stablegd.models.protocol import Model
from stablegd.optim.optimizers import Optimizer, RunState

# Of a row with more logits than this, over all its tokens, only the loss is kept.
MANY_OUTPUTS = 1 << 14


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
        test_inputs: The last rows' inputs, if a module has test rows. They are then not in
            `inputs`, since they may be padded to another length.
        losses_only: Whether a row's loss stands in for its outputs, as its one prediction.
    """

    inputs: Floats
    targets: Floats
    weights: Floats
    loss: Loss
    test_inputs: Floats | None = None
    losses_only: bool = False


@dataclass(frozen=True)
class Split:
    """One run's rows. It trains on the first n, less `left_out`, plus `added`.

    Attributes:
        watched: The rows whose predictions are kept.
        watch_trained: Whether to keep the trained rows' predictions too, after the watched ones.
        scored: Whether its training risk, slopes and step lengths are wanted.
    """

    n: int
    left_out: Indices = field(default_factory=no_rows)
    added: Indices = field(default_factory=no_rows)
    watched: Indices = field(default_factory=no_rows)
    watch_trained: bool = False
    scored: bool = True

    def trained(self) -> Indices:
        """List the rows, on demand: lists for all of leave-one-out would be n × n."""
        kept = np.ones(self.n, bool)
        kept[self.left_out] = False
        return np.concatenate([kept.nonzero()[0], self.added])

    @property
    def n_predicted(self) -> int:
        """The number of rows whose predictions are kept."""
        trained = self.n - len(self.left_out) + len(self.added)
        return len(self.watched) + self.watch_trained * trained


@dataclass(frozen=True)
class Segment:
    """The s steps that begin at step number `first`, with η for each.

    Attributes:
        evaluated: Which of the iterates 0 to s to evaluate, or None for all.
        may_be_last: Whether no later segment may be there to see a blow-up at its end.
    """

    first: int
    step_sizes: Floats
    evaluated: Indices | None = None
    may_be_last: bool = False

    @property
    def offsets(self) -> Indices:
        """The iterates to evaluate."""
        return np.arange(len(self.step_sizes) + 1) if self.evaluated is None else self.evaluated

    def halves(self) -> tuple["Segment", "Segment"]:
        """Cut it in two. The iterate between them is evaluated by the second, if at all."""
        cut, offsets = len(self.step_sizes) // 2, self.offsets
        later = offsets[offsets >= cut] - cut
        return (
            Segment(self.first, self.step_sizes[:cut], offsets[offsets < cut]),
            Segment(self.first + cut, self.step_sizes[cut:], later, self.may_be_last),
        )


@dataclass(frozen=True)
class SegmentResult:
    """A run's state after a segment, and what was seen at each of its s + 1 iterates.

    After a divergence the entries are not finite. That is data for the engine, and no error.

    Attributes:
        risks: (s + 1,), R at each iterate. Where that is not wanted, any number that blows up
            with the run will do.
        largest_slopes: (s + 1,), the largest |g′| over the trained rows.
        predictions: (evaluated iterates, predicted rows, k).
        step_lengths: (s,), the norm of each step.
    """

    state: RunState
    risks: Floats
    largest_slopes: Floats
    predictions: Floats
    step_lengths: Floats

    @classmethod
    def blank(cls, steps: int, evaluations: int, split: Split, n_outputs: int) -> Self:
        """Make room for a run's records."""
        predictions = np.zeros((evaluations, split.n_predicted, n_outputs))
        return cls({}, np.zeros(steps + 1), np.zeros(steps + 1), predictions, np.zeros(steps))

    def followed_by(self, tail: "SegmentResult") -> "SegmentResult":
        """Join the results of a segment's `halves`."""
        return SegmentResult(
            tail.state,
            np.concatenate([self.risks[:-1], tail.risks]),
            np.concatenate([self.largest_slopes[:-1], tail.largest_slopes]),
            np.concatenate([self.predictions, tail.predictions]),
            np.concatenate([self.step_lengths, tail.step_lengths]),
        )


class Stepper(ABC):
    """Steps runs of one model, on one set of rows, by one algorithm. Any thread may call it.

    It keeps no run's state, so a result does not depend on where the steps are cut into segments.

    Attributes:
        step_sizes: The learning rate of each step, if the stepper's own scheduler sets it.
        measures_outputs: Whether the runs' outputs are compared at each snapshot.
    """

    step_sizes: Floats | None = None
    measures_outputs = False

    def identity(self) -> Mapping[str, Any]:
        """Return what only the stepper knows of a job, to tell its checkpoint from another's."""
        return {}

    def groups(self, runs: int) -> list[slice]:
        """Say which runs advance together. This must not depend on the number of workers."""
        return [slice(run, run + 1) for run in range(runs)]

    def runs_per_call(self, steps: int) -> int:
        """Say how many groups one `advance` may take, if they are single and independent runs."""
        return 1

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
        results = [self.advance_run(segment, *run) for run in zip(splits, states, strict=True)]
        if segment.evaluated is None:
            return results
        return [replace(r, predictions=r.predictions[segment.evaluated]) for r in results]

    @np.errstate(over="ignore", invalid="ignore")
    def advance_run(self, segment: Segment, split: Split, state: RunState) -> SegmentResult:
        """Take a segment's steps in one run, and evaluate every iterate."""
        rows, trained, steps = self.rows, split.trained(), len(segment.step_sizes)
        inputs, watched = rows.inputs[trained], rows.inputs[split.watched]
        targets, row_weights = rows.targets[trained], rows.weights[trained]
        result = SegmentResult.blank(steps, steps + 1, split, self.model.n_outputs)
        result.risks[:] = np.nan
        for step in range(steps + 1):
            if not np.isfinite(weights := state["weights"]).all():
                result.predictions[step:] = np.nan
                break
            model = self.model.with_parameters(weights)
            fitted = model.predict(inputs).reshape(len(inputs), -1)
            slopes = rows.loss.first(fitted, targets)
            result.risks[step] = row_weights @ rows.loss.value(fitted, targets)
            result.largest_slopes[step] = np.abs(slopes).max()
            if len(watched):
                outputs = model.predict(watched).reshape(len(watched), -1)
                result.predictions[step, : len(watched)] = outputs
            if split.watch_trained:
                result.predictions[step, len(watched) :] = fitted
            if step == steps or not np.isfinite(result.risks[step]):
                result.predictions[step + 1 :] = np.nan
                break
            gradient = model.jacobian_transpose_product(inputs, row_weights[:, None] * slopes)
            direction, carried = self.optimizer.update(gradient, state, segment.first + step)
            move = segment.step_sizes[step] * direction
            result.step_lengths[step] = np.linalg.norm(move)
            state = {"weights": (weights - move).astype(weights.dtype), **carried}
        return replace(result, state=state)

    @np.errstate(over="ignore", invalid="ignore")
    def gradient(self, split: Split, weights: Floats) -> Floats:
        rows, trained = self.rows, split.trained()
        if np.isfinite(weights).all():
            model, inputs = self.model.with_parameters(weights), rows.inputs[trained]
            fitted = model.predict(inputs).reshape(len(inputs), -1)
            slopes = rows.weights[trained, None] * rows.loss.first(fitted, rows.targets[trained])
            if np.isfinite(slopes).all():
                return model.jacobian_transpose_product(inputs, slopes).astype(weights.dtype)
        return np.full_like(weights, np.nan)
