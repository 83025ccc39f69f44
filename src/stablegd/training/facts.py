"""What is said of a run, in its report and its file. It outlasts the code that trained it."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from stablegd.base.arrays import Floats
from stablegd.base.rows import is_lazy
from stablegd.report.words import number
from stablegd.training.problem import Problem
from stablegd.training.recipe import Recipe


@dataclass(frozen=True, eq=False)
class Facts:
    """The same whether a run was trained here or loaded.

    Attributes:
        described: A line each for the "model", the "loss", the "algorithm" and the "neighbours".
        beyond_plain_descent: What it uses beyond descent on the mean loss, or None if it is known
            to use nothing more.
    """

    described: Mapping[str, str]
    beyond_plain_descent: str | None


def facts_of(recipe: Recipe, step_sizes: Floats) -> Facts:
    problem = recipe.problem
    function = getattr(problem.loss, "function", None)
    function = getattr(function, "func", function)
    loss = getattr(function, "__name__", type(function).__name__)
    model = getattr(problem.start, "network", None) or type(problem.start).__name__
    described = {
        "model": f"{model}, with {problem.start.parameters.size:,} trained parameters in "
        f"{problem.dtype.name}",
        "loss": str(getattr(problem.loss, "name", "custom")) if function is None else loss,
        "algorithm": _algorithm(recipe, step_sizes),
        "neighbours": _neighbours(problem),
    }
    return Facts(described, _beyond_plain_descent(recipe))


def _beyond_plain_descent(recipe: Recipe) -> str | None:
    problem, used = recipe.problem, recipe.algorithm.beyond_plain_descent()
    used += getattr(problem.start, "training_effects", ())
    if is_lazy(problem.X):
        used.append("a Dataset, whose rows may be augmented")
    if recipe.evaluate_every > 1:
        used.append("evaluate_every")
    if problem.weights is not None and np.ptp(problem.weights) > 0:
        used.append("row weights")
    return " and ".join(filter(None, [", ".join(used[:-1]), *used[-1:]])) or None


def _algorithm(recipe: Recipe, sizes: Floats) -> str:
    algorithm, start = recipe.algorithm, recipe.problem.start
    if callable(algorithm.optimizer):
        module = start.as_trained() if hasattr(start, "as_trained") else start.to_torch()  # type: ignore[attr-defined]
        optimizer = algorithm.optimizer(module)
        shown = {k: optimizer.defaults.get(k) for k in ("momentum", "betas", "weight_decay")}
        parts = [type(optimizer).__name__, *(f"{k} {v}" for k, v in shown.items() if v)]
        if len(optimizer.param_groups) > 1:
            parts.append(f"as defaults for {len(optimizer.param_groups)} parameter groups")
        if algorithm.scheduler is not None:
            parts.append(type(algorithm.scheduler(optimizer)).__name__)
    else:
        parts = [repr(algorithm.optimizer)]
    if len(sizes):
        first, last = number(sizes[0]), number(sizes[-1])
        text = first if (sizes == sizes[0]).all() else f"from {first} to {last}"
        if (peak := sizes.max()) > sizes[[0, -1]].max():
            text += f" with a peak of {number(peak)}"
        parts.append(f"{'automatic ' * algorithm.automatic}step size {text}")
    size = algorithm.batch_size
    parts.append("all rows in each step" if size is None else f"batches of {size:,}")
    if algorithm.clip_norm is not None:
        parts.append(f"gradients clipped to {number(algorithm.clip_norm)}")
    return ", ".join([*parts, f"seed {algorithm.seed}"])


def _neighbours(problem: Problem) -> str:
    if (folds := problem.folds) is None:
        return "none"
    sizes = " to ".join(f"{n:,}" for n in sorted({f(map(len, folds.tests)) for f in (min, max)}))
    return f"{len(folds):,} by {type(problem.neighbours).__name__}, each scored on {sizes} row(s)"
