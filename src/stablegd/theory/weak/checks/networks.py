"""Checks of Richards & Rabbat's results for networks: Theorems 3, 4 and 6, and Section A.2.

In Theorem 4 the comparison point's risk is moved to the left side, or it alone would make the ratio
nearly 1.
"""

import math
from collections.abc import Callable
from dataclasses import astuple, replace

import numpy as np
from scipy import linalg

from stablegd.base.arrays import Floats
from stablegd.models.three_layer import ThreeLayerNet
from stablegd.models.two_layer import TwoLayerNet
from stablegd.theory.checking import BOUNDED, Case, Families, draw_steps
from stablegd.theory.exact import EveryRun
from stablegd.theory.weak import PAPER, formulas
from stablegd.theory.weak.checks.problems import WeakProblem, draw_task, interaction_by_force
from stablegd.theory.weak.complexity import (
    SparseExample,
    complexity,
    interaction,
    singular_vector_bound,
    weighted_bound,
)
from stablegd.theory.weak.formulas import Charges, Sizes, region

FAMILIES = Families(PAPER)

_TOP = "−λmin(∇²R) ≤ (a + √(a² + 4b²))/2"
_ASSUMPTION_5 = "Assumption 5 for two layers"


def _at_start(task: WeakProblem) -> tuple[Floats, Floats, Floats]:
    """Return ∇²R, the largest |g′| and ‖v‖∞."""
    start = task.net.parameters
    return task.hessian(start), np.abs(task.slopes(start)).max(), np.abs(task.net.output).max()


def _two_layer_case(task: WeakProblem) -> Case:
    hessian, slope, output_size = _at_start(task)
    floor = formulas.two_layer_smallest_eigenvalue(task.layers, slope, output_size, task.moments[0])
    return Case(-np.linalg.eigvalsh(hessian)[0], -floor)


@FAMILIES.add(
    ("first_layer_negative_curvature", "Theorem 3", "−λmin(∇²R) ≤ a"),
    ("both_layers_negative_curvature", "Theorem 3", _TOP),
)
def _draw_two_layers(generator: np.random.Generator, long: bool) -> dict[str, Case]:
    first, both = (draw_task(generator, trained=(t,), most_rows=8) for t in ("first", "both"))
    return {
        "first_layer_negative_curvature": _two_layer_case(first),
        "both_layers_negative_curvature": _two_layer_case(both),
    }


@FAMILIES.add(("three_layer_negative_curvature", "Theorem 6", _TOP))
def _draw_three_layers(generator: np.random.Generator, long: bool) -> dict[str, Case]:
    """Factor a two-layer task's hidden weights, so that an aimed task stays aimed."""
    task = draw_task(generator, trained=("both",), most_rows=8)
    top, first_width = task.net, int(generator.integers(1, 8))
    middle = generator.standard_normal((top.width, first_width))
    if generator.random() < 0.5:
        # Equal singular values stretch every direction as much as the bound assumes.
        left, _, right = np.linalg.svd(middle, full_matrices=False)
        middle = generator.uniform(0.5, 4) * left @ right
    lift = first_width**-top.scaling * middle
    first = np.linalg.lstsq(lift, top.hidden)[0]
    net = ThreeLayerNet(first, middle, top.output, top.activation, top.scaling)

    same = TwoLayerNet(lift @ first, top.output, top.activation, top.scaling, "both")
    hessian, slope, output_size = _at_start(replace(task, net=same))
    chain = linalg.block_diag(np.kron(lift, np.eye(top.n_features)), np.eye(top.width))
    floor = formulas.three_layer_smallest_eigenvalue(net, slope, output_size, task.moments[0])
    smallest = np.linalg.eigvalsh(chain.T @ hessian @ chain)[0]
    return {"three_layer_negative_curvature": Case(-smallest, -floor)}


@FAMILIES.add(
    ("nonconvexity_by_interaction", _ASSUMPTION_5, "−uᵀ∇²R·u ≤ G_C(u)"),
    ("nonconvexity_by_neuron", _ASSUMPTION_5, "−uᵀ∇²R·u ≤ a‖A‖² + 2b·Σ_j |v_j|·‖A_j‖"),
)
def _draw_directions(generator: np.random.Generator, long: bool) -> dict[str, Case]:
    """Try the bottom eigenvector, and the same with its output part stretched or shrunk."""
    task = draw_task(generator, trained=("both",), most_rows=8)
    net, layers, (moment, trace) = task.net, task.layers, task.moments
    hessian, slope, output_size = _at_start(task)
    directions = np.tile(np.linalg.eigh(hessian).eigenvectors[:, 0], (4, 1))
    directions[:, net.hidden.size :] *= np.array([[0.0], [0.2], [1.0], [5.0]])
    sizes = [complexity(net.with_parameters(direction)) for direction in directions]
    constant = formulas.nonconvexity_constant(slope, output_size, layers.activation, moment, trace)
    by_interaction = [constant * size.nonconvexity.upper for size in sizes]
    by_neuron = [
        formulas.nonconvexity_by_neuron(
            layers, slope, output_size, moment, size.norm_term, size.total_weight
        )
        for size in sizes
    ]
    negativity = -np.einsum("ka,ab,kb->k", directions, hessian, directions)
    return {
        "nonconvexity_by_interaction": Case(negativity, by_interaction),
        "nonconvexity_by_neuron": Case(negativity, by_neuron),
    }


@FAMILIES.add(
    ("interaction_enumerated", "Section A.2", "the enumerated value = K"),
    ("interaction_lower", "Section A.2", "lower ≤ K"),
    ("interaction_upper", "Section A.2", "K ≤ upper"),
    ("interaction_upper_is_close", "Section A.2", "upper ≤ √(π/2)·K"),
    ("interaction_upper_by_neuron", "Section A.2", "upper ≤ Σ_j |v_j|·‖A_j‖"),
    ("interaction_by_any_weights", "Section A.2", "K ≤ √(Σp_j)·‖Diag(p)^−½·B‖"),
    ("interaction_by_singular_vectors", "Section A.2", "K ≤ √(Σ_k λ_k²‖v ⊙ γ_k‖₁²)"),
    ("interaction_by_norms", "Section A.2", "K ≤ ‖A‖_F·‖v‖"),
    ("interaction_below_total_weight", "Section A.2", "m^−c·K ≤ TW"),
)
def _draw_interaction(generator: np.random.Generator, long: bool) -> dict[str, Case]:
    width, d = int(generator.integers(1, 13)), int(generator.integers(1, 7))
    hidden, output = generator.standard_normal((width, d)), generator.standard_normal(width)
    if generator.random() < 0.3:
        hidden *= 0.03 ** np.arange(d)  # nearly parallel neurons make the upper bounds tight
    output[1:] *= generator.random(width - 1) < 0.9
    rows, truth = output[:, None] * hidden, interaction_by_force(hidden, output)
    lengths, bracket = np.linalg.norm(rows, axis=1), interaction(hidden, output, exact_up_to=0)
    weights = (lengths + 1e-3) * np.exp(generator.random() * generator.standard_normal(width))
    size = complexity(TwoLayerNet(hidden, output, scaling=generator.uniform(0.5, 1)))
    return {
        "interaction_enumerated": Case.equal(truth, astuple(size.interaction)),
        "interaction_lower": Case(bracket.lower, truth),
        "interaction_upper": Case(truth, bracket.upper),
        "interaction_upper_is_close": Case(bracket.upper, math.sqrt(math.pi / 2) * truth),
        "interaction_upper_by_neuron": Case(bracket.upper, lengths.sum()),
        "interaction_by_any_weights": Case(truth, weighted_bound(rows, weights)),
        "interaction_by_singular_vectors": Case(truth, singular_vector_bound(hidden, output)),
        "interaction_by_norms": Case(truth, np.linalg.norm(hidden) * np.linalg.norm(output)),
        "interaction_below_total_weight": Case(size.scale * truth, size.total_weight),
    }


def measured_ratio(example: SparseExample, trace: float, horizon: float) -> float:
    size = complexity(example.network(), horizon=horizon)
    return math.sqrt(trace) * size.scale * size.penalty.upper / size.total_weight


@FAMILIES.add(
    ("sparse_closed_forms", "Section A.2", "‖A‖², ‖v‖, K, TW and the ratio = their closed forms"),
    ("sparse_below_total_weight", "Section A.2", "√Tr S·m^−c·H/TW ≤ 1"),
)
def _draw_sparse(generator: np.random.Generator, long: bool) -> dict[str, Case]:
    d, s, spare = (int(size) for size in generator.integers((1, 1, 0), (11, 13, 4)))
    # Each condition is met with room to spare in half of the cases, and only just in the rest.
    room = 1 + 1e-12 + generator.random(4) * (generator.random() < 0.5)
    singular_value, horizon = room[0], room[1] ** generator.uniform(-4, 4)
    output_size = room[2] * singular_value * math.sqrt(d / s)
    trace = d / 9 / max(1.0, horizon) / room[3]
    scaling = generator.uniform(0.5, 1)
    example = SparseExample(d, s, output_size, singular_value, d * s + spare, scaling)
    net = example.network()
    size, ratio = complexity(net), measured_ratio(example, trace, horizon)
    pairs = [
        (np.square(net.hidden).sum(), example.squared_hidden_norm),
        (np.linalg.norm(net.output), example.output_norm),
        (size.interaction.lower, example.interaction),
        (size.interaction.upper, example.interaction),
        (size.total_weight, example.total_weight),
        (ratio, example.ratio(trace, horizon)),
    ]
    cases = {"sparse_closed_forms": Case.equal(*np.array(pairs).T)}
    if example.below_total_weight(trace, horizon):
        cases["sparse_below_total_weight"] = Case(ratio, 1.0)
    return cases


_SHARP = "‖u − w₀‖²/(2ηt) + C·m^−c·(1.25J + 1.25‖A‖² + ½√J·‖v‖ + ½K)"
_REGULARISED = "‖u − w₀‖²/(2ηt) + 3C·m^−c·ηt·Δ_t + λ·H(u − w₀)"

Form = Callable[[Floats, float, Floats, Floats], Charges[Floats]]
Moments = tuple[float, float]  # ‖S‖ and Tr S


def charged(
    form: Form, task: WeakProblem, point: Floats, step: float, fall: Floats, moments: Moments
) -> Floats:
    """Return what a form of the theorem adds to R(point) at each step t ≥ 1, with the exact K.

    `fall` holds Δ_t on its last axis.
    """
    net, steps = task.net, np.arange(1.0, fall.shape[-1] + 1)
    limits = region(net, task.loss, task.support, step * steps, net.with_parameters(point))
    constant = formulas.nonconvexity_constant(
        limits.max_slope, limits.max_output, net.layers.activation, *moments
    )
    hidden, output = task.weights(point - net.parameters)
    coupled = interaction_by_force(hidden, output)
    sizes = Sizes(float(np.square(hidden).sum()), float(np.linalg.norm(output)), coupled)
    return form(net.layers.scale * constant, step, steps, fall).total(sizes)


@FAMILIES.add(
    ("both_layers_training_risk", "Theorem 4", f"mean R_s − R(u) ≤ {_SHARP}"),
    ("both_layers_regularised", "Theorem 4", f"mean R_s − R(u) ≤ {_REGULARISED}"),
    ("both_layers_sharpened_is_smaller", "Theorem 4", "the sharpened form ≤ the form with λH"),
)
def _draw_training(generator: np.random.Generator, long: bool) -> dict[str, Case]:
    """Compare with the start, the end, a later iterate, and two points off the path."""
    task = draw_task(generator, activations=BOUNDED, trained=("both",), most_rows=6)
    steps = draw_steps(generator, long)
    step_size = task.safe_step(steps) * min(1.0, 10 ** generator.uniform(-2, 1))
    path = task.descend(step_size, 2 * steps)
    noise = generator.standard_normal((2, path.shape[1])) * np.array([[0.1], [2.0]])
    points = np.vstack([path[[0, steps, -1]], path[steps] + noise])
    risks, counts = task.risk(path[: steps + 1]), np.arange(1.0, steps + 1)
    excess = np.cumsum(risks[1:]) / counts - task.risk(points)[:, None]
    run = step_size, risks[0] - risks[1:], task.moments
    sharp, regularised = (
        np.array([charged(form, task, point, *run) for point in points])
        for form in (formulas.both_layers_charges, formulas.regularised_charges)
    )
    return {
        "both_layers_training_risk": Case(excess, sharp, steps),
        "both_layers_regularised": Case(excess, regularised, steps),
        "both_layers_sharpened_is_smaller": Case(sharp, regularised, steps),
    }


@FAMILIES.add(("both_layers_true_risk", "Theorem 4", f"E r(w_I) − r(u) ≤ gap + E[{_SHARP}]"))
def _draw_true(generator: np.random.Generator, long: bool) -> dict[str, Case]:
    """Take the task's rows as the population, and compare with descent on the true risk."""
    task = draw_task(generator, activations=BOUNDED, trained=("both",), most_rows=3)
    points, steps = len(task.inputs), draw_steps(generator, long, 12)
    if points == 1:
        return {}
    n = int(generator.integers(2, 400 if points == 2 else 25))
    step_size = task.safe_step(steps) * min(1.0, 10 ** generator.uniform(-2, 1))
    runs, sizes = EveryRun(task, n, step_size, steps), np.full(steps, step_size)
    point, counts = task.descend(step_size, steps)[-1], np.arange(1.0, steps + 1)

    # Cx² bounds ‖S‖ and Tr S of every sample.
    moments, fall = (task.support.input_norm**2,) * 2, (runs.train_risk[0] - runs.train_risk[1:]).T
    charges = charged(formulas.both_layers_charges, task, point, step_size, fall, moments)
    constants = task.constants(step_size * counts)
    apart = formulas.distance_by_weak_convexity(constants, sizes, n, counts.astype(int))
    gap = constants.lipschitz * apart
    excess = np.cumsum(runs.expected(runs.true_risk[1:])) / counts - task.risk(point)
    return {"both_layers_true_risk": Case(excess, gap + runs.expected(charges.T), steps)}
