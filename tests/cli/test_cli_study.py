"""Another site, subgroups, costly columns, the learning curve and several targets."""

import json

import numpy as np
import pandas as pd
import pytest
from commands import QUICK, command, refusal
from sklearn.metrics import roc_auc_score, root_mean_squared_error
from small_fits import curve, regressor

import stablegd as sg


def patients(n, seed, shift=0.0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(n, 3)), columns=["weight", "assay", "scan"]).round(3)
    table["sex"] = rng.choice(["f", "m"], n)
    table["stay"] = (table["weight"] + 2 * table["assay"] + shift + rng.normal(0, 0.3, n)).round(3)
    table["ill"] = np.where(table["assay"] + rng.normal(0, 0.5, n) > 0.7, "yes", "no")
    return table


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    here = patients(120, 0)
    here.loc[::4, "stay"] = np.nan
    here.to_csv(folder / "here.csv", index=False)
    patients(80, 1, shift=2).to_csv(folder / "there.csv", index=False)
    return folder


def test_one_command_answers_for_each_target(files, capsys):
    asked = "--test", files / "there.csv", "--by", "sex", "--compare-without", "assay"
    targets, out = ("--target", "stay", "--target", "ill"), files / "out"
    assert command("fit", files / "here.csv", *targets, *asked, "--out", out, *QUICK) == 0
    assert "clearly worse than on the held-out rows" in " ".join(capsys.readouterr().out.split())
    assert command("predict", out, files / "there.csv", "--out", files / "new.csv") == 0
    there, new = pd.read_csv(files / "there.csv"), pd.read_csv(files / "new.csv")
    found = json.loads((out / "summary.json").read_text())["targets"]
    stay, ill = found["stay"], found["ill"]
    assert stay["features"] == ill["features"] == ["weight", "assay", "scan", "sex"]
    assert (stay["rows"], ill["rows"]) == (90, 120)
    expected = root_mean_squared_error(there["stay"], new["stay_prediction"])
    assert stay["test"]["error"] == pytest.approx(expected)
    expected = roc_auc_score(there["ill"] == "yes", new["ill_probability_yes"])
    assert ill["test"]["auc"] == pytest.approx(expected)
    assert {one["comparisons"]["without"]["verdict"] for one in (stay, ill)} == {"better"}
    sizes = [line["rows"] for line in ill["subgroups"]["table"] if line["source"] == "test"]
    assert sizes == there["sex"].value_counts().sort_index().tolist()
    assert pd.read_csv(out / "rows.csv")["target"].value_counts().tolist() == [120, 90]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--by", "ward"), "ward"),
        (("--compare-without", "stay"), "not all, of the inputs"),
        (("--test", "inputs.csv"), "no 'stay' to score against"),
    ],
)
def test_a_bad_request_is_refused_before_training(files, capsys, monkeypatch, flags, message):
    monkeypatch.chdir(files)
    monkeypatch.delattr(sg.StableRegressor.__mro__[2], "fit_encode")
    patients(9, 2).drop(columns="stay").to_csv("inputs.csv", index=False)
    assert message in refusal(capsys, "fit", "here.csv", "--target", "stay", "--out", "no", *flags)


def test_a_useless_column_earns_no_verdict_in_its_favour():
    table = patients(100, 3)
    X, y = table[["weight", "assay", "scan"]], table["stay"]
    model = regressor().fit(X, y)
    found = sg.assess(model, X, y, compare_without=["scan"])
    assert found.comparisons["without"].verdict != "better"
    alone = regressor(neighbours=model.held_out_.folds).fit(X.drop(columns="scan"), y)
    assert found.without[1].score.error == pytest.approx(alone.held_out_rmse_)


def test_the_learning_curve_is_the_true_error_of_fewer_rows():
    (X, y), (new, truth) = curve(160, noise=0.02), curve(1000, seed=1, noise=0.02)
    settings = {"activation": "auto", "max_steps": 20}
    found = sg.assess(regressor(**settings).fit(X, y), X, y)
    assert found.learning_curve["rows"].tolist() == [40, 80, 128]
    for rows, error in found.learning_curve.to_numpy()[:2]:
        fits = [regressor(**settings).fit(*curve(int(rows), seed, 0.02)) for seed in (2, 3, 4)]
        true = np.mean([root_mean_squared_error(truth, one.predict(new)) for one in fits])
        assert error == pytest.approx(true, rel=0.4)


def test_instability_is_the_deviation_over_the_neighbours():
    X, y = curve(40)
    model = regressor().fit(X, y)
    fitted, inputs = model._fitted, model.encode(X).inputs
    each = [fitted.target.in_units(one.predict(inputs)[:, 0]) for one in fitted.predictor.by_fold]
    found = sg.assess(model, X, y).rows["instability"]
    assert found.to_numpy() == pytest.approx(np.std(each, axis=0, ddof=1))


def test_test_rows_are_checked_and_cut_like_the_training_rows():
    here, there = patients(80, 0), patients(60, 1)
    X, y, new = here[["weight", "assay"]], here["stay"], there[["weight", "assay"]]
    model = regressor().fit(X, y)
    with pytest.warns(sg.DataWarning, match="Skipped 10 test row"):
        found = sg.assess(model, X, y, test=(new, there["stay"].where(new.index >= 10)), by="assay")
    assert found.subgroups.loc["test"].index.equals(found.subgroups.loc["held out"].index)
    assert found.subgroups.loc["test"]["rows"].sum() == 50
    assert any(text.startswith("By assay") for text in found.findings)
    with pytest.warns(sg.DataWarning, match="3 of the 3 test rows have the inputs of a training"):
        found = sg.assess(model, X, y, test=(X[:3], y[:3]))
    assert any("too uncertain" in text for text in found.findings)
