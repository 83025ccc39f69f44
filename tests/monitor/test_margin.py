"""The margin and the threshold, against real optimisers on quadratics and a dense Hessian."""

import math

import numpy as np
import pytest
import torch
from scipy.optimize import brentq
from torch import nn, optim

import stablegd as sg
from stablegd.monitor.update import margin_operator, updates

# So near 1 that the preconditioner stays as it is during a simulation
STILL = 1 - 1e-7
BETAS = {"betas": (0.8, STILL)}
HESSIAN = np.array([[2.0, 1.0, 0.5], [1.0, 3.0, -1.0], [0.5, -1.0, 4.0]])


def warmed_up(kind, settings, second_group):
    """Weights near 0, with a preconditioner that their tiny gradients cannot change."""
    torch.manual_seed(0)
    weights = [torch.zeros(size, dtype=torch.float64, requires_grad=True) for size in (2, 1)]
    groups = [{"params": weights[:1]}, {"params": weights[1:], **second_group}]
    optimizer = kind(groups, 0.1, **settings)
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    optimizer.step()
    for weight in weights:
        weight.detach().fill_(1e-100)
        for name, value in optimizer.state[weight].items():
            if name in ("exp_avg", "momentum_buffer", "grad_avg", "mu_product"):
                value.zero_()
            elif name == "step":
                value.fill_(1e9)
            else:
                value.uniform_(*((2, 4) if name == "max_exp_avg_sq" else (0.5, 2)))
    return optimizer, weights


@pytest.mark.parametrize(
    ("kind", "settings", "second_group"),
    [
        (optim.Adam, BETAS, {}),
        (optim.Adam, BETAS | {"amsgrad": True}, {"lr": 0.05, "betas": (0.4, STILL)}),
        (optim.Adam, BETAS | {"weight_decay": 40.0}, {}),
        (optim.AdamW, BETAS | {"weight_decay": 4.0}, {"weight_decay": 1.0}),
        (optim.Adamax, BETAS, {}),
        (optim.NAdam, BETAS, {}),
        (optim.NAdam, BETAS | {"momentum_decay": 1e-12}, {}),
        (optim.RAdam, BETAS, {}),
        (optim.RMSprop, {"alpha": STILL}, {}),
        (optim.RMSprop, {"alpha": STILL, "momentum": 0.7, "centered": True}, {"lr": 0.2}),
        (optim.Adagrad, {"lr_decay": 1e-9, "weight_decay": 5.0}, {}),
    ],
)
@pytest.mark.parametrize("share", [0.97, 1.03])
def test_steps_turn_unstable_where_the_margin_passes_the_threshold(
    share, kind, settings, second_group
):
    optimizer, weights = warmed_up(kind, settings, second_group)
    threshold = min(update.threshold for update in updates(optimizer))

    def excess(scale):
        operator = margin_operator(lambda v: scale * HESSIAN @ v, optimizer, weights)
        return np.linalg.eigvalsh([operator(unit) for unit in np.eye(3)])[-1] - share * threshold

    hessian = torch.tensor(brentq(excess, 0, 1e4) * HESSIAN)
    for _ in range(200):
        weights[0].grad, weights[1].grad = (hessian @ torch.cat(weights).detach()).split([2, 1])
        optimizer.step()
    growth = torch.cat(weights).abs().max().item() / 1e-100
    assert growth > 100 if share > 1 else growth < 1


@pytest.mark.parametrize(
    ("kind", "settings", "steps", "dtype"),
    [
        (optim.Adam, {}, 3, torch.float32),
        (optim.Adam, {"amsgrad": True, "betas": (0.9, 0.5)}, 8, torch.float64),
        (optim.RAdam, {}, 3, torch.float64),
        (optim.RAdam, {}, 8, torch.float64),
        (optim.RMSprop, {"centered": True, "alpha": 0.6}, 3, torch.float64),
    ],
)
def test_the_margin_matches_a_dense_hessian_scaled_as_the_last_step_was(
    kind, settings, steps, dtype
):
    torch.manual_seed(0)
    layers = nn.Linear(2, 3, bias=False), nn.BatchNorm1d(3), nn.Tanh(), nn.Linear(3, 2)
    module, loss = nn.Sequential(*layers).to(dtype), nn.CrossEntropyLoss()
    X, y, weights = torch.randn(20, 2, dtype=dtype), torch.arange(20) % 2, [*module.parameters()]
    optimizer = kind(
        [{"params": weights[:1], "lr": 0.03}, {"params": weights[1:]}], 0.01, **settings
    )
    monitor = sg.Monitor(module, optimizer, loss, [(X, y)], every=steps)

    def flat(parts):
        return torch.cat([part.flatten() for part in parts])

    for _ in range(steps):
        before = flat(weights).detach()
        optimizer.zero_grad()
        loss(module(X), y).backward()
        optimizer.step()
        row = monitor.step()
    if kind is optim.RMSprop:
        direction = flat([weight.grad for weight in weights])
    else:
        direction = flat([optimizer.state[w]["exp_avg"] for w in weights]) / (1 - 0.9**steps)
    root = ((before - flat(weights).detach()) / direction).sqrt()
    gradient = flat(torch.autograd.grad(loss(module(X), y), weights, create_graph=True))
    dense = torch.stack(
        [flat(torch.autograd.grad(g, weights, retain_graph=True)) for g in gradient]
    )
    truth = torch.linalg.eigvalsh(root[:, None] * dense * root)[-1].item()
    assert row["margin"] == pytest.approx(truth, rel=1e-3)
    assert row["margin_converged"]


class Renamed(optim.Adam):
    pass


class Altered(optim.Adam):
    def step(self):
        super().step()


@pytest.mark.parametrize(
    ("kind", "known"), [(Renamed, True), (Altered, False), (optim.Rprop, False)]
)
def test_an_unknown_rule_has_no_margin(kind, known):
    module, X = nn.Linear(2, 2), torch.eye(2)
    optimizer = kind(module.parameters())
    monitor = sg.Monitor(module, optimizer, nn.MSELoss(), [(X, X)], every=1)
    module(X).sum().backward()
    optimizer.step()
    row = monitor.step()
    assert [math.isfinite(row[name]) for name in ("margin", "threshold")] == [known] * 2
    assert row["largest"] == pytest.approx(1.5)
