"""How a fit's numbers are shown: its charts, and values beside their errors."""

import math
from datetime import datetime, timedelta
from typing import Any

import numpy as np
import pandas as pd

from stablegd.apps.fit.effects import Effect
from stablegd.apps.report.charts import Axis, Chart
from stablegd.apps.report.words import number
from stablegd.base.arrays import Floats, Indices
from stablegd.estimators.predictor import SearchResult

# On a linear axis, a risk that falls by more than this factor would lie along the bottom.
_LOGARITHMIC_FALL = 20
# A probability that moves by less than this should look flat.
_LEAST_RANGE = 0.02
_LONGEST_CELL = 24


def risks(search: SearchResult, model: float, constant: float) -> Chart:
    """The leading network's risks by step, with the step that was kept and the model's own risk."""
    best, held_out = search.best.best_step, search.held_out_risk
    steps = np.arange(len(held_out))
    # Overfitting can run far above the start, which would flatten the part that matters.
    start, lowest = max(held_out[0], constant), min(held_out[best], model)
    top, label = min(max(held_out.max(), constant), 2 * start), "risk (measured)"
    up = Axis.over(label, [0, top])
    if 0 < _LOGARITHMIC_FALL * lowest < start:
        up = Axis.logarithmic(label, lowest / 10, top)
    chart = Chart("Risk by step", Axis.steps(steps[-1]), up)
    ends = [0, chart.across.high]
    chart.line(steps, search.train_risk, "pale", "training rows")
    chart.line(steps, held_out, "", "held-out rows")
    chart.dots([best], [held_out[best]], "", f"kept: step {best:,}")
    chart.line(ends, [model] * 2, "guide", "the whole model, held out")
    chart.line(ends, [constant] * 2, "faint", "a constant, held out")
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
    chart = Chart("Reliability", *(Axis.over(label, [0, 1], percent=True) for label in labels))
    low, high = np.array([*bins["share_range"]]).T
    chart.line([0, 1], [0, 1], "guide", "perfect calibration")
    chart.ranges(bins["claimed"], low, high, "pale", "95% range (estimated)")
    chart.dots(bins["claimed"], bins["share"], "", "measured")
    return chart


def effect_curve(effect: Effect, response: str) -> Chart:
    """The mean prediction against a number or a date."""
    name, values = effect.columns[0], effect.values
    across = Axis.over(name, values)
    if effect.kind == "date":
        low, high = values[0], values[-1]
        marks = [low + share * (high - low) for share in (0.1, 0.9)]
        length = 10 if high - low > 3 * 86_400 else 16
        across = Axis(name, across.low, across.high, [(t, date_text(t)[:length]) for t in marks])
    up = Axis.over(response, effect.predictions)
    if effect.label is not None:
        low = min(*effect.predictions, 1 - _LEAST_RANGE)
        up = Axis.over(response, [low, low + _LEAST_RANGE, *effect.predictions], percent=True)
    chart = Chart(name, across, up)
    chart.line(values, effect.predictions, "")
    chart.dots(values, effect.predictions, "small")
    return chart


def date_text(seconds: float) -> str:
    return (datetime(1970, 1, 1) + timedelta(seconds=seconds)).isoformat(" ", "seconds")


def cell_text(cell: Any) -> str:
    """Write an input shortly."""
    if pd.isna(cell):
        return ""
    if isinstance(cell, float | np.floating):
        return f"{cell:.7g}"
    text = str(cell).removesuffix(" 00:00:00")
    return text if len(text) <= _LONGEST_CELL else text[: _LONGEST_CELL - 1] + "…"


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
