"""The adapter gives a plain loop's answer, or refuses and names the remedy."""

import tracemalloc
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from plain_loops import convolutional, images, perceptron, plain_loop
from torch import nn, optim
from torch.utils.data import ConcatDataset, Dataset, TensorDataset
from torch_cases import seeded

import stablegd as sg

X, Y = images()
LOSS = nn.CrossEntropyLoss()
ADAM = sg.Algorithm(lambda m: optim.AdamW(m.parameters(), 0.02), batch_size=16)


def train(module, algorithm=ADAM, X=X, y=Y, loss=LOSS, **options):
    options = {"steps": 6, "neighbours": sg.KFold(3), "algorithm": algorithm} | options
    return sg.train(sg.from_torch(module), X, y, loss, **options)


class RunningMaximum(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("most", torch.ones(()))

    def forward(self, inputs):
        if self.training:
            self.most = torch.maximum(self.most, inputs.detach().abs().max())
        return inputs / self.most


class Annealed(nn.Module):
    calls = 0

    def forward(self, inputs):
        self.calls += self.training
        return inputs * (1 - self.calls / 1000)


class Tokens(nn.Module):
    def forward(self, inputs):
        return (inputs.flatten(1) > 0.5).long() * 2


def transposed():
    module = perceptron()
    module[1].weight.data = module[1].weight.data.T.contiguous().T
    return module


MODULES = {
    "perceptron": lambda: perceptron(norm=True),
    "transposed": transposed,
    "cnn": lambda: convolutional(norm=True),
    "channels last": lambda: nn.Sequential(
        nn.Conv2d(1, 2, 1), nn.Conv2d(2, 3, 3), nn.Flatten(), nn.Linear(12, 3)
    ).to(memory_format=torch.channels_last),
    "padding": lambda: nn.Sequential(
        Tokens(), nn.Embedding(3, 2, padding_idx=0), nn.Flatten(), nn.Linear(32, 3)
    ),
    "maximum": lambda: nn.Sequential(RunningMaximum(), perceptron()),
    "annealed": lambda: nn.Sequential(Annealed(), perceptron()),
}
OPTIMISERS = [
    lambda m: optim.AdamW(m.parameters(), 0.02),
    lambda m: optim.AdamW(m.parameters(), 0.02, fused=True),
    lambda m: optim.SGD(m.parameters(), 0.1, momentum=0.9),
    lambda m: optim.RMSprop(m.parameters(), 0.01, centered=True),
]


@pytest.mark.filterwarnings("ignore::stablegd.StepSizeWarning")
@pytest.mark.parametrize("seed", range(21))
def test_each_neighbour_equals_a_plain_loop_or_the_run_is_refused(seed):
    pick, name = np.random.default_rng(seed).choice, list(MODULES)[seed % len(MODULES)]
    module = seeded(MODULES[name]).double()
    algorithm = sg.Algorithm(OPTIMISERS[(seed // 7 + seed) % 4], batch_size=pick([8, 16, 40]))
    fresh, rows = images(3, seed=1), [int(X.flatten(1).abs().max(1).values.argmax()), 0, 1]
    scheme = [sg.KFold(3, seed), sg.LeaveOneOut(rows), sg.ReplaceOne(*fresh, rows)][seed // 7]
    if name == "annealed":
        with pytest.raises(sg.InputError, match=r"plain attribute 0\.calls.*cross_fit"):
            train(module, algorithm, neighbours=scheme)
        return
    run = train(module, algorithm, neighbours=scheme, steps=3).resume(6)
    for number, state in enumerate(run.later["state"][0].runs[1:]):
        inputs, labels, left_out = X.clone(), Y.clone(), run.held_out.folds.tests[number]
        if isinstance(scheme, sg.ReplaceOne):
            inputs[left_out], labels[left_out], left_out = fresh[0][number], fresh[1][number], ()
        plain = plain_loop(module, inputs, labels, algorithm, 6, left_out)
        weights = torch.cat([weight.detach().flatten() for weight in plain.parameters()])
        np.testing.assert_allclose(state["weights"], weights, atol=1e-8)


def test_an_optimiser_may_leave_out_layers_that_are_not_frozen():
    module = nn.Sequential(nn.Flatten(), nn.Linear(16, 5), nn.Tanh(), nn.Linear(5, 3)).double()
    head = sg.Algorithm(lambda m: optim.SGD(m[-1].parameters(), 0.1), batch_size=16)
    plain = plain_loop(module, X, Y, head, 6, ())
    weights = torch.cat([weight.detach().flatten() for weight in plain.parameters()])
    np.testing.assert_allclose(train(module, head).model.parameters, weights, atol=1e-8)


class Noisy(Dataset):
    def __init__(self, mixup=False):
        self.mixup = mixup

    def __len__(self):
        return len(Y)

    def __getitem__(self, row):
        other = int(torch.randint(len(Y), ())) if self.mixup else row
        return (X[row] + X[other]) / 2 + torch.randn_like(X[row]), Y[other]


def test_a_random_dataset_is_scored_on_its_plain_rows():
    plain = TensorDataset(X, Y)
    with pytest.raises(sg.InputError, match=r"evaluate_on.*cross_fit"):
        train(perceptron(), X=Noisy(), y=None)
    with pytest.raises(sg.InputError, match=r"as with mixup.*cross_fit"):
        train(perceptron(), X=Noisy(mixup=True), y=None, evaluate_on=plain)
    run = train(perceptron(), X=Noisy(), y=None, evaluate_on=plain)
    assert run.train_risk[-1] == pytest.approx(LOSS(run.model.module(X), Y).item())
    assert run.train_risk[-1] != pytest.approx(train(perceptron()).train_risk[-1])
    thrice = train(
        perceptron(), X=ConcatDataset([Noisy()] * 3), y=None, evaluate_on=ConcatDataset([plain] * 3)
    )
    assert not np.ptp(thrice.held_out.folds.of_row.reshape(3, -1), axis=0).any()


def test_a_start_that_has_seen_the_rows_is_refused(tmp_path):
    run = train(perceptron())
    for start in (run.model, run.best_model, sg.from_torch(run.model.module)):
        with pytest.raises(sg.InputError, match="The start has seen these rows"):
            sg.train(start, X[5:], Y[5:], LOSS, 0.1, 2, sg.KFold(2))
    sg.train(run.model, X, Y, LOSS, 0.1, 2)
    sg.train(run.model, *images(seed=1), LOSS, 0.1, 2, sg.KFold(2))
    sg.train(run.start, X, Y, LOSS, 0.1, 2, sg.KFold(2))


def test_a_run_keeps_its_settings_as_they_were():
    runs, settings = [], SimpleNamespace()
    for rate in (0.01, 0.1):
        settings.decay = rate
        algorithm = sg.Algorithm(
            lambda m: optim.AdamW(m.parameters(), rate, weight_decay=settings.decay),  # noqa: B023
            lambda o: optim.lr_scheduler.OneCycleLR(o, rate, 9),  # noqa: B023
        )
        runs.append([train(perceptron(), algorithm, steps=steps) for steps in (4, 9)])
    short, long = runs[0]
    np.testing.assert_array_equal(short.resume(9).held_out_risk, long.held_out_risk)
    assert np.isfinite(short.stability_table()["outputs_rounding"]).all()


def test_a_dataset_that_was_edited_is_not_resumed():
    labels = Y.clone()
    run = train(perceptron(), X=TensorDataset(X, labels), y=None)
    labels[17] = (labels[17] + 1) % 3
    with pytest.raises(sg.InputError, match=r"Item 17 .* edited it"):
        run.resume(9)


def test_a_checkpoint_outlives_a_new_default_of_the_optimiser(tmp_path, monkeypatch):
    run, build = train(perceptron(), checkpoint_folder=tmp_path), optim.Optimizer.__init__
    newer = lambda self, weights, defaults: build(self, weights, defaults | {"new": True})  # noqa: E731
    monkeypatch.setattr(optim.Optimizer, "__init__", newer)
    assert train(perceptron(), checkpoint_folder=tmp_path).best_step == run.best_step
    amsgrad = sg.Algorithm(lambda m: optim.AdamW(m.parameters(), 0.02, amsgrad=True), batch_size=16)
    with pytest.raises(sg.InputError, match="options differ"):
        train(perceptron(), amsgrad, checkpoint_folder=tmp_path)


@pytest.mark.parametrize(
    "kept", [lambda p: p + 1e-4, lambda p: p.clamp(0.01, 0.99), lambda p: 0.9 * p + 0.05]
)
def test_a_probability_is_not_read_as_a_logit(kept):
    def loss(p, y):
        return -y * kept(p).log() - (1 - y) * kept(1 - p).log()

    module = seeded(lambda: nn.Sequential(nn.Linear(1, 1), nn.Sigmoid()))
    x = np.linspace(-1, 1, 40)[:, None]
    run = train(module, sg.Algorithm(step_size=5.0), x, 1.0 * (x > 0), loss, steps=30)
    assert run.held_out.score.error < 0.1


def test_the_module_is_ready_to_predict():
    run = train(convolutional(norm=True, dropout=0.5))
    np.testing.assert_allclose(run.best_model.module(X).detach(), run.best_model.predict(X))


class Tally(nn.Module):
    """It wraps its own method anew in every copy, as a metric of torchmetrics does."""

    def __init__(self):
        super().__init__()
        self.__setstate__({"total": torch.zeros(())})

    def __getstate__(self):
        return {key: value for key, value in vars(self).items() if key != "update"}

    def __setstate__(self, state):
        vars(self).update(state)
        update = self.update
        self.update = lambda value: update(value)

    def update(self, value):
        self.total += value

    def compute(self):
        return self.total


def summing_metric():
    from torchmetrics import SumMetric  # which is slow to import

    return SumMetric()


@pytest.mark.parametrize("make", [Tally, summing_metric])
def test_a_copied_metric_updates_its_own_state(make):
    module = nn.Linear(2, 1)
    module.metric = make()
    module.metric.update(1.0)
    model = sg.from_torch(module)
    copied = model.module.metric
    copied.update(5.0)
    assert type(copied).compute(copied) == copied.compute() == 6
    assert module.metric.compute() == model.module.metric.compute() == 1


class Rewrapped(nn.Module):
    """A copy's `outer` is new, and holds both that copy and the original's `inner`."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(2, 2), nn.Linear(2, 1)
        self.inner = lambda inputs: self.first(inputs)
        self.__setstate__({})

    def __setstate__(self, state):
        vars(self).update(state)
        inner = self.inner
        self.outer = lambda inputs: self.second(inner(inputs))

    def forward(self, inputs):
        return self.outer(inputs)


class Rebuilt(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = layers = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
        self.outer = lambda inputs: layers(inputs)

    def __deepcopy__(self, memo):
        return Rebuilt()

    def forward(self, inputs):
        return self.outer(inputs)


@pytest.mark.parametrize("kind", [Rewrapped, Rebuilt])
def test_a_function_that_is_made_while_copying_runs_the_copy(kind):
    module, inputs = sg.from_torch(kind()).module, torch.randn(4, 2)
    with torch.no_grad():
        for weight in module.parameters():
            weight.fill_(1)
    torch.testing.assert_close(module(inputs)[:, 0], 2 * inputs.sum(1) + 3)


def test_an_optimiser_with_modes_is_refused():
    class Averaging(optim.SGD):
        train = eval = None

    with pytest.raises(sg.InputError, match=r"train\(\) and eval.*cross_fit"):
        train(perceptron(), sg.Algorithm(lambda m: Averaging(m.parameters(), 0.1)))


def test_columns_are_matched_by_name_and_a_mask_is_refused():
    frame, line = (
        pd.DataFrame(X.flatten(1)[:, :2].numpy(), columns=["a", "b"]),
        sg.LinearModel.zeros(2),
    )
    run = sg.train(line, frame, frame["a"], step_size=0.5, test=(frame[["b", "a"]], frame["a"]))
    np.testing.assert_allclose(run.test_risk, run.train_risk, atol=1e-12)
    with pytest.raises(sg.InputError, match="other columns"):
        sg.train(line, frame, frame["a"], test=(frame.set_axis(["a", "c"], axis=1), frame["a"]))
    with pytest.raises(sg.InputError, match="masked"):
        sg.train(line, np.ma.masked_greater(frame.to_numpy(), 1), frame["a"])


@pytest.mark.parametrize("padding", [-100, 0])
def test_a_language_model_keeps_losses_and_is_scored_by_its_mean_token(padding, tmp_path):
    words, generator = 5000, np.random.default_rng(0)
    tokens = torch.tensor(generator.integers(1, words, (60, 8)))
    lengths = torch.tensor(generator.integers(1, 9, 60))
    following = tokens.where(torch.arange(8) < lengths[:, None], padding)
    module = seeded(lambda: nn.Sequential(nn.Embedding(words, 2), nn.Linear(2, words)))

    def loss(f, y):
        return nn.functional.cross_entropy(f.mT, y, ignore_index=padding, reduction="none")

    tracemalloc.start()
    run = train(module, X=tokens, y=following, loss=loss, steps=2, keep_neighbours=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * tokens.numel() * words
    rows = run.held_out.folds.tests[0]
    each = loss(run.best_neighbours[0].module(tokens[rows]), following[rows]).detach().sum(dim=1)
    run.save(tmp_path / "run")
    for one in (run, sg.load_run(tmp_path / "run")):
        np.testing.assert_allclose(one.suspects()["score"][rows], each / lengths[rows], rtol=1e-5)
