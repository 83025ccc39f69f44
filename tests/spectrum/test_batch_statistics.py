"""With BatchNorm in training, each batch has its own statistics."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import stablegd as sg

LOSS = nn.CrossEntropyLoss()


def problem():
    torch.manual_seed(0)
    layers = nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Tanh(), nn.Dropout(0.3), nn.Linear(2, 2)
    return nn.Sequential(*layers).double(), torch.randn(14, 2).double(), torch.arange(14) % 2


def assert_matches_dense(found, module, batches):
    module = copy.deepcopy(module).eval()
    module[1].train().track_running_stats = False
    weights = list(module.parameters())
    risk = sum(len(y) / 14 * LOSS(module(X), y) for X, y in batches)
    flat = nn.utils.parameters_to_vector
    gradient = flat([g.flatten() for g in torch.autograd.grad(risk, weights, create_graph=True)])
    rows = [torch.autograd.grad(entry, weights, retain_graph=True) for entry in gradient]
    dense = torch.stack([torch.cat([part.flatten() for part in row]) for row in rows])
    assert (found.smallest, found.largest) == pytest.approx(np.linalg.eigvalsh(dense)[[0, -1]])


def test_a_loaders_batches_are_not_joined_and_rows_are_not_chunked():
    module, X, y = problem()
    model, loader = sg.from_torch(module), DataLoader(TensorDataset(X, y), 5)
    assert_matches_dense(sg.curvature(model, loader, loss=LOSS), module, loader)
    assert_matches_dense(sg.curvature(model, X, y, LOSS, chunk_rows=4), module, [(X, y)])


def test_batches_that_change_and_cannot_be_kept_are_refused(monkeypatch):
    monkeypatch.setattr("stablegd.spectrum.risk._KEPT_BYTES", 0)
    module, X, y = problem()
    with pytest.raises(sg.InputError, match="Turn off shuffling"):
        sg.curvature(sg.from_torch(module), DataLoader(TensorDataset(X, y), 5, True), loss=LOSS)


def test_a_run_on_a_dataset_is_measured_on_batches_of_its_own_size():
    module, X, y = problem()
    algorithm = sg.Algorithm(lambda m: torch.optim.SGD(m.parameters(), 0.1), batch_size=5)
    model, rows = sg.from_torch(module), TensorDataset(X, y)
    run = sg.train(model, rows, None, LOSS, steps=2, algorithm=algorithm, checkpoints=[2])
    batches = [rows[algorithm.batch(step, 14)] for step in range(3)]
    assert_matches_dense(sg.curvature_along(run)[-1], run.model.module, batches)
