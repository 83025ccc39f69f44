"""Checks of Richards & Rabbat's general results, and of the constants that they assume.

A bound on a third derivative is checked as the Lipschitz constant of the second. The theorems are
checked on every sample and every replaced row. R̄ is the mean training risk over steps 1 to T. The
comparator's risk is moved to the left side, so that a ratio says how tight the rest is.
"""

import math
from dataclasses import replace

import numpy as np

from stablegd.base.arrays import Floats
from stablegd.models.activations import ACTIVATIONS
from stablegd.models.losses import Squared
from stablegd.models.smoothness import Smoothness, mean_slope, smoothness
from stablegd.theory.checking import BOUNDED, Case, Families, draw_activation, draw_steps
from stablegd.theory.exact import EveryRun, squared_norms
from stablegd.theory.weak import PAPER, formulas
from stablegd.theory.weak.checks.problems import (
    WeakProblem,
    draw_fraction,
    draw_loss,
    draw_problem,
    draw_task,
    draw_waves,
)
from stablegd.theory.weak.formulas import region, risk_support

FAMILIES = Families(PAPER)


@FAMILIES.add(
    ("activation_suprema", "Assumption 1", "|φ|, |φ′|, |φ″|, |φ‴| ≤ B0, B1, B2, B3"),
    ("loss_suprema", "Assumption 1", "|g′|, |g″|, |g‴| ≤ G1, G2, G3"),
)
def _draw_suprema(generator: np.random.Generator, long: bool) -> dict[str, Case]:
    phi = ACTIVATIONS[draw_activation(generator)]
    loss = draw_loss(generator, generator.uniform(0.3, 2))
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


def _draw_run(
    generator: np.random.Generator, task: WeakProblem, steps: int
) -> tuple[Floats, Floats]:
    """Return the iterates and their horizons. Only the squared loss needs ηβ ≤ 1."""
    step_size = task.safe_step(steps)
    if math.isfinite(task.loss.suprema[0]):
        step_size *= 10 ** generator.uniform(-2, 0.7)
    elif generator.random() < 0.5:
        step_size *= 10 ** generator.uniform(-2, 0)
    return task.descend(step_size, steps), step_size * np.arange(steps + 1)


def _with_edge_point(
    generator: np.random.Generator, task: WeakProblem, points: Floats, horizons: Floats
) -> tuple[Floats, Floats]:
    """Append a point that goes as far in W as it can, where no run need go."""
    limits, start = region(task.net, task.loss, task.support, horizons[-1:]), task.net
    move = generator.standard_normal(start.parameters.size)
    point = start.parameters + move * min(limits.radius[0] / np.linalg.norm(move), 2.0)
    outputs = slice(start.hidden.size, None)
    point[outputs] = np.clip(point[outputs], -limits.max_output[0], limits.max_output[0])
    return np.vstack([points, point]), np.append(horizons, horizons[-1])


def _norms(matrices: Floats) -> Floats:
    """Return the largest spectral norm over the rows, for symmetric matrices (points, n, p, p)."""
    return np.asarray(np.abs(np.linalg.eigvalsh(matrices)).max(axis=(1, 2)))


@FAMILIES.add(
    ("network_gradient", "Assumption 1", "‖∇f‖ ≤ F1"),
    ("network_hessian", "Assumption 1", "‖∇²f‖ ≤ F2"),
    ("network_hessian_change", "Assumption 1", "‖∇²f(w) − ∇²f(w′)‖ ≤ F3·‖w − w′‖"),
    ("row_lipschitz", "Assumption 1", "‖∇ℓ‖ ≤ L"),
    ("row_smoothness", "Assumption 1", "‖∇²ℓ‖ ≤ β"),
    ("row_hessian_change", "Assumption 1", "‖∇²ℓ(w) − ∇²ℓ(w′)‖ ≤ ρ·‖w − w′‖"),
    ("row_weak_convexity", "Assumption 3", "−λmin(∇²ℓ) ≤ ε"),
    ("risk_smoothness", "Assumption 1", "‖∇²R‖ ≤ β, with √‖S‖ for Cx if g′ is bounded"),
    ("risk_weak_convexity", "Assumption 3", "−λmin(∇²R) ≤ ε, with √‖S‖ for Cx if g′ is bounded"),
)
def _draw_constants(generator: np.random.Generator, long: bool) -> dict[str, Case]:
    task, steps = draw_task(generator), draw_steps(generator, long, 12)
    net, loss, support = task.net, task.loss, task.support
    points, horizons = _draw_run(generator, task, steps)
    if net.trained == "first" or net.activation in BOUNDED:
        points, horizons = _with_edge_point(generator, task, points, horizons)
    # Axis 0 is the point, and axis 1 is the row.
    rows, at = task.weighted(np.eye(len(task.inputs))), points[:, None]
    of_model, of_loss = task.model_hessian(at, rows.shares), rows.hessian(at)
    of_rows, of_risk = np.linalg.eigvalsh(of_loss), task.eigenvalues(points)
    moves = np.linalg.norm(np.diff(points, axis=0), axis=1)

    constants = task.constants(horizons)
    f1, f2, f3 = net.derivative_bounds(support.input_norm, mean_slope(loss, support) * horizons)
    own = smoothness(net, loss, risk_support(loss, support, task.inputs), horizons)
    changes = _norms(np.diff(of_loss, axis=0))
    sides = {
        "network_gradient": (np.linalg.norm(task.jacobian(points), axis=2).max(axis=1), f1),
        "network_hessian": (_norms(of_model), f2),
        "network_hessian_change": (_norms(np.diff(of_model, axis=0)), f3[1:] * moves),
        "row_lipschitz": (np.linalg.norm(rows.gradient(at), axis=2).max(1), constants.lipschitz),
        "row_smoothness": (np.abs(of_rows).max(axis=(1, 2)), constants.smoothness),
        "row_hessian_change": (changes, constants.hessian_lipschitz[1:] * moves),
        "row_weak_convexity": (-of_rows.min(axis=(1, 2)), constants.weak_convexity),
        "risk_smoothness": (np.abs(of_risk).max(axis=1), own.smoothness),
        "risk_weak_convexity": (-of_risk[:, 0], own.weak_convexity),
    }
    return {name: Case(left, right, steps) for name, (left, right) in sides.items()}


@FAMILIES.add(("output_weights_stay", "Theorem 4, the set W", "‖v_t‖∞ − ‖v₀‖∞ ≤ L_v − ‖v₀‖∞"))
def _draw_output_growth(generator: np.random.Generator, long: bool) -> dict[str, Case]:
    task = draw_task(generator, activations=BOUNDED, trained=("both",))
    steps = draw_steps(generator, long)
    points, horizons = _draw_run(generator, task, steps)
    largest = np.abs(task.weights(points)[1]).max(axis=1)
    allowed = region(task.net, task.loss, task.support, horizons).max_output
    # The start is taken off both sides, or it alone would make the ratio 1.
    return {"output_weights_stay": Case(largest - largest[0], allowed - largest[0], steps)}


@FAMILIES.add(
    ("squared_loss_radius", "Assumption 1", "‖w_t − w₀‖ ≤ D = B·√(ηt)"),
    ("squared_loss_slope", "Assumption 1", "|f − y| − B ≤ F1·D on W"),
    ("squared_loss_negative_curvature", "Assumption 2", "−λmin(∇²R) ≤ F2·√(2R)"),
)
def _draw_squared(generator: np.random.Generator, long: bool) -> dict[str, Case]:
    task = draw_task(generator, activations=BOUNDED, loss=Squared())
    steps = draw_steps(generator, long)
    points, horizons = _with_edge_point(generator, task, *_draw_run(generator, task, steps))
    limits = region(task.net, task.loss, task.support, horizons)
    distances = np.linalg.norm(points - points[0], axis=1)
    errors = np.abs(task.slopes(points)).max(axis=1)
    f2 = task.constants(horizons).model_curvature
    by_risk = f2 * np.sqrt(2 * task.risk(points))
    return {
        "squared_loss_radius": Case(distances[:-1], limits.radius[:-1], steps),
        "squared_loss_slope": Case(errors - errors[0], limits.max_slope - errors[0], steps),
        "squared_loss_negative_curvature": Case(-task.eigenvalues(points)[:, 0], by_risk, steps),
    }


_PAIRS = 24
_LEFT = "2η(1 − ηβ/2)‖q‖² − ⟨q, d⟩"


@FAMILIES.add(
    ("pointwise_cocoercivity", "Lemma 1", f"{_LEFT} ≤ (ε_s + 2β/n)D² + ρD³/3"),
    (
        "pointwise_cocoercivity_halved",
        "Lemma 1, with half of 2β/n",
        f"{_LEFT} ≤ (ε_s + β/n)D² + ρD³/3",
    ),
    (
        "pointwise_cocoercivity_measured",
        "Lemma 1, with the curvature at both points",
        f"{_LEFT} ≤ ½(ε(x) + ε(y))D² + ρD³/3",
    ),
    ("pointwise_expansiveness", "Lemma 1, sharpened", "D ≤ (1 + η(ε(x) + ρ‖d‖/2))‖d‖"),
    ("weakly_convex_cocoercivity", "Lemma 2", f"{_LEFT} ≤ εD²"),
    ("weakly_convex_expansiveness", "Lemma 2, sharpened", "D ≤ (1 + ηε)‖d‖"),
)
def _draw_one_step(generator: np.random.Generator, long: bool) -> dict[str, Case]:
    """Take d = x − y, q = ∇R(x) − ∇R(y) and D = ‖d − ηq‖, for one x and several y and η."""
    problem, n = draw_problem(generator)
    points, start = np.eye(len(problem.targets)), problem.net.parameters
    counts = generator.multinomial(n - 1, generator.dirichlet(np.full(len(points), 0.5)))
    shares = (counts + points[generator.permutation(len(points))[:2]]) / n
    sample, replaced = map(problem.weighted, shares)

    # Most pairs lie along the most negative curvature, where the lemmas have least room.
    tries = start + generator.standard_normal((8, start.size)) * np.linspace(0, 2, 8)[:, None]
    values, vectors = np.linalg.eigh(sample.hessian(tries))
    worst = int(values[:, 0].argmin())
    x, at_x = tries[worst], max(0.0, -values[worst, 0])
    noise = generator.standard_normal((_PAIRS, x.size)) * generator.random((_PAIRS, 1)) ** 3
    lengths = generator.choice([-1, 1], (_PAIRS, 1)) * 10 ** generator.uniform(-2, 0.3, (_PAIRS, 1))
    d = lengths * (vectors[worst, :, 0] + noise)
    y = x - d
    q, at_y = sample.gradient(x) - sample.gradient(y), sample.negativity(y)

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
    both_runs = np.maximum(at_x, replaced.negativity(y))
    printed = formulas.neighbour_negativity(both_runs, wider.smoothness, n)
    local = formulas.segment_negativity(np.array(at_x), between.hessian_lipschitz, size)
    # The expansions are compared above 1, so that the ratio says how tight ε is.
    growth, epsilon = (moved / size - 1)[small], between.weak_convexity
    return {
        "pointwise_cocoercivity": case(beta, printed, rho),
        "pointwise_cocoercivity_halved": case(beta, (both_runs + printed) / 2, rho),
        "pointwise_cocoercivity_measured": case(beta, (at_x + at_y) / 2, rho),
        "pointwise_expansiveness": Case(growth, (formulas.expansion(eta, local) - 1)[small]),
        "weakly_convex_cocoercivity": case(between.smoothness[0], epsilon, 0.0),
        "weakly_convex_expansiveness": Case(growth, (formulas.expansion(eta, epsilon) - 1)[small]),
    }


def _draw_schedule(
    generator: np.random.Generator, problem: WeakProblem, steps: int, eta_beta: float
) -> Floats:
    sizes = np.full(steps, problem.largest_step(steps, eta_beta * draw_fraction(generator)))
    return sizes * generator.random(steps) if generator.random() < 0.3 else sizes


_GEN = "(2ηL²/n)·Σ_k (1 + ηε)^k"
_EXPONENTIAL = "(2ηL²/n)·Σ_k exp(ηεk/(1 − 2ηε))"
_POINTWISE = "(4L²/n)·Σ_j η_j·exp(Σ_{s>j} a_s)"
_RECURSION = "Theorem 1, sharpened to a recursion"


@FAMILIES.add(
    ("gap_by_distance", "Section B.1", "|gap| ≤ L·E‖w − w′‖"),
    ("pointwise_distance", _RECURSION, "‖w − w′‖ ≤ b_T"),
    ("pointwise_gap_recursion", _RECURSION, "|gap| ≤ L·E b_T"),
    ("weakly_convex_distance", "Theorem 5", f"L‖w − w′‖ ≤ {_GEN}"),
    ("weakly_convex_gap", "Theorem 5", f"|gap| ≤ {_GEN}"),
)
def _draw_gaps(generator: np.random.Generator, long: bool) -> dict[str, Case]:
    (problem, n), steps = draw_problem(generator), draw_steps(generator, long)
    sizes = _draw_schedule(generator, problem, steps, 2)
    runs, constants = EveryRun(problem, n, sizes, steps), problem.constants(np.array([sizes.sum()]))
    before, after, chances = runs.replace_one()
    apart = np.linalg.norm(runs.parameters[-1, before] - runs.parameters[-1, after], axis=1)
    gap, lipschitz = _gap(runs), constants.lipschitz[0]
    local = _recursion(constants, sizes, n, runs.samples.negativity(runs.parameters[:-1]))
    uniform = formulas.distance_by_weak_convexity(constants, sizes, n, np.array([steps]))
    sides = {
        "gap_by_distance": (gap, lipschitz * (chances @ apart)),
        "pointwise_distance": (apart, local[before]),
        "pointwise_gap_recursion": (gap, lipschitz * runs.expected(local)),
        "weakly_convex_distance": (apart, uniform),
        "weakly_convex_gap": (gap, lipschitz * uniform),
    }
    return {name: Case(*pair, steps, 1e-12) for name, pair in sides.items()}


@FAMILIES.add(
    ("pointwise_gap", "Theorem 1", f"|gap| ≤ {_POINTWISE}"),
    ("pointwise_recursion_is_smaller", _RECURSION, f"L·b_T ≤ {_POINTWISE}"),
    ("exponential_gap", "Theorem 5, as printed", f"|gap| ≤ {_EXPONENTIAL}"),
    ("weakly_convex_gap_is_smaller", "Theorem 5", f"{_GEN} ≤ {_EXPONENTIAL}"),
)
def _draw_printed_gaps(generator: np.random.Generator, long: bool) -> dict[str, Case]:
    """Shrink the step until the printed conditions hold."""
    (problem, n), steps = draw_problem(generator), draw_steps(generator, long)
    ends, step_size = np.array([steps]), problem.largest_step(steps, 1.5 * draw_fraction(generator))
    constants, cases = problem.constants(ends * step_size), {}
    rate = step_size * constants.weak_convexity[0]
    step_size *= min(1.0, generator.uniform(0.3, 0.49) / rate)

    runs, sizes = EveryRun(problem, n, step_size, steps), np.full(steps, step_size)
    with np.errstate(over="ignore"):
        exponential = formulas.exponential_gap(constants, step_size, n, steps)
    uniform = constants.lipschitz * formulas.distance_by_weak_convexity(constants, sizes, n, ends)
    cases["exponential_gap"] = Case(_gap(runs), exponential, steps, 1e-12)
    cases["weakly_convex_gap_is_smaller"] = Case(uniform, exponential, steps, 1e-12)

    # ε bounds every ε_s, so a step that passes with ε passes with the measured ε_s too.
    with np.errstate(over="ignore", invalid="ignore"):
        while np.isinf(formulas.pointwise_gap(constants, sizes, n, ends, constants.weak_convexity)):
            sizes = sizes / 3
        runs = EveryRun(problem, n, sizes, steps)
        negativity = runs.samples.negativity(runs.parameters[:-1])
        printed = formulas.pointwise_gap(constants, sizes, n, ends, negativity.max(axis=1)[:, None])
    local = constants.lipschitz * _recursion(constants, sizes, n, negativity)
    cases["pointwise_gap"] = Case(_gap(runs), printed, steps, 1e-12)
    cases["pointwise_recursion_is_smaller"] = Case(local, printed, steps, 1e-12)
    return cases


def _gap(runs: EveryRun[WeakProblem]) -> float:
    return abs(float(runs.expected(runs.true_risk[-1] - runs.train_risk[-1])))


def _recursion(constants: Smoothness, sizes: Floats, n: int, negativity: Floats) -> Floats:
    """Return b_T for each sample (S,), from ε_s itself and so with F2 = 1."""
    ones = np.ones(negativity.shape[1])
    each = Smoothness(**{name: value * ones for name, value in vars(constants).items()})
    ends, each = np.full(len(ones), len(sizes)), replace(each, model_curvature=ones)
    return formulas.distance_by_pointwise_curvature(each, sizes, n, ends, negativity)


_LEMMA_4 = "‖u − w₀‖²/(2ηT) + Σ_{s<T} G(u − w_s)/(2T)"
_THEOREM_2 = "(1/(2ηT) + ε)‖u − w₀‖² + εη(T − 1)(R_0 − R_T)"
_SECOND_CLAIM = "Lemmas 3 and 4, the second claim"


@FAMILIES.add(("weakly_convex_path", _SECOND_CLAIM, "‖w_T − w₀‖² ≤ ηT(R_0 − R_T)/(1 − ηβ/2)"))
def _draw_path(generator: np.random.Generator, long: bool) -> dict[str, Case]:
    (problem, n), steps = draw_problem(generator), draw_steps(generator, long)
    sizes = _draw_schedule(generator, problem, steps, 1.99)
    runs, horizons = EveryRun(problem, n, sizes, steps), np.cumsum(sizes)
    eta_beta = np.maximum.accumulate(sizes) * problem.constants(horizons).smoothness
    # The risk may rise by rounding where the gradient is zero.
    descent = np.maximum(runs.train_risk[0] - runs.train_risk[1:], 0.0)
    bound = formulas.squared_distance_from_start(horizons[:, None], descent, eta_beta[:, None])
    moved = squared_norms(runs.parameters[1:] - runs.parameters[0])
    return {"weakly_convex_path": Case(moved, bound, steps)}


@FAMILIES.add(
    ("path_at_small_step", _SECOND_CLAIM, "‖w_s − w₀‖² ≤ 2ηs(R_0 − R_T), for s ≤ T"),
    ("weakly_convex_optimisation", "Lemma 3", f"R̄ − R(u) ≤ {_LEMMA_4}, G = ε‖·‖²"),
    ("generalised_training_risk", "Lemma 4", f"R̄ − R(u) ≤ {_LEMMA_4}"),
    ("generalised_expected_risk", "Proposition 1", f"E R̄ − r(u) ≤ E[{_LEMMA_4}]"),
    ("weakly_convex_training_risk", "Theorem 2", f"R̄ − R(u) ≤ {_THEOREM_2}"),
    ("weakly_convex_true_risk", "Theorem 2", f"E r(w_I) − r(u) ≤ gap + E[{_THEOREM_2}]"),
)
def _draw_risks(generator: np.random.Generator, long: bool) -> dict[str, Case]:
    (problem, n), steps = draw_problem(generator), draw_steps(generator, long)
    sizes = np.full(steps, problem.largest_step(steps, draw_fraction(generator)))
    runs, horizon = EveryRun(problem, n, sizes, steps), np.array([sizes.sum()])
    start, weights, shares = problem.net.parameters, runs.parameters, runs.counts / n
    descent = np.maximum(runs.train_risk[0] - runs.train_risk, 0.0)
    mean_risk = runs.train_risk[1:].mean(axis=0)

    def sides(u: Floats, samples: slice) -> tuple[Floats, Floats, Floats, Floats]:
        """Return R̄ − R(u), and its bounds by Lemma 3, Lemma 4 and Theorem 2, for each sample."""
        epsilon = problem.constants(horizon, [u]).weak_convexity
        distance, offsets = squared_norms(u - start), u - weights[:-1, samples]
        plain, refined = (
            formulas.optimisation_error(distance, horizon, epsilon * size.mean(axis=0))
            for size in (squared_norms(offsets), _seen_by_rows(problem, offsets))
        )
        decoupled = [
            formulas.weakly_convex_optimisation_error(distance, epsilon, sizes, fall)[-1]
            for fall in descent[:, samples].T
        ]
        left = mean_risk[samples] - shares[samples] @ problem.losses(u)
        return left, plain, refined, np.array(decoupled)

    # These comparators depend on the sample: its last iterate, two on that line, and one off it.
    own = int(generator.integers(len(shares)))
    move = weights[-1, own] - start
    moves = [move, generator.uniform(0, 1) * move, generator.uniform(1, 3) * move]
    moves.append(move + generator.standard_normal(start.size) * generator.random())
    by_move = np.array([sides(start + each, slice(own, own + 1)) for each in moves])
    left, plain, refined, decoupled = by_move.swapaxes(0, 1)

    # This one is fixed in advance, so that its expected training risk is its true risk.
    fixed = start + generator.uniform(0.5, 2) * (runs.probabilities @ weights[-1] - start)
    true_risk = problem.risk(fixed)
    _, _, expected_refined, expected_decoupled = map(runs.expected, sides(fixed, slice(None)))
    constants = problem.constants(horizon)
    apart = formulas.distance_by_weak_convexity(constants, sizes, n, np.array([steps]))
    horizons = np.cumsum(sizes)[:, None]
    short_path = formulas.squared_distance_from_start(horizons, descent[-1], np.ones(1))
    gap = constants.lipschitz * apart
    pairs = {
        "path_at_small_step": (squared_norms(weights[1:] - start), short_path),
        "weakly_convex_optimisation": (left, plain),
        "generalised_training_risk": (left, refined),
        "generalised_expected_risk": (runs.expected(mean_risk) - true_risk, expected_refined),
        "weakly_convex_training_risk": (left, decoupled),
        "weakly_convex_true_risk": (_true_risk(runs) - true_risk, gap + expected_decoupled),
    }
    return {name: Case(*pair, steps) for name, pair in pairs.items()}


@FAMILIES.add(
    (
        "weakly_convex_excess_risk",
        "Theorem 2, as printed",
        "E r(w_I) − r(w*) ≤ gap + E‖ŵ − w₀‖²/(2ηT) + ε(ηT·E[R_0 − inf R] + ‖w* − w₀‖²)",
    )
)
def _draw_printed_risk(generator: np.random.Generator, long: bool) -> dict[str, Case]:
    """Use waves in one dimension. They sum to one wave, so w*, inf R and ŵ can all be found."""
    problem, n = draw_waves(generator, 2, 1), int(generator.integers(2, 300))
    steps, constants = draw_steps(generator, long), problem.constants(np.zeros(1))
    epsilon, x, start = constants.weak_convexity[0], problem.inputs[:, 0], problem.net.parameters[0]
    step_size = 0.49 * draw_fraction(generator) / epsilon
    runs, frequency = EveryRun(problem, n, step_size, steps), abs(x[0])

    # A risk is 1 + Re(a·exp(iz)), with z = frequency·(w − w₀) and an amplitude a.
    phasors = np.exp(1j * np.sign(x) * (x * start - problem.targets))
    true, amplitudes = problem.shares @ phasors, runs.counts @ phasors / n
    to_best = (np.pi - abs(np.angle(true))) / frequency
    # ŵ minimises R + ε‖w − w₀‖², where ε = frequency². This fixed-point map contracts by ½.
    z = np.zeros(len(amplitudes))
    for _ in range(50):
        z = (amplitudes * np.exp(1j * z)).imag / 2
    fall, horizon = runs.expected(amplitudes.real + np.abs(amplitudes)), step_size * steps
    spread = 2 * epsilon * (horizon * fall + to_best**2)
    squared_distance = runs.expected((z / frequency) ** 2)
    rest = formulas.optimisation_error(squared_distance, np.array(horizon), spread)
    right = formulas.exponential_gap(constants, step_size, n, steps) + rest
    return {"weakly_convex_excess_risk": Case(_true_risk(runs) - (1 - abs(true)), right, steps)}


def _seen_by_rows(problem: WeakProblem, u: Floats) -> Floats:
    """Return G(u)/ε = max_x ‖A·x‖²/Cx² + ‖v‖², for directions u = (A, v) shaped (..., p).

    The loss sees the hidden weights only through the rows x, so this G is valid and below ε‖u‖².
    """
    sums = problem.inputs @ problem.weights(u)[0].mT
    through_rows = squared_norms(sums).max(axis=-1) / squared_norms(problem.inputs).max()
    return np.asarray(through_rows + squared_norms(u[..., problem.net.hidden.size :]))


def _true_risk(runs: EveryRun[WeakProblem]) -> float:
    """Return E r(w_I), for I uniform on 1 to T."""
    return float(runs.expected(runs.true_risk[1:].mean(axis=0)))
