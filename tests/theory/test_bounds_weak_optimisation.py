"""The path bound, Theorem 2 and Lemma 4 on runs, with derived constants and with declared ones."""

from dataclasses import replace

import numpy as np
import oracles
import pytest
from oracles import LOSSES, TRAINED, Product, library_loss, network, sample

import stablegd as sg
from stablegd.models.losses import as_loss
from stablegd.models.smoothness import Support, smoothness
from stablegd.theory.declared import Constants, Declared
from stablegd.theory.setting import Setting
from stablegd.theory.weak import comparison
from stablegd.theory.weak.bounds import optimisation_bounds, weak_convexity_bounds
from stablegd.theory.weak.checks.problems import Wave

PATH, TRAINING, TRUE = (f"weakly_convex_{name}" for name in ("path", "training_risk", "true_risk"))
LEMMA_4 = "generalised_training_risk"
X, Y = sample(20, 3)


def general(run, **declared):
    with np.errstate(over="ignore", invalid="ignore"):
        setting = Setting(run, Declared(**declared))
        return {b.name: b for b in [*weak_convexity_bounds(setting), *optimisation_bounds(setting)]}


def failures(bound):
    return [h for h in bound.hypotheses if h.status == "failed"]


def mean_risk(run):
    return np.array([run.train_risk[min(t, 1) : t + 1].mean() for t in range(run.steps + 1)])


def cosine_run(start=0.05, step_size=0.5, steps=6, **options):
    """Descend 1 + cos w, whose constants are all 1."""
    rows = np.ones(50), np.zeros(50)
    return sg.train(sg.LinearModel([start]), *rows, Wave(), step_size, steps, **options)


@pytest.mark.parametrize("trained", TRAINED)
@pytest.mark.parametrize("loss", LOSSES)
def test_the_bounds_hold_at_the_safe_step(loss, trained):
    net = sg.TwoLayerNet.random(3, 32, trained=trained)
    run = sg.train(net, *sample(20, 3, loss), library_loss(loss), steps=9, checkpoints=range(9))
    bounds = general(run)
    assert all(bounds[name].applies for name in (PATH, TRAINING, TRUE))
    assert LEMMA_4 not in bounds
    assert np.all(run.distance_from_start**2 <= bounds[PATH].curve)
    assert run.distance_from_start[-1] ** 2 > bounds[PATH].value / 2
    assert np.all(mean_risk(run) <= bounds[TRAINING].curve)
    gap = bounds["weakly_convex_gap"].curve
    np.testing.assert_allclose(bounds[TRUE].curve, bounds[TRAINING].curve + gap)
    assert {h.status for h in bounds[TRAINING].hypotheses} == {"holds"}


def test_theorem_2_says_something_only_once_the_network_is_wide():
    runs = [sg.train(sg.TwoLayerNet.random(3, width), X, Y, steps=9) for width in (32, 4096)]
    assert [general(run)[TRAINING].vacuous for run in runs] == [True, False]


def test_the_training_risk_takes_the_second_moment_where_the_loss_allows():
    x, y = sample(20, 3, "logistic")
    run = sg.train(sg.TwoLayerNet.random(3, 16), x, y, "logistic", steps=2)
    moment, named = np.linalg.norm(x, 2) ** 2 / 20, general(run)[TRAINING].constants
    assert named["epsilon"] == pytest.approx(moment / 27**0.5)
    assert named["beta"] == pytest.approx(moment / 4 + named["epsilon"])


def test_a_linear_model_is_compared_with_ridge_regression():
    run = sg.train(sg.LinearModel.zeros(3), X, Y, step_size=0.2, steps=30)
    ridge = np.linalg.solve(X.T @ X / 20 + np.eye(3) / 6, X.T @ Y / 20)
    bound = general(run)[TRAINING]
    assert bound.value == pytest.approx(np.mean((X @ ridge - Y) ** 2) / 2 + ridge @ ridge / 12)
    assert (bound.constants["solver_converged"], bound.constants["epsilon"]) == (1, 0)


def test_theorem_2_at_the_lowest_point_of_a_fine_grid():
    run, u = cosine_run(start=1.0), np.linspace(0, 3, 300_001)
    descent = run.train_risk[0] - run.train_risk[-1]
    lowest = np.min(1 + np.cos(u) + (1 / 6 + 1) * (u - 1) ** 2) + 0.5 * 5 * descent
    bounds = general(run, constants=Constants(1, 1, 1, 1))
    assert bounds[TRAINING].value == pytest.approx(lowest)
    assert bounds[PATH].value == pytest.approx(3 * descent / 0.75)
    assert bounds[TRUE].value == pytest.approx(lowest + sum(1.5**k for k in range(6)) / 50)


def test_a_solver_that_stops_early_says_so(monkeypatch):
    monkeypatch.setattr(comparison, "_MOST_EVALUATIONS", 1)
    run = sg.train(sg.LinearModel.zeros(3), X, Y, step_size=0.2, steps=30)
    bound = general(run)[TRAINING]
    assert bound.constants["solver_converged"] == 0
    assert any("stopped early" in h.detail for h in bound.hypotheses)


def test_no_solver_runs_where_the_theorem_never_applies(monkeypatch):
    monkeypatch.setattr(comparison, "minimise", None)
    bound = general(sg.train(sg.LinearModel.zeros(3), X, Y, step_size=1.5, steps=3))[TRAINING]
    assert bound.applies_through == 0
    assert "ηβ ≤ 1" in failures(bound)[0].statement


def test_a_declared_comparator_is_one_more_candidate():
    run = sg.train(sg.LinearModel.zeros(3), X, Y, step_size=0.2, steps=30, checkpoints=[])
    ridge = np.linalg.solve(X.T @ X / 20 + np.eye(3), X.T @ Y / 20)
    plain, helped = (general(run, comparator=c)[TRAINING] for c in (None, sg.LinearModel(ridge)))
    assert np.all(helped.curve <= plain.curve)
    assert helped.curve[5] == pytest.approx(np.mean((X @ ridge - Y) ** 2) / 2 + ridge @ ridge / 2)
    assert helped.curve[5] < plain.curve[5]


@pytest.mark.parametrize("activation", ["tanh", "softplus"])
@pytest.mark.parametrize("loss", ["squared", "logistic"])
def test_the_constants_grow_to_cover_a_distant_comparator(loss, activation):
    net, (x, y) = network(3, 2, activation, "both"), sample(1, 3, loss)
    far = net.with_parameters(net.parameters * np.repeat([1.0, -300.0], [6, 2]))
    arguments = as_loss(loss), Support.of_sample(net, x, y[:, None]), np.array([0.1])
    own, wide = smoothness(net, *arguments), smoothness(net, *arguments, [far])
    along = np.linspace(net.parameters, far.parameters, 4)
    spectra = np.array(
        [oracles.eigenvalue_range(net.with_parameters(w), x, y, loss) for w in along]
    )
    assert -spectra.min() <= wide.weak_convexity[0]
    assert spectra.max() <= wide.smoothness[0]
    assert own.weak_convexity[0] < wide.weak_convexity[0] / 10
    assert smoothness(net, *arguments, [net]) == own


@pytest.mark.parametrize(
    ("comparator", "words"),
    [
        ("teacher", "not a model"),
        (network(3, 5), "parameters"),
        (network(3, 4, "erf"), "not trained"),
        (network(3, 4, seed=5), "frozen output"),
    ],
)
def test_a_comparator_must_be_the_same_model(comparator, words):
    with pytest.raises(sg.InputError, match=words):
        general(sg.train(network(3, 4), X, Y, steps=1), comparator=comparator)


def test_a_schedule_ends_theorem_2_but_not_the_path_bound():
    sizes = [0.1, 0.1, 0.2, 0.0]
    run = sg.train(sg.LinearModel.zeros(3), X, Y, "squared", sizes, 4, checkpoints=range(4))
    bounds = general(run)
    assert [bounds[name].applies_through for name in (PATH, TRAINING, TRUE)] == [4, 2, 2]
    assert np.all(run.distance_from_start**2 <= bounds[PATH].curve)


def test_the_true_risk_needs_a_step_that_is_small_for_the_population():
    run = sg.train(sg.LinearModel.zeros(1), [1.0, -1.0], [1, -1], "logistic", 3.0, 2)
    bounds = general(run, max_input_norm=1.5)
    assert bounds[TRAINING].applies
    assert bounds["weakly_convex_gap"].applies
    assert [h.statement for h in failures(bounds[TRUE])] == ["The step is small: ηβ ≤ 1"]


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_lemma_4_sums_g_over_the_real_iterates(dtype):
    net, weights = sg.TwoLayerNet.random(3, 8), np.linspace(1, 2, 24)
    run = sg.train(net, X, Y, steps=4, checkpoints=range(4), dtype=dtype)
    eta, w = run.step_sizes[0], np.array([model.parameters for model in run.checkpoint_models])
    bound = general(run, nonconvexity=lambda u: weights @ u**2)[LEMMA_4]

    def at(t, model):
        u, risk = model.parameters, np.mean((model.predict(X) - Y) ** 2) / 2
        mean = np.mean((u - w[:t]) ** 2 @ weights)
        return risk + np.sum((u - w[0]) ** 2) / (2 * eta * t) + mean / 2

    solved = comparison.penalised_point(run, 4, general(run)[TRAINING].constants["epsilon"])
    points = [*run.checkpoint_models, solved.model]
    expected = [min(at(t, point) for point in points) for t in range(1, 5)]
    np.testing.assert_allclose(bound.curve[1:], expected, rtol=1e-5)
    assert np.all(mean_risk(run) <= bound.curve)
    assert (bound.applies, bound.hypotheses[-1].status) == (True, "assumed")


@pytest.mark.parametrize(("factor", "applies"), [(1.0, True), (0.5, False)])
def test_a_g_that_the_run_contradicts_fails(factor, applies):
    declared = {"constants": Constants(1, 1), "nonconvexity": lambda u: factor * u @ u}
    bound = general(cosine_run(), **declared)[LEMMA_4]
    assert bound.applies == applies
    assert ("Declare a larger G" in bound.hypotheses[-1].detail) != applies


@pytest.mark.parametrize("G", [3.0, lambda u: u, lambda u: -1.0, lambda u: np.nan, lambda u: None])
def test_g_must_be_a_function_with_a_value_of_zero_or_more(G):
    with pytest.raises(sg.InputError, match="nonconvexity"):
        general(cosine_run(), constants=Constants(1, 1), nonconvexity=G)


@pytest.mark.parametrize(
    "run",
    [
        lambda: sg.train(Product(1.0, 1.0), [1.0, 1.0], [2.0, 1.5], step_size=0.02, steps=3),
        lambda: sg.train(network(3, 4, outputs=2), *sample(9, 3, outputs=2), step_size=0.02),
        lambda: cosine_run(step_size=0.02),
    ],
)
def test_declared_constants_serve_any_model_and_loss(run):
    run = run()
    for bound in general(run, nonconvexity=lambda u: 0.0).values():
        assert (bound.applies_through, bound.value) in [(-1, np.inf), (-1, -np.inf)]
        assert "constants=" in failures(bound)[0].detail
    bounds = general(run, constants=Constants(5, 10, weak_convexity=2))
    assert [name for name, bound in bounds.items() if not bound.applies] == ["pointwise_gap"]
    assert "hessian_lipschitz" in failures(bounds["pointwise_gap"])[0].detail
    gap = bounds["weakly_convex_gap"]
    assert gap.value == pytest.approx(2 * 25 / len(run.X) * (1.04**run.steps - 1) / 2)
    assert [h.status for h in gap.hypotheses[:3]] == ["assumed"] * 3
    assert (bounds["smoothness_constant"].value, bounds["weak_convexity_constant"].value) == (
        10,
        -2,
    )


@pytest.mark.parametrize(("dtype", "understated"), [("float64", 0.95), ("float32", 0.5)])
@pytest.mark.parametrize(
    ("field", "unaffected"),
    [("lipschitz", TRAINING), ("smoothness", None), ("weak_convexity", PATH)],
)
def test_a_constant_that_the_run_contradicts_fails(field, unaffected, dtype, understated):
    run, true = cosine_run(steps=200, dtype=dtype), Constants(1, 1, weak_convexity=1)
    assert general(run, constants=true)[TRUE].applies
    bounds = general(run, constants=replace(true, **{field: understated}))
    for name in ("weakly_convex_gap", TRUE):
        assert any(f"show {field} to be at least" in h.detail for h in failures(bounds[name]))
    assert unaffected is None or bounds[unaffected].applies


def test_a_risk_above_the_bound_refutes_the_constants_at_the_comparator():
    """A run that rests on the wave's crest takes no step that could show its curvature."""
    run, trough = cosine_run(start=0.0, steps=20), sg.LinearModel([np.pi])
    flat = Constants(1, 1, weak_convexity=0)
    (failed,) = failures(general(run, constants=flat, comparator=trough)[TRAINING])
    # R(u) + π²/(2ηt) falls below the constant risk of 2 once t reaches 5.
    assert (failed.holds_through, "exceeds the bound" in failed.detail) == (4, True)


@pytest.mark.parametrize(
    "declared", [{}, {"max_input_norm": 1e200}, {"constants": Constants(0, 0)}]
)
@pytest.mark.parametrize(("sizes", "steps"), [(1.0, 0), ([0.0, 0.0], 2), (8.0, 60)])
def test_edge_cases_give_no_nan(sizes, steps, declared):
    net = sg.TwoLayerNet.random(2, 2, activation="gelu", trained="both")
    run = sg.train(net, *sample(6, 2, "logistic"), "logistic", sizes, steps)
    bounds = general(run, nonconvexity=lambda u: u @ u, **declared)
    assert len(bounds) == 10
    assert bounds[TRAINING].curve[0] == bounds[LEMMA_4].curve[0] == run.train_risk[0]
    for bound in bounds.values():
        assert bound.curve.shape == (steps + 1,)
        assert not np.isnan([*bound.curve, *bound.constants.values()]).any()
        assert not any("nan" in hypothesis.detail for hypothesis in bound.hypotheses)
