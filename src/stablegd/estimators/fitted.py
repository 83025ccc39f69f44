"""All that a fit leaves behind. An estimator's public attributes are derived from it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stablegd.base.arrays import Floats, Indices
from stablegd.estimators.recipe import Learnt
from stablegd.estimators.sample import Sample
from stablegd.models.losses import Loss
from stablegd.models.two_layer import TwoLayerNet
from stablegd.tables.encoder import Encoder
from stablegd.tables.scaling import NumericScale


@dataclass(frozen=True, eq=False)
class Fitted:
    """The state of a fitted estimator, and the contents of a model file.

    Attributes:
        outputs: (m, k). Each distinct row through the network that never saw it.
        target_scale: A regressor's.
        classes: A classifier's labels, sorted.
        seed: What `random_state` gave.
    """

    encoder: Encoder
    learnt: Learnt
    loss: Loss
    sample: Sample
    outputs: Floats
    target_scale: NumericScale | None
    classes: NDArray[Any] | None
    seed: int

    @property
    def fold_of_row(self) -> Indices:
        """(n,). Which of `learnt.neighbours` never saw each row, as given."""
        return self.sample.folds[self.sample.distinct_of_row]

    def held_out_outputs(self, inputs: Floats) -> Floats:
        """Pass row i of inputs (n, d) through the network that never saw training row i."""
        return outputs_by_fold(self.learnt.neighbours, self.fold_of_row, inputs)

    def held_out_risk(self) -> tuple[float, float]:
        """Return R = Σ wᵢℓᵢ for weights that sum to 1, and its standard error.

        That is the cluster-robust √(G/(G − 1)·Σ_g (Σ_{i∈g} wᵢ(ℓᵢ − R))²), over the G independent
        units. For n distinct rows of equal weight it is the losses' deviation over √n.
        """
        sample, used = self.sample, self.sample.used
        losses = self.loss.value(self.outputs[used], sample.targets[used])
        weights = sample.weights[used] / sample.weights[used].sum()
        risk = float(weights @ losses)
        sums = np.bincount(sample.units[used], weights * (losses - risk))
        return risk, math.sqrt(len(sums) / (len(sums) - 1) * float(sums @ sums))


def outputs_by_fold(networks: Sequence[TwoLayerNet], folds: Indices, inputs: Floats) -> Floats:
    """Pass row i of inputs (n, d) through networks[folds[i]], giving (n, k)."""
    outputs = np.empty((len(inputs), networks[0].n_outputs))
    for fold in np.unique(folds):
        outputs[folds == fold] = networks[fold].layers.predict(inputs[folds == fold])
    return outputs
