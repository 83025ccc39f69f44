"""A Matérn kernel with a scale for each feature, learnt on the marginal likelihood.

This is automatic relevance determination (Rasmussen & Williams 2006, §5.1 and §5.4), on batches of
nearby rows (Chen, Zheng, Al Kontar & Raskutti 2020).
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg

from stablegd.base.arrays import Floats, slices
from stablegd.estimators.members.features import Families

# Under the root of a distance. The kernel stays positive definite, and rounding cannot undo that.
_SOFTENING = 1e-8
_LEAST_NOISE = 1e-7
JITTER = 1e-10
_BATCH_ROWS = 128
_BLOCK_ROWS, _BLOCK_ELEMENTS = 32, 16_000
# Nearby rows are sought among this many, so that a step's cost does not grow with the table.
_POOL_ROWS = 3000
_LEARNING_RATE = 0.2
# The shared parameters: the sizes of the Matérn and linear parts, the noise, three for the
# smoothness, and the two parts' trends. These are the precisions of their priors.
_SHARED = np.array([0.1, 0.1, 0.02, 0.1, 0.1, 0.1, 0.3, 0.3])


@dataclass(frozen=True, eq=False)
class Kernel:
    """k(a, b) = e⁻ʳ·(1 + c₁r + c₂r²) + Σⱼ tⱼaⱼbⱼ + 1, for r² = Σⱼ sⱼ(aⱼ − bⱼ)².

    The first term mixes the Matérn kernels of smoothness 1/2, 3/2 and 5/2. The roughest, Laplace's,
    spans on a sphere the same functions as an infinitely wide ReLU network (Geifman et al. 2020).

    Attributes:
        relevance: s (p,).
        slopes: t (p,).
        smoothness: (3,). The shares of the three Matérn kernels.
    """

    relevance: Floats
    slopes: Floats
    smoothness: Floats

    def __call__(self, a: Floats, b: Floats, upper: bool = False) -> Floats:
        """Return the matrix (n, m) for features a (n, p) and b (m, p), or only its upper part."""
        matrix = (a * self.slopes) @ b.T
        matrix += 1
        for rows, block in self._matern_blocks(a, b, upper):
            matrix[rows, -block.shape[1] :] += block
        return np.asarray(matrix)

    def times(self, a: Floats, b: Floats, alpha: Floats) -> Floats:
        """Return k(a, b)·α for α (m, k), without forming the matrix."""
        product = (a * self.slopes) @ (b.T @ alpha) + alpha.sum(axis=0)
        for rows, block in self._matern_blocks(a, b):
            product[rows] += block @ alpha
        return np.asarray(product)

    def factors(self, a: Floats, b: Floats) -> tuple[Floats, Floats]:
        """Return (n, p + 2) and (m, p + 2), whose rows' inner products are r²."""
        left, right = (np.ones((len(x), x.shape[1] + 2)) for x in (a, b))
        left[:, 2:], right[:, 2:] = a, b * (-2 * self.relevance)
        left[:, 0], right[:, 1] = (a * a) @ self.relevance + _SOFTENING, (b * b) @ self.relevance
        return left, right

    def matern(self, squares: Floats) -> tuple[Floats, Floats, Floats]:
        """Return the first term, r and e⁻ʳ. `squares` holds r², and is overwritten."""
        r = np.sqrt(np.abs(squares, squares), squares)
        _, middle, smooth = self.smoothness
        matrix, decay = r * (smooth / 3), np.negative(r)
        matrix += middle + smooth
        matrix *= r
        matrix += 1
        matrix *= np.exp(decay, decay)
        return matrix, r, decay

    def _matern_blocks(
        self, a: Floats, b: Floats, upper: bool = False
    ) -> Iterator[tuple[slice, Floats]]:
        """A few rows at a time stay in the cache."""
        left, right = self.factors(a, b)
        for rows in slices(len(a), max(_BLOCK_ROWS, _BLOCK_ELEMENTS // len(b))):
            yield rows, self.matern(left[rows] @ right[rows.start * upper :].T)[0]


@dataclass(frozen=True)
class Search:
    """How hard to look for relevance.

    Attributes:
        steps: Of Adam.
        strength: Multiplies every prior's precision.
        pooling: How much harder the columns' scales are pulled towards one another.
        tails: 0 for normal priors. More lets a few scales go far, by Student's t with 1/tails
            degrees of freedom.
        late_rows: A batch's rows in the second half of the steps, once the signal has been found.
    """

    steps: int
    strength: float
    pooling: float = 1.0
    tails: float = 0.0
    late_rows: int = _BATCH_ROWS


class Likelihood:
    """The marginal likelihood as a function of one vector θ of logarithms.

    A feature's log-scale is the sum of a shared term, its column's, and its own if the column has
    several features. θ holds the shared terms, then the others for s, then those for t.
    """

    def __init__(self, features: Floats, families: Families) -> None:
        self.columns, self.trend = families.columns, families.trend
        self.several = np.bincount(self.columns)[self.columns] > 1
        self.sizes = [len(_SHARED), *[int(self.columns.max()) + 1, len(self.columns)] * 2]
        self.unit = 1 / (float(features.var(axis=0).sum()) or 1.0)
        self.edges = np.cumsum(self.sizes)

    def kernel(self, theta: Floats) -> tuple[Kernel, float]:
        """Return the kernel and the noise's variance. At θ = 0 a typical r is √2."""
        a, b, c, d, _ = self.edges
        log_s = theta[0] + theta[6] * self.trend + theta[a:b][self.columns]
        log_t = theta[1] + theta[7] * self.trend + theta[c:d][self.columns]
        relevance = self.unit * np.exp(log_s + theta[b:c] * self.several)
        slopes = 0.3 * self.unit * np.exp(log_t + theta[d:] * self.several)
        # A low start makes the search look for a signal before it settles for noise.
        noise = 0.03 * np.exp(theta[2]) + _LEAST_NOISE
        shares = np.exp(theta[3:6] - theta[3:6].max())
        return Kernel(relevance, slopes, shares / shares.sum()), float(noise)

    def gradient(self, theta: Floats, x: Floats, y: Floats, weights: Floats) -> Floats:
        """Return ∇θ of (n/2)·ln tr(yᵀK⁻¹y) + ½·ln det K, where K = k(x, x) + diag(noise/weights).

        That is the negative log-likelihood per column of y (n, k), at the best overall scale.
        Its change is Σ W∘dK, for W = ½·(K⁻¹ − n·ααᵀ/tr(yᵀα)) and α = K⁻¹y.
        """
        kernel, noise = self.kernel(theta)
        n, (left, right) = len(x), kernel.factors(x, x)
        matrix, r, decay = kernel.matern(left @ right.T)
        matrix += (x * kernel.slopes) @ x.T
        matrix += 1
        matrix.flat[:: n + 1] += noise / weights
        lower = linalg.lapack.dpotri(cholesky(matrix), lower=True, overwrite_c=True)[0]
        w = lower + lower.T
        w.flat[:: n + 1] /= 2
        alpha = w @ y
        if (fit := float(np.vdot(alpha, y))) <= 0:
            return np.zeros_like(theta)
        w -= np.dot(alpha * (n / fit), alpha.T)  # which is 2·W

        of_noise = (noise - _LEAST_NOISE) * (w.diagonal() / weights).sum()
        of_t = kernel.slopes * np.einsum("ij,ij->j", w @ x, x)
        decay *= w
        once, shares = decay * r, kernel.smoothness
        of_each = np.cumsum([decay.sum(), once.sum(), np.vdot(once, r) / 3])
        # −∂k/∂r² for the three kernels is e⁻ʳ times 1/(2r), 1/2 and (1 + r)/6.
        pull = np.divide(shares[0] / 2, r, out=r)
        pull += shares[1] / 2 + shares[2] / 6
        pull *= decay
        pull += np.multiply(once, shares[2] / 6, out=once)
        pull.flat[:: n + 1] = 0
        gaps = pull.sum(axis=1) @ (x * x) - np.einsum("ij,ij->j", pull @ x, x)
        of_s = -2 * kernel.relevance * gaps
        return 0.5 * np.concatenate(
            [
                [of_s.sum(), of_t.sum(), of_noise],
                shares * (of_each - shares @ of_each),
                [of_s @ self.trend, of_t @ self.trend],
                np.bincount(self.columns, of_s),
                of_s * self.several,
                np.bincount(self.columns, of_t),
                of_t * self.several,
            ]
        )


def learn_kernel(
    x: Floats,
    y: Floats,
    weights: Floats,
    families: Families,
    search: Search,
    seed: int,
    start: Floats | None = None,
) -> tuple[Kernel, float, Floats]:
    """Return a kernel, its noise and their θ, for features x (n, p) and centred targets y (n, k).

    From a `start`, the θ of a like target on the same rows, half the steps are enough.
    """
    likelihood, generator = Likelihood(x, families), np.random.default_rng(seed)
    precision = np.repeat([0, search.pooling, 1, 1, 2], likelihood.sizes).astype(float)
    precision[: len(_SHARED)] = _SHARED
    rates = _LEARNING_RATE * np.repeat([1.5, 1, 1, 1, 1], likelihood.sizes)
    mean, square = np.zeros((2, len(precision)))
    theta: Floats = np.zeros(len(precision)) if start is None else start
    if start is not None:
        search = replace(search, steps=search.steps // 2)
    n, squares = len(x), x * x
    for step in range(1, search.steps + 1):
        batch = min(n, search.late_rows if step > search.steps / 2 else _BATCH_ROWS)
        # Neither batches nor outputs are independent, so the evidence grows only as their root.
        evidence = np.sqrt(n / batch * y.shape[1])
        rows = generator.choice(n, min(n, _POOL_ROWS), replace=False)
        # Random batches show the broad shape, and nearby rows the fine one and the noise.
        if step > search.steps / 4 and step % 3 and batch < n:
            s, centre = likelihood.kernel(theta)[0].relevance, x[rows[0]]
            pool = slice(None) if n <= _POOL_ROWS else rows
            gaps = squares[pool] @ s - 2 * (x[pool] @ (s * centre)) + centre**2 @ s
            rows = np.arange(n)[pool]
            rows = rows[np.argsort(gaps * generator.lognormal(0, 0.5, len(rows)))]
        rows = rows[:batch]
        gradient = evidence * likelihood.gradient(theta, x[rows], y[rows], weights[rows])
        gradient += search.strength * precision * theta / (1 + search.tails * theta**2)
        mean, square = 0.8 * mean + 0.2 * gradient, 0.95 * square + 0.05 * gradient**2
        direction = mean / (1 - 0.8**step) / (np.sqrt(square / (1 - 0.95**step)) + 0.1)
        theta = theta - rates * min(1, 2.5 * (1 - (step - 1) / search.steps)) * direction
    return *likelihood.kernel(theta), theta


def cholesky(matrix: Floats) -> Floats:
    """Return the lower factor, in place. The diagonal is raised by far more than its rounding."""
    matrix.flat[:: len(matrix) + 1] *= 1 + JITTER
    lower, failed = linalg.lapack.dpotrf(matrix.T, lower=True, overwrite_a=True)
    if failed:
        raise linalg.LinAlgError("The kernel matrix is not positive definite.")
    return np.asarray(lower)
