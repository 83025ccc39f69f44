"""A module's derivatives are right or refused, and the user's own module is never touched."""

import copy
import functools
import pickle
import warnings
from collections import UserDict

import numpy as np
import pytest
import torch
from oracles import assert_close
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint
from torch.utils.data import Subset, TensorDataset
from torch_cases import (
    Wrapped,
    dense_hessian,
    derivatives,
    half_square,
    perceptron,
    seeded,
    table,
    vector as weights_of,
)

import stablegd as sg

X, Y = table(8)
DIRECTION = np.cos(np.arange(100))


class Detour(nn.Module):
    """Reaches its first block through whatever `route(self)` returns."""

    def __init__(self, route):
        super().__init__()
        self.block, self.head = nn.Sequential(nn.Linear(3, 3), nn.Tanh()), nn.Linear(3, 1)
        self.step = route(self)

    def forward(self, inputs):
        return self.head(self.step(inputs))


class SavedSlope(torch.autograd.Function):
    @staticmethod
    def forward(context, inputs):
        context.slope = inputs.cos()
        return inputs.sin()

    @staticmethod
    def backward(context, change):
        return change * context.slope


def detour(route):
    return seeded(lambda: Detour(route))


def plain_loop(module, without=()):
    kept, optimiser = np.delete(np.arange(8), without), torch.optim.SGD(module.parameters(), 0.3)
    for _ in range(3):
        optimiser.zero_grad()
        (half_square(module(X[kept]), Y[kept]).sum() / 8).backward()
        optimiser.step()
    return weights_of(module)


def trains_as_a_plain_loop(build, model):
    run = sg.train(model, X, Y, "squared", 0.3, 3, sg.LeaveOneOut([1, 4]), n_jobs=1)
    full, others = plain_loop(build()), [plain_loop(build(), [row]) for row in (1, 4)]
    assert_close(run.model.parameters, full)
    assert_close(run.mean_squared_distance[-1], np.square(others - full).sum(axis=1).mean())
    return run


@pytest.mark.parametrize(
    "route",
    [
        lambda net: lambda x: net.block(x),
        lambda net: net.block.forward,
        lambda net: functools.partial(lambda layers, x: layers[0](x), [net.block]),
        lambda net: lambda x, w=net.block[0].weight, b=net.block[0].bias: (x @ w.T + b).tanh(),
        lambda net: lambda x: checkpoint(net.block, x, use_reentrant=False),
        lambda net: torch.compile(net.block),
    ],
    ids=["lambda", "method", "partial of a list", "parameter", "checkpoint", "compile"],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # PyTorch's compiler, on import
def test_a_layer_reached_by_a_detour_is_trained_and_differentiated(route):
    module, straight = detour(route), functools.partial(detour, lambda net: net.block)
    model = trains_as_a_plain_loop(straight, sg.from_torch(module)).model
    assert np.array_equal(weights_of(module), weights_of(straight()))
    assert all(weight.grad is None for weight in module.parameters())
    plain_loop(truth := straight())
    jacobian, v = derivatives(truth(X), truth).numpy(), DIRECTION[:16]
    assert_close(model.hessian_operator(X, Y)(v), dense_hessian(truth, X, Y, half_square) @ v)
    assert_close(model.jacobian_product(X, v), jacobian @ v)
    assert_close(sg.tangent_kernel(model, X), jacobian @ jacobian.T)


def test_a_layer_that_no_copy_can_own_is_refused_and_left_alone():
    class Registry:
        layer = None

    for layer in (nn.BatchNorm1d(3, affine=False).double(), perceptron(3)):
        Registry.layer, state = layer, copy.deepcopy(layer.state_dict())
        module = Wrapped(lambda at, x: at[0](Registry.layer(x)), perceptron(), layer)
        with pytest.raises(sg.InputError, match="call it through self"):
            sg.train(sg.from_torch(module), X, Y, step_size=0.1)
        assert all(torch.equal(value, state[name]) for name, value in layer.state_dict().items())
        assert all(weight.grad is None for weight in module.parameters())


def hooked(net):
    net.block[0].weight.register_hook(torch.neg)
    return net.block


@pytest.mark.parametrize(
    ("route", "message"),
    [
        (lambda net: lambda x: SavedSlope.apply(net.block(x)), "second derivative of the module"),
        (lambda net: lambda x: (h := net.block(x)) + (h.round() - h).detach(), "not the deriv"),
        (lambda net: lambda x: 2 * (h := net.block(x)).detach() - h, "not the derivative"),
        (hooked, "not the derivative"),
        (lambda net: lambda x: checkpoint(torch.sin, net.block(x), use_reentrant=True), "reentr"),
    ],
    ids=["saved slope", "straight through", "reversal", "hook", "reentrant"],
)
@pytest.mark.filterwarnings("ignore:The training risk rose")
def test_a_wrong_derivative_blocks_the_curvature_and_not_training(route, message):
    run = trains_as_a_plain_loop(lambda: detour(route), sg.from_torch(detour(route)))
    with pytest.raises(sg.InputError, match=message):
        sg.curvature(run.model, X, Y)
    assert bool(run.model.training_effects) == ("not the" in message)


@pytest.mark.parametrize(
    "alter",
    [
        parametrizations.weight_norm,
        nn.utils.weight_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.4),
    ],
)
def test_weight_norm_and_pruning_survive_pickling_with_a_right_hessian(alter):
    def build():
        with warnings.catch_warnings(action="ignore"):
            alter((module := perceptron())[0])
        return module

    model = pickle.loads(pickle.dumps(sg.from_torch(build())))
    trains_as_a_plain_loop(build, model)
    v = DIRECTION[: model.parameters.size]
    up, down = (
        model.with_parameters(model.parameters + h * v).gradient(X, Y) for h in (1e-5, -1e-5)
    )
    assert_close(model.hessian_operator(X, Y)(v), (up - down) / 2e-5, 1e-6)


def test_sound_float32_modules_raise_no_alarm():
    def convolutional():
        blocks = [(nn.Conv1d(8, 8, 3, padding=1), nn.BatchNorm1d(8), nn.ReLU()) for _ in range(12)]
        return *(layer for block in blocks for layer in block), nn.MaxPool1d(2, padding=1)

    def attending():
        return [nn.TransformerEncoderLayer(8, 2, 16, batch_first=True) for _ in range(3)]

    ids = torch.arange(64).view(8, 8) % 5
    for body in (convolutional, attending):
        module = seeded(
            lambda body=body: nn.Sequential(
                nn.Embedding(5, 8, padding_idx=0),
                *body(),
                Wrapped(lambda _, x: x.float().mean(2)),
                nn.Linear(8, 1),
            )
        )
        model = sg.from_torch(module.float())
        assert model.hessian_operator(ids, Y)(np.ones(model.parameters.size)).any()


def test_nested_inputs_keep_their_order_and_labels_never_reach_the_module():
    def forward(at, batch):
        first, (second, third) = batch.values()
        return {"logits": at[0](torch.cat([first["x"], second, third], dim=1))}

    model = sg.from_torch(Wrapped(forward, perceptron()))
    batch = UserDict(z={"x": X[:, :1]}, a=(X[:, 1:2], X[:, 2:]), labels=Y)
    for y in (Y, None):
        run = sg.train(model, batch, y, "squared", 0.3, 3, sg.KFold(2))
        assert_close(run.model.parameters, plain_loop(perceptron()))


@pytest.mark.parametrize("loss", [nn.MSELoss(), lambda f, y: (f - y).square().sum(1)])
def test_a_loss_that_broadcasts_is_refused(loss):
    with pytest.raises(sg.InputError, match=r"broadcasts outputs shaped \(5, 1\)"):
        sg.train(sg.from_torch(perceptron()), X, X[:, :2], loss, 0.1)


def test_a_dataset_of_bytes_is_read_a_chunk_at_a_time():
    class Counted(TensorDataset):
        def __getitem__(self, index):
            waiting.append(index)
            return super().__getitem__(index)

    pixels, waiting, most = (40 * X.abs()).to(torch.uint8), [], []
    module = nn.Sequential(
        Wrapped(lambda _, x: x.double() / torch.iinfo(x.dtype).max), perceptron()
    )
    expected = module(pixels).detach().numpy()[:, 0]
    module.register_forward_pre_hook(lambda *_: most.append(len(waiting)) or waiting.clear())
    model, data = sg.from_torch(module, chunk_rows=3), Subset(Counted(pixels, Y), range(8))
    assert_close(model.predict(data), expected)
    rows = model.read(data)[1]
    waiting.clear()
    most.clear()
    assert_close(model.predict(rows), expected)
    assert most == [3, 3, 2]
    jacobian = derivatives(module(pixels), module).numpy()
    assert_close(sg.tangent_kernel(model, data), jacobian @ jacobian.T)


def test_gpu_flags_are_set_while_we_work_and_restored(monkeypatch, request):
    def flags():
        return cudnn.deterministic, cudnn.benchmark, cudnn.allow_tf32, matmul.allow_tf32

    cudnn, matmul, seen = torch.backends.cudnn, torch.backends.cuda.matmul, []
    monkeypatch.setattr(cudnn, "benchmark", True)
    request.addfinalizer(lambda: setattr(matmul, "allow_tf32", False))
    matmul.allow_tf32 = True
    module = perceptron()
    module.register_forward_pre_hook(lambda *_: seen.append(flags()))
    model = sg.from_torch(module)
    sg.curvature(model, X, Y)
    assert set(seen) == {(True, False, False, False)}
    sg.train(model, X, Y, "squared", 0.1, 2, sg.KFold(3), n_jobs=3)
    assert seen[-1] == (True, False, True, True)
    assert flags() == (False, True, True, True)


def test_a_batch_norm_model_pickles_with_its_own_running_statistics():
    module = seeded(lambda: nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 1)))
    model = sg.train(sg.from_torch(module), X, Y, "squared", 0.3, 3).model
    plain_loop(module)
    expected = module.eval()(X).detach().numpy()[:, 0]
    assert_close(pickle.loads(pickle.dumps(model)).predict(X), expected)


def test_no_curvature_is_given_for_a_training_loss_that_is_not_understood():
    centred = nn.Sequential(Wrapped(lambda at, x: x - at.training * x.mean(0)), perceptron())
    with pytest.raises(sg.InputError, match="mixes rows other than in a BatchNorm"):
        sg.curvature(sg.from_torch(centred), X, Y)
    with pytest.raises(sg.InputError, match="derivatives of the loss"):
        sg.curvature(sg.from_torch(perceptron()), X, Y, lambda f, y: (f - y).detach() * (f - y))
