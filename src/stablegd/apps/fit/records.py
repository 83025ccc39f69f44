"""summary.json, curves.csv and rows.csv. docs/fit.md describes the formats."""

import json
from dataclasses import asdict

from stablegd.apps.fit.assessment import Assessment
from stablegd.apps.fit.baselines import Score
from stablegd.apps.fit.calibration import LEVEL
from stablegd.apps.fit.sheets import Column, sheet
from stablegd.apps.fit.words import findings, neighbours_phrase
from stablegd.apps.report.records import FORMAT_VERSION, plain_values


def summary_json(assessment: Assessment, notices: list[str]) -> str:
    """Return the findings, the measurements and the settings, as strict JSON."""
    data, estimator, fitted = assessment.data, assessment.estimator, assessment.fitted
    classes, winner = assessment.classes, fitted.learnt.trials[0]
    error = "error_rate" if classes else "rmse"

    def held_out(score: Score) -> dict[str, float]:
        return {
            "held_out_risk": score.risk,
            "held_out_risk_se": score.risk_se,
            f"held_out_{error}": score.error,
            f"held_out_{error}_se": score.error_se,
        }

    summary = {
        "format_version": FORMAT_VERSION,
        "source": data.source,
        "rows": len(data.frame),
        "features": list(fitted.encoder.kinds),
        "target": data.target_name,
        "task": data.task,
        **({"classes": classes, "confusion": assessment.confusion.tolist()} if classes else {}),
        "best_step": estimator.best_step_,
        "steps": estimator.n_iter_,
        "still_falling": assessment.still_falling,
        "train_risk": fitted.learnt.train_risk[estimator.best_step_],
        "held_out_kind": "measured",
        **held_out(assessment.network),
        "baselines": {
            "linear": {"kind": "measured", **held_out(assessment.linear)},
            "constant": {"kind": "measured", **held_out(assessment.constant)},
        },
        "calibration": {
            "kind": "measured",
            **({} if classes else {"level": LEVEL, "half_width": assessment.half_width}),
            "bins": [asdict(entry) for entry in assessment.calibration],
        },
        "importance": {
            "kind": "measured",
            "measure": "log_loss" if classes else "rmse",
            "rows": assessment.shuffled_rows,
            "repeats": assessment.repeats,
            "columns": [asdict(entry) for entry in assessment.importances],
        },
        "columns": assessment.columns,
        "findings": findings(assessment),
        "notices": notices,
        "settings": {
            "width": fitted.learnt.model.width,
            "activation": winner.activation,
            "weight_decay": winner.weight_decay,
            "loss": fitted.loss.name,
            "steps": estimator.max_steps,
            "neighbours": neighbours_phrase(assessment),
            "seed": fitted.seed,
        },
        "trials": [{"kind": "measured", **asdict(trial)} for trial in fitted.learnt.trials],
    }
    return json.dumps(plain_values(summary), indent=2, allow_nan=False) + "\n"


def curves_csv(assessment: Assessment) -> str:
    """Return one line for each step of the winning setting."""
    train, held_out = assessment.fitted.learnt.train_risk, assessment.fitted.learnt.held_out_risk
    columns: list[Column] = [
        ("step", range(len(train))),
        ("train_risk", train),
        ("held_out_risk", held_out),
        ("gap", held_out - train),
    ]
    return sheet(columns)


def rows_csv(assessment: Assessment) -> str:
    """Return one line for each row that was learnt from, in the file's order."""
    data, estimator = assessment.data, assessment.estimator
    columns: list[Column] = [
        ("line", data.lines),
        ("given", data.y),
        ("held_out_prediction", estimator.held_out_predictions_),
        ("suspicion", estimator.suspicion_),
    ]
    ids = None if data.id_name is None or data.ids is None else (data.id_name, data.ids)
    return sheet(columns, ids, ids_at=1)
