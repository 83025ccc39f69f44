"""The update of a run or a stack of runs on the device, with its state as named arrays."""

import inspect
import numbers
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn, optim

from stablegd.backends.pytorch.network import split_like, trained_in
from stablegd.base.arrays import Floats
from stablegd.base.errors import OWN_LOOP, InputError
from stablegd.optim.algorithm import Algorithm
from stablegd.optim.optimizers import GradientDescent, RunState

# These treat every coordinate on its own, so one of them can step a stack of runs.
_ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.RMSprop, optim.Adagrad, optim.Adadelta, optim.Rprop, optim.ASGD),
)
# Their state that depends on the step alone, and so is one number for a whole stack
_SHARED = ("step", "mu_product", "eta", "mu")
_EXAMPLE = "optimizer=lambda module: torch.optim.AdamW(module.parameters(), 1e-3)"

Settings = list[dict[str, Any]]


class Recipe:
    """What an Algorithm's optimiser and scheduler do, found once and shared by all runs.

    A scheduler that needs no metric is a function of the step, so it is run once, in advance.

    Attributes:
        kind: The optimiser's class.
        hooked: Whether anything is attached to its step.
        optimised: The names of the parameters that move.
        groups: Those in each parameter group.
        stackable: Whether one optimiser can step a stack of runs.
        step_sizes: The first parameter group's learning rate at each step, for a PyTorch optimiser.
        description: Identifies the optimiser and its groups.
        options: Their settings that are neither numbers nor defaults.
        settings: Their numbers, at each step.
    """

    def __init__(self, algorithm: Algorithm, module: nn.Module, steps: int) -> None:
        self._rule = algorithm.optimizer
        trained = {id(weight): name for name, weight in trained_in(module).items()}
        self.optimised, self.stackable = set(trained.values()), True
        self.step_sizes: Floats | None = None
        self.kind: type = type(self._rule)
        self.hooked, self.groups = False, [list(trained.values())]
        if isinstance(self._rule, GradientDescent):
            return
        optimizer = self._make(module)
        groups = optimizer.param_groups
        names = [[trained[id(w)] for w in group["params"] if id(w) in trained] for group in groups]
        self.groups, self.optimised = names, {name for group in names for name in group}
        if not self.optimised:
            raise InputError("The optimiser has no parameter with requires_grad. Give it one.")
        kind = self.kind = type(optimizer)
        hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
        self.hooked = bool(hooks) or "step" in vars(optimizer)
        self.stackable = kind in _ELEMENTWISE and not self.hooked
        self._unscheduled = unscheduled = _settings(optimizer)
        self._schedule = _tabulate(algorithm, optimizer, max(steps, 1))
        table = self._schedule or [unscheduled]
        self.step_sizes = np.resize([row[0].get("lr") for row in table], steps).astype(float)
        self.description, usual = f"{kind.__name__}{names}", inspect.signature(kind).parameters
        # A new release of PyTorch may add options, but not change those that were given.
        chosen = sorted(usual.keys() - {"fused", "foreach"})
        flags = [(k, g[k]) for g in groups for k in chosen if isinstance(g.get(k), str | bool)]
        self.options = repr([(k, value) for k, value in flags if value != usual[k].default])
        rows = [unscheduled, *self._schedule]
        self.settings = np.array([number for row in rows for number in _numbers(row)])

    def settings_at(self, step: int, step_size: float) -> Settings:
        """Return each group's hyperparameters. `GradientDescent`'s are those of the equal SGD."""
        if isinstance(rule := self._rule, GradientDescent):
            (momentum,) = rule.momenta(np.array([step])).tolist()
            fixed = {"weight_decay": rule.weight_decay, "dampening": 0.0, "nesterov": True}
            return [{"lr": step_size, "momentum": momentum, **fixed}]
        if not self._schedule:
            return self._unscheduled
        return [a | b for a, b in zip(self._unscheduled, self._schedule[step], strict=True)]

    def build(
        self, module: nn.Module, weights: Sequence[Tensor], states: Sequence[RunState]
    ) -> "Descent | TorchUpdate":
        """Return the update of `weights`: the module's trained parameters, or a stack of each."""
        if isinstance(self._rule, GradientDescent):
            return Descent(self._rule, weights, states)
        optimizer = self._make(module)
        if len(states) > 1:
            # The user's function saw the true shapes, since it may choose groups by them.
            stack = dict(zip(map(id, trained_in(module).values()), weights, strict=True))
            groups = [
                {key: value for key, value in group.items() if key != "param_names"}
                | {"params": [stack[id(w)] for w in group["params"] if id(w) in stack]}
                for group in optimizer.param_groups
            ]
            accepted = inspect.signature(type(optimizer)).parameters
            defaults = {key: value for key, value in optimizer.defaults.items() if key in accepted}
            if "fused" in accepted and not any(g["foreach"] or g["fused"] is False for g in groups):
                # One pass over the stack in place of a dozen
                groups, defaults["fused"] = [group | {"fused": True} for group in groups], True
            optimizer = type(optimizer)(groups, **defaults)
        return TorchUpdate(optimizer, self._schedule, states)

    def _make(self, module: nn.Module) -> optim.Optimizer:
        assert callable(self._rule)
        optimizer = self._rule(module)
        if not isinstance(optimizer, optim.Optimizer):
            raise InputError(f"optimizer returned a {type(optimizer).__name__}. Pass {_EXAMPLE}.")
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        if closure is not None and closure.default is closure.empty:
            raise InputError(
                f"{type(optimizer).__name__} needs a closure, to evaluate the loss often within "
                "a step, so runs could not keep in step. Use an optimiser that needs none. "
                + OWN_LOOP
            )
        if hasattr(optimizer, "eval"):
            raise InputError(
                f"{type(optimizer).__name__} predicts with other weights than it trains, through "
                f"train() and eval(). Use another optimiser. {OWN_LOOP}"
            )
        own = {id(weight) for weight in module.parameters()}
        if any(id(w) not in own for group in optimizer.param_groups for w in group["params"]):
            raise InputError(
                "The optimiser holds parameters that are not those of the module it was given. "
                f"Each run has its own copy, so use the function's argument: {_EXAMPLE}."
            )
        return optimizer


class Descent:
    """`GradientDescent.update`, on tensors."""

    def __init__(
        self, rule: GradientDescent, weights: Sequence[Tensor], states: Sequence[RunState]
    ) -> None:
        self._rule, self._weights, self._runs, self._velocities = rule, weights, len(states), []
        if rule.momentum:
            flat = weights[0].new_tensor(np.array([state["velocity"] for state in states]))
            self._velocities = split_like(flat, weights)

    @torch.no_grad()
    def step(self, step: int, step_size: float) -> None:
        (momentum,) = self._rule.momenta(np.array([step]))
        for index, weight in enumerate(self._weights):
            direction = self._rule.weight_decay * weight
            if weight.grad is not None:
                direction += weight.grad
            if self._velocities:
                direction += momentum * self._velocities[index].mul_(momentum).add_(direction)
            weight -= step_size * direction

    def states(self) -> list[RunState]:
        if not self._velocities:
            return [{}] * self._runs
        velocities = flattened(self._velocities, self._runs).numpy(force=True)
        return [{"velocity": row} for row in velocities]


class TorchUpdate:
    """A `torch.optim` optimiser. Its state's keys are optimizer/kind/number/name."""

    def __init__(
        self, optimizer: optim.Optimizer, schedule: list[Settings], states: Sequence[RunState]
    ) -> None:
        self._optimizer, self._schedule, self._runs = optimizer, schedule, len(states)
        self._weights = [w for group in optimizer.param_groups for w in group["params"]]
        self._fresh = _settings(optimizer)
        for key in (key for key in states[0] if key.startswith("optimizer/")):
            (_, kind, number, name), value = key.split("/", 3), states[0][key]
            if kind == "group":
                optimizer.param_groups[int(number)][name] = value.item()
                continue
            weight = self._weights[int(number)]
            if self._runs > 1 and name not in _SHARED:
                value = np.array([state[key] for state in states])
            device = weight.device if kind == "tensor" else "cpu"
            restored: Any = value.item() if kind == "number" else torch.tensor(value, device=device)
            if kind == "tensor" and restored.shape == weight.shape:
                # Fused kernels take the state to have the weight's strides.
                restored = torch.empty_like(weight, dtype=restored.dtype).copy_(restored)
            optimizer.state[weight][name] = restored

    def step(self, step: int, step_size: float) -> None:
        if self._schedule:
            groups = self._optimizer.param_groups
            for group, values in zip(groups, self._schedule[step], strict=True):
                group.update(values)
        if not isinstance(self._optimizer, optim.SparseAdam):
            for weight in self._weights:
                if weight.grad is not None and weight.grad.is_sparse:
                    weight.grad = weight.grad.to_dense()  # a sparse state would not survive saving
        self._optimizer.step()

    def states(self) -> list[RunState]:
        states: list[dict[str, Any]] = [{} for _ in range(self._runs)]

        def keep(key: str, value: Any, stacked: bool = False) -> None:
            for run, state in enumerate(states):
                state[f"optimizer/{key}"] = np.array(value[run] if stacked else value)

        for number, weight in enumerate(self._weights):
            for name, value in self._optimizer.state.get(weight, {}).items():
                if isinstance(value, Tensor) and value.dtype != torch.bfloat16:
                    kind = "tensor" if value.device == weight.device else "host"
                    stacked = self._runs > 1 and name not in _SHARED
                    keep(f"{kind}/{number}/{name}", value.to_dense().numpy(force=True), stacked)
                elif isinstance(value, numbers.Real):
                    keep(f"number/{number}/{name}", value)
                elif value is not None:
                    raise InputError(
                        f"{type(self._optimizer).__name__} keeps {name!r} as a "
                        f"{getattr(value, 'dtype', type(value).__name__)}, which cannot be saved "
                        "between rounds. Use an optimiser whose state is tensors and numbers."
                    )
        # Some optimisers count or adapt in their groups. What a scheduler sets is set again.
        for number, settings in enumerate(_settings(self._optimizer)):
            for name, value in settings.items():
                if isinstance(value, numbers.Real) and value != self._fresh[number].get(name):
                    keep(f"group/{number}/{name}", value)
        return list(states)


def flattened(parts: Sequence[Tensor], runs: int) -> Tensor:
    """Join the parameters of one run, or their stacks, into (runs, p)."""
    return torch.cat([part.detach().to_dense().reshape(runs, -1) for part in parts], dim=1)


def _tabulate(algorithm: Algorithm, optimizer: optim.Optimizer, steps: int) -> list[Settings]:
    """Return each group's settings at each step, or nothing without a scheduler."""
    if algorithm.scheduler is None:
        return []
    before, scheduler = _settings(optimizer), algorithm.scheduler(optimizer)
    if getattr(scheduler, "optimizer", None) is not optimizer or not hasattr(scheduler, "step"):
        raise InputError(
            "scheduler must return a scheduler of the optimiser that it is given, as in "
            "scheduler=lambda optimizer: CosineAnnealingLR(optimizer, steps)."
        )
    name, table = type(scheduler).__name__, [_settings(optimizer)]
    try:
        inspect.signature(scheduler.step).bind()
    except TypeError:
        raise InputError(
            f"{name} needs a metric, so the learning rate would depend on rows that a neighbour "
            "must not see. Use a schedule that is fixed in advance, and stop with patience. "
            + OWN_LOOP
        ) from None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # that no optimiser's step came first
        for step in range(1, steps):
            try:
                scheduler.step()
            except (ValueError, IndexError, ZeroDivisionError) as error:
                raise InputError(
                    f"{name} fails at step {step} ({error}). It is stepped after every batch, so "
                    "build it for at least `steps` steps."
                ) from error
            table.append(_settings(optimizer))
    # Whatever the scheduler never sets is left to the optimiser.
    for number, original in enumerate(before):
        fixed = [
            k for k in original if k != "lr" and all(t[number][k] == original[k] for t in table)
        ]
        for row in table:
            row[number] = {key: value for key, value in row[number].items() if key not in fixed}
    return table


def _settings(optimizer: optim.Optimizer) -> Settings:
    """Copy each group's hyperparameters."""

    def plain(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(plain, value))
        return value.tolist() if isinstance(value, Tensor) else value

    return [
        {key: plain(value) for key, value in group.items() if key not in ("params", "param_names")}
        for group in optimizer.param_groups
    ]


def _numbers(settings: Settings) -> list[float]:
    values = [group[key] for group in settings for key in sorted(group)]
    parts = [part for value in values for part in (value if isinstance(value, tuple) else [value])]
    return [float(x) for x in parts if isinstance(x, numbers.Real) and not isinstance(x, bool)]
