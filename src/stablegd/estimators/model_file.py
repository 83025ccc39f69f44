"""Save a fitted estimator as one file, and load it without running any code from it.

The file is a zip of one JSON document and plain .npy arrays. Every key is spelt out here, so that
renaming a field cannot change the format.
"""

from __future__ import annotations

import numbers
import os
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stablegd.base.archive import Archive, Arrays, Document, ReadArray, require_fit, write_file
from stablegd.base.errors import DataWarning, InputError, Notice
from stablegd.estimators.base import fitted_state, inference_model
from stablegd.estimators.classifier import StableClassifier
from stablegd.estimators.encoding.columns import NumberEncoder, TextEncoder
from stablegd.estimators.encoding.encoder import Encoder
from stablegd.estimators.fitted import Fitted
from stablegd.estimators.fitting import for_inference
from stablegd.estimators.inference import InferenceModel
from stablegd.estimators.members.networks import Network
from stablegd.estimators.predictor import CandidateResult, MemberResult, Predictor, SearchResult
from stablegd.estimators.regressor import StableRegressor
from stablegd.estimators.stored_encoder import (
    SCALE,
    fields_of,
    keyed,
    restore_encoder,
    restore_scale,
    store_encoder,
    without_cells,
)
from stablegd.estimators.stored_functions import Reader, Writer
from stablegd.heldout.conformal import Scores
from stablegd.heldout.folds import Folds, members as rows_of
from stablegd.heldout.result import StoredHeldOut
from stablegd.heldout.score import Score
from stablegd.heldout.splitting import name_of
from stablegd.heldout.target import Target
from stablegd.models.losses import as_loss
from stablegd.models.two_layer import TwoLayerNet
from stablegd.tables.options import TrainingSchema

_ARCHIVE = Archive(
    "model",
    version=3,
    writer="save_model or `stablegd fit`",
    remake="fit the model again",
    shrink="Use fewer neighbours or a smaller width.",
)

# Keys of the file, each with the field that holds its value. Only the right side may change.
_NETWORK = {"activation": "activation", "scaling": "scaling", "trained": "trained"}
_TRIAL = {"activation": "name", "weight_decay": "weight_decay"}
_TRIAL |= {"held_out_risk": "held_out_risk", "best_step": "best_step"}
_MEMBER = {"name": "name", "weight": "weight", "held_out_risk": "held_out_risk"}
_TABLE = {"columns": "columns", "target": "target"}
_TABLE |= {"separator": "separator", "decimal": "decimal", "dates": "dates"}
_TABLE |= {"missing": "missing", "units": "units"}
_SCORE = {name: name for name in ("risk", "risk_se", "error", "error_se", "range")}
_SCORES = {"values": "values", "weights": "weights", "rows": "rows", "count": "count"}
_SECONDS_A_YEAR = 365.2425 * 86_400

Estimator = StableRegressor | StableClassifier
# How a training file was read, and the column that names its rows
Reading = tuple[TrainingSchema, str | None]


def save_model(
    estimator: Estimator,
    path: str | os.PathLike[str],
    *,
    rows: bool = False,
    overwrite: bool = False,
) -> None:
    """Write a fitted estimator, with its preprocessing. The file appears whole or not at all.

    By default it holds no training row. It still gives the same predictions, intervals and sets.

    Args:
        estimator: A fitted `StableRegressor` or `StableClassifier`.
        path: The file to write.
        rows: Whether to keep the training rows too, with the folds' models and each row's results.
        overwrite: Whether to replace a file that is already there.

    Raises:
        InputError: The file exists and `overwrite` is false, or it cannot be written.
    """
    write_file(path, model_bytes(estimator, rows=rows), overwrite=overwrite)


def load_model(path: str | os.PathLike[str]) -> Estimator:
    """Return the estimator that `save_model` or `stablegd fit` wrote.

    Args:
        path: The model file.

    Raises:
        InputError: The file is missing, damaged, of another kind, or from a newer version.
    """
    return read_model(path)[0]


def model_bytes(estimator: Estimator, *readings: Reading, rows: bool = False) -> bytes:
    """Return a model file, which depends on nothing but its contents.

    `readings` say how the training table was read for each target, if it came from a file.
    """
    if getattr(estimator, "members", None):
        raise InputError(
            "A model file holds no code, so it cannot hold your own members. Keep this estimator "
            "with joblib.dump, which also stores its training rows, or fit it without members."
        )
    notes = [{"id": name, "precedent": keyed(schema, _TABLE)} for schema, name in readings]
    if not (parts := getattr(estimator, "estimators_", None)):
        return _ARCHIVE.pack(*_store(estimator, notes[0] if notes else {}, rows))
    targets, arrays = [], Arrays()
    for place, (name, part) in enumerate(parts.items()):
        document, own = _store(part, notes[place] if notes else {}, rows)
        if rows and name in estimator._present:
            document["rows"] = np.flatnonzero(estimator._present[name]).tolist()
            document["table_rows"] = len(estimator._present[name])
        targets.append({"name": name} | document)
        arrays |= {f"{place}/{key}": array for key, array in own.items()}
    return _ARCHIVE.pack({"targets": targets}, arrays)


def read_model(path: str | os.PathLike[str]) -> tuple[Estimator, list[Reading]]:
    """Return the estimator in a model file, and how its table was read for each target."""
    return _ARCHIVE.read(path, _restore)


def joined(parts: Mapping[str, Estimator], present: Mapping[str, Any]) -> Estimator:
    """Return the one estimator, or one for all the targets, a regressor if any is a number."""
    first = min(parts.values(), key=lambda one: isinstance(one, StableClassifier))
    if len(parts) == 1:
        return first
    return type(first)(**first.get_params(deep=False))._adopt_several(parts, present)


def _restore(document: Document, read: ReadArray) -> tuple[Estimator, list[Reading]]:
    if "targets" not in document:
        estimator, reading = _estimator(document, read)
        return estimator, [reading]
    parts, present, readings = {}, {}, []
    for place, one in enumerate(document["targets"]):
        own = partial(lambda place, name: read(f"{place}/{name}"), place)
        parts[one["name"]], reading = _estimator(document | one, own)
        readings.append(reading)
        if "rows" in one:
            present[one["name"]] = np.isin(np.arange(one["table_rows"]), one["rows"])
    return joined(parts, present), readings


def _store(estimator: Estimator, notes: Document, rows: bool) -> tuple[Document, Arrays]:
    model, parameters = inference_model(estimator), estimator.get_params()
    del parameters["members"]
    if isinstance(parameters["random_state"], np.random.RandomState):
        parameters["random_state"] = model.seed
    if not isinstance(parameters["neighbours"], numbers.Integral | str):
        parameters["neighbours"] = "splits"
    parameters["keep"] = [*map(str, parameters["keep"])]
    writer, search, classes = Writer(), model.search, model.target.classes
    fit = {
        "loss": model.target.loss.name,
        "seed": model.seed,
        "target_scale": keyed(model.target.scale, SCALE),
        "trials": [keyed(result, _TRIAL) for result in search.candidates],
        "members": [keyed(result, _MEMBER) for result in search.members],
        "width": search.width,
        "log_scale": search.log_scale,
        "measured": model.measured,
        "model": writer.record(model.function),
        "spread": writer.record(model.spread),
    }
    arrays: Arrays = {"train_risk": search.train_risk, "held_out_risk": search.held_out_risk}
    if classes is not None and classes.dtype.hasobject:
        fit["classes"] = classes.tolist()
    elif classes is not None:
        arrays["classes"] = classes
    if rows:
        fit |= _store_rows(fitted_state(estimator, "rows=True"), writer, arrays)
    else:
        fit |= _store_summary(model, writer)
    document = {
        "parameters": parameters,
        "named_columns": hasattr(estimator, "feature_names_in_"),
        "notes": notes,
        "fit": fit,
    }
    return document, arrays | writer.arrays


def _estimator(document: Document, read: ReadArray) -> tuple[Estimator, Reading]:
    parameters = document["parameters"]
    if "score" in (fit := document["fit"]):
        model, fitted = _restore_summary(fit, read), None
    else:
        fitted = _restore_rows(fit, read, document["format_version"], parameters["neighbours"])
        model = for_inference(fitted)
        if parameters["neighbours"] == "splits":
            parameters["neighbours"] = list(model.held_out.folds.split())
    parameters["keep"] = tuple(parameters.get("keep", ()))
    kind = StableRegressor if model.target.classes is None else StableClassifier
    estimator: Estimator = kind(**parameters)
    names = list(model.encoder.descriptions)
    estimator.n_features_in_ = len(names)
    if document["named_columns"]:
        estimator.feature_names_in_ = np.array(names, dtype=object)
    estimator._adopt(model, fitted)
    notes = document["notes"]
    return estimator, (_schema(notes.get("precedent", {}), model.encoder), notes.get("id"))


def _store_summary(model: InferenceModel, writer: Writer) -> Document:
    """Return what stands in for the rows: their error, and their scores in bins."""
    if model.measured is None:
        raise InputError(
            "This model came from a file of format 1 or 2, and needs its training rows to predict. "
            "Pass rows=True to save it whole, or fit it again for a file that holds none."
        )
    return {
        "encoder": store_encoder(without_cells(model.encoder, model.notices), writer),
        "score": keyed(model.held_out.score, _SCORE),
        "description": model.held_out.description,
        "scores": [
            {key: writer.record(value) for key, value in keyed(scores, _SCORES).items()}
            for scores in model.scores
        ],
        "limits": model.limits,
        "shares": model.shares.tolist(),
    }


def _restore_summary(document: Document, read: ReadArray) -> InferenceModel:
    """Parts that do not fit together raise an error of any usual kind, here as below."""
    encoder, count = restore_encoder(document["encoder"], read), len(document["shares"])
    reader, k = Reader(read, encoder.n_inputs), count if count > 2 else 1
    scores = tuple(
        Scores(**{field: reader.value(one[key]) for key, field in _SCORES.items()})
        for one in document["scores"]
    )
    paired = all(one.values.shape == one.weights.shape for one in scores)
    require_fit(paired and len(scores) == max(1, count), "the scores")
    score = fields_of(document["score"], _SCORE)
    score["range"] = tuple(score["range"])
    floor, ceiling = document["limits"]
    return InferenceModel(
        encoder=encoder,
        target=_target(document, read, np.empty((0, k))),
        function=reader.function(document["model"], k),
        spread=None if count else reader.function(document["spread"], 1),
        scores=scores,
        limits=(floor, ceiling),
        shares=np.array(document["shares"], float),
        measured=dict(document["measured"]),
        seed=int(document["seed"]),
        search=_search(document, read),
        held_out=StoredHeldOut(Score(**score), document["description"]),
        notices=encoder.notices,
    )


def _store_rows(fitted: Fitted, writer: Writer, arrays: Arrays) -> Document:
    """Return the rows' part of the document, and add theirs to the arrays."""
    folds = fitted.folds
    arrays |= {
        "outputs": fitted.outputs,
        "distinct_of_row": fitted.distinct_of_row,
        "targets": fitted.target.values,
        "weights": fitted.weights,
        "units": folds.units,
        "folds": folds.of_row,
        "spreads": fitted.spreads,
    }
    return {
        "encoder": store_encoder(fitted.encoder, writer),
        "grouped": folds.grouped,
        "refitted": fitted.refitted,
        "folds_name": folds.name,
        "structure": [[str(text), isinstance(text, DataWarning)] for text in fitted.structure],
        "neighbours": writer.record(fitted.predictor.by_fold),
        "unused": writer.record(folds.unused),
    }


def _restore_rows(document: Document, read: ReadArray, version: int, scheme: Any) -> Fitted:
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

    encoder, m = restore_encoder(document["encoder"], read), len(weights := floats("weights", None))
    folds, units = indices("folds", m, m, least=-1), indices("units", m, m)
    outputs = floats("outputs", m, None, blank=folds < 0)
    k = outputs.shape[1]
    if version == 1:
        (full,), by_fold = (_networks(document, read, name) for name in ("model", "neighbours"))
        shapes = {(one.net.n_features, one.net.n_outputs) for one in (full, *by_fold)}
        require_fit(shapes == {(encoder.n_inputs, k)}, "a network's shape")
        best = document["trials"][0]
        alone = best | {"name": f"{best['activation']} network", "weight": 1.0}
        known = {"members": [alone], "width": full.net.width, "log_scale": False}
        search = _search(document | known, read)
        predictor, spread, spreads = Predictor(full, by_fold, search), None, np.ones(m)
        grouped, unused = bool(units.max() + 1 < np.count_nonzero(weights)), ()
    else:
        reader = Reader(read, encoder.n_inputs)
        predictor = Predictor(
            reader.function(document["model"], k),
            tuple(reader.function(record, k) for record in document["neighbours"]),
            _search(document, read),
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
    target = _target(document, read, floats("targets", m, k))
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


def _search(document: Document, read: ReadArray) -> SearchResult:
    candidates = tuple(CandidateResult(**fields_of(one, _TRIAL)) for one in document["trials"])
    members = tuple(MemberResult(**fields_of(one, _MEMBER)) for one in document["members"])
    curves = read("train_risk"), read("held_out_risk")
    return SearchResult(candidates, document["width"], *curves, members, document["log_scale"])


def _target(document: Document, read: ReadArray, values: NDArray[Any]) -> Target:
    scale, classes = restore_scale(document["target_scale"]), None
    if scale is None:
        listed = "classes" in document
        classes = np.array(document["classes"], object) if listed else read("classes")
        require_fit(classes.shape == (max(values.shape[1], 2),), "the number of classes")
    return Target(values, as_loss(document["loss"]), scale, classes)


def _networks(document: Document, read: ReadArray, name: str) -> tuple[Network, ...]:
    """Format 1 holds nothing but networks, stacked."""
    pairs = zip(read(f"{name}_hidden"), read(f"{name}_output"), strict=True)
    return tuple(Network(TwoLayerNet(*p, **fields_of(document[name], _NETWORK))) for p in pairs)


def _schema(fields: Document, encoder: Encoder) -> TrainingSchema:
    """A model from `save_model` has no such fields, and knows only its own columns."""
    categories = {
        name: [*filter(None, column.categories)]
        for name, column in encoder.columns.items()
        if isinstance(column, TextEncoder)
    }
    known: Document = {"columns": list(encoder.descriptions)} | fields
    years = {
        name: 1970 + round((column.low + column.high) / 2 / _SECONDS_A_YEAR - 0.5)
        for name, column in encoder.columns.items()
        if isinstance(column, NumberEncoder) and column.kind == "date"
    }
    stored = {field: known[key] for key, field in _TABLE.items() if key in known}
    return TrainingSchema(**stored, categories=fields.get("categories", categories), years=years)
