import math

import numpy as np
import oracles
import pytest
from oracles import assert_close
from scipy import integrate

import stablegd as sg
from stablegd.base import arrays, memory
from stablegd.spectrum import limit
from stablegd.spectrum.limit import limit_kernel
from stablegd.spectrum.tangent import tangent_kernel

# Among them are a repeat, an opposite and the origin.
ROWS = np.array([[1, 0], [0.3, -0.8], [-0.1, 0.2], [0.3, -0.8], [-0.6, 1.6], [0, 0]])


def slope(activation, points):
    return oracles.derivatives(oracles.ACTIVATIONS[activation], points, 1)[1]


def by_gauss_hermite(activation, scale):
    nodes, weights = np.polynomial.hermite_e.hermegauss(150)
    slopes = slope(activation, scale * ROWS @ np.stack(np.meshgrid(nodes, nodes)).reshape(2, -1))
    shares = np.outer(weights, weights).ravel() / weights.sum() ** 2
    return ROWS @ ROWS.T * ((slopes * shares) @ slopes.T)


@pytest.mark.parametrize("activation", oracles.ACTIVATIONS)
def test_it_matches_a_double_sum_over_the_weights(activation, monkeypatch):
    expected = by_gauss_hermite(activation, 0.6)
    found = limit_kernel(ROWS, activation, weight_scale=0.6)
    assert_close(found.matrix, expected, 1e-11)
    assert found.converged
    assert (found.error == 0) == (activation in ("erf", "gelu"))
    assert np.array_equal(found.matrix, found.matrix.T)
    monkeypatch.setattr(arrays, "_CHUNK_ELEMENTS", 32 * 6 * 4)
    assert_close(limit_kernel(ROWS, activation, weight_scale=0.6).matrix, expected, 1e-11)


@pytest.mark.parametrize("activation", ["tanh", "sigmoid", "erf"])
@pytest.mark.parametrize("norm", [4.0, 1e3, 1e8])
def test_long_inputs_lose_no_accuracy(activation, norm):
    z = np.linspace(-30, 30, 1201)
    density = np.exp(-((z / norm) ** 2) / 2) / (norm * math.sqrt(math.tau))
    expected = norm**2 * integrate.trapezoid(slope(activation, z) ** 2 * density, z)
    assert_close(limit_kernel([norm], activation).matrix, [[expected]], 1e-12)


def test_a_wide_network_approaches_it():
    wide = tangent_kernel(sg.TwoLayerNet.random(2, width=100_000), ROWS)
    assert_close(wide, limit_kernel(ROWS).matrix, 0.02)


def test_too_few_nodes_are_reported_with_an_error_that_covers_the_truth(monkeypatch):
    monkeypatch.setattr(limit, "_NODE_COUNTS", (1, 2))
    with pytest.warns(sg.ConvergenceWarning, match="not converged"):
        found = limit_kernel(ROWS, weight_scale=0.6)
    assert not found.converged
    assert 1e-6 < np.linalg.norm(found.matrix - by_gauss_hermite("tanh", 0.6), 2) < found.error


def test_bad_input_is_refused(monkeypatch):
    for X, options, message in [
        (ROWS, {"activation": "relu"}, "Unknown activation"),
        (ROWS, {"weight_scale": 0}, "weight_scale"),
        (np.empty((0, 2)), {}, "shape"),
        (np.ones((2, 2, 2)), {}, "shape"),
        ([[np.nan]], {}, "NaN"),
        (1e200 * ROWS, {}, "overflows"),
    ]:
        with pytest.raises(sg.InputError, match=message):
            limit_kernel(X, **options)
    monkeypatch.setattr(memory, "available_bytes", lambda: 1 << 20)
    with pytest.raises(sg.TooLargeError, match="fewer rows"):
        limit_kernel(np.ones((3000, 2)))
