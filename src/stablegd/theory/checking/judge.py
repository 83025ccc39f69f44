"""Draw the cases of a family, and count what they show."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

from stablegd.theory.checking.statement import LONG_RUN, Case, Family, Statement

# A true probabilistic statement is reported as violated at most this often.
_FALSE_ALARM = 1e-4
_MOST_DRAWS_PER_CASE = 20


@dataclass(frozen=True)
class Outcome:
    """What the cases showed of one statement. Every number is measured.

    Attributes:
        cases: The number of cases that met the hypotheses.
        long_cases: Those with a run of five steps or more, or None if the statement has no run.
        failures: The cases in which the left side exceeded the right.
        allowed_failures: The most that chance explains. It is 0 unless the statement is
            probabilistic.
        tightest_ratio: The least factor on the right side at which there is no violation.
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


def judge(statement: Statement, cases: Sequence[Case]) -> Outcome:
    """Count the failures. A probabilistic statement is judged by their rate."""
    ratios = np.sort([case.ratio for case in cases])[::-1]
    allowed = 0
    if statement.failure_probability and cases:
        allowed = int(stats.binom.isf(_FALSE_ALARM, len(cases), statement.failure_probability))
    lengths = [case.steps for case in cases if case.steps is not None]
    return Outcome(
        statement,
        cases=len(cases),
        long_cases=sum(steps >= LONG_RUN for steps in lengths) if lengths else None,
        failures=int(np.sum(ratios > 1)),
        allowed_failures=allowed,
        tightest_ratio=float(ratios[allowed]) if allowed < len(cases) else 0.0,
    )
