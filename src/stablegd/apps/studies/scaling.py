"""The scaling c against the smallest eigenvalue, Total Weight and test risk."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from stablegd.apps.report.drawing import BLUE, BOUND_COLOURS, SKY
from stablegd.apps.studies import plots
from stablegd.apps.studies.study import Row, Study
from stablegd.apps.studies.summary import (
    fit_slope,
    looseness_sentence,
    mean_phrase,
    slope_sentence,
    unconverged,
)
from stablegd.apps.studies.teacher import Teacher
from stablegd.base.arrays import Floats
from stablegd.models.smoothness import top_second_moment
from stablegd.models.three_layer import ThreeLayerNet
from stablegd.models.two_layer import TwoLayerNet
from stablegd.spectrum.hessian import curvature
from stablegd.theory.weak.complexity import complexity
from stablegd.theory.weak.formulas import two_layer_smallest_eigenvalue
from stablegd.theory.weak.network_formulas import three_layer_smallest_eigenvalue
from stablegd.training.train import train

_INPUTS, _BASE_STEP, _TEST_ROWS = 4, 0.25, 2000
_EIGENVALUE = "smallest_eigenvalue"
# The predicted slopes take the largest output weight to be constant, so the reading shows it.
_OTHERS = {"max_output": "‖v‖∞", "total_weight": "Total Weight", "test_risk": "Test risk"}


@dataclass(frozen=True)
class _Depth:
    """`power` is the number of layers that are divided by width^c."""

    label: str
    power: int
    result: str
    colours: tuple[str, str]


_DEPTHS = {
    2: _Depth("two layers", 1, "Theorem 3", (BLUE, BOUND_COLOURS[0])),
    3: _Depth("three layers", 2, "Theorem 6", (SKY, BOUND_COLOURS[1])),
}


@dataclass(frozen=True)
class Case:
    layers: int
    scaling: float
    width: int = 128
    rows: int = 100
    steps: int = 500


def measure(case: Case, seed: int) -> list[Row]:
    """Train the first and the last layer, and look at the last step."""
    teacher = Teacher.random(_INPUTS, seed=seed)
    inputs, targets = teacher.sample(case.rows + _TEST_ROWS, seed)
    X, y = inputs[: case.rows], targets[: case.rows]
    start: TwoLayerNet | ThreeLayerNet
    if case.layers == 2:
        start = TwoLayerNet.random(_INPUTS, case.width, seed, scaling=case.scaling, trained="both")
    else:
        start = ThreeLayerNet.random(_INPUTS, case.width, seed, scaling=case.scaling)
    step_size = _step_size(case)
    run = train(start, X, y, step_size=step_size, steps=case.steps, checkpoints=[], n_jobs=1)
    found = curvature(run.model, X, y, tolerance=1e-6)
    errors = run.model.predict(inputs[case.rows :]) - targets[case.rows :]
    return [
        {
            "layers": case.layers,
            "scaling": case.scaling,
            "width": case.width,
            "rows": case.rows,
            "step_size": step_size,
            "steps": case.steps,
            "noise_floor": teacher.noise_variance / 2,
            f"{_EIGENVALUE}_measured": found.smallest,
            f"{_EIGENVALUE}_converged": found.smallest_converged,
            f"{_EIGENVALUE}_bound": _eigenvalue_bound(run.model, X, run.largest_slope[-1:]),
            # Neither theorem asks anything of the step, the width or the population.
            f"{_EIGENVALUE}_bound_applies": True,
            f"{_EIGENVALUE}_bound_vacuous": False,
            "max_output_measured": float(np.abs(run.model.output).max()),
            "total_weight_measured": complexity(run.model, start).total_weight,
            "train_risk_measured": run.train_risk[-1],
            "test_risk_measured": float(errors @ errors) / (2 * _TEST_ROWS),
        }
    ]


def _step_size(case: Case) -> float:
    """Grow the step as the curvature falls, or a larger c would only mean less training.

    The starting kernel is of order width^(1 − 2c) with two layers and width^(2 − 4c) with three.
    Past c = ¾ three layers must grow to fit at all, and end with curvature width^(½ − 2c).
    """
    c = case.scaling
    exponent = 2 * c - 1 if case.layers == 2 else min(4 * c - 2, 2 * c - 0.5)
    return float(_BASE_STEP * case.width**exponent)


def _eigenvalue_bound(net: TwoLayerNet | ThreeLayerNet, X: Floats, slope: Floats) -> float:
    """Theorem 3 or 6 at these weights. `bounds` would also solve for Theorem 4's minimiser."""
    phi, moment = net.layers.activation, top_second_moment(X)
    largest = np.abs(net.output).max(keepdims=True)
    if isinstance(net, ThreeLayerNet):
        curve = three_layer_smallest_eigenvalue(
            slope,
            largest,
            first_width=net.first_width,
            width=net.width,
            scaling=net.scaling,
            activation=phi,
            second_moment=moment,
            middle_moment=net.middle_moment,
        )
    else:
        curve = two_layer_smallest_eigenvalue(
            slope,
            largest,
            scale=net.layers.scale,
            max_first=phi.max_first,
            max_second=phi.max_second,
            second_moment=moment,
            both=True,
        )
    return float(curve[0])


def draw(table: pd.DataFrame) -> Figure:
    figure, (left, middle, right) = plots.figure_of(
        table, "Most negative curvature", "Total Weight of w − w₀", "Test risk"
    )
    for layers, depth in _DEPTHS.items():
        part, label = table[table["layers"] == layers], f"{depth.label}, measured"
        own, bound = depth.colours
        plots.measured(left, part, "scaling", f"{_EIGENVALUE}_measured", label, own, sign=-1)
        source = f"R. & Rabbat, {depth.result}"
        plots.bound(left, part, "scaling", f"{_EIGENVALUE}_bound", source, bound, sign=-1)
        plots.measured(middle, part, "scaling", "total_weight_measured", label, own)
        plots.measured(right, part, "scaling", "test_risk_measured", label, own)
    right.axhline(table["noise_floor"].max(), color="black", lw=1, label="the teacher's, σ²/2")
    labels = "−(smallest eigenvalue)", "Total Weight", "mean loss on fresh rows"
    for panel, label in zip((left, middle, right), labels, strict=True):
        plots.finish(panel, table["scaling"], "scaling, c", label, "linear")
    right.set_yscale("linear")
    return figure


def read(table: pd.DataFrame) -> list[str]:
    paragraphs, (low, high) = [], (table["scaling"].min(), table["scaling"].max())
    for layers, depth in _DEPTHS.items():
        part, column = table[table["layers"] == layers], f"{_EIGENVALUE}_measured"
        divided = part.assign(divisor=part["width"] ** part["scaling"])
        what = f"{depth.label.capitalize()}, −(smallest eigenvalue) against width^c"
        source = f"Richards & Rabbat's {depth.result}"
        lines = [
            slope_sentence(what, fit_slope(divided, "divisor", column, -1), -depth.power),
            looseness_sentence(source, part, ["scaling"], column, f"{_EIGENVALUE}_bound"),
        ]
        for name, what in _OTHERS.items():
            values = part.pivot(index="seed", columns="scaling", values=f"{name}_measured")
            lines.append(
                f"{what} is {mean_phrase(values[low])} at c = {low:g}. Seed by seed, the change "
                f"from there to c = {high:g} is {mean_phrase(values[high] - values[low])}."
            )
        paragraphs.append("\n".join(lines))
    return paragraphs + unconverged(table, f"{_EIGENVALUE}_converged", "the smallest eigenvalue")


STUDY = Study(
    [Case(layers, scaling) for layers in _DEPTHS for scaling in (0.5, 0.625, 0.75, 0.875, 1.0)],
    [Case(layers, c, width=8, rows=12, steps=8) for layers in _DEPTHS for c in (0.5, 0.75, 1.0)],
    measure,
    draw,
    read,
)
