"""Save a fitted estimator as one file, and load it without running any code from it.

The file is a zip of one JSON document and plain .npy arrays. Every key is spelt out here, so that
renaming a field cannot change the format.
"""

from __future__ import annotations

import io
import json
import math
import os
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stablegd.base.errors import DataWarning, InputError, Notice, TooLargeError
from stablegd.base.files import write_atomically
from stablegd.base.memory import require_memory
from stablegd.estimators.base import Fitted, fitted_state
from stablegd.estimators.classifier import StableClassifier
from stablegd.estimators.encoder import Encoder, NumberEncoder, NumericScale, TextEncoder
from stablegd.estimators.folds import Sample
from stablegd.estimators.networks import Networks
from stablegd.estimators.predictor import CandidateResult, Predictor, SearchResult
from stablegd.estimators.regressor import StableRegressor
from stablegd.estimators.target import Target
from stablegd.models.losses import as_loss
from stablegd.models.two_layer import TwoLayerNet
from stablegd.tables.options import TrainingSchema

FORMAT = "stablegd model"
FORMAT_VERSION = 1
DOCUMENT = "model.json"
MAX_DOCUMENT_BYTES = 256 << 20
MAX_ARRAY_BYTES = 2 << 30

# Keys of the file, each with the field that holds its value. Only the right side may change.
_SCALE = {"centre": "centre", "spread": "spread"}
_TEXT = {"categories": "categories", "shares": "shares", "kind": "kind"}
_NUMBER = {"kind": "kind", "low": "low", "median": "median", "high": "high", "scale": "scale"}
_NUMBER |= {"missing": "missing", "flagged": "flagged"}
_NETWORK = {"activation": "activation", "scaling": "scaling", "trained": "trained"}
_TRIAL = {"activation": "name", "weight_decay": "weight_decay"}
_TRIAL |= {"held_out_risk": "held_out_risk", "best_step": "best_step"}
_TABLE = {"columns": "columns", "target": "target", "categories": "categories"}
_TABLE |= {"separator": "separator", "decimal": "decimal", "dates": "dates"}
_TABLE |= {"missing": "missing", "units": "units"}

Estimator = StableRegressor | StableClassifier
Document = dict[str, Any]
Arrays = dict[str, NDArray[Any]]
ReadArray = Callable[[str], NDArray[Any]]


class _Refusal(InputError):
    """The file is sound, but is not one that this version reads."""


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
    content, path = model_bytes(estimator), Path(path)
    try:
        if path.is_dir():
            raise InputError(f"{path} is a folder. Give the name of a file.")
        write_atomically({path: content}, overwrite=overwrite)
    except FileExistsError:
        raise InputError(
            f"{path} already exists. Choose another name, or pass overwrite=True."
        ) from None
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}. Choose a folder that exists and has room."
        ) from None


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
    (fit, arrays), table = _store(fitted), _keyed(schema, _TABLE)
    document = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "parameters": parameters,
        "named_columns": hasattr(estimator, "feature_names_in_"),
        "notes": {} if table is None else {"id": id_column, "precedent": table},
        "fit": fit,
    }
    members = {DOCUMENT: json.dumps(document, indent=1, default=_plain).encode()}
    for name, array in arrays.items():
        np.save(buffer := io.BytesIO(), np.ascontiguousarray(array), allow_pickle=False)
        members[f"{name}.npy"] = buffer.getvalue()
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, content in members.items():
            if len(content) > _limit(name):
                raise InputError(
                    f"The model is too large to save: {name} would take {len(content):,} bytes, "
                    f"and the limit is {_limit(name):,}. Use fewer neighbours or a smaller width."
                )
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return packed.getvalue()


def read_model(path: str | os.PathLike[str]) -> tuple[Estimator, TrainingSchema, str | None]:
    """Return the estimator in a model file, how its table was read, and its ID column."""
    try:
        stream = Path(path).open("rb")  # noqa: SIM115
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Name a model file.") from None
    with stream:
        try:
            return _parse(stream, path)
        except (_Refusal, TooLargeError):
            raise
        # Damage surfaces as a dozen kinds of error, from zipfile, zlib, json, NumPy and pandas.
        except Exception as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else str(error).rstrip(".")
            raise InputError(
                f"{path} is damaged: {cause}. Restore it from a copy, or fit the model again."
            ) from error


def _parse(stream: BinaryIO, path: object) -> tuple[Estimator, TrainingSchema, str | None]:
    foreign = _Refusal(
        f"{path} is not a stablegd model file. Name one that save_model or `stablegd fit` wrote."
    )
    if not b"PK\x03\x04".startswith(stream.read(4)):
        raise foreign
    if not zipfile.is_zipfile(stream):
        raise ValueError("it is cut short")
    with zipfile.ZipFile(stream) as archive:
        document = json.loads(_read(archive, DOCUMENT)) if DOCUMENT in archive.namelist() else None
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise foreign
        version = document["format_version"]
        if type(version) is not int or version < 1:
            raise ValueError(f"its format version is {version!r}")
        if version > FORMAT_VERSION:
            raise _Refusal(
                f"{path} was written by a newer stablegd: it has format version {version}, and "
                f"this one reads up to {FORMAT_VERSION}. Upgrade stablegd."
            )
        fitted = _restore(document["fit"], partial(_read_array, archive))
    kind = StableRegressor if fitted.target.classes is None else StableClassifier
    estimator: Estimator = kind(**document["parameters"])
    names = list(fitted.encoder.descriptions)
    estimator.n_features_in_ = len(names)
    if document["named_columns"]:
        estimator.feature_names_in_ = np.array(names, dtype=object)
    estimator._adopt(fitted)
    notes = document["notes"]
    return estimator, _schema(notes.get("precedent", {}), fitted.encoder), notes.get("id")


def _store(fitted: Fitted) -> tuple[Document, Arrays]:
    """Split a fit into what JSON can hold and what .npy can."""
    encoder, sample, target = fitted.encoder, fitted.sample, fitted.target
    search = fitted.predictor.search
    members, weights = _store_predictor(fitted.predictor)
    document = {
        "loss": target.loss.name,
        "seed": fitted.seed,
        "encoder": {
            "codes": {name: _store_column(column) for name, column in encoder.columns.items()},
            "descriptions": encoder.descriptions,
            "notices": [str(notice) for notice in encoder.notices],
            "cautions": [str(n) for n in encoder.notices if isinstance(n, DataWarning)],
        },
        "target_scale": _keyed(target.scale, _SCALE),
        "trials": [_keyed(result, _TRIAL) for result in search.candidates],
        **members,
    }
    arrays: Arrays = {
        "train_risk": search.train_risk,
        "held_out_risk": search.held_out_risk,
        "outputs": fitted.outputs,
        "distinct_of_row": sample.distinct_of_row,
        "targets": target.values,
        "weights": sample.weights,
        "units": sample.units,
        "folds": sample.folds,
        **weights,
    }
    if target.classes is not None and target.classes.dtype.hasobject:
        document["classes"] = target.classes.tolist()
    elif target.classes is not None:
        arrays["classes"] = target.classes
    return document, arrays


def _restore(document: Document, read: ReadArray) -> Fitted:
    """Undo `_store`. Parts that do not fit together raise an error of any usual kind."""

    def numbers(name: str, kinds: str, *shape: int | None) -> NDArray[Any]:
        array = read(name)
        sizes = zip(shape, array.shape, strict=False)
        shaped = array.ndim == len(shape) and all(want in (None, size) for want, size in sizes)
        _require(shaped and array.dtype.kind in kinds and np.isfinite(array).all(), f"{name}.npy")
        return array

    def indices(name: str, size: int | None, count: int) -> NDArray[np.intp]:
        array = numbers(name, "i", size).astype(np.intp)
        _require(((array >= 0) & (array < count)).all(), f"{name}.npy")
        return array

    encoder = _encoder(document["encoder"])
    predictor, k = _predictor(document, read, encoder.n_inputs)
    outputs = numbers("outputs", "f", None, k)
    m = len(outputs)
    sample = Sample(
        indices("distinct_of_row", None, m),
        numbers("weights", "f", m),
        indices("units", m, m),
        indices("folds", m, predictor.n_folds),
    )
    scale, classes = _scale(document["target_scale"]), None
    if scale is None:
        classes = (
            np.array(document["classes"], object) if "classes" in document else read("classes")
        )
        _require(classes.shape == (max(k, 2),), "the number of classes")
    target = Target(numbers("targets", "f", m, k), as_loss(document["loss"]), scale, classes)
    return Fitted(encoder, sample, target, predictor, outputs, int(document["seed"]))


def _store_predictor(predictor: Predictor) -> tuple[Document, Arrays]:
    assert isinstance(predictor, Networks), "format 1 holds nothing else"
    document, arrays = {}, {}
    for name, networks in (("model", (predictor.full,)), ("neighbours", predictor.by_fold)):
        document[name] = _keyed(networks[0], _NETWORK)
        arrays[f"{name}_hidden"] = np.stack([network.hidden for network in networks])
        arrays[f"{name}_output"] = np.stack([network.output for network in networks])
    return document, arrays


def _predictor(document: Document, read: ReadArray, n_inputs: int) -> tuple[Predictor, int]:
    """Return the predictor, and its number of outputs."""

    def networks(name: str) -> tuple[TwoLayerNet, ...]:
        pairs = zip(read(f"{name}_hidden"), read(f"{name}_output"), strict=True)
        return tuple(TwoLayerNet(*pair, **_fields(document[name], _NETWORK)) for pair in pairs)

    (full,), by_fold = networks("model"), networks("neighbours")
    shapes = {(network.n_features, network.n_outputs) for network in (full, *by_fold)}
    _require(shapes == {(n_inputs, full.n_outputs)}, "a network's shape")
    candidates = tuple(CandidateResult(**_fields(t, _TRIAL)) for t in document["trials"])
    search = SearchResult(candidates, full.width, read("train_risk"), read("held_out_risk"))
    return Networks(full, by_fold, search), full.n_outputs


def _encoder(fields: Document) -> Encoder:
    columns = {name: _column(column) for name, column in fields["codes"].items()}
    cautions = set(fields["cautions"])
    notices = [(DataWarning if text in cautions else Notice)(text) for text in fields["notices"]]
    encoder = Encoder(columns, fields["descriptions"], notices)
    # A blank row passes through every stored number.
    blank = pd.DataFrame({name: [None] for name in encoder.descriptions})
    with np.errstate(all="ignore"):
        _require(np.isfinite(encoder.transform(blank).inputs).all(), "the encoding")
    return encoder


def _column(fields: Document) -> NumberEncoder | TextEncoder:
    if fields["kind"] == "text":
        return TextEncoder(tuple(fields["categories"]), tuple(fields["shares"]))
    return NumberEncoder(**_fields(fields | {"scale": _scale(fields["scale"])}, _NUMBER))


def _store_column(column: NumberEncoder | TextEncoder) -> Any:
    if isinstance(column, TextEncoder):
        return _keyed(column, _TEXT)
    return _keyed(column, _NUMBER) | {"scale": _keyed(column.scale, _SCALE)}


def _scale(fields: Document | None) -> NumericScale | None:
    if fields is None:
        return None
    _require(all(np.isfinite(value).all() for value in fields.values()), "a scale")
    return NumericScale(**_fields(fields, _SCALE))


def _schema(fields: Document, encoder: Encoder) -> TrainingSchema:
    """A model from `save_model` has no such fields, and knows only its own columns."""
    categories = {
        name: [*filter(None, column.categories)]
        for name, column in encoder.columns.items()
        if isinstance(column, TextEncoder)
    }
    known: Document = {"columns": list(encoder.descriptions), "categories": categories} | fields
    return TrainingSchema(**{field: known[key] for key, field in _TABLE.items() if key in known})


def _keyed(value: object, keys: dict[str, str]) -> Any:
    return None if value is None else {key: getattr(value, field) for key, field in keys.items()}


def _fields(document: Document, keys: dict[str, str]) -> Document:
    return {field: document[key] for key, field in keys.items()}


def _require(condition: object, part: str) -> None:
    if not condition:
        raise ValueError(f"{part} does not fit the rest")


def _read_array(archive: zipfile.ZipFile, name: str) -> NDArray[Any]:
    """Parse a .npy member, without trusting its header for how much to allocate."""
    buffer = io.BytesIO(content := _read(archive, f"{name}.npy"))
    np.lib.format.read_magic(buffer)
    shape, _, dtype = np.lib.format.read_array_header_1_0(buffer)
    if dtype.hasobject:
        raise ValueError(f"{name}.npy holds pickled objects")
    if math.prod(shape) * dtype.itemsize != len(content) - buffer.tell():
        raise ValueError(f"{name}.npy is not of the size that its header states")
    return np.asarray(np.load(io.BytesIO(content), allow_pickle=False))


def _read(archive: zipfile.ZipFile, name: str) -> bytes:
    if name not in archive.namelist():
        raise ValueError(f"{name} is missing")
    member = archive.getinfo(name)
    if member.file_size > _limit(name):
        raise ValueError(f"{name} is larger than the limit of {_limit(name):,} bytes")
    # Only these two methods unpack no more than is asked for.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"{name} is compressed in an unknown way")
    require_memory(3 * member.file_size, "Loading the model", "Load it on a larger machine.")
    with archive.open(member) as stream:
        return stream.read(member.file_size + 1)


def _limit(name: str) -> int:
    return MAX_DOCUMENT_BYTES if name == DOCUMENT else MAX_ARRAY_BYTES


def _plain(value: object) -> object:
    if isinstance(value, np.bool_ | np.integer | np.floating):
        return value.item()
    raise InputError(
        f"A model file cannot hold {value!r}, which is a {type(value).__name__}. "
        "Use text, numbers or booleans for labels and settings."
    )
