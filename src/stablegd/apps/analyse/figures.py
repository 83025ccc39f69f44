"""The figures of an analysis."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter
from numpy.typing import ArrayLike

from stablegd.apps.analyse.runs import AnalysedRun
from stablegd.apps.report import drawing
from stablegd.apps.report.words import number
from stablegd.base.arrays import Floats
from stablegd.base.plotting import BLUE, BOUND_COLOURS, GREY, SKY, STYLES
from stablegd.spectrum.hessian import Curvature
from stablegd.stability.estimate import LeaveOneOutEstimate
from stablegd.theory.bound import Bound, Quantity

_AUTHORS = {"Richards & Kuzborskij 2021": "Kuzborskij", "Richards & Rabbat 2021": "Rabbat"}
_VARIANTS = {
    "oracle_by_linearisation": " (kernel, with a ridge)",
    "oracle_by_empirical_kernel": " (empirical kernel)",
    "oracle_by_limit_kernel": " (limit kernel)",
    "shallow_optimisation": " (the oracle)",
}
# A bound further than this above the measurement leaves the frame, or it would flatten the rest.
_MOST_LOOSENESS = 1e7


def risks(main: AnalysedRun, linear_risk: float, constant_risk: float) -> Figure:
    """Training and held-out risk by step, with the baselines and the best step."""
    run, best, held_out = main.run, main.held_out.best_step, main.held_out.risk
    figure, (panel,) = drawing.panels(_title("Main run", main))
    label = f"held-out rows ({main.held_out.description})"
    panel.plot(held_out, STYLES[main.held_out.kind], color=BLUE, lw=2, label=label)
    panel.plot(run.train_risk, color=SKY, lw=2, label="training rows (measured)")
    panel.plot(best, held_out[best], "o", color=BLUE, ms=8, label=f"best step: {best:,}")
    panel.axhline(linear_risk, color="black", lw=1, label="linear model, held out (measured)")
    panel.axhline(constant_risk, color=GREY, lw=1, alpha=0.5, label="constant, held out (measured)")
    panel.set_ylim(bottom=0)
    panel.set_ylabel("risk (mean loss)")
    drawing.step_axis(panel, run.steps, first=0)
    drawing.legend_below(panel, columns=2)
    return figure


def leave_one_out(
    main: AnalysedRun, estimate: LeaveOneOutEstimate, certified_risk: Floats | None
) -> Figure:
    """Four kinds of number for the risk on a left-out row, and the estimate's audit."""
    run, audit, trusted = main.run, estimate.audit, estimate.trusted_through
    figure, (left, right) = drawing.panels(
        "Main run, all rows", f"The audit, on {len(audit.rows)} rows", height=5.2
    )
    ceiling = 30 * run.train_risk[0]

    def draw(
        panel: Axes, values: Floats, style: str, colour: str, label: str, first: int = 0
    ) -> None:
        steps, heights = np.arange(len(values)), np.minimum(values, 1e3 * ceiling)
        panel.plot(steps[first:], heights[first:], style, color=colour, lw=2, label=label)

    draw(left, run.train_risk, "-", SKY, "measured: training risk")
    if main.held_out.kind == "measured":
        draw(left, main.held_out.risk, "-", BLUE, main.held_out.description)
    draw(left, estimate.risk[: trusted + 1], "-.", "black", "estimated: leave-one-out")
    if trusted < len(estimate.risk) - 1:
        draw(left, estimate.risk, ":", "black", "estimated, but not trusted", trusted)
    if certified_risk is not None:
        draw(left, certified_risk, "--", BOUND_COLOURS[1], "certified: at most this")
    theorems = [b for b in _on(main, "gap") if "Theorem" in b.source]
    theorem = min(theorems, key=lambda b: (-max(0, b.applies_through), b.curve[1]))
    if np.isfinite(theorem.curve[1]):
        total, last = run.train_risk + theorem.curve, max(0, theorem.applies_through)
        name = f"training risk + {_cite(theorem)}"
        if last:
            draw(left, total[: last + 1], "--", BOUND_COLOURS[0], f"bound: {name}")
        if last < run.steps:
            draw(left, total, ":", BOUND_COLOURS[0], f"formula only: {name}", last)
    left.set_yscale("log")
    left.set_ylim(max(0.7 * run.train_risk.min(), 1e-6 * ceiling), ceiling)
    draw(right, audit.measured_risk, "-", BLUE, "measured: real left-out runs")
    draw(right, audit.estimated_risk, "-.", "black", "estimated")
    right.set_ylim(0, 1.2 * min(ceiling, audit.measured_risk.max()) or 1.0)
    for panel, steps in ((left, run.steps), (right, len(estimate.risk) - 1)):
        panel.set_ylabel("risk on a left-out row")
        drawing.step_axis(panel, steps, first=0)
        drawing.legend_below(panel)
    return figure


def stability(main: AnalysedRun, safe: AnalysedRun) -> Figure:
    """How far the neighbours move apart in each run, against the bounds on it."""
    figure, axes = drawing.panels(*_both_titles(main, safe))
    for panel, one in zip(axes, (main, safe), strict=True):
        steps, held_out = one.run.checkpoints, one.held_out
        if held_out.stability is None:
            # No theorem speaks of a whole fold.
            label = "squared distance, fold to full run"
            _against_bounds(panel, label, steps, held_out.mean_squared_distance, [])
        else:
            label, limits = "squared distance, one row changed", _on(one, "stability")
            _against_bounds(panel, label, steps, held_out.stability, limits, kind=held_out.kind)
        drawing.legend_below(panel)
    return figure


def eigenvalues(main: AnalysedRun, found: Sequence[Curvature]) -> Figure:
    """Both ends of the main run's Hessian spectrum, against their bounds."""
    steps = main.run.checkpoints
    figure, (left, right) = drawing.panels(
        "Main run, most negative curvature", "Main run, most positive curvature", height=4.7
    )
    smallest, largest = np.array([(c.smallest, c.largest) for c in found]).T
    _against_bounds(
        left, "−(smallest eigenvalue)", steps, smallest, _on(main, "smallest eigenvalue"), sign=-1
    )
    floors = np.array([-c.lower_bound if c.lower_bound < 0 else np.nan for c in found])
    left.plot(steps[1:], floors[1:], "_", color="black", ms=12, label="bound: neuron by neuron")
    _against_bounds(right, "largest eigenvalue", steps, largest, _on(main, "largest eigenvalue"))
    unconverged = np.array([not c.converged for c in found]) & (steps > 0)
    for panel, values in ((left, -smallest), (right, largest)):
        if unconverged.any():
            panel.plot(steps[unconverged], values[unconverged], "rx", ms=10, label="not converged")
        drawing.legend_below(panel)
    return figure


def gaps(main: AnalysedRun, safe: AnalysedRun) -> Figure:
    """The gap of each run, against the bounds on it."""
    figure, axes = drawing.panels(*_both_titles(main, safe), height=5.2)
    for panel, one in zip(axes, (main, safe), strict=True):
        label, steps = "held-out risk − training risk", np.arange(one.run.steps + 1)
        gap, kind = one.held_out.gap, one.held_out.kind
        _against_bounds(panel, label, steps, gap, _on(one, "gap"), kind=kind)
        _shade_vacuous(panel, one)
        drawing.legend_below(panel)
    return figure


def error_parts(main: AnalysedRun, safe: AnalysedRun) -> Figure:
    """The test error of a random step in three parts, and the bounds on the whole."""
    figure, (left, right) = drawing.panels(*_both_titles(main, safe), height=4.9)
    held_out = main.held_out
    for values, name, colour, kind in (
        (held_out.test_error, "test error", BLUE, held_out.kind),
        (main.errors.approximation, "approximation", GREY, "measured"),
        (main.errors.optimisation, "optimisation", SKY, "measured"),
        (held_out.generalisation_error, "generalisation", "black", held_out.kind),
    ):
        left.plot(values, STYLES[kind], color=colour, lw=2, label=f"{name} ({kind})")
    left.set_ylabel("risk, averaged over the steps so far")
    drawing.step_axis(left, main.run.steps, first=0)
    drawing.legend_below(left, columns=2)
    # The few left-out rows can put the measured gap, and so the sum, below 0.
    steps, errors = np.arange(safe.run.steps + 1), safe.held_out.test_error
    limits = _on(safe, "true risk of a random step") + _on(safe, "true risk")
    _against_bounds(right, "test error", steps, errors, limits)
    _shade_vacuous(right, safe)
    drawing.legend_below(right)
    return figure


def oracle(main: AnalysedRun, safe: AnalysedRun) -> Figure:
    """The training risk, under the oracle and its kernel relaxations."""
    figure, axes = drawing.panels(*_both_titles(main, safe), height=4.9)
    for panel, one in zip(axes, (main, safe), strict=True):
        risk = one.run.train_risk
        panel.plot(risk, color=BLUE, lw=2, label="training risk (measured)")
        limits = _on(one, "training risk") + _on(one, "oracle")
        for bound, colour, thickness in zip(
            limits, BOUND_COLOURS, (4, 1.5, 1.5, 1.5), strict=False
        ):
            if not np.isfinite(lowest := bound.curve[1:].min()):
                continue
            kind, style = ("bound", "--") if bound.applies else ("formula only", ":")
            beyond = f", over {number(lowest)}" if lowest > risk[0] else ""
            label = f"{kind}: {_cite(bound).partition(', ')[2]}{beyond}"
            panel.plot(
                np.minimum(bound.curve, 2 * risk[0]), style, color=colour, lw=thickness, label=label
            )
        panel.set_ylim(0.9 * risk.min(), 1.03 * risk[0])
        panel.set_ylabel("risk")
        drawing.step_axis(panel, one.run.steps)
        drawing.legend_below(panel)
    return figure


def _against_bounds(
    panel: Axes,
    label: str,
    steps: ArrayLike,
    values: ArrayLike,
    bounds: Sequence[Bound],
    sign: float = 1.0,
    kind: str = "measured",
) -> None:
    """Draw sign × a measurement or an estimate, under sign × its bounds, on logarithmic axes.

    A bound is dashed where it applies. It is dotted where a hypothesis has failed, since it is then
    only a formula's value.
    """
    steps, values = np.asarray(steps), sign * np.asarray(values)
    shown = (steps > 0) & (values > 0)
    marker = "o" if len(steps) < 20 else None
    name = kind if shown[1:].all() else f"{kind} (where above 0)"
    points = steps[1:], np.where(shown, values, np.nan)[1:]
    panel.plot(*points, color=BLUE, linestyle=STYLES[kind], marker=marker, ms=4, lw=2, label=name)
    levels = values[shown] if shown.any() else np.ones(1)
    low, high = float(levels.min()), float(levels.max())
    ceiling = high * _MOST_LOOSENESS

    for bound, colour in zip(bounds, BOUND_COLOURS, strict=False):
        curve = sign * bound.curve
        at = np.flatnonzero(np.isfinite(curve) & (curve > 0))
        at = at[at > 0]
        if not len(at) or curve[at].min() > ceiling:
            continue
        heights = np.minimum(curve, ceiling * 1e3)
        valid, rest = at[at <= bound.applies_through], at[at >= bound.applies_through]
        if len(valid):
            dot, name = "o" if len(valid) == 1 else None, f"bound: {_cite(bound)}"
            panel.plot(valid, heights[valid], "--", color=colour, marker=dot, ms=4, label=name)
        if len(valid) < len(at):
            name = "" if len(valid) else f"formula only: {_cite(bound)}"
            panel.plot(rest, heights[rest], ":", color=colour, label=name)
        low, high = min(low, curve[at].min()), max(high, min(curve[at].max(), ceiling))

    panel.set_ylim(low / 2, high * 2)
    panel.set_yscale("log")
    panel.yaxis.set_minor_formatter(NullFormatter())
    panel.set_ylabel(label)
    drawing.step_axis(panel, int(steps[-1]))


def _cite(bound: Bound) -> str:
    """Shorten a source for a legend: the two papers share their first author."""
    paper, result = bound.source.split(", ")[:2]
    suffix = " (recursion)" if "recursion" in bound.source else _VARIANTS.get(bound.name, "")
    return f"R. & {_AUTHORS[paper]}, {result}{suffix}"


def _shade_vacuous(panel: Axes, one: AnalysedRun) -> None:
    start = one.run.train_risk[0]
    top, label = max(panel.get_ylim()[1], start), "vacuous: above the untrained risk"
    panel.axhspan(start, top, color="#f1f1f1", zorder=0, label=label)


def _on(one: AnalysedRun, quantity: Quantity) -> list[Bound]:
    return [bound for bound in one.bounds if bound.quantity == quantity]


def _title(name: str, one: AnalysedRun) -> str:
    return f"{name}, learning rate {number(one.run.step_sizes[0])}"


def _both_titles(main: AnalysedRun, safe: AnalysedRun) -> tuple[str, str]:
    return _title("Main run", main), _title("Safe run", safe)
