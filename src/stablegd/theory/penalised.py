"""The points with which both papers compare descent, among them the penalised minimiser.

Their bounds hold for any point, so the best one found gives the bound, and a solver that stops
early gives a looser bound and never a wrong one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import optimize

from stablegd.base.arrays import Floats
from stablegd.models.protocol import Model
from stablegd.training.trajectory import Trajectory

# Takes the displacement w − w₀, and returns the penalty and its gradient.
Penalty = Callable[[Floats], tuple[float, Floats]]


@dataclass(frozen=True)
class Point:
    """A point u, with R(u), ‖u − w₀‖², and a phrase that says where it came from.

    Attributes:
        converged: The solver's verdict, or None if no solver found it.
    """

    model: Any
    risk: float
    squared_distance: float
    origin: str
    converged: bool | None = None

    @classmethod
    def of(cls, run: Trajectory[Any], model: Model, risk: float, origin: str) -> "Point":
        move = model.parameters - run.start.parameters
        return cls(model, float(risk), float(move @ move), origin)


def checkpoint_point(run: Trajectory[Any], index: int) -> Point:
    step, model = run.checkpoints[index], run.checkpoint_models[index]
    return Point.of(run, model, run.train_risk[step], f"the model at step {step:,}")


def declared_point(run: Trajectory[Any], comparator: Model) -> Point:
    return Point.of(run, comparator, risk_at(run, comparator.parameters), "the declared comparator")


def lowest(curves: Sequence[Floats] | Floats) -> tuple[Floats, int]:
    """Return the least of the points' bounds at each step, and whose it is at the last step."""
    known = np.fmin(curves, np.inf)
    return known.min(axis=0), int(known[:, -1].argmin())


def ridge(strength: float) -> Penalty:
    """Return the penalty ½·strength·‖w − w₀‖²."""
    return lambda move: (strength * float(move @ move) / 2, strength * move)


def risk_at(run: Trajectory[Any], parameters: Floats) -> float:
    """Return the run's training risk at other parameters, in float64."""
    targets = run.y.reshape(len(run.X), -1)
    predictions = run.start.with_parameters(parameters).predict(run.X).reshape(len(targets), -1)
    return float(run.loss.value(predictions, targets).mean())


def minimise(
    run: Trajectory[Any],
    step: int,
    penalty: Penalty,
    first_guess: Floats,
    max_evaluations: int,
    box: optimize.Bounds | None = None,
) -> Point:
    """Minimise R(w) + penalty(w − w₀), the penalty of that step, by L-BFGS and within any `box`."""
    origin, targets = run.start.parameters, run.y.reshape(len(run.X), -1)
    # The solver's tolerance is absolute below 1, so the objective is given to it in this unit.
    unit = abs(float(run.train_risk[0])) or 1.0
    least, best = np.inf, (run.start.with_parameters(first_guess), np.inf)

    def objective(parameters: Floats) -> tuple[float, Floats]:
        nonlocal least, best
        if not np.isfinite(parameters).all():  # the solver overflowed, under a vast penalty
            return np.inf, np.zeros_like(parameters)
        model = run.start.with_parameters(parameters.copy())
        predictions = model.predict(run.X).reshape(len(targets), -1)
        risk = float(run.loss.value(predictions, targets).mean())
        slopes = run.loss.first(predictions, targets) / len(targets)
        cost, pull = penalty(parameters - origin)
        if risk + cost < least:
            least, best = risk + cost, (model, risk)
        gradient = model.jacobian_transpose_product(run.X, slopes) + pull
        return (risk + cost) / unit, gradient / unit

    options = {"maxfun": max_evaluations, "ftol": 1e-10, "gtol": 0.0}
    solution = optimize.minimize(
        objective, first_guess, jac=True, method="L-BFGS-B", bounds=box, options=options
    )
    point = Point.of(run, *best, f"the penalised minimiser for step {step:,}")
    return replace(point, converged=bool(solution.success and np.isfinite(solution.fun)))
