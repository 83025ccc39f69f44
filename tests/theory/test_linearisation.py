import numpy as np
import oracles
import pytest
from oracles import assert_close

import stablegd as sg
from stablegd.theory.shallow.linearisation import interpolant, linearise

NETWORKS = [
    oracles.network(3, 9),
    oracles.network(3, 9, "gelu", "both"),
    oracles.network(3, 9, "erf", outputs=2),
    oracles.network(3, 9, "softplus", "both", outputs=2),
]


@pytest.mark.parametrize("start", NETWORKS)
@pytest.mark.parametrize("size", [0.01, 1.0])
def test_the_expansion_matches_autograd_and_its_remainder_is_bounded(start, size):
    X, w = 3 * oracles.sample(12, 3)[0], start.parameters
    move = size * np.random.default_rng(0).standard_normal(w.size)
    found = linearise(start, start.with_parameters(w + move), X)
    shape = start.predict(X).shape
    linear = oracles.predictions(start, w, X).ravel() + oracles.jacobian(start, X) @ move
    remainder = oracles.predictions(start, w + move, X).ravel() - linear
    assert_close(found.predictions, linear.reshape(shape))
    assert_close(found.remainder, remainder.reshape(shape))
    assert found.bound.shape == shape
    assert 0.01 < np.max(np.abs(found.remainder) / found.bound) <= 1


def test_a_linear_model_has_no_remainder_and_an_unknown_one_has_no_bound():
    linear = linearise(sg.LinearModel([1.0]), sg.LinearModel([3.0]), [[2.0]])
    assert (linear.predictions.item(), linear.remainder.item(), linear.bound.item()) == (6, 0, 0)
    product = linearise(oracles.Product(1, 1), oracles.Product(3, 4), [[2.0]])
    assert (product.remainder.item(), product.bound.item()) == (2 * 3 * 2, np.inf)


def test_two_different_models_are_refused():
    start = oracles.network(3, 9)
    for other in (
        oracles.network(3, 8),
        oracles.network(3, 9, "erf"),
        oracles.network(3, 9, seed=5),
        sg.LinearModel.zeros(3),
    ):
        with pytest.raises(sg.InputError, match="two points of one run"):
            linearise(start, other, np.ones((1, 3)))


@pytest.mark.parametrize("net", [*NETWORKS, sg.LinearModel(np.ones(3))])
def test_the_interpolant_is_the_least_squares_move(net):
    X, y = oracles.sample(3 if isinstance(net, sg.LinearModel) else 5, 3, outputs=net.n_outputs)
    jacobian, found = oracles.jacobian(net, X), interpolant(net, X, y)
    move = np.linalg.lstsq(jacobian, (y - net.predict(X)).ravel())[0]
    assert_close(found.model.parameters - net.parameters, move)
    assert_close(found.squared_distance, move @ move)
    assert_close(found.smallest_eigenvalue, np.linalg.svd(jacobian).S[-1] ** 2)
    assert_close(linearise(net, found.model, X).predictions, y)


@pytest.mark.parametrize(
    ("X", "message"),
    [
        ([1.0, 2.0, 1.0], "Rows 0 and 2 have the same inputs"),
        (np.arange(1.0, 10.0), "9 targets and only 8 parameters"),
        ([1.0, 0.0], "Only 1 of its 2 eigenvalues"),
        ([1.0, -1.0], "Only 1 of its 2 eigenvalues"),
        ([1.0, 1.0 + 1e-9], "Only 1 of its 2 eigenvalues"),
    ],
)
def test_a_singular_kernel_is_refused_with_its_cause(X, message):
    with pytest.raises(sg.InputError, match=f"singular.*{message}"):
        interpolant(sg.TwoLayerNet.random(1, width=8), X, np.arange(len(X)))
