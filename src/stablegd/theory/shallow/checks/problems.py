"""Small problems in Richards & Kuzborskij's setting, with derivatives written out densely."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from stablegd.base.arrays import Floats
from stablegd.models.activations import ACTIVATIONS
from stablegd.models.losses import Squared
from stablegd.models.shallow import ShallowConstants
from stablegd.models.smoothness import Support
from stablegd.models.two_layer import TwoLayerNet
from stablegd.theory.checking import draw_activation
from stablegd.theory.exact import EveryRun, Population
from stablegd.theory.shallow import formulas

_SUMS = np.linspace(-3, 3, 6001)


@dataclass(frozen=True)
class ShallowProblem:
    """A start and a population of k points.

    The methods take parameters (..., p) and each point's share of the risk (..., k), and broadcast.
    """

    net: TwoLayerNet
    population: Population

    @classmethod
    def of(cls, net: TwoLayerNet, inputs: ArrayLike, targets: ArrayLike) -> "ShallowProblem":
        """Make the points equally likely."""
        labels = np.asarray(targets, float)
        chances = np.full(len(labels), 1 / len(labels))
        return cls(net, Population(np.asarray(inputs, float), labels, chances))

    @cached_property
    def constants(self) -> ShallowConstants:
        """The least constants that cover the population."""
        points = self.population
        support = Support.of_sample(self.net, points.inputs, points.targets[:, None])
        return ShallowConstants.of(self.net, support)

    def every_run(self, n: int, step_size: float, steps: int) -> EveryRun:
        return EveryRun(self.net, Squared(), self.population, n, np.full(steps, step_size))

    def errors(self, parameters: Floats) -> Floats:
        """Return f − y at each point, (..., k)."""
        values = ACTIVATIONS[self.net.activation].value(self._sums(parameters))
        return np.asarray(values @ self._output - self.population.targets)

    def risk(self, parameters: Floats, shares: Floats) -> Floats:
        return np.asarray((shares * self.errors(parameters) ** 2).sum(axis=-1) / 2)

    def jacobian(self, parameters: Floats) -> Floats:
        """Return ∇f at each point, (..., k, p)."""
        slopes = ACTIVATIONS[self.net.activation].first(self._sums(parameters)) * self._output
        blocks = slopes[..., None] * self.population.inputs[:, None, :]
        return np.asarray(blocks.reshape(*slopes.shape[:-1], -1))

    def gradient(self, parameters: Floats, shares: Floats) -> Floats:
        pulls = shares * self.errors(parameters)
        return np.asarray((pulls[..., None, :] @ self.jacobian(parameters))[..., 0, :])

    def eigenvalues(self, parameters: Floats, shares: Floats) -> Floats:
        """Return the eigenvalues of the risk's Hessian in ascending order, (..., p)."""
        inputs, jacobian = self.population.inputs, self.jacobian(parameters)
        hessian = np.swapaxes(jacobian, -1, -2) @ (shares[..., None] * jacobian)
        bends = ACTIVATIONS[self.net.activation].second(self._sums(parameters)) * self._output
        bends = bends * (shares * self.errors(parameters))[..., None]
        blocks = np.einsum("...ij,ia,ib->...jab", bends, inputs, inputs)
        diagonal = np.einsum("...jab,jl->...jalb", blocks, np.eye(self.net.width))
        return np.asarray(np.linalg.eigvalsh(hessian + diagonal.reshape(hessian.shape)))

    def oracle_floor(self, shares: Floats, horizon: float, first_guess: Floats) -> Floats:
        """Bound each sample's Δ from below, so that a poor search cannot make a check pass."""
        origin, constants = self.net.parameters, self.constants
        starts, reach = np.atleast_1d(self.risk(origin, shares)), np.array(horizon)
        strengths = np.array([formulas.oracle_strength(constants, risk, reach) for risk in starts])
        point, pull = first_guess, strengths[:, None]
        for _ in range(50):
            slope = self.gradient(point, shares) + pull * (point - origin)
            point = point - slope / (constants.smoothness + pull)
        risks, move = self.risk(point, shares), point - origin
        values = formulas.oracle_objective(strengths, risks, np.linalg.norm(move, axis=-1))
        slopes = np.linalg.norm(self.gradient(point, shares) + pull * move, axis=-1)
        return formulas.oracle_floor(constants, strengths, risks, values, slopes)

    @cached_property
    def _output(self) -> Floats:
        return np.asarray(self.net.output * self.net.width**-self.net.scaling)

    def _sums(self, parameters: Floats) -> Floats:
        hidden = parameters.reshape(*parameters.shape[:-1], *self.net.hidden.shape)
        return np.asarray(self.population.inputs @ np.swapaxes(hidden, -1, -2))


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
    return ShallowProblem(net, Population(inputs, targets, chances))


def draw_step_size(generator: np.random.Generator, limit: float) -> float:
    """Draw a step size: half are on the limit, and the others up to 100 times smaller."""
    return limit if generator.random() < 0.5 else limit * log_uniform(generator, 0.01, 1)


def log_uniform(generator: np.random.Generator, low: float, high: float) -> float:
    return float(low * (high / low) ** generator.random())
