"""A run's charts, for its report and for `Run.plot`."""

from typing import Any

import numpy as np
import pandas as pd

from stablegd.report.charts import Axis, Chart
from stablegd.report.figures import risks_by_step
from stablegd.runs.tables import PLACES, risk_table
from stablegd.training.trajectory import Trajectory

_LINES = {
    "neighbours": ("rows left out", ""),
    "seed": ("control: another seed", "colour0"),
    "rounding": ("control: one rounding unit", "grey"),
}


def charts(run: Trajectory[Any], stability: pd.DataFrame) -> list[Chart]:
    """Return the risks, and the distances in outputs and in weights where there are any."""
    found = [risks_by_step(risk_table(run), run.best_step)]
    # A logarithmic axis has no place for 0, where every run starts.
    shown = stability.where(np.isfinite(stability) & (stability > 0))[stability["step"] > 0]
    for place in PLACES:
        if np.isnan(values := shown.filter(like=place).to_numpy()).all():
            continue
        low, high = np.nanmin(values) / 2, np.nanmax(values)
        up = Axis.logarithmic("distance from the full run", low, high)
        chart = Chart(f"Change in the {place} (measured)", found[0].across, up)
        for change, (label, style) in _LINES.items():
            if len(line := shown[["step", f"{place}_{change}"]].dropna()):
                steps, distances = line.to_numpy().T
                chart.line(steps, distances, style, label)
                chart.dots(steps, distances, f"small {style}")
        found.append(chart)
    return found
