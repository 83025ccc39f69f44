"""Small problems in Richards & Kuzborskij's setting."""

from functools import cached_property

import numpy as np

from stablegd.base.arrays import Floats
from stablegd.models.activations import ACTIVATIONS
from stablegd.models.losses import Squared
from stablegd.models.shallow import ShallowConstants
from stablegd.models.two_layer import TwoLayerNet
from stablegd.theory.checking import draw_activation
from stablegd.theory.exact import Problem
from stablegd.theory.shallow import formulas

_SUMS = np.linspace(-3, 3, 6001)


class ShallowProblem(Problem):
    """A problem with the squared loss, whose first layer is trained."""

    @cached_property
    def constants(self) -> ShallowConstants:
        """The least constants that cover the points."""
        return ShallowConstants.of(self.net, self.support)

    def oracle_floor(self, horizon: float, first_guess: Floats) -> Floats:
        """Bound each sample's Δ from below, so that a poor search cannot make a check pass."""
        origin, constants = self.net.parameters, self.constants
        starts, reach = np.atleast_1d(self.risk(origin)), np.array(horizon)
        strengths = np.array([formulas.oracle_strength(constants, risk, reach) for risk in starts])
        point, pull = first_guess, strengths[:, None]
        for _ in range(50):
            slope = self.gradient(point) + pull * (point - origin)
            point = point - slope / (constants.smoothness + pull)
        risks, move = self.risk(point), point - origin
        values = formulas.oracle_objective(strengths, risks, np.linalg.norm(move, axis=-1))
        slopes = np.linalg.norm(self.gradient(point) + pull * move, axis=-1)
        return formulas.oracle_floor(constants, strengths, risks, values, slopes)


def draw_start(generator: np.random.Generator, points: int) -> tuple[TwoLayerNet, Floats]:
    """Draw a network and inputs (points, d), with Cx from 0.2 to 5.

    A third are generic. In the others all inputs are equal and all neurons sit where φ is steepest,
    or where it bends most, which is where the constants G and H are attained.
    """
    d, width = int(generator.integers(1, 4)), int(generator.integers(1, 9))
    activation, radius = draw_activation(generator), log_uniform(generator, 0.2, 5)
    inputs = generator.standard_normal((points, d))
    aim = generator.integers(3)
    if aim == 0:
        inputs *= radius / np.linalg.norm(inputs, axis=1).max()
        hidden = generator.standard_normal((width, d)) / radius
        return TwoLayerNet(hidden, generator.choice([-1.0, 1.0], width), activation), inputs
    direction, phi = inputs[0] / np.linalg.norm(inputs[0]), ACTIVATIONS[activation]
    extreme = _SUMS[np.argmax(np.abs((phi.first if aim == 1 else phi.second)(_SUMS)))]
    hidden = np.tile(extreme / radius * direction, (width, 1))
    return TwoLayerNet(hidden, np.ones(width), activation), np.tile(radius * direction, (points, 1))


def draw_problem(generator: np.random.Generator, points: int) -> ShallowProblem:
    """Draw targets around a start. Their errors are of any size, and often all of one sign."""
    net, inputs = draw_start(generator, points)
    errors: Floats = generator.uniform(-1, 1, points)
    pattern = generator.integers(3)
    if pattern == 1:
        errors = (-1.0) ** np.arange(points)
    elif pattern == 2:
        errors = np.sign(errors[0]) * (1 + errors / 20)
    targets = net.predict(inputs) + log_uniform(generator, 0.01, 100) * errors
    chances = generator.dirichlet(np.full(points, 4.0))
    return ShallowProblem(net, Squared(), inputs, targets, chances)


def draw_step_size(generator: np.random.Generator, limit: float) -> float:
    """Draw a step size: half are on the limit, and the others up to 100 times smaller."""
    return limit if generator.random() < 0.5 else limit * log_uniform(generator, 0.01, 1)


def log_uniform(generator: np.random.Generator, low: float, high: float) -> float:
    return float(low * (high / low) ** generator.random())
