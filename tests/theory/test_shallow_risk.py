"""The oracle, and Richards & Kuzborskij's bounds on a run's path and risks."""

import math

import numpy as np
import oracles
import pytest
from scipy import optimize

import stablegd as sg
from stablegd.base.errors import InputError
from stablegd.theory.declared import Declared
from stablegd.theory.setting import Setting
from stablegd.theory.shallow import bounds as module
from stablegd.theory.shallow.oracle import oracle, search

RNG = np.random.default_rng(0)
X = RNG.uniform(-0.5, 0.5, (40, 2))
NET = sg.TwoLayerNet.random(2, width=64)
TEACHER = NET.with_parameters(NET.parameters + np.outer(NET.output, [0.06, -0.08]).ravel())
Y = TEACHER.predict(X) + RNG.choice([-0.1, 0.1], 40)
TAUGHT = {"comparator": TEACHER, "noise_variance": 0.01}
NAMES = [
    "shallow_path_length",
    "shallow_optimisation",
    "shallow_gap_before_training",
    "shallow_true_risk",
    "shallow_excess_risk",
]


def evaluate(run, **declared):
    with np.errstate(over="ignore", invalid="ignore"):
        found = module.shallow_risk_bounds(Setting(run, Declared(**declared)))
    return {bound.name: bound for bound in found}


def failures(bound):
    return " ".join(h.detail for h in bound.hypotheses if h.status == "failed")


@pytest.fixture(scope="module")
def run():
    return sg.train(NET, X, Y, step_size=0.4, steps=20)


@pytest.mark.parametrize("step", [1, 7, 30])
def test_the_oracle_is_the_global_minimum_for_one_neuron(step):
    x, y = np.array([1.0, -2.0]), np.array([0.9, 0.1])
    run = sg.train(sg.TwoLayerNet([[0.5]], [1.0]), x, y, step_size=0.03, steps=30)

    def risk(w):
        return np.mean((np.tanh(w * x) - y) ** 2) / 2

    strength = 1 / (0.03 * step) + 4 * 4 / 27**0.5 * math.sqrt(2 * risk(0.5))
    _, least, *_ = optimize.brute(
        lambda w: risk(w[0]) + strength * (w[0] - 0.5) ** 2 / 2, [(-5, 5)], Ns=200, full_output=True
    )
    found = oracle(run, step)
    weight = found.model.hidden.item()
    assert found.converged
    assert found.value == pytest.approx(least, rel=1e-6)
    assert (found.risk, found.distance) == pytest.approx((risk(weight), abs(weight - 0.5)))
    assert found.value == pytest.approx(found.risk + strength * found.distance**2 / 2)


def test_a_search_cut_short_says_so_and_still_brackets_the_oracle():
    run = sg.train(sg.TwoLayerNet.random(2, 1024), X * [1, 0.3], Y, step_size=1.0, steps=500)
    short, full = search(Setting(run, Declared()), 500, 1, from_start=True), oracle(run)
    assert full.converged
    assert not short.converged
    assert "not converged" in repr(short)
    assert short.lower_bound < full.lower_bound <= full.value < short.value


def test_the_oracle_is_the_start_at_step_0_and_when_nothing_is_left_to_fit(run):
    assert (oracle(run, 0).value, oracle(run, 0).distance) == pytest.approx((np.mean(Y**2) / 2, 0))
    fitted = oracle(sg.train(sg.TwoLayerNet([[0.0]], [1.0]), [1.0], [0.0], steps=3))
    assert (fitted.value, fitted.distance, fitted.converged) == (0, 0, True)


@pytest.mark.parametrize("step", [-1, 21, 1.5, True])
def test_the_oracle_refuses_a_step_that_was_not_taken(run, step):
    with pytest.raises(InputError, match="step is"):
        oracle(run, step)


@pytest.mark.parametrize(
    ("model", "y", "loss", "remedy"),
    [
        (NET, Y > 0, "logistic", "logistic loss"),
        (sg.TwoLayerNet.random(2, 4, trained="both"), Y, "squared", "first layer alone"),
        (sg.TwoLayerNet.random(2, 4, scaling=1), Y, "squared", "scaling 0.5"),
        (sg.TwoLayerNet.random(2, 4, n_outputs=2), X, "squared", "one output"),
        (sg.LinearModel(np.zeros(2)), Y, "squared", "first layer alone"),
    ],
)
def test_outside_the_papers_setting(model, y, loss, remedy):
    run = sg.train(model, X, y, loss, 0.1, 2)
    with pytest.raises(InputError, match=remedy):
        oracle(run)
    found = evaluate(run, **TAUGHT)
    assert list(found) == NAMES
    assert all(b.applies_through == -1 and np.isinf(b.curve).all() for b in found.values())


def test_the_path_and_the_training_risk_respect_their_bounds(run):
    found = evaluate(run)
    path = np.array(oracles.descend(NET, X, Y, "squared", run.step_sizes))
    squared = np.square(path - path[0]).sum(axis=1)
    assert found["shallow_path_length"].applies
    assert np.all(squared <= found["shallow_path_length"].curve)
    assert np.all(squared >= 0.75 * found["shallow_path_length"].curve)

    optimisation = found["shallow_optimisation"]
    assert optimisation.applies
    assert np.all(run.train_risk <= optimisation.curve)
    assert np.all(np.diff(optimisation.curve) <= 0)
    assert optimisation.value == pytest.approx(oracle(run).value, rel=1e-4)
    assert optimisation.constants["oracle_distance"] == pytest.approx(oracle(run).distance, 1e-2)
    for step in (1, 3, 10):
        assert 1 <= optimisation.curve[step] / oracle(run, step).lower_bound < 1.01


def test_the_bounds_in_expectation_against_arithmetic(run):
    found = evaluate(run, max_input_norm=0.75, max_target=0.6, **TAUGHT)
    reach = 0.75**2 * 8 / 40
    factor = 4 * math.exp(1.5) * reach + 4 * math.exp(3) * reach**2
    expected = {
        "shallow_gap_before_training": factor * 0.18,
        "shallow_true_risk": (1 + 2 * factor) * found["shallow_optimisation"].value,
        "shallow_excess_risk": factor * 0.01 + (1 + 2 * factor) * 2 * 0.8**2 / 24,
    }
    for name, value in expected.items():
        assert found[name].applies
        assert found[name].value == pytest.approx(value)
    untrained = np.mean(TEACHER.predict(X) ** 2) / 2
    assert found["shallow_excess_risk"].trivial == pytest.approx(untrained)


def test_only_the_bounds_in_expectation_need_the_width():
    found = evaluate(
        sg.train(NET, X, Y, step_size=0.4, steps=40), max_input_norm=0.75, max_target=0.6, **TAUGHT
    )
    kappa = 0.75**2 * 4 / 27**0.5 / 8 * 0.6
    last = math.floor(1 / (3 * 0.4 * kappa))
    assert [bound.applies_through for bound in found.values()] == [40, 40, last, last, last]


@pytest.mark.parametrize("declared", [{}, {"comparator": TEACHER}, {"noise_variance": 0.01}])
def test_the_excess_risk_needs_both_the_teacher_and_the_noise(run, declared):
    assert list(evaluate(run, **declared)) == NAMES[:-1]


@pytest.mark.parametrize(
    ("teacher", "difference"),
    [
        (sg.TwoLayerNet(NET.hidden, -NET.output), "output weights"),
        (sg.TwoLayerNet(NET.hidden, NET.output, "erf", 1), "activation and scaling"),
        (sg.TwoLayerNet(NET.hidden, NET.output, trained="both"), "trained layers"),
        (sg.TwoLayerNet.random(2, 4), "width"),
        (sg.LinearModel(np.zeros(2)), "kind of model"),
    ],
)
def test_a_teacher_of_another_form_is_refused(run, teacher, difference):
    bound = evaluate(run, comparator=teacher, noise_variance=0.01)["shallow_excess_risk"]
    assert (bound.applies_through, bound.value) == (-1, math.inf)
    assert difference in failures(bound)


def test_noisy_targets_refute_a_variance_of_0(run):
    clean = sg.train(NET, X, TEACHER.predict(X), step_size=0.4, steps=2)
    declared = {"comparator": TEACHER, "noise_variance": 0.0}
    assert evaluate(clean, **declared)["shallow_excess_risk"].applies
    assert "the sample's is 0.01" in failures(evaluate(run, **declared)["shallow_excess_risk"])


def test_no_solver_runs_when_the_step_is_too_large(monkeypatch):
    monkeypatch.delattr(module, "search")
    found = evaluate(sg.train(NET, X, Y, step_size=6.0, steps=3), **TAUGHT)
    assert [bound.applies_through for bound in found.values()] == [0] * 5
    assert found["shallow_path_length"].value == math.inf


@pytest.mark.parametrize(
    ("scale", "step_size", "steps", "through"),
    [(1, 0.1, 0, 0), (1, [0.1, 0.1, 0.05], 3, 2), (0, 0.1, 2, 2), (1e70, 1e-141, 2, 2)],
)
def test_unusual_runs_give_no_nan(scale, step_size, steps, through):
    run = sg.train(NET, scale * X, Y, step_size=step_size, steps=steps)
    found = evaluate(run, **TAUGHT)
    assert list(found) == NAMES
    assert found["shallow_optimisation"].applies_through == through
    assert not any(np.isnan([*b.curve, *b.constants.values()]).any() for b in found.values())
    assert oracle(run).lower_bound <= oracle(run).value <= run.train_risk[0] * (1 + 1e-12)
