"""Checks of Richards & Rabbat's Theorem 4, on runs that train both layers.

The comparison point's risk is moved to the left side, or it alone would make the ratio nearly 1.
"""

from collections.abc import Callable

import numpy as np

from stablegd.base.arrays import Floats
from stablegd.models.losses import PseudoHuber
from stablegd.models.smoothness import smoothness
from stablegd.models.two_layer import TwoLayerNet
from stablegd.theory.checking.exact import EveryRun, Population
from stablegd.theory.checking.statement import Case, Counterexample, Family, Statement, draw_steps
from stablegd.theory.weak.checks.small_networks import (
    BOUNDED,
    Task,
    draw_task,
    interaction_by_force,
)
from stablegd.theory.weak.conditions import PAPER
from stablegd.theory.weak.formulas import distance_by_weak_convexity
from stablegd.theory.weak.network_formulas import (
    Charges,
    Sizes,
    both_layers_charges,
    nonconvexity_constant,
    regularised_charges,
)
from stablegd.theory.weak.region import region

_SOURCE = f"{PAPER}, Theorem 4"

_Form = Callable[[Floats, float, Floats, Floats], Charges[Floats]]


def _risks(task: Task, points: Floats) -> Floats:
    return np.asarray(task.losses(task.model(points)).values.mean(axis=-1))


def _charged(
    form: _Form,
    task: Task,
    point: Floats,
    step_size: float,
    steps: Floats,
    fall: Floats,
    moments: tuple[float, float],
) -> Floats:
    """Return what a form of the theorem adds to R(point), given ‖S‖ and Tr S, with the exact K."""
    net = task.net
    limits = region(net, task.loss, task.support, step_size * steps, net.with_parameters(point))
    constant = nonconvexity_constant(
        limits.max_slope, limits.max_output, net.layers.activation, *moments
    )
    hidden, output = task.weights(point - net.parameters)
    sizes = Sizes(
        float(np.square(hidden).sum()),
        float(np.linalg.norm(output)),
        interaction_by_force(hidden, output),
    )
    return form(net.layers.scale * constant, step_size, steps, fall).total(sizes)


def _draw_training(generator: np.random.Generator, long: bool) -> dict[str, Case]:
    """Compare with the start, the end, a later iterate, and two points off the path."""
    task = draw_task(generator, activations=BOUNDED, trained=("both",), most_rows=6)
    steps = draw_steps(generator, long)
    step_size = task.largest_step(steps) * min(1.0, 10 ** generator.uniform(-2, 1))
    path = task.descend(step_size, 2 * steps)
    noise = generator.standard_normal((2, path.shape[1])) * np.array([[0.1], [2.0]])
    points = np.vstack([path[[0, steps, -1]], path[steps] + noise])
    risks, counts = _risks(task, path[: steps + 1]), np.arange(1.0, steps + 1)
    excess = np.cumsum(risks[1:]) / counts - _risks(task, points)[:, None]
    run = step_size, counts, risks[0] - risks[1:], (task.second_moment, task.trace)
    sharp, regularised = (
        np.array([_charged(form, task, point, *run) for point in points])
        for form in (both_layers_charges, regularised_charges)
    )
    return {
        "both_layers_training_risk": Case(excess, sharp, steps),
        "both_layers_regularised": Case(excess, regularised, steps),
        "both_layers_sharpened_is_smaller": Case(sharp, regularised, steps),
    }


def _draw_true(generator: np.random.Generator, long: bool) -> dict[str, Case]:
    """Take the task's rows as the population, and compare with descent on the true risk."""
    task = draw_task(generator, activations=BOUNDED, trained=("both",), most_rows=3)
    points, steps = len(task.inputs), draw_steps(generator, long, 12)
    if points == 1:
        return {}
    n = int(generator.integers(2, 400 if points == 2 else 25))
    step_size = task.largest_step(steps) * min(1.0, 10 ** generator.uniform(-2, 1))
    population = Population(task.inputs, task.targets, np.full(points, 1 / points))
    sizes = np.full(steps, step_size)
    runs = EveryRun(task.net, task.loss, population, n, sizes)
    point, counts = task.descend(step_size, steps)[-1], np.arange(1.0, steps + 1)

    # Cx² bounds ‖S‖ and Tr S of every sample.
    moments, fall = (task.support.input_norm**2,) * 2, (runs.train_risk[0] - runs.train_risk[1:]).T
    charges = _charged(both_layers_charges, task, point, step_size, counts, fall, moments)
    constants = smoothness(task.net, task.loss, task.support, step_size * counts)
    gap = constants.lipschitz * distance_by_weak_convexity(constants, sizes, n, counts.astype(int))
    excess = np.cumsum(runs.expected(runs.true_risk[1:])) / counts - _risks(task, point)
    return {"both_layers_true_risk": Case(excess, gap + runs.expected(charges.T), steps)}


def unlimited_step() -> Counterexample:
    """The printed theorem sets no limit on the step, and one large step overshoots.

    With x = 0 the network is f = v/2 and C = λ = 0, so v = 2 minimises both R and R + λH exactly.
    """
    net = TwoLayerNet([[0.0]], [0.0], "sigmoid", trained="both")
    task, best = Task(net, PseudoHuber(), np.zeros((1, 1)), np.ones(1)), np.array([0.0, 2.0])

    def sides(form: _Form, step_size: float) -> tuple[float, float]:
        start, end, least = _risks(task, np.vstack([task.descend(step_size, 1), best]))
        fall = start - (least if form is regularised_charges else end)
        run = step_size, np.ones(1), np.array([fall]), (task.second_moment, task.trace)
        return float(end - least), float(_charged(form, task, best, *run)[0])

    return Counterexample(
        _SOURCE,
        "One sigmoid neuron from zero, the row x = 0, y = 1, the pseudo-Huber loss and one step of "
        "40. The corrected form needs ηβ ≤ 1, and is shown at its largest step, 1",
        printed=sides(regularised_charges, 40.0),
        corrected=sides(both_layers_charges, 1.0),
    )


_SHARP = "‖u − w₀‖²/(2ηt) + C·m^−c·(1.25J + 1.25‖A‖² + ½√J·‖v‖ + ½K)"
_REGULARISED = "‖u − w₀‖²/(2ηt) + 3C·m^−c·ηt·Δ_t + λ·H(u − w₀)"

FAMILIES = (
    Family(
        (
            Statement("both_layers_training_risk", _SOURCE, f"mean R_s − R(u) ≤ {_SHARP}"),
            Statement("both_layers_regularised", _SOURCE, f"mean R_s − R(u) ≤ {_REGULARISED}"),
            Statement(
                "both_layers_sharpened_is_smaller", _SOURCE, "the sharpened form ≤ the form with λH"
            ),
        ),
        _draw_training,
    ),
    Family(
        (Statement("both_layers_true_risk", _SOURCE, f"E r(w_I) − r(u) ≤ gap + E[{_SHARP}]"),),
        _draw_true,
    ),
)
COUNTEREXAMPLES = (unlimited_step,)
