"""Modules, inputs and losses of the kinds that break other curvature libraries."""

import copy

import numpy as np
import pytest
import torch
from oracles import assert_close
from torch import nn
from torch_cases import (
    Tagger,
    Wrapped,
    call,
    cross_entropy,
    dense_hessian,
    derivatives,
    half_square,
    held_out_risk,
    perceptron,
    pick,
    refit,
    seeded,
    table,
    tagged,
    vector,
)

import stablegd as sg

X, Y = table(8)
CLASSES = table(8, classes=3)[1]


def matches_plain_pytorch(module, X, y, loss="squared", row_loss=half_square):
    """Check training, the curvature and the kernel, and that the module is left as it was."""
    weights, state = list(module.parameters()), copy.deepcopy(module.state_dict())
    modes, random = [layer.training for layer in module.modules()], torch.get_rng_state()
    model = sg.from_torch(module)
    run = sg.train(model, X, y, loss, 0.1, 3, sg.LeaveOneOut([1, 4]))
    ends, kernel = sg.curvature(model, X, y, loss), sg.tangent_kernel(model, X)
    assert all(a is b and a.grad is None for a, b in zip(weights, module.parameters(), strict=True))
    assert all(torch.equal(value, state[name]) for name, value in module.state_dict().items())
    assert modes == [layer.training for layer in module.modules()]
    assert torch.equal(random, torch.get_rng_state())

    assert_close(vector(run.model.module), vector(refit(module, X, y, row_loss, 0.1, 3)))
    assert_close(run.held_out_risk[-1], held_out_risk(module, X, y, row_loss, 0.1, 3, [[1], [4]]))
    spectrum = np.linalg.eigvalsh(dense_hessian(module, X, y, row_loss))
    assert_close([ends.smallest, ends.largest], spectrum[[0, -1]])
    jacobian = derivatives(call(module, X), module).numpy()
    assert_close(kernel.reshape(len(jacobian), -1), jacobian @ jacobian.T)
    return run


def test_a_frozen_layer_is_not_trained_and_not_in_the_hessian():
    module = perceptron()
    module[0].requires_grad_(False)
    model = matches_plain_pytorch(module, X, Y).model
    assert model.parameter_names == ("2.weight", "2.bias")
    assert torch.equal(model.module[0].weight, module[0].weight)


def test_an_unused_parameter_is_counted_and_adds_an_eigenvalue_of_zero():
    module = seeded(lambda: Wrapped(lambda at, x: at[0](x), nn.Linear(3, 1), nn.Linear(1, 1)))
    model = matches_plain_pytorch(module, X, Y).model
    assert "layers.1.bias" in model.parameter_names
    assert sg.curvature(model, X, Y).smallest == 0


def test_a_layer_used_twice_and_tied_weights_are_counted_once():
    def build():
        twice, tied = nn.Linear(3, 3), nn.Linear(3, 3)
        tied.weight = twice.weight
        return nn.Sequential(twice, nn.Tanh(), twice, nn.Tanh(), tied, nn.Linear(3, 1))

    model = matches_plain_pytorch(seeded(build), X, Y).model
    module = model.module
    assert model.parameters.size == 12 + 3 + 4
    assert module[0].weight is module[4].weight


@pytest.mark.parametrize(
    ("layer", "effect"),
    [
        (nn.BatchNorm1d(3), "batch statistics"),
        (nn.Dropout(0.5), "noise"),
        (nn.RReLU(), "noise"),
        (Wrapped(lambda at, x: nn.functional.dropout(x, 0.01, at.training)), "noise"),
        (Wrapped(lambda at, x: x - at.training * x.mean(0)), "batch statistics"),
        (Wrapped(lambda at, x: x + at.training), "differs from evaluation"),
        (seeded(lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3))), "buffers"),
    ],
)
def test_theory_takes_a_module_only_where_it_is_a_fixed_function_of_one_row(layer, effect):
    module = nn.Sequential(layer, perceptron()).double()
    random = torch.get_rng_state()
    run = sg.train(sg.from_torch(module), X, Y, step_size=0.1, steps=3)
    with pytest.raises(sg.InputError, match=f"plain descent, and the run uses.*{effect}"):
        sg.estimate_leave_one_out(run)
    assert module.training
    assert torch.equal(random, torch.get_rng_state())
    matches_plain_pytorch(module.eval(), X, Y)


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (nn.BatchNorm1d(3, track_running_stats=False), "'0' uses the batch's statistics"),
        (Wrapped(lambda at, x: nn.functional.dropout(x, 0.01)), "draws random numbers"),
        (Wrapped(lambda at, x: x - x.mean(0)), "depends on the other rows"),
    ],
)
def test_a_module_with_no_fixed_prediction_for_a_row_is_refused(layer, reason):
    with pytest.raises(sg.InputError, match=reason):
        sg.from_torch(nn.Sequential(layer, perceptron()).double()).predict(X)


@pytest.mark.parametrize("training", [True, False])
def test_attention_has_second_derivatives_and_its_back_ends_are_restored(training):
    def build():
        encoder = nn.TransformerEncoderLayer(4, 2, 2, 0.0, "gelu", batch_first=True)
        return nn.Sequential(encoder, nn.Flatten(), nn.Linear(12, 1))

    matches_plain_pytorch(seeded(build).train(training), (X[..., None] * torch.arange(4)).sin(), Y)
    assert torch.backends.cuda.flash_sdp_enabled()


@pytest.mark.parametrize(
    "forward",
    [
        lambda at, x: at[0](at[1](x[..., None])[0][:, -1]),
        lambda at, x: at[0](x) if x.abs().sum() > 0 else x[:, :1],
        lambda at, x: at[0](x.mul_(2) / 2).tanh().squeeze(),
    ],
    ids=["recurrent", "branching", "in place and squeezed"],
)
def test_forward_passes_that_torch_func_cannot_follow(forward):
    module = seeded(lambda: Wrapped(forward, nn.Linear(3, 1), nn.LSTM(1, 3, batch_first=True)))
    jacobian = derivatives(module(X.clone()), module).numpy()
    direction, model = np.cos(np.arange(jacobian.shape[1])), sg.from_torch(module, chunk_rows=7)
    assert_close(sg.tangent_kernel(model, X), jacobian @ jacobian.T)
    assert_close(model.jacobian_product(X, direction), jacobian @ direction)
    hessian = dense_hessian(module, X.clone(), Y, half_square)
    assert_close(model.hessian_operator(X, Y)(direction), hessian @ direction)
    single = sg.from_torch(module.float()).hessian_operator(X, Y)
    assert_close(single(direction), hessian @ direction, 1e-5)


def test_a_dict_or_a_tuple_of_tensors_is_sliced_by_row_and_ids_stay_integers():
    module, (inputs, y) = seeded(Tagger), tagged()
    run = matches_plain_pytorch(module, inputs, y)
    matches_plain_pytorch(module, tuple(inputs.values()), y)
    whole = sg.from_torch(Wrapped(lambda at, x: at[0](**x), module))
    assert_close(whole.predict(inputs), run.start.predict(run.X))

    fresh, labels = tagged(1, seed=1)
    scheme, swapped = sg.ReplaceOne(fresh, labels, [0]), tagged()
    run = sg.train(whole, inputs, y, "squared", 0.1, 3, scheme, test=(fresh, labels))
    for key in inputs:
        swapped[0][key][0] = fresh[key][0]
    swapped[1][0] = labels[0]
    moved = vector(refit(module, *swapped, half_square, 0.1, 3)) - run.model.parameters
    assert_close(run.stability[-1], moved @ moved)


def test_twins_share_a_fold_and_large_ids_stay_apart():
    ids = {"ids": 2**60 + torch.tensor([0, 1, 0, 1])}
    module = seeded(lambda: Wrapped(lambda at, x: at[0](x["ids"] % 2), nn.Embedding(2, 1)))
    run = sg.train(sg.from_torch(module), ids, np.ones(4), "squared", 0.5, 3, sg.KFold(2))
    assert np.ptp(run.held_out_risk) == 0  # no left-out id was seen in training


def test_whole_numbers_are_ids_only_for_a_module_that_takes_ids():
    embedding = seeded(lambda: nn.Sequential(nn.Embedding(6, 2), nn.Flatten(), nn.Linear(8, 1)))
    matches_plain_pytorch(embedding, tagged()[0]["ids"], Y)
    line = sg.from_torch(seeded(lambda: nn.Linear(1, 1, bias=False)), chunk_rows=2)
    assert_close(sg.curvature(line, [1, 1, 10], [0, 0, 0]).largest, 34)


@pytest.mark.parametrize(
    ("outputs", "y", "loss", "row_loss"),
    [
        (1, Y, lambda f, y: (f - y) ** 2 / 2, half_square),
        (1, Y, lambda f, y: ((f - y) ** 2 / 2).mean(1), half_square),
        (1, Y[:, None], lambda f, y: (f[:, 0] - y) ** 2 / 2, half_square),
        (1, Y, lambda f, y: -torch.cos(f - y) + 2, lambda f, y: 2 - torch.cos(f[:, 0] - y)),
        (3, X, nn.MSELoss(), lambda f, y: ((f - y) ** 2).mean(1)),
        (3, X, nn.MSELoss(reduction="sum"), lambda f, y: ((f - y) ** 2).sum(1)),
        (3, CLASSES, nn.functional.cross_entropy, cross_entropy),
        (3, CLASSES[:, None], nn.CrossEntropyLoss(), lambda f, y: cross_entropy(f, y[:, 0])),
        (
            1,
            CLASSES % 2,
            nn.BCEWithLogitsLoss(),
            lambda f, y: nn.functional.softplus(f[:, 0] * (1 - 2 * y)),
        ),
    ],
)
def test_the_users_loss_is_taken_row_by_row(outputs, y, loss, row_loss):
    reduction = getattr(loss, "reduction", None)
    matches_plain_pytorch(perceptron(outputs), X, y, loss, row_loss)
    assert getattr(loss, "reduction", None) == reduction


def test_outputs_of_any_shape():
    module = nn.Sequential(perceptron(4), nn.Unflatten(1, (2, 2)))
    y = torch.cat([X, Y[:, None]], dim=1).reshape(8, 2, 2)
    matches_plain_pytorch(module, X, y)
    matches_plain_pytorch(module, X, (y[:, 0] > 0).long(), cross_entropy, cross_entropy)


@pytest.mark.parametrize(
    ("y", "loss", "message"),
    [
        (X, lambda f, y: (f - y).square().mean(), "one number.*one loss for each row"),
        (X, lambda f, y: (f - y - f.mean(0)).square(), "mixes rows"),
        (X, lambda f, y: (f - y).detach(), "no gradient"),
        (X, lambda f, y: 1.0, "returns a float"),
        (X, nn.MSELoss, r"Pass MSELoss\(\)"),
        (X[:5], half_square, "8 rows of inputs"),
        (CLASSES + 1, cross_entropy, "out of bounds"),
        (CLASSES, nn.CrossEntropyLoss(torch.ones(3)), "class weights"),
        (CLASSES, nn.CrossEntropyLoss(ignore_index=2), "ignore_index"),
    ],
)
def test_an_unusable_loss_is_explained(y, loss, message):
    with pytest.raises(sg.InputError, match=message):
        sg.train(sg.from_torch(perceptron(3)), X, y, loss, 0.1)


@pytest.mark.parametrize(
    ("module", "inputs", "message"),
    [
        (sg.LinearModel([1.0]), X, "Expected a torch.nn.Module"),
        (nn.Tanh(), X, "no parameter to train"),
        (nn.LazyLinear(1), X, "lazy layers"),
        (perceptron().half(), X, "float16"),
        (nn.Embedding(3, 1, max_norm=1.0), CLASSES, "max_norm"),
        (nn.Embedding(2, 1), CLASSES, "index out of range"),
        (nn.LSTM(3, 1), X, "returns a tuple"),
        (nn.Sequential(perceptron(2), nn.Flatten(0)), X, "one output for each row"),
        (perceptron(), X[:, :2], "fails on these inputs"),
        (perceptron(), X.index_fill(0, torch.tensor(6), np.nan), "NaN in row 6"),
        (seeded(Tagger), {**tagged()[0], "numbers": X[:3]}, "differ in length"),
    ],
)
def test_an_unusable_module_or_input_is_explained(module, inputs, message):
    with pytest.raises(sg.InputError, match=message):
        sg.train(sg.from_torch(module), inputs, Y, step_size=0.1)


def test_settings_that_do_not_suit_the_module_are_refused():
    (inputs, y), model = tagged(), sg.from_torch(seeded(Tagger))
    shorter = {**inputs, "ids": inputs["ids"][:, :2], "mask": inputs["mask"][:, :2]}
    run = sg.train(model, inputs, y, step_size=0.1, steps=3, test=(shorter, y))
    assert_close(run.test_risk[-1], half_square(call(run.model.module, shorter), y).mean().item())
    with pytest.raises(sg.InputError, match="same form"):
        sg.train(model, inputs, y, "squared", 0.1, 3, sg.ReplaceOne(shorter, y))
    with pytest.raises(sg.InputError, match=r"module\.float\(\)"):
        sg.train(model, pick(inputs, slice(4)), y[:4], step_size=0.1, dtype="float32")


def test_later_changes_to_either_module_do_not_reach_the_model():
    module = perceptron()
    module[0].requires_grad_(False)
    model, expected = sg.from_torch(module), module(X).detach().numpy()[:, 0]
    for weight in [*module.parameters(), *model.module.parameters()]:
        weight.data.zero_()
    assert_close(model.predict(X), expected)
