"""What a check is made of, how its cases are drawn, and how they are judged."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self, SupportsFloat

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

from stablegd.base.threads import single_threaded_blas
from stablegd.models.activations import ACTIVATIONS

# Half of each statement's cases take at least this many steps.
LONG_RUN = 5
# A true probabilistic statement is reported as violated at most this often.
_FALSE_ALARM = 1e-4
_MOST_DRAWS_PER_CASE = 20
BOUNDED = tuple(name for name, phi in ACTIVATIONS.items() if np.isfinite(phi.max_value))


@dataclass(frozen=True)
class Statement:
    """An inequality, arranged as left ≤ right with right ≥ 0, so that left/right is its tightness.

    Attributes:
        name: Unique, and says what the inequality means.
        source: The paper and the result, as in `Bound.source`.
        inequality: Both sides, in symbols.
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
    def equal(cls, first: ArrayLike, second: ArrayLike, slack: float = 1e-10) -> Self:
        """State an identity as two inequalities, after one shift that makes both sides positive."""
        pair = np.array(np.broadcast_arrays(first, second), dtype=float)
        pair += np.where(pair.min(axis=0) < 0, 2 * np.abs(pair).max(axis=0), 0.0)
        return cls(pair, pair[::-1], slack=slack)

    @property
    def ratio(self) -> float:
        """The least factor on the right side at which the case still holds. NaN never holds."""
        excess, right = np.broadcast_arrays(np.asarray(self.left, float) - self.slack, self.right)
        undefined = np.isnan(excess).any() or np.isnan(right).any()
        if undefined or (excess > right)[right <= 0].any():
            return np.inf
        return float(np.max(excess[right > 0] / right[right > 0], initial=0.0))


Draw = Callable[[np.random.Generator, bool], Mapping[str, Case]]


@dataclass(frozen=True)
class Family:
    """Statements that share their random inputs.

    Attributes:
        draw: Takes a generator, and whether runs must have `LONG_RUN` steps or more. It returns a
            case by name for each statement whose hypotheses the input meets, and omits the others.
    """

    statements: Sequence[Statement]
    draw: Draw


class Families(list[Family]):
    """One module's checks of a paper, in the order in which they are written."""

    def __init__(self, paper: str) -> None:
        super().__init__()
        self._paper = paper

    def add(
        self, *rows: tuple[str, str, str], failure_probability: float = 0.0
    ) -> Callable[[Draw], Draw]:
        """Decorate a draw with its statements, each as (name, the paper's result, inequality)."""
        statements = tuple(
            Statement(name, f"{self._paper}, {result}", inequality, failure_probability)
            for name, result, inequality in rows
        )

        def register(draw: Draw) -> Draw:
            self.append(Family(statements, draw))
            return draw

        return register


@dataclass(frozen=True)
class Counterexample:
    """An input that meets a printed statement's hypotheses and breaks it.

    Attributes:
        source: The paper and the result.
        setting: The input, in words.
        printed: The printed form's left and right side on that input, as left ≤ right.
        corrected: The same for the corrected form.
    """

    source: str
    setting: str
    printed: tuple[float, float]
    corrected: tuple[float, float]

    @property
    def reproduced(self) -> bool:
        """Whether the printed form fails and the corrected one holds."""
        return Case(*self.printed, slack=0.0).ratio > 1 >= Case(*self.corrected, slack=1e-15).ratio


_Pair = tuple[SupportsFloat, SupportsFloat]
Sides = tuple[_Pair, _Pair]  # (left, right) as printed, and as corrected
Build = Callable[[], Counterexample]


class Counterexamples(list[Build]):
    """The counterexamples to a paper, in the order in which they are written."""

    def __init__(self, paper: str) -> None:
        super().__init__()
        self._paper = paper

    def add(self, result: str, setting: str) -> Callable[[Callable[[], Sides]], Build]:
        """Decorate a calculation with the paper's result that it breaks, and its input in words."""

        def register(calculate: Callable[[], Sides]) -> Build:
            def build() -> Counterexample:
                printed, corrected = ((float(left), float(right)) for left, right in calculate())
                return Counterexample(f"{self._paper}, {result}", setting, printed, corrected)

            self.append(build)
            return build

        return register


def draw_steps(generator: np.random.Generator, long: bool, most: int = 20) -> int:
    """Draw the length of a run: from `LONG_RUN` to `most` if `long`, and otherwise below."""
    return int(generator.integers(*((LONG_RUN, most + 1) if long else (1, LONG_RUN))))


def draw_activation(generator: np.random.Generator, names: Iterable[str] = ACTIVATIONS) -> str:
    return str(generator.choice(list(names)))


@dataclass(frozen=True)
class CheckResult:
    """What the cases showed of one statement. Every number is measured.

    Attributes:
        statement: The inequality that was checked.
        cases: The number of cases that met the hypotheses.
        long_cases: Those with a run of five steps or more, or None if the statement has no run.
        failures: The cases in which the left side exceeded the right.
        allowed_failures: The most that chance explains. It is 0 unless the statement is
            probabilistic.
        tightest_ratio: The least factor on the right side at which there is no violation. Far
            below 1, the check is loose, and would also pass a right side that is too small.
    """

    statement: Statement
    cases: int
    long_cases: int | None
    failures: int
    allowed_failures: int
    tightest_ratio: float

    @property
    def violations(self) -> int:
        """The failures beyond those allowed."""
        return max(0, self.failures - self.allowed_failures)


@single_threaded_blas()
def draw_cases(family: Family, count: int, long: bool, seed: int) -> dict[str, list[Case]]:
    """Draw until each statement has `count` cases, or give up and return fewer."""
    cases: dict[str, list[Case]] = {statement.name: [] for statement in family.statements}
    stream = zlib.crc32(family.statements[0].name.encode())
    for attempt in range(_MOST_DRAWS_PER_CASE * count):
        generator = np.random.default_rng([seed, stream, long, attempt])
        for name, case in family.draw(generator, long).items():
            long_enough = not long or case.steps is None or case.steps >= LONG_RUN
            if long_enough and len(cases[name]) < count:
                cases[name].append(case)
        if all(len(drawn) == count for drawn in cases.values()):
            break
    return cases


def judge(statement: Statement, cases: Sequence[Case]) -> CheckResult:
    """Count the failures. A probabilistic statement is judged by their rate."""
    ratios = np.sort([case.ratio for case in cases])[::-1]
    allowed = 0
    if statement.failure_probability and cases:
        allowed = int(stats.binom.isf(_FALSE_ALARM, len(cases), statement.failure_probability))
    lengths = [case.steps for case in cases if case.steps is not None]
    return CheckResult(
        statement,
        cases=len(cases),
        long_cases=sum(steps >= LONG_RUN for steps in lengths) if lengths else None,
        failures=int(np.sum(ratios > 1)),
        allowed_failures=allowed,
        tightest_ratio=float(ratios[allowed]) if allowed < len(cases) else 0.0,
    )
