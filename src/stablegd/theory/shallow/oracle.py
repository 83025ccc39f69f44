"""The oracle of Richards & Kuzborskij (2021): the best trade of training risk against distance."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from stablegd.base.arrays import as_count
from stablegd.base.errors import InputError
from stablegd.models.shallow import ShallowConstants
from stablegd.models.two_layer import TwoLayerNet
from stablegd.theory.penalised import minimise, ridge, risk_at
from stablegd.theory.setting import Setting
from stablegd.theory.shallow import formulas
from stablegd.theory.shallow.conditions import paper_form
from stablegd.training.trajectory import Trajectory, require_plain_descent

_TOLERANCE = 1e-4
_MOST_EVALUATIONS = 500


@dataclass(frozen=True, eq=False, repr=False)
class Oracle:
    """The best point found for Δ = min_W L_S(W) + ½λ‖W − W₀‖².

    Attributes:
        value: The objective at `model`, and so an upper bound on Δ.
        lower_bound: A lower bound on Δ, from the gradient at `model` and Equation 17.
        model: The best network found.
        risk: The measured training risk of `model`.
        distance: The measured ‖W − W₀‖ of `model`.
    """

    value: float
    lower_bound: float
    model: TwoLayerNet
    risk: float
    distance: float

    @property
    def converged(self) -> bool:
        """Whether the two bounds agree to one part in 10,000, so that `value` is Δ to as much."""
        return self.value - self.lower_bound <= _TOLERANCE * self.value

    def __repr__(self) -> str:
        verdict = "converged" if self.converged else f"not converged; Δ ≥ {self.lower_bound:.3g}"
        return f"<Oracle: Δ ≤ {self.value:.3g} ({verdict})>"


def oracle(run: Trajectory[Any], step: int | None = None) -> Oracle:
    """Minimise L_S(W) + ½λ‖W − W₀‖², with λ = 1/(ηT) + H·√(2·L_S(W₀)), by L-BFGS.

    The minimum Δ bounds the training risk at step T (Richards & Kuzborskij 2021, Lemma 2) and, with
    a factor, the true risk (Corollary 2). `bounds` checks the hypotheses of both. ηT is the sum of
    the first T step sizes, and H = Cx²·B2/√m takes the sample's largest ‖x‖ as Cx.

    The search starts from the last checkpoint up to step T, and again from W₀ unless it converged.

    Args:
        run: Plain descent on the squared loss, training the first layer of a `TwoLayerNet`.
        step: T. The default is the run's last step.

    Raises:
        InputError: The run is outside the paper's setting, or did not take that many steps.
    """
    require_plain_descent(run)
    step = run.steps if step is None else as_count(step, "step", 0)
    if step > run.steps:
        raise InputError(f"step is {step}, but the run took {run.steps}. Use 0 to {run.steps}.")
    with np.errstate(over="ignore", invalid="ignore"):
        setting = Setting(run)
        if unmet := [h for h in paper_form(setting) if h.status == "failed"]:
            needs = " ".join(f"{h.statement}: not so. {h.detail}" for h in unmet)
            raise InputError(f"The oracle is defined in Richards & Kuzborskij's setting. {needs}")
        found = search(setting, step, _MOST_EVALUATIONS)
        if found.converged:
            return found
        again = search(setting, step, _MOST_EVALUATIONS, from_start=True)
    return min(found, again, key=lambda candidate: candidate.value)


def search(setting: Setting, step: int, max_evaluations: int, from_start: bool = False) -> Oracle:
    """Search from the last checkpoint up to `step`, or the start, which is always a candidate."""
    run, origin = setting.run, setting.run.start.parameters
    constants = ShallowConstants.of(run.start, setting.sample)
    start_risk = risk_at(run, origin)
    strength = formulas.oracle_strength(constants, start_risk, setting.horizons[step])
    if not np.isfinite(strength) or start_risk == 0:
        return Oracle(start_risk, start_risk, run.start, start_risk, 0.0)

    latest = run.checkpoint_models[np.searchsorted(run.checkpoints, step, side="right") - 1]
    first_guess = origin if from_start else latest.parameters
    best = minimise(run, step, ridge(float(strength)), first_guess, max_evaluations)
    model, risk = best.model, best.risk
    value = risk + float(strength) * best.squared_distance / 2
    if not value < start_risk:
        model, risk, value = run.start, start_risk, start_risk
    move = model.parameters - origin
    errors = model.predict(run.X).ravel() - run.y.ravel()
    gradient = model.jacobian_transpose_product(run.X, errors / setting.n) + strength * move
    floor = formulas.oracle_floor(
        constants, strength, np.array(risk), np.array(value), np.array(np.linalg.norm(gradient))
    )
    return Oracle(value, float(floor), model, risk, float(np.linalg.norm(move)))
