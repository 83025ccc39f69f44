"""A private copy of a module, as a pure function of its trained parameters and a batch of rows."""

import copy
import inspect
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from stablegd.backends.pytorch import datasets
from stablegd.backends.pytorch.settings import plain_recurrence, recording
from stablegd.base.arrays import Floats, as_floats, frozen
from stablegd.base.errors import InputError
from stablegd.base.rows import Packed, is_lazy, position_name

# One tensor, or one for each field of the packed rows
Batch = Tensor | dict[str, Tensor]


class Network:
    """What all models of one module share. Any number of threads may call it.

    Attributes:
        names: Of the trained parameters, in the order of the parameter vector.
        buffers: Those whose values differ from the original module's, by name.
        layouts: What probing has found for each form of rows.
    """

    def __init__(self, module: nn.Module, chunk_rows: int | None) -> None:
        try:
            with recording():
                self._module = copy.deepcopy(module)
        except (RuntimeError, TypeError) as error:
            raise InputError(
                f"The module cannot be copied ({error}). Remove whatever copy.deepcopy refuses, "
                "such as an output that it keeps from its last forward pass."
            ) from error
        trained = self._trained(self._module)
        self.names, self.chunk_rows = tuple(trained), chunk_rows
        self._shapes = [tuple(weight.shape) for weight in trained.values()]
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
        self._uses_cudnn_recurrence = self.device.type == "cuda" and any(
            isinstance(layer, nn.RNNBase) for layer in self._module.modules()
        )
        self.buffers: Mapping[str, Packed] = {}
        self.__setstate__({})

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in ("_local", "layouts")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._local = threading.local()
        self.layouts: dict[object, Any] = {}

    def __repr__(self) -> str:
        return type(self._module).__name__

    @staticmethod
    def _trained(module: nn.Module) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in module.named_parameters() if weight.requires_grad}

    def start(self) -> Floats:
        """Return the parameters (p,) that the module came with."""
        trained = self._trained(self._module)
        parts = [as_floats(weight, f"The parameter {name}") for name, weight in trained.items()]
        return frozen(np.concatenate([part.ravel() for part in parts]))

    def with_buffers(self, buffers: Mapping[str, Packed]) -> Self:
        """Return the same network with other values in some buffers."""
        changed = copy.copy(self)
        changed.buffers, changed.layouts = {**self.buffers, **buffers}, self.layouts
        return changed

    def copy(self, *, share_frozen: bool = True) -> nn.Module:
        """Return a new module, in the original's modes, with this network's buffers."""
        frozen = {
            id(w): w for w in self._module.parameters() if share_frozen and not w.requires_grad
        }
        module = copy.deepcopy(self._module, frozen)
        for name, values in self.buffers.items():
            module.get_buffer(name).copy_(torch.tensor(values))
        return module

    def module_at(self, parameters: Floats, *, share_frozen: bool = False) -> nn.Module:
        """Return a new module with these parameters."""
        module = self.copy(share_frozen=share_frozen)
        with torch.no_grad():
            trained = self._trained(module).values()
            for weight, values in zip(trained, self.split(parameters), strict=True):
                weight.copy_(values)
        return module

    def tensor(self, values: Packed) -> Tensor:
        """Copy an array to the device. Floats take the module's dtype, and ids keep theirs."""
        dtype = self.dtype if values.dtype.kind == "f" else None
        return torch.tensor(
            np.require(values, requirements=["C", "A"]), dtype=dtype, device=self.device
        )

    def batch(self, rows: Packed) -> Batch:
        """Copy packed rows to the device."""
        if is_lazy(rows):
            rows = datasets.load(rows)[0]
        if rows.dtype.names:
            return {key: self.tensor(rows[key].copy()) for key in rows.dtype.names}
        return self.tensor(rows)

    def split(self, vector: Floats) -> list[Tensor]:
        """Copy a vector (p,) to the device, as one tensor for each trained parameter."""
        parts = torch.split(self.tensor(vector), [int(np.prod(shape)) for shape in self._shapes])
        return [part.view(shape) for part, shape in zip(parts, self._shapes, strict=True)]

    def leaves(self, parameters: Floats) -> list[Tensor]:
        """Like `split`, for tensors that derivatives will be taken in."""
        return [part.detach().requires_grad_() for part in self.split(parameters)]

    @property
    def working_copy(self) -> nn.Module:
        """This thread's copy in evaluation mode, since functional_call alters it while it runs."""
        return self._working_copy(False)

    def _working_copy(self, batch_statistics: bool) -> nn.Module:
        copies: dict[bool, nn.Module] = vars(self._local).setdefault("copies", {})
        if batch_statistics not in copies:
            copies[batch_statistics] = self.copy()
            for layer in copies[batch_statistics].modules():
                if batch_statistics and isinstance(layer, _NormBase) and layer.training:
                    layer.track_running_stats = False
                else:
                    layer.training = False
                if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
                    layer.sparse = False  # the same gradient, in a form that has a derivative
        return copies[batch_statistics]

    def outputs(
        self, weights: Sequence[Tensor], batch: Batch, batch_statistics: bool = False
    ) -> Tensor:
        """Run the forward pass in evaluation mode, with these trained parameters."""
        values = {name: weights[number] for name, number in self._places.items()}
        with self.plain_recurrence():
            return self.call(self._working_copy(batch_statistics), batch, values)

    def plain_recurrence(self) -> AbstractContextManager[None]:
        """Do without cuDNN, if the module has a recurrent layer that would use it."""
        return plain_recurrence if self._uses_cudnn_recurrence else nullcontext()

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
        except (RuntimeError, TypeError, ValueError, LookupError, AssertionError) as error:
            raise InputError(
                f"The module fails on these inputs ({type(error).__name__}: {error}). Pass X as "
                "the module takes a batch, with the rows along the first axis."
            ) from error
        result = getattr(result, "logits", result)
        if not isinstance(result, Tensor) or not result.is_floating_point():
            kind = result.dtype if isinstance(result, Tensor) else type(result).__name__
            raise InputError(
                f"The module returns a {kind}. Wrap it in one that returns one tensor of floats."
            )
        return result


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


def rows_of(batch: Batch, rows: slice | Tensor) -> Batch:
    """Slice every tensor of a batch by row."""
    if isinstance(batch, dict):
        return {key: value[rows] for key, value in batch.items()}
    return batch[rows]


def as_array(tensor: Tensor) -> Floats:
    """Bring a tensor back from the device, in float64."""
    return np.asarray(tensor.numpy(force=True), np.float64)


def joined(parts: Sequence[Tensor]) -> Floats:
    """Undo `Network.split`."""
    return as_array(torch.cat([part.reshape(-1) for part in parts]))


def pull_back(
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    coefficients: Sequence[Tensor],
    *,
    differentiable: bool = False,
) -> list[Tensor]:
    """Return the gradient of Σ⟨output, coefficient⟩, with zeros for an input that is not used."""
    live = [pair for pair in zip(outputs, coefficients, strict=True) if pair[0].requires_grad]
    if not live:
        return [torch.zeros_like(tensor) for tensor in inputs]
    tops, slopes = zip(*live, strict=True)
    found = torch.autograd.grad(
        tops, inputs, slopes, retain_graph=True, create_graph=differentiable, allow_unused=True
    )
    return [torch.zeros_like(x) if g is None else g for x, g in zip(inputs, found, strict=True)]


def _arguments(module: nn.Module, batch: Batch) -> tuple[tuple[Any, ...], dict[str, Tensor]]:
    """Spread a dict or a tuple over the arguments of `forward`, unless it takes one whole.

    The tensors are copies, since a module may work in place on its input.
    """
    if not isinstance(batch, dict):
        return (batch.clone(),), {}
    named = {key: value.clone() for key, value in batch.items()}
    ordered: tuple[Tensor, ...] = ()
    if position_name(0) in named:
        ordered, named = tuple(named[position_name(index)] for index in range(len(named))), {}
    try:
        inspect.signature(module.forward).bind(*ordered, **named)
    except TypeError:
        return (ordered or named,), {}
    return ordered, named
