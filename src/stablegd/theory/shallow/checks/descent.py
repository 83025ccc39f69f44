"""Richards & Kuzborskij (2021) along a run and its neighbour: Lemmas 2, 5, 6 and 7."""

import numpy as np

from stablegd.base.arrays import Floats
from stablegd.theory.checking.exact import EveryRun
from stablegd.theory.checking.statement import Case, Family, Statement, draw_steps
from stablegd.theory.shallow import formulas
from stablegd.theory.shallow.checks.problems import draw_problem, draw_step_size
from stablegd.theory.shallow.conditions import PAPER

_ONE_RUN = (
    Statement(
        "shallow_descent",
        f"{PAPER}, Lemma 6",
        "η·(1 − ηρ/2)·‖∇L_S(W_t)‖² ≤ L_S(W_t) − L_S(W_{t+1})",
    ),
    Statement(
        "shallow_path_length",
        f"{PAPER}, Lemma 6",
        "‖W_T − W₀‖² ≤ ηT·(L_S(W₀) − L_S(W_T))/(1 − ηρ/2)",
    ),
    Statement("shallow_last_risk", f"{PAPER}, Lemma 2", "L_S(W_T) ≤ (1/T)·Σ_{j=1..T} L_S(W_j)"),
    Statement("shallow_optimisation", f"{PAPER}, Lemma 2", "(1/T)·Σ_{j=1..T} L_S(W_j) ≤ Δ"),
    Statement("shallow_summed_risk", f"{PAPER}, Lemma 2", "Σ_{j<T} L_S(W_j) ≤ 2T·Δ"),
)
_TWO_RUNS = (
    Statement(
        "shallow_cocoercivity",
        f"{PAPER}, Lemma 5",
        "2η·(1 − ηρ/2)·‖g‖² − ⟨D, g⟩ ≤ κ·‖D − ηg‖²",
    ),
    Statement("shallow_expansiveness", f"{PAPER}, Lemma 5", "‖D − ηg‖² ≤ ‖D‖²/(1 − 2ηκ)"),
    Statement(
        "shallow_local_smoothness",
        f"{PAPER}, Lemma 5",
        "λmax ≤ min(ρ, G² + 2κ) on the segments that Lemmas 5 and 6 use",
    ),
    Statement(
        "shallow_eigenvalue_between_runs",
        f"{PAPER}, Lemma 7",
        "−λmin ≤ H·(4G·√(ηT) + √2)·(√L_S(W₀) + √L_S′(W₀))",
    ),
)


def _draw_one_run(generator: np.random.Generator, long: bool) -> dict[str, Case]:
    """Check every sample of a small population at once. The width is not restricted."""
    problem, steps = (
        draw_problem(generator, int(generator.integers(2, 5))),
        draw_steps(generator, long),
    )
    constants, n = problem.constants, int(generator.integers(1, 7))
    step_size = draw_step_size(generator, constants.largest_step)
    runs = problem.every_run(n, step_size, steps)
    shares, risks, weights = runs.counts / n, runs.train_risk, runs.parameters
    slack = 1e-11 * constants.start_loss

    promised = formulas.descent_rate(constants, step_size) * _squared(
        problem.gradient(weights[:-1], shares)
    )
    paths = [formulas.path_length(constants, step_size, sample) for sample in risks.T]
    oracles = problem.oracle_floor(shares, step_size * steps, weights[-1])
    mean_risk = risks[1:].mean(axis=0)
    return {
        "shallow_descent": Case(promised, -np.diff(risks, axis=0), steps, slack),
        "shallow_path_length": Case(
            _squared(weights - weights[0]).T, np.array(paths), steps, step_size * steps * slack
        ),
        "shallow_last_risk": Case(risks[-1], mean_risk, steps, slack),
        "shallow_optimisation": Case(mean_risk, oracles, steps, slack),
        "shallow_summed_risk": Case(
            risks[:-1].sum(axis=0), formulas.summed_risk(steps, oracles), steps, slack
        ),
    }


def _draw_two_runs(generator: np.random.Generator, long: bool) -> dict[str, Case]:
    problem, steps = draw_problem(generator, 2), draw_steps(generator, long)
    constants, n = problem.constants, int(generator.choice([2, 3, 10, 40]))
    # Lemma 7 needs the global ρ, which only a bounded activation has.
    global_limit = 1 / (2 * constants.global_smoothness)
    limit = global_limit if global_limit and generator.random() < 0.7 else constants.largest_step
    step_size = draw_step_size(generator, limit)
    runs = problem.every_run(n, step_size, steps)
    pair = _draw_pair(generator, runs)

    # Axis 0 is the step, and axis 1 is the run. Both orders of the pair are checked.
    weights, shares = runs.parameters[:, pair], runs.counts[pair] / n
    shared = shares.min(axis=0)
    gradients = problem.gradient(weights, shared)
    apart, change = weights - weights[:, ::-1], gradients - gradients[:, ::-1]
    moved = apart - step_size * change
    shortfall = 2 * formulas.descent_rate(constants, step_size) * _squared(change)
    shortfall -= (apart * change).sum(axis=-1)
    slack = 1e-13 * float(np.sqrt(_squared(apart).max()))

    fractions = np.linspace(0, 1, 4)[:, None, None, None]
    stepping = weights - fractions * step_size * problem.gradient(weights, shares)
    largest = [
        problem.eigenvalues(stepping, shares)[..., -1],
        problem.eigenvalues(weights - fractions * step_size * change, shared)[..., -1],
    ]
    cases = {
        "shallow_cocoercivity": Case(
            shortfall,
            formulas.cocoercivity_defect(constants, _squared(moved)),
            steps,
            slack * (constants.smoothness + constants.model_slope * constants.start_loss**0.5),
        ),
        "shallow_expansiveness": Case(
            _squared(moved),
            formulas.expansion(constants, step_size) * _squared(apart),
            steps,
            slack,
        ),
        "shallow_local_smoothness": Case(np.array(largest), constants.smoothness, steps),
    }
    if step_size <= global_limit:
        smallest = problem.eigenvalues(weights - fractions * moved, shared)[..., 0]
        first, second = runs.train_risk[0, pair]
        horizons = step_size * np.arange(steps + 1.0)
        floor = formulas.eigenvalue_between_runs(constants, horizons, (first, second))
        cases["shallow_eigenvalue_between_runs"] = Case(-smallest, -floor[:, None], steps)
    return cases


def _draw_pair(generator: np.random.Generator, runs: EveryRun) -> list[int]:
    """Choose two samples that differ in one row."""
    before, after, _ = runs.replace_one()
    chosen = generator.integers(len(before))
    return [int(before[chosen]), int(after[chosen])]


def _squared(vectors: Floats) -> Floats:
    return np.asarray(np.square(vectors).sum(axis=-1))


FAMILIES = (Family(_ONE_RUN, _draw_one_run), Family(_TWO_RUNS, _draw_two_runs))
