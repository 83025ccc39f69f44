"""Take a finished run's steps again, for whatever needs iterates that the run did not keep."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from stablegd.backends.leg import Leg, Rows, advance
from stablegd.base.arrays import Floats
from stablegd.base.rows import in_precision
from stablegd.training.run import Run


class Replay:
    """The full run of plain descent, or the run without one row, from its start.

    Attributes:
        step: The steps taken so far.
        parameters: The weights at that step.
    """

    def __init__(
        self, run: Run[Any], *, without: int | None = None, dtype: DTypeLike | None = None
    ) -> None:
        n, precision = len(run.X), np.dtype(dtype or run.dtype)
        self._run, self.step = run, 0
        self.parameters: Floats = run.start.parameters.astype(precision)
        inputs = in_precision(run.X, precision)
        self._rows = Rows(inputs, run.y.reshape(n, -1), np.full(n, 1 / n), run.loss)
        self._left_out = np.array([] if without is None else [without], np.intp)
        self._trained = np.delete(np.arange(n), self._left_out)

    def advance_to(self, step: int) -> Floats:
        """Go on to `step`, and return the predictions from the present step to it, both included.

        They are shaped (steps, rows, k), for all rows or else for the one left out.
        """
        sizes, full = self._run.step_sizes[self.step : step], not len(self._left_out)
        leg = Leg(self.parameters, self._trained, self._left_out, sizes, watch_trained=full)
        result = advance(self._run.start, self._rows, leg)
        self.step, self.parameters = step, result.parameters
        return result.predictions
