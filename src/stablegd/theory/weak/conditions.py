"""The hypotheses that Richards & Rabbat's results share, judged on a run."""

import numpy as np

from stablegd.base.arrays import Floats
from stablegd.models.losses import LOSSES
from stablegd.theory.bound import ROUNDING, Hypothesis, checked, shown_below
from stablegd.theory.setting import Setting, largest_steps

PAPER = "Richards & Rabbat 2021"


def known_loss(setting: Setting) -> Hypothesis:
    known = any(type(setting.run.loss) is type(loss) for loss in LOSSES.values())
    return setting.fact("The loss is convex and smooth", known, remedy="Use a built-in loss.")


def small_step(setting: Setting, smoothness_by_step: Floats, limit: float) -> Hypothesis:
    return step_within(setting.run.step_sizes, smoothness_by_step, limit)


def constant_step(step_sizes: Floats) -> Hypothesis:
    same = np.concatenate([[True], step_sizes == step_sizes[:1]])
    return checked("The step size is constant", same, "", "Use one step size throughout.")


def step_within(step_sizes: Floats, smoothness_by_step: Floats, limit: float) -> Hypothesis:
    """Judge ηβ ≤ limit, with or without a run."""
    largest, beta = largest_steps(step_sizes), smoothness_by_step[-1]
    # β does not grow as the step shrinks, so limit/β at this step size is small enough.
    remedy = (
        f"A step of {shown_below(limit / beta)} would do."
        if 0 < beta < np.inf
        else "Use a smaller step."
    )
    return checked(
        f"The step is small: ηβ ≤ {limit:g}",
        largest * smoothness_by_step <= limit * ROUNDING,
        f"η = {largest[-1]:.3g} and β = {beta:.3g}.",
        remedy,
    )
