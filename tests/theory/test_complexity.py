"""The measures of a network's size, against brute force and closed forms."""

import numpy as np
import pytest
from oracles import network

import stablegd as sg
from stablegd.models.three_layer import ThreeLayerNet
from stablegd.theory.weak.checks.problems import interaction_by_force
from stablegd.theory.weak.complexity import SparseExample, complexity, interaction


def planar_interaction(hidden, output):
    """In the plane, the best signs are those of some line, and M lines give all the choices."""
    rows = output[:, None] * hidden
    normals = np.arctan2(rows[:, 1], rows[:, 0]) + np.pi / 2 + 1e-9
    signs = np.sign(np.column_stack([np.cos(normals), np.sin(normals)]) @ rows.T)
    return np.linalg.norm(signs @ rows, axis=1).max()


def test_each_measure_of_a_displacement():
    net, start = network(3, 7), network(3, 7, seed=2)
    hidden, output, scale = net.hidden - start.hidden, net.output - start.output, 7**-0.6
    size, truth = complexity(net, start, horizon=4), interaction_by_force(hidden, output)
    squares = np.square(hidden).sum()
    assert size.scale == pytest.approx(scale)
    assert size.total_weight == pytest.approx(scale * abs(output) @ np.linalg.norm(hidden, axis=1))
    assert size.norm_term == pytest.approx(squares + 2 * np.linalg.norm(output))
    expected = truth, size.norm_term + truth, scale * (squares + truth)
    brackets = size.interaction, size.penalty, size.nonconvexity
    for bracket, value in zip(brackets, expected, strict=True):
        assert bracket.exact
        assert bracket.lower == pytest.approx(value)


@pytest.mark.parametrize("width", [1, 2, 19, 20, 21, 500])
def test_interaction_is_exact_to_20_neurons_and_bracketed_beyond(width):
    net = network(2, width)
    found, truth = complexity(net).interaction, planar_interaction(net.hidden, net.output)
    assert found.exact == (width <= 20)
    assert 0.99 * truth <= found.lower <= truth * (1 + 1e-12)
    assert truth * (1 - 1e-12) <= found.upper <= np.sqrt(np.pi / 2) * truth


@pytest.mark.parametrize(("width", "d"), [(4096, 9), (100, 40), (30, 200)])
def test_wide_brackets_are_within_the_relaxations_factor(width, d):
    found = complexity(network(d, width)).interaction
    assert 1 < found.upper / found.lower < np.sqrt(np.pi / 2)


def test_brackets_hold_with_more_inputs_than_the_relaxation_keeps():
    net = network(40, 12)
    found, truth = interaction(net.hidden, net.output, 0), interaction(net.hidden, net.output)
    assert found.lower <= truth.upper * (1 + 1e-12) < found.upper


def test_zero_neurons_do_not_count_and_extreme_sizes_do_not_overflow():
    net = network(3, 40)
    output = np.where(np.arange(40) < 8, net.output, 0.0)
    found = interaction(net.hidden, output)
    assert found.exact
    assert found.upper == pytest.approx(interaction_by_force(net.hidden[:8], output[:8]))
    plain = interaction(net.hidden, net.output).upper
    for factor in (1e-200, 1e200):
        assert interaction(factor * net.hidden, net.output).upper / factor == pytest.approx(plain)
    still = complexity(net, net, horizon=1)
    assert (still.total_weight, still.penalty.upper, still.interaction.exact) == (0, 0, True)


def test_a_three_layer_network_is_measured_by_its_effective_hidden_weights():
    net = ThreeLayerNet.random(3, 6, first_width=4, scaling=0.75)
    lengths = np.linalg.norm(net.middle @ net.first, axis=1)
    assert complexity(net).total_weight == pytest.approx(lengths.sum() / 24**0.75)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: complexity(sg.LinearModel([1.0])), "net is a LinearModel"),
        (lambda: complexity(network(2, 3), np.ones(3)), "start is a ndarray"),
        (lambda: complexity(network(2, 3, outputs=2)), "2 outputs"),
        (lambda: complexity(network(2, 3), network(2, 4)), "same width"),
        (lambda: complexity(network(2, 3), network(2, 3, scaling=1)), "scaling"),
        (lambda: complexity(network(2, 3), horizon=-1), "horizon"),
        (lambda: complexity(network(2, 3), horizon=np.nan), "horizon"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(sg.InputError, match=message):
        call()


def test_the_sparse_example_and_its_condition():
    example = SparseExample(9, 16, 1.0, 10.0, 144)
    size = complexity(example.network(), horizon=1)
    assert size.interaction.exact
    assert (size.penalty.upper, size.total_weight / size.scale) == pytest.approx((1032, 360))
    assert not example.below_total_weight(trace=1, horizon=1)
    modest = SparseExample(9, 16, 1.0, 1.0, 144)
    assert modest.below_total_weight(trace=1, horizon=1)
    assert not modest.below_total_weight(trace=9, horizon=1 / 9)
    assert not modest.below_total_weight(trace=1, horizon=2)
