"""`assess` from Python. The numbers in its files are checked in test_cli_fit.py."""

import json
import os

import numpy as np
import pandas as pd
import pytest
from commands import read_csv
from small_fits import blobs, classifier, curve, mixed, regressor

import stablegd as sg
from stablegd import assess


def test_an_assessment_names_the_columns_and_rows_as_the_data_frame_does(tmp_path, unrendered):
    X, y = mixed()
    X.index = pd.Index([f"part {row}" for row in range(60)], name="part")
    y[17] += 5
    y, stages = pd.Series(y, X.index, name="strength"), []
    model = regressor().fit(X, y, groups=np.arange(60) // 2)
    found = assess(model, X, y, progress=lambda stage, done, total: stages.append(stage))
    assert len(stages) == 2
    assert found.score.error == pytest.approx(
        np.sqrt(np.mean((model.held_out_predictions_ - y) ** 2))
    )
    assert found.score.error_se == pytest.approx(model.held_out_rmse_se_)
    assert found.baselines["linear"].error < y.std() < 1.1 * found.baselines["constant"].error
    assert found.importance.index[[0, -1]].tolist() == ["colour", "coated"]
    assert (found.suspects.index[0], found.suspects["given"].iloc[0]) == ("part 17", y.iloc[17])
    assert "in strength on new rows (root mean square, measured by 5 folds of whole" in repr(found)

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


def test_labels_of_any_type_are_reported_with_typed_notices(tmp_path, unrendered):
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
    assert list(rows) == ["row", "given", "held_out_prediction", "suspicion"]
    assert rows["given"] == [str(label) for label in y]
    assert assess(sg.load_model(tmp_path / "model.stablegd"), X, y).score == found.score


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
