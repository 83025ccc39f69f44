"""`estimate_leave_one_out`: the linearised left-out runs, and their audit."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from operator import call, methodcaller
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from stablegd.backends.stepper import Split
from stablegd.base.arrays import Floats, Indices, as_count
from stablegd.base.errors import InputError, MeasurementWarning, warn
from stablegd.base.memory import require_memory
from stablegd.base.rows import as_rows
from stablegd.base.threads import single_threaded_blas
from stablegd.base.workers import Workers
from stablegd.heldout.schemes import LeaveOneOut, distinct_rows, within
from stablegd.heldout.splitting import make_folds
from stablegd.models.examples import read_inputs
from stablegd.spectrum.low_rank import MOST_RANK, KernelFactor, factor_kernel
from stablegd.spectrum.tangent import tangent_kernel
from stablegd.stability.linearised import LinearisedRuns, segment_ends
from stablegd.training.replay import Replay
from stablegd.training.trajectory import Trajectory, require_plain_descent

_INFLUENTIAL_ROWS, _RANDOM_ROWS = 2, 6
# A direction of the kernel that decays by less than this in the whole run is taken as not decaying.
_NEGLIGIBLE_DECAY = 0.05
_AUDIT_TOLERANCE = 0.1
_DRIFT_ROWS = 128


@dataclass(frozen=True, eq=False, repr=False)
class Audit:
    """The estimate beside real runs, on a few rows.

    Attributes:
        rows: The rows whose left-out runs were trained.
        measured_risk: (steps + 1,), the mean left-out loss of those rows in the real runs.
        estimated_risk: The same by the estimate.
        kernel_drift: At each of the run's checkpoints, ‖K − K₀‖/‖K₀‖ in the Frobenius norm,
            measured on up to 128 evenly spaced rows. The estimate takes it to be 0.
    """

    rows: Indices
    measured_risk: Floats
    estimated_risk: Floats
    kernel_drift: Floats

    @property
    def error(self) -> Floats:
        """At each step, |estimated − measured|/measured. It is infinite if either has blown up."""
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            difference = np.abs(self.estimated_risk - self.measured_risk)
            return np.fmin(np.where(difference == 0, 0.0, difference / self.measured_risk), np.inf)

    @property
    def passes_through(self) -> int:
        """The last step before the error first exceeds 10%."""
        return int(np.argmax(np.append(self.error[1:] > _AUDIT_TOLERANCE, True)))

    def __repr__(self) -> str:
        return (
            f"Audit({len(self.rows)} rows, largest error={self.error.max():.2%}, "
            f"last kernel_drift={self.kernel_drift[-1]:.2%})"
        )


@dataclass(frozen=True, eq=False, repr=False)
class LeaveOneOutEstimate:
    """Leave-one-out, estimated from one run. Nothing is promised past `trusted_through`.

    Attributes:
        risk: (steps + 1,), the mean loss of each row under the run without it. It is infinite
            where the estimate has blown up.
        predictions: (steps + 1, n), each row's prediction by that run.
        mean_squared_distance: At each of the run's checkpoints, the mean of ‖w_i − w‖².
        stability: At the same steps, the mean of ‖w_i − w_j‖² over pairs of left-out runs.
        audit: The estimate beside real runs, on a few rows.
    """

    risk: Floats
    predictions: Floats
    mean_squared_distance: Floats
    stability: Floats
    audit: Audit
    _run: Trajectory[Any]
    _factor: KernelFactor

    @property
    def trusted_through(self) -> int:
        """The last step before the audited rows' mean loss is first 10% off."""
        finite_through = int(np.argmax(np.append(np.isinf(self.risk[1:]), True)))
        return min(self.audit.passes_through, finite_through)

    @property
    def best_step(self) -> int:
        """The trusted step with the lowest risk. If it is the last, a later one may be better."""
        return int(np.argmin(self.risk[: self.trusted_through + 1]))

    def influence(self, X: object, step: int | None = None) -> Floats:
        """Estimate how the prediction at X would change if each training row were left out.

        Args:
            X: One input shaped like a row, or several.
            step: The run is replayed up to this step. The default is `best_step`, with a warning
                if trust ends before the run does.

        Returns:
            (n,) for one input shaped like a row, and (q, n) for q inputs in the form of the run's.
        """
        run = self._run
        if step is None and self.trusted_through < run.steps:
            warnings.warn(
                f"This explains step {self.best_step:,} of {run.steps:,}, since the estimate is "
                f"trusted only through step {self.trusted_through:,}. To explain the last step, "
                "use stablegd.influence(run, X).",
                MeasurementWarning,
                stacklevel=2,
            )
        step = self.best_step if step is None else as_count(step, "The step", 0)
        if step > run.steps:
            raise InputError(f"There is no step {step}. Choose one from 0 to {run.steps}.")
        if step > self.trusted_through:
            warnings.warn(
                f"The estimate is trusted only through step {self.trusted_through}.",
                MeasurementWarning,
                stacklevel=2,
            )
        given = as_rows(X, "X")
        single = not given.dtype.names and given.shape == run.X.shape[1:]
        inputs = read_inputs(run.start, given[None] if single else given)[1]
        with single_threaded_blas():
            runs = LinearisedRuns(run, self._factor)
            for end in segment_ends(run, step):
                runs.advance_to(end)
            changes = runs.changes_at(tangent_kernel(run.start, inputs, run.X))
        return changes[0] if single else changes

    def __repr__(self) -> str:
        return (
            f"LeaveOneOutEstimate(best_step={self.best_step}, estimated risk there="
            f"{self.risk[self.best_step]:.4g}, trusted through step {self.trusted_through} of "
            f"{self._run.steps}, {self.audit!r})"
        )


def estimate_leave_one_out(
    run: Trajectory[Any],
    *,
    audit_rows: ArrayLike | None = None,
    seed: int = 0,
    n_jobs: int | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> LeaveOneOutEstimate:
    """Estimate every left-out run from the full one, and audit that against a few real ones.

    The run must be plain descent on a model with one output. It needs no neighbours.

    Args:
        run: What `train` returned.
        audit_rows: The rows to train exactly. The default is 6 at random, and the 2 others whose
            estimated runs end furthest from the full one.
        seed: Draws those rows, and the pivots of the kernel's low-rank factor.
        n_jobs: The number of threads. None means all cores.
        progress: Called with the steps taken by all the replayed runs, and their total.
    """
    require_plain_descent(run)
    n, seed = len(run.X), as_count(seed, "The seed", 0)
    if run.start.n_outputs != 1:
        raise InputError(
            f"The estimate is for one output, and this model has {run.start.n_outputs}. "
            "Train with neighbours=KFold(10) to measure the held-out risk."
        )
    if audit_rows is None:
        audit_rows = np.random.default_rng(seed).permutation(n)[:_RANDOM_ROWS]
        influential = min(_INFLUENTIAL_ROWS, n - len(audit_rows))
    else:
        audit_rows, influential = distinct_rows(audit_rows, "audit_rows"), 0
    chosen = within(audit_rows, n)
    require_memory(
        n * (np.dtype(run.dtype).itemsize * (run.steps + 1) + 8 * 5 * min(n, MOST_RANK)),
        f"Estimating {n:,} left-out runs for {run.steps:,} steps",
        "Use fewer steps or fewer rows.",
    )
    warn(make_folds(LeaveOneOut(), run.X, run.y.reshape(n, -1)).notices)
    total, done = run.steps * (1 + len(chosen) + influential), 0

    def together(runs: Sequence[LinearisedRuns | Replay]) -> Iterator[tuple[slice, list[Floats]]]:
        nonlocal done
        begin = 0
        for end in segment_ends(run, run.steps):
            yield slice(begin, end + 1), list(workers.map_locally(_advance(end), runs))
            done, begin = done + (end - begin) * len(runs), end
            if progress is not None:
                progress(done, total)

    with Workers(n_jobs, at_most=1 + len(chosen)) as workers, np.errstate(all="ignore"):
        pivoted = partial(factor_kernel, run.start, run.X, _negligible_eigenvalue(run), seed)
        parts: list[Callable[[], Any]] = [pivoted, partial(_kernel_drift, run)]
        factor, drift = workers.map_locally(np.errstate(all="ignore")(call), parts)
        linearised = LinearisedRuns(run, factor)
        predictions, risk = np.empty((run.steps + 1, n), run.dtype), np.empty(run.steps + 1)
        exact, spreads = np.empty((run.steps + 1, len(chosen) + influential)), []
        for span, (estimated, *real) in together([linearised, *_without(run, chosen)]):
            predictions[span], risk[span] = estimated, _mean_loss(run, estimated, np.arange(n))
            exact[span, : len(chosen)] = np.hstack(real)[..., 0]
            if span.stop - 1 in run.checkpoints:
                spreads.append((linearised.squared_distances().mean(), linearised.stability()))
        if influential:
            furthest = np.argsort(-linearised.squared_distances(), kind="stable")
            extra = furthest[~np.isin(furthest, chosen)][:influential]
            for span, real in together(_without(run, extra)):
                exact[span, len(chosen) :] = np.hstack(real)[..., 0]
            chosen = np.concatenate([chosen, extra])
        measured_risk = _mean_loss(run, exact, chosen)
        estimated_risk = _mean_loss(run, predictions[:, chosen].astype(np.float64), chosen)
    audit = Audit(chosen, measured_risk, estimated_risk, drift)
    distance, stability = np.fmin(np.array(spreads).T, np.inf)
    return LeaveOneOutEstimate(risk, predictions, distance, stability, audit, run, factor)


def _advance(step: int) -> Callable[[LinearisedRuns | Replay], Floats]:
    # A thread has its own error state, and a blow-up is for the audit to report.
    return np.errstate(all="ignore")(methodcaller("advance_to", step))


def _without(run: Trajectory[Any], rows: Indices) -> list[Replay]:
    return [
        Replay(run, [Split(len(run.X), row, watched=row, scored=False)]) for row in rows[:, None]
    ]


def _mean_loss(run: Trajectory[Any], predictions: Floats, rows: Indices) -> Floats:
    losses = run.loss.value(predictions[..., None], run.y.reshape(len(run.X), -1)[rows])
    return np.asarray(np.fmin(losses.mean(axis=1), np.inf))


def _kernel_drift(run: Trajectory[Any]) -> Floats:
    """Measure how far the tangent kernel has moved at each checkpoint, relative to its size."""
    inputs = run.X[:: -(-len(run.X) // _DRIFT_ROWS)]
    start, *later = (tangent_kernel(model, inputs) for model in run.checkpoint_models)
    moves = np.array([0.0, *(np.linalg.norm(kernel - start) for kernel in later)])
    size = np.linalg.norm(start)
    return np.asarray(moves / size if size else np.where(moves > 0, np.inf, 0.0))


def _negligible_eigenvalue(run: Trajectory[Any]) -> float:
    """A direction of K with eigenvalue λ decays by about λ·g″·Σ_t η_t/n over the run."""
    if np.isinf(curvature := run.loss.suprema[1]):
        # A user's loss declares no bound on g″, so the largest at the checkpoints stands in.
        fitted = np.array([m.predict(run.X).reshape(-1, 1) for m in run.checkpoint_models])
        targets = run.y.reshape(len(run.X), -1)
        bends = run.loss.second_product(fitted, targets, np.ones_like(fitted))
        curvature = float(np.abs(bends).max())
    rate = curvature * float(run.step_sizes.sum()) / len(run.X)
    return _NEGLIGIBLE_DECAY / rate if rate else np.inf
