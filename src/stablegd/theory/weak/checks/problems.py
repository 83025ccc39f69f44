"""Small random problems for Richards & Rabbat's general results, with dense derivatives.

Half are networks with their derived constants. The others are waves, ℓ = 1 + cos(w·x − y), which
attain their constants, and so show how tight a result is.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from stablegd.base.arrays import Floats
from stablegd.models.activations import ACTIVATIONS, Activation
from stablegd.models.layers import Layers
from stablegd.models.losses import LOSSES, Logistic, Loss
from stablegd.models.smoothness import Smoothness, Support
from stablegd.models.two_layer import TwoLayerNet
from stablegd.theory.checking.exact import EveryRun, Population
from stablegd.theory.weak.comparison import smoothness_covering

_IDENTITY = Activation(lambda z: z, np.ones_like, np.zeros_like, np.inf, 1.0, 0.0, 0.0)


class Wave(Loss):
    """1 + cos(f − y). Unlike the product's losses it is not convex."""

    name = "wave"

    @property
    def suprema(self) -> tuple[float, float, float]:
        return 1.0, 1.0, 1.0

    def value(self, f: Floats, y: Floats) -> Floats:
        return np.asarray((1 + np.cos(f - y)).sum(axis=-1))

    def first(self, f: Floats, y: Floats) -> Floats:
        return np.asarray(-np.sin(f - y))

    def second_product(self, f: Floats, y: Floats, change: Floats) -> Floats:
        return np.asarray(-np.cos(f - y) * change)


class _Line(TwoLayerNet):
    """f = w·x, written as one neuron with no activation, which is the form `EveryRun` takes."""

    @property
    def layers(self) -> Layers:
        return replace(super().layers, activation=_IDENTITY)


@dataclass(frozen=True)
class Problem:
    """A start, a loss, and a population of k points. The start has p parameters."""

    net: TwoLayerNet
    loss: Loss
    population: Population

    @property
    def step_limit(self) -> float:
        """The largest ηβ at which every run stays where the constants hold."""
        return np.inf if np.isfinite(self.loss.suprema[0]) else 1.0

    @property
    def support(self) -> Support:
        population = self.population
        return Support.of_sample(self.net, population.inputs, population.targets[:, None])

    def constants(self, horizons: Floats, holding: Sequence[Floats] = ()) -> Smoothness:
        """Return constants on a convex set that holds every run, and the points `holding`."""
        others = [self.net.with_parameters(point) for point in holding]
        found = smoothness_covering(self.net, others, self.loss, self.support, horizons)
        if not isinstance(self.loss, Wave):
            return found
        return replace(found, weak_convexity=found.smoothness)

    def largest_step(self, steps: int, eta_beta: float) -> float:
        """Return nearly the largest η with ηβ ≤ eta_beta, where β may grow with η·steps."""
        ceiling = min(eta_beta, self.step_limit)
        sizes = ceiling / self.constants(np.zeros(1)).smoothness[0] * 0.93 ** np.arange(200)
        with np.errstate(over="ignore", invalid="ignore"):
            return float(sizes[sizes * self.constants(sizes * steps).smoothness <= ceiling][0])

    def every_run(self, n: int, step_sizes: Floats) -> EveryRun:
        return EveryRun(self.net, self.loss, self.population, n, step_sizes)

    def losses(self, w: Floats) -> Floats:
        """Return each point's loss (..., k) at parameters (..., p)."""
        return self.loss.value(self._forward(w)[0][..., None], self.population.targets[:, None])

    def derivatives(self, w: Floats, shares: Floats) -> tuple[Floats, Floats]:
        """Return ∇R (..., p) and ∇²R (..., p, p), for parameters (..., p) and shares (..., k)."""
        layers, x = self.net.layers, self.population.inputs
        phi, (width, d), hidden = layers.activation, layers.hidden.shape, layers.hidden.size
        f, sums, output = self._forward(w)
        y = self.population.targets[:, None]
        slopes = shares * self.loss.first(f[..., None], y)[..., 0]
        bends = shares * self.loss.second_product(f[..., None], y, np.ones(1))[..., 0]
        first = layers.scale * phi.first(sums)
        jacobian = ((first * output)[..., None] * x[:, None, :]).reshape(*f.shape, hidden)
        if layers.both:
            jacobian = np.concatenate([jacobian, layers.scale * phi.value(sums)], axis=-1)
        hessian = np.swapaxes(jacobian, -1, -2) @ (bends[..., None] * jacobian)
        second = slopes[..., None] * layers.scale * phi.second(sums) * output
        for j in range(width):
            own = slice(j * d, (j + 1) * d)
            hessian[..., own, own] += np.tensordot(second[..., j], x[:, :, None] * x[:, None, :], 1)
            if layers.both:
                mixed = (slopes * first[..., j]) @ x
                hessian[..., own, hidden + j] += mixed
                hessian[..., hidden + j, own] += mixed
        return (slopes[..., None] * jacobian).sum(axis=-2), hessian

    def negativity(self, w: Floats, shares: Floats) -> Floats:
        """Return max(0, −λmin(∇²R)) by a dense solver, shaped (...)."""
        smallest = np.linalg.eigvalsh(self.derivatives(w, shares)[1])[..., 0]
        return np.asarray(np.maximum(-smallest, 0.0))

    def _forward(self, w: Floats) -> tuple[Floats, Floats, Floats]:
        """Return f (..., k), the neurons' sums (..., k, width), and the output weights."""
        layers = self.net.layers
        hidden = w[..., : layers.hidden.size].reshape(*w.shape[:-1], *layers.hidden.shape)
        output = w[..., None, layers.hidden.size :] if layers.both else layers.output[:, 0]
        sums = self.population.inputs @ np.swapaxes(hidden, -1, -2)
        return layers.scale * (output * layers.activation.value(sums)).sum(axis=-1), sums, output


def waves(start: Floats, population: Population) -> Problem:
    return Problem(_Line(start[None], [1.0]), Wave(), population)


def draw_waves(generator: np.random.Generator, points: int, dimensions: int) -> Problem:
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
    return waves(start, Population(inputs, inputs @ start - phases, chances))


def draw_problem(generator: np.random.Generator) -> tuple[Problem, int]:
    """Draw a problem and a sample size n, for which every sample can be listed."""
    points, d = 2 + int(generator.random() < 0.3), int(generator.integers(1, 3))
    n = round(np.exp(generator.uniform(0.5, np.log(300 if points == 2 else 16))))
    if generator.random() < 0.5:
        return draw_waves(generator, points, d), n
    width = int(generator.integers(1, 4))
    net = TwoLayerNet(
        generator.standard_normal((width, d)),
        generator.standard_normal(width),
        str(generator.choice(list(ACTIVATIONS))),
        generator.uniform(0.5, 1.0),
        str(generator.choice(["first", "both"])),
    )
    loss = LOSSES[str(generator.choice(list(LOSSES)))]
    inputs = generator.standard_normal((points, d))
    inputs *= generator.uniform(0.7, 1.3, (points, 1)) / np.linalg.norm(inputs, axis=1)[:, None]
    targets = generator.uniform(-3, 3, points)
    targets = np.sign(targets) if isinstance(loss, Logistic) else targets
    chances = generator.dirichlet(np.full(points, 3.0))
    return Problem(net, loss, Population(inputs, targets, chances)), n


def draw_fraction(generator: np.random.Generator) -> float:
    """Draw the share of a condition's limit that a step takes, which is often all of it."""
    return 1.0 if generator.random() < 0.3 else float(10 ** generator.uniform(-1.5, 0))
