"""The monitor's table as a figure."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from stablegd.report.drawing import BLUE, BOUND_COLOURS, GREY, SKY, STYLES, dress

_TITLES = (
    "Loss on the probe rows (measured)",
    "Learning rate η",
    "Largest eigenvalue λmax (measured)",
    "Stability margin η·λmax, preconditioned (measured)",
    "Smallest eigenvalue λmin (measured)",
    "Growth that λmin allows so far (estimated)",
)


def draw(table: pd.DataFrame) -> Figure:
    """Draw the loss, each eigenvalue, the step, its margin and the growth, against the step."""
    figure = Figure(figsize=(9.6, 8), layout="constrained")
    panels = list(figure.subplots(3, 2, sharex=True).flat)
    for panel, title in zip(panels, _TITLES, strict=True):
        dress(panel, title)
    loss, rate, largest, margin, smallest, growth = panels
    # A diverging run spans hundreds of decades, which would flatten what led up to it.
    shown = table.where(table.select_dtypes(float).abs() < 1e100)
    steps = table["step"]
    loss.plot(steps, shown["loss"], ".-", color=BLUE)
    rate.plot(steps, shown["learning_rate"], ".-", color=SKY)
    for panel, column in [(largest, "largest"), (smallest, "smallest"), (margin, "margin")]:
        panel.plot(steps, shown[column], ".-", color=BLUE)
        if (doubtful := ~table[f"{column}_converged"] & table[column].notna()).any():
            points = steps[doubtful], shown[column][doubtful]
            panel.plot(*points, "x", color=BOUND_COLOURS[0], ms=8, label="not converged")
    if table["threshold"].notna().any():
        label = "unstable above this"
        margin.plot(steps, table["threshold"], "--", color=BOUND_COLOURS[0], label=label)
    else:
        margin.plot([], [], " ", label="no margin: the optimiser's rule is not known")
    growth.plot(steps, np.log10(table["estimated_total_growth"]), STYLES["estimated"], color=BLUE)
    growth.set_ylabel("powers of ten")

    for panel, column in [(loss, "loss"), (largest, "largest"), (margin, "margin")]:
        if 0 < 100 * shown[column].min() < shown[column].max():
            panel.set_yscale("log")
    for panel in panels:
        if panel.get_yscale() == "linear":
            panel.axhline(0, color=GREY, lw=0.6)
        if table["diverged"].any():
            first = steps[table["diverged"]].iloc[0]
            panel.axvline(first, color="black", ls=":", label="diverged" if panel is loss else "")
        if panel.get_legend_handles_labels()[0]:
            panel.legend(frameon=False, fontsize=9)
        panel.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
    smallest.set_xlabel("step")
    growth.set_xlabel("step")
    return figure
