"""Matplotlib figures, and the look that they share."""

import io
import os
from collections.abc import Sequence

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from stablegd.base.errors import InputError
from stablegd.report.charts import Chart

# From Okabe and Ito's palette, which colour-blind readers can tell apart.
BLUE, SKY, GREY = "#0072B2", "#56B4E9", "#666666"
BOUND_COLOURS = ("#D55E00", "#009E73", "#CC79A7", "#E69F00", "#000000", "#8C6D31")
STYLES = {"measured": "-", "estimated": "-."}
# What chart.css gives these classes
_COLOURS = {"pale": SKY, "grey": GREY} | {f"colour{n}": c for n, c in enumerate(BOUND_COLOURS)}


def dress(panel: Axes, title: str) -> None:
    """Give a panel its title, grid and frame."""
    panel.set_title(title, loc="left", fontsize=11)
    panel.grid(color="#e6e6e6")
    panel.spines[["top", "right"]].set_visible(False)


def save(figure: Figure, path: str | os.PathLike[str] | None) -> Figure:
    """Return the figure, after saving it if there is a path."""
    if path is not None:
        try:
            figure.savefig(path)
        except (OSError, ValueError) as error:
            raise InputError(
                f"The plot cannot be saved as {path} ({error}). Name a .png, .svg or .pdf file in "
                "a folder that exists."
            ) from error
    return figure


def panels(*titles: str, width: float = 9.6, height: float = 4.3) -> tuple[Figure, list[Axes]]:
    """Return a figure with one titled panel for each title, side by side."""
    figure = Figure(figsize=(width, height), layout="constrained")
    axes = list(figure.subplots(1, len(titles), squeeze=False)[0])
    for panel, title in zip(axes, titles, strict=True):
        dress(panel, title)
    return figure, axes


def legend_below(panel: Axes, columns: int = 1) -> None:
    panel.legend(
        loc="upper left", bbox_to_anchor=(0, -0.2), frameon=False, fontsize=9, ncols=columns
    )


def as_svg(figure: Figure) -> bytes:
    """Render a figure so that the same figure gives the same bytes."""
    buffer = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": "stablegd"}):
        figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return buffer.getvalue()


def as_figure(charts: Sequence[Chart]) -> Figure:
    """Draw charts of lines and dots side by side."""
    figure, axes = panels(*(chart.title for chart in charts), width=4.6 * len(charts))
    for chart, panel in zip(charts, axes, strict=True):
        for mark in chart.marks:
            kind, *classes = mark.style.split()
            colour = next((_COLOURS[name] for name in classes if name in _COLOURS), BLUE)
            form, size = "-" if kind == "line" else "o", 4 if "small" in classes else 8
            panel.plot(*np.asarray(mark.points), form, color=colour, ms=size, label=mark.label)
        panel.set(xlabel=chart.across.label, ylabel=chart.up.label, yscale=chart.up.scale)
        panel.set_ylim(bottom=chart.up.low)
        legend_below(panel)
    return figure
