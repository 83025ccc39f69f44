"""Call a user's own training function on some rows, and keep what it predicts for others."""

import inspect
import pickle
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import joblib
import numpy as np
from numpy.typing import NDArray

from stablegd.backends.pytorch.references import reachable
from stablegd.base.arrays import Indices, without_tensor
from stablegd.base.errors import InputError
from stablegd.base.seeding import seeded
from stablegd.heldout.indexing import count_rows, take_rows

CARRIED = (
    "fit carries what it learnt from one call to the next, so a fold would be scored on rows that "
    "its model has seen. Build or deep-copy the model inside fit, and resume from no checkpoint."
)


@dataclass
class Call:
    """One call of the function. It is also the `record` that the function gets.

    Attributes:
        rows: What each recorded function is asked to predict.
        stop_at: The number of points after which to stop.
        abort: Whether to stop by an exception, and not by returning True.
        points: The predictions at each call of `record`.
        model: What the function returned, or else what it last recorded.
        final: That model's predictions.
        overran: Whether it went on after `record` said to stop.
        fingerprint: That of the first fold's model when its call ended, unless this is a copy.
    """

    rows: Any
    stop_at: int | None = None
    abort: bool = False
    points: list[NDArray[Any]] = field(default_factory=list)
    model: Any = None
    final: Any = None
    overran: bool = False
    fingerprint: list[object] | None = None

    def __call__(self, predict: Any) -> bool:
        if len(self.points) == self.stop_at:
            self.overran = True
            raise _Stop
        self.points.append(predictions(predict, self.rows))
        self.model = predict
        if (stop := len(self.points) == self.stop_at) and self.abort:
            raise _Stop
        return stop

    @property
    def first(self) -> Any:
        return self.points[0] if self.points else self.final

    def __getstate__(self) -> dict[str, Any]:
        """A worker sends the model back only if it can be pickled."""
        with suppress(Exception):
            pickle.dumps(model := joblib.wrap_non_picklable_objects(self.model, keep_wrapper=False))
            return vars(self) | {"rows": None, "model": model, "fingerprint": None}
        return vars(self) | {"rows": None, "model": None, "fingerprint": None}


class _Stop(BaseException):
    """It must pass through the user's `except Exception`."""


@dataclass(frozen=True)
class UserFunction:
    """fit(X, y) or fit(X, y, record) with all the rows, as a worker is sent it."""

    fit: Callable[..., Any]
    X: Any
    y: Any
    seed: int

    def run(
        self, train: Indices, test: Indices, stop_at: int | None = None, abort: bool = False
    ) -> Call:
        call = Call(take_rows(self.X, test), stop_at, abort)
        given = [take_rows(part, train) for part in (self.X, self.y)]
        parameters = inspect.signature(self.fit).parameters
        named = {"record": call} if "record" in parameters else {}
        required = [
            p for p in parameters.values() if p.default is p.empty and p.kind < p.VAR_POSITIONAL
        ]
        given += [call] * (not named and len(required) > 2)
        with seeded(self.seed), suppress(_Stop):
            if (returned := self.fit(*given, **named)) is not None:
                call.model = returned
        call.final = predictions(call.model, call.rows)
        return call

    def is_overwritten(self, call: Call, test: Indices) -> bool:
        """Say whether a call's model has changed since, as one that later calls share does."""
        model, rows = call.model, take_rows(self.X, test)
        if call.fingerprint is not None and call.fingerprint != _models_in(model):
            return True
        return model is not None and not agree(predictions(model, rows), call.final)

    def fold(self, number: int, train: Indices, test: Indices) -> Call:
        """Only the first fold keeps its model, and is repeated if it changed one outside itself."""
        before = None if number else _models_in(self.fit)
        call = self.run(train, test)
        if number:
            return replace(call, model=None)
        call.fingerprint, changed = _models_in(call.model), _models_in(self.fit) != before
        if changed and not agree(self.run(train, test, 1, True).first, call.first):
            raise InputError(CARRIED)
        return call


def predictions(predict: Any, rows: Any) -> NDArray[Any]:
    """Return a model's outputs for the rows, and leave the noise of training as it was."""
    method = getattr(predict, "predict_proba", None) or getattr(predict, "predict", predict)
    if not callable(method):
        raise InputError(
            f"fit returned or recorded {predict!r}. Give a function from rows to predictions."
        )
    with seeded(0), ExitStack() as stack:
        if method is predict and hasattr(predict, "named_modules"):  # a PyTorch module itself
            for layer in predict.modules():
                stack.callback(setattr, layer, "training", layer.training)
            predict.eval()
        found = np.array(without_tensor(method(rows)))
    if found.shape[:1] != (n := count_rows(rows),):
        raise InputError(
            f"The predictions for {n} rows have shape {found.shape}. Return one for each row, in "
            "order."
        )
    return found.reshape(n, -1)


def agree(first: NDArray[Any], second: NDArray[Any]) -> bool:
    """Say whether two sets of predictions differ by no more than rounding."""
    if first.dtype.kind != "f" or first.shape != second.shape:
        return np.array_equal(first, second)
    return np.allclose(first, second, 0, 1e-4 * np.nan_to_num(np.ptp(first)) + 1e-6, equal_nan=True)


def _models_in(fit: Callable[..., Any]) -> list[object]:
    """Return a fingerprint of each module, weight and estimator that the function can reach."""

    def contents(value: Any) -> Iterable[Any]:
        if isinstance(value, dict | list | tuple):
            return () if len(value) > 1000 else value.values() if isinstance(value, dict) else value
        return () if inspect.ismodule(value) else getattr(value, "__dict__", {}).values()

    found: list[object] = []
    for value in reachable([fit], 5, contents):
        with suppress(Exception):  # Any object at all may be there.
            if hasattr(type(value), "named_parameters") or value.requires_grad is True:
                weights = value.parameters() if callable(value) else [value]
                found.append([repr(float(weight.detach().sum())) for weight in weights])
        if hasattr(type(value), "get_params"):
            found.append(joblib.hash([v for k, v in vars(value).items() if k.endswith("_")]))
    return found
