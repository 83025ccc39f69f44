"""A low-rank factor of the tangent kernel, built without the n × n matrix."""

from dataclasses import dataclass

import numpy as np
from scipy import linalg

from stablegd.base.arrays import Floats, Indices
from stablegd.models.protocol import Model
from stablegd.spectrum.tangent import tangent_kernel

MOST_RANK = 1024
_BLOCK = 128
# Below this share of a row's own kernel value, what is left of it is rounding.
_ROUNDING = 1e-11


@dataclass(frozen=True)
class KernelFactor:
    """K ≈ features·featuresᵀ + diag(remainder), for a model with one output.

    Row i of `features` is ∇f(x_i) in an orthonormal basis of the pivot rows' gradients, and
    `remainder[i]` is the squared length of what that basis misses.

    Attributes:
        features: (n, rank). Its pivot rows form a lower triangle.
    """

    features: Floats
    remainder: Floats
    pivots: Indices

    def features_of(self, kernel: Floats) -> Floats:
        """Return the features (q, rank) of new inputs, from their kernel (q, n) with the rows."""
        if not len(self.pivots):
            return np.zeros((len(kernel), 0))
        triangle, known = self.features[self.pivots], kernel[:, self.pivots]
        return np.asarray(linalg.solve_triangular(triangle, known.T, lower=True).T)


def factor_kernel(model: Model, inputs: Floats, negligible: float, seed: int) -> KernelFactor:
    """Factor by Cholesky's method, on blocks of pivots drawn in proportion to their remainder.

    It ends once a block gains no direction with an eigenvalue above `negligible`, or at MOST_RANK.
    """
    n, generator = len(inputs), np.random.default_rng(seed)
    parts = np.split(inputs, range(_BLOCK, n, _BLOCK))
    diagonal = np.concatenate([np.diag(tangent_kernel(model, part)) for part in parts])
    features, remainder, pivots = np.zeros((n, 0)), diagonal.copy(), np.zeros(0, np.intp)
    while len(pivots) < MOST_RANK:
        chances = np.where(remainder > _ROUNDING * diagonal, remainder, 0.0)
        if not (size := min(_BLOCK, int(np.count_nonzero(chances)), MOST_RANK - len(pivots))):
            break
        drawn = generator.choice(n, size, replace=False, p=chances / chances.sum())
        columns = tangent_kernel(model, inputs, inputs[drawn]) - features @ features[drawn].T
        floor = _ROUNDING * diagonal[drawn].max()
        triangle, order, rank, _ = linalg.lapack.dpstrf(columns[drawn], tol=floor, lower=True)
        if not rank:
            break
        kept = order[:rank] - 1
        gained = linalg.solve_triangular(triangle[:rank, :rank], columns[:, kept].T, lower=True).T
        features, pivots = np.hstack([features, gained]), np.concatenate([pivots, drawn[kept]])
        remainder = np.maximum(remainder - np.square(gained).sum(axis=1), 0.0)
        remainder[pivots] = 0.0
        if np.linalg.eigvalsh(gained.T @ gained)[-1] < negligible or remainder.sum() < negligible:
            break
    return KernelFactor(features, remainder, pivots)
