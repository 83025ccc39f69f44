"""A bound on one named model's true share of wrong classes, however it was trained."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from stablegd.base.arrays import Floats, Indices
from stablegd.base.errors import InputError
from stablegd.base.rows import form_of
from stablegd.heldout.copies import row_ids
from stablegd.heldout.indexing import as_indexable, digests
from stablegd.heldout.result import HeldOut
from stablegd.models.examples import ReadsOwnRows, read_inputs
from stablegd.models.smoothness import Support
from stablegd.optim.algorithm import DefaultStep
from stablegd.theory.bound import Bound, Hypothesis, checked
from stablegd.training.facts import Facts
from stablegd.training.problem import by_name
from stablegd.training.recipe import Missing
from stablegd.training.replay import outputs_without, watching
from stablegd.training.steps import safe_step_size
from stablegd.training.trajectory import Trajectory, missing_parts, require_run

# A condition, whether it is met or None if that is unknown, and the remedy
_Condition = tuple[str, bool | None, str]
_SPLITS_OF_THE_LEVEL = np.linspace(0, 1, 101)[:, None]


@dataclass(frozen=True)
class _Evidence:
    """What a result shows, at each of its evaluated steps.

    Attributes:
        shares: Each step's share of δ, which is fixed in advance.
        disagreements: On the u unlabelled rows, between the first fold's model and `model`.
        repeated: The number of those rows that repeat another, or a training row.
    """

    steps: Indices
    shares: Floats
    conditions: list[_Condition]
    model: Any
    disagreements: Floats | None = None
    u: int = 0
    repeated: int = 0


def error_bound(
    run: Trajectory[Any] | HeldOut,
    confidence: float = 0.95,
    unlabelled: object = None,
    *,
    n_jobs: int | None = None,
) -> Bound:
    """Bound the true share of wrong classes of one model, which is returned as the bound's `model`.

    The first fold's model never saw that fold, so its mistakes there are binomial, and the bound
    is their Clopper-Pearson limit. Half of δ = 1 − confidence goes to the last planned step, and
    the rest is shared among the earlier ones. `value` is at the last step, and
    `curve[run.best_step]` at the best. The curve is infinite at steps that were not evaluated.

    Args:
        run: What `train` or `cross_fit` returned for classes, with `neighbours=KFold(K)`.
        confidence: The least probability that it holds at all those steps together.
        unlabelled: Fresh rows from the same source. Without them the bound is on **the first
            fold's model**. With them it is on **the model of all rows**, and allows for how often
            the two disagree. For a Run, this trains all its runs again.
        n_jobs: Workers for that, as for `train`.

    Raises:
        InputError: There are no held-out rows, or the targets are not classes.
    """
    if not isinstance(run, HeldOut):
        require_run(run, whole=False)
    if not isinstance(confidence, numbers.Real) or not 0 < float(confidence) < 1:
        raise InputError(
            f"confidence is {confidence!r}. Use a number between 0 and 1, such as 0.95."
        )
    if (held := run if isinstance(run, HeldOut) else run.held_out) is None:
        raise InputError("The bound needs held-out rows. Train with neighbours=KFold(5).")
    if held.origin is None:
        raise InputError(
            "These folds share their choices, so none is independent of its rows. Give the "
            "estimator to cross_fit, and that result to error_bound."
        )
    if held.classes is None:
        raise InputError(
            "The bound is on the share of wrong classes, and this run's targets are not classes. "
            "For numbers, read run.held_out_risk."
        )
    if isinstance(held.origin, tuple):
        run = Trajectory(*held.origin, held, Facts({}, None)) if isinstance(run, HeldOut) else run
        found = _of_run(run, held, unlabelled, n_jobs)
    else:
        found = _of_cross_fit(held, unlabelled)
    delta, last, m = 1 - confidence, int(found.steps[-1]), len(held.folds.tests[0])
    curve, levels = np.full(last + 1, np.inf), delta * found.shares
    constants = {"δ": delta, "α": levels[-1], "m": m}
    if held.fold_mistakes is not None:
        mistakes = held.fold_mistakes[:, 0]
        limits, constants["mistakes"] = upper_limit(mistakes, m, levels), mistakes[-1]
        if found.disagreements is not None:
            limits = joint_limit(mistakes, m, found.disagreements, found.u, levels)
            constants |= {"u": found.u, "disagreements": found.disagreements[-1]}
        curve[found.steps] = np.where(np.isnan(limits) | (levels == 0), np.inf, limits.clip(max=1))
    whole, sizes = unlabelled is not None, np.bincount(held.target.class_numbers)
    return Bound(
        name=f"error of the {'model of all rows' if whole else 'first neighbour'}",
        source="Clopper & Pearson 1934" + ", joined by Fisher's method" * whole,
        quantity="true error",
        side="upper",
        formula=(
            "max_λ U(mistakes, m, c^λ) + U(disagreements, u, c^(1−λ)), for c·(1 − ln c) = α"
            if whole
            else "U(mistakes, m, α)"
        )
        + ", where U is the upper Clopper-Pearson limit",
        curve=curve,
        # Always choosing the commonest class does about this well.
        trivial=np.full(last + 1, 1 - sizes.max() / sizes.sum()),
        hypotheses=_hypotheses(held, found, last),
        constants={name: float(value) for name, value in constants.items()},
        model=found.model,
    )


def upper_limit(hits: Floats, trials: Any, level: Any) -> Floats:
    """Return the rate p at which P(Binomial(trials, p) ≤ hits) = level, or 1 if all were hits."""
    limits = special.betainccinv(hits + 1, np.maximum(trials - hits, 1), level)
    return np.where(hits == trials, 1.0, limits)


def joint_limit(x: Floats, m: int, z: Floats, u: int, level: Floats) -> Floats:
    """Return an upper limit on e + d, from x ~ Binomial(m, e) and z ~ Binomial(u, d).

    The product of their p-values is at most c with probability c·(1 − ln c) (Fisher 1932). Each
    step of a grid on how c is split takes the looser end for both terms.
    """
    c, shares = np.exp(-special.gammainccinv(2, level)), _SPLITS_OF_THE_LEVEL
    sums = upper_limit(x, m, c ** shares[1:]) + upper_limit(z, u, c ** (1 - shares[:-1]))
    return np.asarray(sums.max(axis=0))


def _of_run(
    run: Trajectory[Any], held: HeldOut, unlabelled: object, n_jobs: int | None
) -> _Evidence:
    planned, every, steps = run.recipe.steps, run.evaluate_every, run.evaluated_steps
    # An interruption can end a run at a step that was not planned.
    shares = (steps % every == 0) / max(1, 2 * math.ceil(planned / every))
    shares[steps == planned] = 0.5 if planned else 1
    copies = None if isinstance(run.X, Missing) else len(run.y) - len(set(row_ids(run.X, run.y)))
    default = isinstance(run.algorithm.step_size, DefaultStep) or _has_default_step(run, planned)
    counted = held.fold_mistakes is not None and np.isfinite(held.fold_mistakes[-1]).all()
    counted = counted and (held.first_model is not None or unlabelled is not None)
    conditions = [
        _distinct(copies),
        (
            "The step sizes do not come from the data",
            not (run.automatic_steps or default),
            "The automatic and the default step size both see the held-out rows. Give a number.",
        ),
        (
            "The rows have equal weights",
            run.sample_weight is None or not np.ptp(run.sample_weight),
            "Each run divides by a total that includes held-out rows. Leave out sample_weight.",
        ),
        (
            "The first fold's mistakes were counted, and its model is kept",
            bool(counted or not held.folds.blind),
            "This run comes from a file or a checkpoint without them. Train it again.",
        ),
    ]
    if unlabelled is None or held.fold_mistakes is None:
        return _Evidence(steps, shares, conditions, held.first_model)
    inputs = read_inputs(run.start, by_name(unlabelled, run.recipe.problem.columns), "unlabelled")[
        1
    ]
    # All neighbours are trained again, since a stack rounds otherwise than a run alone.
    absent = [held.folds.absent(fold) for fold in range(len(held.folds))]
    outputs = outputs_without(watching(run, inputs), absent, steps.tolist(), n_jobs)
    counts = np.array([np.sum(each[0] != each[1]) for each in map(held.target.chosen, outputs)])
    known = run.X if form_of(inputs) == form_of(run.X) else inputs[:0]
    repeated = _repeats(row_ids(np.concatenate([known, inputs])), len(inputs))
    return _Evidence(steps, shares, conditions, run.model, 1.0 * counts, len(inputs), repeated)


def _of_cross_fit(held: HeldOut, unlabelled: object) -> _Evidence:
    origin, steps = held.origin, np.zeros(1, np.intp) if held.steps is None else held.steps
    shares = np.full(len(steps), 0.5 / max(1, origin.earlier))
    shares[-1] = 0.5 if origin.earlier else 1
    kept = (
        "The first fold's model is kept",
        held.first_model is not None,
        "A later call overwrote it, or a worker could not pickle it. Build it inside fit.",
    )
    conditions = [_distinct(origin.copies), kept]
    if unlabelled is None or held.first_model is None:
        return _Evidence(steps, shares, conditions, held.first_model)
    rows = as_indexable(
        by_name(unlabelled, tuple(getattr(origin.X, "columns", ())) or None), "unlabelled"
    )
    first, full = (origin.classify(model, rows) for model in (held.first_model, held.model))
    # Only the models that were returned are at hand.
    counts = np.append(np.full(len(steps) - 1, np.nan), np.sum(first != full))
    repeated = _repeats(np.array([*digests(origin.X), *digests(rows)]), len(full))
    return _Evidence(steps, shares, conditions, held.model, counts, len(full), repeated)


def _distinct(copies: int | None) -> _Condition:
    if copies is None:
        return "No row repeats another", None, "The rows were not saved."
    remedy = f"{copies:,} do, which ties the folds to the data. Drop the copies."
    return "No row repeats another", not copies, remedy


def _repeats(ids: Any, u: int) -> int:
    """Count those of the last u rows that equal an earlier one."""
    return u - len(np.setdiff1d(ids[-u:], ids[:-u]))


def _hypotheses(held: HeldOut, found: _Evidence, last: int) -> list[Hypothesis]:
    conditions: list[_Condition] = [
        (
            "The folds are drawn without regard to the rows' values, classes or groups",
            held.folds.blind,
            "Train with KFold(K), with neither groups nor stratify, or scikit-learn's KFold. A "
            "number of folds, like KFold in a run file of format 1, sorts the rows first.",
        ),
        *found.conditions,
        (
            "The rows are independent draws from the source of new rows",
            None,
            "Subjects that recur, or a drift in time, break this.",
        ),
        (
            "The preprocessing, the start, the settings, the seeds and the number of steps were "
            "fixed before seeing these rows",
            None,
            "After trying J settings, ask for a confidence of 1 − δ/J.",
        ),
    ]
    if found.u:
        fresh = "No unlabelled row repeats a training row or another unlabelled one"
        conditions.append(
            (fresh, not found.repeated, f"{found.repeated:,} do. Give only fresh rows.")
        )
        conditions.append(
            ("The unlabelled rows are independent draws from the same source", None, "")
        )
    return [
        Hypothesis(text, "assumed", detail, last)
        if met is None
        else checked(text, np.full(last + 1, met), "", detail)
        for text, met, detail in conditions
    ]


def _has_default_step(run: Trajectory[Any], planned: int) -> bool:
    """The default is the theory's safe step, which follows the largest rows."""
    is_module = isinstance(run.start, ReadsOwnRows)
    if not run.steps or np.ptp(run.step_sizes) or is_module or missing_parts(run):
        return False
    support = Support.of_sample(run.start, run.X, run.y.reshape(len(run.X), -1))
    safe = safe_step_size(run.start, run.loss, support, planned)
    return safe is not None and math.isclose(safe, run.step_sizes[0], rel_tol=1e-9)
