"""Matplotlib figures, and a page that embeds them."""

import io
from base64 import b64encode

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from stablegd.apps.report.page import render_page
from stablegd.base.plotting import dress


def panels(*titles: str, height: float = 4.3) -> tuple[Figure, list[Axes]]:
    """Return a figure with one titled panel for each title, side by side."""
    figure = Figure(figsize=(9.6, height), layout="constrained")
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


def render(template: str, **values: object) -> str:
    """Fill in a template that has figures. None of the user's text enters one."""
    return render_page(template, values, image=_data_address)


def _data_address(figure: Figure) -> str:
    return "data:image/svg+xml;base64," + b64encode(as_svg(figure)).decode()
