"""Models of a transformed table: clipped, on the log scale, or encoded within one fold."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from stablegd.base.arrays import Floats, Indices, Mask
from stablegd.base.weighted import rounded_range, weighted_median
from stablegd.estimators.encoding.encoder import CONSTANT_INPUT
from stablegd.estimators.predictor import CrossFitted, Function, Inputs
from stablegd.estimators.training_set import TrainingSet
from stablegd.heldout.folds import Folds
from stablegd.heldout.indexing import take_rows
from stablegd.heldout.target import NumericScale

# A prediction from the log scale stops at e times the largest target, since it grows so fast.
_HEADROOM = 1.0
# An input stops this many times its training range outside that range.
_REACH = 2.0


@dataclass(frozen=True, eq=False)
class Clipped(Function):
    """f(x) = inner(x clipped to [low, high]), so that one wild cell does limited harm."""

    inner: Function
    low: Floats
    high: Floats

    @classmethod
    def around(cls, inner: Function, inputs: Floats) -> Clipped:
        """Allow inputs well beyond the training rows (m, d), since a trend may go on."""
        low, high = rounded_range(inputs)
        return cls(inner, low - _REACH * (high - low), high + _REACH * (high - low))

    @property
    def parts(self) -> tuple[Function, ...]:
        return (self.inner,)

    def predict(self, inputs: Floats) -> Floats:
        return self.inner.predict(np.clip(inputs, self.low, self.high))

    def predict_swapped(
        self, inputs: Floats, rows: Indices, source_rows: Indices, blocks: list[Inputs]
    ) -> Iterator[Floats]:
        clipped = np.clip(inputs, self.low, self.high)
        return self.inner.predict_swapped(clipped, rows, source_rows, blocks)


@dataclass(frozen=True, eq=False)
class Rescaled(Function):
    """f(x) = centre + spread·inner(x·gain + shift). `gain` and `shift` are (d,)."""

    inner: Function
    gain: Floats
    shift: Floats
    centre: float
    spread: float

    @property
    def parts(self) -> tuple[Function, ...]:
        return (self.inner,)

    def predict(self, inputs: Floats) -> Floats:
        return self.predict_given(inputs, None)

    def predict_given(self, inputs: Floats, given: Any) -> Floats:
        outputs = self.inner.predict_given(inputs * self.gain + self.shift, given)
        return self.centre + self.spread * outputs


@dataclass(frozen=True, eq=False)
class Filled(Function):
    """f(x) = inner(x[kept]), with some inputs set to `fills` (d,) where an indicator is on.

    Each row of `rules` (r, 3) is such an indicator, and the start and stop of the inputs it sets.
    """

    inner: Function
    rules: Indices
    fills: Floats
    kept: Indices

    @property
    def parts(self) -> tuple[Function, ...]:
        return (self.inner,)

    def predict(self, inputs: Floats) -> Floats:
        return self.predict_given(inputs, None)

    def predict_given(self, inputs: Floats, given: Any) -> Floats:
        return self.inner.predict_given(_fill(inputs, self.rules, self.fills)[:, self.kept], given)


@dataclass(frozen=True, eq=False)
class Exponential(Function):
    """f(x) = zero + factor·exp(min(centre + spread·inner(x), top))."""

    inner: Function
    centre: float
    spread: float
    top: float
    factor: float
    zero: float

    @property
    def parts(self) -> tuple[Function, ...]:
        return (self.inner,)

    def predict(self, inputs: Floats) -> Floats:
        return self.undo(self.inner.predict(inputs))

    def predict_swapped(
        self, inputs: Floats, rows: Indices, source_rows: Indices, blocks: list[Inputs]
    ) -> Iterator[Floats]:
        return map(self.undo, self.inner.predict_swapped(inputs, rows, source_rows, blocks))

    def undo(self, outputs: Floats) -> Floats:
        logs = np.minimum(self.centre + self.spread * outputs, self.top)
        return np.asarray(self.zero + self.factor * np.exp(logs))


def on_log_scale(data: TrainingSet) -> tuple[TrainingSet, Callable[[CrossFitted], CrossFitted]]:
    """Return the data with ln y for a target y ≥ 0, and a way to turn its models into models of y.

    If there are zeros, about the least positive target is added first. The exponential of a mean
    logarithm is below the mean, so each fold's model gets a factor, from the other folds' outputs.
    """
    folds, zero = data.folds, data.target.zero
    sizes = data.target.values[:, 0] - zero
    lift = 0.0 if sizes.min() > 0 else float(np.exp2(np.round(np.log2(sizes[sizes > 0].min()))))
    sizes = sizes + lift
    scale = NumericScale.standard(logs := np.log(sizes), data.weights)
    target = replace(data.target, values=scale.apply(logs)[:, None], scale=scale)

    def back(models: CrossFitted) -> CrossFitted:
        held_out = models.predict_held_out(data.inputs, folds.of_row)

        def wrapped(inner: Function, fold: int | None) -> Function:
            top = float(rounded_range(logs[folds.trained(fold)])[1]) + _HEADROOM
            plain = Exponential(inner, scale.centre, scale.spread, top, 1.0, 0.0)
            rows = ~np.isnan(held_out[:, 0]) & folds.trained(fold)
            predicted = data.weights[rows] @ plain.undo(held_out[rows, 0])
            factor = data.weights[rows] @ sizes[rows] / predicted if predicted else 1.0
            return replace(plain, factor=float(factor), zero=zero - lift)

        return models.map(wrapped)

    return replace(data, target=target), back


def encoded_within(
    data: TrainingSet, rows: Mask, folds: Folds
) -> tuple[TrainingSet, Callable[[Function], Function]]:
    """Return some rows, encoded as if there were no others, and a way back for their models."""
    weights, target = data.weights[rows], data.target[rows]
    rules, fills = _fills_within(data, rows)
    inputs = _fill(data.inputs[rows], rules, fills)
    # The encoder sets constants aside. If all are, they stay, since a model needs an input.
    varies = np.ptp(inputs[:, :-1], axis=0) > 0
    kept = np.flatnonzero(np.append(varies | ~varies.any(), True))
    inputs, numeric = inputs[:, kept], data.numeric[kept[:-1]]
    columns = np.unique(data.columns[kept[:-1]], return_inverse=True)[1]
    mean = np.average(inputs[:, :-1], axis=0, weights=weights)
    deviation = np.sqrt(np.average((inputs[:, :-1] - mean) ** 2, axis=0, weights=weights))
    # An indicator's two values are 1 apart, and a number has variance 1, as the encoder makes them.
    unit = np.where(numeric, deviation, np.ptp(inputs[:, :-1], axis=0))
    gain = np.divide(1, unit, np.zeros_like(unit), where=varies.any() & (unit > 0))
    gain /= np.linalg.norm(gain * deviation) or 1.0
    gain, shift = np.append(gain, 0), np.append(-mean * gain, CONSTANT_INPUT)
    centre, spread = 0.0, 1.0
    if target.scale is not None:
        sizes = target.values - target.zero
        scale = NumericScale.standard(sizes[:, 0], weights)
        centre, spread = target.zero + scale.centre, scale.spread
        target = replace(target, values=scale.apply(sizes), scale=scale)

    def back(inner: Function) -> Function:
        return Filled(Rescaled(inner, gain, shift, centre, spread), rules, fills, kept)

    given = None if data.given is None else take_rows(data.given, np.flatnonzero(rows))
    return TrainingSet(inputs * gain + shift, columns, numeric, target, weights, folds, given), back


def _fills_within(data: TrainingSet, rows: Mask) -> tuple[Indices, Floats]:
    """Return `Filled`'s rules and fills, as an encoder of these rows alone would have them.

    A missing number is their median, and a category that they lack is their average category.
    """
    inputs, weights = data.inputs[rows], data.weights[rows]
    rules, fills = [], np.average(inputs, axis=0, weights=weights)
    edges = np.flatnonzero(np.diff(data.columns, prepend=-1, append=-1))
    for start, stop in pairwise(edges):
        # Indicators are centred, so one that is on is above 0.
        on = inputs[:, start:stop] > 0
        if not data.numeric[start] and stop - start > 1:
            rules += [(start + absent, start, stop) for absent in np.flatnonzero(~on.any(axis=0))]
        elif stop - start > 1 and not data.numeric[start + 1] and (present := ~on[:, 1]).any():
            fills[start] = weighted_median(inputs[present, start], weights[present])
            rules.append((start + 1, start, start + 1))
    return np.array(rules, np.intp).reshape(-1, 3), fills


def _fill(inputs: Floats, rules: Indices, fills: Floats) -> Floats:
    filled = inputs.copy()
    for indicator, start, stop in rules:
        filled[inputs[:, indicator] > 0, start:stop] = fills[start:stop]
    return filled
