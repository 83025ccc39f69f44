"""Richards & Kuzborskij (2021) at arbitrary weights: the derivatives of f and of the risk."""

import math
from dataclasses import replace

import numpy as np
from numpy.polynomial import Chebyshev

from stablegd.base.arrays import Floats
from stablegd.models.activations import ACTIVATIONS
from stablegd.models.shallow import ShallowConstants
from stablegd.models.smoothness import Support
from stablegd.models.two_layer import TwoLayerNet
from stablegd.theory.checking import Case, Families, draw_activation, draw_steps
from stablegd.theory.shallow import PAPER, formulas
from stablegd.theory.shallow.checks.problems import draw_problem, log_uniform
from stablegd.theory.shallow.linearisation import linearise

FAMILIES = Families(PAPER)

_SUPREMA = ("activation_value", "activation_slope", "activation_bend", "activation_third")
_GRID = np.linspace(-3, 3, 601)


def _draw_pair(generator: np.random.Generator) -> tuple[TwoLayerNet, Floats, Floats]:
    """Draw a network, a move of its hidden weights, and one row (1, d)."""
    width, d = int(generator.integers(1, 7)), int(generator.integers(1, 4))
    activation = draw_activation(generator)
    direction = generator.standard_normal(d)
    direction /= np.linalg.norm(direction)
    norm, signs = generator.uniform(0.2, 5), generator.choice([-1.0, 1.0], width)
    hidden, move = generator.standard_normal((2, width, d)) / norm
    if generator.random() < 0.5:
        # Every neuron sits where φ′ or φ″ peaks, and moves a little along the row.
        phi = ACTIVATIONS[activation]
        peak = _GRID[np.argmax(np.abs((phi.first, phi.second)[generator.integers(2)](_GRID)))]
        signs[:] = signs[0]
        hidden = np.tile(peak * direction / norm, (width, 1))
        move = np.tile(generator.uniform(0.01, 0.1) * direction / norm, (width, 1))
    return TwoLayerNet(hidden, signs, activation), move, norm * direction[None]


@FAMILIES.add(
    ("model_curvature", "Equation 12", "‖∇²f‖op ≤ H"),
    ("model_lipschitz", "Equation 15", "|f_W − f_V| ≤ G·‖W − V‖"),
    ("model_lipschitz_spectral", "Equation 15", "|f_W − f_V| ≤ G·‖W − V‖op"),
    ("gradient_by_loss", "Equation 15", "‖∇ℓ‖² ≤ 2G²·ℓ"),
    ("remainder_identity", "Lemma 8", "e(x) = Σ_k u_k·⟨x, D_k⟩²·∫₀¹(1 − τ)·φ″(⟨x, V_k + τD_k⟩)dτ"),
    ("remainder_bound", "Lemma 8", "|e(x)| ≤ B2·‖x‖²·‖D‖op²/(2√m)"),
    (
        "remainder_bound_both_layers",
        "Lemma 8, extended",
        "|e(x)| ≤ B2·‖x‖²·‖D‖op²/(2√m) + B1·‖x‖·‖D‖op·‖δu‖",
    ),
)
def _draw_network(generator: np.random.Generator, long: bool) -> dict[str, Case]:
    net, move, x = _draw_pair(generator)
    y = generator.uniform(-2, 2, (1, 1))
    constants = ShallowConstants.of(net, Support.of_sample(net, x, y))
    moved = net.with_parameters(net.parameters + move.ravel())

    def gradient(shift: Floats) -> Floats:
        return net.with_parameters(net.parameters + shift).jacobian_transpose_product(x, [1.0])

    shifts = 1e-6 * np.eye(move.size)
    hessian = np.array([(gradient(shift) - gradient(-shift)) / 2e-6 for shift in shifts])
    change = moved.predict(x) - net.predict(x)
    remainder = change - gradient(np.zeros(move.size)) @ move.ravel()
    both = TwoLayerNet(net.hidden, net.output, net.activation, trained="both")
    output = net.output + generator.standard_normal(net.width) * generator.uniform(0, 1)
    both_moved = TwoLayerNet(moved.hidden, output, net.activation, trained="both")
    expansion = linearise(both, both_moved, x)
    by_frobenius = formulas.prediction_change(constants, float(np.linalg.norm(move)))
    by_spectral = formulas.prediction_change(constants, float(np.linalg.norm(move, 2)))
    by_loss = formulas.squared_gradient(constants, (net.predict(x) - y[0]) ** 2 / 2)
    integral = formulas.remainder(net.layers, move, x).ravel()
    return {
        "model_curvature": Case(np.linalg.norm(hessian, 2), constants.model_curvature, slack=1e-7),
        "model_lipschitz": Case(np.abs(change), by_frobenius),
        "model_lipschitz_spectral": Case(np.abs(change), by_spectral),
        "gradient_by_loss": Case(np.sum(net.gradient(x, y) ** 2), by_loss),
        "remainder_identity": Case.equal(remainder, integral),
        "remainder_bound": Case(np.abs(remainder), linearise(net, moved, x).bound),
        "remainder_bound_both_layers": Case(np.abs(expansion.remainder), expansion.bound),
    }


@FAMILIES.add(
    ("activation_value", "Assumption 1", "|φ| ≤ B0"),
    ("activation_slope", "Assumption 1", "|φ′| ≤ B1"),
    ("activation_bend", "Assumption 1", "|φ″| ≤ B2"),
    ("activation_third", "Assumption 1", "|φ‴| ≤ B3"),
)
def _draw_activation(generator: np.random.Generator, long: bool) -> dict[str, Case]:
    """Differentiate a polynomial fit of φ alone, so that the coded derivatives play no part."""
    phi = ACTIVATIONS[draw_activation(generator)]
    # Half of the windows lie near 0, where the derivatives peak, and the rest reach the tails.
    centre = generator.uniform(-1, 1) * generator.choice([1.0, 8.0])
    fit = Chebyshev.interpolate(phi.value, 48, domain=[centre - 2, centre + 2])
    grid = np.linspace(centre - 1.5, centre + 1.5, 1001)
    suprema = (phi.max_value, phi.max_first, phi.max_second, phi.max_third)
    return {
        name: Case(np.abs(fit.deriv(order)(grid)).max(), supremum, slack=1e-8)
        for order, (name, supremum) in enumerate(zip(_SUPREMA, suprema, strict=True))
        if np.isfinite(supremum)
    }


@FAMILIES.add(
    ("shallow_largest_eigenvalue", "Lemma 1", "λmax ≤ min(ρ, G² + H·√(2·L_S))"),
    ("shallow_smallest_eigenvalue", "Lemma 1", "−λmin ≤ H·√(2·L_S)"),
    (
        "shallow_segment_eigenvalue",
        "Lemma 1",
        "−λmin ≤ H·(√(2·L_S(V)) + G·‖W − V‖) between V and W",
    ),
    (
        "shallow_almost_convexity",
        "Equation 17",
        "L_S(V) + ⟨∇L_S(V), W − V⟩ − L_S(W) ≤ ½H·√(2·L_S(V))·‖W − V‖²",
    ),
)
def _draw_curvature(generator: np.random.Generator, long: bool) -> dict[str, Case]:
    problem = draw_problem(generator, int(generator.integers(1, 5)))
    constants, base = problem.constants, problem.net.parameters
    # Each neuron moves along the first input, where the Hessian's extreme directions lie.
    move = np.outer(generator.standard_normal(problem.net.width), problem.inputs[0])
    move += generator.choice([0.0, 1.0]) * generator.standard_normal(move.shape)
    distance = np.array(log_uniform(generator, 0.01, 10) / constants.model_slope)
    move = distance * move.ravel() / np.linalg.norm(move)

    segment = base + np.linspace(0, 1, 9)[:, None] * move
    risks, spectra = problem.risk(segment), problem.eigenvalues(segment)
    defect = risks[0] + problem.gradient(base) @ move - risks[-1]
    negativity, largest = -spectra[:, 0], spectra[:, -1]
    on_segment = formulas.segment_eigenvalue(constants, risks[0], distance)
    allowed = formulas.convexity_defect(constants, risks[0], distance)
    at_points = formulas.smallest_eigenvalue(constants, risks)
    return {
        "shallow_largest_eigenvalue": Case(largest, formulas.largest_eigenvalue(constants, risks)),
        "shallow_smallest_eigenvalue": Case(negativity, -at_points),
        "shallow_segment_eigenvalue": Case(negativity, -on_segment),
        "shallow_almost_convexity": Case(defect, allowed, slack=1e-13 * (1 + risks.max())),
    }


@FAMILIES.add(
    ("shallow_width", "the width condition", "3ηTκ ≤ 1 if m ≥ 18·(ηT)²·Cx⁴·B2²·C0"),
    ("shallow_width_growth", "the width condition", "(1 − 2ηκ)^−T ≤ e² at that width"),
)
def _draw_width(generator: np.random.Generator, long: bool) -> dict[str, Case]:
    """Ask the formula for a width, and recompute κ from its definition at that width."""
    problem, steps = draw_problem(generator, 2), draw_steps(generator, long, most=1000)
    net, constants = problem.net, problem.constants
    step_size = constants.largest_step * log_uniform(generator, 0.1, 1)
    needed = formulas.sufficient_width(constants, net.width, np.array(step_size * steps))
    squared_norm = np.square(problem.inputs).sum(axis=1).max()
    curvature = squared_norm * ACTIVATIONS[net.activation].max_second / math.sqrt(math.ceil(needed))
    kappa = curvature * np.abs(problem.slopes(net.parameters)).max()
    growth = formulas.expansion(replace(constants, model_curvature=curvature), step_size) ** steps
    return {
        "shallow_width": Case(3 * step_size * steps * kappa, 1.0, steps),
        "shallow_width_growth": Case(growth, math.e**2, steps),
    }
