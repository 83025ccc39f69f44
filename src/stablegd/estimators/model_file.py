"""Save a fitted estimator as one file, and load it without running any code from it.

The file is a zip of one JSON document and plain .npy arrays. Every key is spelt out here, so that
renaming a field cannot change the format.
"""

from __future__ import annotations

import numbers
import os
from collections.abc import Iterable
from typing import Any, get_args

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stablegd.base.archive import Archive, Arrays, Document, ReadArray, require_fit, write_file
from stablegd.base.errors import DataWarning, DuplicateRowsWarning, Notice
from stablegd.estimators.base import fitted_state
from stablegd.estimators.classifier import StableClassifier
from stablegd.estimators.encoding.columns import NumberEncoder, TextEncoder
from stablegd.estimators.encoding.encoder import Encoder
from stablegd.estimators.encoding.taming import Taming
from stablegd.estimators.fitted import Fitted
from stablegd.estimators.members.networks import Network
from stablegd.estimators.predictor import CandidateResult, MemberResult, Predictor, SearchResult
from stablegd.estimators.regressor import StableRegressor
from stablegd.estimators.stored_functions import Reader, Writer
from stablegd.heldout.folds import Folds, members as rows_of, take
from stablegd.heldout.splitting import name_of
from stablegd.heldout.target import NumericScale, Target
from stablegd.models.losses import as_loss
from stablegd.models.two_layer import TwoLayerNet
from stablegd.tables.dtypes import Kind
from stablegd.tables.options import TrainingSchema

_ARCHIVE = Archive(
    "model",
    version=3,
    writer="save_model or `stablegd fit`",
    remake="fit the model again",
    shrink="Use fewer neighbours or a smaller width.",
)

# Keys of the file, each with the field that holds its value. Only the right side may change.
_SCALE = {"centre": "centre", "spread": "spread"}
_TEXT = {"categories": "categories", "shares": "shares", "kind": "kind"}
_NUMBER = {"kind": "kind", "low": "low", "median": "median", "high": "high", "scale": "scale"}
_NUMBER |= {"missing": "missing", "flagged": "flagged", "wild_margin": "wild_margin"}
_NUMBER |= {"taming": "taming", "order": "order", "levels": "levels", "is_time": "is_time"}
_TAMING = {"low": "low", "high": "high", "form": "form"}
_NETWORK = {"activation": "activation", "scaling": "scaling", "trained": "trained"}
_TRIAL = {"activation": "name", "weight_decay": "weight_decay"}
_TRIAL |= {"held_out_risk": "held_out_risk", "best_step": "best_step"}
_MEMBER = {"name": "name", "weight": "weight", "held_out_risk": "held_out_risk"}
_TABLE = {"columns": "columns", "target": "target", "categories": "categories"}
_TABLE |= {"separator": "separator", "decimal": "decimal", "dates": "dates"}
_TABLE |= {"missing": "missing", "units": "units"}
_SECONDS_A_YEAR = 365.2425 * 86_400

Estimator = StableRegressor | StableClassifier


def save_model(
    estimator: Estimator, path: str | os.PathLike[str], *, overwrite: bool = False
) -> None:
    """Write a fitted estimator, with its preprocessing. The file appears whole or not at all.

    Args:
        estimator: A fitted `StableRegressor` or `StableClassifier`.
        path: The file to write.
        overwrite: Whether to replace a file that is already there.

    Raises:
        InputError: The file exists and `overwrite` is false, or it cannot be written.
    """
    write_file(path, model_bytes(estimator), overwrite=overwrite)


def load_model(path: str | os.PathLike[str]) -> Estimator:
    """Return the estimator that `save_model` or `stablegd fit` wrote.

    Args:
        path: The model file.

    Raises:
        InputError: The file is missing, damaged, of another kind, or from a newer version.
    """
    return read_model(path)[0]


def model_bytes(
    estimator: Estimator, schema: TrainingSchema | None = None, id_column: str | None = None
) -> bytes:
    """Return a model file, which depends on nothing but its contents.

    `schema` and `id_column` say how the training table was read, if it came from a file.
    """
    fitted = fitted_state(estimator)
    parameters = estimator.get_params()
    if isinstance(parameters["random_state"], np.random.RandomState):
        parameters["random_state"] = fitted.seed
    if not isinstance(parameters["neighbours"], numbers.Integral | str):
        parameters["neighbours"] = "splits"
    parameters["keep"] = [*map(str, parameters["keep"])]
    (fit, arrays), table = _store(fitted), _keyed(schema, _TABLE)
    document = {
        "parameters": parameters,
        "named_columns": hasattr(estimator, "feature_names_in_"),
        "notes": {} if table is None else {"id": id_column, "precedent": table},
        "fit": fit,
    }
    return _ARCHIVE.pack(document, arrays)


def read_model(path: str | os.PathLike[str]) -> tuple[Estimator, TrainingSchema, str | None]:
    """Return the estimator in a model file, how its table was read, and its ID column."""
    return _ARCHIVE.read(path, _estimator)


def _estimator(document: Document, read: ReadArray) -> tuple[Estimator, TrainingSchema, str | None]:
    parameters = document["parameters"]
    fitted = _restore(document["fit"], read, document["format_version"], parameters["neighbours"])
    if parameters["neighbours"] == "splits":
        parameters["neighbours"] = list(take(fitted.folds, fitted.distinct_of_row).split())
    parameters["keep"] = tuple(parameters.get("keep", ()))
    kind = StableRegressor if fitted.target.classes is None else StableClassifier
    estimator: Estimator = kind(**parameters)
    names = list(fitted.encoder.descriptions)
    estimator.n_features_in_ = len(names)
    if document["named_columns"]:
        estimator.feature_names_in_ = np.array(names, dtype=object)
    estimator._adopt(fitted)
    notes = document["notes"]
    return estimator, _schema(notes.get("precedent", {}), fitted.encoder), notes.get("id")


def _store(fitted: Fitted) -> tuple[Document, Arrays]:
    """Split a fit into what JSON can hold and what .npy can."""
    encoder, folds, target = fitted.encoder, fitted.folds, fitted.target
    predictor, search, writer = fitted.predictor, fitted.predictor.search, Writer()
    document = {
        "loss": target.loss.name,
        "seed": fitted.seed,
        "encoder": {
            "codes": {name: _store_column(column) for name, column in encoder.columns.items()},
            "descriptions": encoder.descriptions,
            "slips": encoder.slips,
            "notices": [str(notice) for notice in encoder.notices],
            "cautions": _texts(encoder.notices, DataWarning),
            "duplicates": _texts(encoder.notices, DuplicateRowsWarning),
        },
        "target_scale": _keyed(target.scale, _SCALE),
        "trials": [_keyed(result, _TRIAL) for result in search.candidates],
        "members": [_keyed(result, _MEMBER) for result in search.members],
        "width": search.width,
        "log_scale": search.log_scale,
        "grouped": folds.grouped,
        "refitted": fitted.refitted,
        "folds_name": folds.name,
        "measured": fitted.measured,
        "structure": [[str(text), isinstance(text, DataWarning)] for text in fitted.structure],
        "model": writer.record(predictor.full),
        "neighbours": writer.record(predictor.by_fold),
        "spread": writer.record(fitted.spread),
        "unused": writer.record(folds.unused),
    }
    arrays: Arrays = {
        "train_risk": search.train_risk,
        "held_out_risk": search.held_out_risk,
        "outputs": fitted.outputs,
        "distinct_of_row": fitted.distinct_of_row,
        "targets": target.values,
        "weights": fitted.weights,
        "units": folds.units,
        "folds": folds.of_row,
        "spreads": fitted.spreads,
        **writer.arrays,
    }
    if target.classes is not None and target.classes.dtype.hasobject:
        document["classes"] = target.classes.tolist()
    elif target.classes is not None:
        arrays["classes"] = target.classes
    return document, arrays


def _restore(document: Document, read: ReadArray, version: int, scheme: Any) -> Fitted:
    """Undo `_store`. Parts that do not fit together raise an error of any usual kind."""

    def floats(name: str, *shape: int | None, blank: Any = False) -> NDArray[Any]:
        array = read(name)
        sizes = zip(shape, array.shape, strict=False)
        shaped = array.ndim == len(shape) and all(want in (None, size) for want, size in sizes)
        sound = shaped and array.dtype.kind == "f" and (np.isfinite(array.T) | blank).all()
        require_fit(sound, f"{name}.npy")
        return array

    def indices(name: str, size: int | None, count: int, least: int = 0) -> NDArray[np.intp]:
        array = read(name)
        shaped = array.ndim == 1 and array.dtype.kind == "i" and size in (None, len(array))
        require_fit(shaped and ((array >= least) & (array < count)).all(), f"{name}.npy")
        return array.astype(np.intp)

    encoder, m = _encoder(document["encoder"]), len(weights := floats("weights", None))
    folds, units = indices("folds", m, m, least=-1), indices("units", m, m)
    outputs = floats("outputs", m, None, blank=folds < 0)
    k, curves = outputs.shape[1], (read("train_risk"), read("held_out_risk"))
    candidates = tuple(CandidateResult(**_fields(t, _TRIAL)) for t in document["trials"])
    if version == 1:
        (full,), by_fold = (_networks(document, read, name) for name in ("model", "neighbours"))
        shapes = {(one.net.n_features, one.net.n_outputs) for one in (full, *by_fold)}
        require_fit(shapes == {(encoder.n_inputs, k)}, "a network's shape")
        alone = MemberResult(f"{candidates[0].name} network", 1.0, candidates[0].held_out_risk)
        search = SearchResult(candidates, full.net.width, *curves, (alone,))
        predictor, spread, spreads = Predictor(full, by_fold, search), None, np.ones(m)
        grouped, unused = bool(units.max() + 1 < np.count_nonzero(weights)), ()
    else:
        reader = Reader(read, encoder.n_inputs)
        members = tuple(MemberResult(**_fields(one, _MEMBER)) for one in document["members"])
        predictor = Predictor(
            reader.function(document["model"], k),
            tuple(reader.function(record, k) for record in document["neighbours"]),
            SearchResult(candidates, document["width"], *curves, members, document["log_scale"]),
        )
        spread = document["spread"] and reader.function(document["spread"], 1)
        spreads = floats("spreads", m, blank=folds < 0)
        require_fit(not (spreads <= 0).any(), "spreads.npy")
        grouped, unused = document["grouped"], reader.value(document["unused"])
    distinct, tests = indices("distinct_of_row", None, m), rows_of(folds)
    require_fit(len(tests) == predictor.n_folds, "folds.npy")
    name = document.get("folds_name") or name_of(scheme, len(tests), grouped)
    split = Folds(
        tests, units, name, unused, grouped, shuffled=not (unused and document["refitted"])
    )
    scale, classes = _scale(document["target_scale"]), None
    if scale is None:
        classes = (
            np.array(document["classes"], object) if "classes" in document else read("classes")
        )
        require_fit(classes.shape == (max(k, 2),), "the number of classes")
    target = Target(floats("targets", m, k), as_loss(document["loss"]), scale, classes)
    said = tuple(
        (DataWarning if warned else Notice)(text) for text, warned in document.get("structure", ())
    )
    seed, refitted = int(document["seed"]), document.get("refitted", False)
    return Fitted(
        encoder,
        distinct,
        target,
        weights,
        split,
        predictor,
        outputs,
        seed,
        spread,
        spreads,
        refitted,
        document.get("measured"),
        said,
    )


def _networks(document: Document, read: ReadArray, name: str) -> tuple[Network, ...]:
    """Format 1 holds nothing but networks, stacked."""
    pairs = zip(read(f"{name}_hidden"), read(f"{name}_output"), strict=True)
    return tuple(Network(TwoLayerNet(*p, **_fields(document[name], _NETWORK))) for p in pairs)


def _texts(notices: Iterable[Notice], kind: type[Notice]) -> list[str]:
    return [str(notice) for notice in notices if isinstance(notice, kind)]


def _encoder(fields: Document) -> Encoder:
    columns = {name: _column(column) for name, column in fields["codes"].items()}
    kinds: dict[str, type[Notice]] = dict.fromkeys(fields["cautions"], DataWarning)
    kinds |= dict.fromkeys(fields.get("duplicates", ()), DuplicateRowsWarning)
    notices = [kinds.get(text, Notice)(text) for text in fields["notices"]]
    encoder = Encoder(columns, fields["descriptions"], notices, fields.get("slips", []))
    # A blank row passes through every stored number.
    blank = pd.DataFrame({name: [None] for name in encoder.descriptions})
    with np.errstate(all="ignore"):
        require_fit(np.isfinite(encoder.transform(blank).inputs).all(), "the encoding")
    return encoder


def _column(fields: Document) -> NumberEncoder | TextEncoder:
    if fields["kind"] == "text":
        return TextEncoder(tuple(fields["categories"]), tuple(fields["shares"]))
    require_fit(fields["kind"] in get_args(Kind), "a column's kind")
    # Earlier formats lack some of these.
    known: Document = (
        dict.fromkeys(("wild_margin", "taming", "order", "levels")) | {"is_time": False} | fields
    )
    known["scale"], known["levels"] = (
        _scale(known["scale"]),
        known["levels"] and tuple(known["levels"]),
    )
    known["taming"] = known["taming"] and Taming(**_fields(known["taming"], _TAMING))
    return NumberEncoder(**_fields(known, _NUMBER))


def _store_column(column: NumberEncoder | TextEncoder) -> Any:
    if isinstance(column, TextEncoder):
        return _keyed(column, _TEXT)
    return _keyed(column, _NUMBER) | {
        "scale": _keyed(column.scale, _SCALE),
        "taming": _keyed(column.taming, _TAMING),
    }


def _scale(fields: Document | None) -> NumericScale | None:
    if fields is None:
        return None
    require_fit(np.isfinite([*fields.values()]).all() and fields["spread"] > 0, "a scale")
    return NumericScale(**_fields(fields, _SCALE))


def _schema(fields: Document, encoder: Encoder) -> TrainingSchema:
    """A model from `save_model` has no such fields, and knows only its own columns."""
    categories = {
        name: [*filter(None, column.categories)]
        for name, column in encoder.columns.items()
        if isinstance(column, TextEncoder)
    }
    known: Document = {"columns": list(encoder.descriptions), "categories": categories} | fields
    years = {
        name: 1970 + round((column.low + column.high) / 2 / _SECONDS_A_YEAR - 0.5)
        for name, column in encoder.columns.items()
        if isinstance(column, NumberEncoder) and column.kind == "date"
    }
    stored = {field: known[key] for key, field in _TABLE.items() if key in known}
    return TrainingSchema(**stored, years=years)


def _keyed(value: object, keys: dict[str, str]) -> Any:
    return None if value is None else {key: getattr(value, field) for key, field in keys.items()}


def _fields(document: Document, keys: dict[str, str]) -> Document:
    return {field: document[key] for key, field in keys.items()}
