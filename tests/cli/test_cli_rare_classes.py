"""One class in ten is rare, and the share of wrong rows hides how many of it are missed."""

import json

import numpy as np
import pandas as pd
import pytest
from commands import QUICK, command, numbers, read_csv, write_csv
from sklearn import metrics

from stablegd.apps.fit.classes import with_threshold
from stablegd.estimators.model_file import load_model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The rare class sorts first, so it is not found by being the second."""
    generator, folder = np.random.default_rng(0), tmp_path_factory.mktemp("rare")
    rare = np.arange(200) % 10 == 0
    columns = {"debt": 1.5 * rare + generator.normal(size=200), "age": generator.normal(size=200)}
    file = write_csv(folder / "t.csv", columns | {"loan": np.where(rare, "bad", "good|paid")})
    assert command("fit", file, "--out", folder, *QUICK) == 0
    return folder


@pytest.fixture(scope="module")
def found(folder):
    return json.loads((folder / "summary.json").read_text())


@pytest.fixture(scope="module")
def held_out(folder):
    rows = read_csv(folder / "rows.csv")
    return np.array(rows["given"]) == "bad", np.array(numbers(rows["probability_bad"]))


def test_recall_and_ranking_come_before_the_error(found, held_out):
    bad, chances = held_out
    auc, precision = metrics.roc_auc_score(*held_out), metrics.average_precision_score(*held_out)
    assert found["held_out_auc"] == pytest.approx(auc)
    assert found["held_out_average_precision"] == pytest.approx(precision)
    assert found["baselines"]["constant"]["held_out_average_precision"] == pytest.approx(0.1)
    recalls = metrics.recall_score(~bad, chances < 0.5, average=None)
    assert [line["recall"] for line in found["by_class"]["classes"]] == pytest.approx(recalls)
    assert found["held_out_balanced_accuracy"] == pytest.approx(recalls.mean())
    _, first, second, *_ = found["findings"]
    assert f"{recalls[0]:.0%} for 'bad'" in first
    assert f"AUC is {auc:.3f} and the average precision is {precision:.3f}" in first
    assert second.startswith("Expect about")
    missed = (bad & (chances < 0.5)).sum()
    assert f"{missed} of the 20 rows of 'bad' are missed" in found["cautions"][0]


def test_each_threshold_counts_as_scikit_learn_would(found, held_out):
    bad, chances = held_out
    assert (found["thresholds"]["class"], len(found["thresholds"]["table"])) == ("bad", 8)
    for line in found["thresholds"]["table"]:
        counts = metrics.confusion_matrix(bad, chances >= line["threshold"]).ravel()[1:]
        assert [line["false_alarms"], line["missed"], line["found"]] == counts.tolist()


def test_each_class_has_its_own_suspects(found, held_out):
    bad, chances = held_out
    for label, scores in (("bad", bad * (1 - chances)), ("good|paid", ~bad * chances)):
        lines = [row["line"] for row in found["suspects"] if row["class"] == label]
        assert lines == (np.argsort(-scores)[:5] + 2).tolist()


def test_predict_applies_a_threshold_and_gives_sets(folder, tmp_path, capsys):
    flags = ["--out", tmp_path / "p.csv", "--threshold", 0.15, "--confidence", 0.97]
    assert command("predict", folder, folder / "t.csv", *flags) == 0
    columns, table = read_csv(tmp_path / "p.csv"), read_csv(folder / "t.csv")
    chances = np.array(numbers(columns["probability_bad"]))
    assert columns["prediction"] == np.where(chances >= 0.15, "bad", "good|paid").tolist()
    assert f"'bad' in the {(chances >= 0.15).sum()} row(s)" in capsys.readouterr().out
    X = pd.DataFrame({name: numbers(table[name]) for name in ("debt", "age")})
    sets = load_model(folder / "model.stablegd").predict_set(X, 0.97)
    spelt = {0: "", 1: "bad", 2: '"good|paid"', 3: 'bad|"good|paid"'}
    assert columns["prediction_set"] == [spelt[code] for code in sets @ [1, 2]]
    assert spelt[3] in columns["prediction_set"]


def test_below_its_threshold_the_rare_class_gives_way_to_the_likeliest_other():
    chances = np.array([[0.1, 0.6, 0.3], [0.2, 0.7, 0.1], [0.5, 0.1, 0.4]])
    assert with_threshold(chances, 1, 0.7).tolist() == [2, 1, 0]
