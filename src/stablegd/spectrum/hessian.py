"""The extreme eigenvalues of the Hessian of a model's mean loss."""

import warnings
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from stablegd.base.arrays import Floats, as_count, as_inputs, as_positive, as_weights
from stablegd.models.losses import Loss, as_loss
from stablegd.models.protocol import HasCurvatureFloor, Model, Operator, require_model
from stablegd.spectrum.lanczos import extreme_eigenvalues


@dataclass(frozen=True)
class Curvature:
    """The Hessian's smallest and largest eigenvalue, as measured by iteration.

    A true eigenvalue lies within each residual of its value. The iteration approaches both ends
    from inside the spectrum, so only `lower_bound` is a guarantee.

    Attributes:
        lower_bound: A number that no eigenvalue is below: for two layers, the exact smallest
            eigenvalue of the Hessian's residual part. −inf for a model that offers none.
        products: The number of Hessian-vector products used.
    """

    smallest: float
    largest: float
    smallest_residual: float
    largest_residual: float
    smallest_converged: bool
    largest_converged: bool
    lower_bound: float
    products: int

    @property
    def converged(self) -> bool:
        """Whether both residuals are within the tolerance."""
        return self.smallest_converged and self.largest_converged


def curvature(
    model: Model,
    X: ArrayLike,
    y: ArrayLike,
    loss: str | Loss = "squared",
    *,
    sample_weight: ArrayLike | None = None,
    tolerance: float = 1e-9,
    max_products: int = 3000,
    chunk_rows: int | None = None,
    seed: int = 0,
) -> Curvature:
    """Measure both ends of the spectrum of ∇²[(1/n)·Σ_i g(f(x_i), y_i)], without forming it.

    The work is done in float64. If an end has not converged, its flag is False and a
    RuntimeWarning says so.

    Args:
        sample_weight: (n,), for the weighted mean loss. There is then no `lower_bound`.
        tolerance: The largest residual accepted, as a fraction of the Hessian's norm.
        max_products: The most Hessian-vector products to spend on the iteration.
        chunk_rows: Work on this many rows at a time. That bounds the memory and gives the same
            result, but repeats the forward pass in every product.
        seed: Draws the starting vector.
    """
    require_model(model)
    loss, inputs = as_loss(loss), as_inputs(X, model.n_features)
    targets = loss.targets(y, len(inputs), model.n_outputs)
    tolerance = as_positive(tolerance, "tolerance")
    weights: Floats = np.ones(len(inputs))
    if sample_weight is not None:
        weights = as_weights(sample_weight, len(inputs))
    weights = weights / weights.sum()
    smallest, largest, products = extreme_eigenvalues(
        model.hessian_operator(inputs, targets, loss, weights)
        if chunk_rows is None
        else _chunked_hessian(
            model, inputs, targets, loss, weights, as_count(chunk_rows, "chunk_rows")
        ),
        model.parameters.size,
        tolerance=tolerance,
        max_products=as_count(max_products, "max_products"),
        seed=as_count(seed, "The seed", 0),
    )
    floor = -np.inf
    if isinstance(model, HasCurvatureFloor) and np.ptp(weights) == 0:
        floor = model.curvature_floor(inputs, targets, loss)
    result = Curvature(
        # Rounding alone can put a Ritz value below the floor, as a false negative eigenvalue.
        smallest=max(smallest.value, floor),
        largest=max(largest.value, floor),
        smallest_residual=smallest.residual,
        largest_residual=largest.residual,
        smallest_converged=smallest.converged,
        largest_converged=largest.converged,
        lower_bound=floor,
        products=products,
    )
    if not result.converged:
        warnings.warn(
            f"The curvature has not converged after {products} products: the residuals are "
            f"{smallest.residual:.1e} and {largest.residual:.1e}. Raise max_products or tolerance.",
            RuntimeWarning,
            stacklevel=2,
        )
    return result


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
