"""Excess risk under label noise against the number of rows, with early stopping and without."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from stablegd.apps.report.drawing import BLUE, GREY, SKY
from stablegd.apps.studies import plots
from stablegd.apps.studies.study import Row, Study, bound_columns, by_name
from stablegd.apps.studies.summary import fit_slope, looseness_sentence, mean_phrase, slope_sentence
from stablegd.apps.studies.teacher import Teacher
from stablegd.models.two_layer import TwoLayerNet
from stablegd.theory.declared import Declared
from stablegd.theory.setting import Setting
from stablegd.theory.shallow.risk_bounds import shallow_risk_bounds
from stablegd.training.train import train

_INPUTS, _DISTANCE, _NOISE = 8, 0.5, 0.35
# With ηT = √n and these constants, Theorem 1 asks for a width of at most 3.86·n.
_EXPONENT, _WIDTH_PER_ROW, _SAFE_STEP = 0.5, 4, 0.25
# The long run goes to ηT = 32·n. No theorem covers it, so it may take a large step.
_LONG_STEP, _LONG_STEPS_PER_ROW = 8.0, 4
_RUNS = {"stopped": ("stopped at ηT = √n", BLUE), "long": ("trained on to ηT = 32·n", SKY)}


@dataclass(frozen=True)
class Case:
    rows: int
    test_rows: int = 1000


def measure(case: Case, seed: int) -> list[Row]:
    """Train twice from one start, on a teacher at a fixed distance from it.

    The noise has mean 0, so the excess risk is ½·E(f − teacher)², which needs no noisy labels.
    """
    n = case.rows
    start = TwoLayerNet.random(_INPUTS, _WIDTH_PER_ROW * n, seed)
    teacher = Teacher.near(start, _DISTANCE, seed, noise=_NOISE)
    inputs, targets = teacher.sample(n + case.test_rows, seed)
    X, y, fresh = inputs[:n], targets[:n], inputs[n:]
    truth = teacher.net.predict(fresh)

    def excess_risk(net: TwoLayerNet) -> float:
        return float(np.square(net.predict(fresh) - truth).mean()) / 2

    most = math.ceil(n / _SAFE_STEP)
    stopped = train(start, X, y, "squared", _SAFE_STEP, most, stop_exponent=_EXPONENT, n_jobs=1)
    long = train(
        start, X, y, "squared", _LONG_STEP, _LONG_STEPS_PER_ROW * n, dtype="float32", n_jobs=1
    )

    declared = Declared(
        teacher.max_input_norm, teacher.max_target, teacher.net, teacher.noise_variance
    )
    bound = by_name(shallow_risk_bounds(Setting(stopped, declared)))["shallow_excess_risk"]
    return [
        {
            "rows": n,
            "width": start.width,
            "stopped_horizon": stopped.step_sizes.sum(),
            "long_horizon": long.step_sizes.sum(),
            "noise_floor": teacher.noise_variance / 2,
            "untrained_excess_risk_measured": excess_risk(start),
            "stopped_excess_risk_measured": excess_risk(stopped.model),
            "long_excess_risk_measured": excess_risk(long.model),
            "stopped_train_risk_measured": stopped.train_risk[-1],
            "long_train_risk_measured": long.train_risk[-1],
            **bound_columns("stopped_excess_risk_bound", bound, stopped.steps),
        }
    ]


def draw(table: pd.DataFrame) -> Figure:
    figure, (left, right) = plots.figure_of(table, "Excess risk", "Training risk")
    for name, (label, colour) in _RUNS.items():
        for panel, risk in ((left, "excess_risk"), (right, "train_risk")):
            column = f"{name}_{risk}_measured"
            plots.measured(panel, table, "rows", column, f"{label}, measured", colour)
    plots.measured(
        left, table, "rows", "untrained_excess_risk_measured", "untrained, measured", GREY
    )
    source = "from R. & Kuzborskij, Corollary 2, at ηT = √n"
    plots.bound(left, table, "rows", "stopped_excess_risk_bound", source)
    right.axhline(table["noise_floor"].max(), color="black", lw=1, label="the teacher's, σ²/2")
    plots.finish(left, table["rows"], "rows, n", "true risk − the teacher's")
    plots.finish(right, table["rows"], "rows, n", "mean loss on the training rows")
    return figure


def read(table: pd.DataFrame) -> list[str]:
    paragraphs, largest = [], table[table["rows"] == table["rows"].max()]
    predicted = {"stopped": max(_EXPONENT - 1, -_EXPONENT), "long": None}
    for name, (label, _) in _RUNS.items():
        column = f"{name}_excess_risk_measured"
        slope = fit_slope(table, "rows", column)
        paragraphs.append(
            slope_sentence(f"Excess risk against n, {label}", slope, predicted[name])
            + f"\nAt n = {largest['rows'].max():,} it is {mean_phrase(largest[column])}."
        )
    bound = "The bound from Richards & Kuzborskij's Corollary 2"
    columns = "stopped_excess_risk_measured", "stopped_excess_risk_bound"
    return [*paragraphs, looseness_sentence(bound, table, ["rows"], *columns)]


STUDY = Study(
    [Case(rows) for rows in (32, 64, 128, 256, 512)],
    [Case(rows, test_rows=100) for rows in (16, 24, 32)],
    measure,
    draw,
    read,
)
