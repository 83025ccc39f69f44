"""The result of training: one run and its neighbours."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

import numpy as np

from stablegd.base.arrays import Floats, Indices, as_count
from stablegd.base.errors import InputError
from stablegd.base.rows import is_lazy
from stablegd.models.losses import Loss
from stablegd.models.protocol import Model
from stablegd.optim.algorithm import Algorithm
from stablegd.training.neighbours import LeaveOneOut, Neighbours, ReplaceOne

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

ModelT = TypeVar("ModelT", bound=Model)
Progress = Callable[[int, int], None]
StopReason = Literal["completed", "no improvement", "horizon reached", "interrupted"]


@dataclass(frozen=True, eq=False)
class Loaded:
    """What a Run from a file knows in place of the code that it was trained with.

    Attributes:
        described: Its model, loss, algorithm and neighbours, in words.
        beyond_plain_descent: What that function said of it when it was saved.
        in_target_units: Whether its outputs estimate the targets themselves.
        held_out_losses: The loss of each held-out prediction.
        document: The file's document.
        arrays: The file's arrays.
        missing: Each part that was not restored, with its remedy.
        repeatable: Whether its steps can be taken again.
    """

    described: Mapping[str, str]
    beyond_plain_descent: str | None
    in_target_units: bool
    held_out_losses: Floats
    document: dict[str, Any]
    arrays: dict[str, Any]
    missing: tuple[str, ...] = ()
    repeatable: bool = False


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
        neighbours: The scheme that chose the other runs' rows, or the splits that a splitter made.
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
    # For `error_bound`. Each fold's wrong classes are shaped (evaluated steps, K).
    _planned_steps: int | None = None
    _fold_mistakes: Floats | None = None
    _fold_sizes: Indices | None = None
    _resume: Callable[..., Run[ModelT]] | None = None
    _loaded: Loaded | None = None

    def table(self) -> pd.DataFrame:
        """Return one row for each evaluated step. Every number is measured.

        The columns are `step`, `train_risk`, `held_out_risk` and `gap` if there are neighbours,
        `test_risk` if there are test rows, and the `step_size` of the step that led there.
        """
        from stablegd.apps.run.tables import risk_table

        return risk_table(self)

    def stability_table(self) -> pd.DataFrame:
        """Return how far other runs are from the full run, at each checkpoint. All is measured.

        Beside `step`, the columns are `outputs_` and `weights_` followed by `neighbours`,
        `rounding` or `seed`. Each is a root mean square of ‖f′(x) − f(x)‖, on up to 128 evenly
        spaced training rows, or of ‖w′ − w‖. The last two are controls on all rows: the run from a
        start that is one rounding unit higher, and the run with the algorithm's seed plus 1. A
        column that does not apply is NaN, and `attrs["notes"]` says why and reads the result.

        The first call trains the controls. If PyTorch did not take the steps, it also trains up to
        10 neighbours again, for their outputs.
        """
        from stablegd.apps.run.tables import stability_table

        return stability_table(self)

    def suspects(self) -> pd.DataFrame:
        """Return the held-out rows, worst first: those whose targets to check again.

        The columns are `row`, its `target`, its held-out `prediction` at `best_step`, and a
        measured `score`, which `attrs["score"]` explains. For classes it is 1 − the probability of
        the given class, and for numbers the residual's size in robust standard deviations. For
        other targets it is the loss. Targets are as in `y`: −1 and 1 under the logistic loss.

        Raises:
            InputError: The run has no neighbours.
        """
        from stablegd.apps.run.suspects import suspects

        return suspects(self)

    def plot(self, path: str | os.PathLike[str] | None = None) -> Figure:
        """Draw the risks and the stability, with the controls if they have been trained.

        Args:
            path: Where to save the figure too. The suffix chooses the format.
        """
        from stablegd.apps.run.figures import plot

        return plot(self, path)

    def report(self, path: str | os.PathLike[str] = "run.html", *, controls: bool = True) -> Path:
        """Write one page on where to stop, the error, the suspects, stability and theory.

        Args:
            path: The HTML file, which needs no other. One that is there is replaced.
            controls: Whether to train the controls of `stability_table`, which cost two runs.

        Returns:
            The path.
        """
        from stablegd.apps.run.report import write_report

        return write_report(self, path, controls)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the run for `load_run`, with its training rows unless they are a Dataset.

        The file holds no code, and appears whole or not at all. It has the controls if
        `stability_table` or `report` has trained them.

        Args:
            path: The file to write.
            overwrite: Whether to replace a file that is already there.

        Raises:
            InputError: The file exists and `overwrite` is false, or it cannot be written.
        """
        from stablegd.apps.run.run_file import save_run

        save_run(self, path, overwrite)

    @cached_property
    def _memo(self) -> dict[str, Any]:
        """What was trained on demand."""
        return {}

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
    if run._loaded is not None and run._loaded.beyond_plain_descent:
        return run._loaded.beyond_plain_descent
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
    return " and ".join(filter(None, [", ".join(used[:-1]), *used[-1:]])) or None


def require_plain_descent(run: Run[ModelT]) -> None:
    """Refuse a run that a derivation for plain descent does not cover."""
    if extra := beyond_plain_descent(run):
        raise InputError(
            f"This is derived for plain descent, and the run uses {extra}. Train without that, or "
            "measure the held-out risk with neighbours."
        )


def require_run(run: object) -> None:
    """Say what is wrong when the first argument is not a Run, or not a whole one."""
    if not isinstance(run, Run):
        raise InputError(f"Expected a Run, but got {type(run).__name__}. Pass the result of train.")
    if run._loaded is not None and run._loaded.missing:
        extra = beyond_plain_descent(run)
        raise InputError(
            f"This Run was loaded without {' and '.join(run._loaded.missing)}."
            + (f" Theory declines it in any case, as it uses {extra}." if extra else "")
        )
