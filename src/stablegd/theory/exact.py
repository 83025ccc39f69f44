"""The checks' own calculations: dense derivatives, descent, and exact expectations over samples.

The derivatives are written out from the definition, and share no code with the models' products.

Descent depends on a sample only through how often each point occurs, so the kⁿ samples of a
distribution on k points collapse to one run for each vector of counts, weighted by its multinomial
probability.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from typing import Generic, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

from stablegd.base.arrays import Floats, Indices
from stablegd.models.layers import Layers
from stablegd.models.losses import Loss
from stablegd.models.smoothness import Support
from stablegd.models.two_layer import TwoLayerNet


@dataclass(frozen=True)
class Problem:
    """A start with one output, a loss, and k points: inputs (k, d) and targets (k,).

    `shares` (..., k) weighs the points in the risk R. They are a population's probabilities, or the
    frequencies in one or more samples. The methods take parameters w (..., p), and broadcast.
    """

    net: TwoLayerNet
    loss: Loss
    inputs: Floats
    targets: Floats
    shares: Floats

    @classmethod
    def of(cls, net: TwoLayerNet, loss: Loss, inputs: ArrayLike, targets: ArrayLike) -> Self:
        """Give the points equal shares."""
        x, y = np.asarray(inputs, float), np.asarray(targets, float)
        return cls(net, loss, x, y, np.full(len(y), 1 / len(y)))

    def weighted(self, shares: Floats) -> Self:
        return replace(self, shares=shares)

    @cached_property
    def support(self) -> Support:
        return Support.of_sample(self.net, self.inputs, self.targets[:, None])

    @cached_property
    def layers(self) -> Layers:
        return self.net.layers

    def weights(self, w: Floats) -> tuple[Floats, Floats]:
        """Return the hidden weights (..., M, d) and the output weights (..., M)."""
        hidden = self.net.hidden
        output = w[..., hidden.size :] if self.layers.both else self.net.output
        return w[..., : hidden.size].reshape(*w.shape[:-1], *hidden.shape), output

    def _neurons(self, w: Floats) -> tuple[Floats, Floats]:
        """Return the neurons' sums (..., k, M), and their scaled output weights (..., 1, M)."""
        hidden, output = self.weights(w)
        return self.inputs @ hidden.mT, self.layers.scale * output[..., None, :]

    def predictions(self, w: Floats) -> Floats:
        """Return f at each point, (..., k)."""
        sums, output = self._neurons(w)
        return np.asarray(np.vecdot(self.layers.activation.value(sums), output))

    def losses(self, w: Floats) -> Floats:
        """Return each point's loss, (..., k)."""
        return self.loss.value(self.predictions(w)[..., None], self.targets[:, None])

    def slopes(self, w: Floats) -> Floats:
        """Return g′ at each point, (..., k)."""
        return self.loss.first(self.predictions(w), self.targets)

    def risk(self, w: Floats) -> Floats:
        return np.asarray(np.vecdot(self.losses(w), self.shares))

    def jacobian(self, w: Floats) -> Floats:
        """Return ∇f at each point, (..., k, p)."""
        (sums, output), phi = self._neurons(w), self.layers.activation
        blocks = (output * phi.first(sums))[..., None] * self.inputs[:, None, :]
        by_output = [self.layers.scale * phi.value(sums)] if self.layers.both else []
        return np.concatenate([blocks.reshape(*sums.shape[:-1], -1), *by_output], axis=-1)

    def gradient(self, w: Floats) -> Floats:
        pulls = self.shares * self.slopes(w)
        return np.asarray((pulls[..., None, :] @ self.jacobian(w))[..., 0, :])

    def model_hessian(self, w: Floats, pulls: Floats) -> Floats:
        """Return Σ_i pulls_i·∇²f_i, (..., p, p). No second derivative links two neurons."""
        (sums, output), phi, x = self._neurons(w), self.layers.activation, self.inputs
        bends = pulls[..., None] * output * phi.second(sums)
        mixed = (pulls[..., None] * self.layers.scale * phi.first(sums)).mT @ x
        hessian, (width, d) = np.zeros(bends.shape[:-2] + w.shape[-1:] * 2), self.net.hidden.shape
        for j in range(width):
            own, weight = slice(j * d, (j + 1) * d), width * d + j
            hessian[..., own, own] = x.T @ (bends[..., j, None] * x)
            if self.layers.both:
                hessian[..., own, weight] = hessian[..., weight, own] = mixed[..., j, :]
        return hessian

    def hessian(self, w: Floats) -> Floats:
        """Return ∇²R = Jᵀg″J + Σ_i g′_i·∇²f_i, (..., p, p)."""
        jacobian = self.jacobian(w)
        bends = self.loss.second_product(self.predictions(w), self.targets, self.shares)
        residual = self.model_hessian(w, self.shares * self.slopes(w))
        return np.asarray(jacobian.mT @ (bends[..., None] * jacobian) + residual)

    def eigenvalues(self, w: Floats) -> Floats:
        """Return those of ∇²R in ascending order, (..., p)."""
        return np.linalg.eigvalsh(self.hessian(w))

    def descend(self, step_size: Floats | float, steps: int) -> Floats:
        """Return the iterates of plain descent, (steps + 1, ..., p).

        All samples move at once, since each is far too small to be worth a call to the engine.
        """
        path = [np.tile(self.net.parameters, (*self.shares.shape[:-1], 1))]
        for size in np.full(steps, step_size):
            path.append(path[-1] - size * self.gradient(path[-1]))
        return np.array(path)


_ProblemT = TypeVar("_ProblemT", bound=Problem)


class EveryRun(Generic[_ProblemT]):
    """Plain descent for T steps on each of the S distinct samples of n rows from a population.

    Attributes:
        counts: (S, k), how often each point occurs.
        probabilities: (S,).
        samples: The problem whose shares (S, k) are those of each sample.
        parameters: (T + 1, S, p), in the layout of `net.parameters`.
        train_risk, true_risk: (T + 1, S).
    """

    def __init__(self, problem: _ProblemT, n: int, step_size: Floats | float, steps: int) -> None:
        self.population, self.n = problem, n
        self.counts = _count_vectors(n, len(problem.inputs))
        self.probabilities = stats.multinomial.pmf(self.counts, n, problem.shares)
        self.samples = problem.weighted(self.counts / n)
        self.parameters = self.samples.descend(step_size, steps)
        self.train_risk = self.samples.risk(self.parameters)
        self.true_risk = problem.risk(self.parameters)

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
            for new, drawn in enumerate(self.population.shares):
                if new != old:
                    changed = self.counts[sample] - points[old] + points[new]
                    pairs.append((sample, place[tuple(changed.tolist())], chance * drawn))
        before, after, chances = map(np.array, zip(*pairs, strict=True))
        return before, after, chances


def squared_norms(vectors: Floats) -> Floats:
    """Return ‖v‖² over the last axis."""
    return np.asarray(np.square(vectors).sum(axis=-1))


def _count_vectors(n: int, points: int) -> Indices:
    """List the ways to share n rows among the points, by placing dividers between the rows."""
    dividers = np.array(list(combinations(range(n + points - 1), points - 1)), np.intp)
    return np.diff(dividers, axis=1, prepend=-1, append=n + points - 1) - 1
