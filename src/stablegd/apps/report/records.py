"""summary.json and curves.csv. docs/analyse.md describes both formats."""

import csv
import io
import json
import math
from dataclasses import asdict
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from stablegd.apps.analyse.experiment import Analysis, Trial, measured
from stablegd.apps.report.words import findings, neighbours_phrase

FORMAT_VERSION = 1


def summary_json(analysis: Analysis) -> str:
    """Return the findings, the settings and every bound, as strict JSON."""
    run, target, best = analysis.main.run, analysis.data.target, analysis.best_step
    error = "error_rate" if target.classes else "rmse"
    estimate, certified = analysis.estimate, analysis.certified_risk
    summary = {
        "format_version": FORMAT_VERSION,
        "source": analysis.data.source,
        "rows": len(run.X),
        "features": analysis.data.features,
        "target": target.name,
        "task": target.task,
        **({"classes": target.classes} if target.classes else {}),
        "best_step": best,
        "steps": run.steps,
        "stop_reason": run.stop_reason,
        "still_falling": analysis.still_falling,
        "train_risk": run.train_risk[best],
        "held_out_risk": measured(run.held_out_risk)[best],
        "held_out_kind": analysis.held_out_kind,
        f"held_out_{error}": analysis.network.error,
        "baselines": {
            name: {
                "kind": "measured",
                "held_out_risk": score.risk,
                f"held_out_{error}": score.error,
            }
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
        "findings": findings(analysis),
        "notices": analysis.notices,
        "settings": {
            "width": run.start.width,
            "scaling": run.start.scaling,
            "activation": run.start.activation,
            "loss": run.loss.name,
            "trained": run.start.trained,
            "step_size": run.step_sizes[0],
            "steps": analysis.settings.steps,
            "neighbours": neighbours_phrase(analysis),
            "seed": analysis.settings.seed,
        },
        "curvature": [
            {"kind": "measured", "step": step, **asdict(curvature)}
            for step, curvature in zip(run.checkpoints, analysis.curvatures, strict=True)
        ],
        "bounds": _bounds(analysis.main),
        "safe_run": {
            "step_size": analysis.safe.run.step_sizes[0],
            "steps": analysis.safe.run.steps,
            "neighbours": len(measured(analysis.safe.run.held_out_predictions)),
            "bounds": _bounds(analysis.safe),
        },
    }
    return json.dumps(plain_values(summary), indent=2, allow_nan=False) + "\n"


def _bounds(trial: Trial) -> list[dict[str, Any]]:
    return [
        {
            "kind": "bound",
            "name": bound.name,
            "source": bound.source,
            "quantity": bound.quantity,
            "side": bound.side,
            "value": bound.value,
            "applies": bound.applies,
            "applies_through": bound.applies_through,
            "vacuous": bound.vacuous,
            "constants": dict(bound.constants),
            "hypotheses": [asdict(hypothesis) for hypothesis in bound.hypotheses],
        }
        for bound in trial.bounds
    ]


def plain_values(value: Any) -> Any:
    """Replace NumPy's scalars by Python's, and infinities by null."""
    if isinstance(value, dict):
        return {key: plain_values(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain_values(item) for item in value]
    if isinstance(value, np.generic):
        value = value.item()
    return None if isinstance(value, float) and not math.isfinite(value) else value


def curves_csv(analysis: Analysis) -> str:
    """Return one line per step. A cell is empty where nothing was measured or no bound applies."""
    main, entries = analysis.main.run, analysis.main.run.steps + 1
    columns: dict[str, list[str]] = {"step": [str(step) for step in range(entries)]}

    def add(name: str, values: ArrayLike | None, steps: ArrayLike | None = None) -> None:
        numbers = np.asarray([] if values is None else values, dtype=float)[:entries]
        filled = np.full(entries, np.nan)
        filled[
            np.arange(len(numbers)) if steps is None or values is None else np.asarray(steps)
        ] = numbers
        if np.isfinite(filled).any():
            columns[name] = [repr(cell) if math.isfinite(cell) else "" for cell in filled.tolist()]

    def add_trial(prefix: str, trial: Trial) -> None:
        for name in ("train_risk", "held_out_risk", "gap"):
            add(prefix + name, getattr(trial.run, name))
        for name in ("mean_squared_distance", "stability", "spectral_stability", "path_length"):
            add(prefix + name, getattr(trial.run, name), trial.run.checkpoints)
        for name in ("generalisation", "optimisation", "approximation"):
            add(f"{prefix}{name}_error", getattr(trial.errors, name))
        for bound in trial.bounds:
            if bound.applies_through > 0:
                add(f"{prefix}bound_{bound.name}", bound.curve[: bound.applies_through + 1])

    add_trial("", analysis.main)
    add("stability", analysis.main_stability, main.checkpoints)
    add("estimated_risk", analysis.estimate.risk[: analysis.estimate.trusted_through + 1])
    add("certified_risk", analysis.certified_risk)
    add("smallest_eigenvalue", [c.smallest for c in analysis.curvatures], main.checkpoints)
    add("largest_eigenvalue", [c.largest for c in analysis.curvatures], main.checkpoints)
    add("bound_residual_blocks", [c.lower_bound for c in analysis.curvatures], main.checkpoints)
    add_trial("safe_", analysis.safe)

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([columns, *zip(*columns.values(), strict=True)])
    return text.getvalue()
