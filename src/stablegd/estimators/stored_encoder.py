"""An encoder as JSON, for the model file."""

from dataclasses import replace
from typing import Any, get_args

import numpy as np
import pandas as pd

from stablegd.base.archive import Document, ReadArray, require_fit
from stablegd.base.errors import DataWarning, DuplicateRowsWarning, Notice
from stablegd.estimators.encoding.columns import NumberEncoder, TextEncoder
from stablegd.estimators.encoding.encoder import Encoder, ExtremeValueWarning
from stablegd.estimators.encoding.taming import Taming
from stablegd.estimators.encoding.words import WordsEncoder
from stablegd.estimators.stored_functions import Reader, Writer
from stablegd.heldout.target import NumericScale
from stablegd.tables.dtypes import Kind

# Keys of the file, each with the field that holds its value. Only the right side may change.
SCALE = {"centre": "centre", "spread": "spread"}
_TEXT = {"categories": "categories", "shares": "shares", "kind": "kind", "hashed": "hashed"}
_NUMBER = {"kind": "kind", "low": "low", "median": "median", "high": "high", "scale": "scale"}
_NUMBER |= {"missing": "missing", "flagged": "flagged", "wild_margin": "wild_margin"}
_NUMBER |= {"taming": "taming", "order": "order", "levels": "levels", "is_time": "is_time"}
_NUMBER |= {"part": "part", "source": "source", "zone": "zone"}
_WORDS = {"weights": "weights", "components": "components", "centre": "centre"}
_WORDS |= {"deviations": "deviations", "least": "least"}
_TAMING = {"low": "low", "high": "high", "form": "form"}
_NOTICES = {
    "cautions": DataWarning,
    "duplicates": DuplicateRowsWarning,
    "extremes": ExtremeValueWarning,
}


def without_cells(encoder: Encoder, notices: list[Notice]) -> Encoder:
    """Return an encoder that does the same and holds no cell, with the notices that quote none."""
    columns = {
        name: coder.without_texts() if isinstance(coder, TextEncoder) else coder
        for name, coder in encoder.columns.items()
    }
    notices = [notice for notice in notices if not isinstance(notice, ExtremeValueWarning)]
    return replace(encoder, columns=columns, notices=notices, slips=[])


def store_encoder(encoder: Encoder, writer: Writer) -> Document:
    return {
        "codes": {name: _store_column(column, writer) for name, column in encoder.columns.items()},
        "descriptions": encoder.descriptions,
        "slips": encoder.slips,
        "notices": [str(notice) for notice in encoder.notices],
    } | {
        key: [str(notice) for notice in encoder.notices if isinstance(notice, kind)]
        for key, kind in _NOTICES.items()
    }


def restore_encoder(fields: Document, read: ReadArray) -> Encoder:
    columns = {name: _column(column, read) for name, column in fields["codes"].items()}
    kinds = {text: kind for key, kind in _NOTICES.items() for text in fields.get(key, ())}
    notices = [kinds.get(text, Notice)(text) for text in fields["notices"]]
    encoder = Encoder(columns, fields["descriptions"], notices, fields.get("slips", []))
    # A blank row passes through every stored number.
    blank = pd.DataFrame({name: [None] for name in encoder.descriptions})
    with np.errstate(all="ignore"):
        require_fit(np.isfinite(encoder.transform(blank).inputs).all(), "the encoding")
    return encoder


def _column(fields: Document, read: ReadArray) -> NumberEncoder | TextEncoder | WordsEncoder:
    if fields["kind"] == "words":
        return WordsEncoder(
            **{name: Reader(read, 0).value(fields[key]) for key, name in _WORDS.items()}
        )
    if fields["kind"] == "text":
        return TextEncoder(
            tuple(fields["categories"]), tuple(fields["shares"]), hashed=fields.get("hashed", False)
        )
    require_fit(fields["kind"] in get_args(Kind), "a column's kind")
    # Earlier formats lack some of these.
    known: Document = (
        dict.fromkeys(("wild_margin", "taming", "order", "levels", "part", "source", "zone"))
        | {"is_time": False}
        | fields
    )
    known["scale"], known["levels"] = (
        restore_scale(known["scale"]),
        known["levels"] and tuple(known["levels"]),
    )
    known["taming"] = known["taming"] and Taming(**fields_of(known["taming"], _TAMING))
    return NumberEncoder(**fields_of(known, _NUMBER))


def _store_column(column: NumberEncoder | TextEncoder | WordsEncoder, writer: Writer) -> Any:
    if isinstance(column, WordsEncoder):
        return {"kind": "words"} | {k: writer.record(v) for k, v in keyed(column, _WORDS).items()}
    if isinstance(column, TextEncoder):
        return keyed(column, _TEXT)
    return keyed(column, _NUMBER) | {
        "scale": keyed(column.scale, SCALE),
        "taming": keyed(column.taming, _TAMING),
    }


def restore_scale(fields: Document | None) -> NumericScale | None:
    if fields is None:
        return None
    require_fit(np.isfinite([*fields.values()]).all() and fields["spread"] > 0, "a scale")
    return NumericScale(**fields_of(fields, SCALE))


def keyed(value: object, keys: dict[str, str]) -> Any:
    return None if value is None else {key: getattr(value, field) for key, field in keys.items()}


def fields_of(document: Document, keys: dict[str, str]) -> Document:
    return {field: document[key] for key, field in keys.items()}
