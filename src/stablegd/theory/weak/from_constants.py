"""`bounds_from_constants`: the general theorems for a run that has not been made."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from stablegd.base.arrays import Floats, as_count, as_floats
from stablegd.base.errors import InputError
from stablegd.base.memory import require_memory
from stablegd.theory.bound import Bound, Hypothesis
from stablegd.theory.declared import Constants
from stablegd.theory.weak import formulas, gap_bounds
from stablegd.theory.weak.optimisation_bounds import (
    COVERED,
    TRAINING_RISK,
    descent_conditions,
    path,
    true_risk,
)
from stablegd.theory.weak.premises import Finding, Premises, declared_premises
from stablegd.training.steps import StepSize, schedule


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
        rows: The size n of the sample.
        step_size: A constant, one value per step, or a function of the step number.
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
    averaged = Hypothesis(
        "The rows are i.i.d., and the start and the step sizes are fixed in advance",
        "assumed",
        "The bound is on an average over samples.",
        steps,
    )
    pointwise, negativity = _pointwise(premises, negative_curvature)
    with np.errstate(over="ignore", invalid="ignore"):
        gap = gap_bounds.uniform_gap(premises, n, averaged)
        findings = [
            *gap_bounds.recursion(pointwise, n, negativity, [averaged]),
            gap_bounds.pointwise_gap(pointwise, n, negativity[:, None], [averaged]),
            gap,
            *_risk_findings(premises, gap, given),
        ]
    return [_bound(finding, given.get("starting_risk", math.inf)) for finding in findings]


def _given(**values: float | None) -> dict[str, float]:
    given = {name: value for name, value in values.items() if value is not None}
    for name, value in given.items():
        if not isinstance(value, numbers.Real) or not 0 <= value < math.inf:
            raise InputError(f"{name} is {value!r}. Use a finite number of 0 or more.")
    if given.keys() - {"starting_risk"} and (missing := [n for n in values if n not in given]):
        raise InputError(
            f"Theorem 2 also needs {' and '.join(missing)}. Give all three numbers, or leave the "
            "comparator out."
        )
    return {name: float(value) for name, value in given.items()}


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
    floor = Hypothesis(
        "The loss is never negative",
        "assumed",
        f"The risk can then fall by at most its starting value, declared as {start:.4g}.",
        steps,
    )
    premises, descent = replace(premises, grounds=[floor]), np.full(steps + 1, start)
    if "comparator_risk" not in given:
        return [path(premises, descent)]
    error = formulas.weakly_convex_optimisation_error(
        np.square(given["comparator_distance"]),
        premises.constants.weak_convexity,
        premises.step_sizes,
        descent,
    )
    covered = Hypothesis(COVERED, "assumed", "Its risk and its distance were declared.", steps)
    training = Finding(
        TRAINING_RISK,
        given["comparator_risk"] + error,
        [*descent_conditions(premises, "epsilon"), covered],
        {symbol: premises.named[symbol] for symbol in ("beta", "epsilon")} | dict(given),
    )
    return [path(premises, descent), training, true_risk(premises, training, gap)]


def _bound(finding: Finding, starting_risk: float) -> Bound:
    result, curve, hypotheses, constants = finding
    on_risk = result.quantity == "gap" or "risk" in result.quantity
    return Bound(
        result.name,
        result.source,
        result.quantity,
        "upper",
        result.formula,
        np.fmin(curve, np.inf),
        np.full(len(curve), starting_risk if on_risk else np.inf),
        tuple(hypotheses),
        dict(constants),
    )
