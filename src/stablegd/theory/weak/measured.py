"""What the measured eigenvalues add to declared constants: a pointwise ε_s, and a test of each."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from stablegd.base.arrays import Floats
from stablegd.base.errors import InputError
from stablegd.spectrum.hessian import Curvature
from stablegd.theory.bound import Hypothesis
from stablegd.theory.declared import Constants
from stablegd.training.run import Run


class Measured:
    """The Hessian's ends at each of a run's checkpoints, with the error of each."""

    def __init__(self, run: Run[Any], curvatures: Sequence[Curvature]) -> None:
        if not (
            isinstance(curvatures, Sequence)
            and len(curvatures) == len(run.checkpoints)
            and all(isinstance(entry, Curvature) for entry in curvatures)
        ):
            raise InputError(
                f"curvatures must hold one Curvature for each of the run's {len(run.checkpoints)} "
                "checkpoints. Pass curvature_along(run)."
            )
        self._run = run
        self._ends = np.array([(c.smallest, c.largest) for c in curvatures])
        self._converged = np.array(
            [(c.smallest_converged, c.largest_converged) for c in curvatures]
        )
        self._errors = np.array([c.tolerance for c in curvatures]) * np.abs(self._ends).max(axis=1)

    def least_constants(self) -> dict[str, Floats]:
        """Return what β, ε and ρ must at least be, from each step's measurement (steps + 1,).

        Iteration approaches both ends from inside, so β and ε need no convergence. By Weyl's
        inequality an end moves at most ρ times as far as the weights do.
        """
        run, errors = self._run, self._errors
        points = [model.parameters for model in run.checkpoint_models]
        moves = np.array([np.linalg.norm(b - a) for a, b in pairwise(points)])
        known = self._converged[1:] & self._converged[:-1]
        changes = (known * np.abs(np.diff(self._ends, axis=0))).max(axis=1, initial=0.0)
        rates = (changes - errors[1:] - errors[:-1]) / np.where(moves > 0, moves, np.inf)
        at_checkpoints = {
            "beta": np.abs(self._ends).max(axis=1) - errors,
            "epsilon": -self._ends[:, 0] - errors,
            "rho": np.concatenate([[0.0], rates]),
        }
        least: dict[str, Floats] = {symbol: np.zeros(run.steps + 1) for symbol in at_checkpoints}
        for symbol, values in at_checkpoints.items():
            least[symbol][run.checkpoints] = values
        return least

    def negativity(self, constants: Constants) -> Floats:
        """Return ε_s ≥ −λmin at each step (steps + 1,), and never more than the declared ε.

        A checkpoint's value holds at that step alone. Elsewhere ρ times the path from it is added.
        """
        run, usable = self._run, self._converged[:, 0]
        path = np.concatenate([[0.0], np.cumsum(run.step_lengths)])
        negativity = np.full(run.steps + 1, constants.weak_convexity)
        values = self._errors - self._ends[:, 0]
        for step, value in zip(run.checkpoints[usable], values[usable], strict=True):
            away = np.abs(path - path[step])
            drift = away * np.where(away > 0, constants.hessian_lipschitz, 0.0)
            negativity = np.minimum(negativity, np.maximum(value + drift, 0.0))
        return negativity

    def hypothesis(self) -> Hypothesis:
        """State what `negativity` takes on trust."""
        steps, usable = self._run.steps, int(self._converged[:, 0].sum())
        detail = (
            f"It was measured at {usable:,} of {steps + 1:,} steps, by an iteration that "
            "approaches it from above."
        )
        if failed := len(self._ends) - usable:
            detail += f" {failed:,} more did not converge, and are not used."
        if usable <= steps:
            detail += (
                " A checkpoint's value does not bound the steps between, so there ρ times the "
                "path from it is added. Keep more checkpoints for a tighter bound."
            )
        return Hypothesis("The measured λmin gives ε_s", "assumed", detail, steps)
