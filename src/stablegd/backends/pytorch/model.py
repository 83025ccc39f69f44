"""A PyTorch module as a model."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from torch import nn

from stablegd.backends.pytorch import datasets
from stablegd.backends.pytorch.loss import TorchLoss
from stablegd.backends.pytorch.network import Network, as_array
from stablegd.backends.pytorch.passes import Passes
from stablegd.backends.pytorch.probe import Layout, laid_out
from stablegd.backends.pytorch.settings import recording
from stablegd.base.arrays import Floats, as_columns, as_vector, frozen
from stablegd.base.errors import InputError
from stablegd.base.rows import Packed, as_rows, columns_of
from stablegd.models.examples import read_examples
from stablegd.models.losses import Loss, LossLike, is_function
from stablegd.models.protocol import Model, Operator


class _Unseen(Layout):
    def __repr__(self) -> str:
        return "..."


_UNSEEN = _Unseen(False, False, 0, (0,), 1, 1, ())


@dataclass(frozen=True, eq=False, repr=False)
class TorchModel(Model):
    """A PyTorch module at fixed weights. Make one with `from_torch`, and not by calling this class.

    It is immutable, and `module` gives it back as a module. Predictions, Jacobian products and the
    tangent kernel are those of evaluation mode. `gradient` and `hessian_operator` are of the loss
    that training descends, with dropout off: a BatchNorm layer in training mode uses the statistics
    of the rows given, as one batch.

    X is an array or a tensor, a dict or a tuple of them to any depth, or a map-style Dataset. An
    entry named "labels" or "label" never reaches the module. Outputs of any shape are flattened to
    (n, k), or (n,) for one output. A module does not say what it takes, so `n_features` and
    `n_outputs` are 0 except in the models of a Run.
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
        """A new module with this model's weights, in evaluation mode and so ready to predict."""
        return self.as_trained().eval()

    def as_trained(self) -> nn.Module:
        """Return the same in the modes that the original was in. Not public."""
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
        """What makes training other than descent on the module's predictions. Not public."""
        mode = self.layout.training
        named = {
            "noise such as dropout": mode.random,
            "batch statistics": mode.mixes_rows,
            "buffers that change": mode.changes_buffers and not mode.mixes_rows,
        }
        effects = tuple(name for name, present in named.items() if present)
        effects = effects or ("a training mode that differs from evaluation",) * mode.differs
        return effects + ("an altered gradient, as detach gives",) * self.layout.alters_gradient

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
            self.network.note_key_order(datasets.first_inputs(X, labelled=True))
            return datasets.read_dataset(X, labelled=True)
        inputs, targets = datasets.without_labels(X)
        if targets is None:
            raise InputError(
                f"{name} holds no targets. Pass y, or a dict with 'labels', or a Dataset."
            )
        return inputs, targets

    def read(self, X: object, name: str = "X") -> tuple[Self, Packed]:
        """Return the model with its shapes set, and the checked rows. Not public."""
        if datasets.is_dataset(X):
            X = datasets.read_dataset(X, self._holds_targets(X), gives_targets=False)[0]
        elif isinstance(X := datasets.without_labels(X)[0], Mapping | tuple):
            self.network.note_key_order(X)
        layout, rows = laid_out(self.network, self.parameters, as_rows(X, name))
        return replace(self, layout=layout), rows

    def predict(self, X: object) -> Floats:
        """Return the outputs at each row of X, in evaluation mode."""
        rows = self._passes(X, order=0)
        with rows.working():
            return _shaped(np.concatenate([as_array(rows.outputs(chunk)) for chunk in rows.chunks]))

    def jacobian_product(self, X: object, direction: ArrayLike) -> Floats:
        vector = as_vector(direction, self.parameters.size, "direction")
        return _shaped(self._passes(X, order=2).jvp(vector))

    def jacobian_transpose_product(self, X: object, coefficients: ArrayLike) -> Floats:
        rows = self._passes(X, order=1)
        shape = rows.chunks[-1].stop, rows.layout.n_outputs
        columns = as_columns(coefficients, *shape, "coefficients")
        return rows.vjp(lambda chunk, _: columns[chunk])

    def hessian_operator(
        self, X: object, y: ArrayLike, loss: LossLike = "squared", weights: ArrayLike | None = None
    ) -> Operator:
        rows, fitted, targets, shares = self._risk(X, y, loss, weights, order=2)
        return rows.hessian_operator(fitted, targets, shares)

    def gradient(
        self, X: object, y: ArrayLike, loss: LossLike = "squared", weights: ArrayLike | None = None
    ) -> Floats:
        rows, fitted, targets, shares = self._risk(X, y, loss, weights, order=1)
        return rows.vjp(lambda chunk, f: shares[chunk, None] * fitted.first(f, targets[chunk]))

    def tangent_block(self, inputs: Packed, others: Packed) -> Floats:
        return self._passes(inputs, order=1).tangent_block(inputs, others)

    def _passes(self, X: object, order: int) -> Passes:
        model, rows = self.read(X)
        return Passes(self.network, model.layout, self.parameters, rows, order)

    def _risk(
        self, X: object, y: ArrayLike, loss: LossLike, weights: ArrayLike | None, order: int
    ) -> tuple[Passes, Loss, Floats, Floats]:
        loss = TorchLoss.of(loss) if is_function(loss) else loss
        model, loss, inputs, targets = read_examples(self, X, y, loss)
        n = len(inputs)
        shares = np.full(n, 1 / n) if weights is None else as_vector(weights, n, "weights")
        rows = Passes(self.network, model.layout, self.parameters, inputs, order, as_trained=True)
        return rows, loss, targets, shares

    def _holds_targets(self, dataset: Any) -> bool:
        """Say whether a Dataset's items end with a target, where no target is wanted of them."""
        whole = datasets.first_inputs(dataset, labelled=False)
        self.network.note_key_order(whole)
        if not isinstance(whole, tuple) or len(whole) < 2:
            return False
        row = datasets.one_row(whole, "Item 0 of the Dataset")
        if self.layout.n_inputs:
            return len(columns_of(row)) > self.layout.n_inputs
        with suppress(InputError):
            laid_out(self.network, self.parameters, row)
            return False
        return True


def _shaped(columns: Floats) -> Floats:
    return columns[:, 0] if columns.shape[1] == 1 else columns
