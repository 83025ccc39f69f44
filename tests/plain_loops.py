"""The independent truth for real training: the loop that a PyTorch user would write."""

import copy

import numpy as np
import torch
from torch import nn


def plain_loop(module, X, y, algorithm, steps, left_out=(), weights=None):
    """Train a copy on the algorithm's batches, with the left-out rows simply not there."""
    module, n = copy.deepcopy(module), len(y)
    optimizer = algorithm.optimizer(module)
    scheduler = algorithm.scheduler and algorithm.scheduler(optimizer)
    weights = torch.ones(n) if weights is None else torch.as_tensor(weights / np.mean(weights))
    for step in range(steps):
        batch = algorithm.batch(step, n)
        rows = batch[~np.isin(batch, left_out)]
        optimizer.zero_grad()
        if len(rows):
            losses = nn.functional.cross_entropy(module(X[rows]), y[rows], reduction="none")
            ((weights[rows] * losses).sum() / len(batch)).backward()
        else:
            for weight in (w for w in module.parameters() if w.requires_grad):
                weight.grad = torch.zeros_like(weight)
        if algorithm.clip_norm:
            nn.utils.clip_grad_norm_(module.parameters(), algorithm.clip_norm)
        optimizer.step()
        if scheduler:
            scheduler.step()
    return module.eval()


def images(n=40, seed=0):
    generator = torch.Generator().manual_seed(seed)
    X = torch.randn(n, 1, 4, 4, generator=generator, dtype=torch.float64)
    return X, X.flatten(1)[:, :3].argmax(dim=1)


def convolutional(norm=False, dropout=0.0):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Sequential(
            # A bias before BatchNorm has a gradient of pure rounding, which Adam would magnify.
            nn.Conv2d(1, 3, 3, bias=not norm),
            nn.BatchNorm2d(3) if norm else nn.Identity(),
            nn.GELU(),
            nn.Flatten(),
            nn.Dropout(dropout),
            nn.Linear(12, 3),
        ).double()


def perceptron(norm=False, dropout=0.0):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        hidden = nn.Linear(16, 6), nn.LayerNorm(6) if norm else nn.Identity(), nn.GELU()
        return nn.Sequential(nn.Flatten(), *hidden, nn.Dropout(dropout), nn.Linear(6, 3)).double()
