"""The comparison point of Richards & Rabbat's Theorem 4: the minimiser of R(u) plus its charges.

H is not convex, so this finds a local minimum at best. The theorem holds for any point of W.
"""

import math
from dataclasses import replace

import numpy as np
from scipy import optimize

from stablegd.base.arrays import Floats
from stablegd.models.layers import Layers
from stablegd.models.two_layer import TwoLayerNet
from stablegd.theory.penalised import Minimiser, Penalty, minimise
from stablegd.theory.weak.interaction import good_signs, interaction
from stablegd.theory.weak.network_formulas import Charges, Sizes
from stablegd.training.run import Run

# ‖v‖ has a corner at the start, which stalls L-BFGS. The solver sees it rounded off, over this
# fraction of the furthest that a minimiser can be.
_SOFTENING = 1e-3


def sizes_of(layers: Layers, move: Floats, *, quick: bool = False) -> Sizes:
    """Measure a displacement. K is exact or an upper bound: if `quick`, just Σ_j |v_j|·‖A_j‖."""
    hidden, output = layers.split(move)
    squares, output = np.einsum("ja,ja->j", hidden, hidden), output.ravel()
    coupled = np.abs(output) @ np.sqrt(squares) if quick else interaction(hidden, output).upper
    return Sizes(float(squares.sum()), float(np.linalg.norm(output)), float(coupled))


def penalty(layers: Layers, charges: Charges[float], softening: float) -> Penalty:
    """Return the charges as a function of the displacement, with a subgradient.

    ‖v‖ is taken as √(‖v‖² + softening²), and K at the best signs found. For a wide network that can
    be below K, which is good enough to steer a solver and must not enter a bound.
    """

    def cost(move: Floats) -> tuple[float, Floats]:
        hidden, output = layers.split(move)
        signs = good_signs(output * hidden)[:, None]
        total = (signs * output).T @ hidden
        coupled = float(np.linalg.norm(total))
        length = math.hypot(np.linalg.norm(output), softening)
        pull = charges.interaction * total / (coupled or 1.0)
        gradient = layers.join(
            2 * charges.squared_hidden * hidden + signs * output * pull,
            charges.output * output / (length or 1.0) + signs * (hidden @ pull.T),
        )
        value = charges.total(Sizes(float(np.square(hidden).sum()), length, coupled))
        return value, gradient + 2 * charges.squared_distance * move

    return cost


def regularised_minimiser(
    run: Run[TwoLayerNet],
    charges: Charges[float],
    max_output: float,
    first_guess: Floats,
    max_evaluations: int = 200,
) -> Minimiser:
    """Minimise R(u) + charges over ‖v‖∞ ≤ max_output. The value has the exact or the upper K."""
    net = run.start
    limits = net.layers.join(np.full(net.hidden.shape, np.inf), np.full(net.width, max_output))
    reach = math.sqrt(run.train_risk[0] / charges.squared_distance)
    found = minimise(
        run,
        penalty(net.layers, charges, _SOFTENING * reach),
        np.clip(first_guess, -limits, limits),
        max_evaluations=max_evaluations,
        box=optimize.Bounds(-limits, limits),
    )
    sizes = sizes_of(net.layers, found.parameters - net.parameters)
    return replace(found, value=found.risk + charges.total(sizes))
