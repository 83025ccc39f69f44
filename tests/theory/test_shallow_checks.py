"""The checks of Richards & Kuzborskij's results, and the counterexamples to the printed forms."""

import math

import numpy as np
import oracles
import pytest
from checking import assert_family_holds_and_can_fail

import stablegd as sg
from stablegd.models.shallow import ShallowConstants
from stablegd.theory.shallow import formulas
from stablegd.theory.shallow.checks import counterexamples, descent, expectations, landscape
from stablegd.theory.shallow.checks.expectations import Expectations
from stablegd.theory.shallow.checks.problems import ShallowProblem
from stablegd.theory.shallow.oracle import oracle

FAMILIES = landscape.FAMILIES + descent.FAMILIES + expectations.FAMILIES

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


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.statements[0].name)
def test_each_statement_holds_and_can_fail(family):
    assert_family_holds_and_can_fail(family)


@pytest.mark.parametrize("build", counterexamples.COUNTEREXAMPLES)
def test_counterexamples(build):
    example = build()
    assert example.reproduced
    sides = (*example.printed, example.corrected[1])
    assert sides == pytest.approx(FIGURES[build.__name__], rel=5e-4, abs=0)


def small_problem(activation="tanh"):
    rng = np.random.default_rng(3)
    net = sg.TwoLayerNet(rng.normal(size=(3, 2)), [1.0, -1.0, 1.0], activation)
    return ShallowProblem.of(net, rng.normal(size=(2, 2)), [1.0, -0.5])


@pytest.mark.parametrize("activation", ["tanh", "gelu"])
def test_the_dense_derivatives_match_autograd(activation):
    problem = small_problem(activation)
    net, points = problem.net, problem.population
    risk = oracles.risk_function(net, points.inputs, points.targets, "squared")
    arguments = net.parameters, points.probabilities
    oracles.assert_close(problem.gradient(*arguments), oracles.gradient(risk, net.parameters))
    spectrum = np.linalg.eigvalsh(oracles.dense_hessian(risk, net.parameters))
    oracles.assert_close(problem.eigenvalues(*arguments), spectrum)


def test_the_checks_and_the_public_oracle_find_the_same_minimum():
    problem = small_problem()
    points, step_size = problem.population, problem.constants.largest_step
    run = sg.train(problem.net, points.inputs, points.targets, step_size=step_size, steps=10)
    floor = problem.oracle_floor(points.probabilities, 10 * step_size, problem.net.parameters)
    assert floor.item() == pytest.approx(oracle(run).value, rel=1e-7)


def test_expectations_after_one_step_match_their_closed_forms():
    """From w = 0, with x = 1 and y = ±1, one step gives w = η·mean(y)."""
    problem = ShallowProblem.of(sg.TwoLayerNet([[0.0]], [1.0]), [[1.0], [1.0]], [1.0, -1.0])
    exact = Expectations.of(problem, problem.every_run(2, 0.1, 1))
    assert exact.stability[1] == exact.spectral_stability[1] == pytest.approx(0.1**2 / 2)
    assert exact.gradient_sums[1] == pytest.approx(1)
    assert exact.gap[1] == pytest.approx(math.tanh(0.1) / 2)


def test_the_formulas_against_arithmetic():
    """G = 2, H = 0.1 and C0 = 2, so κ = 0.2 and ρ = 4.4. With ηT = 5 and n = 200, s = 0.1."""
    constants, one = ShallowConstants(2.0, 0.1, 2.0, math.inf), np.array(1.0)
    factor = 0.4 * math.exp(1.5) + 0.04 * math.exp(3)
    pairs = [
        (formulas.segment_eigenvalue(constants, 2 * one, 3 * one), -0.8),
        (formulas.convexity_defect(constants, 2 * one, 3 * one), 0.9),
        (formulas.path_length(constants, 0.1, np.array([2, 1.5, 1.22])), [0, 0.05 / 0.78, 0.2]),
        (formulas.eigenvalue_between_runs(constants, 4 * one, (1, 4)), -0.3 * (16 + 2**0.5)),
        (formulas.cocoercivity_defect(constants, 3 * one), 0.6),
        (formulas.expansion(constants, 0.5), 1.25),
        (formulas.summed_risk(3, 2 * one), 12),
        (formulas.gap_from_start(constants, 200, 5.0, 3.0), 3 * factor),
        (formulas.true_risk(constants, 200, 5.0, 3.0), 3 + 6 * factor),
        (formulas.true_risk_constant(constants), 128 * math.exp(3)),
        (formulas.excess_risk(constants, 200, 5.0, 3.0, 0.5), factor / 2 + 1.2 * (1 + 2 * factor)),
        (formulas.excess_risk(constants, 200, 0.0, 3.0, 0.5), math.inf),
        (formulas.excess_risk(constants, 200, 0.0, 0.0, 0.5), 0),
    ]
    for actual, expected in pairs:
        assert actual == pytest.approx(expected)


@pytest.mark.parametrize("exponent", [0.25, 0.5, 0.75])
def test_the_early_stopping_rate(exponent):
    constants = ShallowConstants(1.0, 0.0, 1.0, math.inf)
    first, second = (formulas.excess_risk(constants, n, n**exponent, 1, 1) for n in (1e20, 1e22))
    assert math.log(first / second, 100) == pytest.approx(min(exponent, 1 - exponent), abs=1e-3)
