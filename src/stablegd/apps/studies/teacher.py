"""A population whose constants are known exactly: a teacher network, with bounded noise."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

import numpy as np

from stablegd.base.arrays import Floats, as_count, as_nonnegative, as_positive
from stablegd.base.errors import InputError
from stablegd.base.memory import require_memory
from stablegd.models.two_layer import TwoLayerNet

# Each purpose has its own stream, so that one seed can serve a start, a teacher and a sample.
_WEIGHTS, _ANCHORS, _INPUTS, _NOISE = range(1, 5)
_ANCHOR_COUNT = 8


@dataclass(frozen=True, eq=False, init=False)
class Teacher:
    """Rows (x, y), with x uniform on a sphere and y = net(x) + ξ, ξ uniform on [−noise, noise].

    The theorems need bounds on the whole population, which Gaussian inputs and noise do not have.

    Attributes:
        net: The teacher network, which has one output.
        noise: The largest |ξ|.
        max_input_norm: Cx, the sphere's radius.
        max_target: Cy, a bound on |y| for every possible row.
    """

    net: TwoLayerNet
    noise: float
    max_input_norm: float
    max_target: float

    def __init__(
        self, net: TwoLayerNet, *, noise: float = 0.5, max_input_norm: float = 1.0
    ) -> None:
        _require_one_output(net, "The teacher")
        noise = as_nonnegative(noise, "noise")
        radius = as_positive(max_input_norm, "max_input_norm")
        max_target = net.prediction_bound(radius) + noise
        vars(self).update(net=net, noise=noise, max_input_norm=radius, max_target=max_target)

    @classmethod
    def random(
        cls,
        n_features: int,
        width: int = 4,
        seed: int = 0,
        *,
        noise: float = 0.5,
        max_input_norm: float = 1.0,
    ) -> Self:
        """Draw a mean of tanh neurons, whose inputs w·x have variance 4. So |net(x)| ≤ 1.

        Args:
            n_features: The number of inputs.
            width: The number of neurons.
            seed: Draws their weights.
            noise: The largest |ξ|.
            max_input_norm: The sphere's radius.
        """
        shape = as_count(width, "The width"), as_count(n_features, "n_features")
        require_memory(24 * shape[0] * shape[1], "The teacher", "Use a smaller width.")
        radius = as_positive(max_input_norm, "max_input_norm")
        hidden = _stream(seed, _WEIGHTS).normal(0, 2 / radius, shape)
        net = TwoLayerNet(hidden, np.ones(width), scaling=1.0)
        return cls(net, noise=noise, max_input_norm=radius)

    @classmethod
    def near(
        cls,
        start: TwoLayerNet,
        distance: float,
        seed: int = 0,
        *,
        noise: float = 0.5,
        max_input_norm: float = 1.0,
    ) -> Self:
        """Move the hidden weights of `start` by `distance`, and keep its output weights.

        The excess-risk bound needs such a teacher. The move is a random mix of the gradients of f
        at a few random inputs, since a move in a random direction would barely change a wide
        network's predictions.

        Args:
            start: A network with one output.
            distance: ‖W − W₀‖, in the Frobenius norm.
            seed: Draws the direction.
            noise: The largest |ξ|.
            max_input_norm: The sphere's radius.
        """
        _require_one_output(start, "The start")
        distance = as_positive(distance, "distance")
        radius = as_positive(max_input_norm, "max_input_norm")
        form = start.output, start.activation, start.scaling
        first_layer = TwoLayerNet(start.hidden, *form)
        generator = _stream(seed, _ANCHORS)
        anchors = _on_sphere(generator, _ANCHOR_COUNT, start.n_features, radius)
        mix = generator.standard_normal(_ANCHOR_COUNT)
        move = first_layer.jacobian_transpose_product(anchors, mix).reshape(start.hidden.shape)
        if not (length := float(np.linalg.norm(move))):
            raise InputError(
                "The start's predictions do not depend on its hidden weights. Use output weights "
                "that are not all 0, and hidden weights that do not saturate the activation."
            )
        move = move * (distance / length)
        net = TwoLayerNet(start.hidden + move, *form, start.trained)
        teacher = cls(net, noise=noise, max_input_norm=radius)

        # |f − f₀| ≤ G·‖W − W₀‖op. Unlike the network's own bound, this does not grow with width.
        slope = first_layer.derivative_bounds(radius, np.zeros(1))[0][0]
        reach = start.prediction_bound(radius) + float(slope * np.linalg.norm(move, 2))
        object.__setattr__(teacher, "max_target", min(teacher.max_target, reach + teacher.noise))
        return teacher

    @property
    def noise_variance(self) -> float:
        """σ² = Eξ². No model's true squared-loss risk is below σ²/2, which is the teacher's."""
        return self.noise * self.noise / 3

    def sample(self, n: int, seed: int = 0) -> tuple[Floats, Floats]:
        """Draw inputs (n, d) and targets (n,).

        Args:
            n: The number of rows.
            seed: Draws them. A longer sample of a seed extends a shorter one.
        """
        n, n_features = as_count(n, "The number of rows"), self.net.n_features
        require_memory(24 * n * (n_features + 1), f"A sample of {n:,} rows", "Draw fewer rows.")
        X = _on_sphere(_stream(seed, _INPUTS), n, n_features, self.max_input_norm)
        return X, self.net.predict(X).ravel() + self.noise * _stream(seed, _NOISE).uniform(-1, 1, n)


def _require_one_output(net: object, name: str) -> None:
    if not isinstance(net, TwoLayerNet) or net.n_outputs != 1:
        raise InputError(f"{name} is {net!r}. Pass a TwoLayerNet with one output.")


def _stream(seed: int, purpose: int) -> np.random.Generator:
    sequence = np.random.SeedSequence(as_count(seed, "The seed", 0), spawn_key=(purpose,))
    return np.random.default_rng(sequence)


def _on_sphere(generator: np.random.Generator, n: int, n_features: int, radius: float) -> Floats:
    points = generator.standard_normal((n, n_features))
    return np.asarray(radius * points / np.linalg.norm(points, axis=1, keepdims=True))
