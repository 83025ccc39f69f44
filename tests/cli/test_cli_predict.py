import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from commands import QUICK, command, numbers, read_csv, refusal, write_csv

from stablegd.estimators.classifier import StableClassifier
from stablegd.estimators.model_file import load_model, save_model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model of a file with semicolons, decimal commas, dates with the day first, and IDs."""
    generator, folder = np.random.default_rng(0), tmp_path_factory.mktemp("model")
    size, colour = generator.uniform(1, 3, 60), generator.choice(["red", "blue"], 60)
    columns = {
        "ID": [f"s{row}" for row in range(60)],
        "size": [f"{x:.2f}".replace(".", ",") for x in size],
        "colour": colour,
        "made": pd.date_range("2020-01-01", periods=60, freq="5D").strftime("%d/%m/%Y")[
            generator.permutation(60)
        ],
        "y": [f"{x:.2f}".replace(".", ",") for x in size - 5 * (colour == "red")],
    }
    file = write_csv(folder / "train.csv", columns, delimiter=";")
    assert command("fit", file, "--out", folder, *QUICK) == 0
    return folder


def predicted(model, text, tmp_path, *flags):
    (tmp_path / "new.csv").write_text(text)
    assert command("predict", model, tmp_path / "new.csv", "--out", tmp_path / "p.csv", *flags) == 0
    return read_csv(tmp_path / "p.csv")


@pytest.mark.parametrize(
    "text",
    [
        "ID;size;colour;made;y\n007;1,5;red;02/03/2020;\n",
        "extra,MADE,Colour,id,Size\nx,2020-03-02,red,007,1.5\n",
        "007;1,5;red;02/03/2020\n",
    ],
)
def test_one_row_in_any_layout_gets_the_estimators_prediction(text, folder, tmp_path):
    model = load_model(folder / "model.stablegd")
    row = pd.DataFrame({"size": [1.5], "colour": ["red"], "made": [pd.Timestamp("2020-03-02")]})
    (name, ids), *columns, _ = predicted(folder, text, tmp_path, "--confidence", "0.8").items()
    assert (name.lower(), ids) == ("id", ["007"])
    lower, upper = model.predict_interval(row, 0.8)[0]
    expected = {"prediction": model.predict(row)[0], "lower": lower, "upper": upper}
    assert {name: float(cell) for name, (cell,) in columns} == expected


def test_a_model_from_the_released_command_reads_and_predicts_as_it_did(tmp_path):
    """With no header, a unit, a declared missing word and dates that could be month-first."""
    model = Path(__file__).parents[1] / "fixtures" / "format-1-fit-command.stablegd"
    columns = predicted(model, "007;1,5 kg;RED;02/03/2020\n008;void;blue;04/03/2020\n", tmp_path)
    assert columns.pop("part") == ["007", "008"]
    del columns["new_ground"]
    assert {name: numbers(cells) for name, cells in columns.items()} == {
        "prediction": pytest.approx([1.3774872854191518, 4.295593707702123], rel=1e-9),
        "lower": pytest.approx([0.8218705516351736, 3.6282094505384848], rel=1e-9),
        "upper": pytest.approx([1.9789211873272852, 4.7734502996965285], rel=1e-9),
    }


def test_awkward_rows_are_predicted_with_one_notice_each(folder, tmp_path, capsys, recwarn):
    text = "size,colour,made\n2,green,2020-03-02\n,red,2020-03-02\n900,red,2020-03-02\n"
    columns = predicted(folder / "model.stablegd", text, tmp_path)
    assert columns.pop("new_ground") == [
        "colour is unseen",
        "size is blank",
        "size is far outside the training range",
    ]
    assert np.isfinite([numbers(cells) for cells in columns.values()]).sum() == 9
    said = capsys.readouterr().out
    for notice in ("'green'", "missing cell", "far outside", "line(s) 2, 3, 4 ", "No column 'ID'"):
        assert said.count(notice) == 1, notice
    assert not [warning for warning in recwarn if warning.category is UserWarning]


def test_a_confidence_beyond_the_rows_gives_infinite_ends_and_says_so(folder, tmp_path, capsys):
    text = (folder / "train.csv").read_text()
    columns = predicted(folder, text, tmp_path, "--confidence", "0.999")
    assert (columns["lower"], columns["upper"]) == (["-inf"] * 60, ["inf"] * 60)
    assert "infinite" in capsys.readouterr().out


def test_a_model_saved_from_arrays_gives_a_probability_for_each_class(tmp_path, capsys):
    X = np.c_[np.linspace(-2, 2, 30), np.ones(30)]
    model = StableClassifier(width=8, max_steps=10, neighbours=3, random_state=0)
    save_model(model.fit(X, np.repeat([-1, 0, 1], 10)), tmp_path / "m")
    columns = predicted(tmp_path / "m", "-1.5,1\n1.5,1\n", tmp_path, "--confidence", "0.9")
    assert columns.pop("prediction") == ["-1", "1"]
    sets = model.predict_set([[-1.5, 1], [1.5, 1]], 0.9)
    assert columns.pop("prediction_set") == ["|".join(map(str, model.classes_[s])) for s in sets]
    assert columns.pop("new_ground") == ["", ""]
    assert list(columns) == ["probability_-1", "probability_0", "probability_1"]
    chances = model.predict_proba([[-1.5, 1], [1.5, 1]])
    assert [numbers(cells) for cells in columns.values()] == chances.T.tolist()
    assert "true class in 90% of each class" in capsys.readouterr().out


def test_bad_input_gives_one_line_and_changes_no_file(folder, tmp_path, capsys):
    file, model, out = folder / "train.csv", folder / "model.stablegd", tmp_path / "p.csv"
    (lacking := tmp_path / "lacking.csv").write_text("size,colour\n1,red\n")
    (wordy := tmp_path / "wordy.csv").write_text("size,colour,made\nbig,red,2020-03-02\n")
    (damaged := tmp_path / "damaged").write_bytes(model.read_bytes()[:500])
    (link := tmp_path / "link.csv").symlink_to(model)
    out.write_text("prediction,lower,upper\n")
    before = file.read_bytes(), model.read_bytes(), sorted(os.listdir(tmp_path))
    for arguments, cause in [
        ([folder, lacking, "--out", out], "no column 'made'"),
        ([folder, wordy, "--out", out], "line 2"),
        ([folder, file, "--out", out, "--confidence", "90"], "such as 0.9"),
        ([folder, file, "--out", out, "--threshold", "20"], "such as 0.2"),
        ([folder, file, "--out", out, "--threshold", "0.2"], "is for classes"),
        ([folder, file, "--out", file], "would replace"),
        ([folder, file, "--out", link], "would replace"),
        ([folder, file, "--out", tmp_path], "is a folder"),
        ([folder, file, "--out", tmp_path / "p.xlsx"], "ending in .csv"),
        ([folder, file, "--out", tmp_path / ("p" * 300)], "Cannot write"),
        ([tmp_path, file, "--out", out], "has no model.stablegd"),
        ([file, model, "--out", out], "not a stablegd model"),
        ([damaged, file, "--out", out], "damaged"),
    ]:
        assert cause in refusal(capsys, "predict", *arguments)
    assert (file.read_bytes(), model.read_bytes(), sorted(os.listdir(tmp_path))) == before
    assert out.read_text() == "prediction,lower,upper\n"


def test_predicting_loads_neither_the_compiler_nor_the_figures(folder, tmp_path):
    arguments = ["predict", folder, folder / "train.csv", "--out", tmp_path / "a" / "p.csv"]
    python = [sys.executable, "-X", "importtime", "-m", "stablegd"]
    done = subprocess.run([*python, *arguments], capture_output=True, text=True, check=True)
    loaded = {line.split()[-1] for line in done.stderr.splitlines()}
    assert "numpy" in loaded
    assert not {"numba", "matplotlib"} & loaded


@pytest.mark.parametrize(
    ("trained", "given", "status"),
    [(" kg", " lb", 1), ("%", "", 1), ("", "%", 1), (" kg", "", 0), (" kg", " kg", 0)],
)
def test_a_unit_must_be_that_of_training(tmp_path, capsys, trained, given, status):
    x = np.random.default_rng(0).uniform(4, 6, 40).round(2)
    file = write_csv(tmp_path / "train.csv", {"x": [f"{v}{trained}" for v in x], "y": 2 * x})
    assert command("fit", file, "--out", tmp_path, *QUICK) == 0
    new = write_csv(tmp_path / "new.csv", {"x": [f"{v}{given}" for v in x[:3]], "z": x[:3]})
    assert command("predict", tmp_path, new, "--out", tmp_path / "out.csv") == status
    assert ("differs from the training file" in capsys.readouterr().err) == bool(status)


def test_chunks_give_the_same_file_and_never_hold_all_the_probabilities(
    tmp_path, monkeypatch, capsys
):
    x = np.linspace(-2, 2, 25)
    model = StableClassifier(width=8, max_steps=10, neighbours=3, activation="tanh", random_state=0)
    save_model(model.fit(x[:, None], np.repeat(list("abc"), [10, 10, 5])), tmp_path / "m")
    text = "tag,x0\n" + "".join(f"r{row},{value}\n" for row, value in enumerate(x))
    arguments = tmp_path / "m", text, tmp_path, "--id", "tag", "--threshold", 0.3
    whole, said = predicted(*arguments), capsys.readouterr().out
    sizes, predict_proba = [], StableClassifier.predict_proba

    def counted(self, rows):
        sizes.append(len(rows.inputs))
        return predict_proba(self, rows)

    monkeypatch.setattr(StableClassifier, "predict_proba", counted)
    monkeypatch.setattr("stablegd.apps.predict._CHUNK_CELLS", 60)
    parts = predicted(*arguments)
    assert (sizes, capsys.readouterr().out, list(parts)) == ([10, 10, 5], said, list(whole))
    for name, cells in whole.items():
        if name.startswith("probability"):
            assert numbers(parts[name]) == pytest.approx(numbers(cells), rel=1e-12)
        else:
            assert parts[name] == cells
