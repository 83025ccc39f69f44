"""Richards & Rabbat's bounds on the path and on the risk: each formula with its hypotheses."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from stablegd.base.arrays import Floats
from stablegd.theory.bound import Bound, Hypothesis
from stablegd.theory.setting import Result, Setting, largest_steps
from stablegd.theory.weak import formulas
from stablegd.theory.weak.comparison import (
    Point,
    checkpoint_points,
    declared_point,
    penalised_point,
    smoothness_covering,
)
from stablegd.theory.weak.conditions import PAPER, constant_step
from stablegd.theory.weak.gap_bounds import uniform_gap
from stablegd.theory.weak.nonconvexity import Nonconvexity, mean_nonconvexity
from stablegd.theory.weak.premises import (
    Finding,
    Premises,
    derivable,
    premises_of,
    risk_rounding,
    unless_refuted,
)
from stablegd.training.run import Run

_PATH = Result(
    "weakly_convex_path",
    f"{PAPER}, Lemmas 3 and 4, the second claim",
    "squared distance from the start",
    "ηT(R_0 − R_T)/(1 − ηβ/2)",
)
TRAINING_RISK = Result(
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
COVERED = "The constants hold at the comparison point u"


def optimisation_bounds(setting: Setting) -> list[Bound]:
    """Evaluate the path bound and Theorem 2, and Lemma 4 if a G was declared."""
    run, declared = setting.run, setting.declared
    results = [_PATH, TRAINING_RISK, TRUE_RISK]
    if declared.nonconvexity is not None:
        results.append(_GENERALISED)
    points = checkpoint_points(run)
    if declared.comparator is not None:
        points.append(declared_point(run, declared.comparator))
    # All but the gap concern this sample alone, so its own maxima serve.
    sample, population = (premises_of(setting, population=whole) for whole in (False, True))
    if sample is None or population is None:
        return [setting.bound(result, None, derivable(setting)) for result in results]

    if solved := solved_point(run, sample):
        points.append(solved)
    training = training_risk_against(setting, sample, points)
    gap = uniform_gap(population, setting.n, setting.in_expectation())
    findings = [
        path(sample, _descent(run)),
        training,
        true_risk(population, training, gap, [setting.one_run_estimates("Q")]),
    ]
    if declared.nonconvexity is not None:
        findings.append(_generalised(setting, sample, declared.nonconvexity, points))
    return [setting.bound(*finding) for finding in findings]


def path(premises: Premises, descent: Floats) -> Finding:
    """Evaluate the path bound, from R_0 − R_t or more at each step."""
    sizes = premises.step_sizes
    horizons = np.concatenate([[0.0], np.cumsum(sizes)])
    eta_beta = largest_steps(sizes) * premises.constants.smoothness
    curve = formulas.squared_distance_from_start(horizons, descent, eta_beta)
    hypotheses = [*premises.needing("beta"), premises.small_step(2.0)]
    return Finding(_PATH, curve, hypotheses, {"beta": premises.named["beta"]})


def descent_conditions(premises: Premises, *symbols: str) -> list[Hypothesis]:
    """Return what Theorem 2 and Lemma 4 ask of the steps, and of β and these other constants."""
    needed = premises.needing("beta", *symbols)
    return [*needed, constant_step(premises.step_sizes), premises.small_step(1.0)]


def covered_through(premises: Premises) -> int:
    """Return the last step at which Theorem 2 bounds the training risk."""
    return min(hypothesis.holds_through for hypothesis in descent_conditions(premises, "epsilon"))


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


def solved_point(run: Run[Any], sample: Premises) -> Point | None:
    """Return the penalised minimiser for the last step that Theorem 2 covers, if there is one."""
    step = covered_through(sample)
    horizon, weak_convexity = run.step_sizes[:step].sum(), sample.constants.weak_convexity[step]
    if step < 1 or horizon == 0 or not math.isfinite(1 / horizon + 2 * weak_convexity):
        return None
    return penalised_point(run, step, float(weak_convexity))


def training_risk_against(setting: Setting, sample: Premises, points: Sequence[Point]) -> Finding:
    """Evaluate Theorem 2's Q at each step, at the best of the points."""
    run, errors = setting.run, [error_against(setting, sample, point) for point in points]
    curve, best = _lowest(points, np.array([error for error, _ in errors]))
    detail = f"At the last step, u is {points[best].origin}."
    if sample.claims:
        covered = setting.assumed(COVERED, f"{detail} The declared set must hold it.")
        rounding = risk_rounding(run.train_risk[0], run.dtype)
        reached = mean_of_steps(run.train_risk) <= curve + rounding
        # Where another hypothesis has failed, that one explains a risk above the bound.
        reached[covered_through(sample) + 1 :] = True
        evidence = "The run's own risk exceeds the bound, so they do not. Declare larger ones."
        covered = unless_refuted(covered, reached, evidence)
    else:
        covered = setting.fact(COVERED, True, f"{detail} ε was enlarged as far as it needs.")
    named = {"beta": sample.named["beta"], "epsilon": float(errors[best][1][-1])}
    named |= _named(points[best])
    return Finding(TRAINING_RISK, curve, [*descent_conditions(sample, "epsilon"), covered], named)


def error_against(setting: Setting, sample: Premises, point: Point) -> tuple[Floats, Floats]:
    """Return Theorem 2's bound on R̄ − R(u) at each step, and the ε that covers the run and u.

    β need not cover u, since the proof uses it only along the run's own steps.
    """
    run, constants = setting.run, sample.constants
    if sample.support is not None:
        arguments = run.loss, sample.support, setting.horizons
        constants = smoothness_covering(run.start, [point.model], *arguments)
    error = formulas.weakly_convex_optimisation_error(
        point.squared_distance, constants.weak_convexity, run.step_sizes, _descent(run)
    )
    return error, constants.weak_convexity


def mean_of_steps(values: Floats) -> Floats:
    """Return the mean over steps 1 to t, for each t. With no step taken, it is the start's."""
    return np.concatenate([values[:1], np.cumsum(values[1:]) / np.arange(1, len(values))])


def _generalised(
    setting: Setting, sample: Premises, nonconvexity: Nonconvexity, points: Sequence[Point]
) -> Finding:
    means, assumption = mean_nonconvexity(setting.run, nonconvexity, points)
    distances = np.array([[point.squared_distance] for point in points])
    curve, best = _lowest(points, formulas.optimisation_error(distances, setting.horizons, means))
    named = {"beta": sample.named["beta"], "mean_G": float(means[best, -1])} | _named(points[best])
    return Finding(_GENERALISED, curve, [*descent_conditions(sample), assumption], named)


def _lowest(points: Sequence[Point], errors: Floats) -> tuple[Floats, int]:
    """Return the least R(u) + error at each step, and the point that gives it at the last."""
    curves = np.fmin(errors + [[point.risk] for point in points], np.inf)
    return curves.min(axis=0), int(curves[:, -1].argmin())


def _descent(run: Run[Any]) -> Floats:
    return np.asarray(np.maximum(run.train_risk[0] - run.train_risk, 0.0))


def _named(point: Point) -> dict[str, float]:
    named = {"comparator_risk": point.risk, "comparator_distance": point.squared_distance**0.5}
    return (
        named if point.converged is None else named | {"solver_converged": float(point.converged)}
    )
