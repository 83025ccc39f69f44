"""Richards & Kuzborskij (2021) on a run: its curvature, stability, gap, path and risks."""

from dataclasses import replace
from typing import Any

import numpy as np

from stablegd.base.arrays import Floats
from stablegd.models.protocol import Model
from stablegd.models.shallow import ShallowConstants
from stablegd.models.two_layer import TwoLayerNet
from stablegd.theory.bound import Bound, Hypothesis
from stablegd.theory.penalised import lowest, risk_at
from stablegd.theory.setting import Result, Setting
from stablegd.theory.shallow import PAPER, formulas
from stablegd.theory.shallow.conditions import (
    contraction_condition,
    named_constants,
    paper_form,
    step_conditions,
    width_condition,
)
from stablegd.theory.shallow.oracle import search
from stablegd.training.trajectory import Trajectory

_GAP = Result("shallow_gap", f"{PAPER}, Theorem 1", "gap", "(4e^1.5·s + 4e³·s²)·Σ_T/T, s = G²ηT/n")
_GAP_FROM_STABILITY = Result(
    "shallow_gap_from_stability", f"{PAPER}, Lemma 3", "gap", "G·√(2P·L_S) + ½G²P"
)
_STABILITY = Result(
    "shallow_stability", f"{PAPER}, Lemma 4", "stability", "8e·G²·(η²T/n²)·(1 − 2ηκ)^−(T−1)·Σ_T"
)
_WIDTH = Result(
    "shallow_width", f"{PAPER}, the width condition", "sufficient width", "18·(ηT)²·Cx⁴·B2²·C0"
)
_SMALLEST = Result(
    "shallow_smallest_eigenvalue", f"{PAPER}, Lemma 1", "smallest eigenvalue", "−H·√(2·L_S)"
)
_LARGEST = Result(
    "shallow_largest_eigenvalue",
    f"{PAPER}, Lemma 1",
    "largest eigenvalue",
    "min(ρ, G² + H·√(2·L_S))",
)
_RESULTS = (_GAP, _GAP_FROM_STABILITY, _STABILITY, _WIDTH, _SMALLEST, _LARGEST)

_PATH = Result(
    "shallow_path_length",
    f"{PAPER}, Lemma 6",
    "squared distance from the start",
    "ηT·(L_S(W₀) − L_S(W_T))/(1 − ηρ/2)",
)
_OPTIMISATION = Result(
    "shallow_optimisation",
    f"{PAPER}, Lemma 2",
    "training risk",
    "Δ = min_W L_S(W) + ½(1/(ηT) + κ_S)·‖W − W₀‖²",
)
_GAP_BEFORE_TRAINING = Result(
    "shallow_gap_before_training", f"{PAPER}, Corollary 1", "gap", "A·C0, A = 4e^1.5·s + 4e³·s²"
)
_TRUE_RISK = Result("shallow_true_risk", f"{PAPER}, Corollary 2", "true risk", "(1 + 2A)·Δ")
_EXCESS_RISK = Result(
    "shallow_excess_risk",
    f"{PAPER}, consistency of early stopping",
    "excess risk",
    "A·σ² + (1 + 2A)·2R²/(3ηT)",
)

# Each costs a pass over the data, and the last digits of Δ are of no use in a loose bound.
_MOST_EVALUATIONS = 3


def shallow_bounds(setting: Setting) -> list[Bound]:
    """Evaluate Theorem 1 and Lemmas 1, 3 and 4, and the width that Theorem 1 needs."""
    run, risks = setting.run, setting.run.train_risk
    form = paper_form(setting)
    if setting.rules_out(form):
        return [setting.bound(result, None, form) for result in _RESULTS]

    constants = ShallowConstants.of(run.start, setting.population)
    # Lemma 1 speaks of this sample alone, so the sample's own constants are exact for it.
    observed = ShallowConstants.of(run.start, setting.sample)
    widths = formulas.sufficient_width(constants, run.start.width, setting.horizons)
    bounded = [*form, setting.bounded_inputs, setting.bounded_targets]
    averaged = [setting.in_expectation(), setting.one_run_estimates("training risk")]
    descent = [*bounded, *averaged, *step_conditions(setting, constants)]
    named, own = named_constants(constants), named_constants(observed)
    gap = formulas.gap(constants, setting.first_step, setting.n, risks)
    stability = formulas.stability(constants, setting.first_step, setting.n, risks)
    wide = width_condition(run.start.width, widths)
    contracts = contraction_condition(setting, constants)
    return [
        setting.bound(_GAP, gap, [*descent, wide], named),
        _gap_from_stability(setting, constants, form),
        setting.bound(_STABILITY, stability, [*descent, contracts], named),
        setting.bound(_WIDTH, widths, bounded, named),
        setting.bound(_SMALLEST, formulas.smallest_eigenvalue(observed, risks), form, own),
        setting.bound(_LARGEST, formulas.largest_eigenvalue(observed, risks), form, own),
    ]


def _gap_from_stability(
    setting: Setting, constants: ShallowConstants, form: list[Hypothesis]
) -> Bound:
    """Lemma 3 with the measured stability, which is known at the checkpoints.

    A bound must not interpolate, so between checkpoints the curve is infinite.
    """
    run, measured = setting.run, setting.run.spectral_stability
    hypotheses = [
        *form,
        setting.bounded_inputs,
        setting.in_expectation(),
        setting.one_run_estimates("training risk and measured stability P"),
        setting.fact(
            "The replace-one stability was measured",
            measured is not None,
            remedy="Train with replace-one neighbours, or at least two leave-one-out neighbours.",
        ),
    ]
    if measured is None:
        return setting.bound(_GAP_FROM_STABILITY, None, hypotheses)
    curve = np.full(run.steps + 1, np.inf)
    risks = run.train_risk[run.checkpoints]
    curve[run.checkpoints] = formulas.gap_from_stability(constants, measured, risks)
    named = {"G": constants.model_slope, "P": float(measured[-1])}
    return setting.bound(_GAP_FROM_STABILITY, curve, hypotheses, named)


def shallow_risk_bounds(setting: Setting) -> list[Bound]:
    """Evaluate Lemmas 2 and 6 and Corollaries 1 and 2, and the excess risk given a teacher."""
    run = setting.run
    teacher, variance = setting.declared.comparator, setting.declared.noise_variance
    form = paper_form(setting)
    if setting.rules_out(form):
        results = [_PATH, _OPTIMISATION, _GAP_BEFORE_TRAINING, _TRUE_RISK]
        if teacher is not None and variance is not None:
            results.append(_EXCESS_RISK)
        return [setting.bound(result, None, form) for result in results]

    # Lemmas 2 and 6 speak of this sample alone, so the sample's own constants are exact for them.
    observed = ShallowConstants.of(run.start, setting.sample)
    descent = [*form, *step_conditions(setting, observed)]
    path = formulas.path_length(observed, setting.first_step, run.train_risk)
    oracles, point = _least_objective(setting, observed, min(h.holds_through for h in descent))

    constants = ShallowConstants.of(run.start, setting.population)
    widths = formulas.sufficient_width(constants, run.start.width, setting.horizons)
    theorem = [
        *form,
        setting.bounded_inputs,
        setting.bounded_targets,
        setting.in_expectation(),
        *step_conditions(setting, constants),
        width_condition(run.start.width, widths),
    ]
    factor = formulas.gap_factor(constants, setting.n, setting.horizons[-1])
    named = {**named_constants(constants), "A": float(factor)}
    gap = formulas.gap_from_start(constants, setting.n, setting.horizons, constants.start_loss)
    true_risk = formulas.true_risk(constants, setting.n, setting.horizons, oracles)
    with_oracle = [*theorem, setting.one_run_estimates("oracle Δ")]
    found = [
        setting.bound(_PATH, path, descent, named_constants(observed)),
        setting.bound(_OPTIMISATION, oracles, descent, named_constants(observed) | point),
        setting.bound(_GAP_BEFORE_TRAINING, gap, theorem, named),
        setting.bound(_TRUE_RISK, true_risk, with_oracle, named | {"oracle": oracles[-1]}),
    ]
    if teacher is not None and variance is not None:
        found.append(_excess_risk(setting, teacher, variance, theorem, named))
    return found


def _least_objective(
    setting: Setting, constants: ShallowConstants, last_valid: int
) -> tuple[Floats, dict[str, float]]:
    """Bound Δ at each step by the best candidate point, and describe the last step's point.

    The candidates are the checkpoints, the comparator, and a short search for the minimiser at the
    last step that Lemma 2 covers.
    """
    run, comparator = setting.run, setting.declared.comparator
    points = list(zip(run.train_risk[run.checkpoints], run.distance_from_start, strict=True))
    if comparator is not None and not _differences(comparator, run.start):
        points.append((risk_at(run, comparator.parameters), _distance(run, comparator)))
    if last_valid > 0:
        found = search(setting, last_valid, _MOST_EVALUATIONS)
        points.append((found.risk, found.distance))

    strengths = formulas.oracle_strength(constants, run.train_risk[0], setting.horizons)
    least, best = lowest([formulas.oracle_objective(strengths, *point) for point in points])
    return least, {"oracle_risk": points[best][0], "oracle_distance": points[best][1]}


def _excess_risk(
    setting: Setting,
    teacher: Model,
    variance: float,
    theorem: list[Hypothesis],
    named: dict[str, float],
) -> Bound:
    run = setting.run
    constants = ShallowConstants.of(run.start, setting.population)
    differences = _differences(teacher, run.start)
    same_form = setting.fact(
        "The teacher differs from the run's network only in its hidden weights",
        not differences,
        remedy=f"The comparator differs in its {' and '.join(differences)}. "
        "Build it with run.start.with_parameters.",
    )
    if differences:
        return setting.bound(_EXCESS_RISK, None, [*theorem, same_form])

    clean = teacher.predict(run.X).ravel()
    distance, noise = _distance(run, teacher), _noise_condition(setting, clean, variance)
    curve = formulas.excess_risk(constants, setting.n, setting.horizons, distance, variance)
    named = named | {"R": distance, "noise_variance": variance}
    bound = setting.bound(_EXCESS_RISK, curve, [*theorem, same_form, noise], named)
    # The level to beat is the untrained network's excess risk, which leaves the noise out.
    untrained = np.mean(np.square(run.start.predict(run.X).ravel() - clean)) / 2
    return replace(bound, trivial=np.full(run.steps + 1, untrained))


def _noise_condition(setting: Setting, clean: Floats, variance: float) -> Hypothesis:
    """A sample cannot confirm the noise's law, but it can refute a claim that there is none."""
    statement = "The targets are the teacher's, plus centred noise of variance σ²"
    targets = setting.run.y.ravel()
    noise = targets - clean
    detail = f"σ² is declared as {variance:.4g}, and the sample's is {np.mean(noise**2):.4g}."
    # The tolerance admits targets that were stored in single precision.
    if variance == 0 and np.abs(noise).max() > 1e-6 * np.abs(targets).max() + 1e-12:
        return setting.fact(statement, False, detail, "Declare the noise's variance.")
    return setting.assumed(statement, detail)


def _differences(other: Model, net: TwoLayerNet) -> list[str]:
    """Name what keeps another model from being `net` with other hidden weights."""
    if not isinstance(other, TwoLayerNet):
        return ["kind of model"]
    if other.hidden.shape != net.hidden.shape:
        return ["width or number of inputs"]
    same = {
        "activation": other.activation == net.activation,
        "scaling": other.scaling == net.scaling,
        "trained layers": other.trained == net.trained,
        "output weights": np.array_equal(other.layers.output, net.layers.output),
    }
    return [name for name, equal in same.items() if not equal]


def _distance(run: Trajectory[Any], other: Model) -> float:
    return float(np.linalg.norm(other.parameters - run.start.parameters))
