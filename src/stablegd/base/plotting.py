"""The look that all figures share. A line's style says which kind of number it shows."""

import os

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from stablegd.base.errors import InputError

# From Okabe and Ito's palette, which colour-blind readers can tell apart.
BLUE, SKY, GREY = "#0072B2", "#56B4E9", "#666666"
BOUND_COLOURS = ("#D55E00", "#009E73", "#CC79A7", "#E69F00", "#000000", "#8C6D31")
STYLES = {"measured": "-", "estimated": "-."}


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
