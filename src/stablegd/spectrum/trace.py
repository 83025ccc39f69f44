"""The trace of a symmetric operator, estimated from products with random vectors."""

import math
from collections.abc import Sequence

import numpy as np

from stablegd.base.arrays import as_count
from stablegd.models.protocol import Operator
from stablegd.spectrum.lanczos import Eigenvalue

_DEFAULT_SAMPLES = 100


def as_samples(trace: object) -> int:
    """Read a `trace` argument as a number of random vectors. A standard error needs two."""
    if isinstance(trace, bool) or trace == 0:
        return _DEFAULT_SAMPLES if trace else 0
    return as_count(trace, "trace", 2)


def estimate_trace(
    operator: Operator, size: int, samples: int, seed: int, known: Sequence[Eigenvalue] = ()
) -> tuple[float, float]:
    """Return Hutchinson's estimate of tr A, and its standard error.

    For random signs z, tr A = Σ_j v_jᵀAv_j + E[zᵀQAQz], where Q projects out the orthonormal v_j.
    Taking those from the `known` Ritz vectors removes their share of the variance, and adds no bias
    even if they have not converged.
    """
    # A stream of its own, since z must be independent of the vectors that `seed` led to.
    generator, terms = np.random.default_rng([seed, 1]), np.empty(samples)
    for sample in range(samples):
        signs = generator.choice([-1.0, 1.0], size)
        for pair in known:
            signs -= (pair.vector @ signs) * pair.vector
        terms[sample] = signs @ operator(signs)
    exact = sum(pair.value for pair in known)
    return exact + float(terms.mean()), float(terms.std(ddof=1)) / math.sqrt(samples)
