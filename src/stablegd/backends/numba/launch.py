"""Hand a leg to the compiled loop, and turn what comes back into a `LegResult`."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from stablegd.backends.leg import Leg, LegResult, Rows
from stablegd.backends.numba import loop
from stablegd.backends.numba.workspace import new_workspace, pack, unpack
from stablegd.models.layers import Layers
from stablegd.models.losses import (
    LogCosh,
    Logistic,
    Loss,
    PseudoHuber,
    RobustLoss,
    Softmax,
    Squared,
)

_LOSS_CODES: dict[type[Loss], int] = {
    Squared: loop.SQUARED,
    Logistic: loop.LOGISTIC,
    PseudoHuber: loop.PSEUDO_HUBER,
    LogCosh: loop.LOG_COSH,
    Softmax: loop.SOFTMAX,
}


def supports(loss: Loss) -> bool:
    """Say whether the kernel has this loss. A subclass may differ, so the type must be exact."""
    return type(loss) in _LOSS_CODES


def advance(layers: Layers, activation: str, rows: Rows, leg: Leg) -> LegResult:
    """Advance one run of the network, in the precision of the leg's parameters."""
    dtype, steps = leg.parameters.dtype, len(leg.step_sizes)
    work = new_workspace(layers, activation, dtype)
    work.parameters[:] = pack(layers, leg.parameters, work)
    if leg.velocity is not None:
        work.velocity[:] = pack(layers, leg.velocity, work)
    records = (
        np.empty(steps + 1),
        np.empty(steps + 1),
        np.empty((steps + 1, leg.predicted, layers.output.shape[1])),
        np.empty(steps),
    )
    loop.run_leg(
        work,
        layers.scale,
        _read_only(rows.inputs, dtype),
        _read_only(rows.targets, np.float64),
        _read_only(rows.weights, np.float64),
        _LOSS_CODES[type(rows.loss)],
        rows.loss.scale if isinstance(rows.loss, RobustLoss) else 1.0,
        _read_only(leg.trained_rows, np.intp),
        _read_only(leg.watched_rows, np.intp),
        _read_only(leg.step_sizes, np.float64),
        _read_only(np.zeros(steps) if leg.momenta is None else leg.momenta, np.float64),
        float(leg.weight_decay),
        *records,
    )
    velocity = None if leg.momenta is None else unpack(layers, work.velocity, work)
    return LegResult(unpack(layers, work.parameters, work), velocity, *records)


def _read_only(array: NDArray[Any], dtype: DTypeLike) -> NDArray[Any]:
    """Give every argument one Numba type; writable and read-only arrays would compile apart."""
    view = np.ascontiguousarray(array, dtype).view()
    view.flags.writeable = False
    return view
