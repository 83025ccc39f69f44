"""The result of training: one run and its neighbours."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, Literal, TypeVar

import numpy as np

from stablegd.base.arrays import Floats, Indices, as_count
from stablegd.base.errors import InputError
from stablegd.base.rows import is_lazy
from stablegd.models.losses import Loss
from stablegd.models.protocol import Model
from stablegd.optim.algorithm import Algorithm
from stablegd.training.neighbours import LeaveOneOut, Neighbours, ReplaceOne

ModelT = TypeVar("ModelT", bound=Model)
Progress = Callable[[int, int], None]
StopReason = Literal["completed", "no improvement", "horizon reached", "interrupted"]


@dataclass(frozen=True, eq=False, repr=False)
class Run(Generic[ModelT]):
    """What `train` measured. Every number here comes from real runs.

    Risk is mean loss, in evaluation mode. The risks have one entry for each of `evaluated_steps`,
    which by default is every step from 0. Whatever needs neighbours is None without them.

    Attributes:
        start: The model at step 0.
        X: The training inputs.
        y: The targets, in the form that the loss takes.
        loss: The loss of each row.
        step_sizes: (steps,), the learning rate of each step, in the first parameter group.
        automatic_steps: Whether `step_size` was "auto".
        momenta: (steps,), Nesterov's μ at each step, if `train` was given `momentum`.
        weight_decay: As given to `train`. A PyTorch optimiser's own is not shown here.
        sample_weight: (n,), scaled to sum to 1, or None.
        neighbours: The scheme that chose the other runs' rows.
        dtype: The working precision, "float32" or "float64".
        model: The full run's model at the last step.
        stop_reason: "completed", "no improvement" (`patience`), "horizon reached"
            (`stop_exponent`) or "interrupted".
        best_step: The first evaluated step with the lowest held-out risk. It is chosen on the
            held-out rows, so the risk there is slightly optimistic.
        best_model: The full run's model at `best_step`.
        best_neighbours: Each neighbour's model at `best_step`, with `keep_neighbours`.
        held_out_rows: The numbers of the rows that some neighbour left out, sorted.
        held_out_predictions: At `best_step`, each of those rows' prediction by the neighbour that
            left it out.
        train_risk: At each evaluated step, the full run's mean loss on the training rows.
        held_out_risk: At each evaluated step, the mean loss of the held-out predictions.
        gap: At each evaluated step, `held_out_risk` less the full run's mean loss on the same rows.
        test_risk: At each evaluated step, the full run's mean loss on `test`, or None without it.
        largest_slope: At each evaluated step, the largest |∂loss/∂output| over the training rows.
        step_lengths: (steps,), the norm of each of the full run's steps.
        checkpoints: The steps at which the model was kept and the distances were measured.
        checkpoint_models: The full run's model at each of those.
        mean_squared_distance: At each checkpoint, the mean over neighbours of ‖w_i − w‖², where w
            is the full run's weights.
        mean_squared_spectral_distance: The same in the spectral norm, for a model whose weights
            form a matrix.
        pairwise_squared_distance: At each checkpoint, the mean over pairs of neighbours of
            ‖w_i − w_j‖².
        pairwise_squared_spectral_distance: The same in the spectral norm. Above 12 neighbours, it
            is taken over a ring of pairs.
        algorithm: How the weights moved. Passing it to `train` repeats the run.
        evaluate_every: The number of steps between evaluations.
        mean_squared_output_distance: At each checkpoint, the mean over neighbours of
            ‖f_i(x) − f(x)‖², on up to 128 evenly spaced training rows. It is measured whenever
            PyTorch takes the steps.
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

    # Unknown only in a Run that `train` did not make
    algorithm: Algorithm | None = None
    evaluate_every: int = 1
    mean_squared_output_distance: Floats | None = None
    _resume: Callable[..., Run[ModelT]] | None = None

    def resume(
        self,
        steps: int,
        *,
        n_jobs: int | None = None,
        progress: Progress | None = None,
        checkpoint_folder: str | os.PathLike[str] | None = None,
    ) -> Run[ModelT]:
        """Train on, and return what `train` would have given for `steps` steps, bit for bit.

        If `patience` or `stop_exponent` ended this run, both are lifted; otherwise they still
        apply. A default step size stays what it was. A Run keeps its neighbours' last state only up
        to 64 MB; above that, the steps so far are taken again.

        Args:
            steps: The number of steps in all, counting those already taken.
            n_jobs: As for `train`.
            progress: As for `train`.
            checkpoint_folder: As for `train`. It belongs to the longer job, so use a new one.
        """
        if self._resume is None:
            raise InputError("This Run does not hold its training state. Call train again.")
        steps = as_count(steps, "The number of steps in all", self.steps)
        return self._resume(steps, n_jobs, progress, checkpoint_folder)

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
            text += f", best held_out_risk={self.held_out_risk.min():.4g}"
        return text + ")"


class Interrupted(KeyboardInterrupt):
    """Training was stopped by Ctrl-C. The message says where, and whether it was saved.

    Attributes:
        step: The steps that every run had taken.
    """

    def __init__(self, message: str, step: int, assemble: Callable[[], Run[Any]]) -> None:
        super().__init__(message)
        self.step, self._assemble = step, assemble

    @cached_property
    def run(self) -> Run[Any]:
        """The Run so far. Its best step is replayed on first use, so as not to delay the stop."""
        return self._assemble()

    def __reduce__(self) -> tuple[Any, ...]:
        # From a worker process, only the fact of the interruption goes back.
        return KeyboardInterrupt, self.args


def beyond_plain_descent(run: Run[ModelT]) -> str | None:
    """Return None if a run is known to be plain descent on the mean loss, or else what it uses."""
    if run.algorithm is None:
        return "an unknown algorithm"
    used = run.algorithm.beyond_plain_descent()
    used += getattr(run.start, "training_effects", ())
    if is_lazy(run.X):
        used.append("a Dataset, whose rows may be augmented")
    if run.evaluate_every > 1:
        used.append("evaluate_every")
    if run.sample_weight is not None and np.ptp(run.sample_weight) > 0:
        used.append("row weights")
    return " and ".join(used) or None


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
