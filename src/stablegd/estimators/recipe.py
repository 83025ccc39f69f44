"""How an estimator trains: a very few settings, and the one with the lowest held-out risk wins."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np

from stablegd.base.arrays import Floats, choose
from stablegd.models.activations import ACTIVATIONS
from stablegd.models.two_layer import TwoLayerNet
from stablegd.training.neighbours import Neighbours
from stablegd.training.run import Run
from stablegd.training.train import train

# Called with a stage's name, the work done, and the work in all (None if unknown).
StageProgress = Callable[[str, int, int | None], None]

DEFAULT_WIDTH = 256
DEFAULT_STEPS = 2000
_PATIENCE = 200


@dataclass(frozen=True)
class _Setting:
    """One way to start and train a network.

    Attributes:
        input_gain: Inputs are multiplied by this in training, which makes the hidden layer learn
            faster than the output layer.
        reach: The spread of a neuron's sum at the start, on a row of length 1.
        output_size: The size of each output weight at the start.
        decay: The weight decay, times the number of rows.
    """

    name: str
    activation: str
    input_gain: float
    reach: float
    output_size: float = 1.0
    decay: float = 0.0
    width: int | None = None


_BOUNDED = _Setting("tanh", "tanh", input_gain=1.75, reach=1.5, decay=0.003)
_UNBOUNDED = _Setting("gelu", "gelu", input_gain=3.0, reach=1.0)
# Large output weights keep every sum tiny, where tanh is a straight line. So a table that is simply
# linear gets the fit that it deserves, for little extra time.
_LINEAR = _Setting("linear", "tanh", input_gain=1.0, reach=0.001, output_size=50.0, width=8)


@dataclass(frozen=True)
class Recipe:
    """The settings that the user can fix. "auto" leaves one to the held-out risk."""

    width: int = DEFAULT_WIDTH
    activation: str = "auto"
    weight_decay: float | Literal["auto"] = "auto"
    max_steps: int = DEFAULT_STEPS
    seed: int = 0
    n_jobs: int | None = None


@dataclass(frozen=True)
class Trial:
    """One setting, with its lowest held-out risk and the step of that."""

    activation: str
    weight_decay: float
    held_out_risk: float
    best_step: int


@dataclass(frozen=True, eq=False)
class Learnt:
    """The winning setting's networks at its best step, and its risks at every step.

    Attributes:
        neighbours: One network for each entry of the scheme's `left_out`, in that order.
        trials: Every setting that was tried, the winner first.
    """

    model: TwoLayerNet
    neighbours: tuple[TwoLayerNet, ...]
    train_risk: Floats
    held_out_risk: Floats
    trials: tuple[Trial, ...]


def learn(
    inputs: Floats,
    targets: Floats,
    weights: Floats,
    loss: str,
    neighbours: Neighbours,
    recipe: Recipe,
    progress: StageProgress,
    checkpoint_folder: Path | None = None,
) -> Learnt:
    """Train on encoded inputs (n, d), whose last column is the constant, and targets (n, k).

    The loss is "squared" on a standardised target, "logistic" on ±1, or "softmax" on indicators.
    Each setting has its own subfolder of `checkpoint_folder`.
    """
    tried = []
    for setting in _settings(recipe, loss):
        start = TwoLayerNet.random(
            inputs.shape[1], setting.width or recipe.width, recipe.seed, n_outputs=targets.shape[1]
        )
        hidden = start.hidden * (setting.reach / setting.input_gain)
        output = start.output * setting.output_size
        decay = recipe.weight_decay
        run = train(
            TwoLayerNet(hidden, output, setting.activation, trained="both"),
            inputs * setting.input_gain,
            targets,
            loss,
            "auto",
            recipe.max_steps,
            neighbours,
            momentum="auto",
            weight_decay=setting.decay / len(inputs) if decay == "auto" else decay,
            sample_weight=weights,
            patience=_PATIENCE,
            checkpoints=[],
            keep_neighbours=True,
            dtype="float32",
            n_jobs=recipe.n_jobs,
            progress=partial(progress, f"Training ({setting.name})"),
            checkpoint_folder=checkpoint_folder and checkpoint_folder / setting.name,
        )
        tried.append(_outcome(run, setting))
    tried.sort(key=lambda learnt: learnt.trials[0].held_out_risk)
    return replace(tried[0], trials=tuple(learnt.trials[0] for learnt in tried))


def _settings(recipe: Recipe, loss: str) -> list[_Setting]:
    # A boundary between classes gains from sharper bends than a smooth target does.
    unbounded = _UNBOUNDED if loss == "squared" else replace(_UNBOUNDED, reach=3.0)
    name = choose(recipe.activation, {name: name for name in ("auto", *ACTIVATIONS)}, "activation")
    if name == "auto":
        return [_BOUNDED, unbounded, _LINEAR]
    like = unbounded if math.isinf(ACTIVATIONS[name].max_value) else _BOUNDED
    return [replace(like, name=name, activation=name)]


def _outcome(run: Run[TwoLayerNet], setting: _Setting) -> Learnt:
    """Move the input gain into the hidden weights, so that the networks take plain inputs."""
    assert run.best_model is not None
    assert run.best_neighbours is not None
    assert run.held_out_risk is not None
    model, *neighbours = (
        TwoLayerNet(net.hidden * setting.input_gain, net.output, net.activation, trained="both")
        for net in (run.best_model, *run.best_neighbours)
    )
    best = int(np.argmin(run.held_out_risk))
    trial = Trial(setting.name, run.weight_decay, float(run.held_out_risk[best]), best)
    return Learnt(model, tuple(neighbours), run.train_risk, run.held_out_risk, (trial,))
