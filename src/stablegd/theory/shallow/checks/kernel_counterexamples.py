"""Inputs that break Proposition 1 and Theorem 2 of Richards & Kuzborskij (2021) as printed."""

import math

import numpy as np
from scipy import stats

from stablegd.models.shallow import ShallowConstants
from stablegd.models.smoothness import Support
from stablegd.models.two_layer import TwoLayerNet
from stablegd.spectrum.limit import limit_kernel
from stablegd.spectrum.tangent import tangent_kernel
from stablegd.theory.checking.statement import Counterexample
from stablegd.theory.shallow import formulas, kernel_formulas
from stablegd.theory.shallow.conditions import PAPER
from stablegd.theory.shallow.interpolation import interpolant
from stablegd.theory.shallow.kernel_formulas import FAILURE_PROBABILITY


def concentration_at_a_long_input() -> Counterexample:
    """The printed deviation has B1 where it needs G² = Cx²·B1²."""
    x, nets = 4.0, [TwoLayerNet([[weight]], [1.0]) for weight in (0.0, 10.0)]
    kernels = np.array([tangent_kernel(net, [[x]]).item() for net in nets])
    deviations = np.abs(kernels - kernels.mean())
    constants = ShallowConstants.of(nets[0], Support(x, 0.0, 0.0))
    slope = nets[0].layers.activation.max_first
    return Counterexample(
        f"{PAPER}, Proposition 1",
        "One tanh neuron whose weight is 0 or 10 with equal chance, at x = 4, with δ = 0.05. "
        "Both weights give the same deviation.",
        printed=(float(deviations.min()), slope * math.sqrt(math.log(2 / FAILURE_PROBABILITY) / 2)),
        corrected=(
            float(deviations.max()),
            kernel_formulas.kernel_deviation(constants, 1, 1, FAILURE_PROBABILITY),
        ),
    )


def empirical_kernel_without_the_start() -> Counterexample:
    """The printed bound has the targets where it needs the starting residuals."""
    width = 100_000
    net = TwoLayerNet(np.full((width, 1), width**-0.5), np.ones(width))
    return _at_target_zero(
        net,
        10.0,
        limit=False,
        setting="x = 1, y = 0, ηT = 10, and 100,000 tanh neurons with every u_k = w_k = 1/√m.",
    )


def limit_kernel_without_the_start() -> Counterexample:
    """Random signs leave ŷ₀ of order 1, so the same slip breaks the second part."""
    generator, width = np.random.default_rng(0), 1000
    net = TwoLayerNet(generator.standard_normal((width, 1)), generator.choice([-1.0, 1.0], width))
    return _at_target_zero(
        net,
        1.0,
        limit=True,
        setting="x = 1, y = 0, ηT = n = 1, and 1,000 tanh neurons with normal weights and random "
        "signs.",
    )


def _at_target_zero(net: TwoLayerNet, horizon: float, limit: bool, setting: str) -> Counterexample:
    """Compare a lower bound on the printed Δ, and an upper bound on ours, with their bounds."""
    x, y = np.ones((1, 1)), np.zeros((1, 1))
    constants = ShallowConstants.of(net, Support.of_sample(net, x, y))
    kernel = (limit_kernel(x).matrix if limit else tangent_kernel(net, x)).item()
    start = net.predict(x).item()
    # A move of R changes f by at most G·R, so Δ ≥ min_R ½(|f₀| − G·R)₊² + R²/(ηT).
    floor = start**2 / (horizon + 2 * constants.squared_slope)
    strength = formulas.oracle_strength(constants, start**2 / 2, np.array(horizon))
    found = interpolant(net, x, y)
    objective = found.model.predict(x).item() ** 2 / 2 + strength * found.squared_distance / 2
    bound = (
        kernel_formulas.oracle_by_limit_kernel(constants, strength, start**2 / kernel)
        if limit
        else kernel_formulas.oracle_by_empirical_kernel(constants, strength, found.squared_distance)
    )
    return Counterexample(
        f"{PAPER}, Theorem 2, the {'limit' if limit else 'empirical'} kernel",
        setting,
        printed=(floor, y.item() ** 2 / kernel / horizon),
        corrected=(float(objective), float(bound)),
    )


def pseudo_inverse() -> Counterexample:
    """The proof's pseudo-inverse does not extend the theorem to a singular kernel."""
    net, x, y = TwoLayerNet([[0.0]], [1.0]), np.ones((2, 1)), np.array([1.0, -1.0])
    constants = ShallowConstants.of(net, Support.of_sample(net, x, y[:, None]))
    residuals = y - net.predict(x)
    strength = formulas.oracle_strength(constants, float(np.mean(residuals**2)) / 2, np.array(10.0))
    move = net.jacobian_transpose_product(x, np.linalg.pinv(tangent_kernel(net, x)) @ residuals)
    squared_distance = float(move @ move)
    errors = net.with_parameters(net.parameters + move).predict(x) - y
    # Both rows get one prediction, so no weights bring the risk below half the variance of y.
    floor = float(np.var(y)) / 2
    bound = kernel_formulas.oracle_by_empirical_kernel(constants, strength, squared_distance)
    return Counterexample(
        f"{PAPER}, Theorem 2, the proof's pseudo-inverse",
        "x = 1 twice, with y = 1 and y = −1, and ηT = 10. The kernel is singular, so the corrected "
        "right side is Δ's own objective at the pseudo-inverse solution.",
        printed=(floor, float(bound)),
        corrected=(floor, float(np.mean(errors**2) / 2 + strength * squared_distance / 2)),
    )


def start_predictions_tail() -> Counterexample:
    """The printed level for ŷ₀ is half of what Hoeffding's inequality gives."""
    width, delta = 100, FAILURE_PROBABILITY
    counts, hidden = np.arange(width + 1), np.full((width, 1), 10.0)
    nets = [TwoLayerNet(hidden, np.where(np.arange(width) < count, 1, -1)) for count in counts]
    predictions = np.array([net.predict([[1.0]]).item() for net in nets])
    chances, largest = stats.binom.pmf(counts, width, 0.5), nets[0].layers.activation.max_value
    printed = largest * math.sqrt(math.log(1 / delta) / 2)
    corrected = kernel_formulas.start_prediction(largest, 1, delta)
    return Counterexample(
        f"{PAPER}, Theorem 2, the proof's bound on ŷ₀",
        "100 tanh neurons with weight 10 and random signs, at x = 1. The sides are the exact "
        "chance of passing the level, and δ.",
        printed=(float(chances[predictions >= printed].sum()), delta),
        corrected=(float(chances[np.abs(predictions) > corrected].sum()), delta),
    )
