"""A Run's table, plot, suspects and report."""

import re

import numpy as np
import pytest
import torch
from plain_loops import convolutional, images
from scipy import special
from sklearn.model_selection import TimeSeriesSplit
from torch import nn

import stablegd as sg

GENERATOR = np.random.default_rng(0)
X = GENERATOR.normal(size=(60, 3)) + 5 * np.eye(3)[np.arange(60) % 3]
CLASSES = np.where(np.arange(60) == 7, 2, np.arange(60) % 3)
BINARY = 1 * (CLASSES == 2)
NUMBERS = X @ [1.0, -1, 0.5] + 0.1 * GENERATOR.normal(size=60) + 4 * (np.arange(60) == 7)


def linear(outputs, *more):
    layer = nn.Linear(3, outputs).double()
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return sg.from_torch(nn.Sequential(layer, *more))


def train(model, y, loss="squared", steps=25, neighbours=sg.KFold(3), **options):  # noqa: B008
    return sg.train(model, X, y, loss, 0.1, steps, neighbours, **options)


def logits(f):
    return special.softmax(f, axis=1) if f.ndim > 1 else special.expit(np.c_[-f, f])


@pytest.mark.parametrize(
    ("model", "y", "loss", "chances"),
    [
        (sg.LinearModel(np.zeros((3, 3))), CLASSES, "softmax", logits),
        (sg.LinearModel(np.zeros((3, 3))), np.eye(3)[CLASSES], "squared", lambda f: f),
        (sg.LinearModel.zeros(3), 2 * BINARY - 1, "logistic", logits),
        (sg.LinearModel.zeros(3), BINARY, "squared", lambda f: np.c_[1 - f, f]),
        (sg.LinearModel.zeros(3), 2 * BINARY - 1, "log_cosh", lambda f: np.c_[1 - f, 1 + f] / 2),
        (linear(3), CLASSES, nn.CrossEntropyLoss(label_smoothing=0.1), logits),
        (linear(3, nn.LogSoftmax(1)), CLASSES, nn.NLLLoss(), np.exp),
        (linear(1), 1.0 * BINARY, nn.BCEWithLogitsLoss(), logits),
        (linear(1, nn.Sigmoid()), 1.0 * BINARY, nn.BCELoss(), lambda f: np.c_[1 - f, f]),
    ],
)
def test_a_wrong_class_comes_first_under_any_loss(model, y, loss, chances):
    run = train(model, y, loss)
    found, wanted = run.suspects(), chances(run.held_out_predictions)
    given = CLASSES if wanted.shape[1] == 3 else BINARY
    assert found["row"].iloc[0] == 7
    assert found["score"].is_monotonic_decreasing
    found = found.sort_index()
    np.testing.assert_allclose(found["score"], 1 - wanted[range(60), given].clip(0, 1), atol=1e-12)
    assert np.array_equal(found["target"], y if y.ndim == 1 else CLASSES)
    assert np.array_equal(found["target"] == found["prediction"], wanted.argmax(axis=1) == given)


def test_a_wrong_number_is_scored_in_robust_deviations():
    run = train(sg.LinearModel.zeros(3), NUMBERS, neighbours=sg.LeaveOneOut(np.arange(3, 18)))
    sizes, worst = np.abs(run.held_out_predictions - NUMBERS[3:18]), run.suspects().iloc[0]
    assert (worst["row"], worst["target"]) == (7, NUMBERS[7])
    assert worst["score"] == pytest.approx(sizes[4] / np.median(sizes) * 0.67449, rel=1e-4)


def test_outputs_in_other_units_are_scored_by_their_loss():
    run = train(linear(1), 1.0 * CLASSES, nn.PoissonNLLLoss(), steps=3)
    f = run.held_out_predictions
    np.testing.assert_allclose(run.suspects().sort_index()["score"], np.exp(f) - CLASSES * f)


def test_the_table_and_the_plot_follow_the_evaluated_steps(tmp_path):
    run = train(sg.LinearModel.zeros(3), NUMBERS, evaluate_every=10, test=(X[:5], NUMBERS[:5]))
    table = run.table()
    assert table["step"].tolist() == [0, 10, 20, 25]
    assert table["test_risk"].iloc[0] == pytest.approx(np.mean(NUMBERS[:5] ** 2) / 2)
    lines = {line.get_label(): line for line in run.plot(tmp_path / "run.png").axes[0].lines}
    assert np.array_equal(lines["held-out rows"].get_xydata(), table[["step", "held_out_risk"]])
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


def test_without_neighbours_each_view_says_what_it_needs(tmp_path):
    run = train(sg.LinearModel.zeros(3), NUMBERS, steps=0, neighbours=None)
    assert list(run.table()) == ["step", "train_risk", "step_size"]
    assert len(run.plot().axes) == 1
    with pytest.raises(sg.InputError, match="neighbours=KFold"):
        run.suspects()
    assert "has no neighbours" in run.report(tmp_path / "run.html").read_text()
    with pytest.raises(sg.InputError, match="a folder that exists"):
        run.report(tmp_path / "absent" / "run.html")


@pytest.mark.parametrize("neighbours", [TimeSeriesSplit(2), sg.LeaveOneOut([7])])
def test_the_report_of_plain_descent_has_its_error_and_bounds(tmp_path, neighbours):
    run = train(sg.TwoLayerNet.random(3, 8), NUMBERS, steps=4, neighbours=neighbours)
    page = run.report(tmp_path / "run.html", controls=False).read_text()
    error = np.sqrt(np.mean((run.held_out_predictions - NUMBERS[run.held_out_rows]) ** 2))
    assert f"root mean squared error is <b>{error:.3g}</b>" in page
    assert ("The true one is" in page) == (len(run.held_out_rows) > 1)
    assert f"{sum(bound.applies for bound in sg.bounds(run))} of " in page
    assert "controls were not trained" in page


def test_the_report_of_real_training_stands_alone_and_escapes_names(tmp_path):
    module = type("<script>", (nn.Sequential,), {})(*convolutional(norm=True))
    algorithm = sg.Algorithm(lambda m: torch.optim.AdamW(m.parameters(), 0.05), batch_size=16)
    (inputs, labels), loss = images(), nn.CrossEntropyLoss()
    run = sg.train(
        sg.from_torch(module),
        inputs,
        labels,
        loss,
        None,
        7,
        sg.KFold(2),
        algorithm=algorithm,
        evaluate_every=3,
    )
    page = run.report(tmp_path / "run.html").read_text()
    accuracy = np.mean(run.held_out_predictions.argmax(axis=1) == labels.numpy())
    assert f"an accuracy of {accuracy:.1%}" in page
    assert f"It is {run.held_out_risk.min():.3g} there" in page
    assert "&lt;script&gt;" in page
    assert not re.search(r"<script|<link|https?:|src=\"(?!data:)", page)
    for phrase in ("AdamW", "another seed", "a PyTorch optimiser, batch_size, batch stat"):
        assert phrase in page


def test_the_report_names_the_peak_of_a_schedule(tmp_path):
    inputs = np.eye(4)
    run = sg.train(sg.LinearModel.zeros(4), inputs, inputs[0], step_size=[0.1, 0.7, 0.2], steps=3)
    assert "from 0.1 to 0.2 with a peak of 0.7" in run.report(tmp_path / "run.html").read_text()
