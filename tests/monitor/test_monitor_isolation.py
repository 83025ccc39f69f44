"""Training is the same, bit for bit, with the monitor and without."""

import contextlib
import functools
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import data

import stablegd as sg
from stablegd.monitor.probe import draw_probe


class Noisy(data.Dataset):
    """Augments its rows from every kind of generator, and counts its reads."""

    def __init__(self):
        self.X, self.reads = torch.randn(24, 3), 0
        self.own = np.random.default_rng(1), random.Random(1), torch.Generator().manual_seed(1)

    def __len__(self):
        return len(self.X)

    def __getitem__(self, index):
        self.reads += 1
        noise = random.random() + np.random.rand() + torch.rand(()) + self.reads / 100  # noqa: NPY002
        noise += self.own[0].random() + self.own[1].random() + torch.rand((), generator=self.own[2])
        return self.X[index] + noise / 10, index % 2


class Stream(data.IterableDataset):
    def __init__(self):
        self.rows = Noisy()

    def __iter__(self):
        return (self.rows[index] for index in torch.randperm(24).tolist())


class Epochs(data.Sampler):
    """Batches that depend on how often it has been iterated."""

    epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter(np.random.default_rng(self.epoch).permutation(24).reshape(3, 8).tolist())


def seeded():
    return torch.Generator().manual_seed(3)


def jittered(rows, generator):
    X, y = data.default_collate(rows)
    return X + generator.rand() / 10, y


RNG = np.random.default_rng()


class Global(Noisy):
    """Reaches a global generator through a method, and another through a closure."""

    def __init__(self):
        super().__init__()
        RNG.bit_generator.state = np.random.default_rng(2).bit_generator.state
        enclosed = random.Random(2)
        self.transform = lambda row: row + enclosed.random()

    def noise(self):
        return sum(RNG.random() for _ in range(2))

    def __getitem__(self, index):
        return self.transform(self.X[index] + self.noise()), index % 2


class Jitter:
    def __init__(self):
        self.generator = seeded()

    def draw(self):
        return torch.rand((), generator=self.generator).item()


def bound_methods():
    """Each is the only way to its generator: built-in, Python's, NumPy's and the user's."""
    standard = random.Random(1).random, random.Random(2).gauss
    return *standard, np.random.default_rng(3).random, np.random.RandomState(4).rand, Jitter().draw


class Bound(Noisy):
    def __init__(self):
        super().__init__()
        self.draws = bound_methods()

    def __getitem__(self, index):
        return self.X[index] + sum(draw() for draw in self.draws), index % 2


LOADERS = {
    "bound methods": lambda: data.DataLoader(Bound(), 8),
    "a global and a closure": lambda: data.DataLoader(data.Subset(Global(), range(24)), 8),
    "shuffled": lambda: data.DataLoader(data.Subset(Noisy(), range(20)), 8, shuffle=True),
    "own generator": lambda: data.DataLoader(Noisy(), 8, shuffle=True, generator=seeded()),
    "sampler's generator": lambda: data.DataLoader(
        Noisy(), 8, sampler=data.WeightedRandomSampler(range(24), 24, generator=seeded())
    ),
    "collate function's generator": lambda: data.DataLoader(
        Noisy(), 8, collate_fn=functools.partial(jittered, generator=np.random.RandomState(1))
    ),
    "batch sampler": lambda: data.DataLoader(Noisy(), batch_sampler=Epochs()),
    "stream": lambda: data.DataLoader(Stream(), 8),
    "persistent workers": lambda: data.DataLoader(
        Noisy(), 8, shuffle=True, num_workers=1, persistent_workers=True
    ),
}


def train(make_loader, watched, context=contextlib.nullcontext):
    random.seed(0)
    np.random.seed(0)  # noqa: NPY002
    torch.manual_seed(0)
    layers = nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Dropout(0.3), nn.Linear(4, 2)
    module, loader, loss = nn.Sequential(*layers), make_loader(), nn.CrossEntropyLoss()
    optimiser, monitor, trace = torch.optim.Adam(module.parameters(), 0.05), None, []
    for _ in range(2):
        for X, y in loader:
            if watched and monitor is None:  # in the middle of an epoch, the worst moment
                with context():
                    monitor = sg.Monitor(module, optimiser, loss, loader, every=3, probe_rows=16)
            loss(module(X), y).backward()  # gradients accumulate, so a change to them would show
            optimiser.step()
            if watched:
                with context():
                    monitor.step()
            trace += [value.clone() for value in module.state_dict().values()]
            trace += [weight.grad.clone() for weight in module.parameters()]
    assert all(layer.training for layer in module.modules())
    trace.append(torch.tensor([random.random(), np.random.rand(), torch.rand(())]))  # noqa: NPY002
    return trace, monitor


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("name", LOADERS)
def test_training_is_bit_identical(name):
    (plain, _), (watched, monitor) = train(LOADERS[name], False), train(LOADERS[name], True)
    assert all(torch.equal(a, b) for a, b in zip(plain, watched, strict=True))
    assert monitor.table().largest_converged.tolist() == [True] * 3


def test_generators_that_a_loss_holds_through_bound_methods_are_restored():
    module, X, draws = nn.Linear(2, 2), torch.eye(2), bound_methods()

    def loss(outputs, targets):
        return nn.functional.mse_loss(outputs, targets + sum(draw() for draw in draws))

    monitor = sg.Monitor(module, torch.optim.SGD(module.parameters()), loss, [(X, X)])
    assert monitor.latest["largest"] == pytest.approx(1.5)
    assert [draw() for draw in draws] == [draw() for draw in bound_methods()]


@pytest.mark.parametrize(
    "context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_the_callers_mode_changes_nothing(context):
    tables = [
        train(LOADERS["shuffled"], True, c)[1].table() for c in (contextlib.nullcontext, context)
    ]
    assert tables[0].equals(tables[1])


def numbered(rows):
    return data.TensorDataset(torch.arange(float(rows))[:, None], torch.arange(rows))


def probe_rows(loader, rows):
    probe = draw_probe(loader, rows, 0)
    assert all(np.array_equal(X[:, 0], y) for X, y, _ in probe)
    return torch.cat([y for _, y, _ in probe]).tolist()


def test_the_probe_is_bounded_and_spread_over_sorted_data():
    rows = probe_rows(data.DataLoader(numbered(1000), 50), 60)
    assert len(rows) == len(set(rows)) == 60
    assert {row // 200 for row in rows} == set(range(5))
    assert len(probe_rows([numbered(1000).tensors], 60)) == 60


def test_the_probe_keeps_to_the_samplers_rows():
    sampler = data.SubsetRandomSampler(range(0, 30, 3))
    batched = data.BatchSampler(sampler, 4, False)
    for loader in (
        data.DataLoader(numbered(30), 4, sampler=sampler),
        data.DataLoader(numbered(30), None, sampler=batched),
    ):
        assert sorted(probe_rows(loader, 100)) == list(range(0, 30, 3))


def test_a_stream_that_can_be_read_once_is_refused_unread():
    class Once(data.IterableDataset):
        def __init__(self):
            self.rows = (row for row in numbered(5))

        def __iter__(self):
            return self.rows

    loader = data.DataLoader(Once(), 2)
    with pytest.raises(sg.InputError, match="cannot be copied"):
        draw_probe(loader, 10, 0)
    assert sum(len(y) for _, y in loader) == 5
