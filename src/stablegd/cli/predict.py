"""`stablegd predict`. The numerical packages are imported only once the command runs."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from stablegd.base.errors import InputError, Notice, warnings_into
from stablegd.cli import options as shared
from stablegd.cli.terminal import say
from stablegd.report.folder import MODEL_NAME, check_file, protect_others

_CONFIDENCE = 0.9
_NOT_CSV = (".xlsx", ".xls", ".ods", ".parquet", ".json", ".tsv", ".stablegd")


def predict(
    model: Annotated[
        Path, Argument(metavar="MODEL", help="The folder that fit wrote, or a model file.")
    ],
    file: Annotated[
        Path, Argument(metavar="FILE", help="The rows to predict: CSV, TSV, xlsx or Parquet.")
    ],
    out: Annotated[Path, Option(metavar="FILE", help="The CSV file to write.")],
    confidence: Annotated[
        float | None,
        Option(
            help="The share of true values that the intervals, or sets of classes, aim to cover.",
            show_default=str(_CONFIDENCE),
        ),
    ] = None,
    threshold: Annotated[
        float | None,
        Option(
            help="Predict the rarest class if its probability is at least this.",
            show_default="the likeliest class",
        ),
    ] = None,
    id_column: shared.IdColumn = None,
    overwrite: shared.Overwrite = False,
    separator: shared.Separator = None,
    encoding: shared.Encoding = None,
    sheet_name: shared.Sheet = None,
    header: shared.Header = None,
    decimal: shared.Decimal = None,
    dates: shared.Dates = None,
    missing: shared.Missing = None,
) -> None:
    """Predict every row of a table, with an interval or with probabilities and a class set."""
    options = shared.read_options(separator, encoding, sheet_name, header, decimal, dates, missing)
    if confidence is not None and not 0 < confidence < 1:
        raise InputError(f"--confidence is {confidence:g}. Give a share below 1, such as 0.9.")
    if threshold is not None and not 0 < threshold < 1:
        raise InputError(
            f"--threshold is {threshold:g}. Give a probability between 0 and 1, such as 0.2."
        )
    id_name, model = shared.only("--id", id_column), _model_file(model)
    place = check_file(out, (file, model))
    if out.suffix.lower() in _NOT_CSV:
        raise InputError(
            f"Predictions are CSV, not {out.suffix}. Give --out a name ending in .csv."
        )
    if not overwrite:
        protect_others([place], "stablegd predict", "file")

    from stablegd.apps.predict import write_predictions
    from stablegd.estimators.model_file import read_model

    estimator, ((schema, usual_id), *others) = read_model(model)
    parts = getattr(estimator, "estimators_", {"": estimator}).values()
    if threshold is not None and (count := sum(hasattr(one, "classes_") for one in parts)) != 1:
        what = "several targets of classes" if count else "a number"
        raise InputError(f"--threshold is for classes, and this model predicts {what}. Omit it.")
    schema = schema.joined(other for other, _ in others)
    level, notices = confidence or _CONFIDENCE, list[Notice]()
    with warnings_into(notices):
        table = shared.load_table(file, None, options, schema)
        meaning = write_predictions(estimator, table, place, level, threshold, id_name, usual_id)
    say(f"Wrote {len(table.cells):,} prediction(s) to {out}. {meaning}")
    for notice in (*table.notices, *notices):
        say(f"Note: {notice}")


def _model_file(path: Path) -> Path:
    if not os.path.isdir(path):
        return path
    if not os.path.lexists(path / MODEL_NAME):
        raise InputError(
            f"{path} has no {MODEL_NAME}. Name a folder that `stablegd fit` wrote, or a model file."
        )
    return path / MODEL_NAME
