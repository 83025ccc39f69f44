"""Two-layer networks as a predictor: train a few candidates, and keep the best on held-out rows."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np

from stablegd.base.arrays import Floats, Indices, choose
from stablegd.estimators.folds import Sample
from stablegd.estimators.predictor import CandidateResult, Predictor, SearchResult
from stablegd.estimators.target import Target
from stablegd.models.activations import ACTIVATIONS
from stablegd.models.two_layer import TwoLayerNet
from stablegd.training.neighbours import LeaveGroupOut
from stablegd.training.train import train

# Called with a stage's name, the work done, and the work in all (None if unknown).
StageProgress = Callable[[str, int, int | None], None]

_PATIENCE = 200


@dataclass(frozen=True, eq=False)
class Networks(Predictor):
    """One network that was trained on all rows, and one without each fold."""

    full: TwoLayerNet
    by_fold: tuple[TwoLayerNet, ...]
    search: SearchResult

    @property
    def n_folds(self) -> int:
        return len(self.by_fold)

    @property
    def cost(self) -> int:
        return self.full.width

    def predict(self, inputs: Floats, fold: int | None = None) -> Floats:
        return (self.full if fold is None else self.by_fold[fold]).layers.predict(inputs)

    def predict_swapped(
        self, inputs: Floats, fold: int, rows: Indices, donors: Indices, blocks: Iterable[slice]
    ) -> Iterator[Floats]:
        # Only one block changes, so a wide table costs no more for each column than a thin one.
        net = self.by_fold[fold].layers
        sums = inputs[rows] @ net.hidden.T
        for block in blocks:
            change = (inputs[donors, block] - inputs[rows, block]) @ net.hidden[:, block].T
            yield net.scale * (net.activation.value(sums + change) @ net.output)


@dataclass(frozen=True)
class Hyperparameters:
    """The settings that the user can fix. "auto" leaves one to the held-out risk."""

    width: int
    activation: str
    weight_decay: float | Literal["auto"]
    max_steps: int
    seed: int
    n_jobs: int | None


@dataclass(frozen=True)
class _Candidate:
    """One way to start and train a network.

    Attributes:
        input_gain: Inputs are multiplied by this in training, which makes the hidden layer learn
            faster than the output layer.
        initial_scale: The spread of a neuron's sum at the start, on a row of length 1.
        output_size: The size of each output weight at the start.
        decay: The weight decay, times the number of rows.
    """

    name: str
    activation: str
    input_gain: float
    initial_scale: float
    output_size: float = 1.0
    decay: float = 0.0
    width: int | None = None


_BOUNDED = _Candidate("tanh", "tanh", input_gain=1.75, initial_scale=1.5, decay=0.003)
_UNBOUNDED = _Candidate("gelu", "gelu", input_gain=3.0, initial_scale=1.0)
# Large output weights keep every sum tiny, where tanh is a straight line. So a table that is simply
# linear gets the fit that it deserves, for little extra time.
_LINEAR = _Candidate(
    "linear", "tanh", input_gain=1.0, initial_scale=0.001, output_size=50.0, width=8
)


def train_networks(
    inputs: Floats,
    target: Target,
    sample: Sample,
    settings: Hyperparameters,
    progress: StageProgress,
    checkpoint_folder: Path | None,
) -> Networks:
    """Train on the sample's inputs (m, d), whose last column is the constant.

    Each candidate has its own subfolder of `checkpoint_folder`.
    """
    used, tried = sample.used, []
    inputs, targets = inputs[used], target.values[used]
    for candidate in _candidates(settings, target):
        start = TwoLayerNet.random(
            inputs.shape[1],
            candidate.width or settings.width,
            settings.seed,
            n_outputs=targets.shape[1],
        )
        gain, decay = candidate.input_gain, settings.weight_decay
        hidden = start.hidden * (candidate.initial_scale / gain)
        run = train(
            TwoLayerNet(
                hidden, start.output * candidate.output_size, candidate.activation, trained="both"
            ),
            inputs * gain,
            targets,
            target.loss,
            "auto",
            settings.max_steps,
            LeaveGroupOut(sample.folds[used]),
            momentum="auto",
            weight_decay=candidate.decay / len(inputs) if decay == "auto" else decay,
            sample_weight=sample.weights[used],
            patience=_PATIENCE,
            checkpoints=[],
            keep_neighbours=True,
            dtype="float32",
            n_jobs=settings.n_jobs,
            progress=partial(progress, f"Training ({candidate.name})"),
            checkpoint_folder=checkpoint_folder and checkpoint_folder / candidate.name,
        )
        assert run.best_model is not None
        assert run.best_neighbours is not None
        assert run.held_out_risk is not None
        # The gain moves into the hidden weights, so that the networks take plain inputs.
        full, *by_fold = (
            TwoLayerNet(net.hidden * gain, net.output, net.activation, trained="both")
            for net in (run.best_model, *run.best_neighbours)
        )
        risks, best = run.held_out_risk, int(np.argmin(run.held_out_risk))
        result = CandidateResult(candidate.name, run.weight_decay, float(risks[best]), best)
        search = SearchResult((result,), full.width, run.train_risk, risks)
        tried.append(Networks(full, tuple(by_fold), search))
    tried.sort(key=lambda networks: networks.search.best.held_out_risk)
    results = tuple(networks.search.best for networks in tried)
    return replace(tried[0], search=replace(tried[0].search, candidates=results))


def _candidates(settings: Hyperparameters, target: Target) -> list[_Candidate]:
    # A boundary between classes gains from sharper bends than a smooth target does.
    unbounded = _UNBOUNDED if target.classes is None else replace(_UNBOUNDED, initial_scale=3.0)
    names = {name: name for name in ("auto", *ACTIVATIONS)}
    name = choose(settings.activation, names, "activation")
    if name == "auto":
        return [_BOUNDED, unbounded, _LINEAR]
    like = unbounded if math.isinf(ACTIVATIONS[name].max_value) else _BOUNDED
    return [replace(like, name=name, activation=name)]
