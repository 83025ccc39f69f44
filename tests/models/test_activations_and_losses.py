"""Values, derivatives and suprema of the scalar functions, against autograd."""

import math

import numpy as np
import oracles
import pytest
from oracles import assert_close

from stablegd.models.activations import ACTIVATIONS
from stablegd.models.losses import LOSSES, as_loss

GRID = np.concatenate([np.linspace(-8, 8, 32_001), [-30.0, 30.0]])


def assert_is_supremum(claimed, values):
    largest = np.abs(values).max()
    assert largest <= claimed * (1 + 1e-12)
    assert largest >= claimed * (1 - 1e-6)


def test_the_oracles_cover_every_activation_and_loss():
    assert set(oracles.ACTIVATIONS) == set(ACTIVATIONS)
    assert set(oracles.LOSSES) == set(LOSSES)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation_and_its_derivatives(name):
    phi = ACTIVATIONS[name]
    truth = oracles.derivatives(oracles.ACTIVATIONS[name], GRID, 2)
    for function, expected in zip((phi.value, phi.first, phi.second), truth, strict=True):
        assert_close(function(GRID), expected, 1e-14)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation_suprema_are_attained_and_never_exceeded(name):
    phi = ACTIVATIONS[name]
    value, *slopes = oracles.derivatives(oracles.ACTIVATIONS[name], GRID, 3)
    for claimed, values in zip((phi.max_first, phi.max_second, phi.max_third), slopes, strict=True):
        assert_is_supremum(claimed, values)
    if name in ("softplus", "gelu"):
        assert phi.max_value == math.inf
    else:
        assert_is_supremum(phi.max_value, value)


@pytest.mark.parametrize("target", [-1.0, 1.0])
@pytest.mark.parametrize("name", LOSSES)
def test_loss_and_its_derivatives(name, target):
    loss, f = as_loss(oracles.library_loss(name)), GRID[:, None]
    y = np.full_like(f, target)
    value, first, second = oracles.derivatives(lambda z: oracles.LOSSES[name](z, target), GRID, 2)
    assert_close(loss.value(f, y), value, 1e-14)
    assert_close(loss.first(f, y)[:, 0], first, 1e-14)
    assert_close(loss.second_product(f, y, np.full_like(f, 3))[:, 0], 3 * second, 1e-14)


@pytest.mark.parametrize("name", LOSSES)
def test_loss_suprema_are_attained_and_never_exceeded(name):
    # The pseudo-Huber slope nears its supremum only far out, where cosh would overflow.
    grid = np.append(GRID, 1e4) if name == "pseudo_huber" else GRID
    _, *slopes = oracles.derivatives(lambda z: oracles.LOSSES[name](z, 1.0), grid, 3)
    suprema = as_loss(oracles.library_loss(name)).suprema
    assert math.isinf(suprema[0]) == (name == "squared")
    for claimed, values in zip(suprema, slopes, strict=True):
        if math.isfinite(claimed):
            assert_is_supremum(claimed, values)


@pytest.mark.parametrize("name", ["pseudo_huber", "log_cosh"])
def test_robust_losses_keep_their_digits_at_tiny_and_huge_errors(name):
    errors = np.array([[1e-12], [-1e200]])
    values = as_loss(oracles.library_loss(name)).value(errors, np.zeros_like(errors))
    np.testing.assert_allclose(values, [0.5e-24, oracles.SCALE * 1e200], rtol=1e-13)


def test_logistic_loss_at_extreme_margins():
    values = as_loss("logistic").value(np.array([[-1e4], [100.0]]), np.ones((2, 1)))
    np.testing.assert_allclose(values, [1e4, math.exp(-100)], rtol=1e-13)


@pytest.mark.parametrize("labels", [[0, 1, 0], [-1, 1, -1], [False, True, False]])
def test_logistic_labels_become_signs(labels):
    assert as_loss("logistic").targets(labels, 3, 1).tolist() == [[-1], [1], [-1]]


@pytest.mark.parametrize("spelling", ["log-cosh", "LogCosh", "log_cosh"])
def test_a_loss_is_found_under_any_spelling(spelling):
    assert as_loss(spelling) is LOSSES["log_cosh"]
