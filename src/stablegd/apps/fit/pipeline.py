"""What `stablegd fit` does with a table that it has read: train, save the model, and report."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from stablegd.apps.fit.assessment import Assessment, assess
from stablegd.apps.fit.files import report_files
from stablegd.apps.fit.other_rows import subgroups_of, test_rows
from stablegd.apps.fit.study import require_droppable
from stablegd.base.errors import InputError, InterruptedAfterTraining, Notice, warnings_into
from stablegd.base.signals import ctrl_c_held
from stablegd.estimators.classifier import StableClassifier
from stablegd.estimators.model_file import joined, model_bytes
from stablegd.estimators.predictor import StageProgress
from stablegd.estimators.regressor import StableRegressor
from stablegd.report.folder import FIT_REPORT, MODEL_NAME
from stablegd.report.results import Results, cause_of
from stablegd.tables.options import TrainingSchema
from stablegd.tables.table import Table
from stablegd.tables.task import Prepared, prepare


@dataclass(frozen=True)
class Job:
    """One target's table, with the arguments of `assess` that the flags ask for."""

    data: Prepared
    asked: dict[str, Any]


def jobs_of(
    table: Table,
    targets: Sequence[str],
    *,
    read_test: Callable[[TrainingSchema], Table] | None,
    by: str | None,
    compare_without: Sequence[str],
    **columns: Any,
) -> list[Job]:
    """Prepare each target, and check all else that is asked before any training."""
    names: list[Any] = list(dict.fromkeys(map(table.find, targets)))
    jobs = []
    by, dropped = by and table.find(by), table.find_all(compare_without)
    for name in names or [None]:
        others = [other for other in names if other != name]
        data = prepare(table, target=name, other_targets=others, **columns)
        require_droppable(dropped, list(data.frame.columns))
        asked: dict[str, Any] = {"compare_without": dropped}
        if by is not None:
            asked["by"] = subgroups_of(table, by).reindex(data.lines).reset_index(drop=True)
        if read_test is not None:
            asked["test"] = test_rows(other := read_test(data.schema), data, by)
            data.notices.extend(f"In {other.source}: {notice}" for notice in other.notices)
        jobs.append(Job(data, asked))
    return jobs


def fit_table(
    jobs: Sequence[Job],
    settings: dict[str, Any],
    out: Path,
    *,
    overwrite: bool,
    with_rows: bool,
    checkpoint: Path | None,
    part: Callable[[float, float], StageProgress],
    notices: list[Notice],
    command: tuple[str, ...],
) -> dict[str, Assessment]:
    """Write the model and its report into a folder.

    Args:
        settings: The estimator's, with None for a default.
        part: Gives the progress function for the work between two shares of the whole.
        notices: What was warned of so far. Training may warn of more than the estimator keeps.
    """
    parts, encoded, warned, share = {}, {}, {}, 1 / len(jobs)
    for place, data in enumerate(job.data for job in jobs):
        kind = StableRegressor if data.task == "regression" else StableClassifier
        name, given = data.target_name, {k: v for k, v in settings.items() if v is not None}
        parts[name], warned[name] = kind(**given), notices.copy()
        folder = checkpoint / f"target-{place + 1}" if checkpoint and jobs[1:] else checkpoint
        with warnings_into(warned[name]):
            encoded[name] = parts[name].fit_encode(
                data,
                data.y,
                groups=data.groups,
                times=data.times,
                progress=part(0.8 * share * place, 0.8 * share * (place + 1)),
                checkpoint_folder=folder,
            )
    readings = [(job.data.schema, job.data.id_name) for job in jobs]
    results, found = Results(out), dict[str, Assessment]()
    model = partial(model_bytes, joined(parts, {}), *readings, rows=with_rows)
    with _model_saved(results, model, overwrite):
        for place, (name, job) in enumerate(zip(parts, jobs, strict=True)):
            told = part(0.8 + 0.18 * share * place, 0.8 + 0.18 * share * (place + 1))
            with warnings_into(warned[name]):
                one = assess(
                    parts[name],
                    encoded[name],
                    job.data.y,
                    progress=told,
                    table=job.data,
                    **job.asked,
                )
            found[name] = replace(one, notices=[*warned[name], *one.notices], command=command)
        part(0.98, 1)("Drawing the report", 0, None)
        # One by one, so that a file that is locked costs no other.
        for name, make in report_files(found).items():
            results.write({name: make})
    return found


@contextmanager
def _model_saved(results: Results, model: Callable[[], bytes], overwrite: bool) -> Iterator[None]:
    """Save the model before the report is begun, and if anything then fails, say where it is."""
    with ctrl_c_held() as pressed:
        # `save_model` takes no lock, and may have written there meanwhile.
        if (folder := results.write({MODEL_NAME: model}, overwrite=overwrite)) is None:
            raise InputError(f"{results.account()} The model could not be saved.")
        results.folder = folder
        results.set_aside(FIT_REPORT)
    kept = f"The model is saved as {folder / MODEL_NAME}, for `stablegd predict`."
    try:
        if pressed:
            raise KeyboardInterrupt
        yield
    except KeyboardInterrupt:
        told = f"Interrupted before the report was complete. {kept} {results.account()}"
        raise InterruptedAfterTraining(told) from None
    except Exception as error:  # whatever it is, the user must learn that the model is safe
        results.faults.append(f"{', '.join(FIT_REPORT)} could not be made ({cause_of(error)}).")
    if results.faults:
        results.faults.append(kept)
    results.finish()
