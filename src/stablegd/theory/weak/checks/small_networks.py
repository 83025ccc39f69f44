"""Small networks for Richards & Rabbat's checks: random cases, dense derivatives and descent.

The derivatives are written out from the definition, and share no code with the models' products.
"""

from dataclasses import dataclass, replace
from functools import cache
from itertools import product

import numpy as np

from stablegd.base.arrays import Floats
from stablegd.models.activations import ACTIVATIONS
from stablegd.models.losses import LogCosh, Logistic, Loss, PseudoHuber, Squared
from stablegd.models.smoothness import Support, smoothness
from stablegd.models.two_layer import TwoLayerNet

BOUNDED = tuple(name for name, phi in ACTIVATIONS.items() if np.isfinite(phi.max_value))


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
        return Derivatives(
            layers.scale * (output * values).sum(axis=-1),
            layers.scale * gradients,
            layers.scale * hessians,
        )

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
    activation = str(generator.choice(activations))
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
