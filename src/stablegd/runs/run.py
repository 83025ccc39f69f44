"""`Run`: a trajectory, with the tables, figures and files that a user asks of it."""

from __future__ import annotations

import os
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stablegd.base.arrays import as_count
from stablegd.base.errors import InputError, warn
from stablegd.models.losses import LossLike
from stablegd.runs.seen import remember
from stablegd.training.recipe import Recipe
from stablegd.training.replay import require_repeat
from stablegd.training.train import Progress, Stopped, execute, step_size_warnings
from stablegd.training.trajectory import ModelT, Trajectory, require_run

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


class Run(Trajectory[ModelT]):
    """What `train` measured. Every number here comes from real runs.

    Risk is mean loss, in evaluation mode. The risks have one entry for each of `evaluated_steps`,
    which by default is every step from 0. Whatever needs neighbours is None without them.

    Attributes:
        held_out: The error, the suspects, the calibration and the folds, as a `HeldOut`.
        start: The model at step 0.
        X: The training inputs.
        y: The targets, in the form that the loss takes.
        loss: The loss of each row.
        step_sizes: (steps,), the learning rate of each step, in the first parameter group.
        automatic_steps: Whether `step_size` was "auto".
        momenta: (steps,), Nesterov's μ at each step, if `train` was given `momentum`.
        weight_decay: As given to `train`. A PyTorch optimiser's own is not shown here.
        sample_weight: (n,), scaled to sum to 1, or None.
        neighbours: The scheme that chose the other runs' rows, or else their `Folds`.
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
        recipe: Internal, like the next three: what `train` was given.
        history: What it recorded.
        facts: Its description in words.
        later: What was kept or measured afterwards.
    """

    def table(self) -> pd.DataFrame:
        """Return one row for each evaluated step. Every number is measured.

        The columns are `step`, `train_risk`, `held_out_risk` and `gap` if there are neighbours,
        `test_risk` if there are test rows, and the `step_size` of the step that led there.
        """
        from stablegd.runs.tables import risk_table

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
        from stablegd.runs.tables import stability_table

        return stability_table(self)

    def suspects(self) -> pd.DataFrame:
        """Return `held_out.suspects()`. Targets are as in `y`: −1 and 1 under the logistic loss.

        Raises:
            InputError: The run has no neighbours.
        """
        if self.held_out is None:
            raise InputError(
                "Suspects are found by predicting each row from a run that left it out, and this "
                "run has no neighbours. Train with neighbours=KFold(5), for example."
            )
        return self.held_out.suspects()

    def plot(self, path: str | os.PathLike[str] | None = None) -> Figure:
        """Draw the risks and the stability, with the controls if they have been trained.

        Args:
            path: Where to save the figure too. The suffix chooses the format.
        """
        from stablegd.report.drawing import as_figure, save
        from stablegd.runs.figures import charts
        from stablegd.runs.tables import stability_table

        return save(as_figure(charts(self, stability_table(self, train=False))), path)

    def report(self, path: str | os.PathLike[str] = "run.html", *, controls: bool = True) -> Path:
        """Write one page on where to stop, the error, the suspects, stability and theory.

        Args:
            path: The HTML file, which needs no other. One that is there is replaced.
            controls: Whether to train the controls of `stability_table`, which cost two runs.

        Returns:
            The path.
        """
        from stablegd.report.page import write_page
        from stablegd.runs.report import page_values

        return write_page(path, "Run.report", "run.html", partial(page_values, self, controls))

    def save(
        self, path: str | os.PathLike[str], *, rows: bool = False, overwrite: bool = False
    ) -> None:
        """Write the run for `load_run`. It holds the targets, and by default no inputs.

        The file holds no code, and appears whole or not at all. It has the controls if
        `stability_table` or `report` has trained them.

        Args:
            path: The file to write.
            rows: Whether to keep the inputs too, unless they are a Dataset.
            overwrite: Whether to replace a file that is already there.

        Raises:
            InputError: The file exists and `overwrite` is false, or it cannot be written.
        """
        from stablegd.runs.run_file import save_run

        save_run(self, path, rows, overwrite)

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
        to 64 MB. Above that, or if it was loaded, the steps so far are taken again.

        Args:
            steps: The number of steps in all, counting those already taken.
            n_jobs: As for `train`.
            progress: As for `train`.
            checkpoint_folder: As for `train`. It belongs to the longer job, so use a new one.
        """
        steps = as_count(steps, "The number of steps in all", self.steps)
        require_run(self, to_train=True)
        if self.test_risk is not None and self.recipe.problem.test is None:
            raise InputError("This Run was loaded without its test rows. Call train again.")
        if "state" not in self.later or self.algorithm.uses_torch:
            require_repeat(self)
        recipe = replace(self.recipe, most_steps=steps)
        if self.stop_reason in ("no improvement", "horizon reached"):
            recipe = replace(recipe, patience=None, stop_exponent=None)
        return trained(recipe, n_jobs, progress, checkpoint_folder, self)


class Interrupted(Stopped):
    """Training was stopped by Ctrl-C. The message says where, and whether it was saved.

    Attributes:
        step: The steps that every run had taken.
    """

    @cached_property
    def run(self) -> Run[Any]:
        """The Run so far. Its best step is replayed on first use, so as not to delay the stop."""
        return Run(**vars(self.assemble()))


def trained(recipe: Recipe, *controls: Any) -> Run[Any]:
    """Do as `execute`, and warn of what went amiss."""
    try:
        run = execute(recipe, *controls)
    except Stopped as stop:
        raise Interrupted(str(stop), stop.step, stop.assemble) from None
    warn([*(run.held_out.folds.notices if run.held_out else ()), *step_size_warnings(run)])
    remember(run)
    return Run(**vars(run))


def load_run(
    path: str | os.PathLike[str],
    model: object = None,
    *,
    loss: LossLike | None = None,
    X: object = None,
) -> Run[Any]:
    """Return the Run that `Run.save` wrote. No code from the file is run.

    Its tables, plot, suspects and report need nothing but the file. Built-in models and losses come
    back whole. A PyTorch optimiser and the test rows are not restored.

    Args:
        path: The run file.
        model: The module, or a model of your own class, built as it was for training. Without it
            the run's models cannot predict. It is checked against the file, and is not changed.
            All weights and buffers come from the file.
        loss: Your own loss function, if the run had one. Only curvature, theory and further
            training need it.
        X: The inputs as `train` got them, for the same purposes, if the file holds none. They are
            checked against its hash of them.

    Raises:
        InputError: The file is missing, damaged, of another kind, or from a newer version; or the
            model, the loss or X is not the run's.
    """
    from stablegd.runs.run_file import read_run

    remember(run := read_run(path, model, loss, X))
    return Run(**vars(run))
