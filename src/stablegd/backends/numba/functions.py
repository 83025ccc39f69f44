"""Each activation and its derivative as branch-free vector code.

All five reduce to one exponential and at most one more polynomial. The polynomials are Chebyshev
interpolants, computed when the kernel compiles, with the lowest degree that reaches the precision:
1e-6·max(1, |φ|) in float32 and 1e-14·max(1, |φ|) in float64.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial
from scipy import special

from stablegd.backends.numba.vectors import Vector
from stablegd.models.activations import Elementwise

_LN2 = math.log(2)
# tanh z ≈ z·P(z²)/Q(z²) for |z| ≤ 8: the fit with the least relative error, which is 1.5e-7.
_TANH_P = [87503.6192, 11310.397, 258.222454, 1.0]
_TANH_Q = [87503.632, 40478.1711, 2083.93556, 20.8840303, 0.0215181146]


def _interpolant(function: Elementwise, low: float, high: float, degree: int) -> list[float]:
    series = Chebyshev.interpolate(function, degree, domain=[low, high])
    return [float(coefficient) for coefficient in series.convert(kind=Polynomial).coef]


def _saturation(z: Vector) -> float:
    """Return where exp(−x) is far below rounding, yet its products are not slow subnormals."""
    return 24.0 if z.single else 48.0


def _reduce(z: Vector, rate: float) -> tuple[Vector, Vector]:
    """Return 2^k and s, where exp(rate·z) = 2^k·exp(rate·s) and |rate·s| ≤ ½·ln 2."""
    whole, power = (z * (rate / _LN2)).rounded_power()
    return power, z + whole * (-_LN2 / rate)


def _exp(z: Vector, rate: float) -> Vector:
    power, remainder = _reduce(z, rate)
    reach = _LN2 / (2 * abs(rate))
    ratio = _interpolant(
        lambda s: rate * special.exprel(rate * s), -reach, reach, 5 if z.single else 10
    )
    return power * remainder.polynomial([1.0, *ratio])


def _tanh(z: Vector) -> tuple[Vector, Vector]:
    """tanh z = ((2^k − 1)·h + s)/((2^k + 1)·h − s), with h = s/(1 − e^−2s) = (s·coth s + s)/2.

    That takes one division, and keeps its relative accuracy near 0, where k = 0. In float32 a
    rational function takes a third fewer instructions.
    """
    if z.single:
        square = (z * z).at_most(64.0)
        ratio = z * square.polynomial(_TANH_P) / square.polynomial(_TANH_Q)
        value = ratio.at_most(1.0).at_least(-1.0)
        return value, 1.0 - value * value
    limit, reach = _saturation(z) / 2, _LN2 / 4
    power, small = _reduce(z.at_most(limit).at_least(-limit), 2.0)
    series = _interpolant(lambda u: np.sqrt(u) / np.tanh(np.sqrt(u)) / 2, 0.0, reach**2, 4)
    half = (small * small).polynomial(series) + small * 0.5
    value = ((power - 1.0) * half + small) / ((power + 1.0) * half - small)
    return value, 1.0 - value * value


def _sigmoid(z: Vector) -> tuple[Vector, Vector]:
    limit = _saturation(z)
    odds = _exp(z.at_most(limit).at_least(-limit), -1.0)
    value = 1.0 / (odds + 1.0)
    return value, odds * value * value


def _softplus(z: Vector) -> tuple[Vector, Vector]:
    """max(z, 0) + ln(1 + t) with t = e^−|z|, and ln(1 + t) = 2·artanh(t/(t + 2))."""
    tail = _exp(abs(z).at_most(_saturation(z)), -1.0)
    ratio = tail / (tail + 2.0)
    series = _interpolant(
        lambda s: 2 * np.arctanh(np.sqrt(s)) / np.sqrt(s), 0.0, 1 / 9, 4 if z.single else 9
    )
    value = ratio * (ratio * ratio).polynomial(series) + z.at_least(0.0)
    return value, z.if_negative(tail, z.like(1.0)) / (tail + 1.0)


def _gaussian_tail(z: Vector, rate: float) -> tuple[Vector, Vector, Vector]:
    """Return a = |z| (cut off at saturation), exp(−(rate·a)²) and erfc(rate·a).

    erfc(x)·exp(x²) is nearly a polynomial in u = (x − 2)/(x + 2).
    """
    reach = math.sqrt(_saturation(z))
    size = abs(z).at_most(reach / rate)
    bell = _exp(size * size, -(rate**2))
    series = _interpolant(
        lambda u: special.erfcx(2 * (1 + u) / (1 - u)),
        -1.0,
        (reach - 2) / (reach + 2),
        8 if z.single else 19,
    )
    return size, bell, bell * ((size - 2 / rate) / (size + 2 / rate)).polynomial(series)


def _erf(z: Vector) -> tuple[Vector, Vector]:
    _, bell, tail = _gaussian_tail(z, 1.0)
    return z.if_negative(tail - 1.0, 1.0 - tail), bell * (2 / math.sqrt(math.pi))


def _gelu(z: Vector) -> tuple[Vector, Vector]:
    """z·Φ(z) = max(z, 0) − |z|·Φ(−|z|), and the derivatives at z and −z sum to 1."""
    size, bell, tail = _gaussian_tail(z, math.sqrt(0.5))
    below = tail * 0.5
    left_derivative = below - size * bell * (1 / math.sqrt(2 * math.pi))
    return z.at_least(0.0) - size * below, z.if_negative(left_derivative, 1.0 - left_derivative)


VECTOR_ACTIVATIONS: dict[str, Callable[[Vector], tuple[Vector, Vector]]] = {
    "tanh": _tanh,
    "sigmoid": _sigmoid,
    "erf": _erf,
    "softplus": _softplus,
    "gelu": _gelu,
}
