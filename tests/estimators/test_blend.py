"""The members against independent computations, and the blend's honesty."""

from dataclasses import replace

import numpy as np
import pytest
from folding import numbered
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize
from sklearn.gaussian_process import kernels as peer
from sklearn.kernel_ridge import KernelRidge
from small_fits import blobs, classifier, curve, mixed, regressor

import stablegd as sg
from stablegd.estimators import blend
from stablegd.estimators.members import features, kernels, trees
from stablegd.estimators.members.member import Context
from stablegd.estimators.members.networks import Hyperparameters, network_members
from stablegd.estimators.members.relevance import Kernel, Likelihood
from stablegd.estimators.predictor import Function, Stage
from stablegd.estimators.search import fit_predictor
from stablegd.estimators.training_set import TrainingSet
from stablegd.heldout.target import Target
from stablegd.models.losses import Squared


def training_set(X, y, folds=4):
    n, d = X.shape
    inputs, target = np.column_stack([X, np.full(n, 0.5)]), Target(y.reshape(n, -1), Squared())
    return TrainingSet(
        inputs, np.arange(d), np.ones(d, bool), target, np.ones(n), numbered(np.arange(n) % folds)
    )


def random_kernel(rng, p):
    return Kernel(rng.random(p), rng.random(p), rng.dirichlet(np.ones(3)))


def test_the_kernel_mixes_scikit_learns_matern_kernels():
    rng = np.random.default_rng(0)
    kernel, a, b = random_kernel(rng, 3), rng.normal(size=(5, 3)), rng.normal(size=(4, 3))
    expected = 1 + (a * kernel.slopes) @ b.T
    for share, nu in zip(kernel.smoothness, (0.5, 1.5, 2.5), strict=True):
        expected += share * peer.Matern(np.sqrt(2 * nu / kernel.relevance), nu=nu)(a, b)
    assert_allclose(kernel(a, b), expected, rtol=1e-7)
    assert_allclose(kernel.times(a, b, b), expected @ b, rtol=1e-6)


@pytest.mark.parametrize("view", [features.with_ramps, features.principal])
def test_the_likelihoods_gradient_equals_finite_differences(view):
    rng = np.random.default_rng(0)
    inputs, y, weights = rng.normal(size=(25, 4)), rng.normal(size=(25, 2)), 0.5 + rng.random(25)
    phi, families = view(inputs, np.array([0, 1, 1]))
    likelihood = Likelihood(x := phi(inputs), families)

    def value(theta):
        kernel, noise = likelihood.kernel(theta)
        matrix = kernel(x, x) + np.diag(noise / weights)
        fit = np.trace(y.T @ np.linalg.solve(matrix, y))
        return 25 / 2 * np.log(fit) + np.linalg.slogdet(matrix)[1] / 2

    theta = 0.5 * rng.normal(size=sum(likelihood.sizes))
    expected = [(value(theta + h) - value(theta - h)) / 2e-4 for h in 1e-4 * np.eye(len(theta))]
    assert_allclose(likelihood.gradient(theta, x, y, weights), expected, atol=1e-5)


def test_both_solvers_are_kernel_ridge_regression():
    rng = np.random.default_rng(0)
    kernel, x, y = random_kernel(rng, 3), rng.normal(size=(1100, 3)), rng.normal(size=(1100, 2))
    noise, centres = 0.1 + rng.random(1100), x[:30]
    exact = KernelRidge(kernel="precomputed").fit(
        kernel(x[:300], x[:300]), y[:300], 1 / noise[:300]
    )
    row = np.arange(1100)
    for common, used in ((row < 300, row < 300), ((row < 300) & (row % 2 == 0), row < 400)):
        found = kernels.exact_solver(kernel, x, noise, common, used)(row < 300, y[:300])
        assert_allclose(found, exact.dual_coef_, atol=1e-6)
    tall = kernel(x, centres)
    normal = tall.T / noise @ tall + kernel(centres, centres)
    expected = tall @ np.linalg.solve(normal, tall.T / noise @ y)
    found = tall @ kernels.solve_on_centres(kernel, x, y, noise, centres)
    assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("member", kernels.kernel_members())
@pytest.mark.parametrize("most_exact", [3000, 50])
def test_a_folds_kernel_knows_nothing_of_its_rows(member, most_exact, monkeypatch):
    monkeypatch.setattr(kernels, "_MOST_EXACT", most_exact)
    monkeypatch.setattr(kernels, "_CENTRES", 40)
    (X, y), (X_new, y_new) = curve(80), curve(50, seed=1)
    new = training_set(X_new, y_new).inputs

    def predictions():
        models, _ = kernels.KernelFit(member, training_set(X, y, folds=10), 0)((0, 1))
        return [model.predict(new) for model in models]

    before = predictions()
    X[1::10], y[1::10] = 3 * X[1::10], 100
    other, own = predictions()
    assert_array_equal(own, before[1])
    assert np.abs(other - before[0]).max() > 1
    assert np.std(own[:, 0] - y_new) < 0.2


@pytest.mark.parametrize(
    ("n", "count", "sizes"), [(100, 3, [1] * 3), (100, 10, [2] * 5), (1000, 10, [5, 5])]
)
def test_folds_share_a_kernel_only_while_enough_rows_are_left(n, count, sizes):
    groups = kernels.fold_groups(numbered(np.arange(n) % count))
    assert [len(group) for group in groups] == sizes
    assert [fold for group in groups for fold in group] == list(range(count))


def test_relevance_finds_the_column_that_matters():
    X = np.random.default_rng(0).normal(size=(150, 12))
    (model,), _ = kernels.KernelFit(
        kernels.kernel_members()[0], training_set(X, np.sin(3 * X[:, 4])), 0
    )((None,))
    columns = np.append(np.arange(12), model.features.sources)
    totals = np.bincount(columns, model.kernel.relevance)
    assert totals[4] > 0.9 * totals.sum()


def boosted(X, y, loss="squared"):
    data = training_set(X, y)
    settings = trees.Boosting(loss, depth=3, rate=0.1, penalty=1.0)
    return trees.boost(X, data.target.values, data.weights, data.folds, settings, Context(0, 1))


@pytest.mark.parametrize("loss", trees.LOSSES)
def test_trees_reach_the_closed_form_on_each_side_of_a_step(loss):
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.integers(0, 2, 2000), np.zeros(2000)])
    hits = rng.random(2000) < 0.2 + 0.5 * X[:, 0]
    shares = np.array([hits[X[:, 0] == side].mean() for side in (0, 1)])
    y, link = {
        "squared": (1.0 * hits, shares),
        "spread": (1.0 * hits, np.log(shares)),
        "logistic": (2.0 * hits - 1, np.log(shares / (1 - shares))),
        "softmax": (np.eye(2)[1 * hits], np.log(shares / (1 - shares))),
    }[loss]
    outputs = boosted(X, y, loss).predict(np.array([[0.0, 0], [1, 0]]))
    assert_allclose(np.diff(outputs) if loss == "softmax" else outputs, link[:, None], atol=0.08)


def test_stored_trees_predict_as_a_plain_walk_does():
    X, y = curve(100)
    model = boosted(X, y).full
    expected = np.full(5, model.offset[0])
    for row, x in enumerate(X[:5]):
        for inputs, cuts, leaves in zip(model.inputs, model.thresholds, model.leaves, strict=True):
            node = 0
            for _ in range(3):
                node = 2 * node + (2 if x[inputs[node]] > cuts[node] else 1)
            expected[row] += leaves[node - 7, 0]
    assert_allclose(model.predict(X[:5])[:, 0], expected)
    assert np.std(model.predict(X)[:, 0] - y) < 0.2


def test_the_weights_are_non_negative_least_squares(monkeypatch):
    monkeypatch.setattr(blend, "_PULL", 0.0)
    rng = np.random.default_rng(0)
    outputs = rng.normal(size=(4, 60, 1))
    y = np.tensordot([0.7, -0.4, 0.2, 0], outputs, 1)[:, 0] + 0.1 * rng.normal(size=60)
    rows = np.arange(60) < 50
    weights, offset = blend.fit_weights(outputs, training_set(outputs[0], y), rows)
    assert_allclose(weights, optimize.nnls(outputs[:, rows, 0].T, y[rows])[0], atol=1e-4)
    assert offset == 0


def test_a_wide_table_trains_the_same_network_in_the_span_of_its_rows():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20, 1)) / 10 + rng.normal(size=(20, 60)) / 20
    data, settings = training_set(X, 10 * X[:, 0]), Hyperparameters(8, "gelu", "auto", 30, 0, 1)
    member = network_members(settings, data.target)[0]
    plain, reduced = (member.fit(data, Context(0, 1, to_beat=risk)) for risk in (np.inf, 1e9))
    assert plain.history.best.best_step > 0
    new = rng.normal(size=(5, 61)) / 8
    assert_allclose(reduced.models.predict(new, 2), plain.models.predict(new, 2), atol=0.01)


def test_the_blend_beats_its_network_where_few_columns_matter_in_steps():
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (1200, 8))
    y = 1.0 * (X[:, 0] > 0.3) + (np.abs(X[:, 1]) < 0.3) + 0.1 * rng.normal(size=1200)
    ours, network = (
        regressor(activation=name, max_steps=400).fit(X[:200], y[:200]) for name in ("auto", "gelu")
    )
    errors = [np.sqrt(np.mean((m.predict(X[200:]) - y[200:]) ** 2)) for m in (ours, network)]
    assert errors[0] < 0.6 * errors[1]
    assert 0.75 < ours.held_out_rmse_ / errors[0] < 1.3
    # Its network was hopeless, so it was stopped early.
    assert ours.n_iter_ < 400


def test_no_skill_is_claimed_on_pure_noise():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(80, 200)), rng.normal(size=80)
    assert regressor(activation="auto").fit(X, y).held_out_rmse_ > 0.97 * y.std()
    assert classifier(activation="auto").fit(X, y > np.median(y)).held_out_risk_ > 0.97 * np.log(2)


def test_the_blend_does_not_depend_on_threads_or_on_the_rows_order():
    X, y = blobs(60)
    one = classifier(activation="auto").fit(X, y)
    two = classifier(activation="auto", n_jobs=2).fit(X[::-1], y[::-1])
    assert_array_equal(one.predict_proba(X), two.predict_proba(X))


def test_swapping_inputs_by_a_shortcut_equals_predicting_the_swapped_rows():
    frame, y = mixed()
    model = regressor(activation="auto").fit(frame, np.exp(y))
    function, inputs = model._fitted.predictor.full, model.encode(frame).inputs
    job = inputs, np.arange(4), np.arange(10, 22).reshape(3, 4), [slice(0, 2), np.array([1, 5])]
    expected = list(Function.predict_swapped(function, *job))
    assert_allclose(list(function.predict_swapped(*job)), expected, atol=1e-7)


def test_on_the_log_scale_each_fold_starts_from_its_own_kernel(monkeypatch):
    calls, learn = [], kernels.learn_kernel

    def recorded(x, *arguments):
        found = learn(x, *arguments)
        calls.append((x.tobytes(), arguments[-1], found[-1]))
        return found

    monkeypatch.setattr(kernels, "learn_kernel", recorded)
    X = np.random.default_rng(0).normal(size=(60, 2))
    sg.StableRegressor(width=4, max_steps=5, neighbours=3, n_jobs=1).fit(X, np.exp(X[:, 0]))
    learnt = {rows: theta for rows, start, theta in calls if start is None}
    again = [(rows, start) for rows, start, _ in calls if start is not None]
    assert len(again) == 4
    assert all(start is learnt[rows] for rows, start in again)


@pytest.mark.parametrize("scale", ["", ", log scale"])
def test_a_further_fit_has_the_members_that_it_names(scale):
    X = np.random.default_rng(0).normal(size=(60, 2))
    data, y = training_set(X, X[:, 0]), np.exp(X[:, 0])
    data = replace(data, target=regressor()._encode_target(y, np.ones(60)))
    names = {"linear network", "kernel on ramps, log scale", f"boosted trees{scale}"}
    settings = Hyperparameters(4, "auto", "auto", 5, 0, 1, only=names)
    found = fit_predictor(data, settings, False, Stage(""), lambda *_: None, None)
    assert {member.name for member in found.search.members} == names
