"""What a check is made of: a statement, the cases that test it, and a counterexample."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

# Half of each statement's cases take at least this many steps.
LONG_RUN = 5


@dataclass(frozen=True)
class Statement:
    """An inequality, arranged as left ≤ right with right ≥ 0, so that left/right is its tightness.

    Attributes:
        name: Unique, and says what the inequality means.
        source: The paper and the result, as in `Bound.source`.
        failure_probability: For a probabilistic statement, the chance with which a case may fail.
    """

    name: str
    source: str
    inequality: str
    failure_probability: float = 0.0


@dataclass(frozen=True)
class Case:
    """Both sides of a statement on one input that meets its hypotheses.

    The sides may be arrays, such as one entry for each step, and must then hold in every entry.

    Attributes:
        steps: The length of the run behind the case, or None if there is no run.
        slack: The absolute rounding error that the left side may carry.
    """

    left: ArrayLike
    right: ArrayLike
    steps: int | None = None
    slack: float = 1e-10

    @classmethod
    def equal(cls, first: ArrayLike, second: ArrayLike, slack: float = 1e-10) -> "Case":
        """State an identity as two inequalities, after one shift that makes both sides positive."""
        pair = np.array(np.broadcast_arrays(first, second), dtype=float)
        pair += np.where(pair.min(axis=0) < 0, 2 * np.abs(pair).max(axis=0), 0.0)
        return cls(pair, pair[::-1], slack=slack)

    @property
    def ratio(self) -> float:
        """The least factor on the right side at which the case still holds. NaN never holds."""
        excess, right = np.broadcast_arrays(np.asarray(self.left, float) - self.slack, self.right)
        if (
            np.isnan(excess).any()
            or np.isnan(right).any()
            or (excess[right <= 0] > right[right <= 0]).any()
        ):
            return np.inf
        return float(np.max(excess[right > 0] / right[right > 0], initial=0.0))


@dataclass(frozen=True)
class Family:
    """Statements that share their random inputs.

    Attributes:
        draw: Takes a generator, and whether runs must have `LONG_RUN` steps or more. It returns a
            case by name for each statement whose hypotheses the input meets, and omits the others.
    """

    statements: Sequence[Statement]
    draw: Callable[[np.random.Generator, bool], Mapping[str, Case]]


@dataclass(frozen=True)
class Counterexample:
    """An input that meets a printed statement's hypotheses and breaks it.

    Attributes:
        printed, corrected: Each form's left and right side on that input, as left ≤ right.
    """

    source: str
    setting: str
    printed: tuple[float, float]
    corrected: tuple[float, float]

    @property
    def reproduced(self) -> bool:
        """Whether the printed form fails and the corrected one holds."""
        return Case(*self.printed, slack=0.0).ratio > 1 >= Case(*self.corrected, slack=1e-15).ratio


def draw_steps(generator: np.random.Generator, long: bool, most: int = 20) -> int:
    """Draw the length of a run: from `LONG_RUN` to `most` if `long`, and otherwise below."""
    return int(generator.integers(*((LONG_RUN, most + 1) if long else (1, LONG_RUN))))
