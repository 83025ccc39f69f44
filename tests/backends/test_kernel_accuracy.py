"""The vector activations, read out of the compiled kernel itself."""

import numpy as np
import oracles
import pytest

import stablegd as sg
from stablegd.backends.numba.stepper import KernelStepper
from stablegd.backends.stepper import Rows, Segment, Split
from stablegd.optim.optimizers import GradientDescent

ACCURACY = {"float32": 1e-6, "float64": 1e-14}


def through_the_kernel(activation, z):
    """Return φ(z) and φ′(z) as the steps that two weights at 0 take when η·g′ = −1."""
    # So far from its target, the pseudo-Huber loss has a slope of exactly −1.
    rows = Rows(np.ones((1, 2), z.dtype), np.array([[1e300]]), np.ones(1), sg.PseudoHuber(1.0))

    def after_one_step(output):
        hidden = np.column_stack([z, np.zeros_like(z)])
        net = sg.TwoLayerNet(hidden, np.full(len(z), output), activation, 0, "both")
        stepper, start = KernelStepper(net, rows, GradientDescent()), net.parameters.astype(z.dtype)
        (result,) = stepper.advance(Segment(0, np.ones(1)), [Split(1)], [{"weights": start}])
        return net.with_parameters(result.state["weights"])

    return after_one_step(0.0).output, after_one_step(1.0).hidden[:, 1]


def worst_errors(activation, dtype):
    """Return the largest error of φ over max(1, |φ|), and the largest error of φ′."""
    sizes = np.geomspace(1e-30, 1e30 if dtype == "float32" else 1e150, 2000)
    grids = [np.linspace(-6, 6, 60_001), np.linspace(-60, 60, 20_001), sizes, -sizes]
    z = np.concatenate(grids).astype(dtype)
    value, slope = through_the_kernel(activation, z)
    true_value, true_slope = oracles.derivatives(oracles.ACTIVATIONS[activation], z, 1)
    relative = np.abs(value - true_value) / np.maximum(1, np.abs(true_value))
    return relative.max(), np.abs(slope - true_slope).max()


@pytest.mark.parametrize("dtype", ACCURACY)
@pytest.mark.parametrize("activation", oracles.ACTIVATIONS)
def test_activation_and_slope_are_accurate_everywhere(activation, dtype):
    value_error, slope_error = worst_errors(activation, dtype)
    assert value_error <= ACCURACY[dtype]
    assert slope_error <= ACCURACY[dtype]


@pytest.mark.parametrize("dtype", ACCURACY)
def test_tanh_keeps_its_relative_accuracy_near_zero(dtype):
    z = np.geomspace(1e-20, 1, 500).astype(dtype)
    value, _ = through_the_kernel("tanh", z)
    np.testing.assert_allclose(value, np.tanh(z.astype(float)), rtol=ACCURACY[dtype])


@pytest.mark.parametrize("dtype", ACCURACY)
def test_a_saturated_tanh_passes_on_no_gradient(dtype):
    z = np.array([-1e20, -30, 30, 1e20], dtype)
    value, slope = through_the_kernel("tanh", z)
    assert (value.tolist(), slope.tolist()) == ([-1, -1, 1, 1], [0] * 4)
