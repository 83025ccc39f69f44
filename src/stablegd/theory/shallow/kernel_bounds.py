"""Richards & Kuzborskij (2021), Theorem 2, on a run: the oracle Δ relaxed to a kernel problem.

Δ belongs to this sample, so its constants are the sample's and nothing is assumed of a population.
"""

import numpy as np
from scipy import stats

from stablegd.base.arrays import Floats, chunks
from stablegd.models.shallow import ShallowConstants
from stablegd.spectrum.limit import limit_kernel
from stablegd.spectrum.tangent import tangent_kernel
from stablegd.theory.bound import Bound, Hypothesis
from stablegd.theory.penalised import lowest, risk_at
from stablegd.theory.setting import Result, Setting
from stablegd.theory.shallow import PAPER, formulas
from stablegd.theory.shallow.conditions import paper_form, shown_width
from stablegd.theory.shallow.formulas import FAILURE_PROBABILITY
from stablegd.theory.shallow.linearisation import Decomposition, plain_singularity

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
_BY_LIMIT_KERNEL = Result(
    "oracle_by_limit_kernel",
    f"{PAPER}, Theorem 2",
    "oracle",
    "(1/(ηT) + κ_S)·Q + H²Q²/2, Q = rᵀ(nK)⁻¹r",
)
_RESULTS = (_BY_LINEARISATION, _BY_EMPIRICAL_KERNEL, _BY_LIMIT_KERNEL)

_MOST_RIDGES = 8
_LANDMARKS = 500
# The kernels and Q̂ square the data twice over, which must stay within float64.
_SIZES = (1e-40, 1e40)
_MOST_ROWS = 2000
# Up to here the kernel is worth computing only to say what width it would need.
_FEW_ROWS = 300
_IMPLAUSIBLE = 1e-6
_INVERTIBLE = "The limit kernel K is invertible"
_WIDE = "The network is wide: independent neurons ≥ 2G⁴·ln(2n/δ)/λmin(K)²"


def kernel_bounds(setting: Setting) -> list[Bound]:
    """Bound Δ by kernel ridge solutions, by the empirical kernel and by the limit kernel."""
    run, form = setting.run, paper_form(setting)
    input_norm, start_error = setting.sample.input_norm, setting.sample.start_error
    if max(input_norm, start_error) > _SIZES[1] or 0 < input_norm < _SIZES[0]:
        statement = "The data are of a size at which the kernel can be computed"
        form.append(setting.fact(statement, False, remedy="Standardise the inputs and targets."))
    if setting.rules_out(form):
        return [setting.bound(result, None, form) for result in _RESULTS]

    constants = ShallowConstants.of(run.start, setting.sample)
    residuals = run.y.ravel() - run.start.predict(run.X).ravel()
    start_risk = float(np.mean(residuals**2)) / 2
    strengths = formulas.oracle_strength(constants, start_risk, setting.horizons)
    if setting.n <= _MOST_ROWS:
        rows, parts = run.X, Decomposition.of(tangent_kernel(run.start, run.X), residuals)
    else:
        rows, parts = _through_landmarks(setting, residuals)
    return [
        _by_linearisation(setting, strengths, start_risk, rows, parts),
        _by_empirical_kernel(setting, constants, strengths, parts),
        _by_limit_kernel(setting, constants, strengths, residuals),
    ]


def _by_linearisation(
    setting: Setting, strengths: Floats, start_risk: float, rows: Floats, parts: Decomposition
) -> Bound:
    """Evaluate Δ's own objective where the linearised one is least, for a few strengths λ.

    That point is W₀ + Jᵀ(JJᵀ + nλI)⁻¹r. Any point bounds Δ at every step, so each step takes the
    best of them, and the bound does not depend on how well the system was solved.
    """
    run, usable = setting.run, strengths[np.isfinite(strengths) & (strengths > 0)]
    ridges = usable[::-1]
    if len(usable) > _MOST_RIDGES:
        # A strength within a factor √3 of the right one loses under 8% of the linearised objective.
        gaps = np.ceil((np.log(usable[0]) - np.log(usable[-1])) / np.log(3))
        ridges = np.geomspace(usable[-1], usable[0], min(_MOST_RIDGES, int(gaps) + 1))
    points, curves = [(start_risk, 0.0)], [np.full(len(strengths), start_risk)]
    for ridge in ridges:
        coefficients = parts.solve(setting.n * float(ridge))
        if np.abs(coefficients).max() < _SIZES[1] ** 4:
            move = run.start.jacobian_transpose_product(rows, coefficients)
            risk, squared_distance = risk_at(run, run.start.parameters + move), float(move @ move)
            points.append((risk, squared_distance))
            curves.append(risk + strengths * squared_distance / 2)
    curve, best = lowest(curves)
    named = {"risk": points[best][0], "squared_distance": points[best][1]}
    return setting.bound(_BY_LINEARISATION, curve, paper_form(setting), named)


def _by_empirical_kernel(
    setting: Setting, constants: ShallowConstants, strengths: Floats, parts: Decomposition
) -> Bound:
    run, form, n = setting.run, paper_form(setting), setting.n
    statement = "The empirical kernel K̂ is invertible"
    reason = plain_singularity(run.X, n, run.start.parameters.size)
    if reason is None and n > _MOST_ROWS:
        return setting.bound(_BY_EMPIRICAL_KERNEL, None, [*form, _too_many_rows(setting)])
    if reason := reason or parts.singularity():
        singular = setting.fact(statement, False, reason, f"{_BY_LINEARISATION.name} still holds.")
        return setting.bound(_BY_EMPIRICAL_KERNEL, None, [*form, singular])
    smallest, squared_distance = float(parts.values[0]) / n, parts.squared_distance
    curve = formulas.oracle_by_empirical_kernel(constants, strengths, squared_distance)
    invertible = setting.fact(statement, True, f"λmin(K̂) = {smallest:.3g}.")
    named = {"H": constants.model_curvature, "Q": squared_distance, "lambda_min": smallest}
    return setting.bound(_BY_EMPIRICAL_KERNEL, curve, [*form, invertible], named)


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


def _by_limit_kernel(
    setting: Setting, constants: ShallowConstants, strengths: Floats, residuals: Floats
) -> Bound:
    """Evaluate the bound for a run in the paper's setting, with the sample's constants."""
    net, inputs, n = setting.run.start, setting.run.X, setting.n
    draws, random_start = _random_start(setting)
    hypotheses = [*paper_form(setting), random_start]

    def refused(*reasons: Hypothesis) -> Bound:
        return setting.bound(_BY_LIMIT_KERNEL, None, [*hypotheses, *reasons])

    if random_start.status == "failed":
        return refused()
    if reason := plain_singularity(inputs, n, None):
        return refused(setting.fact(_INVERTIBLE, False, reason))
    # The trace of K is at most G², which caps its smallest eigenvalue before it is computed.
    cap = constants.squared_slope / n
    fewest = formulas.sufficient_draws(constants, n, cap, FAILURE_PROBABILITY)
    if n > _FEW_ROWS and draws < fewest:
        return refused(_width_condition(setting, draws, fewest, "more than "))
    if n > _MOST_ROWS:
        return refused(_too_many_rows(setting))

    limit = limit_kernel(inputs, net.activation)
    # Taking the quadrature error off every eigenvalue keeps both λ and Q on the safe side.
    parts = Decomposition.of(limit.matrix - limit.error * np.eye(n), residuals)
    if reason := parts.singularity():
        return refused(setting.fact(_INVERTIBLE, False, reason))
    smallest = float(parts.values[0]) / n
    needed = formulas.sufficient_draws(constants, n, smallest, FAILURE_PROBABILITY)
    allowed = formulas.kernel_deviation(constants, n, draws, FAILURE_PROBABILITY)
    deviation = np.abs(np.linalg.eigvalsh(tangent_kernel(net, inputs) - limit.matrix)).max() / n
    hypotheses += [
        setting.fact(_INVERTIBLE, True, f"λmin(K) = {smallest:.3g}."),
        _width_condition(setting, draws, needed),
        setting.fact(
            f"‖K̂ − K‖ ≤ γ, as it is with probability {1 - FAILURE_PROBABILITY:g} (Proposition 1)",
            deviation <= allowed,
            f"It measures {deviation:.3g}, and γ = {allowed:.3g}.",
            "Draw another start.",
        ),
    ]
    named = {
        "G": constants.model_slope,
        "H": constants.model_curvature,
        "Q": parts.squared_distance,
        "lambda_min": smallest,
        "gamma": allowed,
        "delta": FAILURE_PROBABILITY,
        "independent_neurons": draws,
    }
    curve = formulas.oracle_by_limit_kernel(constants, strengths, parts.squared_distance)
    return setting.bound(_BY_LIMIT_KERNEL, curve, hypotheses, named)


def _too_many_rows(setting: Setting) -> Hypothesis:
    return setting.fact(
        f"There are at most {_MOST_ROWS:,} rows, so that the kernel is cheap to invert",
        False,
        f"There are {setting.n:,}. Call interpolant or limit_kernel yourself, or use fewer rows.",
    )


def _random_start(setting: Setting) -> tuple[int, Hypothesis]:
    """Count the independent neurons. Copies of a neuron, whatever their sign, count once."""
    hidden = setting.run.start.hidden
    aligned = hidden * np.copysign(1.0, hidden[:, :1])
    _, first, copies = np.unique(aligned, axis=0, return_index=True, return_counts=True)
    entries = hidden[first].ravel()
    statement = "The hidden weights start as N(0, 1) draws, independent of the data"
    spread, law = float(entries @ entries), stats.chi2(entries.size)
    chance = min(stats.ks_1samp(entries, stats.norm.cdf).pvalue, law.cdf(spread), law.sf(spread))
    if copies.min() != copies.max():
        detail = "Some neurons are repeated more often than others."
    elif chance < _IMPLAUSIBLE:
        detail = (
            f"They do not look like such draws: their mean is {entries.mean():.3g} and their "
            f"standard deviation {entries.std():.3g}."
        )
    else:
        detail = f"{len(first):,} of the {len(hidden):,} neurons count as independent."
        return len(first), setting.assumed(statement, detail)
    return len(first), setting.fact(statement, False, detail, "Start from TwoLayerNet.random.")


def _width_condition(setting: Setting, draws: int, needed: float, hedge: str = "") -> Hypothesis:
    width = setting.run.start.width
    shown = shown_width(np.ceil(needed) * (width // draws))
    return setting.fact(
        _WIDE,
        draws >= needed,
        f"The width is {width:,}, and these {setting.n:,} rows need {hedge}{shown}.",
        "Use a wider network, or fewer rows.",
    )
