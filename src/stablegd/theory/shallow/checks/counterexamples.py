"""Inputs on which a printed form in Richards & Kuzborskij's appendix fails, and ours holds.

All use tanh and the least Cx and Cy. The printed Lemmas 1 and 2 write C0² for the starting loss.
"""

import math
from dataclasses import replace

import numpy as np
from scipy import stats

from stablegd.models.activations import ACTIVATIONS
from stablegd.models.losses import Squared
from stablegd.models.shallow import ShallowConstants
from stablegd.models.two_layer import TwoLayerNet
from stablegd.spectrum.limit import limit_kernel
from stablegd.spectrum.tangent import tangent_kernel
from stablegd.theory.checking import Counterexamples, Sides
from stablegd.theory.shallow import PAPER, formulas
from stablegd.theory.shallow.checks.descent import Expectations
from stablegd.theory.shallow.checks.problems import ShallowProblem
from stablegd.theory.shallow.formulas import FAILURE_PROBABILITY
from stablegd.theory.shallow.linearisation import interpolant, linearise

COUNTEREXAMPLES = Counterexamples(PAPER)

_TANH = ACTIVATIONS["tanh"]


def _neuron(x: float, targets: list[float], w: float = 0.0, size: float = 1.0) -> ShallowProblem:
    """Return f = size·tanh(w·x), with equally likely targets at one input."""
    return ShallowProblem.of(TwoLayerNet([[w]], [size]), Squared(), [[x]] * len(targets), targets)


def _printed_epsilon(constants: ShallowConstants, horizon: float) -> float:
    """Lemma 4's ε = 2H·√C0·(4G·√(ηt) + √2)."""
    reach = 4 * constants.model_slope * math.sqrt(horizon) + math.sqrt(2)
    return 2 * constants.model_curvature * math.sqrt(constants.start_loss) * reach


def _printed_width(constants: ShallowConstants, width: int, horizon: float) -> float:
    """Theorem 1's 144·(ηt)²·Cx⁴·C0²·B2²·(4G·√(ηt) + √2)², which is m·C0·(6ηtε)²."""
    return width * constants.start_loss * (6 * horizon * _printed_epsilon(constants, horizon)) ** 2


def _curvature(weight: float, x: float, y: float) -> Sides:
    problem, point = _neuron(x, [y], weight), np.array([weight])
    risk, negative = problem.risk(point), -problem.eigenvalues(point)[0]
    corrected = -formulas.segment_eigenvalue(problem.constants, risk, np.array(0.0))
    return (negative, _TANH.max_second * (x + math.sqrt(risk))), (negative, corrected)


@COUNTEREXAMPLES.add(
    "Lemma 1", "−λmin of one neuron at W = V = 0.66, with x = 1, y = -10 and C0² = L_S"
)
def curvature_with_a_large_error() -> Sides:
    """The printed floor takes √L_S for the mean error, which is √(2·L_S)."""
    return _curvature(0.66, 1, -10)


@COUNTEREXAMPLES.add(
    "Lemma 1", "−λmin of one neuron at W = V = 0.165, with x = 4, y = -3 and C0² = L_S"
)
def curvature_with_a_large_input() -> Sides:
    """The printed floor omits Cx²."""
    return _curvature(0.165, 4, -3)


@COUNTEREXAMPLES.add(
    "Equation 17",
    "Two opposed neurons at V = (66, −66) and W = V + 0.7, with x = 0.01 and y = f_V − 0.5",
)
def almost_convexity() -> Sides:
    """Equation 17 fails if C0 bounds the loss, as in Assumption 2, and not its square root."""
    x, net = 0.01, TwoLayerNet([[66.0], [-66.0]], [1.0, -1.0])
    problem = ShallowProblem.of(net, Squared(), [[x]], net.predict([[x]]) - 0.5)
    base, move, constants = net.parameters, np.full(2, 0.7), problem.constants
    risk, distance = problem.risk(base), np.array(np.linalg.norm(move))
    defect = risk + problem.gradient(base) @ move - problem.risk(base + move)
    factor = x**2 * _TANH.max_second * (x + constants.start_loss) / math.sqrt(2)
    printed = factor * max(1, float(distance)) ** 3
    return (defect, printed), (defect, formulas.convexity_defect(constants, risk, distance))


@COUNTEREXAMPLES.add("Lemma 2", "One neuron at 0, with x = y = 1, η = 0.1 and t = 1")
def optimisation() -> Sides:
    """The printed mean divides t + 1 terms by t. Its minimum is at most its value at W₀."""
    problem, step_size = _neuron(1, [1]), 0.1
    path = problem.descend(step_size, 1)
    first, second = problem.risk(path)
    # Of the two readings of C0, this one gives the larger right side.
    root = max(first, math.sqrt(first))
    printed = first + _TANH.max_second * (1 + root) * root * step_size**1.5
    return (first + second, printed), (second, problem.oracle_floor(step_size, path[1]).item())


@COUNTEREXAMPLES.add("Lemma 3", "One neuron at 0, with x = 4, y = ±1, n = 2, η = 0.01 and T = 1")
def gap_from_stability() -> Sides:
    """The printed Lemma 3 has √Cx and Cx where its proof gives Cx and Cx²."""
    x, problem = 4, _neuron(4, [1, -1])
    exact = Expectations(problem, 2, 0.01, 1)
    gap, spectral, risk = exact.gap[1], exact.spectral_stability[1], exact.train_risk[1]
    printed = math.sqrt(x * spectral * risk) + x * spectral
    return (gap, printed), (gap, formulas.gap_from_stability(problem.constants, spectral, risk))


@COUNTEREXAMPLES.add("Lemma 4", "One neuron at 0, with x = 1, y = ±1, n = 2, η = 0.19 and t = 1")
def stability() -> Sides:
    """The printed Lemma 4 lacks the condition 2ηε < 1, so its right side can be negative."""
    problem, step_size, n = _neuron(1, [1, -1]), 0.19, 2
    exact = Expectations(problem, n, step_size, 2)
    contraction = 1 - 2 * step_size * _printed_epsilon(problem.constants, step_size)
    printed = 8 * math.e * (step_size / n) ** 2 / contraction * exact.gradient_sums[2]
    corrected = formulas.stability(problem.constants, step_size, n, exact.train_risk)
    return (exact.stability[2], printed), (exact.stability[2], corrected[2])


@COUNTEREXAMPLES.add(
    "the width condition",
    "The proof's 3ηtε ≤ 1 at the least width, with x = 1, y = ±0.1, η = 0.1 and t = 100",
)
def width() -> Sides:
    """For C0 < ¼ the printed width does not give the 3ηtε ≤ 1 that the proof takes from it."""
    constants, horizon = _neuron(1, [0.1, -0.1]).constants, 0.1 * 100

    def at_width(needed: float) -> ShallowConstants:
        curvature = constants.model_curvature / math.sqrt(math.ceil(needed))
        return replace(constants, model_curvature=curvature)

    epsilon = _printed_epsilon(at_width(_printed_width(constants, 1, horizon)), horizon)
    corrected = at_width(float(formulas.sufficient_width(constants, 1, np.array(horizon))))
    return (3 * horizon * epsilon, 1), (3 * horizon * corrected.negative_curvature, 1)


@COUNTEREXAMPLES.add(
    "Theorem 1", "One neuron at 0, with φ = 1e-6·tanh, x = 1e8, y = ±1, n = 2, η = 1e-12 and t = 1"
)
def gap() -> Sides:
    """The printed Theorem 1 has Cx^1.5 for Cx². A small output weight gives φ = 1e-6·tanh."""
    x, size, step_size, n = 1e8, 1e-6, 1e-12, 2
    problem, slope = _neuron(x, [1, -1], size=size), x**1.5 * size**2
    exact = Expectations(problem, n, step_size, 2)
    factor = 16 * math.e**3 * slope * (1 + slope) * (step_size / n + (step_size / n) ** 2)
    corrected = formulas.gap(problem.constants, step_size, n, exact.train_risk)
    return (exact.gap[2], factor * exact.train_risk[:2].sum()), (exact.gap[2], corrected[2])


@COUNTEREXAMPLES.add(
    "Lemma 8, the identity",
    f"One tanh neuron moves from 0 to 1, at x = 1. The remainder is {math.tanh(1) - 1:.4f}, and "
    f"the printed formula gives {-(math.tanh(1) ** 2) / 2:.4f}. The sides are a formula's error "
    "and the rounding allowed.",
)
def remainder_without_its_weight() -> Sides:
    """The printed identity has ½ where Taylor's integral has the weight 1 − τ."""
    net, one = TwoLayerNet([[0.0]], [1.0]), np.ones((1, 1))
    remainder = linearise(net, net.with_parameters([1.0]), one).remainder.item()
    printed = (_TANH.first(one) - _TANH.first(0 * one)).item() / 2
    corrected = formulas.remainder(net.layers, one, one).item()
    return (abs(printed - remainder), 1e-12), (abs(corrected - remainder), 1e-12)


@COUNTEREXAMPLES.add("Lemma 8, the bound", "One tanh neuron moves from 0 to 0.25, at x = 4.")
def remainder_at_a_long_input() -> Sides:
    """The printed bound has ‖x‖ where it needs ‖x‖²."""
    net, x, weight = TwoLayerNet([[0.0]], [1.0]), 4.0, 0.25
    expansion = linearise(net, net.with_parameters([weight]), [[x]])
    size = abs(expansion.remainder.item())
    return (size, _TANH.max_second * x * weight**2 / 2), (size, expansion.bound.item())


@COUNTEREXAMPLES.add(
    "Proposition 1",
    "One tanh neuron whose weight is 0 or 10 with equal chance, at x = 4, with δ = 0.05. "
    "Both weights give the same deviation.",
)
def concentration_at_a_long_input() -> Sides:
    """The printed deviation has B1 where it needs G² = Cx²·B1²."""
    problems = [_neuron(4, [0], weight) for weight in (0.0, 10.0)]
    kernels = np.array([tangent_kernel(each.net, each.inputs).item() for each in problems])
    deviations = np.abs(kernels - kernels.mean())
    printed = _TANH.max_first * math.sqrt(math.log(2 / FAILURE_PROBABILITY) / 2)
    corrected = formulas.kernel_deviation(problems[0].constants, 1, 1, FAILURE_PROBABILITY)
    return (deviations.min(), printed), (deviations.max(), corrected)


def _at_target_zero(net: TwoLayerNet, horizon: float, limit: bool) -> Sides:
    """Compare a lower bound on the printed Δ, and an upper bound on ours, with their bounds."""
    x, y = np.ones((1, 1)), np.zeros(1)
    constants = ShallowProblem.of(net, Squared(), x, y).constants
    kernel = (limit_kernel(x).matrix if limit else tangent_kernel(net, x)).item()
    start = net.predict(x).item()
    # A move of R changes f by at most G·R, so Δ ≥ min_R ½(|f₀| − G·R)₊² + R²/(ηT).
    floor = start**2 / (horizon + 2 * constants.squared_slope)
    strength = formulas.oracle_strength(constants, start**2 / 2, np.array(horizon))
    found = interpolant(net, x, y)
    objective = found.model.predict(x).item() ** 2 / 2 + strength * found.squared_distance / 2
    if limit:
        bound = formulas.oracle_by_limit_kernel(constants, strength, start**2 / kernel)
    else:
        bound = formulas.oracle_by_empirical_kernel(constants, strength, found.squared_distance)
    return (floor, y.item() ** 2 / kernel / horizon), (objective, bound)


@COUNTEREXAMPLES.add(
    "Theorem 2, the empirical kernel",
    "x = 1, y = 0, ηT = 10, and 100,000 tanh neurons with every u_k = w_k = 1/√m.",
)
def empirical_kernel_without_the_start() -> Sides:
    """The printed bound has the targets where it needs the starting residuals."""
    width = 100_000
    net = TwoLayerNet(np.full((width, 1), width**-0.5), np.ones(width))
    return _at_target_zero(net, 10.0, limit=False)


@COUNTEREXAMPLES.add(
    "Theorem 2, the proof's pseudo-inverse",
    "x = 1 twice, with y = 1 and y = −1, and ηT = 10. The kernel is singular, so the corrected "
    "right side is Δ's own objective at the pseudo-inverse solution.",
)
def pseudo_inverse() -> Sides:
    """The proof's pseudo-inverse does not extend the theorem to a singular kernel."""
    problem = _neuron(1, [1, -1])
    net, x, y, constants = problem.net, problem.inputs, problem.targets, problem.constants
    residuals = y - net.predict(x)
    strength = formulas.oracle_strength(constants, float(np.mean(residuals**2)) / 2, np.array(10.0))
    move = net.jacobian_transpose_product(x, np.linalg.pinv(tangent_kernel(net, x)) @ residuals)
    # Both rows get one prediction, so no weights bring the risk below half the variance of y.
    floor = np.var(y) / 2
    bound = formulas.oracle_by_empirical_kernel(constants, strength, float(move @ move))
    objective = problem.risk(net.parameters + move) + strength * (move @ move) / 2
    return (floor, bound), (floor, objective)


@COUNTEREXAMPLES.add(
    "Theorem 2, the limit kernel",
    "x = 1, y = 0, ηT = n = 1, and 1,000 tanh neurons with normal weights and random signs.",
)
def limit_kernel_without_the_start() -> Sides:
    """Random signs leave ŷ₀ of order 1, so the first part's slip breaks the second part too."""
    generator, width = np.random.default_rng(0), 1000
    net = TwoLayerNet(generator.standard_normal((width, 1)), generator.choice([-1.0, 1.0], width))
    return _at_target_zero(net, 1.0, limit=True)


@COUNTEREXAMPLES.add(
    "Theorem 2, the proof's bound on ŷ₀",
    "100 tanh neurons with weight 10 and random signs, at x = 1. The sides are the exact "
    "chance of passing the level, and δ.",
)
def start_predictions_tail() -> Sides:
    """The printed level for ŷ₀ is half of what Hoeffding's inequality gives."""
    width, delta = 100, FAILURE_PROBABILITY
    counts, hidden = np.arange(width + 1), np.full((width, 1), 10.0)
    nets = [TwoLayerNet(hidden, np.where(np.arange(width) < count, 1, -1)) for count in counts]
    predictions = np.array([net.predict([[1.0]]).item() for net in nets])
    chances = stats.binom.pmf(counts, width, 0.5)
    printed = predictions >= _TANH.max_value * math.sqrt(math.log(1 / delta) / 2)
    corrected = np.abs(predictions) > formulas.start_prediction(_TANH.max_value, 1, delta)
    return (chances[printed].sum(), delta), (chances[corrected].sum(), delta)
