"""The smallest eigenvalue and the tangent kernel's drift, against width."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from stablegd.apps.studies import plots
from stablegd.apps.studies.study import Row, Study, bound_columns, by_name
from stablegd.apps.studies.summary import fit_slope, looseness_sentence, slope_sentence, unconverged
from stablegd.apps.studies.teacher import Teacher
from stablegd.models.shallow import ShallowConstants
from stablegd.models.two_layer import TwoLayerNet
from stablegd.spectrum.hessian import curvature
from stablegd.spectrum.tangent import tangent_kernel
from stablegd.theory.declared import Declared
from stablegd.theory.setting import Setting
from stablegd.theory.shallow.gap_bounds import shallow_bounds
from stablegd.training.train import train

_INPUTS, _STEP_SIZE = 4, 1.0
_EIGENVALUE, _DRIFT = "smallest_eigenvalue", "kernel_drift"


@dataclass(frozen=True)
class Case:
    width: int
    rows: int = 100
    steps: int = 100


def measure(case: Case, seed: int) -> list[Row]:
    """Train the first layer, and look at the last step.

    The drift is ‖K̂_T − K̂₀‖op with K̂ = JJᵀ/n. A row's gradient has length at most G and moves by
    at most H·‖W_T − W₀‖, so the drift is at most 2GH·‖W_T − W₀‖ at any width and step.
    """
    X, y = Teacher.random(_INPUTS, seed=seed).sample(case.rows, seed)
    start = TwoLayerNet.random(_INPUTS, case.width, seed)
    run = train(start, X, y, step_size=_STEP_SIZE, steps=case.steps, checkpoints=[], n_jobs=1)
    found = curvature(run.model, X, y, tolerance=1e-6)
    drift = (tangent_kernel(run.model, X) - tangent_kernel(start, X)) / case.rows

    setting = Setting(run, Declared())
    lemma = by_name(shallow_bounds(setting))["shallow_smallest_eigenvalue"]
    constants, moved = ShallowConstants.of(start, setting.sample), run.distance_from_start[-1]
    limit = 2 * constants.model_slope * constants.model_curvature * moved
    return [
        {
            "width": case.width,
            "rows": case.rows,
            "horizon": _STEP_SIZE * case.steps,
            f"{_EIGENVALUE}_measured": found.smallest,
            f"{_EIGENVALUE}_converged": found.smallest_converged,
            **bound_columns(f"{_EIGENVALUE}_bound", lemma, run.steps),
            f"{_DRIFT}_measured": float(np.linalg.norm(drift, 2)),
            f"{_DRIFT}_bound": limit,
            f"{_DRIFT}_bound_applies": lemma.applies,
            # Both kernels lie between 0 and G²·I.
            f"{_DRIFT}_bound_vacuous": limit > constants.squared_slope,
        }
    ]


def draw(table: pd.DataFrame) -> Figure:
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


def read(table: pd.DataFrame) -> list[str]:
    paragraphs = []
    for name, sign, what, source in (
        (_EIGENVALUE, -1, "−(smallest eigenvalue)", "Richards & Kuzborskij's Lemma 1"),
        (_DRIFT, 1, "The kernel's drift", "The bound 2GH·‖W − W₀‖"),
    ):
        slope = fit_slope(table, "width", f"{name}_measured", sign)
        paragraphs.append(
            slope_sentence(f"{what} against width", slope, -0.5)
            + "\n"
            + looseness_sentence(source, table, ["width"], f"{name}_measured", f"{name}_bound")
        )
    return paragraphs + unconverged(table, f"{_EIGENVALUE}_converged", "the smallest eigenvalue")


STUDY = Study(
    [Case(2**power) for power in range(5, 13)],
    [Case(width, rows=12, steps=8) for width in (8, 16, 32)],
    measure,
    draw,
    read,
)
