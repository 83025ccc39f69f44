"""`bounds`: every result of both papers on one run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stablegd.base.arrays import Floats
from stablegd.base.errors import InputError
from stablegd.models.protocol import Model
from stablegd.spectrum.hessian import Curvature
from stablegd.theory.bound import Bound
from stablegd.theory.declared import Constants, Declared
from stablegd.theory.setting import Setting
from stablegd.theory.shallow.bounds import shallow_bounds, shallow_risk_bounds
from stablegd.theory.shallow.kernel_bounds import kernel_bounds
from stablegd.theory.weak.bounds import optimisation_bounds, weak_convexity_bounds
from stablegd.theory.weak.network_bounds import network_bounds
from stablegd.training.trajectory import Trajectory, require_run

_GROUPS = (
    shallow_bounds,
    shallow_risk_bounds,
    kernel_bounds,
    weak_convexity_bounds,
    optimisation_bounds,
    network_bounds,
)


def bounds(
    run: Trajectory[Any],
    *,
    max_input_norm: float | None = None,
    max_target: float | None = None,
    comparator: Model | None = None,
    noise_variance: float | None = None,
    constants: Constants | None = None,
    nonconvexity: Callable[[Floats], float] | None = None,
    curvatures: Sequence[Curvature] | None = None,
) -> list[Bound]:
    """Evaluate each result at every step of a run, and check its hypotheses.

    A result is returned also where it does not apply, so that it can say why. The constants must
    hold for the whole population. Where one is not declared, the sample's maximum stands in and the
    hypothesis is marked as assumed.

    Args:
        run: A run from `train`. The results apply only to plain descent.
        max_input_norm: Cx, a bound on ‖x‖ for every possible row.
        max_target: Cy, a bound on |y| for every possible row.
        comparator: The run's model at other parameters, as one more point to compare descent with.
        noise_variance: σ², if the targets are the comparator's predictions plus noise. It adds the
            bound on the excess risk.
        constants: Your own L, β, ρ and ε, with which the general theorems cover any model and loss.
        nonconvexity: G, with uᵀ∇²R·u ≥ −G(u). It adds Richards & Rabbat's Lemma 4.
        curvatures: `curvature_along(run)`. With `constants`, it gives Theorem 1 its ε_s, and fails
            a declared β, ρ or ε that it contradicts.

    Returns:
        One `Bound` for each result, under a name of its own.
    """
    require_run(run)
    declared = Declared(
        max_input_norm, max_target, comparator, noise_variance, constants, nonconvexity, curvatures
    )
    if comparator is None and noise_variance is not None:
        raise InputError("noise_variance needs the teacher network. Pass it as comparator.")
    # Outside its hypotheses a formula may overflow. That is reported as an infinite bound.
    with np.errstate(over="ignore", invalid="ignore"):
        setting = Setting(run, declared)
        _ = setting.comparator  # refuses an unsuitable one, whichever results would use it
        return [bound for group in _GROUPS for bound in group(setting)]
