"""Richards & Kuzborskij (2021) on a run: each formula with its hypotheses."""

import numpy as np

from stablegd.models.shallow import ShallowConstants
from stablegd.theory.bound import Bound, Hypothesis
from stablegd.theory.setting import Result, Setting
from stablegd.theory.shallow import formulas
from stablegd.theory.shallow.conditions import (
    PAPER,
    contraction_condition,
    named_constants,
    paper_form,
    step_conditions,
    width_condition,
)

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


def shallow_bounds(setting: Setting) -> list[Bound]:
    """Evaluate Theorem 1 and Lemmas 1, 3 and 4, and the width that Theorem 1 needs."""
    run, risks = setting.run, setting.run.train_risk
    form = paper_form(setting)
    if any(hypothesis.status == "failed" for hypothesis in form):
        return [setting.bound(result, None, form) for result in _RESULTS]

    constants = ShallowConstants.of(run.start, setting.population)
    # Lemma 1 speaks of this sample alone, so the sample's own constants are exact for it.
    observed = ShallowConstants.of(run.start, setting.sample)
    step_size = float(run.step_sizes[0]) if run.steps else 0.0
    widths = formulas.sufficient_width(constants, run.start.width, setting.horizons)
    bounded = [*form, setting.bounded_inputs, setting.bounded_targets]
    averaged = [setting.in_expectation(), setting.one_run_estimates("training risk")]
    descent = [*bounded, *averaged, *step_conditions(setting, constants)]
    named = named_constants(constants)
    return [
        setting.bound(
            _GAP,
            formulas.gap(constants, step_size, setting.n, risks),
            [*descent, width_condition(run.start.width, widths)],
            named,
        ),
        _gap_from_stability(setting, constants, form),
        setting.bound(
            _STABILITY,
            formulas.stability(constants, step_size, setting.n, risks),
            [*descent, contraction_condition(setting, constants)],
            named,
        ),
        setting.bound(_WIDTH, widths, bounded, named),
        setting.bound(
            _SMALLEST,
            formulas.smallest_eigenvalue(observed, risks),
            form,
            named_constants(observed),
        ),
        setting.bound(
            _LARGEST, formulas.largest_eigenvalue(observed, risks), form, named_constants(observed)
        ),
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
