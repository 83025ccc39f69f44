"""Theorem 4 on real runs, and the solver for its comparison point."""

import numpy as np
import oracles
import pytest
from oracles import library_loss, network, sample
from scipy import optimize

import stablegd as sg
from stablegd.theory.declared import Declared
from stablegd.theory.penalised import declared_point
from stablegd.theory.setting import Setting
from stablegd.theory.weak import network_bounds as module
from stablegd.theory.weak.bounds import weak_convexity_bounds
from stablegd.theory.weak.checks.problems import interaction_by_force
from stablegd.theory.weak.formulas import Charges, Sizes
from stablegd.theory.weak.network_bounds import network_bounds, penalty, regularised_minimiser

NAMES = ["both_layers_training_risk", "both_layers_true_risk"]


def found(run, **declared):
    with np.errstate(over="ignore", invalid="ignore"):
        setting = Setting(run, Declared(**declared))
        return {b.name: b for b in [*network_bounds(setting), *weak_convexity_bounds(setting)]}


def trained(loss="log_cosh", step_size=0.1, steps=8, width=4, **options):
    net = network(2, width, **{"trained": "both", **options})
    X, y = sample(12, 2, loss, net.n_outputs)
    return sg.train(net, X / 2, y, library_loss(loss), step_size, steps)


def stated_bound(run, point, steps):
    """Theorem 4 for tanh and the log-cosh loss, written out afresh. Return it and C."""
    net, eta, (n, d) = run.start, run.step_sizes[0], run.X.shape
    scale, moment = net.width**-net.scaling, run.X.T @ run.X / n
    move = point - net.parameters
    hidden, output = move[: -net.width].reshape(-1, d), move[-net.width :]
    reach = abs(net.output).max() + scale * oracles.SCALE * eta * steps
    bending = 4 / 27**0.5 * max(reach, abs(point[-net.width :]).max()) * np.linalg.norm(moment, 2)
    constant = oracles.SCALE * max(2 * np.sqrt(np.trace(moment)), bending)
    spread = eta * (steps - 1) * (run.train_risk[0] - run.train_risk[steps])
    sizes = 1.25 * (spread + np.square(hidden).sum()) + spread**0.5 * np.linalg.norm(output) / 2
    sizes += interaction_by_force(hidden, output) / 2
    risk = oracles.row_losses(net, point, run.X, run.y, "log_cosh").mean()
    return risk + move @ move / (2 * eta * steps) + constant * scale * sizes, constant


@pytest.mark.parametrize("width", [4, 40])
@pytest.mark.parametrize("loss", oracles.LOSSES)
def test_the_bound_holds_at_every_step_and_the_true_risk_adds_the_gap(loss, width):
    run = trained(loss, 0.02, width=width)
    bounds = found(run)
    training, true = (bounds[name] for name in NAMES)
    assert training.applies
    assert true.applies
    assert all(hypothesis.status == "holds" for hypothesis in training.hypotheses)
    assert any(hypothesis.status == "assumed" for hypothesis in true.hypotheses)
    assert np.all(np.cumsum(run.train_risk[1:]) / np.arange(1, 9) <= training.curve[1:])
    assert not training.vacuous
    assert true.curve == pytest.approx(training.curve + bounds["weakly_convex_gap"].curve)


def test_the_value_is_the_least_of_the_stated_formula():
    run = trained()
    best = optimize.minimize(lambda point: stated_bound(run, point, 8)[0], run.model.parameters)
    bound = found(run)[NAMES[0]]
    assert bound.constants["converged"] == 1
    assert bound.value == pytest.approx(best.fun, rel=1e-7)
    assert bound.value < min(stated_bound(run, m.parameters, 8)[0] for m in run.checkpoint_models)


def test_a_comparator_is_a_candidate_and_enlarges_its_own_set():
    # This step is too large for the solver to be run, so the comparator competes with checkpoints.
    run = trained(step_size=5.0, steps=1, activation="tanh", seed=4)
    plain = found(run)[NAMES[0]]
    assert plain.applies_through == 0
    assert "converged" not in plain.constants
    best = optimize.minimize(lambda point: stated_bound(run, point, 1)[0], run.start.parameters)
    helped = found(run, comparator=run.start.with_parameters(best.x))[NAMES[0]]
    assert helped.value == pytest.approx(best.fun)
    assert helped.value < plain.value

    far = run.start.parameters + 50
    with np.errstate(over="ignore", invalid="ignore"):
        point = declared_point(run, run.start.with_parameters(far))
        weighed = module._Comparison(Setting(run))._weigh(point).named
    assert weighed["L_v"] == pytest.approx(abs(far[-4:]).max())
    assert weighed["C"] == pytest.approx(stated_bound(run, far, 1)[1])
    assert weighed["C"] > plain.constants["C"]
    with pytest.raises(sg.InputError, match="comparator"):
        found(run, comparator=network(2, 5, trained="both"))


def test_a_solver_that_stops_early_says_so(monkeypatch):
    run = trained()
    full = found(run)[NAMES[0]]
    monkeypatch.setattr(module, "_SOLVER_WORK", 1)
    early = found(run)[NAMES[0]]
    assert early.constants["converged"] == 0
    assert any("before converging" in hypothesis.detail for hypothesis in early.hypotheses)
    assert early.value >= full.value


@pytest.mark.parametrize(
    ("options", "through"),
    [
        ({"trained": "first"}, -1),
        ({"activation": "softplus"}, -1),
        ({"outputs": 2}, -1),
        ({"step_size": [0.1, 0.1, 0.05], "steps": 3}, 2),
        ({"step_size": [0.0, 0.0, 0.1], "steps": 3}, 2),
        ({"steps": 0}, 0),
    ],
)
def test_runs_outside_the_setting(options, through):
    run = trained(**options)
    for bound in (found(run)[name] for name in NAMES):
        assert bound.applies_through == through
        assert bound.curve[0] == (np.inf if through < 0 else run.train_risk[0])
        assert not np.isnan([*bound.curve, *bound.constants.values()]).any()


@pytest.mark.parametrize("width", [5, 30])
def test_the_penalty_has_the_gradient_of_its_value(width):
    net = network(3, width, trained="both")
    cost, move = penalty(net.layers, Charges(0.3, 0.5, 0.7, 1.1, 1.3), 0.9), net.parameters
    numerical = optimize.approx_fprime(move, lambda point: cost(point)[0], 1e-7)
    oracles.assert_close(cost(move)[1], numerical, 1e-5)


def minimised(run, charges, max_output):
    """Return the solver's parameters, and their risk plus charges with the exact K."""
    point = regularised_minimiser(run, run.steps, charges, max_output, run.start.parameters)
    hidden, output = point.model.hidden - run.start.hidden, point.model.output - run.start.output
    sizes = Sizes(np.sum(hidden**2), np.linalg.norm(output), interaction_by_force(hidden, output))
    return point.model.parameters, point.risk + charges.total(sizes)


def test_the_minimiser_keeps_to_its_box():
    run, charges = trained(), Charges(0.0, 1e-4, 1e-4, 1e-4, 1e-4)
    limit = abs(run.start.output).max()
    (free, _), (boxed, value) = (minimised(run, charges, size) for size in (100.0, limit))
    assert abs(boxed[-4:]).max() <= limit < abs(free[-4:]).max()
    assert value < run.train_risk[0]


def test_the_solver_leaves_the_corner_at_the_start():
    """Moving v costs too much here, so the best point moves the hidden weights alone."""
    run, charges = trained(), Charges(0.0, 0.1, 0.1, 10.0, 0.0)
    start, risk = run.start.parameters, oracles.risk_function(run.start, run.X, run.y, "log_cosh")

    def objective(move):
        return float(risk(oracles.tensor(start + np.pad(move, (0, 4))))) + 0.2 * move @ move

    best = optimize.minimize(objective, np.zeros(8)).fun
    gain = run.train_risk[0] - minimised(run, charges, 100.0)[1]
    assert gain == pytest.approx(run.train_risk[0] - best, rel=0.2)
