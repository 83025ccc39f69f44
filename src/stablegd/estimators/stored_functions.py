"""Trained models as JSON and a few long arrays, for the model file.

A model is a tree of records, each with a "kind". An array in it is a record too: its place in the
one array that holds all numbers of its type. So a thousand folds are still only a few members.
"""

from __future__ import annotations

import hashlib
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stablegd.base.archive import Arrays, ReadArray, require_fit
from stablegd.estimators.blend import Blend
from stablegd.estimators.members.features import Features
from stablegd.estimators.members.kernels import KernelRidge
from stablegd.estimators.members.networks import Network
from stablegd.estimators.members.relevance import Kernel
from stablegd.estimators.members.trees import Trees
from stablegd.estimators.predictor import Function
from stablegd.estimators.rescaling import Clipped, Exponential, Filled, Rescaled
from stablegd.models.two_layer import TwoLayerNet

# Each kind's class, and its keys in the file. They are also the names of the class's arguments and
# attributes, so a test pins them with a stored file.
_KINDS: dict[str, tuple[type, tuple[str, ...]]] = {
    "blend": (Blend, ("members", "weights", "offset", "floor", "ceiling")),
    "clipped": (Clipped, ("inner", "low", "high")),
    "rescaled": (Rescaled, ("inner", "gain", "shift", "centre", "spread")),
    "filled": (Filled, ("inner", "rules", "fills", "kept")),
    "exponential": (Exponential, ("inner", "centre", "spread", "top", "factor", "zero")),
    "network": (Network, ("net",)),
    "two layers": (TwoLayerNet, ("hidden", "output", "activation", "scaling", "trained")),
    "kernel ridge": (
        KernelRidge,
        ("features", "kernel", "pool", "centres", "coefficients", "offset"),
    ),
    "features": (Features, ("mean", "gain", "sources", "starts", "ends", "components")),
    "kernel": (Kernel, ("relevance", "slopes", "smoothness")),
    "trees": (Trees, ("inputs", "thresholds", "leaves", "offset")),
}
_NAMES = {kind: name for name, (kind, _) in _KINDS.items()}
_TYPES = ("float64", "float32", "int64", "int32")


class Writer:
    """Turns models into records. Equal arrays are stored once."""

    def __init__(self) -> None:
        self._parts = {name: [np.empty(0, name)] for name in _TYPES}
        self._sizes = dict.fromkeys(_TYPES, 0)
        self._starts: dict[tuple[str, bytes], int] = {}

    @property
    def arrays(self) -> Arrays:
        """The arrays that the records so far point into."""
        return {name: np.concatenate(parts) for name, parts in self._parts.items()}

    def record(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return [self.record(item) for item in value]
        if isinstance(value, np.ndarray):
            name = value.dtype.name
            key = name, hashlib.sha256(value.tobytes()).digest()
            if key not in self._starts:
                self._starts[key] = self._sizes[name]
                self._parts[name].append(value.ravel())
                self._sizes[name] += value.size
            return {"kind": name, "start": self._starts[key], "shape": value.shape}
        if type(value) not in _NAMES:
            return value
        name = _NAMES[type(value)]
        return {"kind": name} | {key: self.record(getattr(value, key)) for key in _KINDS[name][1]}


class Reader:
    """Turns records back into models of d inputs. A record that does not fit raises an error."""

    def __init__(self, read: ReadArray, d: int) -> None:
        self._arrays, self._d = {name: read(name) for name in _TYPES}, d
        for name, array in self._arrays.items():
            sound = array.dtype == name and array.ndim == 1 and np.isfinite(array).all()
            require_fit(sound, f"{name}.npy")

    def function(self, record: Any, k: int) -> Function:
        """Return a model with k outputs. A blank row passes through all of it."""
        function: Function = self.value(record)
        with np.errstate(all="ignore"):
            outputs = function.predict(np.zeros((1, self._d)))
        require_fit(outputs.shape == (1, k) and np.isfinite(outputs).all(), "a stored model")
        return function

    def value(self, record: Any) -> Any:
        """Undo `Writer.record`."""
        if isinstance(record, list):
            return tuple(map(self.value, record))
        if not isinstance(record, dict):
            return record
        if record["kind"] in _TYPES:
            return self._array(record)
        kind, keys = _KINDS[record["kind"]]
        # An earlier format lacks some keys, and their arguments have defaults.
        value = kind(**{key: self.value(record[key]) for key in keys if key in record})
        if isinstance(value, Trees):
            # A blank row passes through only some nodes.
            require_fit(((value.inputs >= 0) & (value.inputs < self._d)).all(), "a tree")
        if isinstance(value, Filled):
            require_fit(((value.rules >= 0) & (value.rules < self._d)).all(), "a filling rule")
        return value

    def _array(self, record: dict[str, Any]) -> NDArray[Any]:
        start, shape = record["start"], record["shape"]
        require_fit(min(start, *shape) >= 0, "an array's place")
        return self._arrays[record["kind"]][start : start + math.prod(shape)].reshape(shape)
