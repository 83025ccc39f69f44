"""Richards & Rabbat's Lemmas 3 and 4, Proposition 1 and Theorem 2, on every sample.

R̄ is the mean training risk over steps 1 to T. The comparator's risk is moved to the left side, so
that a ratio says how tight the rest is.
"""

import numpy as np

from stablegd.base.arrays import Floats
from stablegd.theory.checking.exact import EveryRun
from stablegd.theory.checking.statement import Case, Family, Statement, draw_steps
from stablegd.theory.weak import formulas
from stablegd.theory.weak.checks.problems import Problem, draw_fraction, draw_problem, draw_waves
from stablegd.theory.weak.conditions import PAPER

_SECOND_CLAIM = f"{PAPER}, Lemmas 3 and 4, the second claim"
_LEMMA_4 = "‖u − w₀‖²/(2ηT) + Σ_{s<T} G(u − w_s)/(2T)"
_THEOREM_2 = "(1/(2ηT) + ε)‖u − w₀‖² + εη(T − 1)(R_0 − R_T)"

_PATH = Statement("weakly_convex_path", _SECOND_CLAIM, "‖w_T − w₀‖² ≤ ηT(R_0 − R_T)/(1 − ηβ/2)")
_RISKS = (
    Statement("path_at_small_step", _SECOND_CLAIM, "‖w_s − w₀‖² ≤ 2ηs(R_0 − R_T), for s ≤ T"),
    Statement(
        "weakly_convex_optimisation", f"{PAPER}, Lemma 3", f"R̄ − R(u) ≤ {_LEMMA_4}, G = ε‖·‖²"
    ),
    Statement("generalised_training_risk", f"{PAPER}, Lemma 4", f"R̄ − R(u) ≤ {_LEMMA_4}"),
    Statement(
        "generalised_expected_risk", f"{PAPER}, Proposition 1", f"E R̄ − r(u) ≤ E[{_LEMMA_4}]"
    ),
    Statement("weakly_convex_training_risk", f"{PAPER}, Theorem 2", f"R̄ − R(u) ≤ {_THEOREM_2}"),
    Statement(
        "weakly_convex_true_risk", f"{PAPER}, Theorem 2", f"E r(w_I) − r(u) ≤ gap + E[{_THEOREM_2}]"
    ),
)
_PRINTED = Statement(
    "weakly_convex_excess_risk",
    f"{PAPER}, Theorem 2, as printed",
    "E r(w_I) − r(w*) ≤ gap + E‖ŵ − w₀‖²/(2ηT) + ε(ηT·E[R_0 − inf R] + ‖w* − w₀‖²)",
)


def _draw_path(generator: np.random.Generator, long: bool) -> dict[str, Case]:
    (problem, n), steps = draw_problem(generator), draw_steps(generator, long)
    sizes = np.full(steps, problem.largest_step(steps, 1.99 * draw_fraction(generator)))
    if generator.random() < 0.3:
        sizes *= generator.random(steps)
    runs, horizons = problem.every_run(n, sizes), np.cumsum(sizes)
    eta_beta = np.maximum.accumulate(sizes) * problem.constants(horizons).smoothness
    # The risk may rise by rounding where the gradient is zero.
    descent = np.maximum(runs.train_risk[0] - runs.train_risk[1:], 0.0)
    bound = formulas.squared_distance_from_start(horizons[:, None], descent, eta_beta[:, None])
    return {_PATH.name: Case(_squared(runs.parameters[1:] - runs.parameters[0]), bound, steps)}


def _draw_risks(generator: np.random.Generator, long: bool) -> dict[str, Case]:
    (problem, n), steps = draw_problem(generator), draw_steps(generator, long)
    sizes = np.full(steps, problem.largest_step(steps, draw_fraction(generator)))
    runs, horizon = problem.every_run(n, sizes), np.array([sizes.sum()])
    start, weights, shares = problem.net.parameters, runs.parameters, runs.counts / n
    descent = np.maximum(runs.train_risk[0] - runs.train_risk, 0.0)
    mean_risk = runs.train_risk[1:].mean(axis=0)

    def sides(u: Floats, samples: slice) -> tuple[Floats, Floats, Floats, Floats]:
        """Return R̄ − R(u), and its bounds by Lemma 3, Lemma 4 and Theorem 2, for each sample."""
        epsilon = problem.constants(horizon, [u]).weak_convexity
        distance, offsets = _squared(u - start), u - weights[:-1, samples]
        plain, refined = (
            formulas.optimisation_error(distance, horizon, epsilon * size.mean(axis=0))
            for size in (_squared(offsets), _seen_by_rows(problem, offsets))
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
    left, plain, refined, decoupled = np.array(
        [sides(start + each, slice(own, own + 1)) for each in moves]
    ).swapaxes(0, 1)

    # This one is fixed in advance, so that its expected training risk is its true risk.
    fixed = start + generator.uniform(0.5, 2) * (runs.probabilities @ weights[-1] - start)
    true_risk = problem.losses(fixed) @ problem.population.probabilities
    _, _, expected_refined, expected_decoupled = map(runs.expected, sides(fixed, slice(None)))
    constants = problem.constants(horizon)
    apart = formulas.distance_by_weak_convexity(constants, sizes, n, np.array([steps]))
    short_path = formulas.squared_distance_from_start(
        np.cumsum(sizes)[:, None], descent[-1], np.ones(1)
    )
    pairs = (
        (_squared(weights[1:] - start), short_path),
        (left, plain),
        (left, refined),
        (runs.expected(mean_risk) - true_risk, expected_refined),
        (left, decoupled),
        (_true_risk(runs) - true_risk, constants.lipschitz * apart + expected_decoupled),
    )
    return {s.name: Case(*pair, steps) for s, pair in zip(_RISKS, pairs, strict=True)}


def _draw_printed(generator: np.random.Generator, long: bool) -> dict[str, Case]:
    """Use waves in one dimension. They sum to one wave, so w*, inf R and ŵ can all be found."""
    problem, n = draw_waves(generator, 2, 1), int(generator.integers(2, 300))
    steps, population = draw_steps(generator, long), problem.population
    constants, start = problem.constants(np.zeros(1)), problem.net.parameters[0]
    epsilon, x = constants.weak_convexity[0], population.inputs[:, 0]
    step_size = 0.49 * draw_fraction(generator) / epsilon
    runs, frequency = problem.every_run(n, np.full(steps, step_size)), abs(x[0])

    # A risk is 1 + Re(a·exp(iz)), with z = frequency·(w − w₀) and an amplitude a.
    phasors = np.exp(1j * np.sign(x) * (x * start - population.targets))
    true, amplitudes = population.probabilities @ phasors, runs.counts @ phasors / n
    to_best = (np.pi - abs(np.angle(true))) / frequency
    # ŵ minimises R + ε‖w − w₀‖², where ε = frequency². This fixed-point map contracts by ½.
    z = np.zeros(len(amplitudes))
    for _ in range(50):
        z = (amplitudes * np.exp(1j * z)).imag / 2
    fall, horizon = runs.expected(amplitudes.real + np.abs(amplitudes)), step_size * steps
    spread = 2 * epsilon * (horizon * fall + to_best**2)
    rest = formulas.optimisation_error(
        runs.expected((z / frequency) ** 2), np.array(horizon), spread
    )
    right = formulas.exponential_gap(constants, step_size, n, steps) + rest
    return {_PRINTED.name: Case(_true_risk(runs) - (1 - abs(true)), right, steps)}


def _seen_by_rows(problem: Problem, u: Floats) -> Floats:
    """Return G(u)/ε = max_x ‖A·x‖²/Cx² + ‖v‖², for directions u = (A, v) shaped (..., p).

    The loss sees the hidden weights only through the rows x, so this G is valid and below ε‖u‖².
    """
    shape, inputs = problem.net.hidden.shape, problem.population.inputs
    hidden, output = np.split(u, [problem.net.hidden.size], axis=-1)
    sums = inputs @ np.swapaxes(hidden.reshape(*u.shape[:-1], *shape), -1, -2)
    return np.asarray(_squared(sums).max(axis=-1) / _squared(inputs).max() + _squared(output))


def _true_risk(runs: EveryRun) -> float:
    """Return E r(w_I), for I uniform on 1 to T."""
    return float(runs.expected(runs.true_risk[1:].mean(axis=0)))


def _squared(vectors: Floats) -> Floats:
    return np.asarray(np.square(vectors).sum(axis=-1))


FAMILIES = (
    Family((_PATH,), _draw_path),
    Family(_RISKS, _draw_risks),
    Family((_PRINTED,), _draw_printed),
)
