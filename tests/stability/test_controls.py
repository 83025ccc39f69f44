"""Stability on outputs and its two controls, against plain loops."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from long_jobs import stop_at
from plain_loops import convolutional, images, plain_loop
from torch import nn, optim

import stablegd as sg

X, Y = images()
LOSS = nn.CrossEntropyLoss()
BY_FOLD = sg.LeaveGroupOut(np.arange(40) % 2)
ADAMW = sg.Algorithm(
    lambda module: optim.AdamW(module.parameters(), 0.02),
    lambda optimizer: optim.lr_scheduler.CosineAnnealingLR(optimizer, 12),
    batch_size=16,
)


def train(module, algorithm=ADAMW, X=X, y=Y, steps=8, neighbours=BY_FOLD, **options):
    model = sg.from_torch(module)
    return sg.train(model, X, y, LOSS, None, steps, neighbours, algorithm=algorithm, **options)


@torch.no_grad()
def squares(first, second):
    weights = (nn.utils.parameters_to_vector(m.parameters()) for m in (first, second))
    moved = (first(X) - second(X)).square().sum(dim=1).mean()
    return np.array([moved.item(), torch.sub(*weights).square().sum().item()])


@pytest.mark.parametrize("form", ["tensors", "dataset", "interrupted"])
def test_neighbours_and_the_other_seed_match_plain_loops(form):
    module = convolutional(norm=True)
    if form == "interrupted":
        with pytest.raises(sg.Interrupted) as stop:
            train(module, steps=12, progress=stop_at(3), evaluate_every=5)
        run = stop.value.run
    elif form == "dataset":
        run = train(module, X=torch.utils.data.TensorDataset(X, Y), y=None, test=images(5, 1))
    else:
        run = train(module)
    full, last = plain_loop(module, X, Y, ADAMW, run.steps), run.stability_table().iloc[-1]
    folds = [plain_loop(module, X, Y, ADAMW, run.steps, np.arange(k, 40, 2)) for k in range(2)]
    wanted = {
        "neighbours": np.mean([squares(full, fold) for fold in folds], axis=0),
        "seed": squares(full, plain_loop(module, X, Y, replace(ADAMW, seed=1), run.steps)),
    }
    for change, distances in wanted.items():
        found = last[[f"outputs_{change}", f"weights_{change}"]].to_numpy()
        np.testing.assert_allclose(found**2, distances, rtol=1e-7)
    assert 0 < last["outputs_rounding"] < 1e-12


def test_the_rounding_control_is_a_plain_loop_from_the_next_floats():
    module = convolutional()
    algorithm = sg.Algorithm(lambda m: optim.SGD(m.parameters(), 0.5, foreach=False), batch_size=8)
    nudged = copy.deepcopy(module)
    for weight in nudged.parameters():
        weight.data += torch.from_numpy(np.spacing(weight.detach().abs().numpy()))
    table = train(module, algorithm, neighbours=None).stability_table()
    for at in (0, -1):
        loops = (plain_loop(m, X, Y, algorithm, table["step"].iloc[at]) for m in (module, nudged))
        # After the start, the two implementations round differently by as much as the nudge.
        ratio = table["weights_rounding"].iloc[at] / np.sqrt(squares(*loops)[1])
        assert ratio == pytest.approx(1, rel=1e-9 if at == 0 else 0.5)
    assert "no neighbours" in table.attrs["notes"][0]


def test_the_controls_are_trained_once_and_noise_alone_gives_a_seed():
    calls = []
    algorithm = sg.Algorithm(lambda m: calls.append(0) or optim.SGD(m.parameters(), 0.1))
    run = train(convolutional(dropout=0.3), algorithm, steps=2, neighbours=None)
    assert run.stability_table()["outputs_seed"].iloc[-1] > 1e-4
    calls.clear()
    run.stability_table()
    assert not calls


@pytest.mark.parametrize("step_size", [0.2, "auto"])
def test_a_built_in_model_has_output_distances_and_no_seed(step_size):
    inputs, targets = X.flatten(1).numpy(), 1.0 * Y.numpy()
    run = sg.train(sg.LinearModel.zeros(16), inputs, targets, "squared", step_size, 5, BY_FOLD)
    weights, kept = np.zeros((3, 16)), np.arange(40) % 2 != np.array([[2], [0], [1]])
    for size in run.step_sizes:
        weights -= size * (kept * (weights @ inputs.T - targets)) @ inputs / 40
    table = run.stability_table()
    wanted = np.mean(((weights[1:] - weights[0]) @ inputs.T) ** 2)
    assert table["outputs_neighbours"].iloc[-1] ** 2 == pytest.approx(wanted)
    assert table["outputs_seed"].isna().all()
    assert table["weights_rounding"].iloc[0] > 0
    assert any("no batches and no noise" in note for note in table.attrs["notes"])


def test_it_says_when_the_rows_do_no_more_than_rounding():
    inputs, targets = X.flatten(1).numpy().copy(), 1.0 * Y.numpy()
    inputs[0] = 0  # this row has no gradient
    model = sg.LinearModel(np.ones(16))
    run = sg.train(model, inputs, targets, "squared", 0.01, 1, sg.LeaveOneOut([0]))
    assert "weights no more than rounding" in " ".join(run.stability_table().attrs["notes"])
