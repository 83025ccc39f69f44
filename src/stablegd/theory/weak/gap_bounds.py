"""Richards & Rabbat (2021) on a run: each formula with its hypotheses."""

import math

import numpy as np

from stablegd.base.arrays import Indices
from stablegd.models.smoothness import (
    HasDerivativeBounds,
    Smoothness,
    smoothness,
)
from stablegd.theory.bound import Bound, Hypothesis, checked
from stablegd.theory.setting import Result, Setting
from stablegd.theory.weak import formulas
from stablegd.theory.weak.conditions import PAPER, known_loss, small_step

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
_UNIFORM = Result("weakly_convex_gap", f"{PAPER}, Theorem 5", "gap", "(2ηL²/n)·Σ_k (1 + ηε)^k")
_SMOOTHNESS = Result(
    "smoothness_constant", f"{PAPER}, Assumption 1", "largest eigenvalue", "β = G2·F1² + G1·F2"
)
_WEAK_CONVEXITY = Result(
    "weak_convexity_constant", f"{PAPER}, Assumption 3", "smallest eigenvalue", "−ε = −G1·F2"
)
_GENERAL_RESULTS = (_RECURSION, _DISTANCE, _POINTWISE, _UNIFORM, _SMOOTHNESS, _WEAK_CONVEXITY)

# Each step has constants of its own, which costs steps². A longer run takes the value of the next
# of this many steps, and since every bound grows with the step, that is still a bound.
_MOST_HORIZONS = 2048


def weak_convexity_bounds(setting: Setting) -> list[Bound]:
    """Evaluate Theorems 1 and 5, and the constants that they assume."""
    run, n = setting.run, setting.n
    form = [
        setting.fact(
            "The model's first three derivatives have known bounds",
            isinstance(run.start, HasDerivativeBounds),
            remedy="Use a TwoLayerNet or a LinearModel.",
        ),
        setting.one_output(),
        known_loss(setting),
    ]
    if any(hypothesis.status == "failed" for hypothesis in form):
        return [setting.bound(result, None, form) for result in _GENERAL_RESULTS]

    max_slope, max_second, _ = run.loss.suprema
    lipschitz_loss = math.isfinite(max_slope)
    ends, entry = _horizon_steps(run.steps)
    constants = smoothness(run.start, run.loss, setting.population, setting.horizons[ends])
    # For a non-negative loss g′² ≤ 2·G2·g, and −λmin ≤ F2·mean|g′|.
    mean_slopes = np.minimum(max_slope, np.sqrt(2 * max_second * run.train_risk))
    any_mean_slope = max_slope if lipschitz_loss else setting.population.start_error
    sizes = run.step_sizes
    uniform = formulas.distance_by_weak_convexity(constants, sizes, n, ends)
    local = formulas.distance_by_pointwise_curvature(constants, sizes, n, ends, mean_slopes)
    printed = formulas.pointwise_gap(
        constants, sizes, n, ends, constants.model_curvature * any_mean_slope
    )[entry]

    def step_condition(limit: float) -> Hypothesis:
        # The squared loss has its constants only in a region, which a run keeps to if ηβ ≤ 1.
        limit = limit if lipschitz_loss else 1.0
        return small_step(setting, constants.smoothness[entry], limit)

    bounded = [*form, setting.bounded_inputs] + (
        [] if lipschitz_loss else [setting.bounded_targets]
    )
    averaged = [*bounded, setting.in_expectation()]
    region = bounded if lipschitz_loss else [*bounded, step_condition(1.0)]
    enough_rows = checked(
        "For some α, every a_s < ½ and n is large enough for the cubic term",
        np.isfinite(printed),
        f"n = {n:,}.",
        "No α of the grid passes. Use fewer or smaller steps, or the sharpened recursion.",
    )
    named = _named(constants)
    return [
        setting.bound(
            _RECURSION,
            (constants.lipschitz * local)[entry],
            [*averaged, setting.one_run_estimates("curvature"), step_condition(2.0)],
            named,
        ),
        setting.bound(_DISTANCE, local[entry] ** 2, [*bounded, step_condition(2.0)], named),
        setting.bound(_POINTWISE, printed, [*averaged, step_condition(1.5), enough_rows], named),
        setting.bound(
            _UNIFORM,
            (constants.lipschitz * uniform)[entry],
            [*averaged, step_condition(2.0)],
            named,
        ),
        setting.bound(_SMOOTHNESS, constants.smoothness[entry], region, named),
        setting.bound(_WEAK_CONVEXITY, -constants.weak_convexity[entry], region, named),
    ]


def _horizon_steps(steps: int) -> tuple[Indices, Indices]:
    """Return the steps that get constants of their own, and the entry that serves each step."""
    every = np.arange(steps + 1)
    if steps <= _MOST_HORIZONS:
        return every, every
    spaced = np.geomspace(1, steps, _MOST_HORIZONS).round().astype(np.intp)
    ends = np.unique(np.concatenate([[0], spaced]))
    return ends, np.searchsorted(ends, every)


def _named(constants: Smoothness) -> dict[str, float]:
    return {
        "L": float(constants.lipschitz[-1]),
        "beta": float(constants.smoothness[-1]),
        "rho": float(constants.hessian_lipschitz[-1]),
        "epsilon": float(constants.weak_convexity[-1]),
    }
