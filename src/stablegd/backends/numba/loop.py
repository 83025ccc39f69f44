"""The compiled loop over steps and tiles.

The activation, the loss and the shapes are run-time values, so one compilation for each precision
serves every network.
"""

import hashlib
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numba
import numpy as np
import scipy

from stablegd.backends.numba.tiles import backward, forward
from stablegd.backends.numba.vectors import VECTOR_BYTES
from stablegd.backends.numba.workspace import BLOCK_ROWS, TILE_ROWS, Workspace
from stablegd.base.arrays import Floats, Indices
from stablegd.base.compiled import compiled

SQUARED, LOGISTIC, PSEUDO_HUBER, LOG_COSH, SOFTMAX = range(5)

# Helpers are only called from compiled code, and wrappers for Python would double the compile time.
# Nothing here allocates, so Numba's reference counts are turned off too.
_helper = partial(
    numba.njit, no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False, error_model="numpy"
)


def _cached_on_disk(function: Callable[..., None]) -> Any:
    """Key the cache on the whole kernel's source and on what it works out while compiling.

    The vector width follows the host, even where Numba compiles for a generic processor. NumPy and
    SciPy compute the polynomials' coefficients.
    """
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    digest = hashlib.sha256(sources).hexdigest()
    return compiled(function, (digest, VECTOR_BYTES, np.__version__, scipy.__version__), _nrt=False)


@_helper
def _loss_and_derivative(loss: int, scale: float, f: float, y: float) -> tuple[float, float]:
    """Return g(f, y) and g′(f, y), by the formulas of `models.losses`."""
    error = f - y
    if loss == SQUARED:
        return error * error / 2, error
    if loss == LOGISTIC:
        margin = y * f
        tail = math.exp(-abs(margin))
        if margin < 0:
            return math.log1p(tail) - margin, -y / (1 + tail)
        return math.log1p(tail), -y * tail / (1 + tail)
    if loss == PSEUDO_HUBER:
        root = math.hypot(1.0, error / scale)
        return error * (error / (root + 1)), error / root
    size = abs(error) / scale
    curved = 40.0 if size > 40.0 else size
    half = math.sinh(curved / 2)
    value = math.log1p(2 * half * half) + (size - curved)
    return scale * scale * value, scale * math.tanh(error / scale)


@_helper
def _log_sum_exp(sums: Floats, offset: int, scale: float) -> float:
    """Return ln Σ_c exp(scale·sums[offset, c])."""
    top, total = sums[offset, 0], 0.0
    for output in range(sums.shape[1]):
        top = max(top, sums[offset, output])
    for output in range(sums.shape[1]):
        total += math.exp(scale * (sums[offset, output] - top))
    return float(scale * top + math.log(total))


# Reordering lets the length's sum be vectorised. The compiled order is still the same every time.
@_helper(fastmath={"reassoc", "contract"})
def _take_step(work: Workspace, step_size: float, momentum: float, weight_decay: float) -> float:
    """Move the weights, clear the gradient, and return the length of the move."""
    panels, outputs, lanes = work.output.shape
    for lane in range(work.width - (panels - 1) * lanes, lanes):
        for output in range(outputs):
            # Padding stays out of the network only while its output weights are zero.
            work.output_gradient[panels - 1, output, lane] = 0
    parameters, gradient, velocity = work.parameters, work.gradient, work.velocity
    squared_length = 0.0
    for index in range(len(parameters)):
        direction = gradient[index] + weight_decay * parameters[index]
        new_velocity = momentum * velocity[index] + direction
        move = step_size * (direction + momentum * new_velocity)
        velocity[index] = new_velocity
        parameters[index] -= move
        gradient[index] = 0
        squared_length += move * move
    return math.sqrt(squared_length)


@_cached_on_disk
def run_segment(
    work: Workspace,
    scale: float,
    inputs: Floats,
    targets: Floats,
    weights: Floats,
    loss: int,
    loss_scale: float,
    trained_rows: Indices,
    watched_rows: Indices,
    step_sizes: Floats,
    momenta: Floats,
    weight_decay: float,
    score_last: bool,
    last_gradient: bool,
    risks: Floats,
    largest_slopes: Floats,
    predictions: Floats,
    step_lengths: Floats,
) -> None:
    """Take one step of Nesterov's method for each step size, and fill the last four arrays.

    The first three have an entry for the start and one after each step: the weighted risk, the
    largest |g′| on the trained rows, and the predictions. Those are for the watched rows and then,
    if there is room, for the trained ones. `step_lengths` has the length of each move.

    Without `score_last`, only the watched rows pass through the last iterate, whose risk is then
    given as 0. With `last_gradient`, its gradient is left in `work`.
    """
    steps, outputs, watched = len(step_sizes), targets.shape[1], len(watched_rows)
    sums, grad_outputs = work.sums, work.grad_outputs
    watched_tiles = -(-watched // TILE_ROWS)
    tiles = watched_tiles - (-len(trained_rows) // TILE_ROWS)
    for step in range(steps + 1):
        risk, largest_derivative = 0.0, 0.0
        # One loop takes both kinds of tile, since each call of `forward` is compiled anew.
        for tile in range(tiles if step < steps or score_last else watched_tiles):
            trains = tile >= watched_tiles
            rows = trained_rows if trains else watched_rows
            first = TILE_ROWS * (tile - watched_tiles if trains else tile)
            count = min(TILE_ROWS, len(rows) - first)
            padded = -(-count // BLOCK_ROWS) * BLOCK_ROWS
            for offset in range(padded):
                work.rows[offset] = rows[first + min(offset, count - 1)]
            forward(work, inputs, padded)

            place = first + watched if trains else first
            if place < predictions.shape[1]:
                for offset in range(count):
                    for output in range(outputs):
                        predictions[step, place + offset, output] = scale * sums[offset, output]
            if not trains:
                continue
            for offset in range(padded):
                row = numba.uintp(work.rows[offset])
                weight = weights[row] if offset < count else 0.0
                log_sum = _log_sum_exp(sums, offset, scale) if loss == SOFTMAX else 0.0
                for output in range(outputs):
                    prediction, target = scale * sums[offset, output], targets[row, output]
                    if loss == SOFTMAX:
                        minus_log_p = log_sum - prediction
                        value, derivative = target * minus_log_p, math.exp(-minus_log_p) - target
                    else:
                        value, derivative = _loss_and_derivative(
                            loss, loss_scale, prediction, target
                        )
                    risk += weight * value
                    largest_derivative = max(largest_derivative, abs(derivative))
                    grad_outputs[offset, output] = scale * weight * derivative
                factor = grad_outputs[offset, 0] if outputs == 1 else inputs.dtype.type(1)
                for column in range(inputs.shape[1]):
                    work.tile[offset, column] = factor * inputs[row, column]
            if step < steps or last_gradient:
                backward(work, count)
        risks[step], largest_slopes[step] = risk, largest_derivative

        if step < steps:
            step_lengths[step] = _take_step(work, step_sizes[step], momenta[step], weight_decay)
