"""Richards & Rabbat's Theorems 1 and 5, on every sample and every replaced row."""

from dataclasses import replace

import numpy as np

from stablegd.base.arrays import Floats
from stablegd.models.smoothness import Smoothness
from stablegd.theory.checking.exact import EveryRun
from stablegd.theory.checking.statement import Case, Family, Statement, draw_steps
from stablegd.theory.weak import formulas
from stablegd.theory.weak.checks.problems import Problem, draw_fraction, draw_problem
from stablegd.theory.weak.conditions import PAPER

_SHARPENED = f"{PAPER}, Theorem 1, sharpened to a recursion"
_GEN = "(2ηL²/n)·Σ_k (1 + ηε)^k"
_EXPONENTIAL = "(2ηL²/n)·Σ_k exp(ηεk/(1 − 2ηε))"
_POINTWISE = "(4L²/n)·Σ_j η_j·exp(Σ_{s>j} a_s)"

_USED = (
    Statement("gap_by_distance", f"{PAPER}, Section B.1", "|gap| ≤ L·E‖w − w′‖"),
    Statement("pointwise_distance", _SHARPENED, "‖w − w′‖ ≤ b_T"),
    Statement("pointwise_gap_recursion", _SHARPENED, "|gap| ≤ L·E b_T"),
    Statement("weakly_convex_distance", f"{PAPER}, Theorem 5", f"L‖w − w′‖ ≤ {_GEN}"),
    Statement("weakly_convex_gap", f"{PAPER}, Theorem 5", f"|gap| ≤ {_GEN}"),
)
_PRINTED = (
    Statement("pointwise_gap", f"{PAPER}, Theorem 1", f"|gap| ≤ {_POINTWISE}"),
    Statement("pointwise_recursion_is_smaller", _SHARPENED, f"L·b_T ≤ {_POINTWISE}"),
    Statement("exponential_gap", f"{PAPER}, Theorem 5, as printed", f"|gap| ≤ {_EXPONENTIAL}"),
    Statement("weakly_convex_gap_is_smaller", f"{PAPER}, Theorem 5", f"{_GEN} ≤ {_EXPONENTIAL}"),
)


def _draw_used(generator: np.random.Generator, long: bool) -> dict[str, Case]:
    (problem, n), steps = draw_problem(generator), draw_steps(generator, long)
    sizes = np.full(steps, problem.largest_step(steps, 2 * draw_fraction(generator)))
    if generator.random() < 0.3:
        sizes *= generator.random(steps)
    runs, constants = problem.every_run(n, sizes), problem.constants(np.array([sizes.sum()]))
    before, after, chances = runs.replace_one()
    apart = np.linalg.norm(runs.parameters[-1, before] - runs.parameters[-1, after], axis=1)
    gap, lipschitz = _gap(runs), constants.lipschitz[0]
    local = _recursion(constants, sizes, n, _negativity(problem, runs))
    uniform = formulas.distance_by_weak_convexity(constants, sizes, n, np.array([steps]))
    sides = (
        (gap, lipschitz * (chances @ apart)),
        (apart, local[before]),
        (gap, lipschitz * runs.expected(local)),
        (apart, uniform),
        (gap, lipschitz * uniform),
    )
    return {s.name: Case(*pair, steps, 1e-12) for s, pair in zip(_USED, sides, strict=True)}


def _draw_printed(generator: np.random.Generator, long: bool) -> dict[str, Case]:
    """Shrink the step until the printed conditions hold."""
    (problem, n), steps = draw_problem(generator), draw_steps(generator, long)
    ends, step_size = np.array([steps]), problem.largest_step(steps, 1.5 * draw_fraction(generator))
    constants, cases = problem.constants(ends * step_size), {}
    rate = step_size * constants.weak_convexity[0]
    step_size *= min(1.0, generator.uniform(0.3, 0.49) / rate)

    runs, sizes = problem.every_run(n, np.full(steps, step_size)), np.full(steps, step_size)
    with np.errstate(over="ignore"):
        exponential = formulas.exponential_gap(constants, step_size, n, steps)
    uniform = constants.lipschitz * formulas.distance_by_weak_convexity(constants, sizes, n, ends)
    cases["exponential_gap"] = Case(_gap(runs), exponential, steps, 1e-12)
    cases["weakly_convex_gap_is_smaller"] = Case(uniform, exponential, steps, 1e-12)

    # ε bounds every ε_s, so a step that passes with ε passes with the measured ε_s too.
    with np.errstate(over="ignore", invalid="ignore"):
        while np.isinf(formulas.pointwise_gap(constants, sizes, n, ends, constants.weak_convexity)):
            sizes = sizes / 3
        runs = problem.every_run(n, sizes)
        negativity = _negativity(problem, runs)
        printed = formulas.pointwise_gap(constants, sizes, n, ends, negativity.max(axis=1)[:, None])
    local = constants.lipschitz * _recursion(constants, sizes, n, negativity)
    cases["pointwise_gap"] = Case(_gap(runs), printed, steps, 1e-12)
    cases["pointwise_recursion_is_smaller"] = Case(local, printed, steps, 1e-12)
    return cases


def _gap(runs: EveryRun) -> float:
    return abs(float(runs.expected(runs.true_risk[-1] - runs.train_risk[-1])))


def _negativity(problem: Problem, runs: EveryRun) -> Floats:
    """Return each run's ε_s before each step, (T, S)."""
    return problem.negativity(runs.parameters[:-1], runs.counts / runs.n)


def _recursion(constants: Smoothness, sizes: Floats, n: int, negativity: Floats) -> Floats:
    """Return b_T for each sample (S,), from ε_s itself and so with F2 = 1."""
    ones = np.ones(negativity.shape[1])
    each = Smoothness(**{name: value * ones for name, value in vars(constants).items()})
    ends, each = np.full(len(ones), len(sizes)), replace(each, model_curvature=ones)
    return formulas.distance_by_pointwise_curvature(each, sizes, n, ends, negativity)


FAMILIES = (Family(_USED, _draw_used), Family(_PRINTED, _draw_printed))
