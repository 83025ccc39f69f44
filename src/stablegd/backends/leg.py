"""A leg: one run advanced through one round of steps. This is the unit of parallel work.

`advance_plainly` is the readable reference, and serves any model. A model may offer a faster
`advance`, which must agree with it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from stablegd.base.arrays import Floats, Indices
from stablegd.models.losses import Loss
from stablegd.models.protocol import Model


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
class Leg:
    """Where a run starts a round, which rows it uses, and how it steps.

    With G = ∇R(w) + weight_decay·w, a step is w ← w − η·G. With momenta it is Nesterov's:
    velocity ← μ·velocity + G, then w ← w − η·(G + μ·velocity).

    Attributes:
        parameters: (p,), in the working precision.
        trained_rows: The rows that enter the risk R.
        watched_rows: The rows that are only predicted.
        step_sizes: η for each of the s steps.
        momenta: μ for each step, or None for plain descent.
        velocity: (p,), as the previous leg left it, or None for zero.
        watch_trained: Whether to keep the trained rows' predictions too, after the watched ones.
    """

    parameters: Floats
    trained_rows: Indices
    watched_rows: Indices
    step_sizes: Floats
    weight_decay: float = 0.0
    momenta: Floats | None = None
    velocity: Floats | None = None
    watch_trained: bool = False

    @property
    def predicted(self) -> int:
        """The number of rows whose predictions are kept."""
        return len(self.watched_rows) + self.watch_trained * len(self.trained_rows)


@dataclass(frozen=True)
class LegResult:
    """The state after a leg, and what was seen at each of its s + 1 iterates.

    After a divergence the entries are not finite. That is data for the engine, and no error.

    Attributes:
        risks: (s + 1,), R at each iterate.
        largest_slopes: (s + 1,), the largest |g′| over the trained rows.
        predictions: (s + 1, predicted rows, k).
        step_lengths: (s,), the norm of each step.
    """

    parameters: Floats
    velocity: Floats | None
    risks: Floats
    largest_slopes: Floats
    predictions: Floats
    step_lengths: Floats


@runtime_checkable
class HasFastLeg(Protocol):
    """A model with its own way to advance a run."""

    def advance(self, rows: Rows, leg: Leg) -> LegResult:
        """Return what `advance_plainly` would, up to rounding."""


def advance(model: Model, rows: Rows, leg: Leg) -> LegResult:
    """Advance a run in the fastest way that the model offers."""
    if isinstance(model, HasFastLeg):
        return model.advance(rows, leg)
    return advance_plainly(model, rows, leg)


class Sight(NamedTuple):
    """What a model shows at one iterate.

    Attributes:
        fitted, slopes: f and g′ at the trained rows, (rows, k).
        watched: f at the watched rows.
        gradient: Returns ∇R. It is called only if a step follows.
    """

    fitted: Floats
    slopes: Floats
    watched: Floats
    gradient: Callable[[], Floats]


def advance_plainly(model: Model, rows: Rows, leg: Leg) -> LegResult:
    """Advance a run through the model protocol alone."""
    inputs, watched = rows.inputs[leg.trained_rows], rows.inputs[leg.watched_rows]
    targets, weights = rows.targets[leg.trained_rows], rows.weights[leg.trained_rows, None]

    def look(parameters: Floats, last: bool) -> Sight:
        current = model.with_parameters(parameters)
        fitted = current.predict(inputs).reshape(len(inputs), -1)
        slopes = rows.loss.first(fitted, targets)
        seen = current.predict(watched).reshape(len(watched), -1) if len(watched) else fitted[:0]
        return Sight(
            fitted,
            slopes,
            seen,
            lambda: current.jacobian_transpose_product(inputs, weights * slopes),
        )

    return take_steps(look, rows, leg, model.n_outputs)


def take_steps(
    look: Callable[[Floats, bool], Sight], rows: Rows, leg: Leg, n_outputs: int
) -> LegResult:
    """Take a leg's steps. `look` is given each iterate, and whether it is the last."""
    steps, watched = len(leg.step_sizes), len(leg.watched_rows)
    targets, weights = rows.targets[leg.trained_rows], rows.weights[leg.trained_rows]
    risks, largest_slopes = np.full(steps + 1, np.nan), np.full(steps + 1, np.nan)
    predictions = np.full((steps + 1, leg.predicted, n_outputs), np.nan)
    step_lengths = np.full(steps, np.nan)
    parameters = leg.parameters
    velocity = np.zeros_like(parameters) if leg.velocity is None else leg.velocity

    with np.errstate(over="ignore", invalid="ignore"):
        for step in range(steps + 1):
            if not np.isfinite(parameters).all():
                break
            sight = look(parameters, step == steps)
            risks[step] = weights @ rows.loss.value(sight.fitted, targets)
            largest_slopes[step] = np.abs(sight.slopes).max()
            predictions[step, :watched] = sight.watched
            if leg.watch_trained:
                predictions[step, watched:] = sight.fitted
            if step == steps or not np.isfinite(risks[step]):
                break

            direction = sight.gradient() + leg.weight_decay * parameters
            if leg.momenta is not None:
                velocity = (leg.momenta[step] * velocity + direction).astype(parameters.dtype)
                direction = direction + leg.momenta[step] * velocity
            move = leg.step_sizes[step] * direction
            step_lengths[step] = np.linalg.norm(move)
            parameters = (parameters - move).astype(parameters.dtype)

    kept_velocity = None if leg.momenta is None else velocity
    return LegResult(parameters, kept_velocity, risks, largest_slopes, predictions, step_lengths)
