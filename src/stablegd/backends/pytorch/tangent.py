"""The tangent kernel of a module, from the Jacobians of a few rows at a time."""

import warnings
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from stablegd.backends.pytorch.network import Batch, Network, as_array, pull_back, rows_of
from stablegd.backends.pytorch.probe import Layout
from stablegd.backends.pytorch.settings import plain_attention, recording
from stablegd.base.arrays import Floats
from stablegd.base.errors import InputError
from stablegd.base.memory import require_memory
from stablegd.base.rows import Packed

# Two Jacobians of this size are held at once.
_JACOBIAN_BYTES = 128 << 20


def tangent_block(
    network: Network, layout: Layout, parameters: Floats, inputs: Packed, others: Packed
) -> Floats:
    """Return J(inputs)·J(others)ᵀ, shaped (n, k, n′, k).

    The products are taken in float64, so the kernel of a float32 module is still semidefinite.
    """
    k = layout.n_outputs
    each = k * (parameters.nbytes + layout.row_bytes)
    require_memory(3 * each, f"The Jacobian of one row's {k:,} outputs", "Use a smaller model.")
    size = max(1, min(_JACOBIAN_BYTES // each, network.chunk_rows or _JACOBIAN_BYTES))
    block, symmetric = np.empty((len(inputs), k, len(others), k)), others is inputs
    with recording(), plain_attention:
        weights = network.leaves(parameters)
        for top in range(0, len(inputs), size):
            rows = slice(top, top + size)
            first = _jacobian(network, weights, inputs[rows], k)
            for left in range(top if symmetric else 0, len(others), size):
                columns, same = slice(left, left + size), symmetric and left == top
                second = first if same else _jacobian(network, weights, others[columns], k)
                part = (first @ second.T).reshape(len(first) // k, k, -1, k)
                block[rows, :, columns] = part
                if symmetric:
                    block[columns, :, rows] = part.transpose(2, 3, 0, 1)
    return block


def _jacobian(network: Network, weights: Sequence[Tensor], rows: Packed, k: int) -> Floats:
    """Return ∂f/∂w, shaped (n·k, p)."""
    batch = network.batch(rows)

    def of_one_row(values: Sequence[Tensor], row: Batch) -> Tensor:
        alone = {key: x[None] for key, x in row.items()} if isinstance(row, dict) else row[None]
        return network.outputs(values, alone).reshape(k)

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            constants = [weight.detach() for weight in weights]
            parts = torch.func.vmap(torch.func.jacrev(of_one_row), (None, 0))(constants, batch)
    except (InputError, RuntimeError):
        # torch.func cannot follow every module, such as one that branches on its input.
        gradients = []
        for row in range(len(rows)):
            outputs = network.outputs(weights, rows_of(batch, slice(row, row + 1))).reshape(k)
            units = torch.eye(k, dtype=outputs.dtype, device=outputs.device)
            gradients += [pull_back([outputs], weights, [unit]) for unit in units]
        parts = [torch.stack(column) for column in zip(*gradients, strict=True)]
    return as_array(torch.cat([part.reshape(len(rows) * k, -1) for part in parts], dim=1))
