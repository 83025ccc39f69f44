"""The held-out error where rows are not independent."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import GroupKFold, KFold, ShuffleSplit, TimeSeriesSplit
from small_fits import blobs, classifier, curve, regressor

from stablegd import DataWarning, DuplicateRowsWarning, InputError, load_model, save_model

pytestmark = pytest.mark.filterwarnings("ignore:.*rests on only")


def test_groups_that_share_a_row_stay_apart_and_the_row_is_learnt():
    groups, day = np.arange(24).repeat(5), np.tile(np.arange(5.0), 24)
    y = 41 + day * np.random.default_rng(0).normal(20, 2, 24)[groups]
    model = regressor(neighbours="loo", max_steps=200).fit(day[:, None], y, groups=groups)
    assert len(model.held_out_.folds) == 24
    assert_allclose(model.held_out_predictions_[day == 0], 41, atol=3)


@pytest.mark.parametrize("activation", ["tanh", "auto"])
def test_two_sites_ten_apart_have_an_error_of_ten(activation):
    rng = np.random.default_rng(0)
    site = np.arange(60) % 2
    X, y = rng.normal(size=(60, 2)), 10 * site + 0.1 * rng.normal(size=60)
    with pytest.warns(DataWarning, match="rests on only 2 group.* uncertain"):
        model = regressor(activation=activation).fit(X, y, groups=site)
    assert model.held_out_rmse_ == pytest.approx(10, abs=0.1)


@pytest.mark.parametrize("gaps", [False, True])
@pytest.mark.parametrize("activation", ["tanh", "auto"])
def test_with_few_groups_a_fold_equals_a_fit_on_the_other_groups_alone(activation, gaps):
    X, y = curve(60)
    site = np.arange(60) % 3
    X, y = X + 0.3 * site[:, None], y + site
    # Not in the first column, which orders the rows for the trees' random draws
    X[: 12 * gaps, 1] = np.nan
    own, model = site == 2, regressor(activation=activation)
    claimed = model.fit(X, y, groups=site).held_out_predictions_[own]
    refit = model.fit(X[~own], y[~own], groups=site[~own])
    assert_allclose(claimed, refit.predict(X[own]), atol=1e-3)


@pytest.mark.filterwarnings("ignore::stablegd.ExtrapolationWarning")
def test_a_fold_takes_its_groups_own_category_as_new_rows_would(tmp_path):
    site = np.arange(90) % 5
    device = np.where(site == 4, 2, np.arange(90) % 9 == 0)
    X = pd.DataFrame({"x": np.linspace(0, 1, 90), "device": np.array(list("abc"))[device]})
    y, own = X["x"] + np.array([0, 6, 1])[device], site == 4
    model = regressor(max_steps=300).fit(X, y, groups=site)
    refit = regressor(max_steps=300).fit(X[~own], y[~own], groups=site[~own])
    assert_allclose(model.held_out_predictions_[own], refit.predict(X[own]), atol=1e-3)
    save_model(model, tmp_path / "model")
    opened = load_model(tmp_path / "model")
    assert_array_equal(opened.predict_interval(X), model.predict_interval(X))


@pytest.mark.parametrize("activation", ["tanh", "auto"])
def test_a_forward_split_knows_nothing_of_the_future(activation):
    X, y = curve(80)
    model = regressor(activation=activation, neighbours=TimeSeriesSplit(3))
    before = model.fit(X, y).held_out_predictions_
    assert np.isnan(before[:20]).all()
    assert np.isnan(model.suspicion_[:20]).all()
    assert model.held_out_rmse_ == pytest.approx(np.sqrt(np.nanmean((before - y) ** 2)))
    X[60:], y[40:] = X[60:] + 1, y[40:] + 5
    assert_allclose(model.fit(X, y).held_out_predictions_[:60], before[:60], atol=1e-3)


def test_a_splitters_folds_are_kept_and_it_is_given_the_groups():
    (X, y), groups = curve(), np.arange(60) // 2
    for splitter, given in [
        (KFold(3, shuffle=True, random_state=0), None),
        (GroupKFold(3), groups),
    ]:
        pairs = list(splitter.split(X, y, given))
        for neighbours in (splitter, pairs):
            folds = regressor(neighbours=neighbours).fit(X, y, groups=given).held_out_.folds
            for fold, (train, test) in enumerate(pairs):
                assert_array_equal(np.flatnonzero(folds.of_row == fold), test)
                assert_array_equal(np.flatnonzero(folds.trained(fold)), train)


def test_a_row_that_is_never_tested_has_no_class_and_one_split_is_enough():
    X, y = blobs(60)
    model = classifier(activation="auto", neighbours=[(range(40), range(40, 60))]).fit(X, y)
    assert model.held_out_predictions_.tolist() == [None] * 40 + y[40:].tolist()
    assert np.isnan(model.held_out_probabilities_[:40]).all()
    assert model.predict_set(X).shape == (60, 3)


def test_copies_across_a_splitters_folds_are_counted():
    X, y = curve(20)
    with pytest.warns(DuplicateRowsWarning, match="so 40 held-out row"):
        regressor(neighbours=KFold(2)).fit(np.tile(X, (2, 1)), np.tile(y, 2))


@pytest.mark.parametrize(
    ("neighbours", "weights", "message"),
    [
        (ShuffleSplit(9, random_state=0), None, "test sets overlap"),
        (GroupKFold(3), None, r"as groups="),
        (KFold, None, "scikit-learn splitter"),
        (KFold(2), np.arange(60) < 30, "only on rows of weight 0"),
    ],
)
def test_an_unusable_splitter_is_refused(neighbours, weights, message):
    with pytest.raises(InputError, match=message):
        regressor(neighbours=neighbours).fit(*curve(), weights)


def test_one_huge_weight_is_reported_as_few_effective_rows():
    with pytest.warns(DataWarning, match="effective"):
        regressor(activation="auto").fit(*curve(), np.append(1e6, np.ones(59)))
