"""The compiled loop over steps and tiles.

The activation, the loss and the shapes are run-time values, so one compilation for each precision
serves every network.
"""

import hashlib
import math
from collections.abc import Callable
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
_helper = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, error_model="numpy")


def _cached_on_disk(function: Callable[..., None]) -> Any:
    """Key the cache on the whole kernel's source and on what it works out while compiling.

    The vector width follows the host, even where Numba compiles for a generic processor. NumPy and
    SciPy compute the polynomials' coefficients.
    """
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    digest = hashlib.sha256(sources).hexdigest()
    return compiled(function, (digest, VECTOR_BYTES, np.__version__, scipy.__version__))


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


@_helper
def _forward_tile(work: Workspace, inputs: Floats, rows: Indices, first: int) -> int:
    """Take the tile of `rows` that begins at `first` forward, and return its length."""
    count = min(TILE_ROWS, len(rows) - first)
    for offset in range(count):
        row = numba.uintp(rows[first + offset])
        for column in range(inputs.shape[1]):
            work.tile[offset, column] = inputs[row, column]
    padded = -(-count // BLOCK_ROWS) * BLOCK_ROWS
    for offset in range(count, padded):
        for column in range(work.tile.shape[1]):
            work.tile[offset, column] = 0
        for output in range(work.grad_outputs.shape[1]):
            work.grad_outputs[offset, output] = 0
    forward(work, padded)
    return count


# Reordering lets the length's sum be vectorised. The compiled order is still the same every time.
@numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, fastmath={"reassoc", "contract"})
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
    network_scale: float,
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
    """
    steps, outputs = len(step_sizes), targets.shape[1]
    watch_trained = predictions.shape[1] > len(watched_rows)
    for step in range(steps + 1):
        for first in range(0, len(watched_rows), TILE_ROWS):
            for offset in range(_forward_tile(work, inputs, watched_rows, first)):
                for output in range(outputs):
                    prediction = network_scale * work.sums[offset, output]
                    predictions[step, first + offset, output] = prediction

        risk, largest_derivative = 0.0, 0.0
        for first in range(0, len(trained_rows), TILE_ROWS):
            count = _forward_tile(work, inputs, trained_rows, first)
            for offset in range(count):
                row = trained_rows[first + offset]
                log_sum = _log_sum_exp(work.sums, offset, network_scale) if loss == SOFTMAX else 0.0
                for output in range(outputs):
                    prediction = network_scale * work.sums[offset, output]
                    if watch_trained:
                        predictions[step, len(watched_rows) + first + offset, output] = prediction
                    target = targets[row, output]
                    if loss == SOFTMAX:
                        minus_log_p = log_sum - prediction
                        value, derivative = target * minus_log_p, math.exp(-minus_log_p) - target
                    else:
                        value, derivative = _loss_and_derivative(
                            loss, loss_scale, prediction, target
                        )
                    risk += weights[row] * value
                    largest_derivative = max(largest_derivative, abs(derivative))
                    work.grad_outputs[offset, output] = network_scale * weights[row] * derivative
                if outputs == 1:
                    grad_output = work.grad_outputs[offset, 0]
                    for column in range(work.tile.shape[1]):
                        work.tile[offset, column] *= grad_output
            if step < steps or last_gradient:
                backward(work, count)
        risks[step], largest_slopes[step] = risk, largest_derivative

        if step < steps:
            step_lengths[step] = _take_step(work, step_sizes[step], momenta[step], weight_decay)
