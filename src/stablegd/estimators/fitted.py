"""What a fit leaves behind."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stablegd.base.arrays import Floats, Indices, Mask
from stablegd.base.errors import Notice
from stablegd.estimators.encoding.encoder import Encoder
from stablegd.estimators.predictor import Function, Predictor
from stablegd.heldout.conformal import Scores
from stablegd.heldout.folds import Folds
from stablegd.heldout.target import Target

# A class with fewer distinct rows is not expected to have been learnt.
MIN_CLASS_ROWS = 5


@dataclass(frozen=True, eq=False)
class Fitted:
    """The state of a fitted estimator with its rows, and a model file's contents with `rows=True`.

    Attributes:
        distinct_of_row: (n,). Which of the m distinct rows each given row is.
        target: That of the distinct rows, which `folds` splits.
        weights: (m,). The sum over each row's copies. A row with none takes no part.
        outputs: (m, k). Each row through the model that never saw it, or NaN if none is.
        seed: What `random_state` gave.
        spread: Gives ln σ from the inputs, with the output in place of the constant. None for
            classes, and for a model from a file of format 1.
        spreads: (m,). Each row's σ, by a model that never saw it. 1 if there is no such model.
        refitted: Whether each fold's model is a whole fit of its own.
        measured: For the column that gives the sites, the error that an unseen one adds. For that
            of the time, what each deviation past the last adds. None for a model from a file
            of format 1 or 2, which keeps the intervals and sets that it was saved with.
        structure: The sentence on the groups, sites or drift that were found, if any were.
    """

    encoder: Encoder
    distinct_of_row: Indices
    target: Target
    weights: Floats
    folds: Folds
    predictor: Predictor
    outputs: Floats
    seed: int
    spread: Function | None
    spreads: Floats
    refitted: bool = False
    measured: Mapping[str, float] | None = None
    structure: tuple[Notice, ...] = ()

    @property
    def used(self) -> Mask:
        """(m,). The rows that have weight."""
        return self.weights > 0

    @property
    def scored(self) -> Mask:
        """(m,). The rows that have weight, and a held-out prediction."""
        return self.used & self.folds.tested

    @property
    def residuals(self) -> Floats:
        """(m,). A standardised number less its held-out output."""
        return np.asarray(self.target.values[:, 0] - self.outputs[:, 0])

    @cached_property
    def scores(self) -> tuple[Scores, ...]:
        """The held-out |y − f|/σ, or for each class −ln of the probability that its rows got."""
        rows, target = self.scored, self.target
        values: Floats
        if target.classes is None:
            values, strata = np.abs(self.residuals) / self.spreads, [rows]
        else:
            given = target.class_numbers
            values = -target.log_probabilities(self.outputs)[np.arange(len(given)), given]
            strata = [rows & (given == place) for place in range(len(target.classes))]
        if self.measured is None:
            return (Scores(values[rows], self.weights[rows], int(rows.sum()), int(rows.sum())),)
        # The errors within a window of time go together, as those within a group do.
        units = self.folds.of_row if any(map(len, self.folds.unused)) else self.folds.units
        return tuple(
            Scores(values[own], self.weights[own], int(own.sum()), len(set(units[own]))).binned()
            for own in strata
        )

    @property
    def limits(self) -> tuple[float | None, float | None]:
        """The least and the greatest output that a number's intervals reach."""
        target, weights = self.target[self.used], self.weights[self.used]
        if self.measured is None:
            return target.zero if target.is_skewed(weights) else None, None
        return target.limits(weights)


def unlearnt_classes(target: Target, folds: Folds, used: Mask) -> Mask:
    """Mark the classes that have too few distinct rows, or that lie wholly within one fold."""
    codes = target.class_numbers[used]
    classes_by_fold = np.unique(np.column_stack([codes, folds.of_row[used]]), axis=0)[:, 0]
    return np.asarray((np.bincount(codes) < MIN_CLASS_ROWS) | (np.bincount(classes_by_fold) < 2))
