"""Comparisons, and the measures that a study reports, against scikit-learn and statsmodels."""

import numpy as np
import pytest
import statsmodels.api as sm
from scipy import special, stats
from sklearn import metrics
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.model_selection import cross_val_predict
from sklearn.svm import LinearSVC

import stablegd as sg

rng = np.random.default_rng(0)
X = rng.normal(size=(300, 3))
Y = X[:, 0] + rng.normal(size=300)
ILL = rng.random(300) < special.expit(1.5 * X[:, 0] - 2)


@pytest.fixture(scope="module")
def line():
    return sg.cross_fit(LinearRegression(), X, Y)


@pytest.fixture(scope="module")
def risk():
    held = sg.cross_fit(LogisticRegression(C=0.05), X, ILL)
    chances = cross_val_predict(
        LogisticRegression(C=0.05), X, ILL, cv=held.folds, method="predict_proba"
    )
    return held, chances[:, 1]


def test_the_difference_is_that_of_the_errors_and_its_range_is_a_widened_paired_t(line):
    constant = sg.cross_fit(DummyRegressor(), X, Y, line.folds)
    found, back = line.compare(constant), constant.compare(line)
    assert (found.verdict, back.verdict, found.measure) == ("better", "worse", "RMSE")
    assert found.difference == pytest.approx(line.score.error - constant.score.error)
    assert back.range == pytest.approx([-end for end in found.range[::-1]])
    ends = stats.ttest_rel(
        *((h.predictions - Y) ** 2 for h in (line, constant))
    ).confidence_interval()
    plain = np.ptp(ends) / (line.score.error + constant.score.error)
    assert 1.4 * plain < np.ptp(found.range) < 1.8 * plain


def test_a_model_does_not_beat_its_twin(line):
    for twin in (LinearRegression(), Ridge(1e-9), Ridge(1.0)):
        assert line.compare(sg.cross_fit(twin, X, Y, line.folds)).verdict == "undecided"


def test_train_and_cross_fit_compare_on_the_same_folds(line):
    run = sg.train(sg.LinearModel.zeros(3), X, Y, step_size=0.01, steps=2, neighbours=line.folds)
    assert line.compare(run.held_out).verdict == "better"


def test_classes_compare_by_log_loss_unless_one_has_no_probabilities(risk):
    held, chances = risk
    other = sg.cross_fit(LogisticRegression(), X[:, 1:], ILL, held.folds)
    expected = metrics.log_loss(ILL, chances) - metrics.log_loss(ILL, other.predictions)
    assert held.compare(other).difference == pytest.approx(expected)
    margins = sg.cross_fit(LinearSVC(), X, ILL, held.folds)
    assert held.compare(margins).difference == pytest.approx(held.score.error - margins.score.error)


def test_other_folds_and_other_targets_are_refused(line):
    with pytest.raises(sg.InputError, match=r"neighbours=first\.folds"):
        line.compare(sg.cross_fit(Ridge(), X, Y, sg.KFold(5, seed=1)))
    with pytest.raises(sg.InputError, match="different targets"):
        line.compare(sg.cross_fit(Ridge(), X, 2 * Y, line.folds))


def test_the_clinical_measures(risk):
    held, chances = risk
    logits, family = special.logit(chances), sm.families.Binomial()
    slope = sm.GLM(1.0 * ILL, sm.add_constant(logits), family).fit().params[1]
    shift = sm.GLM(1.0 * ILL, np.ones(300), family, offset=logits).fit().params[0]
    # DeLong's variance, from every pair of an ill and a healthy row
    wins = 1.0 * (chances[ILL, None] > chances[~ILL])
    variance = sum(wins.mean(axis).var(ddof=1) / wins.shape[1 - axis] for axis in (0, 1))
    auc = metrics.roc_auc_score(ILL, chances)
    reach = 1.96 * np.sqrt(variance) / (auc * (1 - auc))
    found = held.metrics()
    ends = found.pop("auc_low"), found.pop("auc_high")
    assert ends == pytest.approx(special.expit(special.logit(auc) + np.r_[-reach, reach]), abs=1e-3)
    assert found == pytest.approx(
        {
            "brier": metrics.brier_score_loss(ILL, chances),
            "auc": auc,
            "calibration_slope": slope,
            "calibration_intercept": shift,
        },
        abs=1e-6,
    )


def test_net_benefit_counts_true_and_false_positives(risk):
    held, chances = risk
    for t, model, everyone in held.net_benefit().to_numpy():
        (_, false), (_, true) = metrics.confusion_matrix(ILL, chances >= t)
        assert model == pytest.approx((true - false * t / (1 - t)) / 300)
        assert everyone == pytest.approx(ILL.mean() - (1 - ILL.mean()) * t / (1 - t))


def test_a_rare_outcomes_calibration_has_several_bins_that_all_hold_rows():
    rare = np.random.default_rng(1).random(300) < special.expit(X[:, 0] - 3.2)
    bins = sg.cross_fit(LogisticRegression(), X, rare).calibration()
    assert len(bins) >= 3
    assert bins["rows"].min() >= 10
    assert bins["share"] @ bins["rows"] == pytest.approx(rare.sum())


def test_each_subgroup_is_scored_on_its_own_rows(line):
    sites = np.where(X[:, 1] > 0.5, "north", "south")
    for site, found in line.by(sites).iterrows():
        given, predicted = Y[sites == site], line.predictions[sites == site]
        assert found["rows"] == len(given)
        assert found["error"] == pytest.approx(metrics.root_mean_squared_error(given, predicted))
        assert found["r2"] == pytest.approx(metrics.r2_score(given, predicted))
        assert found["mae"] == pytest.approx(metrics.mean_absolute_error(given, predicted))
        assert found["low"] < found["error"] < found["high"]
    assert line.by(X[:, 2])["rows"].tolist() == [75] * 4
