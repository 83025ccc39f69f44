"""Richards & Rabbat's Theorem 4 on a run: the risk of a network with both layers trained."""

import math
from dataclasses import astuple, dataclass

import numpy as np

from stablegd.base.arrays import Floats
from stablegd.models.smoothness import smoothness, top_second_moment
from stablegd.models.two_layer import TwoLayerNet
from stablegd.theory.bound import Bound, Hypothesis
from stablegd.theory.setting import Result, Setting
from stablegd.theory.weak.comparison import declared_point
from stablegd.theory.weak.conditions import PAPER, constant_step, known_loss, small_step
from stablegd.theory.weak.gap_bounds import uniform_gap
from stablegd.theory.weak.network_formulas import (
    Charges,
    Sizes,
    both_layers_charges,
    nonconvexity_constant,
)
from stablegd.theory.weak.premises import Premises
from stablegd.theory.weak.region import region, risk_curvature
from stablegd.theory.weak.regularised import regularised_minimiser, sizes_of

_TRAINING = Result(
    "both_layers_training_risk",
    f"{PAPER}, Theorem 4",
    "mean training risk",
    "R(u) + ‖u − w₀‖²/(2ηT) + C·m^−c·(1.25J + 1.25‖A‖² + ½√J·‖v‖ + ½K)",
)
_TRUE = Result(
    "both_layers_true_risk",
    f"{PAPER}, Theorems 4 and 5",
    "true risk of a random step",
    "both_layers_training_risk + weakly_convex_gap",
)

_MOST_CHECKPOINTS = 32
# The solver stops after about this many activations, which take a third of a second.
_SOLVER_WORK = 1e7


@dataclass(frozen=True)
class _Candidate:
    """A comparison point u, and at each step the bound that it gives with its own W."""

    label: str
    parameters: Floats
    risk: float
    sizes: Sizes
    max_output: Floats
    constant: Floats
    curve: Floats


def both_layers_bounds(setting: Setting) -> list[Bound]:
    """Bound the mean of the training risk over steps 1 to T, and of the expected true risk."""
    run, net = setting.run, setting.run.start
    network = isinstance(net, TwoLayerNet)
    form = [
        setting.fact(
            "Both layers of a two-layer network are trained",
            network and net.trained == "both",
            remedy='Use a TwoLayerNet with trained="both".',
        ),
        setting.one_output(),
        known_loss(setting),
        setting.fact(
            "The activation is bounded",
            network and math.isfinite(net.layers.activation.max_value),
            remedy="Use a TwoLayerNet with tanh, sigmoid or erf.",
        ),
    ]
    if any(hypothesis.status == "failed" for hypothesis in form):
        return [setting.bound(result, None, form) for result in (_TRAINING, _TRUE)]

    comparison, steady = _Comparison(setting), constant_step(run.step_sizes)
    own_smoothness, _ = risk_curvature(
        net, run.loss, setting.sample, comparison.second_moment, setting.horizons
    )
    own_step = small_step(setting, own_smoothness, 1.0)
    curve, in_region, named = comparison.best(min(steady.holds_through, own_step.holds_through))

    population = smoothness(net, run.loss, setting.population, setting.horizons)
    gap = uniform_gap(
        Premises(run.step_sizes, population), setting.n, setting.in_expectation()
    ).curve
    bounded = [setting.bounded_inputs]
    if not math.isfinite(run.loss.suprema[0]):
        bounded.append(setting.bounded_targets)
    averaged = [setting.in_expectation(), setting.one_run_estimates("bound on the training risk")]
    shared = [*form, steady, in_region]
    return [
        setting.bound(
            _TRAINING, curve, [*shared, own_step], {**named, "beta": float(own_smoothness[-1])}
        ),
        setting.bound(
            _TRUE,
            curve + gap,
            [*shared, *bounded, *averaged, small_step(setting, population.smoothness, 1.0)],
            {**named, "beta": float(population.smoothness[-1]), "gap": float(gap[-1])},
        ),
    ]


class _Comparison:
    """The search for good comparison points. It concerns this sample, so it takes its constants."""

    def __init__(self, setting: Setting) -> None:
        self._setting, self._run = setting, setting.run
        self._net: TwoLayerNet = setting.run.start
        self.step_size = float(self._run.step_sizes[0]) if self._run.steps else 0.0
        self.second_moment = top_second_moment(self._run.X)
        self._trace = float(np.square(self._run.X).sum()) / setting.n

    def best(self, solve_at: int) -> tuple[Floats, Hypothesis, dict[str, float]]:
        """Return the least bound at each step, how it was found, and its last constants."""
        run, notes, named = self._run, [], {}
        picks = np.linspace(0, len(run.checkpoints) - 1, _MOST_CHECKPOINTS).round().astype(int)
        candidates = [
            self._weigh(
                f"the model at step {run.checkpoints[pick]:,}",
                run.checkpoint_models[pick].parameters,
                float(run.train_risk[run.checkpoints[pick]]),
                quick=True,
            )
            for pick in np.unique(picks)
        ]
        if (comparator := self._setting.declared.comparator) is not None:
            point = declared_point(run, comparator)
            candidates.append(self._weigh(point.origin, point.model.parameters, point.risk))
        guess = min(candidates, key=lambda candidate: candidate.curve[solve_at])
        if np.isfinite(guess.curve[solve_at]):
            solved, converged = self._solve(solve_at, guess.parameters)
            candidates.append(solved)
            named["converged"] = float(converged)
            if not converged:
                notes.append("The solver stopped before converging, which only loosens the bound.")

        last = min(candidates, key=lambda candidate: candidate.curve[-1])
        named |= {
            "C": float(last.constant[-1]),
            "L_v": float(last.max_output[-1]),
            "comparator_risk": last.risk,
            "K": last.sizes.interaction,
        }
        detail = f"The best point found is {last.label}. W grows to hold it, and C with W."
        in_region = self._setting.fact(
            "The comparison point lies in W", True, " ".join([detail, *notes])
        )
        curve = np.min([candidate.curve for candidate in candidates], axis=0)
        # The formula has no value before the run moves, but then its risk is the start's.
        return np.where(self._setting.horizons > 0, curve, run.train_risk[0]), in_region, named

    def _charges(self, holding: TwoLayerNet | None) -> tuple[Charges[Floats], Floats, Floats]:
        """Return the charges, L_v and C at each step.

        Only C depends on the comparison point. The proof uses β between iterates alone.
        """
        run, layers, setting = self._run, self._net.layers, self._setting
        limits = region(self._net, run.loss, setting.sample, setting.horizons, holding)
        constant = nonconvexity_constant(
            limits.max_slope, limits.max_output, layers.activation, self.second_moment, self._trace
        )
        steps, fall = np.arange(run.steps + 1.0), run.train_risk[0] - run.train_risk
        with np.errstate(divide="ignore"):
            charges = both_layers_charges(layers.scale * constant, self.step_size, steps, fall)
        return charges, limits.max_output, constant

    def _weigh(self, label: str, point: Floats, risk: float, *, quick: bool = False) -> _Candidate:
        charges, max_output, constant = self._charges(self._net.with_parameters(point))
        sizes = sizes_of(self._net.layers, point - self._net.parameters, quick=quick)
        curve = np.fmin(risk + charges.total(sizes), np.inf)
        return _Candidate(label, point, risk, sizes, max_output, constant, curve)

    def _solve(self, step: int, first_guess: Floats) -> tuple[_Candidate, bool]:
        charges, max_output, _ = self._charges(None)
        work = self._setting.n * self._net.width * (1 + self._net.n_features / 32)
        found = regularised_minimiser(
            self._run,
            Charges(*(float(rates[step]) for rates in astuple(charges))),
            float(max_output[step]),
            first_guess,
            max_evaluations=int(np.clip(_SOLVER_WORK / work, 3, 200)),
        )
        label = f"the penalised minimiser for step {step:,}"
        return self._weigh(label, found.parameters, found.risk), found.converged
