"""What `stablegd predict` does with a model and a table that it has read."""

import json
from collections.abc import Iterable
from itertools import compress, islice
from pathlib import Path
from typing import BinaryIO

import numpy as np

from stablegd.apps.fit.classes import with_threshold
from stablegd.estimators.base import inference_model
from stablegd.estimators.encoding.encoder import Encoded
from stablegd.estimators.model_file import Estimator
from stablegd.estimators.regressor import StableRegressor
from stablegd.report.folder import Column, sheet, write_files
from stablegd.report.words import listed
from stablegd.tables.table import Table
from stablegd.tables.task import new_rows

_CHUNK_CELLS = 1 << 18


def write_predictions(
    estimator: Estimator,
    table: Table,
    path: Path,
    level: float,
    threshold: float | None,
    id_name: str | None,
    usual_id: str | None,
) -> str:
    """Write a CSV line for each row, and return what its columns mean. Notices join the table's."""
    frame = new_rows(table, estimator.column_kinds_)
    ids, rows = _ids(table, id_name, usual_id), estimator.encode(frame)
    labels = getattr(estimator, "classes_", np.empty(0)).astype(str)
    rare, flagged = 0 if threshold is None else inference_model(estimator).rarest_class, 0

    def columns(part: Encoded) -> list[Column]:
        nonlocal flagged
        if isinstance(estimator, StableRegressor):
            lower, upper = estimator.predict_interval(part, level).T
            return [("prediction", estimator.predict(part)), ("lower", lower), ("upper", upper)]
        chances = estimator.predict_proba(part)
        chosen = (
            chances.argmax(1) if threshold is None else with_threshold(chances, rare, threshold)
        )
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
            part = rows[span]
            own = ids and (ids[0], islice(names, size))
            stream.write(
                sheet(
                    [*columns(part), ("new_ground", part.new_ground)], own, header=not start
                ).encode(errors="replace")
            )

    write_files(path.parent, {path.name: write})
    if len(lines := table.lines[rows.novelty.any(axis=1)]):
        table.notices.append(
            f"new_ground says why the rows on line(s) {listed(lines, 20)} are less sure."
        )
    if isinstance(estimator, StableRegressor):
        return f"lower and upper are estimated to cover {100 * level:g}% of the true values."
    meaning = (
        "Each class has a column with its estimated probability. prediction_set is estimated to "
        f"hold the true class in {100 * level:g}% of each class's rows."
    )
    if threshold is not None:
        meaning += (
            f" The prediction is {str(labels[rare])!r} in the {flagged:,} row(s) where its "
            f"probability is at least {threshold:g}."
        )
    return meaning


def _sets(labels: Iterable[str], members: Iterable[Iterable[bool]]) -> list[str]:
    """Join each row's labels with bars. A label that holds a bar is quoted, as in JSON."""
    names = [json.dumps(label, ensure_ascii=False) if "|" in label else label for label in labels]
    return ["|".join(compress(names, row)) for row in members]


def _ids(table: Table, asked: str | None, usual: str | None) -> Column | None:
    if asked is not None:
        name = table.find(asked)
    elif usual is None:
        return None
    elif len(alike := table.matches(usual)) == 1:
        name = alike[0]
    else:
        text = f"No column {usual!r} names the rows, so match them by order, or give --id."
        table.notices.append(text)
        return None
    return name, table.text(name)
