import math
import re

import numpy as np
import oracles
import pytest
from oracles import assert_close
from scipy import optimize

import stablegd as sg
from stablegd.theory.declared import Declared
from stablegd.theory.setting import Setting
from stablegd.theory.shallow import kernel_bounds as module
from stablegd.theory.shallow.checks import counterexamples

NAMES = ["oracle_by_linearisation", "oracle_by_empirical_kernel", "oracle_by_limit_kernel"]
# Two nearly orthogonal rows keep the width that the limit kernel needs small.
PAIR, TARGETS = np.array([[0.5, 0.0], [0.1, 0.45]]), np.array([0.3, -0.2])


def evaluate(net, X, y, **options):
    run = sg.train(net, X, y, **{"step_size": 0.5, "steps": 20, **options})
    with np.errstate(over="ignore", invalid="ignore"):
        found = module.kernel_bounds(Setting(run, Declared()))
    assert [bound.name for bound in found] == NAMES
    for bound in found:
        assert (bound.quantity, bound.curve.shape) == ("oracle", (run.steps + 1,))
        assert not np.isnan([*bound.curve, *bound.constants.values()]).any()
    return found


def failures(bound):
    return " ".join(f"{h.statement} {h.detail}" for h in bound.hypotheses if h.status == "failed")


def curvature_and_strength(net, X, y, horizon):
    curvature = np.sum(X**2, axis=1).max() * 4 / (3 * math.sqrt(3 * net.width))
    return curvature, 1 / horizon + curvature * np.sqrt(np.mean((net.predict(X) - y) ** 2))


def true_oracle(net, X, y, horizon):
    risk, origin = oracles.risk_function(net, X, y, "squared"), oracles.tensor(net.parameters)
    strength = curvature_and_strength(net, X, y, horizon)[1]

    def objective(w):
        return risk(w) + strength * ((w - origin) ** 2).sum() / 2

    return optimize.minimize(
        lambda w: (objective(oracles.tensor(w)).item(), oracles.gradient(objective, w)),
        net.parameters,
        jac=True,
        method="L-BFGS-B",
        tol=1e-13,
    ).fun


def test_the_three_bounds_rise_in_order_from_the_oracle():
    net = sg.TwoLayerNet.random(2, width=400)
    ridge, empirical, limit = evaluate(net, PAIR, TARGETS)
    assert (ridge.applies, empirical.applies, limit.applies) == (True, True, True)
    for step in (1, 7, 20):
        truth = true_oracle(net, PAIR, TARGETS, 0.5 * step)
        assert truth * (1 - 1e-9) <= ridge.curve[step] <= 1.08 * truth
    assert ridge.value == pytest.approx(truth, rel=1e-3)
    assert ridge.curve[0] == pytest.approx(np.mean(TARGETS**2) / 2)
    assert np.all(ridge.curve <= empirical.curve)
    assert np.all(empirical.curve <= limit.curve)

    curvature, strength = curvature_and_strength(net, PAIR, TARGETS, 10)
    q = np.sum(np.linalg.lstsq(oracles.jacobian(net, PAIR), TARGETS)[0] ** 2)
    assert_close(empirical.value, strength * q / 2 + (curvature * q) ** 2 / 8)
    assert limit.constants["Q"] == pytest.approx(q, rel=0.1)
    q = limit.constants["Q"]
    assert_close(limit.value, strength * q + (curvature * q) ** 2 / 2)


def test_the_residuals_and_not_the_targets_enter():
    generator = np.random.default_rng(0)
    net = sg.TwoLayerNet(generator.standard_normal((400, 2)), generator.choice([-1, 1], 400))
    truth = true_oracle(net, PAIR, np.zeros(2), 10)
    for bound in evaluate(net, PAIR, np.zeros(2)):
        assert bound.applies
        assert bound.value >= truth * (1 - 1e-9) > 0


@pytest.mark.parametrize("targets", [[1.0, -1.0], [1.0, 1.0]])
def test_repeated_rows_leave_only_the_linearisation(targets):
    net, X, y = sg.TwoLayerNet.random(1, width=64), np.ones((2, 1)), np.array(targets)
    ridge, *others = evaluate(net, X, y)
    assert ridge.applies
    assert 1 - 1e-9 <= ridge.value / true_oracle(net, X, y, 10) < 1.02
    for bound in others:
        assert (bound.applies_through, bound.value) == (-1, np.inf)
        assert "Rows 0 and 1" in failures(bound)


def test_a_numerically_singular_kernel_is_not_inverted():
    X = np.linspace(0.1, 1, 30)[:, None]
    ridge, *others = evaluate(sg.TwoLayerNet.random(1, width=64), X, np.sin(3 * X[:, 0]))
    assert not ridge.vacuous
    assert all("of its 30 eigenvalues" in failures(bound) for bound in others)


def test_many_rows_go_through_landmarks(monkeypatch):
    net, (X, y) = sg.TwoLayerNet.random(3, width=64), oracles.sample(120, 3)
    exact = evaluate(net, X, y)[0]
    monkeypatch.setattr(module, "_MOST_ROWS", 100)
    monkeypatch.setattr(module, "_LANDMARKS", 40)
    monkeypatch.setattr(module, "_FEW_ROWS", 100)
    ridge, empirical, limit = evaluate(net, X, y)
    assert_close(ridge.curve, exact.curve, 1e-2)
    assert ridge.value >= true_oracle(net, X, y, 10)
    assert "rows, so that the kernel is cheap" in failures(empirical)
    assert "need more than" in failures(limit)


def test_the_width_that_is_asked_for_is_enough_and_pairs_count_once():
    narrow = evaluate(sg.TwoLayerNet.random(2, width=8), PAIR, TARGETS)[2]
    assert narrow.constants["independent_neurons"] == 4
    width = int(re.search(r"need (\d+)", failures(narrow))[1])
    assert evaluate(sg.TwoLayerNet.random(2, width), PAIR, TARGETS)[2].applies
    assert not evaluate(sg.TwoLayerNet.random(2, width - 2), PAIR, TARGETS)[2].applies


@pytest.mark.parametrize(
    ("change", "count", "message"),
    [
        (lambda w: w, 400, ""),
        (lambda w: np.vstack([w[:200], -w[:200]]), 200, ""),
        (lambda w: np.vstack([w[:300], w[:100]]), None, "repeated more often"),
        (lambda w: 1.5 * w, None, "do not look like"),
        (np.abs, None, "do not look like"),
        # Each entry is normal, but a neuron's entries are not independent.
        (lambda w: np.sort(w, axis=0), 400, "‖K̂ − K‖ ≤ γ"),
    ],
)
def test_the_start_is_judged(change, count, message):
    hidden = change(np.random.default_rng(0).standard_normal((400, 2)))
    X = np.array([[5.0, -5.0]]) if "γ" in message else PAIR
    limit = evaluate(sg.TwoLayerNet(hidden, np.ones(400)), X, TARGETS[: len(X)], steps=0)[2]
    assert limit.constants.get("independent_neurons") == count
    assert limit.applies == (not message)
    assert message in failures(limit)


@pytest.mark.parametrize(
    ("net", "y", "options"),
    [
        (sg.LinearModel.zeros(2), TARGETS, {}),
        (sg.TwoLayerNet.random(2, 8, trained="both"), TARGETS, {}),
        (sg.TwoLayerNet.random(2, 8, n_outputs=2), PAIR, {}),
        (sg.TwoLayerNet.random(2, 8), [0, 1], {"loss": "logistic"}),
        (sg.TwoLayerNet.random(2, 8), 1e100 * TARGETS, {"steps": 0}),
    ],
)
def test_other_settings_get_no_curve(net, y, options):
    for bound in evaluate(net, PAIR, y, **options):
        assert (bound.applies_through, bound.value) == (-1, np.inf)


def test_edge_cases_give_the_oracle_itself():
    net = sg.TwoLayerNet.random(2, 8)
    assert evaluate(net, PAIR, net.predict(PAIR))[1].value == 0
    for X, steps in [(PAIR, 0), (0 * PAIR, 3), (0 * PAIR[:1], 3)]:
        y = TARGETS[: len(X)]
        assert evaluate(net, X, y, steps=steps)[0].value == pytest.approx(np.mean(y**2) / 2)
    schedule = evaluate(net, PAIR, TARGETS, step_size=[1.0, 0.25, 0.25], steps=3)
    assert_close(schedule[1].value, evaluate(net, PAIR, TARGETS, steps=3)[1].value)


@pytest.mark.parametrize(
    ("make", "printed"),
    [
        (counterexamples.remainder_without_its_weight, (0.2900 - 0.2384, 0)),
        (counterexamples.remainder_at_a_long_input, (0.2384, 0.0962)),
        (counterexamples.concentration_at_a_long_input, (8, 1.3581)),
        (counterexamples.empirical_kernel_without_the_start, (1 / 12, 0)),
        (counterexamples.pseudo_inverse, (0.5, 0)),
        (counterexamples.start_predictions_tail, (0.0967, 0.05)),
    ],
)
def test_the_counterexamples_have_their_known_figures(make, printed):
    assert make().printed == pytest.approx(printed, abs=1e-4)
