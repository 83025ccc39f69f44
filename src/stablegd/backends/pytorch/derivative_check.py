"""Compare autograd's first and second derivatives with finite differences.

For outputs f(w), a random c and a random direction v, let φ(w) = ⟨c, f⟩ + ‖f − f₀‖²/2s, where f₀
is f at the point of the check and s is its size. Then ⟨∇φ, v⟩ must be the slope of ⟨c, f⟩ along v,
and ∇²φ·v that of ∇φ. The point is moved off the given one, where a stale weight or a factor of 0
could hide a fault.

A fault is reported only if two step sizes agree with each other and none agrees with autograd.
Rounding, and a kink within a step, give each step size another result, so they raise no alarm.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from itertools import combinations
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from stablegd.backends.pytorch.network import pull_back, trained_in
from stablegd.base.errors import InputError

# Relative steps and the tolerance. Steps this small seldom cross a kink of even a large network.
_STEPS = {torch.float64: (1e-7, 1e-9, 1e-6, 1e-8), torch.float32: (1e-3, 3e-4, 3e-3)}
_TOLERANCE = {torch.float64: 1e-4, torch.float32: 3e-2}
_NARROW = torch.float32, torch.float16, torch.bfloat16
_IN_PLACE = re.compile(r"\w*[^_]_|__(i(add|sub|mul|truediv|div|pow)|setitem|set|get)__")

# A module, whose trained parameters the check alters, and a function of their present values
Subject = tuple[nn.Module, Callable[[], Tensor]]


def is_wrong(
    order: int, subject_in: Callable[[torch.dtype], Subject], dtype: torch.dtype, smooth: bool
) -> bool:
    """Say whether the derivative of this order, 1 or 2, is shown to be wrong.

    The check runs in float64 if the function can. In float32 the steps are so long that they cross
    kinks, so the second derivative is then checked only if the function is `smooth`.
    """
    for precision in dict.fromkeys([torch.float64, dtype]):
        if precision == torch.float64 or order == 1 or smooth:
            try:
                return _is_wrong(order, *subject_in(precision), precision)
            except (InputError, RuntimeError, TypeError):  # which include a lack of memory
                continue  # a missing derivative raises its own error wherever it is needed
    return False


def _is_wrong(order: int, module: nn.Module, f: Callable[[], Tensor], dtype: torch.dtype) -> bool:
    leaves, generator = [*trained_in(module).values()], torch.Generator().manual_seed(0)
    # An embedding's row of padding is meant to get no gradient.
    tables = (x for x in module.modules() if isinstance(x, nn.Embedding | nn.EmbeddingBag))
    padding = {id(x.weight): x.padding_idx for x in tables if x.padding_idx is not None}

    def noise(like: Tensor) -> Tensor:
        return torch.rand(like.shape, generator=generator, dtype=torch.float32).to(like.device)

    def outputs() -> Tensor:
        with _InFloat64() if dtype == torch.float64 else nullcontext():
            return f()

    def along(parts: Sequence[Tensor]) -> Tensor:
        """One number for each leaf, so that no further vector of their size is held."""
        pairs = zip(parts, direction, strict=True)
        return torch.stack([(part.detach().to_dense() * v).sum() for part, v in pairs])

    direction = []
    with torch.no_grad():
        for leaf in leaves:
            # Shrinking keeps a value in its domain, such as a variance or a probability.
            if leaf.any():
                leaf.addcmul_(leaf, noise(leaf), value=-0.2)
            else:
                leaf.add_(noise(leaf), alpha=0.02)
            direction.append(noise(leaf).sub_(0.5).mul_(_size(leaf)))
            if id(leaf) in padding:
                direction[-1][padding[id(leaf)]] = 0

    start = outputs()
    origin, coefficients = start.detach().clone(), noise(start).to(start.dtype) - 0.5

    def gradient(values: Tensor, differentiable: bool = False) -> list[Tensor]:
        slopes = coefficients + (values - origin) / _size(origin)
        return pull_back([values], leaves, [slopes], differentiable=differentiable)

    if order == 1:
        if start.requires_grad:
            start.backward(coefficients)  # type: ignore[no-untyped-call]
        terms = along([torch.zeros_like(x) if x.grad is None else x.grad for x in leaves])
        claimed, before = terms.sum(), origin
    else:
        first = gradient(start, differentiable=True)
        terms = before = along(first)
        claimed = along(pull_back(first, leaves, [v.to(dtype) for v in direction]))
        del first

    slopes, position = [], 0.0
    for step in _STEPS[dtype]:
        with torch.no_grad():
            for leaf, v in zip(leaves, direction, strict=True):
                leaf.add_(v, alpha=step - position)
        position = step
        if order == 1:
            slope = (coefficients * (outputs().detach() - before)).sum() / step
        else:
            slope = (along(gradient(outputs())) - before) / step
        if (slope - claimed).norm() <= _TOLERANCE[dtype] * (terms.norm() + claimed.norm()):
            return False
        slopes.append(slope)
    # A step that rounding swallows gives a slope of exactly 0, as does a function that is flat.
    moved = [slope for slope in slopes if slope.any()] or slopes
    return any(30 * (a - b).norm() < (a - claimed).norm() for a, b in combinations(moved, 2))


def _size(values: Tensor) -> float:
    return float(values.detach().norm()) / max(1, values.numel()) ** 0.5 or 1.0


class _InFloat64(TorchFunctionMode):
    """Widen what a function narrows of its own accord, as `x.float()` does."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widened(value: Any) -> Any:
            if isinstance(value, Tensor):
                return value.double() if value.dtype in _NARROW else value
            return torch.float64 if isinstance(value, torch.dtype) and value in _NARROW else value

        name = getattr(func, "__name__", "")
        if name in ("float", "half", "bfloat16"):
            func = Tensor.double
        elif _IN_PLACE.fullmatch(name):  # which must keep its target
            return func(*args, **(kwargs or {}))
        given = args, kwargs or {}
        args, kwargs = tree_map(widened, given, is_leaf=lambda x: type(x) is torch.Size)
        result = func(*args, **kwargs)
        return widened(result) if isinstance(result, Tensor) else result
