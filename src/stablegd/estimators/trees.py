"""Gradient-boosted trees, for steps in the target and for the spread of the residuals.

Each tree takes a Newton step on binned inputs (Friedman 2001), and tries only some thresholds,
which smooths the sum (Geurts, Ernst & Wehenkel 2006). These are our own, since scikit-learn's
cannot grow the folds together, or be stored without their private attributes.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stablegd.base.arrays import Floats
from stablegd.base.compiled import compiled
from stablegd.estimators.folds import Sample
from stablegd.estimators.predictor import CrossFitted, Function
from stablegd.models.losses import as_loss
from stablegd.training.workers import Workers

# The losses, by the numbers that the compiled code knows them by.
LOSSES = {"squared": 0, "logistic": 1, "softmax": 2, "spread": 3}
_BINS = 32
# A tree sees this share of the rows. At each level it tries about half of the inputs, up to a
# limit, and this share of their thresholds.
_ROW_SHARE, _MOST_INPUTS, _THRESHOLD_SHARE = 0.8, 24, 0.3
# Trees are added and judged this many at a time.
_BATCH = 20
_MOST_TREES = 800
# All folds' trees together hold at most about this many numbers.
_MOST_NUMBERS = 20_000_000


@dataclass(frozen=True, eq=False)
class Trees(Function):
    """A sum of complete binary trees. From node i a row goes to 2i + 1, or if above to 2i + 2.

    Attributes:
        inputs: (trees, nodes). The input that each node compares with its threshold.
        thresholds: (trees, nodes).
        leaves: (trees, nodes + 1, k).
        offset: (k,).
    """

    inputs: NDArray[np.int32]
    thresholds: Floats
    leaves: NDArray[np.float32]
    offset: Floats

    @property
    def cost(self) -> int:
        return 1 + len(self.leaves)

    def predict(self, inputs: Floats) -> Floats:
        outputs = np.tile(self.offset, (len(inputs), 1))
        # Writable and in C order, so that one compiled version serves.
        arrays = inputs, self.inputs, self.thresholds, self.leaves
        _add_trees(*(np.require(array, requirements=["C", "W"]) for array in arrays), outputs)
        return outputs


@dataclass(frozen=True)
class Boosting:
    """How to boost.

    Attributes:
        loss: One of `LOSSES`. "spread" is f + y·e⁻ᶠ, whose minimum is at f = ln E[y].
        penalty: Added to the summed curvature in each leaf, in rows of typical weight.
    """

    loss: str
    depth: int
    rate: float
    penalty: float


def boost(
    inputs: Floats,
    targets: Floats,
    sample: Sample,
    settings: Boosting,
    seed: int,
    workers: Workers,
    progress: Callable[[int, int], None] = lambda done, total: None,
    to_beat: float = math.inf,
) -> CrossFitted:
    """Add trees to every fold's model together, and keep the number with the least held-out risk.

    It gives up once the risk has levelled off above `to_beat`.
    """
    room = _MOST_NUMBERS // ((sample.n_folds + 1) * 2**settings.depth * (targets.shape[1] + 2))
    most = int(np.clip(room, 5 * _BATCH, _MOST_TREES)) // _BATCH
    # Fewer trees take longer steps.
    rate = min(0.3, settings.rate * _MOST_TREES / (most * _BATCH))
    *folds, full = (
        _Booster(inputs, targets, sample, fold, settings, rate, seed)
        for fold in (*range(sample.n_folds), None)
    )
    total = sample.weights[sample.scored].sum()
    risks, best = [sum(fold.held_out_loss() for fold in folds) / total], 0
    # Patience grows with the run, since a long one improves slowly.
    while len(risks) <= min(most, best + 2 + best // 6):
        risks.append(sum(workers.map_locally(_Booster.grow, folds)) / total)
        if risks[-1] < risks[best] - 5e-4 * abs(risks[best]):
            best = len(risks) - 1
        progress(_BATCH * (len(risks) - 1), _BATCH * most)
        if len(risks) > 5 and risks[-1] ** 3 > to_beat * risks[len(risks) // 2] ** 2:
            break
    for _ in range(best):
        full.grow()
    return CrossFitted(full.trees(best), tuple(fold.trees(best) for fold in folds))


class _Booster:
    """One fold's trees so far, and their outputs on every row."""

    def __init__(
        self,
        inputs: Floats,
        targets: Floats,
        sample: Sample,
        fold: int | None,
        settings: Boosting,
        rate: float,
        seed: int,
    ) -> None:
        trained = sample.trained(fold)
        self.held_out = np.flatnonzero(sample.folds == fold)
        self.held_out_weights = sample.weights[self.held_out]
        self.weights = trained * (sample.weights / np.median(sample.weights[trained]))
        self.targets, self.settings, self.rate = np.array(targets, order="C"), settings, rate
        self.edges = _edges(inputs[trained])
        self.counts = np.isfinite(self.edges).sum(axis=1)
        pairs = zip(self.edges, inputs.T, strict=True)
        self.bins = np.array([edges.searchsorted(x) for edges, x in pairs], np.uint8)
        self.offset = _best_constant(settings.loss, targets, self.weights)
        self.outputs = np.tile(self.offset, (len(inputs), 1))
        self.gains, self.generator = np.zeros(inputs.shape[1]), np.random.default_rng(seed)
        self.batches = [self._empty(0)]

    def _empty(self, count: int) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
        nodes, k = 2**self.settings.depth - 1, self.targets.shape[1]
        return (
            np.zeros((count, nodes), np.int32),
            np.full((count, nodes), _BINS - 1, np.uint8),
            np.zeros((count, nodes + 1, k), np.float32),
        )

    def grow(self) -> float:
        """Add a batch of trees, and return the summed loss of the held-out rows."""
        self.batches.append(self._empty(_BATCH))
        _grow(
            *(self.bins, self.counts, self.targets, self.weights, self.outputs, self.gains),
            *self.batches[-1],
            *(LOSSES[self.settings.loss], self.rate, self.settings.penalty),
            int(self.generator.integers(2**31)),
        )
        return self.held_out_loss()

    def held_out_loss(self) -> float:
        f, y = self.outputs[self.held_out], self.targets[self.held_out]
        if self.settings.loss == "spread":
            losses = (f + y * np.exp(-f))[:, 0]
        else:
            losses = as_loss(self.settings.loss).value(f, y)
        return float(self.held_out_weights @ losses)

    def trees(self, batches: int) -> Trees:
        inputs, bins, leaves = map(np.concatenate, zip(*self.batches[: batches + 1], strict=True))
        # A node that does not split sends every row to the left.
        thresholds = np.minimum(self.edges[inputs, bins], np.finfo(float).max)
        return Trees(inputs, thresholds, leaves, self.offset)


def _edges(inputs: Floats) -> Floats:
    """Return thresholds (d, bins) midway between values, near the quantiles, padded with ∞."""
    edges = np.full((inputs.shape[1], _BINS), np.inf)
    places = len(inputs) * np.arange(1, _BINS) // _BINS
    for row, column in zip(edges, np.sort(inputs.T), strict=True):
        steps = np.flatnonzero(column[1:] > column[:-1])
        if len(steps) >= _BINS:
            steps = np.unique(steps[np.minimum(steps.searchsorted(places), len(steps) - 1)])
        row[: len(steps)] = column[steps] / 2 + column[steps + 1] / 2
    return edges


def _best_constant(loss: str, targets: Floats, weights: Floats) -> Floats:
    mean = np.asarray(np.average(targets, axis=0, weights=weights))
    # Half a row of each class keeps a class that is absent possible.
    half = 0.5 / np.count_nonzero(weights)
    if loss == "logistic":
        return np.log((1 + mean + 2 * half) / (1 - mean + 2 * half))
    return mean if loss == "squared" else np.log(mean + (half if loss == "softmax" else 0))


def _grow_trees(
    bins: Any,
    counts: Any,
    targets: Any,
    weights: Any,
    outputs: Any,
    gains: Any,
    inputs: Any,
    cuts: Any,
    leaves: Any,
    loss: int,
    rate: float,
    penalty: float,
    state: int,
) -> None:
    """Fill `inputs`, `cuts` and `leaves` with new trees, and add them to `outputs` (n, k).

    A leaf with summed negative gradient G and curvature H takes the step G/(H + penalty), and a
    split is worth the rise in Σ‖G‖²/(H + penalty). Inputs that have gained much lately, by `gains`
    (d,), are tried more often. `counts` (d,) are the inputs' numbers of thresholds.
    """
    (d, n), k, width = bins.shape, targets.shape[1], leaves.shape[1]
    # The last of k + 1 numbers is the curvature.
    slopes, sums = np.empty((n, k + 1)), np.empty((2 * width, k + 1))
    histogram, left = np.empty((width // 2, _BINS, k + 1)), np.empty(k + 1)
    rows, node = np.empty(n, np.int64), np.empty(n, np.int64)
    best, chances = np.empty(width), np.empty(d)

    def draw(state: int) -> int:
        # Lehmer's generator, so that no state is shared with other threads or with the user.
        return (state * 48271 + 1) % 2147483647

    for tree in range(len(leaves)):
        size = 0
        for i in range(n):
            node[i], state = 0, draw(state)
            if weights[i] == 0 or state > _ROW_SHARE * 2147483647:
                continue
            f, y, g, curvature = outputs[i], targets[i], slopes[size], 1.0
            if loss == 0:
                g[0] = y[0] - f[0]
            elif loss == 1:
                chance = 1 / (1 + math.exp(-f[0]))
                g[0], curvature = (y[0] + 1) / 2 - chance, chance * (1 - chance)
            elif loss == 2:
                top, total, curvature = f[0], 0.0, 0.0
                for c in range(k):
                    top = max(top, f[c])
                for c in range(k):
                    g[c] = math.exp(f[c] - top)
                    total += g[c]
                for c in range(k):
                    chance = g[c] / total
                    g[c], curvature = y[c] - chance, curvature + chance * (1 - chance) / 2
            else:
                # Capped, or one wrong target would widen the spread around it and hide itself.
                g[0] = min(y[0] * math.exp(-f[0]), 5.0) - 1
            g[k] = curvature
            for c in range(k + 1):
                g[c] *= weights[i]
            rows[size], size = i, size + 1

        mean, total = 1e-300, 0.0
        for j in range(d):
            mean += gains[j] / d
        for j in range(d):
            chances[j] = (gains[j] / mean + 0.1) ** 0.7 if counts[j] else 0.0
            total += chances[j]
            gains[j] *= 0.98
        tried = min(_MOST_INPUTS, d / 2 + 1) / max(total, 1e-300)

        first = 0
        while True:
            nodes = first + 1
            for a in range(first, first + nodes):
                for c in range(k + 1):
                    sums[a, c] = 0
            for at in range(size):
                for c in range(k + 1):
                    sums[node[rows[at]], c] += slopes[at, c]
            if nodes == width:
                break
            for a in range(nodes):
                best[a] = 0
            for j in range(d):
                state = draw(state)
                if state >= tried * chances[j] * 2147483647:
                    continue
                for a in range(nodes):
                    for b in range(counts[j] + 1):
                        for c in range(k + 1):
                            histogram[a, b, c] = 0
                for at in range(size):
                    a, b = node[rows[at]] - first, bins[j, rows[at]]
                    # Written out for one output, which is most of the work of most fits.
                    histogram[a, b, 0] += slopes[at, 0]
                    histogram[a, b, 1] += slopes[at, 1]
                    for c in range(2, k + 1):
                        histogram[a, b, c] += slopes[at, c]
                for a in range(nodes):
                    whole, before = sums[first + a], 0.0
                    for c in range(k + 1):
                        left[c] = 0
                    for c in range(k):
                        before += whole[c] ** 2 / (whole[k] + penalty)
                    for b in range(counts[j]):
                        for c in range(k + 1):
                            left[c] += histogram[a, b, c]
                        if whole[k] - left[k] < 0.01 * penalty:
                            break
                        state = draw(state)
                        skipped = counts[j] > 1 and state > _THRESHOLD_SHARE * 2147483647
                        if skipped or left[k] < 0.01 * penalty:
                            continue
                        low, high = 0.0, 0.0
                        for c in range(k):
                            low, high = low + left[c] ** 2, high + (whole[c] - left[c]) ** 2
                        gain = low / (left[k] + penalty) + high / (whole[k] - left[k] + penalty)
                        # Rounding must not decide between splits that part the same rows.
                        if gain - before > best[a] + 1e-9 * gain:
                            best[a] = gain - before
                            inputs[tree, first + a], cuts[tree, first + a] = j, b
            for a in range(nodes):
                gains[inputs[tree, first + a]] += best[a]
            for i in range(n):
                at = node[i]
                node[i] = 2 * at + 1 + (bins[inputs[tree, at], i] > cuts[tree, at])
            first += nodes

        for a in range(width):
            for c in range(k):
                leaves[tree, a, c] = rate * sums[first + a, c] / (sums[first + a, k] + penalty)
        for i in range(n):
            for c in range(k):
                outputs[i, c] += leaves[tree, node[i] - first, c]


def _sum_trees(x: Any, inputs: Any, thresholds: Any, leaves: Any, outputs: Any) -> None:
    nodes = inputs.shape[1]
    # A block of rows stays in the cache while every tree passes over it.
    for start in range(0, len(x), 256):
        for tree in range(len(leaves)):
            for i in range(start, min(start + 256, len(x))):
                at = 0
                while at < nodes:
                    at = 2 * at + 1 + (x[i, inputs[tree, at]] > thresholds[tree, at])
                for c in range(outputs.shape[1]):
                    outputs[i, c] += leaves[tree, at - nodes, c]


_grow, _add_trees = compiled(_grow_trees), compiled(_sum_trees)
