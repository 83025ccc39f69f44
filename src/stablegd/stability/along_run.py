"""The curvature at each checkpoint of a run."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from stablegd.base.arrays import Floats
from stablegd.base.workers import Workers
from stablegd.models.losses import Loss
from stablegd.models.protocol import Model
from stablegd.optim.algorithm import Algorithm
from stablegd.spectrum.hessian import Curvature, curvature
from stablegd.training.trajectory import ModelT, Trajectory, require_run

# Each solve holds a rows × width table, so memory grows with the workers.
_MOST_WORKERS = 4


class _Checkpoint(NamedTuple):
    model: Model
    X: Floats
    y: Floats
    loss: Loss
    sample_weight: Floats | None
    algorithm: Algorithm | None


def curvature_along(
    run: Trajectory[ModelT],
    *,
    top: int = 0,
    trace: bool | int = False,
    tolerance: float | None = None,
    max_products: int = 3000,
    n_jobs: int | None = None,
) -> list[Curvature]:
    """Measure the full run's `curvature` on its training data, at each of `run.checkpoints`.

    Args:
        run: What `train` returned. Its own loss and row weights are used, and with BatchNorm
            the batches of its first epoch.
        top: As for `curvature`.
        trace: As for `curvature`.
        tolerance: As for `curvature`.
        max_products: As for `curvature`.
        n_jobs: The number of threads. None means all cores.
    """
    require_run(run)
    options = {"top": top, "trace": trace, "tolerance": tolerance, "max_products": max_products}
    with measuring_curvature(run, n_jobs, **options) as collect:
        return collect()


@contextmanager
def measuring_curvature(
    run: Trajectory[ModelT], n_jobs: int | None, **options: Any
) -> Iterator[Callable[[], list[Curvature]]]:
    """Start on every thread but the caller's own, and give a function that waits for the end."""
    # A worker needs one model, and not the whole run.
    stops = [
        _Checkpoint(model, run.X, run.y, run.loss, run.sample_weight, run.algorithm)
        for model in run.checkpoint_models
    ]
    with Workers(n_jobs, at_most=_MOST_WORKERS) as workers:
        waiting = threading.Event()
        workers.submit(threading.Event.wait, waiting)
        try:
            found = workers.map(partial(curvature, **options), stops)

            def collect() -> list[Curvature]:
                waiting.set()
                return list(found)

            yield collect
        finally:
            waiting.set()
