"""All that intervals, suspects, importance and the report see of a trained model."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from stablegd.base.arrays import Floats, Indices


@dataclass(frozen=True)
class CandidateResult:
    """One model that was tried, with its lowest held-out risk and the step of that."""

    name: str
    weight_decay: float
    held_out_risk: float
    best_step: int


@dataclass(frozen=True, eq=False)
class SearchResult:
    """What was tried, the best first, and the leading network's width and risks at every step."""

    candidates: tuple[CandidateResult, ...]
    width: int
    train_risk: Floats
    held_out_risk: Floats

    @property
    def best(self) -> CandidateResult:
        return self.candidates[0]


class Predictor(ABC):
    """A model of all training rows, and for each fold the same model learnt without that fold.

    It takes encoded inputs (n, d), and gives outputs (n, k) on the scale of the loss.
    """

    search: SearchResult

    @property
    @abstractmethod
    def n_folds(self) -> int:
        """Folds are numbered from 0 to one below this."""

    @property
    @abstractmethod
    def cost(self) -> int:
        """The work of predicting one row, counted in neurons. It sets the number of shuffles."""

    @abstractmethod
    def predict(self, inputs: Floats, fold: int | None = None) -> Floats:
        """Predict by the model that never saw `fold`, or by that of all rows."""

    def predict_held_out(self, inputs: Floats, folds: Indices) -> Floats:
        """Predict row i by the model that never saw folds[i]."""
        by_fold = [self.predict(inputs[folds == fold], fold) for fold in np.unique(folds)]
        outputs = np.empty((len(inputs), by_fold[0].shape[1]))
        outputs[np.argsort(folds, kind="stable")] = np.concatenate(by_fold)
        return outputs

    def predict_swapped(
        self, inputs: Floats, fold: int, rows: Indices, donors: Indices, blocks: Iterable[slice]
    ) -> Iterator[Floats]:
        """For each block of inputs, predict `rows` (r,) with that block from `donors` (s, r).

        Each result is (s, r, k). A subclass may override this with something faster.
        """
        for block in blocks:
            swapped = np.tile(inputs[rows], (len(donors), 1))
            swapped[:, block] = inputs[donors.ravel(), block]
            yield self.predict(swapped, fold).reshape(*donors.shape, -1)
