"""A PyTorch module as a model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from torch import nn

from stablegd.backends.pytorch import datasets, passes
from stablegd.backends.pytorch.network import Network, as_array
from stablegd.backends.pytorch.passes import Passes
from stablegd.backends.pytorch.probe import Layout, laid_out
from stablegd.backends.pytorch.settings import recording
from stablegd.base.arrays import Floats, as_columns, as_vector, frozen
from stablegd.base.errors import InputError
from stablegd.base.rows import Packed, as_rows
from stablegd.models.examples import read_examples
from stablegd.models.losses import Loss, LossLike
from stablegd.models.protocol import Model, Operator

_UNSEEN = Layout(False, False, 0, (0,), 1, 1, ())


@dataclass(frozen=True, eq=False, repr=False)
class TorchModel(Model):
    """What `from_torch` returns. Immutable. `network` and `layout` are not public.

    A module does not say what it takes, so `n_features` and `n_outputs` are 0 except in the models
    of a Run. Outputs of any shape are flattened to (n, k), or (n,) for one output.
    """

    network: Network
    _parameters: Floats
    layout: Layout = _UNSEEN

    def __repr__(self) -> str:
        return (
            f"TorchModel({self.network!r}, {self.parameters.size:,} trained parameters, "
            f"{self.precision} on {self.network.device})"
        )

    @property
    def module(self) -> nn.Module:
        """A new module with this model's weights, in the mode that the original was in."""
        with recording():
            return self.network.module_at(self.parameters)

    @property
    def parameter_names(self) -> tuple[str, ...]:
        """The module's parameters that make up `parameters`, in order. Tied ones appear once."""
        return self.network.names

    @property
    def precision(self) -> np.dtype[Any]:
        """The module's dtype."""
        return np.dtype(f"float{8 * self.network.dtype.itemsize}")

    @property
    def kinks(self) -> tuple[str, ...]:
        """The operations on the trained parameters that were seen not to be smooth. Not public."""
        return self.layout.kinks

    @property
    def training_effects(self) -> tuple[str, ...]:
        """What makes the module in training another function than in evaluation. Not public."""
        mode = self.layout.training
        named = {
            "noise such as dropout": mode.random,
            "batch statistics": mode.mixes_rows,
            "buffers that change": mode.changes_buffers and not mode.mixes_rows,
        }
        effects = tuple(name for name, present in named.items() if present)
        return effects or ("a training mode that differs from evaluation",) * mode.differs

    @property
    def n_features(self) -> int:
        return self.layout.n_features

    @property
    def n_outputs(self) -> int:
        return self.layout.n_outputs

    @property
    def parameters(self) -> Floats:
        return self._parameters

    def with_parameters(self, parameters: ArrayLike) -> Self:
        vector = as_vector(parameters, self.parameters.size, "parameters")
        return replace(self, _parameters=frozen(vector))

    def with_buffers(self, buffers: Mapping[str, Packed]) -> Self:
        """Return the same model with other values in some buffers. Not public."""
        return replace(self, network=self.network.with_buffers(buffers))

    def split_labels(self, X: object, name: str = "X") -> tuple[object, Any]:
        """Return the inputs and the targets of data that hold both. Not public."""
        if datasets.is_dataset(X):
            return datasets.read_dataset(X, labelled=True)
        if isinstance(X, Mapping) and (keys := [key for key in datasets.LABEL_KEYS if key in X]):
            return {key: X[key] for key in X if key != keys[0]}, X[keys[0]]
        raise InputError(f"{name} holds no targets. Pass y, or a dict with 'labels', or a Dataset.")

    def read(self, X: object, name: str = "X") -> tuple[Self, Packed]:
        """Return the model with its shapes set, and the checked rows. Not public."""
        if datasets.is_dataset(X):
            X = datasets.read_dataset(X, labelled=False)[0]
        layout, rows = laid_out(self.network, self.parameters, as_rows(X, name))
        return replace(self, layout=layout), rows

    def predict(self, X: object) -> Floats:
        with recording():
            return _shaped(self._passes(X).predictions(self.network.leaves(self.parameters)))

    def jacobian_product(self, X: object, direction: ArrayLike) -> Floats:
        vector = as_vector(direction, self.parameters.size, "direction")
        with recording():
            parts = self._passes(X).jvp(self.network.leaves(self.parameters), vector)
            return _shaped(np.concatenate(list(parts)))

    def jacobian_transpose_product(self, X: object, coefficients: ArrayLike) -> Floats:
        with recording():
            rows, weights = self._passes(X), self.network.leaves(self.parameters)
            shape = rows.chunks[-1].stop, rows.layout.n_outputs
            columns = as_columns(coefficients, *shape, "coefficients")
            total = np.zeros(self.parameters.size)
            for chunk in rows.chunks:
                total += rows.vjp(rows.outputs(weights, chunk), weights, columns[chunk])
            return total

    def hessian_operator(
        self,
        X: object,
        y: ArrayLike,
        loss: LossLike = "squared",
        weights: ArrayLike | None = None,
    ) -> Operator:
        with recording():
            rows, *risk = self._risk(X, y, loss, weights)
            return passes.hessian_operator(rows, self.parameters, *risk)

    def gradient(
        self,
        X: object,
        y: ArrayLike,
        loss: LossLike = "squared",
        weights: ArrayLike | None = None,
    ) -> Floats:
        with recording():
            rows, loss, targets, shares = self._risk(X, y, loss, weights)
            leaves, total = self.network.leaves(self.parameters), np.zeros(self.parameters.size)
            for chunk in rows.chunks:
                outputs = rows.outputs(leaves, chunk)
                slopes = shares[chunk, None] * loss.first(as_array(outputs), targets[chunk])
                total += rows.vjp(outputs, leaves, slopes)
            return total

    def _risk(
        self, X: object, y: ArrayLike, loss: LossLike, weights: ArrayLike | None
    ) -> tuple[Passes, Loss, Floats, Floats]:
        model, loss, inputs, targets = read_examples(self, X, y, loss)
        n = len(inputs)
        shares = np.full(n, 1 / n) if weights is None else as_vector(weights, n, "weights")
        return Passes(self.network, model.layout, inputs, as_trained=True), loss, targets, shares

    def tangent_block(self, inputs: Packed, others: Packed) -> Floats:
        layout = self.read(inputs)[0].layout
        return passes.tangent_block(self.network, layout, self.parameters, inputs, others)

    def _passes(self, X: object) -> Passes:
        model, rows = self.read(X)
        return Passes(self.network, model.layout, rows)


def _shaped(columns: Floats) -> Floats:
    return columns[:, 0] if columns.shape[1] == 1 else columns
