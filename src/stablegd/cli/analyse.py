"""`stablegd analyse`. The numerical packages are imported only once the command runs."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from stablegd.base.errors import InputError
from stablegd.cli.terminal import progress_bar, say

if TYPE_CHECKING:
    from stablegd.tables.table import Table

_OUTPUTS = ("summary.json", "curves.csv", "report.html")
_SCHEMES: dict[str, Literal["auto", "loo"]] = {"auto": "auto", "loo": "loo"}


def analyse(
    out: Annotated[Path, Option(metavar="DIR", help="The folder for the results.")],
    file: Annotated[
        Path | None,
        Argument(metavar="[FILE]", help="A CSV file with a header.", show_default=False),
    ] = None,
    example: Annotated[
        str | None, Option(metavar="NAME", help="In place of a file: diabetes or breast_cancer.")
    ] = None,
    target: Annotated[
        str | None,
        Option(metavar="COLUMN", help="What to predict.", show_default="the last column"),
    ] = None,
    width: Annotated[int, Option(help="The number of neurons, which is even.")] = 1024,
    scaling: Annotated[float, Option(help="The output is divided by width^scaling.")] = 0.5,
    activation: Annotated[str, Option(help="tanh, sigmoid, erf, softplus or gelu.")] = "tanh",
    loss: Annotated[
        str | None,
        Option(
            help="squared, logistic, pseudo_huber or log_cosh.",
            show_default="squared, or logistic for two classes",
        ),
    ] = None,
    trained: Annotated[str, Option(help="The layers to train: first or both.")] = "first",
    step: Annotated[
        float | None, Option(help="The main run's step size.", show_default="set from the data")
    ] = None,
    steps: Annotated[int, Option(min=1, help="The most steps that the main run takes.")] = 2000,
    neighbours: Annotated[
        str,
        Option(help="A number of folds, loo for exact leave-one-out, or auto for its estimate."),
    ] = "auto",
    seed: Annotated[int, Option(min=0, help="Draws the start and the folds.")] = 0,
    jobs: Annotated[
        int | None, Option(min=1, help="The number of threads.", show_default="all cores")
    ] = None,
) -> None:
    """Train on a table, measure stability and curvature, and show the bounds beside them.

    Writes report.html, summary.json and curves.csv.
    """
    if (file is None) == (example is None):
        raise InputError("Give either a CSV file or --example NAME, such as --example diabetes.")
    scheme = int(neighbours) if neighbours.isdecimal() else _SCHEMES.get(neighbours.lower())
    if scheme is None:
        raise InputError(f"--neighbours is {neighbours!r}. Give a number of folds, loo or auto.")

    from stablegd.report.folder import check_folder, write_files
    from stablegd.tables.encoding import encode

    check_folder(out, _OUTPUTS, file)
    data = encode(_table(file, example), target)

    from stablegd.analysis import experiment
    from stablegd.analysis.settings import Settings
    from stablegd.report import page, records, words

    settings = Settings(width, scaling, activation, loss, trained, step, steps, scheme, seed, jobs)
    with progress_bar() as progress:
        analysis = experiment.analyse(data, settings, progress)
        progress("Drawing the report", 0, None)
        texts = (
            records.summary_json(analysis),
            records.curves_csv(analysis),
            page.report_html(analysis),
        )
    write_files(out, dict(zip(_OUTPUTS, texts, strict=True)))

    say(f"{data.source}: {len(data.columns):,} rows, {data.target.task} of {data.target.name}.")
    for notice in analysis.notices:
        say(f"Note: {notice}")
    say("\n" + "\n\n".join(words.findings(analysis)))
    say(f"\nOpen {out / 'report.html'} for the figures.")


def _table(file: Path | None, example: str | None) -> "Table":
    if file is not None:
        from stablegd.tables.reading import read_table

        return read_table(file)
    from stablegd.tables.examples import example_table

    return example_table(example or "")
