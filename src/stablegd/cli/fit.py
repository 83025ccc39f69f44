"""`stablegd fit`. The numerical packages are imported only once the command runs."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Context, Option

import stablegd as sg
from stablegd.base.errors import InputError, Notice, warnings_into
from stablegd.cli import options as shared
from stablegd.cli.terminal import one_bar, say
from stablegd.cli.warm_up import warming_up
from stablegd.report.folder import FIT_REPORT, MODEL_NAME, check_folder, protect_others, working_in

_MOST_NOTICES = 40


def fit(
    context: Context,
    out: Annotated[Path, Option(metavar="DIR", help="The folder for the model and its report.")],
    file: shared.File = None,
    example: shared.Example = None,
    target: Annotated[
        list[str] | None,
        Option(
            metavar="COLUMN",
            help="What to predict. Can be repeated.",
            show_default="the last free column",
        ),
    ] = None,
    task: shared.Task = None,
    groups: shared.Groups = None,
    time: shared.Time = None,
    drop: shared.Drop = None,
    id_column: shared.IdColumn = None,
    categorical: shared.Categorical = None,
    keep: shared.Keep = None,
    test: Annotated[
        Path | None,
        Option(metavar="FILE", help="Other rows to score the model on, such as another site's."),
    ] = None,
    by: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="Give the error for each of its values.")
    ] = None,
    compare_without: Annotated[
        list[str] | None,
        Option(
            metavar="COLUMN", help="Fit again without these, to see what they add. Can be repeated."
        ),
    ] = None,
    overwrite: shared.Overwrite = False,
    rows: Annotated[
        bool, Option("--rows", help="Keep the training rows and their results in the model file.")
    ] = False,
    width: Annotated[
        int | None,
        Option(min=2, help="The number of neurons, which is even.", show_default="256"),
    ] = None,
    activation: Annotated[
        str,
        Option(help="auto for a blend, or one network: tanh, sigmoid, erf, softplus or gelu."),
    ] = "auto",
    steps: Annotated[
        int | None,
        Option(min=1, help="The most steps for each setting.", show_default="2000"),
    ] = None,
    neighbours: Annotated[
        str,
        Option(help="A number of folds or time windows, or loo for one row or group at a time."),
    ] = "10",
    seed: Annotated[int, Option(min=0, help="Draws the start, the folds and the shuffles.")] = 0,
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
    """Train a model on a table, and report its error and the rows to check again.

    Writes model.stablegd, report.html, summary.json, curves.csv and rows.csv.
    """
    options = shared.read_options(separator, encoding, sheet, header, decimal, dates, missing)
    scheme = int(neighbours) if neighbours.isdecimal() else neighbours.lower()
    if scheme != "loo" and not (isinstance(scheme, int) and scheme >= 2):
        raise InputError(f"--neighbours is {neighbours!r}. Give 2 or more folds, or loo.")
    id_name = shared.only("--id", id_column)
    group_name, time_name = shared.only("--groups", groups), shared.only("--time", time)
    for source in {file, test or file}:
        check_folder(out, (*FIT_REPORT, MODEL_NAME), source)
    context.with_resource(working_in(out))
    if not overwrite:
        _protect_folder(out)
    context.with_resource(warming_up(jobs, "float32"))

    from stablegd.apps.fit.pipeline import fit_table, jobs_of

    caught: list[Notice] = []
    of_test = replace(options, sheet=None, header=None)
    with warnings_into(caught):
        table = shared.load_table(file, example, options, target=target[0] if target else None)
        prepared = jobs_of(
            table,
            target or (),
            read_test=None if test is None else partial(shared.load_table, test, None, of_test),
            by=shared.only("--by", by),
            compare_without=compare_without or (),
            task=task,
            drop=drop or (),
            id_column=id_name,
            groups=group_name,
            time=time_name,
            categorical=categorical or (),
            keep=keep or (),
        )
    settings = {"width": width, "activation": activation, "max_steps": steps, "neighbours": scheme}
    with shared.training_on(scheduler), one_bar() as part:
        found = fit_table(
            prepared,
            settings | {"keep": table.find_all(keep or ()), "n_jobs": jobs, "random_state": seed},
            out,
            overwrite=overwrite,
            with_rows=rows,
            checkpoint=checkpoint,
            part=part,
            notices=caught,
            command=context.obj,
        )
    for job, assessment in zip(prepared, found.values(), strict=True):
        data = job.data
        say(f"{data.source}: {len(data.frame):,} rows, {data.task} of {data.target_name}.")
        _tell(assessment)
    say(
        f"Open {out / 'report.html'} for the figures and the rows to check again. "
        f"The model is {out / MODEL_NAME}, for `stablegd predict`."
    )
    if rows:
        say("The model file holds the training rows, so share it only as you would the table.")


def _tell(assessment: "sg.Assessment") -> None:
    from stablegd.apps.fit.findings import headlines

    cautions, said = assessment.cautions, dict.fromkeys(map(str, assessment.notices))
    notices = [text for text in said if text not in (*cautions, *assessment.findings)]
    for caution in cautions[:_MOST_NOTICES]:
        say(f"\nWarning: {caution}")
    say("\n" + "\n\n".join([*assessment.findings, *headlines(assessment)]) + "\n")
    for notice in notices[:_MOST_NOTICES]:
        say(f"Note: {notice}")
    if more := len(notices[_MOST_NOTICES:]) + len(cautions[_MOST_NOTICES:]):
        say(f"summary.json has {more:,} more notice(s).")
    if notices:
        say("")


def _protect_folder(out: Path) -> None:
    if os.path.lexists(out / MODEL_NAME):
        raise InputError(
            f"{out / MODEL_NAME} already exists. Give --overwrite to replace it, or give --out "
            "another folder."
        )
    protect_others((out / name for name in FIT_REPORT), "stablegd fit")
