"""Plans are checked against the hypotheses that `bounds` judges on real runs."""

import numpy as np
import pytest

import stablegd as sg
from stablegd.theory.shallow.conditions import Plan

X = np.random.default_rng(0).uniform(-0.5, 0.5, (16, 2))
Y = np.sin(3 * X[:, 0])


def theorem_applies(activation, width, steps, step_size):
    net = sg.TwoLayerNet.random(2, width, activation=activation)
    run = sg.train(net, X, Y, step_size=step_size, steps=steps)
    found = sg.bounds(run, max_input_norm=1.5, max_target=2)
    return next(bound for bound in found if bound.name == "shallow_gap").applies


@pytest.mark.parametrize("activation", ["tanh", "sigmoid", "gelu"])
def test_each_answer_is_the_last_at_which_the_theorem_applies(activation):
    plan = Plan(1.5, 2, activation)
    step, steps = plan.largest_step(400), plan.steps_for(400)
    assert theorem_applies(activation, 400, steps, step)
    assert not theorem_applies(activation, 400, steps + 1, step)
    assert not theorem_applies(activation, 400, 1, 1.001 * step)
    for wanted in (1, 20):
        width = plan.width_for(wanted, step)
        assert theorem_applies(activation, width, wanted, step)
        assert not theorem_applies(activation, width - 2, wanted, step)
    width = plan.width_for(20)
    assert plan.steps_for(width - 2) < 20 <= plan.steps_for(width)


def test_the_width_is_the_closed_form_when_the_step_is_small():
    needed = 18 * (0.01 * 5000) ** 2 * 1.5**4 * (16 / 27) * 2**2 / 2
    assert 0 <= Plan(1.5, 2).width_for(5000, 0.01) - needed <= 2.001


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Plan(0, 1), "max_input_norm"),
        (lambda: Plan(1e200, 1), "Scale the data"),
        (lambda: Plan(1, 1, "relu"), "Choose one of"),
        (lambda: Plan(1, 1).steps_for(100, 0.5), "not safe at width 100"),
        (lambda: Plan(1, 1).width_for(10, 0.6), "No width allows"),
    ],
)
def test_bad_plans_say_why(call, message):
    with pytest.raises(sg.InputError, match=message):
        call()


@pytest.mark.parametrize(
    ("step_size", "steps", "expected"),
    [(0.1, 99, 40), (0.1, 40, 40), (0.3, 99, 13), (lambda t: 1 / (t + 1), 99, 30)],
)
def test_the_stopping_rule_ends_at_the_last_step_within_the_horizon(step_size, steps, expected):
    net = sg.TwoLayerNet.random(2, 8)
    run = sg.train(net, X, Y, step_size=step_size, steps=steps, stop_exponent=0.5)
    assert (run.steps, run.stop_reason, run.checkpoints[-1]) == (
        expected,
        "horizon reached",
        expected,
    )
    plain = sg.train(net, X, Y, step_size=step_size, steps=expected)
    np.testing.assert_array_equal(run.model.hidden, plain.model.hidden)


def test_too_few_steps_for_the_stopping_rule_are_reported():
    net = sg.TwoLayerNet.random(2, 8)
    with pytest.warns(RuntimeWarning, match="Allow more steps"):
        assert sg.train(net, X, Y, step_size=0.1, steps=39, stop_exponent=0.5).steps == 39
    with pytest.warns(RuntimeWarning, match="no step is taken"):
        assert sg.train(net, X, Y, step_size=4.1, stop_exponent=0.5).steps == 0
    with pytest.raises(sg.InputError, match="up to 1"):
        sg.train(net, X, Y, stop_exponent=2)
