"""`stablegd verify`. The numerical packages are imported only once the command runs."""

import json
import math
import sys
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any

from typer import Exit, Option

import stablegd as sg
from stablegd.cli.terminal import progress_bar, say


def verify(
    cases: Annotated[int, Option(min=2, help="The cases to count for each inequality.")] = 200,
    only: Annotated[
        str, Option(metavar="TEXT", help="Check only what has this in its name or its source.")
    ] = "",
    seed: Annotated[int, Option(min=0, help="Draws the cases.")] = 0,
    jobs: Annotated[
        int | None, Option(min=1, help="The number of processes.", show_default="all cores")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print a JSON list of the checks.")] = False,
) -> None:
    """Evaluate both sides of every inequality of both papers on seeded random cases.

    Exits with status 1 on a violation, too few cases, or a counterexample that is not reproduced.
    """
    with progress_bar() as progress:
        found = sg.verify(
            cases=cases, only=only, seed=seed, n_jobs=jobs, progress=partial(progress, "Checking")
        )
    outcomes, examples, problems = found.checks, found.counterexamples, found.problems
    if as_json:
        say(json.dumps([_record(outcome) for outcome in outcomes], indent=2, allow_nan=False))
    else:
        say(_checks_table(outcomes) + _counterexamples_list(examples))
        if not problems:
            say(f"\nNo violation of {len(outcomes)} statements in {cases} cases each.")
    if problems:
        say("\n".join(problems), sys.stderr)
        raise Exit(1)


def _record(outcome: "sg.CheckResult") -> dict[str, Any]:
    ratio = outcome.tightest_ratio
    return {
        "name": outcome.statement.name,
        "source": outcome.statement.source,
        "inequality": outcome.statement.inequality,
        "cases": outcome.cases,
        "long_cases": outcome.long_cases,
        "violations": outcome.violations,
        "failures": outcome.failures,
        "allowed_failures": outcome.allowed_failures,
        "tightest_ratio": ratio if math.isfinite(ratio) else None,
    }


def _checks_table(outcomes: "Sequence[sg.CheckResult]") -> str:
    width = max(len(outcome.statement.name) for outcome in outcomes)
    lines, last_paper = ["Measured on random cases. The ratio is the left side over the right."], ""
    for outcome in outcomes:
        statement = outcome.statement
        paper, _, result = statement.source.partition(", ")
        if paper != last_paper:
            lines += ["", paper, f"{'check':{width}}  cases  violations  tightest  result"]
            last_paper = paper
        if statement.failure_probability:
            result += f" (fails in {outcome.failures}; chance allows {outcome.allowed_failures})"
        lines.append(
            f"{statement.name:{width}}  {outcome.cases:5}  {outcome.violations:10}  "
            f"{outcome.tightest_ratio:8.3g}  {result}"
        )
    return "\n".join(lines)


def _counterexamples_list(examples: "Sequence[sg.Counterexample]") -> str:
    def sides(left: float, right: float) -> str:
        return f"{left:.7g} {'>' if left > right else '≤'} {right:.7g}"

    lines = [
        f"{example.source}: {example.setting}\n"
        f"    as printed {sides(*example.printed)}; as corrected {sides(*example.corrected)}"
        for example in examples
    ]
    return "\n\nCounterexamples to the printed forms\n" + "\n".join(lines) if lines else ""
