"""`stablegd study`. The numerical packages are imported only once the command runs."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import stablegd as sg
from stablegd.apps.studies import NAMES, QUICK_SEEDS, SEEDS
from stablegd.cli import options as shared
from stablegd.cli.terminal import progress_bar, say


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
) -> None:
    """Run an experiment on teacher networks, and set the results beside the theory.

    Writes NAME.svg, NAME.png and NAME.csv.
    """
    from stablegd.apps.report.folder import check_folder

    check_folder(out, [f"{name}.{ending}" for ending in ("svg", "png", "csv")])
    with progress_bar() as progress:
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
