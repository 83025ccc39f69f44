"""The closed-form derivatives of the models, against autograd."""

import dataclasses

import numpy as np
import oracles
import pytest
from oracles import ACTIVATIONS, LOSSES, TRAINED, assert_close, library_loss, network, sample

import stablegd as sg
from stablegd.base import arrays

# With 3 inputs, 7 rows take the residual part through φ″, and 40 rows through its blocks.
ROWS = [7, 40]


def assert_matches_autograd(model, X, y, loss, weights=None):
    generator, w = np.random.default_rng(2), oracles.weights_of(model)
    direction, coefficients = generator.standard_normal(len(w)), generator.standard_normal(y.shape)
    jacobian = oracles.jacobian(model, X)
    arguments = X, y, library_loss(loss), weights
    risk = oracles.risk_function(model, X, y, loss, weights)
    pairs = [
        (model.parameters, w),
        (model.predict(X), oracles.predictions(model, w, X).reshape(y.shape)),
        (model.jacobian_product(X, direction), (jacobian @ direction).reshape(y.shape)),
        (model.jacobian_transpose_product(X, coefficients), coefficients.ravel() @ jacobian),
        (model.gradient(*arguments), oracles.gradient(risk, w)),
        (model.hessian_operator(*arguments)(direction), oracles.dense_hessian(risk, w) @ direction),
    ]
    for actual, expected in pairs:
        assert_close(actual, expected, 1e-12)


@pytest.mark.parametrize("trained", TRAINED)
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_network_derivatives(activation, loss, trained):
    assert_matches_autograd(network(3, 4, activation, trained), *sample(17, 3, loss), loss)


@pytest.mark.parametrize("trained", TRAINED)
@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize("n", ROWS)
def test_network_derivatives_with_row_weights_and_several_outputs(n, outputs, trained):
    net, weights = network(3, 5, "gelu", trained, outputs), np.linspace(0, 1, n)
    assert_matches_autograd(net, *sample(n, 3, outputs=outputs), "log_cosh", weights)


@pytest.mark.parametrize("outputs", [1, 2])
@pytest.mark.parametrize("loss", LOSSES)
def test_linear_model_derivatives(loss, outputs):
    model = sg.LinearModel(np.random.default_rng(0).normal(size=4 if outputs == 1 else (4, 2)))
    assert_matches_autograd(model, *sample(9, 4, loss, outputs), loss, np.linspace(0, 1, 9))


def smallest_residual_eigenvalue(net, X, y):
    """For the squared loss the Gauss-Newton part is JᵀJ/n, and the residual part is the rest."""
    jacobian = oracles.jacobian(net, X)
    return np.linalg.eigvalsh(oracles.hessian(net, X, y) - jacobian.T @ jacobian / len(X))[0]


@pytest.mark.parametrize("trained", TRAINED)
@pytest.mark.parametrize("outputs", [1, 2])
@pytest.mark.parametrize(("n", "d"), [(12, 3), (4, 4), (3, 7), (1, 2)])
def test_curvature_floor_is_the_residual_parts_smallest_eigenvalue(n, d, outputs, trained):
    net, (X, y) = network(d, 5, "erf", trained, outputs), sample(n, d, outputs=outputs)
    expected = smallest_residual_eigenvalue(net, X, y)
    assert net.curvature_floor(X, y) == pytest.approx(expected, abs=1e-13)


def test_curvature_floor_counts_the_directions_that_no_row_reaches():
    net = sg.TwoLayerNet([[0.0, 0.0]], [1.0], "softplus")
    assert net.curvature_floor([[1.0, 0.0]], [-5.0]) == 0
    assert net.curvature_floor([[1.0, 0.0], [0.0, 1.0]], [-5.0, -5.0]) == pytest.approx(
        (5 + np.log(2)) / 8
    )


@pytest.mark.parametrize("trained", TRAINED)
@pytest.mark.parametrize("n", ROWS)
def test_small_chunks_change_nothing(n, trained, monkeypatch):
    monkeypatch.setattr(arrays, "_CHUNK_ELEMENTS", 20)
    net, (X, y) = network(3, 5, "tanh", trained, 2), sample(n, 3, outputs=2)
    assert_matches_autograd(net, X, y, "squared")
    assert_close(net.curvature_floor(X, y), smallest_residual_eigenvalue(net, X, y), 1e-12)


@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_random_network_starts_at_zero(activation, outputs):
    net = sg.TwoLayerNet.random(4, 10, activation=activation, n_outputs=outputs)
    assert np.abs(net.predict(sample(20, 4)[0])).max() < 1e-14
    assert np.all(np.abs(net.output) == 1)
    assert net.prediction_bound(100.0) == 0


def test_the_seed_decides_a_random_network():
    first, again, other = (sg.TwoLayerNet.random(3, 8, seed) for seed in (5, 5, 6))
    assert np.array_equal(first.hidden, again.hidden)
    assert np.array_equal(first.output, again.output)
    assert not np.array_equal(first.hidden, other.hidden)


def test_a_network_is_immutable():
    hidden = np.ones((2, 3))
    net = sg.TwoLayerNet(hidden, [1.0, 2.0])
    hidden[0, 0] = 9
    moved = net.with_parameters(np.zeros(6))
    assert np.all(net.hidden == 1)
    assert moved.output.tolist() == [1, 2]
    with pytest.raises(ValueError, match="read-only"):
        net.hidden[0, 0] = 9
    with pytest.raises(dataclasses.FrozenInstanceError):
        net.scaling = 1.0
