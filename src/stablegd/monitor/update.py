"""PyTorch's optimisers as linear recursions, and where each turns unstable on a quadratic.

With its preconditioner P held fixed, each takes the step

    g = ∇R + c·w,    m ← β·m + g,    w ← (1 − ηd)·w − η·P⁻¹(a·g + b·m),

for a coupled weight decay c and a decoupled one d. Stability is lost to an oscillation that changes
sign at every step. There m = g/(1 + β), and so (2 − ηd)·w = η·(a + b/(1 + β))·P⁻¹(H + c)·w.
Without d, that is η·λmax(P^−½·(H + c)·P^−½) = 2/(a + b/(1 + β)), the threshold.
"""

import inspect
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, optim

from stablegd.backends.pytorch.network import as_array
from stablegd.base.arrays import Floats
from stablegd.models.protocol import Operator

Settings = Mapping[str, Any]

_ADAMS = optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam
_ADAPTIVE = *_ADAMS, optim.RMSprop, optim.Adagrad
_FRAMEWORKS = {"accelerate", "lightning", "lightning_fabric", "pytorch_lightning", "torchmetrics"}


@dataclass(frozen=True)
class Update:
    """One parameter group's settings at one step. Only SGD's growth is modelled beyond the rate.

    On a quadratic with curvature λ, PyTorch's SGD follows w″ = a·w′ − b·w. With momentum β and
    dampening τ, a = 1 + β − (1 − τ)ηλ and b = β. With Nesterov's momentum, a = (1 + β)(1 − ηλ) and
    b = β(1 − ηλ). The larger root of z² − az + b is the growth per step.

    Attributes:
        threshold: The margin above which steps are unstable, or NaN if the rule is unknown.
    """

    learning_rate: float
    threshold: float = math.nan
    is_sgd: bool = False
    momentum: float = 0.0
    dampening: float = 0.0
    nesterov: bool = False

    def growth(self, smallest: float) -> float:
        """Return the growth per step at the eigenvalue min(smallest, 0). Plainly, it is 1 + ηε."""
        if smallest >= 0:
            return 1.0
        push, beta = -self.learning_rate * smallest, self.momentum
        if self.nesterov:
            a, b = (1 + beta) * (1 + push), beta * (1 + push)
        else:
            a, b = 1 + beta + (1 - self.dampening) * push, beta
        return (a + math.sqrt(abs(a * a - 4 * b))) / 2


def updates(optimizer: Any) -> list[Update]:
    """Return each group's present settings. A group that has no learning rate gets NaN."""
    optimizer, found = unwrapped(optimizer), []
    kind = _kind(optimizer)
    for group in optimizer.param_groups:
        rate = math.nan if group.get("lr") is None else float(group["lr"])
        if kind is None:
            found.append(Update(rate))
        elif kind is not optim.SGD:
            state: Settings = next(filter(None, map(optimizer.state.get, group["params"])), {})
            found.append(Update(rate, _threshold(kind, group, state)))
        else:
            beta = float(group["momentum"])
            dampening = float(group["dampening"]) if beta else 0.0  # SGD then ignores it
            gain = 1 + 2 * beta if group["nesterov"] else 1 - dampening
            threshold = 2 * (1 + beta) / gain if gain > 0 else math.inf
            found.append(Update(rate, threshold, True, beta, dampening, group["nesterov"]))
    return found


def margin_operator(
    hessian: Operator, optimizer: optim.Optimizer, weights: Sequence[Tensor]
) -> Operator | None:
    """Return S(H + c)S, whose λmax is the margin. None if no adaptive step has been taken.

    S² is η/P, times 1/(1 − ηd/2) and the lowest threshold over the group's own. So one threshold
    serves all groups, and is reached just where they turn unstable together.

    Args:
        hessian: v ↦ Hv.
        optimizer: It is only read.
        weights: The optimiser's own parameters that H covers, in its order.
    """
    optimizer = unwrapped(optimizer)
    if (kind := _kind(optimizer)) not in _ADAPTIVE:
        return None
    groups = updates(optimizer)
    lowest = min(update.threshold for update in groups)
    settings = {
        id(weight): (group, update)
        for group, update in zip(optimizer.param_groups, groups, strict=True)
        for weight in group["params"]
    }
    scales, decays, stepped = [], [], False
    for weight in weights:
        group, update = settings[id(weight)]
        state, rate, decay = optimizer.state.get(weight), update.learning_rate, 0.0
        scale = np.zeros(weight.numel())  # a parameter that has had no gradient is not moved
        if state and float(state["step"]):
            stepped, decay = True, float(group["weight_decay"])
            if group.get("decoupled_weight_decay", isinstance(optimizer, optim.AdamW)):
                if rate * decay >= 2:
                    raise FloatingPointError("The weight decay alone is unstable.")
                rate, decay = rate / (1 - rate * decay / 2), 0.0
            scale += rate * lowest / update.threshold / _preconditioner(kind, group, state)
        scales.append(np.sqrt(scale))
        decays.append(np.full(weight.numel(), decay))
    if not stepped:
        return None
    root, coupled = np.concatenate(scales), np.concatenate(decays)
    if not np.isfinite(root).all():
        raise FloatingPointError("The optimiser's state is not finite.")
    return lambda vector: root * (hessian(root * vector) + coupled * root * vector)


def in_framework(kind: type) -> bool:
    """Say whether a class belongs to a training framework."""
    return str(kind.__module__).partition(".")[0] in _FRAMEWORKS


def unwrapped(optimizer: Any) -> Any:
    """Return the optimiser inside a framework's wrappers, which pass a step on unchanged."""
    wraps = any(map(in_framework, type(optimizer).__mro__))
    inner = getattr(optimizer, "optimizer", None) if wraps else None
    return optimizer if inner is None else unwrapped(inner)


def _kind(optimizer: optim.Optimizer) -> Any:
    """Return the class whose step this takes. A subclass with a step of its own is unknown."""
    if any(group.get("maximize") for group in optimizer.param_groups):
        return None
    step = inspect.unwrap(getattr(type(optimizer), "step", _kind))
    known = (kind for kind in (optim.SGD, *_ADAPTIVE) if inspect.unwrap(kind.step) is step)
    return next(known, None)


def _threshold(kind: type, group: Settings, state: Settings) -> float:
    if kind not in _ADAMS:  # a = 0 and b = 1
        return 2 * (1 + float(group.get("momentum", 0)))
    beta, step = float(group["betas"][0]), float(state.get("step", 1))
    if kind is not optim.NAdam:  # a = 0 and b = 1 − β₁, once the bias correction has died out
        return 2 * (1 + beta) / (1 - beta)
    # a = 1 − μ_t and b = μ_(t+1)·(1 − β₁), where μ rises slowly from β₁/2 to β₁
    now, ahead = (beta * (1 - 0.96 ** (t * group["momentum_decay"]) / 2) for t in (step, step + 1))
    return float(2 / (1 - now + ahead * (1 - beta) / (1 + beta)))


def _preconditioner(kind: type, group: Settings, state: Settings) -> Any:
    """Return the diagonal of P for one parameter."""

    def values(name: str) -> Floats:
        return as_array(state[name].cpu().double()).ravel()

    step, eps = float(state["step"]), group["eps"]
    if kind is optim.Adamax:
        return values("exp_inf")
    if kind is optim.Adagrad:
        return (1 + (step - 1) * group["lr_decay"]) * (np.sqrt(values("sum")) + eps)
    if kind is optim.RMSprop:
        mean = values("grad_avg") if group["centered"] else 0.0
        return np.sqrt(np.maximum(values("square_avg") - mean**2, 0)) + eps
    beta = float(group["betas"][1])
    squares = values("max_exp_avg_sq" if group.get("amsgrad") else "exp_avg_sq")
    correction, limit = 1 - beta**step, 2 / (1 - beta) - 1
    if kind is not optim.RAdam:
        return np.sqrt(squares / correction) + eps
    # Its first few steps are not preconditioned, and the later ones are damped.
    if (length := limit - 2 * step * beta**step / correction) <= 5:
        return 1.0
    damping = (length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length)
    return (np.sqrt(squares) + eps) / math.sqrt(correction * damping)
