"""Inputs on which a printed form in Richards & Rabbat's appendix fails, and ours holds."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
from scipy import optimize

from stablegd.base.arrays import Floats
from stablegd.models.linear import LinearModel
from stablegd.models.losses import PseudoHuber, Squared
from stablegd.models.two_layer import TwoLayerNet
from stablegd.optim.algorithm import Algorithm
from stablegd.theory.checking import Counterexample
from stablegd.theory.exact import Population
from stablegd.theory.weak import PAPER, formulas
from stablegd.theory.weak.checks.networks import Form, charged, measured_ratio
from stablegd.theory.weak.checks.problems import Task, waves
from stablegd.theory.weak.complexity import SparseExample
from stablegd.theory.weak.formulas import both_layers_charges, regularised_charges
from stablegd.training.problem import build_problem
from stablegd.training.recipe import Recipe
from stablegd.training.train import execute

_STEP, _STEPS, _START = 0.5, 6, 0.05
# Every row has the loss 1 + cos w, so L = β = ρ = ε = 1, and expectations change nothing.
_COSINE = waves(np.array([_START]), Population(np.ones((1, 1)), np.zeros(1), np.ones(1)))
_SETTING = "ℓ = 1 + cos w, w₀ = 0.05, η = ½, T = 6"


def _path(s: int) -> Counterexample:
    """The printed ‖w_{s+1} − w₀‖ ≤ √(2ηsΔ) counts one step too few."""
    problem = build_problem(LinearModel([1.0]), [[1.0]], [0.0], Squared())
    run = execute(Recipe(problem, Algorithm(step_size=_STEP), s + 1), n_jobs=1)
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


def unlimited_step() -> Counterexample:
    """The printed theorem sets no limit on the step, and one large step overshoots.

    With x = 0 the network is f = v/2 and C = λ = 0, so v = 2 minimises both R and R + λH exactly.
    """
    net = TwoLayerNet([[0.0]], [0.0], "sigmoid", trained="both")
    task, best = Task(net, PseudoHuber(), np.zeros((1, 1)), np.ones(1)), np.array([0.0, 2.0])

    def sides(form: Form, step_size: float) -> tuple[float, float]:
        start, end, least = task.risks(np.vstack([task.descend(step_size, 1), best]))
        fall = start - (least if form is regularised_charges else end)
        run = step_size, np.ones(1), np.array([fall]), (task.second_moment, task.trace)
        return float(end - least), float(charged(form, task, best, *run)[0])

    return Counterexample(
        f"{PAPER}, Theorem 4",
        "One sigmoid neuron from zero, the row x = 0, y = 1, the pseudo-Huber loss and one step of "
        "40. The corrected form needs ηβ ≤ 1, and is shown at its largest step, 1",
        printed=sides(regularised_charges, 40.0),
        corrected=sides(both_layers_charges, 1.0),
    )


def sparse_hidden_norm() -> Counterexample:
    """The printed ratio takes ‖A‖_F² to be d·a2, where it is d·a2²."""
    d, s, a1, a2 = 9, 16, 1.0, 10.0
    example = SparseExample(d, s, a1, a2, d * s)
    ratio = measured_ratio(example, trace=1.0, horizon=1.0)
    printed = 1 / (a1 * math.sqrt(s)) + 1 / (a2 * math.sqrt(d)) + 1 / math.sqrt(d)
    return Counterexample(
        f"{PAPER}, Section A.2, the sparse example's ratio",
        "d = 9, s = 16, M = 144, a1 = 1, a2 = 10 and ηt = Tr S = 1",
        printed=(ratio, printed),
        # The corrected form is an identity, so rounding must not decide it.
        corrected=(round(ratio, 12), round(example.ratio(trace=1.0, horizon=1.0), 12)),
    )


def sparse_short_run() -> Counterexample:
    """The printed condition ηt·Tr S ≤ d/9 does not limit Tr S when ηt < 1."""
    example = SparseExample(9, 16, 1.0, 1.0, 144)
    ratio = measured_ratio(example, trace=9.0, horizon=1 / 9)
    return Counterexample(
        f"{PAPER}, Section A.2, the sparse example's condition",
        "d = 9, s = 16, M = 144, a1 = a2 = 1, Tr S = 9 and ηt = 1/9. The corrected condition "
        "needs Tr S ≤ 1, and is shown at Tr S = 1",
        printed=(ratio, 1.0),
        corrected=(measured_ratio(example, trace=1.0, horizon=1 / 9), 1.0),
    )


COUNTEREXAMPLES: tuple[Callable[[], Counterexample], ...] = (
    halved_nonconvexity,
    partial(_path, 0),
    partial(_path, 1),
    lemma_3,
    partial(_shifted_sum, "Lemma 4", u=0.6, n=1, note="G = u² and u = 0.6"),
    partial(_shifted_sum, "Proposition 1", u=0.6, n=10, note="G = u², u = 0.6 and n = 10"),
    unlimited_step,
    sparse_hidden_norm,
    sparse_short_run,
)
