"""A run's model, loss and algorithm in words, for the report and the file."""

from typing import Any

from stablegd.apps.report.words import number
from stablegd.training.run import Run


def described(run: Run[Any]) -> dict[str, str]:
    """Return a line each for the model, the loss, the algorithm and the neighbours."""
    if run._loaded is not None:
        return dict(run._loaded.described)
    function = getattr(run.loss, "function", None)
    function = getattr(function, "func", function)
    loss = getattr(function, "__name__", type(function).__name__)
    network = getattr(run.start, "network", None)
    return {
        "model": f"{network or type(run.start).__name__}, with {run.start.parameters.size:,} "
        f"trained parameters in {run.dtype}",
        "loss": str(getattr(run.loss, "name", "custom")) if function is None else loss,
        "algorithm": _algorithm(run),
        "neighbours": "none" if run.neighbours is None else _neighbours(run),
    }


def _algorithm(run: Run[Any]) -> str:
    if (algorithm := run.algorithm) is None:
        return "unknown"
    if callable(algorithm.optimizer):
        start = run.start
        optimizer = algorithm.optimizer(
            start.module if hasattr(start, "module") else start.to_torch()
        )
        settings = {
            key: optimizer.defaults.get(key) for key in ("momentum", "betas", "weight_decay")
        }
        parts = [type(optimizer).__name__, *(f"{k} {v}" for k, v in settings.items() if v)]
        if len(optimizer.param_groups) > 1:
            parts.append(f"as defaults for {len(optimizer.param_groups)} parameter groups")
        if algorithm.scheduler is not None:
            parts.append(type(algorithm.scheduler(optimizer)).__name__)
    else:
        parts = [repr(algorithm.optimizer)]
    if run.steps:
        first, last = number(run.step_sizes[0]), number(run.step_sizes[-1])
        sizes = first if (run.step_sizes == run.step_sizes[0]).all() else f"from {first} to {last}"
        if (peak := run.step_sizes.max()) > run.step_sizes[[0, -1]].max():
            sizes += f" with a peak of {number(peak)}"
        parts.append(f"{'automatic ' * run.automatic_steps}step size {sizes}")
    size = algorithm.batch_size
    parts.append("all rows in each step" if size is None else f"batches of {size:,}")
    if algorithm.clip_norm is not None:
        parts.append(f"gradients clipped to {number(algorithm.clip_norm)}")
    return ", ".join([*parts, f"seed {algorithm.seed}"])


def _neighbours(run: Run[Any]) -> str:
    assert run.neighbours is not None
    left_out = run.neighbours.left_out(run.X, run.y.reshape(len(run.X), -1))
    sizes = " to ".join(f"{size:,}" for size in sorted({f(map(len, left_out)) for f in (min, max)}))
    return f"{len(left_out):,} by {type(run.neighbours).__name__}, each scored on {sizes} row(s)"
