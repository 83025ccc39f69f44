"""All that the engine knows between two rounds. This is what a checkpoint holds."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from stablegd.base.arrays import Floats
from stablegd.training.distances import Distances


@dataclass(frozen=True)
class Best:
    """The step with the lowest held-out risk so far, and the runs from which to replay to it."""

    step: int
    predictions: Floats
    replay_step: int
    replay_runs: Floats


@dataclass(frozen=True)
class State:
    """Never changed, only replaced, so that an interruption cannot leave half a round.

    Attributes:
        runs: (runs, 1, p), the weights, or with momentum (runs, 2, p), the velocities too. The
            full run is first.
        attempt: How often a run with automatic step sizes has begun again.
        start_risk: The highest risk of any run at step 0.
        probe_step: The step at which the automatic step size is next set.
        sharpest: The direction that the last probe found.
        kept: The full run's weights at each checkpoint so far, by step.
        distances: At the same steps, if there are neighbours.
    """

    runs: Floats
    attempt: int = 0
    step: int = 0
    best: Best | None = None
    start_risk: float = 0.0
    probe_step: int = 0
    sharpest: Floats | None = None
    kept: Mapping[int, Floats] = field(default_factory=dict)
    distances: tuple[Distances, ...] = ()


@dataclass(frozen=True)
class Records:
    """One entry for each step, filled in place. Those past the state's step mean nothing."""

    train_risk: Floats
    held_out_risk: Floats
    test_risk: Floats
    gap: Floats
    largest_slope: Floats
    step_lengths: Floats

    @classmethod
    def blank(cls, steps: int) -> Self:
        """Make room for a run of `steps` steps."""
        train, held_out, test, gap, slope = (np.zeros(steps + 1) for _ in range(5))
        return cls(train, held_out, test, gap, slope, np.zeros(steps))
