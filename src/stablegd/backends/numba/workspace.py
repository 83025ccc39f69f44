"""The memory that one run works in, laid out for the vector code.

Neurons are grouped into panels of one vector each, and the last panel is padded with neurons whose
weights are zero. Rows pass through in tiles, so the workspace does not grow with the data.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from stablegd.backends.numba.functions import VECTOR_ACTIVATIONS
from stablegd.backends.numba.vectors import VECTOR_BYTES
from stablegd.base.arrays import Floats, Indices
from stablegd.models.layers import Layers

# A block's totals fill 12 of AVX2's 16 registers, or 24 of AVX-512's 32. A tile holds whole blocks.
BLOCK_ROWS = 12 if VECTOR_BYTES == 128 else 6
TILE_ROWS = 48


class Workspace(NamedTuple):
    """P panels of L lanes, d inputs, k outputs, and R rows in a tile."""

    parameters: Floats  # the trained weights as one vector; `hidden` and `output` view its memory
    gradient: Floats  # laid out the same way
    velocity: Floats  # laid out the same way
    places: Indices  # (p,), where each of the model's parameters lies in those three
    hidden: Floats  # (P, d, L), the first layer's weights
    output: Floats  # (P, k, L), the output weights
    hidden_gradient: Floats  # (P, d, L), the gradient in `hidden`
    output_gradient: Floats  # (P, k, L), the gradient in `output`
    rows: Indices  # (R,), the tile's row numbers
    tile: Floats  # (R, d), their inputs, for the backward pass
    products: Floats  # (R, L), hidden·x for one panel, which so stays in the first cache
    activations: Floats  # (P, R, L), φ(hidden·x), unless one fixed output is all
    derivatives: Floats  # (P, R, L), φ′(hidden·x), then the gradient in hidden·x
    lane_sums: Floats  # (k, R, L), the predictions before their lanes are added
    sums: Floats  # (R, k), the predictions before scaling
    grad_outputs: Floats  # (R, k), the output gradients: the risk's gradient in `sums`
    activation: int  # the position in VECTOR_ACTIVATIONS
    trains_output: int  # 1 if the output weights are trained
    width: int


def new_workspace(layers: Layers, activation: str, dtype: np.dtype[Any]) -> Workspace:
    """Return a workspace that holds the network's output weights and is otherwise zero."""
    (width, d), k = layers.hidden.shape, layers.output.shape[1]
    lanes = VECTOR_BYTES // dtype.itemsize
    panels = -(-width // lanes)
    boundary, size = panels * d * lanes, panels * (d + k) * lanes
    trained = size if layers.both else boundary

    def aligned(*shape: int) -> Floats:
        # A vector that straddles two cache lines costs two loads.
        buffer = np.zeros(math.prod(shape) + lanes, dtype)
        skipped = -buffer.ctypes.data % VECTOR_BYTES // dtype.itemsize
        return buffer[skipped : skipped + math.prod(shape)].reshape(shape)

    def by_neuron(begin: int, end: int) -> Indices:
        in_panels = np.arange(begin, end).reshape(panels, -1, lanes)
        return in_panels.transpose(0, 2, 1).reshape(panels * lanes, -1)[:width]

    in_hidden, in_output = by_neuron(0, boundary), by_neuron(boundary, size)
    parameters, gradient = aligned(size), aligned(size)
    work = Workspace(
        parameters=parameters[:trained],
        gradient=gradient[:trained],
        velocity=aligned(trained),
        places=np.append(in_hidden, in_output) if layers.both else in_hidden.ravel(),
        hidden=parameters[:boundary].reshape(panels, d, lanes),
        output=parameters[boundary:].reshape(panels, k, lanes),
        hidden_gradient=gradient[:boundary].reshape(panels, d, lanes),
        output_gradient=gradient[boundary:].reshape(panels, k, lanes),
        rows=np.zeros(TILE_ROWS, np.intp),
        tile=aligned(TILE_ROWS, d),
        products=aligned(TILE_ROWS, lanes),
        activations=aligned(panels, TILE_ROWS, lanes),
        derivatives=aligned(panels, TILE_ROWS, lanes),
        lane_sums=aligned(k, TILE_ROWS, lanes),
        sums=aligned(TILE_ROWS, k),
        grad_outputs=aligned(TILE_ROWS, k),
        activation=list(VECTOR_ACTIVATIONS).index(activation),
        trains_output=int(layers.both),
        width=width,
    )
    parameters[in_output] = layers.output
    return work
