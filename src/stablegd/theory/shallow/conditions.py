"""The hypotheses of Richards & Kuzborskij's results: judged on a run, or solved for by a `Plan`."""

import math
from bisect import bisect_left
from dataclasses import dataclass

import numpy as np

from stablegd.base.arrays import Floats, as_count, as_positive, choose
from stablegd.base.errors import InputError
from stablegd.models.activations import ACTIVATIONS
from stablegd.models.losses import Squared
from stablegd.models.shallow import ShallowConstants
from stablegd.models.two_layer import TwoLayerNet
from stablegd.theory.bound import ROUNDING, Hypothesis, checked, shown_below
from stablegd.theory.setting import Setting, constant_step, largest_steps

_MOST_PAIRS = 1 << 61


def paper_form(setting: Setting) -> list[Hypothesis]:
    net, loss = setting.run.start, setting.run.loss
    network = isinstance(net, TwoLayerNet)
    other_loss = f"This run uses the {loss.name} loss."
    return [
        setting.fact("The loss is squared", type(loss) is Squared, remedy=other_loss),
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
        constant_step(sizes, "This run follows a schedule."),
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


def shown_width(needed: float) -> str:
    return f"{math.ceil(needed):,}" if needed < 1e15 else f"{needed:.3g}"


def width_condition(width: int, needed: Floats) -> Hypothesis:
    return checked(
        "The network is wide: width ≥ 18·(ηT)²·Cx⁴·B2²·C0",
        needed <= width * ROUNDING,
        f"The width is {width:,}, and {len(needed) - 1:,} steps need {shown_width(needed[-1])}.",
        "Use that width, or fewer or smaller steps.",
    )


@dataclass(frozen=True)
class Plan:
    """Solve the step condition η ≤ 1/(2ρ) and the width condition 3ηTκ ≤ 1 for a population.

    The setting is the paper's: the squared loss, the first layer trained, and outputs of ±1/√width.

    Attributes:
        max_input_norm: Cx, a bound on ‖x‖ for every possible row.
        max_target: Cy, a bound on |y|.
        activation: The name of the network's activation.
        max_start_error: A bound on |f − y| at the start. The default, Cy, is right for
            `TwoLayerNet.random`, which starts at f = 0.
    """

    max_input_norm: float
    max_target: float
    activation: str = "tanh"
    max_start_error: float | None = None

    def __post_init__(self) -> None:
        as_positive(self.max_input_norm, "max_input_norm")
        as_positive(self.max_target, "max_target")
        choose(self.activation, ACTIVATIONS, "activation")
        if self.max_start_error is not None:
            as_positive(self.max_start_error, "max_start_error")
        if not 0 < self._constants(1).negative_curvature * self._constants(1).smoothness < math.inf:
            raise InputError("The constants overflow or vanish. Scale the data to a size near 1.")

    def largest_step(self, width: int) -> float:
        """Return the largest safe step size at this width.

        Args:
            width: The number of hidden neurons.
        """
        return self._constants(as_count(width, "The width")).largest_step

    def steps_for(self, width: int, step_size: float | None = None) -> int:
        """Return the most steps that this width allows.

        Args:
            width: The number of hidden neurons.
            step_size: A safe step size. The default is the largest.
        """
        largest = self.largest_step(width)
        step_size = largest if step_size is None else as_positive(step_size, "The step size")
        if step_size > largest * ROUNDING:
            raise InputError(
                f"The step size {step_size:.3g} is not safe at width {width:,}. "
                f"Use at most {shown_below(largest)}."
            )
        return math.floor(1 / (3 * step_size * self._constants(width).negative_curvature))

    def width_for(self, steps: int, step_size: float | None = None) -> int:
        """Return the least even width at which both conditions hold for this many steps.

        Args:
            steps: The length of the run.
            step_size: Without one, each width is taken at its own largest safe step.
        """
        steps = as_count(steps, "The number of steps", 0)
        if step_size is not None:
            step_size = as_positive(step_size, "The step size")

        def enough(pairs: int) -> bool:
            safe = step_size is None or step_size <= self.largest_step(2 * pairs) * ROUNDING
            return safe and self.steps_for(2 * pairs, step_size) >= steps

        if not enough(_MOST_PAIRS):
            limit = 0.5 / self._constants(1).squared_slope
            raise InputError(
                f"No width allows {steps:,} steps of this size. Use fewer steps, and a step size "
                f"below 1/(2G²) = {limit:.3g}."
            )
        return 2 * bisect_left(range(_MOST_PAIRS), True, lo=1, key=enough)

    def _constants(self, width: int) -> ShallowConstants:
        phi, norm = choose(self.activation, ACTIVATIONS, "activation"), self.max_input_norm
        start_error = self.max_start_error or self.max_target
        return ShallowConstants(
            model_slope=norm * phi.max_first,
            model_curvature=norm * norm * phi.max_second / math.sqrt(width),
            start_loss=start_error * start_error / 2,
            max_error=math.sqrt(width) * phi.max_value + self.max_target,
        )
