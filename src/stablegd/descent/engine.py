"""The engine: it advances the full run and its neighbours together, a round at a time.

A round is one leg for each run. Every sum over runs has a fixed order, and the step size is set
at fixed steps, so the result depends neither on the rounds' lengths nor on the workers.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from stablegd.base.arrays import Floats, Indices
from stablegd.descent.problem import Problem, Share
from stablegd.descent.sharpness import next_probe, sharpness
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
class Method:
    """How every run steps. `Leg` defines the update.

    Attributes:
        step_sizes: For each step. Automatic ones are filled in as the run goes.
        step_times_sharpness: η·λmax for automatic step sizes, or None.
    """

    step_sizes: Floats
    momenta: Floats | None = None
    weight_decay: float = 0.0
    step_times_sharpness: float | None = None


@dataclass(frozen=True)
class Best:
    """The step with the lowest held-out risk so far, and a state from which to replay to it."""

    step: int
    predictions: Floats
    replay_step: int
    replay_state: Floats


class Engine:
    """The state of all runs, the full run's first, and what was recorded at each step.

    Attributes:
        state: (runs, 1, p), the weights, or with momentum (runs, 2, p), the velocities too.
    """

    def __init__(
        self, problem: Problem, method: Method, workers: Workers, keep_neighbours: bool
    ) -> None:
        self.problem, self.method = problem, method
        self._workers, self._rows = workers, problem.rows()
        self._kept_runs = len(problem.shares) if keep_neighbours else 1
        start = problem.start.parameters
        shape = len(problem.shares), 1 if method.momenta is None else 2, len(start)
        self.state = np.zeros(shape, problem.dtype)
        self.state[:, 0] = start
        self.step = 0
        self.best: Best | None = None
        entries = len(method.step_sizes) + 1
        self.train_risk, self.held_out_risk = np.zeros(entries), np.zeros(entries)
        self.test_risk, self.gap = np.zeros(entries), np.zeros(entries)
        self.largest_slope, self.step_lengths = np.zeros(entries), np.zeros(entries - 1)
        self._start_risk = 0.0
        self._probe_step = entries if method.step_times_sharpness is None else 0
        self._sharpest: Floats | None = None

    @property
    def weights(self) -> Floats:
        """(runs, p)."""
        return self.state[:, 0]

    def advance(self, steps: int) -> None:
        """Take `steps` steps in every run, or fewer if a probe is due. With 0, record this one."""
        if self.step == self._probe_step:
            self._set_step_size()
        steps = min(steps, self._probe_step - self.step)
        origin = self.state[: self._kept_runs].copy()
        held, worst = [], np.zeros(steps + 1)
        for index, leg in enumerate(self._legs(self.state, self.step, self.step + steps)):
            self.state[index, 0] = leg.parameters
            if leg.velocity is not None:
                self.state[index, 1] = leg.velocity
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

    def weights_at_best_step(self, best: Best) -> list[Floats]:
        """Replay the kept runs through the part of a round that led to the best step."""
        return [
            leg.parameters for leg in self._legs(best.replay_state, best.replay_step, best.step)
        ]

    def _legs(self, state: Floats, begin: int, end: int) -> Iterator[LegResult]:
        method = self.method
        momenta = None if method.momenta is None else method.momenta[begin:end]
        part = Method(method.step_sizes[begin:end], momenta, method.weight_decay)
        work = partial(_advance_share, self.problem.start, self._rows, part)
        return self._workers.map(work, list(zip(self.problem.shares, state, strict=False)))

    def _set_step_size(self) -> None:
        """Watch the full run, since a neighbour has fewer rows and so a flatter loss."""
        method, trained = self.method, self.problem.shares[0].trained()
        assert method.step_times_sharpness is not None
        with np.errstate(over="ignore", invalid="ignore"):
            largest, self._sharpest = sharpness(
                self.problem.start, self._rows, trained, self.weights[0], self._sharpest
            )
        if not np.isfinite(largest):
            raise Diverged(self.step)
        size = method.step_times_sharpness / (largest + method.weight_decay or 1.0)
        if self.step:
            size = min(size, method.step_sizes[self.step - 1])
        self._probe_step = next_probe(self.step)
        method.step_sizes[self.step : self._probe_step] = size

    def _mean_loss(self, predictions: Floats, rows: Indices) -> Floats:
        problem = self.problem
        with np.errstate(over="ignore", invalid="ignore"):
            losses = np.ascontiguousarray(problem.loss.value(predictions, problem.targets[rows]))
            weights = None if problem.weights is None else problem.weights[rows]
            return np.asarray(np.average(losses, axis=1, weights=weights))

    def _record_full_run(self, span: slice, full: LegResult) -> None:
        self.train_risk[span], self.largest_slope[span] = full.risks, full.largest_slopes
        self.step_lengths[span.start : span.stop - 1] = full.step_lengths
        if len(tested := self.problem.test_rows):
            self.test_risk[span] = self._mean_loss(full.predictions[:, : len(tested)], tested)

    def _record_neighbours(
        self, span: slice, full: LegResult, predictions: Floats, origin: Floats
    ) -> None:
        problem = self.problem
        risks = self._mean_loss(predictions, problem.held_rows)
        if not np.isfinite(risks).all():
            raise Diverged(span.start + int(np.argmin(np.isfinite(risks))))
        trained = full.risks
        if len(problem.compared_rows):
            compared = full.predictions[:, len(problem.test_rows) :]
            trained = self._mean_loss(compared, problem.compared_rows)
        self.held_out_risk[span], self.gap[span] = risks, risks - trained
        lowest = int(np.argmin(risks))
        if self.best is None or risks[lowest] < self.held_out_risk[self.best.step]:
            self.best = Best(span.start + lowest, predictions[lowest].copy(), span.start, origin)


def _advance_share(
    model: Model, rows: Rows, method: Method, task: tuple[Share, Floats]
) -> LegResult:
    share, (weights, *velocity) = task
    steps = method.step_sizes, method.weight_decay, method.momenta
    leg = Leg(weights, share.trained(), share.watched, *steps, velocity[0] if velocity else None)
    return advance(model, rows, leg)
