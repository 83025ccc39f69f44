"""SGD, Adam and AdamW as functions of one flat vector, which autograd can differentiate."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, optim

from stablegd.backends.pytorch.optimizers import Recipe
from stablegd.base.errors import InputError
from stablegd.optim.optimizers import GradientDescent


class FunctionalUpdate:
    """The arithmetic of `torch.optim`, on the named parameters laid end to end.

    A state is the weights, then the momentum, then for Adam the squares' mean and its maximum.
    """

    def __init__(self, recipe: Recipe, sizes: dict[str, int], like: Tensor) -> None:
        known = recipe.kind in (GradientDescent, optim.SGD, optim.Adam, optim.AdamW)
        if not known or recipe.hooked:
            name = recipe.kind.__name__ + (" with hooks on its step" if recipe.hooked else "")
            raise InputError(
                f"influence cannot differentiate the steps of {name}. Train with plain descent, "
                "SGD, Adam or AdamW, or measure a row's effect with neighbours=LeaveOneOut(rows)."
            )
        self._recipe, self._like = recipe, like
        group_of = {name: number for number, names in enumerate(recipe.groups) for name in names}
        self._groups = [group_of[name] for name in sizes]
        self._sizes = torch.tensor([*sizes.values()], device=like.device)
        self._adam = recipe.kind in (optim.Adam, optim.AdamW)
        maximum = self._adam and any(group["amsgrad"] for group in recipe.settings_at(0, 0.0))
        self.n_arrays = 2 + self._adam + maximum

    def __call__(
        self,
        state: Sequence[Tensor],
        gradient: Tensor,
        step: int,
        step_size: float,
        counts: Sequence[int],
        present: Sequence[bool],
    ) -> list[Tensor]:
        """Return the next state.

        Args:
            counts: How many gradients each parameter has had before.
            present: Whether each has one now. PyTorch leaves the others as they are.
        """
        by_group = self._recipe.settings_at(step, step_size)
        settings = [by_group[number] for number in self._groups]
        if any(group.get("maximize") for group in by_group):
            gradient = gradient * self._each([-1 if s["maximize"] else 1 for s in settings])
        rule = self._adam_step if self._adam else self._sgd_step
        following = rule(state, gradient, settings, counts)
        if all(present) or self._recipe.kind is GradientDescent:
            return following
        moved = self._like.new_tensor(present).bool().repeat_interleave(self._sizes)
        return [torch.where(moved, new, old) for new, old in zip(following, state, strict=True)]

    def _sgd_step(
        self, state: Sequence[Tensor], g: Tensor, settings: list[Any], counts: Sequence[int]
    ) -> list[Tensor]:
        (w, velocity), pairs = state, zip(settings, counts, strict=True)
        g = self._add(g, w, [s["weight_decay"] for s in settings])
        # The first gradient is not dampened.
        shares = [1 - s["dampening"] if count and s["momentum"] else 1 for s, count in pairs]
        velocity = self._add(self._times(g, shares), velocity, [s["momentum"] for s in settings])
        w = self._add(w, g, [-s["lr"] * s["nesterov"] for s in settings])
        ahead = [-s["lr"] * (s["momentum"] if s["nesterov"] else 1) for s in settings]
        return [self._add(w, velocity, ahead), velocity]

    def _adam_step(
        self, state: Sequence[Tensor], g: Tensor, settings: list[Any], counts: Sequence[int]
    ) -> list[Tensor]:
        (w, mean, square, *most), pairs = state, list(zip(settings, counts, strict=True))
        adamw = self._recipe.kind is optim.AdamW
        apart = [s.get("decoupled_weight_decay", adamw) for s in settings]
        decays = [(s["weight_decay"], s["lr"], a) for s, a in zip(settings, apart, strict=True)]
        g = self._add(g, w, [0 if a else decay for decay, _, a in decays])
        w = self._times(w, [1 - rate * decay if a else 1 for decay, rate, a in decays])
        mean = mean.lerp(g, self._each([1 - s["betas"][0] for s in settings]))
        used = square = square.lerp(g * g, self._each([1 - s["betas"][1] for s in settings]))
        if most:
            most = [torch.maximum(most[0], square)]
            used = square.lerp(most[0], self._each([s["amsgrad"] for s in settings]))
        # The corrections of the bias are moved onto ε and the rate, which saves two passes.
        roots = [(1 - s["betas"][1] ** (count + 1)) ** 0.5 for s, count in pairs]
        floors = [s["eps"] * root for s, root in zip(settings, roots, strict=True)]
        rates = [
            -s["lr"] * root / (1 - s["betas"][0] ** (count + 1))
            for (s, count), root in zip(pairs, roots, strict=True)
        ]
        # A root's slope at 0 is infinite.
        below = (used + torch.finfo(used.dtype).tiny).sqrt() + self._each(floors)
        return [self._add(w, mean / below, rates), mean, square, *most]

    def _each(self, values: list[float]) -> float | Tensor:
        """Spread each parameter's value over its coordinates, unless all are equal."""
        if len(set(values)) == 1:
            return float(values[0])
        return self._like.new_tensor(values).repeat_interleave(self._sizes)

    def _times(self, x: Tensor, factors: list[float]) -> Tensor:
        return x if set(factors) == {1} else x * self._each(factors)

    def _add(self, x: Tensor, y: Tensor, factors: list[float]) -> Tensor:
        """Return x + factor·y."""
        if isinstance(factor := self._each(factors), Tensor):
            return x.addcmul(y, factor)
        return x.add(y, alpha=factor) if factor else x
