"""The certificate's recursion. docs/certificate.md has the proof, and the names here follow it."""

import math
from dataclasses import dataclass

import numpy as np

from stablegd.base.arrays import Floats
from stablegd.models.layers import Layers, residual_range
from stablegd.models.smoothness import top_second_moment
from stablegd.models.two_layer import TwoLayerNet
from stablegd.training.trajectory import Trajectory

# The exact quantities are taken again whenever the step number has grown by this factor.
_ANCHOR_SPACING = 1.15
# With more inputs than this, the blocks' eigenvalues cost more than many training steps.
_MOST_INPUTS_FOR_BLOCKS = 40
# With less room than this below ηβ = 2, the bound that does not need any is the better one.
_LEAST_MARGIN = 0.1


@dataclass(frozen=True)
class _Anchor:
    """What costs a pass over rows × neurons, taken exactly at one step.

    Attributes:
        gradient_norms: ‖∇f_i‖ for each row.
        residual_norm: The spectral norm of the Hessian's residual part, or infinity.
    """

    step: int
    hidden: Floats
    slopes: Floats
    gradient_norms: Floats
    residual_norm: float

    @classmethod
    def at(cls, step: int, layers: Layers, inputs: Floats, slopes: Floats) -> "_Anchor":
        weights = np.square(layers.scale * layers.output[:, 0])
        squares = [
            np.square(layers.activation.first(inputs[rows] @ layers.hidden.T)) @ weights
            for rows in layers.row_chunks(len(inputs))
        ]
        norms = np.linalg.norm(inputs, axis=1) * np.sqrt(np.concatenate(squares))
        residual_norm = np.inf
        if min(inputs.shape) <= _MOST_INPUTS_FOR_BLOCKS:
            residual_norm = max(map(abs, residual_range(layers, inputs, slopes / len(inputs))))
        return cls(step, layers.hidden, slopes, norms, residual_norm)


class OffsetBounds:
    """For each row i, bounds on the offset δ_i of the run without it.

    Attributes:
        distance: b ≥ ‖δ_i‖.
    """

    def __init__(self, run: Trajectory[TwoLayerNet]) -> None:
        self._net, self._inputs, layers = run.start, run.X, run.start.layers
        phi, outputs = layers.activation, np.abs(layers.scale * layers.output)
        self._norms = np.linalg.norm(run.X, axis=1)
        # U·B1, U·B2 and U·B3, where U is the largest scaled output weight
        self._first, self._second, self._third = (
            outputs.max() * supremum for supremum in (phi.max_first, phi.max_second, phi.max_third)
        )
        self._model_slope = phi.max_first * np.linalg.norm(outputs)
        bend = run.loss.suprema[1]
        self._root_moment = np.sqrt(bend * self._top(None))
        self._root_smoothness = self._model_slope * self._root_moment
        self._remainder = self._second / 2 * np.sqrt(bend * self._top(self._norms**2))
        self._margin = 2 - run.step_sizes.max(initial=0.0) * self._root_smoothness**2
        self.distance, self._neuron_pushes = np.zeros(len(run.X)), np.zeros(len(run.X))
        self._horizon = 0.0

    def observe(self, step: int, parameters: Floats, slopes: Floats) -> None:
        """Take in the full run's weights, and its g′ (n, 1), at the present step."""
        layers = self._net.with_parameters(parameters).layers
        if step == 0 or step >= _ANCHOR_SPACING * self._anchor.step:
            self._anchor: _Anchor = _Anchor.at(step, layers, self._inputs, slopes)
        moves = np.linalg.norm(layers.hidden - self._anchor.hidden, axis=1)
        drift = self._second * self._norms**2 * np.linalg.norm(moves)
        drifted = self._anchor.gradient_norms + drift
        self._gradient_norms = np.minimum(drifted, self._model_slope * self._norms)
        self._slopes, self._neuron_drift = slopes, moves.max()

    def prediction_radius(self) -> Floats:
        """Bound how far each row's left-out prediction is from the full run's."""
        reach = self._norms * self.distance
        by_taylor = self._gradient_norms * self.distance + self._second * reach**2 / 2
        return np.asarray(np.fmin(by_taylor, self._model_slope * reach))

    def take_step(self, step_size: float) -> None:
        distance, expansion = self.distance, step_size * self._residual_curvature()
        remainder = self._remainder * distance**2
        if self._margin >= _LEAST_MARGIN:
            damped = np.sqrt(distance**2 + 4 * step_size * remainder**2 / self._margin)
        else:
            overshoot = max(1.0, step_size * self._root_smoothness**2 - 1)
            damped = overshoot * distance + step_size * self._root_smoothness * remainder
        pushes = step_size / len(distance) * np.abs(self._slopes[:, 0])
        grown = damped + expansion * distance + pushes * self._gradient_norms
        self.distance = np.fmin(grown, np.inf)
        self._neuron_pushes += expansion * self._neuron_pushes + pushes * self._first * self._norms
        self._horizon += step_size

    def neuron_distance(self) -> Floats:
        """Return c, which no single neuron's part of δ_i exceeds."""
        if self._margin < _LEAST_MARGIN:
            return self.distance
        share = self._first * self._root_moment * math.sqrt(self._horizon / (0.75 * self._margin))
        return np.asarray(np.fmin(self.distance, self._neuron_pushes + share * self.distance))

    def _residual_curvature(self) -> Floats:
        """Return ε: the lesser of the bound that ignores signs, and the anchor's exact norm."""
        sizes, anchor = np.abs(self._slopes[:, 0]), self._anchor
        unsigned = self._second * self._top(sizes)
        if math.isinf(anchor.residual_norm):
            return np.full(len(sizes), unsigned)
        new_slopes = self._second * self._top(np.abs(self._slopes - anchor.slopes)[:, 0])
        own_row = self._second * sizes * self._norms**2 / len(sizes)
        travel = self._neuron_drift + self.neuron_distance() / 2
        new_weights = self._third * self._top(sizes * self._norms) * travel
        from_anchor = anchor.residual_norm + new_slopes + own_row + new_weights
        return np.asarray(np.fmin(unsigned, from_anchor))

    def _top(self, weights: Floats | None) -> float:
        return top_second_moment(self._inputs, weights)
