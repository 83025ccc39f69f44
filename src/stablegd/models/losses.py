"""Convex losses g(f, y), their derivatives in f, and the suprema that the theory needs.

Predictions and targets are shaped (..., n, k), and a row's loss is the sum over its k outputs,
except for softmax, which couples them.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, TypeGuard

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from stablegd.base.arrays import Floats, as_columns, as_floats, as_positive, choose
from stablegd.base.errors import InputError


class Loss(ABC):
    """A loss of each row. All but a user's own are non-negative, and convex in the prediction."""

    name: ClassVar[str]
    convex: ClassVar[bool] = True

    @property
    @abstractmethod
    def suprema(self) -> tuple[float, float, float]:
        """The suprema of |g′|, |g″| and |g‴| (G1 to G3 in Richards & Rabbat)."""

    @abstractmethod
    def value(self, f: Floats, y: Floats) -> Floats:
        """Each row's loss, shaped (..., n)."""

    @abstractmethod
    def first(self, f: Floats, y: Floats) -> Floats:
        """g′, shaped like f."""

    @abstractmethod
    def second_product(self, f: Floats, y: Floats, change: Floats) -> Floats:
        """Each row's k × k matrix g″ times that row of `change`, shaped like f."""

    def targets(self, y: ArrayLike, n_rows: int, n_outputs: int, name: str = "y") -> Floats:
        """Check the targets and put them in the form that the other methods take."""
        return as_columns(y, n_rows, n_outputs, name)


@dataclass(frozen=True)
class Squared(Loss):
    """½(f − y)²."""

    name = "squared"
    suprema = math.inf, 1.0, 0.0

    def value(self, f: Floats, y: Floats) -> Floats:
        return _per_row((f - y) ** 2 / 2)

    def first(self, f: Floats, y: Floats) -> Floats:
        return f - y

    def second_product(self, f: Floats, y: Floats, change: Floats) -> Floats:
        return change


@dataclass(frozen=True)
class Logistic(Loss):
    """ln(1 + exp(−y·f)) for y = ±1. Labels 0 and 1 are read as −1 and 1."""

    name = "logistic"
    suprema = 1.0, 1 / 4, 1 / (6 * math.sqrt(3))

    def value(self, f: Floats, y: Floats) -> Floats:
        return _per_row(np.logaddexp(0.0, -y * f))

    def first(self, f: Floats, y: Floats) -> Floats:
        return np.asarray(-y * special.expit(-y * f))

    def second_product(self, f: Floats, y: Floats, change: Floats) -> Floats:
        return np.asarray(special.expit(f) * special.expit(-f) * change)

    def targets(self, y: ArrayLike, n_rows: int, n_outputs: int, name: str = "y") -> Floats:
        labels = as_columns(y, n_rows, n_outputs, name)
        negative = -1 if (labels == -1).any() else 0
        wrong = np.argwhere((labels != 1) & (labels != negative))
        if len(wrong):
            raise InputError(
                f"The logistic loss takes labels in {{0, 1}} or in {{-1, 1}}, but {name} has "
                f"{labels[tuple(wrong[0])]:g} in row {wrong[0, 0]}. Recode the labels, or use "
                "the squared loss for a numeric target."
            )
        return np.where(labels == 1, 1.0, -1.0)


@dataclass(frozen=True)
class RobustLoss(Loss, ABC):
    """A loss that is ½(f − y)² for errors well below `scale`, and linear well above it."""

    scale: float = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "scale", as_positive(self.scale, "The loss's scale"))


class PseudoHuber(RobustLoss):
    """k²(√(1 + e²/k²) − 1), with e = f − y and k = scale.

    Attributes:
        scale: The error at which the loss turns from quadratic to linear.
    """

    name = "pseudo_huber"

    @property
    def suprema(self) -> tuple[float, float, float]:
        return self.scale, 1.0, 48 / (25 * math.sqrt(5) * self.scale)

    def _root(self, f: Floats, y: Floats) -> Floats:
        return np.hypot(1.0, (f - y) / self.scale)

    def value(self, f: Floats, y: Floats) -> Floats:
        # Multiplied through by the conjugate, so that small errors do not cancel.
        return _per_row((f - y) * ((f - y) / (self._root(f, y) + 1)))

    def first(self, f: Floats, y: Floats) -> Floats:
        return (f - y) / self._root(f, y)

    def second_product(self, f: Floats, y: Floats, change: Floats) -> Floats:
        return change / self._root(f, y) ** 3


class LogCosh(RobustLoss):
    """k²·ln cosh(e/k), with e = f − y and k = scale.

    Attributes:
        scale: The error at which the loss turns from quadratic to linear.
    """

    name = "log_cosh"

    @property
    def suprema(self) -> tuple[float, float, float]:
        return self.scale, 1.0, 4 / (3 * math.sqrt(3) * self.scale)

    def value(self, f: Floats, y: Floats) -> Floats:
        # cosh a = 1 + 2sinh²(a/2) keeps small errors exact; past 40, ln cosh has slope 1.
        size = np.abs(f - y) / self.scale
        curved = np.minimum(size, 40.0)
        return _per_row(self.scale**2 * (np.log1p(2 * np.sinh(curved / 2) ** 2) + (size - curved)))

    def first(self, f: Floats, y: Floats) -> Floats:
        return np.asarray(self.scale * np.tanh((f - y) / self.scale))

    def second_product(self, f: Floats, y: Floats, change: Floats) -> Floats:
        return np.asarray(change * (1 - np.tanh((f - y) / self.scale) ** 2))


@dataclass(frozen=True)
class Softmax(Loss):
    """ln Σ_c exp(f_c) − f_y, for k ≥ 2 outputs. Labels 0 to k − 1 become rows of indicators."""

    name = "softmax"
    # Along a unit vector, g″ and g‴ are cumulants of a variable whose range is at most √2.
    suprema = 1.0, 1 / 2, math.sqrt(8) / (6 * math.sqrt(3))

    def value(self, f: Floats, y: Floats) -> Floats:
        shifted = f - f.max(axis=-1, keepdims=True)
        return np.asarray(np.log(_per_row(np.exp(shifted))) - _per_row(y * shifted))

    def first(self, f: Floats, y: Floats) -> Floats:
        return np.asarray(special.softmax(f, axis=-1) - y)

    def second_product(self, f: Floats, y: Floats, change: Floats) -> Floats:
        chances = special.softmax(f, axis=-1)
        return np.asarray(chances * (change - _per_row(chances * change)[..., None]))

    def targets(self, y: ArrayLike, n_rows: int, n_outputs: int, name: str = "y") -> Floats:
        if n_outputs < 2:
            raise InputError(
                "The softmax loss needs one output for each class, and the model has 1. Build it "
                "with n_outputs, or use the logistic loss for two classes."
            )
        given = as_floats(y, name)
        if given.ndim == 2 and given.shape[1] > 1:
            chances = as_columns(given, n_rows, n_outputs, name)
        else:
            chances = 1.0 * (as_columns(given, n_rows, 1, name) == np.arange(n_outputs))
        wrong = (chances < 0).any(axis=1) | (np.abs(chances.sum(axis=1) - 1) > 1e-6)
        if wrong.any():
            raise InputError(
                f"{name} has {given[np.argmax(wrong)]} in row {np.argmax(wrong)}. For the softmax "
                f"loss, give class numbers from 0 to {n_outputs - 1}, or rows of probabilities."
            )
        return chances


def _per_row(losses: Floats) -> Floats:
    return np.asarray(losses.sum(axis=-1))


# The losses of one number, which are those that the theory covers
LOSSES: dict[str, Loss] = {
    loss.name: loss for loss in (Squared(), Logistic(), PseudoHuber(), LogCosh())
}


# A name, a loss, or a PyTorch function of (outputs, targets) that gives each row's loss
LossLike = str | Loss | Callable[..., Any]


def is_function(loss: LossLike) -> TypeGuard[Callable[..., Any]]:
    """Say whether this is a user's own function, and neither a name nor one of our losses."""
    return callable(loss) and not issubclass(loss if isinstance(loss, type) else type(loss), Loss)


def as_loss(loss: LossLike) -> Loss:
    """Return the loss of that name, or the loss itself. `any_loss` takes PyTorch functions too."""
    if isinstance(loss, Loss):
        return loss
    return choose(loss, {**LOSSES, Softmax.name: Softmax()}, "loss")
