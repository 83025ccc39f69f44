"""`analyse` from Python."""

import json
import re
import warnings

import numpy as np
import pandas as pd
import pytest
from commands import command

import stablegd as sg

X = np.random.default_rng(0).normal(size=(30, 2))
Y = np.sin(X[:, 0]) + X[:, 1] + np.random.default_rng(1).normal(0, 0.5, 30)
SMALL = {"width": 64, "steps": 8}


@pytest.fixture(scope="module")
def analysis():
    return sg.analyse(X, Y, **SMALL)


def test_estimated_numbers_carry_their_kind_and_stay_out_of_the_run(analysis):
    run, held_out = analysis.main.run, analysis.main.held_out
    assert (held_out.kind, analysis.safe.held_out.kind) == ("estimated", "measured")
    assert run.held_out_risk is run.gap is run.best_step is run.mean_squared_distance is None
    assert analysis.main.errors.generalisation is None
    exact = sg.train(run.start, run.X, run.y, "squared", run.step_sizes, 8, sg.LeaveOneOut())
    np.testing.assert_allclose(held_out.risk, exact.held_out_risk, rtol=0.05)
    np.testing.assert_allclose(held_out.test_error, sg.decompose_error(exact).test_error, rtol=0.05)


def test_the_report_is_the_command_s_but_advises_arguments(analysis, tmp_path):
    pd.DataFrame({"x0": X[:, 0], "x1": X[:, 1], "y": Y}).to_csv(tmp_path / "X", index=False)
    assert command("analyse", tmp_path / "X", "--out", tmp_path, "--width", 64, "--steps", 8) == 0
    analysis.report(str(tmp_path / "python"))
    for name in ("summary.json", "curves.csv", "report.html"):
        written = (tmp_path / "python" / name).read_text()
        assert written.replace("`steps`", "--steps") == (tmp_path / name).read_text()
    findings = json.loads((tmp_path / "python" / "summary.json").read_text())["findings"]
    assert "more steps (`steps`)" in findings[0]
    assert findings[0] in repr(analysis)
    with pytest.raises(sg.InputError, match="Give `folder` a folder"):
        analysis.report(tmp_path / "X")


def test_a_longer_run_continues_the_short_one(analysis, monkeypatch):
    monkeypatch.setattr("stablegd.apps.analyse.runs._CHEAP_ROW_STEPS", 0)
    monkeypatch.setattr("stablegd.apps.analyse.runs._FIRST_STEPS", 4)
    heard = []
    continued = sg.analyse(X, Y, **SMALL, progress=lambda *told: heard.append(told))
    steps = [done for stage, done, _ in heard if stage == "Training"]
    assert ("Training", 4, 4) in heard
    assert steps == sorted(steps)
    np.testing.assert_array_equal(continued.main.held_out.risk, analysis.main.held_out.risk)


def test_a_frame_of_any_types_is_matched_by_position_and_left_unchanged():
    whole = pd.array([None, *range(28), 40], dtype="Int64")
    frame = pd.DataFrame({"a": X[:, 0], "n": whole, "c": ["p", "q", None] * 10}, range(30, 0, -1))
    frame, labels = pd.concat([frame, frame[:1]]), pd.Series([*(Y > 0), Y[0] > 0], name="up")
    before, stages = frame.copy(), set()
    with warnings.catch_warnings():
        warnings.simplefilter("error", sg.Notice)
        found = sg.analyse(frame, labels, **SMALL, progress=lambda stage, *_: stages.add(stage))
    pd.testing.assert_frame_equal(frame, before)
    target, filled = found.data.target, np.array([14, *range(28), 40, 14])
    assert (found.data.target_name, list(target.classes)) == ("up", ["False", "True"])
    np.testing.assert_array_equal(target.values[:, 0] > 0, labels)
    np.testing.assert_allclose(found.data.columns[:, 1], (filled - filled.mean()) / filled.std())
    assert found.main.held_out.description == "measured by 10 folds"
    assert "1 row(s) repeat" in found.notices[-1]
    assert {"Training", "Measuring curvature"} <= stages


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"X": np.zeros((30, 2, 2))}, "X is not a table"),
        ({"X": X[:0]}, "X is empty"),
        ({"X": pd.DataFrame(X, columns=["a", "a"])}, "Two columns are named 'a'"),
        ({"y": Y[1:]}, "one value for each of 30 rows"),
        ({"y": np.r_[Y[1:], np.nan]}, "missing in row 29"),
        ({"y": np.r_[Y[1:], np.inf]}, "infinite value in row 29"),
        ({"y": np.ones(30)}, "constant"),
        ({"y": list("abc") * 10}, "3 classes"),
        ({"task": "classification"}, "Give `task='regression'`"),
        ({"task": "ranking"}, "task is 'ranking'"),
        ({"loss": "logistic"}, "Leave `loss` out"),
        ({"neighbours": "some"}, "neighbours is 'some'"),
        ({"steps": 0}, "steps is 0"),
        ({"step_size": 1000}, "such as `step_size="),
        ({"progress": True}, "progress is True"),
    ],
)
def test_bad_input_is_refused_in_python_s_terms(changes, message):
    with pytest.raises(sg.InputError, match=re.escape(message)) as refusal:
        sg.analyse(**{"X": X, "y": Y, **SMALL, **changes})
    assert "--" not in str(refusal.value)


@pytest.mark.parametrize("step_size", [1e-12, 1e-300])
def test_a_learning_rate_too_small_to_move_is_named(analysis, step_size):
    (notice,) = sg.analyse(X, Y, **SMALL, step_size=step_size).notices
    assert f"step_size={analysis.main.run.step_sizes[0]:.3g}" in notice
    assert "moved less than one step" in notice
    assert not analysis.notices
