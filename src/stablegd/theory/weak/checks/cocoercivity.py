"""Richards & Rabbat's Lemmas 1 and 2: what one step does to a pair of points."""

import numpy as np

from stablegd.base.arrays import Floats
from stablegd.theory.checking.statement import Case, Family, Statement
from stablegd.theory.weak import formulas
from stablegd.theory.weak.checks.problems import draw_problem
from stablegd.theory.weak.conditions import PAPER

_PAIRS = 24
_LEFT = "2η(1 − ηβ/2)‖q‖² − ⟨q, d⟩"

_STATEMENTS = (
    Statement("pointwise_cocoercivity", f"{PAPER}, Lemma 1", f"{_LEFT} ≤ (ε_s + 2β/n)D² + ρD³/3"),
    Statement(
        "pointwise_cocoercivity_halved",
        f"{PAPER}, Lemma 1, with half of 2β/n",
        f"{_LEFT} ≤ (ε_s + β/n)D² + ρD³/3",
    ),
    Statement(
        "pointwise_cocoercivity_measured",
        f"{PAPER}, Lemma 1, with the curvature at both points",
        f"{_LEFT} ≤ ½(ε(x) + ε(y))D² + ρD³/3",
    ),
    Statement(
        "pointwise_expansiveness",
        f"{PAPER}, Lemma 1, sharpened",
        "D ≤ (1 + η(ε(x) + ρ‖d‖/2))‖d‖",
    ),
    Statement("weakly_convex_cocoercivity", f"{PAPER}, Lemma 2", f"{_LEFT} ≤ εD²"),
    Statement("weakly_convex_expansiveness", f"{PAPER}, Lemma 2, sharpened", "D ≤ (1 + ηε)‖d‖"),
)


def _draw(generator: np.random.Generator, long: bool) -> dict[str, Case]:
    """Take d = x − y, q = ∇R(x) − ∇R(y) and D = ‖d − ηq‖, for one x and several y and η."""
    problem, n = draw_problem(generator)
    points, start = np.eye(len(problem.population.targets)), problem.net.parameters
    counts = generator.multinomial(n - 1, generator.dirichlet(np.full(len(points), 0.5)))
    shares, replaced = (counts + points[generator.permutation(len(points))[:2]]) / n

    # Most pairs lie along the most negative curvature, where the lemmas have least room.
    tries = start + generator.standard_normal((8, start.size)) * np.linspace(0, 2, 8)[:, None]
    gradients, hessians = problem.derivatives(tries, shares)
    values, vectors = np.linalg.eigh(hessians)
    worst = int(values[:, 0].argmin())
    x, at_x = tries[worst], max(0.0, -values[worst, 0])
    noise = generator.standard_normal((_PAIRS, x.size)) * generator.random((_PAIRS, 1)) ** 3
    lengths = generator.choice([-1, 1], (_PAIRS, 1)) * 10 ** generator.uniform(-2, 0.3, (_PAIRS, 1))
    d = lengths * (vectors[worst, :, 0] + noise)
    y = x - d
    q = gradients[worst] - problem.derivatives(y, shares)[0]

    no_run = np.zeros(1)
    between = problem.constants(no_run, [x, *y])
    eta_beta = 3 * generator.random(_PAIRS) ** 2
    eta = eta_beta / between.smoothness
    size, moved = np.linalg.norm(d, axis=1), np.linalg.norm(d - eta[:, None] * q, axis=1)
    # Lemma 1's proof also visits x − ηq and y + ηq.
    wider = problem.constants(no_run, [x, *y, *(x - eta[:, None] * q), *(y + eta[:, None] * q)])

    def case(beta: float, negativity: Floats, rho: float) -> Case:
        left = 2 * eta * (1 - eta * beta / 2) * (q * q).sum(axis=1) - (q * d).sum(axis=1)
        return Case(left, formulas.cocoercivity_defect(negativity, moved, rho), slack=1e-13)

    beta, rho, small = wider.smoothness[0], wider.hessian_lipschitz[0], eta_beta <= 2
    both_runs = np.maximum(at_x, problem.negativity(y, replaced))
    printed = formulas.neighbour_negativity(both_runs, wider.smoothness, n)
    local = formulas.segment_negativity(np.array(at_x), between.hessian_lipschitz, size)
    cases = (
        case(beta, printed, rho),
        case(beta, (both_runs + printed) / 2, rho),
        case(beta, (at_x + problem.negativity(y, shares)) / 2, rho),
        # The expansions are compared above 1, so that the ratio says how tight ε is.
        Case((moved / size - 1)[small], (formulas.expansion(eta, local) - 1)[small]),
        case(between.smoothness[0], between.weak_convexity, 0.0),
        Case(
            (moved / size - 1)[small], (formulas.expansion(eta, between.weak_convexity) - 1)[small]
        ),
    )
    return {statement.name: found for statement, found in zip(_STATEMENTS, cases, strict=True)}


FAMILIES = (Family(_STATEMENTS, _draw),)
