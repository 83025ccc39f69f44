"""Step sizes, checkpoints, early stopping, progress and models from outside the library."""

import numpy as np
import oracles
import pytest
from oracles import ACTIVATIONS, LOSSES, TRAINED, Product, assert_close, network, sample

import stablegd as sg
from stablegd.models.losses import as_loss
from stablegd.training.steps import learning_step_size

X, Y = sample(12, 3)
NET = sg.TwoLayerNet.random(3, 10, trained="both")


@pytest.mark.parametrize("schedule", [lambda step: 1 / (2 + step), 1 / np.arange(2, 50)])
def test_a_schedule_is_a_function_or_a_long_enough_sequence(schedule):
    run, sizes = sg.train(NET, X, Y, step_size=schedule, steps=4), [1 / 2, 1 / 3, 1 / 4, 1 / 5]
    assert run.step_sizes.tolist() == sizes
    assert_close(run.model.parameters, oracles.descend(NET, X, Y, "squared", sizes)[-1])


@pytest.mark.parametrize(
    ("requested", "expected"),
    [(None, [0, 1, 2, 4, 8, 11]), ([], [0, 11]), (np.array([7, 3, 3, 99]), [0, 3, 7, 11])],
)
def test_checkpoints(requested, expected):
    assert sg.train(NET, X, Y, steps=11, checkpoints=requested).checkpoints.tolist() == expected


def test_zero_steps_measure_the_start():
    run = sg.train(NET, X, Y, steps=0, neighbours=sg.LeaveOneOut())
    assert_close(run.train_risk, [np.mean(Y**2) / 2])
    assert_close(run.held_out_risk, run.train_risk)
    assert (run.steps, run.best_step, run.stability.tolist()) == (0, 0, [0])


def test_what_needs_neighbours_is_none_without_them():
    run = sg.train(NET, X, Y, steps=2)
    for name in ("best_step", "best_model", "held_out_risk", "gap", "stability", "test_risk"):
        assert getattr(run, name) is None
    lone = sg.train(NET, X, Y, steps=2, neighbours=sg.LeaveOneOut([3]))
    assert lone.stability is None
    assert lone.mean_squared_distance[-1] > 0


def test_largest_slope_is_the_largest_error_for_the_squared_loss():
    run = sg.train(NET, X, Y, step_size=0.5, steps=4)
    path = oracles.descend(NET, X, Y, "squared", run.step_sizes)
    errors = [np.abs(oracles.predictions(NET, w, X)[:, 0] - Y).max() for w in path]
    assert_close(run.largest_slope, errors)


@pytest.mark.parametrize("patience", [1, 3, 10])
def test_patience_stops_at_the_first_step_where_it_runs_out(patience):
    whole = sg.train(NET, X, Y, "squared", 1.0, 200, sg.KFold(3))
    stop = next(t for t in range(201) if t - np.argmin(whole.held_out_risk[: t + 1]) == patience)
    run = sg.train(NET, X, Y, "squared", 1.0, 200, sg.KFold(3), patience=patience)
    assert (run.steps, run.best_step) == (stop, stop - patience)
    assert run.stop_reason == "no improvement"
    assert run.checkpoints[-1] == stop
    assert len(run.mean_squared_distance) == len(run.checkpoints)
    assert np.array_equal(run.held_out_risk, whole.held_out_risk[: stop + 1])
    path = oracles.descend(NET, X, Y, "squared", run.step_sizes)
    assert_close(run.model.parameters, path[-1])
    assert_close(run.best_model.parameters, path[run.best_step])


def test_patience_lets_an_improving_run_finish():
    run = sg.train(sg.LinearModel.zeros(3), X, X[:, 0], "squared", 0.1, 20, sg.KFold(3), patience=1)
    assert (run.steps, run.best_step, run.stop_reason) == (20, 20, "completed")


def test_progress_rises_to_the_last_step():
    calls = []
    sg.train(NET, X, Y, steps=9, progress=lambda *call: calls.append(call))
    assert len(calls) > 1
    assert calls == sorted(set(calls))
    assert calls[-1] == (9, 9)


@pytest.mark.parametrize("trained", TRAINED)
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_default_step_is_half_the_inverse_smoothness(activation, loss, trained):
    net = sg.TwoLayerNet.random(3, 8, activation=activation, trained=trained)
    run = sg.train(net, *sample(12, 3, loss), oracles.library_loss(loss), steps=15)
    bounds = oracles.named_bounds(run)
    conditions = [
        hypothesis.status
        for bound in bounds.values()
        for hypothesis in bound.hypotheses
        if hypothesis.statement.startswith("The step is small")
    ]
    assert set(conditions) == {"holds"}
    assert np.all(np.diff(run.train_risk) < 0)
    shallow = (loss, trained) == ("squared", "first")
    constant = bounds["shallow_gap"].constants["rho"] if shallow else None
    assert run.step_sizes[0] * (constant or bounds["smoothness_constant"].value) == pytest.approx(
        0.5
    )


def test_the_default_step_allows_for_replacements_but_not_for_test_rows():
    model, far = sg.LinearModel.zeros(1), ([10.0], [1.0])
    assert sg.train(model, [1, 2], [1, 1], test=far).step_sizes[0] == 1 / 8
    assert sg.train(model, [1, 2], [1, 1], neighbours=sg.ReplaceOne(*far)).step_sizes[0] == 1 / 200


@pytest.mark.parametrize("trained", TRAINED)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_rounding_noise_at_a_perfect_fit_is_not_called_a_rising_risk(activation, dtype, trained):
    for seed in range(4):
        net = network(3, 50, activation, trained, scaling=0.5, seed=seed)
        run = sg.train(net, 30 * X, net.predict(30 * X), steps=20, dtype=dtype)
        assert run.train_risk.max() < 1e-8


def test_inputs_of_zero_leave_the_model_alone():
    net, zeros = sg.TwoLayerNet.random(3, 4), np.zeros_like(X)
    for step_size in (None, learning_step_size(net, as_loss("squared"), zeros)):
        run = sg.train(net, zeros, Y, step_size=step_size, steps=3)
        assert np.array_equal(run.model.hidden, net.hidden)


@pytest.mark.parametrize(("loss", "factor"), [("squared", 1), ("logistic", 4)])
def test_the_learning_step_inverts_the_inputs_second_moment(loss, factor):
    step_size = learning_step_size(sg.TwoLayerNet.random(3, 4), as_loss(loss), X)
    assert step_size == pytest.approx(factor * len(X) / np.linalg.norm(X, 2) ** 2)


def test_a_users_model_trains_with_neighbours():
    x, y = np.array([1.0, 2.0, -1.0]), np.array([2.0, 3.0, -1.0])

    def refit(rows):
        a, b = 1.0, 0.5
        for _ in range(7):
            pull = 0.1 * (a * b * x[rows] - y[rows]) @ x[rows] / 3
            a, b = a - pull * b, b - pull * a
        return np.array([a, b])

    run = sg.train(Product(1.0, 0.5), x, y, "squared", 0.1, 7, sg.LeaveOneOut())
    full, others = refit([0, 1, 2]), np.array([refit([1, 2]), refit([0, 2]), refit([0, 1])])
    assert_close([run.model.a, run.model.b], full)
    assert_close(run.held_out_risk[-1], np.mean((others.prod(axis=1) * x - y) ** 2) / 2)
    assert_close(run.mean_squared_distance[-1], np.square(others - full).sum() / 3)
    assert run.spectral_stability is None
