"""The monitor's numbers, against dense Hessians and real optimisers."""

import copy
import json
import re
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset
from torch_cases import dense_hessian

import stablegd as sg
from stablegd.monitor import snapshot
from stablegd.monitor.update import updates


def classifier(rows=40, width=4):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(3, width), nn.Tanh(), nn.Linear(width, 3)).double()
    X = torch.randn(rows, 3, dtype=torch.float64)
    return module, X, (X + torch.randn_like(X)).argmax(dim=1)


def descend(module, optimiser, loss, X, y, monitor, steps):
    for _ in range(steps):
        optimiser.zero_grad()
        loss(module(X), y).backward()
        optimiser.step()
        monitor.step()


def assert_matches_dense(row, module, loss, batches, names=None):
    module = copy.deepcopy(module).eval()
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm1d) and row.batch_statistics:
            layer.train().track_running_stats = False
    weights = {n: w for n, w in module.named_parameters() if names is None or n in names}

    def risk(vector):
        parts = vector.split([w.numel() for w in weights.values()])
        values = {n: part.view_as(weights[n]) for n, part in zip(weights, parts, strict=True)}
        losses = [
            len(y) * loss(torch.func.functional_call(module, values, X), y) for X, y in batches
        ]
        return sum(losses) / sum(len(y) for _, y in batches)

    vector = nn.utils.parameters_to_vector(weights.values()).detach()
    spectrum = torch.linalg.eigvalsh(torch.autograd.functional.hessian(risk, vector)).numpy()
    assert row.smallest_converged
    assert row.largest_converged
    assert row.loss == pytest.approx(risk(vector).item())
    assert (row.smallest, row.largest) == pytest.approx(spectrum[[0, -1]], rel=1e-6)


def test_every_record_matches_a_dense_hessian():
    (module, X, y), loss = classifier(), nn.CrossEntropyLoss()
    module.insert(1, nn.BatchNorm1d(4).double())
    module.insert(3, nn.Dropout(0.2))
    optimiser = torch.optim.AdamW(module.parameters(), 0.02)
    loader = DataLoader(TensorDataset(X, y), 16)  # the last batch is short
    monitor = sg.Monitor(module, optimiser, loss, loader, every=5, tolerance=1e-8)
    for _ in range(3):
        assert_matches_dense(monitor.table().iloc[-1], module, loss, list(loader))
        descend(module, optimiser, loss, X, y, monitor, 5)
    table = monitor.table()
    assert table.step.tolist() == [0, 5, 10, 15]
    assert table.batch_statistics.all()
    assert table.margin.isna().tolist() == [True, False, False, False]
    np.testing.assert_allclose(table.threshold, 38)


def test_batch_norm_is_measured_as_the_last_step_used_it():
    (module, X, y), loss = classifier(), nn.CrossEntropyLoss()
    module.insert(1, nn.BatchNorm1d(4).double())
    optimiser, batches = torch.optim.SGD(module.parameters(), 0.1), [(X, y)]
    monitor = sg.Monitor(module, optimiser, loss, batches, every=1, tolerance=1e-8)
    for frozen in (False, True):
        optimiser.zero_grad()
        loss(module.train(not frozen)(X), y).backward()
        optimiser.step()
        module.eval()  # to validate
        assert monitor.step()["batch_statistics"] is not frozen
        assert_matches_dense(monitor.table().iloc[-1], module, loss, batches)


def test_each_measurement_is_returned_with_its_top_eigenvalues_and_trace():
    (module, X, y), loss = classifier(), nn.CrossEntropyLoss()
    optimiser = torch.optim.SGD(module.parameters(), 0.1)
    monitor = sg.Monitor(
        module, optimizer=optimiser, loss_function=loss, loader=[(X, y)], every=2, top=2, trace=30
    )
    assert monitor.step() is None
    row = monitor.step()
    assert json.loads(json.dumps(row)) == monitor.table().iloc[-1].to_dict()
    dense = dense_hessian(module, X, y, partial(nn.functional.cross_entropy, reduction="none"))
    values = [row["eigenvalue_1"], row["eigenvalue_2"]]
    assert values == pytest.approx(np.linalg.eigvalsh(dense)[:-3:-1], rel=1e-4)
    assert abs(row["estimated_trace"] - np.trace(dense)) < 4 * row["trace_standard_error"]
    assert monitor.eigenvectors["0.weight"].shape == (2, 4, 3)
    vectors = np.hstack([part.reshape(2, -1) for part in monitor.eigenvectors.values()])
    np.testing.assert_allclose(vectors @ dense, np.diag(values) @ vectors, atol=1e-3)


class Indirect(nn.Module):
    def __init__(self, block, call):
        super().__init__()
        self.block = block
        self.run = lambda h: call(self.block, h)

    def forward(self, h):
        return self.run(h)


class Nested(nn.Sequential):
    def forward(self, inputs):
        return super().forward(torch.cat(list(inputs["parts"].values()), dim=1))


@pytest.mark.parametrize("kind", ["lambda", "checkpoint", "pruned", "compiled", "nested"])
def test_a_module_that_is_awkward_to_copy_has_the_plain_ones_curvature(kind):
    (plain, X, y), loss = classifier(), nn.CrossEntropyLoss()
    plain.insert(1, nn.BatchNorm1d(4).double())
    module, batch = copy.deepcopy(plain), (X, y)
    if kind == "lambda":
        module = Indirect(module, lambda block, h: block(h))
    elif kind == "checkpoint":
        module = Indirect(module, partial(checkpoint, use_reentrant=False))
    elif kind == "pruned":
        prune.identity(module[0], "weight")
    elif kind == "compiled":
        module[0] = torch.compile(module[0], backend="eager")
    else:
        module = Nested(*module)
        batch = {"inputs": {"parts": {"z": X[:, :1], "a": X[:, 1:]}}, "labels": y}
    before = copy.deepcopy(module.state_dict())
    monitor = sg.Monitor(
        module, torch.optim.SGD(module.parameters()), loss, [batch], tolerance=1e-8
    )
    assert_matches_dense(monitor.table().iloc[0], plain, loss, [(X, y)])
    assert all(torch.equal(value, before[name]) for name, value in module.state_dict().items())


def exhaust_the_cpu():
    torch.empty(1 << 60, dtype=torch.uint8)


def exhaust_the_gpu():
    raise torch.OutOfMemoryError("CUDA out of memory")


@pytest.mark.parametrize("exhaust", [exhaust_the_cpu, exhaust_the_gpu, lambda: np.empty(1 << 57)])
def test_running_out_of_memory_costs_one_row(exhaust):
    (module, X, y), full = classifier(), [True]

    def loss(outputs, targets):
        if full[0]:
            exhaust()
        return nn.functional.cross_entropy(outputs, targets)

    with pytest.warns(sg.MeasurementWarning, match="Step 0 .* out of memory"):
        monitor = sg.Monitor(module, torch.optim.SGD(module.parameters()), loss, [(X, y)], every=1)
    with pytest.warns(sg.MeasurementWarning, match="Step 1 .* out of memory"):
        monitor.step()
    full[0] = False
    monitor.step()
    assert monitor.table().margin.isna().tolist() == [True, True, False]
    assert not monitor.table().diverged.any()


@pytest.mark.parametrize("kept_bytes", [0, 1 << 20])
def test_class_weights_ignored_targets_and_batches_of_two_shapes(kept_bytes, monkeypatch):
    monkeypatch.setattr(snapshot, "_KEPT_BYTES", kept_bytes)
    module, X, y = classifier()
    weighted = nn.CrossEntropyLoss(torch.tensor([1.0, 5.0, 0.2]).double())
    y[::7] = weighted.ignore_index

    def loss(outputs, targets):
        return weighted(outputs.flatten(0, 1), targets.flatten())

    cuts = [(slice(0, 12), 2), (slice(12, 16), 2), (slice(16, 40), 3)]
    batches = [(X[rows].view(-1, length, 3), y[rows].view(-1, length)) for rows, length in cuts]
    optimiser = torch.optim.SGD(module.parameters(), 0.1)
    monitor = sg.Monitor(module, optimiser, loss, batches, tolerance=1e-8)
    assert_matches_dense(monitor.table().iloc[0], module, loss, batches)


def test_groups_a_scheduler_and_a_layer_that_joins_later():
    (module, X, y), loss = classifier(), nn.functional.cross_entropy
    optimiser = torch.optim.SGD(module[0].parameters(), 0.4)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimiser, 0.5)
    monitor = sg.Monitor(module, optimiser, loss, [(X, y)], every=2, tolerance=1e-8)
    for _ in range(2):
        descend(module, optimiser, loss, X, y, monitor, 1)
        scheduler.step()
    first, second = (row for _, row in monitor.table().iterrows())
    assert_matches_dense(second, module, loss, [(X, y)], ["0.weight", "0.bias"])
    assert (first.learning_rate, second.learning_rate, second.threshold) == (0.4, 0.2, 2)
    assert second.estimated_growth == pytest.approx(1 - 0.2 * second.smallest)
    assert second.estimated_total_growth == pytest.approx(
        (1 - 0.4 * first.smallest) * (1 - 0.2 * (first.smallest + second.smallest) / 2)
    )
    optimiser.add_param_group({"params": module[2].parameters(), "lr": 0.3})
    descend(module, optimiser, loss, X, y, monitor, 2)
    assert_matches_dense(monitor.table().iloc[-1], module, loss, [(X, y)])
    assert monitor.table().learning_rate.iloc[-1] == 0.3


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"dampening": 0.5},
        {"momentum": 0.9},
        {"momentum": 0.5, "dampening": 0.3},
        {"momentum": 0.8, "nesterov": True},
    ],
)
def test_threshold_and_growth_are_those_of_sgd_on_a_quadratic(settings):
    w = torch.ones(3, dtype=torch.float64, requires_grad=True)
    optimiser = torch.optim.SGD([w], 0.1, **settings)
    (update,) = updates(optimiser)
    eigenvalues = torch.tensor([9.9 * update.threshold, 10.1 * update.threshold, -0.5])
    for _ in range(400):
        before, w.grad = w[2].item(), eigenvalues * w.detach()
        optimiser.step()
    assert abs(w[0]) < 0.1
    assert abs(w[1]) > 10
    assert update.growth(-0.5) == pytest.approx(w[2].item() / before)
    assert update.growth(0.5) == 1


def test_help_explains_every_column():
    module, X, y = classifier()
    optimiser = torch.optim.SGD(module.parameters())
    table = sg.Monitor(module, optimiser, nn.CrossEntropyLoss(), [(X, y)]).table()
    assert re.findall(r"\| `(\w+)` \|", sg.Monitor.table.__doc__) == list(table)


def test_warm_starts_save_products():
    (module, X, y), loss = classifier(100, 30), nn.CrossEntropyLoss()
    optimiser = torch.optim.SGD(module.parameters(), 0.05)
    monitor, cold = sg.Monitor(module, optimiser, loss, [(X, y)], every=2), []
    for step in (2, 4, 6, 8):
        descend(module, optimiser, loss, X, y, monitor, 2)
        cold.append(sg.Monitor(module, optimiser, loss, [(X, y)], seed=step).table().iloc[0])
    warm = monitor.table()[1:]
    np.testing.assert_allclose(warm.smallest, [row.smallest for row in cold], rtol=1e-3)
    assert warm.products.sum() < 0.9 * sum(row.products for row in cold)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_divergence_is_recorded_and_drawn(dtype, tmp_path):
    module, X, _ = classifier()
    module, X, loss = module.to(dtype), X.to(dtype), nn.MSELoss()
    module[1] = nn.Softplus()
    optimiser = torch.optim.SGD(module.parameters(), 30.0)
    monitor = sg.Monitor(module, optimiser, loss, [(X, X)], every=8)
    descend(module, optimiser, loss, X, X, monitor, 200)
    table = monitor.table()
    assert module[0].weight.isnan().any()
    assert table.margin[0] > table.threshold[0]
    assert table.diverged.tolist() == table.largest.isna().tolist()
    assert table.diverged.iloc[[0, -1]].tolist() == [False, True]
    figure = monitor.plot(tmp_path / "plot.svg")
    assert "diverged" in figure.axes[0].get_legend_handles_labels()[1]
    assert "<svg" in (tmp_path / "plot.svg").read_text()


def test_an_unconverged_record_is_flagged_and_marked(tmp_path):
    module, X, y = classifier()
    optimiser = torch.optim.SGD(module.parameters(), 0.1)
    monitor = sg.Monitor(module, optimiser, nn.CrossEntropyLoss(), [(X, y)], max_products=3)
    row = monitor.table().iloc[0]
    assert not row.smallest_converged
    assert row.smallest_residual > 1e-4 * row.largest
    assert "not converged" in monitor.plot().axes[4].get_legend_handles_labels()[1]
    with pytest.raises(sg.InputError, match="folder that exists"):
        monitor.plot(tmp_path / "missing" / "plot.png")


def test_a_later_failure_warns_and_does_not_end_the_loop():
    (module, X, y), loss = classifier(), nn.CrossEntropyLoss()
    monitor = sg.Monitor(module, torch.optim.SGD(module.parameters()), loss, [(X, y)], every=1)
    module.requires_grad_(False)
    with pytest.warns(sg.MeasurementWarning, match="Step 1 was not measured.*no parameter"):
        monitor.step()
    assert monitor.table().largest.isna().tolist() == [False, True]
    assert not monitor.table().diverged.any()


def test_half_precision_sparse_embeddings_and_a_kept_output():
    class Words(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(5, 2, sparse=True)

        def forward(self, ids, mask):
            self.last = (self.table(ids).tanh() * mask[..., None]).sum(dim=1)
            return self.last

    torch.manual_seed(0)
    module, loss = Words().bfloat16(), nn.CrossEntropyLoss()
    inputs, y = (
        {"ids": torch.randint(5, (9, 3)), "mask": torch.rand(9, 3) < 0.7},
        torch.arange(9) % 2,
    )
    module(**inputs)
    row = sg.Monitor(module, torch.optim.SGD(module.parameters()), loss, [(inputs, y)]).table()
    weight = module.table.weight.detach().double()
    dense = torch.autograd.functional.hessian(
        lambda w: loss((w[inputs["ids"]].tanh() * inputs["mask"][..., None]).sum(dim=1), y), weight
    )
    spectrum = torch.linalg.eigvalsh(dense.reshape(10, 10)).numpy()
    assert (row.smallest[0], row.largest[0]) == pytest.approx(spectrum[[0, -1]], rel=1e-3)
    assert module.table.sparse
    assert module.table.weight.dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"module": "net"}, "in that order"),
        ({"optimiser": None}, "in that order"),
        ({"optimiser": torch.optim.SGD(nn.Linear(1, 1).parameters())}, "updates none"),
        ({"loss_function": nn.CrossEntropyLoss}, "your loop calls"),
        ({"loss_function": nn.CrossEntropyLoss(reduction="sum")}, "reduction='mean'"),
        ({"loss_function": lambda outputs, y: outputs.sum(dim=1)}, "batch's mean"),
        ({"loss_function": lambda outputs, y: outputs.detach().mean()}, "no gradient"),
        ({"loader": iter([])}, "might use up"),
        ({"loader": []}, "no rows"),
        ({"loader": [torch.zeros(2, 3)]}, "must be a pair"),
        ({"loader": [(torch.zeros(2, 3), torch.zeros(3))]}, "each row"),
        ({"loader": None}, "loader is missing"),
        ({"optimizer": torch.optim.SGD(nn.Linear(1, 1).parameters())}, "one of them"),
        ({"top": 100}, "top is 100"),
        ({"every": 0}, "every"),
        ({"probe_rows": 0}, "probe_rows"),
    ],
)
def test_bad_input_is_refused_before_the_loop(change, message):
    module, X, y = classifier()
    arguments = {
        "module": module,
        "optimiser": torch.optim.SGD(module.parameters()),
        "loss_function": nn.CrossEntropyLoss(),
        "loader": [(X, y)],
    }
    with pytest.raises(sg.InputError, match=message):
        sg.Monitor(**arguments | change)


def test_lazy_layers_are_refused():
    module, (_, X, y) = nn.LazyLinear(3), classifier()
    with pytest.raises(sg.InputError, match="lazy"):
        sg.Monitor(module, torch.optim.SGD(module.parameters()), nn.CrossEntropyLoss(), [(X, y)])


def test_without_pytorch_the_error_names_the_extra():
    code = "import sys, stablegd; M = stablegd.Monitor; sys.modules['torch'] = None; M(1, 2, 3, 4)"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install 'stablegd[torch]'" in result.stderr
