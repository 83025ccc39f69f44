"""Jobs on a module. The checkpoints in tests/fixtures are of these, so they must never change."""

import numpy as np
import torch
from long_jobs import X, Y, eighths
from torch import nn

import stablegd as sg


def module(*middle):
    layers = nn.Sequential(
        nn.Linear(3, 4, bias=False), *middle, nn.Tanh(), nn.Linear(4, 1)
    ).double()
    for salt, weight in enumerate(layers.parameters()):
        weight.data = torch.tensor(eighths(tuple(weight.shape), 100 * salt))
    return sg.from_torch(layers)


def descent(**options):
    """checkpoint-format-1-module.npz"""
    folds = sg.LeaveGroupOut(np.arange(24) % 3)
    return sg.train(module(), X, Y, "squared", 0.125, 12, folds, momentum=0.5, **options)


def adamw(*middle, **options):
    """checkpoint-format-2.npz"""
    algorithm = sg.Algorithm(
        lambda module: torch.optim.AdamW(module.parameters(), 1 / 32),
        lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5),
        batch_size=10,
        clip_norm=1.0,
    )
    folds = sg.LeaveGroupOut(np.arange(24) % 3)
    options = {"steps": 12, "algorithm": algorithm, "evaluate_every": 2, **options}
    return sg.train(module(nn.BatchNorm1d(4), *middle), X, Y, neighbours=folds, **options)
