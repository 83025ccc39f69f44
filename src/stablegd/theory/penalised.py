"""The minimiser of the risk plus a penalty on the distance from the start.

Both papers compare descent with such a point. Their bounds hold for any point, so a solver that
stops early gives a looser bound and never a wrong one.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import optimize

from stablegd.base.arrays import Floats
from stablegd.training.trajectory import Trajectory

# Takes the displacement w − w₀, and returns the penalty and its gradient.
Penalty = Callable[[Floats], tuple[float, Floats]]


@dataclass(frozen=True)
class Minimiser:
    """The best point found, its training risk, its risk plus penalty, and the solver's verdict."""

    parameters: Floats
    risk: float
    value: float
    converged: bool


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
    penalty: Penalty,
    first_guess: Floats,
    *,
    max_evaluations: int = 200,
    box: optimize.Bounds | None = None,
) -> Minimiser:
    """Minimise R(w) + penalty(w − w₀) by L-BFGS, within `box` if one is given."""
    origin, targets = run.start.parameters, run.y.reshape(len(run.X), -1)
    # The solver's tolerance is absolute below 1, so the objective is given to it in this unit.
    unit = abs(float(run.train_risk[0])) or 1.0
    best = Minimiser(first_guess, np.inf, np.inf, converged=False)

    def objective(parameters: Floats) -> tuple[float, Floats]:
        nonlocal best
        if not np.isfinite(parameters).all():  # the solver overflowed, under a vast penalty
            return np.inf, np.zeros_like(parameters)
        model = run.start.with_parameters(parameters)
        predictions = model.predict(run.X).reshape(len(targets), -1)
        risk = float(run.loss.value(predictions, targets).mean())
        slopes = run.loss.first(predictions, targets) / len(targets)
        cost, pull = penalty(parameters - origin)
        if risk + cost < best.value:
            best = Minimiser(parameters.copy(), risk, risk + cost, converged=False)
        gradient = model.jacobian_transpose_product(run.X, slopes) + pull
        return (risk + cost) / unit, gradient / unit

    options = {"maxfun": max_evaluations, "ftol": 1e-10, "gtol": 0.0}
    solution = optimize.minimize(
        objective, first_guess, jac=True, method="L-BFGS-B", bounds=box, options=options
    )
    converged = solution.success and np.isfinite(solution.fun)
    return Minimiser(best.parameters, best.risk, best.value, bool(converged))
