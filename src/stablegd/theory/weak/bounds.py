"""Richards & Rabbat's general theorems, on the gap, the path and the risk, with their hypotheses.

They are evaluated on a run, or by `bounds_from_constants` for a run that has not been made.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from stablegd.base.arrays import Floats, Indices, as_count, as_floats, as_nonnegative
from stablegd.base.errors import InputError
from stablegd.base.memory import require_memory
from stablegd.base.weighted import mean_of_steps, sums_before
from stablegd.models.smoothness import mean_slope, smoothness
from stablegd.optim.algorithm import StepSize, schedule
from stablegd.theory.bound import Bound, Hypothesis, checked
from stablegd.theory.declared import Constants
from stablegd.theory.penalised import Point, declared_point, lowest
from stablegd.theory.setting import Finding, Result, Setting, constant_step, largest_steps
from stablegd.theory.weak import PAPER, formulas
from stablegd.theory.weak.comparison import (
    Nonconvexity,
    checkpoint_points,
    mean_nonconvexity,
    penalised_point,
)
from stablegd.theory.weak.premises import (
    Premises,
    declared_premises,
    premises_of,
    risk_rounding,
    unfounded,
    unless_refuted,
)
from stablegd.training.trajectory import Trajectory

_RECURSION = Result(
    "pointwise_gap_recursion",
    f"{PAPER}, Theorem 1, sharpened to a recursion",
    "gap",
    "L·b_T, b ← (1 + η·min(ε, ε_s + ρb/2))·b + 2ηL/n",
)
_DISTANCE = Result(
    "pointwise_stability",
    f"{PAPER}, Theorem 1, the distance in its recursion",
    "stability",
    "b_T²",
)
_POINTWISE = Result(
    "pointwise_gap", f"{PAPER}, Theorem 1", "gap", "(4L²/n)·Σ_j η_j·exp(Σ_{s>j} a_s)"
)
UNIFORM_GAP = Result("weakly_convex_gap", f"{PAPER}, Theorem 5", "gap", "(2ηL²/n)·Σ_k (1 + ηε)^k")
_SMOOTHNESS = Result(
    "smoothness_constant", f"{PAPER}, Assumption 1", "largest eigenvalue", "β = G2·F1² + G1·F2"
)
_WEAK_CONVEXITY = Result(
    "weak_convexity_constant", f"{PAPER}, Assumption 3", "smallest eigenvalue", "−ε = −G1·F2"
)
_GENERAL_RESULTS = (_RECURSION, _DISTANCE, _POINTWISE, UNIFORM_GAP, _SMOOTHNESS, _WEAK_CONVEXITY)

_PATH = Result(
    "weakly_convex_path",
    f"{PAPER}, Lemmas 3 and 4, the second claim",
    "squared distance from the start",
    "ηT(R_0 − R_T)/(1 − ηβ/2)",
)
_TRAINING_RISK = Result(
    "weakly_convex_training_risk",
    f"{PAPER}, Theorem 2, the training risk",
    "mean training risk",
    "Q = R(u) + (1/(2ηT) + ε)‖u − w₀‖² + εη(T − 1)(R_0 − R_T)",
)
TRUE_RISK = Result(
    "weakly_convex_true_risk",
    f"{PAPER}, Theorem 2",
    "true risk of a random step",
    "Q + (2ηL²/n)·Σ_k (1 + ηε)^k",
)
_GENERALISED = Result(
    "generalised_training_risk",
    f"{PAPER}, Lemma 4",
    "mean training risk",
    "R(u) + ‖u − w₀‖²/(2ηT) + Σ_{s<T} G(u − w_s)/(2T)",
)

_COVERED = "The constants hold at the comparison point u"
_ONE_RUN = "It was measured on one. The sharpened recursion needs less."

# Each step has constants of its own, which costs steps². A longer run takes the value of the next
# of this many steps, and since every bound grows with the step, that is still a bound.
_MOST_HORIZONS = 2048


def weak_convexity_bounds(setting: Setting) -> list[Bound]:
    """Evaluate Theorems 1 and 5, and the constants that they assume."""
    run, n, premises = setting.run, setting.n, premises_of(setting, population=True)
    if premises is None:
        return [setting.bound(result, None, unfounded(setting)) for result in _GENERAL_RESULTS]

    averaged, constants = setting.in_expectation(), premises.constants
    for_every_sample: list[Hypothesis] = []
    if premises.claims:
        # Unless ε_s was measured, nothing is known at single points, and ε serves at each.
        observed, ceiling, estimated = constants.weak_convexity[:-1], constants.weak_convexity, []
        if premises.negativity is not None:
            observed = premises.negativity[:-1]
            ceiling, estimated = observed[:, None], [setting.one_run_estimates("curvature")]
            for_every_sample = [setting.assumed("This run's ε_s holds for every sample", _ONE_RUN)]
        largest = replace(_SMOOTHNESS, formula="β, as declared")
        smallest = replace(_WEAK_CONVEXITY, formula="−ε, as declared")
    else:
        max_slope, max_second, _ = run.loss.suprema
        # For a non-negative loss g′² ≤ 2·G2·g, and −λmin ≤ F2·mean|g′|.
        observed = np.minimum(max_slope, np.sqrt(2 * max_second * run.train_risk))
        ceiling = constants.model_curvature * mean_slope(run.loss, setting.population)
        estimated = [setting.one_run_estimates("curvature")]
        largest, smallest = _SMOOTHNESS, _WEAK_CONVEXITY

    region = [premises.small_step(math.inf)] if math.isfinite(premises.step_limit) else []
    named = premises.named
    findings = [
        *_recursion(premises, n, observed, [averaged, *estimated]),
        _pointwise_gap(premises, n, ceiling, [averaged, *for_every_sample]),
        uniform_gap(premises, n, averaged),
        Finding(largest, constants.smoothness, premises.needing("beta") + region, named),
        Finding(smallest, -constants.weak_convexity, premises.needing("epsilon") + region, named),
    ]
    return [setting.bound(*finding) for finding in findings]


def uniform_gap(premises: Premises, n: int, averaged: Hypothesis) -> Finding:
    """Evaluate Theorem 5."""
    ends, entry = _horizon_steps(len(premises.step_sizes))
    constants = premises.at(ends)
    distance = formulas.distance_by_weak_convexity(constants, premises.step_sizes, n, ends)
    hypotheses = [*premises.needing("L", "beta", "epsilon"), averaged, premises.small_step(2.0)]
    return Finding(UNIFORM_GAP, (constants.lipschitz * distance)[entry], hypotheses, premises.named)


def _recursion(
    premises: Premises, n: int, negativity: Floats, averaged: list[Hypothesis]
) -> tuple[Finding, Finding]:
    """Evaluate Theorem 1's recursion for the gap and the stability, from ε_s/F2 at each step."""
    ends, entry = _horizon_steps(len(premises.step_sizes))
    constants, sizes = premises.at(ends), premises.step_sizes
    distance = formulas.distance_by_pointwise_curvature(constants, sizes, n, ends, negativity)
    gap = constants.lipschitz * distance
    needed = premises.needing("L", "beta", "rho", "epsilon", "epsilon_s")
    step = premises.small_step(2.0)
    return (
        Finding(_RECURSION, gap[entry], [*needed, *averaged, step], premises.named),
        Finding(_DISTANCE, distance[entry] ** 2, [*needed, step], premises.named),
    )


def _pointwise_gap(
    premises: Premises, n: int, negativity: Floats, averaged: list[Hypothesis]
) -> Finding:
    """Evaluate Theorem 1 as printed.

    Args:
        negativity: An ε_s for every run: (steps + 1,), one for all steps of a run of each length,
            or (steps, 1), one for each step.
    """
    ends, entry = _horizon_steps(len(premises.step_sizes))
    negativity = negativity[ends] if negativity.ndim == 1 else negativity
    gap = formulas.pointwise_gap(premises.at(ends), premises.step_sizes, n, ends, negativity)[entry]
    enough_rows = checked(
        "For some α, every a_s < ½ and n is large enough for the cubic term",
        np.isfinite(gap),
        f"n = {n:,}.",
        "The cubic term needs ρ. Declare hessian_lipschitz."
        if premises.claims and "rho" not in premises.claims
        else "No α of the grid passes. Use fewer or smaller steps, or the sharpened recursion.",
    )
    needed = premises.needing("L", "beta", "rho", "epsilon", "epsilon_s")
    hypotheses = [*needed, *averaged, premises.small_step(1.5), enough_rows]
    return Finding(_POINTWISE, gap, hypotheses, premises.named)


def _horizon_steps(steps: int) -> tuple[Indices, Indices]:
    """Return the steps that get constants of their own, and the entry that serves each step."""
    every = np.arange(steps + 1)
    if steps <= _MOST_HORIZONS:
        return every, every
    spaced = np.geomspace(1, steps, _MOST_HORIZONS).round().astype(np.intp)
    ends = np.unique(np.concatenate([[0], spaced]))
    return ends, np.searchsorted(ends, every)


def optimisation_bounds(setting: Setting) -> list[Bound]:
    """Evaluate the path bound and Theorem 2, and Lemma 4 if a G was declared."""
    run, declared = setting.run, setting.declared
    results = [_PATH, _TRAINING_RISK, TRUE_RISK]
    if declared.nonconvexity is not None:
        results.append(_GENERALISED)
    # All but the gap concern this sample alone, so its own maxima serve.
    sample, population = (premises_of(setting, population=whole) for whole in (False, True))
    if sample is None or population is None:
        return [setting.bound(result, None, unfounded(setting)) for result in results]

    points = checkpoint_points(run)
    if setting.comparator is not None:
        points.append(declared_point(run, setting.comparator))
    if solved := solved_point(run, sample):
        points.append(solved)
    training = training_risk_against(setting, sample, points)
    gap = uniform_gap(population, setting.n, setting.in_expectation())
    findings = [
        _path(sample, _descent(run)),
        training,
        true_risk(population, training, gap, [setting.one_run_estimates("Q")]),
    ]
    if declared.nonconvexity is not None:
        findings.append(_generalised(setting, sample, declared.nonconvexity, points))
    return [setting.bound(*finding) for finding in findings]


def _path(premises: Premises, descent: Floats) -> Finding:
    """Evaluate the path bound, from R_0 − R_t or more at each step."""
    sizes = premises.step_sizes
    eta_beta = largest_steps(sizes) * premises.constants.smoothness
    curve = formulas.squared_distance_from_start(sums_before(sizes), descent, eta_beta)
    hypotheses = [*premises.needing("beta"), premises.small_step(2.0)]
    return Finding(_PATH, curve, hypotheses, {"beta": premises.named["beta"]})


def _descent_conditions(premises: Premises, *symbols: str) -> list[Hypothesis]:
    """Return what Theorem 2 and Lemma 4 ask of the steps, and of β and these other constants."""
    needed = premises.needing("beta", *symbols)
    return [*needed, constant_step(premises.step_sizes), premises.small_step(1.0)]


def covered_through(premises: Premises) -> int:
    """Return the last step at which Theorem 2 bounds the training risk."""
    return min(hypothesis.holds_through for hypothesis in _descent_conditions(premises, "epsilon"))


def true_risk(
    population: Premises, training: Finding, gap: Finding, further: Sequence[Hypothesis] = ()
) -> Finding:
    """Add Theorem 5's gap to a bound on the mean training risk. Every sample needs ηβ ≤ 1."""
    step, loose = population.small_step(1.0), population.small_step(2.0)
    hypotheses = {h.statement: h for h in (*gap.hypotheses, *training.hypotheses, *further)}
    del hypotheses[loose.statement]
    hypotheses[step.statement] = step
    constants = {**training.constants, **gap.constants}
    for name, part in (("Q", training), ("gap", gap)):
        constants[name] = float(np.fmin(part.curve[-1], np.inf))
    return Finding(TRUE_RISK, training.curve + gap.curve, list(hypotheses.values()), constants)


def solved_point(run: Trajectory[Any], sample: Premises) -> Point | None:
    """Return the penalised minimiser for the last step that Theorem 2 covers, if there is one."""
    step = covered_through(sample)
    horizon, weak_convexity = run.step_sizes[:step].sum(), sample.constants.weak_convexity[step]
    if step < 1 or horizon == 0 or not math.isfinite(1 / horizon + 2 * weak_convexity):
        return None
    return penalised_point(run, step, float(weak_convexity))


def training_risk_against(setting: Setting, sample: Premises, points: Sequence[Point]) -> Finding:
    """Evaluate Theorem 2's Q at each step, at the best of the points."""
    run, errors = setting.run, [error_against(setting, sample, point) for point in points]
    curve, best = lowest([u.risk + error for u, (error, _) in zip(points, errors, strict=True)])
    detail = f"At the last step, u is {points[best].origin}."
    if sample.claims:
        covered = setting.assumed(_COVERED, f"{detail} The declared set must hold it.")
        rounding = risk_rounding(run.train_risk[0], run.dtype)
        reached = mean_of_steps(run.train_risk) <= curve + rounding
        # Where another hypothesis has failed, that one explains a risk above the bound.
        reached[covered_through(sample) + 1 :] = True
        evidence = "The run's own risk exceeds the bound, so they do not. Declare larger ones."
        covered = unless_refuted(covered, reached, evidence)
    else:
        covered = setting.fact(_COVERED, True, f"{detail} ε was enlarged as far as it needs.")
    named = {"beta": sample.named["beta"], "epsilon": float(errors[best][1][-1])}
    named |= _named(points[best])
    return Finding(_TRAINING_RISK, curve, [*_descent_conditions(sample, "epsilon"), covered], named)


def error_against(setting: Setting, sample: Premises, point: Point) -> tuple[Floats, Floats]:
    """Return Theorem 2's bound on R̄ − R(u) at each step, and the ε that covers the run and u.

    β need not cover u, since the proof uses it only along the run's own steps.
    """
    run, constants = setting.run, sample.constants
    if sample.support is not None:
        constants = smoothness(run.start, run.loss, sample.support, setting.horizons, [point.model])
    error = formulas.weakly_convex_optimisation_error(
        point.squared_distance, constants.weak_convexity, run.step_sizes, _descent(run)
    )
    return error, constants.weak_convexity


def _generalised(
    setting: Setting, sample: Premises, nonconvexity: Nonconvexity, points: Sequence[Point]
) -> Finding:
    means, assumption = mean_nonconvexity(setting.run, nonconvexity, points)
    distances = np.array([[point.squared_distance] for point in points])
    errors = formulas.optimisation_error(distances, setting.horizons, means)
    curve, best = lowest(errors + [[point.risk] for point in points])
    named = {"beta": sample.named["beta"], "mean_G": float(means[best, -1])} | _named(points[best])
    return Finding(_GENERALISED, curve, [*_descent_conditions(sample), assumption], named)


def _descent(run: Trajectory[Any]) -> Floats:
    return np.asarray(np.maximum(run.train_risk[0] - run.train_risk, 0.0))


def _named(point: Point) -> dict[str, float]:
    named = {"comparator_risk": point.risk, "comparator_distance": point.squared_distance**0.5}
    if point.converged is not None:
        named["solver_converged"] = float(point.converged)
    return named


def bounds_from_constants(
    constants: Constants,
    *,
    rows: int,
    step_size: StepSize,
    steps: int,
    negative_curvature: ArrayLike | None = None,
    starting_risk: float | None = None,
    comparator_risk: float | None = None,
    comparator_distance: float | None = None,
) -> list[Bound]:
    """Evaluate Richards & Rabbat's general theorems for any smooth loss, without training.

    Theorems 1 and 5 and the recursion are always returned, under the names that `bounds` uses.
    `starting_risk` adds the path bound, and the comparator's two numbers add Theorem 2. Training
    risks give bounds for one sample, and true risks give bounds in expectation.

    Args:
        constants: L, β, ρ and ε of one row's loss.
        rows: The size n of the sample.
        step_size: A constant, one value per step, or a function of the step number.
        steps: The length T of the run.
        negative_curvature: Theorem 1's ε_s, a bound on −λmin at the iterate of every run: one
            number, or one for each step. The default is `constants.weak_convexity`.
        starting_risk: The risk at the start, of a loss that is never negative.
        comparator_risk: The risk at any point u that is fixed in advance.
        comparator_distance: ‖u − w₀‖.
    """
    n, steps = as_count(rows, "rows"), as_count(steps, "The number of steps", 0)
    require_memory(8 * 48 * steps, f"Bounding {steps:,} steps", "Use fewer steps.")
    premises = declared_premises(constants, schedule(step_size, steps))
    given = _given(
        starting_risk=starting_risk,
        comparator_risk=comparator_risk,
        comparator_distance=comparator_distance,
    )
    statement = "The rows are i.i.d., and the start and the step sizes are fixed in advance"
    averaged = Hypothesis(statement, "assumed", "The bound is on an average over samples.", steps)
    pointwise, negativity = _pointwise(premises, negative_curvature)
    with np.errstate(over="ignore", invalid="ignore"):
        gap = uniform_gap(premises, n, averaged)
        findings = [
            *_recursion(pointwise, n, negativity, [averaged]),
            _pointwise_gap(pointwise, n, negativity[:, None], [averaged]),
            gap,
            *_risk_findings(premises, gap, given),
        ]
    start_risk, unknown_path = given.get("starting_risk", math.inf), np.full(steps + 1, np.inf)
    return [finding.as_bound(start_risk, unknown_path) for finding in findings]


def _given(**values: float | None) -> dict[str, float]:
    given = {name: as_nonnegative(x, name) for name, x in values.items() if x is not None}
    if given.keys() - {"starting_risk"} and (missing := [n for n in values if n not in given]):
        raise InputError(
            f"Theorem 2 also needs {' and '.join(missing)}. Give all three numbers, or leave the "
            "comparator out."
        )
    return given


def _pointwise(premises: Premises, declared: ArrayLike | None) -> tuple[Premises, Floats]:
    """Return ε_s at each step (steps,), and the premises with that assumption among them."""
    steps, ceiling = len(premises.step_sizes), premises.constants.weak_convexity[:-1]
    if declared is None:
        return premises, ceiling
    values = as_floats(declared, "negative_curvature")
    if values.shape not in ((), (steps,)) or (values < 0).any():
        raise InputError(
            f"negative_curvature has shape {values.shape}, and its least value is "
            f"{values.min(initial=math.inf):g}. Pass one number of 0 or more, or one for each of "
            f"the {steps} steps."
        )
    claim = Hypothesis(
        "∇²R ⪰ −ε_s·I at step s of every run", "assumed", "Declared with negative_curvature.", steps
    )
    return replace(premises, grounds=[claim]), np.minimum(values, ceiling)


def _risk_findings(premises: Premises, gap: Finding, given: Mapping[str, float]) -> list[Finding]:
    if not given:
        return []
    steps, start = len(premises.step_sizes), given["starting_risk"]
    detail = f"The risk can then fall by at most its starting value, declared as {start:.4g}."
    floor = Hypothesis("The loss is never negative", "assumed", detail, steps)
    premises, descent = replace(premises, grounds=[floor]), np.full(steps + 1, start)
    if "comparator_risk" not in given:
        return [_path(premises, descent)]
    squared, epsilon = np.square(given["comparator_distance"]), premises.constants.weak_convexity
    error = formulas.weakly_convex_optimisation_error(
        squared, epsilon, premises.step_sizes, descent
    )
    covered = Hypothesis(_COVERED, "assumed", "Its risk and its distance were declared.", steps)
    training = Finding(
        _TRAINING_RISK,
        given["comparator_risk"] + error,
        [*_descent_conditions(premises, "epsilon"), covered],
        {symbol: premises.named[symbol] for symbol in ("beta", "epsilon")} | dict(given),
    )
    return [_path(premises, descent), training, true_risk(premises, training, gap)]
