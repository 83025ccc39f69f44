"""The constants that the general theorems start from, and the hypotheses that they rest on.

The constants are derived for a model, or declared and then tested against the run and its measured
eigenvalues. The theorems are evaluated from `Premises` alone, so the same code serves a run and a
plan for one.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stablegd.base.arrays import Floats, Indices
from stablegd.base.errors import InputError
from stablegd.base.weighted import sums_before
from stablegd.models.losses import LOSSES
from stablegd.models.smoothness import HasDerivativeBounds, Smoothness, Support, smoothness
from stablegd.spectrum.hessian import Curvature
from stablegd.theory.bound import (
    ROUNDING,
    Hypothesis,
    any_failed,
    checked,
    shown_above,
    shown_below,
)
from stablegd.theory.declared import Constants
from stablegd.theory.setting import Setting, largest_steps
from stablegd.theory.weak.formulas import risk_support
from stablegd.training.trajectory import Trajectory

# Each constant's symbol in `Bound.constants`, its attribute, and what it claims.
_CLAIMS = {
    "L": ("lipschitz", "‖∇ℓ‖ ≤ L"),
    "beta": ("smoothness", "‖∇²ℓ‖ ≤ β"),
    "rho": ("hessian_lipschitz", "‖∇³ℓ‖ ≤ ρ"),
    "epsilon": ("weak_convexity", "∇²ℓ ⪰ −εI"),
}
_DECLARE = "declare the constants of your own loss with constants=Constants(...)."


def known_loss(setting: Setting) -> Hypothesis:
    known = any(type(setting.run.loss) is type(loss) for loss in LOSSES.values())
    return setting.fact("The loss is convex and smooth", known, remedy="Use a built-in loss.")


def step_within(step_sizes: Floats, smoothness_by_step: Floats, limit: float) -> Hypothesis:
    """Judge ηβ ≤ limit, with or without a run."""
    largest, beta = largest_steps(step_sizes), smoothness_by_step[-1]
    # β does not grow as the step shrinks, so limit/β at this step size is small enough.
    finite = 0 < beta < np.inf
    remedy = f"A step of {shown_below(limit / beta)} would do." if finite else "Use a smaller step."
    return checked(
        f"The step is small: ηβ ≤ {limit:g}",
        largest * smoothness_by_step <= limit * ROUNDING,
        f"η = {largest[-1]:.3g} and β = {beta:.3g}.",
        remedy,
    )


@dataclass(frozen=True)
class Premises:
    """Step sizes (steps,), the constants at each step (steps + 1,), and what those rest on.

    Attributes:
        grounds: The hypotheses behind derived constants.
        claims: The hypothesis behind each declared constant, by its symbol.
        step_limit: The largest ηβ at which runs stay where the constants hold.
        support: What the constants were derived from, or None if they were declared.
        negativity: ε_s at each step (steps + 1,), if it was measured.
    """

    step_sizes: Floats
    constants: Smoothness
    grounds: Sequence[Hypothesis] = ()
    claims: Mapping[str, Hypothesis] = field(default_factory=dict)
    step_limit: float = math.inf
    support: Support | None = None
    negativity: Floats | None = None

    def needing(self, *symbols: str) -> list[Hypothesis]:
        """Return the hypotheses of a result that uses these constants."""
        return [*self.grounds, *(self.claims[name] for name in symbols if name in self.claims)]

    def small_step(self, limit: float) -> Hypothesis:
        return step_within(self.step_sizes, self.constants.smoothness, min(limit, self.step_limit))

    def at(self, steps: Indices) -> Smoothness:
        """Return the constants of some of the steps."""
        return Smoothness(*(getattr(self.constants, f.name)[steps] for f in fields(Smoothness)))

    @property
    def named(self) -> dict[str, float]:
        """The constants at the last step, by symbol."""
        return {
            symbol: float(getattr(self.constants, attribute)[-1])
            for symbol, (attribute, _) in _CLAIMS.items()
        }


class _Measured:
    """The Hessian's ends at each of a run's checkpoints, with the error of each."""

    def __init__(self, run: Trajectory[Any], curvatures: Sequence[Curvature]) -> None:
        if not (
            isinstance(curvatures, Sequence)
            and len(curvatures) == len(run.checkpoints)
            and all(isinstance(entry, Curvature) for entry in curvatures)
        ):
            raise InputError(
                f"curvatures must hold one Curvature for each of the run's {len(run.checkpoints)} "
                "checkpoints. Pass curvature_along(run)."
            )
        self._run = run
        self._ends = np.array([(c.smallest, c.largest) for c in curvatures])
        self._converged = np.array(
            [(c.smallest_converged, c.largest_converged) for c in curvatures]
        )
        self._errors = np.array([c.tolerance for c in curvatures]) * np.abs(self._ends).max(axis=1)

    def least_constants(self) -> dict[str, Floats]:
        """Return what β, ε and ρ must at least be, from each step's measurement (steps + 1,).

        Iteration approaches both ends from inside, so β and ε need no convergence. By Weyl's
        inequality an end moves at most ρ times as far as the weights do.
        """
        run, errors = self._run, self._errors
        points = [model.parameters for model in run.checkpoint_models]
        moves = np.array([np.linalg.norm(b - a) for a, b in pairwise(points)])
        known = self._converged[1:] & self._converged[:-1]
        changes = (known * np.abs(np.diff(self._ends, axis=0))).max(axis=1, initial=0.0)
        rates = (changes - errors[1:] - errors[:-1]) / np.where(moves > 0, moves, np.inf)
        at_checkpoints = {
            "beta": np.abs(self._ends).max(axis=1) - errors,
            "epsilon": -self._ends[:, 0] - errors,
            "rho": np.concatenate([[0.0], rates]),
        }
        least: dict[str, Floats] = {symbol: np.zeros(run.steps + 1) for symbol in at_checkpoints}
        for symbol, values in at_checkpoints.items():
            least[symbol][run.checkpoints] = values
        return least

    def negativity(self, constants: Constants) -> Floats:
        """Return ε_s ≥ −λmin at each step (steps + 1,), and never more than the declared ε.

        A checkpoint's value holds at that step alone. Elsewhere ρ times the path from it is added.
        """
        run, usable = self._run, self._converged[:, 0]
        path = sums_before(run.step_lengths)
        negativity = np.full(run.steps + 1, constants.weak_convexity)
        values = self._errors - self._ends[:, 0]
        for step, value in zip(run.checkpoints[usable], values[usable], strict=True):
            away = np.abs(path - path[step])
            drift = away * np.where(away > 0, constants.hessian_lipschitz, 0.0)
            negativity = np.minimum(negativity, np.maximum(value + drift, 0.0))
        return negativity

    def hypothesis(self) -> Hypothesis:
        """State what `negativity` takes on trust."""
        steps, usable = self._run.steps, int(self._converged[:, 0].sum())
        detail = (
            f"It was measured at {usable:,} of {steps + 1:,} steps, by an iteration that "
            "approaches it from above."
        )
        if failed := len(self._ends) - usable:
            detail += f" {failed:,} more did not converge, and are not used."
        if usable <= steps:
            detail += (
                " A checkpoint's value does not bound the steps between, so there ρ times the "
                "path from it is added. Keep more checkpoints for a tighter bound."
            )
        return Hypothesis("The measured λmin gives ε_s", "assumed", detail, steps)


def derivable(setting: Setting) -> list[Hypothesis]:
    """Judge whether constants can be derived for the run's model and loss."""
    bounded = isinstance(setting.run.start, HasDerivativeBounds)
    known_model = setting.fact("The model's first three derivatives have known bounds", bounded)
    form = [known_model, setting.one_output(), known_loss(setting)]
    remedies = "a TwoLayerNet or a LinearModel", "a model with one output", "a built-in loss"
    return [
        replace(fact, detail=f"Use {remedy}, or {_DECLARE}") if fact.status == "failed" else fact
        for fact, remedy in zip(form, remedies, strict=True)
    ]


def unfounded(setting: Setting) -> list[Hypothesis]:
    """Return the hypotheses to show where `premises_of` gives None."""
    if (declared := setting.declared.constants) is None:
        return derivable(setting)
    return declared_premises(declared, setting.run.step_sizes).needing(*_CLAIMS)


def premises_of(setting: Setting, *, population: bool) -> Premises | None:
    """Return the declared constants, or else derived ones, or None where `derivable` fails.

    A run that is not plain descent has none.

    Args:
        population: Whether derived constants must cover every possible row. If not, they are those
            of the training risk itself, and only β and ε are meant.
    """
    run = setting.run
    if not setting.plain_descent:
        return None
    if (declared := setting.declared.constants) is not None:
        premises = _confronted(declared_premises(declared, run.step_sizes), run)
        if (curvatures := setting.declared.curvatures) is None:
            return premises
        measured = _Measured(run, curvatures)
        premises = _refuted(premises, measured.least_constants(), "The measured eigenvalues")
        claims = {**premises.claims, "epsilon_s": measured.hypothesis()}
        return replace(premises, claims=claims, negativity=measured.negativity(declared))
    grounds = derivable(setting)
    if any_failed(grounds):
        return None
    # The squared loss has its constants only in a region, which a run keeps to if ηβ ≤ 1.
    regional = math.isinf(run.loss.suprema[0])
    if population:
        grounds += [setting.bounded_inputs] + ([setting.bounded_targets] if regional else [])
    support = setting.population if population else risk_support(run.loss, setting.sample, run.X)
    constants = smoothness(run.start, run.loss, support, setting.horizons)
    return Premises(run.step_sizes, constants, grounds, {}, 1.0 if regional else math.inf, support)


def declared_premises(constants: Constants, step_sizes: Floats) -> Premises:
    """Take the user's constants on trust. F2 is 1, so that a pointwise ε_s is used as given."""
    if not isinstance(constants, Constants):
        raise InputError(
            f"constants is a {type(constants).__name__}. "
            "Pass Constants(lipschitz, smoothness, hessian_lipschitz, weak_convexity)."
        )
    steps, values, claims = len(step_sizes), {"model_curvature": 1.0}, {}
    for symbol, (attribute, claim) in _CLAIMS.items():
        values[attribute] = value = getattr(constants, attribute)
        if math.isfinite(value):
            statement = f"{claim} for every row, on a convex set that holds every run"
            claims[symbol] = Hypothesis(statement, "assumed", f"Declared as {value:.4g}.", steps)
    by_step = Smoothness(**{name: np.full(steps + 1, value) for name, value in values.items()})
    return Premises(step_sizes, by_step, claims=claims)


def unless_refuted(claim: Hypothesis, survives: NDArray[np.bool_], evidence: str) -> Hypothesis:
    """Fail an assumption from the first step (steps + 1,) that contradicts it."""
    if survives.all():
        return claim
    so_far = np.arange(len(survives)) <= claim.holds_through
    return checked(claim.statement, survives & so_far, claim.detail, evidence)


def risk_rounding(risks: Floats | float, dtype: str) -> Floats:
    """Return more than rounding can do to a difference of risks of this size."""
    precision = float(np.finfo(dtype).eps)
    return np.asarray(math.sqrt(precision) * np.abs(risks) + precision)


def _confronted(premises: Premises, run: Trajectory[Any]) -> Premises:
    """Fail each declared constant that a step of the run contradicts.

    A step of length δ is η times a gradient, so δ ≤ ηL. By Taylor's theorem the risk then changes
    by −δ²/η + cδ²/2, where c is a mean of the curvature along the step, so −ε ≤ c ≤ β.
    """
    moved = (run.step_lengths**2 > 0) & (run.step_sizes > 0)
    lengths, sizes = (np.where(moved, values, 1.0) for values in (run.step_lengths, run.step_sizes))
    risks = np.abs(run.train_risk)
    remainder = np.diff(run.train_risk) + lengths**2 / sizes
    rounding = risk_rounding(risks[0] + risks[:-1] + risks[1:] + lengths**2 / sizes, run.dtype)
    shown = {
        "L": lengths / sizes - risk_rounding(lengths / sizes, run.dtype),
        "beta": 2 * (np.abs(remainder) - rounding) / lengths**2,
        "epsilon": 2 * (-remainder - rounding) / lengths**2,
    }
    least = {symbol: np.append(0.0, np.where(moved, shown[symbol], 0.0)) for symbol in shown}
    return _refuted(premises, least, "The run's own steps")


def _refuted(premises: Premises, least: Mapping[str, Floats], witness: str) -> Premises:
    """Fail each declared constant from the first step that shows it to be too small."""
    claims, declared = dict(premises.claims), premises.named
    for symbol in least.keys() & claims.keys():
        evidence = (
            f"{witness} show {_CLAIMS[symbol][0]} to be at least "
            f"{shown_above(least[symbol].max())}; declare a larger one."
        )
        claims[symbol] = unless_refuted(claims[symbol], least[symbol] <= declared[symbol], evidence)
    return replace(premises, claims=claims)
