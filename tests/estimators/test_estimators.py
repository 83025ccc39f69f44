"""Fits, held-out results, weights and groups, and the estimators among scikit-learn's tools."""

import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from small_fits import blobs, classifier, curve, mixed, regressor

from stablegd import ExtrapolationWarning, InputError

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*rests on only")


def test_the_regressor_learns_from_text_dates_and_missing_cells():
    model = regressor().fit(*mixed(120), times=False)
    assert model.score(*mixed(200, seed=1)) > 0.85
    assert list(model.feature_names_in_) == ["size", "colour", "day", "coated", "site"]
    assert 0 < model.best_step_ <= model.n_iter_


@pytest.mark.parametrize(("classes", "loss"), [(2, "logistic"), (4, "softmax")])
def test_the_classifier_learns_and_its_risk_is_the_log_loss(classes, loss):
    X, y = blobs(80, classes)
    model = classifier().fit(X, y)
    assert model._fitted.target.loss.name == loss
    assert model.score(*blobs(200, classes, seed=1)) > 0.93
    chances = model.held_out_probabilities_
    assert model.held_out_risk_ == pytest.approx(log_loss(y, chances), abs=1e-9)
    assert_array_equal(model.held_out_predictions_, chances.argmax(axis=1))
    assert_allclose(model.suspicion_, 1 - chances[np.arange(80), y])
    assert (pd.crosstab(y, model.held_out_.folds.of_row) == 80 / classes / 5).all(axis=None)


def test_the_error_and_its_standard_error_follow_the_textbook():
    X, y = curve()
    model = regressor().fit(X, y)
    squares = (model.held_out_predictions_ - y) ** 2
    rmse, error = np.sqrt(squares.mean()), squares.std(ddof=1) / np.sqrt(60)
    assert model.held_out_rmse_ == pytest.approx(rmse)
    assert model.held_out_rmse_se_ == pytest.approx(error / (2 * rmse))
    assert model.held_out_risk_ == pytest.approx(squares.mean() / 2 / y.var())
    assert model.held_out_risk_se_ == pytest.approx(error / 2 / y.var())
    # The engine measured the same rows against the same networks as it trained.
    curve_of_risk = model._fitted.predictor.search.held_out_risk
    assert model.held_out_risk_ == pytest.approx(curve_of_risk[model.best_step_], rel=1e-3)


def test_the_standard_error_counts_groups_and_weights():
    X, y = curve()
    groups = np.arange(60) // 5
    weights = np.random.default_rng(0).uniform(0.1, 2, 12)
    model = regressor().fit(X, y, weights[groups], groups)
    variance = np.cov(y, aweights=weights[groups], ddof=0)
    means = ((model.held_out_predictions_ - y) ** 2 / 2 / variance).reshape(12, 5).mean(axis=1)
    risk = np.average(means, weights=weights)
    expected = np.sqrt(12 / 11 * np.sum((weights * (means - risk)) ** 2)) / weights.sum()
    assert (model.held_out_risk_, model.held_out_risk_se_) == pytest.approx((risk, expected))


def test_noise_is_not_learnt_through_twins():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(20, 50)), rng.normal(size=20)
    once = regressor(neighbours="loo").fit(X, y)
    twice = regressor(neighbours="loo").fit(np.tile(X, (2, 1)), np.tile(y, 2))
    assert twice._fitted.predictor.n_folds == 20
    assert twice.held_out_rmse_ > 0.8 * y.std()
    assert twice.held_out_risk_se_ == pytest.approx(once.held_out_risk_se_, rel=1e-3)


@pytest.mark.parametrize("neighbours", [5, "loo"])
def test_whole_weights_equal_repeated_rows_in_any_order(neighbours):
    frame, y = mixed(40)
    rng = np.random.default_rng(0)
    weights, groups = rng.integers(0, 4, 40), np.arange(40) // 2
    rows = rng.permutation(np.arange(40).repeat(weights))
    weighted = regressor(neighbours=neighbours).fit(frame, y, weights, groups)
    repeated = regressor(neighbours=neighbours).fit(frame.iloc[rows], y[rows], None, groups[rows])
    assert_array_equal(weighted.predict(frame), repeated.predict(frame))
    assert_allclose(weighted.predict_interval(frame), repeated.predict_interval(frame))
    assert_allclose(weighted.held_out_predictions_[rows], repeated.held_out_predictions_)
    assert_allclose(weighted.suspicion_[rows], repeated.suspicion_)
    assert weighted.held_out_risk_se_ == pytest.approx(repeated.held_out_risk_se_)
    # A group's rows share a fold, even those without weight.
    assert_array_equal(*weighted.held_out_.folds.of_row.reshape(20, 2).T)


def test_a_class_without_weight_is_removed():
    X, y = blobs()
    model = classifier().fit(X, y, sample_weight=y != 1)
    assert model.classes_.tolist() == [0, 2]
    removed = classifier().fit(X[y != 1], y[y != 1])
    assert_array_equal(model.predict_proba(X[y != 1]), removed.predict_proba(X[y != 1]))
    assert not model.suspicion_[y == 1].any()


@pytest.mark.parametrize("neighbours", [10, "loo"])
def test_few_groups_are_left_out_one_at_a_time(neighbours):
    X, y = curve(30)
    groups = np.array(list("abcde")).repeat(6)
    X[0], y[0] = X[-1], y[-1]  # which does not tie a to e
    with pytest.warns(UserWarning, match="rests on only 5 group"):
        model = regressor(neighbours=neighbours).fit(X, y, groups=groups)
    folds = model.held_out_.folds.of_row.reshape(5, 6)
    assert (folds == folds[:, :1]).all()
    assert len(np.unique(folds)) == model._fitted.predictor.n_folds == 5


def test_held_out_outputs_take_the_rows_as_given():
    X, y = blobs()
    model = classifier()
    inputs = model.fit_encode(np.vstack([X, X[:9]]), np.append(y, y[:9])).inputs
    predictor, folds = model._fitted.predictor, model.held_out_.folds.of_row
    pairs = zip(folds, inputs, strict=True)
    expected = [predictor.by_fold[fold].predict(row[None])[0] for fold, row in pairs]
    assert_allclose(predictor.predict_held_out(inputs, folds), expected)
    assert_allclose(model.held_out_probabilities_, softmax(expected, axis=1))


def test_a_corrupted_target_is_the_most_suspect():
    X, y = curve(100)
    y[17] += 3
    model = regressor().fit(X, y)
    sizes = np.abs(model.held_out_predictions_ - y)
    sizes /= model._fitted.spreads[model._fitted.distinct_of_row]
    assert_allclose(model.suspicion_, sizes / (1.4826 * np.median(sizes)), rtol=1e-5)
    assert model.suspicion_.argmax() == 17


def test_flipped_labels_are_suspect():
    X, y = blobs(100, 2)
    flipped = np.arange(100) % 11 == 0
    assert roc_auc_score(flipped, classifier().fit(X, y ^ flipped).suspicion_) > 0.95


def test_the_defaults_fit_and_the_seed_alone_decides_the_result():
    X, y = curve(30)
    free = {"activation": "auto", "weight_decay": "auto", "max_steps": 20}
    first, again, other = (
        regressor(**free, random_state=seed, n_jobs=jobs).fit(X, y).predict(X)
        for seed, jobs in [(1, 1), (1, 2), (2, 1)]
    )
    assert_array_equal(first, again)
    assert np.abs(first - other).max() > 1e-4


def test_pipeline_search_and_pickle():
    X, y = curve()
    pipeline = make_pipeline(StandardScaler(), regressor())
    search = GridSearchCV(pipeline, {"stableregressor__max_steps": [1, 40]}, cv=2).fit(X, y)
    assert search.best_params_ == {"stableregressor__max_steps": 40}
    assert_array_equal(pickle.loads(pickle.dumps(search)).predict(X), search.predict(X))


def test_groups_are_routed_as_metadata():
    X, y = curve()
    with sklearn.config_context(enable_metadata_routing=True):
        model, params = regressor().set_fit_request(groups=True), {"groups": np.arange(60) % 6}
        done = cross_validate(model, X, y, cv=GroupKFold(2), params=params, return_estimator=True)
    assert [fit._fitted.predictor.n_folds for fit in done["estimator"]] == [3, 3]


def test_objects_lists_and_string_arrays_equal_the_data_frame():
    frame, y = mixed()
    frame = frame[["size", "colour"]]
    expected = regressor().fit(frame, y, times=False).predict(frame)
    cells = frame.to_numpy(dtype=object)
    for X in (cells, cells.tolist(), cells.astype(str)):
        assert_array_equal(regressor().fit(X, y).predict(X), expected)


def test_masked_cells_are_missing():
    X, y = curve()
    blank = np.where(X > 0.9, np.nan, X)
    masked = regressor().fit(np.ma.masked_greater(X, 0.9), y)
    assert_array_equal(masked.predict(blank), regressor().fit(blank, y).predict(blank))


def test_columns_must_match_at_predict():
    frame, y = mixed()
    model = regressor().fit(frame, y, times=False)
    with pytest.raises(InputError, match="same order"):
        model.predict(frame.iloc[:, ::-1])
    with pytest.warns(UserWarning, match="does not have valid feature names"):
        assert_array_equal(model.predict(frame.to_numpy()), model.predict(frame))


def test_a_failed_fit_leaves_the_estimator_unfitted():
    X, y = curve()
    model = regressor().fit(X, y)
    with pytest.raises(InputError):
        model.fit(X[:, :2], y[:5])
    with pytest.raises(sklearn.exceptions.NotFittedError):
        model.predict(X[:, :2])


def test_a_fit_reports_its_progress_and_resumes_from_its_checkpoints(tmp_path):
    X, y = curve()
    calls = []

    def stop_at_the_last_stage(stage, done, total):
        calls.append((stage, done, total))
        if "gelu" in stage:
            raise TimeoutError

    model = regressor(activation="auto", max_steps=20)
    with pytest.raises(TimeoutError):
        model.fit(X, y, progress=stop_at_the_last_stage, checkpoint_folder=str(tmp_path))
    assert {("Training (kernel on ramps)", 6, 6), ("Training (linear network)", 20, 20)} <= set(
        calls
    )
    shares = [share for stage, *_ in calls for share in (stage.start, stage.end)]
    assert (shares[0], shares[-1]) == (0, 1)
    assert shares[::2] == sorted(shares[::2])
    resumed = model.fit(X, y, checkpoint_folder=tmp_path).predict(X)
    assert_array_equal(resumed, model.fit(X, y).predict(X))
    with pytest.raises(InputError, match="checkpoint"):
        model.fit(X, -y, checkpoint_folder=tmp_path)
    for name in ("progress", "checkpoint_folder"):
        with pytest.raises(InputError, match=f"{name} is True"):
            model.fit(X, y, **{name: True})


def test_rows_are_encoded_once_by_name_and_only_for_their_own_fit():
    frame, y = mixed()
    model, new = regressor().fit(frame, y, times=False), frame[:2].assign(size=[5, 900])
    assert list(model.column_kinds_) == ["size", "colour", "day", "coated"]
    with pytest.warns(ExtrapolationWarning):
        rows, expected = model.encode(new.iloc[:, 3::-1]), model.predict(new)
    assert rows.far_rows.tolist() == [False, True]
    assert_array_equal(model.predict(rows), expected)
    with pytest.raises(InputError, match="encoded by another fit"):
        model.fit(*mixed(seed=1), times=False).predict(rows)
