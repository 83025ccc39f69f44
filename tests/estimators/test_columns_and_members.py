"""Free text, timestamps, several targets, and the user's own members."""

import io
import zipfile

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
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


def copied_forward(patients, seed):
    """Five visits of each patient, whose notes share eight words that say nothing."""
    rng = np.random.default_rng(seed)
    words = np.array(["".join(rng.choice(list("abcdefghiklmnoprstu"), 6)) for _ in range(400)])
    own = rng.choice(words, (patients, 8)).repeat(5, axis=0)
    texts = [" ".join([*row, *rng.choice(words[:20], 3)]) for row in own]
    X = pd.DataFrame({"note": texts, "dose": rng.normal(size=len(own))})
    return X, X["dose"] + 2 * rng.normal(size=patients).repeat(5) + 0.2 * rng.normal(size=len(own))


@pytest.mark.filterwarnings("ignore::stablegd.DataWarning")
def test_notes_that_are_copied_forward_are_held_out_together_and_others_are_not():
    X, y = copied_forward(120, 0)
    model = regressor(activation="auto").fit(X[:200], y[:200])
    true = np.sqrt(np.mean((model.predict(X[200:]) - y[200:]) ** 2))
    low, high = model.held_out_.score.range
    assert low < true < high < 3 * low
    assert not classifier().fit(*notes(150)).held_out_.folds.grouped


@pytest.mark.parametrize("text", [None, "zzz qqq kkk"])
def test_a_blank_or_unfamiliar_text_is_new_ground(text):
    (X, failed), (new, truth) = notes(150), notes(200, seed=1)
    model = regressor(max_steps=200).fit(X, 3.0 * failed)
    assert not any(model.encode(new).new_ground)
    with pytest.warns(sg.DataWarning, match="'note' has 200"):
        low, high = model.predict_interval(new.assign(note=text)).T
    assert np.mean((low <= 3 * truth) & (3 * truth <= high)) > 0.85


def test_the_weekday_is_local_and_a_missing_time_of_day_is_named():
    (X, noise), (new, _) = hours(300, 0), hours(300, 1)
    X, new = (part.assign(when=part["when"].dt.tz_localize("Asia/Tokyo")) for part in (X, new))
    y, truth = (1.0 * (part["when"].dt.dayofweek > 4) for part in (X, new))
    model = regressor(activation="auto").fit(X, y + noise)
    in_utc = new.assign(when=new["when"].dt.tz_convert("UTC"))
    assert np.std(model.predict(in_utc) - truth) < 0.1
    daily = regressor().fit(X, np.sin(X["when"].dt.hour * np.pi / 12) + noise)
    with pytest.warns(sg.DataWarning, match="no time of day"):
        daily.predict(new.assign(when=new["when"].dt.strftime("%Y-%m-%d")))


def test_several_targets_are_scored_by_name_on_the_rows_that_have_them(two_targets):
    X, Y, model = two_targets
    predicted = pd.DataFrame(model.predict(X), columns=Y.columns)
    expected = np.mean(1 - ((predicted - Y) ** 2).mean() / Y.var(ddof=0))
    for given in (Y, Y[["tough", "hard"]], Y.to_numpy()):
        assert model.score(X, given) == pytest.approx(expected)


def test_a_member_reads_unique_strings_from_a_list_of_rows():
    rng = np.random.default_rng(0)
    rows = [["".join(rng.choice(list("CNO"), 20)), x] for x in rng.normal(size=100)]
    y = np.array([text.count("N") + x for text, x in rows])
    letters = make_column_transformer(
        (CountVectorizer(analyzer="char"), 0), remainder="passthrough"
    )
    model = regressor(members=[make_pipeline(letters, LinearRegression())]).fit(rows[:70], y[:70])
    assert_allclose(model.predict(rows[70:]), y[70:], atol=0.1)


def test_a_member_keeps_its_text_when_another_column_is_left_out():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(60, 2)), columns=["heat", "junk"])
    X["formula"] = ["".join(rng.choice(list("CNO"), 20)) for _ in range(60)]
    y = X["formula"].str.count("N") + X["heat"]
    letters = make_column_transformer(
        (CountVectorizer(analyzer="char"), "formula"), remainder="passthrough"
    )
    model = regressor(members=[make_pipeline(letters, LinearRegression())]).fit(X, y)
    assert sg.assess(model, X, y, compare_without=["junk"]).without[1].score.error < 0.1
