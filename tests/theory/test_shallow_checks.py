"""The checks of Richards & Kuzborskij's results, and the counterexamples to the printed forms."""

import math

import numpy as np
import oracles
import pytest

import stablegd as sg
from stablegd.models.losses import Squared
from stablegd.models.shallow import ShallowConstants
from stablegd.theory.shallow import formulas
from stablegd.theory.shallow.checks import counterexamples
from stablegd.theory.shallow.checks.descent import Expectations
from stablegd.theory.shallow.checks.problems import ShallowProblem
from stablegd.theory.shallow.oracle import oracle

# The printed form's left and right side, and the corrected right side.
FIGURES = {
    "curvature_with_a_large_error": (7.700, 6.528, 8.143),
    "curvature_with_a_large_input": (36.99, 5.027, 44.07),
    "almost_convexity": (1.3335e-5, 7.35e-6, 1.3336e-5),
    "optimisation": (0.9053, 0.5294, 0.4577),
    "gap_from_stability": (0.07932, 0.04016, 0.11095),
    "stability": (0.0574, -1.158, 0.5076),
    "width": (7.004, 1, 1),
    "gap": (9.998e-9, 3.214e-10, 8.96e-8),
}


@pytest.mark.parametrize("name", FIGURES)
def test_counterexamples(name):
    example = getattr(counterexamples, name)()
    assert example.reproduced
    sides = (*example.printed, example.corrected[1])
    assert sides == pytest.approx(FIGURES[name], rel=5e-4, abs=0)


def small_problem(activation="tanh"):
    rng = np.random.default_rng(3)
    net = sg.TwoLayerNet(rng.normal(size=(3, 2)), [1.0, -1.0, 1.0], activation)
    return ShallowProblem.of(net, Squared(), rng.normal(size=(2, 2)), [1.0, -0.5])


@pytest.mark.parametrize("activation", ["tanh", "gelu"])
def test_the_dense_derivatives_match_autograd(activation):
    problem = small_problem(activation)
    net = problem.net
    risk = oracles.risk_function(net, problem.inputs, problem.targets, "squared")
    oracles.assert_close(problem.gradient(net.parameters), oracles.gradient(risk, net.parameters))
    spectrum = np.linalg.eigvalsh(oracles.dense_hessian(risk, net.parameters))
    oracles.assert_close(problem.eigenvalues(net.parameters), spectrum)


def test_the_checks_and_the_public_oracle_find_the_same_minimum():
    problem = small_problem()
    step_size = problem.constants.largest_step
    run = sg.train(problem.net, problem.inputs, problem.targets, step_size=step_size, steps=10)
    floor = problem.oracle_floor(10 * step_size, problem.net.parameters)
    assert floor.item() == pytest.approx(oracle(run).value, rel=1e-7)


def test_expectations_after_one_step_match_their_closed_forms():
    """From w = 0, with x = 1 and y = ±1, one step gives w = η·mean(y)."""
    problem = ShallowProblem.of(
        sg.TwoLayerNet([[0.0]], [1.0]), Squared(), [[1.0], [1.0]], [1.0, -1.0]
    )
    exact = Expectations(problem, 2, 0.1, 1)
    assert exact.stability[1] == exact.spectral_stability[1] == pytest.approx(0.1**2 / 2)
    assert exact.gradient_sums[1] == pytest.approx(1)
    assert exact.gap[1] == pytest.approx(math.tanh(0.1) / 2)


@pytest.mark.parametrize("exponent", [0.25, 0.5, 0.75])
def test_the_early_stopping_rate(exponent):
    constants = ShallowConstants(1.0, 0.0, 1.0, math.inf)
    first, second = (formulas.excess_risk(constants, n, n**exponent, 1, 1) for n in (1e20, 1e22))
    assert math.log(first / second, 100) == pytest.approx(min(exponent, 1 - exponent), abs=1e-3)
