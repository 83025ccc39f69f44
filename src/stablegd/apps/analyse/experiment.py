"""Train a table twice: at a step that learns, and at the step that the theorems cover."""

import warnings
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from stablegd.apps.analyse.dataset import Dataset
from stablegd.apps.analyse.held_out import train_main
from stablegd.apps.analyse.settings import Settings, StageProgress
from stablegd.apps.scores import Score, baseline_scores, score
from stablegd.base.arrays import Floats, Indices
from stablegd.base.blas import single_threaded_blas
from stablegd.base.errors import InputError
from stablegd.base.memory import require_memory
from stablegd.models.losses import Logistic, Loss, as_loss
from stablegd.models.two_layer import TwoLayerNet
from stablegd.spectrum.hessian import Curvature
from stablegd.stability.along_run import curvature_along
from stablegd.stability.estimate import LeaveOneOutEstimate
from stablegd.theory.bound import Bound
from stablegd.theory.certificate import certified_risk, why_not_certifiable
from stablegd.theory.evaluate import bounds
from stablegd.theory.weak.decomposition import ErrorDecomposition, decompose_error
from stablegd.training.neighbours import LeaveOneOut, twin_numbers
from stablegd.training.run import Run
from stablegd.training.steps import learning_step_size
from stablegd.training.train import train

SAFE_STEPS = 64
SAFE_NEIGHBOURS = 16
CURVATURE_TOLERANCE = 1e-6


@dataclass(frozen=True)
class Trial:
    """A run with neighbours, the bounds on it, and its error split three ways."""

    run: Run[TwoLayerNet]
    bounds: list[Bound]
    errors: ErrorDecomposition


@dataclass(frozen=True)
class Analysis:
    """Everything that the report shows.

    Attributes:
        main: The run that learns.
        safe: A short run at the safe step, with some leave-one-out neighbours.
        held_out_kind: How the main run's held-out risk, gap and distances were obtained.
        certified_risk: At each step of the main run, or None for the reason in `no_certificate`.
        curvatures: At each checkpoint of the main run.
    """

    data: Dataset
    settings: Settings
    main: Trial
    safe: Trial
    best_step: int
    held_out_kind: Literal["measured", "estimated"]
    estimate: LeaveOneOutEstimate
    certified_risk: Floats | None
    no_certificate: str | None
    curvatures: list[Curvature]
    network: Score
    linear: Score
    constant: Score
    notices: list[str]

    @property
    def main_stability(self) -> Floats | None:
        """The papers' stability at the main run's checkpoints, which folds do not give."""
        estimated = self.held_out_kind == "estimated"
        return self.estimate.stability if estimated else self.main.run.stability

    @property
    def still_falling(self) -> bool:
        """Whether the held-out risk was lowest within the last hundredth of the allowed steps."""
        return self.best_step >= 0.99 * self.settings.steps


def analyse(
    data: Dataset,
    settings: Settings,
    progress: StageProgress,
    checkpoint_folder: Path | None = None,
) -> Analysis:
    """Run the whole experiment. Bad settings are refused before anything is trained.

    Each call of `train` has its own subfolder of `checkpoint_folder`.
    """
    X, y, loss = data.inputs, data.target.values, _loss(data, settings.loss)
    net = TwoLayerNet.random(
        X.shape[1],
        settings.width,
        settings.seed,
        activation=settings.activation,
        scaling=settings.scaling,
        trained=settings.trained,
    )
    require_memory(
        8 * (3 * len(X) * net.width + (SAFE_NEIGHBOURS + 100) * net.parameters.size),
        f"Analysing {len(X):,} rows at width {net.width:,}",
        "Use a smaller --width or fewer rows.",
    )
    twins = twin_numbers(X, y[:, None])
    repeats = len(twins) - len(np.unique(twins))
    fold_rows = settings.folds.left_out(X, y[:, None])

    def descend(name: str, **options: Any) -> Run[TwoLayerNet]:
        folder = checkpoint_folder and checkpoint_folder / name
        return train(net, X, y, loss, n_jobs=settings.n_jobs, checkpoint_folder=folder, **options)

    # The library warns of a rising risk, unconverged eigenvalues and repeated rows; here they
    # become an error and notices.
    with single_threaded_blas(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The training risk rose|The curvature has not converged")
        warnings.filterwarnings("ignore", ".* repeat an earlier one")
        usual_step = learning_step_size(net, loss, X)
        progress("Training", 0, settings.steps)
        step_size = usual_step if settings.step_size is None else settings.step_size
        learnt = train_main(
            partial(descend, step_size=step_size), settings, len(X), repeats, usual_step, progress
        )
        main, notices, certified = learnt.run, learnt.notices, None
        if not (no_certificate := why_not_certifiable(main)):
            certified = certified_risk(main, partial(progress, "Certifying"))
        # The neighbours differ by little at the safe step, so this run needs float64.
        safe_steps = min(SAFE_STEPS, main.steps)
        safe = descend(
            "safe",
            steps=safe_steps,
            neighbours=LeaveOneOut(_rows_to_leave_out(twins, settings.seed)),
            checkpoints=range(safe_steps),
            progress=partial(progress, "Training at the safe step"),
        )
        progress("Measuring curvature", 0, None)
        curvatures = curvature_along(main, tolerance=CURVATURE_TOLERANCE, n_jobs=settings.n_jobs)
        linear, constant = baseline_scores(data, loss, fold_rows)
        progress("Evaluating the bounds", 0, None)
        trials = _trial(main), _trial(safe)

    if unconverged := [
        s for s, c in zip(main.checkpoints, curvatures, strict=True) if not c.converged
    ]:
        steps = ", ".join(map(str, unconverged))
        notices.append(f"The eigenvalues did not converge at step(s) {steps}, and are approximate.")
    assert main.best_step is not None
    network = score(measured(main.held_out_predictions), data.target, loss)
    return Analysis(
        data,
        settings,
        *trials,
        main.best_step,
        learnt.kind,
        learnt.estimate,
        certified,
        no_certificate,
        curvatures,
        network,
        linear,
        constant,
        [*data.notices, *notices],
    )


def measured(values: Floats | None) -> Floats:
    """Return a measurement that needs neighbours, which both runs of an analysis have."""
    assert values is not None
    return values


def _trial(run: Run[TwoLayerNet]) -> Trial:
    return Trial(run, bounds(run), decompose_error(run))


def _loss(data: Dataset, name: str | None) -> Loss:
    loss = as_loss(name or ("logistic" if data.target.classes else "squared"))
    if isinstance(loss, Logistic) and not data.target.classes:
        raise InputError(
            f"The logistic loss needs two classes, but {data.target.name!r} has more values. "
            "Leave --loss out, or name another column with --target."
        )
    return loss


def _rows_to_leave_out(twins: Indices, seed: int) -> Indices:
    """Draw rows at random, from those without a twin as far as they last."""
    shuffled = np.random.default_rng(seed).permutation(len(twins))
    repeated = np.bincount(twins)[twins[shuffled]] > 1
    return shuffled[np.argsort(repeated, kind="stable")][:SAFE_NEIGHBOURS]
