"""`stablegd analyse`. The numerical packages are imported only once the command runs."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from typer import Context, Option

import stablegd as sg
from stablegd.base.errors import InputError
from stablegd.cli import options as shared
from stablegd.cli.terminal import progress_bar, say
from stablegd.cli.warm_up import warming_up
from stablegd.report.authors import author_of
from stablegd.report.folder import MODEL_NAME, check_folder, protect_others, working_in
from stablegd.report.results import write_results

_OUTPUTS = ("summary.json", "curves.csv", "report.html")
_FIT = "stablegd fit"
_SCHEMES: dict[str, Literal["auto", "loo"]] = {"auto": "auto", "loo": "loo"}


def analyse(
    context: Context,
    out: Annotated[Path, Option(metavar="DIR", help="The folder for the results.")],
    file: shared.File = None,
    example: shared.Example = None,
    target: shared.Target = None,
    task: shared.Task = None,
    groups: shared.Groups = None,
    time: shared.Time = None,
    drop: shared.Drop = None,
    id_column: shared.IdColumn = None,
    categorical: shared.Categorical = None,
    keep: shared.Keep = None,
    overwrite: shared.Overwrite = False,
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
        float | None,
        Option(
            help="The main run's learning rate, or step size.", show_default="set from the data"
        ),
    ] = None,
    steps: Annotated[int, Option(min=1, help="The most steps that the main run takes.")] = 2000,
    neighbours: Annotated[
        str,
        Option(help="A number of folds, loo for exact leave-one-out, or auto for its estimate."),
    ] = "auto",
    seed: Annotated[int, Option(min=0, help="Draws the start and the folds.")] = 0,
    jobs: shared.Jobs = None,
    scheduler: shared.Scheduler = None,
    checkpoint: shared.Checkpoint = None,
    separator: shared.Separator = None,
    encoding: shared.Encoding = None,
    sheet: shared.Sheet = None,
    header: shared.Header = None,
    decimal: shared.Decimal = None,
    dates: shared.Dates = None,
    missing: shared.Missing = None,
) -> None:
    """Train on a table, measure stability and curvature, and show the bounds beside them.

    Writes report.html, summary.json and curves.csv. For a model, use fit.
    """
    options = shared.read_options(separator, encoding, sheet, header, decimal, dates, missing)
    scheme = int(neighbours) if neighbours.isdecimal() else _SCHEMES.get(neighbours.lower())
    if scheme is None:
        raise InputError(f"--neighbours is {neighbours!r}. Give a number of folds, loo or auto.")

    target_name, group_name = shared.only("--target", target), shared.only("--groups", groups)
    id_name, time_name = shared.only("--id", id_column), shared.only("--time", time)
    check_folder(out, _OUTPUTS, file)
    context.with_resource(working_in(out))
    if not overwrite:
        protect_others((out / name for name in _OUTPUTS), "stablegd analyse")
    context.with_resource(warming_up(jobs, "float32", "float64"))

    from stablegd.apps.analyse.analysis import report_files
    from stablegd.apps.analyse.dataset import papers_task
    from stablegd.tables.task import prepare

    read = shared.load_table(file, example, options, target=target_name)
    columns = partial(
        prepare,
        read,
        target=target_name,
        drop=drop or (),
        id_column=id_name,
        groups=group_name,
        time=time_name,
        categorical=categorical or (),
        keep=keep or (),
    )
    table, y, reason = papers_task(columns, task)

    with shared.training_on(scheduler), progress_bar() as progress:
        found = sg.analyse(
            table,
            y,
            task=table.task,
            groups=table.groups,
            times=table.times,
            keep=read.find_all(keep or ()),
            width=width,
            scaling=scaling,
            activation=activation,
            loss=loss,
            trained=trained,
            step_size=step,
            steps=steps,
            neighbours=scheme,
            seed=seed,
            n_jobs=jobs,
            progress=progress,
            checkpoint_folder=checkpoint,
        )
        notices = table.notices + found.notices
        if left := [name for name in (MODEL_NAME, "rows.csv") if author_of(out / name) == _FIT]:
            notices.append(f"This report does not describe an earlier fit's {' or '.join(left)}.")
        analysis = replace(found, source=table.source, notices=notices)
        progress("Drawing the report", 0, None)
        write_results(out, report_files(analysis))

    say(f"{table.source}: {len(y):,} rows, {table.task} of {table.target_name}.")
    say("\n" + "\n\n".join(analysis.findings) + "\n")
    if reason not in analysis.notices:
        say(reason)
    for notice in analysis.notices:
        say(f"Note: {notice}")
    say(
        f"\nOpen {out / 'report.html'} for the figures. This command studies training and saves no "
        "model. For a model that predicts new rows, run `stablegd fit` on the same table."
    )
