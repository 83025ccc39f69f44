"""The empirical tangent kernel of any model."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from stablegd.base.arrays import Floats
from stablegd.base.errors import InputError
from stablegd.base.memory import require_memory
from stablegd.models.examples import read_inputs
from stablegd.models.protocol import HasTangentKernel, Model, require_model

# A block of this side takes 8 MB, like the package's other temporaries.
_BLOCK_SIDE = 1024


def tangent_kernel(model: Model, X: object, other: object = None) -> Floats:
    """Return J(X)·J(other)ᵀ in float64, where J = ∂f/∂w in the trained parameters.

    It is not divided by the number of rows, so it is n times Richards & Kuzborskij's K̂. The
    whole Jacobian is never formed.

    Args:
        model: The model, at the parameters to take the Jacobian at.
        X: The n inputs for the rows, in any form that the model takes.
        other: The n′ inputs for the columns. The default is X, which makes the result symmetric.

    Returns:
        (n, n′) for one output, and (n, k, n′, k) for k outputs.
    """
    require_model(model)
    model, inputs = read_inputs(model, X)
    others = inputs if other is None else read_inputs(model, other, "other")[1]
    k = model.n_outputs
    require_memory(
        8 * len(inputs) * len(others) * k * k,
        f"The tangent kernel of {len(inputs):,} by {len(others):,} rows",
        "Pass fewer rows at a time.",
    )
    block_of: Callable[[Floats, Floats], Floats] = partial(_block_by_products, model)
    if isinstance(model, HasTangentKernel):
        block_of = model.tangent_block
    kernel = np.empty((len(inputs), k, len(others), k))
    side = max(1, _BLOCK_SIDE // k)
    for top in range(0, len(inputs), side):
        rows = slice(top, top + side)
        part = inputs[rows]
        for left in range(top if other is None else 0, len(others), side):
            columns, diagonal = slice(left, left + side), other is None and left == top
            with np.errstate(over="ignore", invalid="ignore"):
                block = block_of(part, part if diagonal else others[columns])
            if not np.isfinite(block).all():
                raise InputError("The tangent kernel overflows. Scale the inputs or weights down.")
            if diagonal:
                block = block / 2 + block.transpose(2, 3, 0, 1) / 2
            elif other is None:
                kernel[columns, :, rows] = block.transpose(2, 3, 0, 1)
            kernel[rows, :, columns] = block
    return kernel[:, 0, :, 0] if k == 1 else kernel


def _block_by_products(model: Model, inputs: Floats, others: Floats) -> Floats:
    """Build each column as J times the gradient of one output at one row."""
    k = model.n_outputs
    units = np.ones((1, 1)) if k == 1 else np.eye(k)[:, None, :]
    block = np.empty((len(inputs), k, len(others), k))
    for row, column in np.ndindex(len(others), k):
        gradient = model.jacobian_transpose_product(others[row : row + 1], units[column])
        block[:, :, row, column] = model.jacobian_product(inputs, gradient).reshape(-1, k)
    return block
