"""The figures of an analysis."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from stablegd.apps.analyse.experiment import Analysis, Trial, measured
from stablegd.apps.report import drawing
from stablegd.apps.report.drawing import BLUE, BOUND_COLOURS, GREY, SKY, STYLES
from stablegd.apps.report.words import cite, held_out_phrase, number
from stablegd.base.arrays import Floats
from stablegd.theory.bound import Bound, Quantity


def risks(analysis: Analysis) -> Figure:
    """Training and held-out risk by step, with the baselines and the best step."""
    run, best = analysis.main.run, analysis.best_step
    held_out = measured(run.held_out_risk)
    figure, (panel,) = drawing.panels(_title("Main run", analysis.main))
    label = f"held-out rows ({held_out_phrase(analysis)})"
    panel.plot(held_out, STYLES[analysis.held_out_kind], color=BLUE, lw=2, label=label)
    panel.plot(run.train_risk, color=SKY, lw=2, label="training rows (measured)")
    panel.plot(best, held_out[best], "o", color=BLUE, ms=8, label=f"best step: {best:,}")
    panel.axhline(
        analysis.linear.risk, color="black", lw=1, label="linear model, held out (measured)"
    )
    panel.axhline(
        analysis.constant.risk, color=GREY, lw=1, alpha=0.5, label="constant, held out (measured)"
    )
    panel.set_ylim(bottom=0)
    panel.set_ylabel("risk (mean loss)")
    drawing.step_axis(panel, run.steps, first=0)
    drawing.legend_below(panel, columns=2)
    return figure


def leave_one_out(analysis: Analysis) -> Figure:
    """Four kinds of number for the risk on a left-out row, and the estimate's audit."""
    run, estimate = analysis.main.run, analysis.estimate
    audit, trusted = estimate.audit, estimate.trusted_through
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
    if analysis.held_out_kind == "measured":
        draw(left, measured(run.held_out_risk), "-", BLUE, held_out_phrase(analysis))
    draw(left, estimate.risk[: trusted + 1], "-.", "black", "estimated: leave-one-out")
    if trusted < len(estimate.risk) - 1:
        draw(left, estimate.risk, ":", "black", "estimated, but not trusted", trusted)
    if analysis.certified_risk is not None:
        draw(left, analysis.certified_risk, "--", BOUND_COLOURS[1], "certified: at most this")
    theorems = [b for b in _on(analysis.main, "gap") if "Theorem" in b.source]
    theorem = min(theorems, key=lambda b: (-max(0, b.applies_through), b.curve[1]))
    if np.isfinite(theorem.curve[1]):
        total, last = run.train_risk + theorem.curve, max(0, theorem.applies_through)
        name = f"training risk + {cite(theorem)}"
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


def stability(analysis: Analysis) -> Figure:
    """How far the neighbours move apart in each run, against the bounds on it."""
    figure, axes = drawing.panels(*_both_titles(analysis))
    for panel, (trial, kind) in zip(axes, _both_trials(analysis), strict=True):
        run = trial.run
        drift = analysis.main_stability if trial is analysis.main else run.stability
        if drift is None:
            # No theorem speaks of a whole fold.
            label, values = "squared distance, fold to full run", run.mean_squared_distance
            drawing.against_bounds(panel, label, run.checkpoints, measured(values), [])
        else:
            label = "squared distance, one row changed"
            drawing.against_bounds(
                panel, label, run.checkpoints, drift, _on(trial, "stability"), kind=kind
            )
        drawing.legend_below(panel)
    return figure


def eigenvalues(analysis: Analysis) -> Figure:
    """Both ends of the main run's Hessian spectrum, against their bounds."""
    main, found = analysis.main, analysis.curvatures
    steps = main.run.checkpoints
    figure, (left, right) = drawing.panels(
        "Main run, most negative curvature", "Main run, most positive curvature", height=4.7
    )
    smallest, largest = np.array([(c.smallest, c.largest) for c in found]).T
    drawing.against_bounds(
        left, "−(smallest eigenvalue)", steps, smallest, _on(main, "smallest eigenvalue"), sign=-1
    )
    floors = np.array([-c.lower_bound if c.lower_bound < 0 else np.nan for c in found])
    left.plot(steps[1:], floors[1:], "_", color="black", ms=12, label="bound: neuron by neuron")
    drawing.against_bounds(
        right, "largest eigenvalue", steps, largest, _on(main, "largest eigenvalue")
    )
    unconverged = np.array([not c.converged for c in found]) & (steps > 0)
    for panel, values in ((left, -smallest), (right, largest)):
        if unconverged.any():
            panel.plot(steps[unconverged], values[unconverged], "rx", ms=10, label="not converged")
        drawing.legend_below(panel)
    return figure


def gaps(analysis: Analysis) -> Figure:
    """The measured gap of each run, against the bounds on it."""
    figure, axes = drawing.panels(*_both_titles(analysis), height=5.2)
    for panel, (trial, kind) in zip(axes, _both_trials(analysis), strict=True):
        steps, gap = np.arange(trial.run.steps + 1), measured(trial.run.gap)
        drawing.against_bounds(
            panel, "held-out risk − training risk", steps, gap, _on(trial, "gap"), kind=kind
        )
        _shade_vacuous(panel, trial)
        drawing.legend_below(panel)
    return figure


def error_parts(analysis: Analysis) -> Figure:
    """The test error of a random step in three parts, and the bounds on the whole."""
    figure, (left, right) = drawing.panels(*_both_titles(analysis), height=4.9)
    parts = analysis.main.errors
    for values, name, colour, kind in (
        (parts.test_error, "test error", BLUE, analysis.held_out_kind),
        (parts.approximation, "approximation", GREY, "measured"),
        (parts.optimisation, "optimisation", SKY, "measured"),
        (parts.generalisation, "generalisation", "black", analysis.held_out_kind),
    ):
        left.plot(measured(values), STYLES[kind], color=colour, lw=2, label=f"{name} ({kind})")
    left.set_ylabel("risk, averaged over the steps so far")
    drawing.step_axis(left, analysis.main.run.steps, first=0)
    drawing.legend_below(left, columns=2)
    safe = analysis.safe
    # The few left-out rows can put the measured gap, and so the sum, below 0.
    steps, errors = np.arange(safe.run.steps + 1), measured(safe.errors.test_error)
    limits = _on(safe, "true risk of a random step") + _on(safe, "true risk")
    drawing.against_bounds(right, "test error", steps, errors, limits)
    _shade_vacuous(right, safe)
    drawing.legend_below(right)
    return figure


def oracle(analysis: Analysis) -> Figure:
    """The training risk, under the oracle and its kernel relaxations."""
    figure, axes = drawing.panels(*_both_titles(analysis), height=4.9)
    for panel, trial in zip(axes, (analysis.main, analysis.safe), strict=True):
        risk = trial.run.train_risk
        panel.plot(risk, color=BLUE, lw=2, label="training risk (measured)")
        limits = _on(trial, "training risk") + _on(trial, "oracle")
        for bound, colour, thickness in zip(
            limits, BOUND_COLOURS, (4, 1.5, 1.5, 1.5), strict=False
        ):
            if not np.isfinite(lowest := bound.curve[1:].min()):
                continue
            kind, style = ("bound", "--") if bound.applies else ("formula only", ":")
            beyond = f", over {number(lowest)}" if lowest > risk[0] else ""
            label = f"{kind}: {cite(bound).partition(', ')[2]}{beyond}"
            panel.plot(
                np.minimum(bound.curve, 2 * risk[0]), style, color=colour, lw=thickness, label=label
            )
        panel.set_ylim(0.9 * risk.min(), 1.03 * risk[0])
        panel.set_ylabel("risk")
        drawing.step_axis(panel, trial.run.steps)
        drawing.legend_below(panel)
    return figure


def _shade_vacuous(panel: Axes, trial: Trial) -> None:
    start = trial.run.train_risk[0]
    top, label = max(panel.get_ylim()[1], start), "vacuous: above the untrained risk"
    panel.axhspan(start, top, color="#f1f1f1", zorder=0, label=label)


def _on(trial: Trial, quantity: Quantity) -> list[Bound]:
    return [bound for bound in trial.bounds if bound.quantity == quantity]


def _title(name: str, trial: Trial) -> str:
    return f"{name}, step size {number(trial.run.step_sizes[0])}"


def _both_trials(analysis: Analysis) -> list[tuple[Trial, str]]:
    return [(analysis.main, analysis.held_out_kind), (analysis.safe, "measured")]


def _both_titles(analysis: Analysis) -> tuple[str, str]:
    return _title("Main run", analysis.main), _title("Safe run", analysis.safe)
