"""The charts of an analysis. A line's style says which kind of number it shows."""

from collections.abc import Sequence

import numpy as np

from stablegd.apps.analyse.runs import AnalysedRun
from stablegd.base.arrays import Floats, Indices
from stablegd.report.charts import Axis, Chart
from stablegd.report.words import number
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
_FEW_POINTS = 20


def risks(main: AnalysedRun, linear_risk: float, constant_risk: float) -> list[Chart]:
    """Training and held-out risk by step, with the baselines and the best step."""
    run, held_out, best = main.run, main.held_out, main.held_out.best_step
    top = max(linear_risk, constant_risk, held_out.risk.max(), run.train_risk.max())
    chart = _by_step(_title("Main run", main), run.steps, "risk (mean loss)", 0, top)
    _curve(chart, held_out.risk, held_out.kind, f"held-out rows ({held_out.description})")
    _curve(chart, run.train_risk, "pale", "training rows (measured)")
    chart.dots([best], [held_out.risk[best]], "", f"best step: {best:,}")
    ends = [0, chart.across.high]
    chart.line(ends, [linear_risk] * 2, "guide", "linear model, held out (measured)")
    chart.line(ends, [constant_risk] * 2, "faint", "constant, held out (measured)")
    return [chart]


def leave_one_out(
    main: AnalysedRun, estimate: LeaveOneOutEstimate, certified_risk: Floats | None
) -> list[Chart]:
    """Four kinds of number for the risk on a left-out row, and the estimate's audit."""
    run, audit, trusted = main.run, estimate.audit, estimate.trusted_through
    label, ceiling = "risk on a left-out row", 30 * run.train_risk[0]
    up = Axis.logarithmic(label, max(0.7 * run.train_risk.min(), 1e-6 * ceiling), ceiling)
    left = Chart("Main run, all rows", Axis.steps(run.steps), up)
    _curve(left, run.train_risk, "pale", "measured: training risk")
    if main.held_out.kind == "measured":
        _curve(left, main.held_out.risk, "", main.held_out.description)
    _curve(left, estimate.risk[: trusted + 1], "black estimated", "estimated: leave-one-out")
    if trusted < len(estimate.risk) - 1:
        _curve(left, estimate.risk, "black formula", "estimated, but not trusted", trusted)
    if certified_risk is not None:
        _curve(left, certified_risk, "colour1 bound", "certified: at most this")
    theorems = [b for b in _on(main, "gap") if "Theorem" in b.source]
    theorem = min(theorems, key=lambda b: (-max(0, b.applies_through), b.curve[1]))
    if np.isfinite(theorem.curve[1]):
        total, last = run.train_risk + theorem.curve, max(0, theorem.applies_through)
        name = f"training risk + {_cite(theorem)}"
        if last:
            _curve(left, total[: last + 1], "colour0 bound", f"bound: {name}")
        if last < run.steps:
            _curve(left, total, "colour0 formula", f"formula only: {name}", last)

    top = 1.2 * min(ceiling, audit.measured_risk.max())
    right = _by_step(f"The audit, on {len(audit.rows)} rows", len(estimate.risk) - 1, label, 0, top)
    _curve(right, audit.measured_risk, "", "measured: real left-out runs")
    _curve(right, audit.estimated_risk, "black estimated", "estimated")
    return [left, right]


def stability(main: AnalysedRun, safe: AnalysedRun) -> list[Chart]:
    """How far the neighbours move apart in each run, against the bounds on it."""

    def draw(title: str, one: AnalysedRun) -> Chart:
        steps, held_out = one.run.checkpoints, one.held_out
        if held_out.stability is None:
            # No theorem speaks of a whole fold.
            label = "squared distance, fold to full run"
            return _against_bounds(title, label, steps, held_out.mean_squared_distance, [])
        label, limits = "squared distance, one row changed", _on(one, "stability")
        return _against_bounds(title, label, steps, held_out.stability, limits, held_out.kind)

    return [draw(_title("Main run", main), main), draw(_title("Safe run", safe), safe)]


def eigenvalues(main: AnalysedRun, found: Sequence[Curvature]) -> list[Chart]:
    """Both ends of the main run's Hessian spectrum, against their bounds."""
    steps = main.run.checkpoints
    depths, heights, floors = np.array([(-c.smallest, c.largest, -c.lower_bound) for c in found]).T
    title, limits = "Main run, most negative curvature", _on(main, "smallest eigenvalue")
    left = _against_bounds(title, "−(smallest eigenvalue)", steps, depths, limits, sign=-1)
    if (shown := (steps > 0) & (floors > 0) & np.isfinite(floors)).any():
        left.dots(steps[shown], floors[shown], "black small", "bound: neuron by neuron")
    title, limits = "Main run, most positive curvature", _on(main, "largest eigenvalue")
    right = _against_bounds(title, "largest eigenvalue", steps, heights, limits)
    if (unconverged := np.array([not c.converged for c in found]) & (steps > 0)).any():
        for chart, values in ((left, depths), (right, heights)):
            chart.dots(steps[unconverged], values[unconverged], "marked", "not converged")
    return [left, right]


def gaps(main: AnalysedRun, safe: AnalysedRun) -> list[Chart]:
    """The gap of each run, against the bounds on it."""

    def draw(title: str, one: AnalysedRun) -> Chart:
        label, steps = "held-out risk − training risk", np.arange(one.run.steps + 1)
        gap, kind = one.held_out.gap, one.held_out.kind
        return _shaded(_against_bounds(title, label, steps, gap, _on(one, "gap"), kind), one)

    return [draw(_title("Main run", main), main), draw(_title("Safe run", safe), safe)]


def error_parts(main: AnalysedRun, safe: AnalysedRun) -> list[Chart]:
    """The test error of a random step in three parts, and the bounds on the whole."""
    held_out = main.held_out
    parts = (
        (held_out.test_error, "test error", "", held_out.kind),
        (main.errors.approximation, "approximation", "grey", "measured"),
        (main.errors.optimisation, "optimisation", "pale", "measured"),
        (held_out.generalisation_error, "generalisation", "black", held_out.kind),
    )
    levels = np.ma.masked_invalid([part[0] for part in parts])
    low, high = float(levels.min()), float(levels.max())
    label = "risk, averaged over the steps so far"
    left = _by_step(_title("Main run", main), main.run.steps, label, low, high)
    for values, name, colour, kind in parts:
        _curve(left, values, f"{colour} {kind}", f"{name} ({kind})")
    # The few left-out rows can put the measured gap, and so the sum, below 0.
    steps, errors = np.arange(safe.run.steps + 1), safe.held_out.test_error
    limits = _on(safe, "true risk of a random step") + _on(safe, "true risk")
    right = _against_bounds(_title("Safe run", safe), "test error", steps, errors, limits)
    return [left, _shaded(right, safe)]


def oracle(main: AnalysedRun, safe: AnalysedRun) -> list[Chart]:
    """The training risk, under the oracle and its kernel relaxations."""

    def draw(title: str, one: AnalysedRun) -> Chart:
        risk = one.run.train_risk
        chart = _by_step(title, one.run.steps, "risk", 0.9 * risk.min(), risk[0])
        _curve(chart, risk, "", "training risk (measured)")
        for place, bound in enumerate(_on(one, "training risk") + _on(one, "oracle")):
            if not np.isfinite(lowest := bound.curve[1:].min()):
                continue
            kind, style = ("bound", "bound") if bound.applies else ("formula only", "formula")
            beyond = f", over {number(lowest)}" if lowest > risk[0] else ""
            label = f"{kind}: {_cite(bound).partition(', ')[2]}{beyond}"
            # The first is wider, as the others often lie on it.
            _curve(chart, bound.curve, f"colour{place} {style}{'' if place else ' thick'}", label)
        return chart

    return [draw(_title("Main run", main), main), draw(_title("Safe run", safe), safe)]


def _by_step(title: str, steps: int, label: str, low: float, high: float) -> Chart:
    return Chart(title, Axis.steps(steps), Axis.over(label, [low, high]))


def _curve(chart: Chart, values: Floats, style: str, label: str, first: int = 0) -> None:
    chart.line(np.arange(first, len(values)), values[first:], style, label)


def _against_bounds(
    title: str,
    label: str,
    steps: Indices,
    values: Floats,
    bounds: Sequence[Bound],
    kind: str = "measured",
    sign: float = 1.0,
) -> Chart:
    """Draw a measurement or an estimate under sign × its bounds, on logarithmic axes.

    A bound is dashed where it applies. It is dotted where a hypothesis has failed, since it is then
    only a formula's value.
    """
    shown = (steps > 0) & (values > 0) & np.isfinite(values)
    levels = values[shown] if shown.any() else np.ones(1)
    low, high = float(levels.min()), float(levels.max())
    ceiling, drawn = min(high * _MOST_LOOSENESS, 1e300), []
    for place, bound in enumerate(bounds):
        curve = sign * bound.curve
        at = 1 + np.flatnonzero(np.isfinite(curve[1:]) & (curve[1:] > 0))
        if len(at) and curve[at].min() <= ceiling:
            drawn.append((bound, f"colour{place}", curve, at))
            low, high = min(low, curve[at].min()), max(high, min(curve[at].max(), ceiling))

    chart = Chart(title, Axis.steps(steps[-1], 1), Axis.logarithmic(label, low / 2, high * 2))
    name = kind if shown[1:].all() else f"{kind} (where above 0)"
    chart.line(steps, np.where(shown, values, np.nan), kind, name)
    if len(steps) < _FEW_POINTS:
        chart.dots(steps[shown], values[shown], "")
    for bound, colour, curve, at in drawn:
        valid, rest = at[at <= bound.applies_through], at[at >= bound.applies_through]
        if len(valid) == 1:
            chart.dots(valid, curve[valid], f"{colour} small", f"bound: {_cite(bound)}")
        elif len(valid):
            chart.line(valid, curve[valid], f"{colour} bound", f"bound: {_cite(bound)}")
        if len(valid) < len(at):
            name = "" if len(valid) else f"formula only: {_cite(bound)}"
            chart.line(rest, curve[rest], f"{colour} formula", name)
    return chart


def _cite(bound: Bound) -> str:
    """Shorten a source for a legend: the two papers share their first author."""
    paper, result = bound.source.split(", ")[:2]
    suffix = " (recursion)" if "recursion" in bound.source else _VARIANTS.get(bound.name, "")
    return f"R. & {_AUTHORS[paper]}, {result}{suffix}"


def _shaded(chart: Chart, one: AnalysedRun) -> Chart:
    chart.shade_above(one.run.train_risk[0], "vacuous: above the untrained risk")
    return chart


def _on(one: AnalysedRun, quantity: Quantity) -> list[Bound]:
    return [bound for bound in one.bounds if bound.quantity == quantity]


def _title(name: str, one: AnalysedRun) -> str:
    return f"{name}, learning rate {number(one.run.step_sizes[0])}"
