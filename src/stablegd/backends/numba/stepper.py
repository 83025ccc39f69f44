"""The stepper that hands each segment to the compiled loop."""

from dataclasses import dataclass
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import DTypeLike, NDArray

from stablegd.backends.numba import loop
from stablegd.backends.numba.workspace import Workspace, new_workspace, pack, unpack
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

    @staticmethod
    def supports(optimizer: object, loss: Loss) -> TypeGuard[GradientDescent]:
        """Say whether the kernel has both. A subclass may differ, so the types must be exact."""
        return type(loss) in _LOSS_CODES and type(optimizer) is GradientDescent

    def advance_run(self, segment: Segment, split: Split, state: RunState) -> SegmentResult:
        work, records = self._launch(segment, split, state)
        layers, after = self.model.layers, {"weights": work.parameters, "velocity": work.velocity}
        return SegmentResult({key: unpack(layers, after[key], work) for key in state}, *records)

    def gradient(self, split: Split, weights: Floats) -> Floats:
        work, _ = self._launch(Segment(0, np.zeros(0)), split, {"weights": weights}, True)
        return unpack(self.model.layers, work.gradient, work)

    def _launch(
        self, segment: Segment, split: Split, state: RunState, last_gradient: bool = False
    ) -> tuple[Workspace, tuple[Floats, ...]]:
        rows, layers = self.rows, self.model.layers
        dtype, steps = state["weights"].dtype, len(segment.step_sizes)
        work = new_workspace(layers, self.model.activation, dtype)
        work.parameters[:] = pack(layers, state["weights"], work)
        if "velocity" in state:
            work.velocity[:] = pack(layers, state["velocity"], work)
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
            last_gradient,
            *records,
        )
        return work, records


def _read_only(array: NDArray[Any], dtype: DTypeLike) -> NDArray[Any]:
    """Give every argument one Numba type; writable and read-only arrays would compile apart."""
    view = np.ascontiguousarray(array, dtype).view()
    view.flags.writeable = False
    return view
