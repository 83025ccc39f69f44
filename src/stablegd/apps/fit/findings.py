"""What a fit's measurements mean, in sentences: what could mislead, and what error to expect."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from stablegd.apps.fit.effects import main_sets
from stablegd.apps.fit.measurements import (
    Measurements,
    has_uneven_classes,
    listed_suspects,
    rarest_label,
    row_names,
)
from stablegd.base.errors import Notice
from stablegd.estimators.base import fitted_state
from stablegd.heldout.calibration import LEVEL
from stablegd.heldout.score import Score
from stablegd.report.words import argument, beside, listed, number, with_range

_RIVALS = {"constant": "a constant", "linear": "the linear model", "boosting": "boosting"}
_WITH_COLUMNS = {"better": "that helps", "worse": "that does harm", "undecided": "no clear gain"}
# A lead of less than this share of the risk is no lead, however steady it is.
_SLIGHT = 0.01
# A class is called missed below this recall, and intervals too narrow below this coverage.
_POOR_RECALL, _POOR_COVERAGE = 0.8, 0.8
_CLEAR_GAIN = 0.05
# A range that reaches this many times as high as the held-out one's says little.
_VAGUE = 2
_NEARLY_PERFECT = 0.001
_MOST_NAMED = 5


def cautions(found: Measurements) -> list[str]:
    """Return the warnings, and what the measurements add to them."""
    warned = [str(notice) for notice in found.notices if type(notice) is not Notice]
    warned = [text for text in warned if text not in _structure(found)]
    return list(dict.fromkeys([*_doubts(found), *warned]))


def findings(found: Measurements) -> list[str]:
    task = [] if found.table is None else [found.table.task_reason]
    classes = [_each_class(found)] if has_uneven_classes(found) else []
    answers = *_structure(found), *_answers(found)
    return [*task, *classes, _error_to_expect(found), *answers, _what_was_trained(found)]


def headlines(found: Measurements) -> list[str]:
    """Name the main columns and the most suspect rows, which the page shows as tables."""
    lines, ((kind, places), _) = [], row_names(found)
    if has_skill(found) and (sets := main_sets(found.joint_importance)):
        names = "; ".join(name_set(columns) for columns in sets[:_MOST_NAMED])
        lines.append(f"The columns that matter most: {names}.")
    parts = []
    for rows in filter(len, listed_suspects(found)[:_MOST_NAMED]):
        label = "" if found.by_class is None else f" (given as {found.rows['given'].iloc[rows[0]]})"
        shown = rows[: 3 if label else _MOST_NAMED]
        parts.append(", ".join(str(places[row]) for row in shown) + label)
    return lines + ([f"The most suspect rows: {kind}(s) {'; '.join(parts)}."] if parts else [])


def name_set(columns: Sequence[str]) -> str:
    """Name a column with those that go with it."""
    return f"{columns[0]} ({companions(columns)})" if columns[1:] else columns[0]


def companions(columns: Sequence[str]) -> str:
    """Name all of a set but its first column."""
    if len(others := columns[1:]) > 3:
        return f"with {others[0]}, {others[1]} and {len(others) - 2:,} more"
    return f"with {', '.join(others)}" if others else ""


def has_skill(found: Measurements) -> bool:
    """Whether the model leads a constant by more than a standard error."""
    return _lead(found, "constant") > 1


def _answers(found: Measurements) -> Iterator[str]:
    """Yield a sentence each on test rows, subgroups, columns left out, and more rows."""
    percent = found.by_class is not None
    ours = found.score.risk if percent else found.score.error
    if (test := found.test) is not None:
        low, high = test.score.range
        relation = "much the same as on the held-out rows"
        if percent and not np.ptp(test.target.class_numbers):
            relation = "for one class alone, since they have no other"
        elif not low <= found.score.error <= high:
            relation = "clearly worse" if low > found.score.error else "better"
            relation += " than on the held-out rows"
        elif high > _VAGUE * found.score.range[1]:
            relation = "too uncertain to compare with that on the held-out rows"
        yield (
            f"On the {len(test.rows):,} test row(s) the measured error is "
            f"{with_range(test.score.error, (low, high), percent=percent)}, which is {relation}."
        )
    if found.subgroups is not None:
        parts = pd.DataFrame(found.subgroups.loc["held out"]).sort_values("error")
        ends = [
            f"{with_range(one['error'], (one['low'], one['high']), percent=percent)} for {name!r}"
            for name, one in parts.iloc[[0, -1]].iterrows()
        ]
        yield f"By {parts.index.name}, the held-out error runs from {ends[0]} to {ends[1]}."
    if found.without is not None:
        gain = found.comparisons["without"]
        yield (
            f"With {listed(found.without[0])} the {gain.measure} is {number(ours)}, and without "
            f"that it is {number(ours - gain.difference)}: {_WITH_COLUMNS[gain.verdict]}. The "
            f"difference is {with_range(gain.difference, gain.range)}."
        )
    if (curve := found.learning_curve) is not None:
        gain, (_, half, whole) = found.comparisons["half the rows"], curve["rows"]
        answer = "may help" if gain.difference < -_CLEAR_GAIN * ours else "may help little"
        answer = "would probably help" if gain.verdict == "better" else answer
        yield (
            f"More rows {answer}: the {gain.measure} is {number(curve['error'][1])} from {half:,} "
            f"training rows and {number(ours)} from {whole:,}"
            + (", a difference that could be chance." if gain.verdict == "undecided" else ".")
        )


def _structure(found: Measurements) -> list[str]:
    return [str(sentence) for sentence in fitted_state(found.estimator).structure]


def _lead(found: Measurements, rival: str) -> float:
    """Return the model's lead in standard errors, which is 0 if the lead is slight."""
    lead, error = (float(found.metrics[key][rival]) for key in ("lead", "lead_se"))
    if abs(lead) <= _SLIGHT * found.baselines[rival].risk:
        return 0.0
    return lead / error if error else math.copysign(math.inf, lead)


def _nothing_was_learnt(found: Measurements) -> bool:
    constant = found.baselines["constant"]
    best = min(found.baselines.values(), key=lambda score: score.risk)
    least = max(best.risk_se, _SLIGHT * constant.risk)
    return not has_skill(found) and constant.risk - best.risk <= least


def _doubts(found: Measurements) -> Iterator[str]:
    if not has_skill(found):
        yield (
            "The model does not clearly beat a constant, so its predictions, main columns and "
            "suspect rows may mean nothing."
        )
    elif found.score.risk < _NEARLY_PERFECT * found.baselines["constant"].risk:
        yield (
            f"The predictions are nearly perfect, and rest most on "
            f"{name_set(found.joint_importance['columns'][0])}. Check that no input is worked out "
            f"from {found.target_name}, or known only after it."
        )
    if found.by_class is None:
        bins = found.calibration
        for one in bins[bins["share"] < _POOR_COVERAGE].to_dict("records"):
            if one["share_range"][1] < LEVEL:
                low, high = (beside(one[end], found.score.error) for end in ("low", "high"))
                yield (
                    f"For predictions from {low} to {high}, the {LEVEL:.0%} intervals covered only "
                    f"{one['share']:.0%} of the held-out rows."
                )
    elif has_uneven_classes(found):
        missed = found.by_class[found.by_class["recall"] < _POOR_RECALL].sort_values("recall")
        if len(missed):
            rows, hits = missed["rows"].iloc[0], missed["found"].iloc[0]
            label = str(missed.index[0])
            advice = " A lower threshold finds more: see --threshold in stablegd predict."
            yield (
                f"The classes are uneven, so {found.score.error:.1%} wrong sounds better than it "
                f"is: {rows - hits:,} of the {rows:,} rows of {label!r} are missed."
                + (advice if label == rarest_label(found) else "")
            )


def _each_class(found: Measurements) -> str:
    assert found.by_class is not None
    classes = found.by_class[found.by_class["rows"] > 0].sort_values("rows", kind="stable")
    recalls = [
        f"{one['recall']:.0%} for {str(label)!r} ({one['found']:,.0f} of {one['rows']:,.0f})"
        for label, one in classes[: 2 * _MOST_NAMED].iterrows()
    ]
    more = f", with {len(classes) - len(recalls):,} commoner classes" * (
        len(classes) > len(recalls)
    )
    text = (
        f"The measured recall, the share of a class that is found, is {', '.join(recalls)}{more}."
    )
    auc, precision = (found.metrics[key] for key in ("auc", "average_precision"))
    if math.isnan(auc["model"]):
        return text
    whose = f"For {rarest_label(found)!r}" if len(found.by_class) == 2 else "Averaged over classes"
    return (
        f"{text} {whose}, the AUC is {auc['model']:.3f} and the average precision is "
        f"{precision['model']:.3f}, where a constant gets {precision['constant']:.3f}."
    )


def _error_to_expect(found: Measurements) -> str:
    classified, baselines = found.by_class is not None, found.baselines

    def error(score: Score) -> str:
        return f"{score.error:.1%}" if classified else number(score.error)

    ours = with_range(found.score.error, found.score.range, percent=classified)
    name, how = found.target_name, found.estimator.held_out_.description
    rows = "new rows"
    if (folds := found.estimator.held_out_.folds).name.startswith("forward"):
        rows = "the next rows in time"
    rows = rows.removeprefix("new ") + " of new groups" if folds.grouped else rows
    boosting = f"boosting gets {error(baselines['boosting'])}, " if "boosting" in baselines else ""
    if classified:
        text = (
            f"Expect about {ours} of {rows} to get the wrong {name} ({how}). On the "
            f"same folds a linear model gets {error(baselines['linear'])} wrong, {boosting}and "
            f"always choosing the commonest class gets {error(baselines['constant'])}. The model's "
            f"log-loss, which judges the probabilities, is {number(found.score.risk)}."
        )
    else:
        r2, mae = (found.metrics[key]["model"] for key in ("r2", "mae"))
        text = (
            f"Expect an error of about {ours} in {name} on {rows} (root mean square, "
            f"{how}). R² is {r_squared(r2)}, and the mean absolute error is {number(mae)}. On the "
            f"same folds a linear model gets {error(baselines['linear'])}, {boosting}and a "
            f"constant gets {error(baselines['constant'])}."
        )
    text += " In brackets is an estimated 95% range for the true error."
    verdict = _verdict(found)
    return (
        f"{text} {'By log-loss' if classified else 'On this table'} {verdict}" if verdict else text
    )


def r_squared(value: float) -> str:
    """Write R² with enough digits to show how far from 1 it is."""
    if math.isnan(value):
        return "undefined"
    places = 2 if value < 0.9 else 3 if value < 0.999 else 5
    return f"{round(value, places) + 0.0:.{places}f}"


def _verdict(found: Measurements) -> str:
    if _nothing_was_learnt(found):
        return "nothing was learnt: no model is clearly better than a constant."
    verdicts = {
        name: found.comparisons[name].verdict for name in _RIVALS if name in found.baselines
    }
    leads = {name: _lead(found, name) for name in verdicts}
    if clear := [name for name in leads if verdicts[name] == "worse" and leads[name]]:
        name = min(clear, key=lambda name: found.baselines[name].risk)
        lead = found.metrics["lead"][name] / found.score.risk
        return (
            f"the model is no better than {' or '.join(map(_RIVALS.__getitem__, clear))}: it is "
            f"clearly worse. Compared row by row, {_RIVALS[name]} has a mean loss {-lead:.1%} "
            "lower."
        )
    if level := [_RIVALS[name] for name, lead in leads.items() if lead <= 0]:
        return f"the model is no better than {' or '.join(level)}."
    if close := [_RIVALS[name] for name in leads if verdicts[name] != "better"]:
        return f"the model's lead over {' and '.join(close)} is small enough to be chance."
    return ""


def _what_was_trained(found: Measurements) -> str:
    search = fitted_state(found.estimator).predictor.search
    best, steps = found.estimator.best_step_, found.estimator.n_iter_
    members, sentences = [member for member in search.members if member.weight > 0], []
    if unscored := int((~found.estimator.held_out_.folds.tested).sum()):
        sentences.append(f"{unscored:,} row(s) were never held out, and so have no score.")
    limit = argument("max_steps")
    if not members:
        sentences.insert(0, "No member of the blend earned any weight.")
    elif len(search.members) > 1:
        parts = "; ".join(f"{member.weight:.0%} {member.name}" for member in members)
        sentences.insert(0, f"The model is a blend, weighted by held-out error: {parts}.")
        if found.still_falling and any(m.name.startswith(search.best.name) for m in members):
            sentences.append(
                f"The held-out error of its {search.best.name} network was still falling at the "
                f"limit of {steps:,} steps, so more steps ({limit}) may help."
            )
    elif found.still_falling:
        sentences.append(
            f"The error on held-out rows was still falling at the limit of {steps:,} steps. The "
            f"model is that of step {best:,}, and more steps ({limit}) may give a better one."
        )
    elif best == 0:
        sentences.append(
            f"In {steps:,} steps, training never lowered the error on held-out rows, so the model "
            "is the untrained one and predicts the same for every row."
        )
    else:
        sentences.append(
            f"The model is that of step {best:,}, where the error on held-out rows was lowest. "
            f"Training went on to step {steps:,} without improving on it."
        )
    return " ".join(sentences)
