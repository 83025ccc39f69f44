"""The files of a fit's report: the page, summary.json, curves.csv and rows.csv."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from stablegd import __version__
from stablegd.apps.fit import figures, findings
from stablegd.apps.fit.importance import STRONG_CORRELATION
from stablegd.apps.fit.measurements import (
    Measurements,
    has_uneven_classes,
    listed_suspects,
    rarest_label,
    row_names,
)
from stablegd.estimators.base import fitted_state
from stablegd.heldout.calibration import LEVEL
from stablegd.heldout.score import Score
from stablegd.report.folder import sheet, summary_json
from stablegd.report.page import render_page
from stablegd.report.results import Makers

# These change no result, so summary.json is the same with and without them.
_WHERE_AND_HOW = ("--out", "--jobs", "--checkpoint", "--scheduler")
_INPUTS_SHOWN = 8


def report_files(each: Mapping[str, Measurements]) -> Makers:
    """With several targets, the CSV files have a `target` column, and the JSON their `targets`."""
    summaries = cache(lambda: {name: _summary(one) for name, one in each.items()})

    def summary() -> str:
        return summary_json(
            {"targets": summaries()} if len(each) > 1 else summaries()[next(iter(each))]
        )

    def page() -> str:
        sections = [_section(one, summaries()[name]) for name, one in each.items()]
        return render_page(
            "fit.html", {"sections": sections, "figures": figures, "findings": findings}
        )

    def table(columns: Callable[[Measurements], pd.DataFrame]) -> pd.DataFrame:
        parts = [columns(one).astype(object) for one in each.values()]
        if len(each) > 1:
            parts = [part.assign(target=name) for name, part in zip(each, parts, strict=True)]
        joined = pd.concat(parts)
        joined = joined[sorted(joined, key=lambda name: name in ("instability", "target"))]
        return joined.where(joined.notna(), None)

    def rows() -> str:
        named = [ids for one in each.values() if (ids := row_names(one)[1])]
        ids = (
            (named[0][0], chain(*(cells for _, cells in named)))
            if len(named) == len(each)
            else None
        )
        return sheet([(str(name), cells) for name, cells in table(_rows).items()], ids, ids_at=1)

    return {
        "summary.json": summary,
        "curves.csv": lambda: sheet([(str(name), cells) for name, cells in table(_curves).items()]),
        "rows.csv": rows,
        "report.html": page,
    }


def _curves(assessment: Measurements) -> pd.DataFrame:
    search = fitted_state(assessment.estimator).predictor.search
    train, held_out = search.train_risk, search.held_out_risk
    curves = {"train_risk": train, "held_out_risk": held_out, "gap": held_out - train}
    return pd.DataFrame({"step": range(len(train)), **curves})


def _rows(assessment: Measurements) -> pd.DataFrame:
    """A row that was never held out has empty cells, but for its name and its given target."""
    (kind, places), scored = row_names(assessment)[0], assessment.estimator.held_out_.folds.tested
    columns = {kind: np.asarray(places)}
    for place, (name, cells) in enumerate(assessment.rows.items()):
        labels = assessment.by_class is not None and place < 2
        values = np.array([*map(str, cells)] if labels else cells, dtype=object)
        columns[str(name)] = np.where(scored | (place == 0), values, np.array(None))
    return pd.DataFrame(columns)


def _section(assessment: Measurements, summary: dict[str, Any]) -> dict[str, Any]:
    """Return what fit_target.html shows."""
    (places, ids), table = row_names(assessment), assessment.table
    # The first column of each set, so that one set does not fill the table
    joint = assessment.joint_importance
    sets = joint["columns"][~joint["screened_out"]]
    shown = sorted((rank, place, n) for place, s in enumerate(sets) for rank, n in enumerate(s))
    fitted = fitted_state(assessment.estimator)
    sources = [*dict.fromkeys(fitted.encoder.source_of(name) for *_, name in shown)]
    return {
        "assessment": assessment,
        "summary": summary,
        "predictor": fitted.predictor,
        "places": places,
        "ids": ids,
        "given_text": assessment.rows["given"].to_numpy() if table is None else table.given,
        "suspects": listed_suspects(assessment),
        "inputs": [] if assessment.inputs is None else sources[:_INPUTS_SHOWN],
        "command": assessment.command and shlex.join(assessment.command),
        "strong": STRONG_CORRELATION,
    }


def _settings_typed(command: Sequence[str]) -> str:
    """Return the command without the flags that say where and how it ran."""
    kept, words = [], iter(command)
    for word in words:
        if word in _WHERE_AND_HOW:
            next(words, None)
        elif word.partition("=")[0] not in (*_WHERE_AND_HOW, "--overwrite"):
            kept.append(word)
    return shlex.join(kept)


def _summary(assessment: Measurements) -> dict[str, Any]:
    """Return the findings, the measurements and the settings. Every key is spelt out."""
    estimator, table, confusion = assessment.estimator, assessment.table, assessment.confusion
    fitted = fitted_state(estimator)
    search, labels = fitted.predictor.search, fitted.target.classes
    classes = [] if labels is None else [str(label) for label in labels]
    error = "error_rate" if classes else "rmse"
    columns = fitted.encoder.descriptions
    if table is not None:
        aside = {name: f"Set aside: {why.rstrip('.')}." for name, why in table.set_aside.items()}
        done = columns | aside
        columns = {name: done[name] for name in table.schema.columns if name in done}

    def held_out(score: Score) -> dict[str, Any]:
        return {
            "held_out_risk": score.risk,
            "held_out_risk_se": score.risk_se,
            f"held_out_{error}": score.error,
            f"held_out_{error}_se": score.error_se,
            f"held_out_{error}_range": score.range,
        }

    def usual(name: str) -> dict[str, Any]:
        line = assessment.metrics.loc[name].drop(["lead", "lead_se"])
        return {f"held_out_{key}": value for key, value in line.items()}

    (place_name, places), command = row_names(assessment)[0], assessment.command
    return {
        "source": "X" if table is None else table.source,
        "rows": len(assessment.rows),
        "features": list(estimator.column_kinds_),
        "target": assessment.target_name,
        "task": "classification" if classes else "regression",
        **({} if confusion is None else {"classes": classes, "confusion": confusion.tolist()}),
        "best_step": estimator.best_step_,
        "steps": estimator.n_iter_,
        "still_falling": assessment.still_falling,
        "train_risk": assessment.train_risk,
        "held_out_kind": "measured",
        **held_out(assessment.score),
        "baselines": {
            name: {"kind": "measured", **held_out(score), **usual(name)}
            for name, score in assessment.baselines.items()
        },
        "calibration": {
            "kind": "measured",
            **({} if classes else {"level": LEVEL, "half_width": assessment.half_width}),
            "bins": assessment.calibration.to_dict("records"),
        },
        "importance": {
            "kind": "measured",
            "measure": "log_loss" if classes else "rmse",
            "rows": assessment.shuffled_rows,
            "repeats": assessment.repeats,
            "columns": assessment.importance.reset_index().to_dict("records"),
            "joint": assessment.joint_importance.to_dict("records"),
        },
        "columns": columns,
        "findings": findings.findings(assessment),
        "notices": list(dict.fromkeys(map(str, assessment.notices))),
        "settings": {
            "width": search.width,
            "activation": search.best.name,
            "weight_decay": search.best.weight_decay,
            "loss": fitted.target.loss.name,
            "steps": estimator.max_steps,
            "neighbours": estimator.held_out_.neighbours,
            "seed": fitted.seed,
        },
        "trials": [
            {
                "kind": "measured",
                "activation": result.name,
                "weight_decay": result.weight_decay,
                "held_out_risk": result.held_out_risk,
                "best_step": result.best_step,
            }
            for result in search.candidates
        ],
        **usual("model"),
        "held_out_rows": len(estimator.held_out_.rows),
        "cautions": findings.cautions(assessment),
        **_class_summary(assessment),
        **_study_summary(assessment),
        "effects": [
            {"kind": "estimated", "columns": effect.columns, "shape": effect.shape}
            | ({} if effect.label is None else {"class": effect.label})
            | {
                "values": [*map(figures.date_text, effect.values)]
                if effect.kind == "date"
                else effect.values,
                "predictions": effect.predictions,
            }
            for effect in assessment.effects
        ],
        "suspects": [
            {place_name: places[row], "suspicion": estimator.suspicion_[row]}
            | ({"class": str(assessment.rows["given"].iloc[row])} if classes else {})
            for rows in listed_suspects(assessment)
            for row in rows
        ],
        "members": [{"kind": "measured", **vars(member)} for member in search.members],
        "leading_network": {
            "kind": "measured",
            **vars(search.leading),
            "best_step": estimator.best_step_,
            "train_risk": search.train_risk[estimator.best_step_],
        },
        "log_scale": search.log_scale,
        "model_holds_inputs": "--rows" in (command or ()),
        "version": __version__,
        "command": None if command is None else _settings_typed(command),
    }


def _study_summary(assessment: Measurements) -> dict[str, Any]:
    def records(table: pd.DataFrame | None) -> Any:
        return None if table is None else {"kind": "measured", "table": table.to_dict("records")}

    held, test, groups = assessment.estimator.held_out_, assessment.test, assessment.subgroups
    binary, moves = (
        held.classes is not None and len(held.classes) == 2,
        assessment.rows["instability"],
    )
    return {
        "comparisons": {name: vars(one) for name, one in assessment.comparisons.items()},
        "compared_without": assessment.without and assessment.without[0],
        "learning_curve": records(assessment.learning_curve),
        "net_benefit": records(held.net_benefit() if binary else None),
        "instability": {"kind": "measured", "median": moves.median(), "95%": moves.quantile(0.95)},
        "test": test
        and {"kind": "measured", "rows": len(test.rows), **vars(test.score), **test.metrics()},
        "subgroups": records(
            None if groups is None else groups.rename_axis(["source", "subgroup"]).reset_index()
        ),
    }


def _class_summary(assessment: Measurements) -> dict[str, Any]:
    if assessment.by_class is None or assessment.thresholds is None:
        return {}
    classes = assessment.by_class.rename(index=str).reset_index().to_dict("records")
    return {
        "uneven_classes": has_uneven_classes(assessment),
        "by_class": {"kind": "measured", "classes": classes},
        "thresholds": {
            "kind": "measured",
            "class": rarest_label(assessment),
            "table": assessment.thresholds.to_dict("records"),
        },
    }
