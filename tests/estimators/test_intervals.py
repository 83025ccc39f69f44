import tracemalloc
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from small_fits import Lines, blobs, classifier, curve, regressor

from stablegd import InputError
from stablegd.estimators.intervals import cv_plus
from stablegd.heldout.conformal import Scores, as_level


def margins(model, y, X_new):
    """Each training row's |residual|, scaled from its own spread to each new row's, sorted."""
    fitted, inputs = model._fitted, model.encode(X_new).inputs
    inputs[:, -1] = fitted.predictor.predict(inputs)[:, 0]
    own = fitted.spreads[fitted.distinct_of_row]
    scores = np.sort(np.abs(model.held_out_predictions_ - y) / own)
    return np.outer(scores, np.exp(fitted.spread.predict(inputs)))


def assert_rounded_up(found, exact):
    assert ((found >= exact * (1 - 1e-12)) & (found <= exact * (1 + 1 / 128))).all()


@pytest.mark.parametrize("neighbours", [4, "loo"])
@pytest.mark.parametrize("n", [19, 24, 29])
def test_the_margin_is_the_conformal_order_statistic(n, neighbours):
    X, y = curve(n)
    model, X_new = regressor(neighbours=neighbours).fit(X, y), curve(7, seed=1)[0]
    for percent in (56, 70, 80, 90, 95):
        margin = margins(model, y, X_new)[-(-percent * (n + 1) // 100) - 1]
        lower, upper = model.predict_interval(X_new, percent / 100).T
        assert_allclose((lower + upper) / 2, model.predict(X_new))
        assert_rounded_up((upper - lower) / 2, margin)


@pytest.mark.parametrize("seed", range(5))
def test_a_weighted_quantile_is_that_of_the_repeated_scores(seed):
    rng = np.random.default_rng(seed)
    scores, weights = rng.random(20), rng.integers(1, 6, 20)
    rank = -(-8 * 21 * weights.sum() // (10 * 20))
    found = Scores(scores, 1.0 * weights, 20, 20).quantile(Fraction(4, 5))
    assert found == np.sort(scores.repeat(weights))[rank - 1]


@pytest.mark.parametrize("seed", range(10))
def test_weighted_ends_are_order_statistics_of_the_repeated_proposals(seed):
    rng = np.random.default_rng(seed)
    predictor = Lines(3, 2, rng)
    m, inputs = int(rng.integers(9, 30)), rng.normal(size=(6, 2))
    folds, sizes, weights = rng.integers(0, 3, m), rng.random(m), rng.integers(1, 6, m)
    centres = np.array([predictor.predict(inputs, fold)[:, 0] for fold in folds.repeat(weights)])
    repeated = sizes.repeat(weights)[:, None]
    rank = -(-8 * (m + 1) * weights.sum() // (10 * m))
    ends = np.sort(centres - repeated, axis=0)[-rank], np.sort(centres + repeated, axis=0)[rank - 1]
    fitted = SimpleNamespace(
        predictor=predictor,
        scored=np.ones(m, bool),
        folds=SimpleNamespace(of_row=folds),
        residuals=sizes,
        weights=1.0 * weights,
        target=SimpleNamespace(in_units=np.asarray),
    )
    found = cv_plus(fitted, inputs, Fraction(4, 5))
    assert_allclose(found, np.column_stack(ends))


@pytest.mark.parametrize("weight", [1, 0.1, 1000])
def test_ninety_per_cent_is_infinite_from_eight_rows_and_finite_from_nine(weight):
    X, y = curve(9)
    with pytest.warns(UserWarning, match="at least 9 distinct training rows, and there were 8"):
        ends = regressor().fit(X[:8], y[:8], [weight] * 8).predict_interval(X[:8], confidence=0.9)
    assert ends.tolist() == [[-np.inf, np.inf]] * 8
    model = regressor().fit(X, y, [weight] * 9)
    assert_rounded_up(model.predict_interval(X)[:, 1] - model.predict(X), margins(model, y, X)[-1])


def test_levels_are_read_as_the_fraction_meant():
    levels = [as_level(value) for value in (0.9, np.float32(0.8), 1 - 0.7, 2 / 3)]
    assert levels == [Fraction(9, 10), Fraction(4, 5), Fraction(3, 10), Fraction(2, 3)]
    for bad in (0, 1, 90, np.nan, "0.9"):
        with pytest.raises(InputError, match="between 0 and 1"):
            as_level(bad)


def test_intervals_cover_new_rows_at_about_their_level():
    X_new, y_new = curve(1000, seed=99, noise=0.3)
    covered = []
    for seed in range(8):
        ends = regressor().fit(*curve(150, seed, noise=0.3)).predict_interval(X_new)
        covered.append((ends[:, 0] <= y_new) & (y_new <= ends[:, 1]))
    assert 0.87 < np.mean(covered) < 0.95


def uneven(n, seed):
    """The noise follows the last column, and the mean the others."""
    X, y = curve(n, seed, noise=0)
    noise = 0.2 * np.exp(1.5 * X[:, 2])
    return X, y + noise * np.random.default_rng(seed + 50).normal(size=n), noise


def test_the_width_follows_the_noise_and_so_does_suspicion():
    (X, y, noise), (X_new, y_new, noise_new) = uneven(700, 0), uneven(4000, 1)
    quietest = noise.argmin()
    y[quietest] += 1
    model = regressor(max_steps=300).fit(X, y)
    lower, upper = model.predict_interval(X_new).T
    covered = ((lower <= y_new) & (y_new <= upper))[np.argsort(noise_new)].reshape(5, -1)
    assert 0.87 < covered.mean() < 0.95
    assert covered.mean(axis=1).min() > 0.8
    assert model.suspicion_.argmax() == quietest
    assert np.abs(model.held_out_predictions_ - y).argmax() != quietest


def test_a_positive_skewed_target_is_modelled_on_the_log_scale_and_stays_positive():
    (X, y), (X_new, y_new) = curve(400, noise=0.1), curve(2000, 1, noise=0.1)
    model = regressor(activation="auto").fit(X, np.exp(2 * y))
    assert model._fitted.predictor.search.log_scale
    lower, upper = model.predict_interval(X_new).T
    assert min(lower.min(), model.predict(X_new).min()) >= 0
    assert 0.85 < np.mean((lower <= np.exp(2 * y_new)) & (np.exp(2 * y_new) <= upper)) < 0.96
    assert regressor().fit(X, np.exp(2 * y)).predict_interval(X_new, 0.99).min() == 0


def test_sets_hold_the_labels_that_are_likelier_than_the_conformal_order_statistic():
    (X, y), (X_new, y_new) = blobs(199, 8), blobs(3000, 8, seed=1)
    model = classifier().fit(X, y)
    own = [np.sort(model.held_out_probabilities_[y == label, label]) for label in range(8)]
    least = [given[len(given) + (-9 * (len(given) + 1) // 10)] for given in own]
    sets, chances = model.predict_set(X_new, 0.9), model.predict_proba(X_new)
    likeliest = chances == chances.max(axis=1, keepdims=True)
    assert ((chances >= least) | likeliest <= sets).all()
    assert (sets <= (chances >= np.power(least, 1 + 1 / 128)) | likeliest).all()
    assert 0.85 < sets[np.arange(3000), y_new].mean() < 0.96
    with pytest.warns(UserWarning, match="hold every class.* at least 999"):
        assert model.predict_set(X_new, 0.999).all()


def test_many_new_rows_never_need_a_training_by_test_matrix():
    model, X_new = regressor(width=4).fit(*curve(400)), curve(100_000, seed=1)[0]
    tracemalloc.start()
    try:
        ends = model.predict_interval(X_new)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 * 400 * 100_000 / 5
    assert_allclose(ends[::9973], model.predict_interval(X_new[::9973]))
