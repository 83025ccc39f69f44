"""Richards & Kuzborskij (2021), Theorem 2 with the limit kernel, on a run."""

import math

import numpy as np
from scipy import stats

from stablegd.base.arrays import Floats
from stablegd.models.shallow import ShallowConstants
from stablegd.spectrum.limit import limit_kernel
from stablegd.spectrum.tangent import tangent_kernel
from stablegd.theory.bound import Bound, Hypothesis
from stablegd.theory.setting import Result, Setting
from stablegd.theory.shallow import kernel_formulas
from stablegd.theory.shallow.conditions import PAPER, paper_form
from stablegd.theory.shallow.interpolation import Decomposition, plain_singularity
from stablegd.theory.shallow.kernel_formulas import FAILURE_PROBABILITY

BY_LIMIT_KERNEL = Result(
    "oracle_by_limit_kernel",
    f"{PAPER}, Theorem 2",
    "oracle",
    "(1/(ηT) + κ_S)·Q + H²Q²/2, Q = rᵀ(nK)⁻¹r",
)
MOST_ROWS = 2000
# Up to here the kernel is worth computing only to say what width it would need.
_FEW_ROWS = 300
_IMPLAUSIBLE = 1e-6
_INVERTIBLE = "The limit kernel K is invertible"
_WIDE = "The network is wide: independent neurons ≥ 2G⁴·ln(2n/δ)/λmin(K)²"


def limit_kernel_bound(
    setting: Setting, constants: ShallowConstants, strengths: Floats, residuals: Floats
) -> Bound:
    """Evaluate the bound for a run in the paper's setting, with the sample's constants."""
    net, inputs, n = setting.run.start, setting.run.X, setting.n
    draws, random_start = _random_start(setting)
    hypotheses = [*paper_form(setting), random_start]

    def refused(*reasons: Hypothesis) -> Bound:
        return setting.bound(BY_LIMIT_KERNEL, None, [*hypotheses, *reasons])

    if random_start.status == "failed":
        return refused()
    if reason := plain_singularity(inputs, n, None):
        return refused(setting.fact(_INVERTIBLE, False, reason))
    # The trace of K is at most G², which caps its smallest eigenvalue before it is computed.
    fewest = kernel_formulas.sufficient_draws(
        constants, n, constants.squared_slope / n, FAILURE_PROBABILITY
    )
    if n > _FEW_ROWS and draws < fewest:
        return refused(_width_condition(setting, draws, fewest, "more than "))
    if n > MOST_ROWS:
        return refused(too_many_rows(setting))

    limit = limit_kernel(inputs, net.activation)
    # Taking the quadrature error off every eigenvalue keeps both λ and Q on the safe side.
    parts = Decomposition.of(limit.matrix - limit.error * np.eye(n), residuals)
    if reason := parts.singularity():
        return refused(setting.fact(_INVERTIBLE, False, reason))
    smallest = float(parts.values[0]) / n
    needed = kernel_formulas.sufficient_draws(constants, n, smallest, FAILURE_PROBABILITY)
    allowed = kernel_formulas.kernel_deviation(constants, n, draws, FAILURE_PROBABILITY)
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
    curve = kernel_formulas.oracle_by_limit_kernel(constants, strengths, parts.squared_distance)
    return setting.bound(BY_LIMIT_KERNEL, curve, hypotheses, named)


def too_many_rows(setting: Setting) -> Hypothesis:
    return setting.fact(
        f"There are at most {MOST_ROWS:,} rows, so that the kernel is cheap to invert",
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
    enough = np.ceil(needed) * (width // draws)
    shown = f"{math.ceil(enough):,}" if enough < 1e15 else f"{enough:.3g}"
    return setting.fact(
        _WIDE,
        draws >= needed,
        f"The width is {width:,}, and these {setting.n:,} rows need {hedge}{shown}.",
        "Use a wider network, or fewer rows.",
    )
