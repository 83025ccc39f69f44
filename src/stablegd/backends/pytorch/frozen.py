"""Compute the frozen part of a module once, and look its outputs up by row from then on."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from stablegd.backends.pytorch.network import (
    Batch,
    Network,
    as_array,
    evaluating,
    rows_of,
    trained_in,
)
from stablegd.backends.pytorch.probe import agree
from stablegd.backends.pytorch.settings import generator_states, seeded

# For each submodule, its outputs for all rows
Features = dict[str, Any]


class FrozenPart:
    """The largest submodules whose outputs are a fixed function of the row alone.

    That is found by experiment: no trained weight, noise, mode or other row may change them.

    Attributes:
        row_bytes: The memory that one row's features take.
    """

    def __init__(self, network: Network, module: nn.Module, sample: Batch, rows: int) -> None:
        """`module` is a copy to experiment on, and `sample` has `rows` rows, at least 3."""
        self._network, self.names, self.row_bytes = network, list[str](), 0
        self._optimised, self._unread = set(trained_in(module)), set[tuple[str, int]]()
        if all(weight.requires_grad for weight in module.parameters()):
            return
        frozen = [name for name, layer in module.named_modules() if not trained_in(layer)]
        whole = self._capture(module, sample, frozen)
        with torch.no_grad():
            for weight in trained_in(module).values():
                wave = torch.arange(1, weight.numel() + 1).sin().view(weight.shape)
                weight.add_(wave.to(weight), alpha=0.01)
        part = torch.arange(rows - 1, 0, -1)
        fewer = self._capture(module, rows_of(sample, part), frozen)
        with evaluating(module):
            evaluated = self._capture(module, sample, frozen)
        for name in frozen:
            if (
                not any(name.startswith(f"{outer}.") for outer in self.names)
                and all(name in found for found in (whole, fewer, evaluated))
                and all(leaf.shape[:1] == (rows,) for leaf in _tensors(whole[name]))
                and self._same(_take(whole[name], part), fewer[name])
                and self._same(whole[name], evaluated[name])
            ):
                self.names.append(name)
        if self.names:
            self._find_unread(module, sample, {name: whole[name] for name in self.names}, rows)

    def compute(self, chunks: Iterator[Batch]) -> Features:
        """Return the features of all rows, which come a chunk at a time."""
        with evaluating(module := self._network.copy(self._optimised)):
            parts = [self._blanked(self._capture(module, chunk, self.names)) for chunk in chunks]

        def joined(*values: Any) -> Any:
            if not isinstance(first := values[0], Tensor):
                return first
            if not first.stride(0):
                return first[:1].expand(sum(map(len, values)), *first.shape[1:])
            return torch.cat(values)

        return {name: tree_map(joined, *(part[name] for part in parts)) for name in self.names}

    def attach(self, module: nn.Module, current: Callable[[], tuple[Features, Tensor]]) -> None:
        """Make a module's frozen part look up the features and rows that `current` returns."""

        def look_up(name: str, /, *arguments: Any, **options: Any) -> Any:
            features, rows = current()
            return _take(features[name], rows)

        for name in self.names:
            vars(module.get_submodule(name))["forward"] = partial(look_up, name)

    def _capture(self, module: nn.Module, batch: Batch, names: Sequence[str]) -> Features:
        """Return the outputs of the submodules that are called once, before any noise."""
        calls: dict[str, list[Any]] = {name: [] for name in names}
        device = self._network.device
        with ExitStack() as stack, seeded(0, device):
            start = generator_states(device)

            def note(name: str, layer: nn.Module, inputs: Any, outputs: Any) -> None:
                constant = generator_states(device) == start and all(
                    leaf is None or (isinstance(leaf, Tensor) and not leaf.requires_grad)
                    for leaf in tree_leaves(outputs)
                )
                calls[name].append(_each(torch.clone, outputs) if constant else None)

            for name in names:
                layer = module.get_submodule(name)
                if not layer._forward_hooks:  # they would be applied twice
                    stack.enter_context(layer.register_forward_hook(partial(note, name)))
            self._network.call(module, batch)
        once = {name: seen[0] for name, seen in calls.items() if len(seen) == 1}
        return {name: outputs for name, outputs in once.items() if outputs is not None}

    def _find_unread(self, module: nn.Module, sample: Batch, features: Features, rows: int) -> None:
        """Keep no feature that only feeds another. NaN stands in, so a mistake would show."""
        used = features

        def outputs() -> Tensor:
            with seeded(0, self._network.device), evaluating(module):
                return self._network.call(module, sample)

        expected = outputs()
        self.attach(module, lambda: (used, torch.arange(rows)))
        if not self._same(expected, outputs()):
            self.names = []
        for name in self.names:
            for index, leaf in enumerate(tree_leaves(features[name])):
                if leaf is not None and leaf.is_floating_point():
                    self._unread.add((name, index))
                    used = self._blanked(features)
                    if self._same(expected, outputs()):
                        continue
                    self._unread.remove((name, index))
                self.row_bytes += 0 if leaf is None else leaf[0].nbytes

    def _blanked(self, features: Features) -> Features:
        blanked = {}
        for name, tree in features.items():
            leaves, structure = tree_flatten(tree)
            for index, leaf in enumerate(leaves):
                if (name, index) in self._unread:
                    leaves[index] = leaf.new_full((), np.nan).expand(leaf.shape)
            blanked[name] = tree_unflatten(leaves, structure)
        return blanked

    def _same(self, first: Any, second: Any) -> bool:
        ones, others = _tensors(first), _tensors(second)
        return len(ones) == len(others) and all(
            agree(as_array(one.cpu().double()), as_array(other.cpu().double()), self._network.dtype)
            for one, other in zip(ones, others, strict=True)
        )


def _each(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    return tree_map(lambda leaf: None if leaf is None else function(leaf), tree)


def _take(tree: Any, rows: Tensor) -> Any:
    return _each(lambda leaf: leaf[rows], tree)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if leaf is not None]
