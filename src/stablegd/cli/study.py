"""`stablegd study`. The numerical packages are imported only once the command runs."""

from importlib import import_module
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from stablegd.base.errors import InputError
from stablegd.cli import long_runs
from stablegd.cli.terminal import progress_bar, say

# Each is a module of stablegd.apps.studies that holds a STUDY.
_NAMES = ("width", "scaling", "stability", "consistency", "oracle")
_SEEDS, _QUICK_SEEDS = 12, 3


def study(
    name: Annotated[str, Argument(metavar="NAME", help=f"One of: {', '.join(_NAMES)}.")],
    out: Annotated[Path, Option(metavar="DIR", help="The folder for the results.")],
    seeds: Annotated[
        int | None,
        Option(
            min=2,
            help="How many seeds to average over.",
            show_default=f"{_SEEDS}, or {_QUICK_SEEDS} with --quick",
        ),
    ] = None,
    seed: Annotated[int, Option(min=0, help="The first seed.")] = 0,
    jobs: long_runs.Jobs = None,
    quick: Annotated[
        bool, Option("--quick", help="Use tiny sizes, which only show what the outputs look like.")
    ] = False,
) -> None:
    """Run an experiment on teacher networks, and set the results beside the theory.

    Writes NAME.svg, NAME.png and NAME.csv.
    """
    if name not in _NAMES:
        raise InputError(f"Unknown study {name!r}. Choose one of: {', '.join(_NAMES)}.")

    from stablegd.apps.report.folder import check_folder, write_files

    outputs = [f"{name}.{ending}" for ending in ("svg", "png", "csv")]
    check_folder(out, outputs)

    from stablegd.apps.studies.plots import as_png, as_svg

    chosen = import_module(f"stablegd.apps.studies.{name}").STUDY
    seeds = seeds or (_QUICK_SEEDS if quick else _SEEDS)
    with progress_bar() as progress:
        table = chosen.run(
            seeds,
            seed,
            quick=quick,
            n_jobs=jobs,
            progress=lambda done, total: progress(f"Studying {name}", done, total),
        )
        progress("Drawing the figure", 0, None)
        figure = chosen.draw(table)
        contents = as_svg(figure), as_png(figure), table.to_csv(index=False, lineterminator="\n")
    write_files(out, dict(zip(outputs, contents, strict=True)))

    say(f"{name}: measured over {seeds} seeds. Each ± is one standard error.")
    if quick:
        say("Note: --quick sizes are too small to say anything about the theory.")
    say("\n" + "\n\n".join(chosen.read(table)))
    say(f"\nOpen {out / outputs[0]} for the figure.")
