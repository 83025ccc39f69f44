"""Checks of Richards & Rabbat's Section A.2: the interaction, Total Weight, the sparse example."""

import math

import numpy as np

from stablegd.models.two_layer import TwoLayerNet
from stablegd.theory.checking.statement import Case, Counterexample, Family, Statement
from stablegd.theory.weak.checks.small_networks import interaction_by_force
from stablegd.theory.weak.complexity import complexity
from stablegd.theory.weak.conditions import PAPER
from stablegd.theory.weak.interaction import interaction, singular_vector_bound, weighted_bound
from stablegd.theory.weak.sparse_example import SparseExample

_SOURCE = f"{PAPER}, Section A.2"


def _draw_interaction(generator: np.random.Generator, long: bool) -> dict[str, Case]:
    width, d = int(generator.integers(1, 13)), int(generator.integers(1, 7))
    hidden, output = generator.standard_normal((width, d)), generator.standard_normal(width)
    if generator.random() < 0.3:
        hidden *= 0.03 ** np.arange(d)  # nearly parallel neurons make the upper bounds tight
    output[1:] *= generator.random(width - 1) < 0.9
    rows, truth = output[:, None] * hidden, interaction_by_force(hidden, output)
    lengths, bracket = np.linalg.norm(rows, axis=1), interaction(hidden, output, exact_up_to=0)
    weights = (lengths + 1e-3) * np.exp(generator.random() * generator.standard_normal(width))
    size = complexity(TwoLayerNet(hidden, output, scaling=generator.uniform(0.5, 1)))
    return {
        "interaction_enumerated": Case.equal(
            truth, [size.interaction.lower, size.interaction.upper]
        ),
        "interaction_lower": Case(bracket.lower, truth),
        "interaction_upper": Case(truth, bracket.upper),
        "interaction_upper_is_close": Case(bracket.upper, math.sqrt(math.pi / 2) * truth),
        "interaction_upper_by_neuron": Case(bracket.upper, lengths.sum()),
        "interaction_by_any_weights": Case(truth, weighted_bound(rows, weights)),
        "interaction_by_singular_vectors": Case(truth, singular_vector_bound(hidden, output)),
        "interaction_by_norms": Case(truth, np.linalg.norm(hidden) * np.linalg.norm(output)),
        "interaction_below_total_weight": Case(size.scale * truth, size.total_weight),
    }


def _measured_ratio(example: SparseExample, trace: float, horizon: float) -> float:
    size = complexity(example.network(), horizon=horizon)
    return math.sqrt(trace) * size.scale * size.penalty.upper / size.total_weight


def _draw_sparse(generator: np.random.Generator, long: bool) -> dict[str, Case]:
    d, s, spare = (int(size) for size in generator.integers((1, 1, 0), (11, 13, 4)))
    # Each condition is met with room to spare in half of the cases, and only just in the rest.
    room = 1 + 1e-12 + generator.random(4) * (generator.random() < 0.5)
    singular_value, horizon = room[0], room[1] ** generator.uniform(-4, 4)
    output_size = room[2] * singular_value * math.sqrt(d / s)
    trace = d / 9 / max(1.0, horizon) / room[3]
    example = SparseExample(
        d, s, output_size, singular_value, d * s + spare, generator.uniform(0.5, 1)
    )
    net = example.network()
    size, ratio = complexity(net), _measured_ratio(example, trace, horizon)
    pairs = [
        (np.square(net.hidden).sum(), example.squared_hidden_norm),
        (np.linalg.norm(net.output), example.output_norm),
        (size.interaction.lower, example.interaction),
        (size.interaction.upper, example.interaction),
        (size.total_weight, example.total_weight),
        (ratio, example.ratio(trace, horizon)),
    ]
    cases = {"sparse_closed_forms": Case.equal(*np.array(pairs).T)}
    if example.below_total_weight(trace, horizon):
        cases["sparse_below_total_weight"] = Case(ratio, 1.0)
    return cases


def sparse_hidden_norm() -> Counterexample:
    """The printed ratio takes ‖A‖_F² to be d·a2, where it is d·a2²."""
    d, s, a1, a2 = 9, 16, 1.0, 10.0
    example = SparseExample(d, s, a1, a2, d * s)
    ratio = _measured_ratio(example, trace=1.0, horizon=1.0)
    printed = 1 / (a1 * math.sqrt(s)) + 1 / (a2 * math.sqrt(d)) + 1 / math.sqrt(d)
    return Counterexample(
        f"{_SOURCE}, the sparse example's ratio",
        "d = 9, s = 16, M = 144, a1 = 1, a2 = 10 and ηt = Tr S = 1",
        printed=(ratio, printed),
        # The corrected form is an identity, so rounding must not decide it.
        corrected=(round(ratio, 12), round(example.ratio(trace=1.0, horizon=1.0), 12)),
    )


def sparse_short_run() -> Counterexample:
    """The printed condition ηt·Tr S ≤ d/9 does not limit Tr S when ηt < 1."""
    example = SparseExample(9, 16, 1.0, 1.0, 144)
    ratio = _measured_ratio(example, trace=9.0, horizon=1 / 9)
    return Counterexample(
        f"{_SOURCE}, the sparse example's condition",
        "d = 9, s = 16, M = 144, a1 = a2 = 1, Tr S = 9 and ηt = 1/9. The corrected condition "
        "needs Tr S ≤ 1, and is shown at Tr S = 1",
        printed=(ratio, 1.0),
        corrected=(_measured_ratio(example, trace=1.0, horizon=1 / 9), 1.0),
    )


FAMILIES = (
    Family(
        (
            Statement("interaction_enumerated", _SOURCE, "the enumerated value = K"),
            Statement("interaction_lower", _SOURCE, "lower ≤ K"),
            Statement("interaction_upper", _SOURCE, "K ≤ upper"),
            Statement("interaction_upper_is_close", _SOURCE, "upper ≤ √(π/2)·K"),
            Statement("interaction_upper_by_neuron", _SOURCE, "upper ≤ Σ_j |v_j|·‖A_j‖"),
            Statement("interaction_by_any_weights", _SOURCE, "K ≤ √(Σp_j)·‖Diag(p)^−½·B‖"),
            Statement("interaction_by_singular_vectors", _SOURCE, "K ≤ √(Σ_k λ_k²‖v ⊙ γ_k‖₁²)"),
            Statement("interaction_by_norms", _SOURCE, "K ≤ ‖A‖_F·‖v‖"),
            Statement("interaction_below_total_weight", _SOURCE, "m^−c·K ≤ TW"),
        ),
        _draw_interaction,
    ),
    Family(
        (
            Statement(
                "sparse_closed_forms",
                _SOURCE,
                "‖A‖², ‖v‖, K, TW and the ratio = their closed forms",
            ),
            Statement("sparse_below_total_weight", _SOURCE, "√Tr S·m^−c·H/TW ≤ 1"),
        ),
        _draw_sparse,
    ),
)
COUNTEREXAMPLES = (sparse_hidden_norm, sparse_short_run)
