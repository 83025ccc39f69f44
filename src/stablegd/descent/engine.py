"""The engine: it advances the full run and its neighbours together, a round at a time.

A round is one leg for each run. All of a run's state is in its weights, and every sum over runs has
a fixed order, so the result depends neither on the rounds' lengths nor on the workers.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from stablegd.base.arrays import Floats
from stablegd.descent.problem import Problem, Share
from stablegd.descent.workers import Workers
from stablegd.models.leg import Leg, LegResult, Rows, advance
from stablegd.models.protocol import Model

# A risk this many times its start will not come back, even where it cannot overflow.
_BLOW_UP = 1e8


class Diverged(Exception):
    """A run blew up at `step`."""

    def __init__(self, step: int) -> None:
        self.step = step


@dataclass(frozen=True)
class Best:
    """The step with the lowest held-out risk so far, and a point from which to replay to it."""

    step: int
    predictions: Floats
    replay_step: int
    replay_weights: Floats


class Engine:
    """The weights of all runs, the full run's first, and what was recorded at each step."""

    def __init__(self, problem: Problem, step_sizes: Floats, workers: Workers) -> None:
        self.problem, self.step_sizes = problem, step_sizes
        self._workers, self._rows = workers, problem.rows()
        start = problem.start.parameters.astype(problem.dtype)
        self.weights = np.tile(start, (len(problem.shares), 1))
        self.step = 0
        self.best: Best | None = None
        entries = len(step_sizes) + 1
        self.train_risk, self.held_out_risk = np.zeros(entries), np.zeros(entries)
        self.test_risk, self.gap = np.zeros(entries), np.zeros(entries)
        self.largest_slope, self.step_lengths = np.zeros(entries), np.zeros(entries - 1)
        self._start_risk = 0.0

    def advance(self, steps: int) -> None:
        """Take `steps` steps in every run. With 0 steps, record the present one."""
        origin, problem = self.weights[0].copy(), self.problem
        sizes = self.step_sizes[self.step : self.step + steps]
        work = partial(_advance_share, problem.start, self._rows, sizes)
        tasks = list(zip(problem.shares, self.weights, strict=True))
        held, worst = [], np.zeros(steps + 1)
        for index, leg in enumerate(self._workers.map(work, tasks)):
            self.weights[index] = leg.parameters
            worst = np.maximum(worst, leg.risks)
            worst[1:][~np.isfinite(leg.step_lengths)] = np.inf
            if index == 0:
                full = leg
            else:
                held.append(leg.predictions)

        if self.step == 0:
            self._start_risk = float(worst[0])
        ceiling = _BLOW_UP * self._start_risk if self._start_risk else np.inf
        if (failed := ~np.isfinite(worst) | (worst > ceiling)).any():
            raise Diverged(self.step + int(np.argmax(failed)))

        span = slice(self.step, self.step + steps + 1)
        self._record_full_run(span, full)
        if held:
            self._record_neighbours(span, full, np.concatenate(held, axis=1), origin)
        self.step += steps

    def weights_at_best_step(self, best: Best) -> Floats:
        """Replay the full run through the part of a round that led to the best step."""
        sizes = self.step_sizes[best.replay_step : best.step]
        task = self.problem.shares[0], best.replay_weights
        return _advance_share(self.problem.start, self._rows, sizes, task).parameters

    def _mean_loss(self, predictions: Floats, targets: Floats) -> Floats:
        with np.errstate(over="ignore", invalid="ignore"):
            losses = self.problem.loss.value(predictions, targets)
        return np.asarray(np.ascontiguousarray(losses).mean(axis=1))

    def _record_full_run(self, span: slice, full: LegResult) -> None:
        self.train_risk[span], self.largest_slope[span] = full.risks, full.largest_slopes
        self.step_lengths[span.start : span.stop - 1] = full.step_lengths
        if tested := len(self.problem.test_rows):
            targets = self.problem.targets[self.problem.test_rows]
            self.test_risk[span] = self._mean_loss(full.predictions[:, :tested], targets)

    def _record_neighbours(
        self, span: slice, full: LegResult, predictions: Floats, origin: Floats
    ) -> None:
        problem = self.problem
        targets = problem.targets[problem.held_rows]
        risks = self._mean_loss(predictions, targets)
        if not np.isfinite(risks).all():
            raise Diverged(span.start + int(np.argmin(np.isfinite(risks))))
        trained = full.risks
        if len(problem.compared_rows):
            trained = self._mean_loss(full.predictions[:, len(problem.test_rows) :], targets)
        self.held_out_risk[span], self.gap[span] = risks, risks - trained
        lowest = int(np.argmin(risks))
        if self.best is None or risks[lowest] < self.held_out_risk[self.best.step]:
            self.best = Best(span.start + lowest, predictions[lowest].copy(), span.start, origin)


def _advance_share(
    model: Model, rows: Rows, step_sizes: Floats, task: tuple[Share, Floats]
) -> LegResult:
    share, weights = task
    return advance(model, rows, Leg(weights, share.trained(), share.watched, step_sizes))
