"""Momentum, weight decay, row weights, softmax and the automatic step."""

import numpy as np
import oracles
import pytest
import torch
from folding import left_out
from oracles import assert_close, network, sample

import stablegd as sg
from stablegd.models.losses import as_loss
from stablegd.training import engine

X, Y = sample(24, 3)
CLASSES = np.arange(24) % 3
WEIGHTS = np.random.default_rng(0).uniform(0, 2, 24)


def losses(net, w, targets, loss):
    if loss == "softmax":
        outputs = oracles.forward(net, w, torch.tensor(X))
        return torch.nn.functional.cross_entropy(outputs, torch.tensor(targets), reduction="none")
    return (oracles.forward(net, w, torch.tensor(X)).ravel() - torch.tensor(targets)) ** 2 / 2


def refit(net, targets, loss, weights, momenta):
    """Return every iterate of PyTorch's own Nesterov descent."""
    w = torch.tensor(net.parameters, requires_grad=True)
    optimiser = torch.optim.SGD([w], lr=0.4, momentum=0.5, nesterov=True, weight_decay=0.02)
    path = [w.detach().clone()]
    for momentum in momenta:
        optimiser.param_groups[0]["momentum"] = max(momentum, 1e-300)
        optimiser.zero_grad()
        (torch.tensor(weights) @ losses(net, w, targets, loss)).backward()
        optimiser.step()
        path.append(w.detach().clone())
    return path


@pytest.mark.parametrize("momentum", [0.0, 0.8, "auto"])
@pytest.mark.parametrize(("loss", "targets"), [("squared", Y), ("softmax", CLASSES)])
def test_every_run_matches_pytorchs_optimiser(loss, targets, momentum):
    net = network(3, 5, "gelu", "both", outputs=3 if loss == "softmax" else 1)
    momenta = [t / (t + 3) if momentum == "auto" else momentum for t in range(21)]
    options = {"momentum": momentum, "weight_decay": 0.02, "sample_weight": WEIGHTS}
    folds = sg.LeaveGroupOut(np.arange(24) // 8)
    run = sg.train(net, X, targets, loss, 0.4, 21, folds, keep_neighbours=True, **options)
    shares, held_out = WEIGHTS / WEIGHTS.sum(), np.zeros(22)
    path = refit(net, targets, loss, shares, momenta)
    assert_close(run.model.parameters, path[-1].numpy())
    assert_close(run.best_model.parameters, path[run.best_step].numpy())
    assert_close(run.train_risk, [shares @ losses(net, w, targets, loss).numpy() for w in path])
    for fold, kept in enumerate(run.best_neighbours):
        out = np.arange(24) // 8 == fold
        path = refit(net, targets, loss, shares * ~out, momenta)
        held_out += [(shares * out) @ losses(net, w, targets, loss).numpy() for w in path]
        assert_close(kept.parameters, path[run.best_step].numpy())
    assert_close(run.held_out_risk, held_out)


def test_the_weighted_softmax_curvature_matches_a_dense_hessian():
    net = network(3, 4, trained="both", outputs=3)
    run = sg.train(net, X, CLASSES, "softmax", 0.5, 3, sample_weight=WEIGHTS)
    shares = torch.tensor(run.sample_weight.copy())
    dense = oracles.dense_hessian(
        lambda w: shares @ losses(net, w, CLASSES, "softmax"), run.model.parameters
    )
    found = sg.curvature_along(run)[-1]
    assert_close([found.smallest, found.largest], np.linalg.eigvalsh(dense)[[0, -1]], 1e-7)


def test_softmax_survives_huge_outputs():
    f, y = np.array([[1e4, -1e4, 0.0]]), np.array([[0.0, 1.0, 0.0]])
    assert as_loss("softmax").value(f, y) == [2e4]
    net = sg.TwoLayerNet([[100.0]], f)
    assert sg.train(net, [1.0], [1], "softmax", 1e-9, 1).train_risk[0] == pytest.approx(2e4)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_automatic_step_follows_growing_curvature_where_a_fixed_one_diverges(dtype):
    net = sg.TwoLayerNet.random(3, 4, activation="gelu", trained="both")
    arguments, options = (net, X, 30 * Y, "squared"), {"momentum": "auto", "dtype": dtype}
    run = sg.train(*arguments, "auto", 300, **options)
    found = sg.curvature_along(run)
    sharpest = np.array([max(c.largest, -c.smallest) for c in found])
    assert sharpest[-1] > 5 * sharpest[0]
    assert (np.diff(run.step_sizes) <= 0).all()
    assert run.step_sizes[-1] * sharpest[-1] < 1
    assert run.train_risk[-1] < run.train_risk[0] / 3
    with pytest.raises(sg.DivergenceError):
        sg.train(*arguments, 0.8 / sharpest[0], 300, **options)


def test_the_automatic_step_of_a_quadratic_is_its_closed_form():
    run = sg.train(sg.LinearModel.zeros(3), X * [1, 3, 1], Y, step_size="auto", steps=9)
    scaled = X * [1, 3, 1]
    assert_close(run.step_sizes, np.full(9, 0.8 / np.linalg.norm(scaled, 2) ** 2 * 24), 1e-4)


def test_an_automatic_run_that_diverges_begins_again(monkeypatch):
    monkeypatch.setattr(engine, "STEP_TIMES_SHARPNESS", 6.0)
    run = sg.train(sg.LinearModel.zeros(3), X, Y, step_size="auto", steps=200)
    assert run.step_sizes[-1] * np.linalg.norm(X, 2) ** 2 / 24 == pytest.approx(1.5, rel=0.05)


def test_rounds_and_threads_do_not_change_an_automatic_run(monkeypatch):
    def outcome(n_jobs):
        options = {"momentum": "auto", "patience": 30, "dtype": "float32", "n_jobs": n_jobs}
        run = sg.train(
            network(3, 8, trained="both"), X, Y, "squared", "auto", 150, sg.KFold(4), **options
        )
        return np.concatenate([run.step_sizes, run.held_out_risk, run.best_model.parameters])

    usual = outcome(2)
    monkeypatch.setattr(engine.Engine, "_round_length", lambda *_: 3)
    np.testing.assert_array_equal(outcome(1), usual)


def test_stratified_folds_share_out_each_class():
    labels = np.repeat(["a", "b", "c"], [14, 7, 3])
    folds = left_out(sg.KFold(4, stratify=labels), X, Y[:, None])
    counts = np.array([[np.sum(labels[rows] == name) for name in "abc"] for rows in folds])
    assert (np.ptp(counts, axis=0) <= 1).all()
    assert counts.sum(axis=1).tolist() == [6] * 4


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"momentum": 0.5}, "momentum"),
        ({"weight_decay": 0.1}, "weight decay"),
        ({"sample_weight": WEIGHTS}, "row weights"),
        ({"step_size": "auto"}, "automatic step sizes"),
    ],
)
def test_the_theory_declines_and_says_why(options, named):
    run = sg.train(sg.TwoLayerNet.random(3, 64), X, Y, steps=3, **options)
    for bound in sg.bounds(run):
        assert (bound.applies_through, abs(bound.value)) == (-1, np.inf)
        assert f"uses {named}" in bound.hypotheses[0].detail
    if "step_size" not in options:
        for function in (sg.certify, sg.estimate_leave_one_out, sg.oracle, sg.decompose_error):
            with pytest.raises(sg.InputError, match=f"uses {named}"):
                function(run)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"momentum": 1}, "momentum is 1"),
        ({"momentum": "fast"}, "Use 'auto'"),
        ({"weight_decay": -1}, "weight_decay is -1"),
        ({"sample_weight": -WEIGHTS}, "negative in row 0"),
        ({"sample_weight": 0 * WEIGHTS}, "weight is zero"),
        ({"sample_weight": CLASSES, "neighbours": sg.LeaveOneOut([0])}, "left-out row has weight"),
        ({"loss": "softmax"}, "one output for each class"),
        ({"step_size": "auto", "stop_exponent": 0.5}, "fixed in advance"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises(sg.InputError, match=message):
        sg.train(network(3, 4), X, Y, **options)


def test_a_class_number_out_of_range_names_its_row():
    with pytest.raises(sg.InputError, match=r"row 2.*0 to 1"):
        sg.train(network(3, 4, outputs=2), X, CLASSES, "softmax")
