"""One table gets one answer, by every way in."""

import json
import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import metrics
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge, RidgeClassifier
from sklearn.model_selection import (
    FixedThresholdClassifier,
    GroupKFold,
    KFold,
    StratifiedKFold,
    TimeSeriesSplit,
    cross_val_predict,
)
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import ExtraTreeRegressor
from small_fits import blobs, classifier, curve, mixed, regressor

import stablegd as sg

X, Y = curve(80)
GROUPS = np.arange(80) % 10


def least_squares(X=X, y=Y, neighbours=sg.KFold(5), steps=1, **options):  # noqa: B008
    model = sg.LinearModel.zeros(X.shape[1])
    return sg.train(model, X, y, step_size=2.0, steps=steps, neighbours=neighbours, **options)


WAYS_IN = {
    "train": lambda **options: least_squares(**options).held_out,
    "cross_fit": lambda **options: sg.cross_fit(Ridge(), X, Y, **options),
    "fit": lambda neighbours, groups=None: (
        regressor(neighbours=neighbours, max_steps=5).fit(X, Y, groups=groups).held_out_
    ),
}


def test_least_squares_by_train_and_by_cross_fit_is_one_result():
    # Both take the last step, whichever is best on the way.
    ours = least_squares(steps=300, evaluate_every=300).held_out
    theirs = sg.cross_fit(LinearRegression(fit_intercept=False), X, Y)
    assert type(ours) is type(theirs) is type(regressor().fit(X, Y).held_out_) is sg.HeldOut
    np.testing.assert_equal(ours.folds.tests, theirs.folds.tests)
    assert_allclose(*([s.risk, s.risk_se, s.error, s.error_se] for s in (ours.score, theirs.score)))
    pd.testing.assert_frame_equal(ours.suspects(), theirs.suspects())
    pd.testing.assert_frame_equal(ours.calibration(), theirs.calibration())


def test_rows_that_repeat_by_chance_are_learnt_as_with_shuffled_folds():
    rng = np.random.default_rng(0)
    answers = 2.0 * (rng.random((600, 3)) < 0.5) - 1
    y = (answers[:, 0] > 0) == (rng.random(600) < 0.8)
    ours, shuffled = (
        least_squares(answers, y, folds, 60, loss="logistic")
        for folds in (sg.KFold(5), KFold(5, shuffle=True, random_state=0))
    )
    assert ours.best_step > 5
    assert ours.held_out.score.risk == pytest.approx(shuffled.held_out.score.risk, abs=0.01)
    assert ours.held_out.score.error == pytest.approx(np.mean(y != (answers[:, 0] > 0)))


@pytest.mark.parametrize("way", WAYS_IN)
def test_many_true_copies_still_share_a_fold(way, monkeypatch):
    rows = np.arange(80) % 16
    monkeypatch.setitem(globals(), "X", X[rows])
    monkeypatch.setitem(globals(), "Y", Y[rows])
    data = {"X": X, "y": Y} if way == "train" else {}
    with warnings.catch_warnings(action="ignore", category=sg.DataWarning):
        folds = WAYS_IN[way](neighbours=sg.KFold(4), **data).folds.of_row
    assert_array_equal(folds, folds[rows])


@pytest.mark.parametrize("way", WAYS_IN)
def test_groups_count_as_one_observation_and_travel_with_the_folds(way):
    pairs = list(GroupKFold(5).split(X, Y, GROUPS))
    for neighbours in (pairs, GroupKFold(5), sg.KFold(5), 5, "loo"):
        held = WAYS_IN[way](neighbours=neighbours, groups=GROUPS)
        assert (pd.crosstab(GROUPS, held.folds.of_row) > 0).sum(axis=1).max() == 1
        by_group = pd.Series(held.losses).groupby(GROUPS).mean()
        assert held.score.risk_se == pytest.approx(by_group.sem())
        again = WAYS_IN[way](neighbours=held.folds)
        assert again.score == held.score


@pytest.mark.parametrize("way", WAYS_IN)
@pytest.mark.parametrize(
    "neighbours", [list(KFold(4).split(X)), sg.LeaveOneOut(), sg.LeaveGroupOut(np.arange(80) // 8)]
)
def test_splits_that_cut_through_groups_are_refused(way, neighbours):
    with pytest.raises(sg.InputError, match=r"cuts through the groups.*row 0.*group, 'site 0'"):
        WAYS_IN[way](neighbours=neighbours, groups=[f"site {group}" for group in GROUPS])


def test_a_splitter_sees_the_rows_as_they_were_given():
    class Spy(StratifiedKFold):
        def split(self, X, y, groups=None):
            seen.append((X, y))
            return super().split(X, y)

    (frame, _), ratings, seen = mixed(), pd.Series(np.arange(60) % 5 + 1), []
    held = regressor(neighbours=Spy(3)).fit(frame, ratings).held_out_
    assert (pd.crosstab(ratings, held.folds.of_row) == 4).all(axis=None)
    numbers = frame[["coated", "site"]] / 8
    sg.cross_fit(Ridge(), numbers, ratings, Spy(3))
    least_squares(numbers, ratings, Spy(3))
    assert [(id(X), id(y)) for X, y in seen] == [
        (id(X), id(ratings)) for X in (frame, numbers, numbers)
    ]


def test_an_estimators_result_is_in_the_users_terms_and_about_the_blend(tmp_path):
    rows = np.r_[0:80, 0:10]
    model = regressor(activation="auto").fit(X[rows], 100 + 7 * Y[rows])
    held, suspects = model.held_out_, model.held_out_.suspects().sort_index()
    assert_array_equal(suspects["target"], 100 + 7 * Y[rows])
    assert_array_equal(suspects["prediction"], model.held_out_predictions_)
    assert_array_equal(suspects["score"], model.suspicion_)
    assert held.score.error == pytest.approx(
        metrics.root_mean_squared_error(*suspects.iloc[:, 1:3].T.values)
    )
    assert held.best_step is held.gap is held.train_risk is None
    assert sum(member.weight for member in model.members_) == pytest.approx(1)
    sg.assess(model, X[rows], 100 + 7 * Y[rows]).report(tmp_path)
    summary = json.loads((tmp_path / "summary.json").read_text())
    residuals = (model.predict(X[rows]) - 100 - 7 * Y[rows]) / (7 * Y[rows].std())
    assert summary["train_risk"] == pytest.approx(np.mean(residuals**2) / 2)
    network = summary["leading_network"]
    assert (
        f"{network['name']} ({network['weight']:.0%} of the blend)"
        in (tmp_path / "report.html").read_text()
    )


def test_cross_fit_equals_scikit_learn_on_any_kind_of_rows():
    (frame, y), (points, labels) = mixed(), blobs()
    words = np.array(["ash", "elm", "<b>oak"])[labels]
    texts = [f"{word} leaf {row % 7}x" for row, word in enumerate(np.roll(words, 1))]
    coded = make_column_transformer((OneHotEncoder(), ["colour", "coated"]))
    for estimator, rows, given in [
        (make_pipeline(coded, Ridge()), frame.set_axis(frame.index[::-1]), y),
        (Ridge(), sparse.coo_array(X), np.column_stack([Y, -Y])),
        (KernelRidge(kernel="precomputed"), X @ X.T, Y),
        (make_pipeline(CountVectorizer(), LogisticRegression()), texts, words.tolist()),
        (RidgeClassifier(), points / 4, words),
        (FixedThresholdClassifier(LogisticRegression(), threshold=0.9), X, Y > 0),
    ]:
        held = sg.cross_fit(estimator, rows, given)
        expected = cross_val_predict(estimator, rows, given, cv=held.folds)
        if held.classes is None:
            assert_allclose(held.predictions, expected, atol=1e-8)
            assert held.score.error == pytest.approx(np.sqrt(np.mean((expected - given) ** 2)))
            continue
        assert_array_equal(held.suspects().sort_index()["prediction"], expected)
        assert held.score.error == pytest.approx(1 - metrics.accuracy_score(given, expected))
        if hasattr(estimator, "predict_proba"):
            chances = cross_val_predict(
                estimator, rows, given, cv=held.folds, method="predict_proba"
            )
            assert_allclose(held.predictions, chances)
            assert held.score.risk == pytest.approx(metrics.log_loss(given, chances))
        assert not hasattr(estimator, "classes_")
        assert held.model.predict(rows).shape == (len(given),)


def test_cross_fit_is_repeatable_and_scores_only_the_rows_that_were_tested():
    first, second = (
        sg.cross_fit(ExtraTreeRegressor(), X, Y, TimeSeriesSplit(3), n_jobs=jobs)
        for jobs in (1, None)
    )
    assert first.score == second.score == pickle.loads(pickle.dumps(first)).score
    assert sorted(first.suspects()["row"]) == list(range(20, 80))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((Ridge, X, Y), "such as Ridge"),
        ((Ridge(), iter(X), Y), "rows cannot be taken"),
        ((Ridge(), X, Y[1:]), "X has 80 rows"),
        ((Ridge(), X, np.r_[Y[:3], np.nan, Y[4:]]), "missing in row 3"),
        ((Ridge(), X, Y, sg.ReplaceOne(X[:2], Y[:2])), "ReplaceOne is for train"),
        ((Ridge(), X[:40], Y[:40], least_squares().held_out.folds), "of 80 rows"),
    ],
)
def test_cross_fit_names_what_it_cannot_use(arguments, message):
    with pytest.raises(sg.InputError, match=message):
        sg.cross_fit(*arguments)


def test_every_result_writes_a_page_in_which_labels_stay_text(tmp_path):
    points, labels = blobs()
    words = np.array(["ash", "elm", "<b>oak"])[labels]
    for held, expected in [
        (least_squares(steps=9).held_out, "Where to stop"),
        (sg.cross_fit(Ridge(), X, Y), "Do the intervals hold?"),
        (sg.cross_fit(RidgeClassifier(), points, words), "&lt;b&gt;oak"),
        (classifier().fit(points, words).held_out_, "Do the probabilities come true?"),
    ]:
        page = held.report(tmp_path / "held-out.html").read_text()
        assert expected in page
        assert "<b>oak" not in page
