"""Take a finished run's steps again, for whatever needs iterates that the run did not keep."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from stablegd.backends.selection import choose_stepper
from stablegd.backends.stepper import Rows, Segment, Split
from stablegd.base.arrays import Floats
from stablegd.base.rows import in_precision
from stablegd.training.run import Run


class Replay:
    """The full run, or the run without one row, from its start and by its own algorithm.

    Attributes:
        step: The steps taken so far.
        risks: The full run's training risk at each iterate of the last `advance_to`.
    """

    def __init__(
        self, run: Run[Any], *, without: int | None = None, dtype: DTypeLike | None = None
    ) -> None:
        assert run.algorithm is not None, "callers accept only a run whose algorithm is known"
        n, precision = len(run.X), np.dtype(dtype or run.dtype)
        weights = np.full(n, 1 / n) if run.sample_weight is None else run.sample_weight
        rows = Rows(in_precision(run.X, precision), run.y.reshape(n, -1), weights, run.loss)
        left_out = np.array([] if without is None else [without], np.intp)
        whole = without is None
        self._split = Split(n, left_out, watched=left_out, watch_trained=whole, scored=whole)
        self._stepper = choose_stepper(run.start, rows, run.algorithm, run.steps)
        self._state = self._stepper.initial_state(run.start.parameters.astype(precision))
        self._step_sizes, self.step = run.step_sizes, 0

    @property
    def parameters(self) -> Floats:
        """The weights at the present step."""
        return self._state["weights"]

    def advance_to(self, step: int) -> Floats:
        """Go on to `step`, and return the predictions from the present step to it, both included.

        They are shaped (steps, rows, k), for all rows or else for the one left out.
        """
        segment = Segment(self.step, self._step_sizes[self.step : step])
        (result,) = self._stepper.advance(segment, [self._split], [self._state])
        self.step, self._state, self.risks = step, result.state, result.risks
        return result.predictions
