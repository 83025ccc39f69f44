"""One visual language for all figures: the line's style says which kind of number it shows."""

import io
from collections.abc import Sequence

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, StrMethodFormatter
from numpy.typing import ArrayLike

from stablegd.apps.report.words import cite
from stablegd.theory.bound import Bound

# From Okabe and Ito's palette, which colour-blind readers can tell apart.
BLUE, SKY, GREY = "#0072B2", "#56B4E9", "#666666"
BOUND_COLOURS = ("#D55E00", "#009E73", "#CC79A7", "#E69F00", "#000000", "#8C6D31")
STYLES = {"measured": "-", "estimated": "-."}

# A bound further than this above the measurement leaves the frame, or it would flatten the rest.
_MOST_LOOSENESS = 1e7


def panels(*titles: str, height: float = 4.3) -> tuple[Figure, list[Axes]]:
    """Return a figure with one titled panel for each title, side by side."""
    figure = Figure(figsize=(9.6, height), layout="constrained")
    axes = list(figure.subplots(1, len(titles), squeeze=False)[0])
    for panel, title in zip(axes, titles, strict=True):
        dress(panel, title)
    return figure, axes


def dress(panel: Axes, title: str) -> None:
    """Give a panel its title, grid and frame."""
    panel.set_title(title, loc="left", fontsize=11)
    panel.grid(color="#e6e6e6")
    panel.spines[["top", "right"]].set_visible(False)


def step_axis(panel: Axes, steps: int, first: int = 1) -> None:
    """Show steps on a logarithmic axis, which is linear below step 1 if it starts at 0."""
    if first == 0:
        panel.set_xscale("symlog", linthresh=1, linscale=0.3)
    else:
        panel.set_xscale("log")
    panel.set_xlim(first * 0.9, max(2, steps) * 1.1)
    panel.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    panel.xaxis.set_minor_formatter(NullFormatter())
    panel.set_xlabel("step")


def legend_below(panel: Axes, columns: int = 1) -> None:
    panel.legend(
        loc="upper left", bbox_to_anchor=(0, -0.2), frameon=False, fontsize=9, ncols=columns
    )


def against_bounds(
    panel: Axes,
    label: str,
    steps: ArrayLike,
    values: ArrayLike,
    bounds: Sequence[Bound],
    sign: float = 1.0,
    kind: str = "measured",
) -> None:
    """Draw sign × a measurement or an estimate, under sign × its bounds, on logarithmic axes.

    A bound is dashed where it applies. It is dotted where a hypothesis has failed, since it is then
    only a formula's value.
    """
    steps, values = np.asarray(steps), sign * np.asarray(values)
    shown = (steps > 0) & (values > 0)
    marker = "o" if len(steps) < 20 else None
    name = kind if shown[1:].all() else f"{kind} (where above 0)"
    panel.plot(
        steps[1:],
        np.where(shown, values, np.nan)[1:],
        color=BLUE,
        linestyle=STYLES[kind],
        marker=marker,
        ms=4,
        lw=2,
        label=name,
    )
    levels = values[shown] if shown.any() else np.ones(1)
    low, high = float(levels.min()), float(levels.max())
    ceiling = high * _MOST_LOOSENESS

    for bound, colour in zip(bounds, BOUND_COLOURS, strict=False):
        curve = sign * bound.curve
        at = np.flatnonzero(np.isfinite(curve) & (curve > 0))
        at = at[at > 0]
        if not len(at) or curve[at].min() > ceiling:
            continue
        heights = np.minimum(curve, ceiling * 1e3)
        valid, rest = at[at <= bound.applies_through], at[at >= bound.applies_through]
        if len(valid):
            dot = "o" if len(valid) == 1 else None
            panel.plot(
                valid,
                heights[valid],
                "--",
                color=colour,
                marker=dot,
                ms=4,
                label=f"bound: {cite(bound)}",
            )
        if len(valid) < len(at):
            name = "" if len(valid) else f"formula only: {cite(bound)}"
            panel.plot(rest, heights[rest], ":", color=colour, label=name)
        low, high = min(low, curve[at].min()), max(high, min(curve[at].max(), ceiling))

    panel.set_ylim(low / 2, high * 2)
    panel.set_yscale("log")
    panel.yaxis.set_minor_formatter(NullFormatter())
    panel.set_ylabel(label)
    step_axis(panel, int(steps[-1]))


def as_svg(figure: Figure) -> bytes:
    """Render a figure so that the same figure gives the same bytes."""
    buffer = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": "stablegd"}):
        figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return buffer.getvalue()
