"""The compiled kernel, against the plain NumPy path and against PyTorch's optimiser."""

import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import oracles
import pytest
import torch
from hypothesis import given, settings, strategies as st
from oracles import ACTIVATIONS, LOSSES, TRAINED, assert_close, library_loss, network, sample

import stablegd as sg
from stablegd.backends.numba.stepper import KernelStepper
from stablegd.backends.stepper import NumpyStepper, Rows, Segment, Split
from stablegd.models.losses import Squared, as_loss
from stablegd.optim.optimizers import GradientDescent

TOLERANCES = {"float32": 2e-5, "float64": 1e-12}
RECORDS = ["risks", "largest_slopes", "predictions", "step_lengths"]


SIZES = np.linspace(0.3, 0.1, 6)


def problem(net, n, watched, loss="squared", dtype="float64"):
    """Return rows of unequal weight, and a split that takes them in shuffled order."""
    X, y = sample(n + watched, net.n_features, loss, net.n_outputs)
    generator = np.random.default_rng(3)
    weights, order = generator.uniform(0.2, 2, len(X)) / n, generator.permutation(len(X))
    rows = Rows(X.astype(dtype), y.reshape(len(X), -1), weights, as_loss(library_loss(loss)))
    return rows, Split(0, added=order[:n], watched=order[n:])


def advance(stepper, split, sizes=SIZES, first=2, state=None):
    weights = stepper.model.parameters.astype(stepper.rows.inputs.dtype)
    return stepper.advance(
        Segment(first, sizes), [split], [state or stepper.initial_state(weights)]
    )[0]


def assert_agrees_with_the_plain_path(net, rows, split, sizes=SIZES, **options):
    steppers = [
        kind(net, rows, GradientDescent(**options)) for kind in (KernelStepper, NumpyStepper)
    ]
    fast, plain = (advance(stepper, split, sizes) for stepper in steppers)
    tolerance, weights = (
        TOLERANCES[rows.inputs.dtype.name],
        net.parameters.astype(rows.inputs.dtype),
    )
    assert fast.state["weights"].dtype == rows.inputs.dtype
    assert fast.state.keys() == plain.state.keys()
    for key in plain.state:
        assert_close(fast.state[key], plain.state[key], tolerance)
    for name in RECORDS:
        assert_close(getattr(fast, name), getattr(plain, name), tolerance)
    assert_close(*(stepper.gradient(split, weights) for stepper in steppers), tolerance)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("trained", TRAINED)
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_activation_and_loss(activation, loss, trained, dtype):
    net = network(7, 37, activation, trained)
    assert_agrees_with_the_plain_path(net, *problem(net, 53, 5, loss, dtype))


@settings(derandomize=True, deadline=None, max_examples=120, database=None)
@given(
    width=st.sampled_from([1, 7, 8, 9, 16, 17, 31, 32, 33, 70]),
    n=st.sampled_from([1, 5, 6, 7, 47, 48, 49, 96, 200]),
    watched=st.sampled_from([0, 1, 96, 103]),
    d=st.integers(1, 14),
    outputs=st.integers(1, 4),
    trained=st.sampled_from(TRAINED),
    dtype=st.sampled_from(list(TOLERANCES)),
)
def test_ragged_shapes(width, n, watched, d, outputs, trained, dtype):
    # The sigmoid is not 0 at 0, so a padding neuron that joined the network would show.
    net = network(d, width, "sigmoid", trained, outputs)
    options = {"weight_decay": 0.05, "momentum": "auto"}
    assert_agrees_with_the_plain_path(net, *problem(net, n, watched, "squared", dtype), **options)


@pytest.mark.parametrize("path", [KernelStepper, NumpyStepper])
@pytest.mark.parametrize("trained", TRAINED)
@pytest.mark.parametrize("momentum", [0.0, 0.8])
def test_momentum_weight_decay_and_row_weights_follow_pytorch(momentum, trained, path):
    net = network(4, 11, "softplus", trained, outputs=2)
    rows, split = problem(net, 20, 0, "log_cosh")
    risk = oracles.risk_function(net, rows.inputs, rows.targets, "log_cosh", rows.weights)
    w = oracles.tensor(net.parameters).requires_grad_()
    optimiser = torch.optim.SGD([w], momentum=momentum, weight_decay=0.1, nesterov=momentum > 0)
    for step_size in SIZES:
        optimiser.param_groups[0]["lr"] = step_size
        optimiser.zero_grad()
        risk(w).backward()
        optimiser.step()
    stepper = path(net, rows, GradientDescent(momentum, 0.1))
    result = advance(stepper, split)
    assert_close(result.state["weights"], w.detach().numpy(), 1e-12)
    gradient = stepper.gradient(split, result.state["weights"])
    assert_close(gradient, torch.autograd.grad(risk(w), w)[0].numpy(), 1e-12)
    assert_close(result.risks[-1], risk(w).item(), 1e-12)


@pytest.mark.parametrize("path", [KernelStepper, NumpyStepper])
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("cut", [0, 2, 6])
def test_a_segment_split_in_two_is_bitwise_the_same(cut, dtype, path):
    net = network(5, 19, "gelu", "both")
    rows, split = problem(net, 50, 3, dtype=dtype)
    stepper = path(net, rows, GradientDescent("auto", 0.01))
    whole, head = advance(stepper, split), advance(stepper, split, SIZES[:cut])
    tail = advance(stepper, split, SIZES[cut:], 2 + cut, head.state)
    np.testing.assert_equal(tail.state, whole.state)
    assert np.array_equal(np.append(head.risks[:-1], tail.risks), whole.risks)
    assert np.array_equal(tail.predictions, whole.predictions[cut:])


@pytest.mark.parametrize("trained", TRAINED)
def test_nothing_of_one_segment_reaches_the_next(trained):
    net = network(5, 19, "sigmoid", trained)
    rows, split = problem(net, 50, 3)
    stepper = KernelStepper(net, rows, GradientDescent(0.5))
    first = advance(stepper, split)
    assert np.isnan(advance(stepper, split, np.full(3, np.inf)).state["weights"]).any()
    stepper.gradient(split, net.parameters)
    for used in (stepper, pickle.loads(pickle.dumps(stepper))):
        np.testing.assert_equal(vars(advance(used, split)), vars(first))


def test_a_run_that_is_not_scored_moves_and_predicts_the_same():
    net = network(5, 19, "gelu", "both")
    rows, split = problem(net, 50, 3)
    stepper = KernelStepper(net, rows, GradientDescent())
    scored, unscored = advance(stepper, split), advance(stepper, replace(split, scored=False))
    np.testing.assert_equal(unscored.state, scored.state)
    np.testing.assert_equal(unscored.predictions, scored.predictions)
    np.testing.assert_equal(unscored.risks[:-1], scored.risks[:-1])


@pytest.mark.parametrize("loss", ["logistic", "pseudo_huber", "log_cosh"])
def test_losses_far_into_their_linear_tails(loss):
    small = network(3, 5)
    net = sg.TwoLayerNet(small.hidden, 1e4 * small.output)
    assert_agrees_with_the_plain_path(net, *problem(net, 20, 0, loss), np.full(2, 1e-9))


@pytest.mark.parametrize("steps", [1, 2])
@pytest.mark.parametrize(("activation", "step_size"), [("softplus", 1e6), ("tanh", 1e41)])
def test_a_neighbour_alone_that_blows_up_is_caught_even_at_the_end(activation, step_size, steps):
    # The two rows' gradients cancel, so only the neighbours move.
    net = sg.TwoLayerNet.random(3, 4, activation=activation)
    with pytest.raises(sg.DivergenceError, match="at step 1"):
        sg.train(
            net, np.ones((2, 3)), [1, -1], "squared", step_size, steps, sg.LeaveOneOut(), dtype="f4"
        )


def test_a_subclassed_loss_is_not_mistaken_for_its_parent():
    class Doubled(Squared):
        def first(self, f, y):
            return 2 * (f - y)

    net, (X, y) = network(3, 5), sample(9, 3)
    run = sg.train(net, X, y, Doubled(), 0.1, 3)
    assert_close(run.model.parameters, oracles.descend(net, X, y, "squared", [0.2] * 3)[-1])


def test_a_second_process_loads_the_kernel_from_disk():
    sg.train(network(1, 2), [1.0], [1.0], steps=1)
    script = (
        "import stablegd as sg\n"
        "from stablegd.backends.numba.loop import run_segment\n"
        "sg.train(sg.TwoLayerNet.random(1, 6, activation='erf'), [1, 2], [0, 1], 'logistic')\n"
        "print(len(run_segment.stats.cache_hits), len(run_segment.stats.cache_misses))"
    )
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert output.stdout.split() == [b"1", b"0"]
