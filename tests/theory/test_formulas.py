"""Every formula of the two papers, pinned by a case that is worked by hand.

`verify` passes a loose bound even when it is halved, so only a known value can guard one. Each
expected value below is arithmetic on the stated result, and calls no library code. The numbers are
chosen so that a dropped factor, square or root changes the answer.
"""

import inspect
from dataclasses import astuple
from math import e, exp, hypot, inf, sqrt, tanh
from types import SimpleNamespace

import numpy as np
import pytest
from numpy import array

import stablegd as sg
from stablegd.models.activations import Activation
from stablegd.models.layers import Layers
from stablegd.models.losses import Squared
from stablegd.models.shallow import ShallowConstants
from stablegd.models.smoothness import Smoothness, Support
from stablegd.theory.shallow import formulas as shallow
from stablegd.theory.weak import formulas as weak
from stablegd.theory.weak.complexity import SparseExample, singular_vector_bound, weighted_bound

PINS = []


def pin(formula, *arguments, equals, then=lambda value: value, **keywords):
    PINS.append((formula, lambda: then(formula(*arguments, **keywords)), equals))


# Richards & Kuzborskij. G = 3, H = 0.1 and C0 = 8, so κ = H·√(2·C0) = 0.4. The global ρ is
# 9 + 0.1·20 = 11, and G² + 2κ = 9.8 serves along a run. A risk of 4.5 has √(2·L_S) = 3.
C, RISKS = ShallowConstants(3.0, 0.1, 8.0, 20.0), array([8.0, 6.0, 3.0])

# Lemma 1 and Equation 17
pin(shallow.smallest_eigenvalue, C, 4.5, equals=-0.1 * 3)
pin(shallow.largest_eigenvalue, C, array([4.5, 450]), equals=[9 + 0.1 * 3, min(11, 9 + 0.1 * 30)])
pin(shallow.segment_eigenvalue, C, 4.5, 5, equals=-0.1 * (3 + 3 * 5))
pin(shallow.convexity_defect, C, 4.5, 5, equals=0.1 * 3 * 25 / 2)

# Lemma 6. With η = 0.05, 1 − ηρ/2 = 0.755.
pin(shallow.descent_rate, C, 0.05, equals=0.05 * 0.755)
pin(shallow.path_length, C, 0.05, RISKS, equals=[0, 0.05 * (8 - 6) / 0.755, 0.1 * (8 - 3) / 0.755])

# Lemmas 7, 5, 4 and 3. With η = ¼, 1/(1 − 2ηκ) = 1.25, and η²/n² = 1/1600 for 10 rows.
pin(shallow.eigenvalue_between_runs, C, 25, (4, 9), equals=-0.1 * (4 * 3 * 5 + sqrt(2)) * (2 + 3))
pin(shallow.cocoercivity_defect, C, 7, equals=0.4 * 7)
pin(shallow.expansion, C, 0.25, equals=1 / (1 - 2 * 0.25 * 0.4))
pin(shallow.summed_gradients, C, RISKS, equals=[0, 2 * 9 * 8, 2 * 9 * (8 + 6)])
GROWTH = 4 * e / 1600 * array([0, 1, 2 * 1.25, 3 * 1.25**2])
pin(
    shallow.stability_from_gradients,
    C,
    0.25,
    10,
    array([0, 5, 7, 11]),
    equals=GROWTH * [0, 5, 7, 11],
)
pin(shallow.stability, C, 0.25, 10, RISKS, equals=GROWTH[:3] * [0, 2 * 9 * 8, 2 * 9 * 14])
pin(shallow.gap_from_stability, C, 0.25, 8, equals=3 * sqrt(2 * 0.25 * 8) + 9 * 0.25 / 2)

# The width. At m = 400, H = 0.1 means Cx²·B2 = 2.
pin(shallow.sufficient_width, C, 400, array(5.0), equals=18 * 5**2 * 2**2 * 8)

# Theorem 1 and its corollaries. With n = 450, s = G²ηT/n is 0.1 at ηT = 5, and 0.05 at 2.5.
A, EARLY_A = 0.4 * e**1.5 + 0.04 * e**3, 0.2 * e**1.5 + 0.01 * e**3
pin(shallow.gap_factor, C, 450, 5, equals=A)
pin(shallow.gap, C, 2.5, 450, RISKS, equals=[0, EARLY_A * 8, A * (8 + 6) / 2])
pin(shallow.gap_from_start, C, 450, 5, 7, equals=A * 7)
pin(shallow.true_risk, C, 450, 5, 7, equals=(1 + 2 * A) * 7)
pin(shallow.true_risk_constant, C, equals=8 * e**3 * 81)
pin(shallow.true_risk_constant, ShallowConstants(0.1, 0.1, 8, 20), equals=8 * e**1.5 * 0.01)
pin(shallow.excess_risk, C, 450, 5, 7, 0.3, equals=A * 0.3 + (1 + 2 * A) * 2 * 49 / (3 * 5))

# Lemma 2. At λ = 0.8 the floor's parabola has the curvature 0.8 − 0.1·3 = 0.5.
pin(shallow.oracle_strength, C, 4.5, 5, equals=1 / 5 + 0.1 * 3)
pin(shallow.oracle_objective, 0.8, 3, 5, equals=3 + 0.8 * 25 / 2)
pin(shallow.oracle_floor, C, 0.8, 4.5, 20, 3, equals=20 - 9 / (2 * 0.5))
pin(shallow.summed_risk, 3, 5, equals=2 * 3 * 5)

# Equation 15 and Lemma 8. At x = 4 the neuron goes from tanh 0 to tanh 2, and its tangent to 2.
NEURON = sg.TwoLayerNet([[0.0]], [3.0]).layers
pin(shallow.prediction_change, C, 5, equals=3 * 5)
pin(shallow.squared_gradient, C, 5, equals=2 * 9 * 5)
pin(shallow.remainder, NEURON, array([[0.5]]), array([[4.0]]), equals=3 * (tanh(2) - 2))
pin(shallow.remainder_bound, 0.1, 3, equals=0.1 * 9 / 2)

# Proposition 1 and Theorem 2. With n = 5, this δ has ln(2n/δ) = 8.
DELTA = 10 / e**8
pin(shallow.kernel_deviation, C, 5, 400, DELTA, equals=9 * sqrt(8 / (2 * 400)))
pin(shallow.sufficient_draws, C, 5, 0.3, DELTA, equals=2 * 81 * 8 / 0.09)
pin(shallow.kernel_ratio, 0.1, 0.5, equals=1 / (1 - 0.1 / 0.5))
pin(shallow.oracle_by_empirical_kernel, C, 0.8, 6, equals=0.8 * 6 / 2 + 0.01 * 36 / 8)
pin(shallow.oracle_by_limit_kernel, C, 0.8, 6, equals=0.8 * 6 + 0.01 * 36 / 2)
pin(shallow.start_prediction, 3, 5, DELTA, equals=3 * sqrt(2 * 8))
pin(shallow.distance_from_targets, 7, 12, 0.25, equals=7 + 12 / 0.5)

# Richards & Rabbat. L = 3, β = 5, ρ = 0.4, ε = 0.5 and F2 = 2.
K = Smoothness(
    lipschitz=array([3.0]),
    smoothness=array([5.0]),
    hessian_lipschitz=array([0.4]),
    weak_convexity=array([0.5]),
    model_curvature=array([2.0]),
)
THREE_STEPS, END = np.full(3, 0.2), array([3])

# Lemmas 1 and 2
pin(weak.cocoercivity_defect, 0.5, 6, 0.4, equals=0.5 * 36 + 0.4 * 216 / 3)
pin(weak.neighbour_negativity, 0.3, 5, 100, equals=0.3 + 2 * 5 / 100)
pin(weak.expansion, 0.2, 0.5, equals=1 + 0.2 * 0.5)
pin(weak.segment_negativity, 0.3, 0.4, 5, equals=0.3 + 0.4 * 5 / 2)

# Theorem 5. With η = 0.2 and n = 4, 2ηL/n = 0.3, 1 + ηε = 1.1 and ηε/(1 − 2ηε) = 1/8.
pin(weak.exponential_gap, K, 0.2, 4, 3, equals=3 * 0.3 * (1 + exp(1 / 8) + exp(2 / 8)))
pin(weak.distance_by_weak_convexity, K, THREE_STEPS, 4, END, equals=0.3 * (1 + 1.1 + 1.21))

# Theorem 1's recursion, with ε_s = 0, 0.2 and 0.4. First b = 0.3. Then ε_s + ρb/2 = 0.26, so that
# b = 1.052·0.3 + 0.3 = 0.6156. Then ε_s + ρb/2 = 0.523, and ε = 0.5 is less.
LOCAL = array([0, 0.1, 0.2])
pin(weak.distance_by_pointwise_curvature, K, THREE_STEPS, 4, END, LOCAL, equals=1.1 * 0.6156 + 0.3)

# Theorem 1, for two steps of 0.1 with ε_s = 0.3. The rows must number 28.8·e^a·0.1^(2 − 1/(2α)),
# which is about 32.5 at α = ¼. So 33 rows allow α = ¼, and 32 need α = ⅓.
for n, power in ((33, 4), (32, 3)):
    a = 2 * 0.1 * (0.3 + 2 * 5 / n) + 0.1**power
    gap = 4 * 9 / n * (0.1 * exp(a) + 0.1)
    pin(weak.pointwise_gap, K, np.full(2, 0.1), n, array([2]), array([0.3]), equals=gap)

# Both printed theorems near their limits: 2ηε = 0.8 < 1, and a_s = 0.4 + 0.5⁸ < ½.
pin(weak.exponential_gap, K, 0.8, 4, 2, equals=2 * 0.8 * 9 / 4 * (1 + exp(0.4 / 0.2)))
pin(weak.pointwise_gap, K, array([0.5]), 100, array([1]), array([0.3]), equals=4 * 9 / 100 * 0.5)

# Lemmas 3 and 4, and Theorem 2 with ‖u − w₀‖² = 9 and Δ_t = 4
pin(weak.squared_distance_from_start, 3, 5, array(0.5), equals=3 * 5 / (1 - 0.5 / 2))
pin(weak.optimisation_error, 9, 5, 0.6, equals=9 / (2 * 5) + 0.6 / 2)
ERRORS = [inf, (1 / 0.4 + 0.5) * 9, (1 / 0.8 + 0.5) * 9 + 0.1 * 4, (1 / 1.2 + 0.5) * 9 + 0.2 * 4]
pin(weak.weakly_convex_optimisation_error, 9, 0.5, THREE_STEPS, 4, equals=ERRORS)

# Theorem 3. G1 = 5, ‖v‖∞ = 3, B1 = 0.4, B2 = 0.05, ‖S‖ = 16 and the scale is ½. So
# a = ½·5·0.05·3·16 = 6 and b = ½·5·0.4·4 = 4.
PHI = Activation(None, None, None, 1.0, 0.4, 0.05, 1.0)
FIRST, BOTH = (Layers(None, None, 0.5, PHI, both) for both in (False, True))
pin(weak.two_layer_smallest_eigenvalue, FIRST, 5, 3, 16, equals=-6)
pin(weak.two_layer_smallest_eigenvalue, BOTH, 5, 3, 16, equals=-(6 + sqrt(36 + 64)) / 2)

# Theorem 6. With c = ¾, M1 = 16 and M2 = 81, M1^c = 8, M2^(c−½) = 3 and M2^(c−1) = ⅓. P = 4·9.
a, b = 5 * 0.05 * 3 * 36 / (64 / 3), 5 * 0.4 * 6 / (8 * 3)
TOP = Layers(None, None, 1 / 27, PHI, both=True)
DEEP = SimpleNamespace(layers=TOP, first_width=16, width=81, scaling=0.75, middle_moment=9)
top = (a + sqrt(a**2 + 4 * b**2)) / 2
pin(weak.three_layer_smallest_eigenvalue, DEEP, 5, 3, 4, equals=-top)

# Assumption 5, with Tr S = 25. A displacement has ‖A‖² = 7, ‖v‖ = 5, and K = Σ|v_j|·‖A_j‖ = 11.
CONSTANTS = [5 * 2 * 0.4 * 5, 5 * 0.05 * 10 * 16]
pin(weak.nonconvexity_constant, 5, array([3, 10]), PHI, 16, 25, equals=CONSTANTS)
pin(weak.nonconvexity_by_neuron, BOTH, 5, 3, 16, 7, 0.5 * 11, equals=6 * 7 + 2 * 4 * 11)

# Theorem 4, with C·scale = 0.3 and η = ½. First t = 5 and Δ_t = 4.5, so J = 9. Then t = 18, so
# ηt = 9 and H = 7 + 3·5 + 11 = 33.
SIZES = weak.Sizes(7, 5, 11)
TOTAL = {"then": lambda charges: charges.total(SIZES)}
SHARP = (7 + 25) / 5 + 0.3 * (1.25 * 9 + 1.25 * 7 + 3 * 5 / 2 + 11 / 2)
PRINTED = [(7 + 25) / 18 + 0.9 * 9 * 9 + 0.9 * 3 * 33, (7 + 25) / 18 + 0.9 * 9 / 4 + 0.9 * 33]
pin(weak.both_layers_charges, 0.3, 0.5, 5, 4.5, **TOTAL, equals=SHARP)
pin(weak.regularised_charges, 0.3, 0.5, 18, array([9, 0.25]), **TOTAL, equals=PRINTED)
pin(weak.Charges.total, weak.Charges(1, 2, 3, 4, 6), SIZES, equals=1 + 2 * 32 + 21 + 20 + 66)

# The set W of four tanh neurons with ‖v₀‖∞ = 3, so that the scale is ½, for Cx = 2, B = 5 and
# ηt = 9. For the squared loss L_v = 25.5, so F1 = ½·√4·√((25.5·2)² + 1).
NET = sg.TwoLayerNet(np.zeros((4, 2)), [3.0, -3, 1, 1], trained="both")
FAR = sg.TwoLayerNet(np.zeros((4, 2)), [43.0, 27, 1, 1], trained="both")
ROWS, ROBUST, NINE = Support(2.0, 5.0, 5.0), sg.LogCosh(7.0), array([9.0])
LIMITS = {"then": lambda found: np.concatenate(astuple(found))}
SQUARED = [3 + 5 * 9 / 2, 5 * 3, 5 + hypot(51, 1) * 15]
pin(weak.region, NET, ROBUST, ROWS, NINE, **LIMITS, equals=[3 + 7 * 9 / 2, inf, 7])
pin(weak.region, NET, Squared(), ROWS, NINE, **LIMITS, equals=SQUARED)
pin(weak.region, NET, Squared(), ROWS, NINE, FAR, **LIMITS, equals=[43, 50, 5 + hypot(86, 1) * 50])

# Two rows of lengths 3 and 4 at right angles have ‖S‖ = 16/2.
AXES = np.diag([3.0, 4.0])
pin(weak.risk_support, ROBUST, ROWS, AXES, then=astuple, equals=[sqrt(8), 5, 5])
pin(weak.risk_support, Squared(), ROWS, AXES, then=astuple, equals=[2, 5, 5])

# Section A.2. The sparse example has d = 9, s = 16, a1 = 5, a2 = 7 and M = 400.
SPARSE = SparseExample(9, 16, 5.0, 7.0, 400)
pin(weighted_bound, AXES, array([1, 4]), equals=sqrt(1 + 4) * max(3 / 1, 4 / 2))
pin(singular_vector_bound, AXES, array([5, -2]), equals=hypot(3 * 5, 4 * 2))
pin(SparseExample.squared_hidden_norm.fget, SPARSE, equals=9 * 49)
pin(SparseExample.output_norm.fget, SPARSE, equals=5 * 12)
pin(SparseExample.interaction.fget, SPARSE, equals=5 * 7 * 12)
pin(SparseExample.total_weight.fget, SPARSE, equals=5 * 7 * 9 * 4 / 20)
pin(SparseExample.ratio, SPARSE, 4, 25, equals=2 * (7 / (5 * 4) + 5 / (7 * 3) + 1 / 3))


def formulas_of(owner):
    """Yield the public functions of a module, and those of its classes."""
    for name, member in vars(owner).items():
        member = getattr(member, "fget", member)
        home = getattr(member, "__module__", None) in (shallow.__name__, weak.__name__)
        if home and callable(member) and not name.startswith("_"):
            yield from formulas_of(member) if inspect.isclass(member) else [member]


@pytest.mark.parametrize(
    ("compute", "expected"), [pytest.param(*rest, id=formula.__name__) for formula, *rest in PINS]
)
def test_a_formula_gives_the_value_worked_by_hand(compute, expected):
    assert np.any(np.isfinite(expected) & np.not_equal(expected, 0)), "0 and ∞ survive halving"
    np.testing.assert_allclose(np.ravel(compute()), np.ravel(expected), rtol=1e-12)


def test_no_formula_lacks_a_case():
    defined = {*formulas_of(shallow), *formulas_of(weak)}
    assert {shallow.kernel_deviation, weak.Charges.total} <= defined
    assert [f.__qualname__ for f in defined - {formula for formula, *_ in PINS}] == []


@pytest.mark.parametrize(("distance", "expected"), [(3.0, inf), (0.0, 0.0)])
def test_the_excess_risk_before_any_step(distance, expected):
    assert shallow.excess_risk(C, 450, 0.0, distance, 0.5) == expected


def test_the_printed_theorems_give_nothing_past_their_limits():
    assert weak.exponential_gap(K, 1.2, 4, 2) == inf
    assert weak.pointwise_gap(K, array([0.5]), 100, array([1]), array([0.4])) == inf
