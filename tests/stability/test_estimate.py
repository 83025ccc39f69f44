import tracemalloc

import numpy as np
import pytest
from refits import left_out_runs, row_losses, standard_table

import stablegd as sg
from stablegd.spectrum import low_rank
from stablegd.spectrum.tangent import tangent_kernel


@pytest.mark.parametrize(("n", "d"), [(30, 3), (8, 20), (2, 1)])
def test_it_is_exact_for_a_linear_model_and_the_squared_loss(n, d):
    X, y, step_size = standard_table(n, d)
    sizes = step_size * np.random.default_rng(0).uniform(0.2, 1.5, 60)
    run = sg.train(sg.LinearModel.zeros(d + 1), X, y, "squared", sizes, 60, sg.LeaveOneOut())
    predictions, offsets = left_out_runs(run)
    estimate = sg.estimate_leave_one_out(run)
    np.testing.assert_allclose(estimate.predictions, predictions, atol=1e-9)
    np.testing.assert_allclose(estimate.risk, run.held_out_risk, rtol=1e-9)
    np.testing.assert_allclose(estimate.stability, run.stability, rtol=1e-9)
    np.testing.assert_allclose(estimate.mean_squared_distance, run.mean_squared_distance, 1e-9)
    assert (estimate.trusted_through, estimate.audit.kernel_drift.max()) == (60, 0)
    assert estimate.risk[estimate.best_step] == pytest.approx(run.held_out_risk.min())
    new = np.random.default_rng(1).normal(size=(3, d + 1))
    np.testing.assert_allclose(estimate.influence(new, 37), new @ offsets[37].T, atol=1e-9)
    np.testing.assert_allclose(
        estimate.influence(new[0]), offsets[estimate.best_step] @ new[0], atol=1e-9
    )


@pytest.mark.parametrize(
    ("loss", "trained", "tolerance"),
    [
        ("squared", "first", 0.01),
        ("squared", "both", 0.02),
        ("logistic", "first", 0.02),
        ("log_cosh", "first", 0.02),
    ],
)
def test_it_is_close_for_a_wide_network(loss, trained, tolerance):
    X, y, step_size = standard_table(60, 3)
    y, step_size = (y > 0, 4 * step_size) if loss == "logistic" else (y, step_size / 2)
    net = sg.TwoLayerNet.random(4, 512, trained=trained)
    run = sg.train(net, X, y, loss, step_size, 60, sg.LeaveOneOut())
    estimate = sg.estimate_leave_one_out(run)
    assert run.gap[-1] > 5 * tolerance * run.held_out_risk[-1]
    np.testing.assert_allclose(estimate.risk, run.held_out_risk, rtol=tolerance)
    np.testing.assert_allclose(estimate.stability, run.stability, rtol=0.2)


def test_the_audit_is_of_real_runs_and_includes_the_most_influential_rows():
    X, y, step_size = standard_table(40, 2)
    y[[7, 21]] += 8
    run = sg.train(sg.TwoLayerNet.random(3, 64), X, y, step_size=step_size, steps=30)
    audit = sg.estimate_leave_one_out(run).audit
    assert len(set(audit.rows)) == 8
    assert {7, 21} <= set(audit.rows)
    exact = row_losses(run, left_out_runs(run)[0])
    np.testing.assert_allclose(audit.measured_risk, exact[:, audit.rows].mean(axis=1), rtol=1e-9)
    chosen = sg.estimate_leave_one_out(run, audit_rows=[3]).audit
    np.testing.assert_allclose(chosen.measured_risk, exact[:, 3], rtol=1e-9)
    start, end = tangent_kernel(run.start, X), tangent_kernel(run.model, X)
    assert audit.kernel_drift[-1] == pytest.approx(
        np.linalg.norm(end - start) / np.linalg.norm(start)
    )


def test_trust_is_withdrawn_before_a_moving_kernel_misleads_the_choice_of_step():
    misled = trust_reached_the_minimum = 0
    for seed in range(4):
        X, y, step_size = standard_table(60, 3, seed, noise=0.7)
        net = sg.TwoLayerNet.random(4, 8, seed, trained="both")
        run = sg.train(net, X, y, "squared", step_size / 4, 3000, sg.LeaveOneOut())
        estimate, exact = sg.estimate_leave_one_out(run), run.held_out_risk
        if exact[np.argmin(estimate.risk)] > 1.05 * exact.min():
            misled += 1
            assert estimate.audit.kernel_drift[-1] > 0.3
            assert estimate.trusted_through < np.argmin(estimate.risk)
            # Trust may end before the true minimum, and `best_step` does not look beyond it.
            assert exact[estimate.best_step] <= 1.05 * exact[: estimate.trusted_through + 1].min()
            trust_reached_the_minimum += np.argmin(exact) <= estimate.trusted_through
            with pytest.warns(RuntimeWarning, match="trusted only through"):
                estimate.influence(X[0], run.steps)
            with pytest.warns(
                RuntimeWarning, match=f"explains step {estimate.best_step:,} of 3,000"
            ):
                estimate.influence(X[0])
    assert misled >= trust_reached_the_minimum >= 2


def test_what_a_low_rank_factor_misses_is_still_counted(monkeypatch):
    X, y, step_size = standard_table(100, 6)
    run = sg.train(sg.TwoLayerNet.random(7, 256), X, y, step_size=step_size, steps=50)
    whole = sg.estimate_leave_one_out(run)
    monkeypatch.setattr(low_rank, "MOST_RANK", 70)
    part = sg.estimate_leave_one_out(run)
    assert part._factor.remainder.sum() > 0.1
    np.testing.assert_allclose(part.risk, whole.risk, rtol=0.01)
    np.testing.assert_allclose(part.stability, whole.stability, rtol=0.05)
    own_changes = np.diag(part.influence(X, 50))
    np.testing.assert_allclose(own_changes, part.predictions[50] - run.model.predict(X), atol=1e-9)


def test_rows_outside_the_basis_do_not_feed_back_on_themselves(monkeypatch):
    monkeypatch.setattr(low_rank, "MOST_RANK", 2)
    run = sg.train(sg.LinearModel.zeros(6), np.eye(6), np.arange(6.0), step_size=2.0, steps=50)
    # No row tells anything about another, so each left-out run still predicts 0.
    np.testing.assert_allclose(sg.estimate_leave_one_out(run).predictions, 0, atol=1e-12)


def test_a_kernel_of_zeros_has_no_influence():
    run = sg.train(sg.LinearModel.zeros(2), np.zeros((4, 2)), np.arange(4.0), steps=3)
    assert not sg.estimate_leave_one_out(run).influence([1.0, 2.0]).any()


def test_no_array_of_rows_by_rows_is_formed():
    X, y, step_size = standard_table(6000, 3)
    run = sg.train(sg.TwoLayerNet.random(4, 64), X, y, step_size=step_size, steps=20)
    tracemalloc.start()
    try:
        assert sg.estimate_leave_one_out(run).trusted_through == 20
        assert tracemalloc.get_traced_memory()[1] < 6000**2 * 4 / 2
    finally:
        tracemalloc.stop()


def test_threads_do_not_change_it_and_progress_reaches_its_total():
    X, y, step_size = standard_table(40, 3)
    run = sg.train(sg.TwoLayerNet.random(4, 32), X, y > 0, "logistic", step_size, 50, dtype="f4")
    seen = []
    one = sg.estimate_leave_one_out(run, n_jobs=1, progress=lambda *counts: seen.append(counts))
    np.testing.assert_array_equal(one.risk, sg.estimate_leave_one_out(run, n_jobs=2).risk)
    assert seen[-1] == (450, 450)


def test_an_estimate_that_blows_up_is_infinite_and_not_trusted():
    X, y, step_size = standard_table(30, 3)
    # The neuron saturates, so the real run survives a step that the frozen kernel does not.
    run = sg.train(
        sg.TwoLayerNet(np.full((1, 4), 0.01), [1.0]), X, y, "squared", 30 * step_size, 400
    )
    estimate = sg.estimate_leave_one_out(run)
    assert np.isposinf(estimate.risk[-1])
    assert not np.isnan(estimate.risk).any()
    assert estimate.best_step <= estimate.trusted_through < 5


def test_duplicates_are_warned_of_and_bad_requests_refused():
    X, y, _ = standard_table(10, 3)
    run = sg.train(sg.TwoLayerNet.random(4, 8), X[[0, 0, 1, 2]], y[[0, 0, 1, 2]], steps=0)
    with pytest.warns(UserWarning, match="1 row.s. repeat"):
        estimate = sg.estimate_leave_one_out(run)
    with pytest.raises(sg.InputError, match="no step 1"):
        estimate.influence(X[0], 1)
    with pytest.raises(sg.InputError, match="no row 9"):
        sg.estimate_leave_one_out(run, audit_rows=[9])
    several = sg.train(sg.TwoLayerNet.random(4, 8, n_outputs=2), X, X[:, :2], steps=1)
    with pytest.raises(sg.InputError, match="one output"):
        sg.estimate_leave_one_out(several)
