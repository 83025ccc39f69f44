"""`stablegd predict`. The numerical packages are imported only once the command runs."""

import json
import os
from collections.abc import Iterable
from dataclasses import replace
from itertools import compress, islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, BinaryIO

from typer import Argument, Option

from stablegd.apps.report.folder import Column, check_file, protect_others, sheet, write_files
from stablegd.base.errors import InputError, Notice
from stablegd.cli import options as shared
from stablegd.cli.fit import MODEL_NAME
from stablegd.cli.terminal import say, warnings_into

if TYPE_CHECKING:
    from stablegd.estimators.encoder import Encoded
    from stablegd.tables.table import Table

_CONFIDENCE = 0.9
_CHUNK_CELLS = 1 << 18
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
    protect_others([place], "stablegd predict", "Give --out another file.")

    import numpy as np

    from stablegd.apps.fit.classes import rarest_class, with_threshold
    from stablegd.estimators.base import fitted_state
    from stablegd.estimators.model_file import read_model
    from stablegd.estimators.regressor import StableRegressor
    from stablegd.tables.spelling import listed
    from stablegd.tables.task import new_rows

    estimator, schema, usual_id = read_model(model)
    if threshold is not None and isinstance(estimator, StableRegressor):
        raise InputError("--threshold is for classes, and this model predicts a number. Omit it.")
    level, notices = confidence or _CONFIDENCE, list[Notice]()
    with warnings_into(notices):
        table = shared.load_table(file, None, options, schema)
        frame = new_rows(table, estimator.column_kinds_)
        ids = _ids(table, id_name, usual_id, notices)
        rows = estimator.encode(frame)
        labels = getattr(estimator, "classes_", np.empty(0)).astype(str)
        rare, flagged = None if threshold is None else rarest_class(fitted_state(estimator)), 0

        def columns(part: "Encoded") -> list[Column]:
            nonlocal flagged
            if isinstance(estimator, StableRegressor):
                lower, upper = estimator.predict_interval(part, level).T
                return [("prediction", estimator.predict(part)), ("lower", lower), ("upper", upper)]
            chances = estimator.predict_proba(part)
            chosen = chances.argmax(axis=1)
            if rare is not None and threshold is not None:
                chosen = with_threshold(chances, rare, threshold)
                flagged += int((chosen == rare).sum())
            return [
                ("prediction", labels[chosen]),
                *((f"probability_{c}", p) for c, p in zip(labels, chances.T, strict=True)),
                ("prediction_set", _sets(labels, estimator.predict_set(part, level))),
            ]

        def write(stream: BinaryIO) -> None:
            # In chunks, since with many classes the output is far larger than the input.
            names, size = iter(ids[1] if ids else ()), max(1, _CHUNK_CELLS // (len(labels) + 3))
            for start in range(0, len(frame), size):
                span = slice(start, start + size)
                part = replace(rows, inputs=rows.inputs[span], far_rows=rows.far_rows[span])
                own = ids and (ids[0], islice(names, size))
                stream.write(sheet(columns(part), own, header=not start).encode(errors="replace"))

        write_files(place.parent, {place.name: write})
    if isinstance(estimator, StableRegressor):
        meaning = f"lower and upper are estimated to cover {100 * level:g}% of the true values."
    else:
        meaning = (
            "Each class has a column with its estimated probability. prediction_set is "
            f"estimated to hold the true class in {100 * level:g}% of the rows."
        )
    if rare is not None:
        meaning += (
            f" The prediction is {str(labels[rare])!r} in the {flagged:,} row(s) where its "
            f"probability is at least {threshold:g}."
        )
    if len(lines := table.lines[rows.far_rows]):
        notices.append(Notice(f"The extrapolated rows are on line(s) {listed(lines, 20)}."))

    say(f"Wrote {len(frame):,} prediction(s) to {out}. {meaning}")
    for notice in (*table.notices, *notices):
        say(f"Note: {notice}")


def _sets(labels: Iterable[str], members: Iterable[Iterable[bool]]) -> list[str]:
    """Join each row's labels with bars. A label that holds a bar is quoted, as in JSON."""
    names = [json.dumps(label, ensure_ascii=False) if "|" in label else label for label in labels]
    return ["|".join(compress(names, row)) for row in members]


def _model_file(path: Path) -> Path:
    if not os.path.isdir(path):
        return path
    if not os.path.lexists(path / MODEL_NAME):
        raise InputError(
            f"{path} has no {MODEL_NAME}. Name a folder that `stablegd fit` wrote, or a model file."
        )
    return path / MODEL_NAME


def _ids(
    table: "Table", asked: str | None, usual: str | None, notices: list[Notice]
) -> Column | None:
    if asked is not None:
        name = table.find(asked)
    elif usual is None:
        return None
    elif len(alike := table.matches(usual)) == 1:
        name = alike[0]
    else:
        text = f"No column {usual!r} names the rows, so match them by order, or give --id."
        notices.append(Notice(text))
        return None
    return name, table.text(name)
