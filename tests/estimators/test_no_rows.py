"""A default model file holds no training row, and predicts as the estimator does."""

import io
import json
import re
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from commands import command, read_csv
from numpy.testing import assert_array_equal
from scipy.spatial.distance import cdist
from small_fits import classifier, regressor

import stablegd as sg
from stablegd.estimators.members import kernels
from stablegd.estimators.model_file import model_bytes

pytestmark = pytest.mark.filterwarnings("ignore::stablegd.DataWarning")
N = 121
NAMES = [f"Surname{letter}" for letter in "ABCDEFGHIJKLMNOPQRSTUVWXYZ"]


def table(seed=0):
    generator = np.random.default_rng(seed)
    X = pd.DataFrame(generator.lognormal(3, 0.5, (N, 3)), columns=["a", "b", "c"])
    X["doctor"] = generator.choice(NAMES, N)
    X["patient_id"] = [f"Patient{row}" for row in range(N)]
    y = np.exp(np.sin(X["a"] / 9) + X["b"] / 40 + generator.normal(0, 0.1, N)).to_numpy()
    X.loc[7, "c"] *= 1000
    return X, y


@pytest.fixture(scope="module", params=["numbers", "classes"])
def model(request):
    X, y = table()
    if request.param == "numbers":
        return regressor(activation="auto").fit(X, y)
    return classifier(activation="auto").fit(X, np.digitize(y, np.quantile(y, [0.3, 0.6])))


def contents(content):
    """Return a file's JSON as text, and every number in it or in an array."""
    with zipfile.ZipFile(io.BytesIO(content)) as members:
        text = members.read("model.json").decode()
        arrays = [np.load(members.open(n)).ravel() for n in members.namelist() if n != "model.json"]
    return text, np.concatenate(
        [np.array(re.findall(r"-?\d+\.\d+(?:e-?\d+)?", text), float), *arrays]
    )


def found(values, numbers):
    return int(
        np.isclose(np.ravel(values)[:, None], np.unique(numbers), 1e-10, 0).any(axis=1).sum()
    )


def test_no_cell_target_output_or_text_is_in_the_file(model):
    (X, y), held = table(), model.held_out_
    cells = X[["a", "b", "c"]].to_numpy()
    secrets = [model.encode(X).inputs[:, :3], held.outputs[held.outputs > held.outputs.min()]]
    secrets += [held.target.values] * (held.classes is None)
    text, numbers = contents(model_bytes(model))
    standardised = (cells - cells.mean(axis=0)) / cells.std(axis=0)
    assert [found(v, numbers) for v in (*secrets, cells, standardised, y)] == [0] * (
        len(secrets) + 3
    )
    assert not re.search(f"Surname|Patient|{cells[7, 2]:.0f}\\.", text)
    # The same search finds them where they are kept.
    text, numbers = contents(model_bytes(model, rows=True))
    assert [found(values, numbers) for values in secrets] == [values.size for values in secrets]
    assert "SurnameA" in text


def test_no_centre_is_nearer_to_a_row_than_fresh_rows_are():
    X, fresh = np.random.default_rng(0).normal(size=(2, 200, 6))
    model = regressor(activation="auto").fit(X, np.sin(X[:, 0]) + X[:, 1] * X[:, 2])
    blend, rows = model._model.function, model.encode(X).inputs
    ridges = [one.inner for one in blend.members if isinstance(one.inner, kernels.KernelRidge)]
    nearest = np.quantile(cdist(model.encode(fresh).inputs, rows).min(axis=1), 0.1)
    assert ridges
    for ridge in ridges:
        assert np.quantile(cdist(ridge.pool, rows).min(axis=1), 0.1) > 0.7 * nearest


def test_the_file_gives_the_estimators_answers(model, tmp_path):
    sg.save_model(model, tmp_path / "model")
    loaded, new = sg.load_model(tmp_path / "model"), table(1)[0]
    new.loc[:2, "doctor"], new.loc[3, "a"], new.loc[4, "b"] = "Stranger", np.nan, 900
    ranges = "predict_set" if hasattr(model, "classes_") else "predict_interval"
    assert_array_equal(loaded.predict(new), model.predict(new))
    for level in (0.5, 0.9, 0.999):
        assert_array_equal(getattr(loaded, ranges)(new, level), getattr(model, ranges)(new, level))
    assert loaded.encode(new).new_ground == model.encode(new).new_ground
    assert loaded.held_out_.score == model.held_out_.score
    assert repr(loaded.held_out_) == repr(model.held_out_)
    assert model_bytes(loaded) == model_bytes(model)


def test_what_needs_the_rows_names_the_remedy(model, tmp_path):
    sg.save_model(model, tmp_path / "model")
    loaded = sg.load_model(tmp_path / "model")
    for need in (
        lambda: loaded.suspicion_,
        lambda: loaded.held_out_predictions_,
        lambda: loaded.held_out_.folds,
        lambda: loaded.held_out_.report(tmp_path / "page.html"),
        loaded.held_out_.suspects,
        loaded.held_out_.calibration,
        lambda: sg.assess(loaded, *table()),
        lambda: model_bytes(loaded, rows=True),
    ):
        with pytest.raises(sg.InputError, match=r"needs the training rows.*rows=True"):
            need()


def test_a_model_of_an_earlier_format_is_saved_only_with_its_rows():
    model = sg.load_model(Path(__file__).parents[1] / "fixtures" / "format-2-regressor.stablegd")
    with pytest.raises(sg.InputError, match="Pass rows=True to save it whole, or fit it again"):
        model_bytes(model)


@pytest.mark.parametrize("most_exact", [3000, 100])
def test_the_claim_is_of_the_form_that_is_saved(monkeypatch, most_exact):
    """Few centres cost much here, where an exact kernel is nearly perfect."""
    monkeypatch.setattr(kernels, "_CENTRES", 30)
    monkeypatch.setattr(kernels, "_MOST_EXACT", most_exact)
    X, fresh = np.split(np.random.default_rng(0).random((1200, 2)), [200])
    y, truth = (np.sin(9 * rows[:, 0]) * np.cos(7 * rows[:, 1]) for rows in (X, fresh))
    model = regressor(activation="auto", neighbours=10).fit(X, y)
    assert 0.6 < model.held_out_rmse_ / np.sqrt(np.mean((model.predict(fresh) - truth) ** 2)) < 2


def test_the_command_stores_no_text_and_still_knows_each_spelling(tmp_path):
    X, y = table()
    X.assign(y=y).to_csv(tmp_path / "train.csv", index=False)
    command("fit", tmp_path / "train.csv", "--out", tmp_path, "--width", 8, "--steps", 20)
    text, _ = contents((tmp_path / "model.stablegd").read_bytes())
    assert not re.search("Surname|Patient", text)
    assert not json.loads((tmp_path / "summary.json").read_text())["model_holds_inputs"]
    X.iloc[[0, 0, 0]].assign(doctor=["SurnameB", "surnameb.", "Other"]).to_csv(tmp_path / "new.csv")
    command("predict", tmp_path, tmp_path / "new.csv", "--out", tmp_path / "out.csv")
    columns = read_csv(tmp_path / "out.csv")
    assert columns["prediction"][0] == columns["prediction"][1]
    assert list(columns["new_ground"]) == ["", "", "doctor is unseen"]
