"""The stepper that hands each segment to the compiled loop."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import DTypeLike, NDArray

from stablegd.backends.numba import loop
from stablegd.backends.numba.workspace import Workspace, new_workspace
from stablegd.backends.stepper import NumpyStepper, Segment, SegmentResult, Split
from stablegd.base.arrays import Floats
from stablegd.models.losses import (
    LogCosh,
    Logistic,
    Loss,
    PseudoHuber,
    RobustLoss,
    Softmax,
    Squared,
)
from stablegd.models.two_layer import TwoLayerNet
from stablegd.optim.optimizers import GradientDescent, RunState

_LOSS_CODES: dict[type[Loss], int] = {
    Squared: loop.SQUARED,
    Logistic: loop.LOGISTIC,
    PseudoHuber: loop.PSEUDO_HUBER,
    LogCosh: loop.LOG_COSH,
    Softmax: loop.SOFTMAX,
}


@dataclass(frozen=True, eq=False)
class KernelStepper(NumpyStepper):
    """Gradient descent on a two-layer network, in the precision of the run's weights."""

    model: TwoLayerNet
    optimizer: GradientDescent
    # Building a workspace holds the GIL for longer than a short segment takes, so they are reused.
    _idle: defaultdict[np.dtype[Any], list[Workspace]] = field(
        default_factory=lambda: defaultdict(list), init=False, repr=False
    )

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of a workspace would lose its alignment, and the links between its views.
        return type(self), (self.model, self.rows, self.optimizer)

    @staticmethod
    def supports(optimizer: object, loss: Loss) -> TypeGuard[GradientDescent]:
        """Say whether the kernel has both. A subclass may differ, so the types must be exact."""
        return type(loss) in _LOSS_CODES and type(optimizer) is GradientDescent

    def advance_run(self, segment: Segment, split: Split, state: RunState) -> SegmentResult:
        return self._launch(segment, split, state, tuple(state))

    def gradient(self, split: Split, weights: Floats) -> Floats:
        result = self._launch(Segment(0, np.zeros(0)), split, {"weights": weights}, ("gradient",))
        return result.state["gradient"]

    def _launch(
        self, segment: Segment, split: Split, state: RunState, wanted: tuple[str, ...]
    ) -> SegmentResult:
        """Run the kernel, and return as the state those of its vectors that are wanted."""
        rows, layers = self.rows, self.model.layers
        dtype, steps = state["weights"].dtype, len(segment.step_sizes)
        try:
            work = self._idle[dtype].pop()
        except IndexError:
            work = new_workspace(layers, self.model.activation, dtype)
        vectors = {"weights": work.parameters, "velocity": work.velocity, "gradient": work.gradient}
        for key, vector in vectors.items():
            vector.fill(0)
            if key in state:
                vector[work.places] = state[key]
        records = (
            np.empty(steps + 1),
            np.empty(steps + 1),
            np.empty((steps + 1, split.n_predicted, layers.output.shape[1])),
            np.empty(steps),
        )
        loop.run_segment(
            work,
            layers.scale,
            _read_only(rows.inputs, dtype),
            _read_only(rows.targets, np.float64),
            _read_only(rows.weights, np.float64),
            _LOSS_CODES[type(rows.loss)],
            rows.loss.scale if isinstance(rows.loss, RobustLoss) else 1.0,
            _read_only(split.trained(), np.intp),
            _read_only(split.watched, np.intp),
            _read_only(segment.step_sizes, np.float64),
            _read_only(self.optimizer.momenta(segment.first + np.arange(steps)), np.float64),
            self.optimizer.weight_decay,
            split.scored or split.watch_trained or not steps,
            "gradient" in wanted,
            *records,
        )
        after = {key: vectors[key].take(work.places) for key in wanted}
        self._idle[dtype].append(work)
        return SegmentResult(after, *records)


def _read_only(array: NDArray[Any], dtype: DTypeLike) -> NDArray[Any]:
    """Give every argument one Numba type; writable and read-only arrays would compile apart."""
    view = np.ascontiguousarray(array, dtype).view()
    view.flags.writeable = False
    return view
