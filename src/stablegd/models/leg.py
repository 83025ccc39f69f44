"""A leg: one run advanced through one round of steps. This is the unit of parallel work.

`advance_plainly` is the readable reference, and serves any model. A model may offer a faster
`advance`, which must agree with it.
"""

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np

from stablegd.base.arrays import Floats, Indices
from stablegd.models.losses import Loss
from stablegd.models.protocol import Model


@dataclass(frozen=True)
class Rows:
    """Every row that any run sees, in the working precision, with the loss that scores them.

    Attributes:
        inputs: (N, d).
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


def advance_plainly(model: Model, rows: Rows, leg: Leg) -> LegResult:
    """Advance a run through the model protocol alone."""
    steps, watched = len(leg.step_sizes), rows.inputs[leg.watched_rows]
    inputs, targets = rows.inputs[leg.trained_rows], rows.targets[leg.trained_rows]
    weights = rows.weights[leg.trained_rows]
    risks, largest_slopes = np.full(steps + 1, np.nan), np.full(steps + 1, np.nan)
    predictions = np.full((steps + 1, leg.predicted, model.n_outputs), np.nan)
    step_lengths = np.full(steps, np.nan)
    parameters = leg.parameters
    velocity = np.zeros_like(parameters) if leg.velocity is None else leg.velocity

    with np.errstate(over="ignore", invalid="ignore"):
        for step in range(steps + 1):
            if not np.isfinite(parameters).all():
                break
            current = model.with_parameters(parameters)
            fitted = current.predict(inputs).reshape(targets.shape)
            slopes = rows.loss.first(fitted, targets)
            risks[step] = weights @ rows.loss.value(fitted, targets)
            largest_slopes[step] = np.abs(slopes).max()
            if len(watched):
                seen = current.predict(watched).reshape(len(watched), -1)
                predictions[step, : len(watched)] = seen
            if leg.watch_trained:
                predictions[step, len(watched) :] = fitted
            if step == steps or not np.isfinite(risks[step]):
                break

            direction = current.jacobian_transpose_product(inputs, weights[:, None] * slopes)
            direction = direction + leg.weight_decay * parameters
            if leg.momenta is not None:
                velocity = (leg.momenta[step] * velocity + direction).astype(parameters.dtype)
                direction = direction + leg.momenta[step] * velocity
            move = leg.step_sizes[step] * direction
            step_lengths[step] = np.linalg.norm(move)
            parameters = (parameters - move).astype(parameters.dtype)

    kept_velocity = None if leg.momenta is None else velocity
    return LegResult(parameters, kept_velocity, risks, largest_slopes, predictions, step_lengths)
