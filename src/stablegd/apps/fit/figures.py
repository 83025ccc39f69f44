"""How a fit's numbers are shown: its charts, and values beside their errors."""

from datetime import datetime, timedelta
from typing import Any

import numpy as np
import pandas as pd

from stablegd.apps.fit.effects import Effect
from stablegd.estimators.predictor import SearchResult
from stablegd.report.charts import Axis, Chart

# On a linear axis, a risk that falls by more than this factor would lie along the bottom.
_LOGARITHMIC_FALL = 20
# A probability that moves by less than this should look flat.
_LEAST_RANGE = 0.02
_LONGEST_CELL = 24


def risks(search: SearchResult, constant: float) -> Chart:
    """The leading network's own risks by step, with the step that was kept."""
    best, held_out = search.best.best_step, search.held_out_risk
    steps = np.arange(len(held_out))
    # Overfitting can run far above the start, which would flatten the part that matters.
    start, lowest = max(held_out[0], constant), held_out[best]
    top, label = min(max(held_out.max(), constant), 2 * start), "risk (measured)"
    up = Axis.over(label, [0, top])
    if 0 < _LOGARITHMIC_FALL * lowest < start:
        up = Axis.logarithmic(label, lowest / 10, top)
    share = f" ({search.leading.weight:.0%} of the blend)" * (len(search.members) > 1)
    chart = Chart(f"Risk by step of the {search.leading.name}{share}", Axis.steps(steps[-1]), up)
    ends = [0, chart.across.high]
    chart.line(steps, search.train_risk, "pale", "training rows")
    chart.line(steps, held_out, "", "held-out rows")
    chart.dots([best], [held_out[best]], "", f"kept: step {best:,}")
    chart.line(ends, [constant] * 2, "faint", "a constant, held out")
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
