"""`bounds_from_constants`, against the formulas written out as sums."""

from math import exp, inf

import numpy as np
import pytest

import stablegd as sg
from stablegd.theory.declared import Constants
from stablegd.theory.weak.bounds import bounds_from_constants

L, BETA, RHO, EPSILON, N, ETA = 2.0, 3.0, 0.5, 0.7, 5000, 0.05
CONSTANTS = Constants(L, BETA, RHO, EPSILON)
COMPARATOR = {"starting_risk": 1.5, "comparator_risk": 0.1, "comparator_distance": 0.4}


def planned(constants=CONSTANTS, **arguments):
    arguments = {"rows": N, "step_size": ETA, "steps": 8} | arguments
    return {bound.name: bound for bound in bounds_from_constants(constants, **arguments)}


def test_theorems_2_and_5_and_the_path():
    bounds, t = planned(**COMPARATOR), np.arange(1, 9)
    gap = 2 * L**2 / N * ((1 + ETA * EPSILON) ** t - 1) / EPSILON
    risk = 0.1 + (1 / (2 * ETA * t) + EPSILON) * 0.16 + EPSILON * ETA * (t - 1) * 1.5
    expected = {
        "weakly_convex_gap": gap,
        "pointwise_gap_recursion": gap,
        "pointwise_stability": (gap / L) ** 2,
        "weakly_convex_path": ETA * t * 1.5 / (1 - ETA * BETA / 2),
        "weakly_convex_training_risk": risk,
        "weakly_convex_true_risk": risk + gap,
    }
    for name, curve in expected.items():
        np.testing.assert_allclose(bounds[name].curve[1:], curve)
    assert all(bound.applies for bound in bounds.values())
    assert [bounds["weakly_convex_true_risk"].vacuous_at(s) for s in (1, 8)] == [True, False]


def test_theorem_1_takes_the_curvature_of_each_step():
    local, eta = np.linspace(0.6, 0, 8), np.linspace(0.06, 0.02, 8)
    bounds, b = planned(step_size=eta, negative_curvature=local), 0.0
    for s in range(8):
        b += eta[s] * (min(EPSILON, local[s] + RHO * b / 2) * b + 2 * L / N)
    a = 2 * eta * (local + 2 * BETA / N) + eta**4  # α = ¼; the grid's ⅛ needs more rows
    printed = 4 * L**2 / N * sum(eta[j] * exp(sum(a[j + 1 :])) for j in range(8))
    assert bounds["pointwise_gap_recursion"].value == pytest.approx(L * b)
    assert bounds["pointwise_gap"].value == pytest.approx(printed, rel=1e-10)
    assert L * b < bounds["weakly_convex_gap"].value
    assumes = {name for name, it in bounds.items() if "ε_s" in it.hypotheses[0].statement}
    assert assumes == {"pointwise_gap", "pointwise_gap_recursion", "pointwise_stability"}


def test_each_result_ends_at_its_own_step_limit():
    sizes = np.array([0.9, 0.9, 1.4, 1.9, 2.1]) / BETA
    bounds = planned(step_size=sizes, steps=5, **COMPARATOR)
    names = "weakly_convex_true_risk", "weakly_convex_gap", "weakly_convex_path"
    assert [bounds[name].applies_through for name in names] == [2, 4, 4]
    assert bounds["weakly_convex_path"].value == inf


def test_only_what_was_given_is_returned():
    assert [len(planned(**given)) for given in ({}, {"starting_risk": 1}, COMPARATOR)] == [4, 5, 7]


@pytest.mark.parametrize("constants", [Constants(0, 0), Constants(1e200, 1e200), Constants(1, 1)])
@pytest.mark.parametrize("steps", [0, 40])
def test_extreme_constants_give_no_nan(constants, steps):
    for bound in planned(constants, steps=steps, **dict.fromkeys(COMPARATOR, 1e200)).values():
        assert bound.curve.shape == (steps + 1,)
        assert not np.isnan([*bound.curve, *bound.constants.values()]).any()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"constants": (1, 1)}, "Pass Constants"),
        ({"rows": 0}, "rows"),
        ({"steps": 2.5}, "steps"),
        ({"steps": 10**14}, "fewer steps"),
        ({"step_size": -1}, "step size"),
        ({"negative_curvature": [0.1, 0.2]}, "each of the 8 steps"),
        ({"negative_curvature": -0.1}, "0 or more"),
        ({"starting_risk": np.nan}, "starting_risk"),
        ({"comparator_risk": 0.1}, "starting_risk and comparator_distance"),
    ],
)
def test_bad_input(arguments, words):
    with pytest.raises(sg.InputError, match=words):
        planned(**arguments)
