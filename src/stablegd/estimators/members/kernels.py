"""Kernel ridge regression, which is what training an infinitely wide network comes to."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import linalg

from stablegd.base.arrays import Floats, Indices, Mask, chunks
from stablegd.base.workers import Workers
from stablegd.estimators.blend import Blend, fit_weights
from stablegd.estimators.members import features
from stablegd.estimators.members.centres import synthetic_rows
from stablegd.estimators.members.features import Families, Features
from stablegd.estimators.members.member import Context, Fit
from stablegd.estimators.members.relevance import JITTER, Kernel, Search, cholesky, learn_kernel
from stablegd.estimators.predictor import CrossFitted, Function
from stablegd.estimators.training_set import TrainingSet
from stablegd.heldout.folds import Folds

# Up to this many rows the regression is exact. Above it, it is on synthetic centres from the start.
_MOST_EXACT, _CENTRES, _CENTRES_PER_ROW = 3000, 1200, 8
# No row counts for more than this many typical ones, or for less than one such share.
_WEIGHT_RANGE = 1e3
# The first folds, which may show a kernel to be hopeless, hold out at least this many rows.
_ROWS_TO_JUDGE = 100
# Folds share a kernel that was learnt on this many rows, within these shares of all rows.
_ROWS_TO_LEARN, _SHARE_TO_LEARN = 250, (0.48, 0.78)
_IN_PLACE = {"lower": True, "overwrite_b": True, "check_finite": False}

# The folds that share a kernel, or None alone for the model of all rows
Group = tuple[int | None, ...]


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
        for rows in chunks(len(inputs), 4 * centres.shape[1]):
            x = self.features(inputs[rows])
            outputs[rows] = self.kernel.times(x, centres, self.coefficients)
        return outputs + self.offset

    def on_synthetic_centres(self, penalty: float, seed: int, minor: bool = False) -> KernelRidge:
        """Return the g on them that minimises Σᵢ (g(xᵢ) − f(xᵢ))² + penalty·‖g − f‖².

        The norm is the kernel's. In the terms of `solve_on_centres`, f's projection has the
        weights L⁻¹f(c), and a ridge regression fits what that leaves at the training rows. A
        `minor` member of the blend gets half as many centres.
        """
        if self.centres is None:
            return self
        x = self.features(inputs := self.pool[self.centres])
        count = max(len(x), min(_CENTRES, _CENTRES_PER_ROW * len(x)) // (1 + minor))
        pool = _synthetic_centres(self.kernel, inputs, x, count, seed)
        lower = _factor(self.kernel, centres := self.features(pool))
        design = linalg.solve_triangular(lower, self.kernel(x, centres).T, **_IN_PLACE)
        normal = design.T @ design
        left = self.kernel.times(x, x, self.coefficients) - normal @ self.coefficients
        normal.flat[:: len(x) + 1] += penalty
        weights = design @ (self.coefficients + linalg.cho_solve((cholesky(normal), True), left))
        alpha = linalg.solve_triangular(lower, weights, lower=True, trans="T")
        return replace(self, pool=pool, centres=None, coefficients=alpha)


@dataclass(frozen=True)
class KernelMember:
    """One choice of features, and of how freely their scales may differ.

    Attributes:
        thetas: Each group's θ from the last fit. One on another scale of the target starts there.
    """

    name: str
    features: Callable[[Floats, Indices], tuple[Features, Families]]
    search: Search
    thetas: dict[Group, Floats] = field(default_factory=dict)

    def fit(self, data: TrainingSet, context: Context) -> Fit | None:
        fit, count = KernelFit(self, data, context.seed, dict(self.thetas)), len(data.folds)
        models, groups = list[KernelRidge](), fold_groups(data.folds)

        def extend(some: list[Group]) -> None:
            for group, (found, theta) in zip(some, workers.map(fit, some), strict=True):
                self.thetas[group] = theta
                # Every fold's model then shares one copy of the training inputs.
                models.extend(
                    m if m.centres is None else replace(m, pool=data.inputs) for m in found
                )
                context.progress(len(models), count + 1)

        held_out = np.cumsum([sum(len(data.folds.tests[k]) for k in group) for group in groups])
        early, rest = int(held_out.searchsorted(_ROWS_TO_JUDGE)) + 1, list[Group](groups)
        with Workers(context.n_jobs, at_most=len(groups) + 1) as workers:
            if context.is_hopeless is not None and early <= len(groups) / 2:
                extend(rest[:early])
                if context.is_hopeless(_as_outputs(CrossFitted(models[0], tuple(models)), data)):
                    return None
                del rest[:early]
            extend([*rest, *[(None,)] * data.wants_full])
        return Fit(_as_outputs(CrossFitted(models[-1], tuple(models[:count])), data))


def fold_groups(folds: Folds) -> list[tuple[int, ...]]:
    """Join successive folds, while the rows that they all train on are enough to learn a kernel."""
    enough = np.clip(_ROWS_TO_LEARN, *np.multiply(_SHARE_TO_LEARN, folds.n))
    groups, common = list[tuple[int, ...]](), np.zeros(folds.n, bool)
    for fold in range(len(folds)):
        if (common := common & folds.trained(fold)).sum() >= enough:
            groups[-1] += (fold,)
        else:
            groups.append((fold,))
            common = folds.trained(fold)
    return groups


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
    """Called with some folds, it learns the features and the kernel without any of their rows.

    Each fold's α is then learnt from all the rows that it trains on.

    Attributes:
        starts: The θ from which to learn a group's kernel, which that group's rows alone gave.
    """

    member: KernelMember
    data: TrainingSet
    seed: int
    starts: Mapping[Group, Floats] = field(default_factory=dict)

    def __call__(self, group: Group) -> tuple[list[KernelRidge], Floats]:
        """Return each fold's model, and their kernel's θ."""
        data, trained = self.data, [self.data.folds.trained(fold) for fold in group]
        common = np.all(trained, axis=0)
        phi, families = self.member.features(data.inputs[common], data.columns)
        weights = data.weights / np.median(data.weights[common])
        weights, x = weights.clip(1 / _WEIGHT_RANGE, _WEIGHT_RANGE), phi(data.inputs)

        def centred(rows: Mask) -> tuple[Floats, Floats]:
            offset = np.average(data.target.values[rows], axis=0, weights=data.weights[rows])
            return data.target.values[rows] - offset, offset

        search = self.member.search
        if None not in group:
            # The folds' kernels only weigh the blend and measure it, so a shorter search will do.
            search = replace(search, steps=2 * search.steps // 3, late_rows=search.late_rows // 2)
        given = x[common], centred(common)[0], weights[common], families
        kernel, noise, theta = learn_kernel(*given, search, self.seed, self.starts.get(group))
        if len(x) > _MOST_EXACT:
            some = np.flatnonzero(common)[:: max(1, common.sum() // (4 * _CENTRES))]
            pool = _synthetic_centres(kernel, data.inputs[some], x[some], _CENTRES, self.seed)
        else:
            solve = exact_solver(kernel, x, noise / weights, common, np.any(trained, axis=0))
        models = []
        for rows in trained:
            y, offset = centred(rows)
            if len(x) > _MOST_EXACT:
                alpha = solve_on_centres(kernel, x[rows], y, noise / weights[rows], phi(pool))
                models.append(KernelRidge(phi, kernel, pool, None, alpha, offset))
            else:
                centres, alpha = np.flatnonzero(rows), solve(rows, y)
                models.append(KernelRidge(phi, kernel, data.inputs, centres, alpha, offset))
        return models, theta


def exact_solver(
    kernel: Kernel, x: Floats, noise: Floats, common: Mask, used: Mask
) -> Callable[[Mask, Floats], Floats]:
    """Return a function from some rows and their y to α = (k(x, x) + diag(noise))⁻¹y on them.

    The rows must include the `common` ones, whose block is factorised once, and be among those
    `used`. Each call then factorises only its part of the Schur complement.
    """
    lower, rest = _factor(kernel, x[common], noise[common]), used & ~common
    below = partial(linalg.solve_triangular, lower, lower=True, check_finite=False)
    if not rest.any():
        return lambda _, y: np.asarray(below(below(y), trans="T"))
    bridge, schur = below(kernel(x[rest], x[common]).T), kernel(x[rest], x[rest])
    schur.flat[:: len(schur) + 1] += noise[rest] + JITTER * schur.diagonal()
    schur -= bridge.T @ bridge

    def solve(rows: Mask, y: Floats) -> Floats:
        own, shared, alpha = rows[rest], common[rows], np.empty_like(y)
        forward, factor = below(y[shared]), cholesky(schur[np.ix_(own, own)])
        alpha[~shared] = linalg.cho_solve((factor, True), y[~shared] - bridge[:, own].T @ forward)
        alpha[shared] = below(forward - bridge[:, own] @ alpha[~shared], trans="T")
        return alpha

    return solve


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
        part = linalg.solve_triangular(lower, kernel(x[rows], centres).T, **_IN_PLACE) * scales
        normal += part @ part.T
        right += part @ (y[rows] * scales[:, None])
    solution = linalg.cho_solve((cholesky(normal), True), right)
    return np.asarray(linalg.solve_triangular(lower, solution, lower=True, trans="T"))


def _factor(kernel: Kernel, x: Floats, noise: Floats | float = 1e-8) -> Floats:
    """Return L, where LLᵀ = k(x, x) + diag(noise)."""
    matrix = kernel(x, x, upper=True)
    matrix.flat[:: len(x) + 1] += noise
    return cholesky(matrix)


def _synthetic_centres(
    kernel: Kernel, inputs: Floats, x: Floats, count: int, seed: int
) -> NDArray[np.float32]:
    """Cluster the rows in the kernel's own metric. Single precision halves the model file."""
    return synthetic_rows(inputs, x * np.sqrt(kernel.relevance), count, seed).astype(np.float32)
