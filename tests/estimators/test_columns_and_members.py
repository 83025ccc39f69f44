"""Free text, timestamps, several targets, and the user's own members."""

import io
import zipfile

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.neighbors import KNeighborsRegressor
from small_fits import classifier, curve, notes, regressor

import stablegd as sg
from stablegd.estimators.model_file import model_bytes


def test_free_text_is_learnt_and_stays_out_of_the_file(tmp_path):
    (X, y), (new, truth) = notes(150), notes(300, seed=1)
    model = classifier().fit(X, y)
    assert np.mean(model.predict(new) == truth) > 0.9
    sg.save_model(model, tmp_path / "model")
    assert_array_equal(sg.load_model(tmp_path / "model").predict(new), model.predict(new))
    with zipfile.ZipFile(io.BytesIO(model_bytes(model))) as archive:
        content = b"".join(map(archive.read, archive.namelist()))
    assert not [word for word in ("cracked", "polished", "furnace") if word.encode() in content]


def test_text_that_says_nothing_is_set_aside():
    X, _ = notes(150)
    assert list(regressor().fit(X, X["size"] ** 2).column_kinds_) == ["size"]


def hours(n, seed):
    rng = np.random.default_rng(seed)
    times = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 24 * 90, n), "h")
    return pd.DataFrame({"when": times, "heat": rng.normal(size=n)}), 0.1 * rng.normal(size=n)


def test_the_hour_is_used_where_it_matters_and_only_there(tmp_path):
    (X, noise), (new, _) = hours(200, 0), hours(200, 1)
    daily = [np.sin(part["when"].dt.hour * np.pi / 12) for part in (X, new)]
    model = regressor(max_steps=300).fit(X, daily[0] + noise)
    assert np.std(model.predict(new) - daily[1]) < 0.2
    sg.save_model(model, tmp_path / "model")
    assert_array_equal(sg.load_model(tmp_path / "model").predict(new), model.predict(new))
    assert regressor().fit(X, X["heat"] + noise).encode(new).inputs.shape[1] == 3


@pytest.fixture(scope="module")
def two_targets():
    X, y = curve(80)
    Y = pd.DataFrame({"hard": y, "tough": np.where(np.arange(80) % 3, X[:, 2] ** 2, np.nan)})
    return X, Y, regressor().fit(X, Y)


def test_each_target_is_predicted_as_by_a_fit_of_its_own(two_targets):
    X, Y, model = two_targets
    for place, (name, y) in enumerate(Y.items()):
        alone = regressor().fit(X[y.notna()], y.dropna())
        assert_array_equal(model.predict(X)[:, place], alone.predict(X))
        assert_array_equal(model.predict_interval(X)[:, place], alone.predict_interval(X))
        assert_array_equal(model.suspicion_[y.notna(), place], alone.suspicion_)
        assert_array_equal(model.held_out_[name].rows, np.flatnonzero(y.notna()))
    assert_array_equal(np.isnan(model.held_out_predictions_), Y.isna())


@pytest.mark.parametrize("rows", [False, True])
def test_several_targets_share_one_file(two_targets, tmp_path, rows):
    X, _, model = two_targets
    sg.save_model(model, tmp_path / "model", rows=rows)
    loaded = sg.load_model(tmp_path / "model")
    assert_array_equal(loaded.predict_interval(X), model.predict_interval(X))
    assert loaded.held_out_["tough"].score == model.held_out_["tough"].score
    if rows:
        assert_array_equal(loaded.suspicion_, model.suspicion_)


def test_a_target_among_the_inputs_or_without_values_is_refused(two_targets):
    X, Y, _ = two_targets
    with pytest.raises(sg.InputError, match="'hard' is a column of X too"):
        regressor().fit(pd.DataFrame(X).assign(hard=Y["hard"]).rename(columns=str), Y)
    with pytest.raises(sg.InputError, match="'tough' has under 2 values"):
        regressor().fit(X, Y.assign(tough=np.nan))


class Law(RegressorMixin, BaseEstimator):
    """A physical model with one constant, which reads its columns by name and in their units."""

    def fit(self, X, y):
        self.constant_ = np.mean(y / np.sin(X["angle"] * X["speed"]))
        return self

    def predict(self, X):
        return self.constant_ * np.sin(X["angle"] * X["speed"])


def test_a_member_gets_the_rows_as_given_and_earns_its_weight():
    X = pd.DataFrame(np.random.default_rng(0).uniform(1, 6, (160, 2)), columns=["angle", "speed"])
    y = 40 * np.sin(X["angle"] * X["speed"])
    model = regressor(members=[Law()]).fit(X[:80], y[:80])
    assert model.members_[0].name == "Law"
    assert_allclose(model.predict(X[80:]), y[80:], atol=1)
    assert sg.assess(model, X[:80], y[:80]).score.error < 1
    with pytest.raises(sg.InputError, match=r"joblib\.dump"):
        model_bytes(model)


@pytest.mark.parametrize("groups", [None, np.arange(80) // 10])
def test_a_member_that_memorises_is_learnt_again_in_each_fold(groups):
    X, y = curve(80, noise=10)
    model = regressor(members=[KNeighborsRegressor(1)]).fit(X, y, groups=groups)
    assert model.held_out_rmse_ > 0.9 * y.std()


def test_a_member_does_not_learn_from_a_column_that_is_set_aside():
    X, y = curve(80, noise=10)
    table = pd.DataFrame({"id": np.arange(1, 81), "x": X[:, 0]})
    model = regressor(members=[LinearRegression()]).fit(table, np.sort(y))
    assert model.held_out_rmse_ > 0.9 * y.std()


@pytest.mark.parametrize(
    ("members", "message"),
    [
        (LinearRegression(), "Pass a list"),
        ([LinearRegression], "Pass an instance"),
        ([LogisticRegression()], "regressor"),
        ([Law()], "The member Law fails on X"),
    ],
)
def test_a_member_that_cannot_serve_is_refused(members, message):
    with pytest.raises(sg.InputError, match=message):
        regressor(members=members).fit(*curve())
