"""The smallest eigenvalue and its companions, against the width and against the scaling c."""

from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from stablegd.apps.studies import plots, summary
from stablegd.apps.studies.summary import Row, Study, bound_columns, by_name, fit_slope
from stablegd.apps.studies.teacher import Teacher
from stablegd.models.shallow import ShallowConstants
from stablegd.models.three_layer import ThreeLayerNet
from stablegd.models.two_layer import TwoLayerNet
from stablegd.report.drawing import BLUE, BOUND_COLOURS, SKY
from stablegd.runs.run import Run
from stablegd.runs.train import train
from stablegd.spectrum.hessian import curvature
from stablegd.spectrum.tangent import tangent_kernel
from stablegd.theory.bound import Bound
from stablegd.theory.setting import Setting
from stablegd.theory.shallow.bounds import shallow_bounds
from stablegd.theory.weak.complexity import complexity
from stablegd.theory.weak.network_bounds import hessian_bound

_INPUTS, _WIDTH_STEP = 4, 1.0
_EIGENVALUE, _DRIFT = "smallest_eigenvalue", "kernel_drift"
_SOLVER = f"{_EIGENVALUE}_converged", "the smallest eigenvalue"


def _eigenvalue_columns(run: Run[Any], bound: Bound) -> Row:
    found = curvature(run, tolerance=1e-6)
    return {
        f"{_EIGENVALUE}_measured": found.smallest,
        f"{_EIGENVALUE}_converged": found.smallest_converged,
        **bound_columns(f"{_EIGENVALUE}_bound", bound, run.steps),
    }


def _measure_width(width: int, seed: int, rows: int = 100, steps: int = 100) -> list[Row]:
    """Train the first layer, and look at the last step.

    The drift is ‖K̂_T − K̂₀‖op with K̂ = JJᵀ/n. A row's gradient has length at most G and moves by
    at most H·‖W_T − W₀‖, so the drift is at most 2GH·‖W_T − W₀‖ at any width and step. That
    lets all the neurons' changes add up, whereas from a symmetric start their signs cancel.
    """
    X, y = Teacher.random(_INPUTS, seed=seed).sample(rows, seed)
    start = TwoLayerNet.random(_INPUTS, width, seed)
    run = train(start, X, y, step_size=_WIDTH_STEP, steps=steps, checkpoints=[], n_jobs=1)
    drift = (tangent_kernel(run.model, X) - tangent_kernel(start, X)) / rows

    setting = Setting(run)
    lemma = by_name(shallow_bounds(setting))["shallow_smallest_eigenvalue"]
    constants, moved = ShallowConstants.of(start, setting.sample), run.distance_from_start[-1]
    limit = 2 * constants.model_slope * constants.model_curvature * moved
    return [
        {
            "width": width,
            "rows": rows,
            "horizon": _WIDTH_STEP * steps,
            **_eigenvalue_columns(run, lemma),
            f"{_DRIFT}_measured": float(np.linalg.norm(drift, 2)),
            f"{_DRIFT}_bound": limit,
            f"{_DRIFT}_bound_applies": lemma.applies,
            # Both kernels lie between 0 and G²·I.
            f"{_DRIFT}_bound_vacuous": limit > constants.squared_slope,
        }
    ]


def _draw_width(table: pd.DataFrame) -> Figure:
    figure, axes = plots.figure_of(
        table, "Most negative curvature after training", "Drift of the tangent kernel"
    )
    panels = (
        (_EIGENVALUE, -1, "−(smallest eigenvalue)", "R. & Kuzborskij, Lemma 1"),
        (_DRIFT, 1, "spectral norm of the change", "2GH × distance from the start"),
    )
    for panel, (name, sign, label, source) in zip(axes, panels, strict=True):
        slope = fit_slope(table, "width", f"{name}_measured", sign)
        legend = f"measured: slope {slope}, predicted −0.5" if slope else "measured"
        plots.measured(panel, table, "width", f"{name}_measured", legend, sign=sign)
        plots.bound(panel, table, "width", f"{name}_bound", source, sign=sign)
        plots.finish(panel, table["width"], "width", label)
    return figure


def _read_width(table: pd.DataFrame) -> list[str]:
    paragraphs = []
    for name, sign, what, source in (
        (_EIGENVALUE, -1, "−(smallest eigenvalue)", "Richards & Kuzborskij's Lemma 1"),
        (_DRIFT, 1, "The kernel's drift", "The bound 2GH·‖W − W₀‖"),
    ):
        slope = fit_slope(table, "width", f"{name}_measured", sign)
        loose = summary.looseness(source, table, ["width"], f"{name}_measured", f"{name}_bound")
        paragraphs.append(summary.verdict(f"{what} against width", slope, -0.5) + "\n" + loose)
    return paragraphs + summary.unconverged(table, *_SOLVER)


WIDTH = Study(
    [partial(_measure_width, 2**power) for power in range(5, 13)],
    [partial(_measure_width, width, rows=12, steps=8) for width in (8, 16, 32)],
    _draw_width,
    _read_width,
)


_BASE_STEP, _TEST_ROWS = 0.25, 2000
_TINY = {"width": 8, "rows": 12, "steps": 8}
# The predicted slopes take the largest output weight to be constant, so the reading shows it.
_OTHERS = {"max_output": "‖v‖∞", "total_weight": "Total Weight", "test_risk": "Test risk"}
# For each number of layers: its label, the result that bounds it, and the colours of both
_DEPTHS = {
    2: ("two layers", "Theorem 3", BLUE, BOUND_COLOURS[0]),
    3: ("three layers", "Theorem 6", SKY, BOUND_COLOURS[1]),
}


def _measure_scaling(
    layers: int, scaling: float, seed: int, width: int = 128, rows: int = 100, steps: int = 500
) -> list[Row]:
    """Train the first and the last layer, and look at the last step."""
    teacher = Teacher.random(_INPUTS, seed=seed)
    inputs, targets = teacher.sample(rows + _TEST_ROWS, seed)
    X, y = inputs[:rows], targets[:rows]
    start: TwoLayerNet | ThreeLayerNet
    if layers == 2:
        start = TwoLayerNet.random(_INPUTS, width, seed, scaling=scaling, trained="both")
    else:
        start = ThreeLayerNet.random(_INPUTS, width, seed, scaling=scaling)
    step_size = _scaled_step(layers, scaling, width)
    run = train(start, X, y, step_size=step_size, steps=steps, checkpoints=[], n_jobs=1)
    theorem = hessian_bound(Setting(run), layers)
    errors = run.model.predict(inputs[rows:]) - targets[rows:]
    return [
        {
            "layers": layers,
            "scaling": scaling,
            "width": width,
            "rows": rows,
            "step_size": step_size,
            "steps": steps,
            "noise_floor": teacher.noise_variance / 2,
            **_eigenvalue_columns(run, theorem),
            "max_output_measured": float(np.abs(run.model.output).max()),
            "total_weight_measured": complexity(run.model, start).total_weight,
            "train_risk_measured": run.train_risk[-1],
            "test_risk_measured": float(errors @ errors) / (2 * _TEST_ROWS),
        }
    ]


def _scaled_step(layers: int, c: float, width: int) -> float:
    """Grow the step as the curvature falls, or a larger c would only mean less training.

    The starting kernel is of order width^(1 − 2c) with two layers and width^(2 − 4c) with three.
    Past c = ¾ three layers must grow to fit at all, and end with curvature width^(½ − 2c).
    """
    exponent = 2 * c - 1 if layers == 2 else min(4 * c - 2, 2 * c - 0.5)
    return float(_BASE_STEP * width**exponent)


def _draw_scaling(table: pd.DataFrame) -> Figure:
    figure, (left, middle, right) = plots.figure_of(
        table, "Most negative curvature", "Total Weight of w − w₀", "Test risk"
    )
    for layers, (depth, result, own, bound) in _DEPTHS.items():
        part, label = table[table["layers"] == layers], f"{depth}, measured"
        plots.measured(left, part, "scaling", f"{_EIGENVALUE}_measured", label, own, sign=-1)
        source = f"R. & Rabbat, {result}"
        plots.bound(left, part, "scaling", f"{_EIGENVALUE}_bound", source, bound, sign=-1)
        plots.measured(middle, part, "scaling", "total_weight_measured", label, own)
        plots.measured(right, part, "scaling", "test_risk_measured", label, own)
    right.axhline(table["noise_floor"].max(), color="black", lw=1, label="the teacher's, σ²/2")
    labels = "−(smallest eigenvalue)", "Total Weight", "mean loss on fresh rows"
    for panel, label in zip((left, middle, right), labels, strict=True):
        plots.finish(panel, table["scaling"], "scaling, c", label, "linear")
    right.set_yscale("linear")
    return figure


def _read_scaling(table: pd.DataFrame) -> list[str]:
    paragraphs, (low, high) = [], (table["scaling"].min(), table["scaling"].max())
    for layers, (depth, result, _, _) in _DEPTHS.items():
        part, column = table[table["layers"] == layers], f"{_EIGENVALUE}_measured"
        divided = part.assign(divisor=part["width"] ** part["scaling"])
        what = f"{depth.capitalize()}, −(smallest eigenvalue) against width^c"
        source = f"Richards & Rabbat's {result}"
        lines = [
            # Each layer but the first is divided by width^c.
            summary.verdict(what, fit_slope(divided, "divisor", column, -1), 1 - layers),
            summary.looseness(source, part, ["scaling"], column, f"{_EIGENVALUE}_bound"),
        ]
        for name, what in _OTHERS.items():
            values = part.pivot(index="seed", columns="scaling", values=f"{name}_measured")
            first, change = map(summary.mean_phrase, (values[low], values[high] - values[low]))
            lines.append(
                f"{what} is {first} at c = {low:g}. Seed by seed, the change from there to "
                f"c = {high:g} is {change}."
            )
        paragraphs.append("\n".join(lines))
    return paragraphs + summary.unconverged(table, *_SOLVER)


SCALING = Study(
    [partial(_measure_scaling, *case) for case in product(_DEPTHS, (0.5, 0.625, 0.75, 0.875, 1.0))],
    [partial(_measure_scaling, *case, **_TINY) for case in product(_DEPTHS, (0.5, 0.75, 1.0))],
    _draw_scaling,
    _read_scaling,
)
