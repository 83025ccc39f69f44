"""All that intervals, suspects, importance and the report see of a trained model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from stablegd.base.arrays import Floats, Indices
from stablegd.heldout.indexing import take_rows

# Called with a stage's name, the work done, and the work in all (None if unknown).
StageProgress = Callable[[str, int, int | None], None]
# Some of the inputs: those of one column, or of several.
Inputs = slice | Indices


class Stage(str):
    """A stage's name, which also knows the shares of the whole fit at which it starts and ends."""

    start: float
    end: float

    def __new__(cls, name: str, start: float = 0.0, end: float = 1.0) -> Self:
        stage = super().__new__(cls, name)
        stage.start, stage.end = start, end
        return stage

    def part(self, name: str, start: float, end: float) -> Stage:
        """Return the stage that runs between two shares of this one."""
        length = self.end - self.start
        return Stage(name, self.start + start * length, self.start + end * length)


@dataclass(frozen=True)
class CandidateResult:
    """One network that was tried, with its lowest held-out risk and the step of that."""

    name: str
    weight_decay: float
    held_out_risk: float
    best_step: int


@dataclass(frozen=True)
class MemberResult:
    """One member of the blend.

    Attributes:
        name: Such as "boosted trees".
        weight: Its share of the blend, from 0 to 1.
        held_out_risk: Its own measured risk, on the blend's folds.
    """

    name: str
    weight: float
    held_out_risk: float


@dataclass(frozen=True, eq=False)
class SearchResult:
    """What was tried.

    Attributes:
        candidates: The networks, the best first.
        width: The leading network's, like the two risks at every step.
        members: The heaviest first. One that was dropped early is not listed.
        log_scale: Whether the kernels and trees model the logarithm of the target.
    """

    candidates: tuple[CandidateResult, ...]
    width: int
    train_risk: Floats
    held_out_risk: Floats
    members: tuple[MemberResult, ...]
    log_scale: bool = False

    @property
    def best(self) -> CandidateResult:
        return self.candidates[0]

    @property
    def leading(self) -> MemberResult:
        """The best network as a member. The risks by step are its own, and not the blend's."""
        return next(one for one in self.members if one.name == f"{self.best.name} network")


class Function(ABC):
    """One trained model, from encoded inputs (n, d) to outputs (n, k) on the scale of the loss."""

    # Whether it is a user's member
    takes_given = False

    @property
    def parts(self) -> tuple[Function, ...]:
        """The models that this one is made of."""
        return ()

    @property
    def cost(self) -> int:
        """The work of predicting one row, counted in neurons. It sets the number of shuffles."""
        return max(1, sum(part.cost for part in self.parts))

    @abstractmethod
    def predict(self, inputs: Floats) -> Floats: ...

    def predict_given(self, inputs: Floats, given: Any) -> Floats:
        """Predict real rows. `given` is the same rows as the user gave them, for their members."""
        return self.predict(inputs)

    def predict_swapped(
        self, inputs: Floats, rows: Indices, source_rows: Indices, blocks: list[Inputs]
    ) -> Iterator[Floats]:
        """For each block of inputs, predict `rows` (r,) with that block from `source_rows` (s, r).

        Each result is (s, r, k). A subclass may override this with something faster.
        """
        own = inputs[rows]
        swapped, others = np.tile(own, (len(source_rows), 1, 1)), inputs[source_rows]
        for block in blocks:
            swapped[..., block] = others[..., block]
            yield self.predict(swapped.reshape(source_rows.size, -1)).reshape(
                *source_rows.shape, -1
            )
            swapped[..., block] = own[:, block]


@dataclass(frozen=True, eq=False)
class CrossFitted:
    """A model of all training rows, and for each fold the same model learnt without that fold."""

    full: Function
    by_fold: tuple[Function, ...]

    @property
    def n_folds(self) -> int:
        """Folds are numbered from 0 to one below this."""
        return len(self.by_fold)

    def map(self, wrap: Callable[[Function, int | None], Function]) -> CrossFitted:
        """Apply wrap(model, fold) to each model. The fold of the model of all rows is None."""
        by_fold = tuple(wrap(model, fold) for fold, model in enumerate(self.by_fold))
        return CrossFitted(wrap(self.full, None), by_fold)

    def predict(self, inputs: Floats, fold: int | None = None, given: Any = None) -> Floats:
        """Predict by the model that never saw `fold`, or by that of all rows."""
        return (self.full if fold is None else self.by_fold[fold]).predict_given(inputs, given)

    def predict_held_out(self, inputs: Floats, folds: Indices, given: Any = None) -> Floats:
        """Predict row i by the model that never saw folds[i], or NaN if there is no such model."""
        outputs = None
        for fold in np.unique(folds[(folds >= 0) & (folds < self.n_folds)]):
            rows = np.flatnonzero(folds == fold)
            found = self.predict(
                inputs[rows], fold, None if given is None else take_rows(given, rows)
            )
            outputs = np.full((len(inputs), found.shape[1]), np.nan) if outputs is None else outputs
            outputs[rows] = found
        return np.nan * self.predict(inputs, None, given) if outputs is None else outputs


@dataclass(frozen=True, eq=False)
class Predictor(CrossFitted):
    """The models that a fit kept, and how it chose them."""

    search: SearchResult

    @property
    def cost(self) -> int:
        return self.full.cost
