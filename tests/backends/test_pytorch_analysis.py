"""The curvature, the leave-one-out estimate and the bounds of a module."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from oracles import assert_close, named_bounds, network, sample
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torch_cases import (
    Tagger,
    Wrapped,
    cross_entropy,
    dense_hessian,
    derivatives,
    half_square,
    perceptron,
    pick,
    seeded,
    table,
    tagged,
)

import stablegd as sg
from stablegd.backends.pytorch import passes, probe


def ends(result):
    assert result.converged
    return [result.smallest, result.largest]


@pytest.mark.parametrize("kept_bytes", [1 << 20, 0], ids=["kept", "read again"])
def test_a_shuffling_loader_with_a_short_batch_weights_every_row_alike(kept_bytes, monkeypatch):
    monkeypatch.setattr("stablegd.spectrum.risk._KEPT_BYTES", kept_bytes)
    module, (X, y) = perceptron(3, width=2), table(11, classes=3)
    loader = DataLoader(TensorDataset(X, y), 5, shuffle=True)
    found = sg.curvature(sg.from_torch(module), loader, loss=nn.CrossEntropyLoss())
    spectrum = np.linalg.eigvalsh(dense_hessian(module, X, y, cross_entropy))
    assert_close(ends(found), spectrum[[0, -1]])


def test_batches_may_hold_several_inputs_and_differ_in_shape():
    model, (X, y) = sg.from_torch(seeded(Tagger)), tagged()
    X["mask"][5:, 2:] = False
    expected = ends(sg.curvature(model, X, y))
    rows = [(tuple(pick(X, row).values()), y[row]) for row in range(8)]
    assert_close(ends(sg.curvature(model, DataLoader(rows, 3))), expected)
    short = pick(X, slice(5, 8))
    short |= {"ids": short["ids"][:, :2], "mask": short["mask"][:, :2]}
    ragged = [(pick(X, slice(5)), y[:5]), (short, y[5:])]
    assert_close(ends(sg.curvature(model, ragged)), expected)


@pytest.mark.parametrize("kept_bytes", [1 << 20, 0], ids=["kept", "read again"])
def test_a_loader_whose_data_change_is_refused(kept_bytes, monkeypatch):
    monkeypatch.setattr("stablegd.spectrum.risk._KEPT_BYTES", kept_bytes)
    model, (X, y) = sg.from_torch(perceptron()), table(40)
    data, generator = TensorDataset(X, y), torch.Generator().manual_seed(0)
    for loader in (
        DataLoader(data, 25, shuffle=True, drop_last=True, generator=generator),
        DataLoader(data, 40, collate_fn=lambda _: (X + 1e-9 * torch.randn(40, 3), y)),
        DataLoader(data, 40, collate_fn=lambda _: (X, y[torch.randperm(40)])),
    ):
        with pytest.raises(sg.InputError, match="other rows on each pass"):
            sg.curvature(model, loader)


def test_what_is_no_loader_is_explained():
    model, (X, y) = sg.from_torch(perceptron()), table()
    cases = [(X, "y is missing"), ([], "no batches"), ([(X,)], "of 1"), (iter([]), "only once")]
    for loader, message in cases:
        with pytest.raises(sg.InputError, match=message):
            sg.curvature(model, loader)
    with pytest.raises(sg.InputError, match="fixed order"):
        sg.curvature(model, [(X, y)], sample_weight=np.ones(12))


def test_graphs_that_do_not_fit_are_rebuilt_with_the_same_result(monkeypatch):
    monkeypatch.setattr(probe, "_CHUNK_BYTES", 200)
    monkeypatch.setattr(passes, "_KEPT_BYTES", 1100)
    module, (X, y), calls = perceptron(), table(40), []
    expected = dense_hessian(module, X, y, half_square)[3]
    module.register_forward_pre_hook(lambda _, inputs: calls.append(len(inputs[0])))
    product = sg.from_torch(module).hessian_operator(X, y)
    calls.clear()
    assert_close(product(np.eye(26)[3]), expected)
    assert 0 < sum(calls) < 40


@pytest.mark.parametrize("seed", range(4))
def test_a_float32_module_converges_and_shows_no_false_negative_eigenvalue(seed):
    X = np.random.default_rng(seed).normal(size=(10, 200)).astype(np.float32)
    model = sg.from_torch(seeded(lambda: nn.Linear(200, 1, bias=False)).float())
    found = sg.curvature(model, X, X[:, 0])
    assert (found.smallest, found.tolerance, found.converged) == (0, 1e-5, True)
    assert found.products < 30
    assert_close(found.largest, np.linalg.norm(X, 2) ** 2 / 10, 1e-5)
    with pytest.raises(sg.InputError, match=r"module\.double\(\)"):
        sg.curvature(model, X, X[:, 0], tolerance=1e-9)


def test_the_kernel_is_the_same_in_blocks():
    module, X = perceptron(2), table()[0]
    jacobian, model = derivatives(module(X), module).numpy(), sg.from_torch(module, chunk_rows=5)
    expected = (jacobian @ jacobian.T).reshape(12, 2, 12, 2)
    assert_close(sg.tangent_kernel(model, X), expected)
    assert_close(sg.tangent_kernel(model, X[:7], X[1:]), expected[:7, :, 1:])


@pytest.mark.parametrize(("name", "loss"), [("squared", half_square), ("logistic", None)])
def test_the_estimate_matches_that_of_the_built_in_network(name, loss):
    net, (X, y) = network(3, 8), sample(14, 3, name)
    y = y if loss else (y > 0).astype(int)
    run = sg.train(sg.from_torch(net.to_torch()), X, y, loss or nn.BCEWithLogitsLoss(), 0.3, 6)
    ours = sg.estimate_leave_one_out(run)
    theirs = sg.estimate_leave_one_out(sg.train(net, X, y, name, 0.3, 6))
    assert_close(ours.risk, theirs.risk)
    assert_close(ours.audit.measured_risk, theirs.audit.measured_risk)
    assert_close(ours.influence(torch.tensor(X[0]), 1), theirs.influence(X[0], 1))


def test_the_estimate_follows_real_runs_with_ids_and_a_loss_that_is_not_convex():
    def cauchy(outputs, targets):
        return torch.log1p(4 * (outputs - targets) ** 2)

    model, (X, y) = sg.from_torch(seeded(Tagger)), tagged(16)
    run = sg.train(model, X, y, cauchy, 0.01, 8, sg.LeaveOneOut())
    estimate = sg.estimate_leave_one_out(run)
    assert estimate.trusted_through == 8
    assert estimate.risk[-1] - run.train_risk[-1] == pytest.approx(run.gap[-1], rel=0.05)
    assert estimate.influence(pick(X, slice(2))).shape == (2, 16)
    with pytest.raises(sg.InputError, match="one output"):
        sg.estimate_leave_one_out(
            sg.train(sg.from_torch(perceptron(3)), *table(6, 3), "softmax", 1)
        )


def wave(outputs, targets):
    """For a linear module and ‖x‖ ≤ 1, its L, β, ρ and ε are all 1."""
    return 1 - torch.cos(outputs - targets)


def wave_run(**options):
    X, y = table(200)
    X, module = X / X.norm(dim=1, keepdim=True), seeded(lambda: nn.Linear(3, 1, bias=False))
    scheme = sg.ReplaceOne(-X[:3], y[:3] + 1)
    return sg.train(sg.from_torch(module), X, y + 1.6, wave, 0.1, 12, scheme, **options)


def test_measured_eigenvalues_sharpen_the_general_bounds_and_are_marked_as_assumed():
    run, constants = wave_run(checkpoints=range(12)), sg.Constants(1, 1, 1, 1)
    plain = named_bounds(run, constants=constants)
    measured = named_bounds(run, constants=constants, curvatures=sg.curvature_along(run))
    distance, lowest = 0.0, []
    for model in run.checkpoint_models[:-1]:
        X, y = torch.tensor(run.X), torch.tensor(run.y)[:, None]
        lowest.append(np.linalg.eigvalsh(dense_hessian(model.module, X, y, wave))[0])
        distance += 0.1 * min(1, max(0, -lowest[-1]) + distance / 2) * distance + 0.2 / 200
    assert min(lowest) < 0
    assert_close(measured["pointwise_stability"].value, distance**2)
    assert (run.stability <= measured["pointwise_stability"].curve).all()
    for name in ("pointwise_gap_recursion", "pointwise_stability", "pointwise_gap"):
        assert measured[name].applies
        assert measured[name].value < 0.9 * plain[name].value
        (claim,) = (h for h in measured[name].hypotheses if "measured λmin" in h.statement)
        assert claim.status == "assumed"
    assert measured["weakly_convex_gap"].value == plain["weakly_convex_gap"].value


def test_steps_between_checkpoints_and_unconverged_measurements_only_loosen_the_bound():
    def bound(run, curvatures):
        declared = {"constants": sg.Constants(1, 1, 1, 1), "curvatures": curvatures}
        return named_bounds(run, **declared)["pointwise_stability"]

    dense, sparse = wave_run(checkpoints=range(12)), wave_run(checkpoints=[])
    curvatures = sg.curvature_along(sparse)
    unsure = [replace(entry, smallest_converged=False) for entry in curvatures]
    between, unknown = bound(sparse, curvatures), bound(sparse, unsure)
    assert bound(dense, sg.curvature_along(dense)).value < between.value < unknown.value
    assert unknown.value == bound(sparse, None).value
    assert any("does not bound the steps between" in h.detail for h in between.hypotheses)
    with pytest.raises(sg.InputError, match="13 checkpoints"):
        bound(dense, curvatures)
    with pytest.raises(sg.InputError, match="constants=Constants"):
        sg.bounds(sparse, curvatures=curvatures)


@pytest.mark.parametrize(
    ("constants", "claim"),
    [
        (sg.Constants(1, 0.01, 1), "‖∇²ℓ‖ ≤ β"),
        (sg.Constants(1, 1, 1, 0.001), "∇²ℓ ⪰ −εI"),
        (sg.Constants(1, 1, 0.001), "‖∇³ℓ‖ ≤ ρ"),
    ],
)
def test_a_constant_that_a_measurement_contradicts_fails(constants, claim):
    run = wave_run(checkpoints=[])
    found = named_bounds(run, constants=constants, curvatures=sg.curvature_along(run))
    (failed,) = (h for h in found["pointwise_stability"].hypotheses if claim in h.statement)
    assert failed.status == "failed"
    assert "The measured eigenvalues show" in failed.detail


@pytest.mark.parametrize(
    ("module", "loss", "kink"),
    [
        (perceptron(activation=nn.ReLU), "squared", "ReLU"),
        (Wrapped(lambda at, x: at[0](x).clamp(min=-9), perceptron()), "squared", "Clamp"),
        (nn.Sequential(perceptron(2), nn.MaxPool1d(2)), "squared", "MaxPool"),
        (perceptron(), nn.L1Loss(), "Abs"),
    ],
)
def test_with_a_kink_the_measurements_hold_and_the_theorems_do_not(module, loss, kink):
    run = sg.train(sg.from_torch(module), *table(), loss, 0.001, 2)
    for bound in sg.bounds(run, constants=sg.Constants(100, 100, 100)):
        assert bound.applies_through == -1
        assert kink in bound.hypotheses[0].detail
        assert "The measurements hold, and the theorems do not" in bound.hypotheses[0].detail


def test_bounds_take_ids_classes_and_a_frozen_relu():
    features = perceptron(3, nn.ReLU).requires_grad_(False)
    X, y = tagged()
    for module, data, loss, scheme in (
        (nn.Sequential(features, perceptron(3)), table(8, 3), cross_entropy, sg.KFold(2)),
        (seeded(Tagger), (X, y), "squared", sg.ReplaceOne(*tagged(2, seed=1))),
    ):
        model = sg.from_torch(module)
        run = sg.train(model, *data, loss, 0.001, 2, scheme)
        found = named_bounds(run, constants=sg.Constants(100, 100, 100), comparator=model)
        assert found["weakly_convex_true_risk"].applies
        assert not any(bound.applies for bound in sg.bounds(run))


def test_a_loss_without_curvature_gives_a_hessian_of_zeros():
    model, X = sg.from_torch(torch.nn.Linear(3, 1)), np.random.default_rng(0).normal(size=(30, 3))
    found = sg.curvature(model, X, X[:, :1], loss=torch.nn.L1Loss())
    assert (found.smallest, found.largest) == (0, 0)
    run = sg.train(model, X, X[:, :1], torch.nn.L1Loss(), 0.05, 3)
    assert np.isfinite(sg.estimate_leave_one_out(run).risk).all()


def test_the_hessian_and_the_gradient_use_batch_statistics_and_no_dropout():
    def build():
        fixed = nn.BatchNorm1d(4).eval()
        layers = nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Dropout(0.5), fixed
        return nn.Sequential(*layers, nn.Linear(4, 1))

    module, (X, y) = seeded(build), table()
    model, predictions = sg.from_torch(module, chunk_rows=5), sg.from_torch(module).predict(X)
    product, gradient = model.hessian_operator(X, y), model.gradient(X, y)
    columns = [product(unit) for unit in np.eye(gradient.size)]
    assert_close(model.predict(X), predictions)
    assert module[1].num_batches_tracked == model.module[1].num_batches_tracked == 0
    module[3].eval()
    assert_close(columns, dense_hessian(module, X, y, half_square))
    assert_close(gradient, derivatives(half_square(module(X), y).mean(), module)[0].numpy())
