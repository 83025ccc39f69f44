"""`certify`: a proven bound on every left-out run, from the one run that happened."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from stablegd.base.arrays import Floats
from stablegd.base.errors import InputError
from stablegd.base.memory import require_memory
from stablegd.models.losses import LOSSES
from stablegd.models.two_layer import TwoLayerNet
from stablegd.theory.offset_bounds import OffsetBounds
from stablegd.training.replay import Replay
from stablegd.training.trajectory import Trajectory, require_plain_descent

# A row is given up once its loss may be this many times the largest at the start.
_HOPELESS = 1e6


@dataclass(frozen=True, eq=False, repr=False)
class Certificate:
    """Certified upper bounds for this sample's left-out runs. Infinite means nothing is known.

    Attributes:
        risk: (steps + 1,), never below the leave-one-out risk.
        losses: (steps + 1, n), never below each row's loss under the run without it.
        distances: (steps + 1, n), never below the distance from that run to the full one.
    """

    risk: Floats
    losses: Floats
    distances: Floats

    @property
    def useful_through(self) -> int:
        """The last step whose certified risk is no worse than the untrained network's risk."""
        useful = np.isfinite(self.risk) & (self.risk <= self.risk[0])
        return int(np.flatnonzero(useful).max(initial=0))

    @property
    def best_step(self) -> int:
        """The step with the lowest certified risk."""
        return int(np.argmin(self.risk))

    def __repr__(self) -> str:
        last, best = self.useful_through, self.best_step
        rest = "" if last == len(self.risk) - 1 else f"; nothing useful after step {last}"
        return f"<Certificate: leave-one-out risk ≤ {self.risk[best]:.4g} at step {best}{rest}>"


def certify(
    run: Trajectory[Any], *, progress: Callable[[int, int], None] | None = None
) -> Certificate:
    """Bound the distance to every left-out run, and so the leave-one-out risk, at every step.

    The run must be plain descent on the first layer of a two-layer network with one output. It
    needs no neighbours, and is replayed in float64. The bounds are deterministic, up to rounding.

    Args:
        run: What `train` returned.
        progress: Called with the steps done and the run's steps.

    Raises:
        InputError: The run is outside that setting.
    """
    require_plain_descent(run)
    if reason := why_not_certifiable(run):
        raise InputError(f"{reason} Use estimate_leave_one_out, or train with neighbours.")
    shape = run.steps + 1, len(run.X)
    require_memory(
        16 * math.prod(shape), f"Certifying {shape[1]:,} rows for {run.steps:,} steps", "Use fewer."
    )
    losses, distances = np.full(shape, np.inf), np.full(shape, np.inf)
    for step, bounds in enumerate(_bounds_by_step(run, progress)):
        losses[step], distances[step] = bounds
    return Certificate(losses.mean(axis=1), losses, distances)


def certified_risk(run: Trajectory[Any], progress: Callable[[int, int], None]) -> Floats:
    """Return only the risk of a certifiable run, which ends as soon as one row is given up."""
    risk = np.full(run.steps + 1, np.inf)
    for step, (losses, _) in enumerate(_bounds_by_step(run, progress)):
        risk[step] = losses.mean()
        if np.isinf(risk[step]):
            break
    return risk


def _bounds_by_step(
    run: Trajectory[Any], progress: Callable[[int, int], None] | None
) -> Iterator[tuple[Floats, Floats]]:
    """Yield each row's bounds on its loss and its distance, until nothing is known of any row."""
    replay, targets = Replay(run, dtype=np.dtype(np.float64)), run.y.reshape(-1, 1)
    with np.errstate(over="ignore", invalid="ignore"):
        recursion, fitted = OffsetBounds(run), replay.advance_to(0)[0]
        ceiling = _HOPELESS * run.loss.value(fitted, targets).max()
    for step in range(run.steps + 1):
        with np.errstate(over="ignore", invalid="ignore"):
            if step:
                recursion.take_step(run.step_sizes[step - 1])
                fitted = replay.advance_to(step)[1]
            slopes = run.loss.first(fitted, targets)
            if not np.isfinite(slopes.T @ slopes + replay.parameters @ replay.parameters).all():
                return
            recursion.observe(step, replay.parameters, slopes)
            radius = recursion.prediction_radius()[:, None]
            worst = np.maximum(*(run.loss.value(fitted + s * radius, targets) for s in (-1, 1)))
        alive = (worst <= ceiling) & np.isfinite(recursion.distance)
        if not alive.any():
            return
        recursion.distance[~alive] = np.inf
        if progress is not None:
            progress(step, run.steps)
        yield np.where(alive, worst, np.inf), recursion.distance


def why_not_certifiable(run: Trajectory[Any]) -> str | None:
    """Say what puts a run outside the certificate's setting, if anything does."""
    net = run.start
    if not isinstance(net, TwoLayerNet):
        return f"The certificate is proved for a TwoLayerNet, and this is a {type(net).__name__}."
    if net.trained != "first":
        return "The certificate is proved for the first layer alone, and this run trains both."
    if net.n_outputs != 1:
        return f"The certificate is proved for one output, and this network has {net.n_outputs}."
    if not any(type(run.loss) is type(loss) for loss in LOSSES.values()):
        return "The certificate needs a built-in loss, whose derivatives have known bounds."
    if len(run.X) < 2:
        return "Leaving a row out needs at least 2 rows."
    return None
