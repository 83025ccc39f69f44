"""A private copy of a module, from which every piece of work takes a copy of its own."""

import inspect
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.utils.parametrizations import _WeightNorm
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.weight_norm import WeightNorm
from torch.utils.weak import WeakIdKeyDictionary

from stablegd.backends.pytorch import built_in, datasets
from stablegd.backends.pytorch.copying import PickledModule, duplicate, private_copy
from stablegd.backends.pytorch.settings import plain_recurrence, recording
from stablegd.base.arrays import Floats, as_floats, frozen
from stablegd.base.errors import InputError
from stablegd.base.rows import Packed, is_lazy, position_name

# One tensor, or a batch for each field of the packed rows
Batch = Tensor | dict[str, Any]

_FAILURES = RuntimeError, TypeError, ValueError, LookupError, AssertionError, AttributeError
# Each is a function of one row and its own weights alone, with autograd's own gradient.
_STACKABLE = {
    *(built_in.LinearModule, built_in.TwoLayerModule, built_in.ThreeLayerModule),
    *(nn.Sequential, nn.Identity, nn.Flatten, nn.Linear, nn.LayerNorm, nn.Dropout),
    *(nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Softplus, nn.Tanh, nn.Sigmoid),
}


class Network:
    """What all models of one module share. Any number of threads may call it.

    Attributes:
        names: Of the trained parameters, in the order of the parameter vector.
        buffers: Those whose values differ from the original module's, by name.
        layouts: What probing has found for each form of rows.
        originals: The parameters of the user's module, which no copy may reach.
        stackable: Whether other tensors can stand in for a copy's own, under `vmap`.
        key_orders: The order in which the user gave each set of keys. Packed rows sort them.
    """

    def __init__(self, module: nn.Module, chunk_rows: int | None) -> None:
        with recording():
            self._module = private_copy(module)
        trained = trained_in(self._module)
        self.names, self.chunk_rows = tuple(trained), chunk_rows
        first = trained[self.names[0]]
        self.dtype, self.device = first.dtype, first.device
        self.parameter_bytes = sum(weight.nbytes for weight in trained.values())
        # Each place is named once, as functional_call fails to restore one that has two names.
        numbers = {id(weight): number for number, weight in enumerate(trained.values())}
        self._places = {
            name: numbers[id(weight)]
            for prefix, layer in self._module.named_modules()
            for name, weight in layer.named_parameters(prefix, False, remove_duplicate=False)
            if id(weight) in numbers
        }
        self.buffers: Mapping[str, Packed] = {}
        self.stackable = _is_stackable(self._module)
        self.__setstate__({})
        self.originals.update(dict.fromkeys(module.parameters()))

    def __getstate__(self) -> dict[str, Any]:
        state = {k: v for k, v in vars(self).items() if k not in ("layouts", "originals")}
        return state | {"_module": PickledModule(self._module)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.key_orders: dict[frozenset[str], list[str]] = {}
        self.layouts: dict[object, Any] = {}
        self.originals = WeakIdKeyDictionary()
        vars(self).update(state)

    def __repr__(self) -> str:
        return type(self._module).__name__

    def start(self) -> Floats:
        """Return the parameters (p,) that the module came with."""
        trained = trained_in(self._module)
        parts = [as_floats(weight, f"The parameter {name}") for name, weight in trained.items()]
        return frozen(np.concatenate([part.ravel() for part in parts]))

    def with_buffers(self, buffers: Mapping[str, Packed]) -> Self:
        changed = object.__new__(type(self))
        vars(changed).update(vars(self), buffers={**self.buffers, **buffers})
        return changed

    def copy(self, trained: Container[str] | None = None) -> nn.Module:
        """Return a new module, in the original's modes, with this network's buffers.

        Frozen weights are shared. If `trained` is given, only those parameters need a gradient.
        """
        module = self._copy_with({}, share_frozen=True)
        for name, weight in zip(self.names, self.weights_of(module), strict=True):
            weight.requires_grad_(trained is None or name in trained)
        return module

    def module_at(self, parameters: Floats, *, share_frozen: bool = False) -> nn.Module:
        weights, stand_ins = self.weights_of(self._module), dict[int, Tensor]()
        for old, values in zip(weights, split_like(self.tensor(parameters), weights), strict=True):
            stand_ins[id(old)] = nn.Parameter(torch.empty_like(old).copy_(values))
        module = self._copy_with(stand_ins, share_frozen)
        with torch.no_grad():
            for layer in module.modules():
                for hook in layer._forward_pre_hooks.values():
                    if isinstance(hook, WeightNorm | BasePruningMethod):
                        hook(layer, ())  # its `weight` is otherwise that of the last forward pass
        return module

    def _copy_with(self, stand_ins: dict[int, Tensor], share_frozen: bool) -> nn.Module:
        if share_frozen:
            stand_ins |= {id(w): w for w in self._module.parameters() if not w.requires_grad}
        module = duplicate(self._module, stand_ins)
        for name, values in self.buffers.items():
            module.get_buffer(name).copy_(torch.tensor(values))
        return module

    def function_at(
        self, parameters: Floats, batch_statistics: bool = False, *, share_frozen: bool = True
    ) -> nn.Module:
        """Return a new module to differentiate: a fixed function of these parameters and the rows.

        It is in evaluation mode. With `batch_statistics`, normalisation layers keep their modes.
        """
        module = self.module_at(parameters, share_frozen=share_frozen)
        for layer in module.modules():
            if batch_statistics and isinstance(layer, _NormBase) and layer.training:
                layer.track_running_stats = False
            else:
                vars(layer)["training"] = False
        allow_second_derivatives(module)
        return module

    def weights_of(self, module: nn.Module) -> list[Tensor]:
        """Return a copy's trained parameters, in order."""
        return [module.get_parameter(name) for name in self.names]

    def by_name(self, weights: Sequence[Tensor]) -> dict[str, Tensor]:
        """Name stand-ins for the trained parameters, as `call` takes them."""
        return {name: weights[number] for name, number in self._places.items()}

    def tensor(self, values: Packed) -> Tensor:
        """Copy an array to the device. Floats take the module's dtype, and ids keep theirs."""
        dtype = self.dtype if values.dtype.kind == "f" else None
        aligned = np.require(values, requirements=["C", "A"])
        return torch.tensor(aligned, dtype=dtype, device=self.device)

    def batch(self, rows: Packed) -> Batch:
        if is_lazy(rows):
            rows = datasets.load(rows)
        if names := rows.dtype.names:
            order = self.key_orders.get(frozenset(names), names)
            return {key: self.batch(rows[key].copy()) for key in order}
        return self.tensor(rows)

    def note_key_order(self, inputs: object) -> None:
        """Remember the order of any dict's keys, for a module that goes through its values."""
        if isinstance(inputs, Mapping):
            self.key_orders.setdefault(frozenset(inputs), list(inputs))
            inputs = tuple(inputs.values())
        for part in inputs if isinstance(inputs, tuple) else ():
            self.note_key_order(part)

    def plain_recurrence(self) -> AbstractContextManager[None]:
        return plain_recurrence(self._module, self.device)

    def call(
        self, module: nn.Module, batch: Batch, tensors: dict[str, Tensor] | None = None
    ) -> Tensor:
        """Return a copy's outputs in its own shape. `tensors` stand in for its own, by name."""
        ordered, named = _arguments(module, batch)
        try:
            if tensors is None:
                result = module(*ordered, **named)
            else:
                result = torch.func.functional_call(
                    module, tensors, ordered, named, tie_weights=False
                )
        except torch.OutOfMemoryError:
            raise
        except _FAILURES as error:
            raise InputError(
                f"The module fails on these inputs ({type(error).__name__}: {error}). Pass X as "
                "the module takes a batch, with the rows along the first axis."
            ) from error
        if isinstance(result, Mapping) and "logits" in result:
            result = result["logits"]
        result = getattr(result, "logits", result)
        if not isinstance(result, Tensor) or not result.is_floating_point():
            kind = result.dtype if isinstance(result, Tensor) else type(result).__name__
            raise InputError(
                f"The module returns a {kind}. Wrap it in one that returns one tensor of floats, "
                "or a dict with 'logits'."
            )
        return result


def trained_in(module: nn.Module) -> dict[str, Tensor]:
    return {name: weight for name, weight in module.named_parameters() if weight.requires_grad}


def allow_second_derivatives(module: nn.Module) -> None:
    """Rewrite the layers whose gradients are right, but in a form that has no true derivative."""
    for layer in module.modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
            layer.sparse = False
        if isinstance(layer, _WeightNorm):
            vars(layer)["forward"] = partial(_weight_norm, dim=layer.dim)
        for hook in layer._forward_pre_hooks.values():
            if isinstance(hook, WeightNorm):
                vars(hook)["compute_weight"] = partial(_hooked_weight_norm, hook.name, hook.dim)


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Clear every `training` flag for a while. `eval` may do more, such as merging weights."""
    training = [layer for layer in module.modules() if layer.training]
    for layer in training:
        vars(layer)["training"] = False
    try:
        yield
    finally:
        for layer in training:
            vars(layer)["training"] = True


def rows_of(batch: Batch, rows: slice | Tensor | None) -> Batch:
    if isinstance(batch, dict):
        return {key: rows_of(value, rows) for key, value in batch.items()}
    return batch[rows]


def as_array(tensor: Tensor) -> Floats:
    """Bring a tensor back from the device, in float64."""
    return np.asarray(tensor.numpy(force=True), np.float64)


def split_like(flat: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
    """Cut a vector (p,), or (runs, p) for a stack, into parts with the weights' shapes."""
    runs = len(flat) if flat.ndim > 1 else 1
    parts = torch.split(flat, [weight.numel() // runs for weight in weights], dim=-1)
    return [part.reshape(weight.shape) for part, weight in zip(parts, weights, strict=True)]


def joined(parts: Sequence[Tensor]) -> Floats:
    return as_array(torch.cat([part.reshape(-1) for part in parts]))


def gradients(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], slopes: Sequence[Any], **options: bool
) -> list[Any]:
    """`torch.autograd.grad`, with None for an input that is not used."""
    live = [pair for pair in zip(outputs, slopes, strict=True) if pair[0].requires_grad]
    if not live:
        return [None] * len(inputs)
    outputs, slopes = zip(*live, strict=True)
    return list(torch.autograd.grad(outputs, inputs, slopes, allow_unused=True, **options))


def pull_back(
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    slopes: Sequence[Tensor],
    *,
    differentiable: bool = False,
) -> list[Tensor]:
    """Return the gradient of Σ⟨output, slope⟩, with zeros for an input that is not used."""
    try:
        found = gradients(outputs, inputs, slopes, retain_graph=True, create_graph=differentiable)
    except RuntimeError as error:
        if "use_reentrant" not in str(error):
            raise
        raise InputError(
            "Reentrant activation checkpointing gives no derivatives but those of a training step. "
            "Call checkpoint with use_reentrant=False."
        ) from error
    return [torch.zeros_like(x) if g is None else g for x, g in zip(inputs, found, strict=True)]


def _is_stackable(module: nn.Module) -> bool:
    """Say whether it is made of known layers alone, with no hook, buffer or method of its own."""
    for layer in module.modules():
        added = (callable(v) or (k.endswith("hooks") and v) for k, v in vars(layer).items())
        if type(layer) not in _STACKABLE or layer._buffers or any(added):
            return False
    return not any(weight._backward_hooks for weight in module.parameters())


def _arguments(module: nn.Module, batch: Batch) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Spread a dict or a tuple over the arguments of `forward`, unless it takes one whole."""
    given = _as_given(batch)
    if isinstance(given, Tensor):
        return (given,), {}
    ordered, named = (given, {}) if isinstance(given, tuple) else ((), given)
    try:
        inspect.signature(module.forward).bind(*ordered, **named)
    except TypeError:
        return (given,), {}
    return ordered, named


def _as_given(batch: Batch) -> Any:
    """Restore tuples. The tensors are copies, since a module may work in place on its input."""
    if not isinstance(batch, dict):
        return batch.clone()
    if position_name(0) in batch:
        return tuple(_as_given(batch[position_name(index)]) for index in range(len(batch)))
    return {key: _as_given(value) for key, value in batch.items()}


def _weight_norm(length: Tensor, direction: Tensor, dim: int) -> Tensor:
    """PyTorch's fused kernel takes the norm for a constant in its second derivative."""
    return direction * (length / torch.norm_except_dim(direction, 2, dim))


def _hooked_weight_norm(name: str, dim: int, layer: nn.Module) -> Tensor:
    return _weight_norm(getattr(layer, f"{name}_g"), getattr(layer, f"{name}_v"), dim)
