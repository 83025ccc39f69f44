"""The two runs of an analysis: one at a step that learns, one at the step of the theorems."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from stablegd.base.arrays import Floats
from stablegd.base.errors import InputError
from stablegd.base.memory import require_memory
from stablegd.base.workers import Workers
from stablegd.estimators.predictor import StageProgress
from stablegd.estimators.structure.layout import Layout
from stablegd.heldout.copies import row_ids
from stablegd.heldout.folds import Folds
from stablegd.heldout.result import HeldOut
from stablegd.heldout.schemes import KFold, LeaveOneOut
from stablegd.heldout.score import Score
from stablegd.heldout.splitting import listed_folds, make_folds
from stablegd.heldout.target import Target
from stablegd.models.losses import Loss
from stablegd.models.two_layer import TwoLayerNet
from stablegd.optim.algorithm import Algorithm
from stablegd.report.words import argument
from stablegd.runs.run import Run
from stablegd.runs.train import train
from stablegd.stability.estimate import LeaveOneOutEstimate, estimate_leave_one_out
from stablegd.theory.bound import Bound
from stablegd.theory.evaluate import bounds
from stablegd.theory.weak.decomposition import ErrorDecomposition, decompose_error
from stablegd.training.engine import Engine
from stablegd.training.forecast import announce_work, require_room
from stablegd.training.problem import build_problem
from stablegd.training.recipe import Recipe
from stablegd.training.steps import learning_step_size

_FOLDS, _PATIENCE = 10, 300
_SAFE_STEPS, _SAFE_NEIGHBOURS = 64, 16
# Most tables show within this many steps where to stop, or that the audit fails.
_FIRST_STEPS = 512
# In stored checkpoints of a smaller job, look-1 has all the steps, so the short run is look-0.
_CHEAP_ROW_STEPS = 2_000_000
# For the forecast, the rough cost of other work in float32 training steps: a step of the safe run,
# the eigenvalues at one checkpoint, and the certificate with the kernel's factor and the bounds
_SAFE_STEP_COST, _CURVATURE_COST, _THEORY_COST = 2, 400, 3000
# The estimate advances two batches of runs, one after the other.
_AUDIT_BATCHES = (7, 2)


@dataclass(frozen=True, eq=False, repr=False)
class AnalysedRun:
    """A run, how it does on left-out rows, and what the papers say of it.

    Attributes:
        run: What was measured. It has no neighbours if `held_out` is estimated.
        held_out: The held-out risk, the gap and the stability, with their kind.
        bounds: `bounds(run)`.
        errors: `decompose_error(run)`.
    """

    run: Run[TwoLayerNet]
    held_out: HeldOut
    bounds: list[Bound]
    errors: ErrorDecomposition

    def __repr__(self) -> str:
        return f"AnalysedRun({self.run!r}, {self.held_out!r})"


def analyse_run(
    run: Run[TwoLayerNet], estimate: LeaveOneOutEstimate, target: Target
) -> AnalysedRun:
    """Evaluate the bounds. The estimate is used only for a run without neighbours."""
    if (held := run.held_out) is not None:
        held = replace(held, target=target[held.rows])
    else:
        predictions = estimate.predictions[estimate.best_step].astype(np.float64)
        held = HeldOut.of(
            listed_folds(LeaveOneOut(), len(target)),
            target,
            predictions[:, None],
            None,
            kind="estimated",
            description=f"estimated leave-one-out, audited on {len(estimate.audit.rows)} rows",
            predictions=predictions,
            best_step=estimate.best_step,
            steps=run.evaluated_steps,
            risk=estimate.risk,
            train_risk=run.train_risk,
            gap=estimate.risk - run.train_risk,
            mean_squared_distance=estimate.mean_squared_distance,
            stability=estimate.stability,
        )
    return AnalysedRun(run, held, bounds(run), decompose_error(run))


@dataclass
class Experiment:
    """Trains the runs of one analysis. Bad settings are refused before anything is trained.

    Each run has its own subfolder of `checkpoint_folder`, whose name must not change.
    """

    start: TwoLayerNet
    X: Floats
    y: Floats
    loss: Loss
    neighbours: int | Literal["auto", "loo"]
    seed: int
    n_jobs: int | None
    progress: StageProgress
    checkpoint_folder: Path | None
    layout: Layout

    def __post_init__(self) -> None:
        n, width = len(self.X), self.start.width
        self._bytes = 8 * (3 * n * width + (_SAFE_NEIGHBOURS + 100) * self.start.parameters.size)
        require_memory(
            self._bytes,
            f"Analysing {n:,} rows at width {width:,}",
            f"Use a smaller {argument('width')} or fewer rows.",
        )
        self.notices: list[str] = []
        self.duplicates = row_ids(self.X, self.y)
        count = _FOLDS if isinstance(self.neighbours, str) else self.neighbours
        # As a scheme, so that a checkpoint with the folds of an earlier rule can still resume
        self.scheme: KFold | Folds = KFold(count, self.seed)
        self._plain = self.layout.groups is None and self.layout.times is None
        if self._plain:
            self.folds = make_folds(self.scheme, self.X, self.y)
        else:
            self.scheme = self.folds = self._structured_folds(count)
        self._usual_step = learning_step_size(self.start, self.loss, self.X)

    def _structured_folds(self, count: int) -> Folds:
        if self.layout.times is None:
            # Groups say which rows are independent, so the rows' numbers can stand for them.
            rows, scheme = np.arange(len(self.X)), self.neighbours
            asked = count if scheme == "auto" else scheme
            folds = make_folds(asked, rows, rows, groups=self.layout.groups, seed=self.seed)
        else:
            folds = self.layout.folds(count, self.seed)
        new = "new groups" if self.layout.times is None else "later rows"
        self.notices.append(
            f"The held-out error is for {new}. The leave-one-out estimate, the certificate and the "
            f"bounds take the rows as independent, so they say nothing about {new}."
        )
        if (count := folds.units.max() + 1) < _FOLDS:
            self.notices.append(f"With only {count} groups, the held-out error is very uncertain.")
        return folds

    def announce(self, steps: int) -> None:
        """Log what the whole analysis will cost if it is long. Its first run is a small part."""
        n = len(self.X)
        problem = build_problem(self.start, self.X, self.y, self.loss, self.folds, dtype="float32")
        recipe = Recipe(problem, Algorithm(step_size=self._usual_step), steps)
        runs = n + 1 if self.neighbours == "loo" and self._independent else len(problem.splits)
        with Workers(self.n_jobs, at_most=runs) as workers:
            n_bytes = self._bytes + require_room(recipe, workers.local)
            looks = [min(_FIRST_STEPS, steps)]
            if self.neighbours == "auto" and self._independent:
                looks = sorted({*looks, steps})
            audit = sum(math.ceil(batch / workers.threads) for batch in _AUDIT_BATCHES)
            safe = min(_SAFE_STEPS, steps) * math.ceil((_SAFE_NEIGHBOURS + 1) / workers.count)
            checkpoints = math.ceil((steps.bit_length() + 2) / min(4, workers.count))
            serial = (
                max(looks)
                + audit * sum(looks)
                + steps * math.ceil(runs / workers.count)  # needed if the audit fails
                + _SAFE_STEP_COST * safe
                + _CURVATURE_COST * checkpoints
                + _THEORY_COST
            )
            what = f"The whole analysis: {n:,} rows for up to {steps:,} steps"
            announce_work(what, serial, Engine(recipe), workers, n_bytes)

    @property
    def _independent(self) -> bool:
        return self._plain and len(np.unique(self.duplicates)) == len(self.X)

    def train_main(
        self, step_size: float | None, steps: int
    ) -> tuple[Run[TwoLayerNet], LeaveOneOutEstimate]:
        """Train the run that learns, with neighbours unless the audited estimate can stand in.

        Returns:
            The run, and the estimate. That covers exactly the steps of a run without neighbours.
        """
        self.progress("Training", 0, steps)
        step_size = self._usual_step if step_size is None else step_size
        descend = partial(self._train, "Training", step_size=step_size, dtype="float32")
        runs: list[Run[TwoLayerNet]] = []

        def estimate_through(last: int) -> tuple[Run[TwoLayerNet], LeaveOneOutEstimate]:
            subfolder = f"look-{len(runs) + first_look}"
            if shorter := [run for run in runs if run.steps <= last]:
                run = shorter[-1].resume(last, **self._controls("Training", subfolder))
            else:
                run = descend(subfolder, steps=last)
            runs.append(run)
            self._refuse_divergence(run)
            told = partial(self.progress, "Estimating leave-one-out")
            return run, estimate_leave_one_out(
                run, seed=self.seed, n_jobs=self.n_jobs, progress=told
            )

        if self._plain and not self._independent:
            notice = f"{len(self.X) - self.duplicates.max() - 1:,} row(s) repeat an earlier one"
            together = self.folds.units.max() + 1 < len(self.X)
            notice += ", and each shares a fold with its copies." if together else " by chance."
            if isinstance(self.neighbours, str):
                notice += f" So {_FOLDS} folds were used instead of leave-one-out."
            self.notices.append(notice)
        wanted = self.neighbours == "auto" and self._independent
        small = wanted and len(self.X) * steps <= _CHEAP_ROW_STEPS
        first_look = 0 if small and steps > _FIRST_STEPS else 1
        run, estimate = estimate_through(min(_FIRST_STEPS, steps))
        if wanted:
            for attempts_left in (2, 1, 0):
                # The audit must reach as far past the best step as measured folds would have gone.
                needed = min(steps, estimate.best_step + _PATIENCE)
                trusted = estimate.trusted_through
                if trusted == run.steps >= needed:
                    self._note_learning_rate(run)
                    return run, estimate
                if trusted < min(needed, run.steps) or not attempts_left:
                    break
                run, estimate = estimate_through(steps if trusted < needed else needed)
            self.notices.append(
                f"The leave-one-out estimate failed its audit after step {trusted:,}, so the "
                f"held-out risk was measured with {_FOLDS} folds."
            )
        scheme = LeaveOneOut() if self.neighbours == "loo" and self._independent else self.scheme
        run = descend("measured", steps=steps, neighbours=scheme, patience=_PATIENCE)
        if scheme is self.scheme and run.held_out is not None:
            self.folds = run.held_out.folds
        self._refuse_divergence(run)
        self._note_learning_rate(run)
        return run, estimate

    def train_safe(self, most_steps: int) -> Run[TwoLayerNet]:
        """Train at the safe step, in float64, since the neighbours differ by little there."""
        # The rows are drawn at random, from those without a duplicate as far as they last.
        shuffled = np.random.default_rng(self.seed).permutation(len(self.X))
        repeated = np.bincount(self.duplicates)[self.duplicates[shuffled]] > 1
        scheme = LeaveOneOut(shuffled[np.argsort(repeated, kind="stable")][:_SAFE_NEIGHBOURS])
        stage, steps = "Training the safe run", min(_SAFE_STEPS, most_steps)
        return self._train(stage, "safe", steps=steps, neighbours=scheme, checkpoints=range(steps))

    def train_other(self, main: Run[TwoLayerNet], target: Target) -> Score | None:
        """Return the score on folds that ignore the groups or the drift, if any were found."""
        if (folds := self.layout.other_folds(self.seed)) is None:
            return None
        stage, step_size = "Training on shuffled folds", main.step_sizes[0]
        settings = {"steps": main.recipe.steps, "patience": _PATIENCE, "dtype": "float32"}
        held = self._train(
            stage, "shuffled", step_size=step_size, neighbours=folds, **settings
        ).held_out
        return None if held is None else replace(held, target=target).score

    def _train(self, stage: str, subfolder: str, **settings: Any) -> Run[TwoLayerNet]:
        settings |= self._controls(stage, subfolder)
        return train(self.start, self.X, self.y, self.loss, **settings)

    def _controls(self, stage: str, subfolder: str) -> dict[str, Any]:
        return {
            "n_jobs": self.n_jobs,
            "progress": partial(self.progress, stage),
            "checkpoint_folder": self.checkpoint_folder and self.checkpoint_folder / subfolder,
        }

    def _smaller_step(self, run: Run[TwoLayerNet]) -> str:
        return argument("step_size", min(self._usual_step, run.step_sizes[0] / 4))

    def _refuse_divergence(self, run: Run[TwoLayerNet]) -> None:
        risk = run.train_risk
        if risk[-1] > 1.001 * risk[0]:
            raise InputError(
                f"Descent diverged at step {np.argmax(risk > 1.001 * risk[0])}: with the learning "
                f"rate {run.step_sizes[0]:.3g} the training risk rose from {risk[0]:.3g} to "
                f"{risk[-1]:.3g}. Use a smaller one, such as {self._smaller_step(run)}."
            )

    def _note_learning_rate(self, run: Run[TwoLayerNet]) -> None:
        if len(rises := np.flatnonzero(np.diff(run.train_risk) > 1e-4 * run.train_risk[0])):
            self.notices.append(
                f"The training risk rose at step {rises[0] + 1:,}, so descent was unstable and the "
                "held-out error may not hold for the full run. Try a lower learning rate: "
                f"{self._smaller_step(run)}."
            )
        elif run.step_sizes.sum() < self._usual_step / 2:
            self.notices.append(
                "The whole run moved less than one step at the usual learning rate, so it says "
                f"little of what can be learnt. Try {argument('step_size', self._usual_step)}."
            )
