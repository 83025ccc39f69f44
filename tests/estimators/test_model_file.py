import errno
import io
import json
import os
import pickle
import zipfile
from dataclasses import fields, is_dataclass
from decimal import Decimal
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import TimeSeriesSplit
from small_fits import blobs, classifier, curve, mixed, regressor

from stablegd import InputError, load_model, save_model
from stablegd.base import archive
from stablegd.estimators.model_file import model_bytes, read_model

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(scope="module")
def model():
    return regressor().fit(*mixed(), times=False)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.stablegd"


def assert_same(first, second):
    assert type(first) is type(second)
    if is_dataclass(first):
        # A file keeps neither of these.
        for field in (field for field in fields(first) if field.name not in ("given", "blind")):
            assert_same(getattr(first, field.name), getattr(second, field.name))
    elif isinstance(first, dict):
        assert sorted(first) == sorted(second)
        for key in first:
            assert_same(first[key], second[key])
    elif isinstance(first, Warning):
        assert first.args == second.args
    elif isinstance(first, tuple | list):
        for pair in zip(first, second, strict=True):
            assert_same(*pair)
    else:
        assert_array_equal(first, second, strict=True)


def rewrite(model, path, change):
    """Save the model with its members, a dict of name to bytes, edited by `change`."""
    with zipfile.ZipFile(io.BytesIO(model_bytes(model, rows=True))) as source:
        members = {name: source.read(name) for name in source.namelist()}
    change(members)
    with zipfile.ZipFile(path, "w") as target:
        for name, content in members.items():
            target.writestr(name, content)


def document(**changes):
    def change(members):
        members["model.json"] = json.dumps(json.loads(members["model.json"]) | changes)

    return change


def edit(*keys, to):
    def change(members):
        part = whole = json.loads(members["model.json"])
        for key in keys[:-1]:
            part = part[key]
        part[keys[-1]] = to
        members["model.json"] = json.dumps(whole)

    return change


def array(name, edit):
    def change(members):
        np.save(buffer := io.BytesIO(), edit(np.load(io.BytesIO(members[name]))))
        members[name] = buffer.getvalue()

    return change


def test_a_loaded_regressor_equals_the_saved_one(model, path):
    save_model(model, str(path), rows=True)
    loaded, frame = load_model(path), mixed(seed=1)[0]
    assert_same(vars(loaded), vars(model))
    assert_array_equal(loaded.predict_interval(frame), model.predict_interval(frame))
    assert model_bytes(loaded, rows=True) == path.read_bytes()


@pytest.mark.parametrize(
    "labels",
    [
        np.array(["NA", "None", "ünï"]),
        np.array(["1", "2"], object),
        np.array([1, 2**70], object),
        np.array([False, True], object),
        np.array([False, True]),
        np.array([3, 5, 9], np.uint8),
        np.array([1.0, 2.0]),
    ],
    ids=str,
)
def test_a_loaded_classifier_equals_the_saved_one_and_keeps_its_labels_types(labels, path):
    X, y = blobs(30, len(labels))
    model = classifier(neighbours="loo", max_steps=10).fit(X, labels[y], np.arange(30) % 7 / 3)
    save_model(model, path, rows=True)
    loaded = load_model(path)
    assert_same(vars(loaded), vars(model))
    assert repr(loaded.classes_.tolist()) == repr(labels.tolist())
    assert_array_equal(loaded.predict_proba(X), model.predict_proba(X))


@pytest.fixture(scope="module")
def blend():
    """Every kind of model is in this one."""
    frame, y = mixed(90)
    return regressor(activation="auto", neighbours=TimeSeriesSplit(2)).fit(frame, np.exp(y))


def test_a_loaded_blend_equals_the_saved_one_and_can_be_fitted_again(blend, path):
    save_model(blend, path, rows=True)
    loaded, (frame, y) = load_model(path), mixed(90)
    assert_same(loaded._fitted, blend._fitted)
    assert model_bytes(loaded, rows=True) == path.read_bytes()
    assert_array_equal(loaded.fit(frame, np.exp(y)).predict(frame), blend.predict(frame))


def test_a_tree_cannot_read_outside_the_inputs(blend, path):
    rewrite(blend, path, array("int32.npy", lambda a: a + 1000))
    with pytest.raises(InputError, match="damaged: a tree does not fit"):
        load_model(path)


def test_a_random_state_object_is_saved_as_the_seed_that_it_gave(path):
    X, y = curve()
    model = regressor(random_state=np.random.RandomState(0), width=np.int64(8)).fit(X, y)
    save_model(model, path)
    assert_array_equal(load_model(path).fit(X, y).predict(X), model.predict(X))


def test_the_notes_of_the_fit_command_have_the_keys_of_format_1():
    def notes(file):
        with zipfile.ZipFile(file) as members:
            return json.loads(members.read("model.json"))["notes"]

    pinned = FIXTURES / "format-1-fit-command.stablegd"
    assert all(notes(pinned)["precedent"].values()), "a lost field must not pass as its default"
    model, readings = read_model(pinned)
    again, expected = notes(io.BytesIO(model_bytes(model, *readings, rows=True))), notes(pinned)
    # The encoder has the categories.
    del expected["precedent"]["categories"]
    assert again == expected


def test_what_cannot_be_saved_is_refused(model, path):
    X, y = blobs(20, 2)
    exotic = classifier().fit(X, [Decimal(int(label)) for label in y])
    for bad, message in [(regressor(), "not fitted"), ({}, "a dict"), (exotic, "a Decimal")]:
        with pytest.raises(InputError, match=message):
            save_model(bad, path)
    with pytest.raises(InputError, match="is a folder"):
        save_model(model, path.parent, overwrite=True)
    with pytest.raises(InputError, match="Cannot write"):
        save_model(model, path / "deeper")
    assert not list(path.parent.iterdir())


def failing(number):
    def fail(*arguments):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.mark.parametrize("links", [True, False])
def test_a_file_is_replaced_only_when_asked(model, path, links, monkeypatch):
    if not links:
        monkeypatch.setattr(os, "link", failing(errno.EPERM))
    save_model(model, path)
    path.write_text("precious")
    with pytest.raises(InputError, match=r"already exists.*overwrite=True"):
        save_model(model, path)
    assert path.read_text() == "precious"
    save_model(model, path, overwrite=True)
    assert load_model(path).best_step_ == model.best_step_
    assert list(path.parent.iterdir()) == [path]


def test_a_full_disk_leaves_the_old_file_whole(model, path, monkeypatch):
    path.write_text("precious")
    monkeypatch.setattr(os, "fsync", failing(errno.ENOSPC))
    with pytest.raises(InputError, match="No space left"):
        save_model(model, path, overwrite=True)
    assert path.read_text() == "precious"
    assert list(path.parent.iterdir()) == [path]


def test_missing_and_foreign_files_are_named_as_such(model, path):
    with pytest.raises(InputError, match="Cannot read"):
        load_model(path)
    np.savez(other_zip := io.BytesIO(), x=[1])
    for content in (b"a,b\n1,2\n", pickle.dumps(model), other_zip.getvalue()):
        path.write_bytes(content)
        with pytest.raises(InputError, match="not a stablegd model file"):
            load_model(path)


def test_a_truncated_file_is_named_as_such(model, path):
    content = model_bytes(model)
    for size in (0, 2, 100, len(content) // 2, len(content) - 1):
        path.write_bytes(content[:size])
        with pytest.raises(InputError, match="damaged: it is cut short"):
            load_model(path)


def test_a_changed_byte_is_refused_or_harmless(model, path):
    content, refused = model_bytes(model), 0
    for place in np.random.default_rng(0).integers(0, len(content), 100):
        path.write_bytes(content[:place] + bytes([content[place] ^ 0x55]) + content[place + 1 :])
        try:
            assert model_bytes(load_model(path)) == content
        except InputError:
            refused += 1
    assert refused > 80


def shorten(members):
    members["weights.npy"] = members["weights.npy"][:-8]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (document(format_version=99, fit=None), "newer stablegd.* version 99.* Upgrade"),
        (document(format_version="one"), "damaged: its format version is 'one'"),
        (document(format="other"), "not a stablegd model file"),
        (document(fit={}), "damaged: 'encoder' is missing"),
        (lambda members: members.pop("folds.npy"), "damaged: folds.npy is missing"),
        (shorten, "damaged: weights.npy is not of the size"),
        (array("weights.npy", lambda a: a.astype(object)), "damaged: weights.npy holds pickled"),
        (array("folds.npy", lambda a: a + 1), "damaged: folds.npy does not fit"),
        (array("targets.npy", lambda a: a[1:]), "damaged: targets.npy does not fit"),
        (array("outputs.npy", lambda a: a * np.nan), "damaged: outputs.npy does not fit"),
        (array("float64.npy", lambda a: a[:100]), "damaged: cannot reshape"),
        (array("spreads.npy", lambda a: 0 * a), "damaged: spreads.npy does not fit"),
        (edit("fit", "target_scale", "spread", to=0), "damaged: a scale does not fit"),
        (edit("fit", "encoder", "codes", "size", "kind", to="x"), "damaged: a column's kind"),
        (edit("fit", "model", "kind", to="os.system"), "damaged: 'os.system' is missing"),
        (edit("parameters", to=[]), "damaged"),
        (edit("notes", to=3), "damaged"),
    ],
)
def test_a_newer_or_inconsistent_file_is_refused(model, path, change, message):
    rewrite(model, path, change)
    with pytest.raises(InputError, match=message):
        load_model(path)


def test_the_limit_on_members_holds_for_reading_and_writing(model, path, monkeypatch):
    save_model(model, path)
    monkeypatch.setattr(archive, "MAX_ARRAY_BYTES", 1000)
    with pytest.raises(InputError, match="larger than the limit of 1,000 bytes"):
        load_model(path)
    with pytest.raises(InputError, match="too large to save"):
        save_model(model, path, overwrite=True)


@pytest.mark.filterwarnings("ignore:.*unseen in training")
@pytest.mark.parametrize("saved_again", [False, True])
@pytest.mark.parametrize(
    ("name", "version"),
    [
        *product(["regressor", "classifier"], [1, 2, 3]),
        *[("grouped", 2), ("grouped", 3), ("targets", 3)],
    ],
)
def test_stored_files_still_open_and_predict_the_same(name, version, saved_again, path):
    """These files stand for those that users hold. Never regenerate them."""
    expected = json.loads((FIXTURES / f"format-{version}.json").read_text(encoding="utf-8"))
    frame = pd.DataFrame(expected["rows"]).astype({"day": "datetime64[s]"})
    model = load_model(FIXTURES / f"format-{version}-{name}.stablegd")
    frame = frame.assign(note=expected["notes"]) if name == "targets" else frame
    if saved_again:
        save_model(model, path, rows=version < 3)
        model = load_model(path)
    for member, values in expected[name].items():
        found = getattr(model, member)
        found = np.asarray(found(frame) if callable(found) else found)
        if found.dtype.kind == "f":
            assert_allclose(found, values, rtol=1e-9)
        else:
            assert found.tolist() == values
