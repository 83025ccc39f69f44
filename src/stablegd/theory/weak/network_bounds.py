"""Richards & Rabbat's results for networks on a run: the Hessian, and the risk with both layers.

Theorem 4 compares the run with a minimiser of R(u) plus its charges. H is not convex, so the solver
finds a local minimum at best. The theorem holds for any point of W.
"""

import math
from dataclasses import astuple
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize

from stablegd.base.arrays import Floats
from stablegd.base.weighted import sums_before
from stablegd.models.layers import Layers
from stablegd.models.smoothness import smoothness, top_second_moment
from stablegd.models.three_layer import ThreeLayerNet
from stablegd.models.two_layer import TwoLayerNet
from stablegd.theory.bound import Bound, Hypothesis
from stablegd.theory.penalised import (
    Penalty,
    Point,
    checkpoint_point,
    declared_point,
    lowest,
    minimise,
)
from stablegd.theory.setting import Result, Setting, constant_step
from stablegd.theory.weak import PAPER, formulas
from stablegd.theory.weak.bounds import uniform_gap
from stablegd.theory.weak.complexity import good_signs, interaction
from stablegd.theory.weak.formulas import Charges, Sizes, region, risk_support
from stablegd.theory.weak.premises import Premises, known_loss, step_within
from stablegd.training.trajectory import Trajectory

_TWO_LAYERS = Result(
    "two_layer_smallest_eigenvalue",
    f"{PAPER}, Theorem 3",
    "smallest eigenvalue",
    "−(a + √(a² + 4b²))/2",
)
_THREE_LAYERS = Result(
    "three_layer_smallest_eigenvalue",
    f"{PAPER}, Theorem 6",
    "smallest eigenvalue",
    "−(a + √(a² + 4b²))/2, with ‖S‖·‖A2‖²/m1^2c for ‖S‖",
)
_BY_DEPTH = {2: (_TWO_LAYERS, TwoLayerNet, "two"), 3: (_THREE_LAYERS, ThreeLayerNet, "three")}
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
# ‖v‖ has a corner at the start, which stalls L-BFGS. The solver sees it rounded off, over this
# fraction of the furthest that a minimiser can be.
_SOFTENING = 1e-3


def network_bounds(setting: Setting) -> list[Bound]:
    """Evaluate Theorems 3, 6 and 4."""
    return [hessian_bound(setting, 2), hessian_bound(setting, 3), *_both_layers_bounds(setting)]


def hessian_bound(setting: Setting, layers: int) -> Bound:
    """Evaluate Theorem 3, for two layers, or Theorem 6, for three."""
    run, net = setting.run, setting.run.start
    result, kind, word = _BY_DEPTH[layers]
    network = setting.fact(f"The model is a {word}-layer network", isinstance(net, kind))
    form = [network, setting.one_output(), known_loss(setting)]
    if setting.rules_out(form):
        return setting.bound(result, None, form)

    second_moment, output_size = top_second_moment(run.X), _output_size(run)
    named = {"G1": run.largest_slope[-1], "max_output": output_size[-1], "S": second_moment}
    sizes = run.largest_slope, output_size, second_moment
    if isinstance(net, ThreeLayerNet):
        named["P"] = second_moment * net.middle_moment
        curve = formulas.three_layer_smallest_eigenvalue(net, *sizes)
    else:
        curve = formulas.two_layer_smallest_eigenvalue(net.layers, *sizes)
    return setting.bound(result, curve, form, named)


def _output_size(run: Trajectory[Any]) -> Floats:
    """Bound ‖v‖∞ at each step. After a checkpoint it moves no further than the run does."""
    at_checkpoints = np.array([np.abs(model.output).max() for model in run.checkpoint_models])
    latest = np.searchsorted(run.checkpoints, np.arange(run.steps + 1), side="right") - 1
    travelled = sums_before(run.step_lengths)
    since = travelled - run.path_length[latest] if run.start.layers.both else 0.0
    return np.asarray(at_checkpoints[latest] + since)


class _Candidate(NamedTuple):
    """A comparison point u, the bound that it gives with its own W, and its last constants."""

    point: Point
    curve: Floats
    named: dict[str, float]


def _both_layers_bounds(setting: Setting) -> list[Bound]:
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
    if setting.rules_out(form):
        return [setting.bound(result, None, form) for result in (_TRAINING, _TRUE)]

    comparison, steady = _Comparison(setting), constant_step(run.step_sizes)
    own = risk_support(run.loss, setting.sample, run.X)
    own_smoothness = smoothness(net, run.loss, own, setting.horizons).smoothness
    own_step = step_within(run.step_sizes, own_smoothness, 1.0)
    curve, in_region, named = comparison.best(min(steady.holds_through, own_step.holds_through))

    population = smoothness(net, run.loss, setting.population, setting.horizons)
    expectation = setting.in_expectation()
    gap = uniform_gap(Premises(run.step_sizes, population), setting.n, expectation).curve
    bounded = [setting.bounded_inputs]
    if not math.isfinite(run.loss.suprema[0]):
        bounded.append(setting.bounded_targets)
    averaged = [expectation, setting.one_run_estimates("bound on the training risk")]
    on_sample = [*form, steady, in_region, own_step]
    on_population = [*form, steady, in_region, *bounded, *averaged]
    on_population.append(step_within(run.step_sizes, population.smoothness, 1.0))
    with_gap = named | {"beta": population.smoothness[-1], "gap": gap[-1]}
    return [
        setting.bound(_TRAINING, curve, on_sample, named | {"beta": own_smoothness[-1]}),
        setting.bound(_TRUE, curve + gap, on_population, with_gap),
    ]


class _Comparison:
    """The search for good comparison points. It concerns this sample, so it takes its constants."""

    def __init__(self, setting: Setting) -> None:
        self._setting, self._run = setting, setting.run
        self._net: TwoLayerNet = setting.run.start
        self._second_moment = top_second_moment(self._run.X)
        self._trace = float(np.square(self._run.X).sum()) / setting.n

    def best(self, solve_at: int) -> tuple[Floats, Hypothesis, dict[str, float]]:
        """Return the least bound at each step, how it was found, and its last constants."""
        run, note, named = self._run, "", {}
        picks = np.linspace(0, len(run.checkpoints) - 1, _MOST_CHECKPOINTS).round().astype(int)
        candidates = [self._weigh(checkpoint_point(run, i), quick=True) for i in np.unique(picks)]
        if (comparator := self._setting.comparator) is not None:
            candidates.append(self._weigh(declared_point(run, comparator)))
        guess = min(candidates, key=lambda candidate: candidate.curve[solve_at])
        if np.isfinite(guess.curve[solve_at]):
            solved = self._solve(solve_at, guess.point.model.parameters)
            candidates.append(self._weigh(solved))
            named["converged"] = float(bool(solved.converged))
            if not solved.converged:
                note = " The solver stopped before converging, which only loosens the bound."

        curve, best = lowest([candidate.curve for candidate in candidates])
        last = candidates[best]
        detail = f"The best point found is {last.point.origin}. W grows to hold it, and C with W."
        in_region = self._setting.fact("The comparison point lies in W", True, detail + note)
        # The formula has no value before the run moves, but then its risk is the start's.
        curve = np.where(self._setting.horizons > 0, curve, run.train_risk[0])
        return curve, in_region, named | last.named

    def _charges(self, holding: TwoLayerNet | None) -> tuple[Charges[Floats], Floats, Floats]:
        """Return the charges, L_v and C at each step.

        Only C depends on the comparison point. The proof uses β between iterates alone.
        """
        run, layers, setting = self._run, self._net.layers, self._setting
        limits = region(self._net, run.loss, setting.sample, setting.horizons, holding)
        constant = formulas.nonconvexity_constant(
            limits.max_slope, limits.max_output, layers.activation, self._second_moment, self._trace
        )
        steps, fall = np.arange(run.steps + 1.0), run.train_risk[0] - run.train_risk
        scaled = layers.scale * constant
        with np.errstate(divide="ignore"):
            charges = formulas.both_layers_charges(scaled, setting.first_step, steps, fall)
        return charges, limits.max_output, constant

    def _weigh(self, u: Point, *, quick: bool = False) -> _Candidate:
        """K is exact or an upper bound: if `quick`, just Σ_j |v_j|·‖A_j‖."""
        charges, max_output, constant = self._charges(u.model)
        hidden, output = self._net.layers.split(u.model.parameters - self._net.parameters)
        squares, output = np.einsum("ja,ja->j", hidden, hidden), output.ravel()
        coupled = np.abs(output) @ np.sqrt(squares) if quick else interaction(hidden, output).upper
        sizes = Sizes(float(squares.sum()), float(np.linalg.norm(output)), float(coupled))
        named = {"C": constant[-1], "L_v": max_output[-1], "comparator_risk": u.risk, "K": coupled}
        return _Candidate(u, np.fmin(u.risk + charges.total(sizes), np.inf), named)

    def _solve(self, step: int, first_guess: Floats) -> Point:
        by_step, max_output, _ = self._charges(None)
        charges = Charges(*(float(rates[step]) for rates in astuple(by_step)))
        return regularised_minimiser(self._run, step, charges, max_output[step], first_guess)


def penalty(layers: Layers, charges: Charges[float], softening: float) -> Penalty:
    """Return the charges as a function of the displacement, with a subgradient.

    ‖v‖ is taken as √(‖v‖² + softening²), and K at the best signs found. For a wide network that can
    be below K, which is good enough to steer a solver and must not enter a bound.
    """

    def cost(move: Floats) -> tuple[float, Floats]:
        hidden, output = layers.split(move)
        signs = good_signs(output * hidden)[:, None]
        total = (signs * output).T @ hidden
        coupled = float(np.linalg.norm(total))
        length = math.hypot(np.linalg.norm(output), softening)
        pull = charges.interaction * total / (coupled or 1.0)
        gradient = layers.join(
            2 * charges.squared_hidden * hidden + signs * output * pull,
            charges.output * output / (length or 1.0) + signs * (hidden @ pull.T),
        )
        value = charges.total(Sizes(float(np.square(hidden).sum()), length, coupled))
        return value, gradient + 2 * charges.squared_distance * move

    return cost


def regularised_minimiser(
    run: Trajectory[Any], step: int, charges: Charges[float], max_output: float, first_guess: Floats
) -> Point:
    """Minimise R(u) plus the charges of that step, over ‖v‖∞ ≤ max_output."""
    net = run.start
    limits = net.layers.join(np.full(net.hidden.shape, np.inf), np.full(net.width, max_output))
    reach = math.sqrt(run.train_risk[0] / charges.squared_distance)
    work = len(run.X) * net.width * (1 + net.n_features / 32)
    evaluations = int(np.clip(_SOLVER_WORK / work, 3, 200))
    cost, box = penalty(net.layers, charges, _SOFTENING * reach), optimize.Bounds(-limits, limits)
    return minimise(run, step, cost, np.clip(first_guess, -limits, limits), evaluations, box)
