"""Hold an estimate against the exact left-out runs of a few rows."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from stablegd.base.arrays import Floats, Indices
from stablegd.spectrum.tangent import tangent_kernel
from stablegd.training.run import Run

TOLERANCE = 0.1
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
        return int(np.argmax(np.append(self.error[1:] > TOLERANCE, True)))

    def __repr__(self) -> str:
        return (
            f"Audit({len(self.rows)} rows, largest error={self.error.max():.2%}, "
            f"last kernel_drift={self.kernel_drift[-1]:.2%})"
        )


def kernel_drift(run: Run[Any]) -> Floats:
    """Measure how far the tangent kernel has moved at each checkpoint, relative to its size."""
    inputs = run.X[:: -(-len(run.X) // _DRIFT_ROWS)]
    start, *later = (tangent_kernel(model, inputs) for model in run.checkpoint_models)
    moves = np.array([0.0, *(np.linalg.norm(kernel - start) for kernel in later)])
    size = np.linalg.norm(start)
    return np.asarray(moves / size if size else np.where(moves > 0, np.inf, 0.0))
