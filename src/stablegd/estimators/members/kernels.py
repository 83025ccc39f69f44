"""Kernel ridge regression, which is what training an infinitely wide network comes to."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import linalg

from stablegd.base.arrays import Floats, Indices, chunks
from stablegd.base.workers import Workers
from stablegd.estimators.blend import Blend, fit_weights
from stablegd.estimators.members import features
from stablegd.estimators.members.centres import synthetic_rows
from stablegd.estimators.members.features import Families, Features
from stablegd.estimators.members.member import Context, Fit
from stablegd.estimators.members.relevance import Kernel, Search, cholesky, learn_kernel
from stablegd.estimators.predictor import CrossFitted, Function
from stablegd.estimators.training_set import TrainingSet

# Up to this many rows the regression is exact. Above it, it is on synthetic centres from the start.
_MOST_EXACT, _CENTRES, _CENTRES_PER_ROW = 3000, 1200, 8
# No row counts for more than this many typical ones, or for less than one such share.
_WEIGHT_RANGE = 1e3
# The first folds, which may show a kernel to be hopeless, hold out at least this many rows.
_ROWS_TO_JUDGE = 100


@dataclass(frozen=True, eq=False)
class KernelRidge(Function):
    """f(x) = offset + Σᵢ αᵢ·k(φ(x), φ(xᵢ)).

    Attributes:
        pool: (c, d). Inputs of training rows, which every fold's model shares, or synthetic ones.
        centres: (m,). The training rows that are this model's xᵢ, or None for a synthetic pool.
        coefficients: α (m, k).
        offset: (k,).
    """

    features: Features
    kernel: Kernel
    pool: NDArray[Any]
    centres: Indices | None
    coefficients: Floats
    offset: Floats

    @property
    def cost(self) -> int:
        p = len(self.kernel.relevance)
        return len(self.coefficients) * (1 + p // 100) + p + len(self.features.mean)

    def predict(self, inputs: Floats) -> Floats:
        centres = self.features(self.pool if self.centres is None else self.pool[self.centres])
        outputs = np.empty((len(inputs), len(self.offset)))
        for rows in chunks(len(inputs), 4 * sum(centres.shape)):
            outputs[rows] = self.kernel(self.features(inputs[rows]), centres) @ self.coefficients
        return outputs + self.offset

    def on_synthetic_centres(self, penalty: float, seed: int) -> KernelRidge:
        """Return the g on them that minimises Σᵢ (g(xᵢ) − f(xᵢ))² + penalty·‖g − f‖².

        The norm is the kernel's. In the terms of `solve_on_centres`, f's projection has the
        weights L⁻¹f(c), and a ridge regression fits what that leaves at the training rows.
        """
        if self.centres is None:
            return self
        x = self.features(inputs := self.pool[self.centres])
        count = max(len(x), min(_CENTRES, _CENTRES_PER_ROW * len(x)))
        pool = _synthetic_centres(self.kernel, inputs, x, count, seed)
        lower = _factor(self.kernel, centres := self.features(pool))
        design = linalg.solve_triangular(lower, self.kernel(x, centres).T, lower=True)
        normal = design.T @ design
        left = (self.kernel(x, x) - normal) @ self.coefficients
        normal.flat[:: len(x) + 1] += penalty
        weights = design @ (self.coefficients + linalg.cho_solve((cholesky(normal), True), left))
        alpha = linalg.solve_triangular(lower, weights, lower=True, trans="T")
        return replace(self, pool=pool, centres=None, coefficients=alpha)


@dataclass(frozen=True)
class KernelMember:
    """One choice of features, and of how freely their scales may differ.

    Attributes:
        thetas: Each fold's θ from the last fit. One on another scale of the target starts there.
    """

    name: str
    features: Callable[[Floats, Indices], tuple[Features, Families]]
    search: Search
    thetas: dict[int | None, Floats] = field(default_factory=dict)

    def fit(self, data: TrainingSet, context: Context) -> Fit | None:
        fit, count = KernelFit(self, data, context.seed, dict(self.thetas)), len(data.folds)
        models = list[KernelRidge]()

        def extend(folds: list[int | None]) -> None:
            for fold, (model, theta) in zip(folds, workers.map(fit, folds), strict=True):
                self.thetas[fold] = theta
                # Every fold's model then shares one copy of the training inputs.
                models.append(model if model.centres is None else replace(model, pool=data.inputs))
                context.progress(len(models), count + 1)

        held_out = np.cumsum([len(test) for test in data.folds.tests])
        early = max(2, int(held_out.searchsorted(_ROWS_TO_JUDGE)) + 1)
        with Workers(context.n_jobs, at_most=count + 1) as workers:
            if context.is_hopeless is not None and early <= count / 2:
                extend(list(range(early)))
                if context.is_hopeless(_as_outputs(CrossFitted(models[0], tuple(models)), data)):
                    return None
            extend([*range(len(models), count), *[None] * data.wants_full])
        return Fit(_as_outputs(CrossFitted(models[-1], tuple(models[:count])), data))


def kernel_members() -> tuple[KernelMember, KernelMember]:
    """Return the two kernels of the blend."""
    return (
        KernelMember("kernel on ramps", features.with_ramps, Search(70, 2.5, tails=0.4)),
        KernelMember("kernel on components", features.principal, Search(30, 1.0, 4.0)),
    )


def _as_outputs(models: CrossFitted, data: TrainingSet) -> CrossFitted:
    """Turn regressions on the classes' indicators into logits, by Platt's scaling."""
    if data.target.classes is None:
        return models
    # Indicators are fitted on a narrower scale than logits, and the pull is towards 1.
    outputs = 4 * models.predict_held_out(data.inputs, data.folds.of_row)

    def scaled(inner: Function, fold: int | None) -> Function:
        rows = ~np.isnan(outputs[:, 0]) & data.folds.trained(fold)
        weight, offset = fit_weights(outputs[None], data, rows)
        return Blend((inner,), 4 * weight, offset)

    return models.map(scaled)


@dataclass(frozen=True, eq=False)
class KernelFit:
    """Called with a fold, it learns the features, the kernel and α from that fold's rows alone.

    Attributes:
        starts: The θ from which to learn a fold's kernel, which that fold's rows alone gave.
    """

    member: KernelMember
    data: TrainingSet
    seed: int
    starts: Mapping[int | None, Floats] = field(default_factory=dict)

    def __call__(self, fold: int | None) -> tuple[KernelRidge, Floats]:
        """Return the model, and its kernel's θ."""
        data, trained = self.data, self.data.folds.trained(fold)
        inputs, weights = data.inputs[trained], data.weights[trained]
        offset = np.average(data.target.values[trained], axis=0, weights=weights)
        weights = np.clip(weights / np.median(weights), 1 / _WEIGHT_RANGE, _WEIGHT_RANGE)
        phi, families = self.member.features(inputs, data.columns)
        x, y = phi(inputs), data.target.values[trained] - offset
        kernel, noise, theta = learn_kernel(
            x, y, weights, families, self.member.search, self.seed, self.starts.get(fold)
        )
        pool: NDArray[Any]
        if len(data.inputs) <= _MOST_EXACT:
            pool, centres = data.inputs, np.flatnonzero(trained)
            alpha = solve_exactly(kernel, x, y, noise / weights)
        else:
            some = slice(None, None, max(1, len(x) // (4 * _CENTRES)))
            pool = _synthetic_centres(kernel, inputs[some], x[some], _CENTRES, self.seed)
            centres, alpha = None, solve_on_centres(kernel, x, y, noise / weights, phi(pool))
        return KernelRidge(phi, kernel, pool, centres, alpha, offset), theta


def solve_exactly(kernel: Kernel, x: Floats, y: Floats, noise: Floats) -> Floats:
    """Return α = (k(x, x) + diag(noise))⁻¹y."""
    return np.asarray(linalg.cho_solve((_factor(kernel, x, noise), True), y, check_finite=False))


def solve_on_centres(
    kernel: Kernel, x: Floats, y: Floats, noise: Floats, centres: Floats
) -> Floats:
    """Return the α that minimises Σᵢ (yᵢ − k(xᵢ, c)·α)²/noiseᵢ + αᵀk(c, c)α, over centres c.

    This is Nyström's method. With k(c, c) = LLᵀ it is ridge regression on k(x, c)·L⁻ᵀ, which is
    well conditioned. Memory does not grow with the rows.
    """
    m, lower = len(centres), _factor(kernel, centres)
    normal, right = np.eye(m), np.zeros((m, y.shape[1]))
    for start in range(0, len(x), 1024):
        rows = slice(start, start + 1024)
        scales = 1 / np.sqrt(noise[rows])
        part = linalg.solve_triangular(lower, kernel(x[rows], centres).T, lower=True) * scales
        normal += part @ part.T
        right += part @ (y[rows] * scales[:, None])
    solution = linalg.cho_solve((cholesky(normal), True), right)
    return np.asarray(linalg.solve_triangular(lower, solution, lower=True, trans="T"))


def _factor(kernel: Kernel, x: Floats, noise: Floats | float = 1e-8) -> Floats:
    """Return L, where LLᵀ = k(x, x) + diag(noise)."""
    matrix = np.empty((len(x), len(x)))
    for start in range(0, len(x), 128):
        # One triangle is all that is factorised.
        matrix[start : start + 128, start:] = kernel(x[start : start + 128], x[start:])
    matrix.flat[:: len(x) + 1] += noise
    return cholesky(matrix)


def _synthetic_centres(
    kernel: Kernel, inputs: Floats, x: Floats, count: int, seed: int
) -> NDArray[np.float32]:
    """Cluster the rows in the kernel's own metric. Single precision halves the model file."""
    return synthetic_rows(inputs, x * np.sqrt(kernel.relevance), count, seed).astype(np.float32)
