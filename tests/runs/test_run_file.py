"""Saving and loading a Run. fixtures/format-1.run and format-2.run are `small()`, with controls."""

import io
import json
import shutil
import zipfile
from pathlib import Path

import module_jobs
import numpy as np
import pandas as pd
import pytest
import stored_jobs
import torch
from long_jobs import contents
from plain_loops import convolutional, images
from sklearn.model_selection import TimeSeriesSplit
from torch import nn

import stablegd as sg

FIXTURES = Path(__file__).parents[1] / "fixtures"
FIXTURE = FIXTURES / "format-1.run"
X = np.cos(np.arange(60.0) ** 2).reshape(20, 3)
Y = X @ [1.0, -1.0, 0.5]
IMAGES, LABELS = images()
ADAMW = sg.Algorithm(
    lambda module: torch.optim.AdamW(module.parameters(), 0.05),
    lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 2),
    batch_size=16,
)


def small(neighbours=sg.KFold(2), model=None, **options):  # noqa: B008
    model = model or sg.TwoLayerNet(X[:4], [1.0, -1, 1, -1])
    return sg.train(
        model, X, Y, **{"step_size": 0.1, "steps": 4, "neighbours": neighbours} | options
    )


def real(module, algorithm=ADAMW, X=IMAGES, y=LABELS, **options):
    model, loss = sg.from_torch(module), nn.CrossEntropyLoss()
    return sg.train(model, X, y, loss, None, 5, sg.KFold(2), algorithm=algorithm, **options)


def assert_same(loaded, run, but=()):
    np.testing.assert_equal(contents(loaded, but), contents(run, but))
    pd.testing.assert_frame_equal(loaded.table(), run.table())
    if run.neighbours is not None:
        pd.testing.assert_frame_equal(loaded.suspects(), run.suspects())


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.run"


@pytest.mark.parametrize(
    "options",
    [
        {"keep_neighbours": True, "test": (X[:3], Y[:3]), "dtype": "float32"},
        {"neighbours": None, "step_size": "auto", "momentum": "auto", "weight_decay": 0.1},
        {"neighbours": sg.LeaveOneOut([1, 5]), "loss": sg.PseudoHuber(0.3), "evaluate_every": 3},
        {"neighbours": sg.ReplaceOne(X[:2] + 1, Y[:2]), "model": sg.ThreeLayerNet.random(3, 4)},
        {
            "neighbours": TimeSeriesSplit(2),
            "sample_weight": np.arange(1, 21),
            "step_size": [0.1, 0.2] * 2,
        },
        {"neighbours": sg.LeaveGroupOut(np.arange(20) % 2), "model": sg.LinearModel.zeros(3)},
    ],
)
def test_a_built_in_run_comes_back_whole(path, options):
    run = small(**options)
    run.save(path, rows=True)
    loaded = sg.load_run(path)
    assert_same(loaded, run)
    assert np.array_equal(loaded.model.predict(X), run.model.predict(X))
    assert (loaded.loss, type(loaded.neighbours)) == (run.loss, type(run.neighbours))
    pd.testing.assert_frame_equal(loaded.stability_table(), run.stability_table())
    assert list(map(repr, sg.bounds(loaded))) == list(map(repr, sg.bounds(run)))
    if run.neighbours is not None:
        assert loaded.held_out.score == run.held_out.score
        np.testing.assert_equal(*(list(each.held_out.folds.split()) for each in (loaded, run)))
    if "test" in options or "sample_weight" in options:
        with pytest.raises(sg.InputError, match=r"Call train again|one step size for each"):
            loaded.resume(9)
    else:
        np.testing.assert_equal(contents(loaded.resume(9)), contents(run.resume(9)))


@pytest.mark.parametrize("dataset", [False, True])
def test_a_module_run_shows_everything_without_its_code(path, dataset):
    data = {"X": torch.utils.data.TensorDataset(IMAGES, LABELS), "y": None} if dataset else {}
    run = real(convolutional(norm=True, dropout=0.1), evaluate_every=2, **data)
    table = run.stability_table()
    run.save(path, rows=not dataset)
    sg.load_run(path).save(path, rows=not dataset, overwrite=True)
    loaded = sg.load_run(path)
    assert_same(loaded, run, but=["X"] * dataset)
    pd.testing.assert_frame_equal(loaded.stability_table(), table)
    if not dataset:
        pages = [each.report(path.with_name("run.html")).read_text() for each in (loaded, run)]
        assert pages[0] == pages[1]
    for use in (lambda: loaded.model.predict(IMAGES), lambda: loaded.model.module):
        with pytest.raises(sg.InputError, match="model=module"):
            use()
    with pytest.raises(sg.InputError, match=r"pass model=.*a PyTorch optimiser"):
        sg.curvature_along(loaded)
    whole = sg.load_run(path, convolutional(norm=True, dropout=0.1))
    assert np.array_equal(whole.best_model.predict(IMAGES), run.best_model.predict(IMAGES))
    with pytest.raises(sg.InputError, match="build the Algorithm again"):
        real(convolutional(), whole.algorithm)


def test_every_weight_buffer_and_mode_comes_from_the_file(path):
    module, other = convolutional(norm=True), convolutional(norm=True).eval()
    module[0].requires_grad_(False)
    for tensor in other.state_dict().values():
        tensor += 1
    before = [tensor.clone() for tensor in other.state_dict().values()]
    run = real(module, sg.Algorithm(step_size=0.1), keep_neighbours=True)
    run.save(path)
    loaded = sg.load_run(path, other, loss=nn.CrossEntropyLoss(), X=IMAGES)
    for pair in zip(*([r.start, r.model, *r.best_neighbours] for r in (loaded, run)), strict=True):
        torch.testing.assert_close(*(m.module.state_dict() for m in pair), rtol=0, atol=0)
    torch.testing.assert_close(list(other.state_dict().values()), before)
    with pytest.raises(sg.InputError, match="batch statistics"):
        sg.estimate_leave_one_out(loaded)
    pd.testing.assert_frame_equal(loaded.stability_table(), run.stability_table())
    notes = sg.load_run(path, other).stability_table().attrs["notes"]
    assert "stability_table() preceded save()" in notes[0]


def test_a_loaded_module_that_trains_with_other_noise_is_not_replayed(path):
    real(convolutional(dropout=0.1), sg.Algorithm(step_size=0.1)).save(path)
    loaded = sg.load_run(path, convolutional(dropout=0.5), loss=nn.CrossEntropyLoss(), X=IMAGES)
    for replay in (loaded.stability_table, lambda: loaded.resume(6)):
        with pytest.raises(sg.InputError, match="the repeat has other weights at step 1"):
            replay()


def stored_numbers(path):
    with zipfile.ZipFile(path) as members:
        names = [name for name in members.namelist() if name.endswith(".npy")]
        return np.concatenate([np.load(members.open(name)).ravel() for name in names])


@pytest.mark.parametrize("neighbours", [sg.KFold(2), sg.ReplaceOne(X[:2] + 1, Y[:2])])
def test_by_default_a_file_holds_no_inputs(path, neighbours):
    run = small(neighbours, sg.TwoLayerNet.random(3, 4))
    run.save(path)
    assert not np.isin([X[1:], X[1:] + 1], stored_numbers(path)).any()
    pd.testing.assert_frame_equal(sg.load_run(path).suspects(), run.suspects())
    with pytest.raises(sg.InputError, match="pass X= to load_run, or save with rows=True"):
        sg.bounds(sg.load_run(path))
    run.save(path, rows=True, overwrite=True)
    assert np.isin(X, stored_numbers(path)).all()


def test_the_inputs_are_given_back_and_checked(path):
    (run := small()).save(path)
    assert_same(sg.load_run(path, X=pd.DataFrame(X)), run)
    for other in (X[::-1], X[1:], X.astype("float32")):
        with pytest.raises(sg.InputError, match="X is not what this run was trained on"):
            sg.load_run(path, X=other)
    with pytest.raises(sg.InputError, match="rows=True cannot save them"):
        sg.load_run(path).save(path, rows=True, overwrite=True)


def test_a_dataset_is_given_back_too(path):
    data = torch.utils.data.TensorDataset(IMAGES, LABELS)
    (run := real(convolutional(), sg.Algorithm(step_size=0.1), data, None)).save(path)
    assert not np.isin(IMAGES[0].numpy(), stored_numbers(path)).all()
    loaded = sg.load_run(path, convolutional(), loss=nn.CrossEntropyLoss(), X=data)
    np.testing.assert_allclose(loaded.resume(7).held_out_risk, run.resume(7).held_out_risk)


def test_another_module_or_loss_is_refused(path):
    real(convolutional()).save(path)
    activated = convolutional()
    activated[2] = nn.Tanh()
    for wrong, cause in [
        (activated, "predicts otherwise"),
        (convolutional(norm=True), "1.weight is"),
        (convolutional().float(), "float32"),
    ]:
        with pytest.raises(sg.InputError, match=cause):
            sg.load_run(path, wrong)
    with pytest.raises(sg.InputError, match="which was CrossEntropyLoss"):
        sg.load_run(path, convolutional(), loss=nn.MultiMarginLoss())


def test_a_file_is_replaced_only_on_request(path):
    path.write_text("mine")
    with pytest.raises(sg.InputError, match="overwrite=True"):
        small().save(path)
    assert path.read_text() == "mine"
    with pytest.raises(sg.InputError, match="not a stablegd run file"):
        sg.load_run(path)


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("run.json", lambda old: json.dumps(json.loads(old) | {"format_version": 99}), "newer"),
        ("run.json", lambda old: old.replace(b'"beyond_plain', b'"other'), "is missing"),
        ("run.json", lambda old: old.replace(b'"two_layer"', b'"os.system"'), "damaged"),
        ("gap.npy", lambda old: npy(np.zeros(2)), "gap.npy does not fit"),
        ("gap.npy", lambda old: npy(np.array([{}] * 5)), "pickled"),
        ("gap.npy", lambda old: old[:-3], "not of the size"),
        ("best/weights.npy", lambda old: npy(np.zeros(2)), "damaged"),
    ],
)
def test_a_damaged_or_newer_file_is_explained(path, name, change, message):
    with zipfile.ZipFile(FIXTURE) as sound, zipfile.ZipFile(path, "w") as changed:
        for member in sound.namelist():
            content = sound.read(member)
            changed.writestr(member, change(content) if member == name else content)
    with pytest.raises(sg.InputError, match=message):
        sg.load_run(path)


@pytest.mark.parametrize("version", [1, 2])
def test_every_format_still_opens_and_resumes(version):
    stored = sg.load_run(FIXTURES / f"format-{version}.run", X=X)
    run = small(folds := stored.held_out.folds)
    pd.testing.assert_frame_equal(stored.table(), run.table())
    pd.testing.assert_frame_equal(stored.suspects(), run.suspects())
    np.testing.assert_allclose(stored.best_model.predict(X), run.best_model.predict(X))
    pd.testing.assert_frame_equal(stored.resume(9).table(), small(folds, steps=9).table())


@pytest.mark.parametrize("name", ["repeats", "module"])
def test_format_1_keeps_the_folds_that_it_was_trained_on(name, path):
    then = json.loads((FIXTURES / "format-1-runs.json").read_text())[name]
    sg.load_run(FIXTURES / f"format-1-{name}.run").save(path, rows=True)
    code = module_jobs.module(nn.BatchNorm1d(4)) if name == "module" else None
    for run in (sg.load_run(FIXTURES / f"format-1-{name}.run", code), sg.load_run(path, code)):
        assert [test.tolist() for test in run.held_out.folds.tests] == then["folds"]
        assert run.held_out_risk.tolist() == then["held_out_risk"]
        np.testing.assert_allclose(run.suspects()["score"][:6], then["scores"])
        np.testing.assert_allclose(
            run.stability_table()["outputs_neighbours"], then["outputs_neighbours"]
        )
        np.testing.assert_allclose(run.best_model.predict(run.X[:4]), then["predictions"])
        assert ("repeat by chance" in run.report(path.with_name("run.html")).read_text()) == (
            name == "repeats"
        )
    if name == "repeats":
        with pytest.warns(sg.DataWarning, match="repeat by chance"):
            assert run.resume(20).held_out_risk[-1] == pytest.approx(then["held_out_risk_at_20"])


@pytest.mark.parametrize("release", ["1f795cd", "6a17e84"])
def test_a_checkpoint_with_repeated_rows_resumes_on_its_own_folds(release, tmp_path):
    then = json.loads((FIXTURES / "format-1-runs.json").read_text())["repeats"]
    shutil.copy(FIXTURES / f"checkpoint-repeats-{release}.npz", tmp_path / "checkpoint.npz")
    steps = []
    for _ in range(2):
        with pytest.warns(sg.DataWarning, match="repeat by chance"):
            run = stored_jobs.repeats(
                checkpoint_folder=tmp_path, progress=lambda at, _: steps.append(at)
            )
        np.testing.assert_allclose(run.held_out_risk, then["held_out_risk"])
    assert steps[0] == 5
    assert (
        stored_jobs.repeats().held_out_risk[-1] < then["held_out_risk"][0] < run.held_out_risk[-1]
    )


def test_the_keys_that_are_written_are_those_of_the_last_format(path):
    run = small()
    run.stability_table()
    run.save(path)
    with zipfile.ZipFile(FIXTURES / "format-2.run") as then, zipfile.ZipFile(path) as now:
        assert json.loads(now.read("run.json")) == json.loads(then.read("run.json"))
    path.write_bytes(FIXTURE.read_bytes()[:-40])
    with pytest.raises(sg.InputError, match="cut short"):
        sg.load_run(path)


def test_influence_on_a_loaded_module_names_the_missing_part(tmp_path):
    module, (inputs, labels) = convolutional(), images()
    run = sg.train(sg.from_torch(module), inputs, labels, nn.CrossEntropyLoss(), 0.1, 2)
    run.save(tmp_path / "run")
    with pytest.raises(sg.InputError, match="pass loss="):
        sg.influence(sg.load_run(tmp_path / "run", model=module), inputs[:1], labels[:1])
