"""A bound on the true share of wrong classes, for any model and optimiser trained with K folds."""

from __future__ import annotations

import math
import numbers
from typing import Any

import numpy as np
from scipy import special

from stablegd.base.arrays import Floats
from stablegd.base.errors import InputError
from stablegd.base.rows import form_of
from stablegd.heldout.copies import row_ids
from stablegd.heldout.result import HeldOut
from stablegd.models.examples import ReadsOwnRows, read_inputs
from stablegd.models.smoothness import Support
from stablegd.theory.bound import Bound, Hypothesis, checked
from stablegd.training.recipe import Missing
from stablegd.training.replay import outputs_without, watching
from stablegd.training.steps import safe_step_size
from stablegd.training.trajectory import Trajectory, missing_parts, require_run


def error_bound(
    run: Trajectory[Any],
    confidence: float = 0.95,
    unlabelled: object = None,
    *,
    n_jobs: int | None = None,
) -> Bound:
    """Bound the true share of wrong classes, at every evaluated step at once.

    Neighbour k never saw fold k, so its mistakes there are binomial. The bound is the mean over
    the K folds of the Clopper-Pearson limit at level δ/(K·T), for δ = 1 − confidence and T planned
    evaluations. `value` is at the last step, and `curve[run.best_step]` at the best. The curve is
    infinite at steps that were not evaluated.

    Args:
        run: What `train` returned for classes, with `neighbours=KFold(K)`.
        confidence: The least probability that it holds at all those steps together.
        unlabelled: Fresh rows from the same source. Without them the bound is on **a neighbour
            drawn at random**. With them it is on **the model of all rows**: it adds a limit on how
            often that disagrees with a neighbour, and gives each part δ/2. This trains all runs
            again.
        n_jobs: Workers for that, as for `train`.

    Raises:
        InputError: The run has no neighbours, or its targets are not classes.
    """
    require_run(run, whole=False)
    if not isinstance(confidence, numbers.Real) or not 0 < float(confidence) < 1:
        raise InputError(
            f"confidence is {confidence!r}. Use a number between 0 and 1, such as 0.95."
        )
    if (held := run.held_out) is None:
        raise InputError("The bound needs held-out rows. Train with neighbours=KFold(5).")
    if (target := run.recipe.problem.target) is None or target.classes is None:
        raise InputError(
            "The bound is on the share of wrong classes, and this run's targets are not classes. "
            "For numbers, read run.held_out_risk."
        )
    planned, every = run.recipe.steps, run.evaluate_every
    # An interruption can end a run at a step that was not planned.
    on_plan = (run.evaluated_steps % every == 0) | (run.evaluated_steps == planned)
    evaluations, delta = math.ceil(planned / every) + 1, 1 - confidence
    hypotheses, curve = _hypotheses(run, held, planned), np.full(run.steps + 1, np.inf)
    constants = {"δ": delta, "T": float(evaluations)}
    if (mistakes := held.fold_mistakes) is not None:
        folds, sizes = len(held.folds), np.array([len(test) for test in held.folds.tests])
        level = delta / (folds * evaluations * (1 if unlabelled is None else 2))
        limits = upper_limit(mistakes, sizes, level).mean(axis=1)
        constants |= {"K": folds, "held-out error": mistakes[-1].sum() / sizes.sum()}
        if unlabelled is not None:
            inputs = read_inputs(run.start, unlabelled, "unlabelled")[1]
            counts = _disagreements(run, held, inputs, n_jobs)
            limits += upper_limit(counts, len(inputs), level).mean(axis=1)
            constants |= {"u": len(inputs), "disagreement": counts[-1].mean() / len(inputs)}
            hypotheses += _about_unlabelled(run, inputs)
        curve[run.evaluated_steps[on_plan]] = np.nan_to_num(limits[on_plan].clip(max=1), nan=np.inf)
    whose = "a random neighbour" if unlabelled is None else "the model of all rows"
    term = "U(mistakes_k, m_k, δ/(K·T))"
    if unlabelled is not None:
        term = "[U(mistakes_k, m_k, δ/(2·K·T)) + U(disagreements_k, u, δ/(2·K·T))]"
    return Bound(
        name=f"error of {whose}",
        source="Clopper & Pearson 1934, with a union bound",
        quantity="true error",
        side="upper",
        formula=f"(1/K)·Σ_k {term}, where U is the upper Clopper-Pearson limit",
        curve=curve,
        # Always choosing the commonest class does about this well.
        trivial=np.full(run.steps + 1, 1 - np.bincount(target.class_numbers).max() / len(target)),
        hypotheses=hypotheses,
        constants={name: float(value) for name, value in constants.items()},
    )


def upper_limit(hits: Floats, trials: Any, level: float) -> Floats:
    """Return the rate p at which P(Binomial(trials, p) ≤ hits) = level, or 1 if all were hits."""
    limits = special.betainccinv(hits + 1, np.maximum(trials - hits, 1), level)
    return np.where(hits == trials, 1.0, limits)


def _disagreements(
    run: Trajectory[Any], held: HeldOut, inputs: Floats, n_jobs: int | None
) -> Floats:
    """Count the rows at which each neighbour's class is not the full run's, (evaluations, K)."""
    absent = [held.folds.absent(fold) for fold in range(len(held.folds))]
    outputs = outputs_without(watching(run, inputs), absent, run.evaluated_steps.tolist(), n_jobs)
    chosen = map(held.target.chosen, outputs)
    return np.array([(each[1:] != each[0]).sum(axis=1) for each in chosen], float)


def _hypotheses(run: Trajectory[Any], held: HeldOut, planned: int) -> list[Hypothesis]:
    n, blind, stored = len(run.y), held.folds.blind, not isinstance(run.X, Missing)
    copies = n - len(np.unique(row_ids(run.X, run.y))) if stored else 0
    from_data = run.automatic_steps or _has_default_step(run, planned)
    weighted = run.sample_weight is not None and np.ptp(run.sample_weight) > 0
    counted = held.fold_mistakes is not None and np.isfinite(held.fold_mistakes[-1]).all()
    conditions = [
        (
            "The folds are drawn without regard to the rows' classes or groups",
            blind,
            "Train with KFold(K), with neither groups nor stratify, or scikit-learn's KFold.",
        ),
        (
            "No row repeats another",
            not copies,
            f"{copies:,} do, which ties the folds to the data. Drop the copies.",
        ),
        (
            "The step sizes do not come from the data",
            not from_data,
            "The automatic and the default step size both see the held-out rows. Give a number.",
        ),
        (
            "The rows have equal weights",
            not weighted,
            "Each run divides by a total that includes held-out rows. Leave out sample_weight.",
        ),
        (
            "Each fold's mistakes were counted",
            counted or not blind,
            "This run comes from a file or a checkpoint without them. Train it again.",
        ),
    ]
    assumptions = {
        "The rows are independent draws from the source of new rows": (
            "Subjects that recur, or a drift in time, break this."
        ),
        "The preprocessing, the start, the settings, the seeds and the number of steps were fixed "
        "before seeing these rows": "After trying J settings, ask for a confidence of 1 − δ/J.",
    }
    if not stored:
        del conditions[1]
        assumptions["No row repeats another"] = "The rows were not saved."
    return [
        *(checked(text, np.full(run.steps + 1, met), "", fix) for text, met, fix in conditions),
        *(Hypothesis(text, "assumed", detail, run.steps) for text, detail in assumptions.items()),
    ]


def _about_unlabelled(run: Trajectory[Any], inputs: Floats) -> list[Hypothesis]:
    repeated = len(inputs) - len(np.unique(row_ids(inputs)))
    if form_of(inputs) == form_of(run.X):
        ids = row_ids(np.concatenate([run.X, inputs]))
        repeated = len(inputs) - len(np.setdiff1d(ids[len(run.X) :], ids[: len(run.X)]))
    fresh = "No unlabelled row repeats a training row or another unlabelled one"
    independent = "The unlabelled rows are independent draws from the same source"
    remedy = f"{repeated:,} do. Give only fresh rows."
    return [
        checked(fresh, np.full(run.steps + 1, not repeated), "", remedy),
        Hypothesis(independent, "assumed", "", run.steps),
    ]


def _has_default_step(run: Trajectory[Any], planned: int) -> bool:
    """The default is the theory's safe step, which follows the largest rows."""
    is_module = isinstance(run.start, ReadsOwnRows)
    if not run.steps or np.ptp(run.step_sizes) or is_module or missing_parts(run):
        return False
    support = Support.of_sample(run.start, run.X, run.y.reshape(len(run.X), -1))
    safe = safe_step_size(run.start, run.loss, support, planned)
    return safe is not None and math.isclose(safe, run.step_sizes[0], rel_tol=1e-9)
