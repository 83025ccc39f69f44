"""How an estimator trains: a very few settings, and the one with the lowest held-out risk wins."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

from stablegd.base.arrays import Floats
from stablegd.descent.neighbours import Neighbours
from stablegd.descent.run import Run
from stablegd.descent.training import train
from stablegd.models.two_layer import TwoLayerNet

# Called with a stage's name, the work done, and the work in all (None if unknown).
StageProgress = Callable[[str, int, int | None], None]

DEFAULT_WIDTH = 128
DEFAULT_STEPS = 2000
_PATIENCE = 200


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
) -> Learnt:
    """Train on encoded inputs (n, d), whose last column is the constant, and targets (n, k).

    The loss is "squared" on a standardised target, "logistic" on ±1, or "softmax" on indicators.
    """
    runs: list[tuple[Trial, Run[TwoLayerNet]]] = []
    for activation in ("tanh", "gelu") if recipe.activation == "auto" else (recipe.activation,):
        net = TwoLayerNet.random(
            inputs.shape[1],
            recipe.width,
            recipe.seed,
            activation=activation,
            trained="both",
            n_outputs=targets.shape[1],
        )
        run = train(
            net,
            inputs,
            targets,
            loss,
            "auto",
            recipe.max_steps,
            neighbours,
            momentum="auto",
            weight_decay=0.0 if recipe.weight_decay == "auto" else recipe.weight_decay,
            sample_weight=weights,
            patience=_PATIENCE,
            checkpoints=[],
            keep_neighbours=True,
            dtype="float32",
            n_jobs=recipe.n_jobs,
            progress=partial(progress, f"Training with {activation}"),
        )
        assert run.held_out_risk is not None
        assert run.best_step is not None
        lowest = float(run.held_out_risk[run.best_step])
        runs.append((Trial(net.activation, run.weight_decay, lowest, run.best_step), run))
    runs.sort(key=lambda entry: entry[0].held_out_risk)
    run, trials = runs[0][1], tuple(trial for trial, _ in runs)
    assert run.best_model is not None
    assert run.best_neighbours is not None
    assert run.held_out_risk is not None
    return Learnt(run.best_model, run.best_neighbours, run.train_risk, run.held_out_risk, trials)
