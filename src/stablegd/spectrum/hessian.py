"""The extreme eigenvalues of the Hessian of a model's mean loss."""

import warnings
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from stablegd.base.arrays import Floats, as_count, as_positive, as_weights
from stablegd.base.blas import single_threaded_blas
from stablegd.base.errors import ConvergenceWarning, InputError
from stablegd.models.examples import HasOwnPrecision, read_examples
from stablegd.models.losses import Loss, LossLike
from stablegd.models.protocol import HasCurvatureFloor, Model, Operator, require_model
from stablegd.spectrum.batches import Batches
from stablegd.spectrum.lanczos import extreme_eigenvalues

# Rounding moves an eigenvalue by up to about this many units in the last place of the norm.
_ROUNDING_UNITS = 8


@dataclass(frozen=True)
class Curvature:
    """The Hessian's smallest and largest eigenvalue, as measured by iteration.

    A true eigenvalue lies within each residual of its value. The iteration approaches both ends
    from inside the spectrum, so only `lower_bound` is a guarantee.

    Attributes:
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
        X: The inputs or, without `y`, a DataLoader of (inputs, targets) batches.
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
    operator, floor = hessian_of(model, X, y, loss, sample_weight, chunk_rows)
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


def hessian_of(
    model: Model,
    X: Any,
    y: ArrayLike | None,
    loss: LossLike,
    sample_weight: ArrayLike | None = None,
    chunk_rows: int | None = None,
) -> tuple[Operator, float]:
    """Return v ↦ ∇²R·v for `curvature`'s arguments, and a number that no eigenvalue is below."""
    if y is not None:
        model, loss, inputs, targets = read_examples(model, X, y, loss)
    elif sample_weight is not None:
        raise InputError("sample_weight needs rows in a fixed order. Pass X and y as arrays.")
    else:
        batches = Batches(model, X, loss)
        if batches.kept is None or len(batches.kept) > 1:
            return batches.hessian_operator(), -np.inf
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
    return _chunked_hessian(model, inputs, targets, loss, weights, size), floor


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


def _chunked_hessian(
    model: Model, inputs: Floats, targets: Floats, loss: Loss, weights: Floats, chunk_rows: int
) -> Operator:
    # Every row keeps its own weight. A mean of the chunks' means would overweight a short last one.
    def product(direction: Floats) -> Floats:
        total = np.zeros_like(direction)
        for start in range(0, len(inputs), chunk_rows):
            rows = slice(start, start + chunk_rows)
            part = model.hessian_operator(inputs[rows], targets[rows], loss, weights[rows])
            total += part(direction)
        return total

    return product
