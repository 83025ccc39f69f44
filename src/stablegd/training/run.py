"""The result of training: one run and its neighbours."""

from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

import numpy as np

from stablegd.base.arrays import Floats, Indices
from stablegd.base.errors import InputError
from stablegd.models.losses import Loss
from stablegd.models.protocol import Model
from stablegd.training.neighbours import LeaveOneOut, Neighbours, ReplaceOne

ModelT = TypeVar("ModelT", bound=Model)
StopReason = Literal["completed", "no improvement", "horizon reached", "interrupted"]


@dataclass(frozen=True, eq=False, repr=False)
class Run(Generic[ModelT]):
    """What `train` measured. Step 0 is the start, so a per-step array has `steps + 1` entries.

    Whatever needs neighbours is None without them. docs/training.md defines each attribute.
    """

    # What is needed to replay it
    start: ModelT
    X: Floats
    y: Floats
    loss: Loss
    step_sizes: Floats
    automatic_steps: bool
    momenta: Floats | None
    weight_decay: float
    sample_weight: Floats | None
    neighbours: Neighbours | None
    dtype: str

    # How it ended
    model: ModelT
    stop_reason: StopReason
    best_step: int | None
    best_model: ModelT | None
    best_neighbours: tuple[ModelT, ...] | None
    held_out_rows: Indices | None
    held_out_predictions: Floats | None

    # At every step
    train_risk: Floats
    held_out_risk: Floats | None
    gap: Floats | None
    test_risk: Floats | None
    largest_slope: Floats
    step_lengths: Floats

    # At every checkpoint
    checkpoints: Indices
    checkpoint_models: tuple[ModelT, ...]
    mean_squared_distance: Floats | None
    mean_squared_spectral_distance: Floats | None
    pairwise_squared_distance: Floats | None
    pairwise_squared_spectral_distance: Floats | None

    @property
    def steps(self) -> int:
        """The number of steps taken."""
        return len(self.step_sizes)

    @property
    def path_length(self) -> Floats:
        """At each checkpoint, the summed lengths of the full run's steps."""
        return np.concatenate([[0.0], np.cumsum(self.step_lengths)])[self.checkpoints]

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
        return self._replace_one(self.mean_squared_distance, self.pairwise_squared_distance)

    @property
    def spectral_stability(self) -> Floats | None:
        """`stability` in the spectral norm of the weight matrix."""
        return self._replace_one(
            self.mean_squared_spectral_distance, self.pairwise_squared_spectral_distance
        )

    def _replace_one(self, to_full: Floats | None, between: Floats | None) -> Floats | None:
        if isinstance(self.neighbours, ReplaceOne):
            return to_full
        return between if isinstance(self.neighbours, LeaveOneOut) else None

    def __repr__(self) -> str:
        text = f"Run(steps={self.steps}, stop_reason={self.stop_reason!r}, "
        text += f"last train_risk={self.train_risk[-1]:.4g}"
        if self.held_out_risk is not None and self.best_step is not None:
            text += f", best_step={self.best_step}"
            text += f", best held_out_risk={self.held_out_risk[self.best_step]:.4g}"
        return text + ")"


def beyond_plain_descent(run: Run[ModelT]) -> str | None:
    """Name what a run uses that plain descent on the mean loss does not, if there is anything."""
    used = {
        "momentum": run.momenta is not None,
        "weight decay": run.weight_decay > 0,
        "row weights": run.sample_weight is not None and np.ptp(run.sample_weight) > 0,
    }
    return " and ".join(name for name, present in used.items() if present) or None


def require_plain_descent(run: Run[ModelT]) -> None:
    """Refuse a run that a derivation for plain descent does not cover."""
    if extra := beyond_plain_descent(run):
        raise InputError(
            f"This is derived for plain descent, and the run uses {extra}. Train without that, or "
            "measure the held-out risk with neighbours."
        )


def require_run(run: object) -> None:
    """Say what is wrong when the first argument is not a Run."""
    if not isinstance(run, Run):
        raise InputError(f"Expected a Run, but got {type(run).__name__}. Pass the result of train.")
