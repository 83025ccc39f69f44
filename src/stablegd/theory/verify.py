"""All the checks and counterexamples, and how they are run."""

from collections.abc import Callable

import joblib

from stablegd.base.blas import single_threaded_blas
from stablegd.base.errors import InputError
from stablegd.theory.checking.judge import Outcome, draw_cases, judge
from stablegd.theory.checking.statement import Case, Counterexample, Family
from stablegd.theory.shallow.checks import (
    counterexamples as shallow_counterexamples,
    descent,
    expectations,
    kernels,
    landscape,
    linearisation,
)
from stablegd.theory.weak.checks import (
    cocoercivity,
    counterexamples as weak_counterexamples,
    generalisation,
    network_constants,
    network_curvature,
    network_risk,
    network_sizes,
    optimisation,
)

FAMILIES: tuple[Family, ...] = (
    *linearisation.FAMILIES,
    *landscape.FAMILIES,
    *descent.FAMILIES,
    *expectations.FAMILIES,
    *kernels.FAMILIES,
    *network_constants.FAMILIES,
    *cocoercivity.FAMILIES,
    *generalisation.FAMILIES,
    *optimisation.FAMILIES,
    *network_curvature.FAMILIES,
    *network_sizes.FAMILIES,
    *network_risk.FAMILIES,
)
COUNTEREXAMPLES: tuple[Callable[[], Counterexample], ...] = (
    *shallow_counterexamples.COUNTEREXAMPLES,
    *linearisation.COUNTEREXAMPLES,
    *kernels.COUNTEREXAMPLES,
    *weak_counterexamples.COUNTEREXAMPLES,
    *network_risk.COUNTEREXAMPLES,
    *network_sizes.COUNTEREXAMPLES,
)


def check(
    cases: int, only: str, seed: int, n_jobs: int | None, progress: Callable[[int, int], None]
) -> list[Outcome]:
    """Judge each statement that has `only` in its name or source, half its cases being long runs.

    The cases are many and tiny, so they hold the interpreter's lock, and go to processes.
    """
    families = [
        family
        for family in FAMILIES
        if any(_matches(only, s.name, s.source) for s in family.statements)
    ]
    if not families:
        raise InputError(f"No check has {only!r} in its name or source. Try --only 'Lemma 1'.")
    halves = [(cases // 2, False), (cases - cases // 2, True)]
    tasks = [(family, *half, seed) for family in families for half in halves]
    drawn: dict[str, list[Case]] = {}
    parallel = joblib.Parallel(n_jobs or -1, return_as="generator", batch_size=1)
    for done, part in enumerate(parallel(joblib.delayed(_draw)(*task) for task in tasks), 1):
        for name, more in part.items():
            drawn.setdefault(name, []).extend(more)
        progress(done, len(tasks))
    statements = [s for f in families for s in f.statements if _matches(only, s.name, s.source)]
    statements.sort(key=lambda statement: statement.source.partition(", ")[0])
    return [judge(statement, drawn[statement.name]) for statement in statements]


def counterexamples(only: str = "") -> list[Counterexample]:
    """Compute the counterexamples that have `only` in their source."""
    examples = (compute() for compute in COUNTEREXAMPLES)
    return [example for example in examples if _matches(only, example.source)]


def _matches(wanted: str, *texts: str) -> bool:
    return any(wanted.casefold() in text.casefold() for text in texts)


def _draw(family: Family, count: int, long: bool, seed: int) -> dict[str, list[Case]]:
    with single_threaded_blas():
        return draw_cases(family, count, long, seed)
