"""Means over seeds in the reports' visual language: solid, dashed and dotted lines."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from stablegd.apps.studies.summary import by_seed, standard_error
from stablegd.report import drawing
from stablegd.report.drawing import BLUE, BOUND_COLOURS, GREY


def figure_of(table: pd.DataFrame, *titles: str, rows: int = 1) -> tuple[Figure, list[Axes]]:
    """Return titled panels in `rows` rows, above a line that says what the bars are."""
    figure, axes = drawing.panels(*titles, height=0.5 + 4.1 * rows)
    grid = figure.add_gridspec(rows, len(titles) // rows)
    for place, panel in enumerate(axes):
        panel.set_subplotspec(grid[place])
    figure.supxlabel(
        f"Means over {table['seed'].nunique()} seeds; bars are ± 1 standard error. "
        "Solid: measured. Dashed, or a lone dot: a bound that applies. Dotted: formula only.",
        fontsize=9,
        color=GREY,
    )
    return figure, axes


def measured(
    panel: Axes,
    table: pd.DataFrame,
    x: str,
    y: str,
    label: str = "measured",
    colour: str = BLUE,
    sign: float = 1.0,
) -> None:
    """Draw sign × the mean of y as a solid line, with bars of one standard error."""
    positions, values = by_seed(table, x, y)
    means = sign * values.mean(axis=0)
    if (means <= 0).any():
        means, label = np.where(means > 0, means, np.nan), f"{label} (where above 0)"
    panel.plot(positions, means, "o-", color=colour, lw=2, ms=4, label=label)
    panel.errorbar(positions, means, standard_error(values), fmt="none", color=colour, capsize=3)


def bound(
    panel: Axes,
    table: pd.DataFrame,
    x: str,
    y: str,
    source: str,
    colour: str = BOUND_COLOURS[0],
    sign: float = 1.0,
) -> None:
    """Draw sign × a bound's mean: dashed where it applies with every seed, and dotted elsewhere."""
    positions, values = by_seed(table, x, y)
    means = sign * values.mean(axis=0)
    shown = np.isfinite(means) & (means > 0)
    valid = shown & by_seed(table, x, f"{y}_applies")[1].all(axis=0)
    if valid.any():
        # A point with no neighbour has no line, so it needs a marker.
        alone = valid & ~np.r_[False, valid[:-1]] & ~np.r_[valid[1:], False]
        heights = np.where(valid, means, np.nan)
        panel.plot(positions, heights, "--", color=colour, label=f"bound: {source}")
        panel.plot(positions[alone], means[alone], "o", color=colour, ms=4)
    if (rest := shown & ~valid).any():
        joined = shown & (rest | np.r_[False, rest[:-1]] | np.r_[rest[1:], False])
        name = "" if valid.any() else f"formula only: {source}"
        panel.plot(positions, np.where(joined, means, np.nan), ":", color=colour, label=name)


def finish(
    panel: Axes, positions: "pd.Series[float]", x_label: str, y_label: str, x_scale: str = "log"
) -> None:
    """Label the axes, tick the settings that were run, and add the legend."""
    ticks = np.unique(positions)
    panel.set_xscale(x_scale)
    panel.set_xticks(ticks, [f"{tick:,g}" for tick in ticks])
    panel.xaxis.set_minor_locator(NullLocator())
    if any(np.isfinite(line.get_xydata()).all(axis=1).any() for line in panel.lines):
        panel.set_yscale("log")
        low, high = panel.get_ylim()
        if high > 1e4 * low:
            panel.yaxis.set_minor_locator(NullLocator())
    panel.set(xlabel=x_label, ylabel=y_label)
    drawing.legend_below(panel)
