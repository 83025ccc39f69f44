"""Inputs that break similar libraries. Those on intervals are in test_intervals.py."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from small_fits import blobs, classifier, curve, mixed, regressor

from stablegd import DataWarning, ExtrapolationWarning, InputError

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_a_constant_column_is_ignored_and_a_tiny_one_is_used():
    X, y = curve()
    odd = np.column_stack([np.full(60, 0.1), X * [1e-12, 1, 1e200]])
    assert_allclose(
        regressor().fit(odd, y).predict(odd), regressor().fit(X, y).predict(X), atol=1e-4
    )


def test_a_target_in_dollars_gives_the_same_fit_in_dollars():
    X, y = curve()
    y = (y - y.mean()) / y.std()
    plain, dollars = regressor().fit(X, y), regressor().fit(X, 200_000 + 30_000 * y)
    assert_allclose(dollars.predict(X), 200_000 + 30_000 * plain.predict(X), rtol=1e-5)
    assert_allclose(dollars.predict_interval(X), 2e5 + 3e4 * plain.predict_interval(X), rtol=1e-5)
    assert dollars.held_out_rmse_ == pytest.approx(30_000 * plain.held_out_rmse_, rel=1e-4)
    assert dollars.held_out_risk_ == pytest.approx(plain.held_out_risk_, rel=1e-4)


@pytest.mark.parametrize("far", [10, 1e30, -1.7e308])
def test_a_far_row_gets_a_prediction_and_a_warning(far):
    X, y = curve()
    values = regressor(activation="gelu").fit(X, y)
    labels = classifier(activation="gelu").fit(X, np.digitize(y, [-0.5, 0.5]))
    for method in (values.predict, values.predict_interval, labels.predict_proba, labels.predict):
        with pytest.warns(
            ExtrapolationWarning, match="1 row.* range of 'x1'.* extrapolations"
        ) as caught:
            assert np.isfinite(method([[0, far, 0], [0, 0, 0]])).all()
        assert [warning.filename for warning in caught] == [__file__]


def test_an_unseen_category_gets_a_prediction_and_a_warning():
    frame, y = mixed()
    model = regressor().fit(frame, y, times=False)
    with pytest.warns(
        ExtrapolationWarning, match="'colour' has 2 cell.* unseen in training.* 'pink'"
    ):
        assert np.isfinite(model.predict(frame[:2].assign(colour="pink"))).all()


def test_a_column_that_counts_the_rows_is_set_aside_with_a_warning():
    frame, y = mixed()
    named = frame.assign(name=1001 + np.arange(60))
    with pytest.warns(DataWarning, match="Set 'name' aside") as caught:
        model = regressor().fit(named, y, times=False)
    assert caught[0].filename == __file__
    assert_array_equal(model.predict(named), regressor().fit(frame, y, times=False).predict(frame))
    assert "name" in regressor(keep=["name"]).fit(named, y, times=False).column_kinds_


@pytest.mark.parametrize("groups", [None, np.arange(600) // 20])
def test_rows_that_repeat_by_chance_are_learnt_from(groups):
    generator = np.random.default_rng(0)
    X = generator.integers(0, 2, (600, 1))
    y = generator.random(600) < 0.2 + 0.6 * X[:, 0]
    model = classifier(width=16, max_steps=60).fit(X, y, groups=groups)
    np.testing.assert_allclose(model.predict_proba([[0], [1]])[:, 1], [0.2, 0.8], atol=0.07)
    assert model.held_out_risk_ == pytest.approx(0.5, abs=3 * model.held_out_risk_se_)


def test_a_table_of_mostly_copies_is_fitted_with_a_warning():
    X, y = curve(12)
    with pytest.warns(DataWarning, match="Only 12 of the 60 rows are distinct"):
        regressor().fit(X.repeat(5, axis=0), y.repeat(5))


@pytest.mark.parametrize("n", range(2, 9))
def test_two_to_eight_rows_are_fitted(n):
    X, y = curve(n)
    model = regressor(neighbours=10).fit(X, y)
    assert model._fitted.predictor.n_folds == n
    assert np.isfinite([*model.predict(X), *model.suspicion_, model.held_out_rmse_se_]).all()
    with pytest.warns(DataWarning, match="Too few rows to learn"):
        labels = classifier(neighbours=10).fit(X, np.arange(n) % 3)
    assert_allclose(labels.predict_proba(X).sum(axis=1), 1)


def test_a_constant_target_is_predicted():
    X, _ = curve()
    model = regressor().fit(X, np.full(60, 0.1))
    assert_allclose(model.predict(X), 0.1, atol=1e-6)
    assert model.held_out_rmse_ < 1e-6
    assert model.suspicion_.max() < 1


def test_the_lone_row_of_a_class_is_not_called_mislabelled():
    X, _ = curve(40)
    with pytest.warns(DataWarning, match=r"Too few rows to learn the class\(es\) 'rare'"):
        model = classifier().fit(X, ["usual"] * 39 + ["rare"])
    assert model.held_out_probabilities_[39, 0] < 0.6
    assert model.suspicion_[39] == 0 < model.suspicion_[:39].min()


def test_a_class_within_one_group_is_not_called_mislabelled():
    X, y = blobs()
    with pytest.warns(DataWarning, match=r"class\(es\) 2: .* more than one fold"):
        model = classifier().fit(X, y, groups=np.where(y == 2, -1, np.arange(60)))
    assert not model.suspicion_[y == 2].any()


@pytest.mark.parametrize(
    "names", [["a", "b"], [False, True], ["NA", "None"], [-1, 7], [1.0, 2.0]], ids=str
)
@pytest.mark.parametrize("box", [list, pd.Series, pd.Categorical, pd.array])
def test_labels_are_kept_as_given(names, box):
    X, y = blobs(20, 2)
    given = [names[number] for number in y]
    model = classifier().fit(X, box(given))
    assert repr(model.classes_.tolist()) == repr(names)
    assert repr(model.predict(X).tolist()) == repr(given)
    assert repr(model.held_out_predictions_.tolist()) == repr(given)


X4 = np.arange(4.0)[:, None]


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (regressor(), (X4[:1], [1]), "at least 2 rows"),
        (regressor(), (X4, [0, np.nan, 1, 0]), "missing .* in row 1"),
        (regressor(), (X4, [0, 1, np.inf, 0]), "infinite value in row 2"),
        (regressor(), (X4, list("abcd")), "Encode text as numbers"),
        (regressor(), (X4, pd.date_range("2020", periods=4)), "y holds dates"),
        (regressor(), (X4, np.eye(3)), r"y has shape \(3, 3\)"),
        (regressor(), (X4[:, 0], range(4)), "Reshape your data"),
        (regressor(), (pd.DataFrame({"x": []}), []), "at least one row"),
        (regressor(), (X4, range(4), [1, -1, 1, 1]), "negative in row 1"),
        (regressor(), (X4, range(4), [1e308] * 4), "Scale the weights down"),
        (regressor(), (X4, range(4), None, list("aaaa")), "at least 2"),
        (regressor(), (X4, range(4), None, list("ab")), "2 labels for 4 rows"),
        (regressor(), (X4, range(4), None, ["a", None, "b", "b"]), "no label in row 1"),
        (classifier(), (X4, ["a", "b", np.nan, "a"]), "missing .* in row 2"),
        (classifier(), (X4, ["a", 1, "a", 1]), "mixes types"),
        (classifier(), (X4, [0, 1, 0.5, 1]), "0.5 in row 2.* StableRegressor"),
        (classifier(), (X4, list("aaaa")), "only one class, 'a'"),
    ],
)
def test_bad_data_is_refused_with_its_cause(model, arguments, message):
    with pytest.raises(InputError, match=message):
        model.fit(*arguments)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("width", 7),
        ("width", "wide"),
        ("activation", "relu"),
        ("weight_decay", -1),
        ("weight_decay", None),
        ("max_steps", 0),
        ("neighbours", 1),
        ("neighbours", "all"),
        ("n_jobs", 0),
        ("random_state", -1),
    ],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(InputError, match=name):
        regressor(**{name: value}).fit(*curve(10))
