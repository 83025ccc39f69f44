"""What `stablegd fit` does with a table that it has read: train, save the model, and report."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from stablegd.apps.fit.assessment import Assessment, assess
from stablegd.apps.fit.files import report_files
from stablegd.base.errors import InputError, InterruptedAfterTraining, Notice, warnings_into
from stablegd.base.signals import ctrl_c_held
from stablegd.estimators.classifier import StableClassifier
from stablegd.estimators.model_file import model_bytes
from stablegd.estimators.predictor import StageProgress
from stablegd.estimators.regressor import StableRegressor
from stablegd.report.folder import FIT_REPORT, MODEL_NAME
from stablegd.report.results import Results, cause_of
from stablegd.tables.task import Prepared


def fit_table(
    data: Prepared,
    settings: dict[str, Any],
    out: Path,
    *,
    overwrite: bool,
    with_rows: bool,
    checkpoint: Path | None,
    part: Callable[[float, float], StageProgress],
    notices: list[Notice],
    command: tuple[str, ...],
) -> Assessment:
    """Write the model and its report into a folder.

    Args:
        settings: The estimator's, with None for a default.
        part: Gives the progress function for the work between two shares of the whole.
        notices: What was warned of so far. Training may warn of more than the estimator keeps.
    """
    kind = StableRegressor if data.task == "regression" else StableClassifier
    estimator = kind(**{name: value for name, value in settings.items() if value is not None})
    with warnings_into(notices):
        rows = estimator.fit_encode(
            data,
            data.y,
            groups=data.groups,
            times=data.times,
            progress=part(0, 0.85),
            checkpoint_folder=checkpoint,
        )
    model = partial(model_bytes, estimator, data.schema, data.id_name, rows=with_rows)
    results = Results(out)
    with _model_saved(results, model, overwrite):
        with warnings_into(notices):
            assessment = assess(estimator, rows, data.y, progress=part(0.85, 0.98), table=data)
        assessment = replace(assessment, notices=[*notices, *assessment.notices], command=command)
        part(0.98, 1)("Drawing the report", 0, None)
        # One by one, so that a file that is locked costs no other.
        for name, make in report_files(assessment).items():
            results.write({name: make})
    return assessment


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
