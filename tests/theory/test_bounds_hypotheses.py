"""When a bound says that it applies, and what it says when it does not."""

import re

import numpy as np
import pytest
from oracles import Product, named_bounds, network, sample

import stablegd as sg
from stablegd.models.losses import Squared
from stablegd.theory.weak import bounds as module

# Rows of norm 1 and targets of size 1, so that G = 1, C0 = ½ and κ = H = B2/√width.
X, Y = np.array([[1.0, 0.0], [0.0, 1.0], [0.6, 0.8]]), np.array([1.0, -1.0, 1.0])
NET = sg.TwoLayerNet.random(2, 100)
KAPPA = 4 / np.sqrt(27) / 10
LARGEST_STEP = 1 / (2 * (1 + 2 * KAPPA))


def bounds_of(model=NET, loss="squared", step_size=0.1, steps=5, y=Y, **declared):
    return named_bounds(sg.train(model, X, y, loss, step_size, steps), **declared)


def find(bound, words):
    (hypothesis,) = (h for h in bound.hypotheses if words in h.statement)
    return hypothesis


def test_names_are_unique_and_sources_are_cited():
    bounds = sg.bounds(sg.train(NET, X, Y))
    assert len({bound.name for bound in bounds}) == len(bounds) == 26
    assert all(re.match(r"Richards & (Kuzborskij|Rabbat) 2021, ", b.source) for b in bounds)
    assert bounds_of()["shallow_gap"].source == "Richards & Kuzborskij 2021, Theorem 1"


@pytest.mark.parametrize(
    ("argument", "words"), [("max_input_norm", "Cx for"), ("max_target", "Cy")]
)
@pytest.mark.parametrize(
    ("value", "status"), [(None, "assumed"), (1, "holds"), (3, "holds"), (0.99, "failed")]
)
def test_population_constants(argument, words, value, status):
    bound = bounds_of(step_size=0.01, **{argument: value})["shallow_gap"]
    assert find(bound, words).status == status
    assert bound.applies_through == (-1 if status == "failed" else 5)
    limit = bound.constants["G"] if "Cx" in words else np.sqrt(2 * bound.constants["C0"])
    assert limit == pytest.approx(3 if value == 3 else 1)


def test_the_constant_that_a_failure_suggests_mends_it():
    y = 1.00001 * Y
    detail = find(bounds_of(y=y, max_target=0.5)["shallow_gap"], "Cy").detail
    suggestion = float(re.findall(r"reaches ([\d.]+)", detail)[0])
    assert find(bounds_of(y=y, max_target=suggestion)["shallow_gap"], "Cy").status == "holds"


def test_a_replacement_row_counts_against_a_declared_constant():
    run = sg.train(NET, X, Y, neighbours=sg.ReplaceOne([[2.0, 0.0]], [0.0]))
    assert find(named_bounds(run, max_input_norm=1.5)["shallow_gap"], "Cx for").status == "failed"


def test_the_starting_error_is_assumed_until_the_population_is_declared():
    net = sg.TwoLayerNet([[0.0, 9.0]], [-1.0])
    run = sg.train(net, [[1.0, 0.0]], [1.0], steps=1)
    assumed = named_bounds(run)["shallow_gap"]
    assert assumed.constants["C0"] == 0.5
    assert "starting error, 1," in find(assumed, "Cy").detail
    # The row x = (0, 1), y = 1 is within the declared limits, and starts with an error of 2.
    declared = named_bounds(run, max_input_norm=1, max_target=1)["shallow_gap"]
    assert declared.constants["C0"] == pytest.approx(2)


@pytest.mark.parametrize(("factor", "through"), [(1, 3), (1 + 1e-9, 0)])
def test_the_shallow_step_condition_at_its_boundary(factor, through):
    bounds = bounds_of(step_size=factor * LARGEST_STEP, steps=3)
    assert bounds["shallow_gap"].applies_through == through
    assert bounds["shallow_stability"].applies_through == through
    assert bounds["shallow_smallest_eigenvalue"].applies


@pytest.mark.parametrize(("factor", "through"), [(1, 20), (1 + 1e-9, 19)])
def test_the_width_condition_at_its_boundary(factor, through):
    bound = bounds_of(step_size=factor / (3 * 20 * KAPPA), steps=41)["shallow_gap"]
    assert (bound.applies_through, bound.applies) == (through, False)
    assert "41 steps need 421" in find(bound, "wide").detail
    assert f"applies only through step {through}" in repr(bound)


@pytest.mark.parametrize(("name", "limit"), [("weakly_convex_gap", 2), ("pointwise_gap", 1.5)])
@pytest.mark.parametrize(("factor", "status"), [(1, "holds"), (1 + 1e-9, "failed")])
def test_the_general_step_condition_at_its_boundary(name, limit, factor, status):
    bound = bounds_of(sg.LinearModel.zeros(2), "logistic", 4 * limit * factor, 1)[name]
    assert find(bound, "ηβ").status == status


def test_the_squared_loss_needs_the_stricter_step_that_keeps_a_run_in_its_region():
    for step_size, applies in [(1.0, True), (1.01, False)]:
        bounds = bounds_of(sg.LinearModel.zeros(2), step_size=step_size)
        for name in ("weakly_convex_gap", "pointwise_stability", "smoothness_constant"):
            assert bounds[name].applies == applies


@pytest.mark.parametrize(
    ("trained", "loss", "name"),
    [
        ("first", "squared", "shallow_stability"),
        ("first", "log_cosh", "weakly_convex_gap"),
        ("both", "squared", "weakly_convex_gap"),
    ],
)
@pytest.mark.parametrize("width", [4, 10, 30, 100])
def test_the_step_that_a_failure_suggests_mends_it(trained, loss, name, width):
    net = sg.TwoLayerNet.random(2, width, trained=trained)
    failed = find(bounds_of(net, loss, 2.0)[name], "The step is small")
    assert failed.status == "failed"
    suggestion = float(re.findall(r"(?:step of|at most) ([\d.e-]*\d)", failed.detail)[-1])
    assert bounds_of(net, loss, suggestion)[name].applies


def test_a_schedule_ends_the_shallow_results_where_it_first_changes():
    bounds = bounds_of(step_size=[0.1, 0.1, 0.05, 0.1, 1.5])
    assert bounds["shallow_gap"].applies_through == 2
    assert bounds["weakly_convex_gap"].applies_through == 4


def test_steps_of_zero_add_nothing():
    paused, plain = (
        bounds_of(step_size=[0, 0.01, 0, 0.02, 0]),
        bounds_of(NET, "squared", [0.01, 0.02], 2),
    )
    for name in ("pointwise_gap", "pointwise_gap_recursion", "weakly_convex_gap"):
        assert paused[name].applies
        assert paused[name].value == pytest.approx(plain[name].value)


class Unknown(Squared):
    pass


@pytest.mark.parametrize(
    ("arguments", "name", "words"),
    [
        ({"loss": "logistic"}, "shallow_gap", "loss is squared"),
        ({"model": sg.TwoLayerNet.random(2, 4, trained="both")}, "shallow_gap", "first layer"),
        ({"model": sg.TwoLayerNet.random(2, 4, scaling=1)}, "shallow_width", "±1/√width"),
        ({"model": sg.LinearModel.zeros(2)}, "two_layer_smallest_eigenvalue", "two-layer"),
        ({"model": network(2, 3, outputs=2), "y": X}, "weakly_convex_gap", "one output"),
        ({"loss": Unknown()}, "weakly_convex_gap", "convex and smooth"),
        ({}, "shallow_gap_from_stability", "was measured"),
    ],
)
def test_a_result_outside_its_setting_says_why_and_gives_no_number(arguments, name, words):
    bound = bounds_of(**arguments)[name]
    assert find(bound, words).status == "failed"
    assert (bound.applies_through, bound.vacuous) == (-1, True)
    assert np.isinf(bound.curve).all()


def test_no_result_applies_to_a_model_without_constants():
    bounds = sg.bounds(sg.train(Product(1.0, 1.0), [1.0], [2.0], step_size=0.1, steps=2))
    assert {bound.applies_through for bound in bounds} == {-1}


def test_measured_stability_is_not_interpolated():
    run = sg.train(NET, X, Y, steps=6, neighbours=sg.LeaveOneOut())
    curve = named_bounds(run)["shallow_gap_from_stability"].curve
    assert np.flatnonzero(np.isfinite(curve)).tolist() == [0, 1, 2, 4, 6]


def test_a_gap_above_the_starting_risk_is_vacuous():
    bound = bounds_of(steps=20)["weakly_convex_gap"]
    assert [bound.vacuous_at(step) for step in range(21)] == list(bound.curve > 0.5)
    assert not bound.vacuous_at(1)
    assert "applies, but is vacuous" in repr(bound)


def test_a_long_run_rounds_its_horizons_up(monkeypatch):
    net = sg.TwoLayerNet.random(2, 50, trained="both")
    run = sg.train(net, X, Y, "logistic", 0.002, 2200)
    spaced = named_bounds(run)
    monkeypatch.setattr(module, "_MOST_HORIZONS", 2200)
    for name, exact in named_bounds(run).items():
        assert np.all(np.abs(spaced[name].curve) >= np.abs(exact.curve))
        assert spaced[name].value == exact.value
        assert spaced[name].applies_through <= exact.applies_through
    rounded, exact = spaced["weakly_convex_gap"].curve, named_bounds(run)["weakly_convex_gap"].curve
    assert np.any(rounded > exact)
    np.testing.assert_allclose(rounded, exact, rtol=0.02)


@pytest.mark.parametrize("declared", [None, 1e200])
@pytest.mark.parametrize("steps", [0, 1, 200])
@pytest.mark.parametrize(
    ("activation", "trained", "loss"), [("gelu", "both", "logistic"), ("tanh", "first", "squared")]
)
def test_overflow_gives_infinity_and_never_nan(activation, trained, loss, steps, declared):
    net = sg.TwoLayerNet.random(2, 2, activation=activation, trained=trained)
    X, y = sample(6, 2, loss)
    run = sg.train(net, X, y, loss, 8.0 if loss == "logistic" else 1.0, steps)
    for bound in sg.bounds(run, max_input_norm=declared, max_target=declared):
        assert bound.curve.shape == (steps + 1,)
        assert not np.isnan(bound.curve).any()
        assert not np.isnan(list(bound.constants.values())).any()
        assert not any("nan" in hypothesis.detail for hypothesis in bound.hypotheses)


@pytest.mark.parametrize(("factor", "status"), [(0.999, "holds"), (1.001, "failed")])
def test_the_expansion_condition_at_its_boundary(factor, status):
    run = sg.train(
        sg.TwoLayerNet.random(2, 2), X, Y, step_size=factor * 0.5 / (KAPPA * 50**0.5), steps=1
    )
    bound = named_bounds(run)["shallow_stability"]
    assert find(bound, "2ηκ").status == status
    assert np.isfinite(bound.value) == (status == "holds")


@pytest.mark.parametrize(("step_size", "status"), [(0.8, "holds"), (0.85, "failed")])
def test_the_printed_theorem_needs_every_rate_below_a_half(step_size, status):
    """For a linear model a_s = 4ηβ/n + η^(1/α), at least 4·0.25·η/3 + η⁸ on the grid of α."""
    bound = bounds_of(sg.LinearModel.zeros(2), "logistic", step_size, 1)["pointwise_gap"]
    assert find(bound, "a_s").status == status
