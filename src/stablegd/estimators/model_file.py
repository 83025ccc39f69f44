"""Save a fitted estimator as one file, and load it without running any code from it."""

import os
import uuid
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from stablegd.base.errors import InputError, TooLargeError
from stablegd.estimators.archive import DOCUMENT, pack, read_array, read_document
from stablegd.estimators.classifier import StableClassifier
from stablegd.estimators.regressor import StableRegressor
from stablegd.estimators.stored import restore, store

FORMAT = "stablegd model"
FORMAT_VERSION = 1

Estimator = StableRegressor | StableClassifier


class _Refusal(InputError):
    """The file is sound, but is not one that this version reads."""


def save_model(
    estimator: Estimator, path: str | os.PathLike[str], *, overwrite: bool = False
) -> None:
    """Write a fitted estimator, with its preprocessing. The file appears whole or not at all.

    Raises:
        InputError: The file exists and `overwrite` is false, or it cannot be written.
    """
    content, path = model_bytes(estimator, {}), Path(path)
    staging = path.parent / f".partial-{uuid.uuid4().hex}"
    try:
        if path.is_dir():
            raise InputError(f"{path} is a folder. Give the name of a file.")
        with staging.open("xb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        if overwrite:
            staging.replace(path)
        else:
            _move_unless_taken(staging, path)
    except FileExistsError:
        raise InputError(
            f"{path} already exists. Choose another name, or pass overwrite=True."
        ) from None
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}. Choose a folder that exists and has room."
        ) from None
    finally:
        with suppress(OSError):
            staging.unlink()


def load_model(path: str | os.PathLike[str]) -> Estimator:
    """Return the estimator that `save_model` or `stablegd fit` wrote.

    Raises:
        InputError: The file is missing, damaged, of another kind, or from a newer version.
    """
    return read_model(path)[0]


def model_bytes(estimator: Estimator, notes: Mapping[str, Any]) -> bytes:
    """Return a model file's contents. `notes` is any JSON, which `read_model` hands back."""
    if not isinstance(estimator, StableRegressor | StableClassifier):
        raise InputError(
            f"A model file cannot hold a {type(estimator).__name__}. "
            "Pass a fitted StableRegressor or StableClassifier."
        )
    if not estimator.__sklearn_is_fitted__():
        raise InputError(
            "The estimator is not fitted, so there is nothing to save. Call fit first."
        )
    fit, arrays = store(estimator._fitted)
    parameters = estimator.get_params()
    if isinstance(parameters["random_state"], np.random.RandomState):
        parameters["random_state"] = estimator._fitted.seed
    document = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "parameters": parameters,
        "named_columns": hasattr(estimator, "feature_names_in_"),
        "notes": dict(notes),
        "fit": fit,
    }
    return pack(document, arrays)


def read_model(path: str | os.PathLike[str]) -> tuple[Estimator, dict[str, Any]]:
    """Return the estimator in a model file, and the notes beside it."""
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


def _parse(stream: BinaryIO, path: object) -> tuple[Estimator, dict[str, Any]]:
    foreign = _Refusal(
        f"{path} is not a stablegd model file. Name one that save_model or `stablegd fit` wrote."
    )
    if not b"PK\x03\x04".startswith(stream.read(4)):
        raise foreign
    if not zipfile.is_zipfile(stream):
        raise ValueError("it is cut short")
    with zipfile.ZipFile(stream) as archive:
        document = read_document(archive) if DOCUMENT in archive.namelist() else None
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
        fitted = restore(document["fit"], partial(read_array, archive))
    kind = StableRegressor if fitted.classes is None else StableClassifier
    estimator: Estimator = kind(**document["parameters"])
    names = list(fitted.encoder.descriptions)
    estimator.n_features_in_ = len(names)
    if document["named_columns"]:
        estimator.feature_names_in_ = np.array(names, dtype=object)
    estimator._adopt(fitted)
    return estimator, dict(document["notes"])


def _move_unless_taken(staging: Path, path: Path) -> None:
    try:
        # Unlike a rename, a link fails if the name is taken, with no gap for a race.
        os.link(staging, path)
    except OSError:
        # Some file systems have no links.
        if os.path.lexists(path):
            raise FileExistsError from None
        staging.replace(path)
