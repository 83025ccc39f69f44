"""A fit as JSON and arrays, and back: the layout of format version 1.

Every key is spelt out, so that renaming a field cannot change the format.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stablegd.estimators.fitted import Fitted
from stablegd.estimators.recipe import Learnt, Trial
from stablegd.estimators.sample import Sample
from stablegd.models.losses import as_loss
from stablegd.models.two_layer import TwoLayerNet
from stablegd.tables.codes import NumberCode, TextCode
from stablegd.tables.encoder import Code, Encoder
from stablegd.tables.scaling import NumericScale

Document = dict[str, Any]
Arrays = dict[str, NDArray[Any]]
ReadArray = Callable[[str], NDArray[Any]]


def store(fitted: Fitted) -> tuple[Document, Arrays]:
    """Split a fit into what JSON can hold and what .npy can."""
    learnt, classes, sample = fitted.learnt, fitted.classes, fitted.sample
    encoder = fitted.encoder
    document = {
        "loss": fitted.loss.name,
        "seed": fitted.seed,
        "encoder": {
            "codes": {name: _store_code(code) for name, code in encoder.codes.items()},
            "descriptions": encoder.descriptions,
            "notices": encoder.notices,
            "cautions": encoder.cautions,
        },
        "target_scale": _store_scale(fitted.target_scale),
        "trials": [
            {
                "activation": trial.activation,
                "weight_decay": trial.weight_decay,
                "held_out_risk": trial.held_out_risk,
                "best_step": trial.best_step,
            }
            for trial in learnt.trials
        ],
    }
    arrays: Arrays = {
        "train_risk": learnt.train_risk,
        "held_out_risk": learnt.held_out_risk,
        "outputs": fitted.outputs,
        "distinct_of_row": sample.distinct_of_row,
        "targets": sample.targets,
        "weights": sample.weights,
        "units": sample.units,
        "folds": sample.folds,
    }
    for name, networks in (("model", (learnt.model,)), ("neighbours", learnt.neighbours)):
        first = networks[0]
        document[name] = {
            "activation": first.activation,
            "scaling": first.scaling,
            "trained": first.trained,
        }
        arrays[f"{name}_hidden"] = np.stack([network.hidden for network in networks])
        arrays[f"{name}_output"] = np.stack([network.output for network in networks])
    if classes is not None and classes.dtype.hasobject:
        document["classes"] = classes.tolist()
    elif classes is not None:
        arrays["classes"] = classes
    return document, arrays


def restore(document: Document, read: ReadArray) -> Fitted:
    """Undo `store`. Parts that do not fit together raise an error of any usual kind."""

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

    def networks(name: str) -> tuple[TwoLayerNet, ...]:
        pairs = zip(read(f"{name}_hidden"), read(f"{name}_output"), strict=True)
        return tuple(TwoLayerNet(*pair, **document[name]) for pair in pairs)

    encoder, loss = _encoder(document["encoder"]), as_loss(document["loss"])
    (model,), neighbours = networks("model"), networks("neighbours")
    outputs = numbers("outputs", "f", None, model.n_outputs)
    m, k = outputs.shape
    shapes = {(network.n_features, network.n_outputs) for network in (model, *neighbours)}
    _require(shapes == {(encoder.n_inputs, k)}, "a network's shape")
    sample = Sample(
        indices("distinct_of_row", None, m),
        numbers("targets", "f", m, k),
        numbers("weights", "f", m),
        indices("units", m, m),
        indices("folds", m, len(neighbours)),
    )
    trials = tuple(
        Trial(t["activation"], t["weight_decay"], t["held_out_risk"], t["best_step"])
        for t in document["trials"]
    )
    learnt = Learnt(model, neighbours, read("train_risk"), read("held_out_risk"), trials)
    scale, classes = _scale(document["target_scale"]), None
    if scale is None:
        classes = (
            np.array(document["classes"], object) if "classes" in document else read("classes")
        )
        _require(classes.shape == (max(k, 2),), "the number of classes")
    return Fitted(encoder, learnt, loss, sample, outputs, scale, classes, int(document["seed"]))


def _encoder(fields: Document) -> Encoder:
    codes = {name: _code(code) for name, code in fields["codes"].items()}
    encoder = Encoder(codes, fields["descriptions"], fields["notices"], fields["cautions"])
    # A blank row passes through every stored number.
    blank = pd.DataFrame({name: [None] for name in encoder.descriptions})
    with np.errstate(all="ignore"):
        _require(np.isfinite(encoder.transform(blank).inputs).all(), "the encoding")
    return encoder


def _code(fields: Document) -> Code:
    if fields["kind"] == "text":
        return TextCode(tuple(fields["categories"]), tuple(fields["shares"]))
    return NumberCode(
        kind=fields["kind"],
        low=fields["low"],
        median=fields["median"],
        high=fields["high"],
        scale=_scale(fields["scale"]),
        missing=fields["missing"],
        flagged=fields["flagged"],
    )


def _store_code(code: Code) -> Document:
    if isinstance(code, TextCode):
        return {"categories": code.categories, "shares": code.shares, "kind": "text"}
    return {
        "kind": code.kind,
        "low": code.low,
        "median": code.median,
        "high": code.high,
        "scale": _store_scale(code.scale),
        "missing": code.missing,
        "flagged": code.flagged,
    }


def _scale(fields: Document | None) -> NumericScale | None:
    if fields is None:
        return None
    _require(all(np.isfinite(value).all() for value in fields.values()), "a scale")
    return NumericScale(fields["centre"], fields["spread"])


def _store_scale(scale: NumericScale | None) -> Document | None:
    return None if scale is None else {"centre": scale.centre, "spread": scale.spread}


def _require(condition: object, part: str) -> None:
    if not condition:
        raise ValueError(f"{part} does not fit the rest")
