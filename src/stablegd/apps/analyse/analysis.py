"""An `Analysis`, and how it is told: its findings and its files."""

from __future__ import annotations

import math
import os
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from stablegd.apps.analyse import figures
from stablegd.apps.analyse.dataset import AnalysedData
from stablegd.apps.analyse.runs import AnalysedRun
from stablegd.base.arrays import Floats, Indices
from stablegd.heldout.score import Score
from stablegd.report.folder import sheet, summary_json
from stablegd.report.page import render_page
from stablegd.report.results import Makers, write_report
from stablegd.report.words import argument, number, with_range
from stablegd.spectrum.hessian import Curvature
from stablegd.stability.estimate import LeaveOneOutEstimate
from stablegd.theory.bound import Bound


@dataclass(frozen=True, eq=False, repr=False)
class Analysis:
    """What `analyse` found. Printing it shows the findings and the notices.

    Risks are mean losses on the target as trained on, which is `data.target`.

    Attributes:
        data: The encoded `inputs`, the `target` as trained on, and the `features` that were used.
        main: The run that learns. `main.held_out` has its best step, its held-out risk and their
            kind, and `main.bounds` says which theorems apply to it.
        safe: A short run at the theorems' step size, with up to 16 leave-one-out neighbours.
        estimate: The leave-one-out estimate, with its audit. If the held-out risk was measured
            instead, it may cover fewer or more steps than the main run.
        certified_risk: At each step of the main run, a value that the leave-one-out risk cannot
            exceed, or None if there is no certificate.
        no_certificate: Why there is no certificate, or None if there is one.
        curvatures: The Hessian's extreme eigenvalues, measured at the main run's checkpoints.
        network: The held-out `risk` at the best step, and the `error`: the root mean square in
            the target's units, or the share of wrong classes. Their kind is `main.held_out.kind`.
        linear: The same for ridge or logistic regression, measured by folds.
        constant: The same for a constant, measured by folds.
        max_steps: The most steps that the main run was allowed.
        seed: The seed of the start and the folds.
        notices: Sentences on what was filled in or set aside, and on what limits the result.
        source: The table's name in the report. Change it with `dataclasses.replace`.
    """

    data: AnalysedData
    main: AnalysedRun
    safe: AnalysedRun
    estimate: LeaveOneOutEstimate
    certified_risk: Floats | None
    no_certificate: str | None
    curvatures: list[Curvature]
    network: Score
    linear: Score
    constant: Score
    max_steps: int
    seed: int
    notices: list[str]
    source: str = "X"

    @property
    def stop_reason(self) -> Literal["completed", "no improvement"]:
        """Whether the main run took all its steps, or ended as the held-out risk had turned."""
        return "completed" if self.main.run.steps == self.max_steps else "no improvement"

    @property
    def still_falling(self) -> bool:
        """Whether the held-out risk was lowest within the last hundredth of the allowed steps."""
        return self.main.held_out.best_step >= 0.99 * self.max_steps

    @property
    def findings(self) -> list[str]:
        """Three paragraphs: where to stop, what error to expect, and which theorems apply."""
        return [_where_to_stop(self), _error_to_expect(self), _which_theorems(self)]

    def report(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write report.html, summary.json and curves.csv, as `stablegd analyse` does.

        Args:
            folder: It is made if need be. An earlier analysis in it is replaced, once the new one
                is complete.
            overwrite: Whether to replace files that are no analysis's, such as a fit's report.

        Raises:
            InputError: A file cannot be made or written. The message says where the others are.
        """
        write_report(Path(folder), report_files(self), "stablegd analyse", overwrite)

    def __repr__(self) -> str:
        return "\n\n".join([*self.findings, *(f"Note: {notice}" for notice in self.notices)])


def report_files(analysis: Analysis) -> Makers:
    def page() -> str:
        audit = _audit_sentence(analysis.estimate)
        values = {"analysis": analysis, "audit": audit, "figures": figures, "verdict": _verdict}
        return render_page("report.html", values)

    return {
        "summary.json": lambda: summary_json(_summary(analysis)),
        "curves.csv": partial(_curves_csv, analysis),
        "report.html": page,
    }


def _where_to_stop(analysis: Analysis) -> str:
    best, run = analysis.main.held_out.best_step, analysis.main.run
    if analysis.still_falling:
        return (
            f"The error on held-out rows was still falling at the limit of {run.steps:,} steps. "
            f"Step {best:,} is the best so far, and more steps ({argument('steps')}) may lower "
            "it further."
        )
    waited = (
        f"Training ended after {run.steps - best:,} more steps without improvement."
        if analysis.stop_reason == "no improvement"
        else f"It did not improve again by step {run.steps:,}, the last one."
    )
    if best == 0:
        return f"Stop at step 0: training never lowered the error on held-out rows. {waited}"
    return f"Stop at step {best:,}, where the error on held-out rows was lowest. {waited}"


def _error_to_expect(analysis: Analysis) -> str:
    name, classified = analysis.data.target_name, analysis.data.task == "classification"

    def error(score: Score) -> str:
        return f"{score.error:.1%}" if classified else number(score.error)

    ours = with_range(analysis.network.error, analysis.network.range, percent=classified)
    expected = (
        f"Expect about {ours} of new rows to get the wrong {name}"
        if classified
        else f"Expect an error of about {ours} in {name} on new rows"
    )
    measure = "" if classified else "root mean square, "
    constant = "always choosing the commoner class" if classified else "a constant"
    text = (
        f"{expected} ({measure}{analysis.main.held_out.description}). A linear model gets "
        f"{error(analysis.linear)}, and {constant} gets {error(analysis.constant)}. In brackets is "
        "an estimated 95% range for the true error."
    )
    if analysis.network.error >= analysis.linear.error:
        text += " On this table the network is no better than the linear model."
    return text


def _which_theorems(analysis: Analysis) -> str:
    main, safe = analysis.main, analysis.safe
    ratio = main.run.step_sizes[0] / safe.run.step_sizes[0]
    # Lemma 3 starts from a measured stability, so it predicts nothing by itself.
    on_main, on_safe = (
        [b for b in one.bounds if b.quantity == "gap" and "Theorem" in b.source]
        for one in (main, safe)
    )
    if applying := [bound for bound in on_main if bound.applies]:
        tightest = min(applying, key=lambda bound: bound.value)
        return (
            f"{len(applying)} of the papers' bounds on overfitting apply to this run. "
            + _compare(tightest, main, main.run.steps)
        )
    text = "None of the papers' theorems on overfitting covers this whole run"
    text += f": its learning rate is {number(ratio)} times the safe one." if ratio > 1.5 else "."
    useful = [
        (step, -bound.curve[step], index)
        for index, bound in enumerate(on_safe)
        for step in range(1, bound.applies_through + 1)
        if not bound.vacuous_at(step)
    ]
    second = "In a second run, at the safe learning rate,"
    if not useful:
        return f"{text} {second} none gives a useful bound either."
    step, _, index = max(useful)
    return f"{text} {second} they give a useful bound through step {step}. " + _compare(
        on_safe[index], safe, step
    )


def _compare(bound: Bound, one: AnalysedRun, step: int) -> str:
    kind, gap = one.held_out.kind, float(one.held_out.gap[step])
    vacuous = ", which is vacuous" if bound.vacuous_at(step) else ""
    return (
        f"At step {step:,} the tightest ({bound.source}) bounds the gap between true and training "
        f"risk by {number(bound.curve[step])}{vacuous}; the {kind} gap is {number(gap)}."
    )


def _audit_sentence(estimate: LeaveOneOutEstimate) -> str:
    audit, trusted, steps = estimate.audit, estimate.trusted_through, len(estimate.risk) - 1
    verdict = (
        f"It was at most {audit.error.max():.1%} off in {steps:,} steps."
        if trusted == steps
        else f"It was over 10% off after step {trusted:,}, and is not trusted from there on."
    )
    return (
        f"The estimate was audited against {len(audit.rows)} real runs. {verdict} The network's "
        f"kernel, which the estimate takes as fixed, moved by {audit.kernel_drift[-1]:.1%}."
    )


def _verdict(bound: Bound) -> str:
    """Say how far a bound applies to its run."""
    if bound.applies:
        return "applies, but is vacuous" if bound.vacuous else "applies"
    if bound.applies_through > 0:
        vacuous = ", and is vacuous there" if bound.vacuous_at(bound.applies_through) else ""
        return f"applies through step {bound.applies_through:,}{vacuous}"
    return "does not apply"


def _summary(analysis: Analysis) -> dict[str, Any]:
    """Return the findings, the settings and every bound."""
    run, held_out, target = analysis.main.run, analysis.main.held_out, analysis.data.target
    best, error = held_out.best_step, "held_out_rmse" if target.scale else "held_out_error_rate"
    estimate, certified = analysis.estimate, analysis.certified_risk
    return {
        "source": analysis.source,
        "rows": len(run.X),
        "features": analysis.data.features,
        "target": analysis.data.target_name,
        "task": analysis.data.task,
        **({} if target.classes is None else {"classes": list(target.classes)}),
        "best_step": best,
        "steps": run.steps,
        "stop_reason": analysis.stop_reason,
        "still_falling": analysis.still_falling,
        "train_risk": run.train_risk[best],
        "held_out_risk": held_out.risk[best],
        "held_out_kind": held_out.kind,
        error: analysis.network.error,
        f"{error}_range": analysis.network.range,
        "baselines": {
            name: {"kind": "measured", "held_out_risk": score.risk, error: score.error}
            for name, score in (("linear", analysis.linear), ("constant", analysis.constant))
        },
        "estimate": {
            "kind": "estimated",
            "steps": len(estimate.risk) - 1,
            "trusted_through": estimate.trusted_through,
            "audited_rows": len(estimate.audit.rows),
            "largest_audit_error": estimate.audit.error.max(),
            "kernel_drift": estimate.audit.kernel_drift[-1],
        },
        "certificate": None
        if certified is None
        else {"kind": "certified", "best_step": certified.argmin(), "risk": certified.min()},
        "findings": analysis.findings,
        "notices": analysis.notices,
        "settings": {
            "width": run.start.width,
            "scaling": run.start.scaling,
            "activation": run.start.activation,
            "loss": run.loss.name,
            "trained": run.start.trained,
            "step_size": run.step_sizes[0],
            "steps": analysis.max_steps,
            "neighbours": held_out.neighbours,
            "seed": analysis.seed,
        },
        "curvature": [
            {"kind": "measured", "step": step}
            | {name: value for name, value in asdict(curvature).items() if value is not None}
            for step, curvature in zip(run.checkpoints, analysis.curvatures, strict=True)
        ],
        "bounds": _bounds(analysis.main),
        "safe_run": {
            "step_size": analysis.safe.run.step_sizes[0],
            "steps": analysis.safe.run.steps,
            "neighbours": len(analysis.safe.held_out.predictions),
            "bounds": _bounds(analysis.safe),
        },
    }


def _bounds(one: AnalysedRun) -> list[dict[str, Any]]:
    keys = "name", "source", "quantity", "side", "value", "applies", "applies_through", "vacuous"
    return [
        {"kind": "bound", **{key: getattr(bound, key) for key in keys}}
        | {"constants": dict(bound.constants), "hypotheses": list(map(asdict, bound.hypotheses))}
        for bound in one.bounds
    ]


def _curves_csv(analysis: Analysis) -> str:
    """Return one line per step. A cell is empty where nothing was measured or no bound applies."""
    main, entries = analysis.main.run, analysis.main.run.steps + 1
    columns: dict[str, list[str]] = {"step": [str(step) for step in range(entries)]}

    def add(name: str, values: ArrayLike | None, steps: Indices | None = None) -> None:
        filled = np.full(entries, np.nan)
        if values is not None:
            numbers = np.asarray(values, dtype=float)[:entries]
            filled[np.arange(len(numbers)) if steps is None else steps] = numbers
        if np.isfinite(filled).any():
            columns[name] = [repr(cell) if math.isfinite(cell) else "" for cell in filled.tolist()]

    def add_run(prefix: str, one: AnalysedRun) -> None:
        run, held_out = one.run, one.held_out
        add(f"{prefix}train_risk", run.train_risk)
        add(f"{prefix}held_out_risk", held_out.risk)
        add(f"{prefix}gap", held_out.gap)
        add(f"{prefix}mean_squared_distance", held_out.mean_squared_distance, run.checkpoints)
        for name in ("stability", "spectral_stability", "path_length"):
            add(prefix + name, getattr(run, name), run.checkpoints)
        add(f"{prefix}generalisation_error", held_out.generalisation_error)
        add(f"{prefix}optimisation_error", one.errors.optimisation)
        add(f"{prefix}approximation_error", one.errors.approximation)
        for bound in one.bounds:
            if bound.applies_through > 0:
                add(f"{prefix}bound_{bound.name}", bound.curve[: bound.applies_through + 1])

    add_run("", analysis.main)
    add("stability", analysis.main.held_out.stability, main.checkpoints)
    add("estimated_risk", analysis.estimate.risk[: analysis.estimate.trusted_through + 1])
    add("certified_risk", analysis.certified_risk)
    add("smallest_eigenvalue", [c.smallest for c in analysis.curvatures], main.checkpoints)
    add("largest_eigenvalue", [c.largest for c in analysis.curvatures], main.checkpoints)
    add("bound_residual_blocks", [c.lower_bound for c in analysis.curvatures], main.checkpoints)
    add_run("safe_", analysis.safe)
    return sheet(list(columns.items()))
