"""What `stablegd predict` does with a model and a table that it has read."""

import json
from collections.abc import Iterable
from itertools import compress, islice
from pathlib import Path
from typing import BinaryIO

import numpy as np

from stablegd.apps.fit.classes import with_threshold
from stablegd.base.arrays import slices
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
    parts = getattr(estimator, "estimators_", {"": estimator})
    frame = new_rows(table, {k: v for one in parts.values() for k, v in one.column_kinds_.items()})
    ids, encoded = _ids(table, id_name, usual_id), [one.encode(frame) for one in parts.values()]
    flagged = list[int]()

    def columns(model: Estimator, rows: Encoded) -> list[Column]:
        if isinstance(model, StableRegressor):
            lower, upper = model.predict_interval(rows, level).T
            return [("prediction", model.predict(rows)), ("lower", lower), ("upper", upper)]
        chances, labels = model.predict_proba(rows), model.classes_.astype(str)
        rare, chosen = inference_model(model).rarest_class, chances.argmax(axis=1)
        chosen = chosen if threshold is None else with_threshold(chances, rare, threshold)
        flagged.append(int((chosen == rare).sum()))
        return [
            ("prediction", labels[chosen]),
            *((f"probability_{c}", p) for c, p in zip(labels, chances.T, strict=True)),
            ("prediction_set", _sets(labels, model.predict_set(rows, level))),
        ]

    def write(stream: BinaryIO) -> None:
        # In chunks, since with many classes the output is far larger than the input.
        width = sum(len(getattr(one, "classes_", ())) + 3 for one in parts.values())
        names = iter(ids[1] if ids else ())
        for span in slices(len(frame), max(1, _CHUNK_CELLS // width)):
            own = [rows[span] for rows in encoded]
            found = [
                (f"{target}_{name}" if target else name, cells)
                for (target, model), rows in zip(parts.items(), own, strict=True)
                for name, cells in columns(model, rows)
            ]
            reasons = zip(*(rows.new_ground for rows in own), strict=True)
            found.append(("new_ground", [max(each, key=len) for each in reasons]))
            named = ids and (ids[0], islice(names, len(own[0].inputs)))
            stream.write(sheet(found, named, header=not span.start).encode(errors="replace"))

    write_files(path.parent, {path.name: write})
    if len(lines := table.lines[np.hstack([rows.novelty for rows in encoded]).any(axis=1)]):
        text = f"new_ground says why the rows on line(s) {listed(lines, 20)} are less sure."
        table.notices.append(text)
    meanings = []
    if any(isinstance(one, StableRegressor) for one in parts.values()):
        meanings.append(
            f"lower and upper are estimated to cover {100 * level:g}% of the true values."
        )
    if flagged:
        meanings.append(
            "Each class has a column with its estimated probability. prediction_set is estimated "
            f"to hold the true class in {100 * level:g}% of each class's rows."
        )
    if threshold is not None:
        (one,) = (one for one in parts.values() if hasattr(one, "classes_"))
        label = str(one.classes_[inference_model(one).rarest_class])
        meanings.append(
            f"The prediction is {label!r} in the {sum(flagged):,} row(s) where its probability is "
            f"at least {threshold:g}."
        )
    return " ".join(meanings)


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
