"""The figures of a fit. None holds the user's text, which the page sets as HTML."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from stablegd.apps.fit.assessment import Assessment
from stablegd.apps.fit.calibration import LEVEL
from stablegd.apps.fit.words import neighbours_phrase
from stablegd.apps.report import drawing
from stablegd.apps.report.drawing import BLUE, BOUND_COLOURS, GREY, SKY
from stablegd.base.arrays import Floats

SUSPECTS_SHOWN = 10
# More points than this are drawn as a picture, which keeps the page small.
_MOST_SHAPES = 1500
# On a linear axis, a risk that falls by more than this factor would lie along the bottom.
_LOGARITHMIC_FALL = 20


def risks(assessment: Assessment) -> Figure:
    """Training and held-out risk by step, with the baselines and the step that was kept."""
    learnt, best = assessment.fitted.learnt, assessment.estimator.best_step_
    figure, (panel,) = drawing.panels("Risk by step")
    label = f"held-out rows (measured by {neighbours_phrase(assessment)})"
    panel.plot(learnt.held_out_risk, color=BLUE, lw=2, label=label)
    panel.plot(learnt.train_risk, color=SKY, lw=2, label="training rows (measured)")
    panel.plot(
        best, learnt.held_out_risk[best], "o", color=BLUE, ms=8, label=f"kept: step {best:,}"
    )
    linear, constant = assessment.linear.risk, assessment.constant.risk
    panel.axhline(linear, color="black", lw=1, label="linear model, held out (measured)")
    panel.axhline(constant, color=GREY, lw=1, alpha=0.5, label="constant, held out (measured)")
    # Overfitting can run far above the start, which would flatten the part that matters.
    start = max(learnt.held_out_risk[0], constant)
    lowest = learnt.held_out_risk[best]
    if 0 < _LOGARITHMIC_FALL * lowest < start:
        panel.set_yscale("log")
        panel.set_ylim(lowest / 10, 2 * start)
    else:
        panel.set_ylim(0, min(1.05 * panel.get_ylim()[1], 2 * start))
    panel.set_ylabel("risk (mean loss)")
    drawing.step_axis(panel, len(learnt.train_risk) - 1, first=0)
    drawing.legend_below(panel, columns=2)
    return figure


def predicted_against_given(assessment: Assessment) -> Figure:
    """Each row's held-out prediction against its given value, and the error against the first."""
    given, predicted = (
        np.asarray(assessment.data.y, float),
        assessment.estimator.held_out_predictions_,
    )
    figure, (left, right) = drawing.panels(
        "Predicted against actual", "Error by prediction", height=5.2
    )
    _scatter(left, given, predicted, assessment)
    ends = [min(given.min(), predicted.min()), max(given.max(), predicted.max())]
    left.plot(ends, ends, color="black", lw=1, label="a perfect prediction")
    left.set(xlabel="given value", ylabel="held-out prediction")

    _scatter(right, predicted, given - predicted, assessment)
    reach = assessment.half_width or 0.0
    right.axhspan(-reach, reach, color=SKY, alpha=0.2, lw=0, label=f"holds {LEVEL:.0%} of the rows")
    right.axhline(0, color="black", lw=1)
    right.set(xlabel="held-out prediction", ylabel="given value − prediction")
    for panel in (left, right):
        panel.locator_params(nbins=6)
        drawing.legend_below(panel)
    return figure


def reliability(assessment: Assessment) -> Figure:
    """How often a class was the given one, against the probability that it was given."""
    bins = assessment.calibration
    figure, (left, right) = drawing.panels("Reliability", "Rows behind each point", height=4.6)
    claimed, shares = np.array([(b.claimed, b.share) for b in bins]).T
    reaches = np.abs(np.array([b.share_range for b in bins]).T - shares)
    left.plot([0, 1], [0, 1], color="black", lw=1, label="perfect calibration")
    label = "measured, with an estimated 95% range"
    left.errorbar(claimed, shares, reaches, fmt="o", color=BLUE, capsize=3, label=label)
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


def _scatter(panel: Axes, across: Floats, up: Floats, assessment: Assessment) -> None:
    many, suspects = len(across) > _MOST_SHAPES, assessment.most_suspect(SUSPECTS_SHOWN)
    size, alpha = (3, 0.35) if many else (4, 0.55)
    label = "a held-out row (measured)"
    panel.plot(
        across, up, "o", color=BLUE, ms=size, mew=0, alpha=alpha, rasterized=many, label=label
    )
    label = f"the {len(suspects)} most suspect"
    panel.plot(
        across[suspects], up[suspects], "o", color=BOUND_COLOURS[0], ms=8, mfc="none", label=label
    )
