"""One page on a run: where to stop, its error, the suspect rows, its stability, and theory."""

import math
from contextlib import suppress
from typing import Any

from stablegd.base.errors import InputError
from stablegd.runs.figures import charts
from stablegd.runs.tables import stability_table
from stablegd.theory.error_bound import error_bound
from stablegd.theory.evaluate import bounds
from stablegd.training.trajectory import Trajectory


def page_values(run: Trajectory[Any], controls: bool) -> dict[str, Any]:
    """Return what run.html shows."""
    stability, refusal, results, on_error = stability_table(run, train=controls), None, [], None
    if extra := run.facts.beyond_plain_descent:
        refusal = f"The theorems cover only plain full-batch descent, and this run uses {extra}."
    else:
        try:
            results = bounds(run)
        except InputError as error:
            refusal = str(error)
    with suppress(InputError):  # there is none without neighbours, or without classes
        on_error = error_bound(run)
    return {
        "run": run,
        "held": run.held_out,
        "rounded_up": lambda share: f"{math.ceil(1000 * share) / 10:g}%",
        "charts": charts(run, stability),
        "last": stability.iloc[-1].to_dict(),
        "notes": stability.attrs["notes"],
        "refusal": refusal,
        "bounds": results,
        "error_bound": on_error,
    }
