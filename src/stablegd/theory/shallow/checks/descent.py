"""Richards & Kuzborskij (2021) on runs of descent.

Lemmas 2, 5, 6 and 7 are checked along a run and its neighbour. Stability, the gap and the true risk
are checked in expectation, which is taken exactly.
"""

import numpy as np

from stablegd.base.weighted import sums_before
from stablegd.models.losses import Squared
from stablegd.theory.checking import Case, Families, draw_steps
from stablegd.theory.exact import EveryRun, squared_norms
from stablegd.theory.shallow import PAPER, formulas
from stablegd.theory.shallow.checks.problems import (
    ShallowProblem,
    draw_problem,
    draw_start,
    draw_step_size,
    log_uniform,
)

FAMILIES = Families(PAPER)


@FAMILIES.add(
    ("shallow_descent", "Lemma 6", "η·(1 − ηρ/2)·‖∇L_S(W_t)‖² ≤ L_S(W_t) − L_S(W_{t+1})"),
    ("shallow_path_length", "Lemma 6", "‖W_T − W₀‖² ≤ ηT·(L_S(W₀) − L_S(W_T))/(1 − ηρ/2)"),
    ("shallow_last_risk", "Lemma 2", "L_S(W_T) ≤ (1/T)·Σ_{j=1..T} L_S(W_j)"),
    ("shallow_optimisation", "Lemma 2", "(1/T)·Σ_{j=1..T} L_S(W_j) ≤ Δ"),
    ("shallow_summed_risk", "Lemma 2", "Σ_{j<T} L_S(W_j) ≤ 2T·Δ"),
)
def _draw_one_run(generator: np.random.Generator, long: bool) -> dict[str, Case]:
    """Check every sample of a small population at once. The width is not restricted."""
    problem = draw_problem(generator, int(generator.integers(2, 5)))
    steps = draw_steps(generator, long)
    constants, n = problem.constants, int(generator.integers(1, 7))
    step_size = draw_step_size(generator, constants.largest_step)
    runs = EveryRun(problem, n, step_size, steps)
    risks, weights, slack = runs.train_risk, runs.parameters, 1e-11 * constants.start_loss

    gradients = runs.samples.gradient(weights[:-1])
    promised = formulas.descent_rate(constants, step_size) * squared_norms(gradients)
    moved = squared_norms(weights - weights[0]).T
    paths = np.array([formulas.path_length(constants, step_size, sample) for sample in risks.T])
    oracles = runs.samples.oracle_floor(step_size * steps, weights[-1])
    mean_risk, summed = risks[1:].mean(axis=0), risks[:-1].sum(axis=0)
    return {
        "shallow_descent": Case(promised, -np.diff(risks, axis=0), steps, slack),
        "shallow_path_length": Case(moved, paths, steps, step_size * steps * slack),
        "shallow_last_risk": Case(risks[-1], mean_risk, steps, slack),
        "shallow_optimisation": Case(mean_risk, oracles, steps, slack),
        "shallow_summed_risk": Case(summed, formulas.summed_risk(steps, oracles), steps, slack),
    }


@FAMILIES.add(
    ("shallow_cocoercivity", "Lemma 5", "2η·(1 − ηρ/2)·‖g‖² − ⟨D, g⟩ ≤ κ·‖D − ηg‖²"),
    ("shallow_expansiveness", "Lemma 5", "‖D − ηg‖² ≤ ‖D‖²/(1 − 2ηκ)"),
    (
        "shallow_local_smoothness",
        "Lemma 5",
        "λmax ≤ min(ρ, G² + 2κ) on the segments that Lemmas 5 and 6 use",
    ),
    (
        "shallow_eigenvalue_between_runs",
        "Lemma 7",
        "−λmin ≤ H·(4G·√(ηT) + √2)·(√L_S(W₀) + √L_S′(W₀))",
    ),
)
def _draw_two_runs(generator: np.random.Generator, long: bool) -> dict[str, Case]:
    problem, steps = draw_problem(generator, 2), draw_steps(generator, long)
    constants, n = problem.constants, int(generator.choice([2, 3, 10, 40]))
    # Lemma 7 needs the global ρ, which only a bounded activation has.
    global_limit = 1 / (2 * constants.global_smoothness)
    limit = global_limit if global_limit and generator.random() < 0.7 else constants.largest_step
    step_size = draw_step_size(generator, limit)
    runs = EveryRun(problem, n, step_size, steps)
    before, after, _ = runs.replace_one()
    chosen = generator.integers(len(before))
    pair = [before[chosen], after[chosen]]  # two samples that differ in one row

    # Axis 0 is the step, and axis 1 is the run. Both orders of the pair are checked.
    weights, own = runs.parameters[:, pair], problem.weighted(runs.counts[pair] / n)
    shared = problem.weighted(own.shares.min(axis=0))
    gradients = shared.gradient(weights)
    apart, change = weights - weights[:, ::-1], gradients - gradients[:, ::-1]
    moved = apart - step_size * change
    shortfall = 2 * formulas.descent_rate(constants, step_size) * squared_norms(change)
    shortfall -= (apart * change).sum(axis=-1)
    slack = 1e-13 * float(np.sqrt(squared_norms(apart).max()))

    fractions = np.linspace(0, 1, 4)[:, None, None, None]
    largest = [
        own.eigenvalues(weights - fractions * step_size * own.gradient(weights))[..., -1],
        shared.eigenvalues(weights - fractions * step_size * change)[..., -1],
    ]
    defect = formulas.cocoercivity_defect(constants, squared_norms(moved))
    expanded = formulas.expansion(constants, step_size) * squared_norms(apart)
    gradient_size = constants.smoothness + constants.model_slope * constants.start_loss**0.5
    cases = {
        "shallow_cocoercivity": Case(shortfall, defect, steps, slack * gradient_size),
        "shallow_expansiveness": Case(squared_norms(moved), expanded, steps, slack),
        "shallow_local_smoothness": Case(np.array(largest), constants.smoothness, steps),
    }
    if step_size <= global_limit:
        smallest = shared.eigenvalues(weights - fractions * moved)[..., 0]
        first, second = runs.train_risk[0, pair]
        horizons = step_size * np.arange(steps + 1.0)
        floor = formulas.eigenvalue_between_runs(constants, horizons, (first, second))
        cases["shallow_eigenvalue_between_runs"] = Case(-smallest, -floor[:, None], steps)
    return cases


# The most rows for a population of so many points, which keeps the samples to a few hundred.
_MOST_ROWS = {2: 400, 3: 24, 4: 10}


class Expectations:
    """Exact expectations over the sample, each (T + 1,).

    Attributes:
        stability, spectral_stability: E‖W_T − W′_T‖² in the Frobenius and the spectral norm.
        gradient_sums: M_T = Σ_{j<T} mean_i E‖∇ℓ(W_j, z_i)‖².
    """

    def __init__(self, problem: ShallowProblem, n: int, step_size: float, steps: int) -> None:
        runs = EveryRun(problem, n, step_size, steps)
        before, after, chances = runs.replace_one()
        apart = runs.parameters[:, before] - runs.parameters[:, after]
        matrices, _ = problem.weights(apart)
        slopes = problem.slopes(runs.parameters)[..., None] * problem.jacobian(runs.parameters)
        moments = runs.expected(np.vecdot(squared_norms(slopes), runs.samples.shares))
        self.train_risk = runs.expected(runs.train_risk)
        self.gap = runs.expected(runs.true_risk - runs.train_risk)
        self.stability = squared_norms(apart) @ chances
        self.spectral_stability = np.linalg.eigvalsh(matrices.mT @ matrices)[..., -1] @ chances
        self.gradient_sums = sums_before(moments[:-1])


def _draw_sized_problem(generator: np.random.Generator) -> tuple[ShallowProblem, int]:
    points = int(generator.choice([2, 2, 3, 4]))
    return draw_problem(generator, points), _draw_rows(generator, points)


def _draw_rows(generator: np.random.Generator, points: int) -> int:
    return round(log_uniform(generator, 1, _MOST_ROWS[points]))


def _wide_step(generator: np.random.Generator, problem: ShallowProblem, steps: int) -> float:
    """Draw a step size that meets both the step and the width condition."""
    constants, width = problem.constants, problem.net.width
    # The width needed is quadratic in the step size.
    at_unit_step = formulas.sufficient_width(constants, width, np.array(float(steps)))
    widest_step = (width / at_unit_step.item()) ** 0.5
    return draw_step_size(generator, min(constants.largest_step, widest_step))


@FAMILIES.add(("shallow_gap_from_stability", "Lemma 3", "gap_T ≤ G·√(2P·E L_S(W_T)) + ½G²P"))
def _draw_any_step(generator: np.random.Generator, long: bool) -> dict[str, Case]:
    """Lemma 3 needs no step condition, so some steps are several times the limit."""
    (problem, n), steps = _draw_sized_problem(generator), draw_steps(generator, long)
    constants = problem.constants
    step_size = constants.largest_step * log_uniform(generator, 0.01, 6)
    exact = Expectations(problem, n, step_size, steps)
    bound = formulas.gap_from_stability(constants, exact.spectral_stability, exact.train_risk)
    slack = 1e-11 * exact.train_risk.max()
    return {"shallow_gap_from_stability": Case(exact.gap, bound, steps, slack)}


@FAMILIES.add(
    ("shallow_stability_from_gradients", "Lemma 4", "stab_T ≤ 4e·(η²T/n²)·(1 − 2ηκ)^−(T−1)·M_T"),
    ("shallow_summed_gradients", "Lemma 4", "M_T ≤ 2G²·Σ_T"),
    ("shallow_stability", "Lemma 4", "stab_T ≤ 8e·G²·(η²T/n²)·(1 − 2ηκ)^−(T−1)·Σ_T"),
)
def _draw_stability(generator: np.random.Generator, long: bool) -> dict[str, Case]:
    (problem, n), steps = _draw_sized_problem(generator), draw_steps(generator, long)
    constants = problem.constants
    step_size = draw_step_size(generator, constants.largest_step)
    if np.isinf(formulas.expansion(constants, step_size)):
        return {}
    exact = Expectations(problem, n, step_size, steps)
    sums, allowed = exact.gradient_sums, formulas.summed_gradients(constants, exact.train_risk)
    by_gradients = formulas.stability_from_gradients(constants, step_size, n, sums)
    by_risks = formulas.stability(constants, step_size, n, exact.train_risk)
    return {
        "shallow_stability_from_gradients": Case(exact.stability, by_gradients, steps, 1e-24),
        "shallow_summed_gradients": Case(sums, allowed, steps, 1e-11 * sums[-1]),
        "shallow_stability": Case(exact.stability, by_risks, steps, 1e-24),
    }


@FAMILIES.add(
    ("shallow_gap", "Theorem 1", "gap_T ≤ A·Σ_T/T"),
    ("shallow_gap_from_start", "Corollary 1", "gap_T ≤ A·E L_S(W₀)"),
    ("shallow_gap_before_training", "Corollary 1", "gap_T ≤ A·C0"),
    ("shallow_true_risk", "Corollary 2", "E L(W_T) ≤ (1 + 2A)·E Δ"),
    ("shallow_true_risk_constant", "Corollary 2", "E L(W_T) ≤ (1 + C·(ηT/n)·(1 + ηT/n))·E Δ"),
)
def _draw_wide(generator: np.random.Generator, long: bool) -> dict[str, Case]:
    (problem, n), steps = _draw_sized_problem(generator), draw_steps(generator, long)
    constants, step_size = problem.constants, _wide_step(generator, problem, steps)
    runs, horizons = EveryRun(problem, n, step_size, steps), step_size * np.arange(steps + 1.0)
    risks, true_risks = runs.expected(runs.train_risk), runs.expected(runs.true_risk)
    horizon = float(horizons[-1])
    oracle = runs.expected(runs.samples.oracle_floor(horizon, runs.parameters[-1]))
    printed_factor = 1 + formulas.true_risk_constant(constants) * horizon / n * (1 + horizon / n)
    gaps = true_risks - risks
    before_training = formulas.gap_from_start(constants, n, horizons, constants.start_loss)
    sides = {
        "shallow_gap": (gaps, formulas.gap(constants, step_size, n, risks)),
        "shallow_gap_from_start": (gaps, formulas.gap_from_start(constants, n, horizons, risks[0])),
        "shallow_gap_before_training": (gaps, before_training),
        "shallow_true_risk": (true_risks[-1], formulas.true_risk(constants, n, horizon, oracle)),
        "shallow_true_risk_constant": (true_risks[-1], printed_factor * oracle),
    }
    return {name: Case(*pair, steps, 1e-11 * constants.start_loss) for name, pair in sides.items()}


@FAMILIES.add(
    (
        "shallow_excess_risk",
        "consistency of early stopping",
        "E L(W_T) − σ²/2 ≤ A·σ² + (1 + 2A)·2R²/(3ηT)",
    )
)
def _draw_teacher(generator: np.random.Generator, long: bool) -> dict[str, Case]:
    """Give each input the teacher's value plus or minus σ, with equal chances."""
    places, steps = int(generator.choice([1, 1, 2])), draw_steps(generator, long)
    net, inputs = draw_start(generator, places)
    # Along the model's gradient the teacher differs most from the start, for its distance.
    move = net.jacobian_transpose_product(inputs, generator.standard_normal(places))
    move += generator.choice([0.0, 1.0]) * generator.standard_normal(move.shape)
    distance = log_uniform(generator, 0.001, 3) / float(np.linalg.norm(inputs, axis=1).max())
    teacher = net.with_parameters(net.parameters + distance * move / np.linalg.norm(move))
    clean, noise = teacher.predict(inputs), log_uniform(generator, 0.001, 1)
    targets = np.concatenate([clean + noise, clean - noise])
    chances = np.tile(generator.dirichlet(np.full(places, 4.0)) / 2, 2)
    problem = ShallowProblem(net, Squared(), np.vstack([inputs, inputs]), targets, chances)
    n = _draw_rows(generator, 2 * places)
    step_size = _wide_step(generator, problem, steps)
    runs = EveryRun(problem, n, step_size, steps)
    excess = runs.expected(runs.true_risk)[1:] - noise**2 / 2
    horizons = step_size * np.arange(1.0, steps + 1)
    bound = formulas.excess_risk(problem.constants, n, horizons, distance, noise**2)
    return {"shallow_excess_risk": Case(excess, bound, steps, 1e-10 * problem.constants.start_loss)}
