"""The chain behind Richards & Kuzborskij's risk bound: stability, early stopping and the oracle."""

import math
from functools import partial
from itertools import chain

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from stablegd.apps.studies import plots, summary
from stablegd.apps.studies.summary import Case, Row, Study, bound_columns, by_name, fit_slope
from stablegd.apps.studies.teacher import Teacher
from stablegd.heldout.schemes import ReplaceOne
from stablegd.models.two_layer import TwoLayerNet
from stablegd.report.drawing import BLUE, BOUND_COLOURS, GREY, SKY
from stablegd.runs.train import train
from stablegd.theory.declared import Declared
from stablegd.theory.setting import Setting
from stablegd.theory.shallow.bounds import shallow_bounds, shallow_risk_bounds
from stablegd.theory.shallow.kernel_bounds import kernel_bounds
from stablegd.theory.shallow.oracle import oracle

_STABILITY_INPUTS, _SAFE_STEP = 4, 0.25
# Each quantity's bounds, which `bounds` names with "shallow_", and their places in the paper.
_STABILITY_BOUNDS = {
    "stability": {"stability": "Lemma 4"},
    "gap": {"gap": "Theorem 1", "gap_from_stability": "Lemma 3"},
}
# The powers of n and of ηT in the leading terms of Lemma 4 and Theorem 1.
_PREDICTED = {"stability": (-2, 2), "gap": (-1, 1)}


def _measure_stability(
    n: int, seed: int, width: int = 512, steps: int = 256, neighbours: int = 8
) -> list[Row]:
    """Train on a sample and on neighbours with one row redrawn, and record steps 2, 4, 8 and on."""
    teacher = Teacher.random(_STABILITY_INPUTS, seed=seed)
    X, y = teacher.sample(n + neighbours, seed)
    # The fresh rows come first, so that every n replaces the same rows by the same examples.
    fresh, kept = slice(neighbours), slice(neighbours, None)
    start = TwoLayerNet.random(_STABILITY_INPUTS, width, seed)
    replaced = ReplaceOne(X[fresh], y[fresh])
    run = train(
        start, X[kept], y[kept], "squared", _SAFE_STEP, steps, neighbours=replaced, n_jobs=1
    )
    declared = Declared(teacher.max_input_norm, teacher.max_target)
    found = by_name(shallow_bounds(Setting(run, declared)))
    stabilities, gaps, rows = np.asarray(run.stability), np.asarray(run.gap), []
    for step, stability in zip(run.checkpoints[2:], stabilities[2:], strict=True):
        row: Row = {
            "width": width,
            "rows": n,
            "horizon": _SAFE_STEP * step,
            "stability_measured": stability,
            "gap_measured": gaps[step],
        }
        for name in chain(*_STABILITY_BOUNDS.values()):
            row |= bound_columns(f"{name}_bound", found[f"shallow_{name}"], step)
        rows.append(row)
    return rows


def _stability_slices(table: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the rows at the longest ηT that Theorem 1 covers, and those at the largest n."""
    covered = summary.applying(table, ["horizon"], "gap_bound")
    horizon = table["horizon"].min() if covered.empty else covered["horizon"].max()
    return table[table["horizon"] == horizon], table[table["rows"] == table["rows"].max()]


def _draw_bounds(panel: Axes, table: pd.DataFrame, x: str, results: dict[str, str]) -> None:
    for (name, result), colour in zip(results.items(), BOUND_COLOURS, strict=False):
        plots.bound(panel, table, x, f"{name}_bound", f"R. & Kuzborskij, {result}", colour)


def _draw_stability(table: pd.DataFrame) -> Figure:
    by_rows, by_horizon = _stability_slices(table)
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
            _draw_bounds(panel, part, x, _STABILITY_BOUNDS[name])
            plots.finish(panel, part[x], x_label, label)
    return figure


def _read_stability(table: pd.DataFrame) -> list[str]:
    by_rows, by_horizon = _stability_slices(table)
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
            summary.verdict(f"{what} against {where}", fit_slope(part, x, column), predicted)
            for where, part, x, predicted in fits
        ]
        for bound, result in _STABILITY_BOUNDS[name].items():
            source, keys = f"Richards & Kuzborskij's {result}", ["rows", "horizon"]
            lines.append(summary.looseness(source, table, keys, column, f"{bound}_bound"))
        paragraphs.append("\n".join(lines))
    return paragraphs


STABILITY = Study(
    [partial(_measure_stability, n) for n in (16, 32, 64, 128, 256)],
    [partial(_measure_stability, n, width=32, steps=16, neighbours=4) for n in (8, 16, 32)],
    _draw_stability,
    _read_stability,
)


_INPUTS, _DISTANCE, _NOISE = 8, 0.5, 0.35
# With ηT = √n and these constants, Theorem 1 asks for a width of at most 3.86·n.
_EXPONENT, _WIDTH_PER_ROW = 0.5, 4
# The long run goes to ηT = 32·n. No theorem covers it, so it may take a large step.
_LONG_STEP, _LONG_STEPS_PER_ROW = 8.0, 4
_RUNS = {"stopped": ("stopped at ηT = √n", BLUE), "long": ("trained on to ηT = 32·n", SKY)}


def _measure_consistency(n: int, seed: int, test_rows: int = 1000) -> list[Row]:
    """Train twice from one start, on a teacher at a fixed distance from it.

    The noise has mean 0, so the excess risk is ½·E(f − teacher)², which needs no noisy labels.
    """
    start = TwoLayerNet.random(_INPUTS, _WIDTH_PER_ROW * n, seed)
    teacher = Teacher.near(start, _DISTANCE, seed, noise=_NOISE)
    inputs, targets = teacher.sample(n + test_rows, seed)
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


def _draw_consistency(table: pd.DataFrame) -> Figure:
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


def _read_consistency(table: pd.DataFrame) -> list[str]:
    paragraphs, largest = [], table[table["rows"] == table["rows"].max()]
    predicted = {"stopped": max(_EXPONENT - 1, -_EXPONENT), "long": None}
    for name, (label, _) in _RUNS.items():
        column = f"{name}_excess_risk_measured"
        slope = fit_slope(table, "rows", column)
        paragraphs.append(
            summary.verdict(f"Excess risk against n, {label}", slope, predicted[name])
            + f"\nAt n = {largest['rows'].max():,} it is {summary.mean_phrase(largest[column])}."
        )
    bound = "The bound from Richards & Kuzborskij's Corollary 2"
    columns = "stopped_excess_risk_measured", "stopped_excess_risk_bound"
    return [*paragraphs, summary.looseness(bound, table, ["rows"], *columns)]


CONSISTENCY = Study(
    [partial(_measure_consistency, n) for n in (32, 64, 128, 256, 512)],
    [partial(_measure_consistency, n, test_rows=100) for n in (16, 24, 32)],
    _draw_consistency,
    _read_consistency,
)


# The limit kernel's bound needs a width of order 1/λmin(K)², and λmin(K) ≤ 1/n. So n is tiny.
_ORACLE_ROWS = 4
# Δ and its bounds depend on the run only through ηT, and ask nothing of the step.
_ORACLE_STEP = 1.0
# The bounds by their names in `bounds`.
_ORACLE_BOUNDS = {
    "oracle_by_limit_kernel": "Theorem 2, limit kernel",
    "oracle_by_empirical_kernel": "Theorem 2, empirical kernel",
    "oracle_by_linearisation": "Theorem 2, with a ridge",
}


def _measure_oracle(width: int, steps: tuple[int, ...], seed: int) -> list[Row]:
    """Solve for Δ at each of the steps, which ascend."""
    X, y = Teacher.random(_INPUTS, seed=seed).sample(_ORACLE_ROWS, seed)
    start, last = TwoLayerNet.random(_INPUTS, width, seed), steps[-1]
    run = train(start, X, y, step_size=_ORACLE_STEP, steps=last, checkpoints=steps, n_jobs=1)
    found = by_name(kernel_bounds(Setting(run)))
    rows = []
    for step in steps:
        best = oracle(run, step)
        row: Row = {
            "width": width,
            "rows": _ORACLE_ROWS,
            "horizon": _ORACLE_STEP * step,
            "oracle_measured": best.value,
            "oracle_converged": best.converged,
        }
        for name in _ORACLE_BOUNDS:
            row |= bound_columns(f"{name}_bound", found[name], step)
        rows.append(row)
    return rows


def _oracle_slices(table: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the rows at the largest width, and those at the longest ηT."""
    widest, longest = table["width"].max(), table["horizon"].max()
    return table[table["width"] == widest], table[table["horizon"] == longest]


def _draw_oracle(table: pd.DataFrame) -> Figure:
    figure, axes = plots.figure_of(
        table,
        f"The oracle at width {table['width'].max():,}",
        f"The oracle at ηT = {table['horizon'].max():,g}",
    )
    views = ("horizon", "step size × steps, ηT"), ("width", "width")
    for panel, part, (x, label) in zip(axes, _oracle_slices(table), views, strict=True):
        plots.measured(panel, part, x, "oracle_measured", "Δ, measured by minimising")
        _draw_bounds(panel, part, x, _ORACLE_BOUNDS)
        plots.finish(panel, part[x], label, "training risk + penalty on distance")
    return figure


def _read_oracle(table: pd.DataFrame) -> list[str]:
    widest, _ = _oracle_slices(table)
    late = widest[widest["horizon"] >= widest["horizon"].median()]
    what = f"Δ against ηT, from {late['horizon'].min():g} on, at width {late['width'].max():,}"
    own = fit_slope(late, "horizon", "oracle_by_empirical_kernel_bound")
    there = summary.verdict("The empirical kernel's bound there", own)
    keys, found, looseness = ["width", "horizon"], "oracle_measured", []
    for name, result in _ORACLE_BOUNDS.items():
        source = f"Richards & Kuzborskij's {result},"
        looseness.append(summary.looseness(source, table, keys, found, f"{name}_bound"))
    return [
        summary.verdict(what, fit_slope(late, "horizon", found), -1) + "\n" + there,
        "\n".join(looseness),
        *summary.unconverged(table, "oracle_converged", "the search for Δ"),
    ]


def _oracle_cases(widths: tuple[int, ...], steps: tuple[int, ...]) -> list[Case]:
    narrow = [partial(_measure_oracle, width, steps[-1:]) for width in widths[:-1]]
    return [*narrow, partial(_measure_oracle, widths[-1], steps)]


ORACLE = Study(
    _oracle_cases((32, 128, 512, 2048, 8192, 32768), (1, 4, 16, 64, 256)),
    _oracle_cases((8, 32, 128), (1, 4, 16)),
    _draw_oracle,
    _read_oracle,
)
