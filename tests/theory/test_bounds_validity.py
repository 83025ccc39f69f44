"""Wherever a bound applies, the quantity that it bounds must respect it."""

from itertools import product
from math import comb

import numpy as np
import oracles
import pytest
from hypothesis import given, settings, strategies as st
from oracles import ACTIVATIONS, LOSSES, TRAINED, library_loss, named_bounds, sample

import stablegd as sg

SLACK = 1e-10


def unpaired(d, width, activation, trained, seed=0):
    """Return a network with the papers' output weights, which does not start at f = 0."""
    net = oracles.network(d, width, seed=seed)
    return sg.TwoLayerNet(net.hidden, np.sign(net.output), activation, 0.5, trained)


@pytest.mark.parametrize("trained", TRAINED)
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_eigenvalue_bounds_at_every_step(activation, loss, trained):
    net, (X, y) = unpaired(2, 3, activation, trained), sample(4, 2, loss)
    step_size = None if loss == "squared" else 0.4
    run = sg.train(net, 2 * X, y, library_loss(loss), step_size, 5, checkpoints=[])
    risk = oracles.risk_function(net, 2 * X, y, loss)
    path = oracles.descend(net, 2 * X, y, loss, run.step_sizes)
    spectra = np.linalg.eigvalsh([oracles.dense_hessian(risk, w) for w in path])
    bounds = [b for b in sg.bounds(run) if b.quantity.endswith("eigenvalue") and b.applies]
    assert len(bounds) == (5 if (loss, trained) == ("squared", "first") else 3)
    for bound in bounds:
        if bound.side == "lower":
            assert np.all(bound.curve <= spectra[:, 0] + SLACK), bound
        else:
            assert np.all(bound.curve >= spectra[:, -1] - SLACK), bound


def test_the_smallest_eigenvalue_bounds_are_attained():
    """Two opposed neurons at the sharpest bend of tanh leave one direction purely residual."""
    x, bend = 3.0, np.arctanh(3**-0.5)
    net = sg.TwoLayerNet([[bend / x], [-bend / x]], [1.0, -1.0])
    bounds = named_bounds(sg.train(net, [x], [-4.0], steps=0))
    smallest, _ = oracles.eigenvalue_range(net, [[x]], [-4.0])
    for name in ("shallow_smallest_eigenvalue", "two_layer_smallest_eigenvalue"):
        assert bounds[name].value == pytest.approx(smallest)


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(
    activation=st.sampled_from(list(ACTIVATIONS)),
    loss=st.sampled_from(list(LOSSES)),
    trained=st.sampled_from(TRAINED),
    width=st.integers(1, 8),
    n=st.integers(2, 8),
    radius=st.floats(0.2, 5),
    seed=st.integers(0, 1000),
)
def test_twin_runs_stay_within_the_recursion(activation, loss, trained, width, n, radius, seed):
    net, (X, y) = unpaired(2, width, activation, trained, seed), sample(n, 2, loss, seed=seed)
    X *= radius
    # The most damaging replacement is a long row with its label reversed.
    row = np.argmax(np.linalg.norm(X, axis=1))
    twin = sg.ReplaceOne(X[[row]], -y[[row]], [row])
    run = sg.train(net, X, y, library_loss(loss), None, 8, twin, checkpoints=range(8))
    bounds = named_bounds(run)
    assert bounds["pointwise_stability"].applies
    assert np.all(run.stability <= bounds["pointwise_stability"].curve * (1 + SLACK))
    assert np.all(np.abs(run.gap) <= bounds["pointwise_gap_recursion"].curve + SLACK)


def test_the_distance_recursion_is_attained():
    """Far from both targets a robust loss pulls with full force, in opposite directions."""
    twin, loss = sg.ReplaceOne([2.0], [-1e3]), sg.LogCosh(1.0)
    run = sg.train(sg.LinearModel.zeros(1), [2.0] * 3, [1e3] * 3, loss, 0.1, 8, twin)
    curve = named_bounds(run)["pointwise_stability"].curve
    oracles.assert_close(curve[run.checkpoints], run.stability)


@pytest.mark.parametrize("x", [0.3, 4.0])
@pytest.mark.parametrize(
    ("activation", "loss", "trained"),
    [
        *product(["tanh", "sigmoid", "gelu"], ["squared"], TRAINED),
        ("erf", "logistic", "first"),
        ("softplus", "log_cosh", "both"),
    ],
)
def test_exact_expectations_on_two_points(activation, loss, trained, x):
    """A sample is decided by how often it drew the first point, so expectations are finite sums."""
    n, steps, chance = 4, 5, 0.4
    points, labels = np.array([[x], [0.8 * x]]), np.array([1.0, -1.0])
    net = sg.TwoLayerNet.random(1, 200, activation=activation, trained=trained)
    net = sg.TwoLayerNet(net.hidden / (4 * x), net.output, activation, trained=trained)
    sizes = sg.train(net, points, labels, library_loss(loss), steps=steps).step_sizes
    gap, stability, curves = 0.0, 0.0, {}
    for count in range(n + 1):
        drawn = (np.arange(n) >= count).astype(int)
        probability = comb(n, count) * chance**count * (1 - chance) ** (n - count)
        # Five replacements for each row, in the proportions of the distribution.
        fresh = np.tile([0, 0, 1, 1, 1], n)
        twins = sg.ReplaceOne(points[fresh], labels[fresh], np.repeat(np.arange(n), 5))
        data = points[drawn], labels[drawn], library_loss(loss)
        run = sg.train(net, *data, sizes, steps, twins, checkpoints=range(steps), n_jobs=1)
        path = [model.parameters for model in run.checkpoint_models]
        losses = np.array([oracles.row_losses(net, w, points, labels, loss) for w in path])
        gap += probability * (losses @ [chance, 1 - chance] - losses[:, drawn].mean(axis=1))
        stability += probability * run.stability
        for bound in sg.bounds(run, max_input_norm=x, max_target=1):
            if bound.quantity in ("gap", "stability"):
                curves.setdefault(bound.name, []).append((probability, bound))

    checked = set()
    for name, weighted in curves.items():
        through = slice(min(bound.applies_through for _, bound in weighted) + 1)
        expected = sum(probability * bound.curve for probability, bound in weighted)
        truth = np.abs(gap) if weighted[0][1].quantity == "gap" else stability
        assert np.all(truth[through] <= expected[through] + SLACK), name
        checked |= {name} if through.stop > steps else set()
    assert gap[-1] > 1e-4
    assert checked >= {"weakly_convex_gap", "pointwise_gap_recursion", "pointwise_stability"}
    if (loss, trained) == ("squared", "first"):
        assert checked >= {"shallow_stability", "shallow_gap_from_stability"}
        assert ("shallow_gap" in checked) or activation == "sigmoid"
