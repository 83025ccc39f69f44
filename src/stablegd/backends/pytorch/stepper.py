"""Steppers for a PyTorch module."""

from dataclasses import dataclass
from typing import TypeGuard

import numpy as np

from stablegd.backends.pytorch.model import TorchModel
from stablegd.backends.pytorch.network import as_array
from stablegd.backends.pytorch.passes import Passes
from stablegd.backends.pytorch.settings import one_thread, recording
from stablegd.backends.stepper import (
    Forward,
    ForwardResult,
    NumpyStepper,
    Segment,
    SegmentResult,
    Split,
)
from stablegd.base.arrays import Floats
from stablegd.optim.optimizers import RunState


@dataclass(frozen=True, eq=False)
class FullBatchStepper(NumpyStepper):
    """The reference's steps, with one forward and one backward pass over the rows for each."""

    model: TorchModel

    @staticmethod
    def supports(model: object) -> TypeGuard[TorchModel]:
        """Say whether the model is a module."""
        return isinstance(model, TorchModel)

    def advance_run(self, segment: Segment, split: Split, state: RunState) -> SegmentResult:
        with recording(), one_thread():
            return super().advance_run(segment, split, state)

    def gradient(self, split: Split, weights: Floats) -> Floats:
        with recording(), one_thread():
            return super().gradient(split, weights)

    def forward(self, split: Split) -> Forward:
        rows, chosen = self.rows, split.trained()
        network, layout = self.model.network, self.model.layout
        targets, row_weights = rows.targets[chosen], rows.weights[chosen, None]
        trained = Passes(network, layout, rows.inputs[chosen])
        watched = Passes(network, layout, rows.inputs[split.watched])

        def forward(parameters: Floats, with_gradient: bool) -> ForwardResult:
            weights, gradient = network.leaves(parameters), np.zeros(len(parameters))
            fitted, slopes = np.empty((2, len(targets), layout.n_outputs))
            for chunk in trained.chunks:
                outputs = trained.outputs(weights, chunk)
                fitted[chunk] = as_array(outputs)
                slopes[chunk] = rows.loss.first(fitted[chunk], targets[chunk])
                if with_gradient:
                    gradient += trained.vjp(outputs, weights, row_weights[chunk] * slopes[chunk])
                del outputs  # or two chunks' graphs would be held at once
            return ForwardResult(fitted, slopes, watched.predictions(weights), lambda: gradient)

        return forward
