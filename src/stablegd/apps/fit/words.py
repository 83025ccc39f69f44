"""A fit's findings in plain sentences, for the top of the page and for the terminal."""

import math

from stablegd.apps.fit.assessment import Assessment
from stablegd.apps.fit.baselines import Score
from stablegd.apps.report.words import number


def findings(assessment: Assessment) -> list[str]:
    """Say what the task is, what error to expect, and where training stopped."""
    return [
        assessment.data.task_reason,
        _error_to_expect(assessment),
        _where_it_stopped(assessment),
    ]


def neighbours_phrase(assessment: Assessment) -> str:
    grouped = assessment.data.groups is not None
    if assessment.estimator.neighbours == "loo":
        return "leave-one-group-out" if grouped else "leave-one-out"
    folds = len(assessment.fitted.learnt.neighbours)
    return f"{folds:,} folds of whole groups" if grouped else f"{folds:,} folds"


def error_phrase(assessment: Assessment, score: Score) -> str:
    """Write an RMSE or a share of wrong classes, with its standard error."""
    if assessment.classes:
        return f"{score.error:.1%} ± {score.error_se:.1%}"
    return plus_minus(score.error, score.error_se)


def plus_minus(value: float, spread: float) -> str:
    """Write a value and its spread to the same decimal place."""
    if not spread or not 1e-4 <= max(abs(value), spread) < 1e7:
        return f"{number(value)} ± {number(spread)}"
    return f"{beside(value, spread)} ± {beside(spread, spread)}"


def beside(value: float, error: float) -> str:
    """Write a value to the second digit of an error, so that differences of that size show."""
    if not error:
        return f"{value:.6g}"
    places = 1 - math.floor(math.log10(error))
    if -9 <= places <= 9:
        return f"{round(value, places) + 0.0:,.{max(0, places)}f}"
    digits = places + math.floor(math.log10(max(abs(value), error)))
    return f"{value:.{min(15, digits)}e}"


def _error_to_expect(assessment: Assessment) -> str:
    network, linear, constant = assessment.network, assessment.linear, assessment.constant
    ours, linears, constants = (error_phrase(assessment, s) for s in (network, linear, constant))
    name, how = assessment.data.target_name, f"measured by {neighbours_phrase(assessment)}"
    if assessment.classes:
        text = (
            f"Expect about {ours} of new rows to get the wrong {name} ({how}). On the same folds "
            f"a linear model gets {linears} wrong, and always choosing the commonest class gets "
            f"{constants}. The three log-losses, which judge the probabilities, are "
            f"{number(network.risk)}, {number(linear.risk)} and {number(constant.risk)}."
        )
    else:
        text = (
            f"Expect an error of about {ours} in {name} on new rows (root mean square, {how}). "
            f"On the same folds a linear model gets {linears}, and a constant gets {constants}."
        )
    text += " Each ± is an estimated standard error."
    measure = "By log-loss" if assessment.classes else "On this table"
    if network.risk >= min(constant.risk, linear.risk):
        rival = "a constant" if network.risk >= constant.risk else "the linear model"
        return f"{text} {measure} the network is no better than {rival}."
    if network.risk + network.risk_se >= min(constant.risk, linear.risk):
        rival = "a constant" if constant.risk < linear.risk else "the linear model"
        return f"{text} {measure} the network leads {rival} by less than one standard error."
    return text


def _where_it_stopped(assessment: Assessment) -> str:
    best, steps = assessment.estimator.best_step_, assessment.estimator.n_iter_
    if assessment.still_falling:
        return (
            f"The error on held-out rows was still falling at the limit of {steps:,} steps. The "
            f"model is that of step {best:,}, and more steps (--steps) may give a better one."
        )
    if best == 0:
        return (
            f"In {steps:,} steps, training never lowered the error on held-out rows, so the model "
            "is the untrained one and predicts the same for every row."
        )
    return (
        f"The model is that of step {best:,}, where the error on held-out rows was lowest. "
        f"Training went on to step {steps:,} without improving on it."
    )
