"""The audit of influence scores, as a figure."""

import os
from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure

from stablegd.base.arrays import Floats
from stablegd.report.drawing import BLUE, GREY, dress, save


def plot_audit(
    panels: Mapping[str, tuple[Floats, Floats]], quantity: str, path: str | os.PathLike[str] | None
) -> Figure:
    """Draw measured against estimated changes (tests, rows), in one panel for each title."""
    figure = Figure(figsize=(4.6 * len(panels), 4.2), layout="constrained")
    for panel, (title, (scores, real)) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        dress(panel, title)
        if several := len(scores) > 1:
            # Otherwise the test with the largest loss would hide the others.
            units = np.abs(scores).max(axis=1, keepdims=True)
            scores, real = (x / np.where(units > 0, units, 1) for x in (scores, real))
        panel.axline((0, 0), slope=1, color=GREY, lw=1, label="equal")
        panel.scatter(scores, real, 16, BLUE, alpha=0.6, linewidths=0, label="one row left out")
        panel.set_xlabel("estimated change" + ", over the test's largest" * several)
        panel.set_ylabel(f"measured change in the {quantity}")
        panel.legend(frameon=False, fontsize=9)
    return save(figure, path)
