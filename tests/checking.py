"""What every family of checks must satisfy, in a quick version."""

from dataclasses import replace

import numpy as np

from stablegd.theory.checking.judge import draw_cases, judge


def assert_family_holds_and_can_fail(family, count=6):
    """Each statement holds on its cases, and fails once its right side is below its tightest."""
    short, long = (draw_cases(family, count, long, seed=0) for long in (False, True))
    for statement in family.statements:
        cases = short[statement.name] + long[statement.name]
        outcome = judge(statement, cases)
        assert (outcome.cases, outcome.violations) == (2 * count, 0), outcome
        assert outcome.long_cases is None or outcome.long_cases >= count, outcome
        assert 0 < outcome.tightest_ratio <= 1, outcome
        factor = 0.99 * outcome.tightest_ratio
        shrunk = [replace(case, right=factor * np.asarray(case.right)) for case in cases]
        assert judge(statement, shrunk).violations > 0, outcome
