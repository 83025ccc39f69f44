"""Rows that share a subject or follow in time: `--groups`, `--time`, and the notices."""

import json
from itertools import product

import numpy as np
import pandas as pd
import pytest
from commands import QUICK, command, numbers, read_csv, refusal, write_csv
from small_fits import regressor

import stablegd as sg
from stablegd.heldout.forward import forward_folds

RANDOM = np.random.default_rng(0)
DAYS = pd.date_range("2020-01-01", periods=120).strftime("%Y-%m-%d").to_numpy()
SUBJECTS, VISITS = np.array([*product(range(1, 21), range(6))]).T
MIXED = RANDOM.permutation(120)


def summary(out):
    return json.loads((out / "summary.json").read_text())


@pytest.mark.parametrize(
    "times",
    [
        MIXED,
        MIXED // 7,
        np.r_[0, 1, [2] * 50],
        np.r_[[0] * 50, 1, 2],
        np.r_[0, [1] * 50, 2],
        DAYS[MIXED].astype("datetime64[s]"),
    ],
)
def test_each_later_row_is_tested_once_on_all_that_came_before(times):
    splits = list(forward_folds(times, 5, "t").split())
    assert 2 <= len(splits) <= 5
    for train, test in splits:
        assert train.tolist() == [row for row, t in enumerate(times) if t < times[test].min()]
    rows = np.concatenate([splits[0][0], *(test for _, test in splits)])
    assert sorted(rows) == list(range(len(times)))
    assert len(splits[0][0])


def test_time_shows_the_error_on_the_future(tmp_path, capsys):
    x = np.random.default_rng(1).normal(size=120)
    y = x + 4 * np.sin(np.arange(120) / 30) ** 2
    file = write_csv(tmp_path / "t.csv", {"x": x[::-1], "y": y[::-1], "day": DAYS[::-1]})
    flags = [*QUICK, "--steps", 150]
    assert (
        command("fit", file, "--out", tmp_path / "a", "--target", "y", "--time", "none", *flags)
        == 0
    )
    assert command("fit", file, "--out", tmp_path / "found", "--target", "y", *flags) == 0
    assert "The target drifts with 'day'" in (said := capsys.readouterr().out)
    assert "(for that, give --time none)" in said
    assert command("fit", file, "--out", tmp_path / "b", "--time", "day", *flags) == 0
    said, found = capsys.readouterr().out, summary(tmp_path / "b")
    assert "forward validation over 4 windows of day" in said
    assert "drifts" not in said
    assert found["held_out_rmse"] == summary(tmp_path / "found")["held_out_rmse"]
    assert found["held_out_rmse"] > 1.5 * summary(tmp_path / "a")["held_out_rmse"]

    rows = read_csv(tmp_path / "b" / "rows.csv")
    predicted = rows["held_out_prediction"][::-1]
    assert predicted[:40] == rows["suspicion"][80:] == [""] * 40
    errors = numbers(predicted[40:]) - y[40:]
    assert (found["held_out_rows"], found["held_out_rmse"]) == pytest.approx(
        (80, np.sqrt(np.mean(errors**2)))
    )
    errors = np.concatenate([y[at : at + 20] - y[:at].mean() for at in range(40, 120, 20)])
    assert found["baselines"]["constant"]["held_out_mae"] == pytest.approx(np.abs(errors).mean())
    assert command("predict", tmp_path / "b", file, "--out", tmp_path / "p.csv") == 0


def test_classes_are_scored_only_where_time_held_them_out(tmp_path):
    x = np.random.default_rng(2).normal(size=60)
    labels = np.where(np.arange(60) < 6, "early", np.where(x > 0, "up", "down"))
    file = write_csv(tmp_path / "t.csv", {"week": np.arange(60) // 2, "x": x, "y": labels})
    assert command("fit", file, "--out", tmp_path, "--time", "week", *QUICK) == 0
    rows, found = read_csv(tmp_path / "rows.csv"), summary(tmp_path)
    assert rows["held_out_prediction"][:20] == rows["probability_up"][:20] == [""] * 20
    assert np.sum(found["confusion"]) == 40
    wrong = np.mean(labels[20:] != rows["held_out_prediction"][20:])
    assert found["held_out_error_rate"] == pytest.approx(wrong)


@pytest.mark.parametrize(
    ("times", "cause"),
    [([1, 2] * 6, "at least 3 different times"), ([*DAYS[:11], ""], "no 'when' on line(s) 13")],
)
def test_times_that_cannot_order_the_rows_are_refused(times, cause, tmp_path, capsys):
    file = write_csv(tmp_path / "t.csv", {"when": times, "x": MIXED[:12], "y": MIXED[:12] / 7})
    assert cause in refusal(capsys, "fit", file, "--out", tmp_path / "out", "--time", "when")


@pytest.mark.parametrize("name", ["MRN", "patient_id", "who"])
def test_python_fit_and_analyse_find_the_same_groups(name, tmp_path, capsys):
    rng = np.random.default_rng(0)
    numbers = rng.permutation(9000)[np.arange(120) // 4] + 10_000
    X = pd.DataFrame({name: [f"p{n}" for n in numbers] if name == "who" else numbers})
    X["x"] = rng.normal(size=120).round(3)
    y = (X["x"] + rng.normal(size=30).repeat(4) + 0.1 * rng.normal(size=120)).round(3)
    file, told = (
        write_csv(tmp_path / "t.csv", dict(X) | {"y": y}),
        f"Rows with the same {name!r} belong",
    )
    model = regressor(max_steps=40, neighbours=4, weight_decay="auto").fit(X, y)
    assert str(model.notices_[0]).startswith(told)
    assert list(model.column_kinds_) == ["x"]
    assert command("fit", file, "--out", tmp_path / "fit", *QUICK) == 0
    assert summary(tmp_path / "fit")["held_out_rmse"] == model.held_out_rmse_
    assert command("analyse", file, "--out", tmp_path / "analyse", "--width", 16, "--steps", 9) == 0
    assert capsys.readouterr().out.count(told) == 2
    assert command("fit", file, "--out", tmp_path / "off", "--groups", "none", *QUICK) == 0
    assert summary(tmp_path / "off")["settings"]["neighbours"] == "4 folds"


def test_analyse_holds_groups_out_as_fit_does(tmp_path, capsys):
    generator = np.random.default_rng(4)
    X = generator.normal(size=(21, 12))[SUBJECTS] + 0.01 * generator.normal(size=(120, 12))
    y = generator.normal(size=21)[SUBJECTS] + 0.1 * generator.normal(size=120)
    columns = {"subject": SUBJECTS, **dict(zip("abcdefghijkl", X.T, strict=True)), "y": y}
    file, flags = write_csv(tmp_path / "t.csv", columns), ["--width", 32, "--steps", 100]
    assert (
        command(
            "analyse", file, "--out", tmp_path / "a", *flags, "--neighbours", 4, "--groups", "none"
        )
        == 0
    )
    assert command("analyse", file, "--out", tmp_path / "b", *flags, "--groups", "subject") == 0
    assert "measured by 10 folds of whole groups" in capsys.readouterr().out
    leaky, grouped = summary(tmp_path / "a"), summary(tmp_path / "b")
    assert "subject" not in grouped["features"]
    assert leaky["held_out_rmse"] < 0.7 * y.std() < 0.8 * y.std() < grouped["held_out_rmse"]

    found = sg.analyse(X, y, groups=SUBJECTS % 3, neighbours="loo", width=8, steps=3)
    errors = [y[g == SUBJECTS % 3] - y[g != SUBJECTS % 3].mean() for g in range(3)]
    assert found.constant.error == pytest.approx(np.sqrt(np.mean(np.concatenate(errors) ** 2)))
    assert any("only 3 groups" in notice for notice in found.notices)
    for groups, cause in (([0] * 120, "one group"), ([0, 1], "2 labels for 120 rows")):
        with pytest.raises(sg.InputError, match=cause):
            sg.analyse(X, y, groups=groups, width=8, steps=3)
