"""The features that a kernel measures its distances in. They are learnt from the inputs alone."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from sklearn.utils.extmath import randomized_svd

from stablegd.base.arrays import Floats, Indices, Mask

# In standard deviations: the gap between an indicator's two values, and where numbers level off.
_INDICATOR_GAP, _SOFT_CLIP = 1.5, 5.0
_MOST_RAMPS, _RAMPS_IN_ALL = 8, 400
_MOST_COMPONENTS, _ROWS_FOR_COMPONENTS = 100, 2000
# A component is divided by this power of its deviation: 0 would keep distances, and 1 whiten.
WHITENING = 0.3


@dataclass(frozen=True, eq=False)
class Features:
    """From z = (x − mean)·gain, either z/√(1 + (z/5)²) beside ramps in z, or z·components.

    Attributes:
        mean: (d − 1,), like `gain`.
        sources: (r,). The input that each ramp rises with, from 0 at `starts` to 1 at `ends`.
        components: (d − 1, p), or None.
    """

    mean: Floats
    gain: Floats
    sources: Indices
    starts: Floats
    ends: Floats
    components: Floats | None = None

    def __call__(self, inputs: Floats) -> Floats:
        z = (inputs[:, :-1] - self.mean) * self.gain
        if self.components is not None:
            return z @ self.components
        ramps = np.clip((z[:, self.sources] - self.starts) / (self.ends - self.starts), 0, 1)
        return np.hstack([z / np.sqrt(1 + (z / _SOFT_CLIP) ** 2), ramps - 0.5])


@dataclass(frozen=True, eq=False)
class Families:
    """Which of p features are likely to matter together.

    Attributes:
        columns: (p,). Features with one number share a scale, beside their own.
        trend: (p,). One more coefficient moves every log-scale in proportion to this.
    """

    columns: Indices
    trend: Floats


def with_ramps(inputs: Floats, columns: Indices) -> tuple[Features, Families]:
    """Add ramps between each number's quantiles. Their learnt scales can make steps and bumps."""
    mean, gain, numbers = _standardise(inputs)
    count = int(np.clip(_RAMPS_IN_ALL // max(1, numbers.sum()), 1, _MOST_RAMPS))
    z = (inputs[:, :-1] - mean) * gain
    # Midway between two rows, so that no knot is a cell that only one row has
    below, z = np.linspace(0, max(0, len(z) - 2), count + 1).round().astype(int), np.sort(z, axis=0)
    knots = (z[below] + z[np.minimum(below + 1, len(z) - 1)]).T / 2
    # Between tied quantiles there is no room for a ramp, and a single ramp adds nothing.
    rising = (np.diff(knots) > 1e-6) & numbers[:, None]
    rising &= rising.sum(axis=1, keepdims=True) > 1
    sources = np.nonzero(rising)[0]
    features = Features(mean, gain, sources, knots[:, :-1][rising], knots[:, 1:][rising])
    is_ramp = np.repeat([0.0, 1.0], [len(columns), len(sources)])
    return features, Families(np.append(columns, columns[sources]), is_ramp)


def principal(inputs: Floats, columns: Indices) -> tuple[Features, Families]:
    """Return principal components, partly whitened. The trend lets a kernel whiten more or less.

    In a spectrum, or any table whose columns move together, the faint components can matter most.
    """
    mean, gain, _ = _standardise(inputs)
    z = (inputs[:: -(-len(inputs) // _ROWS_FOR_COMPONENTS), :-1] - mean) * gain
    _, sizes, axes = randomized_svd(z, min(_MOST_COMPONENTS, *z.shape), n_iter=2, random_state=0)
    if sizes[0] == 0:
        return with_ramps(inputs, columns)
    shares = sizes[sizes > 1e-5 * sizes[0]] / sizes[0]
    none, components = np.empty(0), axes[: len(shares)].T / shares**WHITENING
    features = Features(mean, gain, np.empty(0, np.intp), none, none, components)
    return features, Families(np.arange(len(shares)), -0.6 * np.log(shares))


def _standardise(inputs: Floats) -> tuple[Floats, Floats, Mask]:
    """Return each input's mean, its gain (0 if constant), and whether it has over two values."""
    x = inputs[:, :-1]
    low, high = x.min(axis=0), x.max(axis=0)
    numbers = ((x > low) & (x < high)).any(axis=0)
    # An indicator is not scaled by its deviation, or a rare one would make its rows remote.
    spread = np.where(numbers, x.std(axis=0), (high - low) / _INDICATOR_GAP)
    return x.mean(axis=0), np.divide(1, spread, np.zeros_like(low), where=spread > 1e-12), numbers
