import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from plain_loops import convolutional, images, plain_loop
from scipy import stats
from sklearn.model_selection import KFold, StratifiedKFold

import stablegd as sg
from stablegd.theory.error_bound import joint_limit, upper_limit


def halves(n=60, seed=0, flipped=0.0):
    """The class is the sign of the first of two normal inputs."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, 2))
    return X, np.sign(X[:, 0]) * np.where(rng.random(n) < flipped, -1, 1)


def linear(X, y, **changes):
    options = {"loss": "logistic", "step_size": 1.0, "steps": 4, "neighbours": sg.KFold(3)}
    return sg.train(sg.LinearModel(np.zeros(X.shape[1])), X, y, **options | changes)


@pytest.mark.parametrize(("loss", "low"), [("logistic", -1), ("squared", -1), ("logistic", 0)])
def test_a_case_worked_by_hand(loss, low):
    """One step makes no mistake, so (1 − p)²⁰ = 0.05/2 and p = 0.16843."""
    X = np.linspace(-1, 1, 40)[:, None]
    y = np.where(X[:, 0] > 0, 1, low)
    bound = sg.error_bound(run := linear(X, y, loss=loss, steps=1, neighbours=sg.KFold(2)))
    assert bound.value == pytest.approx(0.16843, abs=1e-5)
    assert bound.applies
    assert not bound.vacuous
    assert bound.vacuous_at(0)
    # c·(1 − ln c) = 0.025 at c = 0.003804. With no disagreement on 100 rows, all of c goes to the
    # 20 held-out ones, and one step of the grid to the others.
    full = sg.error_bound(run, unlabelled=np.linspace(2, 3, 100)[:, None])
    assert full.value == pytest.approx(2 - 0.003804 ** (1 / 20) - 0.003804**1e-4, abs=1e-5)
    assert full.model is run.model
    assert full.applies


def test_the_limit_inverts_the_binomial_distribution():
    hits = np.array([0.0, 3, 19, 20])
    limits = upper_limit(hits, 20, 1e-4)
    assert_allclose(stats.binom.cdf(hits[:3], 20, limits[:3]), 1e-4)
    assert limits[3] == 1


def test_the_curve_counts_the_mistakes_and_disagreements_of_plain_loops():
    (X, y), fresh, module = images(91), images(50, seed=1)[0], convolutional(norm=True)
    algorithm = sg.Algorithm(lambda m: torch.optim.AdamW(m.parameters(), 0.05), batch_size=16)
    run = sg.train(
        sg.from_torch(module), X, y, torch.nn.CrossEntropyLoss(), steps=7, algorithm=algorithm,
        neighbours=KFold(3), evaluate_every=3,
    )  # fmt: skip
    alone, full = sg.error_bound(run, 0.9), sg.error_bound(run, 0.9, fresh)
    assert alone.applies
    assert np.flatnonzero(np.isfinite(alone.curve)).tolist() == [0, 3, 6, 7]

    fold = next(KFold(3).split(X))[1]
    for step, level in ((3, 0.05 / 3), (7, 0.05)):
        whole, first = (plain_loop(module, X, y, algorithm, step, rows) for rows in ((), fold))
        wrong = int((first(X[fold]).argmax(1) != y[fold]).sum())
        other = int((first(fresh).argmax(1) != whole(fresh).argmax(1)).sum())
        limit = stats.binomtest(wrong, len(fold), alternative="less").proportion_ci(1 - level).high
        assert alone.curve[step] == pytest.approx(limit)
        assert full.curve[step] == min(
            1, joint_limit(np.array([wrong]), 31, np.array([other]), 50, level)
        )
    assert_allclose(alone.model.predict(fresh), first(fresh).detach())


@pytest.mark.parametrize(("e", "d"), [(0.02, 0.02), (0.2, 0.01), (0.001, 0.3), (0.3, 0.3)])
def test_the_joint_limit_fails_no_more_often_than_its_level(e, d):
    x, z = (counts.ravel() for counts in np.meshgrid(np.arange(41.0), np.arange(31.0)))
    chances = stats.binom.pmf(x, 40, e) * stats.binom.pmf(z, 30, d)
    assert chances[joint_limit(x, 40, z, 30, 0.1) < e + d].sum() <= 0.1


def test_a_default_step_stays_a_fault_after_resuming(tmp_path):
    X, y = halves()
    run = sg.train(sg.TwoLayerNet.random(2, 4), X, y, "logistic", steps=3, neighbours=sg.KFold(3))
    run.resume(50).save(tmp_path / "run")
    assert not sg.error_bound(run.resume(50)).applies
    assert not sg.error_bound(sg.load_run(tmp_path / "run")).applies


def test_it_fails_no_more_often_than_its_confidence_allows():
    """A direction at an angle θ to the truth errs on 0.1 + 0.8·θ/π of rows."""

    def true_error(model):
        return 0.1 + 0.8 * np.arccos(model.parameters[0] / np.linalg.norm(model.parameters)) / np.pi

    failures, slack = np.zeros(3), []
    for seed in range(100):
        run = linear(
            *halves(80, seed, 0.1), steps=2, neighbours=sg.KFold(2, seed), keep_neighbours=True
        )
        if run.best_step == 0:
            continue
        truth = true_error(run.best_neighbours[0])
        bound = sg.error_bound(run, 0.8).curve[run.best_step]
        full = sg.error_bound(run, 0.8, halves(200, 1000 + seed)[0]).value
        naive = np.mean(np.sign(run.held_out_predictions) != run.y)
        failures += [bound < truth, full < true_error(run.model), naive < truth]
        slack.append(bound - truth)
    assert failures[:2].max() <= 20 < failures[2]
    assert np.mean(slack) < 0.2


def test_patience_does_not_shrink_the_union():
    run = linear(*halves(flipped=0.5), steps=500, patience=2, evaluate_every=2)
    assert run.steps < 100
    assert sg.error_bound(run).constants["α"] == pytest.approx(0.025 / 250)
    assert sg.error_bound(run).vacuous


@pytest.mark.parametrize(
    ("changes", "failed"),
    [
        ({"neighbours": sg.KFold(3, stratify=halves()[1])}, "folds are drawn"),
        ({"neighbours": sg.KFold(3, groups=np.arange(60) // 2)}, "folds are drawn"),
        ({"neighbours": StratifiedKFold(3)}, "folds are drawn"),
        ({"neighbours": sg.LeaveOneOut()}, "folds are drawn"),
        ({"step_size": "auto"}, "step sizes"),
        ({"step_size": None}, "step sizes"),
        ({"sample_weight": np.arange(60.0)}, "equal weights"),
    ],
)
def test_a_failed_hypothesis_is_named(changes, failed):
    bound = sg.error_bound(linear(*halves(), **changes))
    (hypothesis,) = (h for h in bound.hypotheses if h.status == "failed")
    assert failed in hypothesis.statement
    assert bound.applies_through == -1


def test_repeated_rows_and_training_rows_passed_as_unlabelled_are_caught():
    X, y = halves()
    assert not sg.error_bound(linear(np.vstack([X, X[:1]]), np.append(y, y[0]))).applies
    assert not sg.error_bound(linear(X, y), unlabelled=X[:30]).applies


def test_what_has_no_bound_is_refused():
    X, y = halves()
    for run, confidence, message in [
        (linear(X, y, neighbours=None), 0.9, "KFold"),
        (linear(X, X[:, 0], loss="squared"), 0.9, "not classes"),
        (linear(X, y), 95, "between 0 and 1"),
    ]:
        with pytest.raises(sg.InputError, match=message):
            sg.error_bound(run, confidence)


def test_the_counts_survive_a_file_a_checkpoint_and_resuming_and_reach_the_report(tmp_path):
    X, y = halves(300)
    run = linear(X, y, neighbours=KFold(3), checkpoint_folder=tmp_path / "saved")
    bound = sg.error_bound(run)
    run.save(tmp_path / "run")
    again = linear(X, y, neighbours=KFold(3), checkpoint_folder=tmp_path / "saved")
    resumed = linear(X, y, neighbours=KFold(3), steps=2).resume(4)
    for other in (sg.load_run(tmp_path / "run"), again, resumed):
        assert_array_equal(sg.error_bound(other).curve, bound.curve)
        assert sg.error_bound(other).applies
        assert_array_equal(sg.error_bound(other.held_out).model.parameters, bound.model.parameters)
    page = run.report(tmp_path / "run.html", controls=False).read_text(encoding="utf-8")
    assert f"at most <b>{np.ceil(1000 * bound.curve[run.best_step]) / 10:g}%" in page


def test_the_folds_of_a_bound_owe_nothing_to_the_rows_values():
    first, second = (linear(*halves(60, seed)).held_out.folds for seed in (0, 1))
    assert np.array_equal(first.of_row, second.of_row)
    # These are dealt in sorted order, so a fixed seed always tests the same ranks.
    assert not sg.error_bound(linear(*halves(), neighbours=5)).applies
