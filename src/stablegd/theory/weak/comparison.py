"""The points u with which Theorem 2 and Lemma 4 compare a run.

Both results hold for any u in the set W of the constants.
Lemma 4 with a G of the user's own compares u with every iterate, so the run is replayed.
"""

import numbers
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from stablegd.base.arrays import Floats
from stablegd.base.errors import InputError
from stablegd.models.examples import HasOwnPrecision
from stablegd.theory.bound import Hypothesis
from stablegd.theory.penalised import Point, checkpoint_point, minimise, ridge
from stablegd.theory.weak.premises import risk_rounding, unless_refuted
from stablegd.training.replay import Replay
from stablegd.training.trajectory import Trajectory

Nonconvexity = Callable[[Floats], float]

# The penalty makes the objective strongly convex, and the solver starts from a good checkpoint.
_MOST_EVALUATIONS = 20

# Each live run's latest step, penalty and solution, which `bounds` and `decompose_error` share.
_solved: WeakKeyDictionary[Trajectory[Any], tuple[int, float, Point]] = WeakKeyDictionary()


def checkpoint_points(run: Trajectory[Any]) -> list[Point]:
    """Return the start, and then each later checkpoint."""
    later = (checkpoint_point(run, index) for index in range(1, len(run.checkpoints)))
    return [Point.of(run, run.start, run.train_risk[0], "the start"), *later]


def penalised_point(run: Trajectory[Any], step: int, weak_convexity: float) -> Point:
    """Minimise R(u) + (1/(2ηt) + ε)‖u − w₀‖², the part of Theorem 2 that depends on u."""
    strength = 1 / float(run.step_sizes[:step].sum()) + 2 * weak_convexity
    if run not in _solved or _solved[run][:2] != (step, strength):
        points = checkpoint_points(run)
        guess = min(points, key=lambda u: u.risk + strength * u.squared_distance / 2)
        first = np.asarray(guess.model.parameters, dtype=np.float64)
        found = minimise(run, step, ridge(strength), first, _MOST_EVALUATIONS)
        _solved[run] = step, strength, found
    found = _solved[run][2]
    note = "" if found.converged else " (the solver stopped early, which can only loosen the bound)"
    return replace(found, origin=found.origin + note)


def mean_nonconvexity(
    run: Trajectory[Any], nonconvexity: Nonconvexity, points: Sequence[Point]
) -> tuple[Floats, Hypothesis]:
    """Return the mean over s < t of G(u − w_s), shaped (points, steps + 1), and Assumption 5.

    The proof uses the assumption only as R(u) ≥ R_s + ⟨∇R_s, u − w_s⟩ − G(u − w_s)/2, which is
    tested on the way. The replay is in float64, and holds one iterate at a time.
    """
    replay = Replay(run, dtype=np.dtype(np.float64))
    targets = np.array([point.model.parameters for point in points])
    risks = np.array([point.risk for point in points])
    totals, survives = np.full((len(points), run.steps + 1), np.inf), np.full(run.steps + 1, True)
    totals[:, 0], evidence = 0.0, ""
    precision = run.start.precision if isinstance(run.start, HasOwnPrecision) else np.float64
    for step, step_size in enumerate(run.step_sizes):
        weights, offsets = replay.parameters, targets - replay.parameters
        replay.advance_to(step + 1)
        if not np.isfinite(replay.parameters).all():
            break
        allowed = np.array([_evaluate(nonconvexity, offset.copy()) for offset in offsets])
        totals[:, step + 1] = totals[:, step] + allowed
        if step_size > 0 and not evidence:
            rise = offsets @ (weights - replay.parameters) / step_size
            rounding = risk_rounding(run.train_risk[0] + np.abs(risks) + np.abs(rise), run.dtype)
            # The gradient is recovered from two iterates, so it carries their rounding over η.
            spacing = np.spacing(np.abs(weights).astype(precision))
            rounding += np.abs(offsets) @ spacing * 2 / step_size
            shown = 2 * (replay.risks[0] + rise - risks - rounding)
            if (shown > allowed).any():
                worst = int(np.argmax(shown - allowed))
                survives[step + 1] = False
                evidence = (
                    f"From step {step:,} to {points[worst].origin}, the risk shows that G is at "
                    f"least {shown[worst]:.4g}, but it is {allowed[worst]:.4g}. Declare a larger G."
                )
    statement = "uᵀ∇²R·u ≥ −G(u), on a convex set that holds the run and the comparison points"
    claim = Hypothesis(statement, "assumed", "G was declared with nonconvexity.", run.steps)
    means = totals / np.maximum(np.arange(run.steps + 1), 1)
    return means, unless_refuted(claim, survives, evidence)


def _evaluate(nonconvexity: Nonconvexity, direction: Floats) -> float:
    value: object = nonconvexity(direction)
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value.item()
    if not isinstance(value, numbers.Real) or not float(value) >= 0:
        shown = f"an array of shape {value.shape}" if isinstance(value, np.ndarray) else repr(value)
        raise InputError(f"nonconvexity returned {shown}. Return one number of 0 or more.")
    return float(value)
