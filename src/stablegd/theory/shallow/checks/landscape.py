"""Richards & Kuzborskij (2021) at arbitrary weights: Lemma 1, Equation 17 and the width."""

import math
from dataclasses import replace

import numpy as np

from stablegd.models.activations import ACTIVATIONS
from stablegd.theory.checking.statement import Case, Family, Statement, draw_steps
from stablegd.theory.shallow import formulas
from stablegd.theory.shallow.checks.problems import draw_problem, log_uniform
from stablegd.theory.shallow.conditions import PAPER

_CURVATURE = (
    Statement("shallow_largest_eigenvalue", f"{PAPER}, Lemma 1", "λmax ≤ min(ρ, G² + H·√(2·L_S))"),
    Statement("shallow_smallest_eigenvalue", f"{PAPER}, Lemma 1", "−λmin ≤ H·√(2·L_S)"),
    Statement(
        "shallow_segment_eigenvalue",
        f"{PAPER}, Lemma 1",
        "−λmin ≤ H·(√(2·L_S(V)) + G·‖W − V‖) between V and W",
    ),
    Statement(
        "shallow_almost_convexity",
        f"{PAPER}, Equation 17",
        "L_S(V) + ⟨∇L_S(V), W − V⟩ − L_S(W) ≤ ½H·√(2·L_S(V))·‖W − V‖²",
    ),
)
_WIDTH = (
    Statement(
        "shallow_width", f"{PAPER}, the width condition", "3ηTκ ≤ 1 if m ≥ 18·(ηT)²·Cx⁴·B2²·C0"
    ),
    Statement(
        "shallow_width_growth", f"{PAPER}, the width condition", "(1 − 2ηκ)^−T ≤ e² at that width"
    ),
)


def _draw_curvature(generator: np.random.Generator, long: bool) -> dict[str, Case]:
    problem = draw_problem(generator, int(generator.integers(1, 5)))
    constants, shares = problem.constants, problem.population.probabilities
    base = problem.net.parameters
    # Each neuron moves along the first input, where the Hessian's extreme directions lie.
    move = np.outer(generator.standard_normal(problem.net.width), problem.population.inputs[0])
    move += generator.choice([0.0, 1.0]) * generator.standard_normal(move.shape)
    distance = np.array(log_uniform(generator, 0.01, 10) / constants.model_slope)
    move = distance * move.ravel() / np.linalg.norm(move)

    segment = base + np.linspace(0, 1, 9)[:, None] * move
    risks, spectra = problem.risk(segment, shares), problem.eigenvalues(segment, shares)
    defect = risks[0] + problem.gradient(base, shares) @ move - risks[-1]
    return {
        "shallow_largest_eigenvalue": Case(
            spectra[:, -1], formulas.largest_eigenvalue(constants, risks)
        ),
        "shallow_smallest_eigenvalue": Case(
            -spectra[:, 0], -formulas.smallest_eigenvalue(constants, risks)
        ),
        "shallow_segment_eigenvalue": Case(
            -spectra[:, 0], -formulas.segment_eigenvalue(constants, risks[0], distance)
        ),
        "shallow_almost_convexity": Case(
            defect,
            formulas.convexity_defect(constants, risks[0], distance),
            slack=1e-13 * (1 + risks.max()),
        ),
    }


def _draw_width(generator: np.random.Generator, long: bool) -> dict[str, Case]:
    """Ask the formula for a width, and recompute κ from its definition at that width."""
    problem, steps = draw_problem(generator, 2), draw_steps(generator, long, most=1000)
    net, constants = problem.net, problem.constants
    step_size = constants.largest_step * log_uniform(generator, 0.1, 1)
    needed = formulas.sufficient_width(constants, net.width, np.array(step_size * steps))
    squared_norm = np.square(problem.population.inputs).sum(axis=1).max()
    curvature = squared_norm * ACTIVATIONS[net.activation].max_second / math.sqrt(math.ceil(needed))
    kappa = curvature * np.abs(problem.errors(net.parameters)).max()
    growth = formulas.expansion(replace(constants, model_curvature=curvature), step_size) ** steps
    return {
        "shallow_width": Case(3 * step_size * steps * kappa, 1.0, steps),
        "shallow_width_growth": Case(growth, math.e**2, steps),
    }


FAMILIES = (Family(_CURVATURE, _draw_curvature), Family(_WIDTH, _draw_width))
