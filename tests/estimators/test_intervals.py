import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose
from small_fits import Lines, curve, regressor

from stablegd import InputError
from stablegd.estimators.intervals import as_level, cv_plus


def proposals(model, y, X_new):
    """Each training row's f(x) ± |residual| under its fold's network, (2, rows, new rows)."""
    fitted = model._fitted
    inputs, scale = model.encode(X_new).inputs, fitted.target.scale
    outputs = [fitted.predictor.by_fold[fold].predict(inputs) for fold in fitted.sample.fold_of_row]
    centres = scale.centre + scale.spread * np.array(outputs)
    sizes = np.abs(model.held_out_predictions_ - y)[:, None]
    return np.sort([centres - sizes, centres + sizes], axis=1)


@pytest.mark.parametrize("neighbours", [4, "loo"])
@pytest.mark.parametrize("n", [19, 24, 29])
def test_the_ends_are_the_papers_order_statistics(n, neighbours):
    X, y = curve(n)
    model, X_new = regressor(neighbours=neighbours).fit(X, y), curve(7, seed=1)[0]
    lower, upper = proposals(model, y, X_new)
    for percent in (56, 70, 80, 90, 95):
        low_rank = (100 - percent) * (n + 1) // 100
        high_rank = -(-percent * (n + 1) // 100)
        expected = np.column_stack([lower[low_rank - 1], upper[high_rank - 1]])
        assert_allclose(model.predict_interval(X_new, percent / 100), expected)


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
    found = cv_plus(predictor, folds, sizes, 1.0 * weights, inputs, Fraction(4, 5))
    assert_allclose(found, np.column_stack(ends))


@pytest.mark.parametrize("weight", [1, 0.1, 1000])
def test_ninety_per_cent_is_infinite_from_eight_rows_and_finite_from_nine(weight):
    X, y = curve(9)
    with pytest.warns(UserWarning, match="at least 9 distinct training rows, and there were 8"):
        ends = regressor().fit(X[:8], y[:8], [weight] * 8).predict_interval(X[:8], confidence=0.9)
    assert ends.tolist() == [[-np.inf, np.inf]] * 8
    model = regressor().fit(X, y, [weight] * 9)
    lower, upper = proposals(model, y, X)
    assert_allclose(model.predict_interval(X, 0.9), np.column_stack([lower[0], upper[-1]]))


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
