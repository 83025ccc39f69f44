"""`bounds`: every result of both papers on one run."""

from typing import Any

import numpy as np

from stablegd.descent.run import Run, require_run
from stablegd.theory.bound import Bound
from stablegd.theory.declared import Declared
from stablegd.theory.setting import Setting
from stablegd.theory.shallow.gap_bounds import shallow_bounds
from stablegd.theory.weak.gap_bounds import weak_convexity_bounds
from stablegd.theory.weak.network_bounds import network_bounds


def bounds(
    run: Run[Any], *, max_input_norm: float | None = None, max_target: float | None = None
) -> list[Bound]:
    """Evaluate each result at every step of a run, and check its hypotheses.

    Every result is returned, also where it does not apply, so that it can say why. The constants
    must hold for the whole population. Where one is not declared, the sample's maximum stands in
    and the hypothesis is marked as assumed.

    Args:
        max_input_norm: Cx, a bound on ‖x‖ for every possible row.
        max_target: Cy, a bound on |y| for every possible row.
    """
    require_run(run)
    # Outside its hypotheses a formula may overflow. That is reported as an infinite bound.
    with np.errstate(over="ignore", invalid="ignore"):
        setting = Setting(run, Declared(max_input_norm, max_target))
        return [*shallow_bounds(setting), *weak_convexity_bounds(setting), *network_bounds(setting)]
