"""Any optimiser, batches, noise and BatchNorm, against the loop that a user would write."""

import copy
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from long_jobs import contents, stop_at
from oracles import assert_close, network, sample
from plain_loops import convolutional, images, perceptron, plain_loop
from torch import nn, optim
from torch.optim import lr_scheduler as schedules
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset
from torch_cases import Wrapped, seeded

import stablegd as sg
from stablegd.backends.pytorch import groups

X, Y = images()
LOSS = nn.CrossEntropyLoss()
FOLDS = [np.arange(40)[start::3] for start in range(3)]
BY_FOLD = sg.LeaveGroupOut(np.arange(40) % 3)


def by_shape(module):
    """The usual groups, which would all be decayed if the function saw a stack's shapes."""
    matrices = [weight for weight in module.parameters() if weight.ndim > 1]
    vectors = [weight for weight in module.parameters() if weight.ndim == 1]
    return [{"params": matrices}, {"params": vectors, "weight_decay": 0.0, "lr": 0.003}]


ADAMW = sg.Algorithm(
    lambda module: optim.AdamW(by_shape(module), 0.02, weight_decay=0.3),
    lambda optimizer: schedules.CosineAnnealingLR(optimizer, 12),
    batch_size=16,
)
SGD = sg.Algorithm(lambda m: optim.SGD(m.parameters(), 0.1, momentum=0.9), batch_size=12, seed=3)


def train(module, algorithm, neighbours=BY_FOLD, steps=12, X=X, y=Y, **options):
    options = {"algorithm": algorithm, "keep_neighbours": True, **options}
    return sg.train(sg.from_torch(module), X, y, LOSS, None, steps, neighbours, **options)


@pytest.fixture(params=["stacked", "looped"])
def module(request, monkeypatch):
    """Return a way to build a perceptron, which must be stacked, or a CNN, which must not."""
    sizes, backward = set(), groups.Stack.backward
    monkeypatch.setattr(groups.Stack, "backward", lambda s, b: sizes.add(s.runs) or backward(s, b))
    yield perceptron if request.param == "stacked" else convolutional
    assert (3 in sizes) == (request.param == "stacked")


def assert_same_module(model, module, tolerance=1e-8):
    for (name, found), wanted in zip(
        model.module.state_dict().items(), module.state_dict().values(), strict=True
    ):
        np.testing.assert_allclose(found, wanted, tolerance, tolerance / 10, err_msg=name)


def assert_matches_plain_loops(module, algorithm, folds=FOLDS, X=X, y=Y, steps=12, **options):
    before, state = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    run = train(module, algorithm, steps=steps, X=X, y=y, **options)
    assert torch.equal(state, torch.get_rng_state())
    assert all(torch.equal(value, before[name]) for name, value in module.state_dict().items())
    weights = options.get("sample_weight")

    def refit(steps, rows=()):
        return plain_loop(module, X, y, algorithm, steps, rows, weights)

    full, others = refit(steps), [refit(steps, rows) for rows in folds]
    assert_same_module(run.model, full)
    assert run.best_step > 0
    assert_same_module(run.best_model, refit(run.best_step))
    for model, rows in zip(run.best_neighbours, folds, strict=True):
        assert_same_module(model, refit(run.best_step, rows))
    with torch.no_grad():
        losses = nn.CrossEntropyLoss(reduction="none")
        held = torch.cat([losses(m(X[r]), y[r]) for m, r in zip(others, folds, strict=True)])
        held_weights = None if weights is None else weights[np.concatenate(folds)]
        assert_close(run.held_out_risk[-1], np.average(held, weights=held_weights), 1e-8)
        assert_close(run.train_risk[-1], np.average(losses(full(X), y), weights=weights), 1e-8)
        moved = np.mean([(m(X) - full(X)).square().sum(dim=1).mean() for m in others])
        assert_close(run.mean_squared_output_distance[-1], moved, 1e-7)
    return run


@pytest.mark.parametrize(
    ("norm", "algorithm", "options"),
    [
        (False, ADAMW, {"evaluate_every": 5}),
        (True, SGD, {}),
        (True, replace(ADAMW, clip_norm=0.2), {"sample_weight": 1.0 + np.arange(40) % 4}),
        (False, replace(SGD, clip_norm=0.1, batch_size=None), {}),
        (False, replace(ADAMW, batch_size=2, scheduler=None), {"steps": 30}),  # some are empty
        (False, replace(SGD, scheduler=lambda o: schedules.OneCycleLR(o, 0.2, 12)), {}),
    ],
    ids=["adamw", "batch norm", "clipping and weights", "whole batch", "empty", "one cycle"],
)
def test_the_run_and_every_fold_match_a_plain_loop(module, norm, algorithm, options):
    assert_matches_plain_loops(module(norm), algorithm, **options)


class Centring(nn.Module):
    """Replaces its buffer, where BatchNorm writes into its own."""

    def __init__(self):
        super().__init__()
        self.register_buffer("shift", torch.zeros((), dtype=torch.float64))

    def forward(self, inputs):
        if self.training:
            self.shift = self.shift + 0.01
        return inputs - self.shift


def test_a_buffer_that_is_replaced_belongs_to_its_run():
    assert_matches_plain_loops(nn.Sequential(Centring(), convolutional()), SGD)


@pytest.mark.parametrize(
    "name",
    [name for name, kind in vars(optim).items() if isinstance(kind, type) and name != "Optimizer"],
)
def test_every_optimiser_of_pytorch(name):
    kind, inputs = getattr(optim, name), X.flatten(1)
    module = seeded(
        lambda: nn.Sequential(nn.Linear(16, 4, False), nn.Tanh(), nn.Linear(4, 3, False))
    )
    if name == "SparseAdam":
        module, inputs = (
            seeded(lambda: nn.Embedding(5, 3, sparse=True)),
            Y + 2 * (torch.arange(40) % 2),
        )
    algorithm = sg.Algorithm(lambda m: kind(m.parameters(), 0.02), batch_size=16)
    if name == "LBFGS":
        with pytest.raises(sg.InputError, match="LBFGS needs a closure"):
            train(module, algorithm, X=inputs)
    else:
        assert_matches_plain_loops(module, algorithm, X=inputs, steps=6)


def test_batches_are_shuffled_epochs_with_a_short_last_one():
    algorithm = sg.Algorithm(batch_size=4, seed=1)
    epochs = [[algorithm.batch(3 * epoch + i, 10) for i in range(3)] for epoch in range(2)]
    assert [len(batch) for batch in epochs[0]] == [4, 4, 2]
    first, second = (np.concatenate(epoch).tolist() for epoch in epochs)
    assert sorted(first) == sorted(second) == list(range(10)) != first != second
    assert replace(algorithm, seed=2).batch(0, 10).tolist() != first[:4]


@pytest.mark.parametrize(
    "data", [{}, {"X": TensorDataset(X, Y), "y": None}, {"X": TensorDataset(X), "y": Y}]
)
def test_a_replacement_takes_the_slot_of_its_row(data):
    (fresh, labels), rows, module = images(2, seed=1), [7, 30], convolutional(norm=True)
    run = train(module, SGD, sg.ReplaceOne(fresh, labels, rows), **data)
    for index, (row, model) in enumerate(zip(rows, run.best_neighbours, strict=True)):
        inputs, targets = X.clone(), Y.clone()
        inputs[row], targets[row] = fresh[index], labels[index]
        assert_same_module(model, plain_loop(module, inputs, targets, SGD, run.best_step))


class Augmented(torch.utils.data.Dataset):
    """Draws from all three global generators, and more often for some rows than for others."""

    def __init__(self, X=X, y=Y):
        self.X, self.y = X, y

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        image = self.X[index] + random.random() / 10 + np.random.rand() / 10  # noqa: NPY002
        for _ in range(1 + int(self.y[index])):
            image = image + torch.randn_like(image) / 20
        return image, int(self.y[index])


def noisy_run(module, X=X, y=Y, **options):
    data = {"X": Augmented(X, y), "y": None, "evaluate_on": TensorDataset(X, y)}
    return train(module(norm=True, dropout=0.3), ADAMW, **data, **options)


def test_a_neighbour_knows_nothing_of_its_left_out_rows(module):
    inputs, targets = X.clone(), Y.clone()
    inputs[FOLDS[1]], targets[FOLDS[1]] = 5 * images(13, seed=2)[0], (Y[FOLDS[1]] + 1) % 3
    # The state after the last step, whichever step is the best
    first, second = (
        noisy_run(module, *data).later["state"][0].runs for data in [(X, Y), (inputs, targets)]
    )
    np.testing.assert_equal(first[2], second[2])
    assert not np.array_equal(first[1]["weights"], second[1]["weights"])


def test_noise_follows_the_slot_so_leaving_out_rows_of_no_weight_changes_nothing(module):
    weights = 1.0 * (np.arange(40) % 3 != 1)
    module, plain = module(dropout=0.5), TensorDataset(X, Y)
    run = train(module, ADAMW, X=Augmented(), y=None, evaluate_on=plain, sample_weight=weights)
    assert_close(run.best_neighbours[1].parameters, run.best_model.parameters, 1e-9)
    other = train(module, replace(SGD, batch_size=None, seed=1), None)
    assert not np.allclose(
        other.model.parameters,
        train(module, replace(other.algorithm, seed=2), None).model.parameters,
    )


def test_a_noisy_run_depends_neither_on_threads_nor_on_a_stop(module, tmp_path):
    options = {"evaluate_every": 5, "test": TensorDataset(*images(5, seed=3)), "module": module}
    states = random.getstate(), np.random.get_state()[1].tolist()  # noqa: NPY002
    alone = noisy_run(n_jobs=1, **options)
    assert states == (random.getstate(), np.random.get_state()[1].tolist())  # noqa: NPY002
    with pytest.raises(sg.Interrupted) as stop:
        noisy_run(checkpoint_folder=tmp_path, progress=stop_at(1), **options)
    assert stop.value.run.evaluated_steps.tolist() == [0, 1]
    resumed = noisy_run(checkpoint_folder=tmp_path, n_jobs=3, **options)
    for run in (resumed, stop.value.run.resume(7).resume(12)):
        np.testing.assert_equal(contents(run) | {"X": 0}, contents(alone) | {"X": 0})
        assert_same_module(run.best_model, alone.best_model.module, 0)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"algorithm": replace(ADAMW, seed=1)}, "seed"),
        ({"algorithm": replace(ADAMW, batch_size=8)}, "batches"),
        ({"algorithm": replace(ADAMW, clip_norm=1.0)}, "clip_norm"),
        ({"algorithm": replace(ADAMW, scheduler=None)}, "schedule"),
        ({"algorithm": replace(ADAMW, optimizer=SGD.optimizer)}, "optimiser differs"),
        ({"module": convolutional(dropout=0.4)}, "layers differ"),
        ({"evaluate_every": 2}, "evaluate_every"),
    ],
)
def test_a_checkpoint_of_another_recipe_is_refused(tmp_path, changes, named):
    job = {"module": convolutional(dropout=0.2), "algorithm": ADAMW, "neighbours": None, "steps": 3}
    train(**job, checkpoint_folder=tmp_path)
    with pytest.raises(sg.InputError, match=f"another job: .*{named}"):
        train(**job | changes, checkpoint_folder=tmp_path)


def test_evaluating_less_often_changes_no_weight_and_patience_counts_steps():
    module, test = convolutional(norm=True), images(7, seed=4)
    every, sparse = (train(module, SGD, test=test, evaluate_every=gap) for gap in (1, 5))
    assert sparse.evaluated_steps.tolist() == [0, 5, 10, 12]
    for name in ("train_risk", "held_out_risk", "gap", "test_risk", "largest_slope"):
        assert np.array_equal(getattr(sparse, name), getattr(every, name)[[0, 5, 10, 12]])
    assert np.array_equal(sparse.step_lengths, every.step_lengths)
    assert_close(sparse.test_risk[-1], LOSS(sparse.model.module.eval()(test[0]), test[1]).item())
    stopped = train(module, SGD, y=Y.roll(1), steps=500, patience=7, evaluate_every=5)
    assert (stopped.stop_reason, stopped.steps) == ("no improvement", stopped.best_step + 10)


def test_a_built_in_network_takes_batches_and_sparse_evaluations():
    net, (inputs, y) = network(3, 6, trained="both", outputs=3), (sample(20, 3)[0], Y[:20].numpy())
    run = sg.train(net, inputs, y, "softmax", steps=9, algorithm=SGD, test=(inputs, y))
    expected = plain_loop(net.to_torch(), torch.tensor(inputs), torch.tensor(y), SGD, 9)
    assert_close(run.model.hidden, expected.hidden.detach().numpy())
    assert_close(run.test_risk, run.train_risk)
    every, sparse = (
        sg.train(net, inputs, y, "softmax", 0.5, 9, sg.KFold(2), evaluate_every=e) for e in (1, 4)
    )
    assert np.array_equal(sparse.held_out_risk, every.held_out_risk[[0, 4, 8, 9]])


def test_a_lone_row_in_a_batch_uses_the_running_statistics():
    module = seeded(lambda: nn.Sequential(nn.Flatten(), nn.BatchNorm1d(16), nn.Linear(16, 3)))
    run = train(module, replace(SGD, batch_size=39), sg.LeaveOneOut([0, 1]), steps=2)
    assert run.model.module[1].num_batches_tracked == 1
    assert np.isfinite(run.held_out_risk).all()


def test_a_recomputed_block_with_dropout_trains_as_the_plain_block_does():
    def build(wrap):
        block = nn.Sequential(nn.Linear(16, 8), nn.Dropout(0.3), nn.Tanh())
        return Wrapped(lambda at, x: at[1](wrap(at[0], x.flatten(1))), block, nn.Linear(8, 3))

    runs = [
        train(seeded(lambda wrap=wrap: build(wrap)), SGD, n_jobs=3)
        for wrap in (lambda f, x: checkpoint(f, x, use_reentrant=False), lambda f, x: f(x))
    ]
    assert_close(runs[0].held_out_risk, runs[1].held_out_risk)


def counting_backbone(dropout=0.0):
    calls = []

    class Counted(nn.Linear):
        def forward(self, inputs):
            calls.append(len(inputs))
            return super().forward(inputs)

    def build():
        layers = [nn.Flatten(), nn.Dropout(dropout), Counted(16, 8), nn.ReLU(inplace=True)]
        return nn.Sequential(*layers, nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3))

    module = seeded(build)
    module[:5].requires_grad_(False)
    return module, calls


def test_a_frozen_backbone_is_computed_once_however_long_the_run():
    module, calls = counting_backbone()
    assert_matches_plain_loops(module, SGD)
    counts = []
    for steps in (3, 30):
        calls.clear()
        train(module, SGD, steps=steps, test=images(9, seed=5))
        counts.append(sum(calls))
    assert counts[0] == counts[1]


def test_a_frozen_layer_behind_noise_or_a_trained_layer_is_not_kept():
    module, calls = counting_backbone(dropout=1e-9)
    train(module, SGD, None, steps=30)
    assert len(calls) > 30
    module = convolutional()
    module.append(nn.Linear(3, 3).double().requires_grad_(False))
    assert_matches_plain_loops(module, SGD)


@pytest.mark.parametrize(
    ("module", "algorithm", "named"),
    [
        (convolutional(), ADAMW, "a PyTorch optimiser, scheduler, batch_size and evaluate_every"),
        (convolutional(), sg.Algorithm(batch_size=8, step_size=0.1), "batch_size"),
        (convolutional(dropout=0.1), sg.Algorithm(step_size=0.1), "noise such as dropout"),
        (convolutional(norm=True), sg.Algorithm(step_size=0.1), "batch statistics"),
    ],
)
def test_theory_declines_and_says_why(module, algorithm, named):
    run = train(module, algorithm, steps=7, evaluate_every=3)
    found = {bound.name: bound for bound in sg.bounds(run, constants=sg.Constants(1, 1, 1, 1))}
    assert not any(bound.applies for bound in found.values())
    failed = [h for h in found["weakly_convex_gap"].hypotheses if h.status == "failed"]
    assert any(named in hypothesis.detail for hypothesis in failed)
    with pytest.raises(sg.InputError, match=named):
        sg.estimate_leave_one_out(run)


class Counting(optim.SGD):
    def step(self):
        self.calls = getattr(self, "calls", 0) + 1
        for _ in range(self.calls * 5):
            super().step()


class OwnNoise(Augmented):
    generator = np.random.default_rng(0)

    def __getitem__(self, index):
        return self.X[index] + self.generator.random(), self.y[index]


OUTSIDE = convolutional()
MIXING = nn.Sequential(
    Wrapped(lambda at, x: x - at.training * x.mean(0)), convolutional(dropout=0.2)
)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (lambda: {"algorithm": sg.Algorithm(optim.AdamW)}, "the class AdamW.*Pass a function"),
        (lambda: {"algorithm": sg.Algorithm(optim.SGD(OUTSIDE.parameters()))}, "is a SGD"),
        (
            lambda: {"algorithm": sg.Algorithm(lambda _: optim.SGD(OUTSIDE.parameters()))},
            "own copy",
        ),
        (
            lambda: {"algorithm": sg.Algorithm(lambda m: Counting(m.parameters(), 0.1))},
            "keeps state",
        ),
        (
            lambda: {"algorithm": replace(SGD, scheduler=lambda o: schedules.ReduceLROnPlateau(o))},
            "needs a metric",
        ),
        (
            lambda: {"algorithm": replace(SGD, scheduler=lambda o: schedules.OneCycleLR(o, 1, 5))},
            "at least `steps`",
        ),
        (lambda: {"algorithm": replace(SGD, step_size=0.1)}, "own learning rate"),
        (lambda: {"algorithm": sg.Algorithm(batch_size=8, step_size="auto")}, "one fixed loss"),
        (lambda: {"algorithm": sg.Algorithm(batch_size=0)}, "batch_size is 0"),
        (lambda: {"module": MIXING}, "mixes the rows"),
        (lambda: {"X": OwnNoise(), "y": None}, "one of the Dataset's own"),
        (lambda: {"X": torch.utils.data.DataLoader(Augmented()), "y": None}, "loader.dataset"),
        (lambda: {"y": None}, "holds no targets"),
    ],
)
def test_what_cannot_be_coupled_is_refused_with_a_remedy(changes, message):
    with pytest.raises(sg.InputError, match=message):
        train(**{"module": convolutional(), "algorithm": SGD} | changes())


def test_divergence_names_the_step_and_claims_no_safe_size():
    algorithm = sg.Algorithm(lambda m: optim.SGD(m.parameters(), 30.0), batch_size=8)
    line = sg.from_torch(seeded(lambda: nn.Linear(16, 1)))
    with pytest.raises(sg.DivergenceError, match=r"diverged at step \d\. Use a smaller learning"):
        sg.train(line, X.flatten(1), Y, steps=100, algorithm=algorithm, evaluate_every=50)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_gives_the_run_of_the_cpu():
    here, there = (train(convolutional(norm=True).to(device), ADAMW) for device in ("cpu", "cuda"))
    assert_close(there.held_out_risk, here.held_out_risk, 1e-7)
    noisy = [train(convolutional(True, 0.3).cuda(), ADAMW, n_jobs=jobs) for jobs in (1, 3)]
    assert np.array_equal(noisy[0].held_out_risk, noisy[1].held_out_risk)
