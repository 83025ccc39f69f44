"""A run as the theorems see it: its population's constants, and the hypotheses they all share."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from stablegd.base.arrays import Floats, as_positive
from stablegd.base.rows import is_lazy
from stablegd.base.weighted import sums_before
from stablegd.models.losses import Logistic
from stablegd.models.protocol import Model
from stablegd.models.smoothness import HasDerivativeBounds, HasKinks, Support
from stablegd.theory.bound import (
    ROUNDING,
    Bound,
    Hypothesis,
    Quantity,
    any_failed,
    checked,
    shown_above,
)
from stablegd.theory.declared import Declared, checked_comparator
from stablegd.training.trajectory import Trajectory


@dataclass(frozen=True)
class Result:
    """What a result of a paper is, apart from any run."""

    name: str
    source: str
    quantity: Quantity
    formula: str


class Finding(NamedTuple):
    """A result's curve (steps + 1,), with its hypotheses and its constants at the last step."""

    result: Result
    curve: Floats
    hypotheses: Sequence[Hypothesis]
    constants: Mapping[str, float]

    def as_bound(self, start_risk: float, path_lengths: Floats) -> Bound:
        """Add the level at which it tells nothing new, which follows from these two."""
        name, source, quantity, formula = astuple(self.result)
        lower = quantity == "smallest eigenvalue"
        trivial = nothing = np.full(len(self.curve), -np.inf if lower else np.inf)
        if quantity in ("gap", "oracle", "optimisation error") or "risk" in quantity:
            # A bound that large cannot show the trained model to be better than the start.
            trivial = np.full_like(nothing, start_risk)
        elif quantity == "stability":
            # Two runs that leave one point in opposite directions are twice a path apart.
            trivial = (2 * path_lengths) ** 2
        # An overflow times zero is NaN, and infinity is the safe reading of it.
        curve = np.where(np.isnan(self.curve), nothing, self.curve)
        named = {symbol: float(np.fmin(value, np.inf)) for symbol, value in self.constants.items()}
        side: Literal["upper", "lower"] = "lower" if lower else "upper"
        hypotheses = tuple(self.hypotheses)
        return Bound(name, source, quantity, side, formula, curve, trivial, hypotheses, named)


def largest_steps(step_sizes: Floats) -> Floats:
    """Return the largest step size used before each step, (steps + 1,)."""
    return np.maximum.accumulate(np.concatenate([[0.0], step_sizes]))


def constant_step(step_sizes: Floats, remedy: str = "Use one step size throughout.") -> Hypothesis:
    """Judge whether every step has the size of the first, with or without a run."""
    same = np.concatenate([[True], step_sizes == step_sizes[:1]])
    return checked("The step size is constant", same, "", remedy)


class Setting:
    """A run, with the bounds on its sample and on the population that the sample came from."""

    def __init__(self, run: Trajectory[Any], declared: Declared | None = None) -> None:
        self.run, self.declared, self.n = run, declared or Declared(), len(run.X)
        max_input_norm, max_target = self.declared.max_input_norm, self.declared.max_target
        self.horizons = sums_before(run.step_sizes)
        self.first_step = float(run.step_sizes[0]) if run.steps else 0.0
        self.refusals: list[Hypothesis] = []
        beyond = run.facts.beyond_plain_descent
        self.plain_descent = beyond is None
        if extra := beyond or (run.automatic_steps and "automatic step sizes"):
            self._refuse(
                "The run is plain descent on the mean loss, with step sizes given in advance",
                f"This run uses {extra}, which neither paper covers. Train without that for a "
                "bound. The measurements hold either way.",
            )
        kinked = (part for part in (run.start, run.loss) if isinstance(part, HasKinks))
        if kinks := sorted({kink for part in kinked for kink in part.kinks}):
            self._refuse(
                "The loss is smooth in the parameters",
                f"It uses {' and '.join(kinks)}, so its derivatives jump. The measurements hold, "
                "and the theorems do not. For a bound, use smooth parts such as GELU, tanh and "
                "average pooling.",
            )
        self.sample = _support(run.start, run.X, run.recipe.problem.targets)
        seen = _support(run.start, *run.recipe.problem.trained)
        if max_target is None and isinstance(run.loss, Logistic):
            max_target = seen.target

        input_norm, self.bounded_inputs = self._limit(
            "‖x‖ ≤ Cx for the whole population", "max_input_norm", max_input_norm, seen.input_norm
        )
        target, self.bounded_targets = self._limit(
            "|y| ≤ Cy for the whole population", "max_target", max_target, seen.target
        )
        start_error = seen.start_error
        limited = max_input_norm is not None or max_target is not None
        known = isinstance(run.start, HasDerivativeBounds)
        start_prediction = run.start.prediction_bound(input_norm) if known else 0.0
        if limited and known:
            start_error = target + start_prediction
        elif start_prediction:
            # Unless the model starts at f = 0, Cx and Cy alone do not give the sample's value.
            note = f"The sample's largest starting error, {start_error:.4g}, stands in too."
            detail = f"{self.bounded_targets.detail} {note}"
            self.bounded_targets = replace(self.bounded_targets, detail=detail)
        self.population = Support(input_norm, target, start_error)

    @cached_property
    def comparator(self) -> Model | None:
        """The declared comparator, once it is known to be the run's model at other parameters."""
        declared = self.declared.comparator
        return None if declared is None else checked_comparator(self.run, declared)

    def _refuse(self, statement: str, detail: str) -> None:
        self.refusals.append(self.fact(statement, False, detail))

    def _limit(
        self, statement: str, argument: str, declared: float | None, seen: float
    ) -> tuple[float, Hypothesis]:
        if declared is None:
            detail = f"The sample's maximum, {seen:.4g}, stands in. Declare one with {argument}."
            return seen, self.assumed(statement, detail)
        declared = as_positive(declared, argument)
        return max(declared, seen), self.fact(
            statement,
            seen <= declared * ROUNDING,
            f"Declared as {declared:.4g}.",
            f"The sample reaches {shown_above(seen)}; declare at least that.",
        )

    def rules_out(self, form: Sequence[Hypothesis]) -> bool:
        """Say whether a formula with these conditions on the problem has no meaning for the run.

        Beyond plain descent none has. Such a run may not even have a risk for each step, and its
        steps are not gradients, so they refute no constant.
        """
        return not self.plain_descent or any_failed(form)

    def fact(self, statement: str, true: bool, detail: str = "", remedy: str = "") -> Hypothesis:
        """Judge a condition that does not depend on the step."""
        return checked(statement, np.full(self.run.steps + 1, true), detail, remedy)

    def assumed(self, statement: str, detail: str) -> Hypothesis:
        """State a condition that the sample cannot confirm."""
        return Hypothesis(statement, "assumed", detail, self.run.steps)

    def one_output(self) -> Hypothesis:
        return self.fact("The model has one output", self.run.start.n_outputs == 1)

    def in_expectation(self) -> Hypothesis:
        return self.assumed(
            "The rows are i.i.d., and the start, the step sizes and the step are fixed in advance",
            "The bound is on an average over samples. It does not cover a step or a scaling that "
            "was chosen from the data.",
        )

    def one_run_estimates(self, what: str) -> Hypothesis:
        return self.assumed(
            f"This run's {what} stands in for its expectation",
            "One run only estimates the right side.",
        )

    def bound(
        self,
        result: Result,
        curve: Floats | None,
        hypotheses: Sequence[Hypothesis],
        constants: Mapping[str, float] | None = None,
    ) -> Bound:
        """Attach a result's curve, or None if its formula has no meaning for this run."""
        if self.refusals or curve is None:
            curve = np.full(self.run.steps + 1, np.nan)
        finding = Finding(result, curve, [*self.refusals, *hypotheses], constants or {})
        return finding.as_bound(self.run.train_risk[0], sums_before(self.run.step_lengths))


def _support(model: Model, inputs: Floats, targets: Floats) -> Support:
    """A Dataset may augment its rows, so what was read of it bounds nothing."""
    if is_lazy(inputs):
        return Support(np.inf, np.inf, np.inf)
    return Support.of_sample(model, inputs, targets)
