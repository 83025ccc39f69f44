"""The extreme eigenvalues of the Hessian of a model's mean loss, on arrays or on a loader."""

from __future__ import annotations

import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from stablegd.base.arrays import Floats, as_count, as_positive, as_weights
from stablegd.base.errors import ConvergenceWarning, InputError
from stablegd.base.rows import form_of
from stablegd.base.threads import single_threaded_blas
from stablegd.models.examples import Examples, HasOwnPrecision, read_examples
from stablegd.models.losses import LossLike
from stablegd.models.protocol import HasCurvatureFloor, Model, Operator, require_model
from stablegd.spectrum.lanczos import extreme_eigenvalues

# Rounding moves an eigenvalue by up to about this many units in the last place of the norm.
_ROUNDING_UNITS = 8
# A loader's data up to this size are kept. Larger data are read again for every product.
_KEPT_BYTES = 256 << 20
_PAIRS = "Pass X and y, or a DataLoader whose batches are (inputs, targets)."


@dataclass(frozen=True)
class Curvature:
    """The Hessian's smallest and largest eigenvalue, as measured by iteration.

    A true eigenvalue lies within each residual of its value. The iteration approaches both ends
    from inside the spectrum, so only `lower_bound` is a guarantee.

    Attributes:
        smallest: λmin, measured. It is negative where the risk is not convex. For a PyTorch
            module, either end is reported as 0 if it is within rounding of 0.
        largest: λmax, measured, which is also called the sharpness.
        smallest_residual: ‖Hv − λv‖ for `smallest` and its unit vector v.
        largest_residual: The same for `largest`.
        smallest_converged: Whether `smallest_residual` is within the tolerance.
        largest_converged: Whether `largest_residual` is within the tolerance.
        lower_bound: A number that no eigenvalue is below: for two layers, the exact smallest
            eigenvalue of the Hessian's residual part. −inf for a model that offers none.
        products: The number of Hessian-vector products used.
        tolerance: The largest residual accepted, as a fraction of the Hessian's norm.
    """

    smallest: float
    largest: float
    smallest_residual: float
    largest_residual: float
    smallest_converged: bool
    largest_converged: bool
    lower_bound: float
    products: int
    tolerance: float

    @property
    def converged(self) -> bool:
        """Whether both residuals are within the tolerance."""
        return self.smallest_converged and self.largest_converged


def curvature(
    model: Model,
    X: Any,
    y: ArrayLike | None = None,
    loss: LossLike = "squared",
    *,
    sample_weight: ArrayLike | None = None,
    tolerance: float | None = None,
    max_products: int = 3000,
    chunk_rows: int | None = None,
    seed: int = 0,
) -> Curvature:
    """Measure both ends of the spectrum of ∇²[(1/n)·Σ_i g(f(x_i), y_i)], without forming it.

    The work is done in float64, or in a PyTorch module's own dtype. If an end has not converged,
    its flag is False and a ConvergenceWarning says so.

    Args:
        model: The model, at the parameters to measure at. Only the trained ones count.
        X: The inputs (n, d) or, without `y`, a DataLoader or a list of (inputs, targets) batches.
            A loader must give the same rows on every pass, in any order.
        y: The targets, as for `train`.
        loss: g, as for `train`.
        sample_weight: (n,), for the weighted mean loss. There is then no `lower_bound`.
        tolerance: The largest residual accepted, as a fraction of the Hessian's norm. The
            default is 10⁻⁹, or 10⁻⁵ for a float32 module.
        max_products: The most Hessian-vector products to spend on the iteration.
        chunk_rows: Work on this many rows at a time. That bounds the memory and gives the same
            result, but repeats the forward pass in every product.
        seed: Draws the starting vector.
    """
    require_model(model)
    tolerance = tolerance_for(model, tolerance)
    operator, floor = _hessian_of(model, X, y, loss, sample_weight, chunk_rows)
    # A module has threads of its own, and BLAS's would spin on their cores between products.
    with single_threaded_blas() if isinstance(model, HasOwnPrecision) else nullcontext():
        smallest, largest, products = extreme_eigenvalues(
            operator,
            model.parameters.size,
            tolerance=tolerance,
            max_products=as_count(max_products, "max_products"),
            seed=as_count(seed, "The seed", 0),
        )
    low, high = without_rounding(model, smallest.value, largest.value)
    result = Curvature(
        # Rounding alone can put a Ritz value below the floor, as a false negative eigenvalue.
        smallest=max(low, floor),
        largest=max(high, floor),
        smallest_residual=smallest.residual,
        largest_residual=largest.residual,
        smallest_converged=smallest.converged,
        largest_converged=largest.converged,
        lower_bound=floor,
        products=products,
        tolerance=tolerance,
    )
    if not result.converged:
        warnings.warn(
            f"The curvature has not converged after {products} products: the residuals are "
            f"{smallest.residual:.1e} and {largest.residual:.1e}. Raise max_products or tolerance.",
            ConvergenceWarning,
            stacklevel=2,
        )
    return result


def tolerance_for(model: Model, requested: float | None) -> float:
    """Return the tolerance asked for, or else the default for the model's precision."""
    single = isinstance(model, HasOwnPrecision) and model.precision == np.float32
    if requested is None:
        return 1e-5 if single else 1e-9
    if as_positive(requested, "tolerance") < 1e-6 and single:
        raise InputError(
            f"A float32 module cannot reach a tolerance of {requested:g}. Use 1e-6 or more, or "
            "call module.double()."
        )
    return float(requested)


def without_rounding(model: Model, smallest: float, largest: float) -> tuple[float, float]:
    """Report as 0 an end that is no further from it than a module's rounding reaches."""
    if not isinstance(model, HasOwnPrecision):
        return smallest, largest
    noise = _ROUNDING_UNITS * float(np.finfo(model.precision).eps) * max(largest, -smallest)
    return (smallest if abs(smallest) > noise else 0.0, largest if abs(largest) > noise else 0.0)


def sum_of(operators: Callable[[], Iterable[Operator]]) -> Operator:
    """Add operators that are made anew in each product, so that few are in memory at once."""

    def product(direction: Floats) -> Floats:
        return sum((operator(direction) for operator in operators()), np.zeros_like(direction))

    return product


def _hessian_of(
    model: Model,
    X: Any,
    y: ArrayLike | None,
    loss: LossLike,
    sample_weight: ArrayLike | None,
    chunk_rows: int | None,
) -> tuple[Operator, float]:
    """Return v ↦ ∇²R·v for `curvature`'s arguments, and a number that no eigenvalue is below."""
    if y is not None:
        model, loss, inputs, targets = read_examples(model, X, y, loss)
    elif sample_weight is not None:
        raise InputError("sample_weight needs rows in a fixed order. Pass X and y as arrays.")
    else:
        batches = _Batches(model, X, loss)
        if batches.kept is None or len(batches.kept) > 1:
            return sum_of(batches.operators), -np.inf
        model, loss, inputs, targets = batches.kept[0]
    weights: Floats = np.ones(len(inputs))
    if sample_weight is not None:
        weights = as_weights(sample_weight, len(inputs))
    weights, floor = weights / weights.sum(), -np.inf
    # A floor leaves out the loss's own curvature, which only a convex loss makes safe.
    if isinstance(model, HasCurvatureFloor) and np.ptp(weights) == 0 and loss.convex:
        floor = model.curvature_floor(inputs, targets, loss)
    if chunk_rows is None:
        return model.hessian_operator(inputs, targets, loss, weights), floor
    size = as_count(chunk_rows, "chunk_rows")
    chunks = [slice(start, start + size) for start in range(0, len(inputs), size)]

    def operators() -> Iterator[Operator]:
        for rows in chunks:
            yield model.hessian_operator(inputs[rows], targets[rows], loss, weights[rows])

    return sum_of(operators), floor


class _Batches:
    """A loader that must give the same rows on every pass, in any order.

    Attributes:
        n: The number of rows.
        kept: The batches, joined if their rows are alike, or None if they are too large to keep.
    """

    def __init__(self, model: Model, loader: object, loss: LossLike) -> None:
        if not isinstance(loader, Iterable) or hasattr(loader, "shape"):
            raise InputError(f"y is missing. {_PAIRS}")
        if isinstance(loader, Iterator):
            raise InputError(
                "The batches can be read only once. Pass the DataLoader itself, or a list of them."
            )
        self._model, self._loader, self._loss = model, loader, loss
        self._signature: tuple[int, int] | None = None
        self.n, size, kept = 0, 0, []
        for batch in self._read():
            self.n += len(batch.inputs)
            size += batch.inputs.nbytes + batch.targets.nbytes
            if size <= _KEPT_BYTES:
                # A loader may fill the same tensors again.
                inputs, targets = batch.inputs.copy(), batch.targets.copy()
                kept.append(batch._replace(inputs=inputs, targets=targets))
        if not self.n:
            raise InputError(f"The loader gives no batches. {_PAIRS}")
        self.kept = _joined(kept) if size <= _KEPT_BYTES else None
        if self.kept is not None:
            for _ in self._read():  # random data would otherwise go unnoticed
                pass

    def operators(self) -> Iterator[Operator]:
        """Weight every row by 1/n. A mean of the batches' means would overweight a short one."""
        for model, loss, inputs, targets in self.kept or self._read():
            yield model.hessian_operator(inputs, targets, loss, np.full(len(inputs), 1 / self.n))

    def _read(self) -> Iterator[Examples]:
        """Pass over the loader, and refuse it if its rows have changed."""
        count = checksum = 0
        for pair in self._loader:
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                size = f" of {len(pair)}" if isinstance(pair, tuple | list) else ""
                raise InputError(f"A batch is a {type(pair).__name__}{size}. {_PAIRS}")
            X, y = pair
            if isinstance(X, list) and all(hasattr(part, "detach") for part in X):
                X = tuple(X)  # a DataLoader turns a tuple of inputs into a list of tensors
            batch = read_examples(self._model, X, y, self._loss, "A batch's ")
            self._loss, count = batch.loss, count + len(batch.inputs)
            for row in range(len(batch.inputs)):
                inputs, targets = batch.inputs[row : row + 1], batch.targets[row : row + 1]
                # The square keeps exchanged targets from cancelling, as a checksum is linear.
                checksum += zlib.crc32(targets.tobytes(), zlib.crc32(inputs.tobytes())) ** 2
            yield batch
        if self._signature not in (None, (count, checksum)):
            raise InputError(
                "The loader gives other rows on each pass, so its loss has no one Hessian. Turn "
                "off random augmentation, sampling and drop_last, or pass list(loader)."
            )
        self._signature = count, checksum


def _joined(batches: list[Examples]) -> list[Examples]:
    if len({(form_of(batch.inputs), form_of(batch.targets)) for batch in batches}) > 1:
        return batches
    inputs = np.concatenate([batch.inputs for batch in batches])
    targets = np.concatenate([batch.targets for batch in batches])
    return [batches[0]._replace(inputs=inputs, targets=targets)]
