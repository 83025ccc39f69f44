"""The measurements behind the fit report, against independent truths."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats
from sklearn.calibration import calibration_curve
from small_fits import Lines, networks

from stablegd.apps.fit import importance
from stablegd.apps.fit.importance import correlated_sets, shuffle_columns
from stablegd.heldout.calibration import coverage, margin, reliability
from stablegd.heldout.target import Target
from stablegd.models.losses import Squared
from stablegd.report.charts import Axis, Chart
from stablegd.report.words import beside, with_range


def encoded(X):
    return SimpleNamespace(inputs=X, given=None)


@pytest.mark.parametrize("kind", [networks, Lines])
def test_shuffles_average_to_the_risk_over_every_pair_of_rows(monkeypatch, kind):
    monkeypatch.setattr(importance, "_MOST_REPEATS", 2000)
    generator = np.random.default_rng(0)
    X, folds, predictor = generator.normal(size=(12, 4)), np.arange(12) % 3, kind(3, 4, generator)
    outputs = np.vstack([predictor.predict(X[[row]], fold) for row, fold in enumerate(folds)])
    y, blocks = outputs + 0.1, [slice(0, 1), np.array([1, 3])]
    rows, intact, shuffled = shuffle_columns(
        predictor, folds, encoded(X), outputs, Target(y, Squared()), blocks, 0
    )
    assert (rows, intact) == (12, pytest.approx(0.005))
    for risks, block in zip(shuffled, blocks, strict=True):
        losses = []
        for row, fold in enumerate(folds):
            mixed = np.tile(X[row], (12, 1))
            mixed[:, block] = X[:, block]
            losses.append((predictor.predict(mixed, fold) - y[row]) ** 2 / 2)
        assert abs(risks.mean() - np.mean(losses)) < 4 * stats.sem(risks) < 0.1 * np.mean(losses)


def test_a_large_table_is_sampled_and_an_ignored_column_still_scores_nothing(monkeypatch):
    monkeypatch.setattr(importance, "_BUDGET", 10_000)
    generator = np.random.default_rng(1)
    X, y = generator.normal(size=(2000, 2)), generator.normal(size=(2000, 1))
    predictor, folds = networks(2, 2, generator, gains=[1, 0]), np.arange(2000) % 2
    outputs, blocks = predictor.predict_held_out(X, folds), [slice(0, 1), slice(1, 2)]
    rows, intact, (used, ignored) = shuffle_columns(
        predictor, folds, encoded(X), outputs, Target(y, Squared()), blocks, 0
    )
    assert 50 <= rows <= 10_000 / (2 * 3 * 6)
    assert ignored == pytest.approx([intact] * 3)
    assert np.ptp(used) > 0


def test_reliability_agrees_with_scikit_learn_and_wilsons_equation():
    generator = np.random.default_rng(2)
    chances = generator.uniform(size=600)
    given = (generator.uniform(size=600) < chances**2).astype(int)
    bins = reliability(np.c_[1 - chances, chances], given)
    shares, claimed = calibration_curve(given, chances, n_bins=10)
    assert [b.share for b in bins] == pytest.approx(shares)
    assert [b.claimed for b in bins] == pytest.approx(claimed)
    for b in bins:
        # At each end p, the share lies z standard deviations √(p(1 − p)/n) away.
        p = np.array(b.share_range)
        assert p[0] <= b.share <= p[1] > p[0]
        assert (b.share - p) ** 2 == pytest.approx(1.959964**2 * p * (1 - p) / b.rows)


def test_with_many_classes_the_likeliest_one_is_judged():
    chances = np.array([[1.0, 0, 0], [0, 0.1, 0.9], [0.5, 0.3, 0.2]])
    bins = reliability(chances, np.array([0, 1, 0]))
    assert [(b.rows, b.claimed, b.share) for b in bins] == [(1, 0.5, 1.0), (2, 0.95, 0.5)]


def test_coverage_shows_noise_that_grows_with_the_prediction():
    generator = np.random.default_rng(3)
    predictions = generator.uniform(size=1000)
    given = predictions * (1 + generator.normal(size=1000))
    even = predictions[:, None] + margin(predictions, given) * np.array([-1, 1])
    bins, _ = coverage(predictions, given, even * (1 + 1e-12 * np.sign(even) * [-1, 1]))
    assert sum(b.rows * b.share for b in bins) == pytest.approx(900)
    assert bins[-1].share_range[1] < 0.9 < bins[0].share_range[0]
    assert [b.rows for b in coverage(np.zeros(1000), predictions, even)[0]] == [1000]

    bins, widths = coverage(predictions, given, np.outer(predictions, [-0.645, 2.645]))
    assert all(abs(b.share - 0.9) < 0.06 for b in bins)
    assert widths == pytest.approx(3.29 * np.array([0.1, 0.3, 0.5, 0.7, 0.9]), abs=0.1)


def test_columns_share_a_set_if_their_ranks_or_their_categories_agree():
    generator = np.random.default_rng(5)
    a, b, c = generator.normal(size=(3, 300))
    kinds = np.eye(3)[generator.integers(3, size=300)]
    X = np.c_[a, b, -np.exp(4 * a), kinds, b + c, kinds[:, ::-1]]
    assert abs(np.corrcoef(a, X[:, 2])[0, 1]) < 0.8 > stats.spearmanr(b, b + c)[0] > 0.6
    places = {"a": [0], "b": [1], "exp": [2], "kind": [3, 4, 5], "sum": [6], "code": [7, 8, 9]}
    sets = correlated_sets(X, {name: np.array(place) for name, place in places.items()})
    assert sets == [("a", "exp"), ("b",), ("kind", "code"), ("sum",)]


@pytest.mark.parametrize(
    "ends",
    [(0, 1), (-3, -3), (0, 0), (1990, 2020), (2e5, 2e5 + 1), (1e-12, 3e-12), (-1e308, 1.7e308)],
)
def test_an_axis_of_any_size_has_ticks_that_say_where_they_are(ends):
    axis = Axis.over("x", ends)
    assert 2 <= len(axis.ticks) <= 6
    for value, text in axis.ticks:
        assert float(text.replace(",", "")) == pytest.approx(value, rel=1e-9, abs=0)
        assert 0 <= axis.place(value) <= 1


def test_a_chart_draws_low_values_at_the_left_and_at_the_bottom():
    chart = Chart("", Axis.over("x", [0, 10]), Axis.over("y", [5, 7]))
    chart.line([0, 5, 10], [5, 7, 6], "")
    assert chart.marks[0].paths == ["M40 960L500 40L960 500"]


def test_values_are_written_to_the_precision_of_their_error():
    assert with_range(53.7123, (50.01, 61.27)) == "53.7 (50 to 61.3)"
    assert beside(12345.6, 789.0) == "12,350"
    assert with_range(0, (0, 0.061), percent=True) == "0.0% (0.0% to 6.1%)"
    assert beside(200_012.345, 2.0) == "200,012.3"
    assert beside(1.23456e-12, 2e-14) == "1.235e-12"
