"""The models' constants must cover the derivatives that autograd finds."""

import numpy as np
import oracles
import pytest
from hypothesis import given, settings, strategies as st
from oracles import ACTIVATIONS, LOSSES, TRAINED, library_loss, network, sample

import stablegd as sg
from stablegd.models.losses import as_loss
from stablegd.models.smoothness import Support, smoothness, top_second_moment
from stablegd.training.steps import safe_step_size

SLACK = 1 + 1e-10


@pytest.mark.parametrize("trained", TRAINED)
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_constants_cover_one_rows_loss_along_a_run(activation, loss, trained):
    net, (X, y) = network(2, 2, activation, trained), sample(3, 2, loss)
    support, function = Support.of_sample(net, X, y[:, None]), as_loss(library_loss(loss))
    # Only the squared loss needs a small step for its constants to hold.
    step_size = 2 * safe_step_size(net, function, support, 6) if loss == "squared" else 0.8
    constants = smoothness(net, function, support, step_size * np.arange(7))
    path = oracles.descend(net, X, y, loss, [step_size] * 6)
    for row in range(3):
        risk = oracles.risk_function(net, X[[row]], y[[row]], loss)
        for step in (1, 6):
            w, before = path[step], path[step - 1]
            hessian = oracles.dense_hessian(risk, w)
            change = np.linalg.norm(hessian - oracles.dense_hessian(risk, before), 2)
            assert np.linalg.norm(oracles.gradient(risk, w)) <= constants.lipschitz[step] * SLACK
            assert np.linalg.norm(hessian, 2) <= constants.smoothness[step] * SLACK
            assert -np.linalg.eigvalsh(hessian)[0] <= constants.weak_convexity[step] * SLACK
            assert change <= constants.hessian_lipschitz[step] * np.linalg.norm(w - before) * SLACK


@pytest.mark.parametrize("activation", ["softplus", "gelu"])
def test_unbounded_activations_grow_nearly_as_fast_as_the_bound_allows(activation):
    """One neuron chasing a distant target feels the full slope, so both weights grow as e^t."""
    net, x, steps = sg.TwoLayerNet([[4.0]], [3.0], activation, trained="both"), 1.5, 200
    run = sg.train(net, [x], [1e9], sg.PseudoHuber(1.0), 1 / steps, steps, checkpoints=range(steps))
    bound = net.derivative_bounds(x, np.arange(steps + 1) / steps).first
    actual = np.array([np.linalg.norm(oracles.jacobian(m, [[x]])) for m in run.checkpoint_models])
    assert actual[-1] > 4 * actual[0]
    assert np.all(actual <= bound * SLACK)
    assert np.all(actual >= 0.7 * bound)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_first_layer_bounds_are_attained_by_equal_neurons(activation):
    x, width, grid = 1.7, 9, np.linspace(-20, 20, 80_001)
    net = sg.TwoLayerNet(np.ones((width, 1)), np.full(width, 2.0), activation, 0.75)
    _, *slopes = oracles.derivatives(lambda w: 2 * ACTIVATIONS[activation](w * x), grid, 3)
    expected = np.abs(slopes).max(axis=1) * [np.sqrt(width), 1, 1] / width**0.75
    oracles.assert_close(np.ravel(net.derivative_bounds(x, np.zeros(1))), expected, 1e-6)


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(
    activation=st.sampled_from(list(ACTIVATIONS)),
    width=st.integers(1, 6),
    outputs=st.integers(1, 3),
    radius=st.floats(0.01, 30),
    seed=st.integers(0, 1000),
)
def test_prediction_bound_covers_the_sphere(activation, width, outputs, radius, seed):
    net = network(2, width, activation, outputs=outputs, seed=seed)
    angles = np.linspace(0, 2 * np.pi, 200)
    X = radius * np.column_stack([np.cos(angles), np.sin(angles)])
    largest = np.linalg.norm(oracles.predictions(net, net.parameters, X), axis=1).max()
    assert largest <= net.prediction_bound(radius) * SLACK


def test_prediction_bound_is_tight_in_the_linear_and_the_saturated_regime():
    net = sg.TwoLayerNet([[3.0, 4.0]] * 4, [1.0] * 4)
    assert net.prediction_bound(1e-6) == pytest.approx(2 * 5e-6)
    assert net.prediction_bound(1e6) == pytest.approx(2)
    assert sg.LinearModel([3.0, 4.0]).prediction_bound(2.0) == pytest.approx(10)


@pytest.mark.parametrize(("n", "d"), [(9, 3), (3, 9)])
def test_top_second_moment(n, d):
    X, _ = sample(n, d)
    assert top_second_moment(X) == pytest.approx(np.linalg.norm(X, 2) ** 2 / n)
