"""A checked training problem: the rows, and which of them each run trains on and watches."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from stablegd.backends.stepper import MANY_OUTPUTS, Rows, Split, no_rows
from stablegd.base.arrays import Floats, Indices, as_weights, frozen
from stablegd.base.errors import OWN_LOOP, InputError
from stablegd.base.rows import Items, columns_of, form_of, in_precision, is_lazy
from stablegd.heldout.folds import Folds
from stablegd.heldout.schemes import KFold, LeaveOneOut, ReplaceOne, Scheme
from stablegd.heldout.splitting import Neighbours, make_folds
from stablegd.heldout.target import Target, estimates_directly
from stablegd.models.examples import HasOwnPrecision, ReadsOwnRows, read_examples
from stablegd.models.losses import Loss
from stablegd.models.protocol import Model
from stablegd.report.words import listed

# Some inputs, and their targets (rows, k)
Sample = tuple[Floats, Floats]


@dataclass(frozen=True)
class Problem:
    """A start, a loss and n rows, with the rows that each neighbour goes without.

    A stepper numbers the n rows first, then any replacements, and then any test rows.

    Attributes:
        X: The inputs along the first axis, with any floats in float64.
        y: The targets, shaped like the predictions where they are as many.
        weights: (n,), scaled to sum to 1, or None if they are equal.
        neighbours: The scheme that made the folds, or the folds if that is all there is to say.
        target: What kind `y` is. It is known only if there are folds.
        replacements: The fresh example that each neighbour of `ReplaceOne` has.
        columns: The names of X's, if it was a DataFrame.
    """

    start: Model
    loss: Loss
    dtype: np.dtype[Any]
    X: Floats
    y: Floats
    weights: Floats | None = None
    neighbours: Scheme | Folds | None = None
    folds: Folds | None = None
    target: Target | None = None
    replacements: Sample | None = None
    test: Sample | None = None
    columns: tuple[Any, ...] | None = None

    @property
    def losses_only(self) -> bool:
        """Whether each row's loss is kept in place of its outputs, which are too many."""
        tokens = hasattr(type(self.loss), "per_token") and self.loss.per_token  # type: ignore[attr-defined]
        return tokens and self.start.n_outputs > MANY_OUTPUTS

    @property
    def n_kept(self) -> int:
        """The number of predictions that are kept of a row."""
        return 1 if self.losses_only else self.start.n_outputs

    def losses(self, predictions: Floats, targets: Floats) -> Floats:
        """Return each row's loss, from what is kept of it."""
        return predictions[..., 0] if self.losses_only else self.loss.value(predictions, targets)

    @property
    def n(self) -> int:
        return len(self.y)

    @property
    def targets(self) -> Floats:
        """(n, k)."""
        return self.y.reshape(self.n, -1)

    @property
    def trained(self) -> Sample:
        """All the rows that some run trains on."""
        return _joined((self.X, self.targets), self.replacements)

    @cached_property
    def held_rows(self) -> Indices:
        """The neighbours' left-out rows, end to end."""
        return np.concatenate([no_rows(), *(self.folds.tests if self.folds else ())])

    @cached_property
    def compared_rows(self) -> Indices:
        """The held rows, unless they are all. The full run watches them, for a fair gap."""
        whole = np.array_equal(np.sort(self.held_rows), np.arange(self.n))
        return no_rows() if whole else self.held_rows

    @property
    def test_rows(self) -> Indices:
        first = self.n + len(self.replacements[1] if self.replacements else ())
        return first + np.arange(len(self.test[1] if self.test else ()))

    @cached_property
    def splits(self) -> list[Split]:
        """The full run's, then each neighbour's."""
        splits = [Split(self.n, watched=np.concatenate([self.test_rows, self.compared_rows]))]
        if (folds := self.folds) is not None:
            for fold, test in enumerate(folds.tests):
                added = np.array([self.n + fold]) if self.replacements else no_rows()
                splits.append(Split(self.n, folds.absent(fold), added, test, scored=False))
        return splits

    @property
    def counts_mistakes(self) -> bool:
        """Whether each fold's wrong classes are counted at every step, for `error_bound`."""
        classified = self.target is not None and self.target.classes is not None
        return classified and isinstance(self.neighbours, KFold | Folds)

    def rows(self) -> Rows:
        """Return the rows for a stepper. Every run divides by the whole sample's weight."""
        test, test_inputs = self.test, None
        if test is not None and isinstance(self.start, ReadsOwnRows):
            # A module's test rows may have another shape.
            test, test_inputs = (self.X[:0], test[1]), test[0]
        inputs, targets = _joined(self.trained, test)
        weights = np.full(len(targets), 1 / self.n)
        if self.weights is not None:
            replaced = self.held_rows if self.replacements else no_rows()
            weights = np.r_[self.weights, self.weights[replaced], np.ones(len(self.test_rows))]
        inputs = in_precision(inputs, self.dtype)
        return Rows(inputs, targets, weights, self.loss, test_inputs, self.losses_only)


def build_problem(
    model: Model,
    X: object,
    y: ArrayLike | None,
    loss: Loss,
    neighbours: Neighbours | None = None,
    *,
    groups: ArrayLike | None = None,
    test: object = None,
    evaluate_on: object = None,
    dtype: DTypeLike = "float64",
    sample_weight: ArrayLike | None = None,
) -> Problem:
    """Check the caller's arguments, as `train` describes them."""
    is_module = isinstance(model, ReadsOwnRows)
    if test is not None and not (isinstance(test, tuple | list) and len(test) == 2):
        if not is_module or isinstance(test, tuple | list) or hasattr(test, "__array__"):
            raise InputError("test must hold inputs and targets. Pass test=(X_test, y_test).")
        test = test, None  # a Dataset, or a dict with labels
    columns = tuple(X.columns) if hasattr(X, "columns") else None
    plain, name = (X, "X") if evaluate_on is None else (evaluate_on, "evaluate_on")
    model, loss, inputs, targets = read_examples(model, plain, y, loss)
    _require_plain(inputs, name)
    if evaluate_on is not None:
        if not is_lazy(inputs):
            raise InputError("evaluate_on is for a module and a random Dataset. Pass a Dataset.")
        from stablegd.backends.pytorch.datasets import augmented_by

        inputs = augmented_by(inputs, X)
    inputs, targets, n = frozen(inputs), frozen(targets), len(targets)

    def more(given: Any, owner: str, checked: str) -> Sample:
        found = read_examples(model, by_name(given[0], columns), given[1], loss, owner)[2:]
        _require_plain(found[0], f"{owner}X")
        for name, new, old in zip("Xy", found, (inputs, targets), strict=True):
            if name in checked and form_of(new) != form_of(old):
                raise InputError(
                    f"{owner}{name} has rows of {new.dtype} shaped {new.shape[1:]}, but {name} has "
                    f"rows of {old.dtype} shaped {old.shape[1:]}. Pass both in the same form."
                )
        return frozen(found[0]), frozen(found[1])

    if isinstance(neighbours, str) and neighbours == "loo" and groups is None:
        neighbours = LeaveOneOut()
    folds = target = replacements = weights = None
    if neighbours is not None:
        direct = estimates_directly(loss, targets, model.n_outputs)
        target = Target.inferred(targets, loss, model.n_outputs, direct)
        given = _for_a_splitter(X, y, inputs, target)
        folds = make_folds(neighbours, inputs, targets, groups=groups, given=given)
    elif groups is not None:
        raise InputError("groups are held out by neighbours. Pass neighbours=KFold(5) too.")
    if isinstance(neighbours, ReplaceOne):
        fresh: tuple[object, object] = neighbours.X, neighbours.y
        if is_lazy(inputs):
            fresh = (Items(*fresh), None) if y is None else (Items(neighbours.X), neighbours.y)  # type: ignore[arg-type]
        replacements = more(fresh, "ReplaceOne's ", "Xy")
    tested = None if test is None else more(test, "The test ", "y" if is_module else "Xy")
    samples = [(inputs, targets), *filter(None, [replacements, tested])]
    arrays = [array for X_part, y_part in samples for array in (*columns_of(X_part), y_part)]
    precision = _precision(dtype, model, *arrays, model.parameters)
    if sample_weight is not None:
        weights = as_weights(sample_weight, n)
        if folds is not None and not weights[folds.tested].any():
            raise InputError("Every left-out row has weight zero. Leave out rows that have weight.")
        weights = weights / weights.max()
        weights /= weights.sum()
    if targets.shape[1] == model.n_outputs:
        targets = targets.reshape(n, *model.predict(inputs[:1]).shape[1:])
    elif targets.shape[1] == 1:
        targets = targets[:, 0]
    # Given again, KFold alone would forget the groups.
    forgets = groups is not None and isinstance(neighbours, KFold)
    split = neighbours if isinstance(neighbours, Scheme) and not forgets else folds, folds, target
    return Problem(
        model, loss, precision, inputs, targets, weights, *split, replacements, tested, columns
    )


def by_name(X: Any, columns: tuple[Any, ...] | None) -> Any:
    """Give a DataFrame the order of the training columns."""
    if columns is None or not hasattr(X, "columns") or tuple(X.columns) == columns:
        return X
    if set(X.columns) != set(columns):
        raise InputError(f"These rows have other columns than X's, {listed(columns)}. Give those.")
    return X[list(columns)]


def _require_plain(inputs: Floats, name: str) -> None:
    if is_lazy(inputs) and inputs[0].random:
        remedy = "Pass the same rows without it as evaluate_on" if name == "X" else "Leave it out"
        raise InputError(
            f"{name} is a Dataset with random items, so rows would be scored with their "
            f"augmentation. {remedy}. {OWN_LOOP}"
        )


def _for_a_splitter(X: Any, y: Any, inputs: Floats, target: Target) -> tuple[Any, Any]:
    """Return X and y as given, unless they have no one entry for each row.

    That is so of a dict or a tuple of inputs, of a Dataset's targets, and of classes as indicators.
    """
    if y is None or (target.classes is not None and target.values.shape[1] > 1):
        y = target.values.squeeze() if target.classes is None else target.class_numbers
    return inputs if inputs.dtype.names and not is_lazy(inputs) else X, y


def _joined(first: Sample, second: Sample | None) -> Sample:
    if second is None:
        return first
    return frozen(np.concatenate([first[0], second[0]])), frozen(np.vstack([first[1], second[1]]))


def _precision(dtype: DTypeLike, model: Model, *arrays: Floats) -> np.dtype[Any]:
    try:
        usable = (precision := np.dtype(dtype)) in (np.float32, np.float64)
    except TypeError:
        usable = False
    if not usable:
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
