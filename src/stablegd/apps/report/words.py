"""The findings in plain sentences, for the top of the page and for the terminal."""

import math

from stablegd.apps.analyse.experiment import Analysis, measured
from stablegd.apps.scores import Score
from stablegd.theory.bound import Bound
from stablegd.training.neighbours import KFold

_AUTHORS = {"Richards & Kuzborskij 2021": "Kuzborskij", "Richards & Rabbat 2021": "Rabbat"}
_VARIANTS = {
    "oracle_by_linearisation": " (kernel, with a ridge)",
    "oracle_by_empirical_kernel": " (empirical kernel)",
    "oracle_by_limit_kernel": " (limit kernel)",
    "shallow_optimisation": " (the oracle)",
}


def number(value: float) -> str:
    """Write three significant digits, in full where people would."""
    if not math.isfinite(value):
        return "none"
    if 999.5 <= abs(value) < 1e7:
        return f"{float(f'{value:.3g}'):,.0f}"
    return f"{value + 0.0:.3g}"


def cite(bound: Bound) -> str:
    """Shorten a source for a legend: the two papers share their first author."""
    paper, result = bound.source.split(", ")[:2]
    suffix = " (recursion)" if "recursion" in bound.source else _VARIANTS.get(bound.name, "")
    return f"R. & {_AUTHORS[paper]}, {result}{suffix}"


def neighbours_phrase(analysis: Analysis) -> str:
    neighbours = analysis.main.run.neighbours
    return f"{neighbours.folds} folds" if isinstance(neighbours, KFold) else "leave-one-out"


def held_out_phrase(analysis: Analysis) -> str:
    """Say which kind of number the held-out risk is, and where it came from."""
    if analysis.held_out_kind == "estimated":
        return f"estimated leave-one-out, audited on {len(analysis.estimate.audit.rows)} rows"
    return f"measured by {neighbours_phrase(analysis)}"


def audit_sentence(analysis: Analysis) -> str:
    estimate = analysis.estimate
    audit, trusted, steps = estimate.audit, estimate.trusted_through, len(estimate.risk) - 1
    verdict = (
        f"It was at most {audit.error.max():.1%} off in {steps:,} steps."
        if trusted == steps
        else f"It was over 10% off after step {trusted:,}, and is not trusted from there on."
    )
    return (
        f"The estimate was audited against {len(audit.rows)} real copies. {verdict} The network's "
        f"kernel, which the estimate takes as fixed, moved by {audit.kernel_drift[-1]:.1%}."
    )


def findings(analysis: Analysis) -> list[str]:
    """Say where to stop, what error to expect, and which theorems apply."""
    return [_where_to_stop(analysis), _error_to_expect(analysis), _which_theorems(analysis)]


def verdict(bound: Bound) -> str:
    """Say how far a bound applies to its run."""
    if bound.applies:
        return "applies, but is vacuous" if bound.vacuous else "applies"
    if bound.applies_through > 0:
        vacuous = ", and is vacuous there" if bound.vacuous_at(bound.applies_through) else ""
        return f"applies through step {bound.applies_through:,}{vacuous}"
    return "does not apply"


def _where_to_stop(analysis: Analysis) -> str:
    best, run = analysis.best_step, analysis.main.run
    if analysis.still_falling:
        return (
            f"The error on held-out rows was still falling at the limit of {run.steps:,} steps. "
            f"Step {best:,} is the best so far, and more steps (--steps) may lower it further."
        )
    waited = (
        f"Training ended after {run.steps - best:,} more steps without improvement."
        if run.stop_reason == "no improvement"
        else f"It did not improve again by step {run.steps:,}, the last one."
    )
    if best == 0:
        return f"Stop at step 0: training never lowered the error on held-out rows. {waited}"
    return f"Stop at step {best:,}, where the error on held-out rows was lowest. {waited}"


def _error_to_expect(analysis: Analysis) -> str:
    target = analysis.data.target

    def error(score: Score) -> str:
        return f"{score.error:.1%}" if target.classes else number(score.error)

    expected = (
        f"Expect about {error(analysis.network)} of new rows to get the wrong {target.name}"
        if target.classes
        else f"Expect an error of about {error(analysis.network)} in {target.name} on new rows"
    )
    measure = "" if target.classes else "root mean square, "
    constant = "always choosing the commoner class" if target.classes else "a constant"
    text = (
        f"{expected} ({measure}{held_out_phrase(analysis)}). A linear model gets "
        f"{error(analysis.linear)}, and {constant} gets {error(analysis.constant)}."
    )
    if analysis.network.error >= analysis.linear.error:
        text += " On this table the network is no better than the linear model."
    return text


def _which_theorems(analysis: Analysis) -> str:
    main, safe = analysis.main, analysis.safe
    ratio = main.run.step_sizes[0] / safe.run.step_sizes[0]
    # Lemma 3 starts from a measured stability, so it predicts nothing by itself.
    on_main, on_safe = (
        [b for b in trial.bounds if b.quantity == "gap" and "Theorem" in b.source]
        for trial in (main, safe)
    )
    if applying := [bound for bound in on_main if bound.applies]:
        tightest = min(applying, key=lambda bound: bound.value)
        return (
            f"{len(applying)} of the papers' bounds on overfitting apply to this run. "
            + _compare(
                tightest, main.run.steps, float(measured(main.run.gap)[-1]), analysis.held_out_kind
            )
        )
    text = "None of the papers' theorems on overfitting covers this whole run"
    text += f": its step is {number(ratio)} times the safe one." if ratio > 1.5 else "."
    useful = [
        (step, -bound.curve[step], index)
        for index, bound in enumerate(on_safe)
        for step in range(1, bound.applies_through + 1)
        if not bound.vacuous_at(step)
    ]
    if not useful:
        return f"{text} In a second run, at the safe step, none gives a useful bound either."
    step, _, index = max(useful)
    return (
        f"{text} In a second run, at the safe step, they give a useful bound through step {step}. "
        + _compare(on_safe[index], step, float(measured(safe.run.gap)[step]), "measured")
    )


def _compare(bound: Bound, step: int, gap: float, kind: str) -> str:
    vacuous = ", which is vacuous" if bound.vacuous_at(step) else ""
    return (
        f"At step {step:,} the tightest ({bound.source}) bounds the gap between true and training "
        f"risk by {number(bound.curve[step])}{vacuous}; the {kind} gap is {number(gap)}."
    )
