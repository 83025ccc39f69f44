"""Scores against finite differences of plain loops, and the audit against real refits."""

import copy
import subprocess
import sys
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from plain_loops import convolutional, images, plain_loop
from sklearn.datasets import load_digits
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import stablegd as sg
from stablegd.backends import reversal
from stablegd.backends.pytorch.settings import derive_seed, seeded

pytestmark = pytest.mark.filterwarnings("ignore::stablegd.StepSizeWarning")

X, Y = images(22)
X_TEST, Y_TEST = images(4, seed=1)
STEPS = 8


class WeightedNorm(nn.Module):
    """BatchNorm2d, in which a row counts as `a` copies of itself."""

    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(3)), nn.Parameter(torch.zeros(3))
        self.mean, self.variance = 0.0, 1.0

    def forward(self, x):
        x, mean, variance = x.movedim(1, -1), self.mean, self.variance
        if self.training:
            a = self.a[:, None, None, None].expand(*x.shape[:3], 1)
            mean = (a * x).sum((0, 1, 2)) / a.sum()
            squares = (a * (x - mean) ** 2).sum((0, 1, 2))
            variance = squares / a.sum()
            self.mean = 0.9 * self.mean + 0.1 * mean.detach()
            self.variance = 0.9 * self.variance + 0.1 * squares.detach() / (a.sum() - 1)
        return ((x - mean) / (variance + 1e-5) ** 0.5 * self.weight + self.bias).movedim(-1, 1)


def weighted_loop(module, algorithm, a, steps=STEPS):
    """Return the test outputs after training with a weight on each row."""
    module = copy.deepcopy(module)
    if isinstance(module, nn.Sequential) and isinstance(module[1], nn.BatchNorm2d):
        module[1] = WeightedNorm().double()
    optimizer = algorithm.optimizer(module)
    scheduler = algorithm.scheduler and algorithm.scheduler(optimizer)
    for step in range(steps):
        rows = algorithm.batch(step, len(Y))
        for layer in module.modules():
            layer.a = a[rows]
        optimizer.zero_grad()
        with seeded(derive_seed(derive_seed(algorithm.seed, step), 0)):
            losses = nn.functional.cross_entropy(module(X[rows]), Y[rows], reduction="none")
            (a[rows] * losses).mean().backward()
        if algorithm.clip_norm:
            nn.utils.clip_grad_norm_(module.parameters(), algorithm.clip_norm)
        optimizer.step()
        if scheduler:
            scheduler.step()
    return module.eval()(X_TEST).detach()


def losses_of(outputs):
    return nn.functional.cross_entropy(outputs, Y_TEST, reduction="none")


def finite_differences(module, algorithm, rows, of=losses_of, steps=STEPS):
    changes = 1e-6 * torch.eye(len(Y), dtype=torch.float64)[rows]
    ends = [
        [of(weighted_loop(module, algorithm, 1 + s * h, steps)) for s in (-1, 1)] for h in changes
    ]
    return np.column_stack([(less - more) / 2e-6 for less, more in ends])


def trained(module, algorithm, steps=STEPS, inputs=X, **options):
    return sg.train(
        sg.from_torch(module),
        inputs,
        Y,
        nn.CrossEntropyLoss(),
        steps=steps,
        algorithm=algorithm,
        **options,
    )


def two_groups(module):
    first, *rest = module.parameters()
    return [{"params": rest}, {"params": [first], "lr": 0.02, "weight_decay": 0.3}]


def one_cycle(optimizer):
    return optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=STEPS)


ADAMW = sg.Algorithm(lambda m: optim.AdamW(m.parameters(), 0.03), batch_size=8, seed=3)
ALGORITHMS = {
    "SGD": sg.Algorithm(lambda m: optim.SGD(m.parameters(), 0.3)),
    "momentum": sg.Algorithm(
        lambda m: optim.SGD(two_groups(m), 0.1, momentum=0.9, dampening=0.2), batch_size=8
    ),
    "Nesterov, clipped": sg.Algorithm(
        lambda m: optim.SGD(m.parameters(), 0.1, 0.8, nesterov=True), one_cycle, 8, clip_norm=0.3
    ),
    "Adam": sg.Algorithm(lambda m: optim.Adam(two_groups(m), 0.03), one_cycle, batch_size=8),
    "AMSGrad": sg.Algorithm(
        lambda m: optim.Adam(m.parameters(), 0.03, (0.9, 0.5), amsgrad=True, maximize=True)
    ),
    "AdamW, clipped": sg.Algorithm(lambda m: optim.AdamW(two_groups(m), 0.03), None, 8, 0.3),
}


@pytest.mark.parametrize("noisy", [False, True], ids=["plain", "BatchNorm and dropout"])
@pytest.mark.parametrize("name", ALGORITHMS)
def test_scores_equal_finite_differences(name, noisy):
    module, algorithm, rows = convolutional(noisy, 0.3 * noisy), ALGORITHMS[name], [0, 7, 21]
    found = sg.influence(trained(module, algorithm), X_TEST, Y_TEST, audit=0)
    expected = finite_differences(module, algorithm, rows)
    assert_allclose(found.scores[:, rows], expected, rtol=1e-5, atol=1e-8)
    assert_allclose(found.values, losses_of(weighted_loop(module, algorithm, torch.ones(22))))
    assert not found.trusted
    assert "Not audited" in found.verdict


class Awkward(nn.Module):
    """Layers that are frozen, tied under checkpointing, unused, and used only at times."""

    def __init__(self):
        super().__init__()
        self.frozen, self.tied = nn.Linear(16, 4).requires_grad_(False), nn.Linear(4, 4)
        self.unused, self.rare, self.last = nn.Linear(2, 2), nn.Linear(4, 4), nn.Linear(4, 3)

    def forward(self, x):
        h = self.tied(self.frozen(x.flatten(1)).tanh()).tanh()
        h = checkpoint(lambda h: self.tied(h).tanh(), h, use_reentrant=False)
        return self.last(self.rare(h) if self.training and torch.rand(()) < 0.5 else h)


def test_an_awkward_module_is_differentiated_exactly():
    torch.manual_seed(0)
    module = Awkward().double()
    found = sg.influence(trained(module, ADAMW), X_TEST, Y_TEST, audit=0)
    assert_allclose(found.scores[:, :2], finite_differences(module, ADAMW, [0, 1]), 1e-5, 1e-8)


def test_a_mean_an_output_an_earlier_step_and_a_dataset():
    module = convolutional(True, 0.3)
    run = trained(module, ADAMW, evaluate_every=3)
    each = sg.influence(run, X_TEST, Y_TEST, audit=0)
    mean = sg.influence(run, X_TEST, Y_TEST, mean=True, audit=0)
    assert_allclose(mean.scores, each.scores.mean(axis=0, keepdims=True))
    assert_allclose(mean.values, [each.values.mean()])
    second = sg.influence(run, X_TEST, output=2, step=3, audit=0)
    expected = finite_differences(module, ADAMW, [5], lambda outputs: outputs[:, 2], steps=3)
    assert_allclose(second.scores[:, [5]], expected, 1e-5, 1e-8)
    assert not sg.influence(run, X_TEST, Y_TEST, step=0, audit=0).scores.any()
    lazy = trained(module, ADAMW, inputs=torch.utils.data.Subset(X, range(22)))
    labelled = torch.utils.data.TensorDataset(X_TEST, Y_TEST)
    assert_allclose(sg.influence(lazy, labelled, audit=0).scores, each.scores)


def test_scores_are_the_same_when_little_may_be_held(monkeypatch):
    run = trained(convolutional(True, 0.3), ADAMW)
    expected = sg.influence(run, X_TEST, Y_TEST, audit=0).scores
    monkeypatch.setattr(reversal, "HELD_BYTES", 1)
    assert_allclose(sg.influence(run, X_TEST, Y_TEST, audit=0).scores, expected)


@pytest.mark.parametrize("batch_size", [None, 7])
@pytest.mark.parametrize("k", [1, 3])
def test_a_built_in_network_with_momentum_decay_and_row_weights(k, batch_size):
    rng = np.random.default_rng(0)
    x, y, weights = rng.normal(size=(18, 3)), rng.normal(size=(18, k)), 0.5 + rng.random(15)
    net = sg.TwoLayerNet.random(3, 6, 0, n_outputs=k, trained="both")
    rule = sg.train(net, x, y, steps=0, step_size=1, momentum="auto", weight_decay=0.1).algorithm
    algorithm = sg.Algorithm(rule.optimizer, batch_size=batch_size, step_size=0.2)
    run = sg.train(net, x[:15], y[:15], steps=10, algorithm=algorithm, sample_weight=weights)

    def test_losses(a):
        model, velocity = net, 0.0
        for step in range(10):
            rows, momentum = algorithm.batch(step, 15), step / (step + 3)
            shares = (a * weights / weights.mean())[rows] / len(rows)
            gradient = model.gradient(x[rows], y[rows], weights=shares) + 0.1 * model.parameters
            velocity = momentum * velocity + gradient
            model = model.with_parameters(model.parameters - 0.2 * (gradient + momentum * velocity))
        return ((model.predict(x[15:]).reshape(3, k) - y[15:]) ** 2 / 2).sum(axis=1)

    expected = [(test_losses(1 - h) - test_losses(1 + h)) / 2e-5 for h in 1e-5 * np.eye(15)]
    found = sg.influence(run, x[15:], y[15:], audit=7)
    assert_allclose(found.scores, np.transpose(expected), 1e-5, 1e-9)
    real = [test_losses(np.arange(15) != row) - test_losses(1) for row in found.top_rows]
    assert_allclose(found.measured[:, :7], np.transpose(real), atol=1e-10)


def test_plain_descent_needs_no_pytorch():
    code = (
        "import sys, numpy as np, stablegd as sg; X = np.random.default_rng(0).random((30, 2));"
        "run = sg.train(sg.LinearModel(np.zeros(2)), X, X[:, 0] + X[:, 1] ** 2, step_size=0.1);"
        "assert sg.influence(run, X[:1]).trusted and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.fixture(scope="module")
def digits():
    pixels, labels = load_digits(return_X_y=True)
    return torch.tensor(pixels / 16), torch.tensor(labels)


def on_digits(digits, activation, rate, steps):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(64, 24), activation(), nn.Linear(24, 10)).double()
    algorithm = sg.Algorithm(lambda m: optim.SGD(m.parameters(), rate, 0.9), batch_size=32)
    x, y = (part[:200] for part in digits)
    run = sg.train(
        sg.from_torch(module), x, y, nn.CrossEntropyLoss(), steps=steps, algorithm=algorithm
    )
    return run, lambda *rows: plain_loop(module, x, y, algorithm, steps, rows)


def test_a_smooth_run_is_trusted_and_its_audit_is_of_real_refits(digits, tmp_path):
    (run, refit), x, y = on_digits(digits, nn.GELU, 0.1, 40), digits[0][-3:], digits[1][-3:]
    found = sg.influence(run, x, y, audit=8)
    assert found.trusted
    assert "Trusted" in repr(found)
    assert set(np.abs(found.scores).argmax(axis=1)) <= set(found.top_rows)
    assert len({*found.top_rows, *found.random_rows}) == 16
    pairs = zip(found.scores[:, found.random_rows], found.measured[:, 8:], strict=True)
    assert found.random_correlation == pytest.approx(np.mean([np.corrcoef(p)[0, 1] for p in pairs]))
    best, worst = found.helpful(1).iloc[0], found.harmful(1).iloc[0]
    before, *after = (
        nn.functional.cross_entropy(refit(*rows)(x[1]), y[1]).item()
        for rows in ([], [best.row], [worst.row])
    )
    assert after[0] > before > after[1]
    assert best.measured == pytest.approx(after[0] - before)
    figure = found.plot(tmp_path / "audit.png")
    assert [len(panel.collections[0].get_offsets()) for panel in figure.axes] == [24, 24]


def test_kinks_and_a_large_step_are_not_trusted_and_are_named(digits):
    run = on_digits(digits, nn.ReLU, 0.8, 80)[0]
    with pytest.warns(sg.MeasurementWarning, match=r"Not trusted.*kinks \(ReLU\).*learning rate"):
        assert not sg.influence(run, digits[0][-3:], digits[1][-3:], audit=12).trusted


def test_memory_grows_as_the_root_of_the_steps():
    class State:
        def __init__(self):
            live.add(self)
            peaks[-1] = max(peaks[-1], len(live))

    class Counting:
        state_bytes = record_bytes = 1
        start = advance = slopes = staticmethod(lambda *_: State())

        def record(self, state, step):
            return State(), lambda slopes, held=state: (slopes, [0], 1.0)

    live, peaks = weakref.WeakSet(), []
    for steps in (100, 1000):
        peaks.append(0)
        assert reversal.Checkpoints(Counting(), steps).derivatives([None], 1) == steps
    assert peaks[1] < 3.3 * peaks[0]


def test_a_replay_that_ends_elsewhere_is_reported():
    run = trained(convolutional(), ADAMW)
    run = replace(run, history=replace(run.history, train_risk=1.1 * run.train_risk))
    with pytest.warns(sg.MeasurementWarning, match="scores are of another run"):
        sg.influence(run, X_TEST, Y_TEST, audit=0)


def test_what_cannot_be_explained_is_refused_by_name():
    run = trained(convolutional(), ADAMW, evaluate_every=4)
    for options, message in [
        ({}, "3 output.*Pass y_test"),
        ({"output": 3}, "from 0 to 2"),
        ({"output": 0, "step": 5}, "nearest that was is 4"),
        ({"output": 0, "audit": 2}, "at least 5"),
    ]:
        with pytest.raises(sg.InputError, match=message):
            sg.influence(run, X_TEST, **options)
    rmsprop = sg.Algorithm(lambda m: optim.RMSprop(m.parameters()))
    with pytest.raises(sg.InputError, match="steps of RMSprop"):
        sg.influence(trained(convolutional(), rmsprop), X_TEST, Y_TEST)
    module = convolutional()
    module[1] = nn.InstanceNorm2d(3, track_running_stats=True).double()
    with pytest.raises(sg.InputError, match="statistics in InstanceNorm2d"):
        sg.influence(trained(module, ADAMW), X_TEST, Y_TEST)
