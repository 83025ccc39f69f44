"""`decompose_error`: test error as generalisation + optimisation + approximation."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from stablegd.base.arrays import Floats
from stablegd.base.weighted import mean_of_steps
from stablegd.models.protocol import Model
from stablegd.theory.bound import Bound
from stablegd.theory.declared import Constants, Declared
from stablegd.theory.penalised import Point, declared_point
from stablegd.theory.setting import Result, Setting
from stablegd.theory.weak import PAPER
from stablegd.theory.weak.bounds import (
    TRUE_RISK,
    UNIFORM_GAP,
    covered_through,
    error_against,
    solved_point,
    training_risk_against,
    true_risk,
    uniform_gap,
)
from stablegd.theory.weak.comparison import checkpoint_points
from stablegd.theory.weak.premises import Premises, derivable, premises_of
from stablegd.training.trajectory import Trajectory, require_plain_descent

GapSource = Literal["test data", "neighbours"]

_OPTIMISATION = Result(
    "weakly_convex_optimisation_error",
    f"{PAPER}, Theorem 2, the optimisation error",
    "optimisation error",
    "(1/(2ηT) + ε)‖u − w₀‖² + εη(T − 1)(R_0 − R_T)",
)


@dataclass(frozen=True, eq=False, repr=False)
class ErrorDecomposition:
    """The test error of a step drawn at random from 1 to t, split three ways, for each t.

    Each array is measured, and has `run.steps + 1` entries. Entry 0 is the start's.

    Attributes:
        generalisation: The mean gap over those steps, or None without test data or neighbours.
        optimisation: Their mean training risk minus the comparator's. It is negative where descent
            beats the comparator.
        approximation: The comparator's training risk. It stands in for the lowest true risk, which
            cannot be observed, and it enters Theorem 2 as it is.
        test_error: The sum of the three, or None with `generalisation`.
        gap_source: What the gap was measured on: "test data", "neighbours" or None.
        generalisation_bound: Theorem 5's bound on `generalisation`.
        optimisation_bound: Theorem 2's bound on `optimisation`.
        test_error_bound: Those two plus `approximation`.
        comparator: The point u, the same at every step.
        notes: Sentences that say what u is, and what could not be measured.
    """

    generalisation: Floats | None
    optimisation: Floats
    approximation: Floats
    test_error: Floats | None
    gap_source: GapSource | None
    generalisation_bound: Bound
    optimisation_bound: Bound
    test_error_bound: Bound
    comparator: Model
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        names = "generalisation", "optimisation", "approximation", "test_error"
        curves = {name: getattr(self, name) for name in names}
        last = (f"{name}={c if c is None else format(c[-1], '.3g')}" for name, c in curves.items())
        return f"ErrorDecomposition(at the last step: {', '.join(last)})"


def decompose_error(
    run: Trajectory[Any],
    comparator: Model | None = None,
    *,
    max_input_norm: float | None = None,
    max_target: float | None = None,
    constants: Constants | None = None,
) -> ErrorDecomposition:
    """Split the test error of a randomly chosen step, as Richards & Rabbat's Theorem 2 does.

    The terms are measured on any run. Each bound says whether, and how far, it applies.

    Args:
        run: A run of plain descent.
        comparator: The run's model at other parameters. The default is the theorem's penalised
            minimiser, if its bound on the training risk applies to the end and is not vacuous.
            Otherwise it is the checkpoint with the lowest training risk.
        max_input_norm: Cx, a bound on ‖x‖ for every possible row.
        max_target: Cy, a bound on |y| for every possible row.
        constants: Your own L, β, ρ and ε, with which the bounds cover any model and loss.
    """
    require_plain_descent(run)
    declared = Declared(max_input_norm, max_target, comparator, constants=constants)
    with np.errstate(over="ignore", invalid="ignore"):
        setting = Setting(run, declared)
        sample = premises_of(setting, population=False)
        if setting.comparator is None:
            point = _default_point(setting, sample)
        else:
            point = declared_point(run, setting.comparator)
        bounds = _bounds(setting, sample, point)

    source: GapSource | None = None if run.gap is None else "neighbours"
    gap = run.gap
    if run.test_risk is not None:
        source, gap = "test data", run.test_risk - run.train_risk
    notes = [
        "The lowest true risk cannot be observed, so the approximation error is the training risk "
        f"of a comparator: {point.origin}."
    ]
    if gap is None:
        notes.append("The gap was not measured. Train with test=(X, y) or with neighbours.")
    mean_risk = mean_of_steps(run.train_risk)
    mean_gap = None if gap is None else mean_of_steps(gap)
    return ErrorDecomposition(
        mean_gap,
        mean_risk - point.risk,
        np.full(run.steps + 1, point.risk),
        None if mean_gap is None else mean_risk + mean_gap,
        source,
        *bounds,
        point.model,
        tuple(notes),
    )


def _default_point(setting: Setting, sample: Premises | None) -> Point:
    """Where the bound is vacuous, its minimiser stays near the start and would explain nothing."""
    run = setting.run
    if sample and covered_through(sample) == run.steps and (solved := solved_point(run, sample)):
        bound = training_risk_against(setting, sample, [solved]).curve[-1]
        if bound < run.train_risk[0]:
            return solved
    lowest = min(checkpoint_points(run), key=lambda point: point.risk)
    return replace(lowest, origin=f"{lowest.origin}, the checkpoint with the lowest training risk")


def _bounds(setting: Setting, sample: Premises | None, point: Point) -> tuple[Bound, Bound, Bound]:
    population = premises_of(setting, population=True)
    if sample is None or population is None:
        results = UNIFORM_GAP, _OPTIMISATION, TRUE_RISK
        first, second, third = (setting.bound(r, None, derivable(setting)) for r in results)
        return first, second, third
    gap = uniform_gap(population, setting.n, setting.in_expectation())
    training = training_risk_against(setting, sample, [point])
    error, _ = error_against(setting, sample, point)
    optimisation = setting.bound(*training._replace(result=_OPTIMISATION, curve=error))
    return (
        setting.bound(*gap),
        # No step of a descending run is worse than its start.
        replace(optimisation, trivial=optimisation.trivial - point.risk),
        setting.bound(*true_risk(population, training, gap, [setting.one_run_estimates("Q")])),
    )
