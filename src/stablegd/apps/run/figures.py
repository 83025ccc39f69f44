"""A run's curves, side by side or one to a figure, which a narrow page can then stack."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from stablegd.apps.run.tables import PLACES, stability_table
from stablegd.base.plotting import BLUE, BOUND_COLOURS, GREY, SKY, dress, save
from stablegd.training.run import Run

Drawer = Callable[[Axes], None]

_PANEL_INCHES = 4.6, 4.0
_LINES = {
    "neighbours": ("rows left out", BLUE, "o"),
    "seed": ("control: another seed", BOUND_COLOURS[0], "s"),
    "rounding": ("control: one rounding unit", GREY, "^"),
}


def plot(run: Run[Any], path: str | os.PathLike[str] | None) -> Figure:
    """Return `Run.plot`."""
    figure = side_by_side(partial(risks, run), *stability_panels(stability_table(run, train=False)))
    return save(figure, path)


def side_by_side(*drawers: Drawer) -> Figure:
    """Return a figure with one panel for each function."""
    width, height = _PANEL_INCHES
    figure = Figure(figsize=(width * len(drawers), height), layout="constrained")
    for draw, panel in zip(
        drawers, figure.subplots(1, len(drawers), squeeze=False)[0], strict=True
    ):
        draw(panel)
        panel.set_xlabel("step")
        panel.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        panel.legend(loc="upper left", bbox_to_anchor=(0, -0.2), frameon=False, fontsize=9)
    return figure


def risks(run: Run[Any], panel: Axes) -> None:
    """Draw each risk that was measured, and mark the best step."""
    dress(panel, "Risk (measured)")
    steps = run.evaluated_steps
    curves = {
        "training rows": (run.train_risk, SKY),
        "held-out rows": (run.held_out_risk, BLUE),
        "test rows": (run.test_risk, BOUND_COLOURS[1]),
    }
    for label, (risk, colour) in curves.items():
        if risk is not None:
            panel.plot(steps, risk, "-" if run.steps else "o", color=colour, lw=2, label=label)
    if run.held_out_risk is not None and run.best_step is not None:
        label = f"best step: {run.best_step:,}"
        panel.plot(run.best_step, run.held_out_risk.min(), "o", color=BLUE, ms=8, label=label)
    panel.set_ylim(bottom=min(0.0, panel.get_ylim()[0]))
    panel.set_ylabel("mean loss")


def stability_panels(table: pd.DataFrame) -> list[Drawer]:
    """Return a panel for the outputs and one for the weights, where there is a distance to draw."""
    # A logarithmic axis has no place for 0, where every run starts.
    shown = table.where(np.isfinite(table) & (table > 0))[table["step"] > 0]
    drawn = [place for place in PLACES if shown.filter(like=place).notna().to_numpy().any()]
    return [partial(_distances, shown, place) for place in drawn]


def _distances(table: pd.DataFrame, place: str, panel: Axes) -> None:
    dress(panel, f"Change in the {place} (measured)")
    for change, (label, colour, marker) in _LINES.items():
        if (values := table[f"{place}_{change}"]).notna().any():
            panel.plot(table["step"], values, marker=marker, ms=4, color=colour, label=label)
    panel.set_yscale("log")
    panel.set_ylabel("distance from the full run")
