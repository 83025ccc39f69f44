"""`assess` from Python. The numbers in its files are checked in test_cli_fit.py."""

import json
import os

import numpy as np
import pandas as pd
import pytest
from commands import read_csv
from sklearn import metrics
from small_fits import blobs, classifier, curve, mixed, regressor

import stablegd as sg
from stablegd import assess


def test_an_assessment_names_the_columns_and_rows_as_the_data_frame_does(tmp_path):
    X, y = mixed()
    X.index = pd.Index([f"part {row}" for row in range(60)], name="part")
    y[17] += 5
    y, stages = pd.Series(y, X.index, name="strength"), []
    model = regressor().fit(X, y, groups=np.arange(60) // 2)
    found = assess(model, X, y, progress=lambda stage, done, total: stages.append(stage))
    assert len(stages) == 3
    assert found.score.error == pytest.approx(
        np.sqrt(np.mean((model.held_out_predictions_ - y) ** 2))
    )
    assert found.score.error_se == pytest.approx(model.held_out_rmse_se_)
    assert found.baselines["linear"].error < y.std() < 1.1 * found.baselines["constant"].error
    assert found.importance.index[[0, -1]].tolist() == ["colour", "coated"]
    assert (found.suspects.index[0], found.suspects["given"].iloc[0]) == ("part 17", y.iloc[17])
    assert (
        "in strength on rows of new groups (root mean square, measured by 5 folds of whole"
        in repr(found)
    )

    model.fit(*curve())
    found.report(str(tmp_path / "new"))
    files = sorted(os.listdir(tmp_path / "new"))
    assert files == ["curves.csv", "report.html", "rows.csv", "summary.json"]
    rows = read_csv(tmp_path / "new" / "rows.csv")
    assert (rows["row"][17], rows["part"][17], float(rows["given"][17])) == (
        "17",
        "part 17",
        y.iloc[17],
    )
    assert np.argmax(np.array(rows["suspicion"], float)) == 17
    assert "part 17" in (tmp_path / "new" / "report.html").read_text(encoding="utf-8")


def test_labels_of_any_type_are_reported_with_typed_notices(tmp_path):
    X, _ = blobs(40)
    X, y = np.c_[X, np.ones(40)], np.arange(40) < 2
    with pytest.warns(sg.DataWarning, match="Too few rows"):
        model = classifier(max_steps=2).fit(X, y)
    found = assess(model, X, y)
    assert [type(notice) for notice in found.notices] == [sg.DataWarning, sg.Notice]
    found.report(tmp_path, with_model=True)
    summary, rows = (
        json.loads((tmp_path / "summary.json").read_text()),
        read_csv(tmp_path / "rows.csv"),
    )
    assert summary["classes"] == ["False", "True"]
    assert summary["notices"] == [str(notice) for notice in found.notices]
    assert "(`max_steps`)" in summary["findings"][-1]
    assert list(rows) == [
        "row",
        "given",
        "held_out_prediction",
        "suspicion",
        "probability_False",
        "probability_True",
        "instability",
    ]
    assert rows["given"] == [str(label) for label in y]
    assert sg.load_model(tmp_path / "model.stablegd").held_out_.score == found.score


def test_effects_have_the_true_shapes_and_twin_columns_are_shuffled_together(tmp_path):
    generator = np.random.default_rng(0)
    X = pd.DataFrame(generator.uniform(-1, 1, (200, 4)), columns=["up", "down", "dip", "noise"])
    X["twin"], X["kind"] = X["up"] * 7 + 1, generator.choice(["a", "<b>"], 200)
    y = 2 * X["up"] - X["down"] + 2 * X["dip"] ** 2 + (X["kind"] == "a")
    y += 0.1 * generator.normal(size=200)
    model = regressor(activation="gelu", width=32, max_steps=200).fit(X, y)
    found = assess(model, X, y)
    effects = {effect.columns[0]: effect for effect in found.effects}
    assert {name: effect.shape for name, effect in effects.items()} == {
        "up": "rises",
        "down": "falls",
        "dip": "falls, then rises",
        "kind": "is highest for 'a' and lowest for '<b>'",
    }
    # Moved without its twin, the column would show only part of its slope.
    assert np.polyfit(effects["up"].values, effects["up"].predictions, 1)[0] == pytest.approx(
        2, 0.1
    )
    assert np.mean(effects["kind"].predictions) == pytest.approx(y.mean(), abs=0.15)
    first = found.joint_importance.iloc[0]
    assert first["columns"] == ["up", "twin"]
    assert first["rise"] + found.score.error == pytest.approx(2**0.5 * 2 * X["up"].std(), rel=0.1)
    assert first["rise"] > 1.5 * found.importance["rise"][["up", "twin"]].max()

    usual, predicted = found.metrics.loc["model"], model.held_out_predictions_
    assert usual["r2"] == pytest.approx(metrics.r2_score(y, predicted))
    assert usual["mae"] == pytest.approx(metrics.mean_absolute_error(y, predicted))
    assert found.baselines["boosting"].error < found.baselines["linear"].error
    assert found.cautions == []
    found.report(tmp_path)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert f"{X['dip'][found.suspects.index[0]]:.7g}<" in page
    assert '<td class="own">&lt;b&gt;</td>' in page


def test_even_classes_give_a_constant_that_is_half_wrong_under_leave_one_out():
    X, y = np.random.default_rng(0).normal(size=(50, 2)), np.arange(50) % 2
    found = assess(classifier(neighbours="loo", max_steps=5).fit(X, y), X, y)
    constant = found.baselines["constant"]
    assert (constant.error, constant.risk) == pytest.approx((0.5, np.log(2)))
    assert "nothing was learnt" in found.findings[0]
    assert "does not clearly beat a constant" in found.cautions[0]


def test_models_that_all_equal_the_constant_learnt_nothing():
    X, y = np.repeat(np.arange(30.0), 2)[:, None], np.tile([0.0, 1.0], 30)
    found = assess(regressor().fit(X, y, groups=X[:, 0]), X, y)
    errors = [score.error for score in (found.score, *found.baselines.values())]
    assert errors == pytest.approx([0.5] * 4, rel=1e-3)
    assert "nothing was learnt" in found.findings[0]
    assert found.effects == []


def test_a_wide_table_is_screened_and_its_page_does_not_grow(tmp_path):
    generator = np.random.default_rng(0)
    X = generator.normal(size=(63, 600))
    X[:, 500:520] = X[:, [500]] + 0.1 * generator.normal(size=(63, 20))
    found = assess(regressor(max_steps=20).fit(X, X[:, 500]), X, X[:, 500])
    assert (len(found.importance), found.importance["rise"].count()) == (600, 40)
    joint = found.joint_importance
    assert joint["columns"][0] == [f"x{column}" for column in range(500, 520)]
    assert sorted(name for names in joint["columns"] for name in names) == sorted(
        found.importance.index
    )
    found.report(tmp_path)
    assert (tmp_path / "report.html").read_text(encoding="utf-8").count("<tr") < 170


@pytest.mark.parametrize(("estimator", "data"), [(regressor, curve), (classifier, blobs)])
def test_only_the_unweighted_training_rows_are_assessed(estimator, data):
    X, y = data()
    model = estimator().fit(X, y)
    for arguments, cause in [
        ((estimator(), X, y), "not fitted"),
        ((model, X[:9], y[:9]), "X has 9 rows"),
        ((model, X, y[::-1]), "y is not the target"),
        ((model, X[::-1], y), "X is not the table"),
        ((estimator().fit(X, y, 1 + np.arange(60) % 2), X, y), "fitted with sample_weight"),
    ]:
        with pytest.raises(sg.InputError, match=cause):
            assess(*arguments)


def test_a_clear_defeat_is_given_with_its_paired_difference():
    inputs = np.random.default_rng(0).normal(size=(60, 2))
    y = inputs[:, 0] + 0.3 * np.random.default_rng(1).normal(size=60)
    found = sg.assess(regressor(max_steps=1).fit(inputs, y), inputs, y)
    lower = 1 - (found.baselines["linear"].error / found.score.error) ** 2
    assert f"the linear model has a mean loss {lower:.1%} lower" in str(found)
