"""The forward and backward pass over one tile of rows, a panel of neurons at a time.

These functions emit vector code (see `vectors`). Their loops over `count()` run in the kernel, and
their loops over `range()` are unrolled. A tile is padded to whole blocks with copies of its last
row, whose output gradients are zero.
"""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace

from stablegd.backends.numba.functions import VECTOR_ACTIVATIONS
from stablegd.backends.numba.vectors import Array, Index, Sum, Vector, emitted
from stablegd.backends.numba.workspace import BLOCK_ROWS

# An activation is one long chain of dependent operations; several rows at once fill its gaps.
_ACTIVATED_TOGETHER = BLOCK_ROWS // 3


def _block(first: Index, height: int = BLOCK_ROWS) -> list[Index]:
    return [first + offset for offset in range(height)]


def _block_product(
    left: Callable[[int, Index], Vector], right: Array, panel: Index, depth: Index, height: int
) -> list[Vector]:
    """Return Σ_t left(i, t)·right[panel, t] for each i < height, summed in registers."""
    totals = [Sum(right.zero()) for _ in range(height)]
    for term in depth.count():
        shared = right.load(panel, term)
        for offset, total in enumerate(totals):
            total.add(left(offset, term) * shared)
    return [total.vector for total in totals]


def _by_row(matrix: Array, first: Index, offset: int, term: Index) -> Vector:
    return matrix.broadcast(first + offset, term)


def _by_column(matrix: Array, first: Index, offset: int, term: Index) -> Vector:
    return matrix.broadcast(term, first + offset)


def _sum_inputs(work: SimpleNamespace, inputs: Array, panel: Index, first: Index) -> None:
    """products[row] = Σ_a inputs[row, a]·hidden[a], for one block of rows."""
    sources = [work.rows.integer(row) for row in _block(first)]
    sums = _block_product(
        lambda offset, term: inputs.broadcast(sources[offset], term),
        work.hidden,
        panel,
        inputs.shape[1],
        BLOCK_ROWS,
    )
    for row, vector in zip(_block(first), sums, strict=True):
        work.products.store(vector, row)


def _activate(work: SimpleNamespace, panel: Index, rows: Index) -> None:
    """Store φ′ of the panel's products, and add its share to the predictions."""
    outputs = work.output.shape[1]
    kept = (work.trains_output + outputs).at_most(2)
    # The first output is summed on the way. A loop over all would cost more than its work.
    weights = work.output.load(panel).repeated(_ACTIVATED_TOGETHER)
    for code, activation in enumerate(VECTOR_ACTIVATIONS.values()):
        with work.activation.equals(code):
            for row in rows.count(_ACTIVATED_TOGETHER):
                value, derivative = activation(work.products.load(row, count=_ACTIVATED_TOGETHER))
                work.derivatives.store(derivative, panel, row)
                work.lane_sums.add(value * weights, row * 0, row)
                with kept.equals(2):
                    work.activations.store(value, panel, row)
    for other in (outputs - 1).count():
        weights = work.output.load(panel, other + 1)
        for row in rows.count():
            work.lane_sums.add(work.activations.load(panel, row) * weights, other + 1, row)


@emitted
def forward(work: SimpleNamespace, inputs: Array, rows: Index) -> None:
    """Fill `activations`, `derivatives` and `sums` for the first `rows` rows of the tile."""
    panels, outputs, _ = work.output.shape
    for output in outputs.count():
        for row in rows.count():
            work.lane_sums.store(work.lane_sums.zero(), output, row)
    for panel in panels.count():
        for first in rows.count(BLOCK_ROWS):
            _sum_inputs(work, inputs, panel, first)
        _activate(work, panel, rows)
    for output in outputs.count():
        for row in rows.count():
            work.sums.store_total(work.lane_sums.load(output, row), row, output)


def _add_output_gradient(work: SimpleNamespace, panel: Index, rows: Index) -> None:
    """output_gradient[c] += Σ_row grad_outputs[row, c]·activations[row]."""
    for output in work.output.shape[1].count():
        total = Sum(work.activations.zero())
        for first in rows.count(BLOCK_ROWS):
            head, *rest = (
                work.grad_outputs.broadcast(row, output) * work.activations.load(panel, row)
                for row in _block(first)
            )
            total.add(sum(rest, head))
        work.output_gradient.add(total.vector, panel, output)


def _backward_through_output(work: SimpleNamespace, panel: Index, rows: Index) -> None:
    """derivatives[row] *= Σ_c grad_outputs[row, c]·output[c]."""
    outputs = work.output.shape[1]
    for first in rows.count(BLOCK_ROWS):
        factors = _block_product(
            partial(_by_row, work.grad_outputs, first), work.output, panel, outputs, BLOCK_ROWS
        )
        for row, factor in zip(_block(first), factors, strict=True):
            work.derivatives.store(work.derivatives.load(panel, row) * factor, panel, row)


def _add_hidden_gradient(work: SimpleNamespace, panel: Index, rows: Index, factor: Vector) -> None:
    """hidden_gradient[a] += factor·Σ_row tile[row, a]·derivatives[row].

    The inputs are split into blocks of nearly equal height, since a low block leaves the
    multipliers idle: with blocks of up to 6, 9 inputs are 4 + 5, not 6 + 3.
    """
    inputs = work.tile.shape[1]
    blocks = (inputs + (BLOCK_ROWS - 1)) // BLOCK_ROWS
    low, tall = inputs // blocks, inputs % blocks
    for block in blocks.count():
        first = block * low + block.at_most(tall)
        size = low + (block + 1).at_most(tall) - block.at_most(tall)
        for height in range(1, BLOCK_ROWS + 1):
            with size.equals(height):
                left = partial(_by_column, work.tile, first)
                sums = _block_product(left, work.derivatives, panel, rows, height)
                for column, vector in zip(_block(first, height), sums, strict=True):
                    work.hidden_gradient.add(vector * factor, panel, column)


@emitted
def backward(work: SimpleNamespace, rows: Index) -> None:
    """Add the tile's share to the gradient, given `grad_outputs` and what `forward` left.

    With one output, grad_output·output splits into a factor for each row and one for each neuron,
    which saves a pass over `derivatives`. The caller has then multiplied each row of the tile by
    its `grad_outputs`.
    """
    panels, outputs, _ = work.output.shape
    for panel in panels.count():
        with work.trains_output.equals(1):
            _add_output_gradient(work, panel, rows)
        factor = Sum(work.output.zero())
        with outputs.equals(1):
            factor.add(work.output.load(panel))
        with outputs.at_most(2).equals(2):
            factor.add(factor.vector.like(1.0))
            _backward_through_output(work, panel, rows)
        _add_hidden_gradient(work, panel, rows, factor.vector)
