"""A checked training problem: the rows, and which of them each run trains on and watches."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from stablegd.backends.stepper import Rows, Split, no_rows
from stablegd.base.arrays import Floats, Indices, as_weights, frozen
from stablegd.base.errors import InputError
from stablegd.base.rows import Items, columns_of, form_of, in_precision, is_lazy
from stablegd.models.examples import HasOwnPrecision, ReadsOwnRows, read_examples
from stablegd.models.losses import Loss
from stablegd.models.protocol import Model
from stablegd.training.labels import Classes, classes_of
from stablegd.training.neighbours import (
    KFold,
    Neighbours,
    NeighboursLike,
    ReplaceOne,
    Splits,
    absent_rows,
    as_neighbours,
    warn_of_duplicates,
)


@dataclass(frozen=True)
class Problem:
    """The sample's n rows, then any replacements, then any test rows, and each run's split.

    Attributes:
        inputs, targets: All rows along the first axis, with any floats in float64.
        test_inputs: A module's test rows, which may have another shape and so are not in `inputs`.
        weights: Each row's weight over the sample's total, or None if they are all 1/n.
        splits: The full run's, then each neighbour's.
        held_rows: The neighbours' left-out rows, end to end.
        compared_rows: The held rows if they are not the whole sample, else none. The full run
            watches them, after the test rows, so that the gap compares like with like.
    """

    start: Model
    loss: Loss
    neighbours: Neighbours | None
    dtype: np.dtype[Any]
    inputs: Floats
    targets: Floats
    weights: Floats | None
    n: int
    splits: list[Split]
    held_rows: Indices
    test_rows: Indices
    compared_rows: Indices
    test_inputs: Floats | None = None

    @property
    def trained_rows(self) -> slice:
        """The rows that some run trains on."""
        return slice(len(self.targets) - len(self.test_rows))

    @cached_property
    def classes(self) -> Classes | None:
        """The rows' classes, if each fold's mistakes are to be counted for `error_bound`."""
        if not isinstance(self.neighbours, KFold | Splits):
            return None
        return classes_of(self.loss, self.targets[: self.n], self.start.n_outputs)

    @property
    def fold_sizes(self) -> Indices:
        """The number of rows that each neighbour is scored on."""
        return np.array([len(split.watched) for split in self.splits[1:]], np.intp)

    def shaped_targets(self, prediction_shape: tuple[int, ...]) -> Floats:
        """Return the sample's targets, shaped like its predictions where they are as many."""
        targets = self.targets[: self.n]
        if targets.shape[1] == self.start.n_outputs:
            return targets.reshape(self.n, *prediction_shape)
        return targets[:, 0] if targets.shape[1] == 1 else targets

    def rows(self) -> Rows:
        """Return the rows for a stepper. Every run divides by the whole sample's weight."""
        weights = np.full(len(self.targets), 1 / self.n) if self.weights is None else self.weights
        return Rows(
            in_precision(self.inputs, self.dtype),
            self.targets,
            weights,
            self.loss,
            self.test_inputs,
        )


def build_problem(
    model: Model,
    X: object,
    y: ArrayLike | None,
    loss: Loss,
    neighbours: NeighboursLike | None,
    test: object,
    dtype: DTypeLike,
    sample_weight: ArrayLike | None,
) -> Problem:
    """Check the caller's arguments and lay the rows out."""
    is_module = isinstance(model, ReadsOwnRows)
    if test is not None and not (isinstance(test, tuple | list) and len(test) == 2):
        if not is_module or isinstance(test, tuple | list) or hasattr(test, "__array__"):
            raise InputError("test must hold inputs and targets. Pass test=(X_test, y_test).")
        test = test, None  # a Dataset, or a dict with labels

    def examples(
        inputs: object, targets: object, owner: str, checked: str
    ) -> tuple[Floats, Floats]:
        more = read_examples(model, inputs, targets, loss, owner)[2:]
        for name, new, old in zip("Xy", more, parts[0], strict=True):
            if name in checked and form_of(new) != form_of(old):
                raise InputError(
                    f"{owner}{name} has rows of {new.dtype} shaped {new.shape[1:]}, but {name} has "
                    f"rows of {old.dtype} shaped {old.shape[1:]}. Pass both in the same form."
                )
        return more

    model, loss, inputs, targets = read_examples(model, X, y, loss)
    parts = [(inputs, targets)]
    n = len(parts[0][0])
    neighbours = as_neighbours(neighbours, inputs, targets, loss, model.n_outputs)
    left_out = [] if neighbours is None else neighbours.left_out(*parts[0])
    warn_of_duplicates(neighbours, inputs, targets, stacklevel=3)
    added = [no_rows()] * len(left_out)
    if isinstance(neighbours, ReplaceOne):
        fresh: tuple[object, object] = neighbours.X, neighbours.y
        if is_lazy(inputs):
            fresh = (
                (Items(neighbours.X, neighbours.y), None)
                if y is None
                else (Items(neighbours.X), neighbours.y)
            )
        parts.append(examples(*fresh, "ReplaceOne's ", "Xy"))
        added = list(n + np.arange(len(left_out))[:, None])
    first_test_row = sum(len(part[0]) for part in parts)
    test_inputs = None
    if isinstance(test, tuple | list):
        parts.append(examples(test[0], test[1], "The test ", "y" if is_module else "Xy"))
        if is_module:
            test_inputs, parts[-1] = frozen(parts[-1][0]), (inputs[:0], parts[-1][1])
    inputs, targets = (frozen(np.concatenate(arrays)) for arrays in zip(*parts, strict=True))

    held_rows = np.concatenate([no_rows(), *left_out])
    compared_rows = no_rows() if np.array_equal(np.sort(held_rows), np.arange(n)) else held_rows
    test_rows = np.arange(first_test_row, len(targets))
    splits = [Split(n, watched=np.concatenate([test_rows, compared_rows]))]
    splits += [
        Split(n, absent, new, rows, scored=False)
        for absent, new, rows in zip(
            absent_rows(neighbours, left_out), added, left_out, strict=True
        )
    ]
    precision = _precision(dtype, model, *columns_of(inputs), targets, model.parameters)
    weights = None
    if sample_weight is not None:
        weights = np.ones(len(targets))
        weights[:n] = _normalised(as_weights(sample_weight, n), held_rows)
        weights[n:first_test_row] = weights[held_rows[: first_test_row - n]]
    rows = held_rows, test_rows, compared_rows, test_inputs
    return Problem(model, loss, neighbours, precision, inputs, targets, weights, n, splits, *rows)


def _normalised(weights: Floats, held_rows: Indices) -> Floats:
    if len(held_rows) and not weights[held_rows].any():
        raise InputError("Every left-out row has weight zero. Leave out rows that have weight.")
    scaled = weights / weights.max()
    return np.asarray(scaled / scaled.sum())


def _precision(dtype: DTypeLike, model: Model, *arrays: Floats) -> np.dtype[Any]:
    precision: np.dtype[Any] | None
    try:
        precision = np.dtype(dtype)
    except TypeError:
        precision = None
    if precision is None or precision not in (np.float32, np.float64):
        raise InputError(f"dtype is {dtype!r}. Use 'float32' or 'float64'.")
    if isinstance(model, HasOwnPrecision):
        if precision.itemsize < model.precision.itemsize:
            raise InputError(
                "dtype is float32, but a module runs in its own dtype, which is float64. "
                "Call module.float() instead."
            )
        precision = model.precision
    largest = max(float(np.abs(array).max()) for array in arrays if array.dtype.kind == "f")
    if largest > float(np.finfo(precision.name).max) ** 0.45:
        raise InputError(
            f"The data or the weights reach {largest:.3g}, whose square is too large for "
            f"{precision}. Scale them down."
        )
    return precision
