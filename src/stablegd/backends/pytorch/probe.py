"""Inspect a module and run it on a few rows, to learn its shapes and whether it is usable."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from stablegd.backends.pytorch.network import Network, as_array
from stablegd.backends.pytorch.settings import plain_attention, recording
from stablegd.base.arrays import Floats
from stablegd.base.errors import InputError
from stablegd.base.rows import Packed, columns_of, form_of

RANDOM = (
    "so two runs would differ by their noise as well as by their rows, and the loss would have no "
    "one Hessian. Call module.eval() first, or remove the noise."
)
COUPLED = (
    "so a row's output depends on the other rows of its batch. A row then has no loss of its own, "
    "and the result would depend on the chunks."
)

_PROBED_ROWS = 5
# Small chunks stay in a CPU's cache. A device needs larger ones to be kept busy.
_CHUNK_BYTES, _DEVICE_CHUNK_BYTES = 8 << 20, 256 << 20

# Operations without a continuous second derivative, as autograd names them
_KINKED = re.compile(
    r"(Relu6?|LeakyRelu|Prelu\w*?|Rrelu\w*?|Threshold|Elu|Celu|Selu|Hard\w+?|Softshrink"
    r"|\w*?MaxPool\w*?|Max|Min|Amax|Amin|Maximum|Minimum|Fmax|Fmin|Clamp\w*?|Abs|Sign|Sgn|Floor"
    r"|Ceil|Round|Trunc|Sort|Topk|Median|HuberLoss|SmoothL1Loss|Multi\w*?MarginLoss\w*?)Backward\d*"
)


@dataclass(frozen=True)
class Layout:
    """What a module does with rows of one form.

    Attributes:
        as_floats: Whether whole numbers are converted, because the module refused them.
        as_column: Whether a vector is read as one column.
        output_shape: Of one row's output.
        row_bytes: What the forward pass keeps of each row for the backward pass.
        chunk_rows: The most rows in one forward pass.
        kinks: The operations on the trained parameters that are not smooth.
    """

    as_floats: bool
    as_column: bool
    n_features: int
    output_shape: tuple[int, ...]
    row_bytes: int
    chunk_rows: int
    kinks: tuple[str, ...]

    @property
    def n_outputs(self) -> int:
        return math.prod(self.output_shape)


def require_suitable(module: object) -> None:
    """Refuse what is not a module with trained parameters, and layers known to be unsuitable."""
    if not isinstance(module, nn.Module):
        raise InputError(f"Expected a torch.nn.Module, but got {type(module).__name__}. Pass one.")
    if isinstance(module, torch.jit.ScriptModule | nn.DataParallel):
        raise InputError(f"The module is a {type(module).__name__}. Pass the plain one inside it.")
    trained = [weight for weight in module.parameters() if weight.requires_grad]
    if any(isinstance(weight, nn.UninitializedParameter) for weight in trained):
        raise InputError("The module has lazy layers with no weights yet. Run it on a batch first.")
    if not sum(weight.numel() for weight in trained):
        raise InputError("The module has no parameter to train. Set requires_grad on at least one.")
    kinds = sorted({f"{weight.dtype} on {weight.device}" for weight in trained})
    usable = trained[0].dtype in (torch.float32, torch.float64) and not trained[0].is_meta
    if len(kinds) > 1 or not usable:
        raise InputError(
            f"The trained parameters are {' and '.join(kinds)}. Put them all on one real device, "
            "and call module.float() or module.double()."
        )
    for name, layer in module.named_modules():
        where = f"{type(layer).__name__} {name!r}" if name else type(layer).__name__
        if isinstance(layer, _BatchNorm) and (layer.training or layer.running_mean is None):
            remedy = "Use" if layer.running_mean is None else "Call module.eval() first, or use"
            raise InputError(
                f"The module's {where} uses the batch's statistics, {COUPLED} "
                f"{remedy} GroupNorm or LayerNorm."
            )
        if layer.training and _dropout_rate(layer):
            raise InputError(f"The module's {where} applies dropout in training mode, {RANDOM}")
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and (
            layer.sparse or layer.max_norm is not None or layer.scale_grad_by_freq
        ):
            raise InputError(
                f"The module's {where} alters its weights or their gradient. Build it without "
                "sparse, max_norm and scale_grad_by_freq."
            )


def _dropout_rate(layer: nn.Module) -> float:
    if isinstance(layer, _DropoutNd):
        return layer.p
    return layer.dropout if isinstance(layer, nn.MultiheadAttention) else 0.0


def laid_out(network: Network, parameters: Floats, rows: Packed) -> tuple[Layout, Packed]:
    """Return the layout for rows of this form, and the rows as the module takes them."""
    if (layout := network.layouts.get(form_of(rows))) is None:
        with recording(), plain_attention:
            layout = network.layouts[form_of(rows)] = _probe(network, parameters, rows)
    return layout, _converted(rows, layout.as_floats, layout.as_column)


def kinks_behind(tensor: Tensor) -> tuple[str, ...]:
    """Name the operations in a tensor's graph that are not smooth."""
    seen, waiting = set(), [tensor.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting.extend(following for following, _ in node.next_functions)
    matches = (_KINKED.fullmatch(node.name()) for node in seen)
    names = {match[1].removesuffix("WithIndices") for match in matches if match}
    return tuple(sorted(name.replace("Relu", "ReLU") for name in names))


def agree(first: Floats, second: Floats, dtype: torch.dtype) -> bool:
    """Whether two results differ by no more than another order of the sums can explain."""
    share = 1e-8 if dtype == torch.float64 else 2e-3  # a GPU may multiply float32 with 10 bits
    size = np.abs(first[np.isfinite(first)]).max(initial=0.0)
    slack = share * size + 8 * torch.finfo(dtype).eps
    return first.shape == second.shape and np.allclose(first, second, 0, slack, equal_nan=True)


def _converted(rows: Packed, as_floats: bool, as_column: bool) -> Packed:
    rows = rows.astype(np.float64) if as_floats else rows
    return rows[:, None] if as_column else rows


def _readings(rows: Packed) -> Iterator[tuple[bool, bool]]:
    for as_floats in (False, True) if rows.dtype.kind in "ib" else (False,):
        for as_column in (False, True) if rows.ndim == 1 and not rows.dtype.names else (False,):
            yield as_floats, as_column


def _probe(network: Network, parameters: Floats, rows: Packed) -> Layout:
    few = rows[np.linspace(0, len(rows) - 1, _PROBED_ROWS).astype(np.intp)]
    weights, failures = network.leaves(parameters), []
    for reading in _readings(rows):
        sample = _converted(few, *reading)
        try:
            outputs, kept = _watched_pass(network, weights, sample)
            break
        except InputError as failure:
            failures.append(failure)
    else:
        raise failures[0]

    alone = [_watched_pass(network, weights, sample[row : row + 1], False) for row in (0, 2, 4)]
    apart = np.concatenate([as_array(output).ravel() for output, _ in alone])
    if not agree(as_array(outputs[::2]).ravel(), apart, network.dtype):
        raise InputError(
            f"The module gives other outputs for rows alone than for the same rows together, "
            f"{COUPLED} Call module.eval() first, and give sequence layers batch_first=True."
        )
    n_features = sum(part.shape[1] for part in columns_of(sample))
    least = 8 * (n_features + outputs[0].numel())
    row_bytes = max(least, (kept - alone[0][1]) // (_PROBED_ROWS - 1))
    budget = _CHUNK_BYTES if network.device.type == "cpu" else _DEVICE_CHUNK_BYTES
    # Each chunk makes a whole gradient, which should be a small part of its work.
    chunk_rows = network.chunk_rows or max(1, max(budget, 4 * network.parameter_bytes) // row_bytes)
    output_shape = tuple(outputs.shape[1:])
    return Layout(*reading, n_features, output_shape, row_bytes, chunk_rows, kinks_behind(outputs))


def _watched_pass(
    network: Network, weights: list[Tensor], rows: Packed, check_shape: bool = True
) -> tuple[Tensor, int]:
    """Return the outputs and the bytes saved for the backward pass, or refuse side effects."""
    saved: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided:
            storage = tensor.untyped_storage()
            saved[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    buffers = {name: buffer.clone() for name, buffer in network.working_copy.named_buffers()}
    on_cuda = [network.device] if network.device.type == "cuda" else []

    def random_state() -> Tensor:
        return torch.cat([torch.get_rng_state(), *map(torch.cuda.get_rng_state, on_cuda)])

    before = random_state()
    with torch.random.fork_rng(on_cuda), torch.autograd.graph.saved_tensors_hooks(note, _same):
        outputs = network.outputs(weights, network.batch(rows))
        if not torch.equal(before, random_state()):
            raise InputError(f"The module draws random numbers, as dropout does, {RANDOM}")
    for name, buffer in network.working_copy.named_buffers():
        if name in buffers and not _unchanged(buffers[name], buffer):
            raise InputError(
                f"The module changes its buffer {name!r} in a forward pass, so it is not a fixed "
                "function of its parameters. Call module.eval() first."
            )
    if check_shape and (outputs.shape[:1] != (len(rows),) or not outputs.numel()):
        raise InputError(
            f"The module returns shape {tuple(outputs.shape)} for {len(rows)} rows. Make it "
            "return one output for each row, along the first axis."
        )
    return outputs, sum(saved.values())


def _same(tensor: Tensor) -> Tensor:
    return tensor


def _unchanged(before: Tensor, after: Tensor) -> bool:
    if before.layout != torch.strided:
        return True
    return before.shape == after.shape and torch.allclose(before, after, 0, 0, equal_nan=True)
