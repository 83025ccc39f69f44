"""Inputs on which printed forms of Richards & Rabbat's general results fail, found by descent."""

from collections.abc import Callable

import numpy as np
from scipy import optimize

from stablegd.base.arrays import Floats
from stablegd.models.linear import LinearModel
from stablegd.theory.checking.exact import Population
from stablegd.theory.checking.statement import Counterexample
from stablegd.theory.weak import formulas
from stablegd.theory.weak.checks.problems import waves
from stablegd.theory.weak.conditions import PAPER
from stablegd.training.train import train

_STEP, _STEPS, _START = 0.5, 6, 0.05
# Every row has the loss 1 + cos w, so L = β = ρ = ε = 1, and expectations change nothing.
_COSINE = waves(np.array([_START]), Population(np.ones((1, 1)), np.zeros(1), np.ones(1)))
_SETTING = "ℓ = 1 + cos w, w₀ = 0.05, η = ½, T = 6"


def _path(s: int) -> Counterexample:
    """The printed ‖w_{s+1} − w₀‖ ≤ √(2ηsΔ) counts one step too few."""
    run = train(LinearModel([1.0]), [[1.0]], [0.0], "squared", _STEP, s + 1, n_jobs=1)
    risk, distance = run.train_risk, float(run.distance_from_start[-1])
    corrected = formulas.squared_distance_from_start(
        np.array(_STEP * (s + 1)), risk[0] - risk[-1], np.array(_STEP)
    )
    return Counterexample(
        f"{PAPER}, Lemmas 3 and 4, the second claim at s = {s}",
        "R = w²/2 for |w| ≤ 1, w₀ = 1, η = ½",
        (distance, float(np.sqrt(2 * _STEP * s * risk[0]))),
        (distance, float(np.sqrt(corrected))),
    )


def path_after_one_step() -> Counterexample:
    return _path(0)


def path_after_two_steps() -> Counterexample:
    return _path(1)


def halved_nonconvexity() -> Counterexample:
    """Assumption 3 gives Assumption 5 with G = ε‖u‖², and not with half of that."""
    negativity = float(_COSINE.negativity(np.zeros(1), np.ones(1)))
    epsilon = float(_COSINE.constants(np.zeros(1)).weak_convexity[0])
    return Counterexample(
        f"{PAPER}, Section A.1",
        "R = 1 + cos w at w = 0, with u = 1 and G = ε‖u‖²/2",
        (negativity, epsilon / 2),
        (negativity, epsilon),
    )


def _shifted_sum(result: str, u: float, n: int, note: str) -> Counterexample:
    """The printed sum of G(u − w_s) runs over steps 1 to T, where the proof gives 0 to T − 1."""
    runs = _COSINE.every_run(n, np.full(_STEPS, _STEP))
    left = float(runs.expected(runs.train_risk[1:].mean(axis=0)))
    nonconvexity = runs.expected((u - runs.parameters[..., 0]) ** 2)

    def right(terms: Floats) -> float:
        horizon = np.array(_STEP * _STEPS)
        error = formulas.optimisation_error((u - _START) ** 2, horizon, terms.mean())
        return float(_COSINE.losses(np.array([u]))[0] + error)

    printed, corrected = right(nonconvexity[1:]), right(nonconvexity[:-1])
    setting = f"{_SETTING}, {note}"
    return Counterexample(f"{PAPER}, {result}", setting, (left, printed), (left, corrected))


def lemma_3() -> Counterexample:
    u = optimize.brentq(lambda w: (w - _START) - np.sin(w), 0.0, np.pi)
    return _shifted_sum("Lemma 3", u, 1, f"and u = {u:.6f} minimises R + ½ε(w − w₀)²")


def lemma_4() -> Counterexample:
    return _shifted_sum("Lemma 4", 0.6, 1, "G = u² and u = 0.6")


def proposition_1() -> Counterexample:
    return _shifted_sum("Proposition 1", 0.6, 10, "G = u², u = 0.6 and n = 10")


COUNTEREXAMPLES: tuple[Callable[[], Counterexample], ...] = (
    halved_nonconvexity,
    path_after_one_step,
    path_after_two_steps,
    lemma_3,
    lemma_4,
    proposition_1,
)
