"""Replace-one stability and the generalisation gap, against the number of rows and against ηT."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from stablegd.apps.report.drawing import BOUND_COLOURS
from stablegd.apps.studies import plots
from stablegd.apps.studies.study import Row, Study, bound_columns, by_name
from stablegd.apps.studies.summary import applying, fit_slope, looseness_sentence, slope_sentence
from stablegd.apps.studies.teacher import Teacher
from stablegd.models.two_layer import TwoLayerNet
from stablegd.theory.declared import Declared
from stablegd.theory.setting import Setting
from stablegd.theory.shallow.gap_bounds import shallow_bounds
from stablegd.training.neighbours import ReplaceOne
from stablegd.training.train import train

_INPUTS, _STEP_SIZE = 4, 0.25
_KEYS = ["rows", "horizon"]
# Each bound's column, with what it bounds, its name in `bounds` and its place in the paper.
_BOUNDS = {
    "stability_bound": ("stability", "shallow_stability", "Lemma 4"),
    "gap_bound": ("gap", "shallow_gap", "Theorem 1"),
    "gap_from_stability_bound": ("gap", "shallow_gap_from_stability", "Lemma 3"),
}
# The powers of n and of ηT in the leading terms of Lemma 4 and Theorem 1.
_PREDICTED = {"stability": (-2, 2), "gap": (-1, 1)}


@dataclass(frozen=True)
class Case:
    rows: int
    width: int = 512
    steps: int = 256
    neighbours: int = 8


def measure(case: Case, seed: int) -> list[Row]:
    """Train on a sample and on neighbours with one row redrawn, and record steps 2, 4, 8 and on."""
    teacher = Teacher.random(_INPUTS, seed=seed)
    X, y = teacher.sample(case.rows + case.neighbours, seed)
    # The fresh rows come first, so that every n replaces the same rows by the same examples.
    fresh, kept = slice(case.neighbours), slice(case.neighbours, None)
    run = train(
        TwoLayerNet.random(_INPUTS, case.width, seed),
        X[kept],
        y[kept],
        step_size=_STEP_SIZE,
        steps=case.steps,
        neighbours=ReplaceOne(X[fresh], y[fresh]),
        n_jobs=1,
    )
    declared = Declared(teacher.max_input_norm, teacher.max_target)
    found = by_name(shallow_bounds(Setting(run, declared)))
    stabilities, gaps, rows = np.asarray(run.stability), np.asarray(run.gap), []
    for step, stability in zip(run.checkpoints[2:], stabilities[2:], strict=True):
        row: Row = {
            "width": case.width,
            "rows": case.rows,
            "horizon": _STEP_SIZE * step,
            "stability_measured": stability,
            "gap_measured": gaps[step],
        }
        for column, (_, name, _) in _BOUNDS.items():
            row |= bound_columns(column, found[name], step)
        rows.append(row)
    return rows


def _slices(table: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the rows at the longest ηT that Theorem 1 covers, and those at the largest n."""
    covered = applying(table, ["horizon"], "gap_bound")
    horizon = table["horizon"].min() if covered.empty else covered["horizon"].max()
    return table[table["horizon"] == horizon], table[table["rows"] == table["rows"].max()]


def draw(table: pd.DataFrame) -> Figure:
    by_rows, by_horizon = _slices(table)
    views = (
        (by_rows, "rows", "rows, n", f"at ηT = {by_rows['horizon'].max():g}"),
        (by_horizon, "horizon", "step size × steps, ηT", f"at n = {table['rows'].max():,}"),
    )
    labels = {"stability": "squared distance, one row redrawn", "gap": "true risk − training risk"}
    titles = [f"{name.capitalize()} {view[-1]}" for name in labels for view in views]
    figure, axes = plots.figure_of(table, *titles, rows=2)
    panels = iter(axes)
    for name, label in labels.items():
        for (part, x, x_label, _), panel in zip(views, panels, strict=False):
            plots.measured(panel, part, x, f"{name}_measured")
            own = [(column, entry[2]) for column, entry in _BOUNDS.items() if entry[0] == name]
            for (column, result), colour in zip(own, BOUND_COLOURS, strict=False):
                plots.bound(panel, part, x, column, f"R. & Kuzborskij, {result}", colour)
            plots.finish(panel, part[x], x_label, label)
    return figure


def read(table: pd.DataFrame) -> list[str]:
    by_rows, by_horizon = _slices(table)
    horizon, paragraphs = by_rows["horizon"].max(), []
    early = by_horizon[by_horizon["horizon"] <= horizon]
    late = by_horizon[by_horizon["horizon"] >= horizon]
    for name, (in_rows, in_horizon) in _PREDICTED.items():
        what, column = name.capitalize(), f"{name}_measured"
        fits = (
            (f"n, at ηT = {horizon:g}", by_rows, "rows", in_rows),
            (f"ηT, up to {horizon:g}", early, "horizon", in_horizon),
            (f"ηT, from {horizon:g} on", late, "horizon", None),
        )
        lines = [
            slope_sentence(f"{what} against {where}", fit_slope(part, x, column), predicted)
            for where, part, x, predicted in fits
        ]
        lines += [
            looseness_sentence(f"Richards & Kuzborskij's {result}", table, _KEYS, column, bound)
            for bound, (quantity, _, result) in _BOUNDS.items()
            if quantity == name
        ]
        paragraphs.append("\n".join(lines))
    return paragraphs


STUDY = Study(
    [Case(rows) for rows in (16, 32, 64, 128, 256)],
    [Case(rows, width=32, steps=16, neighbours=4) for rows in (8, 16, 32)],
    measure,
    draw,
    read,
)
