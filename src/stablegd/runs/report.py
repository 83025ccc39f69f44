"""One page on a run: where to stop, its error, the suspect rows, its stability, and theory."""

import math
from typing import Any

from stablegd.base.errors import InputError
from stablegd.runs.figures import charts
from stablegd.runs.tables import stability_table
from stablegd.theory.bound import Bound
from stablegd.theory.error_bound import error_bound
from stablegd.theory.evaluate import bounds
from stablegd.training.trajectory import Trajectory


def page_values(run: Trajectory[Any], controls: bool) -> dict[str, Any]:
    """Return what run.html shows."""
    stability, (refusal, results) = stability_table(run, train=controls), _theory(run)
    return {
        "run": run,
        "held": run.held_out,
        "rounded_up": lambda share: f"{math.ceil(1000 * share) / 10:g}%",
        "charts": charts(run, stability),
        "last": stability.iloc[-1].to_dict(),
        "notes": stability.attrs["notes"],
        "refusal": refusal,
        "bounds": results,
        "error_bound": _error_bound(run),
    }


def _theory(run: Trajectory[Any]) -> tuple[str | None, list[Bound]]:
    """Return why theory declines the run, or else its bounds."""
    if extra := run.facts.beyond_plain_descent:
        return f"The theorems cover only plain full-batch descent, and this run uses {extra}.", []
    try:
        return None, bounds(run)
    except InputError as error:
        return str(error), []


def _error_bound(run: Trajectory[Any]) -> Bound | None:
    """There is none without neighbours, or without classes."""
    try:
        return error_bound(run)
    except InputError:
        return None
