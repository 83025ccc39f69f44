"""Richards & Rabbat (2021) on a run: each formula with its hypotheses."""

import math

import numpy as np

from stablegd.base.arrays import Floats, Indices
from stablegd.models.losses import LOSSES
from stablegd.models.smoothness import (
    HasDerivativeBounds,
    Smoothness,
    smoothness,
    top_second_moment,
)
from stablegd.models.two_layer import TwoLayerNet
from stablegd.theory import weak_formulas as formulas
from stablegd.theory.bound import ROUNDING, Bound, Hypothesis, checked, shown_below
from stablegd.theory.setting import Result, Setting

_PAPER = "Richards & Rabbat 2021"
_RECURSION = Result(
    "pointwise_gap_recursion",
    f"{_PAPER}, Theorem 1, sharpened to a recursion",
    "gap",
    "L·b_T, b ← (1 + η·min(ε, ε_s + ρb/2))·b + 2ηL/n",
)
_DISTANCE = Result(
    "pointwise_stability",
    f"{_PAPER}, Theorem 1, the distance in its recursion",
    "stability",
    "b_T²",
)
_POINTWISE = Result(
    "pointwise_gap", f"{_PAPER}, Theorem 1", "gap", "(4L²/n)·Σ_j η_j·exp(Σ_{s>j} a_s)"
)
_UNIFORM = Result("weakly_convex_gap", f"{_PAPER}, Theorem 5", "gap", "(2ηL²/n)·Σ_k (1 + ηε)^k")
_SMOOTHNESS = Result(
    "smoothness_constant", f"{_PAPER}, Assumption 1", "largest eigenvalue", "β = G2·F1² + G1·F2"
)
_WEAK_CONVEXITY = Result(
    "weak_convexity_constant", f"{_PAPER}, Assumption 3", "smallest eigenvalue", "−ε = −G1·F2"
)
_HESSIAN = Result(
    "two_layer_smallest_eigenvalue",
    f"{_PAPER}, Theorem 3",
    "smallest eigenvalue",
    "−(a + √(a² + 4b²))/2",
)
_GENERAL_RESULTS = (_RECURSION, _DISTANCE, _POINTWISE, _UNIFORM, _SMOOTHNESS, _WEAK_CONVEXITY)

# Each step has constants of its own, which costs steps². A longer run takes the value of the next
# of this many steps, and since every bound grows with the step, that is still a bound.
_MOST_HORIZONS = 2048


def weak_convexity_bounds(setting: Setting) -> list[Bound]:
    """Evaluate Theorems 1, 3 and 5, and the constants that they assume."""
    return [*_general_bounds(setting), _two_layer_hessian(setting)]


def _known_loss(setting: Setting) -> Hypothesis:
    known = any(type(setting.run.loss) is type(loss) for loss in LOSSES.values())
    return setting.fact("The loss is convex and smooth", known, remedy="Use a built-in loss.")


def _general_bounds(setting: Setting) -> list[Bound]:
    run, n = setting.run, setting.n
    form = [
        setting.fact(
            "The model's first three derivatives have known bounds",
            isinstance(run.start, HasDerivativeBounds),
            remedy="Use a TwoLayerNet or a LinearModel.",
        ),
        setting.one_output(),
        _known_loss(setting),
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
        return _step_condition(setting, constants.smoothness[entry], limit)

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


def _step_condition(setting: Setting, smoothness_by_step: Floats, limit: float) -> Hypothesis:
    largest, beta = setting.largest_steps(), smoothness_by_step[-1]
    # β does not grow as the step shrinks, so limit/β at this step size is small enough.
    remedy = (
        f"A step of {shown_below(limit / beta)} would do."
        if 0 < beta < np.inf
        else "Use a smaller step."
    )
    return checked(
        f"The step is small: ηβ ≤ {limit:g}",
        largest * smoothness_by_step <= limit * ROUNDING,
        f"η = {largest[-1]:.3g} and β = {beta:.3g}.",
        remedy,
    )


def _two_layer_hessian(setting: Setting) -> Bound:
    run, net = setting.run, setting.run.start
    form = [
        setting.fact("The model is a two-layer network", isinstance(net, TwoLayerNet)),
        setting.one_output(),
        _known_loss(setting),
    ]
    if any(hypothesis.status == "failed" for hypothesis in form):
        return setting.bound(_HESSIAN, None, form)

    layers, second_moment = net.layers, top_second_moment(run.X)
    # ‖v‖∞ is known at the checkpoints, and between them it moves no further than the run does.
    at_checkpoints = np.array([np.abs(model.output).max() for model in run.checkpoint_models])
    latest = np.searchsorted(run.checkpoints, np.arange(run.steps + 1), side="right") - 1
    output_size = at_checkpoints[latest]
    if layers.both:
        travelled = np.concatenate([[0.0], np.cumsum(run.step_lengths)])
        output_size = output_size + (travelled - run.path_length[latest])
    curve = formulas.two_layer_smallest_eigenvalue(
        run.largest_slope,
        output_size,
        scale=layers.scale,
        max_first=layers.activation.max_first,
        max_second=layers.activation.max_second,
        second_moment=second_moment,
        both=layers.both,
    )
    named = {"G1": run.largest_slope[-1], "max_output": output_size[-1], "S": second_moment}
    return setting.bound(_HESSIAN, curve, form, {k: float(v) for k, v in named.items()})
