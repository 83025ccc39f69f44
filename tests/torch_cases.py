"""Small modules and data, and what plain PyTorch computes for them without the adapter."""

import copy

import numpy as np
import torch
from torch import nn


def seeded(build, seed=0):
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        return build().double()


def perceptron(outputs=1, activation=nn.Tanh, width=5):
    return seeded(
        lambda: nn.Sequential(nn.Linear(3, width), activation(), nn.Linear(width, outputs))
    )


def table(n=12, classes=None, seed=0):
    generator = np.random.default_rng(seed)
    X = generator.normal(size=(n, 3))
    y = generator.integers(classes, size=n) if classes else np.sin(X[:, 0]) + 0.3 * X[:, 1]
    return torch.tensor(X), torch.tensor(y)


def half_square(outputs, targets):
    return (outputs.reshape(targets.shape) - targets) ** 2 / 2


def cross_entropy(outputs, targets):
    return nn.functional.cross_entropy(outputs, targets, reduction="none")


def trained(module):
    return [weight for weight in module.parameters() if weight.requires_grad]


def vector(module):
    return torch.cat([weight.detach().reshape(-1) for weight in trained(module)]).numpy()


def call(module, X):
    if isinstance(X, dict):
        return module(**X)
    return module(*X) if isinstance(X, tuple) else module(X)


def pick(X, rows):
    if isinstance(X, dict):
        return {key: value[rows] for key, value in X.items()}
    return tuple(value[rows] for value in X) if isinstance(X, tuple) else X[rows]


def derivatives(values, module, **options):
    """Return the gradient of each entry, (entries, p)."""
    rows = []
    for value in values.reshape(-1):
        if not value.requires_grad:
            value = 0 * trained(module)[0].sum()
        parts = torch.autograd.grad(
            value, trained(module), retain_graph=True, materialize_grads=True, **options
        )
        rows.append(torch.cat([part.reshape(-1) for part in parts]))
    return torch.stack(rows)


def dense_hessian(module, X, y, loss):
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        risk = loss(call(module, X), y).sum() / len(y)
    return derivatives(derivatives(risk, module, create_graph=True), module).detach().numpy()


def refit(module, X, y, loss, step_size, steps, without=(), **options):
    """Train a copy with torch.optim on the other rows, dividing by the whole sample's size."""
    module, kept = copy.deepcopy(module), np.delete(np.arange(len(y)), list(without))
    optimiser = torch.optim.SGD(trained(module), step_size, **options)
    for _ in range(steps):
        optimiser.zero_grad()
        (loss(call(module, pick(X, kept)), y[kept]).sum() / len(y)).backward()
        optimiser.step()
    return module


def held_out_risk(module, X, y, loss, step_size, steps, folds):
    total = 0.0
    for fold in folds:
        fitted = refit(module, X, y, loss, step_size, steps, fold)
        total += loss(call(fitted, pick(X, fold)), y[fold]).sum().item()
    return total / sum(map(len, folds))


class Tagger(nn.Module):
    """Takes integer ids, a mask and numbers."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(6, 2), nn.Linear(5, 1)

    def forward(self, ids, mask, numbers):
        assert (ids.dtype, mask.dtype) == (torch.int64, torch.bool)
        pooled = (self.embedding(ids) * mask[..., None]).sum(dim=1)
        return self.head(torch.cat([pooled, numbers], dim=1).tanh())


def tagged(n=8, seed=0):
    generator = np.random.default_rng(seed)
    numbers, y = table(n, seed=seed)
    ids, mask = generator.integers(6, size=(n, 4)), generator.random((n, 4)) < 0.8
    return {"ids": torch.tensor(ids), "mask": torch.tensor(mask), "numbers": numbers}, y


class Wrapped(nn.Module):
    """A module whose forward pass is `function(layers, inputs)`."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, inputs):
        return self.function(self.layers, inputs)
