"""The extreme eigenvalues and the trace of the Hessian of a model's mean loss."""

from __future__ import annotations

import warnings
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from stablegd.backends.pytorch.entry import any_loss
from stablegd.base.arrays import Floats, as_count, as_positive
from stablegd.base.errors import ConvergenceWarning, DataWarning, InputError, warn
from stablegd.base.threads import single_threaded_blas
from stablegd.models.examples import HasOwnPrecision
from stablegd.models.losses import Loss, LossLike
from stablegd.models.protocol import Model, require_model
from stablegd.optim.algorithm import Algorithm
from stablegd.spectrum.lanczos import extreme_eigenvalues, top_eigenvalues
from stablegd.spectrum.risk import hessian_of
from stablegd.spectrum.trace import as_samples, estimate_trace

# Rounding moves an eigenvalue by up to about this many units in the last place of the norm.
_ROUNDING_UNITS = 8


class _Default(str):
    """A default that can be told from the same word passed on purpose."""


_SQUARED = _Default("squared")


@runtime_checkable
class RunLike(Protocol):
    """What `curvature` reads of a Run."""

    @property
    def model(self) -> Model: ...
    @property
    def X(self) -> Floats: ...
    @property
    def y(self) -> Floats: ...
    @property
    def loss(self) -> Loss: ...
    @property
    def sample_weight(self) -> Floats | None: ...
    @property
    def algorithm(self) -> Algorithm | None: ...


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
        top_eigenvalues: (top,), the largest eigenvalues, measured, in falling order. A repeated one
            appears as often as it is repeated. None without `top`.
        top_eigenvectors: (top, p), their orthonormal vectors, in the order of `model.parameters`.
        top_residuals: (top,), ‖Hv − λv‖ for each of them.
        top_converged: Whether all of `top_residuals` are within the tolerance. None without `top`.
        estimated_trace: The sum of all eigenvalues, estimated without bias from random vectors.
            None without `trace`.
        trace_standard_error: The standard error of `estimated_trace`.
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
    top_eigenvalues: Floats | None = field(default=None, compare=False)
    top_eigenvectors: Floats | None = field(default=None, compare=False, repr=False)
    top_residuals: Floats | None = field(default=None, compare=False)
    top_converged: bool | None = None
    estimated_trace: float | None = None
    trace_standard_error: float | None = None

    @property
    def converged(self) -> bool:
        """Whether every residual is within the tolerance."""
        ends = self.smallest_converged and self.largest_converged
        return ends and self.top_converged is not False


def curvature(
    model: Model | RunLike,
    X: Any = None,
    y: ArrayLike | None = None,
    loss: LossLike = _SQUARED,
    *,
    top: int = 0,
    trace: bool | int = False,
    sample_weight: ArrayLike | None = None,
    tolerance: float | None = None,
    max_products: int = 3000,
    chunk_rows: int | None = None,
    seed: int = 0,
) -> Curvature:
    """Measure both ends of the spectrum of ∇²[(1/n)·Σ_i g(f(x_i), y_i)], without forming it.

    The work is done in float64, or in a PyTorch module's own dtype. If an end has not converged,
    its flag is False and a ConvergenceWarning says so.

    Dropout is off. BatchNorm in training mode uses the statistics of each batch: the loader's, a
    Run's in its first epoch, or else all rows as one.

    Args:
        model: The model, at the parameters to measure at. Only the trained ones count. A Run stands
            for its last model and its loss, and without `X` for its rows and their weights too.
        X: The inputs (n, d) or, without `y`, a Dataset, a DataLoader or a list of (inputs, targets)
            batches. A loader must give the same rows on every pass, in any order.
        y: The targets, as for `train`.
        loss: g, as for `train`. If it is left out for a model whose targets look like class labels,
            a DataWarning says that the squared loss was used.
        top: How many of the largest eigenvalues to measure, with their vectors.
        trace: The number of random vectors to estimate the trace from. True means 100.
        sample_weight: (n,), for the weighted mean loss. There is then no `lower_bound`.
        tolerance: The largest residual accepted, as a fraction of the Hessian's norm. The
            default is 10⁻⁹, or 10⁻⁵ for a float32 module.
        max_products: The most Hessian-vector products to spend on both ends, and on each of `top`.
        chunk_rows: Work on this many rows at a time. That bounds the memory and gives the same
            result, but repeats the forward pass in every product. A batch that BatchNorm needs
            whole is never cut.
        seed: Draws the starting vectors, and those for the trace.
    """
    algorithm = None
    if isinstance(model, RunLike):
        run = model
        model, algorithm = run.model, run.algorithm
        loss = run.loss if loss is _SQUARED else loss
        if X is None:
            X, y = run.X, run.y if y is None else y
            sample_weight = run.sample_weight if sample_weight is None else sample_weight
    require_model(model)
    if X is None:
        raise InputError(
            "X is missing. Pass the rows to measure on, or a Run in the model's place."
        )
    tolerance, size = tolerance_for(model, tolerance), model.parameters.size
    max_products, seed = as_count(max_products, "max_products"), as_count(seed, "The seed", 0)
    top, samples = as_count(top, "top", 0), as_samples(trace)
    operator, floor, values = hessian_of(
        model, X, y, any_loss(loss), sample_weight, chunk_rows, algorithm
    )
    if loss is _SQUARED and values in ({0, 1}, {-1, 1}):
        warnings.warn(
            "The targets look like class labels, but no loss was given, so this is the curvature "
            "of the squared loss. Pass the loss that was trained on, or call curvature(run).",
            DataWarning,
            stacklevel=2,
        )
    # A module has threads of its own, and BLAS's would spin on their cores between products.
    with single_threaded_blas() if isinstance(model, HasOwnPrecision) else nullcontext():
        smallest, largest, products = extreme_eigenvalues(
            operator, size, tolerance=tolerance, max_products=max_products, seed=seed
        )
        ends = smallest, largest
        leading, more = top_eigenvalues(
            operator, ends, top, tolerance=tolerance, max_products=max_products, seed=seed
        )
        total = estimate_trace(operator, size, samples, seed, leading) if samples else (None, None)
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
        products=products + more + samples,
        tolerance=tolerance,
        top_eigenvalues=np.array([pair.value for pair in leading]) if top else None,
        top_eigenvectors=np.array([pair.vector for pair in leading]) if top else None,
        top_residuals=np.array([pair.residual for pair in leading]) if top else None,
        top_converged=all(pair.converged for pair in leading) if top else None,
        estimated_trace=total[0],
        trace_standard_error=total[1],
    )
    if not result.converged:
        worst = max(pair.residual for pair in [largest, *leading])
        text = (
            f"The curvature has not converged after {products + more} products: the residuals are "
            f"{smallest.residual:.1e} and {worst:.1e}. Raise max_products or tolerance."
        )
        warn([ConvergenceWarning(text)])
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
