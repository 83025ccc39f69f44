"""`verify`: both sides of every inequality of the two papers, on seeded random cases."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from dataclasses import dataclass

import joblib

from stablegd.base.arrays import as_count
from stablegd.base.errors import InputError
from stablegd.theory.checking import Case, CheckResult, Counterexample, draw_cases, judge
from stablegd.theory.shallow.checks import counterexamples as shallow, descent, kernels, landscape
from stablegd.theory.weak.checks import counterexamples as weak, general, networks

_CHECKS = landscape, descent, kernels, general, networks
FAMILIES = tuple(family for checks in _CHECKS for family in checks.FAMILIES)
COUNTEREXAMPLES = (*shallow.COUNTEREXAMPLES, *weak.COUNTEREXAMPLES)


@dataclass(frozen=True, repr=False)
class Verification:
    """What `verify` found. Every number is measured, and passing is evidence and no proof.

    Attributes:
        checks: One result for each inequality, grouped by paper.
        counterexamples: The inputs on which a printed form fails and the corrected one holds.
        cases: The number of cases that each check was asked for.
    """

    checks: tuple[CheckResult, ...]
    counterexamples: tuple[Counterexample, ...]
    cases: int

    @property
    def problems(self) -> list[str]:
        """A sentence for each violation, shortage of cases and counterexample not reproduced."""
        short = ((c.statement.name, c.cases) for c in self.checks if c.cases < self.cases)
        lost = (example for example in self.counterexamples if not example.reproduced)
        return [
            *(f"{c.statement.name} is violated." for c in self.checks if c.violations),
            *(f"{name} has only {count} cases that meet its hypotheses." for name, count in short),
            *(f"A counterexample to {example.source} was not reproduced." for example in lost),
        ]

    @property
    def passed(self) -> bool:
        """Whether there are no `problems`."""
        return not self.problems

    def __repr__(self) -> str:
        verdict = " ".join(self.problems) or "No violation."
        return f"<Verification of {len(self.checks)} statements in {self.cases} cases. {verdict}>"


def verify(
    *,
    cases: int = 200,
    only: str = "",
    seed: int = 0,
    n_jobs: int | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Verification:
    """Evaluate both sides of every inequality of both papers, and rerun the counterexamples.

    Args:
        cases: The cases to count for each inequality, at least 2. Half of any runs are long.
        only: Check only what has this text in its name or its source, such as "Lemma 3".
        seed: Draws the cases.
        n_jobs: The number of processes, which does not change the result. None is all cores.
        progress: Called with the batches of cases done, and their number.
    """
    cases, seed = as_count(cases, "cases", 2), as_count(seed, "seed", 0)
    if n_jobs is not None and (not isinstance(n_jobs, numbers.Integral) or n_jobs == 0):
        raise InputError(f"n_jobs is {n_jobs!r}. Use a number of processes, or None for all cores.")

    def wanted(*texts: str) -> bool:
        return isinstance(only, str) and any(only.casefold() in text.casefold() for text in texts)

    statements = [s for family in FAMILIES for s in family.statements if wanted(s.name, s.source)]
    if not statements:
        raise InputError(f"No check has {only!r} in its name or source. Try 'Lemma 1'.")
    families = [f for f in FAMILIES if any(s in statements for s in f.statements)]
    halves = [(cases // 2, False), (cases - cases // 2, True)]
    tasks = [joblib.delayed(draw_cases)(f, *half, seed) for f in families for half in halves]
    drawn: dict[str, list[Case]] = {}
    # The cases are many and tiny, so they hold the interpreter's lock, and go to processes.
    parallel = joblib.Parallel(n_jobs or -1, return_as="generator", batch_size=1)
    for done, part in enumerate(parallel(tasks), 1):
        for name, more in part.items():
            drawn.setdefault(name, []).extend(more)
        if progress is not None:
            progress(done, len(tasks))
    statements.sort(key=lambda statement: statement.source.partition(", ")[0])
    examples = (compute() for compute in COUNTEREXAMPLES)
    return Verification(
        tuple(judge(statement, drawn[statement.name]) for statement in statements),
        tuple(example for example in examples if wanted(example.source)),
        cases,
    )
