"""The checks of Richards & Rabbat's general results, and the wrong formulas that they catch."""

import numpy as np
import oracles
import pytest

from stablegd.models.losses import as_loss
from stablegd.theory.checking import draw_cases, judge
from stablegd.theory.exact import Problem
from stablegd.theory.weak import formulas
from stablegd.theory.weak.checks import counterexamples
from stablegd.theory.weak.checks.general import FAMILIES
from stablegd.theory.weak.checks.problems import waves

ERROR = formulas.optimisation_error


@pytest.mark.parametrize(
    ("function", "wrong", "name"),
    [
        ("expansion", lambda eta, epsilon: 1 + eta * epsilon / 2, "weakly_convex_distance"),
        ("segment_negativity", lambda epsilon, rho, length: epsilon, "pointwise_expansiveness"),
        ("cocoercivity_defect", lambda e, D, rho: e * D**2, "pointwise_cocoercivity_measured"),
        ("optimisation_error", lambda d, t, G: ERROR(d, t, 0 * G), "generalised_training_risk"),
    ],
)
def test_a_formula_without_its_nonconvex_term_is_caught(monkeypatch, function, wrong, name):
    monkeypatch.setattr(formulas, function, wrong)
    ((family, statement),) = ((f, s) for f in FAMILIES for s in f.statements if s.name == name)
    assert judge(statement, draw_cases(family, 30, True, seed=0)[name]).violations


def test_the_counterexamples():
    found = [example() for example in counterexamples.COUNTEREXAMPLES[:6]]
    assert all(example.reproduced for example in found)
    figures = [(*example.printed, example.corrected[1]) for example in found]
    expected = [
        (1, 0.5, 1),
        (0.5, 0, 0.5),
        (0.75, 0.5**0.5, 0.625**0.5),
        (1.953518, 1.946895, 1.978335),
        (1.953518, 1.948365, 1.973450),
        (1.953518, 1.948365, 1.973450),
    ]
    np.testing.assert_allclose(figures, expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("trained", oracles.TRAINED)
@pytest.mark.parametrize("loss", ["squared", "logistic"])
def test_the_dense_derivatives_match_autograd(loss, trained):
    net, (X, y) = oracles.network(2, 3, "gelu", trained), oracles.sample(3, 2, loss)
    shares = np.array([0.5, 0.3, 0.2])
    problem = Problem(net, as_loss(loss), X, y, shares)
    points = net.parameters + np.array([[0.0], [0.3]])
    risk = oracles.risk_function(net, X, y, loss, shares)
    derivatives = problem.gradient(points), problem.hessian(points)
    for point, gradient, hessian in zip(points, *derivatives, strict=True):
        oracles.assert_close(gradient, oracles.gradient(risk, point))
        oracles.assert_close(hessian, oracles.dense_hessian(risk, point))


def test_a_wave_attains_its_constants():
    x, shares = np.array([[1.2, 1.6]]), np.ones(1)
    problem = waves(np.zeros(2), x, np.zeros(1), shares)
    constants, steepest = problem.constants(np.ones(1)), x[0] * np.pi / 8
    assert problem.losses(steepest) == pytest.approx(1)
    assert constants.lipschitz == pytest.approx(np.hypot(*problem.gradient(steepest)))
    assert constants.weak_convexity[0] == pytest.approx(problem.negativity(np.zeros(2)))
    assert (constants.smoothness, constants.hessian_lipschitz) == pytest.approx((4, 8))
