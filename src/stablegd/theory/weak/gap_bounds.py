"""Richards & Rabbat's bounds on the gap: each formula with its hypotheses."""

import math
from dataclasses import replace

import numpy as np

from stablegd.base.arrays import Floats, Indices
from stablegd.theory.bound import Bound, Hypothesis, checked
from stablegd.theory.setting import Result, Setting
from stablegd.theory.weak import formulas
from stablegd.theory.weak.conditions import PAPER
from stablegd.theory.weak.premises import Finding, Premises, derivable, premises_of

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
_ONE_RUN = "It was measured on one. The sharpened recursion needs less."

# Each step has constants of its own, which costs steps². A longer run takes the value of the next
# of this many steps, and since every bound grows with the step, that is still a bound.
_MOST_HORIZONS = 2048


def weak_convexity_bounds(setting: Setting) -> list[Bound]:
    """Evaluate Theorems 1 and 5, and the constants that they assume."""
    run, n, premises = setting.run, setting.n, premises_of(setting, population=True)
    if premises is None:
        return [setting.bound(result, None, derivable(setting)) for result in _GENERAL_RESULTS]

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
        any_mean_slope = max_slope if math.isfinite(max_slope) else setting.population.start_error
        ceiling = constants.model_curvature * any_mean_slope
        estimated = [setting.one_run_estimates("curvature")]
        largest, smallest = _SMOOTHNESS, _WEAK_CONVEXITY

    region = [premises.small_step(math.inf)] if math.isfinite(premises.step_limit) else []
    named = premises.named
    findings = [
        *recursion(premises, n, observed, [averaged, *estimated]),
        pointwise_gap(premises, n, ceiling, [averaged, *for_every_sample]),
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


def recursion(
    premises: Premises, n: int, negativity: Floats, averaged: list[Hypothesis]
) -> tuple[Finding, Finding]:
    """Evaluate Theorem 1's recursion for the gap and the stability, from ε_s/F2 at each step."""
    ends, entry = _horizon_steps(len(premises.step_sizes))
    constants, sizes = premises.at(ends), premises.step_sizes
    distance = formulas.distance_by_pointwise_curvature(constants, sizes, n, ends, negativity)
    gap = constants.lipschitz * distance
    needed, step = (
        premises.needing("L", "beta", "rho", "epsilon", "epsilon_s"),
        premises.small_step(2.0),
    )
    return (
        Finding(_RECURSION, gap[entry], [*needed, *averaged, step], premises.named),
        Finding(_DISTANCE, distance[entry] ** 2, [*needed, step], premises.named),
    )


def pointwise_gap(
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
