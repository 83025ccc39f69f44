"""Expectations over samples, taken exactly for a distribution on a few points.

Descent depends on a sample only through how often each point occurs, so the kⁿ samples collapse to
one run for each vector of counts, weighted by its multinomial probability.
"""

from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy import stats

from stablegd.base.arrays import Floats, Indices
from stablegd.models.losses import Loss
from stablegd.models.two_layer import TwoLayerNet


@dataclass(frozen=True)
class Population:
    """k points: inputs (k, d), targets (k,) and probabilities (k,)."""

    inputs: Floats
    targets: Floats
    probabilities: Floats


class EveryRun:
    """Plain descent for T steps on each of the S distinct samples of n rows, for one output.

    Attributes:
        counts: (S, k), how often each point occurs.
        probabilities: (S,).
        parameters: (T + 1, S, p), in the layout of `net.parameters`.
        predictions, losses: (T + 1, S, k), at each point.
        train_risk, true_risk: (T + 1, S).
    """

    def __init__(
        self, net: TwoLayerNet, loss: Loss, population: Population, n: int, step_sizes: Floats
    ) -> None:
        self.population, self.n = population, n
        self.counts = _count_vectors(n, len(population.inputs))
        self.probabilities = stats.multinomial.pmf(self.counts, n, population.probabilities)
        shares = self.counts / n
        self.parameters, self.predictions = _descend(net, loss, population, shares, step_sizes)
        self.losses = loss.value(self.predictions[..., None], population.targets[:, None])
        self.train_risk: Floats = (self.losses * shares).sum(axis=2)
        self.true_risk: Floats = self.losses @ population.probabilities

    def expected(self, values: Floats) -> Floats:
        """Average values (..., S) over the samples."""
        return np.asarray(values @ self.probabilities)

    def replace_one(self) -> tuple[Indices, Indices, Floats]:
        """Return the samples before and after a random row is redrawn, and each pair's chance.

        Pairs in which the row is redrawn as itself are omitted, since their runs are equal.
        """
        place = {tuple(counts): sample for sample, counts in enumerate(self.counts.tolist())}
        points, pairs = np.eye(self.counts.shape[1], dtype=int), []
        for sample, old in np.argwhere(self.counts > 0):
            chance = self.probabilities[sample] * self.counts[sample, old] / self.n
            for new, drawn in enumerate(self.population.probabilities):
                if new != old:
                    changed = self.counts[sample] - points[old] + points[new]
                    pairs.append((sample, place[tuple(changed.tolist())], chance * drawn))
        before, after, chances = map(np.array, zip(*pairs, strict=True))
        return before, after, chances


def _count_vectors(n: int, points: int) -> Indices:
    """List the ways to share n rows among the points, by placing dividers between the rows."""
    dividers = np.array(list(combinations(range(n + points - 1), points - 1)), np.intp)
    return np.diff(dividers, axis=1, prepend=-1, append=n + points - 1) - 1


def _descend(
    net: TwoLayerNet, loss: Loss, population: Population, shares: Floats, step_sizes: Floats
) -> tuple[Floats, Floats]:
    """Train all samples at once, since each is far too small to be worth a call to the engine."""
    layers, inputs, samples = net.layers, population.inputs, len(shares)
    hidden, output = np.tile(net.hidden, (samples, 1, 1)), np.tile(layers.output, (samples, 1, 1))
    parameters, predictions = [], []
    for step_size in [*step_sizes, 0.0]:
        trained = [hidden, output] if layers.both else [hidden]
        parameters.append(np.hstack([part.reshape(samples, -1) for part in trained]))
        sums = hidden @ inputs.T
        values = layers.activation.value(sums)
        predictions.append(layers.scale * (output * values).sum(axis=1))
        slopes = loss.first(predictions[-1][..., None], population.targets[:, None])
        pulls = step_size * layers.scale * shares[..., None] * slopes
        hidden = hidden - output * (layers.activation.first(sums) @ (pulls * inputs))
        if layers.both:
            output = output - values @ pulls
    return np.array(parameters), np.array(predictions)
