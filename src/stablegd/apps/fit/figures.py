"""How a fit's numbers are shown: its figures, and values beside their errors.

No figure holds the user's text, which the page sets as HTML.
"""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from stablegd.apps.fit.diagnostics import LEVEL, Bin
from stablegd.apps.report import drawing
from stablegd.apps.report.words import number
from stablegd.base.arrays import Floats, Indices
from stablegd.base.plotting import BLUE, BOUND_COLOURS, GREY, SKY
from stablegd.estimators.predictor import SearchResult

# More points than this are drawn as a picture, which keeps the page small.
_MOST_SHAPES = 1500
# On a linear axis, a risk that falls by more than this factor would lie along the bottom.
_LOGARITHMIC_FALL = 20


def risks(search: SearchResult, linear: float, constant: float, folds: str) -> Figure:
    """Training and held-out risk by step, with the baselines and the step that was kept."""
    best = search.best.best_step
    figure, (panel,) = drawing.panels("Risk by step")
    label = f"held-out rows (measured by {folds})"
    panel.plot(search.held_out_risk, color=BLUE, lw=2, label=label)
    panel.plot(search.train_risk, color=SKY, lw=2, label="training rows (measured)")
    panel.plot(
        best, search.held_out_risk[best], "o", color=BLUE, ms=8, label=f"kept: step {best:,}"
    )
    panel.axhline(linear, color="black", lw=1, label="linear model, held out (measured)")
    panel.axhline(constant, color=GREY, lw=1, alpha=0.5, label="constant, held out (measured)")
    # Overfitting can run far above the start, which would flatten the part that matters.
    start = max(search.held_out_risk[0], constant)
    lowest = search.held_out_risk[best]
    if 0 < _LOGARITHMIC_FALL * lowest < start:
        panel.set_yscale("log")
        panel.set_ylim(lowest / 10, 2 * start)
    else:
        panel.set_ylim(0, min(1.05 * panel.get_ylim()[1], 2 * start))
    panel.set_ylabel("risk (mean loss)")
    drawing.step_axis(panel, len(search.train_risk) - 1, first=0)
    drawing.legend_below(panel, columns=2)
    return figure


def predicted_against_given(
    given: Floats, predicted: Floats, half_width: float, suspects: Indices
) -> Figure:
    """Each row's held-out prediction against its given value, and the error against the first."""
    figure, (left, right) = drawing.panels(
        "Predicted against actual", "Error by prediction", height=5.2
    )
    _scatter(left, given, predicted, suspects)
    ends = [min(given.min(), predicted.min()), max(given.max(), predicted.max())]
    left.plot(ends, ends, color="black", lw=1, label="a perfect prediction")
    left.set(xlabel="given value", ylabel="held-out prediction")

    _scatter(right, predicted, given - predicted, suspects)
    label = f"holds {LEVEL:.0%} of the rows"
    right.axhspan(-half_width, half_width, color=SKY, alpha=0.2, lw=0, label=label)
    right.axhline(0, color="black", lw=1)
    right.set(xlabel="held-out prediction", ylabel="given value − prediction")
    for panel in (left, right):
        panel.locator_params(nbins=6)
        drawing.legend_below(panel)
    return figure


def reliability(bins: Sequence[Bin]) -> Figure:
    """How often a class was the given one, against the probability that it was given."""
    figure, (left, right) = drawing.panels("Reliability", "Rows behind each point", height=4.6)
    claimed, shares = np.array([(b.claimed, b.share) for b in bins]).T
    errors = np.abs(np.array([b.share_range for b in bins]).T - shares)
    left.plot([0, 1], [0, 1], color="black", lw=1, label="perfect calibration")
    label = "measured, with an estimated 95% range"
    left.errorbar(claimed, shares, errors, fmt="o", color=BLUE, capsize=3, label=label)
    left.set(ylabel="share that came true", ylim=(-0.03, 1.03))
    left.yaxis.set_major_formatter(PercentFormatter(1))
    drawing.legend_below(left)

    middles, width = [(b.low + b.high) / 2 for b in bins], bins[0].high - bins[0].low
    right.bar_label(right.bar(middles, [b.rows for b in bins], 0.9 * width, color=SKY, zorder=2))
    right.set_ylabel("rows")
    right.margins(y=0.1)
    for panel in (left, right):
        panel.set(xlabel="held-out probability", xlim=(-0.03, 1.03))
        panel.xaxis.set_major_formatter(PercentFormatter(1))
    return figure


def _scatter(panel: Axes, across: Floats, up: Floats, suspects: Indices) -> None:
    many = len(across) > _MOST_SHAPES
    size, alpha = (3, 0.35) if many else (4, 0.55)
    label = "a held-out row (measured)"
    panel.plot(
        across, up, "o", color=BLUE, ms=size, mew=0, alpha=alpha, rasterized=many, label=label
    )
    label = f"the {len(suspects)} most suspect"
    panel.plot(
        across[suspects], up[suspects], "o", color=BOUND_COLOURS[0], ms=8, mfc="none", label=label
    )


def plus_minus(value: float, spread: float) -> str:
    """Write a value and its spread to the same decimal place."""
    if not spread or not 1e-4 <= max(abs(value), spread) < 1e7:
        return f"{number(value)} ± {number(spread)}"
    return f"{beside(value, spread)} ± {beside(spread, spread)}"


def beside(value: float, error: float) -> str:
    """Write a value to the second digit of an error, so that differences of that size show."""
    if not error:
        return f"{value:.6g}"
    places = 1 - math.floor(math.log10(error))
    if -9 <= places <= 9:
        return f"{round(value, places) + 0.0:,.{max(0, places)}f}"
    digits = places + math.floor(math.log10(max(abs(value), error)))
    return f"{value:.{min(15, digits)}e}"
