"""`stablegd verify`. The numerical packages are imported only once the command runs."""

import json
import math
import sys
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from stablegd.cli.terminal import progress_bar, say

if TYPE_CHECKING:
    from stablegd.theory.checking.judge import Outcome
    from stablegd.theory.checking.statement import Counterexample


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
    from stablegd.theory import verify as suite

    with progress_bar() as progress:
        outcomes = suite.check(
            cases, only, seed, jobs, lambda done, total: progress("Checking", done, total)
        )
        examples = suite.counterexamples(only)
    problems = [f"{o.statement.name} is violated." for o in outcomes if o.violations]
    problems += [
        f"{o.statement.name} has only {o.cases} cases that meet its hypotheses."
        for o in outcomes
        if o.cases < cases
    ]
    problems += [
        f"A counterexample to {e.source} was not reproduced." for e in examples if not e.reproduced
    ]
    if as_json:
        say(json.dumps([_record(outcome) for outcome in outcomes], indent=2, allow_nan=False))
    else:
        say(_checks_table(outcomes) + _counterexamples_list(examples))
        if not problems:
            say(f"\nNo violation of {len(outcomes)} statements in {cases} cases each.")
    if problems:
        say("\n".join(problems), sys.stderr)
        raise Exit(1)


def _record(outcome: "Outcome") -> dict[str, Any]:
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


def _checks_table(outcomes: "list[Outcome]") -> str:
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


def _counterexamples_list(examples: "list[Counterexample]") -> str:
    def sides(left: float, right: float) -> str:
        return f"{left:.7g} {'>' if left > right else '≤'} {right:.7g}"

    lines = [
        f"{example.source}: {example.setting}\n"
        f"    as printed {sides(*example.printed)}; as corrected {sides(*example.corrected)}"
        for example in examples
    ]
    return "\n\nCounterexamples to the printed forms\n" + "\n".join(lines) if lines else ""
