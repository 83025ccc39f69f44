"""Small random problems for Richards & Rabbat's checks.

`draw_problem` gives a population, for the general results. Half are networks with their derived
constants. The others are waves, ℓ = 1 + cos(w·x − y), which attain their constants, and so show how
tight a result is. `draw_task` gives a network on one sample.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import product

import numpy as np

from stablegd.base.arrays import Floats
from stablegd.models.activations import ACTIVATIONS, Activation
from stablegd.models.layers import Layers
from stablegd.models.losses import LOSSES, LogCosh, Logistic, Loss, PseudoHuber, Squared
from stablegd.models.smoothness import Smoothness, smoothness
from stablegd.models.two_layer import TwoLayerNet
from stablegd.theory.checking import draw_activation
from stablegd.theory.exact import Problem

_IDENTITY = Activation(lambda z: z, np.ones_like, np.zeros_like, np.inf, 1.0, 0.0, 0.0)


class Wave(Loss):
    """1 + cos(f − y). Unlike the product's losses it is not convex."""

    name = "wave"
    suprema = 1.0, 1.0, 1.0

    def value(self, f: Floats, y: Floats) -> Floats:
        return np.asarray((1 + np.cos(f - y)).sum(axis=-1))

    def first(self, f: Floats, y: Floats) -> Floats:
        return np.asarray(-np.sin(f - y))

    def second_product(self, f: Floats, y: Floats, change: Floats) -> Floats:
        return np.asarray(-np.cos(f - y) * change)


class _Line(TwoLayerNet):
    """f = w·x, written as one neuron with no activation, which is the form `Problem` takes."""

    @property
    def layers(self) -> Layers:
        return replace(super().layers, activation=_IDENTITY)


class WeakProblem(Problem):
    """A problem with the constants that the paper's results start from."""

    @property
    def moments(self) -> tuple[float, float]:
        """‖S‖ and Tr S, for points of equal shares."""
        x = self.inputs
        return float(np.linalg.norm(x, 2)) ** 2 / len(x), float(np.square(x).sum()) / len(x)

    def constants(self, horizons: Floats, holding: Sequence[Floats] = ()) -> Smoothness:
        """Return constants on a convex set that holds every run, and the points `holding`."""
        others = [self.net.with_parameters(point) for point in holding]
        found = smoothness(self.net, self.loss, self.support, horizons, others)
        if not isinstance(self.loss, Wave):
            return found
        return replace(found, weak_convexity=found.smoothness)

    def largest_step(self, steps: int, eta_beta: float) -> float:
        """Return nearly the largest η with ηβ ≤ eta_beta, where β may grow with η·steps."""
        # With the squared loss, runs stay where the constants hold only if ηβ ≤ 1.
        ceiling = eta_beta if np.isfinite(self.loss.suprema[0]) else min(eta_beta, 1.0)
        sizes = ceiling / self.constants(np.zeros(1)).smoothness[0] * 0.93 ** np.arange(200)
        with np.errstate(over="ignore", invalid="ignore"):
            return float(sizes[sizes * self.constants(sizes * steps).smoothness <= ceiling][0])

    def safe_step(self, steps: int) -> float:
        """Return the largest step of a fine grid with ηβ ≤ 1 throughout the run."""
        sizes = np.geomspace(1e-12, 100, 1000)
        with np.errstate(over="ignore", invalid="ignore"):
            return float(sizes[sizes * self.constants(sizes * steps).smoothness <= 1][-1])

    def negativity(self, w: Floats) -> Floats:
        """Return max(0, −λmin(∇²R)), shaped (...)."""
        return np.asarray(np.maximum(-self.eigenvalues(w)[..., 0], 0.0))


def waves(start: Floats, inputs: Floats, targets: Floats, shares: Floats) -> WeakProblem:
    return WeakProblem(_Line(start[None], [1.0]), Wave(), inputs, targets, shares)


def draw_waves(generator: np.random.Generator, points: int, dimensions: int) -> WeakProblem:
    """Start the first point near its crest, where curvature is −ε, and others often at slope L."""
    start = generator.standard_normal(dimensions)
    inputs = generator.standard_normal((points, dimensions))
    inputs *= generator.uniform(0.5, 1.5) / np.linalg.norm(inputs, axis=1, keepdims=True)
    phases = generator.uniform(-np.pi, np.pi, points)
    if generator.random() < 0.6:
        inputs[:], steepest = inputs[0], np.array([np.pi / 2, -np.pi / 2])
        crest = generator.normal(0, 0.05, 1)
        phases = np.concatenate([crest, steepest])[generator.permutation(3)[:points]]
    chances = generator.dirichlet(np.full(points, 3.0))
    return waves(start, inputs, inputs @ start - phases, chances)


def draw_problem(generator: np.random.Generator) -> tuple[WeakProblem, int]:
    """Draw a problem and a sample size n, for which every sample can be listed."""
    points, d = 2 + int(generator.random() < 0.3), int(generator.integers(1, 3))
    n = round(np.exp(generator.uniform(0.5, np.log(300 if points == 2 else 16))))
    if generator.random() < 0.5:
        return draw_waves(generator, points, d), n
    width = int(generator.integers(1, 4))
    net = TwoLayerNet(
        generator.standard_normal((width, d)),
        generator.standard_normal(width),
        draw_activation(generator),
        generator.uniform(0.5, 1.0),
        str(generator.choice(["first", "both"])),
    )
    loss = LOSSES[str(generator.choice(list(LOSSES)))]
    inputs = generator.standard_normal((points, d))
    inputs *= generator.uniform(0.7, 1.3, (points, 1)) / np.linalg.norm(inputs, axis=1)[:, None]
    targets = generator.uniform(-3, 3, points)
    targets = np.sign(targets) if isinstance(loss, Logistic) else targets
    chances = generator.dirichlet(np.full(points, 3.0))
    return WeakProblem(net, loss, inputs, targets, chances), n


def draw_fraction(generator: np.random.Generator) -> float:
    """Draw the share of a condition's limit that a step takes, which is often all of it."""
    return 1.0 if generator.random() < 0.3 else float(10 ** generator.uniform(-1.5, 0))


def draw_loss(generator: np.random.Generator, scale: float) -> Loss:
    losses: list[Loss] = [Squared(), Logistic(), PseudoHuber(scale), LogCosh(scale)]
    return losses[generator.integers(4)]


def draw_task(
    generator: np.random.Generator,
    *,
    activations: tuple[str, ...] = tuple(ACTIVATIONS),
    trained: tuple[str, ...] = ("first", "both"),
    loss: Loss | None = None,
    most_rows: int = 4,
) -> WeakProblem:
    """Draw a task. Half are aimed at the bounds: equal neurons at a peak of a derivative of φ."""
    width, d = (int(size) for size in generator.integers(1, (5, 4)))
    n, scale = int(generator.integers(1, most_rows + 1)), generator.uniform(0.3, 2)
    loss = loss or draw_loss(generator, scale)
    activation = draw_activation(generator, activations)
    inputs = generator.standard_normal((n, d)) * 10 ** generator.uniform(-0.7, 0.3)
    hidden = generator.standard_normal((width, d))
    output = generator.standard_normal(width) * 10 ** generator.uniform(-1, 0.7)
    errors = generator.standard_normal(n)
    if generator.random() < 0.5:
        x, peak = inputs[0], _peaks(activation)[generator.integers(4)]
        inputs, hidden = np.tile(x, (n, 1)), np.tile(peak * x / (x @ x), (width, 1))
        output = output[0] * generator.choice([-1.0, 1.0], width)
        # g′ peaks far from the target, g″ at it, and g‴ in between.
        errors = np.full(n, errors[0] * generator.choice([0.01, 0.5, 30.0]))
    layers = str(generator.choice(trained))
    net = TwoLayerNet(hidden, output, activation, generator.uniform(0.5, 1), layers)
    targets = np.sign(errors) if isinstance(loss, Logistic) else net.predict(inputs) - errors
    return WeakProblem.of(net, loss, inputs, targets)


def interaction_by_force(hidden: Floats, output: Floats) -> float:
    """Return K by trying every vector of signs."""
    return float(np.linalg.norm((_signs(len(output)) * output) @ hidden, axis=1).max())


@cache
def _signs(width: int) -> Floats:
    return np.array(list(product((-1.0, 1.0), repeat=width)))


@cache
def _peaks(activation: str) -> tuple[float, ...]:
    """Find where |φ| and each of its first three derivatives is largest, within ±6."""
    phi, grid = ACTIVATIONS[activation], np.linspace(-6, 6, 2401)
    tables = phi.value(grid), phi.first(grid), phi.second(grid), np.gradient(phi.second(grid))
    return tuple(float(grid[np.argmax(np.abs(table))]) for table in tables)
