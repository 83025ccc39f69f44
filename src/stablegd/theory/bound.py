"""A theorem evaluated on a run, with the hypotheses that it rests on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from stablegd.base.arrays import Floats

Status = Literal["holds", "failed", "assumed"]
Quantity = Literal[
    "gap",
    "stability",
    "smallest eigenvalue",
    "largest eigenvalue",
    "sufficient width",
    "squared distance from the start",
    "training risk",
    "mean training risk",
    "true risk",
    "true error",
    "true risk of a random step",
    "excess risk",
    "optimisation error",
    "oracle",
]

# Lets a step or a width that sits exactly on a condition's boundary pass despite rounding.
ROUNDING = 1 + 1e-12


def shown_below(limit: float) -> str:
    """Write an upper limit to three digits, rounded down, so that the number shown meets it."""
    return f"{float(Context(3, ROUND_FLOOR).create_decimal(str(limit))):.3g}"


def shown_above(limit: float) -> str:
    """Write a lower limit to four digits, rounded up, so that the number shown meets it."""
    return f"{float(Context(4, ROUND_CEILING).create_decimal(str(limit))):.4g}"


@dataclass(frozen=True)
class Hypothesis:
    """One condition of a theorem.

    Attributes:
        statement: The condition, in words and symbols.
        status: "holds", "failed" (by the run's last step), or "assumed" (it concerns the
            population, which a sample cannot confirm).
        detail: The values behind the status and, for a failure, what would mend it.
        holds_through: The last step through which it has not failed, or −1 if there is none.
    """

    statement: str
    status: Status
    detail: str
    holds_through: int


def checked(statement: str, passes: NDArray[np.bool_], detail: str, remedy: str) -> Hypothesis:
    """Judge a condition from whether it is met at each step, (steps + 1,)."""
    if passes.all():
        return Hypothesis(statement, "holds", detail, len(passes) - 1)
    return Hypothesis(statement, "failed", f"{detail} {remedy}".strip(), int(np.argmin(passes)) - 1)


def any_failed(hypotheses: Sequence[Hypothesis]) -> bool:
    """Whether one of the conditions has failed by the last step."""
    return any(hypothesis.status == "failed" for hypothesis in hypotheses)


@dataclass(frozen=True, eq=False, repr=False)
class Bound:
    """A theorem's bound on one quantity, at every step of a run.

    Attributes:
        name: Unique among a run's bounds.
        source: The paper and the result.
        quantity: What is bounded. "gap" is the expected true risk minus the training risk.
        side: "upper" or "lower".
        formula: The right side, in the notation of the manual's page on bounds.
        curve: (steps + 1,). Past `applies_through` it is a formula's value and no guarantee. It is
            infinite where the formula has no value.
        trivial: (steps + 1,), the level at which the bound tells nothing new.
        hypotheses: Each condition of the theorem, with its status on this run.
        constants: The constants behind the value at the last step, by symbol.
        model: From `error_bound`, the very model that `value` is about.
    """

    name: str
    source: str
    quantity: Quantity
    side: Literal["upper", "lower"]
    formula: str
    curve: Floats
    trivial: Floats
    hypotheses: Sequence[Hypothesis]
    constants: Mapping[str, float]
    model: Any = None

    @property
    def value(self) -> float:
        """The bound at the last step."""
        return float(self.curve[-1])

    @property
    def applies_through(self) -> int:
        """The last step through which no hypothesis has failed, or −1 if there is none."""
        return min(hypothesis.holds_through for hypothesis in self.hypotheses)

    @property
    def applies(self) -> bool:
        """Whether no hypothesis has failed by the last step. Assumed ones may remain."""
        return self.applies_through == len(self.curve) - 1

    @property
    def vacuous(self) -> bool:
        """Whether the value at the last step is worse than the trivial bound."""
        return self.vacuous_at(-1)

    def vacuous_at(self, step: int) -> bool:
        """Whether the value at a step is worse than the trivial bound.

        Args:
            step: An index into `curve`.
        """
        value, sign = self.curve[step], 1 if self.side == "upper" else -1
        return bool(np.isinf(value) or sign * value > sign * self.trivial[step])

    def __repr__(self) -> str:
        relation = "≤" if self.side == "upper" else "≥"
        if self.applies:
            verdict = "applies, but is vacuous" if self.vacuous else "applies"
        elif self.applies_through > 0:
            last = self.applies_through
            verdict = f"applies only through step {last}, where it is {self.curve[last]:.3g}"
            verdict += " and vacuous" * self.vacuous_at(last)
        else:
            verdict = "does not apply"
        return f"<{self.name}: {self.quantity} {relation} {self.value:.3g} ({verdict})>"
