"""Checks of Richards & Kuzborskij (2021) on tangent kernels: Proposition 1 and Theorem 2.

Every left side comes from a dense Jacobian, which the product itself never forms.
"""

import math

import numpy as np
from scipy import linalg

from stablegd.base.arrays import Floats
from stablegd.models.activations import ACTIVATIONS
from stablegd.models.losses import Squared
from stablegd.models.shallow import ShallowConstants
from stablegd.models.two_layer import TwoLayerNet
from stablegd.spectrum.limit import limit_kernel
from stablegd.theory.checking import BOUNDED, Case, Families, draw_activation
from stablegd.theory.shallow import PAPER, formulas
from stablegd.theory.shallow.checks.problems import ShallowProblem
from stablegd.theory.shallow.formulas import FAILURE_PROBABILITY
from stablegd.theory.shallow.linearisation import interpolant

FAMILIES = Families(PAPER)

_MOST_DRAWS = 20_000
_LIMIT = "Theorem 2, the limit kernel"


def _rows(generator: np.random.Generator, n: int, d: int, norm: float) -> Floats:
    """Draw rows whose lengths are a little below `norm`."""
    rows = generator.standard_normal((n, d))
    lengths = norm * generator.uniform(0.8, 1, (n, 1))
    return np.asarray(rows * lengths / np.linalg.norm(rows, axis=1, keepdims=True))


def _start(
    generator: np.random.Generator, draws: int, d: int, activation: str, paired: bool
) -> TwoLayerNet:
    hidden, signs = generator.standard_normal((draws, d)), generator.choice([-1.0, 1.0], draws)
    if paired:
        hidden, signs = np.vstack([hidden, hidden]), np.concatenate([signs, -signs])
    return TwoLayerNet(hidden, signs, activation)


def _at_start(net: TwoLayerNet, inputs: Floats) -> tuple[Floats, ShallowConstants]:
    """Return the Jacobian and the constants. G and H do not depend on the targets."""
    problem = ShallowProblem.of(net, Squared(), inputs, np.zeros(len(inputs)))
    return problem.jacobian(net.parameters), problem.constants


def _objective(
    net: TwoLayerNet, constants: ShallowConstants, inputs: Floats, residuals: Floats, move: Floats
) -> tuple[Floats, Floats]:
    """Return the oracle's strengths for ηT from 0.1 to 10,000, and its objective after a move."""
    start_risk = float(np.mean(residuals**2)) / 2
    strengths = formulas.oracle_strength(constants, start_risk, np.geomspace(0.1, 1e4, 6))
    change = net.with_parameters(net.parameters + move).predict(inputs) - net.predict(inputs)
    return strengths, np.mean((change - residuals) ** 2) / 2 + strengths * (move @ move) / 2


@FAMILIES.add(
    ("kernel_concentration", "Proposition 1", "‖K̂ − K‖op ≤ γ = G²·√(ln(2n/δ)/(2m′))"),
    ("start_predictions", "Theorem 2", "max|ŷ₀| ≤ h = B0·√(2·ln(2n/δ))"),
    ("distance_from_targets", "Theorem 2", "√Q ≤ √(yᵀ(nK)⁻¹y) + h/√λ"),
    failure_probability=FAILURE_PROBABILITY,
)
def _draw_start(generator: np.random.Generator, long: bool) -> dict[str, Case]:
    """Long rows saturate the neurons, which makes Hoeffding's inequality as tight as it gets."""
    n, draws = int(generator.integers(1, 6)), int(generator.integers(8, 400))
    inputs = _rows(generator, n, n + 1, generator.choice([0.2, 1.0, 5.0, 20.0]))
    activation, paired = draw_activation(generator), generator.random() < 0.5
    net = _start(generator, draws, n + 1, activation, paired)
    (jacobian, constants), limit = _at_start(net, inputs), limit_kernel(inputs, activation).matrix
    deviation = np.linalg.norm(jacobian @ jacobian.T - limit, 2) / n
    allowed = formulas.kernel_deviation(constants, n, draws, FAILURE_PROBABILITY)

    activation = draw_activation(generator, BOUNDED)
    predictions = _start(generator, draws, n + 1, activation, paired=False).predict(inputs)
    largest = formulas.start_prediction(ACTIVATIONS[activation].max_value, n, FAILURE_PROBABILITY)
    limit, y = limit_kernel(inputs, activation).matrix, generator.uniform(-2, 2, n)
    whitened = np.linalg.solve(np.linalg.cholesky(limit), np.stack([y - predictions, y], axis=1))
    distance, from_targets = np.linalg.norm(whitened, axis=0)
    smallest = float(np.linalg.eigvalsh(limit)[0]) / n
    farthest = formulas.distance_from_targets(from_targets, largest, smallest)
    return {
        "kernel_concentration": Case(deviation, allowed),
        "start_predictions": Case(np.abs(predictions).max(), largest),
        "distance_from_targets": Case(distance, farthest),
    }


@FAMILIES.add(
    ("interpolant_distance", "Theorem 2", "min ‖D‖² with JD = r is Q̂ = rᵀ(nK̂)⁻¹r"),
    ("oracle_by_empirical_kernel", "Theorem 2", "Δ ≤ ½(1/(ηT) + κ_S)·Q̂ + H²Q̂²/8"),
)
def _draw_empirical(generator: np.random.Generator, long: bool) -> dict[str, Case]:
    n, d = int(generator.integers(1, 9)), int(generator.integers(1, 5))
    inputs = _rows(generator, n, d, generator.uniform(0.2, 5))
    activation, paired = draw_activation(generator), generator.random() < 0.5
    net = _start(generator, int(2 ** generator.uniform(0, 8)), d, activation, paired)
    jacobian, constants = _at_start(net, inputs)
    values = np.linalg.eigvalsh(jacobian @ jacobian.T)
    if values[0] < 1e-7 * max(1.0, values[-1]):
        return {}
    residuals = generator.uniform(-1, 1, n) * 10 ** generator.uniform(-2, 0.5)
    move = np.linalg.lstsq(jacobian, residuals)[0]
    found = interpolant(net, inputs, net.predict(inputs) + residuals).squared_distance
    strengths, objective = _objective(net, constants, inputs, residuals, move)
    bound = formulas.oracle_by_empirical_kernel(constants, strengths, found)
    # Both are tight, and carry the rounding of a system whose condition number may reach 10⁷.
    slack = 1e-7 * found
    return {
        "interpolant_distance": Case.equal(move @ move, found, slack),
        "oracle_by_empirical_kernel": Case(objective / strengths, bound / strengths, slack=slack),
    }


@FAMILIES.add(
    ("kernel_width_suffices", "Theorem 2", "γ ≤ λ/2 if m′ ≥ 2G⁴·ln(2n/δ)/λ²"),
    ("kernel_ratio", "Theorem 2", "K ⪯ K̂/(1 − γ/λ)"),
    ("distance_by_limit_kernel", "Theorem 2", "Q̂ ≤ Q/(1 − γ/λ)"),
    ("oracle_by_limit_kernel", "Theorem 2", "Δ ≤ (1/(ηT) + κ_S)·Q + H²Q²/2"),
)
def _draw_wide(generator: np.random.Generator, long: bool) -> dict[str, Case]:
    """Take the least width that the theorem allows, and a start that meets Proposition 1."""
    n = int(generator.integers(1, 5))
    d, activation = n + int(generator.integers(0, 4)), draw_activation(generator)
    inputs = _rows(generator, n, d, generator.uniform(0.2, 5))
    limit = limit_kernel(inputs, activation)
    kernel = limit.matrix - limit.error * np.eye(n)
    smallest = float(np.linalg.eigvalsh(kernel)[0]) / n
    # G does not depend on the width, so one neuron gives it.
    _, one_neuron = _at_start(TwoLayerNet(np.zeros((1, d)), [1.0], activation), inputs)
    needed = formulas.sufficient_draws(one_neuron, n, smallest, FAILURE_PROBABILITY)
    if needed > _MOST_DRAWS:
        return {}
    draws = math.ceil(needed)
    net = _start(generator, draws, d, activation, generator.random() < 0.5)
    jacobian, constants = _at_start(net, inputs)
    empirical = jacobian @ jacobian.T
    allowed = formulas.kernel_deviation(constants, n, draws, FAILURE_PROBABILITY)
    if np.linalg.norm(empirical - limit.matrix, 2) / n > allowed:
        return {}
    residuals = generator.uniform(-1, 1, n) - net.predict(inputs)
    move = np.linalg.lstsq(jacobian, residuals)[0]
    distance = float(residuals @ np.linalg.solve(kernel, residuals))
    ratio = formulas.kernel_ratio(allowed, smallest)
    strengths, objective = _objective(net, constants, inputs, residuals, move)
    bound = formulas.oracle_by_limit_kernel(constants, strengths, distance)
    return {
        "kernel_width_suffices": Case(allowed, smallest / 2),
        "kernel_ratio": Case(linalg.eigvalsh(limit.matrix, empirical)[-1], ratio),
        "distance_by_limit_kernel": Case(move @ move, ratio * distance),
        "oracle_by_limit_kernel": Case(objective, bound),
    }


@FAMILIES.add(
    ("limit_kernel_closed_form", _LIMIT, "nK = E[JJᵀ], for erf and GELU"),
    ("limit_kernel_quadrature", _LIMIT, "nK = E[JJᵀ], for tanh, the sigmoid and softplus"),
)
def _draw_limit(generator: np.random.Generator, long: bool) -> dict[str, Case]:
    """Average the kernel over a fine grid of weights in the plane, by the trapezoid rule."""
    scale = generator.uniform(0.5, 2)
    inputs = _rows(generator, 3, 2, generator.uniform(0.1, 2.5) / scale)
    axis = np.arange(-8, 8.01, 0.1)
    weights = np.stack(np.meshgrid(axis, axis)).reshape(2, -1)
    shares = np.exp(-np.sum(weights**2, axis=0) / 2)
    cases = {}
    for name, activations in (
        ("limit_kernel_closed_form", ["erf", "gelu"]),
        ("limit_kernel_quadrature", ["tanh", "sigmoid", "softplus"]),
    ):
        activation = draw_activation(generator, activations)
        slopes = ACTIVATIONS[activation].first(scale * inputs @ weights)
        mean = inputs @ inputs.T * ((slopes * shares) @ slopes.T) / shares.sum()
        cases[name] = Case.equal(mean, limit_kernel(inputs, activation, weight_scale=scale).matrix)
    return cases
