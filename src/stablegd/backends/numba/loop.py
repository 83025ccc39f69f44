"""The compiled loop over steps and tiles.

The activation, the loss and the shapes are run-time values, so one compilation for each precision
serves every network.
"""

import hashlib
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numba
import numpy as np
import scipy
from numpy.typing import NDArray

from stablegd.backends.numba.tiles import backward, forward
from stablegd.backends.numba.vectors import VECTOR_BYTES
from stablegd.backends.numba.workspace import BLOCK_ROWS, TILE_ROWS, Workspace
from stablegd.base.arrays import Floats, Indices
from stablegd.base.compiled import compiled

SQUARED, LOGISTIC, PSEUDO_HUBER, LOG_COSH, SOFTMAX = range(5)


class Data(NamedTuple):
    """What all runs share: N rows, the loss, and the factor on the network's output."""

    inputs: Floats  # (N, d)
    targets: Floats  # (N, k)
    weights: Floats  # (N,)
    loss: int
    loss_scale: float
    scale: float


class Runs(NamedTuple):
    """R runs through s steps. One call takes several, since each call must wait for the GIL."""

    vectors: Floats  # (R, 1 or 2, p), the weights and any velocity, which are moved in place
    rows: Indices  # for each run, its watched rows and then its trained rows
    row_starts: Indices  # (2·R + 1,), where each of those lists begins
    prediction_starts: Indices  # (R + 1,), where each run's rows begin in `predictions`
    scored: NDArray[np.bool_]  # (R,), whether the last iterate's risk is wanted; if not, it is 0
    risks: Floats  # (R, s + 1)
    largest_slopes: Floats  # (R, s + 1), the largest |g′| on the trained rows
    predictions: Floats  # (s + 1, ·, k), for as many of a run's rows as it has room for
    step_lengths: Floats  # (R, s)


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
        squared_length += move * move + 0 * parameters[index]  # NaN if the weight overflowed
    return math.sqrt(squared_length)


@_helper(forceinline=True)  # or each call would copy every array's header
def _score_tile(work: Workspace, data: Data, count: int, padded: int) -> tuple[float, float]:
    """Prepare the backward pass. Return the tile's share of the risk, and its largest |g′|."""
    inputs, sums, outputs = data.inputs, work.sums, data.targets.shape[1]
    risk, largest_derivative = 0.0, 0.0
    for offset in range(padded):
        row = numba.uintp(work.rows[offset])
        weight = data.weights[row] if offset < count else 0.0
        log_sum = _log_sum_exp(sums, offset, data.scale) if data.loss == SOFTMAX else 0.0
        for output in range(outputs):
            f, y = data.scale * sums[offset, output], data.targets[row, output]
            if data.loss == SOFTMAX:
                value, derivative = y * (log_sum - f), math.exp(f - log_sum) - y
            else:
                value, derivative = _loss_and_derivative(data.loss, data.loss_scale, f, y)
            risk += weight * value
            largest_derivative = max(largest_derivative, abs(derivative))
            work.grad_outputs[offset, output] = data.scale * weight * derivative
        factor = work.grad_outputs[offset, 0] if outputs == 1 else inputs.dtype.type(1)
        for column in range(inputs.shape[1]):
            work.tile[offset, column] = factor * inputs[row, column]
    return risk, largest_derivative


@_cached_on_disk
def run_segment(
    work: Workspace,
    data: Data,
    runs: Runs,
    step_sizes: Floats,
    momenta: Floats,
    weight_decay: float,
    last_gradient: bool,
) -> None:
    """Take each run through one step of Nesterov's method for each step size.

    With `last_gradient`, the last run's last gradient is left in `work`.
    """
    steps, places, vectors = len(step_sizes), work.places, runs.vectors
    for run in range(len(vectors)):
        for index in range(len(work.parameters)):
            work.parameters[index] = work.velocity[index] = work.gradient[index] = 0
        for index in range(len(places)):
            work.parameters[places[index]] = vectors[run, 0, index]
            if vectors.shape[1] > 1:
                work.velocity[places[index]] = vectors[run, 1, index]
        begin, middle = runs.row_starts[2 * run], runs.row_starts[2 * run + 1]
        shift = runs.prediction_starts[run] - begin

        for step in range(steps + 1):
            end = runs.row_starts[2 * run + 2] if step < steps or runs.scored[run] else middle
            first, risk, largest_derivative = begin, 0.0, 0.0
            # One loop takes watched and trained rows, as each call of `forward` is compiled anew.
            while first < end:
                count = min(TILE_ROWS, (middle if first < middle else end) - first)
                padded = -(-count // BLOCK_ROWS) * BLOCK_ROWS
                for offset in range(padded):
                    work.rows[offset] = runs.rows[first + min(offset, count - 1)]
                forward(work, data.inputs, padded)
                if first + shift < runs.prediction_starts[run + 1]:
                    for offset in range(count):
                        for output in range(work.sums.shape[1]):
                            prediction = data.scale * work.sums[offset, output]
                            runs.predictions[step, first + shift + offset, output] = prediction
                if first >= middle:
                    share, largest = _score_tile(work, data, count, padded)
                    risk, largest_derivative = risk + share, max(largest_derivative, largest)
                    if step < steps or last_gradient:
                        backward(work, count)
                first += count
            runs.risks[run, step], runs.largest_slopes[run, step] = risk, largest_derivative
            if step < steps:
                length = _take_step(work, step_sizes[step], momenta[step], weight_decay)
                runs.step_lengths[run, step] = length

        for index in range(len(places)):
            vectors[run, 0, index] = work.parameters[places[index]]
            if vectors.shape[1] > 1:
                vectors[run, 1, index] = work.velocity[places[index]]
