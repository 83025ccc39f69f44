"""Inputs on which a printed form in Richards & Rabbat's appendix fails, and ours holds."""

import math
from functools import partial

import numpy as np
from scipy import optimize

from stablegd.models.linear import LinearModel
from stablegd.models.losses import PseudoHuber, Squared
from stablegd.models.two_layer import TwoLayerNet
from stablegd.optim.algorithm import Algorithm
from stablegd.theory.checking import Counterexamples, Sides
from stablegd.theory.exact import EveryRun
from stablegd.theory.weak import PAPER, formulas
from stablegd.theory.weak.checks.networks import Form, charged, measured_ratio
from stablegd.theory.weak.checks.problems import WeakProblem, waves
from stablegd.theory.weak.complexity import SparseExample
from stablegd.theory.weak.formulas import both_layers_charges, regularised_charges
from stablegd.training.problem import build_problem
from stablegd.training.recipe import Recipe
from stablegd.training.train import execute

COUNTEREXAMPLES = Counterexamples(PAPER)

_STEP, _STEPS, _START = 0.5, 6, 0.05
# Every row has the loss 1 + cos w, so L = β = ρ = ε = 1, and expectations change nothing.
_COSINE = waves(np.array([_START]), np.ones((1, 1)), np.zeros(1), np.ones(1))
_SETTING = "ℓ = 1 + cos w, w₀ = 0.05, η = ½, T = 6"


@COUNTEREXAMPLES.add("Section A.1", "R = 1 + cos w at w = 0, with u = 1 and G = ε‖u‖²/2")
def halved_nonconvexity() -> Sides:
    """Assumption 3 gives Assumption 5 with G = ε‖u‖², and not with half of that."""
    negativity = _COSINE.negativity(np.zeros(1))
    epsilon = _COSINE.constants(np.zeros(1)).weak_convexity[0]
    return (negativity, epsilon / 2), (negativity, epsilon)


def _path(s: int) -> Sides:
    """The printed ‖w_{s+1} − w₀‖ ≤ √(2ηsΔ) counts one step too few."""
    problem = build_problem(LinearModel([1.0]), [[1.0]], [0.0], Squared())
    run = execute(Recipe(problem, Algorithm(step_size=_STEP), s + 1), n_jobs=1)
    risk, distance, step = run.train_risk, run.distance_from_start[-1], np.array(_STEP)
    corrected = formulas.squared_distance_from_start(step * (s + 1), risk[0] - risk[-1], step)
    return (distance, np.sqrt(2 * _STEP * s * risk[0])), (distance, np.sqrt(corrected))


for s in (0, 1):
    COUNTEREXAMPLES.add(
        f"Lemmas 3 and 4, the second claim at s = {s}", "R = w²/2 for |w| ≤ 1, w₀ = 1, η = ½"
    )(partial(_path, s))


def _shifted_sum(u: float, n: int) -> Sides:
    """The printed sum of G(u − w_s) runs over steps 1 to T, where the proof gives 0 to T − 1."""
    runs, horizon = EveryRun(_COSINE, n, _STEP, _STEPS), np.array(_STEP * _STEPS)
    left = runs.expected(runs.train_risk[1:].mean(axis=0))
    terms = runs.expected((u - runs.parameters[..., 0]) ** 2)
    means = np.array([terms[1:].mean(), terms[:-1].mean()])
    errors = formulas.optimisation_error((u - _START) ** 2, horizon, means)
    printed, corrected = _COSINE.risk(np.array([u])) + errors
    return (left, printed), (left, corrected)


_BEST = optimize.brentq(lambda w: (w - _START) - np.sin(w), 0.0, np.pi)
for result, u, n, note in (
    ("Lemma 3", _BEST, 1, f"and u = {_BEST:.6f} minimises R + ½ε(w − w₀)²"),
    ("Lemma 4", 0.6, 1, "G = u² and u = 0.6"),
    ("Proposition 1", 0.6, 10, "G = u², u = 0.6 and n = 10"),
):
    COUNTEREXAMPLES.add(result, f"{_SETTING}, {note}")(partial(_shifted_sum, u, n))


@COUNTEREXAMPLES.add(
    "Theorem 4",
    "One sigmoid neuron from zero, the row x = 0, y = 1, the pseudo-Huber loss and one step of "
    "40. The corrected form needs ηβ ≤ 1, and is shown at its largest step, 1",
)
def unlimited_step() -> Sides:
    """The printed theorem sets no limit on the step, and one large step overshoots.

    With x = 0 the network is f = v/2 and C = λ = 0, so v = 2 minimises both R and R + λH exactly.
    """
    net = TwoLayerNet([[0.0]], [0.0], "sigmoid", trained="both")
    task, best = WeakProblem.of(net, PseudoHuber(), [[0]], [1]), np.array([0.0, 2.0])

    def sides(form: Form, step_size: float) -> tuple[float, float]:
        start, end, least = task.risk(np.vstack([task.descend(step_size, 1), best]))
        fall = np.array([start - (least if form is regularised_charges else end)])
        return end - least, charged(form, task, best, step_size, fall, task.moments)[0]

    return sides(regularised_charges, 40.0), sides(both_layers_charges, 1.0)


@COUNTEREXAMPLES.add(
    "Section A.2, the sparse example's ratio",
    "d = 9, s = 16, M = 144, a1 = 1, a2 = 10 and ηt = Tr S = 1",
)
def sparse_hidden_norm() -> Sides:
    """The printed ratio takes ‖A‖_F² to be d·a2, where it is d·a2²."""
    d, s, a1, a2 = 9, 16, 1.0, 10.0
    example = SparseExample(d, s, a1, a2, d * s)
    ratio = measured_ratio(example, trace=1.0, horizon=1.0)
    printed = 1 / (a1 * math.sqrt(s)) + 1 / (a2 * math.sqrt(d)) + 1 / math.sqrt(d)
    # The corrected form is an identity, so rounding must not decide it.
    return (ratio, printed), (round(ratio, 12), round(example.ratio(trace=1.0, horizon=1.0), 12))


@COUNTEREXAMPLES.add(
    "Section A.2, the sparse example's condition",
    "d = 9, s = 16, M = 144, a1 = a2 = 1, Tr S = 9 and ηt = 1/9. The corrected condition "
    "needs Tr S ≤ 1, and is shown at Tr S = 1",
)
def sparse_short_run() -> Sides:
    """The printed condition ηt·Tr S ≤ d/9 does not limit Tr S when ηt < 1."""
    ratio = partial(measured_ratio, SparseExample(9, 16, 1.0, 1.0, 144), horizon=1 / 9)
    return (ratio(trace=9.0), 1), (ratio(trace=1.0), 1)
