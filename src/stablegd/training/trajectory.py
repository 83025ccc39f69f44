"""A finished run as its parts: the recipe, the full run's history, and the held-out result."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, Generic, Literal, TypeVar

import numpy as np

from stablegd.base.arrays import Floats, Indices
from stablegd.base.errors import InputError
from stablegd.base.weighted import sums_before
from stablegd.heldout.folds import Folds
from stablegd.heldout.result import HeldOut
from stablegd.heldout.schemes import LeaveOneOut, ReplaceOne, Scheme
from stablegd.models.losses import Loss
from stablegd.models.protocol import Model
from stablegd.optim.algorithm import Algorithm
from stablegd.optim.optimizers import GradientDescent
from stablegd.training.facts import Facts
from stablegd.training.recipe import Missing, Recipe

ModelT = TypeVar("ModelT", bound=Model)
StopReason = Literal["completed", "no improvement", "horizon reached", "interrupted"]
_Value = TypeVar("_Value")


@dataclass(frozen=True, eq=False)
class History:
    """What training recorded, by step, by evaluated step and by checkpoint. `Run` explains each."""

    stop_reason: StopReason
    step_sizes: Floats
    step_lengths: Floats
    train_risk: Floats
    test_risk: Floats | None
    largest_slope: Floats
    checkpoints: Indices
    checkpoint_models: tuple[Any, ...]
    best_neighbours: tuple[Any, ...] | None
    mean_squared_distance: Floats | None
    mean_squared_spectral_distance: Floats | None
    mean_squared_output_distance: Floats | None
    pairwise_squared_distance: Floats | None
    pairwise_squared_spectral_distance: Floats | None


class _From(Generic[_Value]):
    """A read-only attribute that is found in one of a run's parts, and is None if the part is."""

    def __init__(self, part: str, name: str = "") -> None:
        self._part, self._name = attrgetter(part), name

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = self._name or name

    def __get__(self, run: object, owner: type | None = None) -> _Value:
        part = None if run is None else self._part(run)
        return None if part is None else getattr(part, self._name)  # type: ignore[return-value]


@dataclass(frozen=True, eq=False, repr=False)
class Trajectory(Generic[ModelT]):
    """All that stability and theory see of a `Run`, which describes these attributes.

    Attributes:
        later: What was measured after training, such as the controls, by name.
    """

    recipe: Recipe
    history: History
    held_out: HeldOut | None
    facts: Facts
    later: dict[str, Any] = field(default_factory=dict)

    X = _From[Floats]("recipe.problem")
    y = _From[Floats]("recipe.problem")
    loss = _From[Loss]("recipe.problem")
    sample_weight = _From[Floats | None]("recipe.problem", "weights")
    neighbours = _From[Scheme | Folds | None]("recipe.problem")
    dtype = _From[str]("recipe.problem.dtype", "name")
    algorithm = _From[Algorithm]("recipe")
    automatic_steps = _From[bool]("recipe.algorithm", "automatic")
    evaluate_every = _From[int]("recipe")

    stop_reason = _From[StopReason]("history")
    step_sizes = _From[Floats]("history")
    step_lengths = _From[Floats]("history")
    train_risk = _From[Floats]("history")
    test_risk = _From[Floats | None]("history")
    largest_slope = _From[Floats]("history")
    checkpoints = _From[Indices]("history")
    checkpoint_models = _From[tuple[Any, ...]]("history")
    best_neighbours = _From[tuple[Any, ...] | None]("history")
    mean_squared_distance = _From[Floats | None]("history")
    mean_squared_spectral_distance = _From[Floats | None]("history")
    mean_squared_output_distance = _From[Floats | None]("history")
    pairwise_squared_distance = _From[Floats | None]("history")
    pairwise_squared_spectral_distance = _From[Floats | None]("history")

    best_step = _From[int | None]("held_out")
    best_model = _From[Any]("held_out", "model")
    held_out_rows = _From[Indices | None]("held_out", "rows")
    held_out_predictions = _From[Floats | None]("held_out", "predictions")
    held_out_risk = _From[Floats | None]("held_out", "risk")
    gap = _From[Floats | None]("held_out")

    @property
    def start(self) -> ModelT:
        """The model at step 0."""
        return self.recipe.problem.start  # type: ignore[return-value]

    @property
    def model(self) -> ModelT:
        """The full run's model at the last step."""
        return self.checkpoint_models[-1]  # type: ignore[no-any-return]

    @property
    def momenta(self) -> Floats | None:
        """(steps,), Nesterov's μ at each step, if `train` was given `momentum`."""
        rule = self.algorithm.optimizer
        used = isinstance(rule, GradientDescent) and rule.momentum
        return rule.momenta(np.arange(self.steps)) if used else None  # type: ignore[union-attr]

    @property
    def weight_decay(self) -> float:
        """As given to `train`. A PyTorch optimiser's own is not shown here."""
        rule = self.algorithm.optimizer
        return rule.weight_decay if isinstance(rule, GradientDescent) else 0.0

    @property
    def steps(self) -> int:
        """The number of steps taken."""
        return len(self.step_sizes)

    @property
    def evaluated_steps(self) -> Indices:
        """0, `evaluate_every`, twice that and so on, and the last step."""
        return np.append(np.arange(0, self.steps, self.evaluate_every), self.steps)

    @property
    def path_length(self) -> Floats:
        """At each checkpoint, the summed lengths of the full run's steps."""
        return sums_before(self.step_lengths)[self.checkpoints]

    @property
    def distance_from_start(self) -> Floats:
        """At each checkpoint, ‖w − w₀‖ of the full run."""
        origin = self.checkpoint_models[0].parameters
        return np.array([np.linalg.norm(m.parameters - origin) for m in self.checkpoint_models])

    @property
    def stability(self) -> Floats | None:
        """At each checkpoint, the mean of ‖w − w′‖² over samples that differ by one replaced row.

        Replace-one neighbours give it directly. So do any two leave-one-out runs, which are
        replace-one neighbours of each other on n − 1 rows. Folds and groups do not.
        """
        return None if self.held_out is None else self.held_out.stability

    @property
    def spectral_stability(self) -> Floats | None:
        """`stability` in the spectral norm of the weight matrix."""
        distances = self.mean_squared_spectral_distance, self.pairwise_squared_spectral_distance
        return replace_one(self.neighbours, *distances)

    def __repr__(self) -> str:
        text = f"Run(steps={self.steps}, stop_reason={self.stop_reason!r}, "
        text += f"last train_risk={self.train_risk[-1]:.4g}"
        if self.held_out_risk is not None and self.best_step is not None:
            text += f", best_step={self.best_step}"
            text += f", best held_out_risk={self.held_out_risk.min():.4g}"
        return text + ")"


def held_out_of(recipe: Recipe, history: History, predictions: Floats, **known: Any) -> HeldOut:
    """Return a run's held-out result, from its predictions and other fields of `HeldOut`."""
    problem, steps = recipe.problem, len(history.step_sizes)
    folds, target = problem.folds, problem.target
    outputs = predictions.reshape(len(predictions), -1)
    assert folds is not None
    assert target is not None
    if outputs.shape[1] > 1 and outputs.min() >= 0 and np.allclose(outputs.sum(1), 1, atol=1e-5):
        target = replace(target, link="direct")  # the model ends in a softmax
    distances = history.mean_squared_distance, history.pairwise_squared_distance
    return HeldOut.of(
        folds,
        replace(target, given=problem.y) if target.classes is None else target,
        outputs,
        problem.weights,
        predictions=predictions,
        origin=(recipe, history),
        steps=np.append(np.arange(0, steps, recipe.evaluate_every), steps),
        train_risk=history.train_risk,
        mean_squared_distance=history.mean_squared_distance,
        stability=replace_one(problem.neighbours, *distances),
        **known,
    )


def replace_one(scheme: object, to_full: Floats | None, between: Floats | None) -> Floats | None:
    """Return whichever of a scheme's distances is between samples that differ by a replaced row."""
    if isinstance(scheme, ReplaceOne):
        return to_full
    return between if isinstance(scheme, LeaveOneOut) else None


def missing_parts(run: Trajectory[Any], *, to_train: bool = False) -> list[str]:
    """Name what a run from a file lacks for measuring, or for taking steps, with the remedies."""
    parts = [getattr(run.start, "code", None), run.loss, run.X, getattr(run.neighbours, "X", None)]
    parts += [run.algorithm.optimizer] * to_train
    return [part.lack for part in parts if isinstance(part, Missing)]


def require_run(run: object, *, whole: bool = True, to_train: bool = False) -> None:
    """Say what is wrong when the first argument is not a Run, or lacks a part that is needed."""
    if not isinstance(run, Trajectory):
        raise InputError(f"Expected a Run, but got {type(run).__name__}. Pass the result of train.")
    if whole and (missing := missing_parts(run, to_train=to_train)):
        extra = None if to_train else run.facts.beyond_plain_descent
        raise InputError(
            f"This Run was loaded without {' and '.join(missing)}."
            + (f" Theory declines it in any case, as it uses {extra}." if extra else "")
        )


def require_plain_descent(run: Trajectory[Any]) -> None:
    """Refuse all but a whole Run that a derivation for plain descent covers."""
    require_run(run)
    if extra := run.facts.beyond_plain_descent:
        raise InputError(
            f"This is derived for plain descent, and the run uses {extra}. Train without that, or "
            "measure the held-out risk with neighbours."
        )
