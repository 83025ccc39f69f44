"""`stablegd verify` and `stablegd study`, which test the papers on data that they draw."""

import json
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

import stablegd as sg
from stablegd.apps.studies import NAMES, QUICK_SEEDS, SEEDS
from stablegd.cli import options as shared
from stablegd.cli.terminal import progress_bar, say
from stablegd.report.authors import author_of
from stablegd.report.folder import check_folder, plain_values, protect_others, working_in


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


def study(
    name: Annotated[str, Argument(metavar="NAME", help=f"One of: {', '.join(NAMES)}.")],
    out: Annotated[Path, Option(metavar="DIR", help="The folder for the results.")],
    seeds: Annotated[
        int | None,
        Option(
            min=2,
            help="How many seeds to average over.",
            show_default=f"{SEEDS}, or {QUICK_SEEDS} with --quick",
        ),
    ] = None,
    seed: Annotated[int, Option(min=0, help="The first seed.")] = 0,
    jobs: shared.Jobs = None,
    quick: Annotated[
        bool, Option("--quick", help="Use tiny sizes, which only show what the outputs look like.")
    ] = False,
    overwrite: shared.Overwrite = False,
) -> None:
    """Run an experiment on teacher networks, and set the results beside the theory.

    Writes NAME.svg, NAME.png and NAME.csv.
    """
    files = [out / f"{name}.{ending}" for ending in ("csv", "svg", "png")]
    check_folder(out, [file.name for file in files])
    with working_in(out), progress_bar() as progress:
        # A figure bears no mark, so the table beside it speaks for it.
        if not overwrite and author_of(files[0]) != "stablegd study":
            protect_others(files, "stablegd study")
        working = partial(progress, f"Studying {name}")
        found = sg.study(name, seeds=seeds, seed=seed, quick=quick, n_jobs=jobs, progress=working)
        progress("Drawing the figure", 0, None)
        found.write(out)
    seeds = found.table["seed"].nunique()
    say(f"{name}: measured over {seeds} seeds. Each ± is one standard error.")
    if quick:
        say("Note: --quick sizes are too small to say anything about the theory.")
    say("\n" + found.summary())
    say(f"\nOpen {out / f'{name}.svg'} for the figure.")


def _record(outcome: "sg.CheckResult") -> dict[str, Any]:
    return {
        "name": outcome.statement.name,
        "source": outcome.statement.source,
        "inequality": outcome.statement.inequality,
        "cases": outcome.cases,
        "long_cases": outcome.long_cases,
        "violations": outcome.violations,
        "failures": outcome.failures,
        "allowed_failures": outcome.allowed_failures,
        "tightest_ratio": plain_values(outcome.tightest_ratio),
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
