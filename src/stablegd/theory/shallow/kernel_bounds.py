"""Richards & Kuzborskij (2021), Theorem 2, on a run: the oracle Δ relaxed to a kernel problem.

Δ belongs to this sample, so its constants are the sample's and nothing is assumed of a population.
"""

import numpy as np

from stablegd.base.arrays import Floats, chunks
from stablegd.models.shallow import ShallowConstants
from stablegd.spectrum.tangent import tangent_kernel
from stablegd.theory.bound import Bound
from stablegd.theory.penalised import risk_at
from stablegd.theory.setting import Result, Setting
from stablegd.theory.shallow import formulas, kernel_formulas
from stablegd.theory.shallow.conditions import PAPER, paper_form
from stablegd.theory.shallow.interpolation import Decomposition, plain_singularity
from stablegd.theory.shallow.limit_bound import (
    BY_LIMIT_KERNEL,
    MOST_ROWS,
    limit_kernel_bound,
    too_many_rows,
)

_BY_LINEARISATION = Result(
    "oracle_by_linearisation",
    f"{PAPER}, Theorem 2, with a ridge",
    "oracle",
    "L_S(W) + ½(1/(ηT) + κ_S)·‖W − W₀‖², at kernel ridge solutions W",
)
_BY_EMPIRICAL_KERNEL = Result(
    "oracle_by_empirical_kernel",
    f"{PAPER}, Theorem 2",
    "oracle",
    "½(1/(ηT) + κ_S)·Q̂ + H²Q̂²/8, Q̂ = rᵀ(nK̂)⁻¹r",
)
_RESULTS = (_BY_LINEARISATION, _BY_EMPIRICAL_KERNEL, BY_LIMIT_KERNEL)
_MOST_RIDGES = 8
_LANDMARKS = 500
# The kernels and Q̂ square the data twice over, which must stay within float64.
_SIZES = (1e-40, 1e40)


def kernel_bounds(setting: Setting) -> list[Bound]:
    """Bound Δ by kernel ridge solutions, by the empirical kernel and by the limit kernel."""
    run, form = setting.run, paper_form(setting)
    input_norm, start_error = setting.sample.input_norm, setting.sample.start_error
    if max(input_norm, start_error) > _SIZES[1] or 0 < input_norm < _SIZES[0]:
        statement = "The data are of a size at which the kernel can be computed"
        form.append(setting.fact(statement, False, remedy="Standardise the inputs and targets."))
    if any(hypothesis.status == "failed" for hypothesis in form):
        return [setting.bound(result, None, form) for result in _RESULTS]

    constants = ShallowConstants.of(run.start, setting.sample)
    residuals = run.y.ravel() - run.start.predict(run.X).ravel()
    start_risk = float(np.mean(residuals**2)) / 2
    strengths = formulas.oracle_strength(constants, start_risk, setting.horizons)
    if setting.n <= MOST_ROWS:
        rows, parts = run.X, Decomposition.of(tangent_kernel(run.start, run.X), residuals)
    else:
        rows, parts = _through_landmarks(setting, residuals)
    return [
        _by_linearisation(setting, strengths, start_risk, rows, parts),
        _by_empirical_kernel(setting, constants, strengths, parts),
        limit_kernel_bound(setting, constants, strengths, residuals),
    ]


def _by_linearisation(
    setting: Setting, strengths: Floats, start_risk: float, rows: Floats, parts: Decomposition
) -> Bound:
    """Evaluate Δ's own objective where the linearised one is least, for a few strengths λ.

    That point is W₀ + Jᵀ(JJᵀ + nλI)⁻¹r. Any point bounds Δ at every step, so each step takes the
    best of them, and the bound does not depend on how well the system was solved.
    """
    run, curve = setting.run, np.full(len(strengths), start_risk)
    usable = strengths[np.isfinite(strengths) & (strengths > 0)]
    ridges = usable[::-1]
    if len(usable) > _MOST_RIDGES:
        # A strength within a factor √3 of the right one loses under 8% of the linearised objective.
        gaps = np.ceil((np.log(usable[0]) - np.log(usable[-1])) / np.log(3))
        ridges = np.geomspace(usable[-1], usable[0], min(_MOST_RIDGES, int(gaps) + 1))
    named = {"risk": start_risk, "squared_distance": 0.0}
    for ridge in ridges:
        coefficients = parts.solve(setting.n * float(ridge))
        if not np.abs(coefficients).max() < _SIZES[1] ** 4:
            continue
        move = run.start.jacobian_transpose_product(rows, coefficients)
        risk, squared_distance = risk_at(run, run.start.parameters + move), float(move @ move)
        values = risk + strengths * squared_distance / 2
        if values[-1] < curve[-1]:
            named = {"risk": risk, "squared_distance": squared_distance}
        curve = np.fmin(curve, values)
    return setting.bound(_BY_LINEARISATION, curve, paper_form(setting), named)


def _by_empirical_kernel(
    setting: Setting, constants: ShallowConstants, strengths: Floats, parts: Decomposition
) -> Bound:
    run, form, n = setting.run, paper_form(setting), setting.n
    statement = "The empirical kernel K̂ is invertible"
    reason = plain_singularity(run.X, n, run.start.parameters.size)
    if reason is None and n > MOST_ROWS:
        return setting.bound(_BY_EMPIRICAL_KERNEL, None, [*form, too_many_rows(setting)])
    if reason := reason or parts.singularity():
        singular = setting.fact(statement, False, reason, f"{_BY_LINEARISATION.name} still holds.")
        return setting.bound(_BY_EMPIRICAL_KERNEL, None, [*form, singular])
    smallest, squared_distance = float(parts.values[0]) / n, parts.squared_distance
    return setting.bound(
        _BY_EMPIRICAL_KERNEL,
        kernel_formulas.oracle_by_empirical_kernel(constants, strengths, squared_distance),
        [*form, setting.fact(statement, True, f"λmin(K̂) = {smallest:.3g}.")],
        {"H": constants.model_curvature, "Q": squared_distance, "lambda_min": smallest},
    )


def _through_landmarks(setting: Setting, residuals: Floats) -> tuple[Floats, Decomposition]:
    """Fit every row, but move only along the gradients of a few (Nyström's method).

    Returns those rows, and a decomposition whose `solve` gives the coefficients of their gradients.
    """
    net, inputs = setting.run.start, setting.run.X
    landmarks = inputs[np.random.default_rng(0).permutation(setting.n)[:_LANDMARKS]]
    own = Decomposition.of(tangent_kernel(net, landmarks), np.zeros(len(landmarks)))
    basis = own.vectors[:, own.reliable] / np.sqrt(own.values[own.reliable])
    moments, pull = np.zeros((basis.shape[1],) * 2), np.zeros(basis.shape[1])
    for rows in chunks(setting.n, len(landmarks)):
        features = tangent_kernel(net, inputs[rows], landmarks) @ basis
        moments += features.T @ features
        pull += features.T @ residuals[rows]
    fit = Decomposition.of(moments, pull)
    return landmarks, Decomposition(fit.values, basis @ fit.vectors, fit.residuals)
