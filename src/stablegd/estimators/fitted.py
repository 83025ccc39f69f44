"""What a fit leaves behind, and the model of how large its errors are."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from stablegd.base.arrays import Floats
from stablegd.estimators.blend import Blend
from stablegd.estimators.encoder import Encoder
from stablegd.estimators.folds import Sample
from stablegd.estimators.predictor import Function, Predictor
from stablegd.estimators.target import Score, Target
from stablegd.estimators.trees import Boosting, boost
from stablegd.training.workers import Workers

# On the standardised target. Smaller residuals are rounding error.
LEAST_SPREAD = 1e-6
_FOLDS = 10


@dataclass(frozen=True, eq=False)
class Fitted:
    """The state of a fitted estimator, and the contents of a model file.

    Attributes:
        target: That of the sample's m distinct rows.
        outputs: (m, k). Each of them through the model that never saw it, or NaN if none is.
        seed: What `random_state` gave.
        spread: Gives ln σ from the inputs, with the output in place of the constant. None for
            classes, and for a model from a file of format 1.
        spreads: (m,). Each row's σ, by a model that never saw it. 1 if there is no such model.
        refitted: Whether each fold's model is a whole fit of its own.
    """

    encoder: Encoder
    sample: Sample
    target: Target
    predictor: Predictor
    outputs: Floats
    seed: int
    spread: Function | None
    spreads: Floats
    refitted: bool = False

    @property
    def residuals(self) -> Floats:
        """(m,). A standardised number less its held-out output."""
        return np.asarray(self.target.values[:, 0] - self.outputs[:, 0])

    @property
    def score(self) -> Score:
        """The weighted score of the held-out outputs."""
        sample, rows = self.sample, self.sample.scored
        return self.target[rows].score(self.outputs[rows], sample.units[rows], sample.weights[rows])


def fit_spread(
    inputs: Floats, target: Target, outputs: Floats, sample: Sample, seed: int, n_jobs: int | None
) -> tuple[Function, Floats]:
    """Model σ(x) = E|y − f(x)| by small trees on the inputs and on f, from held-out residuals.

    Returns:
        The model of ln σ, and each row's σ (m,) by the trees that never saw it. Where the noise is
        even, no tree lowers the held-out loss, and σ is a constant.
    """
    rows, features = sample.scored, np.hstack([inputs[:, :-1], outputs])
    sizes = np.maximum(np.abs(target.values - outputs)[rows], LEAST_SPREAD)
    spreads = np.full(len(inputs), np.nan)
    if len(sizes) < 2:
        return Blend((), np.empty(0), np.log(sizes[0])), np.full(len(inputs), sizes[0, 0])
    folds = sample.subset(rows).in_folds(target[rows], _FOLDS, seed)
    with Workers(n_jobs, at_most=folds.n_folds) as workers:
        settings = Boosting("spread", depth=2, rate=0.03, penalty=20.0)
        models = boost(features[rows], sizes, folds, settings, seed, workers)
    # No model saw a row without weight.
    others = ~rows & (sample.folds >= 0)
    spreads[rows] = np.exp(models.predict_held_out(features[rows], folds.folds)[:, 0])
    spreads[others] = np.exp(models.predict(features[others])[:, 0])
    return models.full, spreads
