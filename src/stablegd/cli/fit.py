"""`stablegd fit`. The numerical packages are imported only once the command runs."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Context, Option

from stablegd.apps.report.folder import check_folder, protect_others
from stablegd.apps.report.results import Results, cause_of
from stablegd.base.errors import InputError, Notice
from stablegd.base.signals import ctrl_c_held
from stablegd.cli import options as shared
from stablegd.cli.interrupts import InterruptedAfterTraining
from stablegd.cli.terminal import one_bar, say, warnings_into
from stablegd.cli.warm_up import warming_up

MODEL_NAME = "model.stablegd"
_REPORT = ("summary.json", "curves.csv", "rows.csv", "report.html")
_MOST_NOTICES = 40


def fit(
    context: Context,
    out: Annotated[Path, Option(metavar="DIR", help="The folder for the model and its report.")],
    file: shared.File = None,
    example: shared.Example = None,
    target: shared.Target = None,
    task: shared.Task = None,
    groups: shared.Groups = None,
    time: Annotated[
        list[str] | None,
        Option(
            metavar="COLUMN",
            help="Dates or numbers. Each row is predicted from earlier rows only.",
        ),
    ] = None,
    drop: shared.Drop = None,
    id_column: shared.IdColumn = None,
    categorical: shared.Categorical = None,
    keep: shared.Keep = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace a model, or another command's results.")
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
    target_name, id_name = shared.only("--target", target), shared.only("--id", id_column)
    group_name, time_name = shared.only("--groups", groups), shared.only("--time", time)
    if time_name is not None and group_name is not None:
        raise InputError(
            "--time and --groups cannot be combined. Give --time for the error on later rows, or "
            "--groups for the error on new groups."
        )
    if time_name is not None and scheme == "loo":
        raise InputError("--time cannot leave one row out. Give --neighbours a number of windows.")
    check_folder(out, (*_REPORT, MODEL_NAME), file)
    if not overwrite:
        _protect_folder(out)
    context.with_resource(warming_up(jobs, "float32"))

    from stablegd.apps.dependence import dependence_warnings, forward_splits
    from stablegd.tables.task import prepare

    caught: list[Notice] = []
    with warnings_into(caught):
        table = shared.load_table(file, example, options, target=target_name)
        data = prepare(
            table,
            target=target_name,
            task=task,
            drop=drop or (),
            id_column=id_name,
            groups=group_name,
            time=time_name,
            categorical=categorical or (),
            keep=keep or (),
        )
    caught += dependence_warnings(table, data, "--time")
    splits = None
    if data.times is not None:
        splits = forward_splits(data.times, int(scheme), str(data.time_name))

    from stablegd.apps.fit.assessment import assess
    from stablegd.apps.fit.files import report_files
    from stablegd.apps.fit.findings import headlines, what_the_model_holds
    from stablegd.estimators.classifier import StableClassifier
    from stablegd.estimators.model_file import model_bytes
    from stablegd.estimators.regressor import StableRegressor

    kind = StableRegressor if data.task == "regression" else StableClassifier
    estimator = kind(activation=activation, n_jobs=jobs, random_state=seed)
    sizes = {"width": width, "max_steps": steps, "neighbours": splits or scheme}
    estimator.set_params(**{name: size for name, size in sizes.items() if size is not None})
    results = Results(out)
    with shared.training_on(scheduler), one_bar() as part:
        with warnings_into(caught):
            rows = estimator.fit_encode(
                data.frame,
                data.y,
                groups=data.groups,
                progress=part(0, 0.85),
                checkpoint_folder=checkpoint,
            )
        model = partial(model_bytes, estimator, data.schema, data.id_name)
        with _model_saved(results, model, overwrite):
            with warnings_into(caught):
                assessment = assess(estimator, rows, data.y, progress=part(0.85, 0.98), table=data)
            # Reading and training may warn of more than the estimator keeps.
            found = [*caught, *assessment.notices]
            assessment = replace(assessment, notices=found, command=context.obj)
            part(0.98, 1)("Drawing the report", 0, None)
            # One by one, so that a file that is locked costs no other.
            for name, make in report_files(assessment).items():
                results.write({name: make})

    cautions = assessment.cautions
    notices = [text for text in dict.fromkeys(map(str, found)) if text not in cautions]
    say(f"{data.source}: {len(data.frame):,} rows, {data.task} of {data.target_name}.")
    for caution in cautions[:_MOST_NOTICES]:
        say(f"\nWarning: {caution}")
    say("\n" + "\n\n".join([*assessment.findings, *headlines(assessment)]) + "\n")
    for notice in notices[:_MOST_NOTICES]:
        say(f"Note: {notice}")
    if more := len(notices[_MOST_NOTICES:]) + len(cautions[_MOST_NOTICES:]):
        say(f"summary.json has {more:,} more notice(s).")
    say(
        ("\n" if notices else "")
        + f"Open {out / 'report.html'} for the figures and the rows to check again. "
        f"The model is {out / MODEL_NAME}, for `stablegd predict`."
    )
    if (privacy := what_the_model_holds(assessment)) is not None:
        say(privacy)


def _protect_folder(out: Path) -> None:
    if os.path.lexists(out / MODEL_NAME):
        raise InputError(
            f"{out / MODEL_NAME} already exists. Give --overwrite to replace it, or give --out "
            "another folder."
        )
    protect_others((out / name for name in _REPORT), "stablegd fit")


@contextmanager
def _model_saved(results: Results, model: Callable[[], bytes], overwrite: bool) -> Iterator[None]:
    """Save the model before the report is begun, and if anything then fails, say where it is."""
    with ctrl_c_held() as pressed:
        # Another fit may have finished there meanwhile.
        if (folder := results.write({MODEL_NAME: model}, overwrite=overwrite)) is None:
            raise InputError(f"{results.account()} The model could not be saved.")
        results.folder = folder
        results.set_aside(_REPORT)
    kept = f"The model is saved as {folder / MODEL_NAME}, for `stablegd predict`."
    try:
        if pressed:
            raise KeyboardInterrupt
        yield
    except KeyboardInterrupt:
        told = f"Interrupted before the report was complete. {kept} {results.account()}"
        raise InterruptedAfterTraining(told) from None
    except Exception as error:  # whatever it is, the user must learn that the model is safe
        results.faults.append(f"{', '.join(_REPORT)} could not be made ({cause_of(error)}).")
    if results.faults:
        results.faults.append(kept)
    results.finish()
