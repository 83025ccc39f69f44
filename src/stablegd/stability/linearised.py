"""Every left-out run at once, as a linear response to the run that happened.

With the Jacobian frozen and the Hessian cut down to its Gauss-Newton part, the offset δ_i of the
run without row i obeys

    δ_i ← (I − η·A)·δ_i + (η/n)·(g′_i + g″_i·D_i)·∇f_i,   A = (1/n)·Σ_j g″_j·∇f_j ∇f_jᵀ,

where D_i = ⟨∇f_i, δ_i⟩ is the change in row i's own prediction. In A's eigenbasis a step is
elementwise. Outside the kernel's low-rank factor A is taken as 0.
"""

from functools import partial
from typing import Any

import numpy as np

from stablegd.base.arrays import Floats
from stablegd.base.compiled import compiled
from stablegd.spectrum.low_rank import KernelFactor
from stablegd.training.replay import Replay
from stablegd.training.trajectory import Trajectory

# A is decomposed again once g″ has moved by this share of its mean.
_STALE = 0.02
_LONGEST_SEGMENT = 128


def segment_ends(run: Trajectory[Any], last: int) -> list[int]:
    """Split the steps up to `last`, finely at first, where g″ changes fast, and at checkpoints."""
    ends, step = {last, *run.checkpoints[run.checkpoints < last].tolist()}, 0
    while (step := step + min(_LONGEST_SEGMENT, max(1, step // 4))) < last:
        ends.add(step)
    return sorted(ends)


class LinearisedRuns:
    """The offsets of all n left-out runs, advanced beside a replay of the full run."""

    def __init__(self, run: Trajectory[Any], factor: KernelFactor) -> None:
        self._run, self._factor, self._replay = run, factor, Replay(run)
        n, rank = factor.features.shape
        self._basis, self._features = np.eye(rank), np.ascontiguousarray(factor.features)
        self._eigenvalues: Floats = np.zeros(rank)
        self._curvatures: Floats = np.zeros(n)
        # δ_i is offsets[i] in the basis, plus totals[i] times what the factor misses of ∇f_i.
        self._offsets, self._totals = np.zeros((n, rank)), np.zeros(n)

    def advance_to(self, step: int) -> Floats:
        """Go on to `step`, and return each row's left-out prediction (steps, n), ends included."""
        run, sizes = self._run, self._run.step_sizes[self._replay.step : step]
        fitted, targets = self._replay.advance_to(step), run.y.reshape(len(run.X), -1)
        slopes = run.loss.first(fitted, targets)[..., 0]
        bends = run.loss.second_product(fitted, targets, np.ones_like(fitted))[..., 0]
        curvatures = bends.mean(axis=0)
        if np.abs(curvatures - self._curvatures).sum() > _STALE * np.abs(self._curvatures).sum():
            self._decompose(curvatures)
        changes = np.empty(slopes.shape[::-1])
        _respond(
            self._features,
            self._factor.remainder,
            self._eigenvalues,
            self._curvatures,
            np.ascontiguousarray(slopes.T),
            sizes / len(run.X),
            self._offsets,
            self._totals,
            changes,
        )
        return np.asarray(fitted[..., 0] + changes.T)

    def squared_distances(self) -> Floats:
        """Return each ‖δ_i‖²."""
        missed = self._factor.remainder * self._totals**2
        return np.asarray(np.einsum("ia,ia->i", self._offsets, self._offsets) + missed)

    def stability(self) -> float:
        """Return the mean over i ≠ j of ‖δ_i − δ_j‖²."""
        n, centre = len(self._offsets), self._offsets.mean(axis=0)
        distances = self.squared_distances()
        missed = self._factor.remainder @ self._totals**2 / n**2
        return float(2 * n / (n - 1) * (distances.mean() - centre @ centre - missed))

    def changes_at(self, kernel: Floats) -> Floats:
        """Return ⟨∇f(x), δ_i⟩ (q, n) for new inputs, from their kernel (q, n) with the rows."""
        features = self._factor.features_of(kernel) @ self._basis
        missed = kernel - features @ self._features.T
        return np.asarray(features @ self._offsets.T + missed * self._totals)

    def _decompose(self, curvatures: Floats) -> None:
        weighted = self._features * np.sqrt(np.abs(curvatures))[:, None]
        concave = weighted[curvatures < 0]  # only a user's own loss has such rows
        self._eigenvalues, turn = np.linalg.eigh(weighted.T @ weighted - 2 * concave.T @ concave)
        self._features, self._offsets = self._features @ turn, self._offsets @ turn
        self._basis, self._curvatures = self._basis @ turn, curvatures


@partial(compiled, fastmath={"reassoc", "contract"})
def _respond(
    features: Floats,
    remainder: Floats,
    eigenvalues: Floats,
    curvatures: Floats,
    slopes: Floats,
    rates: Floats,
    offsets: Floats,
    totals: Floats,
    changes: Floats,
) -> None:
    """Take the steps for one row at a time, so that its offset stays in the cache.

    `rates` is η/n for each step, `slopes` and `changes` are (n, steps + 1), and the eigenvalues are
    those of n·A.
    """
    for row in range(len(features)):
        feature, offset, change = features[row], offsets[row], 0.0
        for axis in range(len(feature)):
            change += feature[axis] * offset[axis]
        changes[row, 0] = change + remainder[row] * totals[row]
        for step in range(len(rates)):
            # g″·D cancels the row's own share of A, which holds only the part within the basis.
            rate = rates[step]
            push, change = rate * (slopes[row, step] + curvatures[row] * change), 0.0
            for axis in range(len(feature)):
                moved = (1.0 - rate * eigenvalues[axis]) * offset[axis] + push * feature[axis]
                offset[axis] = moved
                change += feature[axis] * moved
            totals[row] += rate * slopes[row, step]
            changes[row, step + 1] = change + remainder[row] * totals[row]
