"""The charts of held-out predictions, which several pages show."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from stablegd.base.arrays import Floats, Indices
from stablegd.report.charts import Axis, Chart
from stablegd.report.words import number

if TYPE_CHECKING:
    import pandas as pd

_RISKS = {
    "train_risk": ("training rows", "pale"),
    "held_out_risk": ("held-out rows", ""),
    "test_risk": ("test rows", "colour1"),
}
_ENTRIES_SHOWN = 4


def risks_by_step(table: pd.DataFrame, best_step: int | None) -> Chart:
    """Each risk in a run's table, with the best step marked."""
    risks, steps = table.filter(list(_RISKS)), table["step"].to_numpy()
    across = Axis.over("step", [0, max(5, steps[-1])])
    chart = Chart("Risk (measured)", across, Axis.over("mean loss", [0, *risks.to_numpy().flat]))
    for name, risk in risks.items():
        label, style = _RISKS[str(name)]
        (chart.line if len(steps) > 1 else chart.dots)(steps, risk.to_numpy(), style, label)
    if best_step is not None:
        lowest = risks["held_out_risk"][steps == best_step]
        chart.dots([best_step], lowest, "", f"best step: {best_step:,}")
    return chart


def predicted_against_given(given: Floats, predicted: Floats, suspects: Indices) -> list[Chart]:
    """Each row's given value, and its error, against its held-out prediction, where it has one."""
    scored, charts = ~np.isnan(predicted), []
    both = np.r_[given[scored], predicted[scored]]
    ends = [predicted[scored].min(), predicted[scored].max()]
    with np.errstate(over="ignore"):
        errors = np.nan_to_num(given - predicted)
    across = Axis.over("held-out prediction", predicted[scored])
    for title, values, up, guide in (
        ("Predicted against actual", given, Axis.over("given value", both), ends),
        ("Error by prediction", errors, Axis.over("given − predicted", [0, *errors]), [0, 0]),
    ):
        chart = Chart(title, across, up)
        chart.dots(predicted[scored], values[scored], "crowd", "a row (measured)")
        chart.dots(predicted[suspects], values[suspects], "marked small", "most suspect")
        chart.line(ends, guide, "guide", "no error")
        charts.append(chart)
    return charts


def reliability(bins: pd.DataFrame) -> Chart:
    """How often a class was the given one, against the probability that it was given."""
    labels = "held-out probability", "share that came true"
    low, high = np.array([*bins["share_range"]]).T
    ends = [min(low.min(), bins["claimed"].min()), max(high.max(), bins["claimed"].max())]
    ends = [0, 1] if ends[1] - ends[0] > 0.6 else ends
    chart = Chart("Reliability", *(Axis.over(label, ends, percent=True) for label in labels))
    chart.line(ends, ends, "guide", "perfect calibration")
    chart.ranges(bins["claimed"], low, high, "pale", "95% range (estimated)")
    chart.dots(bins["claimed"], bins["share"], "", "measured")
    return chart


def decision_curve(table: pd.DataFrame) -> Chart:
    """The net benefit of acting on the model, beside acting on every row and on none."""
    top = max(table["model"].max(), table["treat_all"].max(), 1e-3)
    thresholds, up = table["threshold"].to_numpy(), Axis.over("net benefit", [-top / 5, top])
    chart = Chart("Net benefit (measured)", Axis.over("threshold", thresholds, percent=True), up)
    chart.line(thresholds, table["model"].to_numpy(), "", "where the model says")
    chart.line(thresholds, table["treat_all"].to_numpy(), "pale", "for every row")
    chart.line(thresholds, 0 * thresholds, "guide", "for none")
    return chart


def learning_curve(table: pd.DataFrame) -> Chart:
    """The held-out error against the number of rows that the neighbours trained on."""
    rows, name = table["rows"].to_numpy(), table.attrs["measure"]
    across, up = Axis.over("training rows", [0, *rows]), Axis.over(name, [0, *table["error"]])
    chart = Chart("Learning curve (measured)", across, up)
    chart.line(rows, table["error"].to_numpy(), "")
    chart.dots(rows, table["error"].to_numpy(), "")
    return chart


def cell(value: Any) -> str:
    """Write a target or a prediction shortly. It may have several entries."""
    entries = np.ravel(value)
    shown = [number(e) if entries.dtype.kind == "f" else str(e) for e in entries[:_ENTRIES_SHOWN]]
    return ", ".join(shown + ["…"] * (len(entries) > _ENTRIES_SHOWN))
