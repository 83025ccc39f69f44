"""Checks of Richards & Kuzborskij (2021) on f itself: its derivatives and its remainder."""

import numpy as np
from numpy.polynomial import Chebyshev

from stablegd.base.arrays import Floats
from stablegd.models.activations import ACTIVATIONS
from stablegd.models.shallow import ShallowConstants
from stablegd.models.smoothness import Support
from stablegd.models.two_layer import TwoLayerNet
from stablegd.theory.checking.statement import Case, Counterexample, Family, Statement
from stablegd.theory.shallow import kernel_formulas
from stablegd.theory.shallow.conditions import PAPER
from stablegd.theory.shallow.linearisation import linearise

_SUPREMA = ("activation_value", "activation_slope", "activation_bend", "activation_third")
_GRID = np.linspace(-3, 3, 601)


def _draw_activation(generator: np.random.Generator, long: bool) -> dict[str, Case]:
    """Differentiate a polynomial fit of φ alone, so that the coded derivatives play no part."""
    phi = ACTIVATIONS[generator.choice(list(ACTIVATIONS))]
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


def _draw_pair(generator: np.random.Generator) -> tuple[TwoLayerNet, Floats, Floats]:
    """Draw a network, a move of its hidden weights, and one row (1, d)."""
    width, d = int(generator.integers(1, 7)), int(generator.integers(1, 4))
    activation = str(generator.choice(list(ACTIVATIONS)))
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
    return {
        "model_curvature": Case(np.linalg.norm(hessian, 2), constants.model_curvature, slack=1e-7),
        "model_lipschitz": Case(
            np.abs(change),
            kernel_formulas.prediction_change(constants, float(np.linalg.norm(move))),
        ),
        "model_lipschitz_spectral": Case(
            np.abs(change),
            kernel_formulas.prediction_change(constants, float(np.linalg.norm(move, 2))),
        ),
        "gradient_by_loss": Case(
            np.sum(net.gradient(x, y) ** 2),
            kernel_formulas.squared_gradient(constants, (net.predict(x) - y[0]) ** 2 / 2),
        ),
        "remainder_identity": Case.equal(
            remainder, kernel_formulas.remainder(net.layers, move, x).ravel()
        ),
        "remainder_bound": Case(np.abs(remainder), linearise(net, moved, x).bound),
        "remainder_bound_both_layers": Case(np.abs(expansion.remainder), expansion.bound),
    }


def remainder_without_its_weight() -> Counterexample:
    """The printed identity has ½ where Taylor's integral has the weight 1 − τ."""
    net, one = TwoLayerNet([[0.0]], [1.0]), np.ones((1, 1))
    remainder = linearise(net, net.with_parameters([1.0]), one).remainder.item()
    slopes = net.layers.activation.first(np.array([0.0, 1.0]))
    printed = float(slopes[1] - slopes[0]) / 2
    corrected = kernel_formulas.remainder(net.layers, one, one).item()
    return Counterexample(
        f"{PAPER}, Lemma 8, the identity",
        f"One tanh neuron moves from 0 to 1, at x = 1. The remainder is {remainder:.4f}, and the "
        f"printed formula gives {printed:.4f}. The sides are a formula's error and the rounding "
        "allowed.",
        printed=(abs(printed - remainder), 1e-12),
        corrected=(abs(corrected - remainder), 1e-12),
    )


def remainder_at_a_long_input() -> Counterexample:
    """The printed bound has ‖x‖ where it needs ‖x‖²."""
    net, x, weight = TwoLayerNet([[0.0]], [1.0]), 4.0, 0.25
    expansion = linearise(net, net.with_parameters([weight]), [[x]])
    size = abs(expansion.remainder.item())
    return Counterexample(
        f"{PAPER}, Lemma 8, the bound",
        "One tanh neuron moves from 0 to 0.25, at x = 4.",
        printed=(size, net.layers.activation.max_second * x * weight**2 / 2),
        corrected=(size, expansion.bound.item()),
    )


FAMILIES: tuple[Family, ...] = (
    Family(
        (
            Statement("model_curvature", f"{PAPER}, Equation 12", "‖∇²f‖op ≤ H"),
            Statement("model_lipschitz", f"{PAPER}, Equation 15", "|f_W − f_V| ≤ G·‖W − V‖"),
            Statement(
                "model_lipschitz_spectral", f"{PAPER}, Equation 15", "|f_W − f_V| ≤ G·‖W − V‖op"
            ),
            Statement("gradient_by_loss", f"{PAPER}, Equation 15", "‖∇ℓ‖² ≤ 2G²·ℓ"),
            Statement(
                "remainder_identity",
                f"{PAPER}, Lemma 8",
                "e(x) = Σ_k u_k·⟨x, D_k⟩²·∫₀¹(1 − τ)·φ″(⟨x, V_k + τD_k⟩)dτ",
            ),
            Statement("remainder_bound", f"{PAPER}, Lemma 8", "|e(x)| ≤ B2·‖x‖²·‖D‖op²/(2√m)"),
            Statement(
                "remainder_bound_both_layers",
                f"{PAPER}, Lemma 8, extended",
                "|e(x)| ≤ B2·‖x‖²·‖D‖op²/(2√m) + B1·‖x‖·‖D‖op·‖δu‖",
            ),
        ),
        _draw_network,
    ),
    Family(
        tuple(
            Statement(name, f"{PAPER}, Assumption 1", f"|φ{primes}| ≤ B{order}")
            for order, (name, primes) in enumerate(zip(_SUPREMA, ("", "′", "″", "‴"), strict=True))
        ),
        _draw_activation,
    ),
)
COUNTEREXAMPLES = (remainder_without_its_weight, remainder_at_a_long_input)
