"""Where data first meet a model and a loss, either of which may learn its shapes from them."""

from typing import Any, NamedTuple, Protocol, Self, TypeVar, runtime_checkable

import numpy as np

from stablegd.base.arrays import Floats, as_inputs, without_tensor
from stablegd.base.errors import InputError
from stablegd.base.rows import Packed
from stablegd.models.losses import Loss, LossLike, as_loss


class Shaped(Protocol):
    """The part of a model that checking data needs."""

    @property
    def n_features(self) -> int:
        """The number of inputs."""

    @property
    def n_outputs(self) -> int:
        """The number of outputs."""


_ModelT = TypeVar("_ModelT", bound=Shaped)


@runtime_checkable
class ReadsOwnRows(Protocol):
    """A model whose rows need not be vectors, and which learns its shapes from them."""

    def read(self, X: object, name: str) -> tuple[Self, Packed]:
        """Return the model with its shapes set, and the checked rows."""

    def split_labels(self, X: object, name: str) -> tuple[object, Any]:
        """Return the inputs and the targets of data that hold both."""


@runtime_checkable
class HasOwnPrecision(Protocol):
    """A model that computes in one precision, whatever it is given."""

    @property
    def precision(self) -> np.dtype[Any]:
        """float32 or float64."""


@runtime_checkable
class ReadsOwnTargets(Protocol):
    """A loss that learns from the data what form of targets it takes."""

    def fitted_to(self, model: Any, inputs: Packed, y: object, name: str) -> Loss:
        """Return the loss, ready for this model's predictions and targets like these."""


class Examples(NamedTuple):
    """Checked rows, with the model and the loss that are ready for them.

    Attributes:
        inputs: The first axis is the rows.
        targets: (n, k), or for a user's own loss (n, any number).
    """

    model: Any
    loss: Loss
    inputs: Packed
    targets: Floats


def read_inputs(model: _ModelT, X: Any, name: str = "X") -> tuple[_ModelT, Packed]:
    """Return the model, ready for rows like these, and the checked rows."""
    if isinstance(model, ReadsOwnRows):
        return model.read(X, name)
    return model, as_inputs(X, model.n_features, name)


def read_examples(model: Shaped, X: object, y: Any, loss: LossLike, owner: str = "") -> Examples:
    """Check inputs and targets. `owner` goes before their names in an error."""
    if y is None:
        if not isinstance(model, ReadsOwnRows):
            raise InputError(f"{owner}y is missing. Pass a target for each row.")
        X, y = model.split_labels(X, f"{owner}X")
    loss, y = as_loss(loss), without_tensor(y)
    model, inputs = read_inputs(model, X, f"{owner}X")
    if isinstance(loss, ReadsOwnTargets):
        loss = loss.fitted_to(model, inputs, y, f"{owner}y")
    elif isinstance(model, ReadsOwnRows) and getattr(y, "ndim", 0) > 2 and len(y):
        y = y.reshape(len(y), -1)  # outputs of any shape are flattened in the same way
    targets = loss.targets(y, len(inputs), model.n_outputs, f"{owner}y")
    return Examples(model, loss, inputs, targets)
