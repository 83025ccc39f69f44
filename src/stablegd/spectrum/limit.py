"""The tangent kernel of an infinitely wide first layer.

It needs E[φ′(u)·φ′(v)] for jointly normal u and v. That has a closed form where φ′ is a normal
density or distribution function, as for erf and GELU. The logistic law is that of 2·K·Z, for a
normal Z and a Kolmogorov K, so φ′ of tanh, the sigmoid and softplus is an average of such functions
over K. The quadrature runs over K. A few nodes then serve inputs of any size, whereas the number of
Gauss-Hermite nodes in u and v must grow like the squared norm.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from stablegd.base.arrays import Floats, as_floats, as_positive, choose, chunks
from stablegd.base.errors import ConvergenceWarning, InputError, warn
from stablegd.base.memory import require_memory

_NODE_COUNTS = (4, 8, 16, 32)
_TOLERANCE = 1e-8
# Products of four pre-activations must not overflow.
_LARGEST_INPUT = 1e50


@dataclass(frozen=True, eq=False)
class LimitKernel:
    """The kernel at infinite width.

    Attributes:
        matrix: (n, n), k(x_i, x_j), on the scale of `tangent_kernel`.
        error: The estimated quadrature error of any entry or eigenvalue. It is the Frobenius norm
            of the change when the nodes were last doubled, and 0 for a closed form.
        converged: Whether `error` is at most 10⁻⁸ of the matrix's Frobenius norm.
    """

    matrix: Floats
    error: float
    converged: bool


class _Pairs:
    """Centred normal pairs (u, v). Each method is a closed form of one expectation."""

    def __init__(self, first: Floats, second: Floats, covariance: Floats) -> None:
        self._first, self._second, self._covariance = first[:, None], second, covariance
        self._determinant = np.maximum(self._first * second - covariance**2, 0.0)

    def _root(self, s: float, t: float) -> Floats:
        """Return √det of the covariance after adding the variances s² and t²."""
        total = self._determinant + t * t * (self._first + s * s)
        total += s * s * self._second
        return np.asarray(np.sqrt(total, out=total))

    def densities(self, s: float, t: float) -> Floats:
        """E[p(u/s)/s · p(v/t)/t], for the standard normal density p."""
        return 1 / (2 * math.pi) / self._root(s, t)

    def distributions(self, s: float, t: float) -> Floats:
        """E[Φ(u/s)·Φ(v/t)]."""
        return np.asarray(1 / 4 + np.arctan(self._covariance / self._root(s, t)) / (2 * math.pi))

    def gelu(self) -> Floats:
        """GELU's φ′(z) is the derivative of a·Φ(az) at a = 1, so differentiate `distributions`."""
        root = self._root(1, 1)
        terms = 1 / (1 + self._first) + 1 / (1 + self._second) + 1 / root**2
        return np.asarray(self.distributions(1, 1) + self._covariance / root * terms / math.tau)


# E[φ′(u)·φ′(v)], given the Kolmogorov variable of each side.
_EXPECTATIONS: dict[str, Callable[[_Pairs, float, float], Floats]] = {
    "tanh": lambda pairs, s, t: 4 * pairs.densities(s, t),
    "sigmoid": lambda pairs, s, t: pairs.densities(2 * s, 2 * t),
    "erf": lambda pairs, s, t: 4 * pairs.densities(math.sqrt(0.5), math.sqrt(0.5)),
    "softplus": lambda pairs, s, t: pairs.distributions(2 * s, 2 * t),
    "gelu": lambda pairs, s, t: pairs.gelu(),
}
_CLOSED_FORMS = ("erf", "gelu")


def limit_kernel(
    X: ArrayLike, activation: str = "tanh", *, weight_scale: float = 1.0
) -> LimitKernel:
    """Return k(x, x′) = ⟨x, x′⟩·E[φ′(⟨w, x⟩)·φ′(⟨w, x′⟩)], for w ~ N(0, weight_scale²·I).

    This is the mean of `tangent_kernel` over the hidden weights of a network with output weights of
    ±1/√width and a trained first layer. It is n times Richards & Kuzborskij's K. If the quadrature
    has not converged, a ConvergenceWarning says so.

    Args:
        X: (n, d). A vector is read as one column.
        activation: φ: "tanh", "sigmoid", "erf", "softplus" or "gelu".
        weight_scale: The standard deviation of each hidden weight.
    """
    name = choose(activation, {name: name for name in _EXPECTATIONS}, "activation")
    scale, inputs = as_positive(weight_scale, "weight_scale"), as_floats(X, "X")
    if inputs.ndim not in (1, 2) or inputs.size == 0:
        raise InputError(f"X has shape {inputs.shape}. Pass one row per example, and at least one.")
    if max(scale, 1.0) * max(float(np.abs(inputs).max()), 1.0) > _LARGEST_INPUT:
        raise InputError("The limit kernel overflows. Scale the inputs or weight_scale down.")
    n = len(inputs)
    require_memory(4 * 8 * n * n, f"The limit kernel of {n:,} rows", "Pass fewer rows.")
    inputs = inputs.reshape(n, -1)
    gram = inputs @ inputs.T
    if name in _CLOSED_FORMS:
        return LimitKernel(_integrate(gram, name, scale, 1), 0.0, converged=True)

    matrix = _integrate(gram, name, scale, _NODE_COUNTS[0])
    for count in _NODE_COUNTS[1:]:
        coarse, matrix = matrix, _integrate(gram, name, scale, count)
        error = float(np.linalg.norm(matrix - coarse))
        if error <= _TOLERANCE * np.linalg.norm(matrix):
            return LimitKernel(matrix, error, converged=True)
    text = f"The limit kernel has not converged with {count} nodes: its error is about {error:.1e}."
    warn([ConvergenceWarning(text)])
    return LimitKernel(matrix, error, converged=False)


def _integrate(gram: Floats, activation: str, scale: float, count: int) -> Floats:
    """Return the kernel by the rule with `count` nodes on each side."""
    rule, expectation = _kolmogorov_rule(count), _EXPECTATIONS[activation]
    variances, matrix = scale**2 * np.diag(gram), np.zeros_like(gram)
    # Each strip is read count² times, so it is kept small enough for the cache.
    for rows in chunks(len(gram), 32 * len(gram)):
        right = slice(rows.start, None)
        pairs = _Pairs(variances[rows], variances[right], scale**2 * gram[rows, right])
        mean = sum(p * q * expectation(pairs, s, t) for s, p in rule for t, q in rule)
        matrix[rows, right] = gram[rows, right] * mean
    for row in range(len(gram)):
        matrix[row, :row] = matrix[:row, row]
    return matrix


@functools.cache
def _kolmogorov_rule(count: int) -> list[tuple[float, float]]:
    """Return Gauss's nodes and weights for Kolmogorov's law, as a rule in log K (Golub-Welsch)."""
    # The density by Jacobi's two series. SciPy's kstwobign leaves an error of 10⁻¹⁰ in the kernel,
    # which doubling the nodes could not reveal.
    logs, terms = np.linspace(-2.2, 2.0, 400), np.arange(1, 9)[:, None]
    squares, odd = np.exp(2 * logs), (math.pi * (2 * terms - 1)) ** 2 / 8
    small = math.sqrt(math.tau) * (2 * odd / squares - 1) * np.exp(-odd / squares - logs)
    large = -8 * (-1.0) ** terms * terms**2 * squares * np.exp(-2 * terms**2 * squares)
    masses = np.where(logs < 0, small, large).sum(axis=0)
    polynomials = special.eval_hermitenorm(np.arange(count), 4 * logs[:, None])
    basis = np.linalg.qr(np.sqrt(masses)[:, None] * polynomials).Q
    nodes, vectors = np.linalg.eigh(basis.T @ (logs[:, None] * basis))
    return list(zip(np.exp(nodes).tolist(), (vectors[0] ** 2).tolist(), strict=True))
