import json
import os
import re
import shlex

import numpy as np
import pandas as pd
import pytest
from commands import QUICK, command, numbers, read_csv, refusal, write_csv
from rich.progress import Progress
from sklearn.metrics import confusion_matrix, log_loss

import stablegd
from stablegd.cli import terminal
from stablegd.estimators.model_file import load_model
from stablegd.estimators.predictor import Stage
from stablegd.estimators.regressor import StableRegressor

HOSTILE = "=<script>alert(1)</script>$x_价"
OUTPUTS = ["curves.csv", "model.stablegd", "report.html", "rows.csv", "summary.json"]


def summary(out):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads((out / "summary.json").read_text(), parse_constant=refuse)


@pytest.fixture(scope="module")
def sample():
    generator = np.random.default_rng(0)
    X = pd.DataFrame(generator.normal(size=(80, 2)), columns=["noise", HOSTILE])
    y = 200_000 + 5000 * (X[HOSTILE].to_numpy() + 0.2 * generator.normal(size=80))
    y[17] += 15_000
    return X, y


@pytest.fixture(scope="module")
def table(tmp_path_factory, sample):
    X, y = sample
    ids = [f"{HOSTILE}{row}" for row in range(81)]
    columns = {name: [0.0, *values] for name, values in X.items()}
    path = tmp_path_factory.mktemp("data") / "prices.csv"
    return write_csv(path, {"tag": ids, **columns, "junk": [1, 2, 3] * 27, "price": ["", *y]})


@pytest.fixture(scope="module")
def out(tmp_path_factory, table):
    folder = tmp_path_factory.mktemp("results") / "new" / "folder"
    assert command("fit", table, "--out", folder, "--id", "tag", "--drop", "junk", *QUICK) == 0
    return folder


def test_the_results_are_those_of_the_estimator(out, sample):
    X, y = sample
    model = StableRegressor(width=16, max_steps=40, neighbours=4, activation="tanh", random_state=0)
    model.fit(X, y)
    found, rows, curves = summary(out), read_csv(out / "rows.csv"), read_csv(out / "curves.csv")
    assert sorted(os.listdir(out)) == OUTPUTS
    assert (found["rows"], found["features"], found["task"]) == (80, list(X), "regression")
    assert (found["best_step"], found["held_out_kind"]) == (model.best_step_, "measured")
    assert found["held_out_rmse_se"] == pytest.approx(model.held_out_rmse_se_)
    assert numbers(rows["held_out_prediction"]) == model.held_out_predictions_.tolist()
    assert load_model(out / "model.stablegd").predict(X).tolist() == model.predict(X).tolist()

    rmse = np.sqrt(np.mean((model.held_out_predictions_ - y) ** 2))
    assert found["held_out_rmse"] == pytest.approx(rmse)
    assert found["held_out_risk"] == pytest.approx((rmse / y.std()) ** 2 / 2)
    for risk in ("train_risk", "held_out_risk"):
        assert float(curves[risk][found["best_step"]]) == pytest.approx(found[risk], rel=1e-4)
    linear, constant = (found["baselines"][b]["held_out_rmse"] for b in ("linear", "constant"))
    assert linear < 0.5 * y.std() < y.std() <= constant < 1.1 * y.std()


def test_rows_keep_their_lines_and_the_spoilt_one_is_the_most_suspect(out, sample):
    rows = read_csv(out / "rows.csv")
    assert list(rows) == ["line", "tag", "given", "held_out_prediction", "suspicion", "instability"]
    assert rows["line"] == [str(line) for line in range(3, 83)]
    assert numbers(rows["given"]) == sample[1].tolist()
    assert np.argmax(numbers(rows["suspicion"])) == 17
    assert rows["tag"][17] == f"'{HOSTILE}18"


def test_the_column_that_sets_the_target_matters_most(out, sample):
    found = summary(out)
    first, second = found["importance"]["columns"]
    # A shuffled column makes the prediction independent of the target, which doubles its variance.
    shuffled = first["rise"] + found["held_out_rmse"]
    assert (first["column"], shuffled) == (
        HOSTILE,
        pytest.approx(2**0.5 * sample[1].std(), rel=0.2),
    )
    assert abs(second["rise"]) < 0.1 * first["rise"]
    assert list(found["columns"]) == ["tag", "noise", HOSTILE, "junk"]


def test_the_page_stands_alone_and_keeps_text_as_text(out):
    page = (out / "report.html").read_text(encoding="utf-8")
    assert "<script" not in page
    assert "=&lt;script&gt;alert(1)&lt;/script&gt;$x_价18" in page
    assert not re.search(r"src=|href=|url\(", page)
    # Two of the predictions, one of the column's effect, and one of the risk
    assert page.count('role="img"') == 5


def test_the_version_and_the_command_are_recorded(out, table):
    found, page = summary(out), (out / "report.html").read_text(encoding="utf-8")
    settings = ["--id", "tag", "--drop", "junk", *QUICK]
    assert shlex.split(found["command"]) == ["stablegd", "fit", str(table), *settings]
    assert found["version"] == stablegd.__version__
    assert f"stablegd {stablegd.__version__}," in page
    assert f"--out {out} --id tag" in page


def test_the_help_shows_the_estimators_defaults(capsys):
    assert command("fit", "--help") == 0
    shown, model = " ".join(capsys.readouterr().out.split()), StableRegressor()
    for flag, default in (("--width", model.width), ("--steps", model.max_steps)):
        assert re.search(rf"{flag} .*?default: \(?(\w+)", shown)[1] == str(default)


def test_a_blend_is_described_and_says_whether_its_file_holds_inputs(tmp_path, capsys):
    X = np.random.default_rng(0).uniform(-2, 2, (60, 2))
    y = np.sin(3 * X[:, 0]) + 3 * (np.arange(60) == 17)
    file = write_csv(tmp_path / "t.csv", {"wave": X[:, 0], "noise": X[:, 1], "y": y})
    assert (
        command("fit", file, "--out", tmp_path / "a", *QUICK, "--activation", "auto", "--rows") == 0
    )
    said, found = capsys.readouterr().out, summary(tmp_path / "a")
    assert sum(member["weight"] for member in found["members"]) == pytest.approx(1)
    assert found["members"][0]["name"] in found["findings"][-1]
    assert found["model_holds_inputs"]
    assert "holds the training rows" in said
    assert "matter most: wave" in said
    assert "suspect rows: line(s) 19," in said
    assert command("fit", file, "--out", tmp_path / "b", *QUICK, "--activation", "gelu") == 0
    assert "holds the inputs" not in capsys.readouterr().out


def test_one_bar_runs_forward_through_every_part(monkeypatch):
    monkeypatch.setattr(terminal, "_display", lambda: bar)
    bar, seen = Progress(disable=True), []
    with terminal.one_bar() as part:
        for update, *told in [
            (part(0, 0.8), Stage("first", 0, 0.5), 50, 100),
            (part(0, 0.8), Stage("second", 0.5, 1), 50, 100),
            (part(0, 0.8), Stage("second", 0.5, 1), 0, 100),
            (part(0.8, 1), "last", 0, None),
        ]:
            update(*told)
            seen += [task.percentage for task in bar.tasks]
    assert seen == pytest.approx([20, 60, 60, 80])


@pytest.mark.parametrize("labels", [["-1", "1"], ["NA", "None", "<b>"], [*"abcdefghijklmnopqrstu"]])
def test_classes_keep_their_labels_and_are_scored_as_scikit_learn_would(labels, tmp_path, recwarn):
    codes = np.r_[np.arange(120) % (len(labels) - 1), [len(labels) - 1] * 4]
    x = codes + 0.5 * np.random.default_rng(1).normal(size=124)
    given = [labels[code] for code in codes]
    file = write_csv(tmp_path / "t.csv", {"x": x, "kind": given})
    assert command("fit", file, "--out", tmp_path, *QUICK, "--rows") == 0
    found, rows = summary(tmp_path), read_csv(tmp_path / "rows.csv")
    assert rows["given"] == given
    predicted, classes = rows["held_out_prediction"], found["classes"]
    assert found["confusion"] == confusion_matrix(given, predicted, labels=classes).tolist()
    assert found["held_out_error_rate"] == pytest.approx(np.mean(np.array(given) != predicted))
    chances = load_model(tmp_path / "model.stablegd").held_out_probabilities_
    assert found["held_out_risk"] == pytest.approx(log_loss(given, chances))
    assert any("Too few rows" in notice for notice in found["notices"])
    assert not [warning for warning in recwarn if warning.category is UserWarning]
    assert "<b></" not in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_groups_remove_a_leak_and_the_findings_say_what_is_left(tmp_path, capsys):
    generator = np.random.default_rng(2)
    sites = np.repeat(np.arange(8), 10)
    X = generator.normal(size=(8, 12))[sites] + 0.01 * generator.normal(size=(80, 12))
    y = np.array([1.0, -1.0] * 4)[sites] + 0.1 * generator.normal(size=80)
    file = write_csv(
        tmp_path / "t.csv", {"site": sites, **dict(zip("abcdefghijkl", X.T, strict=True)), "y": y}
    )
    assert command("fit", file, "--out", tmp_path / "a", "--drop", "site", *QUICK) == 0
    flags = [*QUICK, "--groups", "site", "--neighbours", "loo"]
    assert command("fit", file, "--out", tmp_path / "b", *flags) == 0
    leaky, grouped = summary(tmp_path / "a"), summary(tmp_path / "b")
    assert grouped["held_out_rmse"] > 3 * leaky["held_out_rmse"]
    assert grouped["baselines"]["linear"]["held_out_rmse"] > 3 * leaky["held_out_rmse"]
    assert "measured by leave-one-group-out" in capsys.readouterr().out


def test_a_model_is_replaced_only_on_request(table, tmp_path, capsys):
    (tmp_path / "model.stablegd").write_text("precious")
    # The input does not exist, so the refusal comes before even the reading.
    assert "--overwrite" in refusal(capsys, "fit", tmp_path / "absent.csv", "--out", tmp_path)
    assert os.listdir(tmp_path) == ["model.stablegd"]
    assert command("fit", table, "--out", tmp_path, "--overwrite", *QUICK, "--steps", "2") == 0
    assert load_model(tmp_path / "model.stablegd").n_iter_ == 2
    assert summary(tmp_path)["still_falling"]
    assert "still falling" in capsys.readouterr().out


def test_a_full_disk_leaves_the_earlier_results(table, tmp_path, capsys, monkeypatch):
    def fill_up(descriptor):
        raise OSError(28, "No space left on device")

    (tmp_path / "summary.json").write_text("earlier")
    monkeypatch.setattr(os, "fsync", fill_up)
    line = refusal(capsys, "fit", table, "--out", tmp_path, *QUICK, "--overwrite")
    assert re.search("No space left.*No other folder.*could not be saved", line)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {
        "summary.json": "earlier"
    }


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--target", "prize"], "Did you mean 'price'"),
        (["--task", "ranking"], "regression"),
        (["--neighbours", "1"], "2 or more folds"),
        (["--width", "15"], "even width"),
        (["--activation", "relu"], "gelu"),
        (["--groups", "nowhere"], "no column 'nowhere'"),
        (["--groups", "junk", "--groups", "tag"], "takes only one"),
        (["--time", "noise", "--neighbours", "loo"], "number of windows"),
        (["--time", "tag"], "needs dates or numbers"),
        (["--time", "price", "--target", "price"], "it gives the times"),
        (["--example", "diabetes"], "either"),
    ],
)
def test_bad_input_gives_one_line_and_writes_nothing(flags, cause, table, tmp_path, capsys):
    assert cause in refusal(capsys, "fit", table, "--out", tmp_path / "out", *flags)
    assert not os.listdir(tmp_path)


def test_the_input_is_never_replaced(table, tmp_path, capsys):
    (file := tmp_path / "rows.csv").write_bytes(table.read_bytes())
    assert "would replace" in refusal(capsys, "fit", file, "--out", tmp_path, "--overwrite")


def test_a_model_that_trails_the_linear_model_is_said_to(table, tmp_path, capsys):
    assert command("fit", table, "--out", tmp_path, *QUICK, "--steps", "1") == 0
    found = summary(tmp_path)
    assert found["held_out_rmse"] > found["baselines"]["linear"]["held_out_rmse"]
    assert "no better than the linear model" in capsys.readouterr().out
