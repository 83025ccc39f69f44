"""Train a table twice: at a step that learns, and at the step that the theorems cover."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from stablegd.analysis.scores import Score, baseline_scores, score
from stablegd.base.arrays import Floats, Indices
from stablegd.base.blas import single_threaded_blas
from stablegd.base.errors import InputError
from stablegd.base.memory import require_memory
from stablegd.descent.neighbours import KFold, LeaveOneOut, Neighbours, twin_numbers
from stablegd.descent.run import Run
from stablegd.descent.steps import learning_step_size
from stablegd.descent.training import train
from stablegd.models.losses import Logistic, Loss, as_loss
from stablegd.models.two_layer import TwoLayerNet
from stablegd.spectrum.hessian import Curvature
from stablegd.stability.along_run import curvature_along
from stablegd.tables.encoding import Dataset
from stablegd.theory.bound import Bound
from stablegd.theory.evaluate import bounds
from stablegd.theory.weak.decomposition import ErrorDecomposition, decompose_error

# Called with a stage's name, the work done, and the work in all (None if unknown).
StageProgress = Callable[[str, int, int | None], None]

FOLDS = 10
PATIENCE = 300
SAFE_STEPS = 64
SAFE_NEIGHBOURS = 16
CURVATURE_TOLERANCE = 1e-6


@dataclass(frozen=True)
class Settings:
    """The options of `stablegd analyse`. `folds` is None for leave-one-out."""

    width: int = 1024
    scaling: float = 0.5
    activation: str = "tanh"
    loss: str | None = None
    trained: str = "first"
    step_size: float | None = None
    steps: int = 2000
    folds: int | None = FOLDS
    seed: int = 0
    n_jobs: int | None = None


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
        curvatures: At each checkpoint of the main run.
    """

    data: Dataset
    settings: Settings
    main: Trial
    safe: Trial
    best_step: int
    curvatures: list[Curvature]
    network: Score
    linear: Score
    constant: Score
    notices: list[str]

    @property
    def still_falling(self) -> bool:
        """Whether the held-out risk was lowest within the last hundredth of the allowed steps."""
        return self.best_step >= 0.99 * self.settings.steps


def analyse(data: Dataset, settings: Settings, progress: StageProgress) -> Analysis:
    """Run the whole experiment. Bad settings are refused before anything is trained."""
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
    neighbours, notices = _main_neighbours(twins, settings)
    folds = neighbours if isinstance(neighbours, KFold) else KFold(FOLDS, settings.seed)
    fold_rows = folds.left_out(X, y[:, None])
    descend = partial(train, net, X, y, loss, n_jobs=settings.n_jobs)

    # The library warns of a rising risk and of unconverged eigenvalues; here they become an error
    # and a notice.
    with single_threaded_blas(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The training risk rose|The curvature has not converged")
        usual_step = learning_step_size(net, loss, X)
        progress("Training", 0, settings.steps)
        main = descend(
            step_size=usual_step if settings.step_size is None else settings.step_size,
            steps=settings.steps,
            neighbours=neighbours,
            patience=PATIENCE,
            dtype="float32",
            progress=partial(progress, "Training"),
        )
        notices += _check_descent(main, usual_step)
        # The neighbours differ by little at the safe step, so this run needs float64.
        safe_steps = min(SAFE_STEPS, main.steps)
        safe = descend(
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


def _main_neighbours(twins: Indices, settings: Settings) -> tuple[Neighbours, list[str]]:
    repeats = len(twins) - len(np.unique(twins))
    if settings.folds is None and not repeats:
        return LeaveOneOut(), []
    notice = f"{repeats:,} row(s) repeat an earlier one, and each shares a fold with its twins."
    if settings.folds is None:
        notice += f" A twin left in flatters leave-one-out, so {FOLDS} folds were used instead."
    folds = KFold(FOLDS if settings.folds is None else settings.folds, settings.seed)
    return folds, [notice] if repeats else []


def _rows_to_leave_out(twins: Indices, seed: int) -> Indices:
    """Draw rows at random, from those without a twin as far as they last."""
    shuffled = np.random.default_rng(seed).permutation(len(twins))
    repeated = np.bincount(twins)[twins[shuffled]] > 1
    return shuffled[np.argsort(repeated, kind="stable")][:SAFE_NEIGHBOURS]


def _check_descent(run: Run[TwoLayerNet], usual_step: float) -> list[str]:
    """Refuse a run that ended worse than it began, and note one that did not descend steadily."""
    risk, step_size = run.train_risk, run.step_sizes[0]
    smaller = min(usual_step, step_size / 4)
    if risk[-1] > 1.001 * risk[0]:
        raise InputError(
            f"Descent diverged at step {np.argmax(risk > 1.001 * risk[0])}: with the step size "
            f"{step_size:.3g} the training risk rose from {risk[0]:.3g} to {risk[-1]:.3g}. "
            f"Use a smaller one, such as --step {smaller:.3g}."
        )
    rises = np.flatnonzero(np.diff(risk) > 1e-4 * risk[0])
    if not len(rises):
        return []
    return [
        f"The training risk rose at step {rises[0] + 1:,}, so descent was unstable and the "
        f"held-out error may not hold for the full run. Try --step {smaller:.3g}."
    ]
