"""Small random problems for Richards & Rabbat's checks, with dense derivatives.

A `Problem` is a population, for the general results. Half are networks with their derived
constants. The others are waves, ℓ = 1 + cos(w·x − y), which attain their constants, and so show how
tight a result is. A `Task` is a network on one sample, with the derivatives of each row.

The derivatives are written out from the definition, and share no code with the models' products.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import product

import numpy as np

from stablegd.base.arrays import Floats
from stablegd.models.activations import ACTIVATIONS, Activation
from stablegd.models.layers import Layers
from stablegd.models.losses import LOSSES, LogCosh, Logistic, Loss, PseudoHuber, Squared
from stablegd.models.smoothness import Smoothness, Support, smoothness
from stablegd.models.two_layer import TwoLayerNet
from stablegd.theory.checking import draw_activation
from stablegd.theory.exact import EveryRun, Population
from stablegd.theory.weak.comparison import smoothness_covering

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

    def constants(self, horizons: Floats, holding: Sequence[Floats] = ()) -> Smoothness:
        """Return constants on a convex set that holds every run, and the points `holding`."""
        others = [self.net.with_parameters(point) for point in holding]
        points = self.population
        support = Support.of_sample(self.net, points.inputs, points.targets[:, None])
        found = smoothness_covering(self.net, others, self.loss, support, horizons)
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
    return Problem(net, loss, Population(inputs, targets, chances)), n


def draw_fraction(generator: np.random.Generator) -> float:
    """Draw the share of a condition's limit that a step takes, which is often all of it."""
    return 1.0 if generator.random() < 0.3 else float(10 ** generator.uniform(-1.5, 0))


@dataclass(frozen=True)
class Derivatives:
    """Values (..., n), gradients (..., n, p) and Hessians (..., n, p, p), for each of n rows."""

    values: Floats
    gradients: Floats
    hessians: Floats

    @property
    def mean_eigenvalues(self) -> Floats:
        """The eigenvalues of the Hessian of the mean over the rows, ascending."""
        return np.linalg.eigvalsh(self.hessians.mean(axis=-3))


@dataclass(frozen=True)
class Task:
    """A start with one output, a loss, inputs (n, d) and targets (n,)."""

    net: TwoLayerNet
    loss: Loss
    inputs: Floats
    targets: Floats

    @property
    def support(self) -> Support:
        return Support.of_sample(self.net, self.inputs, self.targets[:, None])

    @property
    def second_moment(self) -> float:
        return float(np.linalg.norm(self.inputs, 2)) ** 2 / len(self.inputs)

    @property
    def trace(self) -> float:
        return float(np.square(self.inputs).sum()) / len(self.inputs)

    def weights(self, points: Floats) -> tuple[Floats, Floats]:
        """Split parameters (..., p) into hidden (..., M, d) and output weights (..., M)."""
        net, batch = self.net, points.shape[:-1]
        hidden = points[..., : net.hidden.size].reshape(*batch, *net.hidden.shape)
        if net.trained == "both":
            return hidden, points[..., net.hidden.size :]
        return hidden, np.broadcast_to(net.output, (*batch, net.width))

    def model(self, points: Floats) -> Derivatives:
        """Differentiate f at parameters (..., p)."""
        layers, x = self.net.layers, self.inputs
        hidden, output = self.weights(points)
        sums, output = x @ np.swapaxes(hidden, -1, -2), output[..., None, :]
        values, slopes = layers.activation.value(sums), layers.activation.first(sums)
        bends = output * layers.activation.second(sums)
        # Row j of `sum_gradients` is the gradient of neuron j's sum, and of `picks` that of v_j.
        width, size = self.net.width, points.shape[-1]
        sum_gradients = np.zeros((len(x), width, size))
        blocks = np.einsum("jk,ia->ijka", np.eye(width), x)
        sum_gradients[..., : layers.hidden.size] = blocks.reshape(len(x), width, -1)
        picks = np.eye(width, size, layers.hidden.size)
        scaled = np.swapaxes(slopes[..., None] * sum_gradients, -1, -2)
        gradients = (scaled @ output[..., None])[..., 0] + values @ picks
        hessians = np.swapaxes(bends[..., None] * sum_gradients, -1, -2) @ sum_gradients
        hessians += scaled @ picks + np.swapaxes(scaled @ picks, -1, -2)
        f = (output * values).sum(axis=-1)
        return Derivatives(layers.scale * f, layers.scale * gradients, layers.scale * hessians)

    def slopes(self, predictions: Floats) -> Floats:
        """Return g′ at predictions (..., n)."""
        return self.loss.first(predictions, self.targets)

    def losses(self, f: Derivatives) -> Derivatives:
        """Differentiate each row's loss, by the chain rule."""
        slopes = self.slopes(f.values)[..., None]
        bends = self.loss.second_product(f.values, self.targets, np.ones_like(f.values))
        outer = (bends[..., None] * f.gradients)[..., None] * f.gradients[..., None, :]
        values = self.loss.value(f.values[..., None], self.targets[:, None])
        return Derivatives(values, slopes * f.gradients, outer + slopes[..., None] * f.hessians)

    def risks(self, points: Floats) -> Floats:
        """Return the mean loss at parameters (..., p)."""
        return np.asarray(self.losses(self.model(points)).values.mean(axis=-1))

    def descend(self, step_size: float, steps: int) -> Floats:
        """Return the iterates, (steps + 1, p)."""
        layers, x, path = self.net.layers, self.inputs, [self.net.parameters]
        for _ in range(steps):
            hidden, output = self.weights(path[-1])
            sums = hidden @ x.T
            values = layers.activation.value(sums)
            pulls = layers.scale * self.slopes(layers.scale * output @ values) / len(x)
            inner = (output[:, None] * layers.activation.first(sums) * pulls) @ x
            path.append(path[-1] - step_size * layers.join(inner, values @ pulls))
        return np.array(path)

    def largest_step(self, steps: int) -> float:
        """Return the largest step of a fine grid with ηβ ≤ 1 throughout the run."""
        sizes = np.geomspace(1e-12, 100, 1000)
        with np.errstate(over="ignore", invalid="ignore"):
            beta = smoothness(self.net, self.loss, self.support, steps * sizes).smoothness
            return float(sizes[sizes * beta <= 1][-1])


def draw_task(
    generator: np.random.Generator,
    *,
    activations: tuple[str, ...] = tuple(ACTIVATIONS),
    trained: tuple[str, ...] = ("first", "both"),
    loss: Loss | None = None,
    most_rows: int = 4,
) -> Task:
    """Draw a task. Half are aimed at the bounds: equal neurons at a peak of a derivative of φ."""
    width, d = (int(size) for size in generator.integers(1, (5, 4)))
    n, scale = int(generator.integers(1, most_rows + 1)), generator.uniform(0.3, 2)
    if loss is None:
        loss = (Squared(), Logistic(), PseudoHuber(scale), LogCosh(scale))[generator.integers(4)]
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
    task = Task(net, loss, inputs, net.predict(inputs) - errors)
    return replace(task, targets=np.sign(errors)) if isinstance(loss, Logistic) else task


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
