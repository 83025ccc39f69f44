"""Weigh models by their held-out outputs, which is stacking (Breiman 1996)."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np
from scipy import optimize

from stablegd.base.arrays import Floats, Indices, Mask
from stablegd.estimators.predictor import CrossFitted, Function, Inputs
from stablegd.estimators.training_set import TrainingSet

# The pull towards weights that follow each member's own risk, worth about this many rows.
_PULL = 20.0
# A member with less than this share of the weight is not worth keeping.
_LEAST_SHARE = 0.01


@dataclass(frozen=True, eq=False)
class Blend(Function):
    """f(x) = offset + Σⱼ weightsⱼ·membersⱼ(x), within `floor` and `ceiling` if there are any."""

    members: tuple[Function, ...]
    weights: Floats
    offset: Floats
    floor: float | None = None
    ceiling: float | None = None

    @property
    def parts(self) -> tuple[Function, ...]:
        return self.members

    def predict(self, inputs: Floats) -> Floats:
        return self.predict_given(inputs, None)

    def predict_given(self, inputs: Floats, given: Any) -> Floats:
        """Without `given`, as for made-up inputs, our members take the weight of the user's too."""
        able = np.array([given is not None or not one.takes_given for one in self.members], bool)
        gain = 1.0 if able.all() else self.weights.sum() / self.weights[able].sum()
        pairs = zip(self.members, able, strict=True)
        outputs = [gain * one.predict_given(inputs, given) if can else 0 for one, can in pairs]
        return self._sum(outputs, (len(inputs),))

    def predict_swapped(
        self, inputs: Floats, rows: Indices, source_rows: Indices, blocks: list[Inputs]
    ) -> Iterator[Floats]:
        each = [
            member.predict_swapped(inputs, rows, source_rows, blocks) for member in self.members
        ]
        for _ in blocks:
            yield self._sum([next(outputs) for outputs in each], source_rows.shape)

    def _sum(self, outputs: list[Any], shape: tuple[int, ...]) -> Floats:
        total = np.tile(self.offset, (*shape, 1))
        for weight, output in zip(self.weights, outputs, strict=True):
            total += weight * output
        return total if self.floor is None else total.clip(self.floor, self.ceiling)


def fit_weights(outputs: Floats, data: TrainingSet, rows: Mask) -> tuple[Floats, Floats]:
    """Return weights w ≥ 0 (members,) and an offset (k,), from held-out outputs (members, m, k).

    They minimise the summed loss on `rows`, plus λ·(‖w − v·Σw‖² + (Σw − 1)²/10), where v is in
    proportion to each member's risk to the power −4. The sum is left nearly free, so that noise
    shrinks a number to its mean and logits find their temperature. Only classes get an offset,
    since a number's mean is 0 already.
    """
    count, k, loss = len(outputs), outputs.shape[2], data.target.loss
    if not rows.any():
        return np.full(count, 1 / count), np.zeros(k)
    outputs, y = outputs[:, rows], data.target.values[rows]
    shares = data.weights[rows] / data.weights[rows].sum()
    risks = np.maximum(loss.value(outputs, y) @ shares, 1e-12)
    prior = (risks.min() / risks) ** 4
    prior /= prior.sum()
    # The evidence is the effective number of independent units, with a loss of typical size 1.
    classes, of_units = data.target.classes is not None, np.bincount(data.folds.units[rows], shares)
    weights = shares / (of_units @ of_units) / (0.3 if classes else risks.min())

    def objective(point: Floats) -> tuple[float, Floats]:
        w, offset = point[:count], point[count:]
        f = np.tensordot(w, outputs, 1) + offset
        slopes = loss.first(f, y) * weights[:, None]
        apart, excess = w - prior * w.sum(), w.sum() - 1
        pull = _PULL * (apart @ apart + (excess**2 + offset @ offset) / 10)
        of_w = np.tensordot(outputs, slopes, 2) + 2 * _PULL * (apart - prior @ apart + excess / 10)
        of_offset = slopes.sum(axis=0) + _PULL * offset / 5
        return float(loss.value(f, y) @ weights + pull), np.append(of_w, of_offset)

    start = np.append(prior, np.zeros(k))
    bounds = [(0, None)] * count + [(None, None) if classes else (0, 0)] * k
    point = optimize.minimize(objective, start, jac=True, method="L-BFGS-B", bounds=bounds).x
    return point[:count], point[count:]


def blend(
    members: Sequence[CrossFitted],
    outputs: Floats,
    data: TrainingSet,
) -> tuple[CrossFitted, Floats]:
    """Return the blend and its members' weights. A fold's are learnt without that fold's rows."""
    limits = data.target.limits(data.weights)

    def without(fold: int | None) -> tuple[Blend, Floats]:
        rows = data.folds.tested & data.folds.trained(fold)
        weights, offset = fit_weights(outputs, data, rows)
        kept = weights > _LEAST_SHARE * weights.sum()
        if kept.any() and (weights[~kept] > 0).any():
            weights[kept], offset = fit_weights(outputs[kept], data, rows)
        weights[~kept] = 0
        ours = np.array([not member.full.takes_given for member in members])
        if kept.any() and not weights[ours].any():
            # One of ours stays, to say what a change of the encoded inputs would do.
            best = min(np.flatnonzero(ours), key=lambda place: data.risk(outputs[place]))
            weights[best], kept[best] = 1e-12, True
        chosen = compress(members, kept)
        functions = tuple(m.full if fold is None else m.by_fold[fold] for m in chosen)
        return Blend(functions, weights[kept], offset, *limits), weights

    full, weights = without(None)
    return CrossFitted(full, tuple(without(fold)[0] for fold in range(len(data.folds)))), weights
