"""`analyse`: check the request, train the two runs, and measure them."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from numpy.typing import ArrayLike

from stablegd.apps.analyse.analysis import Analysis
from stablegd.apps.analyse.dataset import as_dataset
from stablegd.apps.analyse.runs import Experiment, analyse_run
from stablegd.apps.baselines import baselines
from stablegd.base.arrays import as_count, as_positive
from stablegd.base.errors import (
    ConvergenceWarning,
    DuplicateRowsWarning,
    InputError,
    StepSizeWarning,
    silenced,
)
from stablegd.base.threads import single_threaded_blas
from stablegd.estimators.base import as_progress
from stablegd.models.losses import Logistic, as_loss
from stablegd.models.two_layer import TwoLayerNet
from stablegd.report.words import argument
from stablegd.stability.along_run import measuring_curvature
from stablegd.theory.certificate import certified_risk, why_not_certifiable

_CURVATURE_TOLERANCE = 1e-6
_WINDOWS = 10


def analyse(
    X: Any,
    y: ArrayLike,
    *,
    task: Literal["regression", "classification"] | None = None,
    groups: ArrayLike | None = None,
    times: ArrayLike | None = None,
    keep: Collection[str] = (),
    width: int = 1024,
    scaling: float = 0.5,
    activation: str = "tanh",
    loss: str | None = None,
    trained: str = "first",
    step_size: float | None = None,
    steps: int = 2000,
    neighbours: int | Literal["auto", "loo"] = "auto",
    seed: int = 0,
    n_jobs: int | None = None,
    progress: Callable[[str, int, int | None], None] | None = None,
    checkpoint_folder: str | os.PathLike[str] | None = None,
) -> Analysis:
    """Train a two-layer network on a table, and set the papers' bounds beside what is measured.

    The inputs and the target are standardised. The main run takes a step large enough to learn
    with, and a second, short run takes the small step that the theorems cover.

    Args:
        X: A DataFrame or an array (n, columns). It may hold text, dates and missing cells.
        y: (n,), numbers or two classes.
        task: By default, text or two different values are classes, and other numbers a quantity.
        groups: (n,). Rows with one label are held out together, so the held-out risk is measured:
            by folds of whole groups, or with "loo" by leaving out one group at a time. None
            looks for them as the estimators do, and False says there are none.
        times: (n,), dates or numbers, to measure it on later rows. None and False likewise.
        keep: Columns to use even though they look like identifiers or name the groups.
        width: The number of neurons, which is even.
        scaling: The output is divided by width^scaling.
        activation: "tanh", "sigmoid", "erf", "softplus" or "gelu".
        loss: "squared", "logistic", "pseudo_huber" or "log_cosh". The default is "squared", or
            "logistic" for two classes.
        trained: The layers to train, "first" or "both".
        step_size: The main run's. The default is set from the data.
        steps: The most steps of the main run. It may end once 300 have brought no improvement.
        neighbours: A number of folds, or "loo", to measure the held-out risk. "auto" estimates
            leave-one-out, and measures with 10 folds if the audit fails. If rows repeat, both
            "auto" and "loo" give way to 10 folds.
        seed: Draws the start and the folds.
        n_jobs: The number of threads. None means all cores. It does not change the result.
        progress: Called with a stage's name, the work done, and the work in all or None.
        checkpoint_folder: Where to save training as it goes. The same call resumes from there.

    Raises:
        InputError: The data or a setting cannot be used, or descent diverged.
        TooLargeError: The job would not fit in memory.
    """
    steps = as_count(steps, "steps")
    step_size = None if step_size is None else as_positive(step_size, "The step size")
    if isinstance(neighbours, str) and neighbours not in ("auto", "loo"):
        raise InputError(f"neighbours is {neighbours!r}. Use a number of folds, 'loo' or 'auto'.")
    progress = as_progress(progress or None)
    count = _WINDOWS if neighbours == "auto" else neighbours
    data, layout = as_dataset(X, y, task, groups=groups, times=times, neighbours=count, keep=keep)
    inputs, target = data.inputs, replace(data.target, loss=as_loss(loss or data.target.loss))
    data = replace(data, target=target)
    if isinstance(target.loss, Logistic) and target.classes is None:
        raise InputError(
            f"The logistic loss needs two classes, but {data.target_name!r} has more values. "
            f"Leave {argument('loss')} out, or name another column with {argument('y')}."
        )
    start = TwoLayerNet.random(
        inputs.shape[1], width, seed, activation=activation, scaling=scaling, trained=trained
    )
    folder = None if checkpoint_folder is None else Path(checkpoint_folder)

    with (
        single_threaded_blas(),
        silenced(StepSizeWarning, ConvergenceWarning, DuplicateRowsWarning),
    ):
        # Each of those becomes an error or a notice.
        experiment = Experiment(
            start,
            inputs,
            target.values[:, 0],
            target.loss,
            neighbours,
            seed,
            n_jobs,
            progress,
            folder,
            layout,
        )
        experiment.announce(steps)
        run, estimate = experiment.train_main(step_size, steps)
        no_certificate = why_not_certifiable(run)
        with measuring_curvature(run, n_jobs, tolerance=_CURVATURE_TOLERANCE) as collect:
            # These take one thread, and leave the other cores to the eigenvalues.
            told = partial(progress, "Certifying")
            certified = None if no_certificate else certified_risk(run, told)
            rivals = baselines(data.columns, target, experiment.folds)[0]
            progress("Evaluating the bounds", 0, None)
            main = analyse_run(run, estimate, target)
            safe = analyse_run(experiment.train_safe(run.steps), estimate, target)
            progress("Measuring curvature", 0, None)
            curvatures = collect()
        found = layout.told(main.held_out.score, experiment.train_other(run, target))

    notices = [
        *map(str, found),
        *data.notices,
        *experiment.notices,
        *map(str, main.held_out.folds.notices),
    ]
    if len(unconverged := run.checkpoints[[not found.converged for found in curvatures]]):
        at = ", ".join(map(str, unconverged))
        notices.append(f"The eigenvalues did not converge at step(s) {at}, and are approximate.")
    scores = main.held_out.score, rivals["linear"].score, rivals["constant"].score
    checks = estimate, certified, no_certificate, curvatures
    return Analysis(data, main, safe, *checks, *scores, steps, seed, notices)
