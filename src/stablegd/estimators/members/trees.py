"""Gradient-boosted trees, for steps in the target and for the spread of the residuals.

Each tree takes a Newton step on binned inputs (Friedman 2001), and tries only some thresholds,
which smooths the sum (Geurts, Ernst & Wehenkel 2006). These are our own, since scikit-learn's
cannot grow the folds together, or be stored without their private attributes.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stablegd.base.arrays import Floats, chunks
from stablegd.base.workers import Workers
from stablegd.estimators.members.member import HOPELESS, Context, Fit
from stablegd.estimators.predictor import CrossFitted, Function
from stablegd.estimators.training_set import TrainingSet
from stablegd.heldout.folds import Folds
from stablegd.models.losses import as_loss

# The losses, in the order that the compiled code knows them.
LOSSES = ("squared", "logistic", "softmax", "spread")
_BINS = 32
# Trees are added and judged this many at a time.
_BATCH = 20
_MOST_TREES = 600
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
        return 1 + 3 * len(self.leaves)

    def predict(self, inputs: Floats) -> Floats:
        (count, nodes), k = self.inputs.shape, len(self.offset)
        outputs, trees = np.empty((len(inputs), k)), np.arange(count)
        roots = trees * nodes
        for rows in chunks(len(inputs), 16 * k * count):
            x = inputs[rows]
            starts, at = np.arange(0, x.size, x.shape[1])[:, None], np.tile(roots, (len(x), 1))
            for _ in range(nodes.bit_length()):
                above = x.take(starts + self.inputs.take(at)) > self.thresholds.take(at)
                at += at - (roots - 1) + above
            leaves = self.leaves.reshape(-1, k).take(at + (trees - nodes), axis=0)
            outputs[rows] = leaves.sum(axis=1, dtype=np.float64)
        return outputs + self.offset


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


class TreesMember:
    """The blend's boosted trees."""

    name = "boosted trees"

    def fit(self, data: TrainingSet, context: Context) -> Fit:
        loss = data.target.loss.name
        settings = Boosting(loss, depth=5, rate=0.08, penalty=3.0 if loss == "squared" else 0.75)
        rows = data.inputs[:, :-1], data.target.values, data.weights
        return Fit(boost(*rows, data.folds, settings, context, data.wants_full))


def boost(
    inputs: Floats,
    targets: Floats,
    weights: Floats,
    folds: Folds,
    settings: Boosting,
    context: Context,
    wants_full: bool = True,
) -> CrossFitted:
    """Add trees to every fold's model together, and keep the number with the least held-out risk.

    It gives up once the risk has levelled off far above the one to beat.
    """
    room = _MOST_NUMBERS // ((len(folds) + 1) * 2**settings.depth * (targets.shape[1] + 2))
    most = int(np.clip(room, 5 * _BATCH, _MOST_TREES)) // _BATCH
    # Fewer trees take longer steps.
    settings = replace(settings, rate=min(0.3, settings.rate * _MOST_TREES / (most * _BATCH)))
    *by_fold, full = (
        _Booster(inputs, targets, weights, folds, fold, settings, context.seed)
        for fold in (*range(len(folds)), None)
    )
    total, ceiling = weights[folds.tested].sum(), HOPELESS * context.to_beat
    risks, best = [sum(fold.held_out_loss() for fold in by_fold) / total], 0
    with Workers(context.n_jobs, at_most=len(folds)) as workers:
        # Patience grows with the run, since a long one improves slowly.
        while len(risks) <= min(most, best + 2 + best // 6):
            risks.append(sum(workers.map_locally(_Booster.grow, by_fold)) / total)
            if risks[-1] < risks[best] - 5e-4 * abs(risks[best]):
                best = len(risks) - 1
            context.progress(_BATCH * (len(risks) - 1), _BATCH * most)
            if len(risks) > 5 and risks[-1] ** 3 > ceiling * float(risks[len(risks) // 2]) ** 2:
                break
    for _ in range(best * wants_full):
        full.grow()
    return CrossFitted(full.trees(best), tuple(fold.trees(best) for fold in by_fold))


class _Booster:
    """One fold's trees so far, and their outputs on every row."""

    def __init__(
        self,
        inputs: Floats,
        targets: Floats,
        weights: Floats,
        folds: Folds,
        fold: int | None,
        settings: Boosting,
        seed: int,
    ) -> None:
        trained = folds.trained(fold)
        self.held_out = np.flatnonzero(folds.of_row == fold)
        self.held_out_weights = weights[self.held_out]
        self.weights = trained * (weights / np.median(weights[trained]))
        self.targets, self.settings = np.array(targets, order="C"), settings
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
        from stablegd.estimators.members.tree_growth import grow_trees

        self.batches.append(self._empty(_BATCH))
        grow_trees(
            *(self.bins, self.counts, self.targets, self.weights, self.outputs, self.gains),
            *self.batches[-1],
            *(LOSSES.index(self.settings.loss), self.settings.rate, self.settings.penalty),
            int(self.generator.integers(2**31)),
            k if (k := self.targets.shape[1]) > 1 else None,
        )
        return self.held_out_loss()

    def held_out_loss(self) -> float:
        f, y = self.outputs[self.held_out], self.targets[self.held_out]
        if self.settings.loss == "spread":
            losses: Floats = (f + y * np.exp(-f))[:, 0]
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
