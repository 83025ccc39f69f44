"""Steps and widths that meet Richards & Kuzborskij's Theorem 1, worked out before any training."""

import math
from bisect import bisect_left
from dataclasses import dataclass

from stablegd.base.arrays import as_count, as_positive, choose
from stablegd.base.errors import InputError
from stablegd.models.activations import ACTIVATIONS
from stablegd.models.shallow import ShallowConstants
from stablegd.theory.bound import ROUNDING, shown_below

_MOST_PAIRS = 1 << 61


@dataclass(frozen=True)
class Plan:
    """Solve the step condition η ≤ 1/(2ρ) and the width condition 3ηTκ ≤ 1 for a population.

    The setting is the paper's: the squared loss, the first layer trained, and outputs of ±1/√width.

    Args:
        max_input_norm: Cx, a bound on ‖x‖ for every possible row.
        max_target: Cy, a bound on |y|.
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
        """Return the largest safe step size at this width."""
        return self._constants(as_count(width, "The width")).largest_step

    def steps_for(self, width: int, step_size: float | None = None) -> int:
        """Return the most steps that this width allows, by default at its largest safe step."""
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

        Without a step size, each width is taken at its own largest safe step.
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
