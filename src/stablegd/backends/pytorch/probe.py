"""Inspect a module and run it on a few rows, to learn its shapes and whether it is usable."""

import math
import re
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from stablegd.backends.pytorch import datasets
from stablegd.backends.pytorch.derivative_check import Subject, is_wrong
from stablegd.backends.pytorch.isolation import require_self_contained
from stablegd.backends.pytorch.network import Network, as_array
from stablegd.backends.pytorch.settings import for_curvature, generator_states, recording, seeded
from stablegd.backends.stepper import MANY_OUTPUTS
from stablegd.base.arrays import Floats
from stablegd.base.errors import InputError
from stablegd.base.rows import Packed, columns_of, converted, form_of, is_lazy

_COUPLED = (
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
class TrainingMode:
    """What the module does in the modes that it came in, beyond what it does in evaluation mode.

    Attributes:
        random: It draws from a global generator, as dropout does.
        mixes_rows: A row's output depends on the other rows, as with BatchNorm.
        changes_buffers: A forward pass changes a buffer.
        differs: Its outputs differ from those of evaluation mode, for whatever reason.
        recomputes: Its backward pass repeats part of the forward pass, and with it any noise.
        normalises: A layer normalises by the statistics of its input, and not by its running ones.
        mixes_by_hand: Rows are mixed by something other than PyTorch's normalisation layers.
    """

    random: bool = False
    mixes_rows: bool = False
    changes_buffers: bool = False
    differs: bool = False
    recomputes: bool = False
    normalises: bool = False
    mixes_by_hand: bool = False

    @property
    def uses_batch(self) -> bool:
        """Whether a batch must pass through whole, and not in chunks."""
        return self.mixes_rows or self.changes_buffers


@dataclass(frozen=True)
class Layout:
    """What a module does with rows of one form. All but `training` is of evaluation mode.

    Attributes:
        as_floats: Whether whole numbers are converted, because the module refused them.
        as_column: Whether a vector is read as one column.
        output_shape: Of one row's output.
        row_bytes: What the forward pass keeps of each row for the backward pass.
        chunk_rows: The most rows in one forward pass.
        kinks: The operations on the trained parameters that are not smooth.
        alters_gradient: Whether backpropagation gives something else than the derivative.
        n_inputs: The number of tensors in a row.
    """

    as_floats: bool
    as_column: bool
    n_features: int
    output_shape: tuple[int, ...]
    row_bytes: int
    chunk_rows: int
    kinks: tuple[str, ...]
    training: TrainingMode = TrainingMode()
    alters_gradient: bool = False
    n_inputs: int = 0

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
        if isinstance(layer, _BatchNorm) and layer.running_mean is None:
            raise InputError(
                f"The module's {where} uses the batch's statistics even in evaluation mode, "
                f"{_COUPLED} Let it track running statistics, or use GroupNorm or LayerNorm."
            )
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and (
            layer.max_norm is not None or layer.scale_grad_by_freq
        ):
            raise InputError(
                f"The module's {where} alters its weights or their gradient. Build it without "
                "max_norm and scale_grad_by_freq."
            )


def laid_out(network: Network, parameters: Floats, rows: Packed) -> tuple[Layout, Packed]:
    """Return the layout for rows of this form, and the rows as the module takes them."""
    if (layout := network.layouts.get(form_of(rows))) is None:
        with recording(), for_curvature:
            layout = network.layouts[form_of(rows)] = _probe(network, parameters, rows)
    return layout, datasets.read_as(rows, layout.as_floats, layout.as_column)


def require_derivatives(
    order: int, network: Network, layout: Layout, parameters: Floats, rows: Packed, whole: bool
) -> None:
    """Refuse a module whose derivatives up to this order are wrong. `whole` is as in `Passes`."""
    if layout.alters_gradient:
        raise InputError(
            "The module's gradient is not the derivative of its outputs, as finite differences "
            "show. That comes of detach, no_grad, a straight-through estimator, gradient reversal, "
            "a gradient hook or a wrong backward. It can be trained with a given step_size, but "
            "has no curvature or Jacobian. Remove that step, or freeze the layers before it."
        )
    if order < 2:
        return
    if (key := (form_of(rows), whole)) not in network.layouts:
        subject_in = partial(_subject, network, parameters, _sample(rows), whole, False)
        network.layouts[key] = is_wrong(2, subject_in, network.dtype, not layout.kinks)
    if network.layouts[key]:
        raise InputError(
            "PyTorch's second derivative of the module is wrong, as finite differences show. A "
            "custom autograd.Function does that if its backward uses anything but its saved inputs "
            "and outputs, or is once_differentiable. It can be trained with a given step_size. For "
            "its curvature, write that layer with ordinary operations."
        )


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


def _sample(rows: Packed) -> Packed:
    few = rows[np.linspace(0, len(rows) - 1, _PROBED_ROWS).astype(np.intp)]
    return datasets.load(few) if is_lazy(few) else few


def _probe(network: Network, parameters: Floats, rows: Packed) -> Layout:
    few = _sample(datasets.read_as(rows, False, False))
    module, failures = network.function_at(parameters), []
    # The rows are tried as they are, and then with whole numbers as floats or a vector as a column.
    integers, vector = few.dtype.kind in "iub", few.ndim == 1 and few.dtype.kind not in "OV"
    for reading in product(sorted({False, integers}), sorted({False, vector})):
        sample = converted(few, *reading)
        try:
            with network.plain_recurrence():
                trial = network.function_at(parameters)
                require_self_contained(network, trial, network.batch(sample))
            outputs, kept, output_shape = _watched_pass(network, module, sample)
            break
        except InputError as failure:
            failures.append(failure)
    else:
        raise failures[0]

    alone = [_watched_pass(network, module, sample[row : row + 1], False) for row in (0, 2, 4)]
    apart = np.concatenate([as_array(output).ravel() for output, *_ in alone])
    if not agree(as_array(outputs[::2]).ravel(), apart, network.dtype):
        raise InputError(
            f"The module gives other outputs for rows alone than for the same rows together, "
            f"{_COUPLED} Mix rows only in training mode, and give sequence layers batch_first=True."
        )
    n_features = sum(part.shape[1] for part in columns_of(sample))
    least = 8 * (n_features + math.prod(output_shape))
    row_bytes = max(least, (kept - alone[0][1]) // (_PROBED_ROWS - 1))
    budget = _CHUNK_BYTES if network.device.type == "cpu" else _DEVICE_CHUNK_BYTES
    # Each chunk makes a whole gradient, which should be a small part of its work.
    chunk_rows = network.chunk_rows or max(1, max(budget, 4 * network.parameter_bytes) // row_bytes)
    kinks, training = kinks_behind(outputs), _training_mode(network, parameters, sample, outputs)
    # A module may alter its gradient only in training mode, which can be checked if it is fixed.
    own_modes = not (training.random or training.changes_buffers)
    one_will_do = math.prod(output_shape) > MANY_OUTPUTS and not training.uses_batch
    checked = sample[:1] if one_will_do else sample
    subject_in = partial(_subject, network, parameters, checked, False, own_modes)
    with seeded(0, network.device):
        alters_gradient = is_wrong(1, subject_in, network.dtype, not kinks)
    layout = Layout(*reading, n_features, output_shape, row_bytes, chunk_rows, kinks, training)
    return replace(layout, alters_gradient=alters_gradient, n_inputs=len(columns_of(sample)))


def _subject(
    network: Network,
    parameters: Floats,
    rows: Packed,
    batch_statistics: bool,
    own_modes: bool,
    dtype: torch.dtype,
) -> Subject:
    share = dtype == network.dtype  # converting a module converts its frozen tensors in place
    if own_modes:
        module = network.module_at(parameters, share_frozen=share)
    else:
        module = network.function_at(parameters, batch_statistics, share_frozen=share)
    batch = network.batch(rows)
    if not share:
        module.double()
        batch = tree_map(lambda x: x.double() if x.is_floating_point() else x, batch)

    def outputs() -> Tensor:
        with network.plain_recurrence():
            return _thinned(network.call(module, batch))

    return module, outputs


def _training_mode(
    network: Network, parameters: Floats, rows: Packed, evaluated: Tensor
) -> TrainingMode:
    module, device = network.module_at(parameters, share_frozen=True), network.device
    if not any(layer.training for layer in module.modules()):
        return TrainingMode()
    buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
    require_self_contained(network, network.copy(), network.batch(rows))
    watcher = _RecomputationWatcher()  # type: ignore[no-untyped-call]
    with seeded(0, device):
        before = generator_states(device)
        outputs = _thinned(network.call(module, network.batch(rows)))
        random = generator_states(device) != before
        if random and outputs.requires_grad:
            with watcher:
                outputs.sum().backward()  # type: ignore[no-untyped-call]

    def without_norms(batch: Packed) -> Floats:
        other = network.module_at(parameters, share_frozen=True)
        for layer in other.modules():
            if isinstance(layer, _BatchNorm):
                layer.training = False
        with seeded(0, device):
            return as_array(_thinned(network.call(other, network.batch(batch)))[::2])

    by_hand = not agree(without_norms(rows), without_norms(rows[[0, 0, 2, 2, 4]]), network.dtype)
    norms = any(isinstance(layer, _BatchNorm) and layer.training for layer in module.modules())
    return TrainingMode(
        random,
        norms or by_hand,
        bool(_changed_buffers(module, buffers)),
        not agree(as_array(outputs), as_array(evaluated), network.dtype),
        watcher.recomputes,
        any(isinstance(layer, _NormBase) and layer.training for layer in module.modules()),
        by_hand,
    )


class _RecomputationWatcher(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """A backward pass records no graph, unless it runs a forward pass again."""

    recomputes = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.recomputes |= torch.is_grad_enabled() and torch._C._current_graph_task_id() != -1
        return func(*args, **(kwargs or {}))


def _watched_pass(
    network: Network, module: nn.Module, rows: Packed, check_shape: bool = True
) -> tuple[Tensor, int, tuple[int, ...]]:
    """Return outputs, the bytes saved for the backward pass and a row's shape, or refuse."""
    saved: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided:
            storage = tensor.untyped_storage()
            saved[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
    batch = network.batch(rows)
    with seeded(0, network.device), torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        before = generator_states(network.device)
        with network.plain_recurrence():
            outputs = network.call(module, batch)
        if generator_states(network.device) != before:
            raise InputError(
                "The module draws random numbers even in evaluation mode, so a row has no one "
                "prediction. Draw noise only in training mode, as nn.Dropout does."
            )
    if changed := _changed_buffers(module, buffers):
        raise InputError(
            f"The module changes its buffer {changed[0]!r} in a forward pass, so it is not a fixed "
            "function of its parameters. Change buffers only in training mode."
        )
    if check_shape and (outputs.shape[:1] != (len(rows),) or not outputs.numel()):
        raise InputError(
            f"The module returns shape {tuple(outputs.shape)} for {len(rows)} rows. Make it "
            "return one output for each row, along the first axis."
        )
    return _thinned(outputs), sum(saved.values()), tuple(outputs.shape[1:])


def _thinned(outputs: Tensor) -> Tensor:
    """Return only some of a language model's logits, since the checks make many copies."""
    step = math.prod(outputs.shape[1:]) // MANY_OUTPUTS
    return outputs.flatten(1)[:, ::step].clone() if step > 1 else outputs


def _changed_buffers(module: nn.Module, before: dict[str, Tensor]) -> list[str]:
    return [
        name
        for name, now in module.named_buffers()
        if (old := before.get(name)) is not None and old.layout == torch.strided
        if old.shape != now.shape or not torch.allclose(old, now, 0, 0, equal_nan=True)
    ]
