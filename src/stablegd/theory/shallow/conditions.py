"""The hypotheses that Richards & Kuzborskij's results share, judged on a run."""

import math

import numpy as np

from stablegd.base.arrays import Floats
from stablegd.models.losses import Squared
from stablegd.models.shallow import ShallowConstants
from stablegd.models.two_layer import TwoLayerNet
from stablegd.theory.bound import ROUNDING, Hypothesis, checked, shown_below
from stablegd.theory.setting import Setting, largest_steps

PAPER = "Richards & Kuzborskij 2021"


def paper_form(setting: Setting) -> list[Hypothesis]:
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


def named_constants(constants: ShallowConstants) -> dict[str, float]:
    return {
        "G": constants.model_slope,
        "H": constants.model_curvature,
        "C0": constants.start_loss,
        "kappa": constants.negative_curvature,
        "rho": constants.smoothness,
    }


def step_conditions(setting: Setting, constants: ShallowConstants) -> list[Hypothesis]:
    sizes, largest = setting.run.step_sizes, largest_steps(setting.run.step_sizes)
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


def contraction_condition(setting: Setting, constants: ShallowConstants) -> Hypothesis:
    largest = largest_steps(setting.run.step_sizes)
    products = np.where(largest > 0, 2 * largest * constants.negative_curvature, 0.0)
    return checked(
        "A step's expansion is finite: 2ηκ < 1",
        products < 1,
        f"2ηκ = {products[-1]:.3g}.",
        "Use a smaller step or a wider network.",
    )


def width_condition(width: int, needed: Floats) -> Hypothesis:
    enough = f"{math.ceil(needed[-1]):,}" if needed[-1] < 1e15 else f"{needed[-1]:.3g}"
    return checked(
        "The network is wide: width ≥ 18·(ηT)²·Cx⁴·B2²·C0",
        needed <= width * ROUNDING,
        f"The width is {width:,}, and {len(needed) - 1:,} steps need {enough}.",
        "Use that width, or fewer or smaller steps.",
    )
