"""Both ends of the Hessian's spectrum, against dense solvers."""

import numpy as np
import oracles
import pytest
from hypothesis import given, settings, strategies as st
from oracles import ACTIVATIONS, LOSSES, TRAINED, Product, library_loss, network, sample

import stablegd as sg
from stablegd.spectrum import lanczos


def assert_matches_dense(result, model, X, y, loss="squared"):
    smallest, largest = oracles.eigenvalue_range(model, X, y, loss)
    assert result.converged
    assert result.smallest == pytest.approx(smallest, rel=1e-6, abs=0)
    assert result.largest == pytest.approx(largest, rel=1e-6, abs=0)
    assert -np.inf < result.lower_bound <= smallest + 1e-12


@pytest.mark.parametrize("trained", TRAINED)
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_small_networks(activation, loss, trained):
    net, (X, y) = network(3, 8, activation, trained), sample(15, 3, loss)
    assert_matches_dense(sg.curvature(net, X, y, library_loss(loss)), net, X, y, loss)


@pytest.mark.parametrize("trained", TRAINED)
def test_a_trained_network_of_2000_parameters_and_200_rows(trained):
    d = 20 if trained == "first" else 19
    start, (X, y) = sg.TwoLayerNet.random(d, 100, trained=trained), sample(200, d)
    run = sg.train(start, X, y, step_size=8.0, steps=1500)
    assert run.model.parameters.size == 2000
    assert run.train_risk[-1] < run.train_risk[0] / 10
    assert_matches_dense(sg.curvature(run.model, X, y), run.model, X, y)


def test_thick_restarts(monkeypatch):
    monkeypatch.setattr(lanczos, "_LONGEST_BASIS", 24)
    net, (X, y) = network(4, 40, trained="both"), sample(50, 4)
    net = sg.train(net, X, y, step_size=2.0, steps=2000).model
    result = sg.curvature(net, X, y)
    assert result.products > 2 * 24
    assert_matches_dense(result, net, X, y)


@pytest.mark.parametrize("max_products", [1, 5, 24, 25])
def test_an_unconverged_result_is_flagged_and_honest(max_products, monkeypatch):
    monkeypatch.setattr(lanczos, "_LONGEST_BASIS", 24)
    net, (X, y) = network(4, 20, trained="both"), sample(50, 4)
    with pytest.warns(sg.ConvergenceWarning, match="not converged"):
        result = sg.curvature(net, X, y, max_products=max_products)
    spectrum = np.linalg.eigvalsh(oracles.hessian(net, X, y))
    assert not result.smallest_converged
    assert not result.converged
    assert result.largest_converged == (max_products >= 24)
    assert result.products == max_products + 2
    assert spectrum[0] <= result.smallest <= result.largest <= spectrum[-1] + 1e-12
    assert np.abs(spectrum - result.smallest).min() <= result.smallest_residual


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.sampled_from([0.0, 1.0, -1e-6]) | st.floats(-1, 1, width=16), min_size=1),
    st.sampled_from([1e-100, 1.0, 1e100]),
)
def test_any_spectrum_at_any_scale(values, scale):
    diagonal = scale * np.array(values)
    smallest, largest, _ = lanczos.extreme_eigenvalues(
        lambda vector: diagonal * vector, len(values), tolerance=1e-10, max_products=500, seed=0
    )
    assert smallest.converged
    assert largest.converged
    oracles.assert_close([smallest.value, largest.value], [diagonal.min(), diagonal.max()], 1e-9)


@pytest.mark.parametrize("spectrum", [[3, 3, 3, 2, 2, 1, 0.5, 0], [1, 0, 0, 0, 0, 0], [0] * 5])
def test_the_top_eigenvalues_come_with_their_multiplicity(spectrum):
    size = len(spectrum)
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(size, size))).Q
    X = np.sqrt(size * np.array(spectrum))[:, None] * rotation
    found = sg.curvature(sg.LinearModel.zeros(size), X, np.ones(size), top=5)
    vectors = found.top_eigenvectors
    assert found.converged
    np.testing.assert_allclose(found.top_eigenvalues, spectrum[:5], atol=1e-9)
    np.testing.assert_allclose(vectors @ vectors.T, np.eye(5), atol=1e-9)
    np.testing.assert_allclose(vectors @ X.T @ X / size, vectors * np.c_[spectrum[:5]], atol=1e-8)


@pytest.mark.parametrize("top", [0, 4])
def test_the_standard_error_of_the_trace_is_its_real_error(top):
    net, (X, y) = network(3, 8, trained="both"), sample(15, 3)
    dense = oracles.hessian(net, X, y)
    found = [sg.curvature(net, X, y, top=top, trace=30, seed=seed) for seed in range(30)]
    scores = [(f.estimated_trace - np.trace(dense)) / f.trace_standard_error for f in found]
    assert abs(np.mean(scores)) < 0.7
    assert 0.6 < np.std(scores) < 1.6
    if top:
        np.testing.assert_allclose(found[0].top_eigenvalues, np.linalg.eigvalsh(dense)[:-5:-1])


@pytest.mark.filterwarnings("error")
def test_a_run_brings_its_own_loss_and_labels_without_one_get_a_warning():
    X, y = sample(15, 3, "logistic")
    run = sg.train(network(3, 6, trained="both"), X, y, "logistic", 0.5, 5)
    assert_matches_dense(sg.curvature(run), run.model, X, y, "logistic")
    assert_matches_dense(sg.curvature(run, X[:9], y[:9]), run.model, X[:9], y[:9], "logistic")
    with pytest.warns(sg.DataWarning, match="class labels"):
        assert sg.curvature(run.model, X, y) == sg.curvature(run.model, X, y, "squared")


def test_a_saddle_gives_both_signs():
    result = sg.curvature(Product(0.0, 0.0), [1.0], [3.0])
    assert (result.smallest, result.largest) == pytest.approx((-3, 3))
    assert result.lower_bound == -np.inf


@pytest.mark.parametrize("size", [1, 2, 30])
@pytest.mark.parametrize("eigenvalue", [0, 2])
def test_a_multiple_of_the_identity(eigenvalue, size):
    X = np.sqrt(eigenvalue * size) * np.eye(size)
    result = sg.curvature(sg.LinearModel.zeros(size), X, np.ones(size))
    assert result.converged
    assert (result.smallest, result.largest) == pytest.approx((eigenvalue, eigenvalue))


def test_a_singular_convex_problem_shows_no_negative_curvature():
    X, y = (array.astype(np.float32) for array in sample(10, 80))
    result = sg.curvature(sg.LinearModel.zeros(80), X, y)
    assert result.converged
    assert 0 <= result.smallest <= 1e-9 * result.largest


@pytest.mark.parametrize("chunk_rows", [None, 1, 2, 3, 100])
def test_a_short_last_chunk_is_not_overweighted(chunk_rows):
    result = sg.curvature(sg.LinearModel([0.5]), [1, 1, 10], [0, 0, 0], chunk_rows=chunk_rows)
    assert (result.smallest, result.largest) == pytest.approx((34, 34))


def test_chunks_of_a_network_with_labels_of_0_and_1():
    net, (X, y) = network(3, 6, trained="both", outputs=2), sample(11, 3, "logistic", 2)
    result = sg.curvature(net, X, y > 0, "logistic", chunk_rows=4)
    assert_matches_dense(result, net, X, y, "logistic")


@pytest.mark.parametrize("loss", ["squared", "logistic"])
def test_curvature_along_a_run(loss):
    X, y = sample(15, 3, loss)
    run = sg.train(network(3, 6, trained="both"), X, y, loss, 0.5, 5)
    results = sg.curvature_along(run, n_jobs=2)
    assert results == sg.curvature_along(run, n_jobs=1)
    for result, model in zip(results, run.checkpoint_models, strict=True):
        assert_matches_dense(result, model, X, y, loss)


@pytest.mark.parametrize("trained", TRAINED)
def test_the_lower_bound_with_blocks_large_enough_to_be_skipped(trained):
    net, (X, y) = network(33, 12, trained=trained), sample(40, 33)
    # At zero residuals, the Hessian is the Gauss-Newton part alone.
    residual_part = oracles.hessian(net, X, y) - oracles.hessian(net, X, net.predict(X))
    assert net.curvature_floor(X, y) == pytest.approx(np.linalg.eigvalsh(residual_part)[0])
