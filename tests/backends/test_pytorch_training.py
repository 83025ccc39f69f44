"""Modules train as the built-in networks do, and as torch.optim does."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from folding import left_out
from oracles import assert_close, network, sample
from sklearn.datasets import load_digits
from torch import nn
from torch_cases import (
    cross_entropy,
    half_square,
    held_out_risk,
    perceptron,
    refit,
    seeded,
    table,
    vector,
)

import stablegd as sg
from stablegd.backends.pytorch.entry import any_loss
from stablegd.backends.pytorch.stepper import TorchStepper
from stablegd.backends.stepper import NumpyStepper, Segment, Split
from stablegd.optim.optimizers import GradientDescent
from stablegd.training.problem import build_problem

CURVES = "train_risk", "held_out_risk", "gap", "mean_squared_distance", "largest_slope"


@pytest.mark.parametrize(
    ("loss", "outputs", "trained", "scheme"),
    [
        ("squared", 1, "first", sg.LeaveOneOut()),
        ("logistic", 1, "both", sg.KFold(3)),
        ("pseudo_huber", 2, "both", sg.LeaveGroupOut([0, 1, 2] * 3)),
        ("log_cosh", 1, "first", sg.ReplaceOne(*sample(2, 3, seed=5))),
        ("softmax", 3, "both", sg.KFold(3)),
    ],
)
def test_a_two_layer_module_matches_the_built_in_network(loss, outputs, trained, scheme):
    net = network(3, 6, trained=trained, outputs=outputs)
    X, y = sample(9, 3, loss, outputs)
    y = y.argmax(axis=1) if loss == "softmax" else y
    module = nn.Sequential(nn.Linear(3, 6, False), nn.Tanh(), nn.Linear(6, outputs, False)).double()
    scale = 6**-net.scaling
    module[0].weight.data = torch.tensor(net.hidden)
    module[2].weight.data = torch.tensor(net.output.reshape(6, -1).T)
    module[2].requires_grad_(trained == "both")
    module.register_forward_hook(lambda _, __, result: scale * result)
    model = sg.from_torch(module, chunk_rows=4)

    ours, theirs = (sg.train(m, X, y, loss, 0.2, 6, scheme) for m in (model, net))
    for name in (*CURVES, "held_out_predictions", "y"):
        assert_close(getattr(ours, name), getattr(theirs, name))
    assert_close(ours.model.module[0].weight.detach().numpy(), theirs.model.hidden)
    assert_close(sg.tangent_kernel(model, X), sg.tangent_kernel(net, X))
    ends = [sg.curvature(run.model, X, y, loss) for run in (ours, theirs)]
    assert_close(*([end.smallest, end.largest] for end in ends))


@pytest.mark.parametrize(
    "net",
    [
        *(network(3, 4, name, "both", 2) for name in ("sigmoid", "erf", "softplus", "gelu")),
        network(3, 4),
        sg.ThreeLayerNet.random(3, 4, first_width=5).with_parameters(np.cos(np.arange(19))),
        sg.LinearModel([1.0, -2.0, 0.5]),
    ],
    ids=repr,
)
def test_built_in_models_convert_to_modules(net):
    model, (X, y) = sg.from_torch(net.to_torch()), sample(7, 3, outputs=net.n_outputs)
    X, direction = 8 * X, np.sin(np.arange(net.parameters.size) + 1)
    assert np.array_equal(model.parameters, net.parameters)
    assert_close(model.predict(X), net.predict(X), 1e-12)
    assert_close(model.gradient(X, y), net.gradient(X, y))
    assert_close(model.jacobian_product(X, direction), net.jacobian_product(X, direction))
    assert_close(model.hessian_operator(X, y)(direction), net.hessian_operator(X, y)(direction))


def test_the_convolutional_network_on_digits_matches_separate_refits():
    digits = load_digits()
    X, y = torch.tensor(digits.images[:90, None] / 16), torch.tensor(digits.target[:90])
    module = seeded(
        lambda: nn.Sequential(
            nn.Conv2d(1, 8, 3), nn.GELU(), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(72, 10)
        )
    )
    scheme = sg.KFold(3)
    run = sg.train(sg.from_torch(module), X, y, nn.CrossEntropyLoss(), 0.5, 10, scheme)
    folds = left_out(scheme, X.numpy().reshape(90, -1), y.numpy()[:, None])
    full = vector(refit(module, X, y, cross_entropy, 0.5, 10))
    others = [vector(refit(module, X, y, cross_entropy, 0.5, 10, fold)) for fold in folds]
    assert_close(vector(run.model.module), full)
    assert_close(run.mean_squared_distance[-1], np.square(others - full).sum(axis=1).mean())
    assert_close(run.held_out_risk[-1], held_out_risk(module, X, y, cross_entropy, 0.5, 10, folds))
    assert np.array_equal(run.y, y)
    assert (run.X.shape, run.y.dtype, run.model.n_outputs) == (X.shape, np.int64, 10)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_fast_stepper_agrees_with_the_plain_one_and_with_nesterov(dtype):
    module, (X, y) = perceptron(3).to(dtype), table(classes=3)
    model, weights = sg.from_torch(module, chunk_rows=5), np.arange(12.0)
    problem = build_problem(model, X, y, any_loss(cross_entropy), sample_weight=weights)
    start, tolerance = model.parameters.astype(problem.dtype), 100 * torch.finfo(dtype).eps
    split = Split(12, np.arange(2), watched=np.arange(2), watch_trained=True)
    rule, segment = GradientDescent(0.5, 0.01), Segment(0, np.full(4, 0.3))
    (fast,), (plain,) = (
        stepper.advance(segment, [split], [{"weights": start, "velocity": start / 10}])
        for stepper in (
            TorchStepper(problem.start, problem.rows(), sg.Algorithm(rule), 4),
            NumpyStepper(problem.start, problem.rows(), rule),
        )
    )
    for name in ("risks", "largest_slopes", "predictions", "step_lengths"):
        assert_close(getattr(fast, name), getattr(plain, name), tolerance)
    for key in plain.state:
        assert_close(fast.state[key], plain.state[key], tolerance)

    options = {"momentum": 0.5, "weight_decay": 0.01}
    run = sg.train(model, X, y, "softmax", 0.3, 4, **options)
    expected = refit(module, X.to(dtype), y, cross_entropy, 0.3, 4, nesterov=True, **options)
    assert_close(run.model.parameters, vector(expected), tolerance)
    assert f"torch.{run.dtype}" == str(dtype) == str(run.model.module[0].weight.dtype)


def test_results_depend_neither_on_the_workers_nor_on_the_rounds_nor_on_pickling():
    model, (X, y) = sg.from_torch(perceptron(3, width=200).float()), table(300, classes=3)
    threads, arguments = torch.get_num_threads(), (X, y, nn.CrossEntropyLoss(), "auto", 8)
    torch.set_num_threads(2)
    try:
        alone = sg.train(model, *arguments, sg.KFold(4), n_jobs=1, checkpoints=range(8))
        sent = pickle.loads(pickle.dumps(model))
        shared = sg.train(sent, *arguments, sg.KFold(4), n_jobs=4, checkpoints=[])
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(threads)
    assert np.array_equal(alone.held_out_risk, shared.held_out_risk)
    assert np.array_equal(
        alone.model.parameters, pickle.loads(pickle.dumps(shared)).model.parameters
    )


def test_no_forward_pass_exceeds_the_chunk_and_large_rows_get_small_chunks():
    seen = []
    module, (X, y) = perceptron(), table(23)
    module.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    model = sg.from_torch(module, chunk_rows=6)
    sg.curvature(sg.train(model, X, y, step_size=0.1, steps=2, test=(X, y)).model, X, y)
    assert max(seen) == 6

    wide = perceptron(width=20_000)
    wide.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    sg.from_torch(wide).predict(table(200)[0])
    assert 5e6 < max(seen) * 20_000 * 8 < 8.4e6


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_the_callers_gradient_mode_does_not_matter(context):
    module, (X, y) = perceptron(), table()
    expected = vector(refit(module, X, y, half_square, 0.1, 3))
    with context():
        run = sg.train(sg.from_torch(module), X, y, half_square, 0.1, 3, n_jobs=1)
        assert sg.curvature(run.model, X, y).converged
    assert_close(run.model.parameters, expected)


def test_a_module_that_diverges_is_given_a_step_that_works():
    model, (X, y) = sg.from_torch(perceptron(activation=nn.Identity).float()), table()
    with pytest.raises(sg.DivergenceError) as failure:
        sg.train(model, X, y, half_square, 50.0, 50)
    run = sg.train(model, X, y, half_square, failure.value.safe_step_size, 20)
    assert run.train_risk[-1] < run.train_risk[0]
    with pytest.raises(sg.InputError, match="Pass step_size"):
        sg.train(model, X, y)


def test_without_pytorch_the_error_names_the_extra():
    program = "import sys, stablegd as sg; from stablegd import *\n"
    program += "assert 'torch' not in sys.modules; sys.modules['torch'] = None; sg.from_torch(0)"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stderr.strip().endswith("pip install 'stablegd[torch]'")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("loss", ["squared", half_square])
def test_a_gpu_gives_the_results_of_the_built_in_network(loss):
    net, (X, y) = network(3, 6, trained="both"), sample(9, 3)
    model, inputs, targets = sg.from_torch(net.to_torch().cuda()), *map(torch.tensor, (X, y))
    ours = sg.train(model, inputs.cuda(), targets.cuda(), loss, 0.2, 6, sg.KFold(3))
    theirs = sg.train(net, X, y, "squared", 0.2, 6, sg.KFold(3))
    assert ours.model.module.hidden.is_cuda
    assert_close(ours.held_out_risk, theirs.held_out_risk)
    assert_close(sg.curvature(model, X, y, loss).smallest, sg.curvature(net, X, y).smallest)
    assert_close(sg.tangent_kernel(model, X), sg.tangent_kernel(net, X))
