"""The user's own loss: a PyTorch function of (outputs, targets) with one value for each row."""

import copy
import functools
import inspect
import itertools
import math
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from stablegd.backends.pytorch.derivative_check import Subject, is_wrong
from stablegd.backends.pytorch.network import Network, as_array, pull_back
from stablegd.backends.pytorch.probe import agree, kinks_behind
from stablegd.backends.pytorch.settings import recording
from stablegd.backends.stepper import MANY_OUTPUTS
from stablegd.base.arrays import Floats
from stablegd.base.errors import InputError
from stablegd.base.rows import Packed, as_rows
from stablegd.models.losses import LogCosh, Logistic, Loss, PseudoHuber, Softmax, Squared

_IGNORED_CLASS = -100
_PER_ROW = "Make it return one loss for each row, as reduction='none' does."
_ELEMENTWISE = re.compile(
    r"_*[ri]?(add|sub|subtract|mul|multiply|div|divide|truediv|pow|max|min|maximum|minimum|xlogy"
    r"|kl_div|\w+_loss)_*"
)


@dataclass(frozen=True, eq=False)
class TorchLoss(Loss):
    """A loss whose derivatives come from autograd. It need not be convex or positive.

    Attributes:
        averaged: Whether a row's loss is the mean of its entries, and not their sum.
        ignored_class: A target that the function's own mean would not have counted.
        output_shape, target_shape: Of one row, as the function takes them.
        target_kind: "i" or "b" if targets reach the function as integers or booleans, else "f".
        padding: A target for which a token has no loss, if there is one.
        kinks: The function's operations that are not smooth.
        wrong_derivatives: Whether finite differences contradict its first or second derivative.
    """

    name = "custom"
    convex = False
    suprema = math.inf, math.inf, math.inf

    function: Callable[..., Any]
    averaged: bool = False
    ignored_class: int | None = None
    output_shape: tuple[int, ...] = ()
    target_shape: tuple[int, ...] | None = None
    target_kind: str = "f"
    dtype: torch.dtype = torch.float64
    device: str = "cpu"
    padding: int | None = None
    kinks: tuple[str, ...] = ()
    wrong_derivatives: bool = False

    @classmethod
    def of(cls, function: Callable[..., Any]) -> Self:
        """Take a function as it is, or one of PyTorch's own losses with its reduction undone."""
        if isinstance(function, type):
            raise InputError(f"loss is the class {function.__name__}. Pass {function.__name__}().")
        if isinstance(function, nn.Module):
            function = copy.deepcopy(function)
            reduction = getattr(function, "reduction", None)
            if reduction not in ("mean", "sum", "batchmean"):
                return cls(function)
            vars(function)["reduction"] = "none"
            ignored = getattr(function, "ignore_index", None) if reduction == "mean" else None
            if ignored is not None and function.weight is not None:
                raise InputError(
                    "With class weights, this loss's mean divides by the batch's total weight, so "
                    "it is no mean over rows. Give it reduction='none'."
                )
            return cls(function, reduction == "mean", ignored)
        standard = getattr(function, "__module__", "") == nn.functional.__name__
        if standard and "reduction" in (arguments := inspect.signature(function).parameters):
            ignored = _IGNORED_CLASS if "ignore_index" in arguments else None
            return cls(functools.partial(function, reduction="none"), True, ignored)
        return cls(function)

    def fitted_to(self, model: Any, inputs: Packed, y: object, name: str) -> "TorchLoss":
        """Find the form of targets for which each row's loss is the same alone as in a batch.

        That is what stops targets (n,) from broadcasting against outputs (n, 1).
        """
        given = _one_per_row(y, len(inputs), name)
        output_shape: tuple[int, ...] = () if model.n_outputs == 1 else (model.n_outputs,)
        dtype, device = torch.float64, "cpu"
        if hasattr(model, "network"):
            output_shape = model.layout.output_shape
            dtype, device = model.network.dtype, str(model.network.device)
        if (
            self.target_shape is not None
            and (output_shape, dtype, device) == (self.output_shape, self.dtype, self.device)
            and given[0].size == math.prod(self.target_shape)
            and self.target_kind in ("f", given.dtype.kind)
        ):
            return self

        function = self.function
        if isinstance(function, nn.Module):
            function = copy.deepcopy(function).to(device, dtype)
        placed = replace(
            self, function=function, output_shape=output_shape, dtype=dtype, device=device
        )
        flat = given.reshape(len(given), -1)
        rows = [0, len(flat) // 2, int(flat[:, 0].argmin()), int(flat[:, 0].argmax()), -1]
        # As few of a language model's rows as will do, since the trials make many copies
        rows = rows[: max(1, 64 * MANY_OUTPUTS // model.n_outputs)]
        predictions = model.predict(inputs[rows]).reshape(len(rows), -1)
        shapes = [output_shape] if flat.shape[1] == model.n_outputs else []
        shapes += [given.shape[1:], *([()] if flat.shape[1] == 1 else [])]
        failures = []
        for kind, shape in itertools.product(dict.fromkeys([given.dtype.kind, "f"]), shapes):
            candidate = replace(placed, target_shape=shape, target_kind=kind)
            try:
                return candidate._tried_on(predictions, flat[rows])
            except InputError as failure:
                failures.append(failure)
        raise failures[0]

    def targets(self, y: ArrayLike, n_rows: int, n_outputs: int, name: str = "y") -> Floats:
        given = _one_per_row(y, n_rows, name).reshape(n_rows, -1)
        if self.target_kind == "f":
            return given.astype(np.float64, copy=False)
        if self.ignored_class is not None and (given == self.ignored_class).any():
            raise InputError(
                f"{name} holds the loss's ignore_index, {self.ignored_class}, so the loss's mean "
                "is no mean over rows. Drop those rows, or give the loss reduction='none'."
            )
        return given

    @property
    def per_token(self) -> bool:
        """Whether a row has several tokens, each with a class, as for a language model."""
        return self.target_kind == "i" and len(self.output_shape) > 1 and self.target_shape != ()

    def tokens(self, y: Floats) -> Floats | None:
        """Count the tokens that each row's loss is the sum over, if it is such a sum."""
        summed = self.per_token and not self.averaged
        return 1.0 * (y != self.padding).sum(axis=1) if summed else None

    def value(self, f: Floats, y: Floats) -> Floats:
        return self._by_batch(f, y, None, 0).reshape(f.shape[:-1])

    def first(self, f: Floats, y: Floats) -> Floats:
        return self._by_batch(f, y, None, 1).reshape(f.shape)

    def second_product(self, f: Floats, y: Floats, change: Floats) -> Floats:
        if self.wrong_derivatives:
            raise InputError(
                "PyTorch's derivatives of the loss are not those of its values, as finite "
                "differences show. That comes of detach or a custom autograd.Function. It can be "
                "trained on with a given step_size. For curvature, write it without them."
            )
        return self._by_batch(f, y, change, 2).reshape(f.shape)

    def _by_batch(self, f: Floats, y: Floats, change: Floats | None, order: int) -> Floats:
        """Take each step's rows on their own, so that the length of a round changes no digit."""
        results = []
        with recording():
            targets = self._targets(y)
            for index in np.ndindex(f.shape[:-2]):
                if np.isnan(f[index]).any():  # a run has diverged, and some losses refuse NaN
                    results.append(np.full(f[index].shape if order else len(y), np.nan))
                    continue
                outputs = self._floats(f[index]).requires_grad_(order > 0)
                result = self._row_losses(outputs, targets)
                if order:
                    ones = torch.ones_like(result)
                    (result,) = pull_back([result], [outputs], [ones], differentiable=order > 1)
                if change is not None:
                    (result,) = pull_back([result], [outputs], [self._floats(change[index])])
                results.append(as_array(result))
        return np.array(results)

    def _floats(self, values: Floats) -> Tensor:
        return torch.tensor(np.ascontiguousarray(values), dtype=self.dtype, device=self.device)

    def _targets(self, y: Floats) -> Tensor:
        assert self.target_shape is not None, "fitted_to comes first"
        shaped = np.ascontiguousarray(y).reshape(len(y), *self.target_shape)
        as_floats = self.target_kind == "f"
        return self._floats(shaped) if as_floats else torch.tensor(shaped, device=self.device)

    def _row_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        n = len(outputs)
        try:
            shaped = outputs.reshape(n, *self.output_shape).clone()
            losses = self.function(shaped, targets.clone())
        except (RuntimeError, TypeError, ValueError, LookupError) as error:
            raise InputError(
                f"The loss fails on outputs shaped {(n, *self.output_shape)} and {targets.dtype} "
                f"targets shaped {tuple(targets.shape)} ({type(error).__name__}: {error}). Pass a "
                "PyTorch function of (outputs, targets), and targets that it takes."
            ) from error
        if not isinstance(losses, Tensor):
            raise InputError(f"The loss returns a {type(losses).__name__}. Return a tensor.")
        if n > 1 and losses.shape[:1] != (n,):
            found = f"shape {tuple(losses.shape)}" if losses.ndim else "one number, a mean or a sum"
            raise InputError(f"For {n} rows the loss returns {found}. {_PER_ROW}")
        entries = losses.reshape(n, -1)
        return entries.mean(dim=1) if self.averaged else entries.sum(dim=1)

    def _tried_on(self, f: Floats, y: Floats) -> Self:
        """Note what trials show, or refuse what is not a differentiable loss of one row."""
        with recording():
            outputs, targets = self._floats(f).requires_grad_(), self._targets(y)
            with warnings.catch_warnings(), _Broadcasts(outputs, targets) as seen:
                warnings.filterwarnings("ignore", "Using a target size")
                losses = self._row_losses(outputs, targets)
            if seen.shapes:
                raise InputError(
                    f"The loss broadcasts outputs shaped {seen.shapes[0]} against targets shaped "
                    f"{seen.shapes[1]}. Give the module one output for each target, or if this is "
                    "meant, call expand_as in the loss."
                )
            try:
                torch.autograd.grad(losses.sum(), outputs)
            except RuntimeError as error:
                raise InputError(
                    f"The loss has no gradient in the outputs ({error}). Write it with "
                    "differentiable PyTorch operations."
                ) from error
        alone = np.concatenate([self.value(f[row, None], y[row, None]) for row in range(len(f))])
        if not agree(as_array(losses), alone, self.dtype):
            raise InputError(
                "The loss of a row alone differs from its loss in a batch, so it mixes rows or "
                f"broadcasts outputs against targets. {_PER_ROW}"
            )

        def subject_in(dtype: torch.dtype) -> Subject:
            leaves = nn.ParameterList([outputs.detach().to(dtype, copy=True)])
            return leaves, lambda: self._row_losses(leaves[0], targets)

        kinks = kinks_behind(losses)
        with recording():
            orders = (1, 2) if f.shape[1] <= MANY_OUTPUTS else ()
            wrong = any(is_wrong(order, subject_in, self.dtype, not kinks) for order in orders)
        candidates = (_IGNORED_CLASS, *np.unique(y[:, [0, -1]]).tolist()) if self.per_token else ()
        silent = (c for c in candidates if (y == c).any() and not self.value(f, 0 * y + c).any())
        return replace(
            self, padding=next(silent, _IGNORED_CLASS), kinks=kinks, wrong_derivatives=wrong
        )


class _Broadcasts(TorchFunctionMode):
    """Notes arithmetic that stretches all the outputs against all the targets, or the reverse.

    A loss that picks its targets apart, such as into a time and an event, does no such thing.
    """

    def __init__(self, outputs: Tensor, targets: Tensor) -> None:
        self._sides = [outputs], [targets]  # and what was made from each alone, at its full size
        self.shapes: list[tuple[int, ...]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = [x for x in (*args, *(kwargs or {}).values()) if isinstance(x, Tensor)]
        if not isinstance(result, Tensor):
            return result
        met = [x for side in self._sides for x in given if any(x is known for known in side)]
        for side in self._sides:
            if len(given) == 1 and any(given[0] is known for known in side):
                side += [result] * (result.numel() == given[0].numel())
        if len(met) == 2 and _ELEMENTWISE.fullmatch(getattr(func, "__name__", "")):
            sizes = [x.numel() for x in met]
            if result.numel() >= max(sizes) and result.numel() > min(sizes):
                self.shapes = [tuple(x.shape) for x in met]
        return result


# Each built-in loss's entries, from the loss, outputs and targets. A subclass may compute anything.
_ON_DEVICE: dict[type, Callable[[Any, Tensor, Tensor], Tensor]] = {
    Squared: lambda _, f, y: (f - y) ** 2 / 2,
    Logistic: lambda _, f, y: -nn.functional.logsigmoid(y * f),
    Softmax: lambda _, f, y: -y * f.log_softmax(dim=1),
    PseudoHuber: lambda loss, f, y: loss.scale**2 * ((1 + ((f - y) / loss.scale) ** 2).sqrt() - 1),
    LogCosh: lambda loss, f, y: loss.scale**2 * _log_cosh((f - y) / loss.scale),
}


class DeviceLoss:
    """Any loss as a function of tensors, so that a training step stays on the device."""

    def __init__(self, loss: Loss, targets: Floats, network: Network) -> None:
        to_device = loss._targets if isinstance(loss, TorchLoss) else network.tensor
        self._loss, self.targets = loss, to_device(targets)
        self.has_second_derivative = isinstance(loss, TorchLoss) or type(loss) in _ON_DEVICE

    def by_row(self, f: Tensor, y: Tensor) -> Tensor:
        """Return each row's loss, for outputs (rows, k)."""
        if isinstance(loss := self._loss, TorchLoss):
            return loss._row_losses(f, y)
        if type(loss) in _ON_DEVICE:
            return _ON_DEVICE[type(loss)](loss, f, y).sum(dim=1)
        # Any other has only NumPy methods. This has its value and its first derivative.
        fitted, targets = as_array(f), as_array(y)
        linear_term = (f.new_tensor(loss.first(fitted, targets)) * (f - f.detach())).sum(dim=1)
        return f.new_tensor(loss.value(fitted, targets)) + linear_term


def _log_cosh(x: Tensor) -> Tensor:
    return torch.logaddexp(x, -x) - math.log(2)


def _one_per_row(y: object, n_rows: int, name: str) -> Packed:
    given = as_rows(y, name)
    if given.dtype.names or len(given) != n_rows:
        raise InputError(
            f"{name} has {'several parts' if given.dtype.names else f'shape {given.shape}'}, but "
            f"there are {n_rows} rows of inputs. Pass one array with a target for each row."
        )
    return given
