"""Smooth activations with their first two derivatives and the suprema that the theory needs."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import special

from stablegd.base.arrays import Floats

Elementwise = Callable[[Floats], Floats]


@dataclass(frozen=True)
class Activation:
    """φ, φ′ and φ″, and the suprema of |φ|, |φ′|, |φ″| and |φ‴| (B0 to B3 in the papers)."""

    value: Elementwise
    first: Elementwise
    second: Elementwise
    max_value: float
    max_first: float
    max_second: float
    max_third: float


def _sigmoid_first(z: Floats) -> Floats:
    return np.asarray(special.expit(z) * special.expit(-z))


def _erf_first(z: Floats) -> Floats:
    return np.exp(-z * z) * (2 / math.sqrt(math.pi))


def _normal_density(z: Floats) -> Floats:
    return np.exp(-z * z / 2) / math.sqrt(2 * math.pi)


def _gelu_max_third() -> float:
    """|φ‴| = |z(4 − z²)|·density(z) peaks where z⁴ − 7z² + 4 = 0."""
    squared = (7 - math.sqrt(33)) / 2
    return math.sqrt(squared) * (4 - squared) * math.exp(-squared / 2) / math.sqrt(2 * math.pi)


ACTIVATIONS: dict[str, Activation] = {
    "tanh": Activation(
        value=np.tanh,
        first=lambda z: 1 - np.tanh(z) ** 2,
        second=lambda z: -2 * (t := np.tanh(z)) * (1 - t * t),
        max_value=1.0,
        max_first=1.0,
        max_second=4 / (3 * math.sqrt(3)),
        max_third=2.0,
    ),
    "sigmoid": Activation(
        value=special.expit,
        first=_sigmoid_first,
        second=lambda z: -_sigmoid_first(z) * np.tanh(z / 2),
        max_value=1.0,
        max_first=1 / 4,
        max_second=1 / (6 * math.sqrt(3)),
        max_third=1 / 8,
    ),
    "erf": Activation(
        value=special.erf,
        first=_erf_first,
        second=lambda z: -2 * z * _erf_first(z),
        max_value=1.0,
        max_first=2 / math.sqrt(math.pi),
        max_second=math.sqrt(8 / (math.pi * math.e)),
        max_third=4 / math.sqrt(math.pi),
    ),
    "softplus": Activation(
        value=lambda z: np.logaddexp(0.0, z),
        first=special.expit,
        second=_sigmoid_first,
        max_value=math.inf,
        max_first=1.0,
        max_second=1 / 4,
        max_third=1 / (6 * math.sqrt(3)),
    ),
    "gelu": Activation(
        value=lambda z: z * special.ndtr(z),
        first=lambda z: special.ndtr(z) + z * _normal_density(z),
        second=lambda z: (2 - z * z) * _normal_density(z),
        max_value=math.inf,
        max_first=(1 + math.erf(1)) / 2 + 1 / (math.e * math.sqrt(math.pi)),
        max_second=math.sqrt(2 / math.pi),
        max_third=_gelu_max_third(),
    ),
}
