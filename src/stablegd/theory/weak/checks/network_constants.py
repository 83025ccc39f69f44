"""Checks of the constants that Richards & Rabbat assume, and of the region in which they hold.

A bound on a third derivative is checked as the Lipschitz constant of the second.
"""

import math

import numpy as np

from stablegd.base.arrays import Floats
from stablegd.models.activations import ACTIVATIONS
from stablegd.models.losses import LogCosh, Logistic, PseudoHuber, Squared
from stablegd.models.smoothness import smoothness
from stablegd.theory.checking.statement import Case, Family, Statement, draw_steps
from stablegd.theory.weak.checks.small_networks import BOUNDED, Task, draw_task
from stablegd.theory.weak.conditions import PAPER
from stablegd.theory.weak.region import region, risk_curvature

_SMOOTH = f"{PAPER}, Assumption 1"
_WEAKLY_CONVEX = f"{PAPER}, Assumption 3"
_REGION = f"{PAPER}, Theorem 4, the set W"


def _draw_suprema(generator: np.random.Generator, long: bool) -> dict[str, Case]:
    phi = ACTIVATIONS[str(generator.choice(list(ACTIVATIONS)))]
    scale = generator.uniform(0.3, 2)
    loss = (Squared(), Logistic(), PseudoHuber(scale), LogCosh(scale))[generator.integers(4)]
    z = np.linspace(-8, 8, 401) + generator.uniform(-0.02, 0.02)
    y, gaps = np.full_like(z, generator.choice([-1.0, 1.0])), np.diff(z)
    bends = loss.second_product(z, y, np.ones_like(z))
    of_phi = phi.value(z), phi.first(z), phi.second(z), np.diff(phi.second(z)) / gaps
    of_loss = loss.first(z, y), bends, np.diff(bends) / gaps
    limits = phi.max_value, phi.max_first, phi.max_second, phi.max_third
    return {
        "activation_suprema": Case([np.abs(table).max() for table in of_phi], limits),
        "loss_suprema": Case([np.abs(table).max() for table in of_loss], loss.suprema),
    }


def _draw_run(generator: np.random.Generator, task: Task, steps: int) -> tuple[Floats, Floats]:
    """Return the iterates and their horizons. Only the squared loss needs ηβ ≤ 1."""
    step_size = task.largest_step(steps)
    if math.isfinite(task.loss.suprema[0]):
        step_size *= 10 ** generator.uniform(-2, 0.7)
    elif generator.random() < 0.5:
        step_size *= 10 ** generator.uniform(-2, 0)
    return task.descend(step_size, steps), step_size * np.arange(steps + 1)


def _edge_point(generator: np.random.Generator, task: Task, horizon: float) -> Floats:
    """Draw a point that goes as far in W as it can, where no run need go."""
    limits, start = region(task.net, task.loss, task.support, np.array([horizon])), task.net
    move = generator.standard_normal(start.parameters.size)
    point = start.parameters + move * min(limits.radius[0] / np.linalg.norm(move), 2.0)
    outputs = slice(start.hidden.size, None)
    point[outputs] = np.clip(point[outputs], -limits.max_output[0], limits.max_output[0])
    return np.asarray(point)


def _norms(matrices: Floats) -> Floats:
    """Return the largest spectral norm over the rows, for symmetric matrices (points, n, p, p)."""
    return np.asarray(np.abs(np.linalg.eigvalsh(matrices)).max(axis=(1, 2)))


def _draw_constants(generator: np.random.Generator, long: bool) -> dict[str, Case]:
    task, steps = draw_task(generator), draw_steps(generator, long, 12)
    net, loss, support = task.net, task.loss, task.support
    points, horizons = _draw_run(generator, task, steps)
    if net.trained == "first" or net.activation in BOUNDED:
        points = np.vstack([points, _edge_point(generator, task, horizons[-1])])
        horizons = np.append(horizons, horizons[-1])
    f = task.model(points)
    losses, moves = task.losses(f), np.linalg.norm(np.diff(points, axis=0), axis=1)
    of_rows, of_risk = np.linalg.eigvalsh(losses.hessians), losses.mean_eigenvalues

    constants = smoothness(net, loss, support, horizons)
    mean_slope = loss.suprema[0] if math.isfinite(loss.suprema[0]) else support.start_error
    f1, f2, f3 = net.derivative_bounds(support.input_norm, mean_slope * horizons)
    beta, epsilon = risk_curvature(net, loss, support, task.second_moment, horizons)
    sides = {
        "network_gradient": (np.linalg.norm(f.gradients, axis=2).max(axis=1), f1),
        "network_hessian": (_norms(f.hessians), f2),
        "network_hessian_change": (_norms(np.diff(f.hessians, axis=0)), f3[1:] * moves),
        "row_lipschitz": (
            np.linalg.norm(losses.gradients, axis=2).max(axis=1),
            constants.lipschitz,
        ),
        "row_smoothness": (np.abs(of_rows).max(axis=(1, 2)), constants.smoothness),
        "row_hessian_change": (
            _norms(np.diff(losses.hessians, axis=0)),
            constants.hessian_lipschitz[1:] * moves,
        ),
        "row_weak_convexity": (-of_rows.min(axis=(1, 2)), constants.weak_convexity),
        "risk_smoothness": (np.abs(of_risk).max(axis=1), beta),
        "risk_weak_convexity": (-of_risk[:, 0], epsilon),
    }
    return {name: Case(left, right, steps) for name, (left, right) in sides.items()}


def _draw_output_growth(generator: np.random.Generator, long: bool) -> dict[str, Case]:
    task = draw_task(generator, activations=BOUNDED, trained=("both",))
    steps = draw_steps(generator, long)
    points, horizons = _draw_run(generator, task, steps)
    largest = np.abs(task.weights(points)[1]).max(axis=1)
    allowed = region(task.net, task.loss, task.support, horizons).max_output
    # The start is taken off both sides, or it alone would make the ratio 1.
    return {"output_weights_stay": Case(largest - largest[0], allowed - largest[0], steps)}


def _draw_squared(generator: np.random.Generator, long: bool) -> dict[str, Case]:
    task = draw_task(generator, activations=BOUNDED, loss=Squared())
    steps = draw_steps(generator, long)
    points, horizons = _draw_run(generator, task, steps)
    points = np.vstack([points, _edge_point(generator, task, horizons[-1])])
    horizons = np.append(horizons, horizons[-1])
    f, limits = task.model(points), region(task.net, task.loss, task.support, horizons)
    losses, distances = task.losses(f), np.linalg.norm(points - points[0], axis=1)
    errors = np.abs(f.values - task.targets).max(axis=1)
    f2 = smoothness(task.net, task.loss, task.support, horizons).model_curvature
    return {
        "squared_loss_radius": Case(distances[:-1], limits.radius[:-1], steps),
        "squared_loss_slope": Case(errors - errors[0], limits.max_slope - errors[0], steps),
        "squared_loss_negative_curvature": Case(
            -losses.mean_eigenvalues[:, 0], f2 * np.sqrt(2 * losses.values.mean(axis=1)), steps
        ),
    }


FAMILIES = (
    Family(
        (
            Statement("activation_suprema", _SMOOTH, "|φ|, |φ′|, |φ″|, |φ‴| ≤ B0, B1, B2, B3"),
            Statement("loss_suprema", _SMOOTH, "|g′|, |g″|, |g‴| ≤ G1, G2, G3"),
        ),
        _draw_suprema,
    ),
    Family(
        (
            Statement("network_gradient", _SMOOTH, "‖∇f‖ ≤ F1"),
            Statement("network_hessian", _SMOOTH, "‖∇²f‖ ≤ F2"),
            Statement("network_hessian_change", _SMOOTH, "‖∇²f(w) − ∇²f(w′)‖ ≤ F3·‖w − w′‖"),
            Statement("row_lipschitz", _SMOOTH, "‖∇ℓ‖ ≤ L"),
            Statement("row_smoothness", _SMOOTH, "‖∇²ℓ‖ ≤ β"),
            Statement("row_hessian_change", _SMOOTH, "‖∇²ℓ(w) − ∇²ℓ(w′)‖ ≤ ρ·‖w − w′‖"),
            Statement("row_weak_convexity", _WEAKLY_CONVEX, "−λmin(∇²ℓ) ≤ ε"),
            Statement("risk_smoothness", _SMOOTH, "‖∇²R‖ ≤ β, with √‖S‖ for Cx if g′ is bounded"),
            Statement(
                "risk_weak_convexity",
                _WEAKLY_CONVEX,
                "−λmin(∇²R) ≤ ε, with √‖S‖ for Cx if g′ is bounded",
            ),
        ),
        _draw_constants,
    ),
    Family(
        (Statement("output_weights_stay", _REGION, "‖v_t‖∞ − ‖v₀‖∞ ≤ L_v − ‖v₀‖∞"),),
        _draw_output_growth,
    ),
    Family(
        (
            Statement("squared_loss_radius", _SMOOTH, "‖w_t − w₀‖ ≤ D = B·√(ηt)"),
            Statement("squared_loss_slope", _SMOOTH, "|f − y| − B ≤ F1·D on W"),
            Statement(
                "squared_loss_negative_curvature",
                f"{PAPER}, Assumption 2",
                "−λmin(∇²R) ≤ F2·√(2R)",
            ),
        ),
        _draw_squared,
    ),
)
