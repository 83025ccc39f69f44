"""Richards & Kuzborskij (2021) on a run: each formula with its hypotheses."""

import math

import numpy as np

from stablegd.base.arrays import Floats
from stablegd.models.losses import Squared
from stablegd.models.shallow import ShallowConstants
from stablegd.models.two_layer import TwoLayerNet
from stablegd.theory import shallow_formulas as formulas
from stablegd.theory.bound import ROUNDING, Bound, Hypothesis, checked, shown_below
from stablegd.theory.setting import Result, Setting

_PAPER = "Richards & Kuzborskij 2021"
_GAP = Result("shallow_gap", f"{_PAPER}, Theorem 1", "gap", "(4e^1.5·s + 4e³·s²)·Σ_T/T, s = G²ηT/n")
_GAP_FROM_STABILITY = Result(
    "shallow_gap_from_stability", f"{_PAPER}, Lemma 3", "gap", "G·√(2P·L_S) + ½G²P"
)
_STABILITY = Result(
    "shallow_stability", f"{_PAPER}, Lemma 4", "stability", "8e·G²·(η²T/n²)·(1 − 2ηκ)^−(T−1)·Σ_T"
)
_WIDTH = Result(
    "shallow_width", f"{_PAPER}, the width condition", "sufficient width", "18·(ηT)²·Cx⁴·B2²·C0"
)
_SMALLEST = Result(
    "shallow_smallest_eigenvalue", f"{_PAPER}, Lemma 1", "smallest eigenvalue", "−H·√(2·L_S)"
)
_LARGEST = Result(
    "shallow_largest_eigenvalue",
    f"{_PAPER}, Lemma 1",
    "largest eigenvalue",
    "min(ρ, G² + H·√(2·L_S))",
)
_RESULTS = (_GAP, _GAP_FROM_STABILITY, _STABILITY, _WIDTH, _SMALLEST, _LARGEST)


def shallow_bounds(setting: Setting) -> list[Bound]:
    """Evaluate Theorem 1 and Lemmas 1, 3 and 4, and the width that Theorem 1 needs."""
    run, risks = setting.run, setting.run.train_risk
    form = _form(setting)
    if any(hypothesis.status == "failed" for hypothesis in form):
        return [setting.bound(result, None, form) for result in _RESULTS]

    constants = ShallowConstants.of(run.start, setting.population)
    # Lemma 1 speaks of this sample alone, so the sample's own constants are exact for it.
    observed = ShallowConstants.of(run.start, setting.sample)
    step_size = float(run.step_sizes[0]) if run.steps else 0.0
    widths = formulas.sufficient_width(constants, run.start.width, setting.horizons)
    bounded = [*form, setting.bounded_inputs, setting.bounded_targets]
    averaged = [setting.in_expectation(), setting.one_run_estimates("training risk")]
    descent = [*bounded, *averaged, *_step_conditions(setting, constants)]
    named = _named(constants)
    return [
        setting.bound(
            _GAP,
            formulas.gap(constants, step_size, setting.n, risks),
            [*descent, _width_condition(run.start.width, widths)],
            named,
        ),
        _gap_from_stability(setting, constants, form),
        setting.bound(
            _STABILITY,
            formulas.stability(constants, step_size, setting.n, risks),
            [*descent, _contraction_condition(setting, constants)],
            named,
        ),
        setting.bound(_WIDTH, widths, bounded, named),
        setting.bound(
            _SMALLEST, formulas.smallest_eigenvalue(observed, risks), form, _named(observed)
        ),
        setting.bound(
            _LARGEST, formulas.largest_eigenvalue(observed, risks), form, _named(observed)
        ),
    ]


def _form(setting: Setting) -> list[Hypothesis]:
    net, loss = setting.run.start, setting.run.loss
    network = isinstance(net, TwoLayerNet)
    return [
        setting.fact(
            "The loss is squared",
            type(loss) is Squared,
            remedy=f"This run uses the {loss.name} loss.",
        ),
        setting.fact(
            "Only the first layer of a two-layer network is trained",
            network and net.trained == "first",
            remedy="Train a TwoLayerNet's first layer alone.",
        ),
        setting.fact(
            "There is one output, and its weights are ±1/√width",
            network
            and net.n_outputs == 1
            and np.allclose(np.abs(net.output) * net.width ** (0.5 - net.scaling), 1, 1e-12, 0),
            remedy="Use the scaling 0.5 and output weights of ±1.",
        ),
    ]


def _named(constants: ShallowConstants) -> dict[str, float]:
    return {
        "G": constants.model_slope,
        "H": constants.model_curvature,
        "C0": constants.start_loss,
        "kappa": constants.negative_curvature,
        "rho": constants.smoothness,
    }


def _step_conditions(setting: Setting, constants: ShallowConstants) -> list[Hypothesis]:
    sizes, largest = setting.run.step_sizes, setting.largest_steps()
    return [
        checked(
            "The step size is constant",
            np.concatenate([[True], sizes == sizes[:1]]),
            "",
            "This run follows a schedule.",
        ),
        checked(
            "The step is small: η ≤ 1/(2ρ)",
            largest <= constants.largest_step * ROUNDING,
            f"η = {largest[-1]:.3g} and 1/(2ρ) = {constants.largest_step:.3g}.",
            f"Use a step of at most {shown_below(constants.largest_step)}.",
        ),
    ]


def _contraction_condition(setting: Setting, constants: ShallowConstants) -> Hypothesis:
    largest = setting.largest_steps()
    products = np.where(largest > 0, 2 * largest * constants.negative_curvature, 0.0)
    return checked(
        "A step's expansion is finite: 2ηκ < 1",
        products < 1,
        f"2ηκ = {products[-1]:.3g}.",
        "Use a smaller step or a wider network.",
    )


def _width_condition(width: int, needed: Floats) -> Hypothesis:
    enough = f"{math.ceil(needed[-1]):,}" if needed[-1] < 1e15 else f"{needed[-1]:.3g}"
    return checked(
        "The network is wide: width ≥ 18·(ηT)²·Cx⁴·B2²·C0",
        needed <= width * ROUNDING,
        f"The width is {width:,}, and {len(needed) - 1:,} steps need {enough}.",
        "Use that width, or fewer or smaller steps.",
    )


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
