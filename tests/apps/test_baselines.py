import numpy as np
import pytest
from folding import numbered
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.model_selection import PredefinedSplit, cross_val_predict

from stablegd.apps.baselines import baselines
from stablegd.heldout.splitting import make_folds
from stablegd.heldout.target import Target
from stablegd.models.losses import Logistic, Softmax, Squared


def baseline_outputs(X, target, folds):
    found = baselines(X, target, numbered(folds))[0]
    return found["linear"].outputs, found["constant"].outputs


def test_baselines_are_scikit_learns_cross_validated_predictions():
    generator = np.random.default_rng(4)
    X, folds = generator.normal(size=(60, 3)), np.arange(60) % 4
    y, split = X[:, 0] + generator.normal(size=60), PredefinedSplit(folds)
    linear, constant = baseline_outputs(X, Target(y[:, None], Squared()), folds)
    ridge = RidgeCV(alphas=np.logspace(-4, 4, 17))
    assert linear[:, 0] == pytest.approx(cross_val_predict(ridge, X, y, cv=split))
    assert constant[0, 0] == pytest.approx(y[folds != 0].mean())

    labels = np.digitize(y, [-0.5, 0.5])
    logs = cross_val_predict(LogisticRegression(), X, labels, cv=split, method="predict_log_proba")
    assert baseline_outputs(X, Target(np.eye(3)[labels], Softmax()), folds)[0] == pytest.approx(
        logs
    )
    logits = cross_val_predict(LogisticRegression(), X, y > 0, cv=split, method="decision_function")
    signs = Target(np.sign(y)[:, None], Logistic())
    assert baseline_outputs(X, signs, folds)[0][:, 0] == pytest.approx(logits)


def test_baselines_learn_only_from_the_rows_that_a_fold_trained_on():
    time = np.arange(90.0)
    rows = np.arange(90)
    folds = make_folds([(rows[:30], rows[30:60]), (rows[:60], rows[60:])], rows, rows)
    found = baselines(time[:, None], Target(time[:, None], Squared()), folds, 0)[0]
    assert found["constant"].predictions[[0, 30]].tolist() == [14.5, 29.5]
    trees = found["boosting"].predictions
    # Trees cannot go above the targets that they saw.
    assert 25 < trees[:30].max() < 29.5 < 55 < trees[30:].max() < 59.5
    assert found["boosting"].rows.tolist() == list(range(30, 90))


def test_boosting_finds_a_step_among_many_columns_and_keeps_to_its_budget():
    X, rows = np.random.default_rng(0).normal(size=(80, 150)), np.arange(80)
    signs = Target.of_labels(X[:, 140] > 0)
    assert baselines(X, signs, numbered(rows % 2), 0)[0]["boosting"].score.error < 0.1

    noise = Target(X[:, :1], Squared())
    found, (notice,) = baselines(X[:, 1:4], noise, numbered(rows), 0)
    assert "80 folds were merged into 10" in str(notice)
    assert 2 * found["boosting"].score.risk > noise.values.var()
    many = Target.of_labels(rows % 40)
    assert "boosting" not in baselines(X[:, :2], many, numbered(rows % 4), 0)[0]


def test_a_class_that_a_fold_never_saw_gets_a_small_finite_probability():
    labels = np.r_[0, np.arange(19) % 2 + 1]
    target = Target(np.eye(3)[labels], Softmax())
    linear = baseline_outputs(labels[:, None] * 1.0, target, np.arange(20) % 5)[0]
    assert np.log(0.01) < linear[0, 0] < np.log(0.05)


def test_one_row_or_one_class_to_learn_from_gives_the_constant():
    X, folds = np.arange(4.0)[:, None], np.array([0, 1, 1, 1])
    linear = baseline_outputs(X, Target(X + 5, Squared()), folds)[0]
    assert linear[1:, 0].tolist() == [5, 5, 5]
    linear = baseline_outputs(X, Target(np.sign(X - 0.5), Logistic()), folds)[0]
    assert linear[:, 0] == pytest.approx(np.log([3.5 / 0.5, *[0.5 / 1.5] * 3]))
