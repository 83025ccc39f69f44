"""The curvature at each checkpoint of a run."""

from __future__ import annotations

from functools import partial

from stablegd.spectrum.hessian import Curvature, curvature
from stablegd.training.run import ModelT, Run, require_run
from stablegd.training.workers import Workers

# Each solve holds a rows × width table, so memory grows with the workers.
_MOST_WORKERS = 4


def curvature_along(
    run: Run[ModelT],
    *,
    tolerance: float | None = None,
    max_products: int = 3000,
    n_jobs: int | None = None,
) -> list[Curvature]:
    """Measure the full run's `curvature` on its training data, at each of `run.checkpoints`.

    Args:
        run: What `train` returned. Its own loss and row weights are used.
        tolerance: As for `curvature`.
        max_products: As for `curvature`.
        n_jobs: The number of threads. None means all cores.
    """
    require_run(run)
    measure = partial(
        curvature,
        X=run.X,
        y=run.y,
        loss=run.loss,
        sample_weight=run.sample_weight,
        tolerance=tolerance,
        max_products=max_products,
    )
    with Workers(n_jobs, at_most=_MOST_WORKERS) as workers:
        return list(workers.map(measure, run.checkpoint_models))
