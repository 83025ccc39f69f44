"""Two-layer networks, each stopped at the step where its neighbours' held-out risk is lowest."""

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from stablegd.base.arrays import Floats, Indices, choose
from stablegd.base.errors import DuplicateRowsWarning, StepSizeWarning
from stablegd.base.threads import single_threaded_blas
from stablegd.estimators.folds import TrainingSet
from stablegd.estimators.predictor import (
    CandidateResult,
    Function,
    Inputs,
    MemberResult,
    Predictor,
    SearchResult,
    Stage,
    StageProgress,
)
from stablegd.estimators.target import Target
from stablegd.models.activations import ACTIVATIONS
from stablegd.models.two_layer import TwoLayerNet
from stablegd.training.run import Run
from stablegd.training.train import train

_PATIENCE = 200
# In a blend, a network must show at each of these steps that it may yet be of use.
_REVIEWS = (100, 300, 800)


@dataclass(frozen=True, eq=False)
class Network(Function):
    net: TwoLayerNet

    @property
    def cost(self) -> int:
        return self.net.width

    def predict(self, inputs: Floats) -> Floats:
        return self.net.layers.predict(inputs)

    def predict_swapped(
        self, inputs: Floats, rows: Indices, donors: Indices, blocks: list[Inputs]
    ) -> Iterator[Floats]:
        # Only one block changes, so a wide table costs no more for each column than a thin one.
        net, own, others = self.net.layers, inputs[rows], inputs[donors]
        sums = own @ net.hidden.T
        for block in blocks:
            change = (others[..., block] - own[:, block]) @ net.hidden[:, block].T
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
class Candidate:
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

    @property
    def title(self) -> str:
        return f"{self.name} network"


_BOUNDED = Candidate("tanh", "tanh", input_gain=1.75, initial_scale=1.5, decay=0.003)
_UNBOUNDED = Candidate("gelu", "gelu", input_gain=3.0, initial_scale=1.0)
# Large output weights keep every sum tiny, where tanh is a straight line. So a table that is simply
# linear gets the fit that it deserves, for little extra time.
_LINEAR = Candidate(
    "linear", "tanh", input_gain=1.0, initial_scale=0.001, output_size=50.0, width=8
)


def train_network(
    candidate: Candidate,
    data: TrainingSet,
    settings: Hyperparameters,
    stage: Stage,
    progress: StageProgress,
    checkpoint_folder: Path | None,
    to_beat: float | None = None,
) -> Predictor:
    """Train one network and its neighbours, with checkpoints in a subfolder of its own.

    With `to_beat`, the risk of the blend's best member, a hopeless network is stopped early.
    """
    inputs, targets = data.inputs * candidate.input_gain, data.target.values
    width, name = candidate.width or settings.width, candidate.name
    start = TwoLayerNet.random(inputs.shape[1], width, settings.seed, n_outputs=targets.shape[1])
    hidden = start.hidden * (candidate.initial_scale / candidate.input_gain)
    decay = settings.weight_decay
    decay = candidate.decay / len(inputs) if decay == "auto" else decay
    basis, untouched = None, 0.0
    if to_beat is not None and decay == 0 and inputs.shape[1] > 1.5 * len(inputs):
        # Descent moves the hidden weights only within the rows' span, so train in a basis of it.
        with single_threaded_blas():
            basis = np.linalg.qr(inputs.T)[0]
            untouched = hidden - hidden @ basis @ basis.T
            inputs, hidden, name = inputs @ basis, hidden @ basis, f"{name}-span"
    # A narrow network costs too little to be worth stopping.
    reviews = () if to_beat is None or candidate.width else _REVIEWS
    first, *later = [*(step for step in reviews if step < settings.max_steps), settings.max_steps]

    def folder(steps: int) -> Path | None:
        subfolder = name if steps == settings.max_steps else f"{name}-{steps}"
        return checkpoint_folder and checkpoint_folder / subfolder

    def report(done: int, total: int) -> None:
        progress(stage, done, settings.max_steps)

    with warnings.catch_warnings():
        # The estimator warns of copies itself, and a step that went too far is never the one kept.
        warnings.simplefilter("ignore", DuplicateRowsWarning)
        warnings.simplefilter("ignore", StepSizeWarning)
        run = train(
            TwoLayerNet(
                hidden, start.output * candidate.output_size, candidate.activation, trained="both"
            ),
            inputs,
            targets,
            data.target.loss,
            "auto",
            first,
            data.sample.neighbours,
            momentum="auto",
            weight_decay=decay,
            sample_weight=data.sample.weights,
            patience=_PATIENCE,
            checkpoints=[],
            keep_neighbours=True,
            dtype="float32",
            n_jobs=settings.n_jobs,
            progress=report,
            checkpoint_folder=folder(first),
        )
        for steps in later:
            if run.stop_reason != "completed" or not _may_reach(run, to_beat):
                break
            run = run.resume(
                steps, n_jobs=settings.n_jobs, progress=report, checkpoint_folder=folder(steps)
            )
    assert run.best_model is not None
    assert run.best_neighbours is not None
    assert run.held_out_risk is not None

    def on_plain_inputs(net: TwoLayerNet) -> Network:
        with single_threaded_blas():
            weights = net.hidden if basis is None else net.hidden @ basis.T + untouched
        weights = weights * candidate.input_gain
        return Network(TwoLayerNet(weights, net.output, net.activation, trained="both"))

    full, *by_fold = map(on_plain_inputs, (run.best_model, *run.best_neighbours))
    risks, best = run.held_out_risk, int(np.argmin(run.held_out_risk))
    result = CandidateResult(candidate.name, run.weight_decay, float(risks[best]), best)
    alone = MemberResult(candidate.title, 1.0, result.held_out_risk)
    search = SearchResult((result,), width, run.train_risk, risks, (alone,))
    return Predictor(full, tuple(by_fold), search)


def _may_reach(run: Run[TwoLayerNet], to_beat: float | None) -> bool:
    """Say whether two more doublings of the steps would do, if each gained as much as the last."""
    assert run.held_out_risk is not None
    half, now = run.held_out_risk[: run.steps // 2].min(), run.held_out_risk.min()
    return to_beat is None or bool(now < half and now**3 < 1.1 * to_beat * half**2)


def candidates(settings: Hyperparameters, target: Target) -> list[Candidate]:
    """Return the networks of the blend, or the one that the settings name."""
    # A boundary between classes gains from sharper bends than a smooth target does.
    unbounded = _UNBOUNDED if target.classes is None else replace(_UNBOUNDED, initial_scale=3.0)
    names = {name: name for name in ("auto", *ACTIVATIONS)}
    name = choose(settings.activation, names, "activation")
    if name == "auto":
        return [_LINEAR, unbounded]
    like = unbounded if math.isinf(ACTIVATIONS[name].max_value) else _BOUNDED
    return [replace(like, name=name, activation=name)]
