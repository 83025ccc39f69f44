"""Awkward data and steps that are too large."""

import pickle

import numpy as np
import pytest
from oracles import Product, network, sample

import stablegd as sg


@pytest.mark.parametrize("flat_output", [True, False])
@pytest.mark.parametrize("flat_target", [True, False])
def test_a_column_and_a_vector_never_broadcast(flat_target, flat_output):
    net, (X, y) = network(3, 4), sample(6, 3)
    expected = sg.train(net, X, y, steps=3, neighbours=sg.LeaveOneOut())
    if not flat_output:
        net = sg.TwoLayerNet(net.hidden, net.output[:, None], scaling=net.scaling)
    run = sg.train(net, X, y if flat_target else y[:, None], steps=3, neighbours=sg.LeaveOneOut())
    assert np.array_equal(run.held_out_risk, expected.held_out_risk)
    assert run.held_out_predictions.shape == net.predict(X).shape


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


LAYOUTS = {
    "integer": lambda array: array.astype(np.int16),
    "float32": lambda array: array.astype(np.float32),
    "big-endian": lambda array: array.astype(">f8"),
    "read-only": read_only,
    "Fortran": np.asfortranarray,
    "strided": lambda array: np.repeat(array, 2, axis=-1)[..., ::2],
    "list": lambda array: array.tolist(),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_array_layout_gives_the_same_run_and_is_left_unchanged(layout):
    table = np.random.default_rng(0).integers(-3, 4, (9, 4)).astype(float)
    net, X, y = network(3, 5), table[:, :3].copy(), table[:, 3].copy()
    given = LAYOUTS[layout](X.copy()), LAYOUTS[layout](y.copy())
    run, expected = (sg.train(net, *data, neighbours=sg.KFold(3)) for data in (given, (X, y)))
    assert np.array_equal(run.held_out_risk, expected.held_out_risk)
    assert sg.curvature(net, *given) == sg.curvature(net, X, y)
    np.testing.assert_equal(given, (X, y))


def test_a_run_keeps_its_own_copy_of_the_data():
    (X, y), sizes = sample(5, 2), np.full(2, 0.1)
    run = sg.train(network(2, 3), X, y, step_size=sizes, steps=2)
    X[:], y[:], sizes[:] = 0, 0, 0
    np.testing.assert_equal((run.X, run.y, run.step_sizes), (*sample(5, 2), [0.1, 0.1]))


def test_doubled_noise_is_not_learnt_under_folds():
    generator = np.random.default_rng(0)
    X, y = np.tile(generator.normal(size=(20, 50)), (2, 1)), np.tile(generator.normal(size=20), 2)
    folds, single = (
        sg.train(sg.LinearModel.zeros(50), X, y, "squared", 0.2, 100, scheme).held_out_risk
        for scheme in (sg.KFold(5), sg.LeaveOneOut())
    )
    assert folds.min() > 0.7 * folds[0]
    assert single.min() < 0.01 * single[0]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("neighbours", [None, sg.LeaveOneOut()])
def test_divergence_names_the_step_and_a_step_size_that_works(neighbours, dtype):
    model, x, y = sg.LinearModel.zeros(1), [10, 20], [1, 2]
    # Each step multiplies the risk by 249², which passes 1e8 at the second.
    with pytest.raises(sg.DivergenceError, match=r"at step 2:.*safe step size is 0.00125") as info:
        sg.train(model, x, y, "squared", 1.0, 500, neighbours, dtype=dtype)
    error = pickle.loads(pickle.dumps(info.value))
    assert error.step == 2
    run = sg.train(model, x, y, "squared", error.safe_step_size, 100)
    assert run.model.coefficients[0] == pytest.approx(0.1)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("step_size", [50.0, 1e300])
@pytest.mark.parametrize("model", [network(2, 5, "gelu", "both"), sg.LinearModel.zeros(2)])
def test_overflow_is_a_divergence_and_never_a_best_step(model, step_size, dtype):
    with pytest.raises(sg.DivergenceError) as info:
        sg.train(model, *sample(8, 2), "squared", step_size, 200, sg.KFold(2), dtype=dtype)
    assert 1 <= info.value.step < 10


def test_a_neighbour_that_diverges_alone_is_caught():
    scheme = sg.ReplaceOne([100.0], [1.0])
    with pytest.raises(sg.DivergenceError):
        sg.train(sg.LinearModel.zeros(1), [1, 1], [1, 2], "squared", 0.5, 50, scheme)


def test_a_users_model_is_offered_a_step_from_its_curvature():
    with pytest.raises(sg.DivergenceError) as info:
        sg.train(Product(1.0, 1.0), [1.0], [3.0], step_size=10.0)
    assert info.value.safe_step_size == pytest.approx(0.5 / 2)


def test_a_risk_that_rose_without_diverging_is_warned_of():
    with pytest.warns(RuntimeWarning, match="rose from 0.5 to 2.*safe one is 0.5"):
        sg.train(sg.LinearModel.zeros(1), [1.0], [1.0], step_size=3.0, steps=1)


@pytest.mark.parametrize("trained", ["first", "both"])
@pytest.mark.parametrize("size", [1e-120, 1e120])
def test_inputs_of_extreme_size_get_a_step_and_bounds(size, trained):
    net, (X, y) = sg.TwoLayerNet.random(2, 4, trained=trained), sample(5, 2)
    run = sg.train(net, size * X, y, steps=3)
    assert 0 < run.step_sizes[0] < np.inf
    assert not any(np.isnan(bound.curve).any() for bound in sg.bounds(run))
