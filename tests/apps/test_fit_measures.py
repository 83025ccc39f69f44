"""The measurements behind the fit report, and the CSV files, against independent truths."""

import csv
import io

import numpy as np
import pytest
from scipy import stats
from sklearn.calibration import calibration_curve
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.model_selection import PredefinedSplit, cross_val_predict

import stablegd as sg
from stablegd.apps.fit import importance
from stablegd.apps.fit.baselines import baseline_logits
from stablegd.apps.fit.calibration import coverage, reliability
from stablegd.apps.fit.sheets import sheet
from stablegd.apps.fit.words import beside, plus_minus
from stablegd.apps.scores import baseline_values
from stablegd.models.losses import Squared


def networks(count, n_features, generator):
    return [
        sg.TwoLayerNet(generator.normal(size=(6, n_features)), generator.normal(size=6))
        for _ in range(count)
    ]


def test_shuffles_average_to_the_risk_over_every_pair_of_rows(monkeypatch):
    monkeypatch.setattr(importance, "_MOST_REPEATS", 2000)
    generator = np.random.default_rng(0)
    X, folds, nets = generator.normal(size=(12, 4)), np.arange(12) % 3, networks(3, 4, generator)
    y = np.array([nets[fold].predict(X[[row]]) for row, fold in enumerate(folds)]) + 0.1
    blocks = {"one": slice(0, 1), "two": slice(1, 3)}
    found = importance.shuffle_columns(nets, folds, X, y, blocks, Squared(), 0)
    assert (found.rows, found.intact) == (12, pytest.approx(0.005))
    for name, block in blocks.items():
        losses = []
        for row, fold in enumerate(folds):
            mixed = np.tile(X[row], (12, 1))
            mixed[:, block] = X[:, block]
            losses.append((nets[fold].predict(mixed) - y[row]) ** 2 / 2)
        risks = found.shuffled[name]
        assert abs(risks.mean() - np.mean(losses)) < 4 * stats.sem(risks) < 0.1 * np.mean(losses)


def test_a_large_table_is_sampled_and_an_ignored_column_still_scores_nothing(monkeypatch):
    monkeypatch.setattr(importance, "_BUDGET", 10_000)
    generator = np.random.default_rng(1)
    X, y = generator.normal(size=(2000, 2)), generator.normal(size=(2000, 1))
    nets = [sg.TwoLayerNet(n.hidden * [1, 0], n.output) for n in networks(2, 2, generator)]
    blocks = {"used": slice(0, 1), "ignored": slice(1, 2)}
    found = importance.shuffle_columns(nets, np.arange(2000) % 2, X, y, blocks, Squared(), 0)
    assert 50 <= found.rows <= 10_000 / (2 * 3 * 6)
    assert found.shuffled["ignored"] == pytest.approx([found.intact] * 3)
    assert np.ptp(found.shuffled["used"]) > 0


def test_reliability_agrees_with_scikit_learn_and_scipy():
    generator = np.random.default_rng(2)
    chances = generator.uniform(size=600)
    given = (generator.uniform(size=600) < chances**2).astype(int)
    bins = reliability(np.c_[1 - chances, chances], given)
    shares, claimed = calibration_curve(given, chances, n_bins=10)
    assert [b.share for b in bins] == pytest.approx(shares)
    assert [b.claimed for b in bins] == pytest.approx(claimed)
    for b in bins:
        wilson = stats.binomtest(round(b.share * b.rows), b.rows).proportion_ci(method="wilson")
        assert b.share_range == pytest.approx(tuple(wilson))


def test_with_many_classes_the_likeliest_one_is_judged():
    chances = np.array([[1.0, 0, 0], [0, 0.1, 0.9], [0.5, 0.3, 0.2]])
    bins = reliability(chances, np.array([0, 1, 0]))
    assert [(b.rows, b.claimed, b.share) for b in bins] == [(1, 0.5, 1.0), (2, 0.95, 0.5)]


def test_coverage_shows_noise_that_grows_with_the_prediction():
    generator = np.random.default_rng(3)
    predictions = generator.uniform(size=1000)
    _, bins = coverage(predictions, predictions * (1 + generator.normal(size=1000)))
    assert sum(b.rows * b.share for b in bins) == pytest.approx(900)
    assert bins[-1].share_range[1] < 0.9 < bins[0].share_range[0]
    assert [b.rows for b in coverage(np.zeros(1000), predictions)[1]] == [1000]


def test_baselines_are_scikit_learns_cross_validated_predictions():
    generator = np.random.default_rng(4)
    X, folds = generator.normal(size=(60, 3)), np.arange(60) % 4
    y, split = X[:, 0] + generator.normal(size=60), PredefinedSplit(folds)
    linear, constant = baseline_values(X, y[:, None], folds)
    ridge = RidgeCV(alphas=np.logspace(-4, 4, 17))
    assert linear[:, 0] == pytest.approx(cross_val_predict(ridge, X, y, cv=split))
    assert constant[0, 0] == pytest.approx(y[folds != 0].mean())

    labels = np.digitize(y, [-0.5, 0.5])
    logs = cross_val_predict(LogisticRegression(), X, labels, cv=split, method="predict_log_proba")
    assert baseline_logits(X, np.eye(3)[labels], folds)[0] == pytest.approx(logs)
    logits = cross_val_predict(LogisticRegression(), X, y > 0, cv=split, method="decision_function")
    assert baseline_logits(X, np.sign(y)[:, None], folds)[0][:, 0] == pytest.approx(logits)


def test_a_class_that_a_fold_never_saw_gets_a_small_finite_probability():
    labels = np.r_[0, np.arange(19) % 2 + 1]
    linear, _ = baseline_logits(labels[:, None] * 1.0, np.eye(3)[labels], np.arange(20) % 5)
    assert np.log(0.01) < linear[0, 0] < np.log(0.05)


def cells(text):
    return list(csv.reader(io.StringIO(text, newline="")))


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t=1", "\r=1", "-x"])
def test_a_formula_is_written_as_text(text):
    assert cells(sheet([(text, [text])])) == [[f"'{text}"], [f"'{text}"]]


@pytest.mark.parametrize("text", ["-1", "+1", "-1.5", "-1,5", "-2e-3", "-", "+", "NA", 'a,"b"\r=1'])
def test_numbers_and_ordinary_labels_are_unchanged(text):
    assert cells(sheet([("label", [text])])) == [["label"], [text]]


def test_numbers_keep_every_digit_and_an_id_column_keeps_a_name_of_its_own():
    values = [-1.5, 1 / 3, 1e300, 20.0]
    header, *rows = cells(sheet([("line", values)], ("Line", ["007", "b", None, "d"])))
    assert header == ["id_Line", "line"]
    assert [(name, float(x)) for name, x in rows] == list(
        zip(["007", "b", "", "d"], values, strict=True)
    )


def test_values_are_written_to_the_precision_of_their_error():
    assert plus_minus(53.7123, 1.678) == "53.7 ± 1.7"
    assert plus_minus(12345.6, 789.0) == "12,350 ± 790"
    assert plus_minus(2.5e-12, 1e-13) == "2.5e-12 ± 1e-13"
    assert beside(200_012.345, 2.0) == "200,012.3"
    assert beside(1.23456e-12, 2e-14) == "1.235e-12"
