"""The oracle Δ against its kernel bounds, by ηT and by width."""

from dataclasses import dataclass

import pandas as pd
from matplotlib.figure import Figure

from stablegd.apps.report.drawing import BOUND_COLOURS
from stablegd.apps.studies import plots
from stablegd.apps.studies.study import Row, Study, bound_columns, by_name
from stablegd.apps.studies.summary import fit_slope, looseness_sentence, slope_sentence, unconverged
from stablegd.apps.studies.teacher import Teacher
from stablegd.models.two_layer import TwoLayerNet
from stablegd.theory.declared import Declared
from stablegd.theory.setting import Setting
from stablegd.theory.shallow.kernel_bounds import kernel_bounds
from stablegd.theory.shallow.oracle import oracle
from stablegd.training.train import train

# The limit kernel's bound needs a width of order 1/λmin(K)², and λmin(K) ≤ 1/n. So n is tiny.
_INPUTS, _ROWS = 8, 4
# Δ and its bounds depend on the run only through ηT, and ask nothing of the step.
_STEP_SIZE = 1.0
_KEYS = ["width", "horizon"]
# The bounds by their names in `bounds`.
_BOUNDS = {
    "oracle_by_limit_kernel": "Theorem 2, limit kernel",
    "oracle_by_empirical_kernel": "Theorem 2, empirical kernel",
    "oracle_by_linearisation": "Theorem 2, with a ridge",
}


@dataclass(frozen=True)
class Case:
    """`steps` lists the steps at which to solve for Δ, in order."""

    width: int
    steps: tuple[int, ...]


def measure(case: Case, seed: int) -> list[Row]:
    X, y = Teacher.random(_INPUTS, seed=seed).sample(_ROWS, seed)
    start, last = TwoLayerNet.random(_INPUTS, case.width, seed), case.steps[-1]
    run = train(start, X, y, step_size=_STEP_SIZE, steps=last, checkpoints=case.steps, n_jobs=1)
    found = by_name(kernel_bounds(Setting(run, Declared())))
    rows = []
    for step in case.steps:
        best = oracle(run, step)
        row: Row = {
            "width": case.width,
            "rows": _ROWS,
            "horizon": _STEP_SIZE * step,
            "oracle_measured": best.value,
            "oracle_converged": best.converged,
        }
        for name in _BOUNDS:
            row |= bound_columns(f"{name}_bound", found[name], step)
        rows.append(row)
    return rows


def _slices(table: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the rows at the largest width, and those at the longest ηT."""
    widest, longest = table["width"].max(), table["horizon"].max()
    return table[table["width"] == widest], table[table["horizon"] == longest]


def draw(table: pd.DataFrame) -> Figure:
    figure, axes = plots.figure_of(
        table,
        f"The oracle at width {table['width'].max():,}",
        f"The oracle at ηT = {table['horizon'].max():,g}",
    )
    views = ("horizon", "step size × steps, ηT"), ("width", "width")
    for panel, part, (x, label) in zip(axes, _slices(table), views, strict=True):
        plots.measured(panel, part, x, "oracle_measured", "Δ, measured by minimising")
        for (name, result), colour in zip(_BOUNDS.items(), BOUND_COLOURS, strict=False):
            plots.bound(panel, part, x, f"{name}_bound", f"R. & Kuzborskij, {result}", colour)
        plots.finish(panel, part[x], label, "training risk + penalty on distance")
    return figure


def read(table: pd.DataFrame) -> list[str]:
    widest, _ = _slices(table)
    late = widest[widest["horizon"] >= widest["horizon"].median()]
    what = f"Δ against ηT, from {late['horizon'].min():g} on, at width {late['width'].max():,}"
    own = fit_slope(late, "horizon", "oracle_by_empirical_kernel_bound")
    looseness = [
        looseness_sentence(
            f"Richards & Kuzborskij's {result},", table, _KEYS, "oracle_measured", f"{name}_bound"
        )
        for name, result in _BOUNDS.items()
    ]
    return [
        slope_sentence(what, fit_slope(late, "horizon", "oracle_measured"), -1)
        + "\n"
        + slope_sentence("The empirical kernel's bound there", own),
        "\n".join(looseness),
        *unconverged(table, "oracle_converged", "the search for Δ"),
    ]


def _cases(widths: tuple[int, ...], steps: tuple[int, ...]) -> list[Case]:
    return [Case(width, steps if width == widths[-1] else steps[-1:]) for width in widths]


STUDY = Study(
    _cases((32, 128, 512, 2048, 8192, 32768), (1, 4, 16, 64, 256)),
    _cases((8, 32, 128), (1, 4, 16)),
    measure,
    draw,
    read,
)
